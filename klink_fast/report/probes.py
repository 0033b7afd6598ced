"""Arrays from inside a fitted estimator. An ensemble is represented by its first member."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from klink_fast.errors import InputError
from klink_fast.estimators import Estimator

# Wide models hold hundreds of numbers for each reading, so a batch has about this many readings.
BATCH_READINGS = 1 << 18


@torch.no_grad()
def learned_graph(model: Estimator, X: Any = None) -> np.ndarray:
    """The edges that `model` uses, (slots, sensors, sensors). Row i holds those into sensor i.

    Args:
        X: the cases to average over. TodyNet's graph depends on none, and needs none.
    """
    backbone: Any = model.backbones_[0]
    if not hasattr(backbone, "graph"):
        raise InputError(f"{type(backbone).__name__} has no method graph(x) that gives its edges.")
    if not graph_needs_cases(model):
        return np.asarray(backbone.graph().float().cpu())
    if X is None:
        raise InputError(f"X is None, but the graph of {type(backbone).__name__} needs cases.")
    total: Any = 0
    cases = 0
    for x in _batches(model, X):
        total, cases = total + len(x) * backbone.graph(x).float(), cases + len(x)
    return np.asarray((total / cases).cpu())


def graph_needs_cases(model: Estimator) -> bool:
    """Whether the model's edges come from the readings, and not from its weights alone."""
    return bool(model.settings_["backbone"] != "todynet")


@torch.no_grad()
def sensor_features(model: Estimator, X: Any) -> np.ndarray:
    """The features that K-Link aligns, averaged over the slots: (cases, sensors, width)."""
    backbone: Any = model.backbones_[0]
    if not hasattr(backbone, "forward_with_features"):
        raise InputError(f"{type(backbone).__name__} has no method forward_with_features(x).")
    parts = [backbone.forward_with_features(x)[1].float().mean(1) for x in _batches(model, X)]
    return np.asarray(torch.cat(parts).cpu())


def _batches(model: Estimator, X: Any) -> Iterator[Tensor]:
    x, weight = torch.from_numpy(model.prepare(X)), next(model.backbones_[0].parameters())
    return (part.to(weight) for part in x.split(max(1, BATCH_READINGS // x[0].numel())))
