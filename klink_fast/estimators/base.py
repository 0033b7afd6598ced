"""What the four estimators share."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags, TransformerTags, check_random_state
from torch import nn

from klink_fast.data import Dataset
from klink_fast.errors import InputError
from klink_fast.estimators.fitted import Fitted
from klink_fast.estimators.jobs import Job, run_jobs
from klink_fast.estimators.material import Material
from klink_fast.estimators.networks import Architecture, Factory, backbone_name
from klink_fast.estimators.prompting import Prompting
from klink_fast.estimators.readings import as_dataset, labelled, lengths
from klink_fast.estimators.recipes import RECIPES, Plan, default_plan, paper_plan
from klink_fast.estimators.saving import plain, save_model
from klink_fast.estimators.targets import Classes, Quantity, as_quantities
from klink_fast.training import Options, choose_device, from_main

# With `patience` and nothing to validate on, this share of the cases is held out.
EARLY_STOPPING_FRACTION = 0.2


@dataclass(kw_only=True, eq=False, repr=False)
class Estimator(BaseEstimator):
    """A scikit-learn estimator for multivariate time series. None means "as the recipe says".

    `X` is an array (cases, sensors, time), or (cases, time) for one sensor; a list of
    (sensors, time) arrays of any lengths; `Windows`; or a `Dataset`, which brings its own y,
    groups, sensor names and description. NaN marks a missing reading.

    Args:
        recipe: "default", or "paper" for the settings that the model's paper gives.
        epochs, batch_size, learning_rate, weight_decay: as usual.
        scaling: "standard", "minmax" or "none", for each sensor and operating condition.
        validation_fraction: the share of the cases, in whole groups, that chooses the epoch.
        patience: stop after so many epochs with no gain on the validation cases.
        members: how many networks are trained and averaged.
        recipe_options: any other field of `klink_fast.training.Recipe`.
        backbone_options: keywords of the backbone, such as {"slots": 6}.
        adjacency: TodyNet's graph, if it is known: (sensors, sensors), dense or sparse.
        random_state: the seed. None or a `RandomState` draws one.
        device: "auto", "cpu", "cuda" or the like of "cuda:1".
        deterministic: give the same bits each time on a GPU, as the CPU always does.
        progress: show a bar; by default, if standard error is a terminal.
    """

    recipe: str = "default"
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    weight_decay: float | None = None
    scaling: str | None = None
    validation_fraction: float | None = None
    patience: int | None = None
    members: int | None = None
    recipe_options: Mapping[str, Any] | None = None
    backbone_options: Mapping[str, Any] | None = None
    adjacency: Any = None
    random_state: Any = 0
    device: str = "auto"
    deterministic: bool = False
    progress: bool | None = None

    _paper: ClassVar[str]
    _classifies: ClassVar[bool]

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        groups: Any = None,
        validation: Any = None,
        watch: Any = None,
        folder: str | os.PathLike[str] | None = None,
        resume: bool = False,
        overwrite: bool = False,
    ) -> Self:
        """Train a new model. If this fails, the estimator stays as it was.

        Args:
            groups: each case's engine or subject. A validation split holds out whole groups.
            validation: a `Dataset` or a pair (X, y) that chooses the epoch, in place of a split.
            watch: the same, but only scored in `history_`. It has no effect on the weights.
            folder: where checkpoints and logs go.
            resume: continue from the checkpoint in `folder`, with the same data and settings.
            overwrite: start afresh in a `folder` that another run has used.
        """
        job = self.job(X, y, groups=groups, validation=validation, watch=watch, folder=folder)
        run_jobs([job], resume=resume, overwrite=overwrite)
        return self

    def job(
        self,
        X: Any,
        y: Any = None,
        *,
        groups: Any = None,
        validation: Any = None,
        watch: Any = None,
        folder: str | os.PathLike[str] | None = None,
    ) -> Job:
        """The first half of `fit`: all checks, and no training. `run_jobs` does the rest."""
        choose_device(self.device)
        data, prompting = self._with_words(as_dataset(X, y, groups))
        if len(data) < 2:
            raise InputError("X has 1 case, but training needs at least 2.")
        plan, seed = self._plan(data, validation is not None), self._seed()
        material = Material.prepare(
            data,
            plan,
            seed,
            classifies=self._classifies,
            describe=None if prompting is None else prompting.describe,
            validation=validation,
            watch=watch,
        )
        architecture = Architecture(
            self._backbone(),
            *material.train.shape[1:],
            material.target.outputs,
            plan.backbone_options,
            self.adjacency,
        )
        settings = vars(plan) | architecture.settings()
        settings |= {"cases": len(material.train), "seed": seed}
        if prompting is not None:
            settings |= prompting.settings(material.label_texts)
        options = Options(
            device=self.device, deterministic=self.deterministic, progress=self.progress
        )
        return Job(
            material,
            architecture,
            plan,
            prompting,
            options,
            folder,
            plain(settings),
            data.options,
            self._adopt,
        )

    def transform(self, X: Any) -> np.ndarray:
        """The learned features before the last layer: (cases, members · width)."""
        return self._state.run(X, "embed")

    def fit_transform(self, X: Any, y: Any = None, **options: Any) -> np.ndarray:
        """`fit`, then `transform` of the same cases."""
        return self.fit(X, y, **options).transform(X)

    def prepare(self, X: Any) -> np.ndarray:
        """`X` as the backbones take it: scaled, filled, and (cases, sensors, time)."""
        preparation = self._state.preparation
        return preparation.array(preparation.admit(X))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model to `folder`, which `load` opens. Other files there are left alone."""
        parameters = self.get_params(deep=False) | {"adjacency": None}
        if not isinstance(self.random_state, Integral | None):
            parameters["random_state"] = self.settings_["seed"]
        name = f"{self._paper}{'Classifier' if self._classifies else 'Regressor'}"
        save_model(Path(folder).expanduser(), name, plain(parameters), self._state)

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write the model, with its scaling and gap filling, as an ONNX file for any batch size."""
        from klink_fast.estimators.export import export_onnx

        export_onnx(self._state, Path(path).expanduser())

    @property
    def backbones_(self) -> list[nn.Module]:
        """The trained networks, one for each member. They take what `prepare` gives."""
        return list(self._state.network.members)

    @property
    def sensor_names_(self) -> list[str] | None:
        """The names by which a `Dataset`'s sensors are matched, if training had any."""
        return self._state.preparation.sensor_names

    @property
    def settings_(self) -> dict[str, Any]:
        """Every setting of the fit, with what the recipe or the data decided filled in."""
        return self._state.settings

    @property
    def history_(self) -> pd.DataFrame:
        """The logged figures: a row for each member and epoch."""
        return self._state.history

    @property
    def reading_(self) -> dict[str, Any]:
        """How the training file was read: `read(path, like=model.reading_)` does the same."""
        return self._state.reading

    @property
    def _state(self) -> Fitted:
        try:
            return self.fitted_
        except AttributeError:
            name = type(self).__name__
            raise NotFittedError(f"This {name} has not been fitted; call fit first.") from None

    def _adopt(self, fitted: Fitted) -> None:
        self.fitted_ = fitted

    def _backbone(self) -> str | Factory:
        return "todynet"

    def _with_words(self, data: Dataset) -> tuple[Dataset, Prompting | None]:
        return data, None

    def _plan(self, data: Dataset, has_validation: bool) -> Plan:
        if self.recipe not in RECIPES:
            raise InputError(f"recipe is {self.recipe!r}, but must be one of {RECIPES}.")
        for name in ("recipe_options", "backbone_options"):
            if not isinstance(value := getattr(self, name), Mapping | None):
                raise InputError(f"{name} is {value!r}, but must be a dictionary.")
        backbone = backbone_name(self._backbone())
        if self.recipe == "paper":
            plan = paper_plan(self._paper, not self._classifies)
        else:
            shape = len(data), data.num_sensors, max(lengths(data.X))
            plan = default_plan(backbone, shape, self._classifies)
            if self.scaling not in (None, plan.scaling):
                # The recipe's noise is measured in standard deviations.
                plan = plan.but({"noise": 0.0})
        names = ("epochs", "batch_size", "weight_decay", "patience", "scaling", "members")
        changes = {name: getattr(self, name) for name in names}
        changes |= {"rate": self.learning_rate, "backbone_options": self.backbone_options}
        plan = plan.but(self.recipe_options or {}).but(changes)
        fraction = self.validation_fraction
        if has_validation and fraction:
            raise InputError("Give either validation data or a validation_fraction, not both.")
        if has_validation:
            fraction = 0.0
        elif plan.training.patience and fraction == 0:
            raise InputError("patience needs validation cases, but validation_fraction is 0.")
        elif plan.training.patience and fraction is None:
            fraction = plan.validation_fraction or EARLY_STOPPING_FRACTION
        return plan.but({"validation_fraction": fraction})

    def _seed(self) -> int:
        state = self.random_state
        if isinstance(state, Integral) and 0 <= int(state) < 2**63:
            return int(state)
        if not isinstance(state, np.random.RandomState | None):
            raise InputError(f"random_state is {state!r}, but must be a whole number from 0 up.")
        return from_main(int(check_random_state(state).randint(2**31 - 1)))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = tags.input_tags.allow_nan = True
        tags.transformer_tags = TransformerTags(preserves_dtype=["float32"])
        return tags


class Classifier(ClassifierMixin, Estimator):
    """An estimator of class labels, which come back as the user gave them."""

    _classifies = True

    @property
    def classes_(self) -> np.ndarray:
        """The labels, sorted, in the order of `predict_proba`'s columns."""
        return self._classes.labels

    @property
    def _classes(self) -> Classes:
        target = self._state.target
        assert isinstance(target, Classes)
        return target

    def predict_proba(self, X: Any) -> np.ndarray:
        """(cases, classes)."""
        probabilities = self._state.run(X).astype(np.float64)
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest label of each case."""
        return self.classes_[self._state.run(X).argmax(axis=1)]

    def evaluate(self, X: Any, y: Any = None) -> dict[str, float]:
        """The "accuracy" and the "macro_f1"."""
        predicted = self._state.run(X).argmax(axis=1)
        return self._classes.metrics(self._classes.encode(labelled(X, y)), predicted)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The accuracy."""
        hits = self._state.run(X).argmax(axis=1) == self._classes.encode(labelled(X, y))
        return float(np.average(hits, weights=sample_weight))


class Regressor(RegressorMixin, Estimator):
    """An estimator of one number for each case, in the units of y."""

    _classifies = False

    def predict(self, X: Any) -> np.ndarray:
        """(cases,)."""
        state = self._state
        assert isinstance(state.target, Quantity)
        return state.target.decode(state.run(X))

    def evaluate(self, X: Any, y: Any = None) -> dict[str, float]:
        """The "rmse", and C-MAPSS's "score", which has a meaning only for remaining life."""
        predicted = self.predict(X)
        return Quantity.metrics(as_quantities(labelled(X, y)), predicted)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """R², as for any scikit-learn regressor."""
        return float(super().score(X, as_quantities(labelled(X, y)), sample_weight))
