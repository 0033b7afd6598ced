"""Message passing within and between time slots, on a dense or a factored graph."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from klink_fast.errors import InputError
from klink_fast.ops.backends import (
    check_same_device,
    compute_dtype,
    launch_bound,
    sum_dtype,
    use_triton,
)
from klink_fast.ops.layout import contiguous
from klink_fast.reference.graph import FactoredGraph

# With more nodes, a dense graph's product outweighs the passes that the kernels save, and cuBLAS
# does it faster.
_DENSE_NODES = 128


class Mixing(NamedTuple):
    """Each slot's map of the nodes, P Qᵀ + diag(own), with the graph's normalisation folded in.

    Attributes:
        p: (slots, nodes, width); the whole normalised adjacency where q is None.
        q: (slots, nodes, width).
        own: each node's weight on itself, (slots, nodes), or (1, 1) where all have the same.
        carry: whether each slot also receives the one before it.
    """

    p: Tensor
    q: Tensor | None
    own: Tensor
    carry: bool

    def gain(self) -> Tensor:
        """What a series of ones becomes, (slots, nodes)."""
        total = row_sums(self.p if self.q is None else FactoredGraph(self.p, self.q)) + self.own
        if not self.carry:
            return total
        return total + torch.arange(len(total), device=total.device).clamp(max=1)[:, None]

    def padded(self, nodes: int) -> "Mixing":
        """With unconnected nodes added, to make `nodes` in all."""
        extra = nodes - self.p.shape[1]
        if not extra:
            return self
        p = F.pad(self.p, (0, extra if self.q is None else 0, 0, extra))
        q = None if self.q is None else F.pad(self.q, (0, 0, 0, extra))
        own = F.pad(self.own, (0, extra)) if self.own.shape[1] > 1 else self.own
        return Mixing(p, q, own, self.carry)


def row_sums(adj: Tensor | FactoredGraph) -> Tensor:
    """The signed degrees, (slots, nodes), in float32 or float64."""
    if isinstance(adj, FactoredGraph):
        return (adj.P * adj.Q.sum(1, keepdim=True, dtype=sum_dtype(adj.Q.dtype))).sum(2)
    return adj.sum(2, dtype=sum_dtype(adj.dtype))


def mixing(adj: Tensor | FactoredGraph, eps: Tensor | None, sums: Tensor | None = None) -> Mixing:
    """GIN's map, Ã + (1 + ε)I with the previous slot; or, without ε, GCN's, the normalised A + I.

    `sums` are the `row_sums` of `adj`, where they are known already.
    """
    if isinstance(adj, FactoredGraph) and 2 * adj.P.shape[2] >= adj.P.shape[1]:
        adj = adj.dense()
    sums = row_sums(adj) if sums is None else sums
    scale = (sums + 1 if eps is None else sums).clamp(min=1).rsqrt()
    own = scale.square() if eps is None else 1 + eps.to(scale.dtype).view(1, 1)
    column = scale[:, :, None]
    if isinstance(adj, FactoredGraph):
        return Mixing(column * adj.P, column * adj.Q, own, eps is not None)
    return Mixing(column * adj * scale[:, None], None, own, eps is not None)


def _empty(like: Tensor, slots: int, steps: int, nodes: int) -> Tensor:
    """(cases, slots, steps, nodes, channels), with the contiguous axis that `like` has."""
    cases, length, channels, _ = like.shape
    if like.stride(1) == 1 and length > 1:
        order = (0, 4, 3, 1, 2)
    else:
        order = (0, 1, 2, 3, 4) if like.stride(2) == 1 and channels > 1 else (0, 1, 2, 4, 3)
    shape = (cases, slots, steps, nodes, channels)
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def _in_every_slot(x: Tensor, slots: int) -> Tensor:
    return x.mT[:, None].expand(-1, slots, -1, -1, -1)


def _outputs(
    x: Tensor, p: Tensor, q: Tensor | None, own: Tensor, carry: bool, margins: list[int]
) -> tuple[Tensor, Tensor]:
    slots, nodes, width = p.shape
    span = x.shape[1] // slots + sum(margins)
    return _empty(x, slots, span, nodes), _empty(x, slots, span, 0 if q is None else width)


@torch.library.custom_op("klink_fast::dygin_aggregate", mutates_args=())
def _aggregate(
    x: Tensor, p: Tensor, q: Tensor | None, own: Tensor, carry: bool, margins: list[int]
) -> tuple[Tensor, Tensor]:
    from klink_fast.kernels import convolution, dygin
    from klink_fast.kernels.common import dot_precision

    out, h = _outputs(x, p, q, own, carry, margins)
    series, precision = _in_every_slot(x, len(p)), dot_precision()
    window = convolution.Window(-margins[0], x.shape[1] // len(p))
    if q is not None:
        convolution.convolve(h, series, q.mT[:, :, None], window, precision)
    thin = None if q is None else h
    dygin.aggregate(out, series, thin, p, own.contiguous(), carry, window, precision)
    return out, h


@torch.library.custom_op("klink_fast::dygin_aggregate_backward", mutates_args=())
def _aggregate_backward(
    grad: Tensor,
    x: Tensor,
    h: Tensor,
    p: Tensor,
    q: Tensor | None,
    own: Tensor,
    carry: bool,
    before: int,
    of_graph: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    from klink_fast.kernels.common import dot_precision
    from klink_fast.kernels.convolution import Window, convolve, correlate
    from klink_fast.kernels.dygin import aggregate_backward

    slots, nodes, _ = p.shape
    series, precision = _in_every_slot(x, slots), dot_precision()
    window = Window(-before, x.shape[1] // slots)
    grad_x, grad_h = _empty(x, slots, window.hop, nodes), grad
    if q is not None:
        grad_h = torch.empty_like(h)
        convolve(grad_h, grad, p.mT[:, :, None], Window(), precision)
    factor = p.mT if q is None else q
    grad_own = aggregate_backward(
        grad_x, series, (grad, grad_h), factor, own.contiguous(), carry, window, precision
    )
    grad_p, grad_q = grad_own.new_empty(0), grad_own.new_empty(0)
    if of_graph:
        grad_q = correlate(grad_h, series, 1, window, precision).squeeze(2)
        if q is not None:
            grad_p = correlate(grad, h, 1, Window(), precision).squeeze(2)
    return grad_x, grad_own, grad_p, grad_q


@_aggregate_backward.register_fake
def _(
    grad: Tensor,
    x: Tensor,
    h: Tensor,
    p: Tensor,
    q: Tensor | None,
    own: Tensor,
    carry: bool,
    before: int,
    of_graph: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    slots, nodes, width = p.shape
    shapes = (
        own.shape,
        p.shape if of_graph and q is not None else (0,),
        (slots, width, nodes) if of_graph else (0,),
    )
    grad_own, grad_p, grad_q = (x.new_empty(shape, dtype=torch.float32) for shape in shapes)
    return _empty(x, slots, x.shape[1] // slots, nodes), grad_own, grad_p, grad_q


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, p, q, own, ctx.carry, ctx.margins = inputs
    ctx.save_for_backward(x, output[1], p, q, own)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    x, h, p, q, own = ctx.saved_tensors
    of_graph = ctx.needs_input_grad[1] or ctx.needs_input_grad[2]
    grad_x, grad_own, grad_p, grad_q = _aggregate_backward(
        grad, x, h, p, q, own, ctx.carry, ctx.margins[0], of_graph
    )
    # A dense graph takes the place of Qᵀ, with the identity for P.
    of_factors = (grad_q, None) if q is None else (grad_p, grad_q.mT if of_graph else None)
    return (
        grad_x.flatten(1, 2).mT,
        *(of_factors if of_graph else (None, None)),
        grad_own,
        None,
        None,
    )


_aggregate.register_fake(_outputs)
_aggregate.register_autograd(_backward, setup_context=_remember)


def _times(rows: Tensor, matrices: Tensor) -> Tensor:
    """(cases, slots, rows, a) times each slot's (slots, a, b), copying whichever is smaller."""
    if rows.shape[2] >= matrices.shape[2]:
        return rows @ matrices
    return torch.einsum("cgra,gab->cgrb", rows, matrices)


def _merged(mix: Mixing, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """P and `own` in `dtype`; or, where one product can do both, their sum and None."""
    p, own = mix.p.to(dtype), mix.own.to(dtype)
    # Half precision would round the small weights away beside `own`.
    if mix.q is not None or dtype.itemsize < 4:
        return p, own
    return p + own.expand(p.shape[:2]).diag_embed(), None


def aggregate(x: Tensor, mix: Mixing, margins: tuple[int, int], triton: bool) -> Tensor:
    """Each slot's map of a series, over the slot and some steps to either side.

    Args:
        x: (cases, time, channels, nodes), zero outside its time.
        mix: the maps.
        margins: the steps before and after each slot.
        triton: run the kernels.

    Returns:
        (cases, slots, a slot's steps + margins, channels, nodes).
    """
    q = None if mix.q is None else mix.q.to(x.dtype)
    if triton:
        p, weights = mix.p.to(x.dtype), mix.own.expand(mix.p.shape[:2])
        return _aggregate(x, p, q, weights, mix.carry, list(margins))[0].mT
    p, own = _merged(mix, x.dtype)
    slots, steps = len(p), x.shape[1] // len(p)
    x = contiguous(x)
    if sum(margins):
        starts = torch.arange(0, x.shape[1], steps, device=x.device)
        times = starts[:, None] + torch.arange(steps + sum(margins), device=x.device)
        x = F.pad(x, (0, 0, 0, 0, *margins)).index_select(1, times.flatten())
    windows = x.flatten(1, 2).unflatten(1, (slots, -1))
    out = _times(windows if q is None else _times(windows, q), p.mT)
    if own is not None:
        out = torch.addcmul(out, windows, own[:, None])
    if mix.carry and slots > 1:
        out[:, 1:].add_(windows[:, :-1])
    return out.unflatten(2, (-1, x.shape[2]))


def _propagate_time_last(x: Tensor, mix: Mixing) -> Tensor:
    """A dense graph's product with whole runs of time, which copy faster than single values."""
    slots = x.unflatten(3, (len(mix.p), -1)).permute(3, 2, 0, 1, 4)
    matrices, own = _merged(mix, x.dtype)
    rows = slots.flatten(2)
    if mix.carry and len(rows) > 1:
        out = torch.baddbmm(F.pad(rows, (0, 0, 0, 0, 1, -1)), matrices, rows)
    else:
        out = torch.bmm(matrices, rows)
    if own is not None:
        out = torch.addcmul(out, rows, own[:, :, None])
    return out.view(slots.shape).permute(2, 3, 1, 0, 4)


def propagate(x: Tensor, mix: Mixing, backend: str = "auto") -> Tensor:
    """Each slot's map of (cases, channels, nodes, time), in autocast's dtype if it is on.

    Returns:
        (cases, channels, nodes, slots, steps), since joining the slots may take a copy.
    """
    x = x.to(compute_dtype(x))
    thin = mix.q is not None or x.shape[2] <= _DENSE_NODES
    triton = use_triton(backend, x, pays=thin and not launch_bound(x, x.numel()))
    if not triton and mix.q is None and x.stride(3) == 1:
        return _propagate_time_last(x, mix)
    return aggregate(x.permute(0, 3, 1, 2), mix, (0, 0), triton).permute(0, 3, 4, 1, 2)


def check_graph(x: Tensor, adj: Tensor | FactoredGraph, slots: int | None = None) -> None:
    """Refuse a graph that does not fit x, (cases, channels, nodes, time), or a layer's `slots`."""
    if x.ndim != 4 or not x.is_floating_point() or 0 in x.shape[1:]:
        raise InputError(
            f"x is {x.dtype} {tuple(x.shape)}, but must be floats, (cases, channels, nodes, time)."
        )
    parts = adj if isinstance(adj, FactoredGraph) else (adj, adj.mT if adj.ndim > 1 else adj)
    nodes, length = x.shape[2:]
    if parts[0].ndim != 3 or parts[0].shape[1] != nodes or parts[0].shape != parts[1].shape:
        given = [tuple(part.shape) for part in adj] if parts is adj else tuple(parts[0].shape)
        raise InputError(
            f"adj is {given}, but x has {nodes} nodes, so it must be (slots, {nodes}, {nodes}) "
            f"or two factors of (slots, {nodes}, width)."
        )
    if slots not in (None, len(parts[0])):
        raise InputError(f"adj has {len(parts[0])} slots, but this layer has {slots}.")
    if not len(parts[0]) or length % len(parts[0]):
        raise InputError(f"x has {length} steps, which adj's {len(parts[0])} slots do not divide.")
    check_same_device(x=x, adj=parts[0])


def dygin_aggregate(
    x: Tensor, adj: Tensor | FactoredGraph, eps: Tensor, backend: str = "auto"
) -> Tensor:
    """(Ã + (1 + ε)I)·x within each slot, plus x one slot earlier (TodyNet, eq. 4-6).

    Args:
        x: (cases, channels, nodes, time), with any strides; the slots are equal runs of time.
        adj: (slots, nodes, nodes) or its factors, not normalised. Row i holds the edges into i.
        eps: (1,).
        backend: "auto", "torch" or "triton".

    Returns:
        (cases, channels, nodes, time).
    """
    check_graph(x, adj)
    if not isinstance(eps, Tensor) or eps.numel() != 1:
        raise InputError(f"eps is {eps!r}, but must be a tensor with one value.")
    check_same_device(x=x, eps=eps)
    return propagate(x, mixing(adj, eps), backend).flatten(3)
