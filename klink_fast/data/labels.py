"""Whether labels are classes or quantities."""

import numpy as np
import pandas as pd

from klink_fast.data.messages import quoted
from klink_fast.errors import InputError

# Fixed-width strings take the longest label's room for every case.
_WIDEST_FIXED = 64


def is_continuous(y: np.ndarray) -> bool | None:
    """False for words, True for numbers with fractions, and None for whole numbers."""
    numbers = _numbers(pd.unique(y))
    if y.dtype.kind == "b" or not np.isfinite(numbers).all():
        return False
    return True if (numbers % 1).any() else None


def first_of_each(labels: pd.Series, owner: np.ndarray) -> pd.Series:
    """The first label that is not missing, for each of the owners 0, 1, ...; NA if it has none."""
    filled = np.flatnonzero(labels.notna())
    rows = np.full(owner.max() + 1, len(labels))
    np.minimum.at(rows, owner[filled], filled)
    rows[rows == len(labels)] = -1
    return pd.Series(labels.array.take(rows, allow_fill=True), name=labels.name)


def runs(labels: pd.Series) -> np.ndarray:
    """The lengths of the runs of one label."""
    filled = labels.dropna().array
    changes = np.flatnonzero(np.asarray(filled[1:] != filled[:-1], bool)) + 1
    return np.diff(changes, prepend=0, append=len(filled))


def settle_labels(y: np.ndarray, continuous: bool | None) -> np.ndarray:
    """Float64 if `continuous`; otherwise the labels unchanged, text as an array of str."""
    if continuous:
        numbers = _numbers(y)
        if (bad := np.flatnonzero(~np.isfinite(numbers))).size:
            raise InputError(
                f"The target of case {bad[0] + 1} is {quoted(y[bad[0]])}, not a finite number. "
                "If the labels are classes, give continuous=False."
            )
        return numbers
    if (missing := np.flatnonzero(pd.isna(y) | pd.Series(y, dtype=object).isin(["", "?"]))).size:
        raise InputError(f"Case {missing[0] + 1} has no label.")
    if y.dtype.kind == "O" and max(len(str(label)) for label in pd.unique(y)) > _WIDEST_FIXED:
        return y
    return y.astype(str) if y.dtype.kind in "OS" else y


def _numbers(labels: np.ndarray) -> np.ndarray:
    """Python's float rounds correctly, which pandas' text conversion does not."""
    readable = pd.notna(pd.to_numeric(labels, errors="coerce"))
    numbers = np.full(len(labels), np.nan)
    numbers[readable] = labels[readable].astype(float)
    return numbers
