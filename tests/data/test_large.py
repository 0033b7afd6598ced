"""Files that are large enough to be parsed in several blocks and threads."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from klink_fast.data import files, read
from klink_fast.data.series import read_matrix
from klink_fast.errors import InputError

CASES, STEPS = 500, 100


@pytest.fixture(autouse=True, scope="module")
def four_threads():
    before = pa.cpu_count()
    pa.set_cpu_count(4)
    yield
    pa.set_cpu_count(before)


@pytest.fixture(scope="module")
def table():
    case, time = np.divmod(np.arange(CASES * STEPS), STEPS)
    readings = np.random.default_rng(0).normal(size=(3, len(case))).round(3)
    columns = {"case": case, "time": time, "label": case % 3, "note": "two\nlines"}
    return pd.DataFrame(columns | dict(zip("abc", readings, strict=True)))


def cases(table):
    return table[list("abc")].to_numpy("f").reshape(CASES, STEPS, 3).swapaxes(1, 2)


@pytest.mark.parametrize("ending", ["", " \n,,\n"])
def test_blocks_of_a_table_join_up(write, table, ending):
    data = read(write("a.csv", table.to_csv(index=False) + ending))
    assert_array_equal(data.X, cases(table))
    assert data.y.tolist() == [str(case % 3) for case in range(CASES)]


@pytest.mark.parametrize(
    ("row", "message"),
    [("400,0,1,1,2,3,4", "Line 40002 has 7 cells"), ("400,0,1,1,x,y", "Line 40002 has 'x' in 'b'")],
)
def test_a_late_fault_is_given_its_line(write, table, row, message):
    lines = table.drop(columns="note").to_csv(index=False).splitlines()
    lines[40_001] = row
    with pytest.raises(InputError, match=message):
        read(write("a.csv", "\n".join(lines)))


def test_batches_of_a_matrix_keep_their_order_and_the_first_fault(write, monkeypatch):
    monkeypatch.setattr(files, "BATCH_CHARACTERS", 20)
    lines = [f"{row} {-row}" for row in range(500)]
    assert_array_equal(read_matrix(write("a.txt", "\n".join(lines)))[:, 0], np.arange(500))
    lines[300] = lines[310] = "1"
    with pytest.raises(InputError, match="Line 301 should be 2 numbers"):
        read_matrix(write("a.txt", "\n".join(lines)))


@given(order=st.permutations(range(72)), lag=st.sampled_from([0, 0.25]))
def test_the_order_of_a_long_tables_rows_does_not_matter(order, lag):
    case, sensor, step = np.unravel_index(np.arange(72), (2, 3, 12))
    columns = {"case": case, "sensor": np.array([*"abc"])[sensor], "time": step + lag * sensor}
    long = pd.DataFrame(columns | {"value": np.arange(72.0), "label": case})
    data = read(long.iloc[order], sensors=[*"abc"])
    assert_array_equal(data.X[np.argsort(data.ids)], np.arange(72).reshape(2, 3, 12))
    assert_array_equal(data.y, data.ids)


def test_batches_of_cases_keep_their_order_and_the_first_fault(write, monkeypatch):
    monkeypatch.setattr("klink_fast.data.series.BATCH_CHARACTERS", 20)
    cases = np.arange(600, dtype=np.float32).reshape(100, 2, 3)
    lines = [":".join(",".join(map(str, sensor)) for sensor in case) for case in cases]
    assert_array_equal(read(write("a.ts", "\n".join(["@data", *lines]))).X, cases)
    lines[70] = lines[73] = "1,2,x:4,5,6"
    with pytest.raises(InputError, match="Line 72 has 'x'"):
        read(write("a.ts", "\n".join(["@data", *lines])))
