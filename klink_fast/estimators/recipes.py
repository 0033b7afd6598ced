"""What `fit` does when it is told nothing, and what the papers did."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any

from klink_fast.errors import InputError
from klink_fast.estimators.preparation import SCALINGS
from klink_fast.reference.patches import even_patch_length
from klink_fast.training import KLINK_PAPER, TODYNET_PAPER, Recipe

RECIPES = ("default", "paper")
# An ensemble may train on so many readings in all: a few minutes of a CPU core.
_ENSEMBLE_READINGS = {"todynet": 6 * 10**6, "fcstgnn": 450 * 10**6}


@dataclass(frozen=True)
class Plan:
    """A training recipe, with the choices that surround it."""

    training: Recipe
    scaling: str = "standard"
    validation_fraction: float = 0.0
    members: int = 1
    backbone_options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.scaling not in SCALINGS:
            raise InputError(f"scaling is {self.scaling!r}, but must be one of {SCALINGS}.")
        fraction = self.validation_fraction
        if not isinstance(fraction, Real) or not 0 <= fraction < 1:
            raise InputError(f"validation_fraction is {fraction!r}, but must be from 0 to below 1.")
        if not isinstance(self.members, Integral) or self.members < 1:
            raise InputError(f"members is {self.members!r}, but must be a whole number from 1.")

    def but(self, changes: Mapping[str, Any]) -> "Plan":
        """This plan with `changes` to its own fields or its recipe's. None changes nothing."""
        changes = {name: value for name, value in changes.items() if value is not None}
        inner = [each.name for each in fields(Recipe)]
        own = {each.name: changes.pop(each.name) for each in fields(self) if each.name in changes}
        if unknown := sorted(changes.keys() - set(inner)):
            raise InputError(f"recipe_options has {unknown[0]!r}, but a recipe has only {inner}.")
        own["backbone_options"] = {**self.backbone_options, **own.get("backbone_options", {})}
        return replace(self, training=replace(self.training, **changes), **own)


def default_plan(backbone: str, shape: tuple[int, int, int], classifies: bool) -> Plan:
    """One recipe for all data sets, chosen on validation splits; see docs/accuracy.md.

    It follows from the data's (cases, sensors, time) alone, and never from the device.
    """
    cases, sensors, length = shape
    # HAGCN's stacked LSTMs need several times the steps of the others.
    slow = backbone == "hagcn"
    effort = {"hagcn": 1600, "todynet": 1500 if classifies else 800}.get(backbone, 800)
    training = Recipe(
        epochs=min(max(math.ceil(effort / math.sqrt(cases)), 4), 200),
        batch_size=min(max(cases // 100, 16), 25 if slow else 100),
        averaging=0.05,
        unaugmented=1 / 3,
    )
    if backbone == "todynet":
        options = _todynet_options(sensors, length)
        training = replace(training, rate=3e-3, weight_decay=0.01)
    else:
        # A quicker start can kill the few ReLUs of FC-STGNN's head.
        options, training = {}, replace(training, rate=2e-3, warmup=0.2, weight_decay=0.1)
    if slow:
        options = {"patch_length": even_patch_length(length, 64)}
    if classifies:
        training = replace(training, label_smoothing=0.1, crop=0.2, shift=0.05, gain=0.1)
    else:
        training = replace(training, noise=0.25)
        if backbone == "fcstgnn":
            options = {"head_slope": 0.1}
    readings = training.epochs * cases * sensors * length // options.get("stride", 1)
    members = min(max(_ENSEMBLE_READINGS.get(backbone, 0) // readings, 1), 3)
    return Plan(training, members=members, backbone_options=options)


def _todynet_options(sensors: int, length: int) -> dict[str, Any]:
    return {
        "widths": [32, 64, 128],
        # The layers see 29 steps, which is too small a part of a long series.
        "stride": math.ceil(length / max(32, 2 * math.sqrt(length))),
        # A few sensors would be pooled into a single node.
        "pool_ratio": 0.2 if sensors >= 8 else 0.0,
        "dropout": 0.1,
    }


def paper_plan(paper: str, continuous: bool) -> Plan:
    """The recipe of the paper "TodyNet" or "KLink", with nothing chosen on test data."""
    if paper == "TodyNet":
        return Plan(TODYNET_PAPER, scaling="none")
    training = replace(KLINK_PAPER, select="loss" if continuous else "accuracy")
    return Plan(training, scaling="minmax" if continuous else "none", validation_fraction=0.2)
