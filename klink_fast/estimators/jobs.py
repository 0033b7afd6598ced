"""A fit in two halves, so that data can be checked before it and many fits can share a GPU."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from klink_fast.errors import InputError
from klink_fast.estimators.fitted import Fitted
from klink_fast.estimators.material import Material
from klink_fast.estimators.networks import Architecture, Ensemble
from klink_fast.estimators.prompting import Prompting, compact_knowledge
from klink_fast.estimators.recipes import Plan
from klink_fast.estimators.targets import Classes, Quantity
from klink_fast.models.klink import KLink
from klink_fast.training import Options, Result, Run, choose_device, fit_many, is_main_process


@dataclass(frozen=True, eq=False)
class Job:
    """One estimator's fit, checked and ready for `run_jobs`.

    Attributes:
        settings: Every setting, resolved and JSON-able.
        reading: How the training file was read.
        deliver: Hands the outcome to the estimator.
    """

    material: Material
    architecture: Architecture
    plan: Plan
    prompting: Prompting | None
    options: Options
    folder: str | os.PathLike[str] | None
    settings: dict[str, Any]
    reading: dict[str, Any]
    deliver: Callable[[Fitted], None]

    def runs(self) -> list[Run]:
        """A run for each member. The first has the fit's own seed and folder."""
        first = self.settings["seed"]
        # Drawn, not counted up, so that the ensembles of neighbouring seeds share no member.
        others = np.random.default_rng(first).integers(2**62, size=self.plan.members - 1)
        return [self._run(member, int(seed)) for member, seed in enumerate([first, *others])]

    def _run(self, member: int, seed: int) -> Run:
        material, folder = self.material, self.folder
        if folder is not None and member:
            folder = Path(folder) / f"member-{member}"
        # The trainer compares the recipe and the seed itself, and names them better.
        settings = {k: v for k, v in self.settings.items() if k not in ("training", "seed")}
        target = material.target
        return Run(
            partial(self._build, seed),
            material.train,
            self.plan.training,
            validation=material.validation,
            watch=material.watch,
            seed=seed,
            folder=folder,
            settings=settings,
            metrics=partial(_in_user_units, target) if isinstance(target, Quantity) else None,
        )

    def _build(self, seed: int) -> nn.Module:
        backbone = self.architecture.build()
        if self.prompting is None:
            return backbone
        shown = sys.stderr.isatty() if self.options.progress is None else self.options.progress
        return self.prompting.wrap(
            backbone,
            self.material.train.shape[1:],
            label_texts=self.material.label_texts,
            seed=seed,
            device=choose_device(self.options.device),
            progress=shown and is_main_process(),
        )

    def finish(self, results: list[Result]) -> None:
        """Give the estimator its members' results."""
        models = [result.model for result in results]
        backbones = [model.backbone if isinstance(model, KLink) else model for model in models]
        material = self.material
        rows = [{"member": i, **row} for i, result in enumerate(results) for row in result.history]
        fitted = Fitted(
            material.preparation,
            material.target,
            Ensemble(backbones, isinstance(material.target, Classes)),
            self.settings | {"kept_epochs": [result.epoch for result in results]},
            self.reading,
            pd.DataFrame(rows),
            compact_knowledge(models[0]),
        )
        fitted.network.zero_grad()
        self.deliver(fitted)


def run_jobs(jobs: Sequence[Job], *, resume: bool = False, overwrite: bool = False) -> None:
    """Fit the jobs' estimators, on a GPU at once. Each gets what its own `fit` would give.

    Args:
        jobs: from the estimators' `job` methods.
        resume: continue from the checkpoints in the jobs' folders.
        overwrite: start afresh in folders that other runs have used.
    """
    if len({(str(job.options.device), job.options.deterministic) for job in jobs}) != 1:
        raise InputError("Jobs that run together must agree on device and deterministic.")
    if resume and any(job.folder is None for job in jobs):
        raise InputError("resume needs folder, the folder that the run's checkpoints went to.")
    options = replace(jobs[0].options, resume=resume, overwrite=overwrite)
    results = iter(fit_many([run for job in jobs for run in job.runs()], options))
    for job in jobs:
        job.finish(list(islice(results, job.plan.members)))


def _in_user_units(target: Quantity, outputs: np.ndarray, y: np.ndarray) -> dict[str, float]:
    return target.metrics(target.decode(y), target.decode(outputs))
