"""What the two losses share: their checks, and one layout for any broadcast leading axes."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from klink_fast.errors import InputError
from klink_fast.ops.backends import check_same_device

# Up to this many rows an N × N array is about the size of the input, and the cheapest way.
FEW_ROWS = 64
# Up to so many scores in all, a CPU is quicker to keep them than to compute them twice in pieces.
CPU_WHOLE = 2**21


def small_on_a_cpu(x: Tensor, scores: int) -> bool:
    """Whether so many scores from `x` are best held at once, however many rows they have."""
    return x.is_cpu and scores <= CPU_WHOLE


def check_rows(name: str, x: Tensor, k: Tensor) -> None:
    """Refuse `x` and `k` unless they are (..., N, width) floats with the same N."""
    if min(x.ndim, k.ndim) < 2 or x.shape[-2] != k.shape[-2] or 0 in (*x.shape[-2:], k.shape[-1]):
        raise InputError(
            f"{name} has shape {tuple(x.shape)} and k has shape {tuple(k.shape)}, but both must be "
            "(..., N, width) with the same N, and neither N nor a width may be 0."
        )
    if not (x.is_floating_point() and k.is_floating_point()):
        raise InputError(f"{name} is {x.dtype} and k is {k.dtype}, but both must be floats.")
    if x.device != k.device:
        check_same_device(**{name: x, "k": k})


def leading_shape(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The broadcast of the arguments' leading axes."""
    rank = max([len(shape) for shape in shapes.values()])
    result = [1] * rank
    for shape in shapes.values():
        for axis, size in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and size != result[axis]:
                given = ", ".join([f"{name} has {tuple(axes)}" for name, axes in shapes.items()])
                raise InputError(f"The leading axes must broadcast, but {given}.")
    return tuple(result)


def without_autocast(like: Tensor) -> AbstractContextManager:
    """A context in which products on `like`'s device keep their arguments' dtype."""
    if like.is_meta or not torch.is_autocast_enabled(like.device.type):
        return nullcontext()
    return torch.autocast(like.device.type, enabled=False)


class Layout(NamedTuple):
    """Leading axes as two: the cases, which share their keys, and the slots, which do not."""

    shape: tuple[int, ...]
    order: list[int]
    cases: int
    slots: int

    def fold(self, x: Tensor, tail: tuple[int, ...] = ()) -> Tensor:
        """(..., *tail) -> (cases, slots, *tail); a view in the usual case."""
        if x.shape == (self.cases, self.slots, *tail) and self.order == [0, 1]:
            return x
        rest = range(len(self.shape), len(self.shape) + len(tail))
        x = x.expand((*self.shape, *tail)).permute((*self.order, *rest))
        return x.reshape(self.cases, self.slots, *tail)

    def fold_keys(self, k: Tensor) -> Tensor:
        """(..., N, width) -> (slots, N, width)."""
        return k if k.ndim == 3 else k.reshape(self.slots, *k.shape[-2:])

    def unfold(self, loss: Tensor) -> Tensor:
        """(cases, slots) -> (...)."""
        if loss.shape == self.shape and self.order == [0, 1]:
            return loss
        inverse = [self.order.index(axis) for axis in range(len(self.order))]
        return loss.reshape([self.shape[axis] for axis in self.order]).permute(inverse)


def layout_for(shape: tuple[int, ...], k: Tensor) -> Layout:
    """The layout of the leading `shape` in which the keys `k` are never expanded."""
    sizes = (1,) * (len(shape) + 2 - k.ndim) + tuple(k.shape[:-2])
    shared = [axis for axis, size in enumerate(sizes) if size == 1]
    own = [axis for axis, size in enumerate(sizes) if size != 1]
    return Layout(
        shape, shared + own, math.prod([shape[axis] for axis in shared]), math.prod(sizes)
    )
