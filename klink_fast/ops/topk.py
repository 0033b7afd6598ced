"""The k strongest edges of each slot, found with no sensors × sensors array of scores."""

import math
from typing import Any

import torch
from torch import Tensor

from klink_fast.ops.backends import check_same_device, use_triton
from klink_fast.reference import graph as reference
from klink_fast.reference.graph import FactoredGraph, Picks

# One program holds a slot's rows, and a histogram of their lengths, in its registers.
MOST_SENSORS = 8192
MOST_EDGES = 100_000

# Below this many sensors, forming all the scores is quicker than searching them.
_SEARCH_FROM = 256


def _cut(rows: Tensor, columns: Tensor, partner: Tensor, k: int) -> Tensor:
    """The k-th largest off-diagonal product of embeddings sorted downward, (slots, 1).

    Where both signs are fixed, the products fall away from one corner. The product at the places
    (a, b) from there, counted from 1, is matched by a·b − min(a, b) edges or more, so only about
    k·ln(sensors) in each such quarter need forming. `partner` is the place of each row's own ψ.
    """
    sensors, device = rows.shape[1], rows.device
    lengths = (k // torch.arange(1, sensors + 1, device=device) + 2).clamp(max=sensors)
    total = sum(min(k // place + 2, sensors) for place in range(1, sensors + 1))
    a = torch.repeat_interleave(lengths, output_size=total)
    b = torch.arange(total, device=device) - (lengths.cumsum(0) - lengths)[a]
    row_split, column_split = (rows >= 0).sum(1, keepdim=True), (columns >= 0).sum(1, keepdim=True)
    place = torch.arange(sensors, device=device)
    last = sensors - 1

    def quarter(i: Tensor, j: Tensor, row_count: Tensor, column_count: Tensor) -> Tensor:
        i, j = i.clamp(0, last).expand_as(rows), j.clamp(0, last).expand_as(rows)
        scores = rows.gather(1, i).index_select(1, a) * columns.gather(1, j).index_select(1, b)
        loop = partner.gather(1, i).index_select(1, a) == j.index_select(1, b)
        return scores.masked_fill(loop | (a >= row_count) | (b >= column_count), -math.inf)

    scores = [
        quarter(place, place, row_split, column_split),
        quarter(last - place, last - place, sensors - row_split, sensors - column_split),
        quarter(row_split - 1 - place, column_split + place, row_split, sensors - column_split),
        quarter(row_split + place, column_split - 1 - place, sensors - row_split, column_split),
    ]
    return torch.cat(scores, 1).topk(max(k, 1), sorted=False).values.amin(1, keepdim=True)


def _search_edges(theta: Tensor, psi: Tensor, k: int) -> Picks:
    """The reference's picks, by a binary search for the cut along each row."""
    sensors = theta.shape[1]
    rows, order, _ = reference.rank_embedding(theta)
    columns, column_order, rank = reference.rank_embedding(psi)
    columns = columns.gather(1, column_order)
    cut = _cut(rows.gather(1, order), columns, rank.gather(1, order), k)
    front = rows >= 0
    own = torch.where(front, rank, sensors - 1 - rank)
    both_ways = torch.cat([columns, columns.flip(1)], 1)
    before = torch.where(front, -1, sensors - 1)

    def count(strictly: bool) -> Tensor:
        extent = torch.zeros_like(rank)
        for bit in reversed(range(sensors.bit_length())):
            trial = (extent + (1 << bit)).clamp(max=sensors)
            score = rows * both_ways.gather(1, before + trial)
            extent = torch.where(score > cut if strictly else score >= cut, trial, extent)
        return extent - (own < extent).long()

    above = count(strictly=True)
    edges = reference.break_ties(above, count(strictly=False) - above, order, k)
    return Picks(order, rank, front, own, edges + (own < edges))


def _pick_edges(theta: Tensor, psi: Tensor, k: int) -> Picks:
    sensors = theta.shape[1]
    # With few sensors or many edges, the search's many small steps cost more than all the scores.
    if sensors < _SEARCH_FROM or 64 * k > sensors * sensors:
        return reference.pick_edges(theta, psi, k)
    return _search_edges(theta, psi, k)


def _without_ties(theta: Tensor, psi: Tensor, k: int, weighted: bool) -> Tensor | None:
    """A small graph on the CPU, where it is free to ask whether the cut needs the tie rule."""
    sensors = theta.shape[1]
    if not theta.is_cpu or torch.compiler.is_compiling() or not k or sensors >= _SEARCH_FROM:
        return None
    products = (theta.unsqueeze(2) * psi.unsqueeze(1)).flatten(1)
    scores = products.detach().clone()
    scores[:, :: sensors + 1] = -math.inf
    top = scores.topk(k + 1).values
    if not all(best[0] < math.inf and best[k - 1] > best[k] for best in top.tolist()):
        return None
    picked = scores > top[:, k:]
    edges = products.where(picked, 0) if weighted else picked.to(theta.dtype)
    return edges.view(len(theta), sensors, sensors)


@torch.library.custom_op("klink_fast::topk_adjacency", mutates_args=())
def _adjacency(theta: Tensor, psi: Tensor, k: int, weighted: bool) -> tuple[Tensor, Tensor]:
    from klink_fast.kernels import topk

    return topk.adjacency(theta, psi, k, weighted)


@_adjacency.register_fake
def _(theta: Tensor, psi: Tensor, k: int, weighted: bool) -> tuple[Tensor, Tensor]:
    slots, sensors = theta.shape
    rows = theta.new_empty(slots, 5, sensors, dtype=torch.int32)
    return theta.new_empty(slots, sensors, sensors), rows


@torch.library.custom_op("klink_fast::topk_adjacency_backward", mutates_args=())
def _adjacency_gradients(grad: Tensor, theta: Tensor, psi: Tensor, rows: Tensor) -> Tensor:
    from klink_fast.kernels import topk

    return topk.adjacency_backward(grad, theta, psi, rows)


@_adjacency_gradients.register_fake
def _(grad: Tensor, theta: Tensor, psi: Tensor, rows: Tensor) -> Tensor:
    return grad.new_empty(2, *theta.shape)


def _save_adjacency(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:2], output[1])


def _adjacency_backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return None, None, None, None
    return *_adjacency_gradients(grad, *ctx.saved_tensors).unbind(), None, None


_adjacency.register_autograd(_adjacency_backward, setup_context=_save_adjacency)


@torch.library.custom_op("klink_fast::topk_factors", mutates_args=())
def _factors(
    theta: Tensor, psi: Tensor, k: int, width: int, weighted: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    from klink_fast.kernels import topk

    return topk.factors(theta, psi, k, width, weighted)


@_factors.register_fake
def _(theta: Tensor, psi: Tensor, k: int, width: int, weighted: bool) -> tuple[Tensor, ...]:
    slots, sensors = theta.shape
    p, q = (theta.new_empty(slots, sensors, width) for _ in range(2))
    rows = theta.new_empty(slots, 5, sensors, dtype=torch.int32)
    return p, q, rows, rows.new_empty(slots, 3, width)


@torch.library.custom_op("klink_fast::topk_factors_backward", mutates_args=())
def _factor_gradients(grad_p: Tensor, grad_q: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    from klink_fast.kernels import topk

    return topk.factors_backward(grad_p, grad_q, rows, columns)


@_factor_gradients.register_fake
def _(grad_p: Tensor, grad_q: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return grad_p.new_empty(2, *grad_p.shape[:2])


def _save_factors(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[2:])


def _factors_backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    given = [grad for grad in grads[:2] if grad is not None]
    if not given:
        return (None,) * 5
    # Each embedding's gradient comes from its own factor alone, so a missing one needs no zeros.
    both = _factor_gradients(given[0], given[-1], *ctx.saved_tensors)
    return *(None if grads[side] is None else both[side] for side in (0, 1)), None, None, None


_factors.register_autograd(_factors_backward, setup_context=_save_factors)


def _on_triton(theta: Tensor, psi: Tensor, k: int, backend: str) -> bool:
    check_same_device(theta=theta, psi=psi)
    obstacle = ""
    if theta.shape[1] > MOST_SENSORS or k > MOST_EDGES:
        obstacle = f"the kernels take up to {MOST_SENSORS} sensors and {MOST_EDGES} edges a slot"
    return use_triton(backend, theta, obstacle=obstacle)


def topk_adjacency(
    theta: Tensor, psi: Tensor, k: int, weighted: bool = True, backend: str = "auto"
) -> Tensor:
    """The k largest off-diagonal entries of each slot's θψᵀ, and zeros elsewhere.

    Equal products fall by sorted rank, as `klink_fast.reference.graph` lays down.

    Args:
        theta: (slots, sensors), the embedding of each edge's row.
        psi: (slots, sensors), that of its column.
        k: edges in each slot, from 0 to sensors·(sensors − 1).
        weighted: keep the products, which carry gradients; otherwise put ones.
        backend: "auto", "torch" or "triton".

    Returns:
        (slots, sensors, sensors), in the embeddings' dtype.
    """
    k = reference.check_topk(theta, psi, k)
    if not _on_triton(theta, psi, k, backend):
        if (edges := _without_ties(theta, psi, k, weighted)) is not None:
            return edges
        return reference.adjacency_of(_pick_edges(theta, psi, k), theta, psi, weighted)
    if not weighted:
        theta, psi = theta.detach(), psi.detach()
    return _adjacency(theta, psi, k, weighted)[0]


def topk_graph(
    theta: Tensor, psi: Tensor, k: int, weighted: bool = True, backend: str = "auto"
) -> FactoredGraph:
    """`topk_adjacency` as factors P and Q, each (slots, sensors, about 2√k)."""
    k = reference.check_topk(theta, psi, k)
    if not _on_triton(theta, psi, k, backend):
        return reference.factors_of(_pick_edges(theta, psi, k), theta, psi, k, weighted)
    if not weighted:
        theta, psi = theta.detach(), psi.detach()
    width = reference.factor_width(theta.shape[1], k)
    return FactoredGraph(*_factors(theta, psi, k, width, weighted)[:2])
