"""The saved format."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
from huggingface_hub import ModelCard

from klink_fast import KLinkClassifier, load
from klink_fast.errors import InputError, KLinkError, UnavailableError
from klink_fast.estimators.networks import BACKBONES
from klink_fast.estimators.saving import FORMAT_VERSION
from tests.estimators.make_saved import SAVED, inputs
from tests.estimators.support import easy, outputs, same_weights, tiny


@pytest.fixture(scope="module")
def old():
    return tiny().fit(*easy())


@pytest.fixture(scope="module")
def new():
    return tiny(KLinkClassifier).fit(*easy())


@pytest.fixture
def folder(old, tmp_path):
    old.save(tmp_path / "model")
    return tmp_path / "model"


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_models_of_every_format_version_still_predict_the_same(version, backbone):
    folder = SAVED / f"v{version}" / backbone
    expected = json.loads((folder / "expected.json").read_text())
    got = outputs(load(folder, "cpu"), inputs(backbone)[0][:4])
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-6)


def test_the_folder_follows_the_hubs_convention(folder):
    assert names(folder) == ["README.md", "config.json", "model.safetensors"]
    assert ModelCard.load(folder / "README.md").data.library_name == "klink_fast"
    settings = json.loads((folder / "config.json").read_text())["settings"]
    assert None not in settings["backbone_options"].values()
    assert safetensors.torch.load_file(folder / "model.safetensors")["scaling.gain"].shape == (1, 3)


@pytest.mark.parametrize(
    "labels",
    [np.array([1, 7], np.uint8), [0.5, 1.0], [False, True], np.array(["nan", "é"], object)],
)
def test_labels_keep_their_type(labels, tmp_path):
    model = tiny().fit(easy(cases=4)[0], np.tile(labels, 2))
    model.save(tmp_path)
    np.testing.assert_array_equal(load(tmp_path).classes_, np.asarray(labels), strict=True)


def test_the_backend_is_no_part_of_a_model(tmp_path):
    estimator = tiny()
    estimator.backbone_options = estimator.backbone_options | {"backend": "torch"}
    estimator.fit(*easy()).save(tmp_path)
    assert load(tmp_path).backbones_[0].backend == "auto"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c.update(format_version=FORMAT_VERSION + 1), "newer.*Upgrade"),
        (lambda c: c.update(format_version="1"), "format version is '1'"),
        (lambda c: c.pop("library_name"), "does not describe a model"),
        (lambda c: c.pop("target"), "lacks 'target'"),
        (lambda c: c.update(estimator="TodyNetRegressor"), "corrupt"),
        (lambda c: c.update(settings=None), "corrupt"),
        (lambda c: c["target"]["classes"].pop(), "does not match"),
        (lambda c: c["input"].update(sensor_names=["a"]), "for 3 sensors"),
        (lambda c: c["settings"].update(members=2), "does not match"),
        (lambda c: c["settings"]["backbone_options"].update(widths=[4, 5]), "does not match"),
        (lambda c: c["settings"].update(backbone="os.system"), "backbone is 'os.system'"),
    ],
)
def test_a_changed_config_is_refused(folder, change, message):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        load(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("damage", ["cut", "flip", "remove"])
def test_a_damaged_file_is_refused_by_name(folder, name, damage):
    data = (folder / name).read_bytes()
    (folder / name).unlink()
    if damage != "remove":
        (folder / name).write_bytes(data[:-9] + b"\xff" * 9 * (damage == "flip"))
    with pytest.raises(InputError, match=name):
        load(folder)


def test_saving_again_replaces_the_model_and_nothing_else(folder, new):
    (folder / "notes.txt").write_text("mine")
    new.save(folder)
    assert "KLinkClassifier" in (folder / "README.md").read_text()
    (folder / "README.md").write_text("my card")
    new.save(folder)
    assert same_weights(load(folder, "cpu"), new)
    assert names(folder) == ["README.md", "config.json", "model.safetensors", "notes.txt"]
    assert (folder / "README.md").read_text() == "my card"


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_another_programs_files_are_not_replaced(old, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="saving would replace it"):
        old.save(tmp_path)
    assert names(tmp_path) == [name]


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
@pytest.mark.parametrize("renames", range(4))
def test_a_save_cut_short_leaves_a_whole_model(folder, old, new, monkeypatch, renames, fault):
    done, rename = [], os.replace

    def failing(*paths):
        if len(done) == renames:
            raise fault
        done.append(rename(*paths))

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", failing)
        with pytest.raises((KLinkError, KeyboardInterrupt)):
            new.save(folder)
    assert same_weights(load(folder, "cpu"), old if renames < 2 else new)


def test_a_hub_id_is_downloaded_but_a_mistyped_path_is_not(folder, old, monkeypatch):
    def download(repository, revision, allow_patterns):
        if (repository, revision) != ("lab/gait", "v1"):
            raise ConnectionError
        return folder

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.chdir(folder.parent)
    assert same_weights(load("lab/gait", "cpu", revision="v1"), old)
    with pytest.raises(UnavailableError, match="cannot be had from the Hugging Face Hub"):
        load("lab/other")
    for path in ("model/typo", "typo", Path("lab/gait")):
        with pytest.raises(InputError, match="is not a folder"):
            load(path)


def test_prediction_never_imports_the_language_model(new, tmp_path):
    new.save(tmp_path)
    code = (
        "import sys, numpy, klink_fast;"
        "klink_fast.load(sys.argv[1]).predict(numpy.zeros((1, 3, 12)));"
        "sys.exit('transformers' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path], timeout=120).returncode == 0
