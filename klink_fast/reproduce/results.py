"""The one file that holds every run's result."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock

from klink_fast.errors import InputError
from klink_fast.training import write_atomically

METRICS = ("accuracy", "macro_f1", "rmse", "score")
PROTOCOLS = ("honest", "authors")
KEY = ["paper", "study", "setup", "dataset", "variant", "seed"]
FIGURES = [f"{protocol}_{metric}" for protocol in PROTOCOLS for metric in METRICS]
_TEXTS = [*KEY[:-1], "status", "device", "version", "fingerprint"]
COLUMNS = [*KEY, *FIGURES, "status", "epochs", "members", "seconds", *_TEXTS[-3:]]


class Results:
    """`results.csv` in a folder, with a row for each run. Several processes may add to it."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        self.path = self.folder / "results.csv"

    def read(self) -> pd.DataFrame:
        """The latest row of each trial."""
        return self._rows().drop_duplicates(KEY, keep="last").reset_index(drop=True)

    def add(self, row: Mapping[str, Any]) -> None:
        """Append a row. The file is whole at every moment."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".results.lock"):
            rows = pd.DataFrame([*self._rows().to_dict("records"), row], columns=COLUMNS)
            text = rows.to_csv(index=False, float_format="%.6g", lineterminator="\n")
            write_atomically(self.path, text.encode())

    def _rows(self) -> pd.DataFrame:
        if not self.path.exists():
            return pd.DataFrame(columns=COLUMNS)
        types = dict.fromkeys(_TEXTS, str) | dict.fromkeys(FIGURES, float) | {"seed": int}
        try:
            rows = pd.read_csv(self.path, dtype=types, encoding="utf-8-sig")
        except ValueError as error:
            raise InputError(f"{self.path} is not a file of results: {error}") from None
        if set(rows.columns) != set(COLUMNS):
            raise InputError(
                f"{self.path} is not a file of results, whose columns are {', '.join(COLUMNS)}."
            )
        return rows
