"""Data sets given by a folder or a name, and their download from a server on loopback."""

import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from klink_fast.data import limits, read, read_split
from klink_fast.errors import InputError, UnavailableError

TRAIN, TEST = (f"@classLabel true a b\n@data\n1,2:{label}\n" for label in "ab")


@pytest.fixture(autouse=True)
def requests(tmp_path, monkeypatch):
    """Serves the folder `served` in the archive's place, and lists the paths asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    (tmp_path / "served").mkdir()
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "served")) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("KLINK_FAST_UEA_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("KLINK_FAST_CACHE", str(tmp_path / "cache"))
        monkeypatch.delenv("KLINK_FAST_DATA", raising=False)
        monkeypatch.chdir(tmp_path)
        yield asked
        server.shutdown()


def serve(files):
    with zipfile.ZipFile("served/Cricket.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)


def labels(parts):
    return [data.y[0] for data in parts]


@pytest.mark.parametrize("place", ["data", "data/Cricket", "data/Cricket/Cricket"])
def test_a_name_is_found_in_the_data_folder(write, monkeypatch, requests, place):
    write(f"{place}/Cricket_TRAIN.ts", TRAIN)
    write(f"{place}/Cricket_TEST.ts", TEST)
    write(f"{place}/CricketDimension1_TRAIN.arff", "")
    assert labels(read_split("Cricket", folder="data")) == ["a", "b"]
    assert labels(read_split("data" if place == "data" else "data/Cricket")) == ["a", "b"]
    monkeypatch.setenv("KLINK_FAST_DATA", "data")
    assert labels([read("cricket"), read("cricket", split="test")]) == ["a", "b"]
    assert not requests


def test_one_file_has_no_test_part(write):
    write("A_TEST.ts", TEST)
    assert read_split(write("A_TRAIN.ts", TRAIN))[1] is None


def test_a_folder_of_several_sets_is_asked_about(write):
    write("data/A_TRAIN.ts", TRAIN)
    write("data/B_TRAIN.ts", TRAIN)
    with pytest.raises(InputError, match="'A', 'B'"):
        read("data")


def test_an_unknown_name_goes_to_no_server(requests):
    with pytest.raises(InputError, match="Did you mean NATOPS"):
        read("NATOP")
    with pytest.raises(InputError, match=r"gone\.ts: There is no such file"):
        read("gone.ts")
    assert not requests


def test_a_set_is_downloaded_once_and_stays_in_the_cache(tmp_path, requests):
    serve({"Cricket/Cricket_TRAIN.ts": TRAIN, "../Cricket_TEST.ts": TEST, "../other.txt": ""})
    assert labels(read_split("Cricket")) == labels(read_split("Cricket")) == ["a", "b"]
    assert requests == ["/Cricket.zip"]
    written = [path for path in tmp_path.rglob("*") if path.suffix in (".ts", ".txt")]
    assert [path.parent for path in written] == [tmp_path / "cache/data/Cricket"] * 2


def test_a_failed_download_leaves_nothing_behind(write, monkeypatch):
    with pytest.raises(UnavailableError, match="KLINK_FAST_DATA"):
        read("Cricket")
    write("served/Cricket.zip", "<html>Moved</html>")
    with pytest.raises(InputError, match="not a zip file"):
        read("Cricket")
    serve({"Cricket_TRAIN.ts": TRAIN})
    with pytest.raises(InputError, match=r"no Cricket_TEST\.ts"):
        read("Cricket")
    monkeypatch.setattr(limits, "FREE_BYTES", 2**16)
    serve({"Cricket_TRAIN.ts": "0" * 2**20, "Cricket_TEST.ts": TEST})
    with pytest.raises(InputError, match="200 times"):
        read("Cricket")
    serve({"Cricket_TRAIN.ts": TRAIN, "Cricket_TEST.ts": TEST})
    assert labels(read_split("Cricket")) == ["a", "b"]
