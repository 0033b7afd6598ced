"""Backbones by name, and the ensemble that an estimator predicts with."""

import inspect
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from klink_fast.errors import InputError
from klink_fast.training.cases import checksum

BACKBONES = {
    "fcstgnn": "FCSTGNN",
    "todynet": "TodyNet",
    "hiercorrpool": "HierCorrPool",
    "hagcn": "HAGCN",
}
CUSTOM = "custom"

#: Called as `factory(num_sensors, length, num_outputs, **options)`.
Factory = Callable[..., nn.Module]


def backbone_name(backbone: str | Factory) -> str:
    """A key of `BACKBONES`, or `CUSTOM` for the user's own factory."""
    if isinstance(backbone, nn.Module):
        raise InputError(
            "backbone is a module, but each fit needs a new one. Pass its class, or a function "
            "of (num_sensors, length, num_outputs) that builds it."
        )
    if callable(backbone):
        return CUSTOM
    if not isinstance(backbone, str) or backbone not in BACKBONES:
        raise InputError(
            f"backbone is {backbone!r}, but must be one of {tuple(BACKBONES)} or a function "
            "of (num_sensors, length, num_outputs) that builds a module."
        )
    return backbone


@dataclass(frozen=True, eq=False)
class Architecture:
    """All that it takes to build a backbone."""

    backbone: str | Factory
    sensors: int
    length: int
    outputs: int
    options: dict[str, Any]
    adjacency: Any = None

    def build(self) -> nn.Module:
        """A new backbone, with initial values from torch's global generator."""
        name, options = backbone_name(self.backbone), dict(self.options)
        if isinstance(self.backbone, str):
            factory = getattr(import_module(f"klink_fast.models.{name}"), BACKBONES[name])
            known = _keywords(factory)
            if "adjacency" in options:
                raise InputError("adjacency is an argument of its own, not a backbone option.")
            if unknown := sorted(options.keys() - set(known)):
                raise InputError(f"The {name} backbone has no option {unknown[0]!r}, only {known}.")
            if self.adjacency is not None and "adjacency" not in known:
                raise InputError(f"adjacency needs backbone='todynet'; {name} finds its own graph.")
        else:
            factory = self.backbone
        if self.adjacency is not None:
            options["adjacency"] = self.adjacency
        model = factory(self.sensors, self.length, self.outputs, **options)
        if not isinstance(model, nn.Module):
            raise InputError(f"backbone returned {type(model).__name__}, not a torch module.")
        return model

    def blank(self) -> nn.Module:
        """A new backbone whose values do not matter. No random state moves."""
        with torch.random.fork_rng(devices=[]):
            return self.build()

    def settings(self) -> dict[str, Any]:
        """Every option with its default or inferred value. The backend is not part of a model."""
        model: Any = self.blank()
        name = backbone_name(self.backbone)
        if self.adjacency is not None and "adjacency" not in model.state_dict():
            raise InputError("A backbone that takes adjacency must keep it as a buffer so named.")
        try:
            json.dumps(self.options, default=lambda value: value.tolist())
        except AttributeError:
            raise InputError(
                "backbone_options must be numbers, text or lists, so that they can be saved. "
                "Bind any other to your backbone with functools.partial."
            ) from None
        return {
            "backbone": name,
            "backbone_options": self.options if name == CUSTOM else model.settings,
            "adjacency_checksum": None if self.adjacency is None else checksum([model.adjacency]),
        }


def _keywords(model: Any) -> list[str]:
    """A model may pass its keywords on to the reference that it extends."""
    signatures = [inspect.getfullargspec(each.__init__) for each in model.__mro__]
    return sorted({name for signature in signatures for name in signature.kwonlyargs})


class Ensemble(nn.Module):
    """The mean of its members' class probabilities, or of their scaled regression outputs."""

    def __init__(self, members: Iterable[nn.Module], classifies: bool) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.classifies = classifies

    def forward(self, x: Tensor) -> Tensor:
        """(cases, sensors, time) -> (cases, classes), or (cases,) for regression."""
        outputs = [member(x).float() for member in self.members]
        outputs = [out.softmax(-1) if self.classifies else out.flatten() for out in outputs]
        return outputs[0] if len(outputs) == 1 else torch.stack(outputs).mean(0)

    def embed(self, x: Tensor) -> Tensor:
        """The members' features side by side: (cases, members · width)."""
        return torch.cat([_embed(member, x) for member in self.members], 1)


def _embed(backbone: Any, x: Tensor) -> Tensor:
    if hasattr(backbone, "embed"):
        return backbone.embed(x)
    if not hasattr(backbone, "forward_with_features"):
        raise InputError(f"transform needs {type(backbone).__name__} to have a method embed(x).")
    return backbone.forward_with_features(x)[1].mean(1).flatten(1)
