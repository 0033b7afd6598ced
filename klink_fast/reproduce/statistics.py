"""Whether a difference is more than the seeds' noise, and which methods cannot be told apart."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

ALPHA = 0.05


class Interval(NamedTuple):
    """A mean and the half-width of its 95% interval, which is NaN with only one seed."""

    mean: float
    margin: float


def paired_interval(differences: Sequence[np.ndarray]) -> Interval:
    """The mean over data sets of the mean difference, from each set's differences by seed.

    The sets and their test cases count as fixed, so this is Student's interval for one set and
    the Welch–Satterthwaite interval for several.
    """
    mean = float(np.mean([each.mean() for each in differences]))
    counts = np.array([len(each) for each in differences])
    if counts.min() < 2:
        return Interval(mean, math.nan)
    variances = np.array([each.var(ddof=1) for each in differences]) / counts
    if not variances.any():
        return Interval(mean, 0.0)
    freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    error = math.sqrt(variances.sum()) / len(differences)
    return Interval(mean, float(stats.t.isf(ALPHA / 2, freedom) * error))


def holm(p_values: np.ndarray) -> np.ndarray:
    """Holm's adjusted p-values, in the order given."""
    order = p_values.argsort()
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1)


def mean_ranks(accuracy: pd.DataFrame) -> pd.Series:
    """Each method's mean rank, best first, from (data sets, methods)."""
    return accuracy.rank(axis=1, ascending=False).mean().sort_values(kind="stable")


def cliques(accuracy: pd.DataFrame) -> list[tuple[int, int]]:
    """The longest runs of `mean_ranks` within which no two methods differ, as (first, last).

    Two differ if Wilcoxon's signed-rank test says so after Holm's correction over all pairs.
    """
    columns = accuracy[mean_ranks(accuracy).index].to_numpy().T
    pairs = list(combinations(range(len(columns)), 2))
    p_values = np.array([_wilcoxon(columns[a] - columns[b]) for a, b in pairs])
    differ = {pair for pair, p in zip(pairs, holm(p_values), strict=True) if p < ALPHA}
    runs: list[tuple[int, int]] = []
    for first in range(len(columns)):
        last = min((b for a, b in differ if a >= first), default=len(columns)) - 1
        if last > first and (not runs or last > runs[-1][1]):
            runs.append((first, last))
    return runs


def _wilcoxon(differences: np.ndarray) -> float:
    # Without rounding, floating point would break ties between equal differences.
    differences = differences.round(10)
    differences = differences[differences != 0]
    return float(stats.wilcoxon(differences).pvalue) if len(differences) else 1.0
