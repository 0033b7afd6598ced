import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from klink_fast.errors import InputError, UnavailableError
from klink_fast.ops import topk as ops
from klink_fast.reference import graph as reference
from tests.support import DEVICE, DTYPES, assert_as_accurate

# The interpreter multiplies with NumPy, which warns when a product overflows.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")
TRITON = pytest.param("triton", marks=pytest.mark.triton)
EXTREMES = torch.tensor([0.0, -0.0, 1, -1, 3e38, -3e38, math.nan, math.inf, -math.inf])
KINDS = {
    "distinct": lambda x: x,
    "duplicate": torch.round,
    "equal": torch.ones_like,
    "zero": torch.zeros_like,
    "positive": torch.abs,
    "negative": lambda x: -x.abs(),
    "mostly negative": lambda x: x - 1.5,
    "underflowing": lambda x: x * 1e-23,
    "rounding alike": lambda x: 1.4 + (4 * x).round() * 2**-23,
    "extreme": lambda x: EXTREMES[(x.abs() * 100).long() % len(EXTREMES)],
}


@st.composite
def problems(draw, least=1, most=40):
    sensors = draw(st.integers(least, most))
    edges = sensors * (sensors - 1)
    k = draw(st.integers(0, min(edges, 3 * sensors)) | st.integers(0, edges) | st.just(edges))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    theta, psi = (
        KINDS[draw(st.sampled_from(list(KINDS)))](torch.randn(2, sensors, generator=generator))
        for _ in range(2)
    )
    return theta.to(DEVICE), draw(st.sampled_from([psi, theta])).to(DEVICE), k


def by_sorting(theta, psi, k):
    """One slot's edges, by the tie rule as it is worded."""
    theta, psi = (x.cpu().nan_to_num(torch.finfo(x.dtype).max) for x in (theta, psi))
    scores, rows, columns = torch.outer(theta, psi).tolist(), theta.tolist(), psi.tolist()

    def precedence(edge):
        i, j = edge
        within = (-columns[j], j) if rows[i] >= 0 else (columns[j], -j)
        return -scores[i][j], -rows[i], i, within

    edges = [(i, j) for i in range(len(rows)) for j in range(len(rows)) if i != j]
    return sorted(map(list, sorted(edges, key=precedence)[:k]))


@settings(max_examples=100)
@given(problems())
def test_the_reference_follows_the_tie_rule_and_factors_exactly(problem):
    theta, psi, k = problem
    adjacency = reference.topk_adjacency(theta, psi, k, weighted=False)
    assert adjacency[1].nonzero().tolist() == by_sorting(theta[1], psi[1], k)
    assert torch.equal(reference.topk_graph(theta, psi, k, weighted=False).dense(), adjacency)


@settings(max_examples=100)
@given(problems())
def test_the_search_picks_what_the_reference_picks(problem):
    assert all(map(torch.equal, ops._search_edges(*problem), reference.pick_edges(*problem)))


@pytest.mark.triton
@given(problems())
def test_the_kernels_give_the_references_factors(nan_buffers, problem):
    got = ops.topk_graph(*problem, weighted=False, backend="triton")
    assert all(map(torch.equal, got, reference.topk_graph(*problem, weighted=False)))


@pytest.mark.parametrize("backend", ["torch", TRITON])
@pytest.mark.parametrize("kind", ["distinct", "duplicate"])
def test_wide_graphs_match_the_reference(nan_buffers, backend, kind):
    theta, psi = KINDS[kind](torch.randn(2, 1, 301, device=DEVICE))
    want = reference.topk_adjacency(theta, psi, 301)
    assert torch.equal(ops.topk_graph(theta, psi, 301, backend=backend).dense(), want)
    assert torch.equal(ops.topk_adjacency(theta, psi, 301, backend=backend), want)


@pytest.mark.parametrize("steps", [7, 8, 15, 16])
def test_two_staircases_fit_the_width(steps):
    """Geometric embeddings of both signs pick two triangles, which need the widest factors."""
    side = 0.5 ** torch.arange(20.0)
    theta = torch.cat([side, -side])[None]
    for k in range(steps * (steps - 1) - 2, steps * (steps + 1) + 2):
        for psi in (theta, theta.flip(1)):
            want = reference.topk_adjacency(theta, psi, k)
            assert torch.equal(reference.topk_graph(theta, psi, k).dense(), want)


def test_the_width_is_aligned_and_thin():
    sizes = [(1, 0), (14, 14), (24, 24), (963, 963), (1345, 1345), (5000, 5000), (40, 1560)]
    assert [reference.factor_width(*size) for size in sizes] == [1, 14, 16, 64, 80, 144, 40]


def test_wide_data_needs_no_square_array():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            sizes.extend(x.numel() for x in tree_leaves(out) if isinstance(x, torch.Tensor))
            return out

    theta, psi = torch.randn(2, 1, 2000, requires_grad=True)
    with Sizes():
        graph = ops.topk_graph(theta, psi, 2000)
        (graph.P.sum() + graph.Q.sum()).backward()
    assert max(sizes) < 2000**2 / 16


@pytest.mark.triton
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["topk_adjacency", "topk_graph"])
def test_weights_and_gradients_are_accurate(nan_buffers, name, dtype):
    def through(module, **options):
        def function(theta, psi):
            graph = getattr(module, name)(theta[:, ::2], psi.T, 45, **options)
            return graph.mT if name == "topk_adjacency" else torch.stack([graph.P.mT, graph.Q.mT])

        return function

    inputs = [torch.randn(2, 74), torch.randn(37, 2)]
    assert_as_accurate(through(ops, backend="triton"), through(reference), inputs, dtype)


@pytest.mark.parametrize("backend", ["torch", TRITON])
@pytest.mark.parametrize(("sensors", "k"), [(1, 0), (2, 0), (2, 1), (2, 2), (19, 30)])
def test_both_forms_give_the_gradient_of_the_picked_products(backend, sensors, k):
    embeddings = torch.randn(2, 1, sensors, device=DEVICE, requires_grad=True)
    theta, psi = embeddings
    picked = reference.topk_adjacency(theta, psi, k, weighted=False)
    (want,) = torch.autograd.grad((picked * theta[:, :, None] * psi[:, None]).sum(), embeddings)
    dense = ops.topk_adjacency(*embeddings, k, backend=backend)
    for adjacency in (dense, ops.topk_graph(*embeddings, k, backend=backend).dense()):
        for _ in range(2):
            (got,) = torch.autograd.grad(adjacency.sum(), embeddings, retain_graph=True)
            torch.testing.assert_close(got, want)


@pytest.mark.triton
def test_one_factor_alone_takes_a_gradient():
    theta, psi = (torch.randn(1, 9, device=DEVICE, requires_grad=True) for _ in range(2))
    graph = ops.topk_graph(theta, psi, 9, backend="triton")
    graph.Q.sum().backward()
    assert theta.grad is None
    assert torch.equal(psi.grad, (graph.Q != 0).sum(2).float())


@pytest.mark.parametrize("backend", ["torch", TRITON])
def test_a_binary_graph_is_a_constant(backend):
    theta, psi = torch.randn(2, 1, 5, device=DEVICE, requires_grad=True)
    adjacency = ops.topk_adjacency(theta, psi, 5, weighted=False, backend=backend)
    assert adjacency.sum() == 5
    assert not adjacency.requires_grad
    assert not ops.topk_graph(theta, psi, 5, weighted=False, backend=backend).P.requires_grad


@pytest.mark.parametrize("backend", ["torch", TRITON])
def test_a_diverged_embedding_shows(backend):
    theta, psi = torch.rand(2, 1, 6, device=DEVICE)
    theta[0, 3] = math.nan
    assert ops.topk_adjacency(theta, psi, 2, backend=backend)[0, 3].isnan().sum() == 2


@pytest.mark.triton
def test_opcheck():
    theta, psi = (torch.randn(1, 3, device=DEVICE, requires_grad=True) for _ in range(2))
    torch.library.opcheck(torch.ops.klink_fast.topk_adjacency.default, (theta, psi, 2, True))
    torch.library.opcheck(torch.ops.klink_fast.topk_factors.default, (theta, psi, 2, 3, True))


@pytest.mark.parametrize(
    ("backend", "sizes"),
    [("torch", [5, 260]), pytest.param("triton", [5, 7], marks=pytest.mark.triton)],
)
def test_compiles_whole_under_autocast(backend, sizes):
    def function(embeddings, k):
        return ops.topk_graph(*embeddings, k, backend=backend).dense()

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for sensors in sizes:
        embeddings = torch.randn(2, 1, sensors, device=DEVICE, requires_grad=True)
        with torch.autocast(DEVICE, torch.bfloat16):
            got, want = compiled(embeddings, sensors), function(embeddings, sensors)
        assert torch.equal(got, want)
        torch.testing.assert_close(*(torch.autograd.grad(x.sum(), embeddings) for x in (got, want)))


@pytest.mark.parametrize(
    ("theta", "k", "backend", "message"),
    [
        (torch.ones(2, 4), 3, "auto", r"theta is \(2, 4\) and psi is \(2, 3\)"),
        (torch.ones(2, 3).long(), 3, "auto", "share a floating dtype"),
        (torch.ones(2, 3), 7, "auto", "k is 7, but 3 sensors allow a whole number from 0 to 6"),
        (torch.ones(2, 3), -1, "auto", "k is -1"),
        (torch.ones(2, 3), 2.5, "auto", "k is 2.5"),
        (torch.ones(2, 3), 2, "cuda", "backend is 'cuda'"),
    ],
)
def test_bad_arguments_are_named(theta, k, backend, message):
    with pytest.raises(InputError, match=message):
        ops.topk_graph(theta, torch.ones(2, 3), k, backend=backend)


def test_the_kernels_state_their_limit():
    theta = torch.randn(1, ops.MOST_SENSORS + 1, device=DEVICE)
    with pytest.raises(UnavailableError, match="up to 8192 sensors"):
        ops.topk_graph(theta, theta, 3, backend="triton")
    assert ops.topk_graph(theta, theta, 3).P.shape == (1, 8193, 16)


@pytest.mark.gpu
@pytest.mark.parametrize("sensors", [24, 963, 1345, 5000, 8192])
def test_a_captured_graph_follows_the_embeddings(sensors):
    embeddings = torch.randn(2, 4, sensors, device="cuda", requires_grad=True)

    def step(function):
        graph = function(*embeddings, sensors)
        return *graph, *torch.autograd.grad(graph.P.sum() + graph.Q.sum(), embeddings)

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(ops.topk_graph)
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured, stream=stream):
        got = step(ops.topk_graph)
    embeddings.detach().normal_()
    captured.replay()
    assert all(map(torch.equal, got, step(reference.topk_graph)))
