"""Logs as machines write them: with pauses, coarse clocks, and sensors that report in turn."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from klink_fast.data import read
from klink_fast.errors import InputError

VALUES = np.random.default_rng(0).normal(size=(3, 200)).round(3).astype(np.float32)
HOURS = pd.date_range("2024-01-30", periods=200, freq="h")


def log(times, **more):
    return pd.DataFrame({"time": times, **dict(zip("abc", VALUES, strict=True)), **more})


def starts(table, window=20):
    return read(table, window=window, step=window).X.starts.tolist()


@pytest.mark.parametrize("form", [lambda table: table, lambda table: table.melt("time")])
def test_no_window_spans_a_pause(form):
    times = np.arange(200) + 21 * (np.arange(200) >= 70)
    assert starts(form(log(times))) == [0, 20, 40, 70, 90, 110, 130, 150, 170]


@pytest.mark.parametrize(
    "times",
    [
        np.arange(200) + 15 * (np.arange(200) >= 70),
        np.arange(200) + 1000 * (np.arange(200) // 8),
        np.arange(200) // 50,
        HOURS.strftime("%Y%m%d%H"),
        HOURS.strftime("%Y%m%d%H").astype(int),
        (HOURS + pd.Timedelta(days=33)).strftime("%d/%m/%Y %H:%M"),
        HOURS.strftime("%H:%M"),
    ],
    ids=["dropout", "bursts", "coarse", "digits", "integers", "day first", "no date"],
)
def test_an_uneven_clock_is_no_pause(times):
    assert starts(log(times), 30) == list(range(0, 171, 30))


def test_each_machine_has_its_own_pace():
    times = np.concatenate([np.arange(140), np.arange(60) * 600])
    assert starts(log(times, machine=np.repeat(["p", "q"], [140, 60]))) == list(range(0, 200, 20))


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("spelling", ["%H:%M:%S", "%I:%M %p", "%d/%m/%Y %H:%M"])
def test_a_log_keeps_its_order_over_midnight_and_newest_first(spelling, direction):
    times = pd.date_range("2024-03-04 23:30", periods=200, freq="20s").strftime(spelling)
    assert_array_equal(read(log(times)[::direction], window=200).X[0], VALUES)


def test_shuffled_times_of_day_are_sorted():
    times = pd.date_range("2024-03-04", periods=200, freq="7min").strftime("%H:%M")
    assert_array_equal(read(log(times).sample(frac=1, random_state=0), window=200).X[0], VALUES)


HALF_SECONDS = pd.date_range("2024-01-31 23:59", periods=200, freq="500ms")
SPELLINGS = {
    "a spreadsheet's minutes": (HALF_SECONDS.strftime("%M:%S.%f").str[:7], 0.5),
    "fractions before PM": (HALF_SECONDS.strftime("%m/%d/%Y %I:%M:%S.%f %p"), 0.5),
    "fractions after a comma": (HALF_SECONDS.strftime("%Y-%m-%d %H:%M:%S,%f"), 0.5),
    "pandas' durations": ((HOURS - HOURS[0]).astype(str), 3600),
    "hours past 24": ([f"{hour}:00:00" for hour in range(200)], 3600),
    "hours past 24, with no seconds": ([f"{hour}:30" for hour in range(200)], 3600),
}


@pytest.mark.parametrize("way", SPELLINGS)
def test_spellings_of_time(way):
    times, period = SPELLINGS[way]
    data = read(log(times)[::-1], window=200)
    assert_array_equal(data.X[0], VALUES)
    assert data.options["period"] == period


def test_minutes_are_not_taken_for_hours_beside_other_spellings():
    times = [f"{minute}:00" for minute in range(60)] + ["1:00:00"] * 140
    with pytest.raises(InputError, match="spelt like the rest"):
        read(log(times))


@pytest.mark.parametrize("form", [lambda t: t, lambda t: t[::-1], lambda t: t.melt("time")])
@pytest.mark.parametrize(
    "times",
    [np.r_[3:1200:10, 7:800:10], (np.arange(200) * 500).astype(np.uint16)],
    ids=["restarted", "wrapped"],
)
def test_a_clock_that_begins_again_shuffles_no_recordings_together(times, form):
    with pytest.raises(InputError, match=r"Row \d+ goes back to times .* time=False"):
        read(form(log(times)))
    assert_array_equal(read(log(times), time=False, window=200).X[0], VALUES)


@pytest.mark.parametrize(
    "order",
    [np.r_[100:200, :100], np.argsort(np.arange(200) % 7 == 0, kind="stable")],
    ids=["files in the wrong order", "rows that came late"],
)
def test_rows_that_were_moved_go_back(order):
    assert_array_equal(read(log(np.arange(200)).iloc[order], window=200).X[0], VALUES)


def test_sensors_that_report_in_turn_share_a_step():
    long = log(np.arange(200.0)).melt("time")
    long["time"] += np.random.default_rng(0).uniform(0, 0.9, len(long))
    assert_array_equal(read(long, window=200).X[0], VALUES)
    assert_array_equal(read(long, window=200, sensors="b").X[0], VALUES[1:2])


def test_a_slow_sensor_is_missing_between_its_readings():
    long = log(np.arange(200)).melt("time").query("variable != 'c' or time % 4 == 0")
    want = VALUES.copy()
    want[2, np.arange(200) % 4 > 0] = np.nan
    assert_array_equal(read(long, window=200).X[0], want)


def test_what_gives_no_case_is_mentioned():
    with pytest.warns(UserWarning, match="1 of the 2 stretches.* their 5 steps give no case"):
        assert read(log(HOURS, machine=np.repeat(["p", "q"], [195, 5]))).X.length == 64
    with pytest.warns(UserWarning, match="No window's middle has the label 'trip'"):
        read(log(HOURS, label=["trip"] + ["fine"] * 199), window=20)


def test_a_window_is_known_by_its_group_its_case_and_its_end():
    table = log(np.arange(200) % 50, subject=np.arange(200) // 100, trial=np.arange(200) // 50 % 2)
    data = read(table, window=50)
    assert data.groups.tolist() == [0, 0, 1, 1]
    assert data.ids.tolist() == ["0 49", "1 49", "0 49", "1 49"]


@pytest.mark.parametrize("times", [HOURS, HOURS.tz_localize("UTC"), HOURS - HOURS[0]])
def test_a_dataframe_may_be_backed_by_arrow(times):
    table = log(times).convert_dtypes(dtype_backend="pyarrow").sample(frac=1, random_state=0)
    assert_array_equal(read(table, window=200).X[0], VALUES)


@pytest.mark.filterwarnings("error")
def test_another_rate_than_in_training_is_pointed_out():
    times = pd.date_range("2024-03-04", periods=200, freq="10s")
    like = read(log(times)).options
    read(log(times.strftime("%d.%m.%Y %H:%M")), like=like)
    with pytest.warns(UserWarning, match="are 60 apart in time, but were 10 apart"):
        read(log(times)[::6], like=like, window=8)
