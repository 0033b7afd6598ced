"""Whole training runs on synthetic data: the estimator, and an ordinary loop over the reference.

Both follow the paper's recipe, and score the test cases after each epoch. The library is imported
only by the side that uses it, since a run is timed from the start of its process.
"""

import statistics
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from klink_fast import reference
from klink_fast.bench.rows import Row, Shape

# GPT-2's width, and C-MAPSS's values of remaining life.
PROMPT_WIDTH, LIVES = 768, 126


def label_count(shape: Shape) -> int:
    return LIVES if shape.outputs == 1 else shape.outputs


def synthetic(shape: Shape, cases: int) -> tuple[np.ndarray, np.ndarray]:
    """Noise whose level gives the label away, and the label indices."""
    y = np.arange(cases) % label_count(shape)
    X = np.random.default_rng(0).standard_normal((cases, shape.sensors, shape.length), np.float32)
    X += (y / label_count(shape)).astype(np.float32)[:, None, None]
    return X, y


def task_loss(prediction: Tensor, index: Tensor) -> Tensor:
    """Cross-entropy; for one output, the squared error against the index scaled to 0..1."""
    if prediction.shape[1] == 1:
        return F.mse_loss(prediction.float()[:, 0], index / (LIVES - 1))
    return F.cross_entropy(prediction.float(), index)


def random_knowledge(backbone: Any, shape: Shape) -> tuple[Tensor, Tensor]:
    sensors = torch.randn(backbone.slots, shape.sensors, PROMPT_WIDTH)
    return sensors, torch.randn(label_count(shape), PROMPT_WIDTH)


def feature_width(backbone: Any) -> int:
    settings = backbone.settings
    return int(settings["widths"][0] if "widths" in settings else 2 * settings["hidden_dim"])


def estimator(paper: str, shape: Shape, device: torch.device, **changes: Any) -> Any:
    """The estimator of the paper "todynet" or "klink", which needs no language model."""
    from klink_fast.estimators.public import ESTIMATORS

    kind = "Regressor" if shape.outputs == 1 else "Classifier"
    if paper == "klink":
        changes["alignment"] = "random-vectors"
    return ESTIMATORS[("KLink" if paper == "klink" else "TodyNet") + kind](
        recipe="paper",
        scaling="none",
        validation_fraction=0,
        batch_size=shape.batch,
        device=str(device),
        progress=False,
        **changes,
    )


def library_fit(row: Row, device: torch.device, seeds: int) -> None:
    """Fit so many estimators at once."""
    from klink_fast.estimators import run_jobs

    paper, cases, tests = row.workload.split("-")[0], row.options["cases"], row.options["tests"]
    X, y = synthetic(row.shape, cases + tests)
    watch = (X[cases:], y[cases:]) if tests else None
    models = [
        estimator(paper, row.shape, device, epochs=row.options["epochs"], random_state=seed)
        for seed in range(seeds)
    ]
    run_jobs([model.job(X[:cases], y[:cases], watch=watch) for model in models])


def eager_fit(row: Row, device: torch.device) -> None:
    """A careful user's loop: the data stays on the device, and is read back once an epoch."""
    shape, cases = row.shape, row.options["cases"]
    X, y = (torch.from_numpy(a).to(device) for a in synthetic(shape, cases + row.options["tests"]))
    sizes, klink = (shape.sensors, shape.length, shape.outputs), row.workload == "klink-fit"
    model: Any = reference.FCSTGNN(*sizes) if klink else reference.TodyNet(*sizes)
    if klink:
        model = reference.KLink(model, random_knowledge(model, shape), feature_width(model))
    rate, decay = (1e-3, 0) if klink else (1e-4, 1e-4)
    optimiser = torch.optim.Adam(model.to(device).parameters(), rate, weight_decay=decay)
    history = []
    for _ in range(row.options["epochs"]):
        model.train()
        losses = []
        for batch in torch.randperm(cases, device=device).split(shape.batch):
            x, index = X[batch], y[batch]
            prediction, added = model.forward_with_loss(x, index) if klink else (model(x), 0)
            loss = task_loss(prediction, index) + added
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.detach())
        history.append(torch.stack(losses).mean().item())
        if len(X) > cases:
            model.eval()
            with torch.no_grad():
                prediction = torch.cat([model(x) for x in X[cases:].split(shape.batch)])
            history.append(task_loss(prediction, y[cases:]).item())


def trainer_step_ms(row: Row, device: torch.device, steps: int = 16, epochs: int = 4) -> float:
    """The time of a warm epoch of TodyNet in the trainer, by the step."""
    from klink_fast.models.todynet import TodyNet
    from klink_fast.training import Cases, Options, Recipe, Run, fit

    shape, half = row.shape, row.precision == "bf16"
    run = Run(
        lambda: TodyNet(shape.sensors, shape.length, shape.outputs, **row.options),
        Cases(*synthetic(shape, steps * shape.batch)),
        Recipe(epochs=epochs, batch_size=shape.batch, precision="bfloat16" if half else "float32"),
    )
    history = fit(run, Options(device=str(device), progress=False)).history
    return 1e3 * statistics.median(epoch["seconds"] for epoch in history[1:]) / steps
