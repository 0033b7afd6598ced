"""Whole rows of a narrow, contiguous matrix, padded with zeros to the shapes that `dot` takes."""

import triton
import triton.language as tl

from klink_fast.kernels.common import narrow


@triton.constexpr_function
def padded(size: int) -> int:
    """The power of two, 16 at least, that covers `size`."""
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def load_rows(base: tl.tensor, rows: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """`rows` of the (count, WIDTH) matrix at `base`."""
    across = tl.arange(0, padded(WIDTH))
    inside = (rows[:, None] < count) & (across[None, :] < WIDTH)
    return tl.load(base + rows[:, None] * WIDTH + across[None, :], inside, 0.0)


@triton.jit
def store_rows(
    base: tl.tensor, rows: tl.tensor, count: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Write float32 `x` to `rows` of the (count, WIDTH) matrix at `base`."""
    across = tl.arange(0, padded(WIDTH))
    inside = (rows[:, None] < count) & (across[None, :] < WIDTH)
    place = base + rows[:, None] * WIDTH + across[None, :]
    tl.store(place, narrow(x, base.dtype.element_ty), inside)
