"""DyGIN's aggregation over each slot's window of a series, and its gradient.

    out[b, g, τ, n, c] = Σ_r P[g, n, r]·h[b, g, τ, r, c]
                         + own[g, n]·x[b, t, n, c] + x[b, t − S, n, c]

A slot is S steps long, and its window starts `before` steps early: t = g·S − before + τ. The last
term is absent in the first slot, and without `CARRY`. For a factored graph h is Qᵀx, which
`convolution.convolve` forms; for a dense one, h is x and P the adjacency.

Tiles are nodes by (time, channel) columns, as in `convolution`. With a factored graph both kernels
are bound by bytes. The backward one gathers from the windows that overlap, so it needs no atomics.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from klink_fast.kernels.common import launch, narrow, tile
from klink_fast.kernels.convolution import (
    Window,
    add_product,
    address,
    depth_tile,
    down_rows,
    grid_for,
    in_runs,
    on_tensor_cores,
    pack,
    place_tile,
    split_columns,
    strides_in_runs,
    time_run,
)


@triton.jit
def _load(
    base: tl.tensor,
    strides: tl.tuple,
    b: tl.tensor,
    g: tl.tensor,
    t: tl.tensor,
    rows: tl.tensor,
    c: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    pointers = down_rows(address(base, strides, b, g, t, c), strides, rows)
    return tl.load(pointers, mask=inside, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["slots", "steps", "span", "before", "h_length", "h_first", "h_hop"])
def _aggregate(
    out: tl.tensor,
    out_strides: tl.tuple,
    x: tl.tensor,
    x_strides: tl.tuple,
    h: tl.tensor,
    h_strides: tl.tuple,
    p: tl.tensor,
    p_stride: tl.tensor,
    own: tl.tensor,
    slots: tl.tensor,
    steps: tl.tensor,
    span: tl.tensor,
    before: tl.tensor,
    h_length: tl.tensor,
    h_first: tl.tensor,
    h_hop: tl.tensor,
    SHAPE: tl.constexpr,
    INNER: tl.constexpr,
    RUN: tl.constexpr,
    CARRY: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    if RUN > 1:
        out_strides, x_strides = strides_in_runs(out_strides, RUN), strides_in_runs(x_strides, RUN)
        h_strides, h_length = strides_in_runs(h_strides, RUN), in_runs(h_length, RUN)
        steps, span, before = in_runs(steps, RUN), in_runs(span, RUN), in_runs(before, RUN)
        h_first, h_hop = in_runs(h_first, RUN), in_runs(h_hop, RUN)
    b, g, rows, columns = place_tile(slots, span * INNER, SHAPE[0], TILE[0], TILE[1])
    live = columns < span * INNER
    tau, c = split_columns(columns, span, INNER, RUN)
    times = tau + h_first + g * h_hop
    total = add_product(
        tl.full((TILE[0], TILE[1]), 0.0, tl.float32),
        p + g.to(tl.int64) * p_stride,
        rows,
        address(h, h_strides, b, g, times, c),
        h_strides,
        times,
        live,
        h_length,
        SHAPE,
        TILE[2],
        PRECISION,
    )
    inside = (rows < SHAPE[0])[:, None] & live[None, :]
    t = g * steps - before + tau
    within = (t >= 0) & (t < slots * steps)
    weight = tl.load(own + g * SHAPE[0] + rows, mask=rows < SHAPE[0], other=0.0).to(tl.float32)
    local = weight[:, None] * _load(x, x_strides, b, g, t, rows, c, inside & within[None, :])
    if CARRY:
        t -= steps
        within = (t >= 0) & (t < tl.where(g > 0, slots, 0) * steps)
        local += _load(x, x_strides, b, g, t, rows, c, inside & within[None, :])
    pointers = down_rows(address(out, out_strides, b, g, tau, c), out_strides, rows)
    tl.store(pointers, narrow(total + local, out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["slots", "steps", "span", "before"])
def _aggregate_backward(
    grad_x: tl.tensor,
    grad_x_strides: tl.tuple,
    x: tl.tensor,
    x_strides: tl.tuple,
    grad: tl.tensor,
    grad_strides: tl.tuple,
    grad_h: tl.tensor,
    grad_h_strides: tl.tuple,
    q: tl.tensor,
    q_stride: tl.tensor,
    own: tl.tensor,
    grad_own: tl.tensor,
    slots: tl.tensor,
    steps: tl.tensor,
    span: tl.tensor,
    before: tl.tensor,
    SHAPE: tl.constexpr,
    INNER: tl.constexpr,
    RUN: tl.constexpr,
    CARRY: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    if RUN > 1:
        grad_x_strides = strides_in_runs(grad_x_strides, RUN)
        grad_h_strides = strides_in_runs(grad_h_strides, RUN)
        grad_strides = strides_in_runs(grad_strides, RUN)
        x_strides = strides_in_runs(x_strides, RUN)
        steps, span, before = in_runs(steps, RUN), in_runs(span, RUN), in_runs(before, RUN)
    b, slot, rows, columns = place_tile(slots, steps * INNER, SHAPE[0], TILE[0], TILE[1])
    live = columns < steps * INNER
    step, c = split_columns(columns, steps, INNER, RUN)
    t = slot * steps + step
    real = rows < SHAPE[0]
    inside = real[:, None] & live[None, :]
    earliest = tl.min(tl.where(live, t, slots * steps)) - (span - steps - before)
    latest = tl.max(tl.where(live, t, 0)) + before
    # One row of partial sums for each tile of columns; its row tiles fill different nodes.
    part = (tl.program_id(0) // ((SHAPE[0] + TILE[0] - 1) // TILE[0])).to(tl.int64)
    total = tl.full((TILE[0], TILE[1]), 0.0, tl.float32)
    start, stop = tl.maximum(earliest, 0) // steps, tl.minimum(latest // steps + 1, slots)
    # Most tiles lie in one window, so hoisting or prefetching would only take registers.
    for window in tl.range(start, stop, num_stages=1, disable_licm=True):
        g = tl.cast(window, tl.int32)
        tau = t - g * steps + before
        total = add_product(
            total,
            q + g.to(tl.int64) * q_stride,
            rows,
            address(grad_h, grad_h_strides, b, g, tau, c),
            grad_h_strides,
            tau,
            live,
            span,
            SHAPE,
            TILE[2],
            PRECISION,
        )
        within = inside & ((tau >= 0) & (tau < span))[None, :]
        direct = _load(grad, grad_strides, b, g, tau, rows, c, within)
        sums = tl.sum(direct * _load(x, x_strides, b, g, t, rows, c, within), 1)
        tl.store(grad_own + (part * slots + g) * SHAPE[0] + rows, sums, mask=real)
        direct *= tl.load(own + g * SHAPE[0] + rows, mask=real, other=0.0).to(tl.float32)[:, None]
        if CARRY:
            carried = within & (tau < tl.where(g + 1 < slots, span, 0))[None, :]
            direct += _load(grad, grad_strides, b, g + 1, tau, rows, c, carried)
        total += direct
    pointers = down_rows(address(grad_x, grad_x_strides, b, slot, step, c), grad_x_strides, rows)
    tl.store(pointers, narrow(total, grad_x.dtype.element_ty), mask=inside)


def _settings(x: Tensor, factor: Tensor, carry: bool, precision: str) -> dict[str, Any]:
    _, nodes, width = factor.shape
    return {
        "SHAPE": (nodes, 1, width),
        "INNER": x.shape[4],
        "CARRY": carry,
        "TILE": (tile(nodes, 64), 64, depth_tile(width, x, precision)),
        "PRECISION": precision,
        "num_warps": 4 if nodes <= 32 and on_tensor_cores(x, precision) else 8,
        "num_stages": 2,
    }


def aggregate(
    out: Tensor,
    x: Tensor,
    h: Tensor | None,
    p: Tensor,
    own: Tensor,
    carry: bool,
    window: Window,
    precision: str,
) -> None:
    """Fill `out` with the aggregation.

    Args:
        out: (cases, slots, span, nodes, channels).
        x: (cases, slots, time, nodes, channels), the same series in every slot.
        h: (cases, slots, span, width, channels); None for a dense graph.
        p: (slots, nodes, width).
        own: (slots, nodes), contiguous.
        carry: add the series one slot earlier.
        window: the slots' windows; `hop` is a slot's length.
        precision: of float32 products.
    """
    source, source_window = (x, window) if h is None else (h, Window())
    packed = pack(p[:, :, None])
    settings = _settings(x, p, carry, precision)
    launch(
        _aggregate,
        grid_for(out, settings["TILE"]),
        *(out, out.stride(), x, x.stride(), source, source.stride(), packed, packed.stride(0), own),
        *(out.shape[1], window.hop, out.shape[2], -window.first, source.shape[2], *source_window),
        RUN=time_run(window, x, out, source),
        **settings,
    )


def aggregate_backward(
    grad_x: Tensor,
    x: Tensor,
    grads: tuple[Tensor, Tensor],
    q: Tensor,
    own: Tensor,
    carry: bool,
    window: Window,
    precision: str,
) -> Tensor:
    """Fill `grad_x`, (cases, slots, steps, nodes, channels), and return the gradient of `own`.

    `grads` are those of `aggregate`'s out and h, and `q` is (slots, nodes, width). For a dense
    graph they are out's gradient twice, and the transposed adjacency.
    """
    grad, grad_h = grads
    packed = pack(q[:, :, None])
    settings = _settings(x, q, carry, precision)
    grid = grid_for(grad_x, settings["TILE"])
    parts = grid[0] // triton.cdiv(q.shape[1], settings["TILE"][0])
    grad_own = x.new_zeros(parts, *own.shape, dtype=torch.float32)
    launch(
        _aggregate_backward,
        grid,
        *(grad_x, grad_x.stride(), x, x.stride(), grad, grad.stride(), grad_h, grad_h.stride()),
        *(packed, packed.stride(0), own, grad_own),
        *(grad.shape[1], window.hop, grad.shape[2], -window.first),
        RUN=time_run(window, x, grad_x, *grads),
        **settings,
    )
    return grad_own.sum(0)
