"""A benchmark's training and test cases, divided honestly or as K-Link's authors divide them."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from klink_fast.data import Dataset, read
from klink_fast.errors import InputError
from klink_fast.estimators.readings import take
from klink_fast.estimators.splits import validation_split
from klink_fast.estimators.targets import distinct

#: After a data set's name: all its cases, shuffled and cut 60/20/20.
RANDOM = "-random"
TEST_SHARE = 0.2


class Split(NamedTuple):
    """Only the authors' random split has validation cases."""

    train: Dataset
    test: Dataset
    validation: Dataset | None = None


def source_of(dataset: str) -> str:
    """The name that a benchmark's files go by."""
    return dataset.removesuffix(RANDOM)


def read_parts(paths: Mapping[str, Path]) -> tuple[Dataset, Dataset | None]:
    """The training part, and the test part if `paths` has one."""
    train = read(paths["train"])
    test = read(paths["test"], like=train.options) if "test" in paths else None
    if train.y is None or (test is not None and test.y is None):
        raise InputError(f"{train.name} lacks labels for its training or its test cases.")
    return train, test


def divide(dataset: str, train: Dataset, test: Dataset | None, share: float, seed: int) -> Split:
    """The cases of one seed, the same for every variant.

    A set with no test part gives up a fifth of its subjects as one.

    Args:
        dataset: the benchmark's name.
        share: how much of the training data to keep, in whole subjects or engines if it has any.
    """
    if dataset.endswith(RANDOM):
        split = _at_random(train if test is None else _joined(train, test), seed)
    elif test is None:
        split = Split(*hold_out(train, TEST_SHARE, seed))
    else:
        split = Split(train, test)
    if share < 1:
        split = split._replace(train=hold_out(split.train, share, seed)[1])
    return split


def _subset(data: Dataset, cases: np.ndarray) -> Dataset:
    groups = None if data.groups is None else data.groups[cases]
    y = np.asarray(data.y)[cases]
    return replace(data, X=take(data.X, cases), y=y, groups=groups, ids=None)


def hold_out(data: Dataset, share: float, seed: int) -> tuple[Dataset, Dataset]:
    """The rest, and `share` of the cases: in whole groups if there are any, else by class."""
    y = np.asarray(data.y)
    strata = np.zeros(len(y), dtype=np.int64) if data.continuous else distinct(y, "y")[1]
    rest, held = validation_split(data.X, strata, data.groups, share, seed)
    return _subset(data, rest), _subset(data, held)


def _joined(first: Dataset, second: Dataset) -> Dataset:
    if not (isinstance(first.X, np.ndarray) and isinstance(second.X, np.ndarray)):
        raise InputError(f"{first.name}{RANDOM} needs separate cases of one length.")
    y = np.concatenate([np.asarray(first.y), np.asarray(second.y)])
    return replace(first, X=np.concatenate([first.X, second.X]), y=y, groups=None)


def _at_random(data: Dataset, seed: int) -> Split:
    """Overlapping windows of one subject land on both sides, which flatters any model."""
    order = np.random.default_rng(seed).permutation(len(data))
    size = round(TEST_SHARE * len(data))
    test, validation, train = np.split(order, [size, 2 * size])
    data = replace(data, groups=None)
    return Split(*(_subset(data, cases) for cases in (train, test, validation)))
