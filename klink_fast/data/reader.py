"""`read`: from a file, a folder, a name or a DataFrame to a `Dataset`."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from klink_fast.data.arrays import holds_both_splits
from klink_fast.data.columns import find_columns
from klink_fast.data.dataset import Cases, Dataset
from klink_fast.data.description import Description, load_description, shipped_description
from klink_fast.data.files import content_name, reading
from klink_fast.data.formats import READERS, checked_options, detect_format, options_of
from klink_fast.data.labels import settle_labels
from klink_fast.data.locate import locate, set_name
from klink_fast.data.windows import Windows
from klink_fast.errors import InputError

PathLike = str | os.PathLike[str]
type Source = PathLike | pd.DataFrame
# What carries over to a file that is read `like` another, beside the roles of a table's columns.
_INHERITED = (
    "sensors",
    "window",
    "step",
    "continuous",
    "delimiter",
    "decimal",
    "date_format",
    "encoding",
)


def read(
    source: Source,
    *,
    split: str | None = None,
    folder: PathLike | None = None,
    description: Description | PathLike | None = None,
    like: dict[str, Any] | None = None,
    **options: Any,
) -> Dataset:
    """Read time series as they are: unscaled, with NaN for gaps, and labels as they are spelt.

    Args:
        source: A file, a folder, a public data set's name, or a DataFrame.
        split: "train" (the default) or "test", where the source has both.
        folder: Where named data sets lie; by default `$KLINK_FAST_DATA`.
        description: The task, sensors and labels in words, or a TOML file of them.
        like: An earlier `Dataset.options`, to read this source the same way. Its sensors come
            in the same order, and it may lack labels.
        **options: `format`; a table's `label`, `case`, `group`, `time`, `sensor` and `value`
            columns (False for none); `sensors` and `ignore`; `window` and `step`; `continuous`;
            `delimiter`, `decimal`, `date_format` and `encoding`. See docs/data.md.
    """
    parts = _parts(source, folder)
    if (split or "train") not in parts:
        raise InputError(f"split={split!r}, but {_title(source)} has only {' and '.join(parts)}.")
    return _read(parts[split or "train"], split, description, like or {}, checked_options(options))


def read_split(
    source: Source, *, folder: PathLike | None = None, **options: Any
) -> tuple[Dataset, Dataset | None]:
    """The training part, and the test part if there is one, read alike. Arguments as `read`."""
    train = read(source, folder=folder, **options)
    if not has_test(source, folder):
        return train, None
    description = options.get("description")
    return train, read(
        source, split="test", folder=folder, description=description, like=train.options
    )


def has_test(source: Source, folder: PathLike | None = None) -> bool:
    """Whether the source has a test part beside its training part."""
    return "test" in _parts(source, folder)


def demo_data() -> tuple[Dataset, Dataset]:
    """BasicMotions, which ships in the package: 40 + 40 cases of a watch's 6 sensors."""
    folder = Path(__file__).parent / "demo"
    return read(folder, split="train"), read(folder, split="test")


def _title(source: Source) -> str:
    return "The DataFrame" if isinstance(source, pd.DataFrame) else str(source)


def _parts(source: Source, folder: PathLike | None) -> dict[str, Any]:
    if isinstance(source, pd.DataFrame):
        return {"train": source}
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"source is a {type(source).__name__}, but must be a path, a name or a DataFrame."
        )
    with reading(source):
        parts = locate(source, folder)
        return {"test": parts["train"]} | parts if holds_both_splits(parts["train"]) else parts


def _read(
    source: Path | pd.DataFrame,
    split: str | None,
    description: Description | PathLike | None,
    like: dict[str, Any],
    given: dict[str, Any],
) -> Dataset:
    if description is not None and not isinstance(description, Description):
        description = load_description(description)
    options = {name: like[name] for name in _INHERITED if name in like} | given
    with reading(_title(source)):
        format = _format(source, like, options)
        taken = options_of(format)
        for name, value in given.items():
            for_all = name in ("format", "continuous", "sensors") or (name, value) == (
                "label",
                False,
            )
            if name not in taken and not for_all:
                raise InputError(f"{name}={value!r} does not apply to the format {format!r}.")
        arguments = options | {"split": split, "like": like}
        data = READERS[format](source, **{n: arguments[n] for n in taken if n in arguments})

        data = _with_labels(data, options)
        if isinstance(source, Path):
            data = replace(data, name=data.name or set_name(source))
        # A table may have a public set's name, and its columns in any order.
        if description is not None or format != "table":
            data = _with_description(data, description)
        if format != "table" and "sensors" in options:
            data = _with_sensors(data, options["sensors"], insist="sensors" in given)
    used = options | {"format": format, "continuous": data.continuous} | data.options
    used |= {"sensors": data.sensor_names, "suffix": _suffix(source)}
    return replace(data, options={name: v for name, v in used.items() if v is not None})


def _suffix(source: Path | pd.DataFrame) -> str | None:
    return content_name(source).suffix.lower() if isinstance(source, Path) else None


def _format(source: Path | pd.DataFrame, like: dict[str, Any], options: dict[str, Any]) -> str:
    if isinstance(source, pd.DataFrame):
        return "table"
    if "format" in options:
        return options["format"]
    # A format that was told by a file's name or by the user holds for files of the same kind.
    if like.get("suffix") == _suffix(source) and like.get("format") in READERS:
        return like["format"]
    return detect_format(source, options.get("encoding"))


def _with_labels(data: Dataset, options: dict[str, Any]) -> Dataset:
    y = data.y
    if y is None or options.get("label") is False or (y.dtype == object and set(y) <= {"?", ""}):
        return replace(data, y=None, continuous=None)
    continuous = options.get("continuous", data.continuous)
    return replace(data, y=settle_labels(y, continuous), continuous=continuous)


def _with_description(data: Dataset, description: Description | None) -> Dataset:
    classes = [] if data.y is None or data.continuous else [str(c) for c in pd.unique(data.y)]
    facts = data.num_sensors, data.sensor_names, classes
    if description is not None:
        return replace(data, description=description.matched(*facts))
    # A file may share a public set's name and nothing else.
    with suppress(InputError):
        if shipped := shipped_description(data.name):
            return replace(data, description=shipped.matched(*facts))
    return data


def _with_sensors(data: Dataset, sensors: list[str], insist: bool) -> Dataset:
    if data.sensor_names is None:
        if insist:
            raise InputError("sensors=... chooses by name, but this file names no sensors.")
        return data
    names = find_columns(sensors, data.sensor_names, "sensors")
    if names == data.sensor_names:
        return data
    rows = [data.sensor_names.index(name) for name in names]
    X: Cases = (
        replace(data.X, series=data.X.series[rows])
        if isinstance(data.X, Windows)
        else np.asarray(data.X)[:, rows]
    )
    description = data.description
    if description and isinstance(texts := description.sensors, list):
        description = replace(description, sensors=[texts[row] for row in rows])
    return replace(data, X=X, sensor_names=names, description=description)
