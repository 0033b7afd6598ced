"""A run: data files in, and a folder out that holds the model, its figures and its origin."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import clone

from klink_fast.data import Dataset, demo_data, has_test, read, read_split
from klink_fast.errors import InputError
from klink_fast.estimators.jobs import Job, run_jobs
from klink_fast.estimators.public import ESTIMATORS
from klink_fast.estimators.readings import labelled
from klink_fast.estimators.saving import earlier_model, json_bytes
from klink_fast.estimators.targets import Classes
from klink_fast.models.alignment import ALIGNMENTS
from klink_fast.training import write_atomically
from klink_fast.training.checkpoint import CHECKPOINT_NAME
from klink_fast.training.processes import on_main

METRICS, ORIGIN = "metrics.json", "run.json"
MODELS = {"todynet": "TodyNet", "klink": "KLink"}
TODYNET_ABLATIONS: dict[str, dict[str, Any]] = {
    "no-graph": {"graph": "none"},
    "static-graph": {"graph": "static"},
    "frozen-graph": {"graph": "frozen"},
    "no-pooling": {"pooling": False},
}
# No set of the UCR and UEA archives has more classes.
MOST_LIKELY_CLASSES = 60


@dataclass(frozen=True)
class Origin:
    """Where a run's data comes from.

    Attributes:
        train: A file, a folder or a data set's name; None for the demo's data.
        test: The same. If None, the test part of `train`, if it has one.
        folder: Where named data sets lie.
        description: A TOML file of the task, sensors and labels in words.
        options: For `klink_fast.data.read`.
    """

    train: str | None = None
    test: str | None = None
    folder: str | None = None
    description: str | None = None
    options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of_run(cls, run: str | os.PathLike[str]) -> Self:
        """The origin that the run folder `run` records."""
        path = Path(run).expanduser() / ORIGIN
        try:
            return cls(**json.loads(path.read_bytes())["data"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} does not say where the run's data is: {error}") from None

    def read(self) -> tuple[Dataset, Dataset | None]:
        """The training data, and the test data if there is any."""
        if self.train is None:
            return demo_data()
        options = {"folder": self.folder, "description": self.description, **self.options}
        if self.test is None:
            return read_split(self.train, **options)
        train = read(self.train, **options)
        return train, read_new(self.test, train.options, folder=self.folder)

    def absolute(self) -> Self:
        """This origin as it can be read from any working directory."""
        known = replace(self, folder=self.folder or os.environ.get("KLINK_FAST_DATA"))
        names = ("train", "test", "folder", "description")
        paths = {name: Path(v).expanduser() for name in names if (v := getattr(known, name))}
        changes: Any = {name: str(path.resolve()) for name, path in paths.items() if path.exists()}
        return replace(known, **changes)


def read_new(
    source: str, like: dict[str, Any], folder: str | None = None, **options: Any
) -> Dataset:
    """Read `source` as a training file was read; its test part, if it has two parts."""
    split = "test" if has_test(source, folder) else None
    return read(source, split=split, folder=folder, like=like, **options)


def make_estimator(
    model: str, data: Dataset, ablations: Sequence[str] = (), **parameters: Any
) -> Any:
    """The classifier or the regressor, as `data` needs, of the model "todynet" or "klink".

    Args:
        ablations: names in `TODYNET_ABLATIONS`, and at most one in `ALIGNMENTS`.
        parameters: the estimator's; those that are None keep their defaults.
    """
    if model not in MODELS:
        raise InputError(f"--model is {model!r}, but must be 'todynet' or 'klink'.")
    kind = "Regressor" if _is_regression(data) else "Classifier"
    estimator = ESTIMATORS[MODELS[model] + kind]()
    given = {name: value for name, value in parameters.items() if value is not None}
    if model == "todynet" and given.get("backbone") == "todynet":
        del given["backbone"]
    if foreign := sorted(given.keys() - estimator.get_params().keys()):
        raise InputError(f"--{foreign[0].replace('_', '-')} needs --model klink.")
    for name in ablations:
        _ablate(name, model, given)
    return estimator.set_params(**given)


def _is_regression(data: Dataset) -> bool:
    if data.y is None:
        raise InputError(f"{data.name} has no labels to train on. In a table, --label names them.")
    values = len(np.unique(data.y))
    if data.continuous is None and values > min(MOST_LIKELY_CLASSES, max(10, len(data) / 2)):
        raise InputError(
            f"The labels are {values} different whole numbers, which may be a quantity or "
            "classes. Say which, with --regression or --classification."
        )
    return bool(data.continuous)


def _ablate(name: str, model: str, parameters: dict[str, Any]) -> None:
    if name in TODYNET_ABLATIONS:
        if model == "klink" and parameters.get("backbone") != "todynet":
            raise InputError(f"--ablation {name} needs TodyNet, as the model or the backbone.")
        options, change = parameters.get("backbone_options", {}), TODYNET_ABLATIONS[name]
        if change.keys() & options.keys():
            raise InputError(f"--ablation {name} conflicts with another setting of {[*change]}.")
        parameters["backbone_options"] = options | change
    elif name not in ALIGNMENTS:
        names = ", ".join([*TODYNET_ABLATIONS, *ALIGNMENTS])
        raise InputError(f"--ablation is {name!r}, but must be one of {names}.")
    elif model != "klink":
        raise InputError(f"--ablation {name} needs --model klink.")
    elif parameters.setdefault("alignment", name) != name:
        raise InputError(f"--ablation {name} conflicts with another setting of the alignment.")


def free_folder(folder: Path) -> Path:
    """`folder` if it is absent or empty, and else the first such of `folder`-2, `folder`-3 ..."""
    paths = (folder if n == 1 else Path(f"{folder}-{n}") for n in count(1))
    return on_main(lambda: next(p for p in paths if not (p.is_file() or any(p.glob("*")))))


def train_run(
    estimator: Any,
    train: Dataset,
    test: Dataset | None,
    folder: Path,
    origin: Origin,
    *,
    seeds: int = 1,
    watch_test: bool = False,
    resume: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Fit `estimator`, write the run to `folder`, and return its figures.

    The test data is checked first and scored last, and has no effect on the weights.

    Args:
        origin: where `train` and `test` came from.
        seeds: how many runs, with seeds counted up from the estimator's. The first is in `folder`
            itself, and each other in its subfolder seed-N.
        watch_test: also score the test data after each epoch, in the history.
    """
    if seeds < 1:
        raise InputError(f"--seeds is {seeds}, but must be 1 or more.")
    estimators, folders = [estimator], [folder]
    for offset in range(1, seeds):
        seed = estimator.random_state + offset
        estimators.append(clone(estimator).set_params(random_state=seed))
        folders.append(folder / f"seed-{seed}")
    for place in folders:
        on_main(partial(_check_folder, place, resume, overwrite))
    jobs: list[Job] = []
    for each, place in zip(estimators, folders, strict=True):
        job = each.job(train, watch=test if watch_test else None, folder=place)
        # With no split to draw, every seed has the same cases, and the device needs one copy.
        shares = jobs and not job.plan.validation_fraction
        jobs.append(replace(job, material=jobs[0].material) if shares else job)
    if test is not None:
        _check_test(jobs[0], test)
    run_jobs(jobs, resume=resume, overwrite=overwrite)
    return on_main(lambda: _record(estimators, folders, train, test, origin))


def _check_folder(folder: Path, resume: bool, overwrite: bool) -> None:
    has_checkpoint = (folder / CHECKPOINT_NAME).exists()
    used = earlier_model(folder) or any((folder / name).exists() for name in (METRICS, ORIGIN))
    if (used or has_checkpoint) and not overwrite and not (resume and has_checkpoint):
        ways = "--resume continues it and " * has_checkpoint + "--overwrite replaces it"
        raise InputError(f"{folder} already holds a run. {ways}; or choose another --out.")


def _check_test(job: Job, test: Dataset) -> None:
    target = job.material.target
    try:
        job.material.preparation.admit(test)
        encoded = target.encode(labelled(test, None))
    except InputError as error:
        raise InputError(f"The test data does not suit the training data. {error}") from None
    if isinstance(target, Classes) and encoded.min() >= target.outputs:
        raise InputError(
            f"The test data has none of the training labels, such as {target.labels.tolist()[0]!r}."
        )


def _record(
    estimators: list[Any], folders: list[Path], train: Dataset, test: Dataset | None, origin: Origin
) -> dict[str, Any]:
    # Every model is saved before any is scored, so that no failure in scoring can lose one.
    for estimator, folder in zip(estimators, folders, strict=True):
        estimator.save(folder)
        (folder / METRICS).unlink(missing_ok=True)
        write_atomically(folder / ORIGIN, json_bytes({"data": origin.absolute()}))
    split, data = ("train", train) if test is None else ("test", test)
    figures = [estimator.evaluate(data) for estimator in estimators]
    records = [
        {**each, "split": split, "cases": len(data), "seed": estimator.settings_["seed"]}
        for estimator, each in zip(estimators, figures, strict=True)
    ]
    if len(records) > 1:
        records[0]["seeds"] = _summary(figures, [record["seed"] for record in records])
    for record, folder in zip(records, folders, strict=True):
        write_atomically(folder / METRICS, json_bytes(finite_or_none(record)))
    return records[0]


def _summary(figures: list[dict[str, float]], seeds: list[int]) -> dict[str, Any]:
    columns = {name: [each[name] for each in figures] for name in figures[0]}
    with np.errstate(all="ignore"):
        return {
            "each": {str(seed): each for seed, each in zip(seeds, figures, strict=True)},
            "mean": {name: float(np.mean(values)) for name, values in columns.items()},
            "std": {name: float(np.std(values, ddof=1)) for name, values in columns.items()},
        }


def finite_or_none(value: Any) -> Any:
    """Figures fit for JSON, which has no infinity. C-MAPSS's Score overflows on large errors."""
    if isinstance(value, Mapping):
        return {name: finite_or_none(item) for name, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
