"""InfoNCE as flash attention over the negatives, with the keys as the values.

Forward: a program holds a tile of one case's queries and streams the keys, keeping each row's
running maximum, sum and weighted keys. That gives the loss and the direction of q's gradient.
Backward: a program holds a tile of keys and streams one case's queries, computing the scores again.
It writes that case's share of k's gradient, and the shares are summed afterwards.

Bound by the 2N² exponentials of each matrix, and the float32 work around them; the products are
8N²d FLOPs. The three per-row statistics are described in `ops/info_nce.py`.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from klink_fast.kernels.common import dot, dot_precision, launch, narrow, tile

LOG2_E = tl.constexpr(math.log2(math.e))
# A finite stand-in for the maximum of no scores, so that differences with it are not NaN.
FLOOR = tl.constexpr(-1e30)


@triton.jit
def _locate(
    q: tl.tensor,
    k: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    slots: int,
    N: int,
    TILE: tl.constexpr,
) -> tl.tuple:
    """This program's matrix and rows, and where that matrix's queries and keys start."""
    tiles = tl.cdiv(N, TILE)
    matrix = (tl.program_id(0) // tiles).to(tl.int64)
    rows = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    case, slot = matrix // slots, matrix % slots
    return matrix, rows, q + case * q_strides[0] + slot * q_strides[1], k + slot * k_strides[1]


@triton.jit
def _load(
    x: tl.tensor, rows: tl.tensor, strides: tl.tuple, N: int, D: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    columns = tl.arange(0, WIDTH)[None, :]
    place = rows[:, None].to(tl.int64) * strides[2] + columns.to(tl.int64) * strides[3]
    return tl.load(x + place, (rows[:, None] < N) & (columns < D), 0.0)


@triton.jit
def _negative_scores(
    scores: tl.tensor, groups: tl.tensor, held: tl.tensor, streamed: tl.tensor, N: int
) -> tl.tensor:
    """`scores`, (held, streamed), with −∞ where the two rows are not each other's negatives."""
    if groups is None:
        differ = held[:, None] != streamed[None, :]
    else:
        held_group = tl.load(groups + held, held < N, 0)
        differ = held_group[:, None] != tl.load(groups + streamed, streamed < N, 0)[None, :]
    return tl.where(differ & (streamed < N)[None, :], scores, -float("inf"))


@triton.jit(do_not_specialize=["slots"])
def _info_nce_forward(
    q: tl.tensor,
    k: tl.tensor,
    groups: tl.tensor,
    losses: tl.tensor,
    direction: tl.tensor,
    statistics: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    slots: int,
    N: int,
    sharpness: float,
    EXCLUDE_POSITIVE: tl.constexpr,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    matrix, rows, q, k = _locate(q, k, q_strides, k_strides, slots, N, TILE)
    queries = _load(q, rows, q_strides, N, D, WIDTH)
    rate = sharpness * LOG2_E
    top = tl.full((TILE,), FLOOR, tl.float32)
    total = tl.zeros((TILE,), tl.float32)
    mixed = tl.zeros((TILE, WIDTH), tl.float32)
    for first in range(0, N, TILE):
        others = first + tl.arange(0, TILE)
        keys = _load(k, others, k_strides, N, D, WIDTH)
        scores = dot(queries, tl.trans(keys), None, PRECISION)
        scores = _negative_scores(scores, groups, rows, others, N)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2((scores - new_top[:, None]) * rate)
        decay = tl.exp2((top - new_top) * rate)
        total = total * decay + tl.sum(weights, 1)
        mixed = dot(narrow(weights, keys.dtype), keys, mixed * decay[:, None], PRECISION)
        top = new_top

    positives = _load(k, rows, k_strides, N, D, WIDTH).to(tl.float32)
    alone = total == 0
    total = tl.where(alone, 1.0, total)
    excess = (top - tl.sum(queries.to(tl.float32) * positives, 1)) * sharpness + tl.log(total)
    if EXCLUDE_POSITIVE:
        loss, slope = excess, tl.full((TILE,), 1.0, tl.float32)
    else:
        small = tl.exp(-tl.abs(excess))
        loss = tl.where(excess < 0, 0.0, excess) + _log1p(small)
        slope = tl.where(excess < 0, small, 1.0) / (1 + small)
    slope = tl.where(alone, 0.0, slope)
    share = slope / total
    inside = rows < N
    tl.store(losses + matrix * N + rows, tl.where(alone, 0.0, loss), inside)
    statistics += matrix * 3 * N + rows
    tl.store(statistics, top, inside)
    tl.store(statistics + N, share, inside)
    tl.store(statistics + 2 * N, slope, inside)
    columns = tl.arange(0, WIDTH)[None, :]
    pull = narrow(mixed * share[:, None] - positives * slope[:, None], queries.dtype)
    place = (matrix * N + rows[:, None]) * D + columns
    tl.store(direction + place, pull, inside[:, None] & (columns < D))


@triton.jit
def _log1p(x: tl.tensor) -> tl.tensor:
    """log(1 + x) for 0 ≤ x ≤ 1, accurate also where 1 + x rounds to 1."""
    return tl.where(x < 1e-2, x * (1 - x * (1 / 2 - x * (1 / 3 - x / 4))), tl.log(1 + x))


@triton.jit(do_not_specialize=["slots"])
def _info_nce_backward(
    q: tl.tensor,
    k: tl.tensor,
    groups: tl.tensor,
    direction: tl.tensor,
    statistics: tl.tensor,
    grad: tl.tensor,
    grad_q: tl.tensor,
    grad_k: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    slots: int,
    N: int,
    sharpness: float,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    matrix, rows, q, k = _locate(q, k, q_strides, k_strides, slots, N, TILE)
    statistics += matrix * 3 * N
    # Rows past the end repeat the last key: a zero key's score could overflow the exponential.
    held = tl.minimum(rows, N - 1)
    keys = _load(k, held, k_strides, N, D, WIDTH)
    rate = sharpness * LOG2_E
    mixed = tl.zeros((TILE, WIDTH), tl.float32)
    for first in range(0, N, TILE):
        others = first + tl.arange(0, TILE)
        queries = _load(q, others, q_strides, N, D, WIDTH)
        top = tl.load(statistics + others, others < N, 0.0)
        share = tl.load(statistics + N + others, others < N, 0.0)
        if keys.dtype == tl.float32:
            # The forward pass's own product: other rounding, times 1/τ, would show in float32.
            scores = tl.trans(dot(queries, tl.trans(keys), None, PRECISION))
        else:
            scores = dot(keys, tl.trans(queries), None, PRECISION)
        scores = _negative_scores(scores, groups, held, others, N)
        weights = tl.exp2((scores - top[None, :]) * rate) * share[None, :]
        mixed = dot(narrow(weights, queries.dtype), queries, mixed, PRECISION)

    columns = tl.arange(0, WIDTH)[None, :]
    inside = (rows < N)[:, None] & (columns < D)
    place = (matrix * N + rows[:, None]) * D + columns
    scale = tl.load(grad + matrix) * sharpness / N
    slope = tl.load(statistics + 2 * N + rows, rows < N, 0.0)
    mixed -= _load(q, rows, q_strides, N, D, WIDTH).to(tl.float32) * slope[:, None]
    tl.store(grad_k + place, mixed * scale, inside)
    pull = tl.load(direction + place, inside, 0.0).to(tl.float32) * scale
    tl.store(grad_q + place, narrow(pull, keys.dtype), inside)


def _run(kernel: Any, tensors: tuple[Any, ...], tau: float, **meta: bool) -> None:
    """Launch either kernel; `tensors` starts with q and k."""
    q, k = tensors[:2]
    cases, slots, rows, width = q.shape
    padded = tile(width, 128)
    # The largest tiles that stay in registers.
    most = (16 if padded > 64 else 32) if q.dtype == torch.float32 else 64
    size = tile(rows, most)
    launch(
        kernel,
        (cases * slots * triton.cdiv(rows, size),),
        *tensors,
        *(q.stride(), (0, *k.stride()), slots, rows, 1 / tau),
        **meta,
        D=width,
        WIDTH=padded,
        TILE=size,
        PRECISION=dot_precision(),
        num_warps=8 if padded > 64 and size == 64 else 4,
        num_stages=2 if padded > 64 else 3,
    )


def forward(
    q: Tensor, k: Tensor, groups: Tensor | None, tau: float, exclude_positive: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, direction and statistics of q (cases, slots, N, d) and k (slots, N, d)."""
    cases, slots, rows, _ = q.shape
    losses = q.new_empty((cases, slots, rows), dtype=torch.float32)
    direction = q.new_empty(q.shape)
    statistics = q.new_empty((cases, slots, 3, rows), dtype=torch.float32)
    groups = None if groups is None else groups.contiguous()
    tensors = q, k, groups, losses, direction, statistics
    _run(_info_nce_forward, tensors, tau, EXCLUDE_POSITIVE=exclude_positive)
    return losses.mean(-1), direction, statistics


def backward(
    q: Tensor, k: Tensor, groups: Tensor | None, tau: float, saved: list[Tensor], grad: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of q and k, from `forward`'s direction and statistics, and `grad`."""
    grad_q, shares = q.new_empty(q.shape), q.new_empty(q.shape, dtype=torch.float32)
    groups = None if groups is None else groups.contiguous()
    _run(_info_nce_backward, (q, k, groups, *saved, grad.contiguous(), grad_q, shares), tau)
    return grad_q, shares.sum(0).to(k.dtype)
