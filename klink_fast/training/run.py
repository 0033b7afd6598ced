"""What `fit` takes and what it gives back."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import nn

from klink_fast.errors import InputError, KLinkError
from klink_fast.training.cases import Cases
from klink_fast.training.recipe import Recipe


@dataclass(frozen=True)
class Run:
    """One model to train, with all that decides its weights.

    Attributes:
        build: makes a new model, a backbone or a `KLink`. It is called under the run's seed.
        train: the cases to learn from.
        recipe: how.
        validation: cases that choose the epoch and stop the run, as the recipe says.
        watch: cases that are only scored and logged, after each epoch.
        seed: decides the initial weights, the order of the cases, dropout and augmentation.
        folder: where the checkpoint and the logs go. Other files in it are left alone.
        settings: facts in JSON, such as the model's options, that a checkpoint must match.
        metrics: `metrics(prediction, y)` gives the figures to log beside the loss. The prediction
            is (cases, outputs), and so is y in regression.
    """

    build: Callable[[], nn.Module]
    train: Cases
    recipe: Recipe = field(default_factory=Recipe)
    _: KW_ONLY
    validation: Cases | None = None
    watch: Cases | None = None
    seed: int = 0
    folder: str | os.PathLike[str] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    metrics: Callable[[np.ndarray, np.ndarray], Mapping[str, float]] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.build, nn.Module) or not callable(self.build):
            raise InputError("build must make a new model when called, as `lambda: Model()` does.")
        if not isinstance(self.seed, Integral) or not 0 <= self.seed < 2**63:
            raise InputError(f"seed is {self.seed!r}, but must be a whole number from 0 up.")
        object.__setattr__(self, "seed", int(self.seed))
        for name, cases in self.parts().items():
            if not isinstance(cases, Cases) or cases.y is None:
                raise InputError(f"{name} must be Cases(x, y), with its targets.")
            if _kind(cases) != _kind(self.train):
                raise InputError(f"{name} has {_kind(cases)}, but train has {_kind(self.train)}.")
        if self.recipe.select == "accuracy" and not self.train.classes:
            raise InputError("select is 'accuracy', but y is continuous; use 'loss' or 'last'.")

    def parts(self) -> dict[str, Cases]:
        """The run's sets of cases, by name."""
        others = {"validation": self.validation, "watch": self.watch}
        return {"train": self.train} | {k: v for k, v in others.items() if v is not None}

    def identity(self) -> dict[str, Any]:
        """What must be equal in two runs for one to continue the other."""
        facts = {"seed": self.seed, **asdict(self.recipe)}
        for name in ("train", "validation", "watch"):
            cases = getattr(self, name)
            facts[f"the {name} cases"] = None if cases is None else cases.fingerprint
        facts |= {f"the setting {name}": value for name, value in self.settings.items()}
        try:
            return json.loads(json.dumps(facts), parse_constant=str)
        except TypeError as error:
            raise InputError(f"settings must be fit for JSON, but: {error}.") from error


def _kind(cases: Cases) -> str:
    assert cases.y is not None
    targets = "class indices" if cases.classes else f"{cases.y.shape[1]} continuous targets"
    return f"{cases.shape[1]} sensors and {targets}"


@dataclass(frozen=True, kw_only=True)
class Options:
    """Where and how runs are carried out.

    Attributes:
        device: "auto", "cpu", "cuda" or the like of "cuda:1".
        resume: continue from a folder's checkpoint; start afresh where there is none.
        overwrite: start afresh in a folder that another run has used.
        deterministic: give the same bits each time on a GPU, as the CPU always does.
        progress: show a bar; by default, if standard error is a terminal.
        at_once: how many runs take turns; by default 16 on a GPU and 1 on the CPU.
        checkpoint_seconds: the time between checkpoints.
        capture: replay steps from CUDA graphs.
        stream_data: send the cases batch by batch; by default, if they would take more than a
            quarter of the GPU's free memory.
    """

    device: str | torch.device = "auto"
    resume: bool = False
    overwrite: bool = False
    deterministic: bool = False
    progress: bool | None = None
    at_once: int | None = None
    checkpoint_seconds: float = 30
    capture: bool = True
    stream_data: bool | None = None

    def __post_init__(self) -> None:
        if self.resume and self.overwrite:
            raise InputError("resume continues a run and overwrite replaces it; choose one.")
        if self.at_once is not None and self.at_once < 1:
            raise InputError(f"at_once is {self.at_once}, but must be 1 or more.")


@dataclass(frozen=True)
class Result:
    """A finished run.

    Attributes:
        model: what `build` made, with the kept weights, in evaluation mode, on the device.
        history: the logged figures, one dict an epoch.
        epoch: the epoch whose weights were kept, counted from 1.
    """

    model: nn.Module
    history: list[dict[str, float]]
    epoch: int


class DivergedError(KLinkError, ArithmeticError):
    """A loss stopped being finite. `results` holds the other runs', and None for those that did."""

    results: Sequence[Result | None] = ()
