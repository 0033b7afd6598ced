"""The k strongest edges of each slot, found with no sensors × sensors array of scores."""

import math

import torch
from torch import Tensor

from klink_fast.ops.backends import check_backend, check_same_device
from klink_fast.reference import graph as reference
from klink_fast.reference.graph import FactoredGraph, Picks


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
    return Picks(rank, front, own, edges + (own < edges))


def _pick_edges(theta: Tensor, psi: Tensor, k: int) -> Picks:
    sensors = theta.shape[1]
    # With few sensors or many edges, the search's many small steps cost more than all the scores.
    if sensors < 256 or 64 * k > sensors * sensors:
        return reference.pick_edges(theta, psi, k)
    return _search_edges(theta, psi, k)


def topk_adjacency(
    theta: Tensor, psi: Tensor, k: int, weighted: bool = True, backend: str = "auto"
) -> Tensor:
    k = reference.check_topk(theta, psi, k)
    check_same_device(theta=theta, psi=psi)
    check_backend(backend)
    return reference.adjacency_of(_pick_edges(theta, psi, k), theta, psi, weighted)


def topk_graph(
    theta: Tensor, psi: Tensor, k: int, weighted: bool = True, backend: str = "auto"
) -> FactoredGraph:
    k = reference.check_topk(theta, psi, k)
    check_same_device(theta=theta, psi=psi)
    check_backend(backend)
    return reference.factors_of(_pick_edges(theta, psi, k), theta, psi, k, weighted)
