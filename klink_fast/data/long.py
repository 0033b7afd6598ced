"""A long table, with one reading a row, as series."""

import numpy as np
import pandas as pd

from klink_fast.data.cells import complete, place, readings
from klink_fast.data.columns import EVIDENCE, Roles, find_columns
from klink_fast.data.labels import first_of_each
from klink_fast.data.limits import check_size
from klink_fast.data.messages import quoted
from klink_fast.data.rows import Rows
from klink_fast.errors import InputError

# Sensors keep their own clocks if none of them reports at this share of the times.
_SHARED_CLOCK = 0.75


def pivot(
    rows: Rows, roles: Roles, sensors: list[str] | None, decimal: str
) -> tuple[Rows, list[str], np.ndarray]:
    """A row for each step, the sensors' names, and (sensors, steps)."""
    codes, spelt = pd.factorize(complete(rows.table[roles.sensor]).astype(str))
    names = list(spelt[pd.Series(rows.table.index).groupby(codes).min().argsort()])
    names = find_columns(sensors, names, "sensors") if sensors else names
    sensor = pd.Index(names).get_indexer(spelt)[codes]
    rows, sensor = rows[sensor >= 0], sensor[sensor >= 0]
    table, recording, times = rows.table, pd.factorize(rows.recording, sort=True)[0], rows.times
    if times is None:
        times = table.groupby([recording, sensor]).cumcount().to_numpy()
    step = table.groupby([recording, times]).ngroup().to_numpy()
    cell = step * len(names) + sensor
    if not np.diff(np.sort(cell)).all():
        again = int(pd.Index(cell).duplicated().argmax())
        raise InputError(
            f"{place(table, again)} gives {quoted(names[sensor[again]])} a second value at "
            "one time. Give group=... or case=... if a column tells recordings apart."
        )
    if roles.label:
        _check_labels(table[roles.label], step)
    counts = np.bincount(sensor)
    if EVIDENCE <= counts.max() < _SHARED_CLOCK * (step.max() + 1):
        order = np.argsort(step, kind="stable")
        table, recording, times = table.iloc[order], recording[order], times[order]
        sensor = sensor[order]
        step = _rounds(recording, sensor, step[order])

    first = np.full(step.max() + 1, len(step))
    np.minimum.at(first, step, np.arange(len(step)))
    check_size(4 * len(names) * len(first), 4 * len(table), "With its gaps filled")
    series = np.full((len(names), len(first)), np.nan, np.float32)
    series[sensor, step] = readings(table[roles.value], decimal)
    steps = table.iloc[first].copy()
    if roles.label:
        steps[roles.label] = first_of_each(table[roles.label], step).array
    return Rows(steps, recording[first], times[first]), names, series


def _check_labels(labels: pd.Series, step: np.ndarray) -> None:
    differs = labels != first_of_each(labels, step).array.take(step)
    if (other := np.flatnonzero(differs.fillna(False) & labels.notna())).size:
        raise InputError(
            f"{place(labels, other[0])} has {quoted(labels.iloc[other[0]])} in "
            f"{quoted(labels.name)}, which differs between sensors at one time."
        )


def _rounds(recording: np.ndarray, sensor: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Join the steps of sensors that report in turn: a round ends when one reports again."""
    previous = pd.Series(step).groupby([recording, sensor]).shift(fill_value=-1).to_numpy()
    opens = np.diff(recording, prepend=-1) != 0
    latest = pd.Series(np.where(opens, step, previous)).groupby(step).max().tolist()
    starts, start = np.zeros(len(latest), bool), 0
    for each, seen in enumerate(latest):
        if seen >= start:
            starts[each], start = True, each
    return (np.cumsum(starts) - 1)[step]
