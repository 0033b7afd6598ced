"""Convolutions in time over the channels or the nodes of (cases, slots, time, channels, nodes).

With many nodes, they are the contiguous axis, padded to a multiple of 16, and cuDNN mixes them.
With few, padding would multiply the work, so the channels are contiguous and our kernel mixes both.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from klink_fast.ops.layout import contiguous, empty_slots
from klink_fast.ops.seams import gather_seams


class Route(NamedTuple):
    """How a model's tensors are computed and laid out."""

    triton: bool
    nodes_last: bool

    def padded(self, nodes: int) -> int:
        """The size of an axis that holds `nodes`."""
        return -(-nodes // 16) * 16 if self.triton and self.nodes_last else nodes


def convolution_precision() -> str:
    """The kernels' `precision` under torch's TF32 switch for convolutions."""
    switch = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    return "tf32" if switch == "tf32" else "ieee"


def _output(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seams: Tensor | None,
    seam_bias: Tensor | None,
    padding: list[int],
    mixed_last: bool,
    rectify: bool,
) -> Tensor:
    cases, slots, length, _, inner = x.shape
    _, rows, taps, _ = weight.shape
    steps = length + sum(padding) if seams is None else length + seams.shape[2]
    return empty_slots(x, [cases, slots, steps - taps + 1, rows, inner], mixed_last)


def _split_seams(seam: int) -> tuple[int, int]:
    """How many of a seam's steps end one slot, and how many begin the next."""
    return seam - seam // 2, seam // 2


@torch.library.custom_op("klink_fast::slot_convolution", mutates_args=())
def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seams: Tensor | None,
    seam_bias: Tensor | None,
    padding: list[int],
    mixed_last: bool,
    rectify: bool,
) -> Tensor:
    from klink_fast.kernels.convolution import Window, convolve
    from klink_fast.kernels.seams import scatter

    out = interior = _output(x, weight, bias, seams, seam_bias, padding, mixed_last, rectify)
    if seams is not None:
        tail, head = _split_seams(seams.shape[2])
        scatter(out, seams, tail, seam_bias, rectify)
        interior = out[:, :, head:-tail]
    if bias is not None and mixed_last:
        bias = bias.mT.contiguous().mT  # Laid out as the output is, so that it loads in vectors.
    convolve(interior, x, weight, Window(-padding[0]), convolution_precision(), bias, rectify)
    return out


@torch.library.custom_op("klink_fast::slot_correlation", mutates_args=())
def _correlate(grad: Tensor, x: Tensor, taps: int, before: int) -> Tensor:
    from klink_fast.kernels.convolution import Window, correlate

    return correlate(grad, x, taps, Window(-before), convolution_precision()).to(x.dtype)


@_correlate.register_fake
def _(grad: Tensor, x: Tensor, taps: int, before: int) -> Tensor:
    return x.new_empty(x.shape[1], grad.shape[3], taps, x.shape[3])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, seams, _, ctx.padding, ctx.mixed_last, rectify = inputs
    ctx.seam = 0 if seams is None else seams.shape[2]
    ctx.save_for_backward(x, weight, output if rectify else None)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, rectified = ctx.saved_tensors
    if rectified is not None:
        grad = grad * (rectified > 0)
    grad_x = grad_weight = grad_bias = grad_seams = grad_seam_bias = None
    if ctx.seam:
        tail, head = _split_seams(ctx.seam)
        grad_seams = gather_seams(grad, tail, head)
        if ctx.needs_input_grad[4]:
            grad_seam_bias = grad_seams.sum(0, dtype=torch.float32)
        grad = grad[:, :, head:-tail]
    taps = weight.shape[2]
    if ctx.needs_input_grad[0]:
        mirrored = weight.flip(2).transpose(1, 3)
        padding = [taps - 1 - zeros for zeros in ctx.padding]
        grad_x = _convolve(grad, mirrored, None, None, None, padding, ctx.mixed_last, False)
    if ctx.needs_input_grad[1]:
        grad_weight = _correlate(grad, x, taps, ctx.padding[0])
    if ctx.needs_input_grad[2]:
        grad_bias = grad.sum((0, 2), dtype=torch.float32)
    return grad_x, grad_weight, grad_bias, grad_seams, grad_seam_bias, None, None, None


_convolve.register_fake(_output)
_convolve.register_autograd(_backward, setup_context=_remember)


def mix_last_axis(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, padding: tuple[int, int] = (0, 0)
) -> Tensor:
    """(cases, time, ·, in) as a channels-last image, which oneDNN and cuDNN convolve fastest."""
    before, after = padding
    if after > before:
        x = F.pad(x, (0, 0, 0, 0, 0, after - before))
    image = contiguous(x).permute(0, 3, 1, 2)
    filters = weight.contiguous()[:, :, None].permute(0, 3, 1, 2)
    return F.conv2d(image, filters, bias, padding=(before, 0)).permute(0, 2, 3, 1)


def convolve_channels(
    x: Tensor,
    weight: Tensor,
    route: Route,
    bias: Tensor | None = None,
    seams: Tensor | None = None,
    seam_bias: Tensor | None = None,
    rectify: bool = False,
) -> Tensor:
    """Each slot's own convolution of the channels, with no padding.

    Args:
        x: (cases, slots, time, in, nodes).
        weight: (slots, out, taps, in), in the dtype of x.
        route: the backend and the layout.
        bias: (slots, out, nodes).
        seams: (cases, slots + 1, taps − 1, out, nodes), the steps around each slot's ends, between
            which the result is set.
        seam_bias: (slots + 1, taps − 1, out, nodes), which the seams have yet to get.
        rectify: apply ReLU to it all.

    Returns:
        (cases, slots, time − taps + 1, out, nodes); with seams, `time` steps.
    """
    if route.triton:
        return _convolve(x, weight, bias, seams, seam_bias, [0, 0], not route.nodes_last, rectify)
    pieces = [mix_last_axis(*slot) for slot in zip(x.mT.unbind(1), weight, strict=True)]
    if bias is not None:
        fields = bias.to(x.dtype).mT.contiguous()
        pieces = [piece + field for piece, field in zip(pieces, fields, strict=True)]
    if seams is not None:
        tail, _ = _split_seams(seams.shape[2])
        seams = seams if seam_bias is None else seams + seam_bias.to(seams.dtype)
        first, *between, last = contiguous(seams.mT).unbind(1)
        joints = [*between, last[:, :tail]]
        pairs = zip(pieces, joints, strict=True)
        pieces = [first[:, tail:], *(piece for pair in pairs for piece in pair)]
    out = torch.cat(pieces, 1)
    return (out.relu_() if rectify else out).unflatten(1, (x.shape[1], -1)).mT


def convolve_nodes(
    x: Tensor,
    taps: Tensor,
    route: Route,
    bias: Tensor | None = None,
    padding: tuple[int, int] = (0, 0),
) -> Tensor:
    """The pooling convolution, which all slots and channels share.

    Args:
        x: (cases, slots, time, channels, nodes).
        taps: (clusters, taps, nodes), contiguous, in the dtype of x.
        route: the backend and the layout.
        bias: (clusters,).
        padding: the zeros before and after each slot.

    Returns:
        (cases, slots, time + padding − taps + 1, channels, clusters).
    """
    series = x.flatten(0, 1)
    if route.triton and not route.nodes_last:
        field = None if bias is None else bias[None, :, None].expand(1, -1, x.shape[3])
        swapped = series[:, None].mT
        out = _convolve(swapped, taps[None], field, None, None, list(padding), False, False)
        return out.squeeze(1).mT.unflatten(0, x.shape[:2])
    bias = None if bias is None else bias.to(x.dtype)
    return mix_last_axis(series, taps, bias, padding).unflatten(0, x.shape[:2])
