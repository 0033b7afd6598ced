"""One side of a workload, ready to be called."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from klink_fast.bench.rows import Shape


class Setup(NamedTuple):
    """What a workload is built for. Under one seed, every `code` gets the same data and weights.

    Attributes:
        code: whose code runs: "ours", "reference", "flex", "untied" or "bare".
        dtype: of the activations that an op or a layer is given.
        scratch: an empty folder that lasts as long as the call.
    """

    shape: Shape
    code: str
    device: torch.device
    dtype: torch.dtype
    scratch: Path

    @property
    def ours(self) -> bool:
        return self.code in ("ours", "bare")

    def random(self, *size: int) -> Tensor:
        """Normal float32 values."""
        return torch.randn(size, device=self.device)

    def activation(self, values: Tensor) -> Tensor:
        """`values` as a leaf of `dtype`, rounded so that they are the same in every precision."""
        return values.bfloat16().to(self.dtype).requires_grad_()


@dataclass
class Task:
    """A function of tensors, and what a benchmark does with it.

    Attributes:
        function: returns a tuple of tensors. In a "step", the first is the loss.
        flops: the least arithmetic that the forward pass is known to need.
        module: holds the weights, if there are any.
        mode: "gradients" runs the backward pass too, and "step" Adam as well; "inference" has no
            gradients; "served" also copies the input from the host and the output back; and
            "whole" is a call that sees to all that by itself.
        unshared: inputs that the other sides hold in another form, so that their gradients are
            computed but cannot be compared.
    """

    function: Callable[..., tuple[Tensor, ...]]
    inputs: tuple[Tensor, ...]
    flops: float
    module: nn.Module | None = None
    mode: Literal["gradients", "step", "inference", "served", "whole"] = "gradients"
    unshared: tuple[Tensor, ...] = ()

    @property
    def trains(self) -> bool:
        return self.mode in ("gradients", "step")

    def tensors(self) -> list[Tensor]:
        """The inputs, weights and buffers."""
        module = self.module
        return [
            *self.inputs,
            *(() if module is None else module.state_dict(keep_vars=True).values()),
        ]

    def leaves(self) -> list[Tensor]:
        """The tensors that get gradients."""
        return [tensor for tensor in self.tensors() if tensor.requires_grad and self.trains]


#: Called as `workload(setup, **row.options)`.
Workload = Callable[..., Task]


def single(function: Callable[..., Any]) -> Callable[..., tuple[Tensor, ...]]:
    """`function`, with its one output in a tuple."""
    return lambda *inputs: (function(*inputs),)
