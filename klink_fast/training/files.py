"""Writing a file so that it is always whole."""

import os
import secrets
from pathlib import Path

from klink_fast.errors import UnavailableError


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Replace the file at `path` by `data`. After a crash or a full disk, the old one is intact."""
    path = Path(path)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        try:
            with partial.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UnavailableError(
            f"Cannot write {path}: {error.strerror}. Its earlier version, if any, is whole."
        ) from error
