"""The estimators as aeon's own, for its pipelines, ensembles and benchmarks. Needs aeon."""

from typing import Any, ClassVar

import numpy as np
from aeon.classification import BaseClassifier
from aeon.regression import BaseRegressor
from sklearn.base import clone

from klink_fast.estimators.public import TodyNetClassifier, TodyNetRegressor

_TAGS = {
    "X_inner_type": ["np-list", "numpy3D"],
    "capability:multivariate": True,
    "capability:unequal_length": True,
    "capability:missing_values": True,
    "algorithm_type": "deeplearning",
}


class _Adapter:
    _default: ClassVar[Any]

    def __init__(self, estimator: Any = None, random_state: Any = None) -> None:
        self.estimator, self.random_state = estimator, random_state
        super().__init__()

    def _fit(self, X: Any, y: np.ndarray) -> Any:
        estimator = self._default() if self.estimator is None else clone(self.estimator)
        if self.random_state is not None:
            estimator.set_params(random_state=self.random_state)
        self.estimator_ = estimator.fit(X, y)
        return self

    def _predict(self, X: Any) -> np.ndarray:
        return self.estimator_.predict(X)

    @classmethod
    def _get_test_params(cls, parameter_set: str = "default") -> dict[str, Any]:
        """aeon's checks build their instances from this."""
        sizes = {"widths": (4,), "kernel_sizes": (3,)}
        return {"estimator": cls._default(epochs=1, backbone_options=sizes)}


class AeonClassifier(_Adapter, BaseClassifier):
    """One of this library's classifiers as an aeon classifier.

    Args:
        estimator: by default a `TodyNetClassifier`. Its fitted clone is `estimator_`.
        random_state: replaces the estimator's own, unless it is None.
    """

    _tags = _TAGS
    _default = TodyNetClassifier

    def _predict_proba(self, X: Any) -> np.ndarray:
        return self.estimator_.predict_proba(X)


class AeonRegressor(_Adapter, BaseRegressor):
    """One of this library's regressors as an aeon regressor; see `AeonClassifier`."""

    _tags = _TAGS
    _default = TodyNetRegressor
