"""Which reader takes a file, and which options it takes."""

import codecs
import inspect
import re
from collections.abc import Callable
from numbers import Integral
from pathlib import Path
from typing import Any

from klink_fast.data.arff import holds_series, read_arff
from klink_fast.data.arrays import read_arrays
from klink_fast.data.cmapss import read_cmapss
from klink_fast.data.dataset import Dataset
from klink_fast.data.files import content_name
from klink_fast.data.locate import is_wisdm
from klink_fast.data.messages import listing
from klink_fast.data.published import read_har, read_isruc, read_wisdm
from klink_fast.data.tables import read_table
from klink_fast.data.ts import read_ts
from klink_fast.data.ucr import read_ucr, starts_with_a_case
from klink_fast.errors import InputError

READERS: dict[str, Callable[..., Dataset]] = {
    "ts": read_ts,
    "arff": read_arff,
    "ucr": read_ucr,
    "arrays": read_arrays,
    "table": read_table,
    "cmapss": read_cmapss,
    "uci-har": read_har,
    "wisdm": read_wisdm,
    "isruc": read_isruc,
}
_BY_SUFFIX = {".ts": "ts", ".csv": "table", ".parquet": "table", ".pq": "table"}
_BY_SUFFIX |= dict.fromkeys((".npy", ".npz", ".pt", ".pth"), "arrays")
_ROLES = ("label", "case", "group", "time", "sensor", "value")


def detect_format(path: Path, encoding: str | None) -> str:
    if path.is_dir():
        return "isruc" if (path / "ExtractedChannels").is_dir() else "uci-har"
    name = content_name(path)
    suffix = name.suffix.lower()
    if suffix in _BY_SUFFIX:
        return _BY_SUFFIX[suffix]
    if suffix == ".arff":
        return "arff" if holds_series(path, encoding) else "table"
    if is_wisdm(path):
        return "wisdm"
    if re.match(r"(?i)(train|test)_FD\d+", name.stem):
        return "cmapss"
    if suffix not in (".tsv", ".txt", ".dat", ".log", ""):
        raise InputError(
            f"{suffix} files are not read. Save it as CSV, or give format=... as one of "
            f"{listing(READERS)}."
        )
    as_in_the_archive = suffix == ".tsv" or name.stem.endswith(("_TRAIN", "_TEST"))
    return "ucr" if as_in_the_archive and starts_with_a_case(path, encoding) else "table"


def options_of(format: str) -> list[str]:
    return list(inspect.signature(READERS[format]).parameters)[1:]


def checked_options(options: dict[str, Any]) -> dict[str, Any]:
    """The options that are not None, in their JSON-able form."""
    checked = {}
    for name, value in options.items():
        if value is not None:
            if name in ("sensors", "ignore"):
                value = [value] if isinstance(value, str) else [str(item) for item in value]
            if need := _need(name, value):
                raise InputError(f"{name}={value!r}, but it must be {need}.")
            checked[name] = int(value) if name in ("window", "step") else value
    return checked


def _need(name: str, value: Any) -> str | None:
    """What the option must be, if it is not."""
    text = isinstance(value, str)
    match name:
        case "window" | "step":
            fits = isinstance(value, Integral) and 0 < int(value) < 2**31 and value is not True
            need = "a whole number of steps, 1 or more"
        case "format":
            fits, need = text and value in READERS, f"one of {listing(READERS)}"
        case "continuous":
            fits, need = isinstance(value, bool), "True or False"
        case "decimal":
            fits, need = value in (".", ","), '"." or ","'
        case "delimiter":
            fits, need = text and len(value) == 1 and value.isascii(), "one character"
        case "encoding":
            fits, need = text and _is_encoding(value), 'an encoding such as "cp1252"'
        case "date_format":
            fits, need = text, 'a format such as "%d/%m/%Y %H:%M"'
        case "sensors" | "ignore":
            return None
        case _ if name in _ROLES:
            fits = text or value is False or (name == "time" and isinstance(value, list))
            need = "a column's name, or False for none"
        case _:
            known = ["format", *(option for option in options_of("table") if option != "like")]
            raise InputError(f"There is no option {name!r}; there are {', '.join(known)}.")
    return None if fits else need


def _is_encoding(name: str) -> bool:
    try:
        codecs.lookup(name)
    except LookupError:
        return False
    return True
