"""Edge MSE without the edges.

With c the offset, ‖zzᵀ − kkᵀ − c‖² = ‖zᵀz‖² − 2‖zᵀk‖² + ‖kᵀk‖² − 2c(‖zᵀ1‖² − ‖kᵀ1‖²) + c²N², which
costs O(N·d²). The terms cancel as the graphs converge, so they are summed in float64.
"""

from typing import Any

import torch
from torch import Tensor

from klink_fast.ops.backends import check_same_device, compute_dtype, sum_dtype, use_triton
from klink_fast.ops.batching import (
    FEW_ROWS,
    check_rows,
    layout_for,
    leading_shape,
    without_autocast,
)

KERNEL_WIDTH = 256


def edge_mse(
    z: Tensor, k: Tensor, offset: Tensor | float | None = None, backend: str = "auto"
) -> Tensor:
    """The gap between two dot-product graphs, ‖zzᵀ − kkᵀ − offset‖² / 2N².

    Args:
        z: (..., N, d).
        k: (..., N, e).
        offset: (...) or a number, added to every edge of k's graph.
        backend: "auto", "torch" or "triton". The kernels take widths up to 256.

    Returns:
        (...), the leading axes broadcast; float32, or float64 for float64 input.
    """
    check_rows("z", z, k)
    k = k.to(torch.promote_types(z.dtype, k.dtype))
    shapes = {"z": z.shape[:-2], "k": k.shape[:-2]}
    if isinstance(offset, Tensor):
        check_same_device(z=z, offset=offset)
        shapes["offset"] = offset.shape
    elif offset is not None:
        offset = z.new_full((), offset, dtype=sum_dtype(k.dtype))
    shape = leading_shape(**shapes)

    rows, width = z.shape[-2], max(z.shape[-1], k.shape[-1])
    obstacle = f"the kernels take widths up to {KERNEL_WIDTH}" if width > KERNEL_WIDTH else ""
    if use_triton(backend, k, pays=rows > max(FEW_ROWS, width), obstacle=obstacle):
        dtype = torch.bfloat16 if compute_dtype(k) == torch.bfloat16 else torch.float32
        layout = layout_for(shape, k)
        z, k = layout.fold(z.to(dtype), z.shape[-2:]), layout.fold_keys(k.to(dtype))
        offset = None if offset is None else layout.fold(offset.float())
        return layout.unfold(_fused(z, k, offset)[0])

    dtype = sum_dtype(k.dtype)
    # Below this the edges are quicker, and about as large as the float64 copies of z.
    # Apple's GPUs have no float64.
    if rows > max(FEW_ROWS, 5 * width) and not z.is_mps:
        return _from_grams(z, k, offset).to(dtype)
    with without_autocast(z):
        return _Direct.apply(z.to(dtype), k.to(dtype), None if offset is None else offset.to(dtype))


def _from_grams(z: Tensor, k: Tensor, offset: Tensor | None) -> Tensor:
    def squared(a: Tensor, b: Tensor) -> Tensor:
        # Unlike matmul, einsum does not copy a broadcast argument once per case.
        return torch.einsum("...nd,...ne->...de", a, b).square().sum((-2, -1))

    z, k = z.double(), k.double()
    pairs = z.shape[-2] ** 2
    loss = (squared(z, z) - 2 * squared(z, k) + squared(k, k)) / (2 * pairs)
    if offset is not None:
        offset = offset.double()
        loss = loss + offset * (offset / 2 - _mean_gap(z.sum(-2), k.sum(-2), pairs))
    return loss.clamp_min(0)


def _mean_gap(z_sum: Tensor, k_sum: Tensor, pairs: int) -> Tensor:
    """The mean of zzᵀ − kkᵀ, from the sums of the rows."""
    return (z_sum.square().sum(-1) - k_sum.square().sum(-1)) / pairs


class _Direct(torch.autograd.Function):
    """The definition, for few rows. The gap is symmetric, which halves autograd's products."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, k: Tensor, offset: Tensor | None) -> Tensor:
        edges = k @ k.mT
        gap = z @ z.mT - (edges if offset is None else edges + offset[..., None, None])
        ctx.save_for_backward(z, k, offset, gap)
        return gap.square().sum((-2, -1)) / (2 * z.shape[-2] ** 2)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        z, k, offset, gap = ctx.saved_tensors
        needs_z, needs_k, needs_offset = ctx.needs_input_grad
        pairs = gap.shape[-2:]
        pull = gap * (grad * (2 / z.shape[-2] ** 2))[..., None, None]
        with without_autocast(z):
            return (
                pull.sum_to_size(*z.shape[:-2], *pairs) @ z if needs_z else None,
                -(pull.sum_to_size(*k.shape[:-2], *pairs) @ k) if needs_k else None,
                pull.sum((-2, -1)).sum_to_size(offset.shape) / -2 if needs_offset else None,
            )


def _outputs(z: Tensor, k: Tensor, offset: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Room for the loss, for zᵀz, zᵀk and kᵀk, and for the sums of z's rows and of k's."""
    width = (max(z.shape[-1], k.shape[-1]) + 31) // 32 * 32
    dtype = torch.float32 if z.dtype == torch.bfloat16 else torch.float64
    return (
        z.new_empty(z.shape[:2], dtype=torch.float32),
        z.new_empty((*z.shape[:2], 3, width, width), dtype=dtype),
        z.new_empty((*z.shape[:2], 2, 0 if offset is None else width), dtype=dtype),
    )


@torch.library.custom_op("klink_fast::edge_mse", mutates_args=())
def _fused(z: Tensor, k: Tensor, offset: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    from klink_fast.kernels import edge_mse as kernels

    outputs = _outputs(z, k, offset)
    kernels.forward(z, k, offset, *outputs)
    return outputs


def _gradients(z: Tensor, k: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return z.new_empty(z.shape), k.new_empty(k.shape)


@torch.library.custom_op("klink_fast::edge_mse_backward", mutates_args=())
def _fused_backward(
    z: Tensor, k: Tensor, offset: Tensor | None, grams: Tensor, sums: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor]:
    from klink_fast.kernels import edge_mse as kernels

    gradients = _gradients(z, k)
    kernels.backward(z, k, offset, grams, sums, grad, gradients)
    return gradients


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    z, k, offset, grams, sums = ctx.saved_tensors
    grad_offset = None
    if offset is not None and ctx.needs_input_grad[2]:
        z_sum, k_sum = sums.double().unbind(2)
        grad_offset = grad * (offset - _mean_gap(z_sum, k_sum, z.shape[-2] ** 2)).float()
    return *_fused_backward(z, k, offset, grams, sums, grad), grad_offset


_fused.register_fake(_outputs)
_fused_backward.register_fake(_gradients)
_fused.register_autograd(_backward, setup_context=_save)
