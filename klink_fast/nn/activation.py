"""The end of a TodyNet layer: BatchNorm, the activation and dropout, and in the last, the mean."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from klink_fast.errors import InputError
from klink_fast.nn import norm as statistics
from klink_fast.ops.activation import activation, activation_sums
from klink_fast.ops.backends import sum_dtype
from klink_fast.reference.todynet_layer import Layer


def is_relu(layer: Layer) -> bool:
    """Whether the layer's activation is the one that the kernels apply."""
    return layer.activation is F.relu or type(layer.activation) is nn.ReLU


class _Fused(torch.autograd.Function):
    """Takes the statistics as constants, and adds the gradient through them by hand."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        spread: Tensor,
        seed: Tensor | None,
        settings: tuple[int, float, bool, Tensor | int | None, bool, Any],
    ) -> Tensor:
        real, rate, average, *_ = ctx.settings = settings
        table = torch.stack([mean, weight / spread, bias])
        if not average:
            ctx.save_for_backward(x, table, spread, seed, None)
            return activation(x, real, table, rate, seed, None)
        means = activation_sums(x, real, table, rate, seed, None) / (x.shape[1] * real)
        ctx.save_for_backward(x, table, spread, seed, means)
        # Compiled by torch 2.11, an output that a cast left as it was gets no gradient.
        return torch.addcmul(means[:, 0] * bias, means[:, 1], table[1]).to(x.dtype, copy=True)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, table, spread, seed, means = ctx.saved_tensors
        real, rate, average, count, shared, group = ctx.settings
        if average:
            # The gradient is the same at every time and node, so the forward sums serve again.
            sums = (means * grad[:, None]).sum(0)
            grad = grad.float() / (x.shape[1] * real)
        else:
            sums = activation_sums(x, real, table, rate, seed, grad).sum(0)
        if count is None:
            taken = torch.zeros_like(sums)
        else:
            taken = (statistics.sum_over_processes(sums, group) if shared else sums) / count
            taken = torch.stack([taken[0], taken[1] / spread.square()]).float()
        grad_x = activation(x, real, torch.cat([table, taken]), rate, seed, grad)
        return grad_x, sums[1] / spread, sums[0], None, None, None, None


def _moments(x: Tensor, real: int) -> tuple[Tensor, Tensor, int]:
    # Sums about a guess at the mean, rather than about zero, do not cancel when the mean is large.
    pivot = x[0, x.shape[1] // 2, :, :real].mean(1, dtype=torch.float32)
    count = x.shape[0] * x.shape[1] * real
    offset, square = activation_sums(x, real, pivot[None], 0.0, None, None).sum(0) / count
    return pivot + offset, (square - offset.square()).clamp(min=0), count


def _fused(x: Tensor, real: int, layer: Layer, average: bool) -> Tensor:
    norm, rate, count = layer.norm, layer.dropout, None
    if statistics.uses_batch_statistics(norm):
        mean, variance, count = statistics.join_statistics(norm, *_moments(x.detach(), real))
        statistics.track(norm, mean, variance, count)
    else:
        assert norm.running_mean is not None
        assert norm.running_var is not None
        mean, variance = norm.running_mean.float(), norm.running_var.float()
    # Drawn on the device, so that each replay of a CUDA graph has a new one.
    seed = torch.randint(2**62, (1,), device=x.device) if rate else None
    group = getattr(norm, "process_group", None)
    settings = (real, float(rate), average, count, statistics.is_shared(norm), group)
    spread = (variance + norm.eps).sqrt()
    return _Fused.apply(x, norm.weight.float(), norm.bias.float(), mean, spread, seed, settings)


class _RectifyAndDrop(torch.autograd.Function):
    """ReLU and dropout in place, for the CPU, where drawing a number for each value is slow."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rate: float) -> Tensor:
        # Each draw of 64 bits serves four values, and the rate is rounded to 16 bits.
        dropped = round(rate * 2**16)
        words = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        noise = words.view(torch.int16).as_strided(x.shape, x.stride())
        ctx.boost = 2**16 / (2**16 - dropped)
        x.mul_(noise.ge_(dropped - 2**15)).mul_(ctx.boost).relu_()
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.ops.aten.threshold_backward(grad, *ctx.saved_tensors, 0).mul_(ctx.boost), None


def activate(x: Tensor, layer: Layer) -> Tensor:
    """BatchNorm, the activation and dropout in PyTorch, on (cases, channels, ·, ·)."""
    x = statistics.batch_norm(layer.norm, x)
    plain = not x.is_cpu or torch.compiler.is_compiling()
    if is_relu(layer) and 0.01 <= layer.dropout <= 0.99 and not plain:
        return _RectifyAndDrop.apply(x, layer.dropout)
    return F.dropout(x.relu_() if is_relu(layer) else layer.activation(x), layer.dropout)


def mean_of_real(x: Tensor, real: int) -> Tensor:
    """The mean of (cases, time, channels, nodes) over time and the first `real` nodes."""
    # A sum's gradient is a view, where a mean's would be written out in full. Time goes first,
    # so that the one large pass reads whole rows.
    total = x.sum(1, dtype=sum_dtype(x.dtype))[..., :real].sum(2)
    return (total / (x.shape[1] * real)).to(x.dtype)


def finish_layer(x: Tensor, real: int, layer: Layer, average: bool, triton: bool) -> Tensor:
    """BatchNorm, the activation and dropout.

    Args:
        x: (cases, time, channels, nodes).
        real: how many of the nodes are not padding.
        layer: its norm, activation and rate are used.
        average: return the mean over time and nodes, (cases, channels).
        triton: run the kernels, if the activation is ReLU.
    """
    if not 0 <= layer.dropout <= 1:
        raise InputError(f"The dropout rate is {layer.dropout}, but must lie between 0 and 1.")
    if triton and is_relu(layer) and layer.norm.affine:
        return _fused(x, real, layer, average)
    padding = x.shape[3] - real
    series = x[..., :real] if padding else x
    if not is_relu(layer):
        out = activate(series.permute(0, 2, 3, 1), layer).permute(0, 3, 1, 2)
    elif x.stride(2) == 1:
        out = activate(series.transpose(1, 2), layer).transpose(1, 2)
    else:
        # Time as the batch makes this the contiguous layout, for which BatchNorm copies nothing.
        out = activate(series.flatten(0, 1)[..., None], layer).reshape(series.shape)
    if average:
        return mean_of_real(out, real)
    return F.pad(out, (0, padding)) if padding else out
