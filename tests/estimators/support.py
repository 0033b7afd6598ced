"""Tiny estimators and easy data.

The saved models' expected predictions are for this data, hence RandomState, whose stream is frozen.
"""

import numpy as np
import torch
from torch import nn

from klink_fast import KLinkClassifier, KLinkRegressor, TodyNetClassifier, TodyNetRegressor
from klink_fast.data import Windows

KINDS = [TodyNetClassifier, TodyNetRegressor, KLinkClassifier, KLinkRegressor]
TINY = {
    "todynet": {"widths": [4, 4], "kernel_sizes": [3, 3], "slots": 2},
    "fcstgnn": {"patch_length": 4, "encoder_width": 2, "encoder_channels": 2, "hidden_dim": 8},
    "hiercorrpool": {"hidden_dim": 2, "clusters": [2]},
    "hagcn": {"encoder_width": 4, "hidden_dim": 8, "head_dim": 8, "kept": [2], "kl_weight": 1},
}


def tiny(kind=TodyNetClassifier, **parameters):
    """K-Link's random vectors need no language model."""
    defaults = {"epochs": 1, "members": 1, "device": "cpu"}
    backbone = "todynet"
    if kind in (KLinkClassifier, KLinkRegressor):
        backbone = parameters.get("backbone", "fcstgnn")
        defaults["alignment"] = "random-vectors"
    return kind(**defaults | {"backbone_options": TINY.get(backbone)} | parameters)


def classifies(kind):
    return kind in (TodyNetClassifier, KLinkClassifier)


def easy(kind=TodyNetClassifier, cases=24, seed=0):
    """3 sensors over 12 steps, in odd units, whose level gives the class or the target."""
    level = np.arange(cases) % 2
    X = np.random.RandomState(seed).normal(size=(cases, 3, 12)) * 0.3 + level[:, None, None]
    X = X * np.array([1, 1e-3, 50])[:, None] + np.array([0, 2, 9000])[:, None]
    y = np.array(["rest", "Walk fast"])[level] if classifies(kind) else 1000.0 + 200 * level
    return X.astype(np.float32), y


def engines(count=6, life=30, window=12, seed=0):
    """A log under the operating conditions 0 and 10, with remaining lives and engine numbers."""
    random = np.random.RandomState(seed)
    conditions = 10.0 * random.randint(2, size=count * life)
    wear = np.tile(np.arange(life), count) / life
    series = wear + 100 * conditions + random.normal(size=(3, count * life)) * 0.1
    engine, start = np.divmod(np.arange(count * (life - window + 1)), life - window + 1)
    X = Windows(series.astype(np.float32), engine * life + start, window, conditions)
    return X, (life - window - start).astype(float), engine


def outputs(model, X):
    return model.predict_proba(X) if hasattr(model, "predict_proba") else model.predict(X)


def same_weights(first, second):
    one, other = (model.fitted_.network.state_dict() for model in (first, second))
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


class OwnBackbone(nn.Module):
    def __init__(self, num_sensors, length, num_outputs, width=4):
        super().__init__()
        self.encoder = nn.Linear(length, width)
        self.head = nn.Linear(num_sensors * width, num_outputs)

    def forward_with_features(self, x):
        z = self.encoder(x).tanh()[:, None]
        return self.head(z.flatten(1)), z

    def forward(self, x):
        return self.forward_with_features(x)[0]
