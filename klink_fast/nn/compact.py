"""TodyNet's layers for a CPU and few nodes: the written order, on (time, nodes, cases, channels).

A map of the channels is then one product from the right, and a map of the nodes one from the left,
so that no layer copies its activations into another layout. Few nodes as a convolution's channels,
or as BatchNorm's inner axis, would leave most of each vector instruction empty.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from klink_fast.nn.activation import activate
from klink_fast.ops.convolution import mix_last_axis
from klink_fast.ops.dygin import mixing
from klink_fast.reference.graph import pool_adjacency
from klink_fast.reference.todynet_layer import Layer, with_channels


def _windows(x: Tensor, before: int, after: int) -> Tensor:
    """(time, nodes, rest) as (time, kernel · nodes, rest); the windows share their memory."""
    nodes = x.shape[1]
    rows = F.pad(x.flatten(0, 1), (0, 0, before * nodes, after * nodes))
    return rows.unfold(0, (before + 1 + after) * nodes, nodes).mT


def _pool(windows: Tensor, taps: Tensor) -> Tensor:
    """`_windows` and (clusters, nodes, kernel) -> (time, clusters, rest)."""
    return torch.bmm(taps.mT.flatten(1).expand(len(windows), -1, -1), windows)


class _Pool(torch.autograd.Function):
    """Written out, since the gradient of overlapping windows would copy each of them."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, taps: Tensor, before: int, after: int) -> Tensor:
        return _pool(_windows(x, before, after), taps)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, taps, *ctx.padding = inputs
        ctx.save_for_backward(x, taps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (x, taps), (before, after) = ctx.saved_tensors, ctx.padding
        windows = _windows(grad, after, before)
        mirrored = torch.bmm(windows, x.mT).sum(0).unflatten(0, (taps.shape[2], -1))
        grad_x = _pool(windows, taps.flip(2).transpose(0, 1))
        return grad_x, mirrored.flip(0).permute(1, 2, 0), None, None


def _convolve_and_pool(x: Tensor, adj: Tensor | None, layer: Layer) -> Tensor:
    length, nodes, cases, _ = x.shape
    image = x.flatten(1, 2)[None].contiguous()
    x = mix_last_axis(image, layer.filters.mT, layer.bias, layer.padding).reshape(length, nodes, -1)
    if adj is not None and layer.slot_maps is not None:
        slots, width, _ = layer.slot_maps.shape
        mix, steps = mixing(adj, layer.eps), length // slots
        graph = mix.p + mix.own.expand(slots, nodes).diag_embed()
        mixed = torch.bmm(graph.repeat_interleave(steps, 0), x)
        if mix.carry:
            mixed[steps:].add_(x[:-steps])
        x = torch.bmm(mixed.view(slots, -1, width), layer.slot_maps.mT)
        x = (x if layer.slot_bias is None else x + layer.slot_bias).view(length, nodes, -1)
    if layer.taps is not None and layer.pool_bias is not None:
        pool = _Pool.apply if torch.is_grad_enabled() else _Pool.forward
        x = pool(x, layer.taps, *layer.padding).add_(layer.pool_bias[:, None])
    return x.unflatten(2, (cases, -1))


def embed(x: Tensor, adj: Tensor | None, layers: list[Layer]) -> Tensor:
    """`reference.todynet_layer.embed`, for layers that keep the series' length."""
    x = with_channels(x).permute(3, 2, 0, 1)
    for layer in layers:
        x = _convolve_and_pool(x, adj, layer)
        x = activate(x.flatten(0, 2)[:, :, None, None], layer).view(x.shape)
        if adj is not None and layer.taps is not None and layer.tap_mix is not None:
            adj = pool_adjacency(layer.taps @ layer.tap_mix, adj)
    return x.sum((0, 1)) / (x.shape[0] * x.shape[1])
