"""`read`: from a source to a `Dataset`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from klink_fast.data.cmapss import read_cmapss
from klink_fast.data.dataset import Dataset
from klink_fast.data.description import shipped_description
from klink_fast.data.files import bare_name, reading
from klink_fast.data.labels import settle_labels
from klink_fast.data.ts import read_ts


def read(source: str | os.PathLike[str], *, like: Any = None, **options: Any) -> Dataset:
    """Read a .ts or C-MAPSS file."""
    path = Path(source).expanduser()
    options = {name: value for name, value in options.items() if value is not None}
    with reading(path):
        data = (read_ts if bare_name(path).suffix == ".ts" else read_cmapss)(path, **options)
        y = None if data.y is None else settle_labels(data.y, data.continuous)
    return replace(data, y=y, description=shipped_description(data.name))


def read_split(source: str | os.PathLike[str], **options: Any) -> tuple[Dataset, Dataset | None]:
    return read(source, **options), None


def demo_data() -> tuple[Dataset, Dataset]:
    """BasicMotions, which ships in the package: 40 + 40 cases of a watch's 6 sensors."""
    folder = Path(__file__).parent / "demo"
    return read(folder / "BasicMotions_TRAIN.ts.xz"), read(folder / "BasicMotions_TEST.ts.xz")
