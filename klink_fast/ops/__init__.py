"""One function per operation: its checks, its choice of backend and its registration."""

from klink_fast.ops.dygin import dygin_aggregate
from klink_fast.ops.edge_mse import edge_mse
from klink_fast.ops.info_nce import info_nce
from klink_fast.ops.pooling import pool_adjacency, pool_graph
from klink_fast.ops.topk import topk_adjacency, topk_graph
from klink_fast.reference.graph import FactoredGraph

__all__ = [
    "FactoredGraph",
    "dygin_aggregate",
    "edge_mse",
    "info_nce",
    "pool_adjacency",
    "pool_graph",
    "topk_adjacency",
    "topk_graph",
]
