"""scikit-learn estimators: validate, prepare, fit, predict, save and load."""

from klink_fast.estimators.base import Estimator
from klink_fast.estimators.jobs import run_jobs
from klink_fast.estimators.public import (
    KLinkClassifier,
    KLinkEstimator,
    KLinkRegressor,
    TodyNetClassifier,
    TodyNetRegressor,
    load,
)

__all__ = [
    "Estimator",
    "KLinkClassifier",
    "KLinkEstimator",
    "KLinkRegressor",
    "TodyNetClassifier",
    "TodyNetRegressor",
    "load",
    "run_jobs",
]
