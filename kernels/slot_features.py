"""Each slot's mean of the rectified first convolution, and the gradient of its filters.

A program takes one slot of one case, a tile of sensors and a tile of channels, and steps through
time. The filtered series, which is `channels` times the size of the input, is never written; the
backward pass forms it again. Few bytes move, so instructions bound both.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from klink_fast.kernels.common import dot, launch, narrow, tile
from klink_fast.kernels.convolution import place_tile

_SENSORS = 64


@triton.jit(do_not_specialize=["slots", "steps", "before"])
def _slot_features(
    out: tl.tensor,
    x: tl.tensor,
    x_strides: tl.tuple,
    filters: tl.tensor,
    grad: tl.tensor,
    slots: tl.tensor,
    steps: tl.tensor,
    before: tl.tensor,
    sensors: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    b, g, c, n = place_tile(slots, sensors, CHANNELS, TILE[0], TILE[1])
    # The bias is one more tap, which reads 1.
    tap = tl.arange(0, TILE[2])
    weights_inside = (tap <= TAPS)[:, None] & (c < CHANNELS)[None, :]
    weight_places = c[None, :] * (TAPS + 1) + tap[:, None]
    weight = tl.load(filters + weight_places, mask=weights_inside, other=0.0)
    inside = (n < sensors)[:, None] & (c < CHANNELS)[None, :]
    places = ((b * slots + g) * sensors + n)[:, None] * CHANNELS + c[None, :]
    series = x + b * x_strides[0] + n.to(tl.int64)[:, None] * x_strides[1]
    if grad is None:
        total = tl.full((TILE[1], TILE[0]), 0.0, tl.float32)
    else:
        upstream = tl.load(grad + places, mask=inside, other=0.0).to(tl.float32)
        total = tl.full((TILE[2], TILE[0]), 0.0, tl.float32)
    for step in range(steps):
        t = g * steps + step - before + tap
        within = (n < sensors)[:, None] & ((t >= 0) & (t < slots * steps) & (tap < TAPS))[None, :]
        patch = tl.load(series + t.to(tl.int64)[None, :] * x_strides[2], mask=within, other=0.0)
        patch = narrow(tl.where((tap == TAPS)[None, :], 1.0, patch.to(tl.float32)), weight.dtype)
        filtered = dot(patch, weight, None, PRECISION)
        if grad is None:
            total += tl.where(filtered < 0, 0.0, filtered)
        else:
            passed = narrow(tl.where(filtered > 0, upstream, 0.0), weight.dtype)
            total = dot(tl.trans(patch), passed, total, PRECISION)
    total /= steps
    if grad is None:
        tl.store(out + places, narrow(total, out.dtype.element_ty), mask=inside)
    else:
        part = (tl.program_id(0) // ((CHANNELS + TILE[0] - 1) // TILE[0])).to(tl.int64)
        tl.store(out + part * CHANNELS * (TAPS + 1) + weight_places, total, mask=weights_inside)


def slot_features(
    x: Tensor, filters: Tensor, slots: int, before: int, precision: str, grad: Tensor | None = None
) -> Tensor:
    """The features, (cases, slots, sensors, channels); or, given their `grad`, that of `filters`.

    Args:
        x: (cases, sensors, time).
        filters: (channels, taps + 1), the bias last.
        slots: they divide the time.
        before: the zeros before the series.
        precision: of float32 products.
        grad: shaped as the features.
    """
    cases, sensors, length = x.shape
    channels, columns = filters.shape
    tiles = (tile(channels, 64), _SENSORS, tile(columns, 64))
    parts = cases * slots * triton.cdiv(sensors, _SENSORS)
    if grad is None:
        out = filters.new_empty(cases, slots, sensors, channels)
    else:
        out = filters.new_empty(parts, channels, columns, dtype=torch.float32)
    launch(
        _slot_features,
        (parts * triton.cdiv(channels, tiles[0]),),
        *(out, x, x.stride(), filters.contiguous(), None if grad is None else grad.contiguous()),
        *(slots, length // slots, before, sensors),
        CHANNELS=channels,
        TAPS=columns - 1,
        TILE=tiles,
        PRECISION=precision,
        num_warps=8 if filters.dtype == torch.float32 else 4,
    )
    return out if grad is None else out.sum(0).to(filters.dtype)
