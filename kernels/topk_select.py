"""Which k off-diagonal entries of θψᵀ are the largest, found with no array of products.

Every row picks a run from one end of the sorted ψ, so two launches find the runs:

1. `_sort_kernel` counts the values ahead of each one. That is 2·slots·sensors² comparisons, but
   they spread over the whole card, which a sorting network of this size would not.
2. `_select_kernel`, one program a slot, bisects the bits of the cut. Each trial cut takes a binary
   search along every row, within the bracket that earlier trials left. It is bound by the latency
   of those dependent loads: at most 32·log₂(sensors) rounds, and far fewer without ties.

The result is a table of runs. A run covers the places [start, stop) except `skip`.

    rows (slots, 5, sensors): start, stop and skip of each row, each ψ's rank, and the order of θ
    columns (slots, 3, width): start, stop and skip of each column of Q

Places are ranks of ψ, except that the rows of a factored graph run over the columns of P.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from klink_fast.kernels.common import launch, tile

LARGEST = tl.constexpr(torch.finfo(torch.float32).max)
INFINITY_BITS = tl.constexpr(0x7F800000)


@triton.jit
def _comparable(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Finite float32 values, NaN as the largest. Masked ones come after all others."""
    x = tl.load(pointers, mask, other=0).to(tl.float32)
    x = tl.where(x == x, tl.minimum(tl.maximum(x, -LARGEST), LARGEST), LARGEST)
    return tl.where(mask, x, -LARGEST)


@triton.jit(do_not_specialize=["sensors"])
def _sort_kernel(
    theta: tl.tensor,
    psi: tl.tensor,
    ranked: tl.tensor,
    rows: tl.tensor,
    sensors: int,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    blocks = tl.cdiv(sensors, BLOCK)
    slot = (tl.program_id(0) // blocks).to(tl.int64)
    side = tl.program_id(1)
    source = theta + slot * sensors
    if side == 1:
        source = psi + slot * sensors
    i = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    live = i < sensors
    mine = _comparable(source + i, live)
    ahead = tl.zeros((BLOCK, STEP), tl.int32)
    for first in range(0, sensors, STEP):
        j = first + tl.arange(0, STEP)
        other = _comparable(source + j, j < sensors)[None, :]
        earlier = j[None, :] < i[:, None]
        ahead += ((other > mine[:, None]) | ((other == mine[:, None]) & earlier)).to(tl.int32)
    rank = tl.sum(ahead, 1)
    tl.store(ranked + (slot * 2 + side) * sensors + rank, mine, live)
    if side == 1:
        tl.store(rows + (slot * 5 + 3) * sensors + i, rank, live)
    else:
        tl.store(rows + (slot * 5 + 4) * sensors + rank, i, live)


@triton.jit
def _edges(extent: tl.tensor, own: tl.tensor) -> tl.tensor:
    """The edges in a run of this length, which skips the place `own`."""
    return extent - (own < extent).to(tl.int32)


@triton.jit
def _extents(theta: tl.tensor, own: tl.tensor, psi: tl.tensor, sensors: int, k: int) -> tl.tensor:
    """The length of each row's run. The rows are in downward order, as `psi` is in memory."""
    # Runs reach `sure` at the cut `high`, with too few edges, and `maybe` at `low`, with enough.
    low = tl.full((), -INFINITY_BITS, tl.int32)
    high = tl.full((), INFINITY_BITS + 1, tl.int32)
    sure = tl.zeros_like(own)
    maybe = tl.where(own < sensors, sensors, 0)
    reached = sensors * (sensors - 1)
    while (low + 1 < high) & (reached != k):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        size = tl.abs(middle).to(tl.float32, bitcast=True)
        cut = tl.where(middle < 0, -size, size)
        extent = sure
        gap = tl.max(maybe - sure, 0)
        while gap > 0:
            trial = extent + (gap + 1) // 2
            inside = trial <= maybe
            place = tl.where(theta >= 0, trial - 1, sensors - trial)
            score = theta * tl.load(psi + place, inside, other=0)
            extent = tl.where(inside & (score >= cut), trial, extent)
            gap = gap // 2
        count = tl.sum(_edges(extent, own), 0)
        if count >= k:
            low, maybe, reached = middle, extent, count
        else:
            high, sure = middle, extent
    above = _edges(sure, own)
    tied = _edges(maybe, own) - above
    left = k - tl.sum(above, 0) - (tl.cumsum(tied, 0) - tied)
    edges = above + tl.minimum(tl.maximum(left, 0), tied)
    return edges + (own < edges).to(tl.int32)


@triton.jit
def _best_depth(extent: tl.tensor, BINS: tl.constexpr) -> tl.tensor:
    """The depth at which columns, and the rows that go deeper, are fewest together."""
    histogram = tl.histogram(tl.minimum(extent, BINS - 1), BINS)
    return tl.argmin(tl.arange(0, BINS) - tl.cumsum(histogram, 0), 0)


@triton.jit
def _store_runs(
    table: tl.tensor, size: int, start: tl.tensor, stop: tl.tensor, skip: tl.tensor, mask: tl.tensor
) -> None:
    tl.store(table, start, mask)
    tl.store(table + size, stop, mask)
    tl.store(table + 2 * size, skip, mask)


@triton.jit(do_not_specialize=["sensors", "k", "width"])
def _select_kernel(
    ranked: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    sensors: int,
    k: int,
    width: int,
    BLOCK: tl.constexpr,
    BINS: tl.constexpr,
    FACTORED: tl.constexpr,
) -> None:
    slot = tl.program_id(0).to(tl.int64)
    ranked += slot * 2 * sensors
    rows += slot * 5 * sensors
    index = tl.arange(0, BLOCK)
    live = index < sensors
    theta = tl.load(ranked + index, live, other=0)
    sensor = tl.load(rows + 4 * sensors + index, live, other=0)
    rank = tl.load(rows + 3 * sensors + sensor)
    front = theta >= 0
    own = tl.where(live, tl.where(front, rank, sensors - 1 - rank), sensors)
    extent = _extents(theta, own, ranked + sensors, sensors, k)

    # Loading these again is cheaper than holding them in registers through the search.
    sensor = tl.load(rows + 4 * sensors + index, live, other=0, volatile=True)
    rank = tl.where(front, own, sensors - 1 - own)
    start = tl.where(front, 0, sensors - extent)
    if FACTORED:
        first = _best_depth(tl.where(front, extent, 0), BINS)
        last = _best_depth(tl.where(front, 0, extent), BINS)
        whole = extent > tl.where(front, first, last)
        home = first + tl.cumsum(whole.to(tl.int32), 0) - 1
        columns += slot * 3 * width
        _store_runs(columns + home, width, start, start + extent, rank, whole)

        begin = tl.where(whole, home, tl.where(front, 0, width - extent))
        skip = tl.where(whole, -1, tl.where(front, own, width - 1 - own))
        _store_runs(rows + sensor, sensors, begin, begin + tl.where(whole, 1, extent), skip, live)

        place = tl.where(index < first, index, sensors - width + index)
        stop = place + ((index < first) | (index >= width - last)).to(tl.int32)
        taken = (index >= first) & (index < first + tl.sum(whole.to(tl.int32), 0))
        _store_runs(columns + index, width, place, stop, stop, (index < width) & ~taken)
    else:
        _store_runs(rows + sensor, sensors, start, start + extent, rank, live)


def select(theta: Tensor, psi: Tensor, k: int, width: int = 0) -> tuple[Tensor, Tensor]:
    """The tables `rows` and `columns` for contiguous embeddings; `width` is 0 for a dense graph."""
    slots, sensors = theta.shape
    ranked = theta.new_empty(slots, 2, sensors, dtype=torch.float32)
    rows = theta.new_empty(slots, 5, sensors, dtype=torch.int32)
    columns = rows.new_empty(slots, 3, width)
    grid = (slots * triton.cdiv(sensors, 16), 2)
    launch(_sort_kernel, grid, theta, psi, ranked, rows, sensors, BLOCK=16, STEP=128, num_warps=8)
    block = triton.next_power_of_2(max(sensors, 32))
    launch(
        _select_kernel,
        (slots,),
        *(ranked, rows, columns if width else rows, sensors, k, width),
        BLOCK=block,
        # No best depth passes √(2k) + 1, so the last bin, which takes all longer runs, never wins.
        BINS=triton.next_power_of_2(max(math.isqrt(2 * k) + 3, 32)),
        FACTORED=width > 0,
        num_warps=tile(block // 128, most=32, least=1),
    )
    return rows, columns
