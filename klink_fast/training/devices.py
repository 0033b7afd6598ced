"""The choice of a device, and the switches that make it repeat itself."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from klink_fast.errors import InputError, UnavailableError


def choose_device(device: str | torch.device = "auto") -> torch.device:
    """The GPU for "auto", if there is one. Under torchrun, each process takes its own."""
    automatic = device == "auto"
    if automatic:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    refusal = f"device is {device!r}, but must be 'auto', 'cpu', 'cuda' or the like of 'cuda:1'."
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InputError(refusal) from error
    if chosen.type == "cpu":
        return torch.device("cpu")
    if chosen.type != "cuda":
        raise InputError(refusal)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    index = chosen.index
    if index is None and count:
        local = os.environ.get("LOCAL_RANK")
        index = int(local) if local and count > 1 else torch.cuda.current_device()
    if index is None or index >= count:
        raise UnavailableError(f"device is '{chosen}', but PyTorch sees {count} GPUs here.")
    if not (reason := _lack_of_kernels(index)):
        return torch.device("cuda", index)
    if not automatic:
        raise UnavailableError(f"device is '{chosen}', but {reason}.")
    warnings.warn(f"The CPU is used, since {reason}.", stacklevel=1)
    return torch.device("cpu")


def _lack_of_kernels(index: int) -> str:
    """Why PyTorch sees this card and yet can run nothing on it, or ""."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    card = torch.cuda.get_device_capability(index)
    # Machine code serves later cards of its own generation, and PTX all later cards.
    if not built or any(
        (int(major), int(minor)) <= card and (kind == "compute" or int(major) == card[0])
        for kind, major, minor in built
    ):
        return ""
    return (
        f"this build of PyTorch has no kernels for a GPU of compute capability {card[0]}.{card[1]}"
        "; https://pytorch.org/get-started lists the other builds"
    )


@contextmanager
def deterministic_algorithms() -> Iterator[None]:
    """Allow only algorithms that give the same bits each time."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    mode, benchmark = torch.get_deterministic_debug_mode(), torch.backends.cudnn.benchmark
    torch.set_deterministic_debug_mode("error")
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        torch.backends.cudnn.benchmark = benchmark


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's allocator raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)
