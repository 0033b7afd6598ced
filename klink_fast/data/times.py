"""Timestamps, which put readings in order and show where a log pauses."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.tseries.api import guess_datetime_format

from klink_fast.data.cells import text_cells
from klink_fast.data.messages import quoted
from klink_fast.errors import InputError

_CLOCKS = ["%H:%M:%S", "%H:%M:%S.%f", "%H:%M", "%I:%M:%S %p", "%I:%M:%S.%f %p", "%I:%M %p"]
_DAYS = [
    day.replace(" ", mark)
    for mark in "/.- "
    for day in ("%d %m %y", "%m %d %y", "%d %m %Y", "%m %d %Y", "%d %b %y", "%d %b %Y")
]
# Spreadsheets' two-digit years and twelve-hour clocks, which pandas does not guess.
_FORMATS = _CLOCKS + _DAYS + [f"{day} {clock}" for day in _DAYS for clock in _CLOCKS]
# Dates that are written as numbers, by how many digits they have.
_COMPACT = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
# Time that has passed, which may run past 24 hours, and a spreadsheet's minutes and seconds.
_DURATION = r"(\d+ days?,? )?\d+:\d\d:\d\d(\.\d+)?"
_MINUTES = r"\d+:\d\d[.,]\d+"
_MICROSECONDS = pa.timestamp("us")


def clock_span(stamp: str) -> int:
    """The seconds after which a clock that shows this starts again; 0 if it has a date."""
    if not re.fullmatch(r"(?i)\d\d?:[\d:.,]+ ?([ap]m)?", stamp):
        return 0
    return 3600 if re.fullmatch(_MINUTES, stamp) else 86_400


def parse_times(stamps: Any, where: Callable[[int], str], date_format: str | None) -> np.ndarray:
    """Numbers as they are, and dates or durations as seconds from the earliest.

    01/02/2024 can be read two ways. That matters only if they order the readings differently:
    then the way that keeps or reverses the file's order is taken, and if neither does, the user is
    asked. `where` names the place of a timestamp, given its position.
    """
    stamps = pd.Series(stamps)
    if stamps.dtype.kind in "iuf":
        # With no sign, a step back would be a huge step forward.
        return _evenly(stamps.to_numpy(np.int64 if stamps.dtype.kind == "u" else None))
    if stamps.dtype.kind in "mM":
        return _seconds(stamps)
    if date_format is None:
        # Arrow takes only the plainest ISO dates, ten times as fast. It is slow to refuse many.
        with suppress(pa.ArrowInvalid):
            cells = text_cells(stamps)
            cells[:1].cast(_MICROSECONDS)
            return _seconds(cells.cast(_MICROSECONDS).to_pandas())
    codes, texts = pd.factorize(stamps.astype(str))
    readings, failed = [], np.intp(0)
    if date_format is None and pd.notna(pd.to_numeric(texts[0], errors="coerce")):
        numbers = pd.to_numeric(texts, errors="coerce").to_numpy()
        if np.isfinite(numbers).all():
            return _evenly(numbers)[codes]
        failed = np.isfinite(numbers).argmin()
    if date_format is None:
        if re.search(r":\d\d,\d", texts[0]):
            texts = texts.str.replace(r"(:\d\d),(\d)", r"\1.\2", regex=True)
        if re.match(r"\d+(:| day)", texts[0]) and (durations := _durations(texts)).notna().all():
            return _seconds(durations)[codes]
    for spelling in [date_format] if date_format else _spellings(texts[0]):
        times = pd.to_datetime(texts, format=spelling, errors="coerce", utc=True)
        if times.isna().any():
            failed = times.isna().argmax()
        else:
            readings.append(_seconds(times))
    if not readings:
        raise InputError(
            f"{where(int(np.argmax(codes == failed)))} has the time {quoted(texts[failed])}, "
            "which is neither a number nor a date spelt like the rest. Mend or delete it, "
            'or give a date_format such as "%d/%m/%Y %H:%M".'
        )
    if len({np.argsort(times).tobytes() for times in readings}) > 1:
        rising = [times for times in readings if (np.diff(times) > 0).all()]
        readings = rising or [times for times in readings if (np.diff(times) < 0).all()]
    if not readings:
        raise InputError(
            f"{where(0)} has {quoted(texts[0])}, and the dates' order depends on whether the "
            'day or the month is first. Give a date_format such as "%d/%m/%Y %H:%M".'
        )
    # Read the wrong way, each midnight would be a pause of a month.
    return min(readings, key=np.ptp)[codes]


def _seconds(times: Any) -> np.ndarray:
    return np.asarray((times - times.min()).to_numpy() / np.timedelta64(1, "s"))


def _durations(texts: pd.Index) -> pd.TimedeltaIndex:
    """12:30 is hours and minutes, unless other spellings beside it leave that in doubt."""
    if texts.str.fullmatch(r"\d+:\d\d").all():
        texts = texts + ":00"
    texts = texts.str.replace(f"^({_MINUTES})$", r"0:\1", regex=True)
    return pd.to_timedelta(texts.where(texts.str.fullmatch(_DURATION)), errors="coerce")


def _evenly(numbers: np.ndarray) -> np.ndarray:
    """Evenly spaced times for dates such as 20240131, which jump at the end of each month."""
    first = str(numbers[0])
    if first.startswith(("19", "20")) and (spelling := _COMPACT.get(len(first))):
        dates = pd.to_datetime(numbers.astype(str), format=spelling, errors="coerce")
        if dates.notna().all():
            return _seconds(dates)
    return numbers


def _spellings(sample: str) -> Iterator[str]:
    if sample[:4].isdecimal() and _fits(sample, "ISO8601"):
        yield "ISO8601"
        return
    if len(sample) > 64:
        return
    with warnings.catch_warnings(action="ignore"):
        # Nobody writes year, day, month.
        orders = [False] if sample[:4].isdecimal() else [False, True]
        guesses = [guess_datetime_format(sample, dayfirst) for dayfirst in orders]
    yield from (f for f in dict.fromkeys(guesses + _FORMATS) if f and _fits(sample, f))


def _fits(sample: str, spelling: str) -> bool:
    return not pd.isna(pd.to_datetime(sample, format=spelling, errors="coerce", utc=True))
