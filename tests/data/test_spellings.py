"""Tables that were typed, pasted together or summed up in a spreadsheet."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from klink_fast.data import read
from klink_fast.errors import InputError

ROWS = np.arange(240)


@pytest.fixture
def table():
    named = {"subject": ROWS // 60 + 1, "case": ROWS // 20 + 1, "time": ROWS % 20}
    named["label"] = ROWS // 20 % 2
    readings = np.random.default_rng(0).normal(size=(240, 2)).round(2)
    return pd.DataFrame(named).astype(str).join(pd.DataFrame(readings, columns=["a", "b"]))


@pytest.fixture
def saved(write):
    return lambda table: write("a.csv", table.to_csv(index=False))


@pytest.mark.parametrize("column", ["subject", "case", "label"])
def test_a_number_with_a_point_names_the_same(table, saved, column):
    clean = read(saved(table))
    table.loc[210:, column] += ".0"
    data = read(saved(table))
    assert_array_equal(data.X, clean.X)
    assert_array_equal(data.groups, clean.groups)
    assert_array_equal(data.y, clean.y)


def test_cases_that_are_numbered_twice_are_not_joined(table, saved):
    table = table.drop(columns="time").assign(case=ROWS // 20 % 3)
    assert read(saved(table)).X.shape == (12, 2, 20)
    with pytest.raises(InputError, match="Line 62 goes back to '0' in 'case'"):
        read(saved(table.drop(columns="subject")))


def test_a_thousand_is_not_one(table, saved):
    table["subject"] = table["subject"].replace("4", "1,000")
    assert set(read(saved(table), decimal=".").groups) == {"1", "2", "3", "1,000"}


@pytest.mark.parametrize(("role", "column"), [("group", "subject"), ("label", "label")])
def test_letter_case_is_asked_about(table, saved, role, column):
    table[column] = "no" + table[column]
    count = table[column].nunique()
    table.loc[220:, column] = table.loc[220:, column].str.upper()
    with pytest.raises(InputError, match=f"Line 222 has 'NO.' .* 'no.'.* give {role}='{column}'"):
        read(saved(table))
    with pytest.warns(UserWarning, match="kept apart"):
        data = read(saved(table), **{role: column})
    assert len(set(data.groups if role == "group" else data.y)) == count + 1


def test_single_letters_differ_by_case(table, saved):
    table["label"] = table["label"].map({"0": "a", "1": "A"})
    assert set(read(saved(table)).y) == {"a", "A"}


@pytest.mark.parametrize("word", ["Total", "Grand Total", "mean:"])
def test_a_row_of_totals_is_no_case(table, saved, word):
    table.loc[240] = [word, "1560", "2280", "120", 3.5, 4.5]
    with pytest.raises(InputError, match=f"Line 242 is the only row with '{word}'"):
        read(saved(table))


def test_a_gap_among_numbered_classes_is_no_class(table, saved):
    clean = read(saved(table))
    table.loc[25, "label"] = "NA"
    assert_array_equal(read(saved(table)).y, clean.y)
    table.loc[20:39, "label"] = "NA"
    with pytest.raises(InputError, match="Line 22 belongs to a case that has no label"):
        read(saved(table))
    assert read(saved(table.replace("NA", "None"))).y[1] == "None"


def test_a_sum_beside_the_table_is_no_sensor(table, saved):
    table.loc[0, "mean of a"] = 0.07
    with pytest.raises(InputError, match="'mean of a' is empty in all but 1 of 240 rows"):
        read(saved(table))
    assert read(saved(table), ignore="mean*").sensor_names == ["a", "b"]


def test_a_mean_above_a_deviation_is_no_sensor(table, saved):
    table.loc[:1, "figures"] = [5.1, 2.3]
    with pytest.raises(InputError, match="'figures' is empty in all but 2 of 240 rows"):
        read(saved(table))


def test_whole_numbers_before_a_last_delimiter_are_no_header(write):
    with pytest.raises(InputError, match="Add a header row"):
        read(write("a.csv", "5,7,\n4,9,\n6,8,\n"))
