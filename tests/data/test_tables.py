import gzip
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from klink_fast.data import Windows, limits, read
from klink_fast.errors import InputError

X = np.random.default_rng(0).normal(0, 900, (4, 2, 12)).round(2)
LABELS = ["Walk fast", "nan", "1", "1.0"]


@pytest.fixture
def wide():
    return pd.DataFrame(
        {
            "case": np.repeat(["c1", "c2", "c3", "c4"], 12),
            "time": np.tile(np.arange(12) / 2, 4),
            "Temp °C": X[:, 0].ravel(),
            "flow": X[:, 1].ravel(),
            "label": np.repeat(LABELS, 12),
        }
    )


@pytest.fixture
def log():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "timestamp": pd.date_range("2024-01-11 20:00", periods=400, freq="h"),
            "x": rng.normal(size=400).round(3),
            "y": rng.normal(size=400).round(3),
            "activity": np.repeat(["sit", "run", "sit", "run"], 100),
        }
    )


def assert_is_the_clean_table(data):
    assert_array_equal(data.X, X.astype(np.float32), strict=True)
    assert data.y.tolist() == LABELS
    assert data.sensor_names == ["Temp °C", "flow"]
    assert data.ids.tolist() == ["c1", "c2", "c3", "c4"]


def csv(frame, **options):
    return frame.to_csv(**{"index": False, "lineterminator": "\n"} | options)


SAVED_AS = {
    "plain": csv,
    "decimal commas": lambda f: csv(f, sep=";", decimal=","),
    "quoted decimal commas": lambda f: csv(f, decimal=","),
    "tabs": lambda f: csv(f, sep="\t"),
    "spaces": lambda f: csv(f, sep=" "),
    "all quoted": lambda f: csv(f, quoting=1),
    "thousands": lambda f: csv(f.assign(flow=f.flow.map("{:,}".format))),
    "padded": lambda f: csv(f).replace(",", " , "),
    "BOM and CRLF": lambda f: "\ufeff" + csv(f, lineterminator="\r\n"),
    "title": lambda f: "Pump test, site 3\n\n" + csv(f),
    "padded title": lambda f: "Pump test;;;;\n;;;;\n" + csv(f, sep=";"),
    "empty rows": lambda f: csv(f).replace("\nc2", "\n\n,,,,\n  \nc2") + "\n\n",
    "empty columns": lambda f: csv(f).replace("\n", ",,\n"),
    "a delimiter ends each row": lambda f: csv(f).replace("\n", ",\n").replace(",\n", "\n", 1),
    "a delimiter ends the header": lambda f: csv(f).replace("\n", ",\n", 1),
    "spaces before quotes": lambda f: csv(f, quoting=1).replace('","', '", "'),
    "NumPy's header": lambda f: "# " + csv(f, sep=" "),
    "unseen marks": lambda f: csv(f).replace("flow", "\ufeffflow").replace("c2", "c2\u200b", 3),
    "remarks": lambda f: csv(f.assign(Remarks=["checked"] + [""] * 47)),
    "saved index": lambda f: csv(f, index=True),
    "newest first": lambda f: csv(f.sort_values(["case", "time"], ascending=[True, False])),
    "interleaved": lambda f: csv(f.sort_values(["time", "case"])),
    "long": lambda f: csv(f.melt(["case", "time", "label"], var_name="sensor")),
    "long, untimed": lambda f: csv(f.drop(columns="time").melt(["case", "label"])),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_ways_of_saving_give_the_clean_result(write, wide, way):
    assert_is_the_clean_table(read(write("a.csv", SAVED_AS[way](wide))))


def test_other_containers(write, wide, tmp_path):
    wide.set_index(["case", "time"]).to_parquet(tmp_path / "a.parquet")
    for source in (
        wide,
        wide.astype({"label": "category"}),
        wide.set_index(["case", "time"]).rename_axis([None, None]),
        tmp_path / "a.parquet",
        write("a.csv.gz", gzip.compress(csv(wide).encode())),
        write("a.tsv", csv(wide, sep="\t")),
    ):
        assert_is_the_clean_table(read(source))


def test_another_encoding_is_asked_for(write, wide):
    path = write("a.csv", csv(wide).encode("cp1252"))
    with pytest.raises(InputError, match="encoding="):
        read(path)
    assert_is_the_clean_table(read(path, encoding="cp1252"))


def test_unequal_lengths_and_gaps(write):
    text = "id,t,a,b,class\n1,0,1,,u\n1,1,?,4,\n2,0,5,NaN,v\n"
    data = read(write("a.csv", text))
    assert_array_equal(data.X[0], [[1, np.nan], [np.nan, 4]])
    assert_array_equal(data.X[1], [[5], [np.nan]])
    assert data.y.tolist() == ["u", "v"]


def test_subjects_may_number_their_trials_alike(wide):
    wide = wide.assign(case=np.repeat([1, 2, 1, 2], 12), subject=np.repeat(["A", "B"], 24))
    data = read(wide)
    assert_array_equal(data.X, X.astype(np.float32))
    assert data.groups.tolist() == ["A", "A", "B", "B"]


def test_targets(write, wide):
    path = write(
        "a.csv", csv(wide.assign(label=np.repeat([0.5, 1, 2, 3], 12)), sep=";", decimal=",")
    )
    assert (read(path).y.tolist(), read(path).continuous) == ([0.5, 1, 2, 3], True)
    path = write("b.csv", csv(wide.assign(label=np.repeat([3, 1, 2, 3], 12))))
    assert (read(path).y.tolist(), read(path).continuous) == (["3", "1", "2", "3"], None)
    assert read(path, continuous=True).y.tolist() == [3, 1, 2, 3]


def test_a_log_is_cut_into_windows(log):
    data = read(log)
    assert isinstance(data.X, Windows)
    assert data.X.shape == (11, 2, 64)
    assert_array_equal(data.X[1], log[["x", "y"]][32:96].T.astype(np.float32))
    assert data.y.tolist() == ["sit"] * 3 + ["run"] * 3 + ["sit"] * 3 + ["run"] * 2
    assert data.ids[0] == log.timestamp[63]
    assert data.groups is None


def test_windows_stay_within_a_subject(log):
    data = read(log.assign(subject=np.repeat([7, 3], [150, 250])), window=100, step=100)
    assert data.X.starts.tolist() == [0, 150, 250]
    assert data.groups.tolist() == [7, 3, 3]


def test_a_quantity_is_taken_at_the_end_of_its_window(log):
    log = log.drop(columns="activity").assign(target=np.arange(400)[::-1])
    data = read(log, window=100, step=100)
    assert (data.y.tolist(), data.continuous) == ([300, 200, 100, 0], True)


def test_unlabelled_stretches_are_left_out_of_training_only(log):
    log.loc[:99, "activity"] = None
    with pytest.warns(UserWarning, match="1 of the 4 windows have no label"):
        train = read(log, window=100, step=100)
    assert train.y.tolist() == ["run", "sit", "run"]
    assert len(read(log, like=train.options, label=False)) == 4


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%dT%H:%M:%SZ",
        "%Y/%m/%d %H:%M",
        "%d/%m/%Y %H:%M",
        "%m/%d/%Y %I:%M %p",
        "%d.%m.%y %H:%M",
        "%d %b %Y %H:%M",
        "%Y%m%d%H",
    ],
)
def test_spellings_of_dates(write, log, spelling):
    shuffled = csv(log.sample(frac=1, random_state=0), date_format=spelling)
    assert_array_equal(read(write("a.csv", shuffled)).X, read(log).X)


def test_date_and_time_in_two_columns(log):
    stamps = log.timestamp.dt
    split = log.drop(columns="timestamp").assign(Time=stamps.time, Date=stamps.date)
    assert_array_equal(read(split[::-1]).X, read(log).X)


def test_ambiguous_dates_matter_only_if_they_change_the_order(write):
    path = write("a.csv", "date,a\n01/02/2024,1\n02/01/2024,2\n03/01/2024,3\n")
    assert read(path).X[0].tolist() == [[1, 2, 3]]
    path = write("b.csv", "date,a\n02/01/2024,2\n01/02/2024,1\n03/01/2024,3\n")
    with pytest.raises(InputError, match="date_format"):
        read(path)
    assert read(path, date_format="%d/%m/%Y").X[0].tolist() == [[2, 3, 1]]


def test_an_ambiguous_comma_is_asked_about(write):
    path = write("a.csv", "t;a\n0;1,234\n1;5,678\n")
    with pytest.raises(InputError, match=r"Line 2 has '1,234'.*decimal="):
        read(path)
    assert read(path, decimal=".").X[0].tolist() == [[1234, 5678]]
    assert_array_equal(read(path, decimal=",").X[0], np.float32([[1.234, 5.678]]))


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (np.arange(400), "rises in every row"),
        (np.repeat([5, 9], 200), "long runs"),
        (np.repeat([0, 1, 0, 1], 100), "exactly when the label does"),
        (np.repeat([0, 1, np.nan, 1, 0, 1], [100, 50, 1, 49, 100, 100]), "exactly when the label"),
        (np.repeat([0, 1, 0], [100, 100, 200]), "only when the label does"),
        (np.repeat(["north", "south"], 200), "holds text such as 'north'"),
        (np.repeat(["0.5", "(0.7)"], [100, 300]), r"holds text such as '\(0.7\)'"),
    ],
)
def test_no_id_or_label_silently_becomes_a_sensor(log, column, message):
    log["nr"] = column
    with pytest.raises(InputError, match=f"'nr' .*{message}.*ignore='nr'"):
        read(log)
    assert read(log, ignore="nr").sensor_names == ["x", "y"]


def test_a_label_of_any_name_is_asked_for(log):
    log = log.drop(columns="activity").assign(fault=np.repeat([0, 1, 0, 1], 100))
    with pytest.raises(InputError, match="label='fault'"):
        read(log)
    assert set(read(log, label="fault").y) == {0, 1}
    assert read(log, sensors="*").sensor_names == ["x", "y", "fault"]


def test_interleaved_machines_are_asked_about(log):
    log = log.assign(timestamp=np.arange(400) // 2, pump=np.tile([1, 2], 200))
    with pytest.raises(InputError, match="group='pump'"):
        read(log)
    assert set(read(log, group="pump").groups) == {1, 2}


def test_switches_and_constant_sensors_are_sensors(log):
    log = log.assign(valve=np.arange(400) // 30 % 2 == 1, supply=5, ID=np.arange(400), index=0)
    assert read(log).sensor_names == ["x", "y", "valve", "supply"]


def test_on_and_off_are_readings_but_stay_classes_as_labels(log):
    words = np.tile(["ON", "Off"], 200)
    assert read(log.assign(valve=words)).X[0][2, :2].tolist() == [1, 0]
    assert read(log.assign(activity=words), step=1).continuous is False


@pytest.mark.parametrize("text", [["filter changed, 2 mm"] + [None] * 399, "Leeds"])
def test_occasional_or_unchanging_text_is_left_out(log, text):
    with pytest.warns(UserWarning, match="text and not readings: 'operator says'"):
        assert read(log.assign(**{"operator says": text})).sensor_names == ["x", "y"]
    assert read(log.assign(site=text), sensors="*").sensor_names == ["x", "y"]


def test_a_sparse_sensor_with_a_bad_cell_is_not_taken_for_text(log):
    with pytest.raises(InputError, match="Row 1 has 'ERR' in 'ph'"):
        read(log.assign(ph=["ERR", "7.1", "7.2"] + [None] * 397))


@pytest.mark.parametrize(
    ("spelt", "classes"),
    [
        (["1", "2", "2.0", "1.0"], ["1", "2", "2", "1"]),
        (["1", "1.0", "1", "1.0"],) * 2,
        (["1", "01", "2", "02"],) * 2,
    ],
)
def test_exports_joined_in_one_table_keep_their_classes(write, wide, spelt, classes):
    assert read(write("a.csv", csv(wide.assign(label=np.repeat(spelt, 12))))).y.tolist() == classes


def test_sensors_may_be_named_like_roles_or_by_numbers(write, log):
    for names in (["t", "frame"], ["signal", "value"], ["1", "2"]):
        renamed = log.rename(columns=dict(zip("xy", names, strict=True)))
        data = read(write("a.tsv", csv(renamed, sep="\t")))
        assert data.sensor_names == names
        assert_array_equal(data.X, read(log).X)


def test_a_new_file_is_read_like_the_old(write, wide):
    names = {"case": "Lauf", "time": "Zeit", "label": "Art"}
    train = read(wide.rename(columns=names), case="Lauf", time="Zeit", label="Art")
    like = json.loads(json.dumps(train.options))
    new = wide.rename(columns=names)[["flow", "Zeit", "Temp °C", "Lauf"]].assign(note="new")
    data = read(write("new.csv", csv(new, sep=";", decimal=",")), like=like)
    assert_array_equal(data.X, train.X)
    assert data.y is None
    assert_array_equal(read(new[:12].drop(columns="Lauf"), like=like).X, train.X[:1])
    with pytest.raises(InputError, match="The wanted sensor 'flow' is none of"):
        read(new.drop(columns="flow"), like=like)
    assert read(write("new.ts", "@data\n1,2:3,4\n"), like=like).X.shape == (1, 2, 2)


def test_a_column_that_was_ignored_takes_no_role_in_a_new_file(log):
    train = read(log.assign(run=np.arange(400) % 2), ignore="ru*")
    for new in (log.assign(run=np.arange(400) % 2), log):
        assert_array_equal(read(new, like=train.options).X, train.X)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("t,a\n0,1\n\n1,x\n2,3\n", {}, "Line 4 has 'x' in 'a'"),
        ("t,a\n0,1\n1,inf\n", {}, "Line 3 has 'inf'"),
        ("Title\nt,a,b\n0,1,2\n1,2\n2,3,4\n3,4,5\n", {}, "Line 4 has 2 cells"),
        ("t;a\n0;1,5\n1;2.5\n2;3\n", {}, "Line 3 has '2.5'"),
        ("t,a\n0,1\n,2\n", {}, "Line 3 has nothing in 't'"),
        ("t,a\n0,1\nTotal,2\n", {}, "Line 3 has the time 'Total'"),
        ("t,a\n0,1\ninf,2\n", {}, "Line 3 has the time 'inf'"),
        ("t,a\n-,m/s\n0,1\n1,2\n", {}, "Line 2 has the time '-'"),
        ("t,a\n0,1\n1,2\n0,3\n", {}, "Line 4 has the same time as line 2"),
        ("t,sensor,value\n0,a,1\n0,a,2\n", {}, "Line 3 gives 'a' a second value"),
        ("t,tag,val,label\n0,a,1,u\n0,b,2,v\n", {}, "Line 3 has 'v' in 'label', which differs"),
        ("t,name,x\n0,a,1\n1,a,1\n0,b,2\n", {}, "sensor=... and value=... if each row"),
        ("id,a,label\n1,1,u\n1,2,u\n2,3,\n", {}, "Line 4 belongs to a case that has no label"),
        ("t,a,a\n0,1,2\n", {}, "More than one column is named 'a'"),
        ("t,a,label,class\n0,1,u,v\n", {}, "label could be any of 'label', 'class'"),
        ("0.5,1.5\n2.5,3.5\n", {}, "Add a header row"),
        ("label,t0,t1\nu,1,2\nu,3,4\n", {}, 'format="ucr"'),
        ("t,a\n", {}, "no rows"),
        ("\n", {}, "empty"),
        ("t,a\n0,1\n", {"label": "lable"}, "label='lable' is none of 't', 'a'"),
        ("t,a\n0,1\n", {"window": 5}, "window of 5 steps is longer"),
        ("t,a\n0,1\n", {"window": 0}, "window=0, but it must be"),
        ("t,a\n0,1\n", {"windw": 5}, "no option 'windw'"),
    ],
)
def test_malformed_tables_name_the_cause(write, text, options, message):
    with pytest.raises(InputError, match=message):
        read(write("bad.csv", text), **options)


def test_expansion_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FREE_BYTES", 2**16)
    with pytest.raises(InputError, match="gaps filled"):
        read(pd.DataFrame({"time": range(300), "sensor": range(300), "value": 1.0}))
    pd.DataFrame({"a": np.zeros(10**6)}).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(InputError, match="200 times"):
        read(tmp_path / "a.parquet")
