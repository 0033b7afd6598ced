"""What every backbone promises."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from klink_fast.errors import InputError
from klink_fast.models.fcstgnn import FCSTGNN
from klink_fast.models.hagcn import HAGCN
from klink_fast.models.hiercorrpool import HierCorrPool
from klink_fast.models.todynet import TodyNet
from tests.support import assert_close

SMALL = {
    "fcstgnn": (FCSTGNN, {}),
    "fcstgnn-pooled": (FCSTGNN, {"encoder": "pooled", "encoder_width": 4}),
    "hiercorrpool": (HierCorrPool, {"hidden_dim": 4}),
    "hagcn": (HAGCN, {"encoder_width": 8, "hidden_dim": 16}),
    "todynet": (TodyNet, {"widths": (8, 8, 16)}),
}


@pytest.fixture(params=SMALL)
def build(request):
    model_class, options = SMALL[request.param]
    return lambda *shape: model_class(*shape, **options)


@settings(max_examples=10)
@given(st.integers(1, 7), st.integers(1, 70), st.integers(1, 3))
def test_any_shape_trains_and_predicts(build, sensors, length, outputs):
    model, x = build(sensors, length, outputs), torch.randn(3, sensors, length)
    prediction, z = model.forward_with_features(x)
    assert prediction.shape == (3, outputs)
    assert (z.ndim, z.shape[0], z.shape[2]) == (4, 3, sensors)
    (prediction.sum() + z.sum()).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)
    model.eval()
    assert_close(model.forward_with_features(x)[0], model(x), 1e-5)
    assert model(x[:1]).isfinite().all()
    assert (model.embed(x).ndim, len(model.embed(x))) == (2, 3)
    assert model.graph(x).shape == (z.shape[1], sensors, sensors)


def test_every_reading_counts(build):
    model = build(5, 37, 2).double().eval()
    x = torch.randn(32, 5, 37, dtype=torch.float64, requires_grad=True)
    model(x).square().sum().backward()
    assert (x.grad.abs().sum(0) > 0).all()


def test_a_prediction_ignores_the_other_cases(build):
    model, x = build(5, 37, 2).double(), torch.randn(4, 5, 37, dtype=torch.float64)
    model(x)
    x[1:] *= 1000
    assert_close(model.eval()(x)[:1], model(x[:1]), 1e-10)


def test_flat_readings_give_finite_gradients(build):
    model = build(3, 12, 2)
    model(torch.zeros(2, 3, 12)).sum().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


def test_settings_rebuild_it(build):
    model, x = build(5, 37, 2).eval(), torch.randn(2, 5, 37)
    again = type(model)(5, 37, 2, **json.loads(json.dumps(model.settings))).eval()
    again.load_state_dict(model.state_dict())
    assert torch.equal(again(x), model(x))
    assert torch.equal(copy.deepcopy(model)(x), model(x))


def test_the_wrong_shape_is_named(build):
    with pytest.raises(InputError, match="5"):
        build(5, 37, 2)(torch.zeros(2, 4, 37))
    with pytest.raises(InputError, match="num_sensors"):
        build(0, 37, 2)


def test_learns_to_tell_a_sensors_level(build):
    model, x, y = build(4, 20, 2), torch.randn(32, 4, 20), torch.arange(32) % 2
    x[:, 2] += 3 * y[:, None]
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(30):
        optimiser.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimiser.step()
    assert (model.eval()(x).argmax(1) == y).float().mean() > 0.9


def test_trains_under_autocast(build, monkeypatch):
    model, x = build(5, 37, 2), torch.randn(64, 5, 37)
    # oneDNN has no bfloat16 LSTM on older processors.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    with torch.autocast("cpu", torch.bfloat16):
        prediction = model(x)
    prediction.sum().backward()
    assert prediction.dtype == torch.bfloat16
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


@pytest.mark.filterwarnings("ignore:The tensor attributes .*_flat_weights")
def test_exports_for_any_batch_size(build):
    model, x = build(3, 23, 2).eval(), torch.randn(5, 3, 23)
    cases = torch.export.Dim("cases")
    program = torch.export.export(model, (x[:2],), dynamic_shapes=[{0: cases}])
    assert "klink_fast" not in {getattr(n.target, "namespace", "") for n in program.graph.nodes}
    assert_close(program.module()(x), model(x), 1e-5)


@pytest.mark.gpu
def test_a_captured_step_equals_the_cpu(build):
    model, x = build(70, 37, 2), torch.randn(4, 70, 37)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    on_gpu, placed = copy.deepcopy(model).cuda(), x.cuda()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        on_gpu(placed).sum().backward()
    on_gpu.zero_grad()
    with torch.cuda.graph(graph, stream=stream):
        out = on_gpu(placed)
        out.sum().backward()
    placed.neg_()
    graph.replay()
    # cuDNN multiplies in TF32 by default.
    assert_close(out, model(-x), 1e-2)
