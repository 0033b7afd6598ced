import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from klink_fast.errors import InputError, UnavailableError
from klink_fast.ops.pooling import LEAST_NODES, pool_adjacency, pool_graph
from klink_fast.reference import graph as reference
from klink_fast.reference.graph import FactoredGraph
from tests.support import DEVICE, DTYPES, assert_as_accurate, assert_close, outputs_and_gradients

COMPILER = "nvcc" if DEVICE == "cuda" else "c++"
pytestmark = pytest.mark.skipif(not shutil.which(COMPILER), reason=f"needs {COMPILER}")


def problem(clusters, nodes, kernel, width=None, density=1.0):
    """Taps, mix and two slots of a graph: its factors if they have a width."""
    shapes = [(2, nodes, width)] * 2 if width else [(2, nodes, nodes)]
    parts = [torch.randn(shape) * (torch.rand(shape) < density) for shape in shapes]
    return [torch.randn(clusters, nodes, kernel), torch.randn(kernel), *parts]


def pooling(backend):
    def function(taps, mix, *parts):
        adj = FactoredGraph(*parts) if len(parts) == 2 else parts[0]
        pooled, degrees = pool_graph(taps, mix, adj, backend)
        assert isinstance(pooled, FactoredGraph) == (len(parts) == 2)
        return torch.cat([pooled.dense() if len(parts) == 2 else pooled, degrees[:, None]], 1)

    return function


def by_the_equation(taps, mix, *parts):
    adj = FactoredGraph(*parts).dense() if len(parts) == 2 else parts[0]
    pooled = reference.pool_adjacency(taps @ mix, adj)
    return torch.cat([pooled, pooled.sum(2)[:, None]], 1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("density", [0.04, 1.0])
@pytest.mark.parametrize("width", [None, 11])
def test_the_extension_is_accurate(nan_buffers, width, density, dtype):
    inputs = [x / 4 for x in problem(19, 37, 9, width, density)]
    assert_as_accurate(pooling("cpp"), pooling("torch"), inputs, dtype)


@given(
    *(st.integers(1, 40), st.integers(1, 40), st.integers(1, 11)),
    *(st.none() | st.integers(1, 20), st.sampled_from([0, 0.04, 1])),
)
def test_any_shape_follows_the_equation(nan_buffers, clusters, nodes, kernel, width, density):
    inputs = problem(clusters, nodes, kernel, width, density)
    want = outputs_and_gradients(by_the_equation, inputs, torch.float64)
    for backend, dtype, tolerance in [("cpp", torch.float32, 1e-4), ("auto", torch.float64, 1e-12)]:
        got = outputs_and_gradients(pooling(backend), inputs, dtype)
        for ours, exact in zip(got, want, strict=True):
            assert_close(ours, exact, tolerance)


@pytest.mark.parametrize("factored", [False, True])
def test_strided_inputs_and_a_second_backward(factored):
    m = torch.randn(16, 10, device=DEVICE, requires_grad=True)
    adj = torch.randn(2, 16, 32, device=DEVICE, requires_grad=True)
    view = adj[:, :, ::2].mT
    results = []
    for backend in ("cpp", "torch"):
        pooled = pool_adjacency(m.T[::2], FactoredGraph(view, view) if factored else view, backend)
        total = pooled.P.sum() + pooled.Q.sum() if factored else pooled.sum()
        first = torch.autograd.grad(total, (m, adj), retain_graph=True)
        assert all(map(torch.equal, first, torch.autograd.grad(total, (m, adj))))
        results.append((pooled, first))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("width", [None, 8])
def test_autocast(width, dtype):
    inputs = [x / 4 for x in problem(9, 13, 3, width)]
    got = outputs_and_gradients(
        torch.autocast(DEVICE, dtype)(pooling("cpp")), inputs, torch.float32
    )
    for ours, exact in zip(
        got, outputs_and_gradients(by_the_equation, inputs, torch.float64), strict=True
    ):
        assert ours.dtype == torch.float32
        assert_close(ours, exact, 4 * torch.finfo(dtype).eps)


def test_opcheck():
    shapes = [(3, 5, 2), (2,), (8, 6)]
    arguments = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in shapes]
    torch.library.opcheck(torch.ops.klink_fast.pool.default, arguments)


@pytest.mark.parametrize("width", [None, 4])
def test_compiles_whole(width):
    torch.compiler.reset()
    compiled = torch.compile(pooling("cpp"), fullgraph=True, backend="aot_eager")
    for nodes in (5, 11):
        inputs = problem(nodes - 1, nodes, 3, width)
        torch.testing.assert_close(
            *(outputs_and_gradients(f, inputs, torch.float32) for f in (compiled, pooling("cpp")))
        )


def test_wide_graphs_take_the_extension_unless_exported():
    class Pool(torch.nn.Module):
        forward = staticmethod(pooling("auto"))

    inputs = tuple(x.to(DEVICE) for x in problem(3, LEAST_NODES, 3, 4))
    with torch.profiler.profile() as profile:
        Pool()(*inputs)
    assert any(event.name.endswith("::pool") for event in profile.events())
    assert "ops.klink_fast" not in torch.export.export(Pool(), inputs).graph_module.code


@pytest.mark.parametrize(
    ("adj", "backend", "message"),
    [
        (torch.ones(2, 5, 5), "auto", r"adj is \(2, 5, 5\), but m has 4 nodes"),
        (torch.ones(2, 4, 5), "cpp", r"must be \(slots, 4, 4\)"),
        (torch.ones(4, 4), "auto", r"adj is \(4, 4\)"),
        (FactoredGraph(torch.ones(2, 4, 2), torch.ones(2, 4, 3)), "auto", "adj is factors"),
        (torch.ones(2, 4, 4).double(), "auto", "share a floating dtype"),
        (torch.ones(2, 4, 4), "triton", "'auto', 'torch' or 'cpp'"),
    ],
)
def test_bad_arguments_are_named(adj, backend, message):
    with pytest.raises(InputError, match=message):
        pool_adjacency(torch.ones(3, 4), adj, backend)


def test_float64_is_refused_by_name():
    with pytest.raises(UnavailableError, match="float64"):
        pool_adjacency(torch.ones(3, 4).double(), torch.ones(2, 4, 4).double(), "cpp")


@pytest.mark.gpu
def test_a_graph_captured_on_a_side_stream_follows_the_weights():
    inputs = [x.cuda().requires_grad_() for x in problem(770, 963, 9, 64, 0.02)]

    def step(backend):
        out = pooling(backend)(*inputs)
        return out.detach(), *torch.autograd.grad(out.square().sum(), inputs)

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step("cpp")
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured, stream=stream):
        got = step("cpp")
    inputs[0].detach().normal_()
    captured.replay()
    for ours, theirs in zip(got, step("torch"), strict=True):
        assert_close(ours, theirs, 1e-4)
