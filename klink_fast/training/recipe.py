"""How a model is trained: the settings, the papers' own, and the rate that they give each step."""

import math
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Literal

from klink_fast.errors import InputError

_CHOICES = {
    "decoupled": (True, False),
    "schedule": ("cosine", "constant", "plateau"),
    "select": ("loss", "accuracy", "last"),
    "precision": ("auto", "float32", "bfloat16"),
}
_COUNTS = ("epochs", "batch_size", "patience")
_POSITIVE = ("rate", "clip")
_UNBOUNDED = ("weight_decay", "noise", "gain")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings of a run. `Recipe(**dataclasses.asdict(recipe))` survives JSON.

    Attributes:
        epochs: passes over the training cases.
        batch_size: cases a step, over all processes together.
        rate: Adam's learning rate, at its peak.
        weight_decay: spares the parameters that a submodule's `no_weight_decay()` names.
        decoupled: decay as AdamW does; False adds an L2 term to the gradient.
        schedule: "cosine" rises for `warmup`, then falls to zero. "plateau" halves the rate when
            the training accuracy (or loss, in regression) has not improved for 50 epochs.
        warmup: a share of all steps.
        label_smoothing: as in `torch.nn.functional.cross_entropy`.
        averaging: judge and keep a moving average of the weights, over about this share of the
            steps taken so far.
        clip: the largest norm of the whole gradient.
        noise: the deviation of Gaussian noise on every reading.
        gain: the deviation of a factor around 1 on each sensor of each case.
        shift: move each case in time by up to this share of its length.
        crop: cut up to this share of each case's length, and stretch the rest.
        sensor_dropout: the chance that a sensor of a case reads zero.
        unaugmented: the share of the batches that get none of those five changes.
        select: which epoch is kept if there are validation cases: that of their lowest "loss",
            that of their highest "accuracy", or the "last".
        patience: stop after so many epochs with no gain on the validation cases.
        precision: "auto" is bfloat16 for classifiers on large batches on a GPU that has it.
    """

    epochs: int = 100
    batch_size: int = 16
    rate: float = 1e-3
    weight_decay: float = 0.0
    decoupled: bool = True
    schedule: Literal["cosine", "constant", "plateau"] = "cosine"
    warmup: float = 0.05
    label_smoothing: float = 0.0
    averaging: float = 0.0
    clip: float | None = None
    noise: float = 0.0
    gain: float = 0.0
    shift: float = 0.0
    crop: float = 0.0
    sensor_dropout: float = 0.0
    unaugmented: float = 0.0
    select: Literal["loss", "accuracy", "last"] = "loss"
    patience: int | None = None
    precision: Literal["auto", "float32", "bfloat16"] = "auto"

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                object.__setattr__(self, field.name, _checked(field.name, value))

    def rate_at(self, step: int, steps: int) -> float:
        """The rate of step `step` of `steps`, counted from 0, before any plateau lowers it."""
        if self.schedule != "cosine":
            return self.rate
        rising = int(self.warmup * steps)
        if step < rising:
            return self.rate * (step + 1) / (rising + 1)
        return self.rate * (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2


def _checked(name: str, value: object) -> object:
    """`value` as a plain Python object, since grid searches pass numpy's."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if name in _CHOICES:
        for choice in _CHOICES[name]:
            if value == choice:
                return choice
        fits, wanted = False, "one of " + ", ".join(map(repr, _CHOICES[name]))
    elif name in _COUNTS:
        fits, wanted = isinstance(value, Integral) and number >= 1, "a whole number from 1 up"
    elif name in _POSITIVE:
        fits, wanted = 0 < number < math.inf, "a number above 0"
    elif name in _UNBOUNDED:
        fits, wanted = 0 <= number < math.inf, "a number from 0 up"
    else:
        fits, wanted = 0 <= number < 1, "a share: at least 0 and below 1"
    if not fits:
        raise InputError(f"{name} is {value!r}, but must be {wanted}.")
    return int(number) if name in _COUNTS else number


@dataclass
class Plateau:
    """TodyNet's schedule: `ReduceLROnPlateau(mode="max", factor=0.5, patience=50)`."""

    factor: float = 1.0
    best: float = -1.0
    waited: int = 0

    def observe(self, figure: float, rate: float) -> None:
        """Take an epoch's figure, which is never negative and is better when higher."""
        if figure > self.best * (1 + 1e-4):
            self.best, self.waited = figure, 0
            return
        self.waited += 1
        if self.waited > 50:
            self.waited = 0
            if rate * self.factor / 2 > 1e-8:
                self.factor /= 2


TODYNET_PAPER = Recipe(
    epochs=2000,
    batch_size=16,
    rate=1e-4,
    weight_decay=1e-4,
    decoupled=False,
    schedule="plateau",
    select="last",
)
FCSTGNN_PAPER = Recipe(epochs=41, batch_size=100, rate=1e-3, schedule="constant")
# K-Link's paper gives Adam and 50 epochs; the rest is its backbone's.
KLINK_PAPER = Recipe(epochs=50, batch_size=100, rate=1e-3, schedule="constant")
