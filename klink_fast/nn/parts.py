"""Inference a few cases at a time, which bounds its memory and keeps a CPU near its cache."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from klink_fast.nn.norm import BatchNorm, uses_batch_statistics

#: A stage of a network. Each takes what the one before it gives, which can then be freed.
Step = Callable[[Any], Any]

# A part's largest activation. A GPU's kernels still run for many waves on so much.
PART_BYTES = {"cpu": 2**24, "cuda": 2**28}


def is_watched(module: nn.Module) -> bool:
    """Whether a hook would see the parts, and might take the last for the whole batch."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_separable(model: nn.Module) -> bool:
    """Whether `model` treats each case alone, and nothing could tell parts from the whole."""
    return not any(
        (uses_batch_statistics(each) if isinstance(each, BatchNorm) else each.training)
        or is_watched(each)
        for each in model.modules()
    )


def _count(x: Tensor, values: int) -> int:
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return 1
    cases = PART_BYTES["cpu" if x.is_cpu else "cuda"] // (values * x.element_size())
    return math.ceil(len(x) / max(cases, 1))


def in_parts(
    steps: Sequence[Step], x: Tensor, values: int, separable: Callable[[], bool]
) -> Tensor:
    """The steps in turn on x, (cases, ...).

    Args:
        values: about how many there are in a case's largest activation.
        separable: whether the steps treat each case alone. It is asked only of a large batch.
    """
    count, outputs = _count(x, values), []
    for part in x.tensor_split(count) if count > 1 and separable() else [x]:
        for step in steps:
            part = step(part)
        outputs.append(part)
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
