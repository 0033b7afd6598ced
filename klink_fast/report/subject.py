"""What a page is about: a fitted estimator and the cases that it is shown on."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from klink_fast.data import Dataset
from klink_fast.estimators.readings import take
from klink_fast.estimators.targets import Classes, as_quantities
from klink_fast.models.alignment import Alignment
from klink_fast.report.drawing import sample, sensor_labels


@dataclass
class Subject:
    """A fitted estimator, the cases that it is shown on, and a model to compare it with."""

    model: Any
    data: Dataset | None
    against: Any = None

    def cases(self, most: int) -> Dataset:
        """At most `most` of the cases, drawn at random."""
        assert self.data is not None
        return subset(self.data, most)

    @property
    def continuous(self) -> bool:
        return not hasattr(self.model, "classes_")

    @cached_property
    def names(self) -> list[str]:
        names = self.model.sensor_names_ or self.model.settings_.get("sensor_texts")
        if not names and self.data is not None and self.data.description is not None:
            names = self.data.description.sensors
        return sensor_labels(names, self.model.fitted_.preparation.sensors)

    def truth(self, data: Dataset) -> np.ndarray | None:
        """The targets, with a class spelt as in training: one file's 1 is another's 1.0."""
        if data.y is None or self.continuous:
            return None if data.y is None else as_quantities(data.y)
        classes = self.model.classes_
        index = Classes(classes).encode(data.y)
        if index.max() < len(classes):
            return np.asarray(classes[index])
        known = classes.astype(str)[index.clip(max=len(classes) - 1)]
        return np.where(index < len(classes), known, data.y.astype(str))


def subset(data: Dataset, most: int) -> Dataset:
    """At most `most` of the cases, drawn at random, with their labels."""
    if len(data) <= most:
        return data
    kept = sample(len(data), most)
    y = None if data.y is None else data.y[kept]
    return replace(data, X=take(data.X, kept), y=y, groups=None, ids=None)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def uses_klink(model: Any) -> bool:
    return Alignment.of(model.settings_.get("alignment", "none")).active


def flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings as (dotted name, value)."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
