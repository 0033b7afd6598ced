"""Running the trials that a results file lacks."""

import hashlib
import json
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from klink_fast import __version__
from klink_fast.data import Dataset
from klink_fast.errors import InputError
from klink_fast.estimators import run_jobs
from klink_fast.estimators.jobs import Job
from klink_fast.estimators.runs import make_estimator
from klink_fast.reproduce.results import KEY, METRICS, Results
from klink_fast.reproduce.splits import RANDOM, Split, divide, read_parts, source_of
from klink_fast.reproduce.studies import STUDIES, Trial
from klink_fast.training import Cases, DivergedError, choose_device

_AT_ONCE_ON_A_GPU = 10
Row = dict[str, Any]


@dataclass(frozen=True)
class Setup:
    """What all the trials of one command share. Results of different setups are kept apart.

    Attributes:
        recipe, epochs, members, text_encoder: the estimator's.
    """

    recipe: str = "default"
    epochs: int | None = None
    members: int | None = None
    text_encoder: str | None = None

    def __str__(self) -> str:
        given = [f"{name} {value}" for name, value in vars(self).items() if value is not None]
        return ", ".join(given)


@dataclass(frozen=True, eq=False)
class _Fit:
    """A fit that is ready to run. Trials with one fingerprint are the same fit."""

    trial: Trial
    estimator: Any
    job: Job
    split: Split
    fingerprint: str


def run_trials(
    trials: Sequence[Trial],
    sources: Mapping[str, Mapping[str, Path]],
    results: Results,
    setup: Setup | None = None,
    *,
    best_epoch: bool = True,
    device: str = "auto",
) -> Iterator[Row]:
    """Run the trials that `results` lacks, add their rows to it, and yield each.

    A fit that was interrupted goes on from its checkpoint. One whose settings have changed since
    its row was written runs again, and one that another study has run is not repeated.

    Args:
        sources: the "train" and "test" paths of each data set.
        best_epoch: also give the authors' figure, which takes scoring the test set every epoch.
    """
    setup, place = setup or Setup(), choose_device(device)
    at_once = _AT_ONCE_ON_A_GPU if place.type == "cuda" else 1
    hardware = torch.cuda.get_device_name(place) if place.type == "cuda" else place.type
    parts = lru_cache(1)(lambda name: read_parts(sources[name]))
    facts = {"setup": str(setup), "device": hardware, "version": __version__}
    wave: list[_Fit] = []

    def finish_wave() -> Iterator[Row]:
        for fit, outcome in zip(wave, _run(wave), strict=True):
            results.add(row := fit.trial._asdict() | facts | outcome)
            shutil.rmtree(str(fit.job.folder), ignore_errors=True)
            yield row
        wave.clear()

    for trial in trials:
        fit = _prepare(trial, parts, setup, results.folder / "checkpoints", best_epoch, device)
        if any(fit.fingerprint == other.fingerprint for other in wave):
            yield from finish_wave()
        own = trial._asdict() | {"setup": str(setup)}
        known = _usable(results.read(), fit)
        if known.empty:
            wave.append(fit)
        elif not (known[KEY] == pd.Series(own)[KEY]).all(axis=1).any():
            results.add(row := known.iloc[-1].dropna().to_dict() | own)
            yield row
        if len(wave) == at_once:
            yield from finish_wave()
    yield from finish_wave()


def _prepare(
    trial: Trial,
    parts: Callable[[str], Any],
    setup: Setup,
    checkpoints: Path,
    best_epoch: bool,
    device: str,
) -> _Fit:
    study = STUDIES[trial.paper][trial.study]
    train, test = parts(source_of(trial.dataset))
    split = divide(trial.dataset, train, test, study.share, trial.seed)
    keywords = vars(setup) | study.variants[trial.variant]
    estimator = make_estimator(
        trial.paper, split.train, random_state=trial.seed, device=device, **keywords
    )
    # K-Link's authors choose the epoch of a random split on its validation cases.
    watched = best_epoch and not trial.dataset.endswith(RANDOM)
    try:
        job = estimator.job(
            split.train, validation=split.validation, watch=split.test if watched else None
        )
    except InputError as error:
        raise InputError(f"{trial.dataset}, {trial.variant}: {error}") from None
    fingerprint = _fingerprint(trial.dataset, job, split.test)
    folder = checkpoints / (fingerprint + "-watched" * watched)
    return _Fit(trial, estimator, replace(job, folder=folder), split, fingerprint)


def _fingerprint(dataset: str, job: Job, test: Dataset) -> str:
    """Changes with any setting and with any case."""
    preparation, target = job.material.preparation, job.material.target
    scored = Cases(preparation.array(preparation.admit(test)), target.encode(np.asarray(test.y)))
    facts = [dataset, job.settings, job.material.train.fingerprint, scored.fingerprint]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:12]


def _usable(rows: pd.DataFrame, fit: _Fit) -> pd.DataFrame:
    """The rows that hold all that this fit would give."""
    rows = rows[rows.fingerprint == fit.fingerprint]
    if fit.job.material.watch is None:
        return rows
    return rows[rows.filter(like="authors_").notna().any(axis=1) | (rows.status != "done")]


def _run(wave: list[_Fit]) -> list[Row]:
    if not wave:
        return []
    start = time.perf_counter()
    try:
        run_jobs([fit.job for fit in wave], resume=True)
        outcomes = [_figures(fit) | {"status": "done"} for fit in wave]
    except DivergedError:
        # A sweep of the rate is bound to meet this. The others' checkpoints are finished ones.
        outcomes = [_run([fit])[0] for fit in wave] if wave[1:] else [{"status": "diverged"}]
    seconds = round((time.perf_counter() - start) / len(wave), 1)
    return [
        outcome
        | {"epochs": fit.job.plan.training.epochs, "members": fit.job.plan.members}
        | {"seconds": seconds, "fingerprint": fit.fingerprint}
        for fit, outcome in zip(wave, outcomes, strict=True)
    ]


def _figures(fit: _Fit) -> dict[str, float]:
    protocol = "authors" if fit.trial.dataset.endswith(RANDOM) else "honest"
    figures = {f"{protocol}_{k}": v for k, v in fit.estimator.evaluate(fit.split.test).items()}
    if fit.job.material.watch is not None:
        figures |= {f"authors_{k}": v for k, v in best_test_epoch(fit.estimator.history_).items()}
    return figures


def best_test_epoch(history: pd.DataFrame) -> dict[str, float]:
    """The authors' protocol: a network's figures at its best test epoch, as a mean of members."""
    merit = history.watch_accuracy if "watch_accuracy" in history else -history.watch_rmse
    best = history.loc[merit.groupby(history.member).idxmax()]
    return {m: float(np.mean(best[f"watch_{m}"])) for m in METRICS if f"watch_{m}" in best}
