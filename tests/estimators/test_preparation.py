"""Checks, scaling, gaps, lengths, labels and splits, with no network."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from klink_fast.data import Windows
from klink_fast.errors import InputError
from klink_fast.estimators.preparation import Preparation, fill_gaps
from klink_fast.estimators.readings import as_dataset, as_readings
from klink_fast.estimators.splits import validation_split
from klink_fast.estimators.targets import Classes, Quantity
from tests.estimators.support import easy, engines

NAN = np.nan


@given(arrays(float, st.integers(1, 40), elements=st.just(NAN) | st.floats(-9, 9)))
def test_gaps_are_interpolated(x):
    seen = np.flatnonzero(~np.isnan(x))
    want = np.interp(np.arange(len(x)), seen, x[seen]) if len(seen) else np.zeros(len(x))
    np.testing.assert_allclose(fill_gaps(torch.tensor(x)), want, atol=1e-12)


@pytest.mark.parametrize("form", [np.asarray, list])
def test_scaling_leaves_gaps_out_and_keeps_small_changes_of_large_values(form):
    X = np.random.default_rng(0).normal(size=(5, 2, 9)) * 1e-3 + 1e9
    X[0, 0], X[1, 1, 2] = NAN, NAN
    preparation = Preparation.fit(form(X), "standard")
    np.testing.assert_allclose(preparation.offset[0], np.nanmean(X, (0, 2)), rtol=1e-15)
    np.testing.assert_allclose(1 / preparation.gain[0], np.nanstd(X, (0, 2)), rtol=1e-3)
    assert 0.5 < preparation.array(X).std() < 1.1


def test_other_scalings():
    X = easy()[0]
    scaled = Preparation.fit(X, "minmax").array(X)
    np.testing.assert_allclose([scaled.min((0, 2)), scaled.max((0, 2))], [[0] * 3, [1] * 3])
    np.testing.assert_array_equal(Preparation.fit(X, "none").array(X), X)


def test_a_sensor_that_never_varied_is_not_read():
    X = easy()[0]
    X[:, 0], X[:, 1] = 0.1, NAN
    prepared = Preparation.fit(X, "standard").array(easy(seed=1)[0])
    assert not prepared[:, :2].any()
    assert prepared[:, 2].all()


def test_short_cases_are_padded_and_every_reading_of_a_long_one_counts():
    preparation = Preparation.fit([np.ones((1, 2)), np.ones((1, 4))], "none")
    np.testing.assert_array_equal(preparation.array([np.array([[1, NAN]])]), [[[1, 1, 0, 0]]])
    assert preparation.array(np.eye(11)[:, None]).any(axis=(1, 2)).all()


def test_each_condition_has_its_own_scaling_and_an_unseen_one_takes_the_nearest():
    X = engines()[0]
    preparation = Preparation.fit(X, "standard")
    np.testing.assert_allclose(preparation.offset, [[0.5] * 3, [1000.5] * 3], atol=0.1)
    drifted = replace(X, conditions=np.where(X.conditions == 0, 4.9, 77))
    np.testing.assert_array_equal(preparation.array(drifted), preparation.array(X))
    np.testing.assert_array_equal(np.asarray(preparation.log(X)), preparation.array(X))
    with pytest.raises(InputError, match="2 operating conditions, but X has none"):
        preparation.admit(np.asarray(X))
    with pytest.raises(InputError, match="Cut the log into windows of that length"):
        preparation.admit(replace(X, length=5))


def test_steps_outside_the_training_windows_are_never_read():
    X, _, engine = engines()
    X.series[0, 29:31] = NAN  # The last step of engine 0, and the first of engine 1.
    train = X[engine == 0]
    spoilt = replace(train, series=np.where(np.arange(180) < 30, X.series, np.inf))
    first, second = (Preparation.fit(as_readings(each), "standard") for each in (train, spoilt))
    np.testing.assert_array_equal(first.gain, second.gain)
    series = first.log(X).series
    assert (series[0, 29], series[0, 30]) == (series[0, 28], series[0, 31])


def test_windows_are_not_copied_for_training():
    series = np.random.default_rng(0).normal(size=(4, 20_000)).astype(np.float32)
    series[:, ::7] = NAN
    X = Windows(series, np.arange(19_000), 1000)
    tracemalloc.start()
    prepared = Preparation.fit(as_readings(X), "standard").log(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * series.nbytes
    assert np.isfinite(prepared.series).all()


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (np.zeros(5), r"shape \(5,\)"),
        (np.zeros((2, 1, 3, 4)), r"must be \(cases, sensors, time\)"),
        (np.zeros((0, 3, 4)), "at least one case"),
        ([], "at least one case"),
        ([1, 2], r"Case 0 of X has shape \(\)"),
        ([np.zeros((3, 4)), np.zeros((2, 4))], "Case 1 of X has 2 sensors, but case 0 has 3"),
        ([np.zeros((3, 4)), np.zeros((3, 0))], "at least one reading"),
        ([np.zeros((1, 2)), [[0, 1e300]]], "1e[+]300 in case 1, sensor 0"),
        (np.zeros((2, 3), complex), "real numbers"),
        ("train.ts", "klink_fast.data.read"),
        (Windows(np.array([[0, 0, 0, np.inf]]), np.arange(3), 2), "inf in case 2, sensor 0"),
    ],
)
def test_bad_readings_are_refused(X, message):
    with pytest.raises(InputError, match=message):
        as_readings(X)


def test_masked_and_nullable_values_are_gaps():
    masked = np.ma.masked_equal([[1, -999]], -999)
    for X in (masked, pd.DataFrame([[1, None]], dtype="Int64")):
        np.testing.assert_array_equal(as_readings(X), [[[1, NAN]]])


@pytest.mark.parametrize(
    "y",
    [
        ["Banana", "nan", "Walk fast"],
        [1, 2, 7],
        ["1", "1.0", "2"],
        [0.5, 0.5, 1.0, 1.0],
        [True, False],
        pd.Series(["b", "a"], dtype="category"),
    ],
)
def test_labels_come_back_as_they_were(y):
    checked = as_dataset(np.zeros((len(y), 2)), y).y
    classes = Classes.fit(checked)
    assert classes.labels[classes.encode(checked)].tolist() == list(y)


def test_another_files_spelling_of_a_class_is_that_class():
    classes = Classes.fit(np.array(["1.0", "2.0"]))
    assert classes.encode(np.array(["2", "1.0", "3", "x"])).tolist() == [1, 0, 2, 3]
    assert classes.encode(np.array([2, 1])).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (None, "y is None"),
        (["a", NAN, "b"], "no value for case 1"),
        (np.array(["a", 1, 2], dtype=object), "mixes int and str"),
        (["a", 1, 2], "mixes int and str"),
        ([0.1, 0.2, 0.3], "Use a regressor"),
        (np.eye(3), r"shape \(3, 3\)"),
    ],
)
def test_bad_labels_are_refused(y, message):
    with pytest.raises(InputError, match=message):
        Classes.fit(as_dataset(np.zeros((3, 2)), y).y)


def test_regression_targets():
    target = Quantity.fit(np.array(["10", "30"]), "standard")
    assert target.encode(np.array([10, 30])).tolist() == [-1, 1]
    assert Quantity.fit(np.array([5, 5]), "minmax").decode(np.zeros(1)) == 5
    with pytest.raises(InputError, match="use a classifier"):
        Quantity.fit(np.array(["a", "b"]), "standard")
    with pytest.raises(InputError, match="inf for case 1"):
        Quantity.fit(np.array([0, np.inf]), "standard")


@given(st.floats(0.05, 0.6), st.integers(0, 99), st.booleans(), st.booleans())
def test_validation_shares_no_group_or_reading_with_training(fraction, seed, grouped, classes):
    X, life, engine = engines(count=12)
    strata = (life > 8).astype(int) * classes
    kept, held = validation_split(X, strata, engine if grouped else None, fraction, seed)
    assert len(held) == pytest.approx(fraction * len(X), abs=19)
    assert not (X[kept].covered() & X[held].covered()).any()
    assert set(strata[kept]) == set(strata)
    assert not grouped or set(engine[kept]).isdisjoint(engine[held])


@given(st.integers(0, 99))
def test_a_rare_class_stays_in_training(seed):
    X, strata = np.zeros((10, 1, 2)), np.array([0] * 9 + [1])
    for groups in (None, np.arange(10) // 2):
        assert 9 in validation_split(X, strata, groups, 0.5, seed)[0]


def test_an_impossible_split_is_refused():
    with pytest.raises(InputError, match="cannot be split"):
        validation_split(
            np.zeros((4, 1, 2)), np.array([0, 0, 1, 1]), np.array([5, 5, 6, 6]), 0.2, 0
        )
