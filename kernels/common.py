"""What every kernel shares: the launch guard, and products and casts that keep their precision.

Triton's interpreter has no bfloat16 arithmetic and truncates when it narrows. So kernels widen what
they load to float32, multiply tiles with `dot` and store through `narrow`; then the interpreter
and the GPU compute the same thing.

Triton 3.6 cannot compile `tl.zeros` of sizes that come out of a constexpr tuple; `tl.full` it can.
Triton 3.9's interpreter refuses a mask of which one term is a scalar comparison.
"""

from contextlib import nullcontext
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from klink_fast.kernels.errors import KernelError, summary

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **meta: Any) -> None:
    """Run `kernel` on the device of its first argument, on that device's current stream.

    Only a grid's first axis may pass 65,535, so put whatever grows with the input there.
    """
    if 0 in grid:
        return
    first: Tensor = args[0]
    with torch.cuda.device(first.device) if first.is_cuda else nullcontext():
        try:
            kernel[grid](*args, **meta)
        except Exception as error:  # The compiler and the driver share no kind of error.
            raise KernelError(
                f"Triton {triton.__version__} cannot run the kernel {kernel.__name__} "
                f"({summary(error)}). With KLINK_FAST_NO_TRITON=1, PyTorch stands in."
            ) from error


@triton.jit
def _nothing(unused: tl.tensor) -> None:
    pass


def try_launch(device: torch.device) -> None:
    """Raise what the first real launch would. Triton needs a C compiler, and to know the card."""
    with torch.cuda.device(device):
        _nothing[(1,)](0)


def dot_precision() -> str:
    """The `PRECISION` for `dot` that follows torch's TF32 switch for matrix products."""
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def tile(size: int, most: int, least: int = 16) -> int:
    """The power of two that covers `size`, kept within [least, most]. `tl.dot` needs 16."""
    return max(least, min(most, triton.next_power_of_2(size)))


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + a·b, summed in float32. `total` may be None."""
    if INTERPRETED:
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Float32 `x` rounded to the nearest value of `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)
