"""`models.TodyNet` against the reference, on every route that an input can take."""

import copy

import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from klink_fast.errors import InputError
from klink_fast.models.todynet import TodyNet
from klink_fast.nn import todynet as stack
from klink_fast.nn.parts import PART_BYTES
from klink_fast.nn.todynet import fastest_order
from klink_fast.reference import todynet as reference
from tests.support import DEVICE, DRAWS, assert_close, draws_for

SMALL = {"widths": (6, 8, 5), "kernel_sizes": (5, 3, 3), "slots": 3, "dropout": 0.0}


def twins(sensors, backend="auto", **options):
    """The fast model and the float64 reference, with the same weights, none at a special value."""
    options = SMALL | options
    plain = reference.TodyNet(sensors, 1, 3, **options)
    for name, value in plain.state_dict().items():
        if "norm" in name and value.is_floating_point():
            value.uniform_(0.5, 1.5) if name.endswith(("var", "weight")) else value.normal_(0, 0.3)
        elif name.endswith(("eps", "slot_bias")):
            value.normal_(0, 0.3)
    fast = TodyNet(sensors, 1, 3, backend=backend, **options)
    fast.load_state_dict(plain.state_dict())
    return fast.to(DEVICE), plain.to(DEVICE, torch.float64)


def everything(model, x, training=True):
    """The output, every gradient and every buffer after one pass."""
    x = x.to(model.head.weight).requires_grad_()
    out = model.train(training)(x)
    model.zero_grad()
    out.backward(torch.linspace(-1, 2, out.numel()).view_as(out).to(out))
    grads = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return {"out": out, "x": x.grad, **grads, **dict(model.named_buffers())}


def assert_same(fast, plain, x, tolerance, training=True):
    got, want = everything(fast, x.clone(), training), everything(plain, x.clone(), training)
    for name in want:
        assert_close(got[name], want[name], tolerance, name)


OPTIONS = [
    {},
    {"convolution": "gcn"},
    {"weighted": False},
    {"graph": "static"},
    {"graph": "none"},
    {"pooling": False},
    {"kernel_sizes": (4, 2, 1)},
    {"slots": 1},
    {"stride": 2},
]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("pool_first", [True, False])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_reordering_is_exact(force, options, pool_first, training):
    force(pool_first)
    fast, plain = twins(70, **options)
    assert_same(fast.double(), plain, torch.randn(2, 70, 19), 1e-9, training)


@settings(max_examples=40)
@given(
    sensors=st.integers(1, 50),
    length=st.integers(1, 30),
    slots=st.integers(1, 6),
    kernels=st.tuples(*[st.integers(1, 9)] * 3),
    convolution=st.sampled_from(["gin", "gcn"]),
    pool_first=st.booleans(),
    tied=st.booleans(),
)
def test_reordering_is_exact_on_any_shape(
    force, sensors, length, slots, kernels, convolution, pool_first, tied
):
    force(pool_first)
    torch.manual_seed(0)
    fast, plain = twins(sensors, slots=slots, kernel_sizes=kernels, convolution=convolution)
    if tied:
        for model in (fast, plain):
            model.embeddings.data.mul_(1.3).round_().mul_(0.75)
    assert_same(fast.double(), plain, torch.randn(5, sensors, length), 1e-9)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("pool_first", [True, False])
def test_only_inference_takes_a_batch_in_parts(force, monkeypatch, pool_first, training):
    force(pool_first)
    (fast, plain), x = twins(70), torch.randn(5, 70, 21, dtype=torch.float64, device=DEVICE)
    monkeypatch.setitem(PART_BYTES, DEVICE, 2 * 8 * 21 * 6 * 70)
    seen, finish = [], stack._finish
    monkeypatch.setattr(
        stack, "_finish", lambda x, **rest: seen.append(len(x)) or finish(x, **rest)
    )
    with torch.no_grad():
        assert_close(fast.double().train(training)(x), plain.train(training)(x), 1e-9)
    assert seen[::3] == ([5] if training else [2, 2, 1])


def test_small_inputs_are_exact_in_parts(monkeypatch):
    monkeypatch.setitem(PART_BYTES, DEVICE, 1)
    (fast, plain), x = twins(7), torch.randn(3, 7, 19, dtype=torch.float64, device=DEVICE)
    with torch.no_grad():
        assert_close(fast.double().eval()(x), plain.eval()(x), 1e-9)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_small_inputs_are_exact(options, training):
    fast, plain = twins(7, **options)
    x = torch.randn(2, 7, 19)
    order = fastest_order(fast._padded(x.to(DEVICE)), fast._layers(), "auto")
    assert order == ("compact" if DEVICE == "cpu" else "written")
    assert_same(fast.double(), plain, x, 1e-9, training)


@settings(max_examples=40)
@given(
    sensors=st.integers(1, 30),
    length=st.integers(1, 30),
    slots=st.integers(1, 6),
    kernels=st.tuples(*[st.integers(1, 9)] * 3),
    convolution=st.sampled_from(["gin", "gcn"]),
)
def test_small_inputs_are_exact_on_any_shape(sensors, length, slots, kernels, convolution):
    torch.manual_seed(0)
    fast, plain = twins(sensors, slots=slots, kernel_sizes=kernels, convolution=convolution)
    assert_same(fast.double(), plain, torch.randn(5, sensors, length), 1e-9)


def test_small_inputs_have_second_and_per_case_gradients():
    fast, plain = twins(4)
    x = torch.randn(3, 4, 9, dtype=torch.float64, device=DEVICE)

    def derivatives(model):
        given = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(given).square().sum(), given, create_graph=True)
        (second,) = torch.autograd.grad(slope.square().sum(), model.blocks[0].taps)
        return second, torch.vmap(torch.func.grad(lambda case: model(case[None]).sum()))(x)

    for got, want in zip(derivatives(fast.double().eval()), derivatives(plain.eval()), strict=True):
        assert_close(got, want, 1e-9)


def assert_as_accurate_as_the_reference(fast, plain, x, dtype, training):
    """Over all gradients together: one small array's error is a matter of luck."""
    ours, usual = errors(fast, plain, x, draws_for(x), dtype, training)
    assert ours.mean() <= 3 * usual.mean()
    if DEVICE == "cpu" and ours.max() > 3 * usual.max():
        # The largest error is often that of ε's gradient, a single sum, so pool as a GPU does.
        ours, usual = errors(fast, plain, x, DRAWS, dtype, training)
    assert ours.max() <= 3 * usual.max()


def errors(fast, plain, x, count, dtype, training):
    """Each array's relative error in `dtype` over `count` draws: ours, and the reference's."""
    fast, plain = copy.deepcopy(fast), copy.deepcopy(plain)
    rough = copy.deepcopy(plain).float()
    draws = [x, *(torch.randn_like(x) for _ in range(count - 1))]

    def pooled(model):
        each = [everything(model, draw.clone(), training) for draw in draws]
        return {name: torch.stack([run[name] for run in each]) for name in each[0]}

    want = pooled(plain)
    with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
        runs = [pooled(model) for model in (fast, rough)]
    sizes = {name: value.norm() for name, value in want.items() if value.is_floating_point()}
    return tuple(
        torch.stack([(run[k] - want[k]).norm() / sizes[k] for k in sizes if sizes[k] > 1e-10])
        for run in runs
    )


@pytest.mark.triton
@pytest.mark.usefixtures("nan_buffers")
@pytest.mark.parametrize(
    ("options", "pool_first", "nodes_last", "dtype", "training"),
    [
        ({}, True, True, torch.float32, True),
        ({"convolution": "gcn"}, True, False, torch.float32, True),
        ({"kernel_sizes": (4, 2)}, True, True, torch.float32, False),
        ({"kernel_sizes": (9, 2)}, False, False, torch.float32, True),
        ({"weighted": False}, False, True, torch.float32, False),
        ({"pooling": False}, False, True, torch.float32, False),
        ({"graph": "none"}, True, True, torch.float32, True),
        ({"stride": 2, "slots": 2, "widths": (13, 5)}, True, True, torch.float32, True),
        ({"stride": 2}, False, False, torch.float32, True),
        ({}, True, True, torch.bfloat16, True),
        ({}, True, False, torch.float16, True),
    ],
    ids=str,
)
def test_kernels_match_the_reference(force, options, pool_first, nodes_last, dtype, training):
    force(pool_first, nodes_last)
    fast, plain = twins(37, "triton", **{"widths": (6, 5), "kernel_sizes": (3, 3)} | options)
    assert_as_accurate_as_the_reference(fast, plain, torch.randn(2, 37, 11), dtype, training)


@pytest.mark.triton
@pytest.mark.usefixtures("nan_buffers")
def test_kernels_take_a_batch_in_parts(force, monkeypatch):
    force()
    monkeypatch.setitem(PART_BYTES, DEVICE, 1)
    fast, plain = twins(20, "triton", widths=(5, 4), kernel_sizes=(3, 3), slots=2)
    x = torch.randn(3, 20, 8, device=DEVICE)
    with torch.no_grad():
        assert_close(fast.eval()(x), plain.eval()(x.double()), 1e-5)


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.triton)])
def test_weights_in_half_precision(force, backend):
    force()
    fast, plain = twins(20, backend, widths=(5, 4), kernel_sizes=(3, 3), slots=2)
    x = torch.randn(2, 20, 8)
    got, want = everything(fast.half(), x.clone()), everything(plain, x.clone())
    assert all(value.isfinite().all() for value in got.values())
    assert_close(got["out"], want["out"], 8 * torch.finfo(torch.half).eps)


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.triton)])
def test_features_for_klink_match_the_reference(force, backend):
    force()
    fast, plain = twins(9, backend, widths=(5,), kernel_sizes=(4,))
    x = torch.randn(2, 9, 11, device=DEVICE)
    pairs = zip(fast.forward_with_features(x), plain.forward_with_features(x.double()), strict=True)
    for got, want in pairs:
        assert_close(got, want, 1e-5)


@pytest.mark.triton
def test_compiles_whole_for_any_batch(force):
    force()
    fast, plain = twins(20, "triton", widths=(5, 4), kernel_sizes=(3, 3), slots=2)
    fast.compile(fullgraph=True, backend="aot_eager")
    for cases in (2, 3):
        x = torch.randn(cases, 20, 8)
        got, want = everything(fast, x.clone()), everything(plain, x.clone())
        for name in ("out", "x", "embeddings", "blocks.0.taps", "blocks.1.norm.running_var"):
            assert_close(got[name], want[name], 1e-4, name)


def test_picked_edges_start_near_one_and_change_in_training():
    model = TodyNet(12, 16, 2, **SMALL)
    before = model.graph().detach()
    assert before[before != 0].mean() > 0.4
    x, y = torch.randn(16, 12, 16), torch.arange(16) % 2
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(25):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimiser.step()
    assert ((model.graph() != 0) != (before != 0)).any()
    assert TodyNet(12, 16, 2, graph="frozen").edge_embeddings() is None


def test_the_users_own_graph_is_used_in_any_form():
    ring = torch.eye(9).roll(1, 1)
    x, outputs = torch.randn(2, 9, 12), []
    for adjacency in (ring, ring.to_sparse(), scipy.sparse.csr_array(ring.numpy()), ring.T):
        torch.manual_seed(1)
        outputs.append(TodyNet(9, 12, 2, adjacency=adjacency, **SMALL).eval()(x))
    assert torch.equal(outputs[0], outputs[1])
    assert torch.equal(outputs[0], outputs[2])
    assert not torch.allclose(outputs[0], outputs[3])


def test_settings_rebuild_the_model():
    model = TodyNet(9, 12, 2, convolution="gcn", **SMALL)
    TodyNet(9, 12, 2, **model.settings).load_state_dict(model.state_dict(), strict=True)
    assert model.settings["edges"] == 9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "cuda"}, "backend is 'cuda'"),
        ({"widths": (4, 4)}, "2 widths and 3 kernel_sizes"),
        ({"slots": 0}, "slots is 0"),
        ({"edges": 21}, "5 sensors allow 0 to 20"),
        ({"graph": "full"}, "graph is 'full'"),
        ({"adjacency": torch.ones(4, 4)}, r"must be \(5, 5\)"),
        ({"adjacency": torch.full((5, 5), torch.nan)}, "NaN"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        TodyNet(5, 8, 2, **options)


def test_a_wrong_input_is_named():
    with pytest.raises(InputError, match=r"takes \(cases, 5, time\)"):
        TodyNet(5, 8, 2)(torch.zeros(2, 6, 8))
    with pytest.raises(InputError, match=r"input is torch\.float64 on cpu"):
        TodyNet(5, 8, 2)(torch.zeros(2, 5, 8).double())


def test_a_stride_keeps_the_level_the_strength_and_the_pitch():
    slow, fast = torch.tensor([[1.0, 1, -1, -1], [1, -1, 1, -1]]).repeat(1, 3)
    x = torch.stack([slow, fast, 2 * fast + 5])[None]
    level, strength, pitch = reference.summarize_runs(x, 4)[0, :, :, 1]
    assert level.tolist() == [0, 0, 5]
    assert strength.tolist() == [1, 1, 2]
    assert pitch.tolist() == pytest.approx([2**0.5, 2, 4])
    assert reference.summarize_runs(torch.ones(1, 1, 5), 4)[0, :, 0, 1].tolist() == [1, 0, 0]
