"""Columns that are parsed straight to floats give what their text gives."""

import re
import warnings
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal, assert_equal

from klink_fast.data import delimited, read
from klink_fast.errors import InputError

ODD_CELLS = ["", " ", "NA", "nan", "?", " 2.5 ", '"2.5"', "+1", "1.500", '"1,5"', '"1,500"', "on"]
ODD_CELLS += ["−3", "1e3", "1E-60", "1e99", "inf", "5.", ".5", "007", "0x1F", "x", '"a\nb"']
NAMES = ["case", "time", "label", "y", "a", "b", "value", "kind", "frame", ""]


def outcome(path, options):
    with warnings.catch_warnings(record=True, action="always") as notes:
        try:
            data = read(path, **options)
        except InputError as error:
            # A float is quoted as Python spells it.
            return re.sub("has '.*?' in", "", str(error))
    found = data.X if isinstance(data.X, list) else np.asarray(data.X)
    return found, data.y, data.ids, data.options, [str(note.message) for note in notes]


@st.composite
def tables(draw):
    names = draw(st.lists(st.sampled_from(NAMES), min_size=2, max_size=5, unique=True))
    counted = {"case": lambda row: f"0{row // 12}", "time": lambda row: str(row % 12)}
    counted |= dict.fromkeys(["label", "y", "kind"], lambda row: f"{row // 12}.50")
    mark, digits = draw(st.sampled_from(".,")), draw(st.integers(2, 3))
    numbers = np.random.default_rng(0).normal(draw(st.sampled_from([0, 9])), size=24 * len(names))
    noise = (f"{number:.{digits}f}".replace(".", mark) for number in numbers)
    rows = [
        [counted[name](row) if name in counted else next(noise) for name in names]
        for row in range(24)
    ]
    columns = st.just(range(len(names))) | st.lists(st.integers(0, len(names) - 1), max_size=1)
    for row in draw(st.lists(st.sampled_from(rows), max_size=2)):
        cell = draw(st.sampled_from(ODD_CELLS))
        for column in draw(columns):
            row[column] = cell
    delimiter = draw(st.sampled_from(",;\t".replace(mark, "")))
    end = draw(st.sampled_from(["", "\n", "\n\n"]))
    return "\n".join(map(delimiter.join, [names, *rows])) + end


OPTIONS = [{}, {"window": 4}, {"sensors": "*", "window": 4}, {"decimal": ","}, {"group": "K*"}]
OPTIONS += [{"label": "KIND", "continuous": False}, {"like": {"label": "kind", "window": 4}}]
OPTIONS += [{"ignore": "a"}, {"decimal": "."}]


@settings(max_examples=150)
@given(text=tables(), options=st.sampled_from(OPTIONS))
def test_floats_give_what_text_gives(tmp_path_factory, text, options):
    path = tmp_path_factory.getbasetemp() / "floats.csv"
    path.write_text(text, encoding="utf-8")
    with patch.object(delimited._Body, "with_numbers", return_value=None):
        expected = outcome(path, options)
    assert_equal(outcome(path, options), expected)


@pytest.mark.parametrize(
    "text",
    [
        'case,a,b\n"01",NA,2\n02,1.5e-3,-4',
        "case;a;b\n01;;2\n02;0,0015;-4\n\n\n",
        " case    a   b \n   01    ?   2 \n   02 .0015 -4\n",
    ],
)
def test_clean_readings_never_become_text(write, text):
    table, _ = delimited.load_delimited(write("a.csv", text), None, None, None, lambda _: {"case"})
    assert table["case"].tolist() == ["01", "02"]
    assert_array_equal(table[["a", "b"]], [[np.nan, 2], [1.5e-3, -4]], strict=True)


def test_a_row_of_gaps_is_a_step_and_an_empty_row_is_not(write):
    path = write("a.csv", "a,b\n1.5,2\nNA,NA\n,\n0.5,1\n")
    assert_array_equal(read(path, window=3).X[0], [[1.5, np.nan, 0.5], [2, np.nan, 1]])


def test_a_decimal_comma_far_down_makes_thousands_of_points(write):
    path = write("a.csv", "a;b\n" + "1.500;\n" * 150 + "2.500;0,5\n")
    assert read(path, window=151, sensors="*").X[0][:, -1].tolist() == [2500, 0.5]


@pytest.mark.parametrize("last", ["2024-01-01T00:00:09", "2024-01-01 02:00:09+02:00"])
def test_iso_times_may_change_their_spelling(last):
    times = [f"2024-01-01 00:00:0{second}" for second in (6, 0, 3)] + [last]
    data = read(pd.DataFrame({"time": times, "a": [2.5, 0.5, 1.5, 3.5]}), window=4)
    assert data.X[0].tolist() == [[0.5, 1.5, 2.5, 3.5]]
    assert data.options["period"] == 3


def log_with_notes(notes, header="time,a,b,note"):
    readings = np.random.default_rng(0).normal(size=(300, 2)).round(3)
    rows = [
        {"time": step, "a": a, "b": b, "note": notes.get(step, "")}
        for step, (a, b) in enumerate(readings)
    ]
    lines = [",".join(str(row[name]) for name in header.split(",")) for row in rows]
    return "\n".join([header, *lines]) + "\n"


@pytest.mark.parametrize("header", ["time,a,b,note", "time,note,a,b"])
@pytest.mark.parametrize(
    "notes", [{150: '"pump off'}, {150: '"pump off', 200: '"pump on'}, {150: '"', 151: '"'}]
)
def test_an_open_quotation_mark_loses_no_rows(write, notes, header):
    with pytest.raises(InputError, match="Line 152 opens a quotation mark"):
        read(write("a.csv", log_with_notes(notes, header)))


def test_an_open_quotation_mark_is_named_past_the_largest_block(write, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 500)
    with pytest.raises(InputError, match="opens a quotation mark"):
        read(write("a.csv", log_with_notes({150: '"pump off'})))


@pytest.mark.parametrize("note", ['"valves 1, 2, 3\nchecked"', '"off, on,\noff, on"', '5" pipe'])
def test_a_note_may_hold_marks_and_lines(write, note):
    clean = read(write("a.csv", log_with_notes({})))
    assert_array_equal(read(write("b.csv", log_with_notes({150: note}))).X, clean.X)


def test_lines_are_counted_through_a_note_of_several(write):
    text = log_with_notes({150: '"one\ntwo\nthree"'}).replace("\n200,", "\n,")
    with pytest.raises(InputError, match="Line 204 has nothing in 'time'"):
        read(write("a.csv", text))
