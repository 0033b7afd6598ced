"""BatchNorm, ReLU and dropout as one step over (cases, time, channels, nodes), with any strides.

Two kernels serve both directions. `sums` reduces: the statistics, the backward pass's two sums, or
the mean that ends the model, whose activation is never written. `apply` writes the activation or
its gradient. Nodes past `real` are padding: they are left out of every sum, and written as zeros.

No dropout mask is stored. Philox draws two keys for each case and channel from a seed on the
device, and each element hashes its place with them, so every pass finds the same mask.

Tiles are channels by (time, node) columns. A program keeps its channels and nodes and moves along
time, so its loop divides nothing. Both kernels are bound by bytes, and the hash comes close.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from klink_fast.kernels.common import launch, narrow, tile

_TILES_PER_PROGRAM = 16


class Dropout(NamedTuple):
    """A rate, and a seed of shape (1,), which is None where nothing is dropped."""

    rate: float = 0.0
    seed: Tensor | None = None


@triton.jit
def _place(steps: tl.tensor, channels: tl.tensor, nodes: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """This program's case and channels, each column's first step and its node, and its turns.

    TILE holds the channels, steps and nodes of a tile, and the most tiles that a program takes.
    """
    program = tl.program_id(0)
    channel_tiles, node_tiles = tl.cdiv(channels, TILE[0]), tl.cdiv(nodes, TILE[2])
    chunks = tl.cdiv(steps, TILE[1] * TILE[3])
    c = program % channel_tiles * TILE[0] + tl.arange(0, TILE[0])
    program //= channel_tiles
    columns = tl.arange(0, TILE[1] * TILE[2])
    n = program % node_tiles * TILE[2] + columns % TILE[2]
    program //= node_tiles
    start = program % chunks * (TILE[1] * TILE[3])
    turns = tl.minimum(tl.cdiv(steps - start, TILE[1]), TILE[3])
    return (program // chunks).to(tl.int64), c, start + columns // TILE[2], n, turns


@triton.jit
def _offsets(
    strides: tl.tuple, b: tl.tensor, c: tl.tensor, t: tl.tensor, n: tl.tensor
) -> tl.tensor:
    across = b * strides[0] + t.to(tl.int64) * strides[1] + n.to(tl.int64) * strides[3]
    return across[None, :] + c.to(tl.int64)[:, None] * strides[2]


@triton.jit
def _moved(strides: tl.tuple, turn: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return tl.cast(turn, tl.int64) * TILE[1] * strides[1]


@triton.jit
def _per_channel(table: tl.tensor, row: tl.tensor, c: tl.tensor, channels: tl.tensor) -> tl.tensor:
    return tl.load(table + row * channels + c, mask=c < channels, other=0.0).to(tl.float32)[:, None]


@triton.jit
def _keys(seed: tl.tensor, stream: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first, second, _, _ = tl.randint4x(tl.load(seed), stream.to(tl.uint32))
    return first.to(tl.uint32, bitcast=True)[:, None], second.to(tl.uint32, bitcast=True)[:, None]


@triton.jit
def _kept(keys: tl.tuple, columns: tl.tensor, cut: tl.tensor) -> tl.tensor:
    # Two rounds of xor-shift and multiply, with the multipliers of Chris Wellons's lowbias32.
    bits = columns.to(tl.uint32)[None, :] * 0x2545F491 + keys[0]
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = ((bits ^ (bits >> 15)) + keys[1]) * 0x846CA68B
    return (bits >> 8).to(tl.int32) >= cut


@triton.jit(do_not_specialize=["steps", "real", "cut"])
def _sums(
    partial: tl.tensor,
    x: tl.tensor,
    x_strides: tl.tuple,
    grad: tl.tensor,
    grad_strides: tl.tuple,
    table: tl.tensor,
    seed: tl.tensor,
    cut: tl.tensor,
    steps: tl.tensor,
    channels: tl.tensor,
    nodes: tl.tensor,
    real: tl.tensor,
    GATED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    b, c, t, n, turns = _place(steps, channels, nodes, TILE)
    centre = _per_channel(table, 0, c, channels)
    if GATED:
        scale, bias = _per_channel(table, 1, c, channels), _per_channel(table, 2, c, channels)
    if seed is not None:
        keys = _keys(seed, b * channels + c)
    plain = tl.full((TILE[0], TILE[1] * TILE[2]), 0.0, tl.float32)
    weighted = tl.full((TILE[0], TILE[1] * TILE[2]), 0.0, tl.float32)
    x += _offsets(x_strides, b, c, t, n)
    for turn in range(turns):
        now = t + turn * TILE[1]
        counted = (now < steps)[None, :]
        inside = (c < channels)[:, None] & (n < nodes)[None, :] & counted
        value = tl.load(x + _moved(x_strides, turn, TILE), mask=inside, other=0.0)
        centred = value.to(tl.float32) - centre
        weight = centred
        if GATED:
            counted &= ~(centred * scale + bias <= 0)
            weight = 1.0
        if seed is not None:
            counted &= _kept(keys, t * nodes + n + turn * TILE[1] * nodes, cut)
        if grad is not None:
            offsets = _offsets(grad_strides, b, c, t, n) + _moved(grad_strides, turn, TILE)
            weight = tl.load(grad + offsets, mask=inside, other=0.0).to(tl.float32)
        plain = tl.where(counted, plain + weight, plain)
        weighted = tl.where(counted, weighted + weight * centred, weighted)
    plain = tl.where((n < real)[None, :], plain, 0.0)
    weighted = tl.where((n < real)[None, :], weighted, 0.0)
    partial += (tl.program_id(0) // tl.cdiv(channels, TILE[0])).to(tl.int64) * 2 * channels
    tl.store(partial + c, tl.sum(plain, 1), mask=c < channels)
    tl.store(partial + channels + c, tl.sum(weighted, 1), mask=c < channels)


@triton.jit(do_not_specialize=["steps", "real", "cut"])
def _apply(
    out: tl.tensor,
    out_strides: tl.tuple,
    x: tl.tensor,
    x_strides: tl.tuple,
    grad: tl.tensor,
    grad_strides: tl.tuple,
    table: tl.tensor,
    boost: tl.tensor,
    seed: tl.tensor,
    cut: tl.tensor,
    steps: tl.tensor,
    channels: tl.tensor,
    nodes: tl.tensor,
    real: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    b, c, t, n, turns = _place(steps, channels, nodes, TILE)
    centre = _per_channel(table, 0, c, channels)
    scale, bias = _per_channel(table, 1, c, channels), _per_channel(table, 2, c, channels)
    if grad is not None:
        level, slope = _per_channel(table, 3, c, channels), _per_channel(table, 4, c, channels)
        if grad_strides is None:
            upstream = _per_channel(grad, b, c, channels)
    if seed is not None:
        keys = _keys(seed, b * channels + c)
    x += _offsets(x_strides, b, c, t, n)
    out += _offsets(out_strides, b, c, t, n)
    for turn in range(turns):
        now = t + turn * TILE[1]
        inside = (c < channels)[:, None] & ((n < nodes) & (now < steps))[None, :]
        value = tl.load(x + _moved(x_strides, turn, TILE), mask=inside, other=0.0)
        centred = value.to(tl.float32) - centre
        normal = centred * scale + bias
        # Written so that NaN passes, as it does through torch.relu.
        passes = ~(normal <= 0)
        if seed is not None:
            passes &= _kept(keys, t * nodes + n + turn * TILE[1] * nodes, cut)
        if grad is None:
            result = tl.where(passes & (n < real)[None, :], normal * boost, 0.0)
        else:
            if grad_strides is not None:
                offsets = _offsets(grad_strides, b, c, t, n) + _moved(grad_strides, turn, TILE)
                upstream = tl.load(grad + offsets, mask=inside, other=0.0).to(tl.float32)
            result = -(scale * slope) * centred - scale * level
            result = tl.where(passes, upstream * (scale * boost) + result, result)
            result = tl.where((n < real)[None, :], result, 0.0)
        result = narrow(result, out.dtype.element_ty)
        tl.store(out + _moved(out_strides, turn, TILE), result, mask=inside)


def _plan(x: Tensor) -> tuple[tuple[int, int, int, int], int, int]:
    """The tile, with its long side on the contiguous axis, and the chunks and programs it makes."""
    cases, steps, channels, nodes = x.shape
    rows = tile(channels, 64 if x.stride(2) == 1 else 8, least=2)
    columns = min(256, 2048 // rows)
    width = columns
    while -nodes % width > nodes // 8:
        width //= 2
    tiles = (rows, columns // width, width, _TILES_PER_PROGRAM)
    chunks = triton.cdiv(steps, tiles[1] * tiles[3]) * triton.cdiv(nodes, width)
    return tiles, chunks, cases * chunks * triton.cdiv(channels, rows)


def _mask(dropout: Dropout) -> tuple[Tensor | None, int]:
    return dropout.seed, round(dropout.rate * 2**24)


def _boost(dropout: Dropout) -> float:
    return 1 / (1 - dropout.rate) if dropout.rate < 1 else 0.0


def sums(x: Tensor, real: int, table: Tensor, dropout: Dropout, grad: Tensor | None) -> Tensor:
    """Σw and Σw·(x − centre) over time and nodes, (cases, 2, channels), in float32.

    `table` is contiguous, (1 or 3, channels): the centre, then BatchNorm's scale and bias. With the
    centre alone, w is x − centre. With all three, w is `grad`, or 1, times the derivative of ReLU
    and dropout.
    """
    tiles, chunks, programs = _plan(x)
    partial = x.new_empty(x.shape[0], chunks, 2, x.shape[2], dtype=torch.float32)
    launch(
        _sums,
        (programs,),
        *(partial, x, x.stride(), grad, None if grad is None else grad.stride()),
        *(table, *_mask(dropout), *x.shape[1:], real),
        GATED=len(table) > 1,
        TILE=tiles,
        num_warps=8,
    )
    total = partial.sum(1)
    return total if dropout.seed is None else total.mul_(_boost(dropout))


def apply(
    out: Tensor, x: Tensor, real: int, table: Tensor, dropout: Dropout, grad: Tensor | None
) -> None:
    """Fill `out` with the activation or, given `grad`, with the gradient of x.

    `table` is that of `sums`. For the gradient it has two more rows: the level, and the slope in
    x − centre, that the batch's statistics take away. `grad` is shaped as x, or is a contiguous
    (cases, channels) that holds at every time and node.
    """
    tiles, _, programs = _plan(x)
    launch(
        _apply,
        (programs,),
        *(out, out.stride(), x, x.stride()),
        *(grad, None if grad is None or grad.ndim == 2 else grad.stride()),
        *(table, _boost(dropout), *_mask(dropout), *x.shape[1:], real),
        TILE=tiles,
        num_warps=8,
    )
