"""Users' text, cut to fit an error message."""

import reprlib
from collections.abc import Iterable

_SHORT = reprlib.Repr()
_SHORT.maxstring = 60
_MOST_LISTED = 12


def quoted(value: object) -> str:
    return _SHORT.repr(str(value))


def listing(values: Iterable[object]) -> str:
    values = list(values)
    shown = ", ".join(map(quoted, values[:_MOST_LISTED]))
    return shown + (f" and {len(values) - _MOST_LISTED} more" if values[_MOST_LISTED:] else "")
