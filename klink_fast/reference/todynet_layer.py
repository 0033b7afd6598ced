"""The layers of TodyNet, in the order in which the paper writes them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from klink_fast.reference.dygin import dygin_aggregate, gcn_aggregate
from klink_fast.reference.graph import pool_adjacency


class Layer(NamedTuple):
    """A layer's weights and settings, whichever module holds them.

    Attributes:
        filters: (out channels, in channels, kernel), the convolution in time.
        bias: (out channels,).
        slot_maps: (slots, out channels, out channels); None where there is no graph.
        eps: (1,) for GIN; None for GCN.
        slot_bias: (out channels,) for GCN.
        taps: (clusters, nodes, kernel), the pooling convolution; None where there is no pooling.
        pool_bias: (clusters,).
        tap_mix: (kernel,), which sums the taps into M; None where no later layer needs the graph.
        norm: the BatchNorm over the channels.
        activation: applied to (cases, channels, nodes, time).
        dropout: the rate for this call; 0 in evaluation.
        padding: the zeros before and after the series, in both convolutions.
    """

    filters: Tensor
    bias: Tensor
    slot_maps: Tensor | None
    eps: Tensor | None
    slot_bias: Tensor | None
    taps: Tensor | None
    pool_bias: Tensor | None
    tap_mix: Tensor | None
    norm: nn.modules.batchnorm._BatchNorm
    activation: Callable[[Tensor], Tensor]
    dropout: float
    padding: tuple[int, int]


def pad_to_slots(x: Tensor, slots: int) -> Tensor:
    """Zeros around the last axis until the slots divide it; an odd one goes at the end."""
    extra = -x.shape[-1] % slots
    return F.pad(x, (extra // 2, extra - extra // 2)) if extra else x


def with_channels(x: Tensor) -> Tensor:
    """(cases, channels, sensors, time). Plain readings, (cases, sensors, time), are one channel."""
    return x[:, None] if x.ndim == 3 else x


def convolve_in_time(
    x: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, int]
) -> Tensor:
    """Mix axis 1 of (cases, ·, ·, time) over a window of time. `weight` is (out, in, kernel)."""
    before, after = padding
    if after > before:
        x = F.pad(x, (0, after - before))
    return F.conv2d(x, weight[:, :, None], bias, padding=(0, before))


def map_slots(x: Tensor, slot_maps: Tensor) -> Tensor:
    """Each slot's own map, (slots, out, in), of the channels of (cases, channels, nodes, time)."""
    slots = x.unflatten(3, (len(slot_maps), -1))
    return torch.einsum("goc,bcngs->bongs", slot_maps, slots).flatten(3)


def convolve_and_pool(x: Tensor, adj: Tensor | None, layer: Layer) -> Tensor:
    """The linear part of a layer: (cases, in, nodes, time) -> (cases, out, clusters, time)."""
    x = convolve_in_time(x, layer.filters, layer.bias, layer.padding)
    if adj is not None and layer.slot_maps is not None:
        x = gcn_aggregate(x, adj) if layer.eps is None else dygin_aggregate(x, adj, layer.eps)
        x = map_slots(x, layer.slot_maps)
    if layer.slot_bias is not None:
        x = x + layer.slot_bias.to(x.dtype)[:, None, None]
    if layer.taps is None:
        return x
    pooled = convolve_in_time(x.transpose(1, 2), layer.taps, layer.pool_bias, layer.padding)
    return pooled.transpose(1, 2)


def activate(x: Tensor, layer: Layer) -> Tensor:
    """BatchNorm, the activation and dropout, on (cases, channels, nodes, time)."""
    return F.dropout(layer.activation(layer.norm(x)), layer.dropout)


def embed(
    x: Tensor,
    adj: Tensor | None,
    layers: list[Layer],
    finish: Callable[[Tensor, Layer], Tensor] = activate,
) -> Tensor:
    """All layers, then the mean over nodes and time: (cases, sensors, time) -> (cases, width)."""
    x = with_channels(x)
    for layer in layers:
        x = finish(convolve_and_pool(x, adj, layer), layer)
        if adj is not None and layer.taps is not None and layer.tap_mix is not None:
            adj = pool_adjacency(layer.taps @ layer.tap_mix, adj)
    return x.mean((2, 3))


def slot_features(x: Tensor, layer: Layer, slots: int) -> Tensor:
    """Each slot's mean of the rectified first convolution: what K-Link aligns.

    (cases, sensors, time) -> (cases, slots, sensors, channels).
    """
    filtered = convolve_in_time(with_channels(x), layer.filters, layer.bias, layer.padding)
    return filtered.relu().unflatten(3, (slots, -1)).mean(4).permute(0, 3, 2, 1)
