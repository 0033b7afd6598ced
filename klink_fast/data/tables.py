"""Cases from a table, long or wide, or from a log cut into windows."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from klink_fast.data import columns
from klink_fast.data.arff import load_arff_table
from klink_fast.data.cells import decimal_mark, is_text, parse_numbers, place, readings
from klink_fast.data.columns import Roles
from klink_fast.data.dataset import Dataset
from klink_fast.data.files import content_name
from klink_fast.data.frames import from_pandas, load_delimited, load_parquet
from klink_fast.data.labels import is_continuous
from klink_fast.data.limits import check_size
from klink_fast.data.messages import listing, quoted
from klink_fast.data.series import stack_if_equal
from klink_fast.data.times import parse_times
from klink_fast.data.windows import Windows, window_starts
from klink_fast.errors import InputError

DEFAULT_WINDOW = 64
_SHORTEST_DEFAULT_WINDOW = 8
Column = str | bool | None


def read_table(
    source: Path | pd.DataFrame,
    *,
    label: Column = None,
    case: Column = None,
    group: Column = None,
    time: Column | list[str] = None,
    sensor: Column = None,
    value: Column = None,
    sensors: list[str] | None = None,
    ignore: list[str] | None = None,
    window: int | None = None,
    step: int | None = None,
    continuous: bool | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    date_format: str | None = None,
    encoding: str | None = None,
    like: dict[str, Any] | None = None,
) -> Dataset:
    """Rows are steps in time, and either columns are sensors (wide) or one names them (long).

    `like` holds an earlier table's roles, which apply where this table has their columns.
    """
    table = _load(source, delimiter, encoding)
    table = table.drop(columns=columns.find_columns(ignore or [], list(table), "ignore"))
    given = {"label": label, "case": case, "group": group, "time": time}
    given |= {"sensor": sensor, "value": value}
    for role, name in (like or {}).items():
        if role in given and given[role] is None:
            given[role] = _inherited(role, name, table)
    decimal = decimal or decimal_mark(table)
    roles = columns.assign_roles(table, given, sensors or [], decimal)

    recording = _recordings(table, roles)
    times = _times(table, roles, decimal, date_format)
    order = _order(table, roles, recording, times)
    table, recording = table.iloc[order], recording[order]
    times = None if times is None else times[order]
    if roles.sensor:
        table, recording, names, series = _pivot(table, roles, recording, times, sensors, decimal)
    else:
        names, series = _wide(table, roles, recording, times, sensors, decimal)

    lengths = np.bincount(recording)
    labels, continuous = _labels(table, roles, decimal, continuous)
    flicker = labels is not None and not continuous and _runs(labels).mean() < 2
    if not (roles.time or roles.case or roles.sensor or window or like):
        columns.check_is_log(names, flicker)
    # After training on whole cases, a table with no case column is one case.
    whole_cases = roles.case or ("case" in (like or {}) and "window" not in (like or {}))
    if whole_cases and not window and not step and _one_label_each(labels, recording):
        X: Any = _cases(series, lengths)
        rows = np.cumsum(lengths) - 1
        y = None if labels is None else _case_labels(labels, recording)
        ids = _text_or_values(table[roles.case].iloc[rows]) if roles.case else None
        owner = roles.group
    else:
        # No class changes at almost every step, but a count such as remaining life does.
        if flicker and continuous is None:
            continuous = True
        window = window or _default_window(lengths, None if continuous else labels)
        step = step or max(window // 2, 1)
        X, y = _windows(series, lengths, window, step, labels, continuous)
        rows = X.starts + window - 1
        ids = _stamps(table, roles).to_numpy()[rows] if roles.time else table.index.to_numpy()[rows]
        owner = roles.group or roles.case
    groups = _text_or_values(table[owner].iloc[rows]) if owner else None
    options = {role: name or given[role] for role, name in asdict(roles).items()}
    options |= {"sensors": names, "window": window, "step": step}
    return Dataset(X, y, names, groups, continuous=continuous, options=options, ids=ids)


def _load(source: Path | pd.DataFrame, delimiter: str | None, encoding: str | None) -> pd.DataFrame:
    if isinstance(source, pd.DataFrame):
        return from_pandas(source)
    suffix = content_name(source).suffix.lower()
    if suffix in (".parquet", ".pq"):
        return load_parquet(source)
    if suffix == ".arff":
        return load_arff_table(source, encoding)
    return load_delimited(source, delimiter, encoding)


def _inherited(role: str, name: Any, table: pd.DataFrame) -> Any:
    """A column that this table lacks is looked for by name again."""
    if not name or all(part in table for part in ([name] if isinstance(name, str) else name)):
        return name
    # Another column that is named like a label is not the one that was learned.
    return False if role == "label" else None


def _complete(table: pd.DataFrame, name: str) -> pd.Series:
    if (missing := np.flatnonzero(table[name].isna())).size:
        raise InputError(
            f"{place(table, missing[0])} has nothing in {quoted(name)}. "
            "Fill it in, or delete the row if it holds units or totals."
        )
    return table[name]


def _text_or_values(column: pd.Series) -> np.ndarray:
    return column.to_numpy(object, na_value=None) if is_text(column) else column.to_numpy()


def _recordings(table: pd.DataFrame, roles: Roles) -> np.ndarray:
    """(rows,), numbered as they first appear. Two subjects may each have a trial 1."""
    keys = [_complete(table, name) for name in (roles.group, roles.case) if name]
    return (
        table.groupby(keys, sort=False).ngroup().to_numpy() if keys else np.zeros(len(table), int)
    )


def _stamps(table: pd.DataFrame, roles: Roles) -> pd.Series:
    first, *others = (_complete(table, name) for name in roles.time)
    return first.astype(str).str.cat([c.astype(str) for c in others], " ") if others else first


def _times(
    table: pd.DataFrame, roles: Roles, decimal: str, date_format: str | None
) -> np.ndarray | None:
    if not roles.time:
        return None
    stamps = _stamps(table, roles)
    # Whole numbers stay text here: nanoseconds since 1970 do not fit a float.
    if is_text(stamps) and not date_format and not stamps.str.isdecimal().all():
        numbers, _ = parse_numbers(stamps, decimal)
        if np.isfinite(numbers).all():
            return numbers
    return parse_times(stamps, partial(place, table), date_format)


def _order(
    table: pd.DataFrame, roles: Roles, recording: np.ndarray, times: np.ndarray | None
) -> np.ndarray:
    """Rows by recording and time. A coarse clock may repeat a time, but not come back to one."""
    as_written = np.argsort(recording, kind="stable")
    if times is None:
        return as_written
    order = np.lexsort((times, recording))
    tied = np.flatnonzero((np.diff(times[order]) == 0) & (np.diff(recording[order]) == 0))
    if tied.size and not roles.sensor and not np.array_equal(order, as_written):
        raise InputError(
            f"{place(table, order[tied[0] + 1])} has the same time as "
            f"{place(table, order[tied[0]]).lower()}, and the rows are not in order of time. "
            "Give case=... if a column tells recordings apart, or time=False to keep the "
            "rows' order."
        )
    return order


def _wide(
    table: pd.DataFrame,
    roles: Roles,
    recording: np.ndarray,
    times: np.ndarray | None,
    sensors: list[str] | None,
    decimal: str,
) -> tuple[list[str], np.ndarray]:
    """The sensors' names, and (sensors, rows)."""
    names = columns.candidate_sensors(table, roles, decimal)
    if sensors:
        asked = [name for name in sensors if name in table and name not in roles.columns()]
        names = columns.find_columns(sensors, list(dict.fromkeys(names + asked)), "sensors")
    if not names:
        raise InputError(f"None of the columns {listing(table)} is a sensor. Give sensors=....")
    labels = pd.factorize(table[roles.label])[0] if roles.label else None
    same_recording = np.diff(recording) == 0
    series = np.empty((len(names), len(table)), np.float32)
    for row, name in zip(series, names, strict=True):
        try:
            row[:] = values = readings(table[name], decimal, np.float64)
        except InputError:
            if sensors or parse_numbers(table[name], decimal)[1].mean() <= 0.5:
                raise
            evidence = f"holds text such as {quoted(table[name].dropna().iloc[0])}"
            raise columns.not_a_sensor(name, evidence, "label", "case", "group", "time") from None
        if not sensors:
            columns.check_sensor(name, values, same_recording, times, labels)
    return names, series


def _pivot(
    table: pd.DataFrame,
    roles: Roles,
    recording: np.ndarray,
    times: np.ndarray | None,
    sensors: list[str] | None,
    decimal: str,
) -> tuple[pd.DataFrame, np.ndarray, list[str], np.ndarray]:
    """A long table's row and recording for each step, its sensors' names, and (sensors, steps)."""
    spelt = _complete(table, str(roles.sensor)).astype(str)
    names = list(spelt.sort_index().unique())
    names = columns.find_columns(sensors, names, "sensors") if sensors else names
    sensor = pd.Index(names).get_indexer(spelt)
    if times is None:
        times = table.groupby([recording, sensor]).cumcount().to_numpy()
    step = table.groupby([recording, times]).ngroup().to_numpy()
    used = sensor >= 0
    if (again := np.flatnonzero(pd.Index(step * len(names) + sensor).duplicated() & used)).size:
        raise InputError(
            f"{place(table, again[0])} gives {quoted(spelt.iloc[again[0]])} a second value at one "
            "time. Give case=... if a column tells recordings apart."
        )
    _, first = np.unique(step, return_index=True)
    check_size(4 * len(names) * len(first), 4 * len(table), "With its gaps filled")
    series = np.full((len(names), len(first)), np.nan, np.float32)
    series[sensor[used], step[used]] = readings(table[roles.value][used], decimal)
    steps = table.iloc[first].copy()
    if roles.label:
        if not _one_label_each(table[roles.label], step):
            raise InputError(f"{quoted(roles.label)} differs between sensors at one time.")
        steps[roles.label] = table[roles.label].groupby(step).first().array
    return steps, recording[first], names, series


def _labels(
    table: pd.DataFrame, roles: Roles, decimal: str, continuous: bool | None
) -> tuple[pd.Series | None, bool | None]:
    """Each row's label, NA if it has none, and whether they are quantities."""
    if not roles.label:
        return None, None
    labels = table[roles.label]
    labels = labels.mask(labels.isin(["?"])) if is_text(labels) else labels
    if labels.isna().all():
        return None, None
    if continuous is None:
        name = columns.plain_name(roles.label)
        numbers, words = parse_numbers(labels.dropna().drop_duplicates(), decimal)
        if words.any() or labels.dtype.kind == "b" or "class" in name.split("_"):
            continuous = False
        else:
            known = numbers[~np.isnan(numbers)]
            continuous = name in ("rul", "remaining_life") or is_continuous(known)
    if continuous:
        labels = pd.Series(readings(labels, decimal, np.float64), labels.index)
    return labels, continuous


def _one_label_each(labels: pd.Series | None, owner: np.ndarray) -> bool:
    return labels is None or labels.groupby(owner).nunique().max() <= 1


def _case_labels(labels: pd.Series, recording: np.ndarray) -> np.ndarray:
    y = labels.groupby(recording).first()
    if y.isna().any():
        row = int(np.searchsorted(recording, y.isna().argmax()))
        raise InputError(f"{place(labels, row)} belongs to a case that has no label.")
    return _text_or_values(y)


def _cases(series: np.ndarray, lengths: np.ndarray) -> np.ndarray | list[np.ndarray]:
    return stack_if_equal(np.split(series, np.cumsum(lengths)[:-1], axis=1))


def _runs(labels: pd.Series) -> np.ndarray:
    """The lengths of the runs of one label."""
    codes = pd.factorize(labels.dropna())[0]
    return np.diff(np.flatnonzero(np.diff(codes, prepend=-1, append=-1)))


def _default_window(lengths: np.ndarray, classes: pd.Series | None) -> int:
    """Short enough for every recording to give a window, and for most to hold one class."""
    usual = DEFAULT_WINDOW if classes is None else int(np.median(_runs(classes)))
    window = max(min(DEFAULT_WINDOW, usual, lengths.min()), _SHORTEST_DEFAULT_WINDOW)
    return int(min(window, lengths.max()))


def _windows(
    series: np.ndarray,
    lengths: np.ndarray,
    window: int,
    step: int,
    labels: pd.Series | None,
    continuous: bool | None,
) -> tuple[Windows, np.ndarray | None]:
    windows = Windows(series, window_starts(lengths, window, step), window)
    if labels is None:
        return windows, None
    # The class in the middle fills most of a window in which the class changes once.
    y = labels.iloc[windows.starts + (window - 1 if continuous else window // 2)]
    if y.isna().all():
        raise InputError(f"With window={window} and step={step}, no window falls on a label.")
    return windows[y.notna().to_numpy()], _text_or_values(y.dropna())
