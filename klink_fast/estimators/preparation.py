"""From checked readings to what a network takes: scaled, without gaps, of one length.

Only `Preparation.fit` looks across cases. After it, a case is prepared from its own readings alone.
"""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from klink_fast.data import Windows
from klink_fast.errors import InputError
from klink_fast.estimators.readings import (
    BLOCK,
    Readings,
    as_readings,
    blocks,
    column_names,
    lengths,
    match_sensors,
)

SCALINGS = ("standard", "minmax", "none")
MOST_CONDITIONS = 1000


@dataclass(frozen=True, eq=False)
class Preparation:
    """A reading x becomes (x − offset) · gain, by its sensor and its operating condition.

    Attributes:
        sensor_names: By which later data's sensors are matched, if the sensors have names.
        layout: What the training cases were: "equal" or "unequal" in length, or "windows".
        length: The network's length, which is that of the longest training case.
        conditions: (conditions,), sorted. One zero if the data has none.
        offset: (conditions, sensors).
        gain: (conditions, sensors). Zero for a sensor that never varied in training, since the
            network has learned nothing about it.
    """

    sensor_names: list[str] | None
    layout: str
    length: int
    conditions: np.ndarray
    offset: np.ndarray
    gain: np.ndarray

    @classmethod
    def fit(cls, X: Readings, scaling: str, sensor_names: list[str] | None = None) -> Self:
        """Take the statistics of training cases. A step of a log counts once, however it is cut."""
        conditions = np.zeros(1)
        if isinstance(X, Windows):
            steps = np.flatnonzero(X.covered())
            index = np.zeros(len(steps), dtype=np.intp)
            if X.conditions is not None and scaling != "none":
                conditions, index = np.unique(X.conditions[steps], return_inverse=True)
            if len(conditions) > MOST_CONDITIONS:
                raise InputError(
                    f"X.conditions takes {len(conditions)} values, but at most {MOST_CONDITIONS} "
                    "can be scaled apart. Round them to the few regimes that they stand for."
                )
            parts = [_log_blocks(X.series, steps[index == i]) for i in range(len(conditions))]
        elif isinstance(X, list):
            parts = [iter(X)]
        else:
            parts = [(np.concatenate(X[cases], axis=1) for cases in blocks(X))]
        offset, gain = np.stack([_offset_and_gain(part, scaling) for part in parts], axis=1)
        seen = lengths(X)
        layout = "windows" if isinstance(X, Windows) else "equal" if len(seen) == 1 else "unequal"
        return cls(sensor_names, layout, max(seen), conditions.astype(np.float64), offset, gain)

    @property
    def sensors(self) -> int:
        return self.offset.shape[1]

    def admit(self, X: Any) -> Readings:
        """Check data other than the training cases, and put its sensors in their order."""
        X = match_sensors(as_readings(X), column_names(X), self.sensor_names, self.sensors)
        if len(self.conditions) > 1 and getattr(X, "conditions", None) is None:
            raise InputError(
                f"This model scales by {len(self.conditions)} operating conditions, but X has "
                "none. Pass the Windows or the Dataset that `read` gives, not an array of it."
            )
        if self.layout != "unequal" and (others := lengths(X) - {self.length}):
            fact = f"X has cases of {max(others)} steps, but this model was fitted on {self.length}"
            if self.layout == "windows":
                raise InputError(f"{fact}. Cut the log into windows of that length.")
            warnings.warn(f"{fact}; they are padded or averaged down to that.", stacklevel=4)
        return X

    def array(self, X: Readings) -> np.ndarray:
        """Float32 (cases, sensors, length).

        A shorter case is followed by zeros. A longer one is averaged down, so every reading counts.
        """
        out = np.zeros((len(X), self.sensors, self.length), dtype=np.float32)
        if isinstance(X, list):
            for i, case in enumerate(X):
                self._place(self._scale(case[None], None), out[i : i + 1])
            return out
        for cases in blocks(X):
            part, conditions = X[cases], None
            if isinstance(part, Windows) and part.conditions is not None:
                conditions = part.conditions[part.starts[:, None] + np.arange(part.length)]
            self._place(self._scale(np.asarray(part), conditions), out[cases])
        return out

    def log(self, X: Windows) -> Windows:
        """The same windows over a scaled series, for training without a copy of each.

        A gap is filled from the run of overlapping windows that it lies in, never from another
        recording or from steps that belong to no window of `X`.
        """
        series = np.zeros(X.series.shape, dtype=np.float32)
        step = max(BLOCK // self.sensors, 1)
        starts = np.unique(X.starts)
        for run in np.split(starts, np.flatnonzero(np.diff(starts) >= X.length) + 1):
            first, end = run[0], run[-1] + X.length
            for start in range(first, end, step):
                steps = slice(start, min(start + step, end))
                conditions = None if X.conditions is None else X.conditions[steps]
                series[:, steps] = self._scale(X.series[:, steps], conditions)
            _fill_in_place(series[:, first:end])
        return replace(X, series=series, conditions=None)

    def _scale(self, x: np.ndarray, conditions: np.ndarray | None) -> np.ndarray:
        """x is (..., sensors, time), and conditions (..., time)."""
        if conditions is None or len(self.conditions) == 1:
            return (x - self.offset.T) * self.gain.T
        nearest = self.boundaries().searchsorted(conditions)
        return (x - self.offset[nearest].swapaxes(-1, -2)) * self.gain[nearest].swapaxes(-1, -2)

    def boundaries(self) -> np.ndarray:
        """The values above which the next operating condition is the nearest."""
        return (self.conditions[:-1] + self.conditions[1:]) / 2

    def _place(self, x: np.ndarray, out: np.ndarray) -> None:
        _fill_in_place(x)
        if x.shape[-1] > self.length:
            x = F.adaptive_avg_pool1d(torch.from_numpy(x), self.length).numpy()
        out[..., : x.shape[-1]] = x


def fill_gaps(x: Tensor) -> Tensor:
    """Interpolate NaN linearly along the last axis. Ends hold; a series of only NaN is zero."""
    length = x.shape[-1]
    seen = ~x.isnan()
    time = torch.arange(length, device=x.device)
    before, after = torch.where(seen, time, -1), torch.where(seen, time, length)
    # A running maximum and minimum by doubling, as ONNX has no cummax.
    for shift in (1 << power for power in range((length - 1).bit_length())):
        before = before.maximum(F.pad(before[..., :-shift], (shift, 0), value=-1))
        after = after.minimum(F.pad(after[..., shift:], (0, shift), value=length))
    before = torch.where(before < 0, after, before).clamp(max=length - 1)
    after = torch.where(after == length, before, after)
    values = torch.where(seen, x, 0)
    left, right = values.gather(-1, before), values.gather(-1, after)
    return left + (right - left) * ((time - before).to(x.dtype) / (after - before).clamp(min=1))


def _fill_in_place(x: np.ndarray) -> None:
    if (missing := np.isnan(x)).any():
        rows = np.argwhere(missing.any(axis=-1))
        step = max(BLOCK // x.shape[-1], 1)
        for start in range(0, len(rows), step):
            index = tuple(rows[start : start + step].T)
            x[index] = fill_gaps(torch.from_numpy(x[index])).numpy()


def _log_blocks(series: np.ndarray, steps: np.ndarray) -> Iterator[np.ndarray]:
    size = max(BLOCK // len(series), 1)
    return (series[:, steps[start : start + size]] for start in range(0, len(steps), size))


def _offset_and_gain(parts: Iterable[np.ndarray], scaling: str) -> np.ndarray:
    """(2, sensors), from blocks of (sensors, steps), leaving NaN out."""
    rows = []
    for part in parts:
        seen = ~np.isnan(part)
        count = seen.sum(axis=1)
        values = np.where(seen, part, np.float64(0))
        mean = values.sum(axis=1) / np.maximum(count, 1)
        values = (values - mean[:, None]) * seen
        squares = np.einsum("st,st->s", values, values)
        rows.append([count, mean, squares, np.fmin.reduce(part, 1), np.fmax.reduce(part, 1)])
    counts, means, squares, lows, highs = np.stack(rows, axis=1)
    total = np.maximum(counts.sum(axis=0), 1)
    mean = (counts * means).sum(axis=0) / total
    variance = (squares + counts * (means - mean) ** 2).sum(axis=0) / total
    low, high = np.fmin.reduce(lows), np.fmax.reduce(highs)
    if scaling == "none":
        return np.stack([np.zeros_like(mean), np.ones_like(mean)])
    offset, spread = (low, high - low) if scaling == "minmax" else (mean, np.sqrt(variance))
    varies = (high > low) & (spread > 0)
    return np.stack([np.nan_to_num(offset), varies / np.where(varies, spread, 1)])
