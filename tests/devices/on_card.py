"""What `test_simulated.py` runs on the simulated card, which the defaults choose."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from klink_fast import KLinkClassifier, KLinkRegressor, TodyNetClassifier, load, report
from klink_fast.errors import UnavailableError
from klink_fast.kernels import window_attention
from klink_fast.knowledge import Knowledge
from klink_fast.models import FCSTGNN, HAGCN, HierCorrPool, KLink, TodyNet
from klink_fast.nn import folding, reordered
from klink_fast.ops import backends
from klink_fast.training import Options, Predictor, Recipe, Run, fit
from tests.devices.simulator import CARD, state
from tests.estimators.support import TINY, easy, engines, outputs, tiny
from tests.training.support import CLASSES, CPU, LENGTH, SENSORS, assert_same, cases
from tests.training.support import without_dropout as steady

pytestmark = pytest.mark.filterwarnings("error:.*without CUDA graphs")
SHAPE = SENSORS, LENGTH, CLASSES
BACKBONES = {
    "todynet": lambda **more: TodyNet(*SHAPE, widths=[6], kernel_sizes=[3], slots=2, **more),
    "fcstgnn": lambda **more: FCSTGNN(*SHAPE, patch_length=6, windows=[(2, 2)], **more),
    "hiercorrpool": lambda: HierCorrPool(*SHAPE, **TINY["hiercorrpool"]),
    "hagcn": lambda: HAGCN(*SHAPE, **TINY["hagcn"]),
}


@pytest.fixture(autouse=True)
def _forget():
    state.replays = 0
    state.ours.clear()


def aligned(backbone, backend="auto"):
    example = torch.zeros(1, SENSORS, LENGTH)
    knowledge = Knowledge(
        torch.randn(getattr(backbone, "slots", 1), SENSORS, 5), torch.randn(CLASSES, 5)
    )
    return KLink(backbone, knowledge, example=example, backend=backend)


def test_the_card_refuses_what_a_real_one_does():
    x = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="on the card and on the CPU"):
        x + torch.ones(2)
    with pytest.raises((TypeError, RuntimeError)):
        x.numpy()
    for host_work in (x.cpu, x.nonzero, x.sum().item, lambda: x + x.new_tensor([1, 2])):
        with pytest.raises(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph()):
            host_work()


@pytest.mark.parametrize("name", BACKBONES)
def test_captured_steps_have_the_losses_of_the_cpu(name):
    recipe = Recipe(epochs=2, batch_size=3, rate=1e-4)
    run = Run(lambda: steady(aligned(BACKBONES[name]())), cases(3), recipe)
    want = [[row["loss"], row["added_loss"]] for row in fit(run, CPU).history]
    for precision, tolerance in [("float32", 1e-3), ("bfloat16", 0.1)]:
        result = fit(replace(run, recipe=replace(recipe, precision=precision)))
        assert next(result.model.parameters()).device == CARD
        got = [[row["loss"], row["added_loss"]] for row in result.history]
        np.testing.assert_allclose(got, want, rtol=tolerance)
    assert state.replays == 4


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("todynet", {"topk_factors", "dygin_aggregate", "slot_convolution", "activation"}),
        ("fcstgnn", {"patch_moments", "patch_projection", "window_attention"}),
    ],
)
def test_replayed_kernels_give_the_eager_run(name, kernels, monkeypatch):
    monkeypatch.setattr(folding, "LAUNCH_BOUND_GPU", 0)
    monkeypatch.setitem(reordered._WORTH_SEAMS, "cuda", 0)
    recipe = Recipe(epochs=2, batch_size=2, precision="bfloat16", clip=1.0)
    run = Run(lambda: aligned(BACKBONES[name](backend="triton"), "triton"), cases(2), recipe)
    result = fit(run)
    assert state.replays == 2
    assert state.ours >= {*kernels, "edge_mse", "info_nce"}
    assert_same(result, fit(run, Options(capture=False)))


def test_pytorch_stands_in_for_a_kernel_that_fails(monkeypatch, caplog):
    monkeypatch.setattr(backends, "_WORTH_A_LAUNCH", 0)
    run = Run(BACKBONES["fcstgnn"], cases(3), Recipe(epochs=2, batch_size=3))
    with monkeypatch.context() as patch:
        patch.setenv("KLINK_FAST_NO_TRITON", "1")
        want = fit(run)
        predicted = Predictor(want.model)(run.train)
    assert not state.ours
    assert not caplog.messages

    def fail(*args, **meta):
        raise RuntimeError("PassManager::run failed")

    # First in the backward pass, which has a thread of its own.
    monkeypatch.setattr(backends, "_obstacles", {})
    monkeypatch.setattr(window_attention._backward, "run", fail)
    assert_same(fit(run), want)
    monkeypatch.setattr(backends, "_obstacles", {})
    monkeypatch.setattr(window_attention._forward, "run", fail)
    np.testing.assert_array_equal(Predictor(want.model)(run.train), predicted)
    assert ["PassManager" in message for message in caplog.messages] == [True, True]
    with pytest.raises(UnavailableError, match="PassManager"):
        fit(replace(run, build=lambda: BACKBONES["fcstgnn"](backend="triton")))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (TodyNetClassifier, {"members": 2}),
        (KLinkClassifier, {"backbone": "hiercorrpool"}),
        (KLinkRegressor, {"backbone": "hagcn", "validation_fraction": 0.3}),
    ],
)
def test_an_estimator_from_fit_to_report(kind, options, tmp_path):
    X, y = engines(count=4, life=14)[:2] if kind is KLinkRegressor else easy(kind, cases=8)
    model = tiny(kind, device="auto", **options).fit(X, y, folder=tmp_path / "run")
    assert state.replays
    first, *repeats = (outputs(model, X) for _ in range(3))
    np.testing.assert_array_equal(repeats, [first, first])
    model.save(tmp_path / "model")
    for device in ("cpu", "cuda"):
        loaded = load(tmp_path / "model", device=device)
        np.testing.assert_allclose(outputs(loaded, X), first, rtol=1e-4)
        np.testing.assert_allclose(loaded.transform(X), model.transform(X), atol=1e-4)
    assert report.learned_graph(model, X).shape[1:] == (3, 3)
    assert len(report.sensor_features(model, X)) == len(X)
