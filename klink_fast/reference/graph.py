"""TodyNet's graph: the k largest products of two embeddings, and its pooling.

Equal products fall by sorted rank. Sort θ and ψ downward, equal values in the sensors' order. The
edge whose θ comes first wins; within a row, the edge whose ψ comes first, or last if θ is negative.
So every row picks a run from one end of the sorted ψ, and the graph has thin factors.

Products are compared in float32 (float64 for float64), which holds those of half precision exactly.
NaN ranks as the largest number, so a diverged embedding shows in the weights.
"""

import math
import operator
from typing import NamedTuple

import torch
from torch import Tensor

from klink_fast.errors import InputError


class FactoredGraph(NamedTuple):
    """The adjacency P Qᵀ. P and Q are each (slots, nodes, width)."""

    P: Tensor
    Q: Tensor

    def dense(self) -> Tensor:
        """The adjacency, (slots, nodes, nodes)."""
        return self.P @ self.Q.mT


class Picks(NamedTuple):
    """Each row's edges, as a run from one end of the sorted ψ. All are (slots, sensors).

    Attributes:
        order: the rows, from the largest θ down.
        rank: each ψ's place in the downward order.
        front: whether the row's run starts at the largest ψ rather than the smallest.
        own: the place, from that end, of the row's own sensor, which the run skips.
        extent: the run's length, the skipped place included.
    """

    order: Tensor
    rank: Tensor
    front: Tensor
    own: Tensor
    extent: Tensor


def check_topk(theta: Tensor, psi: Tensor, k: int) -> int:
    """Refuse embeddings that do not match, or a k that no graph has. Returns k as an int."""
    if theta.ndim != 2 or theta.shape != psi.shape or theta.shape[1] == 0:
        raise InputError(
            f"theta is {tuple(theta.shape)} and psi is {tuple(psi.shape)}, "
            "but both must be (slots, sensors), with at least one sensor."
        )
    if not theta.is_floating_point() or theta.dtype != psi.dtype:
        raise InputError(
            f"theta is {theta.dtype} and psi is {psi.dtype}, but they must share a floating dtype."
        )
    sensors = theta.shape[1]
    most = sensors * (sensors - 1)
    if not (isinstance(k, int) or hasattr(k, "__index__")) or not 0 <= k <= most:
        raise InputError(
            f"k is {k!r}, but {sensors} sensors allow a whole number from 0 to {most}."
        )
    return operator.index(k)


def factor_width(sensors: int, k: int) -> int:
    """The width of the factors of any k edges: about 2√k, in multiples of 16, at most `sensors`.

    Runs from one end that take w rows and columns to cover hold at least w(w − 1)/2 edges.
    """
    # On Python 3.15, torch 2.16 cannot compile math.isqrt. This is the same below 2⁵².
    lines = int(math.sqrt(4 * k + 1)) + 1
    return min(sensors, -(-lines // 16) * 16)


def rank_embedding(embedding: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The values as they are compared, the sensors in downward order, and each sensor's place."""
    wide = embedding.detach().to(torch.promote_types(embedding.dtype, torch.float32))
    values = wide.nan_to_num(torch.finfo(wide.dtype).max)
    order = values.argsort(dim=1, descending=True, stable=True)
    places = torch.arange(order.shape[1], device=order.device).expand_as(order)
    return values, order, order.scatter(1, order, places)


def _sum_ahead(counts: Tensor, order: Tensor) -> Tensor:
    """For each row, the sum of `counts` over the rows before it in `order`."""
    queue = counts.gather(1, order)
    return counts.scatter(1, order, queue.cumsum(1) - queue)


def break_ties(above: Tensor, tied: Tensor, order: Tensor, k: int) -> Tensor:
    """Each row's edge count: those `above` the cut, and `tied` ones in the rows' `order`."""
    left = k - above.sum(1, keepdim=True) - _sum_ahead(tied, order)
    return above + left.clamp(min=0).minimum(tied)


def pick_edges(theta: Tensor, psi: Tensor, k: int) -> Picks:
    """The k largest off-diagonal products of each slot, found among all of them."""
    sensors = theta.shape[1]
    rows, order, _ = rank_embedding(theta)
    columns, _, rank = rank_embedding(psi)
    loop = torch.eye(sensors, dtype=torch.bool, device=theta.device)
    scores = (rows[:, :, None] * columns[:, None]).masked_fill(loop, -math.inf)
    cut = scores.flatten(1).topk(max(k, 1), sorted=False).values.amin(1)[:, None, None]
    above = (scores > cut).sum(2, dtype=torch.int32)
    tied = ((scores == cut) & ~loop).sum(2, dtype=torch.int32)
    count = break_ties(above.long(), tied.long(), order, k)
    front = rows >= 0
    own = torch.where(front, rank, sensors - 1 - rank)
    return Picks(order, rank, front, own, count + (own < count))


def _runs(picks: Picks) -> tuple[Tensor, Tensor]:
    """The ranks [start, stop) of the ψ that each row picks."""
    start = torch.where(picks.front, 0, picks.rank.shape[1] - picks.extent)
    return start, start + picks.extent


def adjacency_of(picks: Picks, theta: Tensor, psi: Tensor, weighted: bool) -> Tensor:
    """The picked edges as an array, (slots, sensors, sensors)."""
    start, stop = _runs(picks)
    rank = picks.rank[:, None]
    loop = torch.eye(theta.shape[1], dtype=torch.bool, device=theta.device)
    picked = (start[:, :, None] <= rank) & (rank < stop[:, :, None]) & ~loop
    if not weighted:
        return picked.to(theta.dtype)
    return torch.where(picked, theta[:, :, None] * psi[:, None], 0)


def factors_of(picks: Picks, theta: Tensor, psi: Tensor, k: int, weighted: bool) -> FactoredGraph:
    """The picked edges as factors, one column of which holds a row or a column of the adjacency.

    The first columns hold those of the largest ψ, and the last those of the smallest. A row whose
    run goes deeper is held whole, between them. Each end takes the depth that needs the fewest.
    """
    order, rank, front, own, extent = picks
    slots, sensors = rank.shape
    width = factor_width(sensors, k)
    line = torch.arange(width, device=rank.device)

    ends = torch.stack([front, ~front], 1)
    lengths = extent.clamp(max=width)[:, None].expand(-1, 2, -1)
    histogram = rank.new_zeros(slots, 2, width + 1).scatter_add(2, lengths, ends.long())
    deeper = histogram.sum(2, keepdim=True) - histogram[:, :, :width].cumsum(2)
    first, last = (line + deeper).argmin(2, keepdim=True).unbind(1)
    whole = extent > torch.where(front, first, last)
    home = (first + _sum_ahead(whole.long(), order)) * whole

    # Each row of P, and each column of Q in the order of ψ, is one run less one place.
    begin = torch.where(whole, home, torch.where(front, 0, width - extent))
    end = begin + torch.where(whole, 1, extent)
    skip = torch.where(whole, -1, torch.where(front, own, width - 1 - own))
    in_p = (begin[:, :, None] <= line) & (line < end[:, :, None]) & (line != skip[:, :, None])

    single = (line < first) | (line >= width - last)
    place = torch.where(line < first, line, sensors - width + line)
    start, stop = _runs(picks)
    start = (place * single).scatter_add(1, home, start * whole)
    stop = ((place + 1) * single).scatter_add(1, home, stop * whole)
    skip = torch.full_like(start, -1).scatter_add(1, home, (rank + 1) * whole)
    rank = rank[:, :, None]
    in_q = (start[:, None] <= rank) & (rank < stop[:, None]) & (rank != skip[:, None])

    if not weighted:
        return FactoredGraph(in_p.to(theta.dtype), in_q.to(theta.dtype))
    return FactoredGraph(
        torch.where(in_p, theta[:, :, None], 0), torch.where(in_q, psi[:, :, None], 0)
    )


def topk_adjacency(theta: Tensor, psi: Tensor, k: int, weighted: bool = True) -> Tensor:
    """The k largest off-diagonal entries of each slot's θψᵀ, and zeros elsewhere.

    Args:
        theta: (slots, sensors), the embedding of each edge's row.
        psi: (slots, sensors), that of its column.
        k: edges in each slot, from 0 to sensors·(sensors − 1).
        weighted: keep the products, which carry gradients; otherwise put ones.

    Returns:
        (slots, sensors, sensors).
    """
    k = check_topk(theta, psi, k)
    return adjacency_of(pick_edges(theta, psi, k), theta, psi, weighted)


def topk_graph(theta: Tensor, psi: Tensor, k: int, weighted: bool = True) -> FactoredGraph:
    """`topk_adjacency` as factors of width `factor_width`, exactly so for finite embeddings."""
    k = check_topk(theta, psi, k)
    return factors_of(pick_edges(theta, psi, k), theta, psi, k, weighted)


def pool_adjacency[Graph: (Tensor, FactoredGraph)](m: Tensor, adj: Graph) -> Graph:
    """Edges between clusters, M A Mᵀ (TodyNet, eq. 8).

    Args:
        m: (clusters, nodes).
        adj: (slots, nodes, nodes), or its factors.

    Returns:
        (slots, clusters, clusters), or its factors.
    """
    if isinstance(adj, FactoredGraph):
        return FactoredGraph(m @ adj.P, m @ adj.Q)
    return m @ adj @ m.mT
