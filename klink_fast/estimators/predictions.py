"""Predictions as a CSV file that a program or a spreadsheet can open."""

import csv
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from klink_fast.data import Dataset
from klink_fast.errors import InputError
from klink_fast.training import write_atomically

_HEADER = ["case", "prediction"]
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def predictions_csv(estimator: Any, data: Dataset, probabilities: bool = False) -> str:
    """A row for each case: its id or number, its prediction, any chances asked for, its group."""
    header, ids = list(_HEADER), range(len(data)) if data.ids is None else data.ids
    if not probabilities:
        columns = [ids, estimator.predict(data)]
    elif hasattr(estimator, "predict_proba"):
        chances = estimator.predict_proba(data)
        columns = [ids, estimator.classes_[chances.argmax(axis=1)], *chances.T]
        header += [f"p_{label}" for label in estimator.classes_]
    else:
        raise InputError("--probabilities needs a classifier, but this model is a regressor.")
    if data.groups is not None:
        columns.append(data.groups)
        header.append("group")
    # Told to end lines with LF, the writer would leave a label with a CR in it unquoted.
    lines: list[str] = []
    writer = csv.writer(SimpleNamespace(write=lines.append))
    writer.writerows(map(_cell, row) for row in [header, *zip(*columns, strict=True)])
    return "".join(line.removesuffix("\r\n") + "\n" for line in lines)


def write_predictions(path: Path, text: str) -> None:
    """Write `text` to `path`, which may replace earlier predictions but no other file."""
    start = ",".join(_HEADER).encode()
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(start)) not in (b"", start):
                raise InputError(f"{path} exists and is not a predictions file. Choose another.")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, text.encode())


def _cell(value: Any) -> str:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    text = str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
