"""FC-STGNN's patch encoder: very many short series with few channels, kept channels last."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from klink_fast.nn.folding import fold_following_norm, folding_pays, moments
from klink_fast.nn.norm import BatchNorm, batch_norm, uses_batch_statistics
from klink_fast.ops.backends import compute_dtype, use_triton
from klink_fast.ops.patch_encoder import kernels_fit, patch_moments, patch_projection
from klink_fast.reference.patches import is_pooled

#: A convolution is done as one dense matrix product if that matrix has at most so many entries.
DENSE_ENTRIES = 2**16
#: From so many values on, a pass over them costs more than the extra calls that would save it.
LARGE_VALUES = 2**17


def encode_patches(
    patches: Tensor,
    blocks: Sequence[Any],
    projection: nn.Linear,
    norm: BatchNorm,
    backend: str = "auto",
) -> Tensor:
    """(patches, patch length) -> (patches, width).

    Args:
        blocks: each a `reference.patches.convolution_block`.
        projection: takes the last block's output, flattened channel by channel.
        norm: follows the projection.
    """
    pays = folding_pays(patches)
    if _can_fuse(patches, blocks, projection) and use_triton(backend, patches, pays=pays):
        return batch_norm(norm, _fused(patches, blocks[0], blocks[1], projection))
    x = patches[..., None]
    for block in blocks:
        x = _run_block(block, x)
    weight = projection.weight.unflatten(1, (x.shape[2], x.shape[1])).mT.flatten(1)
    return batch_norm(norm, F.linear(x.flatten(1), weight, projection.bias))


def largest_activation(readings: int, blocks: Any) -> int:
    """About how many values the blocks hold at once, for so many readings."""
    return 2 * readings * next(iter(blocks))[0].out_channels


def _can_fuse(patches: Tensor, blocks: Sequence[Any], projection: nn.Linear) -> bool:
    if len(blocks) != 2 or any(is_pooled(block) for block in blocks) or patches.requires_grad:
        return False
    dropout, (channels, inputs, taps) = blocks[0][-1], blocks[1][0].weight.shape
    fits = kernels_fit(patches.shape[1] + 1, inputs * taps, channels, projection.out_features)
    return fits and not (dropout.training and dropout.p > 0)


def _fused(patches: Tensor, opening: Any, closing: Any, projection: nn.Linear) -> Tensor:
    """Both blocks and the projection, restated as `ops.patch_encoder` takes them."""
    count, length = patches.shape
    (channels, width, taps), padding = closing[0].weight.shape, closing[0].padding[0]
    matrix = _as_matrix(opening[0].weight, length, opening[0].padding[0])
    matrix, bias = _fold(patches, matrix, opening[1])
    by_step = torch.cat([matrix, bias[:, None]], 1).unflatten(0, (-1, width))
    first = F.pad(by_step, (0, 0, 0, 0, padding, padding)).unfold(0, taps, 1)
    first = first.transpose(1, 2).flatten(2)
    x = F.pad(patches.to(compute_dtype(patches)), (0, 1), value=1.0)

    inputs = None
    if uses_batch_statistics(closing[1]):
        mean, square = patch_moments(x, first)
        inputs = (mean, square - mean[:, None] * mean, count * len(first))
    second, bias = fold_following_norm(closing[0].weight.flatten(1), closing[1], inputs)
    third = projection.weight.unflatten(1, (channels, -1)).permute(2, 1, 0)
    return patch_projection(x, first, second.T, bias, third) + projection.bias.to(x.dtype)


def _run_block(block: Any, x: Tensor) -> Tensor:
    """A `reference.patches.convolution_block` on (series, steps, channels)."""
    weight, padding, norm = block[0].weight, block[0].padding[0], block[1]
    (count, steps, _), (outputs, inputs, taps) = x.shape, weight.shape
    new_steps = steps + 2 * padding - taps + 1
    if steps * inputs * new_steps * outputs <= DENSE_ENTRIES:
        y = _normalised_product(x.flatten(1), _as_matrix(weight, steps, padding), norm)
    elif inputs == 1:
        rows = F.pad(x[..., 0], (padding, padding)).unfold(1, taps, 1).flatten(0, 1)
        y = _normalised_product(rows, weight[:, 0], norm)
    else:
        y = _normalised_convolution(x, weight, padding, norm)
    if is_pooled(block):
        # Pooling commutes with ReLU, and leaves it half the work.
        y = _rectified_pairs(y.view(count, new_steps, outputs))
    else:
        y = y.relu_().view(count, new_steps, outputs)
    return block[-1](y) if isinstance(block[-1], nn.Dropout) else y


def _is_large(x: Tensor) -> bool:
    # A compiler saves such passes by itself, and an export must not ask how many cases there are.
    return not torch.compiler.is_compiling() and x.numel() >= LARGE_VALUES and folding_pays(x)


def _normalised_convolution(x: Tensor, weight: Tensor, padding: int, norm: BatchNorm) -> Tensor:
    if uses_batch_statistics(norm) or not _is_large(x):
        return batch_norm(norm, _convolve(x, weight, None, padding))
    folded, bias = fold_following_norm(weight.flatten(1), norm, None)
    return _convolve(x, folded.view_as(weight), bias, padding)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    """The steps run along an image's rows. Down its columns, oneDNN takes twice as long."""
    y = F.conv2d(x[:, None].permute(0, 3, 1, 2), weight[:, :, None], bias, padding=(0, padding))
    return y.permute(0, 2, 3, 1).flatten(0, 2)


def _rectified_pairs(y: Tensor) -> Tensor:
    """ReLU of the larger of each two steps of (series, steps, channels); the first stands alone."""
    if y.requires_grad or not _is_large(y):
        image = y[:, None].permute(0, 3, 1, 2)
        return F.max_pool2d(image, (1, 2), padding=(0, 1)).relu().permute(0, 2, 3, 1).squeeze(1)
    # max_pool2d would also write, in eight bytes each, where the larger ones were.
    count, steps, channels = y.shape
    out = y.new_zeros(count, steps // 2 + 1, channels)
    out[:, : (steps + 1) // 2].clamp_min_(y[:, ::2])
    out[:, 1:].clamp_min_(y[:, 1::2])
    return out


def _as_matrix(weight: Tensor, steps: int, padding: int) -> Tensor:
    """A convolution's (outputs, inputs, taps) as (new steps·outputs, steps·inputs)."""
    margin = steps - 1 + padding - (weight.shape[2] - 1)
    # Each output step sees the same filter, moved along by one.
    rows = F.pad(weight, (margin, margin)).unfold(2, steps, 1).flip(2)
    return rows.permute(2, 0, 3, 1).flatten(2).flatten(0, 1)


def _normalised_product(rows: Tensor, weight: Tensor, norm: BatchNorm) -> Tensor:
    """`norm` of rows·weightᵀ. Its statistics follow from the covariance of narrow rows."""
    if not folding_pays(rows) or rows.shape[1] > 2 * len(weight):
        return batch_norm(norm, F.linear(rows, weight).view(-1, norm.num_features))
    return F.linear(rows, *_fold(rows, weight, norm))


def _fold(rows: Tensor, weight: Tensor, norm: BatchNorm) -> tuple[Tensor, Tensor]:
    inputs = (*moments(rows), len(rows)) if uses_batch_statistics(norm) else None
    return fold_following_norm(weight, norm, inputs)
