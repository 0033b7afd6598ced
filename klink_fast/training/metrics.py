"""The figures that both papers report. Each takes the truth, then the prediction.

They run after every epoch, where scikit-learn's checks would take longer than a small epoch.
"""

import numpy as np
from numpy.typing import ArrayLike

from klink_fast.errors import InputError


def _paired(y: ArrayLike, predicted: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    # Flat, or (cases, 1) against (cases,) would broadcast into a wrong figure.
    y, predicted = np.ravel(y), np.ravel(predicted)
    if len(y) != len(predicted) or not len(y):
        raise InputError(
            f"y has {len(y)} values and predicted {len(predicted)}, but each case needs both."
        )
    return y, predicted


def _errors(y: ArrayLike, predicted: ArrayLike) -> np.ndarray:
    y, predicted = _paired(y, predicted)
    return predicted.astype(np.float64) - y.astype(np.float64)


def accuracy(y: ArrayLike, predicted: ArrayLike) -> float:
    """The share of cases that got their own label."""
    y, predicted = _paired(y, predicted)
    return float(np.mean(y == predicted))


def macro_f1(y: ArrayLike, predicted: ArrayLike) -> float:
    """The mean F1 over the labels that occur in either argument."""
    _, codes = np.unique(np.concatenate(_paired(y, predicted)), return_inverse=True)
    return _index_metrics(*codes.reshape(2, -1))["macro_f1"]


def _index_metrics(y: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    occurrences = np.bincount(np.concatenate([y, predicted]))
    hits = np.bincount(y[y == predicted], minlength=len(occurrences))
    f1 = 2 * hits / np.maximum(occurrences, 1)
    return {
        "accuracy": float(hits.sum() / len(y)),
        "macro_f1": float(f1.sum() / np.count_nonzero(occurrences)),
    }


def rmse(y: ArrayLike, predicted: ArrayLike) -> float:
    """The root of the mean squared error."""
    return float(np.sqrt(np.mean(np.square(_errors(y, predicted)))))


def cmapss_score(y: ArrayLike, predicted: ArrayLike) -> float:
    """C-MAPSS's Score of remaining lives in cycles: a sum in which late guesses cost more."""
    errors = _errors(y, predicted)
    with np.errstate(over="ignore"):
        return float(np.expm1(np.where(errors < 0, -errors / 13, errors / 10)).sum())


def classification_metrics(logits: np.ndarray, y: np.ndarray) -> dict[str, float]:
    return _index_metrics(y, logits.argmax(1))


def regression_metrics(predicted: np.ndarray, y: np.ndarray) -> dict[str, float]:
    return {"rmse": rmse(y, predicted)}
