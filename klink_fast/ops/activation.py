"""The kernels of BatchNorm, ReLU and dropout as ops; `nn.activation` gives them their gradient."""

import torch
from torch import Tensor


@torch.library.custom_op("klink_fast::activation_sums", mutates_args=())
def activation_sums(
    x: Tensor, real: int, table: Tensor, rate: float, seed: Tensor | None, grad: Tensor | None
) -> Tensor:
    """See `kernels.activation.sums`."""
    from klink_fast.kernels.activation import Dropout, sums

    return sums(x, real, table.contiguous(), Dropout(rate, seed), grad)


@activation_sums.register_fake
def _(
    x: Tensor, real: int, table: Tensor, rate: float, seed: Tensor | None, grad: Tensor | None
) -> Tensor:
    return x.new_empty(x.shape[0], 2, x.shape[2], dtype=torch.float32)


@torch.library.custom_op("klink_fast::activation", mutates_args=())
def activation(
    x: Tensor, real: int, table: Tensor, rate: float, seed: Tensor | None, grad: Tensor | None
) -> Tensor:
    """See `kernels.activation.apply`."""
    from klink_fast.kernels.activation import Dropout, apply

    out = torch.empty_like(x)
    grad = grad.contiguous() if grad is not None and grad.ndim == 2 else grad
    apply(out, x, real, table.contiguous(), Dropout(rate, seed), grad)
    return out


@activation.register_fake
def _(
    x: Tensor, real: int, table: Tensor, rate: float, seed: Tensor | None, grad: Tensor | None
) -> Tensor:
    return torch.empty_like(x)
