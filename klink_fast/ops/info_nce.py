"""InfoNCE without the N × N logits.

Only the negatives go through the log-sum-exp. With u its excess over the positive logit, a row's
loss is softplus(u), or u itself if the positive is excluded, so nothing cancels when the positive
wins. The forward pass also finds the direction of q's gradient; the backward pass computes the
logits again, for k's.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from klink_fast.errors import InputError
from klink_fast.ops.backends import check_same_device, compute_dtype, sum_dtype, use_triton
from klink_fast.ops.batching import (
    FEW_ROWS,
    check_rows,
    layout_for,
    leading_shape,
    small_on_a_cpu,
    without_autocast,
)

KERNEL_WIDTH = 128
# Logits held at once by the PyTorch path: what fits a CPU's cache, and what keeps a GPU busy.
CPU_CHUNK, GPU_CHUNK = 2**18, 2**24


def info_nce(
    q: Tensor,
    k: Tensor,
    tau: float,
    exclude_positive: bool = False,
    groups: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """The mean over rows i of −log(exp(q[i]·k[i]/τ) / Σ_j exp(q[i]·k[j]/τ)).

    A row with no negatives adds zero.

    Args:
        q: (..., N, d).
        k: (..., N, d).
        tau: the temperature.
        exclude_positive: leave j = i out of the denominator, as the paper prints it.
        groups: (N,); rows of one group are not each other's negatives.
        backend: "auto", "torch" or "triton". The kernels take widths up to 128.

    Returns:
        (...), the leading axes broadcast; float32, or float64 for float64 input.
    """
    _check(q, k, tau, groups)
    shape = leading_shape(q=q.shape[:-2], k=k.shape[:-2])
    rows, width = q.shape[-2:]
    k = k.to(torch.promote_types(q.dtype, k.dtype))
    obstacle = f"the kernels take widths up to {KERNEL_WIDTH}" if width > KERNEL_WIDTH else ""
    triton = use_triton(backend, k, pays=rows > FEW_ROWS, obstacle=obstacle)
    dtype = compute_dtype(k) if triton else sum_dtype(k.dtype)
    layout = layout_for(shape, k)
    q, k = layout.fold(q.to(dtype), (rows, width)), layout.fold_keys(k.to(dtype))
    if triton or (rows > FEW_ROWS and not small_on_a_cpu(q, math.prod(shape) * rows**2)):
        return layout.unfold(_tiled(q, k, groups, tau, exclude_positive, triton)[0])
    with without_autocast(q):
        return layout.unfold(_Direct.apply(q, k, groups, tau, exclude_positive))


def _check(q: Tensor, k: Tensor, tau: float, groups: Tensor | None) -> None:
    check_rows("q", q, k)
    if q.shape[-1] != k.shape[-1]:
        raise InputError(f"q has width {q.shape[-1]} and k has {k.shape[-1]}; they must be equal.")
    if isinstance(tau, Tensor):
        raise InputError("tau is a tensor, but must be a number. To learn it, pass q / tau and 1.")
    if not tau > 0:
        raise InputError(f"tau is {tau}, but must be above 0.")
    if groups is not None:
        check_same_device(q=q, groups=groups)
        if groups.shape != q.shape[-2:-1]:
            raise InputError(
                f"groups has shape {tuple(groups.shape)}, but must be ({q.shape[-2]},), like N."
            )


class _Direct(torch.autograd.Function):
    """The definition, for few logits.

    The logits are (slots, keys, cases, queries), as a softmax over a short last axis is slow.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, groups: Tensor | None, tau: float, exclude_positive: bool
    ) -> Tensor:
        cases, slots, rows, _ = q.shape
        queries, keys = _by_slot(q), k / tau
        logits = keys.bmm(queries.mT).view(slots, rows, cases, rows)
        own = logits.diagonal(dim1=1, dim2=3)
        if groups is not None:
            hidden = groups[:, None] == groups
            hidden.diagonal().copy_(~hidden.all(0) & exclude_positive)
            positive = own.clone()
            logits.masked_fill_(hidden[:, None], -torch.inf)
        elif exclude_positive:
            positive = own.clone()
            if rows > 1:
                own.fill_(-torch.inf)
        log_shares = logits.log_softmax(1)
        ctx.tau = tau
        ctx.save_for_backward(queries, keys, log_shares)
        if exclude_positive:
            return (logits.amax(1) - positive - log_shares.amax(1)).transpose(0, 1).mean(2)
        return -log_shares.diagonal(dim1=1, dim2=3).transpose(0, 1).mean(2)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, log_shares = ctx.saved_tensors
        _, rows, cases, _ = log_shares.shape
        pull = log_shares.exp()
        pull.diagonal(dim1=1, dim2=3).sub_(1)
        pull = pull.mul_(grad.T[:, None, :, None] / rows).flatten(2)
        with without_autocast(keys):
            grad_q = pull.mT.bmm(keys).unflatten(1, (cases, rows)).transpose(0, 1)
            return grad_q, pull.bmm(queries) / ctx.tau, None, None, None


def _chunks(
    q: Tensor, k: Tensor, groups: Tensor | None
) -> Iterator[tuple[tuple[slice, slice], Tensor]]:
    """Pieces of q·kᵀ, −∞ where the key is no negative, each with its place in q.

    Args:
        q: (slots, cases·N, d).
        k: (slots, N, d).
    """
    (slots, queries, _), keys = q.shape, k.shape[1]
    room = CPU_CHUNK if q.is_cpu else GPU_CHUNK
    height = max(1, min(queries, room // keys))
    depth = max(1, room // (height * keys))
    for first in range(0, queries, height):
        own = torch.arange(first, min(first + height, queries), device=q.device)[:, None] % keys
        alike = None if groups is None else groups[own] == groups
        for slot in range(0, slots, depth):
            place = slice(slot, slot + depth), slice(first, first + height)
            scores = q[place] @ k[place[0]].mT
            if alike is None:
                yield place, scores.scatter_(2, own.expand(len(scores), -1, -1), -torch.inf)
            else:
                yield place, scores.masked_fill_(alike, -torch.inf)


def _by_slot(x: Tensor) -> Tensor:
    """(cases, slots, N, width) -> (slots, cases·N, width)."""
    return x.transpose(0, 1).flatten(1, 2)


def _chunked_forward(
    q: Tensor, k: Tensor, groups: Tensor | None, tau: float, exclude_positive: bool
) -> tuple[Tensor, Tensor, Tensor]:
    cases, slots, rows, _ = q.shape
    queries = _by_slot(q)
    top, total = q.new_empty(2, slots, cases * rows, 1)
    mixed = q.new_empty(queries.shape)
    for place, scores in _chunks(queries, k, groups):
        top[place] = scores.amax(-1, keepdim=True).clamp_min_(torch.finfo(q.dtype).min)
        weights = scores.sub_(top[place]).div_(tau).exp_()
        total[place] = weights.sum(-1, keepdim=True)
        mixed[place] = weights @ k[place[0]]
    top, total, mixed = (x.unflatten(1, (cases, rows)).transpose(0, 1) for x in (top, total, mixed))

    alone = total == 0
    excess = (top - (q * k).sum(-1, keepdim=True)) / tau + total.log()
    if exclude_positive:
        loss, slope = excess.masked_fill(alone, 0), (~alone).to(q.dtype)
    else:
        loss, slope = excess.logaddexp(excess.new_zeros(())), excess.sigmoid()
    share = (slope / total).masked_fill_(alone, 0)
    direction = mixed.mul_(share).addcmul_(slope, k, value=-1).contiguous()
    statistics = torch.stack([top, share, slope], 2).squeeze(-1).contiguous()
    return loss.mean((-2, -1)).contiguous(), direction, statistics


def _chunked_backward(
    q: Tensor, k: Tensor, groups: Tensor | None, tau: float, saved: list[Tensor], grad: Tensor
) -> tuple[Tensor, Tensor]:
    direction, statistics = saved
    top, share, slope = statistics[..., None].unbind(2)
    scale = grad[..., None, None] / (q.shape[-2] * tau)
    grad_k = (q * (slope * -scale)).sum(0).contiguous()
    top, pull = _by_slot(top), _by_slot(q * (share * scale))
    for place, scores in _chunks(_by_slot(q), k, groups):
        grad_k[place[0]].baddbmm_(scores.sub_(top[place]).div_(tau).exp_().mT, pull[place])
    return (direction * scale).contiguous(), grad_k


@torch.library.custom_op("klink_fast::info_nce", mutates_args=())
def _tiled(
    q: Tensor, k: Tensor, groups: Tensor | None, tau: float, exclude_positive: bool, triton: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """InfoNCE of q (cases, slots, N, d) and k (slots, N, d).

    Returns:
        The loss, (cases, slots).
        The direction of q's gradient, shaped like q.
        (cases, slots, 3, N): each row's largest negative score; its slope over the sum of its
        negatives' weights; and its slope, the derivative of its loss by u.
    """
    if triton:
        from klink_fast.kernels import info_nce as kernels

        return kernels.forward(q, k, groups, tau, exclude_positive)
    with without_autocast(q):
        return _chunked_forward(q, k, groups, tau, exclude_positive)


@_tiled.register_fake
def _(q: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    cases, slots, rows, _width = q.shape
    dtype = sum_dtype(q.dtype)
    return (
        q.new_empty((cases, slots), dtype=dtype),
        q.new_empty(q.shape),
        q.new_empty((cases, slots, 3, rows), dtype=dtype),
    )


@torch.library.custom_op("klink_fast::info_nce_backward", mutates_args=())
def _tiled_backward(
    q: Tensor,
    k: Tensor,
    groups: Tensor | None,
    tau: float,
    saved: list[Tensor],
    grad: Tensor,
    triton: bool,
) -> tuple[Tensor, Tensor]:
    if triton:
        from klink_fast.kernels import info_nce as kernels

        return kernels.backward(q, k, groups, tau, saved, grad)
    with without_autocast(q):
        return _chunked_backward(q, k, groups, tau, saved, grad)


@_tiled_backward.register_fake
def _(q: Tensor, k: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, k, groups, ctx.tau, _, ctx.triton = inputs
    ctx.save_for_backward(q, k, groups, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    q, k, groups, *saved = ctx.saved_tensors
    return *_tiled_backward(q, k, groups, ctx.tau, saved, grad, ctx.triton), None, None, None, None


_tiled.register_autograd(_backward, setup_context=_save)
