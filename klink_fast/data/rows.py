"""Putting a table's rows in order of recording and time."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from klink_fast.data.cells import complete, is_text, parse_numbers, place
from klink_fast.data.columns import Roles
from klink_fast.data.messages import quoted
from klink_fast.data.times import clock_span, parse_times
from klink_fast.errors import InputError

# An exception to the rows' order is one step in so many, or a jump of so many usual steps.
RARE = 10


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
        if roles.case and not roles.sensor:
            _check_cases_are_whole(table[roles.case], recording)
        return Rows(table, recording, None)[np.argsort(recording, kind="stable")]
    written = stamps(table, roles)
    times = _times(written, decimal, date_format)
    turns = np.diff(recording)
    sorted_already = ((turns > 0) | ((turns == 0) & (times[1:] > times[:-1]))).all()
    if sorted_already:
        return Rows(table, recording, times)
    series = recording
    if roles.sensor:
        series = recording * len(table) + pd.factorize(table[roles.sensor])[0]
    steps = _steps(times, series)
    direction = -1 if (steps < 0).sum() > RARE * (steps > 0).sum() else 1
    if span := is_text(written) and clock_span(written.iloc[0]):
        times = times + direction * span * _midnights(direction * steps, series)
        steps = _steps(times, series)
    if roles.sensor:
        _check_one_clock(table, direction * times, direction * steps, series)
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
    _check_one_clock(table, direction * times, direction * steps, series)
    return Rows(table, recording, times)[order]


def _check_cases_are_whole(ids: pd.Series, recording: np.ndarray) -> None:
    """With no times, an id that comes back after others' long runs may be a new case."""
    turns = np.diff(recording)
    if RARE * (np.count_nonzero(turns) + 1) <= len(ids) and (turns < 0).any():
        row = int((turns < 0).argmax()) + 1
        raise InputError(
            f"{place(ids, row)} goes back to {quoted(ids.iloc[row])} in {quoted(ids.name)}. If it "
            "is a new case, number it anew, or give group=... to name a column that tells the two "
            "apart. If it is the same case, put its rows together or add a column of times."
        )


def _steps(times: np.ndarray, series: np.ndarray) -> pd.Series:
    """The time from the row above of the same series."""
    return pd.Series(times).groupby(series).diff()


def _check_one_clock(
    table: pd.DataFrame, times: np.ndarray, steps: pd.Series, series: np.ndarray
) -> None:
    """Refuse stretches that cover the same time, which sorting would shuffle together.

    Rows that were merely moved fill gaps. Those of a clock that began again fall between others.
    """
    if not 0 < RARE * (back := steps < 0).sum() < len(table):
        return
    order = np.lexsort((times, series))
    stretch = back.groupby(series).cumsum().to_numpy()[order]
    switches = (np.diff(series[order]) == 0) & (np.diff(stretch) != 0)
    crowded = switches & (2 * np.diff(times[order]) <= steps[steps > 0].median())
    if crowded.sum() > RARE * back.sum():
        raise InputError(
            f"{place(table, int(steps.argmin()))} goes back to times that the rows above it cover. "
            "If a new recording begins there, give group=... or case=... to name a column that "
            "tells recordings apart, or time=False to keep the rows' order. If it is all one "
            "recording, sort its rows by time."
        )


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


def _midnights(steps: pd.Series, series: np.ndarray) -> np.ndarray:
    """How often, by each row, a clock that has no date and mostly runs forward has begun again."""
    back = steps < -RARE * steps[steps > 0].median()
    in_sequence = RARE * back.sum() <= (steps > 0).sum()
    return (back & in_sequence).groupby(series).cumsum().to_numpy(np.int64)
