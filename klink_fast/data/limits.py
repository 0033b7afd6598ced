"""How much a source may hold, and how far it may expand as it is read."""

from klink_fast.errors import InputError

MAX_BYTES = 16 * 2**30
MAX_EXPANSION = 200
# Small files may expand by any factor: a constant signal compresses a thousandfold.
FREE_BYTES = 64 * 2**20


def check_size(size: int, source_size: int, cause: str = "Unpacked") -> None:
    """Refuse to make `size` bytes out of `source_size`, if that is past a limit."""
    if size > MAX_BYTES:
        raise InputError(
            f"{cause}, it takes more than the limit of {MAX_BYTES / 2**30:g} GiB. "
            "Split it, or pass an array."
        )
    if size > max(FREE_BYTES, MAX_EXPANSION * source_size):
        raise InputError(f"{cause}, it grows by more than the limit of {MAX_EXPANSION} times.")
