"""Temporal graph pooling, M A Mᵀ."""

from torch import Tensor

from klink_fast.ops.backends import check_backend, sum_dtype
from klink_fast.reference import graph as reference
from klink_fast.reference.graph import FactoredGraph, Graph


def pool_adjacency(m: Tensor, adj: Graph, backend: str = "auto") -> Graph:
    """Edges between clusters, M A Mᵀ."""
    check_backend(backend, "cpp")
    return reference.pool_adjacency(m, adj)


def pool_graph(
    taps: Tensor, mix: Tensor, adj: Graph, backend: str = "auto"
) -> tuple[Graph, Tensor]:
    """The graph pooled by M = taps·mix, and its row sums."""
    pooled = pool_adjacency(taps @ mix, adj, backend)
    if isinstance(pooled, FactoredGraph):
        totals = pooled.Q.sum(1, keepdim=True, dtype=sum_dtype(pooled.Q.dtype))
        return pooled, (pooled.P * totals).sum(2)
    return pooled, pooled.sum(2, dtype=sum_dtype(pooled.dtype))
