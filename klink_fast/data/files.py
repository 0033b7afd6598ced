"""Opening a file, compressed or not, within the limits."""

import bz2
import csv
import gzip
import io
import lzma
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import compress
from pathlib import Path
from typing import IO, Any

import numpy as np

from klink_fast.data.limits import check_size
from klink_fast.data.messages import listing
from klink_fast.errors import InputError

#: About how much text is parsed at a time.
BATCH_CHARACTERS = 2**20
#: Each of these opens a line that is a comment.
COMMENTS = "#%"
# What the parsers and decompressors raise on a damaged file.
_DAMAGE = (
    ValueError,
    OSError,
    EOFError,
    csv.Error,
    lzma.LZMAError,
    zlib.error,
    zipfile.BadZipFile,
    NotImplementedError,
)


def archived_files(archive: zipfile.ZipFile, size: int) -> list[zipfile.ZipInfo]:
    """An archive's files, less macOS's metadata, if they expand from `size` within the limits."""
    files = [f for f in archive.infolist() if not f.is_dir() and "__MACOSX" not in f.filename]
    if any(file.flag_bits & 1 for file in files):
        raise InputError("The archive has a password. Unpack it first.")
    check_size(sum(f.file_size for f in files), size)
    return files


def _only_file(archive: zipfile.ZipFile, size: int) -> str:
    names = [file.filename for file in archived_files(archive, size)]
    if len(names) != 1:
        raise InputError(
            f"The archive holds {listing(names) or 'nothing'}, not one file. "
            "Unpack it and give the folder."
        )
    return names[0]


def _open_zip(packed: IO[bytes]) -> IO[bytes]:
    with zipfile.ZipFile(packed) as archive:
        return archive.open(_only_file(archive, os.fstat(packed.fileno()).st_size))


_OPENERS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".lzma": lzma.open,
    ".zip": _open_zip,
}


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _OPENERS


def bare_name(path: Path) -> Path:
    """The file's name without its compression: `a.ts` for `data/a.ts.xz`."""
    return Path(path.stem if is_compressed(path) else path.name)


def content_name(path: Path) -> Path:
    """As `bare_name`, but a zip archive goes by the name of the file in it."""
    if path.suffix.lower() != ".zip":
        return bare_name(path)
    with zipfile.ZipFile(path) as archive:
        return Path(Path(_only_file(archive, path.stat().st_size)).name)


class _Unpacked(io.RawIOBase):
    """Stops a stream at the limits, since xz, gzip and bzip2 declare no size that we can trust."""

    def __init__(self, path: Path) -> None:
        self._packed = path.open("rb")
        self._stream = _OPENERS[path.suffix.lower()](self._packed)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(buffer)
        # Against what has been consumed so far, so that a large bomb is refused as soon as a small.
        check_size(self._stream.tell(), self._packed.tell())
        return count

    def close(self) -> None:
        if hasattr(self, "_packed"):
            self._packed.close()
        super().close()


def open_bytes(path: Path) -> IO[bytes]:
    size = path.stat().st_size
    check_size(size, size, "On disk")
    return io.BufferedReader(_Unpacked(path), 2**20) if is_compressed(path) else path.open("rb")


def open_seekable(path: Path) -> IO[bytes]:
    """For formats whose parsers jump about in the file."""
    if not is_compressed(path):
        return open_bytes(path)
    with open_bytes(path) as stream:
        return io.BytesIO(stream.read())


def open_text(path: Path, encoding: str | None = None, errors: str = "strict") -> IO[str]:
    return io.TextIOWrapper(open_bytes(path), encoding or "utf-8-sig", errors)


def text_blocks(text: IO[str]) -> Iterator[str]:
    """The rest of `text`, in blocks of whole lines."""
    while block := text.read(BATCH_CHARACTERS) + text.readline():
        yield block


def content_batches(
    path: Path, encoding: str | None, comments: str = COMMENTS
) -> Iterator[tuple[np.ndarray, list[str]]]:
    """Numbers and texts of the lines that are neither blank nor comments, many at a time."""
    # The archives' comments are in several encodings, so only the other lines must decode.
    with open_text(path, encoding, errors="replace") as text:
        first = 1
        for block in text_blocks(text):
            kept = lines = block.removesuffix("\n").split("\n")
            numbers = np.arange(first, first + len(lines))
            if any(mark in block for mark in comments) or not all(map(str.lstrip, lines)):
                wanted = [line.lstrip()[:1] not in comments for line in lines]
                numbers, kept = numbers[wanted], list(compress(lines, wanted))
            if "\ufffd" in block:
                for number, line in zip(numbers, kept, strict=True):
                    if "\ufffd" in line:
                        raise UnicodeError(f"line {number}")
            first += len(lines)
            if kept:
                yield numbers, kept


def content_lines(
    path: Path, encoding: str | None, comments: str = COMMENTS
) -> Iterator[tuple[int, str]]:
    """`content_batches`, a line at a time."""
    for numbers, lines in content_batches(path, encoding, comments):
        yield from zip(numbers.tolist(), lines, strict=True)


def find_file(folder: Path, name: str) -> Path | None:
    """The file `name` in `folder`, in any letter case, compressed or not."""
    found = (path for path in folder.iterdir() if bare_name(path).name.lower() == name.lower())
    return min(found, default=None)


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Turn whatever is wrong with a file into one `InputError` that names it."""
    try:
        yield
    except UnicodeError as error:
        raise InputError(
            f"{source}: The text cannot be decoded ({error}). Save it as UTF-8, "
            'or give its encoding, such as encoding="cp1252" or "utf-16".'
        ) from error
    except _DAMAGE as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{source}: {reason}") from error
