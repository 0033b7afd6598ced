from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from klink_fast.errors import InputError, UnavailableError
from klink_fast.ops import window_attention as module
from klink_fast.ops.window_attention import Windowing, window_attention
from klink_fast.reference import fcstgnn as reference
from tests.support import DEVICE, DTYPES, assert_as_accurate, assert_close, outputs_and_gradients

BACKENDS = ["torch", pytest.param("triton", marks=pytest.mark.triton)]
pytestmark = pytest.mark.usefixtures("nan_buffers")


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    """The PyTorch path takes its chunked form, with several chunks, even on these small inputs."""
    monkeypatch.setattr(module, "DENSE_NODES", 1)
    monkeypatch.setattr("klink_fast.ops.batching.CPU_WHOLE", 0)
    monkeypatch.setattr("klink_fast.ops.backends._WORTH_A_LAUNCH", 0)
    monkeypatch.setattr(module, "CPU_CHUNK", 256)
    monkeypatch.setattr(module, "GPU_CHUNK", 256)


def pair(cases, slots, sensors, width=6, channels=3):
    return torch.randn(cases, slots, sensors, width), torch.randn(cases, slots, sensors, channels)


def both(windows, backend, decay=0.7):
    return (
        partial(window_attention, windows=windows, decay=decay, backend=backend),
        partial(reference.window_attention, windows=windows, decay=decay),
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "windows"),
    [((2, 3, 14, 16, 8), Windowing(2, 1, 2)), ((1, 2, 67, 20, 17), Windowing(2, 2, 1))],
)
def test_is_as_accurate_as_plain_pytorch(backend, dtype, shape, windows):
    assert_as_accurate(*both(windows, backend), pair(*shape), dtype)


@pytest.mark.triton
def test_several_row_tiles_in_half_precision():
    assert_as_accurate(*both(Windowing(2, 1, 1), "triton"), pair(1, 2, 131), torch.float16)


@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=15)
@given(st.data(), st.integers(1, 5), st.integers(1, 4), st.sampled_from([0.0, 0.7, 1.0]))
def test_any_windows(backend, data, slots, sensors, decay):
    size, stride = data.draw(st.integers(1, min(slots, 3))), data.draw(st.integers(1, 3))
    most = Windowing.covering(slots, size, stride).number
    windows = Windowing(size, stride, data.draw(st.integers(max(most - 1, 1), most)))
    fast, plain = both(windows, backend, decay)
    inputs = pair(1, slots, sensors)
    want = outputs_and_gradients(plain, inputs, torch.float64)
    for ours, exact in zip(outputs_and_gradients(fast, inputs, torch.float32), want, strict=True):
        torch.testing.assert_close(ours.double(), exact, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_huge_scores_keep_their_accuracy(backend):
    query, value = pair(1, 2, 19, 16, 8)
    assert_as_accurate(*both(Windowing(2, 1, 1), backend), (8 * query, value), torch.float32)


# The interpreter warns of the padding rows, which are never stored.
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("backend", BACKENDS)
def test_padding_stays_out_of_the_row_maximum(backend):
    """Three directions 120° apart: every score is −200 after the leaky slope."""
    query = 200 * torch.tensor([[1, 0], [-0.5, 0.75**0.5], [-0.5, -(0.75**0.5)]])[None, None]
    value = torch.eye(3)[None, None]
    fast, _ = both(Windowing(1, 1, 1), backend)
    out, *grads = outputs_and_gradients(fast, (query, value), torch.float32)
    assert_close(out[0, 0, 0], (torch.eye(3) + 1) / 2, 1e-4)
    assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize("backend", BACKENDS)
def test_strides_and_a_second_backward_change_nothing(backend):
    fast, _ = both(Windowing(2, 1, 2), backend)
    query = torch.randn(2, 5, 3, 6, device=DEVICE).transpose(1, 2).requires_grad_()
    value = torch.randn(2, 3, 5, 6, device=DEVICE)[..., ::2].requires_grad_()
    clean = [x.detach().contiguous().requires_grad_() for x in (query, value)]
    out, want = fast(query, value), fast(*clean)
    assert torch.equal(out, want)
    wanted = torch.autograd.grad(want, clean, torch.ones_like(want))
    for _ in range(2):
        grads = torch.autograd.grad(out.sum(), (query, value), retain_graph=True)
        torch.testing.assert_close(grads, wanted)
    assert torch.equal(query, clean[0])
    assert torch.equal(value, clean[1])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_follows_autocast(backend, dtype):
    fast, _ = both(Windowing(2, 1, 1), backend)
    query, value = (x.to(DEVICE).requires_grad_() for x in pair(1, 2, 5))
    with torch.autocast(DEVICE, dtype):
        out = fast(query, value.to(dtype))
        out.sum().backward()
    assert torch.equal(out, fast(query.to(dtype), value.to(dtype)))
    assert query.grad.dtype == torch.float32


@pytest.mark.parametrize(
    "name", ["window_attention_chunked", pytest.param("window_attention", marks=pytest.mark.triton)]
)
def test_opcheck(name):
    inputs = [x.to(DEVICE).requires_grad_() for x in pair(2, 2, 3)]
    torch.library.opcheck(getattr(torch.ops.klink_fast, name), (*inputs, 2, 1, 1, 0.7))


@pytest.mark.parametrize("backend", BACKENDS)
def test_compiles_whole_at_two_batch_sizes(backend):
    fast, _ = both(Windowing(2, 1, 1), backend)
    compiled = torch.compile(fast, fullgraph=True, backend="aot_eager")
    for cases in (2, 3):
        inputs = pair(cases, 2, 3)
        got, want = (outputs_and_gradients(f, inputs, torch.float32) for f in (compiled, fast))
        torch.testing.assert_close(got, want)


def test_bad_arguments_are_named():
    query, value = pair(1, 3, 4)
    with pytest.raises(
        InputError, match=r"query has shape \(1, 3, 4, 6\) and value \(1, 2, 4, 3\)"
    ):
        window_attention(query, value[:, :2], Windowing(2, 1, 1), 0.7)
    for windows in [(4, 1, 1), (2, 1, 3), (2, 0, 1)]:
        with pytest.raises(InputError, match="does not fit 3 slots"):
            window_attention(query, value, windows, 0.7)
    with pytest.raises(InputError, match="backend is 'cuda'"):
        window_attention(query, value, Windowing(2, 1, 1), 0.7, "cuda")
    with pytest.raises(UnavailableError, match="128 query"):
        window_attention(*pair(1, 3, 4, 130), Windowing(2, 1, 1), 0.7, "triton")


@pytest.mark.triton
@pytest.mark.parametrize("windows", [Windowing(2, 2, 3), Windowing(2, 1, 4), Windowing(1, 1, 5)])
def test_small_inputs_train_after_inference_mode(monkeypatch, windows):
    monkeypatch.undo()
    module._kept_tables.cache_clear()
    fast, plain = both(windows, "auto")
    inputs = pair(2, 5, 7)
    with torch.inference_mode():
        fast(*(x.to(DEVICE, torch.float64) for x in inputs))
    runs = [outputs_and_gradients(f, inputs, torch.float64) for f in (fast, plain)]
    assert module._kept_tables.cache_info().hits == 1
    for got, want in zip(*runs, strict=True):
        assert_close(got, want, 1e-12)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_thousand_sensors(dtype):
    assert_as_accurate(*both(Windowing(2, 2, 2), "triton"), pair(2, 3, 963, 32, 16), dtype)


@pytest.mark.gpu
def test_offsets_past_two_billion():
    query = torch.randn(2**21 + 1, 2, 16, 32, device="cuda", dtype=torch.bfloat16)
    fast, _ = both(Windowing(2, 1, 1), "triton")
    last = query[-1:]
    assert torch.equal(fast(query, query[..., :1])[-1:], fast(last, last[..., :1]))
