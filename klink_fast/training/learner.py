"""One training step. The same function runs eagerly and is captured in a CUDA graph."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from klink_fast.errors import InputError
from klink_fast.ops.backends import sum_dtype
from klink_fast.training import processes
from klink_fast.training.adam import Adam
from klink_fast.training.augment import augment_step
from klink_fast.training.cases import Feed
from klink_fast.training.recipe import Recipe

# With fewer readings in a batch, launches are the cost, and autocast's casts only add to them.
_BFLOAT16_PAYS_FROM = 2**18


def input_dtype(model: nn.Module) -> torch.dtype:
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)


def task_loss(prediction: Tensor, y: Tensor, classes: int, smoothing: float = 0.0) -> Tensor:
    """Cross-entropy against `classes` classes, or, with none, the mean squared error."""
    prediction = prediction.reshape(len(y), -1).to(sum_dtype(prediction.dtype))
    outputs = prediction.shape[1]
    if classes > outputs:
        raise InputError(
            f"y holds the class index {classes - 1}, but the model has {outputs} outputs. "
            "Number the classes from 0, or give y a float dtype for regression."
        )
    if classes:
        return F.cross_entropy(prediction, y, label_smoothing=smoothing)
    if y.shape[1] != outputs:
        raise InputError(
            f"y has {y.shape[1]} continuous targets a case, but the model has {outputs} outputs. "
            "Give y an integer dtype if it holds classes."
        )
    return F.mse_loss(prediction, y.to(prediction.dtype))


def _uses_bfloat16(recipe: Recipe, feed: Feed, dtype: torch.dtype) -> bool:
    if recipe.precision != "auto":
        return recipe.precision == "bfloat16"
    cases, sensors, length = feed.cases.shape
    readings = min(cases, recipe.batch_size) * sensors * length // processes.place()[1]
    return (
        feed.device.type == "cuda"
        and dtype == torch.float32
        # Three digits are plenty for logits, but a continuous target may need more.
        and feed.cases.classes > 0
        and readings >= _BFLOAT16_PAYS_FROM
        and torch.cuda.get_device_capability(feed.device)[0] >= 8
    )


class Learner:
    """A model, its optimiser and the moving average of its weights."""

    def __init__(self, model: nn.Module, recipe: Recipe, feed: Feed) -> None:
        self.model, self.recipe, self.feed = model.train(), recipe, feed
        if hasattr(model, "forward_with_loss") and feed.cases.label_index is None:
            raise InputError("A KLink needs Cases(x, y, label_index=...) to train on.")
        self.adam = Adam(model, recipe, feed.device)
        self.adam.take_gradients()
        averaged = self.adam.parameters if recipe.averaging else {}
        self.average = {name: p.detach().clone() for name, p in averaged.items()}
        self._dtype = input_dtype(model)
        self._bfloat16 = _uses_bfloat16(recipe, feed, self._dtype)
        self._processes = processes.place()[1]

    def state(self) -> dict[str, Tensor]:
        """Every tensor that a step changes, not copied."""
        parts = {
            "model": self.model.state_dict(),
            "adam": self.adam.state(),
            "average": self.average,
        }
        return {f"{part}/{k}": v for part, tensors in parts.items() for k, v in tensors.items()}

    def step(self, cases: int, *fetched: Tensor | None) -> Tensor:
        """Learn from this process's share of a batch of `cases`.

        Returns:
            (3,): the batch's mean task loss, added loss and accuracy.
        """
        x, y, label_index = self.feed.open(*fetched)
        assert y is not None
        x = augment_step(x.to(self._dtype), self.recipe, self.adam.steps)
        # Autocast's cache of cast weights would outlive a capture.
        autocast = torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False)
        with autocast if self._bfloat16 else nullcontext():
            prediction, added = self._forward(x, label_index)
        classes = self.feed.cases.classes
        task = task_loss(prediction, y, classes, self.recipe.label_smoothing)
        loss = task if added is None else task + added
        share = len(x) / cases
        (loss if share == 1 else loss * share).backward()
        with torch.no_grad():
            figures = task.new_zeros(3)
            figures[0] = task
            if added is not None:
                figures[1] = added
            if classes:
                figures[2] = (prediction.argmax(1) == y).mean(dtype=figures.dtype)
            gradients = self.adam.take_gradients()
            if self._processes > 1:
                processes.sum_in_place([*gradients.values(), figures.mul_(share)])
            if self.recipe.clip:
                _clip(list(gradients.values()), self.recipe.clip)
        self.adam.step(gradients)
        return figures

    def _forward(self, x: Tensor, label_index: Tensor | None) -> tuple[Tensor, Tensor | None]:
        model: Any = self.model
        if hasattr(model, "forward_with_loss"):
            return model.forward_with_loss(x, label_index)
        if hasattr(model, "forward_with_penalty"):
            prediction, _, penalty = model.forward_with_penalty(x)
            return prediction, penalty
        return model(x), None

    @torch.no_grad()
    def update_average(self, steps: int) -> None:
        """After step `steps`, from 1. The window grows with the run, however long that may be."""
        if self.average:
            weight = min(1.0, 1 / (self.recipe.averaging * steps))
            current: list[Tensor] = list(self.adam.parameters.values())
            torch._foreach_lerp_(list(self.average.values()), current, weight)


def _clip(gradients: list[Tensor], limit: float) -> None:
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    torch._foreach_mul_(gradients, (limit / (norm + 1e-6)).clamp(max=1))
