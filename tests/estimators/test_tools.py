"""Other people's tools: aeon, onnxruntime and Lightning."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest

from klink_fast import KLinkClassifier, load
from klink_fast.estimators.networks import BACKBONES
from tests.estimators.make_saved import SAVED, inputs
from tests.estimators.support import outputs


@pytest.mark.parametrize("name", ["AeonClassifier", "AeonRegressor"])
def test_aeons_own_checks_pass(name):
    checking = pytest.importorskip("aeon.testing.estimator_checking")
    from klink_fast.estimators import aeon

    results = checking.check_estimator(getattr(aeon, name), raise_exceptions=True)
    assert set(results.values()) == {"PASSED"}
    ran = " ".join(results)
    for part in ("check_fit_deterministic", "via_pickle", "UnequalLength", "MissingValues"):
        assert part in ran


@pytest.mark.parametrize("backbone", BACKBONES)
def test_onnx_takes_raw_readings_in_any_batch(backbone, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model, X = load(SAVED / "v1" / backbone, "cpu"), inputs(backbone)[0]
    model.export_onnx(tmp_path / "model.onnx")
    session = runtime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    readings = getattr(X, "series", X)
    readings[..., 0, 3:6], readings[..., 1, :12] = np.nan, np.nan
    for part in (X[:1], X[:7]):
        feed = {"x": np.asarray(part)}
        if hasattr(part, "conditions"):
            steps = part.starts[:, None] + np.arange(part.length)
            feed["conditions"] = part.conditions[steps].astype(np.float32)
        np.testing.assert_allclose(session.run(None, feed)[0], outputs(model, part), 1e-4, 1e-6)
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    assert classes == (model.classes_.tolist() if hasattr(model, "classes_") else None)
    assert str(SAVED.parents[2]).encode() not in (tmp_path / "model.onnx").read_bytes()


@pytest.mark.parametrize("backbone", ["fcstgnn", "todynet"])
def test_onnx_takes_any_batch_of_many_sensors(backbone, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    X = np.random.default_rng(0).normal(size=(100, 40, 20)).astype(np.float32)
    model = KLinkClassifier(backbone=backbone, alignment="none", epochs=1, members=1, device="cpu")
    model.fit(X[:8], np.arange(8) % 2).export_onnx(tmp_path / "model.onnx")
    session = runtime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    for part in (X[:1], X):
        answer = session.run(None, {"x": part})[0]
        np.testing.assert_allclose(answer, model.predict_proba(part), 1e-4, 1e-6)


def test_the_lightning_example_learns(tmp_path, monkeypatch):
    pytest.importorskip("lightning")
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(Path(__file__).parents[2] / "examples/todynet_under_lightning.py")
    assert example["main"](epochs=12, width=8) > 0.5
