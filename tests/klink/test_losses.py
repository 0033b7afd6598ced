import functools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import normalize
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from klink_fast.errors import InputError, UnavailableError
from klink_fast.ops.batching import FEW_ROWS
from klink_fast.ops.edge_mse import edge_mse
from klink_fast.ops.info_nce import CPU_CHUNK, _chunked_backward, _chunked_forward, info_nce
from klink_fast.reference import losses as reference
from tests.support import DEVICE, DTYPES, assert_as_accurate, assert_close, outputs_and_gradients

BACKENDS = ["torch", pytest.param("triton", marks=pytest.mark.triton)]
WIDE = FEW_ROWS + 3
OPS = {"edge_mse": edge_mse, "info_nce": functools.partial(info_nce, tau=0.5)}
backends = pytest.mark.parametrize("backend", BACKENDS)
both_ops = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


@pytest.fixture(autouse=True)
def in_pieces(monkeypatch):
    """Make `WIDE` rows take the path of large inputs."""
    monkeypatch.setattr("klink_fast.ops.batching.CPU_WHOLE", 0)


def unit(*shape):
    return normalize(torch.randn(shape), dim=-1).to(DEVICE)


def assert_same(fast, plain, inputs, dtype, tolerance):
    got = outputs_and_gradients(fast, inputs, dtype)
    for ours, want in zip(got, outputs_and_gradients(plain, inputs, torch.float64), strict=True):
        assert_close(ours, want, tolerance)


@both_ops
def test_many_rows_give_the_same_whole_as_in_pieces(monkeypatch, op):
    inputs = [unit(2, 3, WIDE, 4), unit(3, WIDE, 4)]
    pieces = outputs_and_gradients(op, inputs, torch.float64)
    monkeypatch.setattr("klink_fast.ops.batching.CPU_WHOLE", 10**6)
    for got, want in zip(outputs_and_gradients(op, inputs, torch.float64), pieces, strict=True):
        assert_close(got, want, 1e-12)


def test_the_reference_gives_values_worked_out_by_hand():
    eye = torch.eye(3, dtype=torch.float64)
    e = math.exp(2)
    assert reference.info_nce(eye, eye, 0.5) == pytest.approx(-math.log(e / (e + 2)))
    assert reference.info_nce(eye, eye, 0.5, True) == pytest.approx(-math.log(e / 2))
    grouped = reference.info_nce(eye, eye, 0.5, groups=torch.tensor([7, 7, 1]))
    assert grouped == pytest.approx(-(2 * math.log(e / (e + 1)) + math.log(e / (e + 2))) / 3)
    assert reference.edge_mse(2 * eye, eye, 1.0) == pytest.approx((3 * 4 + 6 * 1) / 18)


@backends
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "d", "e"), [(14, 16, 16), (137, 7, 5), (101, 33, 40)])
def test_edge_mse_is_accurate(backend, dtype, rows, d, e, nan_buffers):
    inputs = [unit(2, 2, rows, d), unit(2, rows, e), torch.rand(2, 1)]
    fast = functools.partial(edge_mse, backend=backend)
    assert_as_accurate(fast, reference.edge_mse, inputs, dtype)
    assert_as_accurate(fast, reference.edge_mse, inputs[:2], dtype)


@backends
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("misalignment", [1e-2, 1e-3, 1e-4])
def test_edge_mse_does_not_cancel_as_the_graphs_converge(backend, dtype, misalignment):
    k = unit(2, 300, 16)
    rotation = torch.linalg.qr(torch.randn(16, 16)).Q.to(DEVICE)
    z = k @ rotation + misalignment * unit(2, 2, 300, 16)
    assert_as_accurate(
        functools.partial(edge_mse, backend=backend), reference.edge_mse, [z, k], dtype
    )


@backends
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "width", "exclude_positive", "group_count"),
    [
        (14, 16, False, 0),
        (14, 3, True, 3),
        (131, 7, False, 0),
        (67, 33, True, 0),
        (70, 9, False, 3),
    ],
)
def test_info_nce_is_accurate(
    backend, dtype, rows, width, exclude_positive, group_count, nan_buffers
):
    groups = torch.randint(group_count, (rows,), device=DEVICE) if group_count else None
    options = {"tau": 0.1, "exclude_positive": exclude_positive, "groups": groups}
    fast = functools.partial(info_nce, backend=backend, **options)
    plain = functools.partial(reference.info_nce, **options)
    assert_as_accurate(fast, plain, [unit(2, 2, rows, width), unit(2, rows, width)], dtype)


@backends
@pytest.mark.parametrize("noise", [0.3, 10])
def test_info_nce_keeps_float32_accuracy_at_a_low_temperature(backend, noise):
    k = unit(2, WIDE, 16)
    q = normalize(k + noise * unit(2, WIDE, 16), dim=-1)
    fast = functools.partial(info_nce, tau=0.01, backend=backend)
    assert_as_accurate(fast, functools.partial(reference.info_nce, tau=0.01), [q, k], torch.float32)


@backends
def test_padding_stays_out_of_the_row_maximum(backend):
    q = torch.ones(65, 2, device=DEVICE, requires_grad=True)
    loss = info_nce(q, -q, 0.01, backend=backend)
    assert loss.item() == pytest.approx(math.log(65), rel=1e-6)
    assert torch.autograd.grad(loss, q)[0].isfinite().all()


@backends
@pytest.mark.parametrize("exclude_positive", [False, True])
@pytest.mark.parametrize("rows", [1, 5, WIDE])
def test_a_row_with_no_negatives_adds_zero(backend, exclude_positive, rows):
    groups = None if rows == 1 else torch.zeros(rows, dtype=torch.long, device=DEVICE)
    op = functools.partial(
        info_nce, tau=0.1, exclude_positive=exclude_positive, groups=groups, backend=backend
    )
    for value in outputs_and_gradients(op, [unit(rows, 4), unit(rows, 4)], torch.float32):
        assert not value.any()


@backends
@both_ops
def test_nan_is_not_hidden(backend, op):
    z, k = unit(2, WIDE, 4), unit(WIDE, 4)
    z[1, 3, 0] = torch.nan
    assert op(z, k, backend=backend).isnan().tolist() == [False, True]


@st.composite
def leading_axes(draw, count):
    shape = draw(st.lists(st.integers(1, 2), max_size=3))
    return [
        [draw(st.sampled_from([size, 1])) for size in shape[draw(st.integers(0, len(shape))) :]]
        for _ in range(count)
    ]


@backends
@given(axes=leading_axes(3), rows=st.sampled_from([2, 9, WIDE]), exclude_positive=st.booleans())
def test_leading_axes_broadcast(backend, axes, rows, exclude_positive):
    torch.manual_seed(0)
    z, k, offset = unit(*axes[0], rows, 3), unit(*axes[1], rows, 3), torch.rand(axes[2])
    precision = (torch.float64, 1e-11) if backend == "torch" else (torch.float32, 1e-5)
    fast = functools.partial(edge_mse, backend=backend)
    assert_same(fast, reference.edge_mse, [z, k, offset], *precision)
    options = {"tau": 0.5, "exclude_positive": exclude_positive}
    fast = functools.partial(info_nce, backend=backend, **options)
    assert_same(fast, functools.partial(reference.info_nce, **options), [z, k], *precision)


def test_chunks_that_cut_cases_and_slots_change_nothing(monkeypatch):
    groups = torch.arange(WIDE, device=DEVICE) % 5
    for room, rows_groups in [(1000, None), (1000, groups), (2 * 2 * WIDE**2, None)]:
        monkeypatch.setitem(info_nce.__globals__, "CPU_CHUNK", room)
        monkeypatch.setitem(info_nce.__globals__, "GPU_CHUNK", room)
        fast = functools.partial(info_nce, tau=0.5, groups=rows_groups)
        plain = functools.partial(reference.info_nce, tau=0.5, groups=rows_groups)
        assert_same(fast, plain, [unit(2, 3, WIDE, 4), unit(3, WIDE, 4)], torch.float64, 1e-12)


@backends
@both_ops
@pytest.mark.parametrize("rows", [5, WIDE])
def test_strides_are_honoured_and_inputs_kept(backend, op, rows):
    z = unit(2, 2, 12, rows).mT[..., ::2].requires_grad_()
    k = unit(rows, 2, 6).transpose(0, 1).requires_grad_()
    copies = [x.detach().contiguous().requires_grad_() for x in (z, k)]
    loss, want = op(z, k, backend=backend), op(*copies, backend=backend)
    first = torch.autograd.grad(loss.sum(), (z, k), retain_graph=True)
    second = torch.autograd.grad(loss.sum(), (z, k))
    torch.testing.assert_close(loss, want)
    torch.testing.assert_close(first, torch.autograd.grad(want, copies, torch.ones_like(want)))
    torch.testing.assert_close([*second, z, k], [*first, *copies], rtol=0, atol=0)


@backends
@both_ops
@pytest.mark.parametrize("rows", [5, WIDE])
def test_no_cases_give_no_losses(backend, op, rows):
    inputs = [unit(0, 2, rows, 4), unit(2, rows, 4)]
    loss, _, grad_k = outputs_and_gradients(
        functools.partial(op, backend=backend), inputs, torch.float32
    )
    assert loss.shape == (0, 2)
    assert not grad_k.any()


@backends
@both_ops
@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("rows", [5, WIDE])
def test_autocast_takes_mixed_dtypes_and_sums_in_float32(backend, op, dtype, rows):
    z, k = unit(2, rows, 8).to(dtype).requires_grad_(), unit(rows, 8).requires_grad_()
    with torch.autocast(DEVICE, dtype):
        loss = op(z, k, backend=backend)
        loss.sum().backward()
    assert (loss.dtype, z.grad.dtype, k.grad.dtype) == (torch.float32, dtype, torch.float32)
    assert_close(loss, op(z.double(), k.double()), torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("backend", "rows"),
    [("torch", 5), ("torch", WIDE), pytest.param("triton", 5, marks=pytest.mark.triton)],
)
def test_compiles_as_one_graph(backend, rows):
    def both(z, k):
        return edge_mse(z, k, 0.5, backend=backend) + info_nce(z, k, 0.1, backend=backend)

    torch.compiler.reset()
    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    for cases in (3, 2):
        assert_same(
            compiled,
            lambda z, k: reference.edge_mse(z, k, 0.5) + reference.info_nce(z, k, 0.1),
            [unit(cases, 2, rows, 4), unit(2, rows, 4)],
            torch.float32,
            1e-5,
        )


@pytest.mark.triton
def test_opcheck():
    z, k = unit(2, 2, 9, 4).requires_grad_(), unit(2, 9, 4).requires_grad_()
    offset = torch.rand(2, 2, device=DEVICE, requires_grad=True)
    torch.library.opcheck(torch.ops.klink_fast.edge_mse, (z, k, offset))
    groups = torch.arange(9, device=DEVICE) % 3
    for triton in (False, True):
        torch.library.opcheck(torch.ops.klink_fast.info_nce, (z, k, groups, 0.1, False, triton))


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.size = max([self.size, *sizes])
        return result


def test_wide_data_needs_no_square_array():
    z, k = torch.randn(2, 1, 1345, 4, requires_grad=True), torch.randn(1, 1345, 4)
    with LargestTensor() as largest:
        edge_mse(z, k, 0.5).sum().backward()
    assert largest.size == z.numel()
    # The mode cannot see inside a custom op.
    with LargestTensor() as largest, torch.no_grad():
        loss, *saved = _chunked_forward(z, k, None, 0.1, False)
        _chunked_backward(z, k, None, 0.1, saved, loss)
    assert largest.size <= CPU_CHUNK < 1345**2 / 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: edge_mse(x, x[:, :3]), "the same N"),
        (lambda x: edge_mse(x[0, 0], x), r"z has shape \(4,\)"),
        (lambda x: edge_mse(x, x, torch.ones(3)), r"must broadcast.*offset has \(3,\)"),
        (lambda x: edge_mse(x.long(), x), "must be floats"),
        (lambda x: edge_mse(x, x.to("meta")), "share a device"),
        (lambda x: edge_mse(x, x, backend="cuda"), "backend is 'cuda'"),
        (lambda x: info_nce(x, x[..., :2], 1), "width 4 and k has 2"),
        (lambda x: info_nce(x, x, 0), "tau is 0"),
        (lambda x: info_nce(x, x, torch.ones(())), "tau is a tensor"),
        (lambda x: info_nce(x, x, 1, groups=torch.ones(2)), r"must be \(5,\)"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call(torch.ones(2, 5, 4))


@both_ops
def test_past_the_kernels_width_auto_falls_back_and_triton_says_why(op):
    x = unit(600, 257)
    assert op(x, -x).isfinite()
    with pytest.raises(UnavailableError, match="widths up to"):
        op(x, x, backend="triton")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "width"), [(963, 32), (1345, 64), (963, 128)])
def test_accurate_at_full_size(dtype, rows, width):
    inputs = [unit(4, 3, rows, width), unit(3, rows, width)]
    assert_as_accurate(edge_mse, reference.edge_mse, inputs, dtype)
    assert_as_accurate(
        OPS["info_nce"], functools.partial(reference.info_nce, tau=0.5), inputs, dtype
    )


@pytest.mark.gpu
@both_ops
@pytest.mark.parametrize("rows", [14, 963])
def test_a_cuda_graph_replays_the_step(op, rows):
    z, k = unit(4, 3, rows, 32).requires_grad_(), unit(3, rows, 32).requires_grad_()

    def step():
        loss = op(z, k)
        return loss.detach(), *torch.autograd.grad(loss.sum(), (z, k))

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    z.detach().copy_(unit(*z.shape))
    graph.replay()
    torch.testing.assert_close(captured, step())


@pytest.mark.gpu
@both_ops
def test_offsets_and_grids_past_32_bits(op):
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB of free GPU memory")
    z = torch.randn(2**17 + 1, 1, 512, 32, device="cuda", dtype=torch.bfloat16)
    k = unit(1, 512, 32).bfloat16()
    torch.testing.assert_close(op(z, k)[-1], op(z[-1:], k)[0])
