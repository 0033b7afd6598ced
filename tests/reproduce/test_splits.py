import numpy as np
import pytest

from klink_fast.data import Dataset, sets_in_folder
from klink_fast.reproduce.splits import divide
from klink_fast.reproduce.studies import STUDIES, plan_trials


def numbered(cases, first=0):
    """Each case holds its own number. A subject has ten cases."""
    number = np.arange(first, first + cases)
    X = np.broadcast_to(number[:, None, None], (cases, 2, 4)).astype(np.float32)
    return Dataset(X, number % 2, groups=number // 10, continuous=False)


def numbers(data):
    return set(data.X[:, 0, 0])


def test_a_set_without_a_test_part_gives_up_whole_subjects():
    train, test, validation = divide("WISDM", numbered(200), None, 1, 0)
    assert (len(train), len(test), validation) == (160, 40, None)
    assert not set(train.groups) & set(test.groups)


def test_the_random_split_cuts_all_cases_60_20_20():
    split = divide("UCI-HAR-random", numbered(70), numbered(30, first=70), 1, 0)
    assert [len(part) for part in split] == [60, 20, 20]
    assert set().union(*map(numbers, split)) == set(range(100))
    assert all((part.X[:, 0, 0] % 2 == part.y).all() for part in split)


def test_a_tenth_is_whole_subjects_that_only_the_seed_chooses():
    train, test = numbered(200), numbered(30, first=200)
    first, again, other = (divide("UCI-HAR", train, test, 0.1, seed) for seed in (0, 0, 1))
    assert (len(first.train), len(set(first.train.groups))) == (20, 2)
    assert numbers(first.train) == numbers(again.train) != numbers(other.train)
    assert first.test is test


@pytest.mark.parametrize("paper", STUDIES)
def test_only_sets_that_are_present_are_planned(paper):
    trials = plan_trials(paper, ["FingerMovements", "FD002", "Mine"], studies=["all"], seeds=[3])
    assert {trial.study for trial in trials} == set(STUDIES[paper])
    assert {trial.dataset for trial in trials} <= {"FingerMovements", "FD002"}


def test_the_benchmarks_are_found(real_data):
    sources = sets_in_folder(real_data)
    assert set(sources["NATOPS"]) == {"train", "test"}
    assert "FD002" in {trial.dataset for trial in plan_trials("klink", sources)}
