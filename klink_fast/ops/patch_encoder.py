"""The two passes of FC-STGNN's fused patch encoder. They run on Triton only, and x has no gradient.

For patches x, (patches, inputs), and each step s:

    u_s = relu(x·first_s)                        first: (steps, inputs, units)
    z = Σ_s relu(u_s·second + bias)·third_s      second: (units, channels)
                                                 third: (steps, channels, width)

The products run in the dtype of x, whatever that of the weights.
"""

from typing import Any

import torch
from torch import Tensor


def kernels_fit(inputs: int, units: int, channels: int, width: int) -> bool:
    """Whether the weights of one step, and their gradients, fit the registers."""
    return inputs <= 64 and units <= 16 and channels <= 32 and width <= 64


def _kernels() -> Any:
    import klink_fast.kernels.patch_encoder as kernels

    return kernels


@torch.library.custom_op("klink_fast::patch_moments", mutates_args=())
def patch_moments(x: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
    """The means of u, (units,), and of uᵀu, (units, units), over patches and steps, in float32."""
    return _kernels().moments(x, first)


@patch_moments.register_fake
def _(x: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
    mean = x.new_empty(first.shape[2], dtype=torch.float32)
    return mean, mean.new_empty(first.shape[2], first.shape[2])


@torch.library.custom_op("klink_fast::patch_moments_backward", mutates_args=())
def _moments_backward(x: Tensor, first: Tensor, grad_mean: Tensor, grad_square: Tensor) -> Tensor:
    return _kernels().moments_backward(x, first, grad_mean, grad_square)


@_moments_backward.register_fake
def _(x: Tensor, first: Tensor, grad_mean: Tensor, grad_square: Tensor) -> Tensor:
    return first.new_empty(first.shape)


@torch.library.custom_op("klink_fast::patch_projection", mutates_args=())
def patch_projection(
    x: Tensor, first: Tensor, second: Tensor, bias: Tensor, third: Tensor
) -> Tensor:
    """z: (patches, width)."""
    return _kernels().project(x, first, second, bias, third)


@patch_projection.register_fake
def _(x: Tensor, first: Tensor, second: Tensor, bias: Tensor, third: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], third.shape[2])


@torch.library.custom_op("klink_fast::patch_projection_backward", mutates_args=())
def _projection_backward(
    x: Tensor, first: Tensor, second: Tensor, bias: Tensor, third: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _kernels().project_backward(x, first, second, bias, third, grad)


@_projection_backward.register_fake
def _(x: Tensor, first: Tensor, second: Tensor, bias: Tensor, third: Tensor, grad: Tensor) -> Any:
    return tuple(weight.new_empty(weight.shape) for weight in (first, second, bias, third))


def _save(ctx: Any, inputs: tuple, output: Any) -> None:
    ctx.save_for_backward(*inputs)


patch_moments.register_autograd(
    lambda ctx, *grads: (None, _moments_backward(*ctx.saved_tensors, *grads)), setup_context=_save
)
patch_projection.register_autograd(
    lambda ctx, grad: (None, *_projection_backward(*ctx.saved_tensors, grad)), setup_context=_save
)
