"""BatchNorm folded into the linear map beside it, so that it costs no pass over the activations."""

from typing import Any

import torch
from torch import Tensor

from klink_fast.nn.norm import BatchNorm, scale_and_shift
from klink_fast.ops.backends import sum_dtype

#: Up to so many values, an operation takes longer to start than to run.
LAUNCH_BOUND_CPU, LAUNCH_BOUND_GPU = 2**14, 2**20


def folding_pays(x: Tensor) -> bool:
    """Whether to trade passes over `x` for some dozens of operations on tiny tensors."""
    bound = LAUNCH_BOUND_CPU if x.is_cpu else LAUNCH_BOUND_GPU
    return torch.compiler.is_compiling() or x.numel() > bound


class _Moments(torch.autograd.Function):
    """Written out, because the gradient is then one matrix product and not five passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        mean = x.mean(0)
        centred = x - mean
        ctx.save_for_backward(centred)
        return mean, centred.T @ centred / len(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_mean: Tensor, grad_covariance: Tensor) -> Tensor:
        (centred,) = ctx.saved_tensors
        share = 1 / len(centred)
        symmetric = grad_covariance + grad_covariance.T
        return torch.addmm(grad_mean, centred, symmetric, beta=share, alpha=share)


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the biased covariance of the rows of `x`, in float32 at least."""
    with torch.autocast(x.device.type, enabled=False):
        return _Moments.apply(x.to(sum_dtype(x.dtype)))


def pool_statistics(means: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance of equally large groups taken together: (groups, c) -> (c,)."""
    between, mean = torch.var_mean(means, 0, correction=0)
    return mean, variances.mean(0) + between


def fold_following_norm(
    weight: Tensor, norm: BatchNorm, inputs: tuple[Tensor, Tensor, int] | None
) -> tuple[Tensor, Tensor]:
    """The weight and bias of the one linear map that does `weight`, then `norm`.

    Args:
        weight: (steps·channels, inputs); `norm` pools the steps.
        inputs: the mean and covariance of the map's input rows, and their count; None to use the
            running statistics.
    """
    by_step = weight.unflatten(0, (-1, norm.num_features))
    statistics = None
    if inputs is not None:
        mean, covariance, count = inputs
        wide = by_step.to(mean.dtype)
        with torch.autocast(weight.device.type, enabled=False):
            variances = (wide @ covariance * wide).sum(-1).clamp_min(0)
            statistics = (*pool_statistics(wide @ mean, variances), count * len(by_step))
    scale, shift = scale_and_shift(norm, statistics)
    folded = (by_step * scale[:, None]).flatten(0, 1)
    return folded.to(weight.dtype), shift.repeat(len(by_step)).to(weight.dtype)
