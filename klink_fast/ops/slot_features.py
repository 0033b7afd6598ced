"""TodyNet's features for K-Link, without the filtered series that they are the means of."""

from typing import Any

import torch
from torch import Tensor

from klink_fast.ops.backends import compute_dtype
from klink_fast.ops.convolution import convolution_precision
from klink_fast.reference import todynet_layer as reference
from klink_fast.reference.todynet_layer import Layer

_MOST_TAPS = 63


@torch.library.custom_op("klink_fast::slot_features", mutates_args=())
def _features(x: Tensor, filters: Tensor, slots: int, before: int, grad: Tensor | None) -> Tensor:
    from klink_fast.kernels.slot_features import slot_features

    return slot_features(x, filters, slots, before, convolution_precision(), grad)


@_features.register_fake
def _(x: Tensor, filters: Tensor, slots: int, before: int, grad: Tensor | None) -> Tensor:
    shape = (x.shape[0], slots, x.shape[1], len(filters)) if grad is None else filters.shape
    return filters.new_empty(shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, filters, ctx.slots, ctx.before, _ = inputs
    ctx.save_for_backward(x, filters)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return None, _features(*ctx.saved_tensors, ctx.slots, ctx.before, grad), None, None, None


_features.register_autograd(_backward, setup_context=_remember)


def slot_features(x: Tensor, layer: Layer, slots: int, triton: bool) -> Tensor:
    """Each slot's mean of the rectified first convolution.

    (cases, sensors, time) -> (cases, slots, sensors, channels). The kernel gives x no gradient, so
    an x that needs one takes PyTorch.
    """
    if not triton or x.requires_grad or layer.filters.shape[2] > _MOST_TAPS:
        return reference.slot_features(x, layer, slots)
    filters = torch.cat([layer.filters[:, 0], layer.bias[:, None]], 1).to(compute_dtype(x))
    return _features(x, filters, slots, layer.padding[0], None)
