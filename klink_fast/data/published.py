"""UCI-HAR, WISDM and ISRUC-S3, in the files that their authors published."""

import re
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from klink_fast.data.dataset import Dataset
from klink_fast.data.files import find_file, open_seekable, reading
from klink_fast.data.limits import check_size
from klink_fast.data.messages import listing
from klink_fast.data.series import Lines, line_batches, parse_rows, read_matrix
from klink_fast.data.threads import in_threads
from klink_fast.data.windows import Windows, window_starts
from klink_fast.errors import InputError

HAR_SENSORS = [f"{kind}_{x}" for kind in ("body_acc", "body_gyro", "total_acc") for x in "xyz"]
ISRUC_SENSORS = "C3_A2 C4_A1 F3_A2 F4_A1 O1_A2 O2_A1 LOC_A2 ROC_A1 X1 X2".split()  # noqa: SIM905
# The extracted channels leave out each night's last 30 epochs, which are noisy.
ISRUC_EPOCHS_CUT = 30
_WISDM_RECORD = r"^\s*\d+\s*,\s*[A-Za-z]+\s*,\s*\d+\s*(,[^,:]*){3}(,\s*)?$"


def _matrix(folder: Path, name: str) -> np.ndarray:
    if (path := find_file(folder, name)) is None:
        raise InputError(f"{folder / name} is missing.")
    with reading(name):
        return read_matrix(path)


def _whole_numbers(folder: Path, name: str, count: int) -> np.ndarray:
    numbers = _matrix(folder, name).ravel()
    if len(numbers) != count or (numbers % 1).any():
        raise InputError(f"{name} must have {count} whole numbers, but has {len(numbers)} values.")
    return numbers.astype(int)


def read_har(folder: Path) -> Dataset:
    """The `train` or `test` folder of "UCI HAR Dataset" (Anguita et al., 2013)."""
    split = folder.name.lower()
    signals = [_matrix(folder / "Inertial Signals", f"{s}_{split}.txt") for s in HAR_SENSORS]
    if len({signal.shape for signal in signals}) > 1:
        raise InputError(f"The signals differ in shape: {listing(s.shape for s in signals)}.")
    X = np.stack(signals, axis=1, dtype=np.float32)
    y, subjects = (_whole_numbers(folder, f"{n}_{split}.txt", len(X)) for n in ("y", "subject"))
    return Dataset(X, y.astype(str), list(HAR_SENSORS), subjects, "UCI-HAR", continuous=False)


def _wisdm_records(batch: Lines) -> tuple[pa.Array, np.ndarray, list[int]]:
    """Users and activities, and readings, each end to end; and the lines of broken records."""
    lines, texts = batch
    records = pc.split_pattern(pc.ascii_trim(texts, "; \t"), ";")
    lines, records = lines[records.value_parent_indices()], records.flatten()
    sound = pc.match_substring_regex(records, _WISDM_RECORD).to_numpy(zero_copy_only=False)
    filled = pc.binary_length(pc.ascii_trim_whitespace(records.filter(~sound))).to_numpy() > 0
    cells = pc.split_pattern(records.filter(sound), ",")
    owners = pc.ascii_trim_whitespace(pc.list_slice(cells, 0, 2).flatten())
    values = parse_rows(pc.list_slice(cells, 3, 6), lines[sound])
    return owners, values, lines[~sound][filled].tolist()


def read_wisdm(path: Path, *, window: int = 128, step: int | None = None) -> Dataset:
    """WISDM v1.1 (Kwapisz, Weiss and Moore, 2010): records of `user,activity,time,x,y,z;`.

    Its clock restarts and is often zero, so the records keep the file's order. A window stays
    within one user's activity.
    """
    owners, parts, broken = [], [], []
    for owner, part, lines in in_threads(_wisdm_records, line_batches(path)):
        owners.append(owner)
        parts.append(part)
        broken += lines
    count = sum(map(len, parts)) // 3
    if len(broken) > count / 100:
        raise InputError(f"Lines {listing(broken)} are not records of user,activity,time,x,y,z;")
    if not count:
        raise InputError("The file holds no cases.")
    if broken:
        warnings.warn(f"{path}: skipped broken records in lines {listing(broken)}.", stacklevel=2)

    series = np.ascontiguousarray(np.concatenate(parts).reshape(-1, 3).T)
    words = pa.concat_arrays(owners).dictionary_encode()
    owner = words.indices.to_numpy().reshape(-1, 2)
    ends = np.flatnonzero(np.append((owner[1:] != owner[:-1]).any(1), True)) + 1
    step = step or max(window // 2, 1)
    starts = window_starts(np.diff(ends, prepend=0), window, step)
    users, activities = words.dictionary.to_numpy(zero_copy_only=False)[owner[starts].T]
    return Dataset(
        Windows(series, starts, window),
        activities,
        ["x", "y", "z"],
        users,
        "WISDM",
        continuous=False,
        options={"window": window, "step": step},
    )


def read_isruc(folder: Path) -> Dataset:
    """A folder with `ExtractedChannels` and `RawData` (Khalighi et al., 2016): a case an epoch."""
    nights = {
        int(match[1]): path
        for path in (folder / "ExtractedChannels").iterdir()
        if (match := re.fullmatch(r"subject(\d+)\.mat", path.name))
    }
    if not nights:
        raise InputError("ExtractedChannels holds no subject1.mat, subject2.mat, ...")
    cases, stages, subjects = [], [], []
    for subject, path in sorted(nights.items()):
        cases.append(night := _read_night(path))
        scored = len(night) + ISRUC_EPOCHS_CUT
        labels = _whole_numbers(folder / "RawData" / str(subject), f"{subject}_1.txt", scored)
        stages.append(labels[: len(night)].astype(str))
        subjects.append(np.full(len(night), subject))
    X, y, groups = map(np.concatenate, (cases, stages, subjects))
    return Dataset(X, y, list(ISRUC_SENSORS), groups, "ISRUC", continuous=False)


def _read_night(path: Path) -> np.ndarray:
    """(epochs, 10, 300): as in the papers, resampled to 100 Hz and then every tenth point."""
    from scipy.io import loadmat, matlab, whosmat
    from scipy.signal import resample

    with open_seekable(path) as stream:
        try:
            shapes = {name: shape for name, shape, _ in whosmat(stream)}
        except matlab.MatReadError as error:
            raise InputError(f"{path.name} is damaged: {error}") from error
        found = {shapes.get(name, ()) for name in ISRUC_SENSORS}
        if len(found) > 1 or len(shape := found.pop()) != 2:
            raise InputError(
                f"{path.name} must hold {listing(ISRUC_SENSORS)}, each (epochs, points), "
                f"but holds {listing(shapes.items())}."
            )
        check_size(8 * len(ISRUC_SENSORS) * shape[0] * max(shape[1], 3000), path.stat().st_size)
        channels = loadmat(stream, variable_names=ISRUC_SENSORS)
    epochs = [resample(channels[name], 3000, axis=1)[:, ::10] for name in ISRUC_SENSORS]
    return np.stack(epochs, axis=1, dtype=np.float32)
