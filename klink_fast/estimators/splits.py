"""Holding out validation cases that share nothing with the training cases."""

import numpy as np

from klink_fast.data import Windows
from klink_fast.errors import InputError
from klink_fast.estimators.readings import Readings
from klink_fast.estimators.targets import distinct


def validation_split(
    X: Readings, strata: np.ndarray, groups: np.ndarray | None, fraction: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the training cases and of the validation cases.

    Whole groups are held out if there are several. Otherwise each stratum gives its share: its
    latest windows if `X` is a log, and random cases if not. Every stratum keeps a training case,
    and a training window that overlaps a validation window is used for neither.

    Args:
        X: the cases.
        strata: (cases,) each case's class index, or zeros.
        groups: (cases,) each case's engine or subject, or None.
        fraction: the share of the cases to hold out.
        seed: fixes the choice.
    """
    random = np.random.default_rng(seed)
    group_index = None if groups is None else distinct(groups, "groups")[1]
    if group_index is not None and group_index.any():
        held = _whole_groups(strata, group_index, fraction, random)
    else:
        order = X.starts.argsort() if isinstance(X, Windows) else random.permutation(len(X))
        held = _last_of_each_stratum(strata, order, fraction)
    kept = ~X.overlaps(X[held]) if isinstance(X, Windows) else ~held
    if not held.any() or len(np.unique(strata[kept])) < len(np.unique(strata)):
        raise InputError(
            f"validation_fraction is {fraction}, but the {len(X)} cases cannot be split so that "
            "validation shares no group or reading with training and every class is still "
            "trained. Use validation_fraction=0, or give validation data of your own."
        )
    return np.flatnonzero(kept), np.flatnonzero(held)


def _whole_groups(
    strata: np.ndarray, groups: np.ndarray, fraction: float, random: np.random.Generator
) -> np.ndarray:
    left = np.bincount(strata)
    members = np.split(groups.argsort(kind="stable"), np.bincount(groups).cumsum()[:-1])
    held, wanted = np.zeros(len(groups), dtype=bool), fraction * len(groups)
    for group in random.permutation(len(members)):
        rest = left - np.bincount(strata[members[group]], minlength=len(left))
        if rest.all():
            held[members[group]], left = True, rest
            if (wanted := wanted - len(members[group])) <= 0:
                break
    return held


def _last_of_each_stratum(strata: np.ndarray, order: np.ndarray, fraction: float) -> np.ndarray:
    held = np.zeros(len(strata), dtype=bool)
    for stratum in np.unique(strata):
        cases = order[strata[order] == stratum]
        count = min(max(round(fraction * len(cases)), 1), len(cases) - 1)
        held[cases[len(cases) - count :]] = True
    return held
