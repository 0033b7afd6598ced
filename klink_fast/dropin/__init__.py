"""The authors' class names, signatures and state-dict keys, on the fast layers."""

from klink_fast.dropin.accelerate import accelerate
from klink_fast.dropin.fcstgnn import (
    FC_STGNN_HAR,
    FC_STGNN_RUL,
    FC_STGNN_SSC,
    GraphConvpoolMPNN_block_v6,
)
from klink_fast.dropin.fixed_graph import multi_shallow_embedding
from klink_fast.dropin.todynet import GNNStack
from klink_fast.dropin.todynet_layers import (
    Dense_TimeDiffPool2d,
    DenseGCNConv2d,
    DenseGINConv2d,
    Group_Linear,
)

__all__ = [
    "FC_STGNN_HAR",
    "FC_STGNN_RUL",
    "FC_STGNN_SSC",
    "DenseGCNConv2d",
    "DenseGINConv2d",
    "Dense_TimeDiffPool2d",
    "GNNStack",
    "GraphConvpoolMPNN_block_v6",
    "Group_Linear",
    "accelerate",
    "multi_shallow_embedding",
]
