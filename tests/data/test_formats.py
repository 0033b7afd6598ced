"""ARFF, UCR, arrays, and the papers' data sets as published."""

import io
import lzma
import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import savemat

from klink_fast.data import read, read_split
from klink_fast.errors import InputError

X = np.random.default_rng(0).normal(size=(4, 3, 5)).astype(np.float32)
FLAT = "@RELATION r\n@attribute att1 numeric\n@attribute att2 REAL\n{}@data\n{}"


def text(matrix):
    np.savetxt(buffer := io.BytesIO(), matrix)
    return buffer.getvalue()


def test_flat_arff(write):
    label = "@attribute target {'Walk, fast',b}\n"
    data = read(write("a.arff", FLAT.format(label, "?,2,'Walk, fast'\n% note\n3,?,b\n")))
    assert_array_equal(data.X[0], [[np.nan, 2]])
    assert_array_equal(data.X[1], [[3]])
    assert data.y.tolist() == ["Walk, fast", "b"]
    data = read(write("b.arff", FLAT.format("@attribute target numeric\n", "1,2,0.5\n")))
    assert (data.y.tolist(), data.continuous) == ([0.5], True)
    assert read(write("c.arff", FLAT.format("", "1,2\n"))).y is None
    with pytest.raises(InputError, match="Line 6 has 2 values, but there are 3"):
        read(write("d.arff", FLAT.format(label, "1,b\n")))


def test_a_label_is_not_lost_as_a_comment(write):
    text = "# Recorded in 2024, day 2\n1\t0.5\t1.5\n{}\t2.5\t3.5\n"
    with pytest.raises(InputError, match="Line 3 has readings after '#2'"):
        read(write("a.tsv", text.format("#2")))
    assert read(write("a.tsv", text.format('"#2"'))).y.tolist() == ["1", "#2"]


def test_a_comment_may_follow_a_row_of_arff(write):
    text = FLAT.format("@attribute c {a,'5 % off'}\n", "1,2,a % it's new\n3,4,'5 % off'\n")
    assert read(write("a.arff", text)).y.tolist() == ["a", "5 % off"]


def test_relational_arff(write):
    header = "@relation r\n@attribute s relational\n@attribute t0 numeric\n@attribute t1 numeric\n"
    data = read(write("a.arff", header + "@end s\n@attribute c {u,v}\n@data\n'1,2\\n3,4',v\n"))
    assert (data.X.tolist(), data.y.tolist()) == ([[[1, 2], [3, 4]]], ["v"])


def test_arff_whose_attributes_are_sensors_is_a_log(write):
    header = "@relation r\n@attribute AF3 numeric\n@attribute F7 numeric\n@attribute class {a}\n"
    data = read(write("a.arff", header + "@data\n1,2,a\n3,4,a\n"))
    assert (data.X[0].tolist(), data.sensor_names) == ([[1, 3], [2, 4]], ["AF3", "F7"])


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.tsv", "-1\t0.5\t2\n1\t3\tNaN\n", {}),
        ("a.tsv", "label\t0\t1\n-1\t0.5\t2\n1\t3\t\n", {}),
        ("a_TRAIN.txt", "  -1  0.5  2\n  1  3  NaN\n", {}),
        ("a.csv", "class,t0,t1\n-1,0.5,2\n1,3,\n", {"format": "ucr"}),
    ],
)
def test_ucr(write, name, content, options):
    data = read(write(name, content), **options)
    assert [case.tolist() for case in data.X] == [[[0.5, 2]], [[3]]]
    assert data.y.tolist() == ["-1", "1"]


def test_one_data_set_in_several_formats(real_data):
    samples = real_data / "format_samples"
    twins = [
        (samples / "ArrowHead_TRAIN.ts.xz", f"ArrowHead_TRAIN.{s}.xz") for s in ("arff", "tsv")
    ]
    twins += [(real_data / "BasicMotions", "BasicMotions_TRAIN.arff.xz")]
    for original, twin in twins:
        expected, data = read(original), read(samples / twin)
        assert_array_equal(data.X, expected.X)
        assert_array_equal(data.y, expected.y)


def test_npy_finds_its_labels(tmp_path):
    np.save(tmp_path / "X_train.npy", X.astype(np.float64))
    assert read(tmp_path / "X_train.npy").y is None
    np.save(tmp_path / "y_train.npy", list("abab"))
    data = read(tmp_path / "X_train.npy")
    assert_array_equal(data.X, X, strict=True)
    assert data.y.tolist() == list("abab")


def test_npz(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, X=X, y=[1, 2, 1, 2], subject=[7, 7, 8, 8], sensor_names=list("uvw"))
    data = read(path, sensors=["w", "u"])
    assert_array_equal(data.X, X[:, [2, 0]])
    assert (data.y.tolist(), data.groups.tolist()) == ([1, 2, 1, 2], [7, 7, 8, 8])
    np.savez_compressed(path, X_train=X[:3], y_train=[0.5, 1, 2], X_test=X[3:], y_test=[3])
    train, test = read_split(path)
    assert (len(train), test.y.tolist(), test.continuous) == (3, [3], True)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"X": X, "y": np.array(list("abab"), object)}, "pickled"),
        ({"X": X, "y": np.eye(4)}, r"y is float64 of shape \(4, 4\)"),
        ({"X": X[0, 0]}, r"shape \(5,\)"),
        ({"X": np.full((1, 2), 1e99)}, "infinite"),
        ({"u": X, "v": X}, "named X"),
    ],
)
def test_bad_arrays(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.npz")


@pytest.mark.parametrize("suffix", ["npy", "npz", "pt", "parquet", "zip", "csv.gz", "xlsx", "arff"])
@pytest.mark.parametrize("content", [b"", b"\x93NUMPY\x01\x00\x04\x00{'a\n"])
def test_a_file_that_is_not_what_it_says(write, suffix, content):
    with pytest.raises(InputError, match=f"a.{suffix}: ."):
        read(write(f"a.{suffix}", content))


def test_todynets_folder(tmp_path):
    (folder := tmp_path / "UCR/Toy").mkdir(parents=True)
    for split, cases in (("train", X[:3]), ("valid", X[3:])):
        torch.save(torch.tensor(cases[:, None]).double(), folder / f"X_{split}.pt")
        torch.save(torch.arange(len(cases)).double(), folder / f"y_{split}.pt")
    train, test = read_split("Toy", folder=tmp_path)
    assert_array_equal(np.concatenate([train.X, test.X]), X, strict=True)
    assert (train.name, train.y.tolist(), test.y.tolist()) == ("Toy", [0, 1, 2], [0])


def test_a_pt_file_is_never_unpickled_or_blown_up(tmp_path):
    torch.save(X, tmp_path / "a.pt")
    with pytest.raises(InputError, match="more than tensors"):
        read(tmp_path / "a.pt")
    torch.save(torch.zeros(1).expand(10**4, 10**4, 10**4), tmp_path / "a.pt")
    with pytest.raises(InputError, match="limit"):
        read(tmp_path / "a.pt")


def test_reading_does_not_import_torch():
    code = "import sys, klink_fast.data as d; d.demo_data(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def engines(*lengths):
    """Every sensor reads 1000 × engine + cycle + its number / 100."""
    rows = [
        [engine, cycle, 20 * (cycle % 2) - 0.002, 0, 100, *(1000 * engine + cycle + sensors)]
        for sensors in [np.arange(1, 22) / 100]
        for engine, length in enumerate(lengths, 1)
        for cycle in range(1, length + 1)
    ]
    return text(rows[::-1])


def test_cmapss(write, tmp_path):
    write("train_FD002.txt.xz", lzma.compress(engines(200, 30, 51), preset=0))
    write("test_FD002.txt", engines(60, 19))
    assert read(tmp_path, split="test").y is None
    write("RUL_FD002.txt", "140 \n7 \n")
    train, test = read_split("FD002", folder=tmp_path)

    assert train.X.shape == (153, 14, 50)
    assert train.y.tolist() == [125] * 25 + list(range(125, -1, -1)) + [1, 0]
    assert train.groups.tolist() == [1] * 151 + [3] * 2
    assert_allclose(train.X[-1][[0, -1], -1], [3051.02, 3051.21])
    assert set(train.X.conditions) == {0, 20}
    assert train.description.sensors[4] == "physical fan speed"

    assert test.y.tolist() == [125, 7]
    assert_allclose(test.X[0][0], 1000.02 + np.arange(11, 61))
    assert_allclose(test.X[1][0], 2000.02 + np.array([1] * 31 + list(range(1, 20))))

    write("RUL_FD002.txt", "140\n")
    with pytest.raises(InputError, match="has 1 lines"):
        read(tmp_path, split="test")
    with pytest.raises(InputError, match="Line 3 should be 26 numbers"):
        read(write("train_FD001.txt", engines(2) + b"1 3 0.5"))


@pytest.mark.parametrize(("name", "count"), [("FD002", 259), ("FD004", 248)])
def test_no_real_test_engine_is_skipped(real_data, name, count):
    assert read(name, split="test", folder=real_data).X.shape == (count, 14, 50)


def test_uci_har(write, tmp_path):
    names = [f"{kind}_{axis}" for kind in ("body_acc", "body_gyro", "total_acc") for axis in "xyz"]
    for split in ("train", "test"):
        folder = f"UCI HAR Dataset/{split}"
        for value, name in enumerate(names):
            write(f"{folder}/Inertial Signals/{name}_{split}.txt", text(np.full((2, 128), value)))
        write(f"{folder}/X_{split}.txt", "0.1 0.2\n")
        write(f"{folder}/y_{split}.txt", "6\n1\n")
        write(f"{folder}/subject_{split}.txt", "3\n4\n")
    for data in read_split(tmp_path):
        assert data.X[1, :, 0].tolist() == list(range(9))
        assert data.groups.tolist() == [3, 4]
        assert [data.description.labels[label] for label in data.y] == ["lying down", "walking"]


def test_wisdm_with_its_broken_records(write):
    records = [f"33,{'Jogging' if i < 200 else 'Sitting'},0,{i},1,2;\n" for i in range(330)]
    records[3] = records[3].rstrip()
    records[5] = "33,Jogging,0,5,1,2,;\n\n"
    records[6] = "33,Jogging,0,6,1,;\n33,Jogging;\n"
    with pytest.warns(UserWarning, match="broken records"):
        data = read(write("WISDM_ar_v1.1_raw.txt", "".join(records)))
    assert np.asarray(data.X)[:, 0, 0].tolist() == [0, 64, 200]
    assert_array_equal(data.X[0][:, 6], [6, 1, np.nan])
    assert data.y.tolist() == ["Jogging", "Jogging", "Sitting"]
    assert data.groups.tolist() == ["33"] * 3


def test_columns_of_numbers_may_be_parted_by_any_space(write):
    rows = [[1, cycle, *range(24)] for cycle in (1, 2)]
    spelt = [
        "".join(f"{space}{space.join(map(str, row))}{space}\n" for row in rows)
        for space in (" ", "\t", " \u00a0")
    ]
    clean, *others = (read(write("train_FD001.txt", text), window=2).X.series for text in spelt)
    assert clean[0].tolist() == [4, 4]
    for other in others:
        assert_array_equal(other, clean)
    with pytest.raises(InputError, match="Line 2 has '2,5'"):
        read(write("train_FD001.txt", spelt[0].replace("1 2 0", "1 2 2,5")), window=2)


def test_isruc(write, tmp_path):
    names = ["C3_A2", "C4_A1", "F3_A2", "F4_A1", "O1_A2", "O2_A1", "LOC_A2", "ROC_A1", "X1", "X2"]
    wave = np.sin(np.arange(6000) * 2 * np.pi / 600)
    for subject in (10, 2):
        write(f"RawData/{subject}/{subject}_1.txt", "0\n5\n" + "1\n" * 30 + "\n")
        channels = {name: np.tile(wave * i, (2, 1)) for i, name in enumerate(names)}
        savemat(write(f"ExtractedChannels/subject{subject}.mat", ""), channels)
    data = read(tmp_path)
    assert_allclose(data.X[3], np.outer(range(10), wave[::20]), atol=1e-5)
    assert (data.y.tolist(), data.groups.tolist()) == (["0", "5"] * 2, [2, 2, 10, 10])
    assert len(read(tmp_path, sensors=names[:9]).description.sensors) == 9
