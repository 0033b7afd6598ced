"""The linear part of a TodyNet layer, with the nodes mixed before the channels are widened.

Maps of the nodes and maps of the channels commute inside a slot, so message passing runs on the
input's channels, each slot's map folds into the filters, and the pooling may go first as well. Only
the seams, the few steps whose pooling window crosses a slot's end, need the written order. See
docs/reordering.md.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from klink_fast.ops.convolution import Route, convolve_channels, convolve_nodes
from klink_fast.ops.dygin import Mixing, aggregate
from klink_fast.reference.todynet_layer import Layer

# The multiply-adds that pooling first must save, to be worth the seams' many small steps.
_WORTH_SEAMS = {"cpu": 3 * 10**7, "cuda": 10**10}

#: What is left of a layer after its first convolution.
Rest = Callable[[Tensor], Tensor]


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


def pools_first(windows: Tensor, layer: Layer) -> bool:
    """Whether pooling before the channels widen is the cheaper order for these shapes."""
    cases, slots, span, _, nodes = windows.shape
    width, inputs, kernel = layer.filters.shape
    steps, seam = span - (kernel - 1), kernel - 1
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
    return 5 * first < 4 * last and saved > _WORTH_SEAMS.get(windows.device.type, 0)


def _ends(windows: Tensor, steps: int) -> Tensor:
    """The `steps` on each side of each seam, (cases, slots + 1, 2, steps, ·, ·); zeros outside."""
    if windows.stride(3) == 1 and windows.stride(4) != 1:
        return _ends(windows.mT, steps).mT  # So that the channels stay the contiguous axis.
    cases, slots, _, *rest = windows.shape
    ends = windows.new_zeros(cases, slots + 1, 2, steps, *rest)
    ends[:, 1:, 0] = windows[:, :, -steps:]
    ends[:, :-1, 1] = windows[:, :, :steps]
    return ends


class _Ends(torch.autograd.Function):
    """The windows and their `_ends`, whose gradient is added in place, not as full-size zeros."""

    @staticmethod
    def forward(ctx: Any, windows: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        return windows.view_as(windows), _ends(windows, steps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_ends: Tensor) -> tuple[Tensor, None]:
        # The one reader of the windows is the pooling, so `grad` is a fresh tensor of its own.
        steps = grad_ends.shape[3]
        grad[:, :, -steps:].add_(grad_ends[:, 1:, 0])
        grad[:, :, :steps].add_(grad_ends[:, :-1, 1])
        return grad, None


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


def _thin_seams(ends: Tensor, filters: Tensor, taps: Tensor, route: Route) -> Tensor:
    """The seams from each tap's product with the few input channels, summed for each side."""
    clusters, kernel, _ = taps.shape
    products = F.linear(ends.flatten(2, 3), taps.flatten(0, 1)).unflatten(4, (clusters, kernel))
    step, sides = _reach(kernel, ends.device)
    # The later slot's window starts again, a kernel's overlap after the earlier one's ends.
    start = step + sides[:, 1:] * (kernel - 1)
    read = start[:, :, None] + torch.arange(kernel, device=ends.device)[:, None]
    places = torch.arange(products.shape[2], device=ends.device)[:, None]
    select = (read[:, :, :, None] == places) & sides[:, :, None, None]
    features = torch.einsum("esitj,bgtcmj->bgesicm", select.to(ends.dtype), products)
    weight = _on_each_side(filters).transpose(1, 2).flatten(2)[:, :, None]
    return convolve_channels(features.flatten(3, 5).contiguous(), weight, route)


def _pool_first(
    windows: Tensor, folded: _Folded, taps: Tensor, offset: Tensor, route: Route, rectify: bool
) -> tuple[Tensor, Rest]:
    filters = folded.filters.to(windows.dtype)
    _, width, kernel, inputs = filters.shape
    if torch.compiler.is_compiling():
        ends = _ends(windows, 2 * (kernel - 1))
    else:
        windows, ends = _Ends.apply(windows, 2 * (kernel - 1))
    if _thin(inputs, width):
        seams = _thin_seams(ends, filters, taps, route)
    else:
        widened = convolve_channels(ends.flatten(1, 2), _on_each_side(filters).flatten(0, 1), route)
        seams = convolve_nodes(widened.unflatten(1, (-1, 2)).flatten(2, 3), taps, route)

    # The bias is the same for every case: each tap's image of the gain, summed on its side.
    images = F.linear(folded.gain.to(taps.dtype), taps.flatten(0, 1)).to(folded.bias.dtype)
    images = images.unflatten(2, (-1, kernel))
    interior = folded.bias.mT @ images.sum(3) + offset
    sides = _reach(kernel, windows.device)[1].to(images.dtype)
    sums = torch.einsum("esj,gsrmj->gesrm", sides, _on_each_side(images)).flatten(2, 3)
    field = _on_each_side(folded.bias).flatten(1, 2).mT[:, None] @ sums + offset
    seams = seams + field.to(seams.dtype)
    pooled = convolve_nodes(windows, taps, route)
    return pooled, lambda x: convolve_channels(x, filters, route, interior, seams, rectify)


def pass_messages(x: Tensor, mix: Mixing | None, layer: Layer, route: Route) -> Tensor:
    """(cases, time, channels, padded nodes) -> each slot's window, with the filters' margins."""
    if mix is None:
        return F.pad(x, (0, 0, 0, 0, *layer.padding))[:, None]
    return aggregate(x, mix, layer.padding, route.triton)


def convolve_and_pool(
    windows: Tensor,
    mix: Mixing | None,
    layer: Layer,
    route: Route,
    norm: tuple[Tensor, Tensor] | None,
) -> tuple[Tensor, Rest, bool]:
    """The reference's `convolve_and_pool` in two halves, so that the windows can be freed between.

    Args:
        windows: from `pass_messages`, in the dtype to compute in.
        mix: the message passing; None without a graph.
        layer: the weights.
        route: the backend and the layout.
        norm: BatchNorm's fixed scale and shift, to fold into the weights where the order allows.

    Returns:
        The first convolution's output; what takes it to (cases, slots or 1, time, channels, nodes);
        and whether `norm` and ReLU are part of that.
    """
    padded, dtype = windows.shape[4], windows.dtype
    folded, first = _fold(padded, mix, layer), pools_first(windows, layer)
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
    if taps is not None and first:
        return *_pool_first(windows, folded, taps, offset, route, rectify), rectify
    bias = folded.bias.mT @ folded.gain
    bias = bias + offset if rectify else bias

    def pool(x: Tensor) -> Tensor:
        if taps is None:
            return x
        return convolve_nodes(x.flatten(1, 2)[:, None], taps, route, offset, layer.padding)

    filters = folded.filters.to(dtype)
    return convolve_channels(windows, filters, route, bias, rectify=rectify), pool, rectify
