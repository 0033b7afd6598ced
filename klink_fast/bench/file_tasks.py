"""The readers' workloads: a clean file of `batch` cases, against pandas or NumPy with no checks."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from pyarrow import csv

from klink_fast.bench import fits
from klink_fast.bench.task import Setup, Task, Workload
from klink_fast.data import Windows, read
from klink_fast.data.cmapss import SENSORS as CMAPSS_SENSORS
from klink_fast.data.published import HAR_SENSORS, ISRUC_EPOCHS_CUT, ISRUC_SENSORS

#: A file, and the few lines that read its readings if nothing is wrong with it.
Sample = tuple[Path, Callable[[], Any]]


def _save(path: Path, table: pd.DataFrame, delimiter: str = ",", header: bool = True) -> Path:
    options = csv.WriteOptions(include_header=header, delimiter=delimiter, quoting_style="none")
    csv.write_csv(pa.Table.from_pandas(table, preserve_index=False), path, options)
    return path


def _spelt(X: np.ndarray, between: str) -> list[str]:
    line = between.join([",".join(["%.4f"] * X.shape[2])] * X.shape[1])
    return [line % tuple(case.ravel().tolist()) for case in X]


def _split_lines(path: Path, cut: Callable[[str], list[str]]) -> np.ndarray:
    lines = path.read_text().partition("@data\n")[2].splitlines()
    return np.stack([np.loadtxt(cut(line), np.float32, delimiter=",", ndmin=2) for line in lines])


def _ts(folder: Path, X: np.ndarray, y: np.ndarray) -> Sample:
    head = f"@classLabel true {' '.join(map(str, np.unique(y)))}\n@data\n"
    (path := folder / "a.ts").write_text(head + "".join(map("{}:{}\n".format, _spelt(X, ":"), y)))
    return path, partial(_split_lines, path, lambda line: line.split(":")[:-1])


def _arff(folder: Path, X: np.ndarray, y: np.ndarray) -> Sample:
    steps = "".join(f"@attribute t{step} numeric\n" for step in range(X.shape[2]))
    classes = ",".join(map(str, np.unique(y)))
    head = f"@attribute x relational\n{steps}@end x\n@attribute class {{{classes}}}\n@data\n"
    body = "".join(map("'{}',{}\n".format, _spelt(X, "\\n"), y))
    (path := folder / "a.arff").write_text(head + body)
    return path, partial(_split_lines, path, lambda line: line.split("'")[1].split("\\n"))


def _ucr(folder: Path, X: np.ndarray, y: np.ndarray) -> Sample:
    table = pd.DataFrame(X.reshape(len(X), -1))
    table.insert(0, "label", y)
    path = _save(folder / "a_TRAIN.tsv", table.rename(columns=str), "\t", header=False)
    return path, lambda: np.loadtxt(path, np.float32)[:, 1:]


def _npz(folder: Path, X: np.ndarray, y: np.ndarray) -> Sample:
    np.savez(path := folder / "a.npz", X=X, y=y)

    def plain() -> np.ndarray:
        with np.load(path) as arrays:
            return arrays["X"]

    return path, plain


def _wide(X: np.ndarray, y: np.ndarray) -> pd.DataFrame:
    cases, sensors, length = X.shape
    case, time = np.divmod(np.arange(cases * length), length)
    readings = {f"s{sensor}": X[:, sensor].ravel() for sensor in range(sensors)}
    return pd.DataFrame({"case": case, "time": time, "label": y[case], **readings})


def _cases(table: pd.DataFrame, length: int) -> np.ndarray:
    readings = table.iloc[:, 3:].to_numpy(np.float32)
    return np.ascontiguousarray(readings.reshape(-1, length, readings.shape[1]).swapaxes(1, 2))


def _csv(folder: Path, X: np.ndarray, y: np.ndarray) -> Sample:
    path = _save(folder / "a.csv", _wide(X, y))
    return path, lambda: _cases(pd.read_csv(path), X.shape[2])


def _comma_csv(folder: Path, X: np.ndarray, y: np.ndarray) -> Sample:
    path = _save(folder / "a.csv", _wide(X, y), ";")
    path.write_text(path.read_text().replace(".", ","))
    return path, lambda: _cases(pd.read_csv(path, sep=";", decimal=","), X.shape[2])


def _parquet(folder: Path, X: np.ndarray, y: np.ndarray) -> Sample:
    _wide(X, y).to_parquet(path := folder / "a.parquet")
    return path, lambda: _cases(pd.read_parquet(path), X.shape[2])


def _long_csv(folder: Path, X: np.ndarray, y: np.ndarray) -> Sample:
    path = _save(folder / "a.csv", _wide(X, y).melt(["case", "time", "label"], var_name="sensor"))

    def plain() -> np.ndarray:
        table = pd.read_csv(path)
        wide = table.pivot(index=["case", "time", "label"], columns="sensor", values="value")
        return _cases(wide[table.sensor.unique()].reset_index(), X.shape[2])

    return path, plain


def _log_csv(folder: Path, X: np.ndarray, y: np.ndarray) -> Sample:
    table = _wide(X, y).drop(columns="case")
    table["time"] = pd.date_range("2024-01-01", periods=len(table), freq="s").astype(str)
    path = _save(folder / "a.csv", table)
    return path, lambda: pd.read_csv(path, parse_dates=["time"]).iloc[:, 2:].to_numpy(np.float32).T


def _cmapss(folder: Path, X: np.ndarray, y: np.ndarray) -> Sample:
    """Each case is an engine's run, with 3 settings and 21 sensors."""
    table = _wide(X, y).drop(columns="label")
    path = _save(folder / "train_FD001.txt", table, " ", header=False)
    return path, lambda: np.loadtxt(path, np.float32)[:, np.add(CMAPSS_SENSORS, 4)].T


def _har(folder: Path, X: np.ndarray, y: np.ndarray) -> Sample:
    (signals := folder / "train" / "Inertial Signals").mkdir(parents=True)
    paths = [signals / f"{name}_train.txt" for name in HAR_SENSORS]
    for path, signal in zip(paths, X.swapaxes(0, 1), strict=True):
        np.savetxt(path, signal, "%15.7e")
    for name in ("y", "subject"):
        np.savetxt(signals.parent / f"{name}_train.txt", y + 1, "%d")
    return folder, lambda: np.stack([np.loadtxt(path, np.float32) for path in paths], 1)


def _wisdm(folder: Path, X: np.ndarray, y: np.ndarray) -> Sample:
    table = _wide(X, y)
    table = table[["case", "label", "time", "s0", "s1", "s2"]].assign(label="Walking")
    path = _save(folder / "WISDM_ar_v1.1_raw.txt", table, header=False)
    path.write_text(path.read_text().replace("\n", ";\n"))
    return path, lambda: pd.read_csv(path, header=None, comment=";").iloc[:, 3:].to_numpy("f").T


def _isruc(folder: Path, X: np.ndarray, y: np.ndarray) -> Sample:
    from scipy.io import loadmat, savemat
    from scipy.signal import resample

    for part in ("ExtractedChannels", "RawData/1"):
        (folder / part).mkdir(parents=True)
    path = folder / "ExtractedChannels" / "subject1.mat"
    savemat(path, dict(zip(ISRUC_SENSORS, X.swapaxes(0, 1), strict=True)))
    np.savetxt(folder / "RawData/1/1_1.txt", np.resize(y, len(y) + ISRUC_EPOCHS_CUT), "%d")

    def plain() -> np.ndarray:
        night = loadmat(path)
        return np.stack([resample(night[name], 3000, axis=1)[:, ::10] for name in ISRUC_SENSORS], 1)

    return folder, plain


def _read(write: Callable[[Path, np.ndarray, np.ndarray], Sample], setup: Setup) -> Task:
    X, y = fits.synthetic(setup.shape, setup.shape.batch)
    path, plain = write(setup.scratch, X.round(4), y)

    def ours() -> Any:
        found = read(path).X
        return found.series if isinstance(found, Windows) else found

    reader = ours if setup.ours else plain
    return Task(lambda: (torch.from_numpy(reader()),), (), 0, mode="whole")


_WRITERS = {
    "ts": _ts,
    "arff": _arff,
    "ucr": _ucr,
    "npz": _npz,
    "csv": _csv,
    "comma-csv": _comma_csv,
    "long-csv": _long_csv,
    "log-csv": _log_csv,
    "parquet": _parquet,
    "cmapss": _cmapss,
    "uci-har": _har,
    "wisdm": _wisdm,
    "isruc": _isruc,
}
WORKLOADS: dict[str, Workload] = {
    f"read-{name}": partial(_read, write) for name, write in _WRITERS.items()
}
