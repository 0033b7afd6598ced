import bz2
import gzip
import lzma
import random
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_array_equal

from klink_fast.data import demo_data, files, limits, read
from klink_fast.errors import InputError
from tests.data.fuzz_ts import attempt

HEADER = "@problemName Toy\n@equalLength true\n@classLabel true a b\n@data\n"
CLEAN = HEADER + "1,2,3:4,5,6:a\n7,8,9:1.5,-2e-1,0:b\n"
X = np.float32([[[1, 2, 3], [4, 5, 6]], [[7, 8, 9], [1.5, -0.2, 0]]])
NAN = np.nan


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN + "\n\n  \n",
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.replace("@data", "@DATA").replace("classLabel true", "CLASSLABEL True"),
        CLEAN.replace(",", " , ").replace(":", " : "),
        b"# Men\xe9ndez\n% more\n" + CLEAN.encode(),
        "@dimensions 5\n" + CLEAN,
    ],
)
def test_ways_of_saving_give_the_clean_result(write, content):
    data = read(write("toy.ts", content))
    assert_array_equal(data.X, X, strict=True)
    assert (data.y.tolist(), data.name, data.continuous) == (["a", "b"], "Toy", False)


@pytest.mark.parametrize(("suffix", "codec"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_and_truncated(write, suffix, codec):
    packed = codec.compress(CLEAN.encode())
    assert_array_equal(read(write(f"toy.ts.{suffix}", packed)).X, X)
    with pytest.raises(InputError, match=r"cut\.ts"):
        read(write(f"cut.ts.{suffix}", packed[:-9]))


def test_zip_goes_by_the_file_in_it(tmp_path):
    with zipfile.ZipFile(tmp_path / "archive.zip", "w") as archive:
        archive.writestr("toy/toy.ts", CLEAN)
        archive.writestr("__MACOSX/toy/._toy.ts", "")
    assert_array_equal(read(tmp_path / "archive.zip").X, X)


def test_labels_keep_their_spelling(write):
    labels = ["Banana", "nan", "Walk fast", "1", "1.0", "007", "Zoë (left)"]
    text = HEADER + "".join(f"1,2:{label}\n" for label in labels)
    assert read(write("a.ts", text)).y.tolist() == labels


def test_missing_values_and_short_sensors_are_nan(write):
    data = read(write("a.ts", HEADER + "1,?,NaN:4,5:a\n"))
    assert_array_equal(data.X, [[[1, NAN, NAN], [4, 5, NAN]]])


def test_a_header_that_lies_about_lengths(write):
    data = read(write("a.ts", HEADER + "1,2,3:a\n1,2,3,4:b\n"))
    assert [case.tolist() for case in data.X] == [[[1, 2, 3]], [[1, 2, 3, 4]]]


def test_timestamped_values(write):
    row = "(2021-03-04 05:06:07,-1.5),(2021-03-04 05:06:08,2.5e-3):a\n"
    data = read(write("a.ts", "@timeStamps true\n" + HEADER + row))
    assert_array_equal(data.X, np.float32([[[-1.5, 0.0025]]]))


def test_sensors_are_aligned_on_their_times(write):
    data = read(write("a.ts", HEADER + "(10,3),(2,1):(9,2),(10,4)::a\n"))
    assert_array_equal(data.X, [[[1, NAN, 3], [NAN, 2, 4], [NAN, NAN, NAN]]])


def test_regression_targets_and_no_labels(write):
    data = read(write("a.ts", "@targetLabel true\n@data\n1,2:0.1\n3,4:-7\n"))
    assert (data.y.tolist(), data.continuous) == ([0.1, -7], True)
    assert read(write("b.ts", "@classLabel false\n@data\n1,2:3,4\n")).y is None
    assert read(write("c.ts", HEADER + "1,2:?\n3,4:?\n")).y is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER + "1:2:a\n3:b\n4:5:a\n", "Line 6 has 1 sensors, but should have 2"),
        (HEADER + "3:b\n1:2:a\n4:5:a\n", "Line 5 has 1 sensors, but should have 2"),
        ("@dimensions 2\n" + HEADER + "1,2:a\n", "Line 6 has 1 sensors"),
        (HEADER + "1,2:a\n3,x4:b\n", "Line 6 has 'x4'"),
        (HEADER + "1,2 3:a\n", "Line 5 has '2 3'"),
        (HEADER + "1,1e39:a\n", "Line 5 has '1e39'"),
        (HEADER + "1,2:3,4\n", "Line 5 ends in readings"),
        (HEADER + "1,2\n", "Line 5 does not end"),
        (HEADER + "1,2:a\n1,2:?\n", "Case 2 has no label"),
        (HEADER + "(1,2),(1,3):a\n", "two values at the same time"),
        (HEADER + "(1,2),3:a\n", "pairs"),
        (HEADER.encode() + b"1:caf\xe9\n", "encoding="),
        ("@targetLabel true\n@data\n1:high\n", "case 1 is 'high'"),
        (HEADER, "no cases"),
        ("", "no @data"),
        ("1,2:a\n", "Line 1 comes before @data"),
    ],
)
def test_malformed_files_name_the_cause(write, content, message):
    with pytest.raises(InputError, match=message):
        read(write("bad.ts", content))


def test_expansion_and_size_are_limited(write, monkeypatch):
    monkeypatch.setattr(limits, "FREE_BYTES", 2**20)
    with pytest.raises(InputError, match="200 times"):
        read(write("bomb.ts.gz", gzip.compress(HEADER.encode() + b"0," * 2**22)))
    with pytest.raises(InputError, match="gaps filled"):
        read(write("ragged.ts", HEADER + "0," * 2000 + "0:" * 2000 + "a\n"))
    monkeypatch.setattr(limits, "MAX_BYTES", 10)
    with pytest.raises(InputError, match="GiB"):
        read(write("big.ts", CLEAN))


def test_a_large_file_takes_little_more_memory_than_its_array(write):
    row = ":".join([",".join(["0.125"] * 1000)] * 50) + ":a\n"
    path = write("wide.ts", HEADER + row * 60)
    tracemalloc.start()
    X = read(path).X
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert X.shape == (60, 50, 1000)
    assert peak < 2 * X.nbytes
    with pytest.raises(InputError, match="Line 65 has 'oops'"):
        read(write("wide.ts", HEADER + row * 60 + "oops," + row))


@given(st.data(), st.integers(1, 4), st.sampled_from(["\n", "\r\n"]), st.booleans())
def test_what_is_written_is_read_back(write, data, sensors, newline, stamped):
    values = st.floats(width=32, allow_infinity=False)
    case = arrays(np.float32, st.tuples(st.just(sensors), st.integers(1, 6)), elements=values)
    label = st.from_regex(r"[A-Za-z0-9_.é]([A-Za-z ]{0,5}[a-z])?", fullmatch=True)
    cases = data.draw(st.lists(st.tuples(case, label), min_size=1, max_size=5))

    def spell(sensor):
        words = ["?" if np.isnan(value) else str(value) for value in sensor]
        return ",".join(f"({t},{word})" if stamped else word for t, word in enumerate(words))

    text = HEADER + "".join(":".join([*map(spell, x), y]) + newline for x, y in cases)
    result = read(write("drawn.ts", text))
    for x, y, expected in zip(result.X, result.y, cases, strict=True):
        assert_array_equal(x, expected[0], strict=True)
        assert y == expected[1]


def test_damaged_files_give_only_clear_errors(tmp_path):
    rng = random.Random(0)
    assert {attempt(tmp_path / "fuzz.ts", rng) for _ in range(500)} == {"read", "refused"}


def test_the_demo_is_aeons_basic_motions():
    datasets = pytest.importorskip("aeon.datasets")
    for data, split in zip(demo_data(), ("train", "test"), strict=True):
        X, y = datasets.load_basic_motions(split)
        assert_array_equal(data.X, X.astype(np.float32))
        assert np.char.lower(data.y).tolist() == np.char.lower(y).tolist()
        assert data.description.labels["Badminton"] == "playing badminton"


@given(
    st.lists(st.sampled_from(["", "  ", "# a", " % b", "1,2", "x\u2028y", "3\f4"]), max_size=12),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(1, 9),
)
def test_lines_keep_their_numbers_wherever_a_batch_ends(tmp_path_factory, lines, ending, size):
    path = tmp_path_factory.mktemp("lines") / "a.txt"
    path.write_bytes(ending.join(lines).encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "BATCH_CHARACTERS", size)
        found = list(files.content_lines(path, None))
    assert found == [(n, line) for n, line in enumerate(lines, 1) if line[:1].isalnum()]
