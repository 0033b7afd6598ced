"""The workloads of single ops and drop-in layers: forward and backward."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from klink_fast import dropin, ops, reference
from klink_fast.bench.task import Setup, Task, Workload, single
from klink_fast.reference import todynet_layer
from klink_fast.reference.dygin import gcn_aggregate
from klink_fast.reference.fcstgnn import GraphBlock, Windowing
from klink_fast.reference.graph import FactoredGraph, factor_width

SLOTS, CHANNELS, KERNEL = 4, 64, 5
LOSS_SLOTS, LOSS_WIDTH = 12, 32


def _library(setup: Setup) -> Any:
    return ops if setup.ours else reference


def _embeddings(setup: Setup) -> tuple[Tensor, Tensor]:
    theta, psi = 2 * torch.rand(2, SLOTS, setup.shape.sensors, device=setup.device) - 1
    return theta.clone(), psi.clone()


def _edges(sensors: int) -> int:
    return min(sensors, sensors * (sensors - 1))


def _graph(setup: Setup, factored: bool) -> tuple[Tensor, ...]:
    """A top-k graph's leaves: its factors for the library if `factored`, and else its array."""
    factors = reference.topk_graph(*_embeddings(setup), _edges(setup.shape.sensors))
    parts = factors if factored and setup.ours else (factors.dense(),)
    return tuple(part.contiguous().requires_grad_() for part in parts)


def _joined(parts: tuple[Tensor, ...]) -> Any:
    return FactoredGraph(*parts) if len(parts) == 2 else parts[0]


def _applied(adj: Tensor | FactoredGraph, probe: Tensor) -> tuple[Tensor]:
    """A·probe, by which an array and factors can be compared and given the same gradient."""
    return (adj.P @ (adj.Q.mT @ probe) if isinstance(adj, FactoredGraph) else adj @ probe,)


def _width(sensors: int) -> int:
    return factor_width(sensors, _edges(sensors))


def _series(setup: Setup, layout: str = "authors") -> Tensor:
    """(cases, channels, nodes, time); the "model" stores it as (cases, time, channels, nodes)."""
    sensors, length, batch = setup.shape[:3]
    length += -length % SLOTS
    if layout == "model":
        return setup.activation(setup.random(batch, length, CHANNELS, sensors).permute(0, 2, 3, 1))
    return setup.activation(setup.random(batch, CHANNELS, sensors, length))


def _untied_topk(theta: Tensor, psi: Tensor, k: int, weighted: bool = True) -> Tensor:
    """What most would write. Equal scores fall as they may, which saves the reference's sorts."""
    loop = torch.eye(theta.shape[1], dtype=torch.bool, device=theta.device)
    scores = (theta[:, :, None] * psi[:, None]).masked_fill(loop, -math.inf).flatten(1)
    values, places = scores.topk(k, sorted=False)
    edges = torch.zeros_like(scores).scatter(1, places, values if weighted else 1)
    return edges.unflatten(1, loop.shape)


def topk(setup: Setup, factored: bool = True) -> Task:
    """The k = N strongest edges of 4 slots."""
    sensors = setup.shape.sensors
    pick = ops.topk_graph if factored and setup.ours else _library(setup).topk_adjacency
    pick = _untied_topk if setup.code == "untied" else pick
    k, probe = _edges(sensors), setup.random(SLOTS, sensors, 8)
    inputs = tuple(embedding.requires_grad_() for embedding in _embeddings(setup))
    return Task(lambda theta, psi: _applied(pick(theta, psi, k), probe), inputs, SLOTS * k)


def pool(setup: Setup, factored: bool = True) -> Task:
    """M A Mᵀ, to four fifths of the nodes."""
    sensors = setup.shape.sensors
    clusters, pooled = max(1, round(0.8 * sensors)), _library(setup).pool_adjacency
    m = (setup.random(clusters, sensors) / sensors**0.5).requires_grad_()
    probe, graph = setup.random(SLOTS, clusters, 8), _graph(setup, factored)
    return Task(
        lambda m, *graph: _applied(pooled(m, _joined(graph)), probe),
        (m, *graph),
        2 * SLOTS * clusters * _edges(sensors),
        unshared=graph if factored else (),
    )


def dygin(setup: Setup, factored: bool = True, layout: str = "authors") -> Task:
    """DyGIN's aggregation of 64 channels in 4 slots."""
    x, graph = _series(setup, layout), _graph(setup, factored)
    eps = torch.full((1,), 0.1, device=setup.device, requires_grad=True)
    aggregate, sensors = _library(setup).dygin_aggregate, setup.shape.sensors
    return Task(
        lambda x, eps, *graph: (aggregate(x, _joined(graph), eps),),
        (x, eps, *graph),
        2 * x.numel() * min(sensors, 2 * _width(sensors)),
        unshared=graph if factored else (),
    )


def _features(setup: Setup) -> tuple[Tensor, Tensor]:
    """Unit vectors for each case, and those that the batch shares, as K-Link has them."""
    size = LOSS_SLOTS, setup.shape.sensors, LOSS_WIDTH
    z, k = setup.random(setup.shape.batch, *size), setup.random(*size)
    return setup.activation(F.normalize(z, dim=-1)), setup.activation(F.normalize(k, dim=-1))


def edge_mse(setup: Setup) -> Task:
    """The edge loss of 12 slots of width 32."""
    (z, k), loss = _features(setup), _library(setup).edge_mse
    # Half of the symmetric zzᵀ, or half of zᵀz and all of zᵀk.
    flops = z.numel() * min(setup.shape.sensors, 3 * LOSS_WIDTH)
    return Task(lambda z, k: (loss(z, k, 0.5),), (z, k), flops)


def info_nce(setup: Setup) -> Task:
    """The sensor loss of 12 slots of width 32."""
    (q, k), loss = _features(setup), _library(setup).info_nce
    return Task(lambda q, k: (loss(q, k, 0.1),), (q, k), 2 * q.numel() * setup.shape.sensors)


class FlexBlock(GraphBlock):
    """The reference's graph block on FlexAttention.

    The decay follows the softmax, where FlexAttention has no hook. So the values come once for each
    slot of the window, decayed as that slot sees them, and a node keeps its own slot's output.
    """

    def forward(self, v: Tensor) -> Tensor:
        from torch.nn.attention.flex_attention import flex_attention

        size, _, number = self.windows
        sensors = v.shape[2]
        query = self.windows.copies(self.query(v)).flatten(2, 3)
        nodes = self.windows.copies(v)
        nodes = self.input_norm(nodes.flatten(0, 3)).view(nodes.shape)
        value = F.linear(nodes, self.message.weight)
        slot = torch.arange(size, device=v.device)
        decay = (self.decay ** (slot[:, None] - slot).abs()).to(value.dtype)
        decayed = (value[..., None, :] * decay[:, None, :, None]).flatten(4).flatten(2, 3)
        out: Any = flex_attention(query, query, decayed, _leaky_without_loops, scale=1.0)
        out = out.unflatten(2, (size, sensors)).unflatten(4, (size, -1))
        y = torch.stack([out[:, :, i, :, i] for i in range(size)], 2) + value + self.message.bias
        y = F.leaky_relu(self.output_norm(y.flatten(0, 3)))
        return y.unflatten(0, (-1, number, size, sensors)).mean(2)


def _leaky_without_loops(score: Tensor, case: Any, window: Any, i: Tensor, j: Tensor) -> Tensor:
    return torch.where(i == j, -math.inf, torch.where(score > 0, score, 0.01 * score))


def attention_flops(setup: Setup, slots: int, windows: Windowing, hidden: int) -> float:
    """Each block of scores once, though windows overlap, and its product with the values."""
    blocks = min(windows.number * windows.size**2, slots * (2 * windows.size - 1))
    return 2 * setup.shape.batch * blocks * setup.shape.sensors**2 * 3 * hidden


def graph_block(setup: Setup, slots: int = 10, hidden: int = 16) -> Task:
    """FC-STGNN's graph block, as the drop-in layer, on windows of two slots."""
    sensors, _, batch = setup.shape[:3]
    windows = Windowing.covering(slots, 2, 1)
    block: torch.nn.Module
    if setup.ours:
        sizes = 2 * hidden, hidden, sensors, slots
        block = dropin.GraphConvpoolMPNN_block_v6(*sizes, 2, 1, 0.7, "mean")
    else:
        block = (FlexBlock if setup.code == "flex" else GraphBlock)(hidden, windows, 0.7, "mean")
    v = setup.activation(setup.random(batch, slots, sensors, 2 * hidden))
    flops = attention_flops(setup, slots, windows, hidden)
    return Task(single(block), (v,), flops, block.to(setup.device))


def dropin_embedding(setup: Setup) -> Task:
    """The authors' binary graph. It has no gradients."""
    sensors, device = setup.shape.sensors, setup.device
    layer = dropin.multi_shallow_embedding(sensors, _edges(sensors), SLOTS).to(device)

    def plain() -> Tensor:
        return _untied_topk(layer.emb_s[..., 0], layer.emb_t[:, 0], layer.k, False)

    function = single(lambda: layer(device)) if setup.ours else single(plain)
    return Task(function, (), SLOTS * sensors, layer, "inference")


def dropin_linear(setup: Setup) -> Task:
    """A map of 64 channels for each slot."""
    layer, x = dropin.Group_Linear(CHANNELS, CHANNELS, SLOTS).to(setup.device), _series(setup)

    def plain(x: Tensor) -> Tensor:
        out = todynet_layer.map_slots(x, layer.slot_maps())
        return out.unflatten(3, (SLOTS, -1)).transpose(2, 3)

    function = single(lambda x: layer(x, False)) if setup.ours else single(plain)
    return Task(function, (x,), 2 * x.numel() * CHANNELS, layer)


def _convolution(setup: Setup, layer: torch.nn.Module, plain: Any) -> Task:
    x, flops = _series(setup), 2 * (CHANNELS + setup.shape.sensors)
    function = single(layer if setup.ours else plain)
    return Task(function, (x, *_graph(setup, False)), flops * x.numel(), layer.to(setup.device))


def dropin_gin(setup: Setup) -> Task:
    """DyGIN and its map, on a dense graph."""
    layer = dropin.DenseGINConv2d(CHANNELS, CHANNELS, SLOTS)

    def plain(x: Tensor, adj: Tensor) -> Tensor:
        mixed = reference.dygin_aggregate(x, adj, layer.eps)
        return todynet_layer.map_slots(mixed, layer.mlp.slot_maps())

    return _convolution(setup, layer, plain)


def dropin_gcn(setup: Setup) -> Task:
    """The graph convolution and its map, on a dense graph."""
    layer: Any = dropin.DenseGCNConv2d(CHANNELS, CHANNELS, SLOTS)

    def plain(x: Tensor, adj: Tensor) -> Tensor:
        out = todynet_layer.map_slots(gcn_aggregate(x, adj), layer.lin.slot_maps())
        return out + layer.bias[:, None, None].to(out.dtype)

    return _convolution(setup, layer, plain)


def dropin_pool(setup: Setup) -> Task:
    """The pooling convolution, and M A Mᵀ on a dense graph."""
    sensors, x = setup.shape.sensors, _series(setup)
    clusters, margin = max(1, round(0.8 * sensors)), KERNEL // 2
    layer = dropin.Dense_TimeDiffPool2d(sensors, clusters, KERNEL, margin).to(setup.device)

    def plain(x: Tensor, adj: Tensor) -> tuple[Tensor, Tensor]:
        taps, bias = layer.time_conv.weight.squeeze(2), layer.time_conv.bias
        out = todynet_layer.convolve_in_time(x.transpose(1, 2), taps, bias, (margin, margin))
        return out.transpose(1, 2), reference.pool_adjacency(taps @ layer.re_param[:, 0], adj)

    flops = 2 * x.numel() * clusters * KERNEL
    return Task(layer if setup.ours else plain, (x, *_graph(setup, False)), flops, layer)


WORKLOADS: dict[str, Workload] = {
    "topk": topk,
    "pool": pool,
    "dygin": dygin,
    "edge-mse": edge_mse,
    "info-nce": info_nce,
    "graph-block": graph_block,
    "dropin-embedding": dropin_embedding,
    "dropin-linear": dropin_linear,
    "dropin-gin": dropin_gin,
    "dropin-gcn": dropin_gcn,
    "dropin-pool": dropin_pool,
}
