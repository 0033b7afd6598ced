"""The top-k graph, written out from the runs of `topk_select`, and its gradients.

A program takes a block of sensors of one slot and walks along the other axis. The forward kernels
are bound by the bytes they write: slots·sensors² values, or 2·slots·sensors·width for the factors.
The backward kernels load only the picked entries of the gradient, and are bound by latency.
"""

import triton
import triton.language as tl
from torch import Tensor

from klink_fast.kernels.common import launch, narrow, tile
from klink_fast.kernels.topk_select import select

BLOCK = tl.constexpr(16)


@triton.jit
def _block(sensors: int) -> tl.tuple:
    """This program's slot, and its sensors as a column."""
    blocks = tl.cdiv(sensors, BLOCK)
    i = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    return (tl.program_id(0) // blocks).to(tl.int64), i[:, None]


@triton.jit
def _in_run(table: tl.tensor, size: int, index: tl.tensor, place: tl.tensor) -> tl.tensor:
    """Whether `place` lies in run `index` of a table of `size` runs. Those past it are empty."""
    start = tl.load(table + index, index < size, other=0)
    stop = tl.load(table + size + index, index < size, other=0)
    skip = tl.load(table + 2 * size + index, index < size, other=0)
    return (start <= place) & (place < stop) & (place != skip)


@triton.jit
def _rank(rows: tl.tensor, sensors: int, j: tl.tensor) -> tl.tensor:
    return tl.load(rows + 3 * sensors + j, j < sensors, other=-1)


@triton.jit
def _weights(embedding: tl.tensor, sensors: int, i: tl.tensor, WEIGHTED: tl.constexpr) -> tl.tensor:
    if WEIGHTED:
        return tl.load(embedding + i, i < sensors, other=0).to(tl.float32)
    else:
        return tl.full(i.shape, 1, tl.float32)


@triton.jit
def _adjacency_kernel(
    theta: tl.tensor,
    psi: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    sensors: int,
    STEP: tl.constexpr,
    WEIGHTED: tl.constexpr,
) -> None:
    slot, i = _block(sensors)
    j = tl.program_id(1) * STEP + tl.arange(0, STEP)[None, :]
    rows += slot * 5 * sensors
    picked = _in_run(rows, sensors, i, _rank(rows, sensors, j))
    weight = _weights(theta + slot * sensors, sensors, i, WEIGHTED)
    weight = weight * _weights(psi + slot * sensors, sensors, j, WEIGHTED)
    value = narrow(tl.where(picked, weight, 0.0), out.dtype.element_ty)
    tl.store(out + (slot * sensors + i) * sensors + j, value, (i < sensors) & (j < sensors))


@triton.jit
def _adjacency_backward_kernel(
    grad: tl.tensor,
    theta: tl.tensor,
    psi: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    slots: int,
    sensors: int,
    strides: tl.tuple,
    STEP: tl.constexpr,
) -> None:
    slot, i = _block(sensors)
    side = tl.program_id(1)
    rows += slot * 5 * sensors
    grad += slot * strides[0]
    total = tl.zeros((BLOCK, STEP), tl.float32)
    for first in range(0, sensors, STEP):
        j = first + tl.arange(0, STEP)[None, :]
        if side == 0:
            picked = _in_run(rows, sensors, i, _rank(rows, sensors, j))
            offset = i.to(tl.int64) * strides[1] + j.to(tl.int64) * strides[2]
            weight = _weights(psi + slot * sensors, sensors, j, True)
        else:
            picked = _in_run(rows, sensors, j, _rank(rows, sensors, i))
            offset = j.to(tl.int64) * strides[1] + i.to(tl.int64) * strides[2]
            weight = _weights(theta + slot * sensors, sensors, j, True)
        total += tl.load(grad + offset, picked, other=0).to(tl.float32) * weight
    value = narrow(tl.sum(total, 1, keep_dims=True), out.dtype.element_ty)
    tl.store(out + (side * slots + slot) * sensors + i, value, i < sensors)


@triton.jit
def _factors_kernel(
    theta: tl.tensor,
    psi: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    p: tl.tensor,
    q: tl.tensor,
    sensors: int,
    width: int,
    STEP: tl.constexpr,
    WEIGHTED: tl.constexpr,
) -> None:
    slot, i = _block(sensors)
    line = tl.program_id(1) * STEP + tl.arange(0, STEP)[None, :]
    rows += slot * 5 * sensors
    in_p = _in_run(rows, sensors, i, line)
    in_q = _in_run(columns + slot * 3 * width, width, line, _rank(rows, sensors, i))
    left = tl.where(in_p, _weights(theta + slot * sensors, sensors, i, WEIGHTED), 0.0)
    right = tl.where(in_q, _weights(psi + slot * sensors, sensors, i, WEIGHTED), 0.0)
    offset, live = (slot * sensors + i) * width + line, (i < sensors) & (line < width)
    tl.store(p + offset, narrow(left, p.dtype.element_ty), live)
    tl.store(q + offset, narrow(right, q.dtype.element_ty), live)


@triton.jit
def _picked(
    grad: tl.tensor,
    strides: tl.tuple,
    slot: tl.tensor,
    i: tl.tensor,
    line: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    offset = slot * strides[0] + i.to(tl.int64) * strides[1] + line.to(tl.int64) * strides[2]
    return tl.load(grad + offset, mask, other=0).to(tl.float32)


@triton.jit
def _factors_backward_kernel(
    grad_p: tl.tensor,
    grad_q: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    out: tl.tensor,
    slots: int,
    sensors: int,
    width: int,
    p_strides: tl.tuple,
    q_strides: tl.tuple,
    STEP: tl.constexpr,
) -> None:
    slot, i = _block(sensors)
    rows += slot * 5 * sensors
    left = tl.zeros((BLOCK, STEP), tl.float32)
    right = tl.zeros((BLOCK, STEP), tl.float32)
    for first in range(0, width, STEP):
        line = first + tl.arange(0, STEP)[None, :]
        in_p = _in_run(rows, sensors, i, line)
        in_q = _in_run(columns + slot * 3 * width, width, line, _rank(rows, sensors, i))
        left += _picked(grad_p, p_strides, slot, i, line, in_p)
        right += _picked(grad_q, q_strides, slot, i, line, in_q)
    dtype = out.dtype.element_ty
    grad_theta = narrow(tl.sum(left, 1, keep_dims=True), dtype)
    grad_psi = narrow(tl.sum(right, 1, keep_dims=True), dtype)
    tl.store(out + slot * sensors + i, grad_theta, i < sensors)
    tl.store(out + (slots + slot) * sensors + i, grad_psi, i < sensors)


def _programs(slots: int, sensors: int) -> int:
    return slots * triton.cdiv(sensors, BLOCK.value)


def adjacency(theta: Tensor, psi: Tensor, k: int, weighted: bool) -> tuple[Tensor, Tensor]:
    """The adjacency (slots, sensors, sensors), and its table of runs."""
    slots, sensors = theta.shape
    theta, psi = theta.contiguous(), psi.contiguous()
    rows, _ = select(theta, psi, k)
    out = theta.new_empty(slots, sensors, sensors)
    step = tile(sensors, most=128)
    grid = (_programs(slots, sensors), triton.cdiv(sensors, step))
    launch(_adjacency_kernel, grid, theta, psi, rows, out, sensors, STEP=step, WEIGHTED=weighted)
    return out, rows


def adjacency_backward(grad: Tensor, theta: Tensor, psi: Tensor, rows: Tensor) -> Tensor:
    """The gradients of θ and ψ, (2, slots, sensors)."""
    slots, sensors = theta.shape
    out = grad.new_empty(2, slots, sensors)
    launch(
        _adjacency_backward_kernel,
        (_programs(slots, sensors), 2),
        *(grad, theta.contiguous(), psi.contiguous(), rows, out, slots, sensors, grad.stride()),
        STEP=tile(sensors, most=128),
        num_warps=8,
    )
    return out


def factors(
    theta: Tensor, psi: Tensor, k: int, width: int, weighted: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """P and Q, each (slots, sensors, width), and their two tables of runs."""
    slots, sensors = theta.shape
    theta, psi = theta.contiguous(), psi.contiguous()
    rows, columns = select(theta, psi, k, width)
    p, q = (theta.new_empty(slots, sensors, width) for _ in range(2))
    step = tile(width, most=128)
    launch(
        _factors_kernel,
        (_programs(slots, sensors), triton.cdiv(width, step)),
        *(theta, psi, rows, columns, p, q, sensors, width),
        STEP=step,
        WEIGHTED=weighted,
    )
    return p, q, rows, columns


def factors_backward(grad_p: Tensor, grad_q: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """The gradients of θ and ψ, (2, slots, sensors)."""
    slots, sensors, width = grad_p.shape
    out = grad_p.new_empty(2, slots, sensors)
    launch(
        _factors_backward_kernel,
        (_programs(slots, sensors),),
        *(grad_p, grad_q, rows, columns, out, slots, sensors, width),
        *(grad_p.stride(), grad_q.stride()),
        STEP=tile(width, most=128),
        num_warps=8,
    )
    return out
