"""The steps on both sides of each slot's ends, out of (cases, slots, time, channels, nodes)."""

from typing import Any

import torch
from torch import Tensor

from klink_fast.ops.layout import empty_slots


def _empty(x: Tensor, tail: int, head: int) -> Tensor:
    cases, slots, _, *rest = x.shape
    channels_last = x.stride(3) == 1 and x.stride(4) != 1
    return empty_slots(x, [cases, slots + 1, tail + head, *rest], channels_last)


@torch.library.custom_op("klink_fast::gather_seams", mutates_args=())
def gather_seams(x: Tensor, tail: int, head: int) -> Tensor:
    """Each slot's last `tail` steps and the next one's first `head`, on the kernel; no gradient."""
    from klink_fast.kernels.seams import gather

    gather(seams := _empty(x, tail, head), x, tail)
    return seams


gather_seams.register_fake(_empty)


@torch.library.custom_op("klink_fast::add_seams", mutates_args=("x",))
def _add_seams(x: Tensor, seams: Tensor, tail: int) -> None:
    from klink_fast.kernels.seams import add

    add(x, seams, tail)


def _ends(x: Tensor, steps: int) -> Tensor:
    ends = _empty(x, steps, steps).zero_()
    ends[:, 1:, :steps] = x[:, :, -steps:]
    ends[:, :-1, steps:] = x[:, :, :steps]
    return ends


class _WithEnds(torch.autograd.Function):
    """The gradient of the ends is added in place, not as a full-size array of mostly zeros."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, steps: int, triton: bool) -> tuple[Tensor, Tensor]:
        ctx.steps, ctx.triton = steps, triton
        return x.view_as(x), gather_seams(x, steps, steps) if triton else _ends(x, steps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_ends: Tensor) -> tuple[Tensor, None, None]:
        steps = ctx.steps
        if ctx.triton:
            _add_seams(grad, grad_ends, steps)
        else:
            grad[:, :, -steps:].add_(grad_ends[:, 1:, :steps])
            grad[:, :, :steps].add_(grad_ends[:, :-1, steps:])
        return grad, None, None


def with_ends(x: Tensor, steps: int, triton: bool) -> tuple[Tensor, Tensor]:
    """x, and the `steps` on each side of each seam, with zeros where there is no slot.

    The x that is returned must have a single reader, whose gradient is a fresh tensor.

    Returns:
        x, and (cases, slots + 1, 2·steps, channels, nodes), with the contiguous axis of x.
    """
    if torch.compiler.is_compiling():
        return x, _ends(x, steps)
    return _WithEnds.apply(x, steps, triton)
