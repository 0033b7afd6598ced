"""Moving the steps around each slot's ends between a series and its seams.

    seams[b, s, t] ↔ x[b, s − 1, length − tail + t]   for t < tail
                     x[b, s, t − tail]                 otherwise

x is (cases, slots, length, rows, inner), and there is one more seam than slots, so the first and
the last each have a side with no slot. Tiles are rows by (time, inner) columns, as in
`convolution`. Both kernels are bound by bytes: they do in one pass of wide loads what takes
PyTorch up to four, on slices that it loads a value at a time.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from klink_fast.kernels.common import launch, narrow, tile
from klink_fast.kernels.convolution import address, down_rows, grid_for, place_tile

_TILE_VALUES = 4096


@triton.jit
def _place(
    x: tl.tensor, x_strides: tl.tuple, sizes: tl.tuple, SHAPE: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """This program's tile of the seams, its pointers into x, and the mask of each."""
    slots, length, tail, steps = sizes
    b, s, rows, columns = place_tile(slots + 1, steps * SHAPE[1], SHAPE[0], TILE[0], TILE[1])
    t, i = columns // SHAPE[1], columns % SHAPE[1]
    g = tl.where(t < tail, s - 1, s)
    time = tl.where(t < tail, length, 0) + t - tail
    live = (rows < SHAPE[0])[:, None] & (columns < steps * SHAPE[1])[None, :]
    pointers = down_rows(address(x, x_strides, b, g, time, i), x_strides, rows)
    return (b, s, t, rows, i), live, pointers, live & ((g >= 0) & (g < slots))[None, :]


@triton.jit
def _at(base: tl.tensor, strides: tl.tuple, place: tl.tuple) -> tl.tensor:
    b, s, t, rows, i = place
    return down_rows(address(base, strides, b, s, t, i), strides, rows)


@triton.jit(do_not_specialize=["slots", "length", "tail", "steps"])
def _gather_seams(
    seams: tl.tensor,
    seam_strides: tl.tuple,
    x: tl.tensor,
    x_strides: tl.tuple,
    slots: tl.tensor,
    length: tl.tensor,
    tail: tl.tensor,
    steps: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    place, live, series, inside = _place(x, x_strides, (slots, length, tail, steps), SHAPE, TILE)
    tl.store(_at(seams, seam_strides, place), tl.load(series, mask=inside, other=0.0), mask=live)


@triton.jit(do_not_specialize=["slots", "length", "tail", "steps"])
def _scatter_seams(
    seams: tl.tensor,
    seam_strides: tl.tuple,
    x: tl.tensor,
    x_strides: tl.tuple,
    slots: tl.tensor,
    length: tl.tensor,
    tail: tl.tensor,
    steps: tl.tensor,
    bias: tl.tensor,
    bias_strides: tl.tuple,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    ADD: tl.constexpr,
    RECTIFY: tl.constexpr,
) -> None:
    place, _, series, inside = _place(x, x_strides, (slots, length, tail, steps), SHAPE, TILE)
    total = tl.load(_at(seams, seam_strides, place), mask=inside, other=0.0).to(tl.float32)
    if bias is not None:
        total += tl.load(_at(bias, bias_strides, place), mask=inside, other=0.0).to(tl.float32)
    if ADD:
        total += tl.load(series, mask=inside, other=0.0).to(tl.float32)
    if RECTIFY:
        total = tl.where(total < 0, 0.0, total)
    tl.store(series, narrow(total, x.dtype.element_ty), mask=inside)


def _launch(kernel: Any, seams: Tensor, x: Tensor, tail: int, *rest: Any, **meta: bool) -> None:
    _, slots, length, rows, inner = x.shape
    tile_rows = tile(rows, 64, least=1)
    tiles = (tile_rows, _TILE_VALUES // tile_rows)
    launch(
        kernel,
        grid_for(seams, tiles),
        *(seams, seams.stride(), x, x.stride(), slots, length, tail, seams.shape[2], *rest),
        SHAPE=(rows, inner),
        TILE=tiles,
        num_warps=8,
        **meta,
    )


def gather(seams: Tensor, x: Tensor, tail: int) -> None:
    """Fill `seams` from x, with zeros where there is no slot."""
    _launch(_gather_seams, seams, x, tail)


def scatter(x: Tensor, seams: Tensor, tail: int, bias: Tensor | None, rectify: bool) -> None:
    """Set the ends of x's slots to `seams` plus `bias`, which has no axis of cases."""
    shared = (None, None) if bias is None else (bias, (0, *bias.stride()))
    _launch(_scatter_seams, seams, x, tail, *shared, ADD=False, RECTIFY=rectify)


def add(x: Tensor, seams: Tensor, tail: int) -> None:
    """Add `seams` to the ends of x's slots. These overlap in a short slot, so they take turns."""
    for side, steps in ((seams[:, :, :tail], tail), (seams[:, :, tail:], 0)):
        _launch(_scatter_seams, side, x, steps, None, None, ADD=True, RECTIFY=False)
