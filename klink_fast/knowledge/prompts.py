"""K-Link's prompts: one for each sensor in each slot, and one for each label."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.spatial import KDTree

from klink_fast.errors import InputError

# Enough for every whole number of cycles from 0 to C-MAPSS's cap of 125.
MOST_LABEL_PROMPTS = 128


def sensor_prompt(task: str, name: str, slot: int) -> str:
    """The prompt of one sensor in one slot; slots count from 1."""
    return f"For {task}, a sensor of {name} at the {slot} time"


def label_prompt(task: str, description: str) -> str:
    """The prompt of one label."""
    return f"This is {task} of {description}"


def distinct_texts(argument: str, values: Sequence[Any]) -> list[str]:
    """`values` as text with tidy white space, refused if one is blank or two are the same."""
    if isinstance(values, str | Mapping | set):
        raise InputError(f"{argument} is a {type(values).__name__}, but must be a list of texts.")
    seen: dict[str, int] = {}
    for place, value in enumerate(values):
        text = "" if value is None else " ".join(str(value).split())
        if not text:
            raise InputError(f"{argument}[{place}] is {value!r}, but must be some text.")
        if seen.setdefault(text, place) != place:
            raise InputError(
                f"{argument} has {text!r} twice, at {seen[text]} and {place}. K-Link tells them "
                "apart by their text, so each needs its own."
            )
    return list(seen)


def label_prompts(
    y: ArrayLike,
    label_names: Mapping[Any, str] | Sequence[str] | None = None,
    continuous: bool = False,
) -> tuple[list[str], NDArray[np.int64]]:
    """The descriptions of the labels in `y`, and which of them each case has.

    Args:
        y: (cases,), or (cases, targets) if continuous.
        label_names: each class's description, by label or in the labels' sorted order. Without
            them a label is its own description.
        continuous: whether `y` holds measurements. At most 128 of its values are described, evenly
            spaced in rank, and each case takes the nearest.
    """
    y = np.asarray(y)
    if not y.size or y.ndim not in ((1, 2) if continuous else (1,)):
        raise InputError(f"y has shape {y.shape}, but must hold one label for each case.")
    if continuous:
        if label_names is not None and len(label_names):
            raise InputError("label_names describes classes, but y is continuous: leave it out.")
        return _describe_values(y.astype(np.float64).reshape(len(y), -1))
    classes, index = np.unique(y, return_inverse=True)
    labels = classes.tolist()
    if label_names is None:
        label_names = labels
    elif isinstance(label_names, Mapping):
        label_names = [_look_up(label, label_names) for label in labels]
    texts = distinct_texts("label_names", label_names)
    if len(texts) != len(labels):
        raise InputError(f"label_names has {len(texts)} names, but y has {len(labels)} classes.")
    return texts, index.astype(np.int64)


def _look_up(label: Any, names: Mapping[Any, str]) -> str:
    """The description of `label`. Files spell one class 1, "1" or "1.0"; an exact key wins."""
    if label in names:
        return names[label]
    for key, name in names.items():
        if _spelling(key) == _spelling(label):
            return name
    raise InputError(f"label_names does not describe the label {label!r}; it has {list(names)}.")


def _spelling(label: Any) -> str:
    return str(label).removesuffix(".0")


def _describe_values(y: NDArray[np.float64]) -> tuple[list[str], NDArray[np.int64]]:
    if not np.isfinite(y).all():
        raise InputError("y holds NaN or infinity, but every case needs a finite target.")
    levels = np.unique(y, axis=0)
    ranks = np.linspace(0, len(levels) - 1, min(len(levels), MOST_LABEL_PROMPTS))
    levels = levels[ranks.round().astype(int)]
    centre, spread = levels.mean(0), np.where(np.ptp(levels, axis=0) > 0, levels.std(0), 1)
    index = KDTree((levels - centre) / spread).query((y - centre) / spread)[1]
    # The fewest digits that tell the levels apart: a language model reads 0.25 better than 0.2499.
    for digits in range(3, 18):
        texts = [", ".join(_number(value, digits) for value in level) for level in levels]
        if len(set(texts)) == len(texts):
            break
    return texts, index.astype(np.int64)


def _number(value: float, digits: int) -> str:
    digits = max(digits, len(str(int(abs(value)))))
    return np.format_float_positional(value + 0.0, digits, fractional=False, trim="-")
