"""FC-STGNN's graph blocks, with no window copied and no sensors x sensors array."""

from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from klink_fast.nn.folding import folding_pays, pool_statistics
from klink_fast.nn.norm import BatchNorm, batch_norm, scale_and_shift, uses_batch_statistics
from klink_fast.ops.backends import sum_dtype
from klink_fast.ops.window_attention import Windowing, window_attention


class GraphLayers(NamedTuple):
    """The parts of a graph block, named as in `reference.fcstgnn.GraphBlock`."""

    query: nn.Linear
    input_norm: BatchNorm
    message: nn.Linear
    output_norm: BatchNorm
    windows: Windowing
    decay: float
    pooling: str


def graph_blocks(v: Tensor, blocks: Sequence[GraphLayers], backend: str = "auto") -> list[Tensor]:
    """(cases, slots, sensors, width) -> each block's (cases, windows, sensors, channels)."""
    if not folding_pays(v):
        return [_attend(block, *_copied_inputs(block, v), backend) for block in blocks]
    training = any(uses_batch_statistics(block.input_norm) for block in blocks)
    by_slot = _slot_statistics(v) if training else None
    return [_attend(block, *_folded_inputs(block, v, by_slot), backend) for block in blocks]


def _slot_statistics(v: Tensor) -> tuple[Tensor, Tensor]:
    """Each slot's mean and variance, (slots, width). `torch.var_mean` is slow on a CPU."""
    v, count = v.to(sum_dtype(v.dtype)), v.shape[0] * v.shape[2]
    mean = v.sum(0).sum(1) / count
    return mean, (v - mean[:, None]).square().sum(0).sum(1) / count


def _folded_inputs(
    block: GraphLayers, v: Tensor, by_slot: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Tensor, Windowing]:
    """Query and value for each slot. A slot counts in the statistics once for each window."""
    windows, weight = block.windows, block.message.weight
    statistics = None
    if by_slot is not None and uses_batch_statistics(block.input_norm):
        means, variances = (windows.copies(each[None]).flatten(0, 2) for each in by_slot)
        statistics = (*pool_statistics(means, variances), len(means) * v.shape[0] * v.shape[2])
    scale, shift = scale_and_shift(block.input_norm, statistics)
    bias = (weight * shift).sum(1)
    value = F.linear(v, (weight * scale).to(weight.dtype), bias.to(weight.dtype))
    return block.query(v), value, windows


def _copied_inputs(block: GraphLayers, v: Tensor) -> tuple[Tensor, Tensor, Windowing]:
    """The same in the fewest kernels, for a small input: the windows are laid end to end."""
    size, _, number = block.windows
    nodes = block.windows.copies(v).flatten(1, 2)
    normalised = batch_norm(block.input_norm, nodes.flatten(0, 2)).view(nodes.shape)
    value = F.linear(normalised, block.message.weight)
    return block.query(nodes), value, Windowing(size, size, number)


def _attend(
    block: GraphLayers, query: Tensor, value: Tensor, windows: Windowing, backend: str
) -> Tensor:
    y = window_attention(query, value, windows, block.decay, backend)
    rows = y.flatten(0, 3) + block.message.bias.to(y.dtype)
    y = F.leaky_relu(batch_norm(block.output_norm, rows)).view(y.shape)
    return y.mean(2) if block.pooling == "mean" else y.max(2).values
