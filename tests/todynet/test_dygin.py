"""DyGIN's aggregation, and the kinds of fault that fused kernels are prone to."""

import pytest
import torch

from klink_fast.errors import InputError, UnavailableError
from klink_fast.ops.dygin import dygin_aggregate
from klink_fast.reference import dygin as reference
from klink_fast.reference.graph import FactoredGraph
from tests.support import DEVICE, DTYPES, assert_as_accurate, assert_close, outputs_and_gradients

BACKENDS = ["torch", pytest.param("triton", marks=pytest.mark.triton)]
# The order of (cases, channels, nodes, time) in memory.
LAYOUTS = {"time last": (0, 1, 2, 3), "nodes last": (0, 3, 1, 2), "channels last": (0, 3, 2, 1)}


def laid_out(x, order):
    return torch.empty_permuted(x.shape, order).copy_(x)


def inputs(nodes=9, slots=2, width=None, steps=5):
    graph = [torch.randn(slots, nodes, width or nodes) / 2 for _ in range(2 if width else 1)]
    return [torch.randn(2, 3, nodes, steps * slots), torch.tensor([0.3]), *graph]


def caller(function, **options):
    def call(x, eps, *graph):
        return function(x, FactoredGraph(*graph) if len(graph) == 2 else graph[0], eps, **options)

    return call


@pytest.mark.usefixtures("nan_buffers")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("layout", "sizes"),
    [
        ("time last", (67, 3, 5)),
        ("time last", (19, 2, 3, 12)),
        ("nodes last", (67, 2)),
        ("channels last", (75, 2, 35)),
        ("time last", (1, 1)),
    ],
)
def test_is_as_accurate_as_pytorch(backend, dtype, layout, sizes):
    x, *rest = inputs(*sizes)
    fast, plain = caller(dygin_aggregate, backend=backend), caller(reference.dygin_aggregate)
    assert_as_accurate(fast, plain, [laid_out(x, LAYOUTS[layout]), *rest], dtype)


def test_float64_is_exact():
    pairs = [
        outputs_and_gradients(caller(function), given, torch.float64)
        for given in [inputs(30, 3, 4)]
        for function in (dygin_aggregate, reference.dygin_aggregate)
    ]
    for got, want in zip(*pairs, strict=True):
        assert_close(got, want, 1e-12)


@pytest.mark.parametrize("backend", BACKENDS)
def test_gaps_a_broadcast_gradient_and_a_second_backward_pass(backend):
    _, eps, adj = (part.to(DEVICE).requires_grad_() for part in inputs())
    whole = torch.randn(2, 3, 9, 20, device=DEVICE, requires_grad=True)
    before = whole.detach().clone()
    out = dygin_aggregate(whole[..., ::2], adj.mT, eps, backend).sum()
    want = reference.dygin_aggregate(whole[..., ::2], adj.mT, eps).sum()
    first, second, plain = (
        torch.autograd.grad(total, (whole, eps, adj), retain_graph=True)
        for total in (out, out, want)
    )
    assert torch.equal(whole, before)
    for one, two, three in zip(first, second, plain, strict=True):
        assert torch.equal(one, two)
        assert_close(one, three, 1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_graph_matters_and_no_cases_give_none(backend):
    x, eps, adj = (part.to(DEVICE) for part in inputs())
    assert not torch.allclose(*(dygin_aggregate(x, a, eps, backend) for a in (adj, adj.mT)))
    assert dygin_aggregate(x[:0], adj, eps, backend).shape == (0, 3, 9, 10)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_follows_autocast(backend, dtype):
    x, eps, adj = (part.to(DEVICE).requires_grad_() for part in inputs())
    with torch.autocast(DEVICE, dtype):
        out = dygin_aggregate(x, adj, eps, backend)
    out.sum().backward()
    assert (out.dtype, adj.grad.dtype) == (dtype, torch.float32)
    assert_close(out, reference.dygin_aggregate(x, adj, eps), 4 * torch.finfo(dtype).eps)


@pytest.mark.triton
def test_compiles_whole():
    call = caller(dygin_aggregate, backend="triton")
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    x, *rest = inputs(9, 2, 3)
    for batch in (x, torch.cat([x, x[:1]])):
        runs = [outputs_and_gradients(f, [batch, *rest], torch.float32) for f in (compiled, call)]
        for got, want in zip(*runs, strict=True):
            assert_close(got, want, 1e-6)


@pytest.mark.triton
def test_offsets_do_not_wrap():
    """Cases 2³¹ elements apart, in a buffer whose pages are otherwise never touched."""
    x, eps, adj = (part.to(DEVICE).half() for part in inputs())
    try:
        buffer = torch.empty(2**31 + 2**10, dtype=torch.float16, device=DEVICE)
    except RuntimeError:
        pytest.skip("needs 4 GiB of address space")
    for strides in [(2**31, 90, 10, 1), (30, 10, 2**28, 1)]:
        far = buffer.as_strided(x.shape, strides).copy_(x)
        assert torch.equal(*(dygin_aggregate(each, adj, eps, "triton") for each in (far, x)))


def test_mistakes_are_named():
    x, eps, adj = inputs()
    for arguments, message in [
        ((x[0], adj, eps), "must be floats"),
        ((x, adj[:, 1:], eps), "x has 9 nodes"),
        ((x, FactoredGraph(adj, adj[..., 1:]), eps), "two factors"),
        ((x[..., 1:], adj, eps), "2 slots do not divide"),
        ((x, adj, 0.1), "eps is 0.1"),
        ((x, adj, eps, "cuda"), "backend is 'cuda'"),
    ]:
        with pytest.raises(InputError, match=message):
            dygin_aggregate(*arguments)
    with pytest.raises(UnavailableError, match="float64"):
        dygin_aggregate(x.double(), adj.double(), eps.double(), "triton")
