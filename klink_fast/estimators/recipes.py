"""What `fit` does when it is told nothing, and what the papers did."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any

from klink_fast.errors import InputError
from klink_fast.estimators.preparation import SCALINGS
from klink_fast.training import KLINK_PAPER, TODYNET_PAPER, Recipe

RECIPES = ("default", "paper")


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


def default_plan(backbone: str, cases: int) -> Plan:
    """One recipe for all data sets. A larger set gets larger batches and fewer epochs."""
    training = Recipe(
        epochs=min(max(math.ceil(800 / math.sqrt(cases)), 4), 200),
        batch_size=min(max(cases // 100, 16), 100),
        rate=1e-3,
        schedule="cosine",
    )
    return Plan(training, backbone_options={"dropout": 0.1} if backbone == "todynet" else {})


def paper_plan(paper: str, continuous: bool) -> Plan:
    """The recipe of the paper "TodyNet" or "KLink", with nothing chosen on test data."""
    if paper == "TodyNet":
        return Plan(TODYNET_PAPER, scaling="none")
    training = replace(KLINK_PAPER, select="loss" if continuous else "accuracy")
    return Plan(training, scaling="minmax" if continuous else "none", validation_fraction=0.2)
