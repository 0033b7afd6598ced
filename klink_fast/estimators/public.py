"""The four estimators, and `load`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from klink_fast.data import Dataset, Description
from klink_fast.errors import InputError
from klink_fast.estimators.base import Classifier, Estimator, Regressor
from klink_fast.estimators.networks import Factory
from klink_fast.estimators.prompting import Prompting
from klink_fast.estimators.readings import check_sensor_names
from klink_fast.estimators.saving import load_model, locate
from klink_fast.knowledge import DEFAULT_TEXT_ENCODER
from klink_fast.models.alignment import Alignment
from klink_fast.training import choose_device


class TodyNetClassifier(Classifier):
    """TodyNet for class labels. See `Estimator` for the arguments."""

    _paper = "TodyNet"


class TodyNetRegressor(Regressor):
    """TodyNet for a continuous target. See `Estimator` for the arguments."""

    _paper = "TodyNet"


@dataclass(kw_only=True, eq=False, repr=False)
class KLinkEstimator(Estimator):
    """A backbone trained under K-Link. See `Estimator` for the other arguments.

    Words left at None are taken from the `Dataset`'s description and column names.

    Args:
        task: what is predicted, such as "human activity recognition".
        sensor_names: what each sensor measures.
        label_names: what each class means, by label or in the labels' sorted order.
        backbone: "fcstgnn", "todynet", "hiercorrpool", "hagcn", or a class or function that
            builds your own module from (num_sensors, length, num_outputs).
        text_encoder: a Hugging Face model's name or folder. Only `fit` uses it.
        alignment: an `Alignment`, a dictionary of its fields, or the name of an ablation in
            `ALIGNMENTS`. "none" trains the backbone alone.
    """

    task: str | None = None
    sensor_names: Sequence[str] | None = None
    label_names: Mapping[Any, str] | Sequence[str] | None = None
    backbone: str | Factory = "fcstgnn"
    text_encoder: str | os.PathLike[str] = DEFAULT_TEXT_ENCODER
    alignment: Alignment | str | Mapping[str, Any] = "default"

    _paper = "KLink"

    @property
    def knowledge_(self) -> np.ndarray | None:
        """The leading components of the sensors' prompt features: (slots, sensors, width).

        None if the alignment has no use for them.
        """
        return self._state.knowledge

    def _backbone(self) -> str | Factory:
        return self.backbone

    def _with_words(self, data: Dataset) -> tuple[Dataset, Prompting]:
        if not isinstance(self.task, str | None):
            raise InputError(
                f"task is {self.task!r}, but must be text that says what is predicted."
            )
        given = data.description or Description()
        sensors: Any = given.sensors or data.sensor_names
        if self.sensor_names is not None:
            sensors = check_sensor_names(self.sensor_names, data.num_sensors)
            data = replace(data, sensor_names=data.sensor_names or sensors)
        labels = self.label_names
        if labels is None and self._classifies:
            labels = given.labels or None
        alignment = Alignment.of(self.alignment)
        task, continuous = self.task or given.task, not self._classifies
        return data, Prompting(task, sensors, labels, continuous, self.text_encoder, alignment)


class KLinkClassifier(KLinkEstimator, Classifier):
    """K-Link for class labels. See `KLinkEstimator` and `Estimator` for the arguments."""


class KLinkRegressor(KLinkEstimator, Regressor):
    """K-Link for a continuous target. See `KLinkEstimator` and `Estimator` for the arguments."""


ESTIMATORS: dict[str, type[Classifier | Regressor]] = {
    kind.__name__: kind
    for kind in (TodyNetClassifier, TodyNetRegressor, KLinkClassifier, KLinkRegressor)
}


def load(
    source: str | os.PathLike[str],
    device: str = "auto",
    *,
    backbone: Factory | None = None,
    revision: str | None = None,
) -> Any:
    """Open a saved model. Nothing in it is unpickled or run, and no language model is needed.

    Args:
        source: a folder, or the id of a repository on the Hugging Face Hub.
        device: where the model predicts, whatever it was trained on.
        backbone: the class or function that built it, if the backbone is your own.
        revision: a branch, tag or commit of the Hub repository.
    """
    folder, place = locate(source, revision), choose_device(device)
    name, parameters, fitted = load_model(folder, backbone)
    kind = ESTIMATORS.get(str(name))
    if kind is None or kind._classifies != fitted.network.classifies:
        raise InputError(f"{folder} is corrupt: {name!r} is not the estimator that it holds.")
    estimator = kind()
    known = parameters.keys() & estimator.get_params().keys()
    estimator.set_params(**{key: parameters[key] for key in known} | {"device": device})
    fitted.network.to(place)
    estimator._adopt(fitted)
    return estimator
