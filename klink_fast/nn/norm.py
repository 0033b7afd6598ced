"""BatchNorm for fused layers, which gather the statistics themselves, in one process or many."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

from klink_fast.errors import InputError
from klink_fast.ops.backends import sum_dtype


def share_statistics(model: nn.Module) -> None:
    """Make this library's layers in `model` take their statistics over all processes.

    It does what `nn.SyncBatchNorm.convert_sync_batchnorm` does, and works on the CPU as well.
    """
    for module in model.modules():
        if isinstance(module, BatchNorm):
            module.shares_statistics = True  # type: ignore[assignment]


def uses_batch_statistics(norm: BatchNorm) -> bool:
    """Whether `norm` would normalise by the batch's own statistics, not the running ones."""
    return norm.training or norm.running_mean is None


def is_shared(norm: BatchNorm) -> bool:
    """Whether the statistics of this call span several processes."""
    if not (norm.training and dist.is_available() and dist.is_initialized()):
        return False
    marked = isinstance(norm, nn.SyncBatchNorm) or getattr(norm, "shares_statistics", False)
    return marked and dist.get_world_size() > 1


class _SumOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        # Compiled by torch 2.11, an output that was changed in place gets no gradient.
        return total.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _SumOverProcesses.apply(grad, ctx.group), None


def sum_over_processes(x: Tensor, group: Any = None) -> Tensor:
    """The differentiable sum of `x` over a process group."""
    return _SumOverProcesses.apply(x, group)


def join_statistics(
    norm: BatchNorm, mean: Tensor, variance: Tensor, count: int
) -> tuple[Tensor, Tensor, Tensor | int]:
    """This process's mean, biased variance and count, joined with the others' if they share."""
    if not is_shared(norm):
        if count < 2:
            raise InputError("BatchNorm needs two values per channel to train; use a larger batch.")
        return mean, variance, count
    # Raw moments cancel when the mean is large, so they travel in float64.
    wide = mean.double()
    moments = torch.stack([wide, variance.double() + wide.square(), torch.ones_like(wide)])
    first, second, total = sum_over_processes(moments * count, getattr(norm, "process_group", None))
    total = total.detach()
    wide = first / total
    return wide.to(mean.dtype), (second / total - wide.square()).to(mean.dtype), total[0]


@torch.no_grad()
def track(norm: BatchNorm, mean: Tensor, variance: Tensor, count: Tensor | int) -> None:
    """Update the running statistics of `norm` as its own forward pass would."""
    if not norm.training or norm.running_mean is None:
        return
    assert norm.running_var is not None
    assert norm.num_batches_tracked is not None
    norm.num_batches_tracked.add_(1)
    dtype = norm.running_mean.dtype
    rate = 1 / norm.num_batches_tracked.to(dtype) if norm.momentum is None else norm.momentum
    norm.running_mean.lerp_(mean.to(dtype), rate)
    norm.running_var.lerp_((variance * (count / (count - 1))).to(dtype), rate)


def scale_and_shift(
    norm: BatchNorm, statistics: tuple[Tensor, Tensor, int] | None
) -> tuple[Tensor, Tensor]:
    """BatchNorm as `scale·x + shift` per channel; differentiable, and tracks running statistics.

    Args:
        norm: holds the parameters and the running statistics.
        statistics: this process's mean and biased variance, (channels,), and how many values each
            is over; None to use the running statistics.
    """
    if statistics is None:
        assert norm.running_mean is not None
        assert norm.running_var is not None
        dtype = sum_dtype(norm.running_mean.dtype)
        mean, variance = norm.running_mean.to(dtype), norm.running_var.to(dtype)
    else:
        mean, variance, count = join_statistics(norm, *statistics)
        track(norm, mean, variance, count)
    scale = (variance + norm.eps).rsqrt()
    if not norm.affine:
        return scale, -mean * scale
    scale = scale * norm.weight
    return scale, norm.bias - mean * scale


def batch_norm(norm: BatchNorm, x: Tensor) -> Tensor:
    """`norm(x)` for channels on axis 1, with statistics over all processes if they share them."""
    if not is_shared(norm):
        return norm(x)
    wide = x.to(sum_dtype(x.dtype))
    variance, mean = torch.var_mean(wide, [0, *range(2, x.ndim)], correction=0)
    scale, shift = scale_and_shift(norm, (mean, variance, x.numel() // x.shape[1]))
    shape = (-1,) + (1,) * (x.ndim - 2)
    return torch.addcmul(shift.view(shape), wide, scale.view(shape)).to(x.dtype)
