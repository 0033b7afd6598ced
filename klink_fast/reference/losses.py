"""K-Link's two loss functions, with every sensors × sensors array written out."""

import torch
from torch import Tensor


def edge_mse(z: Tensor, k: Tensor, offset: Tensor | float | None = None) -> Tensor:
    """The gap between two dot-product graphs, ‖zzᵀ − kkᵀ − offset‖² / 2N².

    Args:
        z: (..., N, d).
        k: (..., N, e).
        offset: (...), added to every edge of k's graph.

    Returns:
        (...), the leading axes broadcast.
    """
    gap = z @ z.mT - k @ k.mT
    if offset is not None:
        gap = gap - (offset[..., None, None] if isinstance(offset, Tensor) else offset)
    return gap.square().mean((-2, -1)) / 2


def info_nce(
    q: Tensor, k: Tensor, tau: float, exclude_positive: bool = False, groups: Tensor | None = None
) -> Tensor:
    """The mean over rows i of −log(exp(q[i]·k[i]/τ) / Σ_j exp(q[i]·k[j]/τ)).

    A row with no negatives adds zero.

    Args:
        q: (..., N, d).
        k: (..., N, d).
        tau: the temperature.
        exclude_positive: leave j = i out of the denominator, as the paper prints it.
        groups: (N,); rows of one group are not each other's negatives.

    Returns:
        (...), the leading axes broadcast.
    """
    logits = torch.einsum("...id,...jd->...ij", q, k) / tau
    positive = logits.diagonal(dim1=-2, dim2=-1)
    if exclude_positive or groups is not None:
        own = torch.eye(q.shape[-2], dtype=torch.bool, device=q.device)
        negative = ~own if groups is None else groups[:, None] != groups
        keeps_positive = ~negative.any(-1, keepdim=True) if exclude_positive else own
        logits = logits.masked_fill(~(negative | own & keeps_positive), -torch.inf)
    return (logits.logsumexp(-1) - positive).mean(-1)
