"""TodyNet's stack of layers, behind both `models.TodyNet` and `dropin.GNNStack`."""

import contextlib
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from klink_fast.errors import InputError
from klink_fast.nn import compact, reordered
from klink_fast.nn.activation import activate, finish_layer, is_relu, mean_of_real
from klink_fast.nn.norm import scale_and_shift, uses_batch_statistics
from klink_fast.nn.parts import Step, in_parts, is_watched
from klink_fast.ops.backends import compute_dtype, launches_are_cheap, use_triton
from klink_fast.ops.convolution import Route
from klink_fast.ops.dygin import mixing
from klink_fast.ops.pooling import pool_graph
from klink_fast.reference import todynet_layer as reference
from klink_fast.reference.graph import FactoredGraph
from klink_fast.reference.todynet_layer import Layer

Adjacency = Tensor | FactoredGraph | None
Order = Literal["written", "compact", "reordered"]

# The multiply-adds, as written, below which folding the weights and the extra launches cost more
# than reordering saves. The CPU's figure is measured; the others come from counting launches.
_WORTH_REORDERING = {"cpu": 5 * 10**8, "cuda": 8 * 10**10, "replayed": 5 * 10**8}
# As written the graph is dense. Picking and pooling it cost about so many for each entry.
_WORK_OF_AN_EDGE = 500
# From this many sensors on, padding the nodes to a multiple of 16 wastes little.
_WIDE = 256
# Up to so many nodes, and nodes times steps, a CPU gains more from `compact` at any batch size.
_FEW_NODES, _SHORT_CASE = 16, 2048


def fastest_order(x: Tensor, layers: list[Layer], backend: str) -> Order:
    """How to compute the layers on (cases, [channels,] sensors, time)."""
    if any(sum(layer.padding) != layer.filters.shape[2] - 1 for layer in layers):
        return "written"  # The series shrinks, so there are no slots to reorder within.
    if backend == "triton":
        return "reordered"
    if torch.compiler.is_exporting():
        return "written"
    nodes, length = x.shape[-2:]
    fits = x.is_cpu and compute_dtype(x).itemsize >= 4 and all(map(is_relu, layers))
    fits = fits and not (torch.compiler.is_compiling() or torch.jit.is_tracing())
    if fits and nodes <= _FEW_NODES and nodes * length <= _SHORT_CASE:
        return "compact"
    return "reordered" if _reordering_pays(x, layers) else "compact" if fits else "written"


def _reordering_pays(x: Tensor, layers: list[Layer]) -> bool:
    cases, _, nodes, length = reference.with_channels(x).shape
    work = 0
    for layer in layers:
        width, inputs, kernel = layer.filters.shape
        clusters = nodes if layer.taps is None else len(layer.taps)
        work += nodes * width * (kernel * (inputs + clusters) + width + nodes)
        nodes = clusters
    maps = layers[0].slot_maps
    dense_graph = 0 if maps is None else len(maps) * x.shape[-2] ** 2 * _WORK_OF_AN_EDGE
    kind = ("replayed" if launches_are_cheap() else "cuda") if x.is_cuda else "cpu"
    return cases * length * work + dense_graph > _WORTH_REORDERING[kind]


def runs_kernels(x: Tensor, backend: str) -> bool:
    """Whether the reordered layers take Triton for this input."""
    return use_triton(backend, x.new_empty(0, dtype=compute_dtype(x)))


def _is_fixed(layer: Layer) -> bool:
    """Whether the layer ends in a ReLU, and treats each case alone and the same at every call."""
    return is_relu(layer) and not (layer.dropout or uses_batch_statistics(layer.norm))


def _finish(x: Tensor, nodes: int, layer: Layer, last: bool, route: Route, done: bool) -> Tensor:
    x = x.flatten(1, 2)
    if not done:
        return finish_layer(x, nodes, layer, last, route.triton)
    return mean_of_real(x, nodes) if last else x


def _steps(
    x: Tensor, nodes: int, adj: Adjacency, layers: list[Layer], route: Route, backend: str
) -> list[Step]:
    steps: list[Step] = []
    sums = None
    for depth, layer in enumerate(layers):
        norm = scale_and_shift(layer.norm, None) if _is_fixed(layer) else None
        padded = route.padded(nodes)
        mix = None if adj is None else mixing(adj, layer.eps, sums).padded(padded)
        linear, done = reordered.linear_steps(x, padded, mix, layer, route, norm)
        nodes, last = nodes if layer.taps is None else len(layer.taps), depth == len(layers) - 1
        finish = partial(_finish, nodes=nodes, layer=layer, last=last, route=route, done=done)
        steps += [*linear, finish]
        if adj is not None and layer.taps is not None and layer.tap_mix is not None:
            pooling = "torch" if backend == "torch" else "auto"
            adj, sums = pool_graph(layer.taps, layer.tap_mix, adj, pooling)  # type: ignore[type-var]
    return steps


def _in_parts(steps: list[Step], x: Tensor, nodes: int, length: int, layers: list[Layer]) -> Tensor:
    widest = max(
        len(each.filters) * (nodes if each.taps is None else len(each.taps)) for each in layers
    )

    def separable() -> bool:
        return all(_is_fixed(each) and not is_watched(each.norm) for each in layers)

    return in_parts(steps, x, widest * length, separable)


def _reordered(x: Tensor, adj: Adjacency, layers: list[Layer], backend: str) -> Tensor:
    nodes = x.shape[-2]
    route = Route(runs_kernels(x, backend), nodes >= _WIDE)
    x = reference.with_channels(x).permute(0, 3, 1, 2).to(compute_dtype(x))
    x = F.pad(x, (0, route.padded(nodes) - nodes)).contiguous()
    # The activations have their dtype now, and the small sums of weights should keep theirs.
    autocast = torch.is_autocast_enabled(x.device.type)
    with torch.autocast(x.device.type, enabled=False) if autocast else contextlib.nullcontext():
        steps = _steps(x, nodes, adj, layers, route, backend)
        return _in_parts(steps, x, nodes, x.shape[1], layers)


def embed(x: Tensor, adj: Adjacency, layers: list[Layer], backend: str, order: Order) -> Tensor:
    """The mean of the last layer's output.

    Args:
        x: (cases, [channels,] sensors, time), padded so that the slots divide the time.
        adj: the first layer's graph, (slots, sensors, sensors) or its factors; None for no graph.
        layers: the weights.
        backend: "auto", "torch" or "triton".
        order: from `fastest_order`.

    Returns:
        (cases, last width).
    """
    weight = layers[0].filters
    if x.device != weight.device or compute_dtype(x) != compute_dtype(weight):
        raise InputError(
            f"The input is {x.dtype} on {x.device}, "
            f"but the model's weights are {weight.dtype} on {weight.device}."
        )
    if order == "reordered":
        return _reordered(x, adj, layers, backend)
    dense = adj.dense() if isinstance(adj, FactoredGraph) else adj
    if order == "compact":
        steps: list[Step] = [partial(compact.embed, adj=dense, layers=layers)]
        return _in_parts(steps, x, x.shape[-2], x.shape[-1], layers)
    return reference.embed(x, dense, layers, activate)
