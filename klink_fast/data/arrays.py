"""NumPy's .npy and .npz, and tensors saved by PyTorch. Nothing is ever unpickled."""

import re
import zipfile
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from klink_fast.data.dataset import Dataset
from klink_fast.data.files import archived_files, content_name, find_file, open_seekable
from klink_fast.data.labels import is_continuous
from klink_fast.data.limits import check_size
from klink_fast.data.messages import listing
from klink_fast.errors import InputError

_KEYS = {
    "X": ("x", "samples", "data", "arr_0"),
    "y": ("y", "labels", "label", "target", "arr_1"),
    "groups": ("groups", "group", "subject", "subjects"),
    "sensor_names": ("sensor_names",),
}


def read_arrays(path: Path, *, split: str | None = None) -> Dataset:
    """One file of named arrays, or `X_train.npy` with its labels beside it in `y_train.npy`."""
    arrays = _load(path)
    name = content_name(path).name
    beside = re.sub(r"(?i)(?<![a-z0-9])x(?![a-z0-9])", "y", name, count=1)
    if list(arrays) == ["x"] and beside != name and (labels := find_file(path.parent, beside)):
        arrays["y"] = next(iter(_load(labels).values()))

    suffixes = ["", f"_{split or 'train'}"]
    found: dict[str, Any] = {
        part: next((arrays[k + s] for s in suffixes for k in keys if k + s in arrays), None)
        for part, keys in _KEYS.items()
    }
    if found["X"] is None:
        if len(arrays) != 1:
            raise InputError(f"Expected an array named X, and labels y, not {listing(arrays)}.")
        (found["X"],) = arrays.values()
    X = _cases(found["X"])
    y, groups = (_one_each(found[part], part, len(X), "case") for part in ("y", "groups"))
    names = _one_each(found["sensor_names"], "sensor_names", X.shape[1], "sensor")
    return Dataset(
        X,
        y,
        None if names is None else names.astype(str).tolist(),
        groups,
        continuous=None if y is None else is_continuous(y),
    )


def holds_both_splits(path: Path) -> bool:
    if content_name(path).suffix.lower() != ".npz":
        return False
    with open_seekable(path) as stream, zipfile.ZipFile(stream) as archive:
        return "x_test.npy" in map(str.lower, archive.namelist())


def _load(path: Path) -> dict[str, np.ndarray]:
    suffix, size = content_name(path).suffix.lower(), path.stat().st_size
    with open_seekable(path) as stream:
        if suffix in (".pt", ".pth"):
            return _load_tensors(stream, size)
        if suffix != ".npz":
            return {"x": _load_npy(stream, size)}
        with zipfile.ZipFile(stream) as archive:
            return {
                Path(file.filename).stem.lower(): _load_npy(archive.open(file), size)
                for file in archived_files(archive, size)
            }


def _load_npy(stream: IO[bytes], size: int) -> np.ndarray:
    try:
        array = np.lib.format.read_array(stream, allow_pickle=False)
    except (MemoryError, OverflowError, SyntaxError, TokenError) as error:
        raise InputError(
            f"The array's header is damaged, or the array too large: {error}"
        ) from None
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise InputError(
            "It holds pickled Python objects, which could run code and are never loaded. Save "
            "plain arrays: labels as y.astype(str), and short cases padded with NaN."
        ) from None
    check_size(4 * array.size, size)
    return array


def _load_tensors(stream: IO[bytes], size: int) -> dict[str, np.ndarray]:
    import torch

    if zipfile.is_zipfile(stream):
        with zipfile.ZipFile(stream) as archive:
            archived_files(archive, size)
    stream.seek(0)
    try:
        loaded = torch.load(stream, map_location="cpu", weights_only=True)
    except Exception as error:  # Its restricted unpickler raises many kinds.
        raise InputError(
            "It is damaged, or holds more than tensors. Other objects could run code and are "
            "never loaded: save torch.as_tensor(X)."
        ) from error
    arrays = {}
    for key, tensor in (loaded if isinstance(loaded, dict) else {"x": loaded}).items():
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            raise InputError(f"Expected dense tensors, not {type(tensor).__name__}.")
        check_size(4 * tensor.numel(), size)
        tensor = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
        arrays[str(key).lower()] = tensor.numpy(force=True)
    return arrays


def _cases(X: np.ndarray) -> np.ndarray:
    shape = X.shape
    if X.ndim == 4 and shape[1] == 1:
        X = X[:, 0]
    elif X.ndim == 2:
        X = X[:, None]
    if X.ndim != 3 or not X.size or X.dtype.kind not in "biuf":
        raise InputError(
            f"X is {X.dtype} of shape {shape}, but must be numbers of shape "
            "(cases, sensors, time), or (cases, time) for one sensor."
        )
    with np.errstate(over="ignore"):
        X = np.ascontiguousarray(X, np.float32)
    if (infinite := np.isinf(X).any(2)).any():
        case, sensor = np.argwhere(infinite)[0]
        raise InputError(f"X[{case}, {sensor}] has an infinite value. A missing one is NaN.")
    return X


def _one_each(values: np.ndarray | None, name: str, count: int, each: str) -> np.ndarray | None:
    if values is None:
        return None
    if values.shape not in ((count,), (count, 1)) or values.dtype.kind not in "biufUS":
        raise InputError(
            f"{name} is {values.dtype} of shape {values.shape}, but must have one number or "
            f"text for each {each}: ({count},)."
        )
    return values.ravel()
