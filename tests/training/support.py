"""Small models and runs that the trainer's tests share."""

import signal
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from klink_fast.knowledge import Knowledge
from klink_fast.models.fcstgnn import FCSTGNN
from klink_fast.models.klink import KLink
from klink_fast.models.todynet import TodyNet
from klink_fast.training import Cases, Options, Recipe, Run

SENSORS, LENGTH, CLASSES = 3, 12, 3
CPU = Options(device="cpu")
EVERYTHING = Recipe(
    epochs=4,
    batch_size=8,
    rate=1e-2,
    weight_decay=1e-2,
    label_smoothing=0.1,
    averaging=0.2,
    clip=1.0,
    noise=0.1,
    gain=0.1,
    shift=0.1,
    crop=0.1,
    sensor_dropout=0.1,
    unaugmented=0.3,
)


def plain(outputs=CLASSES, dropout=0.2):
    return nn.Sequential(
        nn.Conv1d(SENSORS, 4, 3, bias=False),
        nn.BatchNorm1d(4),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Flatten(),
        nn.Linear(4 * (LENGTH - 2), 6, bias=False),
        nn.BatchNorm1d(6),
        nn.Linear(6, outputs),
    )


def todynet():
    return TodyNet(SENSORS, LENGTH, CLASSES, widths=(4, 6), kernel_sizes=(3, 3), slots=2)


def under_klink(backbone):
    example = torch.zeros(1, SENSORS, LENGTH)
    with torch.no_grad():
        slots = backbone.eval().forward_with_features(example)[1].shape[1]
    knowledge = Knowledge(torch.randn(slots, SENSORS, 5), torch.randn(CLASSES, 5))
    return KLink(backbone, knowledge, example=example)


def klink():
    return under_klink(FCSTGNN(SENSORS, LENGTH, CLASSES))


def without_dropout(model):
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model


def arrays(count, seed=0):
    """Noise, with a step up on the sensor that is the case's class."""
    y = np.arange(count) % CLASSES
    x = np.random.RandomState(seed).normal(size=(count, SENSORS, LENGTH)).astype(np.float32)
    x[np.arange(count), y] += 1
    return x, y


def cases(count, seed=0):
    x, y = arrays(count, seed)
    return Cases(x, y, label_index=y)


def full_run(build=plain, **changes):
    """A run that uses every part of the trainer: three steps an epoch, the last one short."""
    run = Run(build, cases(21), EVERYTHING, validation=cases(10, 1), watch=cases(7, 2), seed=3)
    return replace(run, **changes)


def figures(result):
    return [{k: v for k, v in row.items() if k != "seconds"} for row in result.history]


def assert_same_weights(model, other, tolerance=0.0):
    torch.testing.assert_close(
        model.state_dict(), other.state_dict(), rtol=tolerance, atol=tolerance
    )


def assert_same(result, other):
    assert_same_weights(result.model, other.model)
    assert figures(result) == figures(other)
    assert result.epoch == other.epoch


def at_step(step, action, build=plain):
    """A builder whose model calls `action()` as its training step `step`, from 0, begins."""

    def build_with_hook():
        model, steps = build(), iter(range(10**6))

        def hook(module, _):
            if module.training and next(steps) == step:
                action()

        model.register_forward_pre_hook(hook)
        return model

    return build_with_hook


def with_room_for(limit, error=None):
    def build():
        def check(_, inputs):
            if len(inputs[0]) > limit:
                raise error or torch.OutOfMemoryError("out of memory")

        model = plain()
        model.register_forward_pre_hook(check)
        return model

    return build


class Crash(BaseException):
    """Ends a run with no chance to save."""


def crash():
    raise Crash


def interrupt():
    signal.raise_signal(signal.SIGINT)
