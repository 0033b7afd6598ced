"""TodyNet's message passing within and between time slots."""

import torch
import torch.nn.functional as F
from torch import Tensor

from klink_fast.reference.graph import FactoredGraph


def normalize(adj: Tensor) -> Tensor:
    """D^-½ A D^-½, where D holds the row sums, raised to at least 1. (slots, nodes, nodes)."""
    scale = adj.sum(2).clamp(min=1).rsqrt()
    return scale[:, :, None] * adj * scale[:, None]


def dygin_aggregate(x: Tensor, adj: Tensor | FactoredGraph, eps: Tensor) -> Tensor:
    """(Ã + (1 + ε)I)·x within each slot, plus x one slot earlier (TodyNet, eq. 4-6).

    Args:
        x: (cases, channels, nodes, time); the slots are equal runs of time.
        adj: (slots, nodes, nodes) or its factors, not normalised. Row i holds the edges into i.
        eps: (1,).

    Returns:
        (cases, channels, nodes, time).
    """
    adj = adj.dense() if isinstance(adj, FactoredGraph) else adj
    slots = x.unflatten(3, (len(adj), -1))
    neighbours = torch.einsum("gij,bcjgs->bcigs", normalize(adj).to(x.dtype), slots)
    earlier = F.pad(slots, (0, 0, 1, -1))
    # With a whole 1, torch 2.11's ONNX exporter fails.
    return ((1.0 + eps).to(x.dtype) * slots + earlier + neighbours).flatten(3)


def gcn_aggregate(x: Tensor, adj: Tensor) -> Tensor:
    """The normalised A + I times x, within each slot. Shapes are those of `dygin_aggregate`."""
    loops = torch.eye(adj.shape[1], dtype=adj.dtype, device=adj.device)
    slots = x.unflatten(3, (len(adj), -1))
    return torch.einsum("gij,bcjgs->bcigs", normalize(adj + loops).to(x.dtype), slots).flatten(3)
