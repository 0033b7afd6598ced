import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from klink_fast import TodyNetClassifier, TodyNetRegressor
from klink_fast.estimators.recipes import default_plan
from tests.estimators.support import easy, tiny


@given(st.integers(2, 10**7), st.integers(1, 2000), st.integers(1, 20000), st.booleans())
def test_the_default_suits_any_shape(cases, sensors, length, classifies):
    plan = default_plan("todynet", (cases, sensors, length), classifies)
    assert min(length, 16) <= length / plan.backbone_options["stride"] <= 300
    assert plan.members == 1 or cases * sensors * length < 10**7
    # Moving or scaling a case would change a continuous target.
    assert classifies or not (plan.training.crop or plan.training.shift or plan.training.gain)


def test_the_noise_needs_standard_scaling():
    X, y = easy(TodyNetRegressor)
    fits = [tiny(TodyNetRegressor, scaling=each).fit(X, y) for each in (None, "minmax", "none")]
    assert [fit.settings_["training"]["noise"] for fit in fits] == [0.25, 0, 0]


def test_the_stride_hears_vibrations_that_its_means_erase():
    random = np.random.default_rng(0)
    period = np.resize([4, 8], 64)
    X = np.sin(2 * np.pi * np.arange(256) / period[:, None, None] + random.random((64, 2, 1)) * 7)
    X += random.normal(size=X.shape) * 0.2
    model = TodyNetClassifier(epochs=15, members=1, device="cpu").fit(X[:32], period[:32])
    assert model.settings_["backbone_options"]["stride"] == 8
    assert model.score(X[32:], period[32:]) == 1


def test_the_default_crop_leaves_close_frequencies_apart():
    random = np.random.default_rng(0)
    cycles = np.resize([5, 6, 7], 240)
    phase = cycles[:, None, None] * np.arange(32) / 32 + random.random((240, 2, 1))
    X = np.sin(2 * np.pi * phase) + random.normal(size=phase.shape) * 0.2
    model = TodyNetClassifier(epochs=30, members=1, device="cpu").fit(X[:96], cycles[:96])
    assert model.score(X[96:], cycles[96:]) > 0.95


def test_the_default_noise_leaves_a_faint_vibration_measurable():
    random = np.random.default_rng(0)
    strength = random.uniform(0.02, 0.22, 300)
    X = np.sin(2 * np.pi * (np.arange(48) / 48 + random.random((300, 3, 1))))
    X += random.normal(size=X.shape) * strength[:, None, None]
    model = TodyNetRegressor(epochs=25, members=1, device="cpu").fit(X[:200], strength[:200])
    assert model.score(X[200:], strength[200:]) > 0.85


def test_a_strided_model_exports(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    X, y = easy()
    X = np.tile(X, 3)[..., :35]
    model = tiny().fit(X, y)
    assert model.settings_["backbone_options"]["stride"] == 2
    model.export_onnx(tmp_path / "model.onnx")
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    out = session.run(None, {session.get_inputs()[0].name: X})[0]
    np.testing.assert_allclose(out, model.predict_proba(X), atol=1e-5)


@given(st.integers(2, 10**7), st.integers(1, 20000))
def test_hagcn_gets_more_steps_on_few_patches(cases, length):
    own, usual = (default_plan(name, (cases, 14, length), False) for name in ("hagcn", "fcstgnn"))
    assert own.training.epochs >= usual.training.epochs
    assert own.training.batch_size <= min(25, usual.training.batch_size)
    patches = -(-length // own.backbone_options["patch_length"])
    assert patches == min(-(-length // 64), 8)
