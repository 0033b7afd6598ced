"""What the patch-based backbones share: their checks, their patches and their encoders' block."""

import math
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn

from klink_fast.errors import InputError


def check_sizes(**sizes: Any) -> None:
    """Refuse, by name, a size that is not a positive whole number."""
    for name, size in sizes.items():
        if not isinstance(size, Integral) or int(size) < 1:
            raise InputError(f"{name} is {size!r}, but must be a positive whole number.")


def check_fractions(**fractions: Any) -> None:
    """Refuse, by name, a rate that is not a number from 0 to 1."""
    for name, fraction in fractions.items():
        if not isinstance(fraction, Real) or not 0 <= float(fraction) <= 1:
            raise InputError(f"{name} is {fraction!r}, but must be a number from 0 to 1.")


def check_counts(name: str, counts: Any) -> None:
    """Refuse anything but a list of one or more positive whole numbers."""
    if not isinstance(counts, Sequence) or not counts:
        raise InputError(f"{name} is {counts!r}, but must list one or more numbers of nodes.")
    for count in counts:
        check_sizes(**{f"An entry of {name}": count})


def check_choice(name: str, given: str, choices: tuple[str, ...]) -> None:
    """Refuse a value that is not among `choices`."""
    if given not in choices:
        raise InputError(f"{name} is {given!r}, but must be {' or '.join(map(repr, choices))}.")


def even_patch_length(length: int, longest: int) -> int:
    """That of the fewest patches within `longest`; or of eight, if more would be needed."""
    return math.ceil(length / min(math.ceil(length / longest), 8))


def cut_into_patches(x: Tensor, sensors: int, length: int, patch_length: int) -> Tensor:
    """(cases, sensors, time) -> (cases, slots, sensors, patch length).

    The last patch ends on the last reading; the first is filled up with copies of the first.
    """
    if x.shape[1:] != (sensors, length):
        raise InputError(
            f"x has shape {tuple(x.shape)}, but this model was built for "
            f"(cases, {sensors} sensors, {length} time steps)."
        )
    if missing := -length % patch_length:
        x = torch.cat([x[..., :1].expand(-1, -1, missing), x], -1)
    return x.unflatten(-1, (-1, patch_length)).transpose(1, 2)


def convolution_block(
    inputs: int,
    outputs: int,
    kernel_size: int,
    padding: int,
    pooled: bool,
    dropout: float | None = None,
) -> nn.Sequential:
    """Convolution, BatchNorm and ReLU; then the larger of each two steps, and dropout, if asked."""
    convolution = nn.Conv1d(inputs, outputs, kernel_size, padding=padding, bias=False)
    block = nn.Sequential(convolution, nn.BatchNorm1d(outputs), nn.ReLU())
    if pooled:
        block.append(nn.MaxPool1d(2, stride=2, padding=1))
    if dropout is not None:
        block.append(nn.Dropout(dropout))
    return block


def is_pooled(block: nn.Sequential) -> bool:
    """Whether a `convolution_block` halves the length."""
    return any(isinstance(layer, nn.MaxPool1d) for layer in block)


def encoded_length(blocks: Iterable[Any], length: int) -> int:
    """The steps that are left of `length` after some `convolution_block`s."""
    steps = length
    for block in blocks:
        kernel_size, padding = block[0].kernel_size[0], block[0].padding[0]
        steps += 2 * padding - kernel_size + 1
        if steps < 1:
            raise InputError(
                f"A kernel of size {kernel_size} leaves nothing of a patch of length {length}; "
                "use a smaller kernel or longer patches."
            )
        if is_pooled(block):
            steps = steps // 2 + 1
    return steps
