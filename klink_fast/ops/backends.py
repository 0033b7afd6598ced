"""The choice, call by call, between an op's Triton kernels and its PyTorch path."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from klink_fast.errors import InputError, UnavailableError
from klink_fast.kernels.errors import KernelError, summary

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_WORTH_A_LAUNCH = 2**22


def check_backend(backend: str, fast: str = "triton") -> None:
    """Refuse a backend name other than "auto", "torch" and the op's own fast one."""
    if backend not in ("auto", "torch", fast):
        raise InputError(f"backend is {backend!r}, but must be 'auto', 'torch' or {fast!r}.")


def constant_when_compiled(function: Any) -> None:
    """`torch.compiler.assume_constant_result`, less the second that its imports take."""
    function._dynamo_marked_constant = True


_obstacles: dict[torch.device, str] = {}


def _device_obstacle(device: torch.device) -> str:
    if os.environ.get("KLINK_FAST_NO_TRITON", "0") not in ("", "0"):
        return "KLINK_FAST_NO_TRITON is set"
    if device not in _obstacles:
        _note_obstacle(device, _find_obstacle(device))
    return _obstacles[device]


def _note_obstacle(device: torch.device, reason: str) -> None:
    _obstacles[device] = reason
    if reason and device.type == "cuda":
        logging.getLogger("klink_fast").warning(
            "The Triton kernels are unavailable on %s, so PyTorch stands in: %s.", device, reason
        )


def give_up_triton(device: torch.device, error: BaseException) -> bool:
    """If `error` is a kernel's, make "auto" take PyTorch from now on, and say to try again."""
    if not isinstance(error, KernelError) or _obstacles.get(device):
        return False
    _note_obstacle(device, f"one of them failed ({summary(error)})")
    return True


def _find_obstacle(device: torch.device) -> str:
    try:
        import triton
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    if triton.knobs.runtime.interpret:
        return ""
    if device.type != "cuda":
        return f"Triton needs an NVIDIA GPU, and the device is {device}"
    if torch.version.hip:
        return "the kernels are not written for ROCm"
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return f"the kernels need compute capability 8.0, and this card has {major}.{minor}"
    try:
        from klink_fast.kernels.common import try_launch

        try_launch(device)
    except Exception as error:
        return f"Triton cannot launch a kernel here ({summary(error)})"
    return ""


def triton_obstacle(device: torch.device, dtype: torch.dtype = torch.float32) -> str:
    """Why the Triton kernels cannot take such tensors, or "" if they can."""
    if dtype not in KERNEL_DTYPES:
        return f"the kernels take float32, bfloat16 and float16, and the dtype is {dtype}"
    return _device_obstacle(device)


constant_when_compiled(triton_obstacle)


def use_triton(backend: str, like: Tensor, *, pays: bool = True, obstacle: str = "") -> bool:
    """Whether a call runs on Triton. "auto" falls back; "triton" raises with the reason.

    Args:
        backend: "auto", "torch" or "triton".
        like: a tensor with the call's device and dtype.
        pays: False where the op knows that its PyTorch path is faster.
        obstacle: the op's own reason, if any, why its kernels cannot take the call.
    """
    if backend == "auto":
        if not (like.is_cuda and pays) or obstacle or torch.compiler.is_exporting():
            return False
        return not triton_obstacle(like.device, like.dtype)
    check_backend(backend)
    if backend == "torch":
        return False
    reason = obstacle or triton_obstacle(like.device, like.dtype)
    if reason:
        raise UnavailableError(f"backend='triton' cannot run this call: {reason}.")
    return True


def compute_dtype(like: Tensor) -> torch.dtype:
    """The dtype in which a matrix product with `like` would run: autocast's, if it applies."""
    device = like.device.type
    if like.dtype != torch.float64 and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return like.dtype


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are summed: float32, or float64 for float64."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def check_same_device(**tensors: Tensor) -> None:
    """Refuse arguments that lie on different devices, naming them."""
    if len({tensor.device for tensor in tensors.values()}) > 1:
        places = ", ".join(f"{name} is on {tensor.device}" for name, tensor in tensors.items())
        raise InputError(f"The arguments must share a device, but {places}.")


_replays = 0


@contextlib.contextmanager
def replayed() -> Iterator[None]:
    """Say that the calls inside warm up or record a CUDA graph, where launches cost little."""
    global _replays
    _replays += 1
    try:
        yield
    finally:
        _replays -= 1


def launches_are_cheap() -> bool:
    """Whether many small kernels may beat a few: inside `replayed`, or under `torch.compile`."""
    return torch.compiler.is_compiling() or _replays > 0


def launch_bound(like: Tensor, values: int) -> bool:
    """Whether a GPU passes over so many values in less time than Python takes to start a kernel."""
    return like.is_cuda and not launches_are_cheap() and values < _WORTH_A_LAUNCH
