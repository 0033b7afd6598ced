import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from klink_fast.reproduce.published import uea_accuracy
from klink_fast.reproduce.statistics import cliques, holm, mean_ranks, paired_interval


@given(st.integers(2, 12), st.integers(0, 99))
def test_one_set_gets_the_paired_t_interval(seeds, seed):
    a, b = np.random.default_rng(seed).normal(size=(2, seeds))
    mean, margin = paired_interval([a - b])
    assert (mean - margin, mean + margin) == pytest.approx(
        tuple(stats.ttest_rel(a, b).confidence_interval())
    )


def test_two_sets_get_half_of_welchs_interval():
    a, b = np.array([1.0, 2, 4]), np.array([0.5, -3, 2, 7])
    low, high = stats.ttest_ind(a, -b, equal_var=False).confidence_interval()
    mean, margin = paired_interval([a, b])
    assert (mean - margin, mean + margin) == pytest.approx((low / 2, high / 2))


def test_one_seed_has_no_interval_and_no_noise_has_no_width():
    assert np.isnan(paired_interval([np.array([1.0])]).margin)
    assert paired_interval([np.ones(3)]) == (1, 0)


def test_holm():
    assert holm(np.array([0.04, 0.01, 0.03, 0.9])) == pytest.approx([0.09, 0.04, 0.09, 0.9])


def test_bars_join_only_methods_that_do_not_differ():
    base, wobble = np.linspace(0.5, 0.8, 12), np.resize([0.01, -0.009, -0.008], 12)
    table = pd.DataFrame({"poor": base - 0.2, "a": base, "b": base + wobble, "same": base - 0.2})
    assert list(mean_ranks(table).index) == ["a", "b", "poor", "same"]
    assert cliques(table) == [(0, 1), (2, 3)]
    assert cliques(table.head(4)) == [(0, 3)]


def test_the_shipped_figures_have_the_papers_mean():
    accuracy = uea_accuracy()["TodyNet"]
    assert (len(accuracy), round(accuracy.mean(), 3)) == (26, 0.726)
