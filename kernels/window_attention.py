"""FC-STGNN's message passing, streamed as flash attention is: no sensors x sensors array exists.

In a window of SIZE slots, with P = softmax over j ≠ i of leaky(q_i·q_j):

    out_i = v_i + Σ_j δ^|τ_i − τ_j| P_ij v_j

A tile never crosses a slot, so the decay is one number for it, and windows are offsets, not copies.
The forward program owns ROWS sensors of one slot of one window. The backward program owns ROWS
sensors of one slot and visits every window that holds it. The scores are symmetric, so one product
serves both a node's reading and its being read: one pass gives both gradients, with no atomics.

There are cases·windows·(SIZE·sensors)² scores. Each costs one exponential and 2(D + H) FLOPs of
products forward, and two and 4D + 6H backward; on tensor cores the exponentials and the arithmetic
around them are the bound. With few sensors a program is a warp or two, and the launch is the cost.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from klink_fast.kernels.common import INTERPRETED, dot, dot_precision, launch, narrow, tile
from klink_fast.kernels.rows import load_rows, padded, store_rows

LOG2_E = tl.constexpr(1.4426950408889634)
SLOPE = tl.constexpr(0.01)


@triton.jit
def _power(decay: tl.tensor, distance: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    power = tl.full((), 1.0, tl.float32)
    for step in tl.static_range(SIZE - 1):
        power = tl.where(step < tl.abs(distance), power * decay, power)
    return power


@triton.jit
def _scores(q: tl.tensor, keys: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    # A GPU sums q_i·q_j and q_j·q_i in the same order, and the backward pass counts on their being
    # equal. The interpreter's BLAS does not.
    if INTERPRETED:
        return tl.sum(q.to(tl.float32)[:, None, :] * keys.to(tl.float32)[None, :, :], 2)
    else:
        return dot(q, tl.trans(keys), None, PRECISION)


@triton.jit
def _masked(
    scores: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    same_slot: tl.tensor,
    sensors: tl.tensor,
) -> tl.tensor:
    """−∞ on the diagonal and past the last sensor. Most tiles touch neither, and skip the work."""
    ROWS: tl.constexpr = scores.shape[0]
    COLUMNS: tl.constexpr = scores.shape[1]
    crosses = (first_column < first_row + ROWS) & (first_row < first_column + COLUMNS)
    if (same_slot & crosses) | (first_column + COLUMNS > sensors):
        rows = first_row + tl.arange(0, ROWS)[:, None]
        columns = first_column + tl.arange(0, COLUMNS)[None, :]
        absent = (columns >= sensors) | (same_slot & (rows == columns))
        scores = tl.where(absent, -float("inf"), scores)
    return scores


@triton.jit(do_not_specialize=["slots", "sensors", "stride", "windows"])
def _forward(
    query: tl.tensor,
    value: tl.tensor,
    out: tl.tensor,
    message: tl.tensor,
    tops: tl.tensor,
    log_totals: tl.tensor,
    slots: tl.tensor,
    sensors: tl.tensor,
    stride: tl.tensor,
    windows: tl.tensor,
    decay: tl.tensor,
    SIZE: tl.constexpr,
    D: tl.constexpr,
    H: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    tiles = tl.cdiv(sensors, ROWS)
    copy = tl.program_id(0) // tiles
    first_row = tl.program_id(0) % tiles * ROWS
    own = copy % SIZE
    start = tl.minimum(copy // SIZE % windows * stride, slots - SIZE)
    first_slot = (copy // SIZE // windows).to(tl.int64) * slots + start
    rows = first_row + tl.arange(0, ROWS)
    q = load_rows(query + (first_slot + own) * sensors * D, rows, sensors, D)

    # Finite, so that a tile with every score masked gives zeros and not NaN.
    top = tl.full((ROWS,), -1e38, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, padded(H)), tl.float32)
    for other in range(SIZE):
        node = (first_slot + other) * sensors
        earlier_top = top
        part = tl.zeros((ROWS, padded(H)), tl.float32)
        for first_column in range(0, sensors, COLUMNS):
            columns = first_column + tl.arange(0, COLUMNS)
            keys = load_rows(query + node * D, columns, sensors, D)
            values = load_rows(value + node * H, columns, sensors, H)
            scores = _scores(q, keys, PRECISION)
            scores = tl.maximum(scores, scores * SLOPE)
            scores = _masked(scores, first_row, first_column, other == own, sensors)
            new_top = tl.maximum(top, tl.max(scores, 1))
            # The scores are unscaled and may be huge: subtract first, then change the base.
            weights = tl.exp2((scores - new_top[:, None]) * LOG2_E)
            shrink = tl.exp2((top - new_top) * LOG2_E)
            total = total * shrink + tl.sum(weights, 1)
            part = dot(narrow(weights, values.dtype), values, part * shrink[:, None], PRECISION)
            top = new_top
        mixed *= tl.exp2((earlier_top - top) * LOG2_E)[:, None]
        mixed += _power(decay, other - own, SIZE) * part

    mixed /= total[:, None]
    v = load_rows(value + (first_slot + own) * sensors * H, rows, sensors, H)
    place = copy.to(tl.int64) * sensors
    store_rows(out + place * H, rows, sensors, mixed + v.to(tl.float32), H)
    store_rows(message + place * H, rows, sensors, mixed, H)
    # Kept apart: added to a large maximum, the logarithm would lose its last digits.
    tl.store(tops + place + rows, top, rows < sensors)
    tl.store(log_totals + place + rows, tl.log2(total), rows < sensors)


@triton.jit(do_not_specialize=["sensors"])
def _row_constants(
    constants: tl.tensor,
    grad: tl.tensor,
    message: tl.tensor,
    tops: tl.tensor,
    log_totals: tl.tensor,
    sensors: tl.tensor,
    H: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each softmax's maximum, log total and expected gain, as (copies, 3, whole tiles of rows).

    The backward pass reads them for every column. So padded, they load in vectors with no mask.
    """
    tiles = tl.cdiv(sensors, ROWS)
    copy = (tl.program_id(0) // tiles).to(tl.int64)
    rows = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    place, pitch = copy * sensors, tiles * ROWS
    g = load_rows(grad + place * H, rows, sensors, H).to(tl.float32)
    expected = tl.sum(g * load_rows(message + place * H, rows, sensors, H), 1)
    constants += copy * 3 * pitch + rows
    tl.store(constants, tl.load(tops + place + rows, rows < sensors, 0.0))
    tl.store(constants + pitch, tl.load(log_totals + place + rows, rows < sensors, 0.0))
    tl.store(constants + 2 * pitch, expected)


@triton.jit
def _load_constants(
    constants: tl.tensor, copy: tl.tensor, rows: tl.tensor, pitch: tl.tensor
) -> tl.tuple:
    constants += copy * 3 * pitch + rows
    return tl.load(constants), tl.load(constants + pitch), tl.load(constants + 2 * pitch)


@triton.jit(do_not_specialize=["slots", "sensors", "stride", "windows"])
def _backward(
    query: tl.tensor,
    value: tl.tensor,
    grad: tl.tensor,
    constants: tl.tensor,
    grad_query: tl.tensor,
    grad_value: tl.tensor,
    slots: tl.tensor,
    sensors: tl.tensor,
    stride: tl.tensor,
    windows: tl.tensor,
    decay: tl.tensor,
    SIZE: tl.constexpr,
    D: tl.constexpr,
    H: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    tl.static_assert(ROWS % COLUMNS == 0)
    tiles = tl.cdiv(sensors, ROWS)
    patch = tl.program_id(0) // tiles
    first_row = tl.program_id(0) % tiles * ROWS
    case, slot = (patch // slots).to(tl.int64), patch % slots
    rows = first_row + tl.arange(0, ROWS)
    place = patch.to(tl.int64) * sensors
    q = load_rows(query + place * D, rows, sensors, D)
    v = load_rows(value + place * H, rows, sensors, H)
    dq = tl.zeros((ROWS, padded(D)), tl.float32)
    dv = tl.zeros((ROWS, padded(H)), tl.float32)

    last_start = tl.minimum((windows - 1) * stride, slots - SIZE)
    end = tl.where(slot >= last_start, windows, slot // stride + 1)
    for window in range(tl.cdiv(tl.maximum(slot - SIZE + 1, 0), stride), end):
        start = tl.minimum(window * stride, slots - SIZE)
        own = slot - start
        first_copy = (case * windows + window) * SIZE
        g = load_rows(grad + (first_copy + own) * sensors * H, rows, sensors, H)
        row_top, row_log, row_expected = _load_constants(
            constants, first_copy + own, rows, tiles * ROWS
        )
        dv += g.to(tl.float32)
        for other in range(SIZE):
            node = (case * slots + start + other) * sensors
            theirs = (first_copy + other) * sensors
            power = _power(decay, other - own, SIZE)
            part = tl.zeros((ROWS, padded(H)), tl.float32)
            for first_column in range(0, sensors, COLUMNS):
                columns = first_column + tl.arange(0, COLUMNS)
                keys = load_rows(query + node * D, columns, sensors, D)
                values = load_rows(value + node * H, columns, sensors, H)
                grads = load_rows(grad + theirs * H, columns, sensors, H)
                column_top, column_log, column_expected = _load_constants(
                    constants, first_copy + other, columns, tiles * ROWS
                )

                scores = _scores(q, keys, PRECISION)
                slope = tl.where(scores > 0, 1.0, SLOPE)
                scores = _masked(scores * slope, first_row, first_column, other == own, sensors)
                reads = tl.exp2((scores - row_top[:, None]) * LOG2_E - row_log[:, None])
                gain = dot(g, tl.trans(values), None, PRECISION)
                grad_scores = reads * (power * gain - row_expected[:, None])
                is_read = tl.exp2((scores - column_top[None, :]) * LOG2_E - column_log[None, :])
                gain = dot(v, tl.trans(grads), None, PRECISION)
                grad_scores += is_read * (power * gain - column_expected[None, :])
                dq = dot(narrow(grad_scores * slope, keys.dtype), keys, dq, PRECISION)
                part = dot(narrow(is_read, grads.dtype), grads, part, PRECISION)
            dv += power * part

    store_rows(grad_query + place * D, rows, sensors, dq, D)
    store_rows(grad_value + place * H, rows, sensors, dv, H)


def _tiling(query: Tensor, value: Tensor, rows: int, columns: int) -> dict:
    """The compile-time arguments, given the tile that suits half precision and narrow features."""
    (sensors, width), channels = query.shape[2:], value.shape[3]
    row_bytes = max(width, 2 * channels) * query.element_size()
    precision = dot_precision()
    tensor_cores = query.dtype != torch.float32 or precision == "tf32"
    # A tile and its operands must fit the registers.
    if not tensor_cores or row_bytes > 128:
        rows, columns = (32 if row_bytes <= 256 else 16), 16
        rows, warps = tile(sensors, rows), 4
    else:
        if row_bytes > 64 or query.dtype == torch.float32:
            rows, columns = 64, columns // 2
        rows = tile(sensors, rows)
        warps = rows // 16
    return {
        "D": width,
        "H": channels,
        "ROWS": rows,
        "COLUMNS": tile(sensors, columns),
        "PRECISION": precision,
        "num_warps": warps,
        # Left to itself, the assembler spills a few registers to fit one more block.
        "maxnreg": min(1024 // warps, 255),
        "num_stages": 1 if sensors <= columns or row_bytes > 256 else 3,
    }


def forward(
    query: Tensor, value: Tensor, size: int, stride: int, windows: int, decay: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output; and for `backward`, in float32, the output less v and each softmax's constants.

    Args:
        query: (cases, slots, sensors, D).
        value: (cases, slots, sensors, H), of the same dtype.
    """
    cases, slots, sensors, channels = value.shape
    out = value.new_empty(cases, windows, size, sensors, channels)
    message = torch.empty_like(out, dtype=torch.float32)
    tops, log_totals = message.new_empty(out.shape[:-1]), message.new_empty(out.shape[:-1])
    meta = _tiling(query, value, 128, 64)
    grid = (cases * windows * size * triton.cdiv(sensors, meta["ROWS"]),)
    tensors = (query.contiguous(), value.contiguous(), out, message, tops, log_totals)
    launch(_forward, grid, *tensors, slots, sensors, stride, windows, decay, SIZE=size, **meta)
    return out, message, tops, log_totals


def backward(
    grad: Tensor,
    query: Tensor,
    value: Tensor,
    message: Tensor,
    tops: Tensor,
    log_totals: Tensor,
    stride: int,
    decay: float,
) -> tuple[Tensor, Tensor]:
    """The gradients of `query` and `value`."""
    cases, windows, size, sensors, channels = grad.shape
    grad, query, value = grad.contiguous(), query.contiguous(), value.contiguous()
    meta = _tiling(query, value, 64, 32)
    slots, copies, rows = query.shape[1], cases * windows * size, meta["ROWS"]
    tiles = triton.cdiv(sensors, rows)
    constants = tops.new_empty(copies, 3, tiles * rows)
    tensors = (constants, grad, message, tops, log_totals)
    launch(_row_constants, (copies * tiles,), *tensors, sensors, H=channels, ROWS=rows)

    grads = torch.empty_like(query), torch.empty_like(value)
    arguments = (query, value, grad, constants, *grads, slots, sensors, stride, windows, decay)
    launch(_backward, (cases * slots * tiles,), *arguments, SIZE=size, **meta)
    return grads
