import pandas as pd
import pytest

from klink_fast.data import Description, load_description, read
from klink_fast.data.description import shipped_description
from klink_fast.data.download import UEA_SETS
from klink_fast.errors import InputError

TABLE = pd.DataFrame({"id": [1, 1, 2, 2], "p": 0.5, "q": 1.5, "label": ["1.0", "1.0", "Ok", "Ok"]})


@pytest.mark.parametrize(
    ("sensors", "expected"),
    [
        ('["pressure", "flow"]', ["pressure", "flow"]),
        ('{ q = "flow" }', ["p", "flow"]),
        ('"gauge {number}"', ["gauge 1", "gauge 2"]),
    ],
)
def test_a_users_description_follows_the_data(write, sensors, expected):
    text = f'\ufefftask = "pumps"\r\nsensors = {sensors}\r\n[labels]\r\n1 = "worn"\r\nok = "sound"'
    data = read(TABLE, description=write("d.toml", text))
    assert data.description == Description("pumps", expected, {"1.0": "worn", "Ok": "sound"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('sensors = ["one"]', "lists 1 sensors, but the data has 2"),
        ('[sensors]\nr = "x"', "names the sensors 'r'"),
        ('[labels]\n1 = "worn"', "lacks the labels 'Ok'"),
        ('[labels]\n1.0 = "worn"', "needs quotes"),
        ('tsak = "x"', "not 'tsak'"),
        ("task = pumps", r"d\.toml: .*line 1"),
    ],
)
def test_a_wrong_description_names_the_cause(write, text, message):
    with pytest.raises(InputError, match=message):
        read(TABLE, description=write("d.toml", text))


def test_a_missing_file(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        load_description(tmp_path / "d.toml")


@pytest.mark.parametrize("name", [*UEA_SETS, "FD003", "UCI-HAR", "WISDM", "ISRUC"])
def test_every_public_set_is_described(name):
    description = shipped_description(name)
    assert description.task
    assert isinstance(description.sensors, str) or pd.Index(description.sensors).is_unique


@pytest.mark.parametrize(("row", "fits"), [("1:2:7", True), ("1:7", False), ("1:2:x", False)])
def test_a_shipped_description_is_attached_only_if_it_fits(write, row, fits):
    data = read(write("PenDigits_TRAIN.ts", f"@classLabel true\n@data\n{row}\n"))
    assert (data.description is not None) == fits


def test_the_real_sets_fit_their_descriptions(real_data):
    paths = [
        path for path in real_data.glob("*/*_TRAIN.*") if path.name.startswith(path.parent.name)
    ]
    assert paths
    for path in paths:
        assert read(path).description, path
