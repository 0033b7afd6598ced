"""Cases from a table, long or wide, or from a log cut into windows."""

import re
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from klink_fast.data import columns, logs
from klink_fast.data.arff import load_arff_table
from klink_fast.data.cells import SWITCHES, decimal_mark, is_text, parse_numbers, place, readings
from klink_fast.data.columns import Roles
from klink_fast.data.dataset import Dataset
from klink_fast.data.delimited import load_delimited
from klink_fast.data.files import content_name
from klink_fast.data.frames import from_pandas, load_parquet
from klink_fast.data.labels import first_of_each, is_continuous, runs
from klink_fast.data.long import pivot
from klink_fast.data.rows import in_order, stamps
from klink_fast.data.spellings import one_spelling, settle_ids, without_unknown
from klink_fast.data.wide import gather
from klink_fast.errors import InputError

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
    like = like or {}
    given = {"label": label, "case": case, "group": group, "time": time}
    given |= {"sensor": sensor, "value": value}

    def spelt(names: list[str]) -> set[str]:
        return columns.may_be_no_readings(names, [like, given | {"ignore": ignore}])

    table, decimal = _load(source, delimiter, encoding, decimal, spelt)
    ignore = columns.find_columns(ignore, list(table), "ignore") if ignore else like.get("ignore")
    table = table.drop(columns=ignore, errors="ignore") if ignore else table
    for role, name in like.items():
        if role in given and given[role] is None:
            given[role] = _inherited(role, name, table)
    decimal = decimal or decimal_mark(table)
    roles = columns.assign_roles(table, given, sensors or [], decimal)
    for role in ("case", "group", "sensor"):
        if (name := getattr(roles, role)) and is_text(table[name]):
            table[name] = settle_ids(table[name], role, bool(given[role]), decimal)

    rows = in_order(table, roles, decimal, date_format)
    if roles.sensor:
        rows, names, series = pivot(rows, roles, sensors, decimal)
    else:
        lengths = np.bincount(rows.recording)
        stacked = roles.case and not window and lengths.min() == lengths.max()
        names, series = gather(rows, roles, sensors, decimal, len(lengths) if stacked else 1)

    table, lengths = rows.table, np.bincount(rows.recording)
    labels, continuous = _labels(table, roles, decimal, continuous, bool(given["label"]))
    spells = None if labels is None else runs(labels)
    flicker = spells is not None and not continuous and bool(spells.mean() < 2)
    if not (roles.time or roles.case or roles.sensor or window or like):
        columns.check_is_log(names, flicker)
    # After training on whole cases, a table with no case column is one case.
    whole_cases = roles.case or ("case" in like and "window" not in like)
    if whole_cases and not window and not step and _one_label_each(labels, spells, rows.recording):
        X: Any = _cases(series, lengths)
        lasts = table[roles.columns()].iloc[np.cumsum(lengths) - 1]
        labels = None if labels is None else _case_labels(labels, rows.recording)
        ids, owner, period = lasts[roles.case] if roles.case else None, roles.group, None
    else:
        # No class changes at almost every step, but a count such as remaining life does.
        if flicker and continuous is None:
            continuous = True
        window = window or logs.default_window(lengths, None if continuous else spells)
        step = step or max(window // 2, 1)
        X = logs.cut(series.reshape(len(series), -1), rows, window, step)
        if labels is not None:
            X, labels = logs.with_labels(X, labels, continuous)
        lasts = table[roles.columns()].iloc[X.starts + window - 1]
        ids, owner = _window_ids(lasts, roles), roles.group or roles.case
        period = logs.period(rows, like.get("period"))
    y, groups = _array(labels), _array(lasts[owner] if owner else None)
    options = {role: name or given[role] for role, name in asdict(roles).items()}
    options |= {
        "sensors": names,
        "ignore": ignore,
        "window": window,
        "step": step,
        "period": period,
    }
    return Dataset(X, y, names, groups, continuous=continuous, options=options, ids=_array(ids))


def _cases(series: np.ndarray, lengths: np.ndarray) -> np.ndarray | list[np.ndarray]:
    if lengths.min() < lengths.max():
        return np.split(series.reshape(len(series), -1), np.cumsum(lengths)[:-1], axis=1)
    return np.ascontiguousarray(series.reshape(len(series), len(lengths), -1).swapaxes(0, 1))


def _load(
    source: Path | pd.DataFrame,
    delimiter: str | None,
    encoding: str | None,
    decimal: str | None,
    spelt: Callable[[list[str]], set[str]],
) -> tuple[pd.DataFrame, str | None]:
    if isinstance(source, pd.DataFrame):
        return from_pandas(source), decimal
    suffix = content_name(source).suffix.lower()
    if suffix in (".parquet", ".pq"):
        return load_parquet(source), decimal
    if suffix == ".arff":
        return load_arff_table(source, encoding), decimal
    return load_delimited(source, delimiter, encoding, decimal, spelt)


def _inherited(role: str, name: Any, table: pd.DataFrame) -> Any:
    """A column that this table lacks is looked for by name again."""
    if not name or all(part in table for part in ([name] if isinstance(name, str) else name)):
        return name
    # Another column that is named like a label is not the one that was learned.
    return False if role == "label" else None


def _array(column: pd.Series | None) -> np.ndarray | None:
    if column is None:
        return None
    return column.to_numpy(object, na_value=None) if is_text(column) else column.to_numpy()


def _window_ids(lasts: pd.DataFrame, roles: Roles) -> pd.Series:
    """Where each window ends. `groups` tells whose it is, but holds only one of group and case."""
    ends = stamps(lasts, roles) if roles.time else lasts.index.to_series()
    if roles.group and roles.case:
        return lasts[roles.case].astype(str) + " " + ends.astype(str).to_numpy()
    return ends


def _labels(
    table: pd.DataFrame, roles: Roles, decimal: str, continuous: bool | None, chosen: bool
) -> tuple[pd.Series | None, bool | None]:
    """Each row's label, NA if it has none, and whether they are quantities."""
    if not roles.label:
        return None, None
    labels, distinct = without_unknown(table[roles.label])
    if distinct.empty:
        return None, None
    if continuous is None:
        name = columns.plain_name(roles.label)
        numbers, words = parse_numbers(distinct, decimal)
        switch = re.fullmatch("|".join(SWITCHES), str(distinct.iloc[0]), re.IGNORECASE)
        if words.any() or switch or "class" in name.split("_"):
            continuous = False
        else:
            known = numbers[~np.isnan(numbers)]
            continuous = name in ("rul", "remaining_life") or is_continuous(known)
    if continuous:
        labels = pd.Series(readings(labels, decimal, np.float64), labels.index)
    elif is_text(labels):
        labels = one_spelling(labels, distinct, "label", chosen, decimal)
    return labels, continuous


def _one_label_each(labels: pd.Series | None, spells: np.ndarray | None, owner: np.ndarray) -> bool:
    """For rows that are in order of their owner."""
    if labels is None or spells is None:
        return True
    owner = owner[labels.notna()]
    changes = np.cumsum(spells)[:-1]
    return bool((owner[changes] != owner[changes - 1]).all())


def _case_labels(labels: pd.Series, recording: np.ndarray) -> pd.Series:
    y = first_of_each(labels, recording)
    if y.isna().any():
        row = int(np.searchsorted(recording, y.isna().argmax()))
        raise InputError(f"{place(labels, row)} belongs to a case that has no label.")
    return y
