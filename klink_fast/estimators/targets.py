"""What a model predicts, in the user's terms and in the network's."""

import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from klink_fast.errors import InputError
from klink_fast.training.metrics import accuracy, cmapss_score, macro_f1, rmse


def check_targets(y: Any, cases: int, name: str = "y") -> np.ndarray:
    """`y` as an array of one value per case, none of them missing."""
    if y is None:
        raise InputError(f"{name} is None, but needs one value for each case.")
    # NumPy would turn a number or a NaN in a list of strings into text.
    mixed = isinstance(y, list | tuple) and len({isinstance(value, str) for value in y}) > 1
    values = np.asarray(y, dtype=object if mixed else None)
    if values.shape not in ((cases,), (cases, 1)):
        raise InputError(
            f"{name} has shape {values.shape}, but needs one value for each of the {cases} cases."
        )
    if (missing := pd.isna(values)).any():
        raise InputError(f"{name} has no value for case {missing.argmax()}; drop or label it.")
    return values.reshape(cases)


def distinct(values: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The distinct `values`, sorted, and the index of each case's among them."""
    try:
        return np.unique(values, return_inverse=True)
    except TypeError:
        kinds = " and ".join(sorted({type(value).__name__ for value in values}))
        raise InputError(f"{name} mixes {kinds}; give all text or all numbers.") from None


def _as_number(label: Any) -> float | None:
    try:
        return float(label)
    except (TypeError, ValueError):
        return None


@dataclass(frozen=True, eq=False)
class Classes:
    """Class labels as the user spells them; the network sees their indices."""

    labels: np.ndarray

    @classmethod
    def fit(cls, y: np.ndarray) -> Self:
        labels, _ = distinct(y, "y")
        if labels.dtype.kind == "f" and len(labels) > len(y) / 2 and (labels % 1).any():
            raise InputError(
                f"y holds {len(labels)} different fractional numbers for {len(y)} cases, which "
                "is a quantity, not classes. Use a regressor, or give the labels as text."
            )
        if len(labels) == 1:
            message = (
                f"Every case has the label {labels.tolist()[0]!r}, so there is nothing to learn."
            )
            warnings.warn(message, stacklevel=5)
        return cls(labels)

    @property
    def outputs(self) -> int:
        return len(self.labels)

    def encode(self, y: np.ndarray) -> np.ndarray:
        """The index of each label. Labels that training never saw are numbered after the classes.

        One file's `1` is another's `1.0`, unless both are classes.
        """
        known = self.labels.tolist()
        index = {label: i for i, label in enumerate(known)}
        texts, numbers = [str(label) for label in known], [_as_number(label) for label in known]
        seen, inverse = distinct(y, "y")
        codes, unseen = [], len(known)
        for label in seen.tolist():
            if label in index:
                codes.append(index[label])
            elif str(label) in texts:
                codes.append(texts.index(str(label)))
            elif (number := _as_number(label)) is not None and numbers.count(number) == 1:
                codes.append(numbers.index(number))
            else:
                codes.append(unseen)
                unseen += 1
        return np.array(codes, dtype=np.int64)[inverse]

    @staticmethod
    def metrics(y: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
        return {"accuracy": accuracy(y, predicted), "macro_f1": macro_f1(y, predicted)}

    def to_json(self) -> dict[str, Any]:
        labels = [label.item() if isinstance(label, np.generic) else label for label in self.labels]
        if not all(isinstance(label, str | int | float) for label in labels):
            raise InputError(
                f"Labels such as {labels[0]!r} cannot be saved; fit with text or numbers."
            )
        return {"classes": labels, "dtype": self.labels.dtype.str}


def as_quantities(y: np.ndarray) -> np.ndarray:
    """`y` as finite float64 numbers."""
    try:
        values = y.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"y must hold numbers for regression ({error}); use a classifier for labels."
        ) from None
    if not (finite := np.isfinite(values)).all():
        case = finite.argmin()
        raise InputError(f"y is {values[case]} for case {case}, but must be finite.")
    return values


@dataclass(frozen=True)
class Quantity:
    """A regression target; the network sees (y − offset) / scale."""

    offset: float
    scale: float
    outputs = 1

    @classmethod
    def fit(cls, y: np.ndarray, scaling: str) -> Self:
        """Scale to 0..1 if `scaling` is "minmax", and else to zero mean and unit variance."""
        values = as_quantities(y)
        if values.min() == values.max():
            return cls(float(values[0]), 1.0)
        if scaling == "minmax":
            return cls(float(values.min()), float(np.ptp(values)))
        return cls(float(values.mean()), float(values.std()))

    def encode(self, y: np.ndarray) -> np.ndarray:
        return ((as_quantities(y) - self.offset) / self.scale).astype(np.float32)

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.astype(np.float64) * self.scale + self.offset

    @staticmethod
    def metrics(y: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
        return {"rmse": rmse(y, predicted), "score": cmapss_score(y, predicted)}

    def to_json(self) -> dict[str, Any]:
        return {"offset": self.offset, "scale": self.scale}


def target_from_json(saved: dict[str, Any]) -> Classes | Quantity:
    if "classes" in saved:
        return Classes(np.array(saved["classes"], dtype=saved["dtype"]))
    return Quantity(float(saved["offset"]), float(saved["scale"]))
