"""A continuous log cut into windows, without copying the steps that they share."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from klink_fast.errors import InputError


@dataclass(frozen=True, eq=False, repr=False)
class Windows:
    """Behaves as an array of shape (cases, sensors, length); `np.asarray` makes it one.

    Attributes:
        series: (sensors, total time), the recordings end to end, unscaled.
        starts: (cases,), where each window begins.
        length: Steps in a window.
        conditions: (total time,), the operating condition of each step, if there are any.
    """

    series: np.ndarray
    starts: np.ndarray
    length: int
    conditions: np.ndarray | None = None

    ndim = 3

    def __post_init__(self) -> None:
        if self.series.ndim != 2 or self.starts.ndim != 1 or self.starts.dtype.kind not in "iu":
            raise InputError(
                "Windows needs series of shape (sensors, time) and one row of integer starts, "
                f"but got {self.series.shape} and {self.starts.dtype} {self.starts.shape}."
            )
        total = self.series.shape[1]
        if self.length < 1 or ((self.starts < 0) | (self.starts > total - self.length)).any():
            raise InputError(f"Windows of length {self.length} must lie within {total} steps.")
        if self.conditions is not None and self.conditions.shape != (total,):
            raise InputError(f"conditions has shape {self.conditions.shape}, not ({total},).")

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.starts), len(self.series), self.length

    @property
    def dtype(self) -> np.dtype:
        return self.series.dtype

    def __len__(self) -> int:
        return len(self.starts)

    def __repr__(self) -> str:
        return f"Windows(shape={self.shape})"

    def __getitem__(self, key: Any) -> Any:
        """Choosing cases gives `Windows`; any other index gives an array."""
        # scikit-learn picks cases as X[cases, ...].
        if isinstance(key, tuple) and len(key) == 2 and key[1] is Ellipsis:
            key = key[0]
        if isinstance(key, tuple):
            return np.asarray(self)[key]
        starts = self.starts[key]
        if starts.ndim == 0:
            return self.series[:, starts : starts + self.length]
        return replace(self, starts=starts)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("Windows cannot become an array without a copy.")
        every = sliding_window_view(self.series, self.length, axis=1).swapaxes(0, 1)
        return np.ascontiguousarray(every[self.starts], dtype=dtype)

    def covered(self) -> np.ndarray:
        """(total time,): whether each step lies in a window."""
        size = self.series.shape[1] + 1
        opened = np.bincount(self.starts, minlength=size)
        closed = np.bincount(self.starts + self.length, minlength=size)
        return np.cumsum(opened - closed)[:-1] > 0

    def overlaps(self, other: "Windows") -> np.ndarray:
        """(cases,): whether each window shares a step with any of `other`, cut from this log."""
        before = np.concatenate([[0], np.cumsum(other.covered())])
        return before[self.starts + self.length] > before[self.starts]

    def stretches(self, count: int) -> np.ndarray:
        """(cases,): which of `count` contiguous stretches of the log each window belongs to.

        They stand in for subjects when holding cases out. Windows at a boundary reach into the
        next stretch, so drop the training windows that `overlaps` finds.
        """
        rank = np.argsort(np.argsort(self.starts, kind="stable"))
        return rank * count // max(len(self), 1)


def window_starts(lengths: np.ndarray, window: int, step: int) -> np.ndarray:
    """Where windows begin in recordings of these lengths, laid end to end. None spans two."""
    counts = np.maximum((lengths - window) // step + 1, 0)
    if not counts.any():
        raise InputError(
            f"A window of {window} steps is longer than the longest recording, of {lengths.max()}."
        )
    within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.repeat(np.cumsum(lengths) - lengths, counts) + within * step
