"""Random changes to a training batch, made on its device."""

import torch
from torch import Tensor

from klink_fast.training.recipe import Recipe

_GOLDEN_RATIO = (1 + 5**0.5) / 2


def augment_step(x: Tensor, recipe: Recipe, step: Tensor) -> Tensor:
    """`augment`, or `x` itself at the recipe's share of the steps. `step` is on the device.

    Cropping lowers every frequency and noise raises every spread, so a network that meets no case
    as it really is misjudges them all. Whole batches are spared, and the same ones in every
    process, so that BatchNorm too sees what it will see in prediction.
    """
    # A CUDA graph cannot branch on the step, so a spared batch is augmented too.
    changed = augment(x, recipe)
    if changed is x or not recipe.unaugmented:
        return changed
    # These fractions spread evenly, and have no period that an epoch's length could match.
    return torch.where((step.double() * _GOLDEN_RATIO).frac() < recipe.unaugmented, x, changed)


def augment(x: Tensor, recipe: Recipe) -> Tensor:
    """`x`, (cases, sensors, time), with the recipe's augmentations drawn anew for each case."""
    if recipe.shift or recipe.crop:
        x = _resample(x, recipe.shift, recipe.crop)
    per_sensor = (*x.shape[:2], 1)
    if recipe.gain:
        x = x * x.new_empty(per_sensor).normal_(1, recipe.gain)
    if recipe.noise:
        x = x.add(torch.randn_like(x), alpha=recipe.noise)
    if recipe.sensor_dropout:
        x = x * x.new_empty(per_sensor).bernoulli_(1 - recipe.sensor_dropout)
    return x


def _resample(x: Tensor, shift: float, crop: float) -> Tensor:
    """Read each case on a random grid of times. Past either end, the end's reading repeats."""
    cases, _, length = x.shape
    last = length - 1
    size, place, move = torch.rand(3, cases, 1, 1, device=x.device)
    cut = crop * size
    # Whole steps, so that a shift alone does not blur the readings.
    start = place * cut * last + ((2 * move - 1) * shift * length).round()
    times = (start + (1 - cut) * torch.arange(length, device=x.device)).clamp(0, last)
    before = times.long()
    after = (before + 1).clamp(max=last)
    readings = x.gather(2, before.expand_as(x)), x.gather(2, after.expand_as(x))
    return torch.lerp(*readings, (times - before).to(x.dtype))
