"""Checking `X` once, at the boundary, whichever form it comes in."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from klink_fast.data import Dataset, Windows
from klink_fast.errors import InputError
from klink_fast.estimators.targets import check_targets

Readings = np.ndarray | list[np.ndarray] | Windows

# Large inputs are worked through in blocks of about this many readings, to bound the temporaries.
BLOCK = 1 << 20
LARGEST = np.finfo(np.float32).max


def as_dataset(X: Any, y: Any = None, groups: Any = None) -> Dataset:
    """Checked, labelled cases. A `Dataset` brings its own `y` and `groups`, unless given."""
    data = X if isinstance(X, Dataset) else Dataset(X)
    readings = as_readings(data.X)
    y = labelled(X, y)
    groups = data.groups if groups is None else groups
    if groups is not None:
        groups = check_targets(groups, len(readings), "groups")
    return replace(data, X=readings, y=y, groups=groups)


def labelled(X: Any, y: Any) -> np.ndarray:
    """The checked targets of `X`: `y`, or its own if it is a `Dataset`."""
    if y is None and isinstance(X, Dataset):
        if X.y is None:
            raise InputError(f"{X.name or 'The data set'} has no labels, but they are needed here.")
        y = X.y
    return check_targets(y, len(X))


def column_names(X: Any) -> list[str] | None:
    """The sensor names that `X` carries, if any."""
    return X.sensor_names if isinstance(X, Dataset) else None


def as_readings(X: Any) -> Readings:
    """`X` as float (cases, sensors, time), as a list of (sensors, time), or as `Windows`."""
    if isinstance(X, Dataset):
        X = X.X
    if isinstance(X, Windows):
        _check_size(X.shape)
        _check_log(X)
        return X
    if isinstance(X, list | tuple) or (_holds_objects(X) and X.ndim == 1):
        return _from_cases(list(X))
    array = _as_floats(X, "X")
    if array.ndim not in (2, 3):
        raise InputError(
            f"X has shape {array.shape}, but must be (cases, sensors, time), or (cases, time) "
            "for one sensor."
        )
    _check_size(array.shape)
    array = array[:, None] if array.ndim == 2 else array
    for cases in blocks(array):
        _check_values(array[cases], cases.start)
    return array


def blocks(X: Readings, length: int = 0, size: int = BLOCK) -> Iterator[slice]:
    """Runs of cases that hold about `size` readings, each case counted as `length` at least."""
    sensors, time = X[0].shape
    step = max(size // (sensors * max(time, length)), 1)
    return (slice(start, start + step) for start in range(0, len(X), step))


def take(X: Readings, cases: np.ndarray) -> Readings:
    """The cases with these indices."""
    return [X[case] for case in cases] if isinstance(X, list) else X[cases]


def lengths(X: Readings) -> set[int]:
    """The distinct lengths of the cases."""
    return {case.shape[1] for case in X} if isinstance(X, list) else {X.shape[2]}


def check_sensor_names(names: Sequence[str], sensors: int) -> list[str]:
    """`names` as a list with one name for each sensor, no two alike."""
    if isinstance(names, str):
        raise InputError(f"sensor_names is the text {names!r}, but must be a list of names.")
    names = [str(name) for name in names]
    if len(names) != sensors:
        raise InputError(f"sensor_names has {len(names)} names, but X has {sensors} sensors.")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(f"sensor_names has duplicate names: {name!r} appears {count} times.")
    return names


def match_sensors(
    X: Readings, names: Sequence[str] | None, wanted: Sequence[str] | None, sensors: int
) -> Readings:
    """`X` with the model's sensors: by name if both sides have names, and else by position."""
    if names is not None and wanted is not None and list(names) != list(wanted):
        position = {name: i for i, name in enumerate(check_sensor_names(names, len(X[0])))}
        if absent := [name for name in wanted if name not in position]:
            raise InputError(
                f"X lacks {len(absent)} of the sensors that this model was fitted on, such as "
                f"{absent[0]!r}; it has {list(names[:8])}{' and more' * (len(names) > 8)}."
            )
        order = [position[name] for name in wanted]
        if isinstance(X, Windows):
            return replace(X, series=X.series[order])
        return [case[order] for case in X] if isinstance(X, list) else X[:, order]
    found, time = X[0].shape
    if found != sensors:
        hint = " Its axes must be (cases, sensors, time)." * (time == sensors or found == 1)
        raise InputError(f"X has {found} sensors, but this model was fitted on {sensors}.{hint}")
    return X


def _holds_objects(X: Any) -> bool:
    return isinstance(X, np.ndarray | pd.Series) and X.dtype == object


def _as_floats(values: Any, name: str) -> np.ndarray:
    """Float32 stays so. All else becomes float64, which keeps small changes of a large value."""
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        values = values.float() if values.dtype == torch.bfloat16 else values
    try:
        if isinstance(values, pd.DataFrame):
            values = values.to_numpy(np.float64, na_value=np.nan)
        elif isinstance(values, np.ma.MaskedArray):
            values = np.ma.filled(values.astype(np.float64), np.nan)
        array = np.asarray(values)
        if array.dtype.kind in "cmM":
            raise TypeError(f"its dtype is {array.dtype}")
        return array if array.dtype == np.float32 else array.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name} must be an array of real numbers ({error}). "
            "To load a file or a table, use klink_fast.data.read."
        ) from None


def _from_cases(items: list[Any]) -> Readings:
    _check_size((len(items),))
    cases = [np.atleast_2d(_as_floats(item, f"Case {i} of X")) for i, item in enumerate(items)]
    for i, case in enumerate(cases):
        if case.ndim != 2 or not case.size or np.ndim(items[i]) == 0:
            raise InputError(
                f"Case {i} of X has shape {np.shape(items[i])}, but must be (sensors, time) "
                "with at least one reading."
            )
        if len(case) != len(cases[0]):
            raise InputError(
                f"Case {i} of X has {len(case)} sensors, but case 0 has {len(cases[0])}. "
                "Each case must be (sensors, time)."
            )
        _check_values(case[None], i)
    return cases


def _check_size(shape: tuple[int, ...]) -> None:
    if 0 in shape:
        raise InputError(f"X has shape {shape}, but needs at least one case, sensor and reading.")


def _check_values(block: np.ndarray, first_case: int) -> None:
    if (bad := np.abs(block) > LARGEST).any():
        case, sensor, time = np.unravel_index(bad.argmax(), bad.shape)
        raise InputError(
            f"X is {block[case, sensor, time]:g} in case {first_case + case}, sensor {sensor}, "
            f"at time {time}, but readings must be finite in float32. Use NaN for a missing value."
        )


def _check_log(X: Windows) -> None:
    covered = X.covered()
    if X.conditions is not None and not np.isfinite(X.conditions[covered]).all():
        raise InputError("X.conditions must be finite at every step that lies in a window.")
    if (bad := (np.abs(X.series) > LARGEST).any(axis=0) & covered).any():
        step = bad.argmax()
        case = int(((X.starts <= step) & (step < X.starts + X.length)).argmax())
        _check_values(X[case][None], case)
