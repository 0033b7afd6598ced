"""K-Link's settings, and the paper's ablations by name."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

from klink_fast.errors import InputError
from klink_fast.knowledge.encoding import POOLINGS
from klink_fast.knowledge.features import PROMPTS

CHOICES = {
    "form": ("bounded", "printed"),
    "target": ("trained", "frozen"),
    "prompts": PROMPTS,
    "pooling": POOLINGS,
    "standardize": (True, False),
}


@dataclass(frozen=True)
class Alignment:
    """How a backbone's features are aligned with the knowledge. `dataclasses.asdict` gives JSON.

    Attributes:
        form: "bounded" takes unit vectors, keeps the positive in InfoNCE's denominator, and does
            not contrast cases of one label. "printed" is the paper's equations as they stand.
        sensor_weight, label_weight, edge_weight: the paper's λ_S, λ_L and λ_E. In the bounded form
            each has, at any size, the effect that it has at batch 100, 10 slots and 14 sensors.
        temperature: InfoNCE's.
        target: "trained" maps the knowledge to the backbone's width with a linear layer; "frozen"
            takes its principal components, which training cannot erase.
        prompts, pooling, standardize: as for `build_knowledge`.
    """

    form: str = "bounded"
    sensor_weight: float = 1e-4
    label_weight: float = 1e-2
    edge_weight: float = 1e-3
    temperature: float = 0.1
    target: str = "trained"
    prompts: str = "names"
    pooling: str = "mean"
    standardize: bool = True

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in CHOICES:
                if value not in CHOICES[name]:
                    raise InputError(f"{name} is {value!r}, but must be one of {CHOICES[name]}.")
            elif isinstance(value, Real) and 0 <= float(value) < math.inf:
                object.__setattr__(self, name, float(value))  # JSON takes no NumPy numbers.
            else:
                raise InputError(f"{name} is {value!r}, but must be a finite number, not below 0.")
        if not self.temperature:
            raise InputError("temperature is 0, but must be above 0.")

    @property
    def active(self) -> bool:
        """Whether any loss has weight."""
        return bool(self.sensor_weight or self.label_weight or self.edge_weight)

    @staticmethod
    def of(settings: "Alignment | str | Mapping[str, Any]") -> "Alignment":
        """The settings that a name in `ALIGNMENTS`, or a dictionary of fields, stands for."""
        if isinstance(settings, Alignment):
            return settings
        if isinstance(settings, str) and settings in ALIGNMENTS:
            return ALIGNMENTS[settings]
        known = [field.name for field in fields(Alignment)]
        if isinstance(settings, Mapping) and settings.keys() <= set(known):
            return Alignment(**settings)
        raise InputError(
            f"alignment is {settings!r}, but must be one of {', '.join(ALIGNMENTS)}, "
            f"or a dictionary with keys among {', '.join(known)}."
        )


ALIGNMENTS = {
    "default": Alignment(),
    "printed": Alignment(form="printed", temperature=1, pooling="last", standardize=False),
    "frozen-target": Alignment(target="frozen"),
    "none": Alignment(sensor_weight=0, label_weight=0, edge_weight=0),
    "no-node": Alignment(sensor_weight=0, label_weight=0),
    "no-sensor": Alignment(sensor_weight=0),
    "no-label": Alignment(label_weight=0),
    "no-edge": Alignment(edge_weight=0),
    "index-prompts": Alignment(prompts="index"),
    "random-vectors": Alignment(prompts="random"),
}
