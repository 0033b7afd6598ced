"""Adam on PyTorch's fused kernel, with all of its state in tensors that exist from the start.

`torch.optim.Adam(fused=True)` gives the same weights. It imports the compiler on first use, which
takes longer than many whole runs, and makes its state at the first step, after a checkpoint would
have to be loaded.
"""

from collections import defaultdict

import torch
from torch import Tensor, nn

from klink_fast.training.recipe import Recipe


def _spared_from_decay(model: nn.Module) -> set[int]:
    return {
        id(module.get_parameter(name))
        for module in model.modules()
        if hasattr(module, "no_weight_decay")
        for name in module.no_weight_decay()  # type: ignore[operator]
    }


class Adam:
    """Updates the parameters of `model` that have gradients, at the rate held in `self.rate`."""

    def __init__(self, model: nn.Module, recipe: Recipe, device: torch.device) -> None:
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.rate = torch.zeros((), dtype=torch.float32, device=device)
        self.steps = torch.zeros_like(self.rate)
        self._means = {name: torch.zeros_like(p) for name, p in self.parameters.items()}
        self._squares = {name: torch.zeros_like(p) for name, p in self.parameters.items()}
        self._kernel = torch._fused_adamw_ if recipe.decoupled else torch._fused_adam_
        self._groups: dict[tuple[float, torch.dtype], list[str]] = defaultdict(list)
        spared = _spared_from_decay(model)
        for name, p in self.parameters.items():
            self._groups[0.0 if id(p) in spared else recipe.weight_decay, p.dtype].append(name)

    def state(self) -> dict[str, Tensor]:
        return {
            "steps": self.steps,
            **{f"mean/{name}": tensor for name, tensor in self._means.items()},
            **{f"square/{name}": tensor for name, tensor in self._squares.items()},
        }

    def take_gradients(self) -> dict[str, Tensor]:
        """The gradients by name, which the parameters then no longer hold."""
        gradients = {name: p.grad for name, p in self.parameters.items() if p.grad is not None}
        for p in self.parameters.values():
            p.grad = None
        return gradients

    @torch.no_grad()
    def step(self, gradients: dict[str, Tensor]) -> None:
        self.steps.add_(1)
        for (decay, _), group in self._groups.items():
            if names := [name for name in group if name in gradients]:
                self._kernel(
                    [self.parameters[name] for name in names],
                    [gradients[name] for name in names],
                    [self._means[name] for name in names],
                    [self._squares[name] for name in names],
                    [],
                    [self.steps] * len(names),
                    lr=self.rate,
                    beta1=0.9,
                    beta2=0.999,
                    weight_decay=decay,
                    eps=1e-8,
                    amsgrad=False,
                    maximize=False,
                )
