"""A wide table, with one sensor a column, as series."""

import warnings

import numpy as np
import pandas as pd

from klink_fast.data import columns
from klink_fast.data.cells import parse_numbers, readings, text_columns
from klink_fast.data.columns import Roles
from klink_fast.data.messages import listing, quoted
from klink_fast.data.rows import Rows
from klink_fast.data.threads import in_threads
from klink_fast.errors import InputError


def gather(
    rows: Rows, roles: Roles, sensors: list[str] | None, decimal: str, cases: int
) -> tuple[list[str], np.ndarray]:
    """The sensors' names, and (sensors, cases, rows of each), with each case together in memory."""
    table, same_recording = rows.table, np.diff(rows.recording) == 0
    names = _names(table, roles, sensors, decimal)
    shape = cases, len(table) // cases
    series = np.zeros((cases, len(names), shape[1]), np.float32).swapaxes(0, 1)

    # Columns of plain numbers go in together. Few of them need a look of their own.
    chosen = table[names]
    done = np.array([isinstance(kind, np.dtype) and kind.kind in "iuf" for kind in chosen.dtypes])
    numeric = slice(None) if done.all() else done.copy()
    numbers = chosen.iloc[:, numeric].to_numpy().T
    with np.errstate(over="ignore"):
        series[numeric] = numbers.reshape(-1, *shape)
    if not sensors:
        done[numeric] = columns.wanders(numbers, same_recording)
    if (infinite := np.isinf(series)).any():
        done &= ~infinite.any((1, 2))
    if done.all():
        return names, series
    labels = pd.factorize(table[roles.label])[0] if roles.label else None

    def fill(part: tuple[int, pd.Series]) -> None:
        position, column = part
        values = _readings(column, decimal, bool(sensors))
        series[position] = values.reshape(shape)
        if not sensors:
            columns.check_sensor(names[position], values, same_recording, rows.times, labels)

    others = ((position, table[names[position]]) for position in np.flatnonzero(~done).tolist())
    list(in_threads(fill, others, len(table)))
    return names, series


def _names(table: pd.DataFrame, roles: Roles, sensors: list[str] | None, decimal: str) -> list[str]:
    names = columns.candidate_sensors(table, roles, decimal)
    remarks = [str(c.name) for c in text_columns(table[names]) if columns.is_remark(c, decimal)]
    names = [name for name in names if name not in remarks]
    if sensors:
        taken = roles.columns()
        asked = [name for name in sensors if name in table and name not in taken]
        names = columns.find_columns(sensors, list(dict.fromkeys(names + asked)), "sensors")
    elif remarks:
        warnings.warn(f"Left out, as text and not readings: {listing(remarks)}.", stacklevel=6)
    if not names:
        raise InputError(f"None of the columns {listing(table)} is a sensor. Give sensors=....")
    return names


def _readings(column: pd.Series, decimal: str, asked_for: bool) -> np.ndarray:
    try:
        return readings(column, decimal, np.float64)
    except InputError:
        name, filled = str(column.name), column.dropna()
        words = parse_numbers(filled, decimal)[1]
        if asked_for or words.mean() <= 0.5:
            raise
        evidence = f"holds text such as {quoted(filled.iloc[words.argmax()])}"
        raise columns.not_a_sensor(name, evidence, "label", "case", "group", "time") from None
