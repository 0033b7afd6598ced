"""The linear part of a TodyNet layer, with the nodes mixed before the channels are widened.

Maps of the nodes and maps of the channels commute inside a slot, so message passing runs on the
input's channels, each slot's map folds into the filters, and the pooling may go first as well. Only
the seams, the few steps whose pooling window crosses a slot's end, need the written order. See
docs/reordering.md.
"""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from klink_fast.nn.parts import Step
from klink_fast.ops.convolution import Route, convolve_channels, convolve_nodes
from klink_fast.ops.dygin import Mixing, aggregate
from klink_fast.ops.seams import with_ends
from klink_fast.reference.todynet_layer import Layer

# The multiply-adds that pooling first must save, to be worth the seams' many small steps.
_WORTH_SEAMS = {"cpu": 3 * 10**7, "cuda": 10**10}


class _Folded(NamedTuple):
    """Everything between the messages and the pooling, as one convolution for each slot.

    Attributes:
        filters: (slots, out, kernel, in).
        bias: (slots, terms, out), and
        gain: (slots, terms, nodes); the products of their terms sum to the bias of each node.
    """

    filters: Tensor
    bias: Tensor
    gain: Tensor


def _fold(nodes: int, mix: Mixing | None, layer: Layer) -> _Folded:
    filters = layer.filters.mT
    if mix is None or layer.slot_maps is None:
        return _Folded(filters[None], layer.bias[None, None], layer.bias.new_ones(1, 1, nodes))
    filters = (layer.slot_maps @ filters.flatten(1)).unflatten(2, filters.shape[1:])
    bias, gain = (layer.slot_maps @ layer.bias)[:, None], mix.gain()[:, None].to(filters.dtype)
    if layer.slot_bias is not None:
        bias = torch.cat([bias, layer.slot_bias.expand_as(bias)], 1)
        gain = torch.cat([gain, torch.ones_like(gain)], 1)
    return _Folded(filters, bias, gain)


def _thin(inputs: int, width: int) -> bool:
    """Whether the seams cost less from each tap's product with the input than in written order."""
    return 4 * inputs < width


def pools_first(size: tuple[int, int, int, int], layer: Layer) -> bool:
    """Whether pooling before the channels widen is cheaper, for (cases, slots, steps, nodes)."""
    cases, slots, steps, nodes = size
    width, inputs, kernel = layer.filters.shape
    seam = kernel - 1
    if layer.taps is None or not 0 < seam < steps:
        return False
    clusters = len(layer.taps)
    last = steps * nodes * width * (inputs + clusters)
    first = inputs * clusters * (steps * nodes + (steps - seam) * width)
    if _thin(inputs, width):
        first += 4 * seam * inputs * nodes * clusters
    else:
        first += seam * width * nodes * (2 * inputs + clusters) * (slots + 1) // slots
    saved = cases * slots * kernel * (last - first)
    return 5 * first < 4 * last and saved > _WORTH_SEAMS.get(layer.filters.device.type, 0)


def _reach(kernel: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The step, of those around a seam, that each output reads with each tap: (seam, 1, kernel).

    Also whether that step is on each side, (seam, 2, kernel): the earlier slot, then the later.
    """
    taps = torch.arange(kernel, device=device)
    step = taps[:-1, None, None] + taps
    return step, torch.cat([step < kernel - 1, step >= kernel - 1], 1)


def _on_each_side(per_slot: Tensor) -> Tensor:
    """(slots, ...) as (slots + 1, 2, ...): the slots before and after each seam, or zeros."""
    padded = F.pad(per_slot, (0, 0) * (per_slot.ndim - 1) + (1, 1))
    return torch.stack([padded[:-1], padded[1:]], 1)


def _thin_seams(filters: Tensor, taps: Tensor, reach: tuple[Tensor, Tensor], route: Route) -> Step:
    """The seams from each tap's product with the few input channels, summed for each side."""
    (step, sides), (clusters, kernel, _) = reach, taps.shape
    places = torch.arange(4 * (kernel - 1), device=taps.device)[:, None]
    # The later slot's window starts again, a kernel's overlap after the earlier one's ends.
    read = step.add(sides[:, 1:], alpha=kernel - 1)[:, :, None] + places[:kernel]
    chosen = (read[:, :, :, None] == places) & sides[:, :, None, None]
    select = chosen.flatten(3).flatten(0, 2).to(taps.dtype)
    by_tap = taps.transpose(0, 1).flatten(0, 1)
    weight = _on_each_side(filters).permute(0, 2, 4, 1, 3).flatten(2)[:, :, None]

    def seams(ends: Tensor) -> Tensor:
        cases, count, _, inputs, _ = ends.shape
        rows = ends.transpose(2, 3).flatten(0, 3)
        products = F.linear(rows, by_tap).view(cases * count * inputs, -1, clusters)
        features = torch.bmm(select.expand(len(products), -1, -1), products)
        features = features.view(cases, count, inputs, kernel - 1, -1, clusters).transpose(2, 3)
        return convolve_channels(features.flatten(3, 4), weight, route)

    return seams


def _written_seams(filters: Tensor, taps: Tensor, route: Route) -> Step:
    weight = _on_each_side(filters).flatten(0, 1)

    def seams(ends: Tensor) -> Tensor:
        widened = convolve_channels(ends.unflatten(2, (2, -1)).flatten(1, 2), weight, route)
        return convolve_nodes(widened.unflatten(1, (-1, 2)).flatten(2, 3), taps, route)

    return seams


def _pool_first(
    folded: _Folded, taps: Tensor, offset: Tensor, route: Route, rectify: bool
) -> list[Step]:
    filters = folded.filters.to(taps.dtype)
    _, width, kernel, inputs = filters.shape
    reach = _reach(kernel, taps.device)
    if _thin(inputs, width):
        seams_of = _thin_seams(filters, taps, reach, route)
    else:
        seams_of = _written_seams(filters, taps, route)

    # The bias is the same for every case: each tap's image of the gain, summed on its side.
    images = F.linear(folded.gain.to(taps.dtype), taps.flatten(0, 1)).to(folded.bias.dtype)
    images = images.unflatten(2, (-1, kernel))
    interior = folded.bias.mT @ images.sum(3) + offset
    sums = torch.einsum("esj,gsrmj->gesrm", reach[1].to(images.dtype), _on_each_side(images))
    field = _on_each_side(folded.bias).flatten(1, 2).mT[:, None] @ sums.flatten(2, 3) + offset

    def join(windows: Tensor) -> tuple[Tensor, Tensor]:
        windows, ends = with_ends(windows, 2 * (kernel - 1), route.triton)
        return windows, seams_of(ends)

    return [
        join,
        lambda pair: (convolve_nodes(pair[0], taps, route), pair[1]),
        lambda pair: convolve_channels(pair[0], filters, route, interior, pair[1], field, rectify),
    ]


def _pass_messages(x: Tensor, mix: Mixing | None, layer: Layer, route: Route) -> Tensor:
    """(cases, time, channels, padded nodes) -> each slot's window, with the filters' margins."""
    if mix is None:
        return F.pad(x, (0, 0, 0, 0, *layer.padding))[:, None]
    return aggregate(x, mix, layer.padding, route.triton)


def linear_steps(
    x: Tensor,
    padded: int,
    mix: Mixing | None,
    layer: Layer,
    route: Route,
    norm: tuple[Tensor, Tensor] | None,
) -> tuple[list[Step], bool]:
    """The reference's `convolve_and_pool`, with all that depends on the weights alone done now.

    Args:
        x: the model's input, (cases, time, ·, ·), in the dtype to compute in. It is not read.
        padded: this layer's nodes, with their padding.
        mix: the message passing; None without a graph.
        layer: the weights.
        route: the backend and the layout.
        norm: BatchNorm's fixed scale and shift, to fold into the weights where the order allows.

    Returns:
        The steps from (cases, time, channels, nodes) to (cases, slots or 1, time, channels, nodes),
        and whether `norm` and ReLU are part of them.
    """
    dtype, slots = x.dtype, 1 if mix is None else len(mix.p)
    first = pools_first((x.shape[0], slots, x.shape[1] // slots, padded), layer)
    folded = _fold(padded, mix, layer)
    norm = norm if first or layer.taps is None else None
    taps, offset = None, folded.bias.new_zeros(())
    if layer.taps is not None and layer.pool_bias is not None:
        clusters, nodes, _ = layer.taps.shape
        extra = route.padded(clusters) - clusters
        taps = layer.taps.mT.to(dtype, memory_format=torch.contiguous_format).contiguous()
        offset = layer.pool_bias
        if extra or nodes < padded:
            taps = F.pad(taps, (0, padded - nodes, 0, 0, 0, extra))
            offset = F.pad(offset, (0, extra))
    if norm is not None:
        scale, shift = (part.to(folded.bias.dtype) for part in norm)
        folded = _Folded(folded.filters * scale[:, None, None], folded.bias * scale, folded.gain)
        offset = offset * scale[:, None] + shift[:, None]

    rectify = norm is not None
    steps: list[Step] = [partial(_pass_messages, mix=mix, layer=layer, route=route)]
    if taps is not None and first:
        return steps + _pool_first(folded, taps, offset, route, rectify), rectify
    filters, bias = folded.filters.to(dtype), folded.bias.mT @ folded.gain
    bias = bias + offset if rectify else bias
    steps.append(lambda x: convolve_channels(x, filters, route, bias, rectify=rectify))
    if taps is not None:
        steps.append(
            lambda x: convolve_nodes(x.flatten(1, 2)[:, None], taps, route, offset, layer.padding)
        )
    return steps, rectify
