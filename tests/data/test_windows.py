import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from sklearn.model_selection import train_test_split

from klink_fast.data import Windows
from klink_fast.data.windows import window_starts
from klink_fast.errors import InputError

SERIES = np.arange(200, dtype=np.float32).reshape(2, 100)


@pytest.mark.parametrize("key", [0, -1, slice(1, None), [2, 0], [True, False, True], np.s_[:, 1]])
def test_windows_index_as_their_array_does(key):
    array = np.stack([SERIES[:, start : start + 4] for start in (0, 96, 2)])
    assert_array_equal(Windows(SERIES, np.array([0, 96, 2]), 4)[key], array[key], strict=True)


def test_scikit_learn_splits_windows_without_copying_them():
    for part in train_test_split(Windows(SERIES, np.arange(20), 5), random_state=0):
        assert part.series is SERIES


def test_windows_outside_the_log_are_refused():
    with pytest.raises(InputError, match="within 100 steps"):
        Windows(SERIES, np.array([97]), 4)


@given(st.integers(1, 30), st.integers(1, 9), st.integers(0, 4))
def test_a_held_out_stretch_shares_no_step_with_the_rest(length, step, held):
    windows = Windows(SERIES, window_starts(np.array([100]), length, step), length)
    stretch = windows.stretches(5)
    validation, rest = windows[stretch == held], windows[stretch != held]
    seen = np.asarray(validation)[:, 0]
    assert set(stretch) == set(range(5))
    assert np.flatnonzero(validation.covered()).tolist() == np.unique(seen).tolist()
    assert rest.overlaps(validation).tolist() == [np.isin(x[0], seen).any() for x in rest]
