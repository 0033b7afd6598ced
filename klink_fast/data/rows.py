"""Putting a table's rows in order of recording and time."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from klink_fast.data.cells import complete, is_text, parse_numbers, place
from klink_fast.data.columns import Roles
from klink_fast.data.times import is_clock, parse_times
from klink_fast.errors import InputError

# An exception to the rows' order is one step in so many, or a jump of so many usual steps.
RARE = 10
_DAY = 86_400


@dataclass(frozen=True, eq=False)
class Rows:
    """A table, with each row's recording (numbered as they first appear) and time, if any."""

    table: pd.DataFrame
    recording: np.ndarray
    times: np.ndarray | None

    def __getitem__(self, key: np.ndarray) -> "Rows":
        if key.all() if key.dtype == bool else np.array_equal(key, np.arange(len(self.table))):
            return self
        times = None if self.times is None else self.times[key]
        return Rows(self.table.iloc[key], self.recording[key], times)


def in_order(table: pd.DataFrame, roles: Roles, decimal: str, date_format: str | None) -> Rows:
    """By recording and time. A coarse clock may repeat a time, but not come back to one.

    A long table keeps its order, since pivoting puts each reading in its place.
    """
    recording = _recordings(table, roles)
    if not roles.time:
        return Rows(table, recording, None)[np.argsort(recording, kind="stable")]
    written = stamps(table, roles)
    times = _times(written, decimal, date_format)
    turns = np.diff(recording)
    sorted_already = ((turns > 0) | ((turns == 0) & (times[1:] > times[:-1]))).all()
    clock = is_text(written) and is_clock(written.iloc[0])
    if sorted_already or (roles.sensor and not clock):
        return Rows(table, recording, times)
    series = [recording, pd.factorize(table[roles.sensor])[0]] if roles.sensor else [recording]
    steps = pd.Series(times).groupby(series).diff()
    direction = -1 if (steps < 0).sum() > RARE * (steps > 0).sum() else 1
    if clock:
        times = times + direction * _DAY * _midnights(direction * steps, series)
    if roles.sensor:
        return Rows(table, recording, times)
    order = np.arange(len(table))[::direction]
    as_written = order[np.argsort(recording[order], kind="stable")]
    order = order[np.lexsort((times[order], recording[order]))]
    tied = np.flatnonzero((np.diff(times[order]) == 0) & (np.diff(recording[order]) == 0))
    if tied.size and not np.array_equal(order, as_written):
        raise InputError(
            f"{place(table, order[tied[0] + 1])} has the same time as "
            f"{place(table, order[tied[0]]).lower()}, and the rows are not in order of time. "
            "Give group=... or case=... if a column tells recordings apart, sensor=... and "
            "value=... if each row is one reading, or time=False to keep the rows' order, as "
            "when a clock was put back."
        )
    return Rows(table, recording, times)[order]


def stamps(table: pd.DataFrame, roles: Roles) -> pd.Series:
    """Each row's time as it is written."""
    first, *others = (complete(table[name]) for name in roles.time)
    return first.astype(str).str.cat([c.astype(str) for c in others], " ") if others else first


def _recordings(table: pd.DataFrame, roles: Roles) -> np.ndarray:
    """Two subjects may each have a trial 1."""
    keys = [pd.factorize(complete(table[name]))[0] for name in (roles.group, roles.case) if name]
    if len(keys) == 2:
        return pd.factorize(keys[0] * len(table) + keys[1])[0]
    return keys[0] if keys else np.zeros(len(table), int)


def _times(written: pd.Series, decimal: str, date_format: str | None) -> np.ndarray:
    # Whole numbers stay text here: nanoseconds since 1970 do not fit a float.
    may_be_fractions = is_text(written) and not date_format and not written.str.isdecimal().all()
    if may_be_fractions and not parse_numbers(written.iloc[:1], decimal)[1].any():
        numbers, _ = parse_numbers(written, decimal)
        if np.isfinite(numbers).all():
            return numbers
    return parse_times(written, partial(place, written), date_format)


def _midnights(steps: pd.Series, series: list[np.ndarray]) -> np.ndarray:
    """How many days have passed at each row, where a clock with no date mostly runs forward."""
    back = steps < -RARE * steps[steps > 0].median()
    in_sequence = RARE * back.sum() <= (steps > 0).sum()
    return (back & in_sequence).groupby(series).cumsum().to_numpy(np.int64)
