"""From the user's data set to the trainer's cases."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from klink_fast.data import Dataset, Windows
from klink_fast.errors import InputError
from klink_fast.estimators.preparation import Preparation
from klink_fast.estimators.readings import Readings, labelled, take
from klink_fast.estimators.recipes import Plan
from klink_fast.estimators.splits import validation_split
from klink_fast.estimators.targets import Classes, Quantity
from klink_fast.training import Cases

# Windows with gaps are copied if that takes no more readings than this, or than four logs.
MOST_COPIED = 1 << 28


@dataclass(frozen=True, eq=False)
class Material:
    """Prepared cases. Whatever was fitted to prepare them saw the training cases alone.

    Attributes:
        label_texts: The descriptions that `train.label_index` refers to, under K-Link.
    """

    preparation: Preparation
    target: Classes | Quantity
    train: Cases
    validation: Cases | None
    watch: Cases | None
    label_texts: list[str] | None

    @classmethod
    def prepare(
        cls,
        data: Dataset,
        plan: Plan,
        seed: int,
        *,
        classifies: bool,
        describe: Callable[[np.ndarray], tuple[list[str], np.ndarray]] | None,
        validation: Any,
        watch: Any,
    ) -> Self:
        """Split, scale and encode `data`, which `as_dataset` has checked.

        Args:
            describe: under K-Link, gives the label prompts of y and each case's index among them.
            validation, watch: a `Dataset`, a pair (X, y), or None.
        """
        X, y = data.X, np.asarray(data.y)
        classes = Classes.fit(y) if classifies else None
        if plan.validation_fraction:
            strata = np.zeros(len(y), dtype=np.int64) if classes is None else classes.encode(y)
            kept, held = validation_split(X, strata, data.groups, plan.validation_fraction, seed)
            X, y, validation = take(X, kept), y[kept], (take(X, held), y[held])
        preparation = Preparation.fit(X, plan.scaling, data.sensor_names)
        target = classes or Quantity.fit(y, plan.scaling)
        texts, index = (None, None) if describe is None else describe(y)
        train = _cases(preparation, X, target.encode(y), index)
        others = [
            None if part is None else _held_out(name, part, preparation, target)
            for name, part in (("validation", validation), ("watch", watch))
        ]
        return cls(preparation, target, train, others[0], others[1], texts)


def _held_out(name: str, part: Any, preparation: Preparation, target: Classes | Quantity) -> Cases:
    if not isinstance(part, Dataset) and not (isinstance(part, tuple | list) and len(part) == 2):
        raise InputError(f"{name} must be a Dataset or a pair (X, y), not {type(part).__name__}.")
    X, y = (part, None) if isinstance(part, Dataset) else part
    readings, y = preparation.admit(X), labelled(X, y)
    encoded = target.encode(y)
    if isinstance(target, Classes) and encoded.max() >= target.outputs:
        label = y.tolist()[encoded.argmax()]
        raise InputError(f"{name} has the label {label!r}, which no training case has.")
    return _cases(preparation, readings, encoded, None)


def _cases(
    preparation: Preparation, X: Readings, y: np.ndarray, label_index: np.ndarray | None
) -> Cases:
    if isinstance(X, Windows) and X.length == preparation.length and not _filled_apart(X):
        series = preparation.log(X).series
        return Cases(series, y, label_index=label_index, starts=X.starts, length=X.length)
    return Cases(preparation.array(X), y, label_index=label_index)


def _filled_apart(X: Windows) -> bool:
    """Prediction fills a window's gaps from that window alone, so training should too."""
    fits = math.prod(X.shape) <= max(MOST_COPIED, 4 * X.series.size)
    return fits and bool(np.isnan(X.series).any())
