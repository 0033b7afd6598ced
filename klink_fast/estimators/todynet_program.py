"""The settings and the data folders of TodyNet's own training program, in this library's terms."""

from pathlib import Path
from typing import Any

import torch

from klink_fast.errors import InputError
from klink_fast.estimators.runs import Origin

ARCHITECTURES = {"dyGIN2d": "gin", "dyGCN2d": "gcn"}
# The authors' program runs from its source folder, beside the data; a user may stand above both.
DATA_FOLDERS = (Path("../data/UCR"), Path("data/UCR"))


def origin_of(dataset: str, folder: str | None) -> Origin:
    """The data set in the authors' folders if it is there, and else wherever `read` finds it."""
    found = [str(root / dataset) for root in DATA_FOLDERS if (root / dataset).is_dir()]
    source = found[0] if found and folder is None else dataset
    return Origin(source, folder=folder, options={"continuous": False})


def device_of(gpu: int) -> str:
    return f"cuda:{gpu}" if torch.cuda.is_available() else "cpu"


def backbone_options(
    arch: str, layers: int, kernels: str, dims: tuple[int, int, int], groups: int, ratio: float
) -> dict[str, Any]:
    """`TodyNet`'s keywords. `dims` are the first, the inner and the last layer's widths."""
    if arch not in ARCHITECTURES:
        raise InputError(f"--arch is {arch!r}, but must be dyGIN2d or dyGCN2d.")
    sizes = [size.strip() for size in kernels.split(",")]
    if len(sizes) != layers or not all(size.isdecimal() for size in sizes):
        raise InputError(
            f"--kern_size is {kernels!r}, but must be {layers} whole numbers with commas between, "
            "one for each of --num_layers."
        )
    first, inner, last = dims
    return {
        "convolution": ARCHITECTURES[arch],
        "widths": [first, *[inner] * (layers - 2), last][-layers:],
        "kernel_sizes": [int(size) for size in sizes],
        "slots": groups,
        "pool_ratio": ratio,
    }


def best_test_epoch(estimator: Any) -> tuple[int, float]:
    """The epoch with the highest test accuracy, and that accuracy: what the authors print."""
    history = estimator.history_
    best = history.loc[history["watch_accuracy"].idxmax()]
    return int(best["epoch"]), float(best["watch_accuracy"])
