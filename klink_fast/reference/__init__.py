"""The papers' equations in plain PyTorch: the oracle, and the speed baseline."""

from klink_fast.reference.dygin import dygin_aggregate
from klink_fast.reference.fcstgnn import FCSTGNN
from klink_fast.reference.graph import FactoredGraph, pool_adjacency, topk_adjacency, topk_graph
from klink_fast.reference.klink import KLink
from klink_fast.reference.losses import edge_mse, info_nce
from klink_fast.reference.todynet import TodyNet

__all__ = [
    "FCSTGNN",
    "FactoredGraph",
    "KLink",
    "TodyNet",
    "dygin_aggregate",
    "edge_mse",
    "info_nce",
    "pool_adjacency",
    "topk_adjacency",
    "topk_graph",
]
