"""A convolution in time with its own weights in each slot, and the gradient of those weights.

    out[b, g, t, o, i] = Σ_j Σ_a weight[g, o, j, a] · x[b, g, t + first + g·hop + j, a, i]

x is zero outside its time axis. The mixed axis a may be the channels or the nodes, and i is the
other one; any strides are read. With `hop`, every slot reads its own window of one series.

It is a matrix product whose columns are the (time, i) pairs and whose depth is the (tap, a) pairs,
gathered as they load, so nothing is unfolded. FLOPs bound it from 128 channels on, else bytes.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from klink_fast.kernels.common import dot, launch, narrow, tile

# Enough programs to fill a large card a few times over; more would only add partial sums.
_PROGRAMS = 512


class Window(NamedTuple):
    """Slot g's first output reads x from the time `first + g·hop`."""

    first: int = 0
    hop: int = 0


@triton.jit
def in_runs(steps: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """The same number, in a form that shows the compiler that RUN divides it."""
    return steps // RUN * RUN


@triton.jit
def strides_in_runs(s: tl.tuple, RUN: tl.constexpr) -> tl.tuple:
    """`in_runs` of every stride but that of time."""
    return in_runs(s[0], RUN), in_runs(s[1], RUN), s[2], in_runs(s[3], RUN), in_runs(s[4], RUN)


@triton.jit
def split_columns(
    columns: tl.tensor, steps: tl.tensor, INNER: tl.constexpr, RUN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The time and the inner index of each column, so that neighbours are close in memory."""
    if RUN:
        return columns % steps, columns // steps
    else:
        return columns // INNER, columns % INNER


@triton.jit
def place_tile(
    slots: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's case, slot, rows and columns. Rows run fastest, as they share their input."""
    row_tiles = (ROWS + TILE_ROWS - 1) // TILE_ROWS
    column_tiles = tl.cdiv(columns, TILE_COLUMNS)
    program = tl.program_id(0)
    rows = program % row_tiles * TILE_ROWS + tl.arange(0, TILE_ROWS)
    program //= row_tiles
    column = program % column_tiles * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    program //= column_tiles
    return (program // slots).to(tl.int64), program % slots, rows, column


@triton.jit
def address(
    base: tl.tensor, strides: tl.tuple, b: tl.tensor, g: tl.tensor, t: tl.tensor, i: tl.tensor
) -> tl.tensor:
    """Pointers to base[b, g, t, 0, i], one for each column."""
    base += b * strides[0] + g.to(tl.int64) * strides[1]
    return base + t.to(tl.int64) * strides[2] + i.to(tl.int64) * strides[4]


@triton.jit
def down_rows(columns: tl.tensor, strides: tl.tuple, rows: tl.tensor) -> tl.tensor:
    """The (rows, columns) tile of pointers under those of `address`."""
    return columns[None, :] + rows.to(tl.int64)[:, None] * strides[3]


@triton.jit
def _gather(
    columns: tl.tensor,
    strides: tl.tuple,
    times: tl.tensor,
    live: tl.tensor,
    length: tl.tensor,
    depth: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """A tile of the unfolded x, with `depth` along one axis and the columns along the other."""
    inside = (depth < SHAPE[1] * SHAPE[2]) & live
    if SHAPE[1] > 1:
        columns += (depth // SHAPE[2]).to(tl.int64) * strides[2]
        times += depth // SHAPE[2]
        depth %= SHAPE[2]
    inside &= (times >= 0) & (times < length)
    return tl.load(columns + depth.to(tl.int64) * strides[3], mask=inside, other=0.0)


@triton.jit
def add_product(
    total: tl.tensor,
    weight: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    strides: tl.tuple,
    times: tl.tensor,
    live: tl.tensor,
    length: tl.tensor,
    SHAPE: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """`total` plus one slot's `weight`, as `pack` lays it out, times the unfolded `columns`."""
    ROWS: tl.constexpr = SHAPE[0]
    PITCH: tl.constexpr = (SHAPE[1] * SHAPE[2] + 15) // 16 * 16
    for start in range(0, PITCH, TILE_DEPTH):
        depth = start + tl.arange(0, TILE_DEPTH)
        inside = (rows < ROWS)[:, None] & (depth < PITCH)[None, :]
        left = tl.load(weight + rows[:, None] * PITCH + depth[None, :], mask=inside, other=0.0)
        right = _gather(
            columns[None, :], strides, times[None, :], live[None, :], length, depth[:, None], SHAPE
        )
        total = dot(left, right, total, PRECISION)
    return total


@triton.jit(do_not_specialize=["slots", "steps", "length", "first", "hop"])
def _convolve(
    out: tl.tensor,
    out_strides: tl.tuple,
    x: tl.tensor,
    x_strides: tl.tuple,
    weight: tl.tensor,
    weight_stride: tl.tensor,
    bias: tl.tensor,
    bias_strides: tl.tuple,
    slots: tl.tensor,
    steps: tl.tensor,
    length: tl.tensor,
    first: tl.tensor,
    hop: tl.tensor,
    SHAPE: tl.constexpr,
    INNER: tl.constexpr,
    RUN: tl.constexpr,
    RECTIFY: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    if RUN > 1:
        out_strides, x_strides = strides_in_runs(out_strides, RUN), strides_in_runs(x_strides, RUN)
        steps, length = in_runs(steps, RUN), in_runs(length, RUN)
        first, hop = in_runs(first, RUN), in_runs(hop, RUN)
    b, g, rows, columns = place_tile(slots, steps * INNER, SHAPE[0], TILE[0], TILE[1])
    live = columns < steps * INNER
    t, i = split_columns(columns, steps, INNER, RUN)
    times = t + first + g * hop
    inside = (rows < SHAPE[0])[:, None] & live[None, :]
    # Starting from the bias keeps a second tile out of the registers.
    if bias is None:
        total = tl.full((TILE[0], TILE[1]), 0.0, tl.float32)
    else:
        place = g * bias_strides[0] + rows[:, None] * bias_strides[1] + i[None, :] * bias_strides[2]
        total = tl.load(bias + place, mask=inside, other=0.0).to(tl.float32)
    total = add_product(
        total,
        weight + g.to(tl.int64) * weight_stride,
        rows,
        address(x, x_strides, b, g, times, i),
        x_strides,
        times,
        live,
        length,
        SHAPE,
        TILE[2],
        PRECISION,
    )
    if RECTIFY:
        total = tl.where(total < 0, 0.0, total)
    pointers = down_rows(address(out, out_strides, b, g, t, i), out_strides, rows)
    tl.store(pointers, narrow(total, out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["slots", "steps", "length", "first", "hop", "share", "pieces"])
def _correlate(
    partial: tl.tensor,
    grad: tl.tensor,
    grad_strides: tl.tuple,
    x: tl.tensor,
    x_strides: tl.tuple,
    slots: tl.tensor,
    steps: tl.tensor,
    length: tl.tensor,
    first: tl.tensor,
    hop: tl.tensor,
    share: tl.tensor,
    pieces: tl.tensor,
    SHAPE: tl.constexpr,
    INNER: tl.constexpr,
    RUN: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    if RUN > 1:
        grad_strides = strides_in_runs(grad_strides, RUN)
        x_strides = strides_in_runs(x_strides, RUN)
        steps, length = in_runs(steps, RUN), in_runs(length, RUN)
        first, hop = in_runs(first, RUN), in_runs(hop, RUN)
    # A piece is one tile of one case's columns, and each program sums `share` of them.
    DEPTH: tl.constexpr = SHAPE[1] * SHAPE[2]
    part, g, rows, depth = place_tile(slots, DEPTH, SHAPE[0], TILE[0], TILE[1])
    per_case = tl.cdiv(steps * INNER, TILE[2])
    start = part.to(tl.int32) * share
    total = tl.full((TILE[0], TILE[1]), 0.0, tl.float32)
    for piece in range(start, tl.minimum(start + share, pieces)):
        b = tl.cast(piece // per_case, tl.int64)
        columns = piece % per_case * TILE[2] + tl.arange(0, TILE[2])
        live = columns < steps * INNER
        t, i = split_columns(columns, steps, INNER, RUN)
        pointers = down_rows(address(grad, grad_strides, b, g, t, i), grad_strides, rows)
        left = tl.load(pointers, mask=(rows < SHAPE[0])[:, None] & live[None, :], other=0.0)
        times = t + first + g * hop
        source = address(x, x_strides, b, g, times, i)
        right = _gather(
            source[:, None], x_strides, times[:, None], live[:, None], length, depth[None, :], SHAPE
        )
        total = dot(left, right, total, PRECISION)
    partial += (part * slots + g) * SHAPE[0] * DEPTH
    inside = (rows < SHAPE[0])[:, None] & (depth < DEPTH)[None, :]
    tl.store(partial + rows[:, None] * DEPTH + depth[None, :], total, mask=inside)


def pack(weight: Tensor) -> Tensor:
    """(slots, rows, taps, width) as contiguous rows, padded so that each starts aligned."""
    rows = weight.flatten(2)
    extra = -rows.shape[2] % 16
    return (F.pad(rows, (0, extra)) if extra else rows).contiguous()


def time_run(window: Window, x: Tensor, *others: Tensor) -> int:
    """0 unless time is the contiguous axis of x; then, how many steps can always load together."""
    if x.stride(2) != 1 or x.shape[3] * x.shape[4] == 1:
        return 0
    counts = [n for t in (x, *others) for n in (*t.stride()[:2], t.shape[2], *t.stride()[3:])]
    return math.gcd(8, *window, *counts)


def grid_for(x: Tensor, tiles: tuple[int, ...]) -> tuple[int]:
    """A program for each tile of (cases, slots, time, rows, inner), as `place_tile` counts them."""
    cases, slots, steps, rows, inner = x.shape
    return (cases * slots * triton.cdiv(rows, tiles[0]) * triton.cdiv(steps * inner, tiles[1]),)


def on_tensor_cores(x: Tensor, precision: str) -> bool:
    """Whether products with x run there. Elsewhere both operands sit in registers."""
    return x.dtype != torch.float32 or precision == "tf32"


def depth_tile(depth: int, x: Tensor, precision: str) -> int:
    """How much of the summed axis to load at once: at most 128 bytes."""
    return tile(depth, 128 // x.element_size() if on_tensor_cores(x, precision) else 16)


def _settings(rows: int, columns: int, depth: int, x: Tensor, precision: str) -> dict[str, Any]:
    # Off the tensor cores, or without 16-byte loads, a full tile runs out of registers.
    aligned = all(stride == 1 or stride % 16 == 0 for stride in x.stride())
    most = 128 if aligned and on_tensor_cores(x, precision) else 64
    tiles = (tile(rows, most), tile(columns, most), depth_tile(depth, x, precision))
    # The products are shallow. With four warps, two programs share a multiprocessor, and one
    # multiplies while the other stores.
    roomy = aligned and x.element_size() == 2
    warps = 8 if tiles[0] * tiles[1] == most * most and not roomy else 4
    return {"TILE": tiles, "PRECISION": precision, "num_warps": warps, "num_stages": 3}


def convolve(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    window: Window,
    precision: str,
    bias: Tensor | None = None,
    rectify: bool = False,
) -> None:
    """Fill `out` with the convolution, plus `bias`, then rectified if asked.

    Args:
        out: (cases, slots, steps, rows, inner).
        x: (cases, slots, length, width, inner).
        weight: (slots, rows, taps, width).
        window: where in x each slot starts.
        precision: of float32 products.
        bias: (slots, rows, inner).
        rectify: apply ReLU.
    """
    _, slots, steps, rows, inner = out.shape
    packed = pack(weight)
    settings = _settings(rows, 128, packed.shape[2], x, precision)
    launch(
        _convolve,
        grid_for(out, settings["TILE"]),
        *(out, out.stride(), x, x.stride(), packed, packed.stride(0)),
        *((None, None) if bias is None else (bias, bias.stride())),
        *(slots, steps, x.shape[2], *window),
        SHAPE=tuple(weight.shape[1:]),
        INNER=inner,
        RUN=time_run(window, x, out),
        RECTIFY=rectify,
        **settings,
    )


def correlate(grad: Tensor, x: Tensor, taps: int, window: Window, precision: str) -> Tensor:
    """The gradient of `convolve`'s weight, in float32, given that of its output."""
    cases, slots, steps, rows, inner = grad.shape
    width = x.shape[3]
    settings = _settings(rows, taps * width, 128, x, precision)
    tiles = settings["TILE"]
    programs = slots * triton.cdiv(rows, tiles[0]) * triton.cdiv(taps * width, tiles[1])
    pieces = cases * triton.cdiv(steps * inner, tiles[2])
    share = max(8, triton.cdiv(pieces, max(1, _PROGRAMS // programs)))
    parts = triton.cdiv(pieces, share)
    partial = x.new_empty(parts, slots, rows, taps, width, dtype=torch.float32)
    launch(
        _correlate,
        (parts * programs,),
        *(partial, grad, grad.stride(), x, x.stride()),
        *(slots, steps, x.shape[2], *window, share, pieces),
        SHAPE=(rows, taps, width),
        INNER=inner,
        RUN=time_run(window, x, grad),
        **settings,
    )
    return partial.sum(0)
