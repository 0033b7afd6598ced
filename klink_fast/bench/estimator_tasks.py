"""The workloads of a fitted estimator, and of the commands, against the bare reference network."""

import subprocess
import sys
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from klink_fast.bench import fits
from klink_fast.bench.model_tasks import fcstgnn, fcstgnn_options, todynet
from klink_fast.bench.task import Setup, Task, Workload


class _Pair:
    """An estimator, the reference with its weights, and a batch of cases for both."""

    def __init__(self, paper: str, setup: Setup) -> None:
        shape = setup.shape
        options = {} if paper == "todynet" else fcstgnn_options(setup)
        X, y = fits.synthetic(shape, max(2, fits.label_count(shape)))
        # So low a rate leaves the seed's weights, however a GPU orders its sums.
        changes = {"epochs": 1, "learning_rate": 1e-12, "backbone_options": options}
        estimator = fits.estimator(paper, shape._replace(batch=2), setup.device, **changes)
        self.model = estimator.fit(X, y)
        self.build = partial(
            todynet if paper == "todynet" else fcstgnn, setup._replace(code="reference")
        )
        plain, self.flops = self.build()
        plain.load_state_dict(self.model.backbones_[0].state_dict())
        self.plain = plain.to(setup.device).eval()
        self.x, self.y = fits.synthetic(shape, shape.batch)


def _served(pair: _Pair, setup: Setup, ours: Any, plain: Any) -> Task:
    """Cases from the host to the network and back."""
    if setup.ours:
        network = pair.model.backbones_[0]
        return Task(lambda: (torch.from_numpy(ours(pair.x)),), (), pair.flops, network, "whole")
    inputs = (torch.from_numpy(pair.x).to(setup.device),)
    return Task(lambda x: (plain(x),), inputs, pair.flops, pair.plain, "served")


def predict(paper: str, setup: Setup) -> Task:
    pair = _Pair(paper, setup)
    if setup.shape.outputs > 1:
        return _served(pair, setup, pair.model.predict_proba, lambda x: F.softmax(pair.plain(x), 1))
    target = pair.model.fitted_.target
    scale, offset = target.scale, target.offset
    return _served(pair, setup, pair.model.predict, lambda x: pair.plain(x) * scale + offset)


def transform(paper: str, setup: Setup) -> Task:
    pair = _Pair(paper, setup)
    return _served(pair, setup, pair.model.transform, pair.plain.embed)


def _stored(pair: _Pair, setup: Setup) -> tuple[Any, Any]:
    """A function that saves this side's model, and one that gives its network back."""
    from klink_fast.estimators import load

    if setup.ours:
        return partial(pair.model.save, setup.scratch), lambda: load(setup.scratch).backbones_[0]
    path = setup.scratch / "weights.pt"

    def reopen() -> Any:
        network, _ = pair.build()
        network.load_state_dict(torch.load(path, weights_only=True))
        return network.to(setup.device)

    return lambda: torch.save(pair.plain.state_dict(), path), reopen


def save(setup: Setup) -> Task:
    """Against `torch.save`, which takes no checksum and does not wait for the disk."""
    write, _ = _stored(_Pair("todynet", setup), setup)
    return _silent(write)


def reopen(setup: Setup) -> Task:
    write, load = _stored(_Pair("todynet", setup), setup)
    write()
    return Task(lambda: tuple(load().parameters()), (), 0, mode="whole")


def report(setup: Setup) -> Task:
    from klink_fast.report import render_report

    pair = _Pair("todynet", setup)
    return _silent(partial(render_report, pair.model, pair.x, pair.y))


def _silent(work: Any) -> Task:
    """Work that has no numbers to compare."""

    def function() -> tuple[Tensor, ...]:
        work()
        return ()

    return Task(function, (), 0, mode="whole")


def _python(*arguments: Any) -> Task:
    command = [sys.executable, "-P", *map(str, arguments)]
    return _silent(partial(subprocess.run, command, check=True, capture_output=True))


_PLAIN_PREDICTION = """
import sys, numpy, torch
from klink_fast.reference import TodyNet
folder, device, *sizes = sys.argv[1:]
network = TodyNet(*map(int, sizes)).to(device).eval()
network.load_state_dict(torch.load(f"{folder}/weights.pt", weights_only=True))
with torch.no_grad():
    x = torch.from_numpy(numpy.load(f"{folder}/x.npy")).to(device)
    print(torch.cat([network(part) for part in x.split(16)]).softmax(1).tolist())
"""


def predict_command(setup: Setup) -> Task:
    """A new process that opens a model and predicts a file."""
    pair, folder, shape = _Pair("todynet", setup), setup.scratch, setup.shape
    _stored(pair, setup)[0]()
    np.save(cases := folder / "x.npy", pair.x)
    if setup.ours:
        return _python("-m", "klink_fast", "predict", folder, cases, "--device", setup.device)
    sizes = shape.sensors, shape.length, shape.outputs
    return _python("-c", _PLAIN_PREDICTION, folder, setup.device, *sizes)


def _import(module: str, setup: Setup) -> Task:
    return _python("-c", f"import {module if setup.ours else 'torch'}")


WORKLOADS: dict[str, Workload] = {
    "todynet-predict": partial(predict, "todynet"),
    "klink-predict": partial(predict, "klink"),
    "todynet-transform": partial(transform, "todynet"),
    "klink-transform": partial(transform, "klink"),
    "model-save": save,
    "model-load": reopen,
    "model-report": report,
    "process-import": partial(_import, "klink_fast"),
    "process-import-dropin": partial(_import, "klink_fast.dropin.todynet"),
    "process-import-estimators": partial(_import, "klink_fast.estimators"),
    "process-help": lambda setup: _python("-m", "klink_fast", "--help"),
    "process-predict": predict_command,
}
