"""NASA's C-MAPSS turbofan runs (Saxena, Goebel, Simon and Eklund, 2008), as published."""

from pathlib import Path

import numpy as np

from klink_fast.data.dataset import Dataset
from klink_fast.data.files import bare_name, find_file, reading
from klink_fast.data.limits import check_size
from klink_fast.data.series import read_matrix
from klink_fast.data.windows import Windows, window_starts
from klink_fast.errors import InputError

# The other seven of the 21 sensors say nothing about wear.
SENSORS = (2, 3, 4, 7, 8, 9, 11, 12, 13, 14, 15, 17, 20, 21)
# Wear does not show earlier than this many cycles before failure, so labels are capped here.
MAX_LIFE = 125


def read_cmapss(path: Path, *, window: int = 50, step: int = 1) -> Dataset:
    """Every window of a training file, or each engine's last window of a `test_` file."""
    rows = read_matrix(path)
    if rows.shape[1] != 26 or not (np.abs(rows[:, :3]) < 2**24).all():
        raise InputError(
            f"C-MAPSS rows have 26 numbers (unit, cycle, 3 settings, 21 sensors), the first "
            f"three never missing; these have {rows.shape[1]}."
        )
    rows = rows[np.lexsort((rows[:, 1], rows[:, 0]))]
    engines, firsts, lengths = np.unique(
        rows[:, 0].astype(int), return_index=True, return_counts=True
    )
    lasts = firsts + lengths - 1

    stem = bare_name(path).stem
    if stem.lower().startswith("test"):
        # An engine with fewer cycles than a window repeats its first row in front.
        check_size(engines.size * window * rows[0].nbytes, rows.nbytes, f"With window={window}")
        rows = rows[np.maximum(lasts[:, None] + np.arange(1 - window, 1), firsts[:, None]).ravel()]
        starts = np.arange(len(engines)) * window
        life = _true_life(find_file(path.parent, f"RUL{stem[4:]}.txt"), engines)
    else:
        starts = window_starts(lengths, window, step)
        life = (np.repeat(rows[lasts, 1], lengths) - rows[:, 1])[starts + window - 1]

    series = np.ascontiguousarray(rows[:, np.add(SENSORS, 4)].T, np.float32)
    # Adding zero turns -0.0 into 0.0.
    conditions = rows[:, 2].astype(float).round(1) + 0.0
    return Dataset(
        Windows(series, starts, window, conditions),
        None if life is None else np.minimum(life, MAX_LIFE),
        sensor_names=[f"s{number}" for number in SENSORS],
        groups=rows[starts, 0].astype(int),
        name=stem.rpartition("_")[2].upper(),
        continuous=True,
        options={"window": window, "step": step},
    )


def _true_life(path: Path | None, engines: np.ndarray) -> np.ndarray | None:
    if path is None:
        return None
    with reading(path.name):
        life = read_matrix(path).ravel()
    if engines.min() < 1 or engines.max() > len(life):
        raise InputError(
            f"{path.name} has {len(life)} lines, one for each engine from 1, "
            f"but the engines run from {engines.min()} to {engines.max()}."
        )
    return life[engines - 1]
