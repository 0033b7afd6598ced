"""Memory layouts, and a change of layout that the gradient undoes."""

from typing import Any

import torch
from torch import Tensor


def empty_slots(like: Tensor, shape: list[int], swapped: bool) -> Tensor:
    """(cases, slots, time, a, b), in which b is contiguous; or, if `swapped`, a."""
    order = (0, 1, 2, 4, 3) if swapped else (0, 1, 2, 3, 4)
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


class _Contiguous(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.order = x.dim_order()
        return x.contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.empty_permuted(
            grad.shape, ctx.order, dtype=grad.dtype, device=grad.device
        ).copy_(grad)


def contiguous(x: Tensor) -> Tensor:
    """`x.contiguous()`, whose gradient has the layout of x.

    Otherwise each earlier step of the backward pass would read two layouts at once, slowly.
    """
    if x.is_contiguous() or not x.requires_grad or torch.compiler.is_compiling():
        return x.contiguous()
    return _Contiguous.apply(x)
