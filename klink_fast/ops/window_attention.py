"""FC-STGNN's message passing inside each window of slots, with no sensors x sensors array."""

import functools
import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from klink_fast.errors import InputError
from klink_fast.ops.backends import (
    check_same_device,
    compute_dtype,
    launch_bound,
    launches_are_cheap,
    sum_dtype,
    use_triton,
)
from klink_fast.ops.batching import small_on_a_cpu
from klink_fast.reference import fcstgnn as reference
from klink_fast.reference.fcstgnn import Windowing

#: The widest query and value that fit the kernels' registers.
MAX_WIDTH, MAX_CHANNELS = 128, 64
#: Up to this many nodes in a window, the scores are hardly larger than the features, and are kept.
DENSE_NODES = 64
#: Scores held at once by the PyTorch path: what a core's cache holds, or enough to fill a GPU.
CPU_CHUNK, GPU_CHUNK = 2**19, 2**25


def window_attention(
    query: Tensor, value: Tensor, windows: Windowing, decay: float, backend: str = "auto"
) -> Tensor:
    """out_i = v_i + Σ_j δ^|τ_i − τ_j| · softmax_{j≠i}(leaky(q_i·q_j)) · v_j, in each window.

    A window's nodes are the sensors of its slots, and τ is a node's slot.

    Args:
        query: (cases, slots, sensors, width).
        value: (cases, slots, sensors, channels).
        windows: their size, stride and number.
        decay: δ.
        backend: "auto", "torch" or "triton".

    Returns:
        (cases, windows, size, sensors, channels).
    """
    windows = Windowing(*windows)
    _check(query, value, windows)
    dtype = torch.promote_types(compute_dtype(query), compute_dtype(value))
    query, value = query.to(dtype), value.to(dtype)
    too_wide = query.shape[3] > MAX_WIDTH or value.shape[3] > MAX_CHANNELS
    obstacle = f"they take {MAX_WIDTH} query and {MAX_CHANNELS} value channels at most"
    nodes = windows.size * query.shape[2]
    scores = query.shape[0] * windows.number * nodes**2
    few = launch_bound(query, scores)
    if use_triton(backend, query, pays=not few, obstacle=obstacle * too_wide) and nodes > 1:
        return _fused(query, value, *windows, decay)[0]
    # An export must not ask how many cases there are, or it would hold for only some batches.
    whole = few or nodes <= DENSE_NODES or torch.compiler.is_exporting()
    if not (whole or small_on_a_cpu(query, scores)):
        return _chunked(query, value, *windows, decay)
    plain = _dense if nodes > 1 else reference.window_attention
    return plain(query, value, windows, decay).to(dtype)


def _check(query: Tensor, value: Tensor, windows: Windowing) -> None:
    check_same_device(query=query, value=value)
    if query.ndim != 4 or value.ndim != 4 or query.shape[:3] != value.shape[:3]:
        raise InputError(
            f"query has shape {tuple(query.shape)} and value {tuple(value.shape)}, but both must "
            "be (cases, slots, sensors, channels) and may differ only in the channels."
        )
    slots = query.shape[1]
    size, stride, number = windows
    if min(windows) < 1 or size > slots or number > Windowing.covering(slots, size, stride).number:
        raise InputError(
            f"windows is {windows}, which does not fit {slots} slots; "
            "Windowing.covering(slots, size, stride) gives one that does."
        )


def _dense(query: Tensor, value: Tensor, windows: Windowing, decay: float) -> Tensor:
    """The reference in fewer passes and fewer launches."""
    (_, slots, sensors, _), (size, stride, number) = query.shape, windows
    nodes = size * sensors
    copied = stride != size or slots != size * number
    if copied and query.is_cpu:
        held = [start + slot for start in windows.starts(slots) for slot in range(size)]
        index = torch.tensor(held, device=query.device)
        query, value = query.index_select(1, index), value.index_select(1, index)
    elif copied:
        query, value = windows.copies(query), windows.copies(value)
    q, v = (x.reshape(-1, nodes, x.shape[-1]) for x in (query, value))
    tables = _kept_tables if nodes <= DENSE_NODES and _may_keep(q) else _tables
    no_diagonal, decays = tables(size, sensors, decay, q.dtype, q.device)
    weights = F.leaky_relu_(torch.baddbmm(no_diagonal, q, q.mT)).softmax(-1)
    out = torch.baddbmm(v, weights * decays, v)
    return out.view(-1, number, size, sensors, v.shape[2])


def _tables(
    size: int, sensors: int, decay: float, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """What is added to a window's scores, and what its weights are multiplied by."""
    no_diagonal = torch.full((size * sensors,), -math.inf, dtype=dtype, device=device).diag()
    return no_diagonal, reference.decay_table(size, sensors, decay, no_diagonal)


@functools.lru_cache(16)
def _kept_tables(*arguments: Any) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False):
        tables = _tables(*arguments)
    if tables[0].is_cuda:  # Other streams will read them.
        torch.cuda.current_stream(tables[0].device).synchronize()
    return tables


def _may_keep(x: Tensor) -> bool:
    """Whether this is a plain call. A recording would outlive a table that is dropped."""
    if launches_are_cheap() or type(x) is not Tensor or torch.jit.is_tracing():
        return False
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def _new_output(value: Tensor, size: int, number: int) -> Tensor:
    return value.new_empty(value.shape[0], number, size, *value.shape[2:])


@torch.library.custom_op("klink_fast::window_attention", mutates_args=())
def _fused(
    query: Tensor, value: Tensor, size: int, stride: int, number: int, decay: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    from klink_fast.kernels.window_attention import forward

    return forward(query, value, size, stride, number, decay)


@_fused.register_fake
def _(query: Tensor, value: Tensor, size: int, stride: int, number: int, decay: float) -> Any:
    out = _new_output(value, size, number)
    message = torch.empty_like(out, dtype=torch.float32)
    return out, message, message.new_empty(out.shape[:-1]), message.new_empty(out.shape[:-1])


@torch.library.custom_op("klink_fast::window_attention_backward", mutates_args=())
def _fused_backward(
    grad: Tensor,
    query: Tensor,
    value: Tensor,
    message: Tensor,
    tops: Tensor,
    log_totals: Tensor,
    stride: int,
    decay: float,
) -> tuple[Tensor, Tensor]:
    from klink_fast.kernels.window_attention import backward

    return backward(grad, query, value, message, tops, log_totals, stride, decay)


def _save_fused(ctx: Any, inputs: tuple, output: tuple) -> None:
    query, value, _, ctx.stride, _, ctx.decay = inputs
    ctx.save_for_backward(query, value, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate_fused(ctx: Any, grad: Tensor, *_: Any) -> tuple:
    grads = _fused_backward(grad, *ctx.saved_tensors, ctx.stride, ctx.decay)
    return *grads, None, None, None, None


def _chunks(query: Tensor, windows: Windowing, decay: float) -> Iterator[tuple]:
    """Whole rows of the scores, a few at a time, each time from one slot of one window.

    Yields:
        Where the rows are in the output; which cases, nodes of the window and nodes of the rows
        they involve, in `query.flatten(1, 2)`; the decay to each node, (nodes, 1); and the scores.
    """
    cases, slots, sensors, _ = query.shape
    size, nodes = windows.size, windows.size * sensors
    rows_at_once = max(16, (CPU_CHUNK if query.is_cpu else GPU_CHUNK) // nodes)
    cases_at_once = max(1, rows_at_once // sensors)
    decays = reference.decay_table(size, 1, decay, query).repeat_interleave(sensors, 1)[..., None]
    query = query.flatten(1, 2)
    for (window, start), case, own, row in product(
        enumerate(windows.starts(slots)),
        range(0, cases, cases_at_once),
        range(size),
        range(0, sensors, rows_at_once),
    ):
        some, stop = slice(case, case + cases_at_once), min(row + rows_at_once, sensors)
        held = slice(start * sensors, start * sensors + nodes)
        mine = slice((start + own) * sensors + row, (start + own) * sensors + stop)
        scores = F.leaky_relu_(query[some, mine] @ query[some, held].mT)
        scores.diagonal(own * sensors + row, 1, 2).fill_(-math.inf)
        yield (some, window, own, slice(row, stop)), (some, held), (some, mine), decays[own], scores


@torch.library.custom_op("klink_fast::window_attention_chunked", mutates_args=())
def _chunked(
    query: Tensor, value: Tensor, size: int, stride: int, number: int, decay: float
) -> Tensor:
    out = _new_output(value, size, number)
    dtype = sum_dtype(query.dtype)
    v = value.to(dtype).flatten(1, 2)
    with torch.autocast(query.device.type, enabled=False):
        chunks = _chunks(query.to(dtype), Windowing(size, stride, number), decay)
        for place, held, mine, decays, scores in chunks:
            out[place] = torch.baddbmm(v[mine], scores.softmax(-1), v[held] * decays)
    return out


@_chunked.register_fake
def _(query: Tensor, value: Tensor, size: int, stride: int, number: int, decay: float) -> Tensor:
    return _new_output(value, size, number)


@torch.library.custom_op("klink_fast::window_attention_chunked_backward", mutates_args=())
def _chunked_backward(
    grad: Tensor, query: Tensor, value: Tensor, stride: int, decay: float
) -> tuple[Tensor, Tensor]:
    dtype = sum_dtype(query.dtype)
    wide, grad = query.to(dtype), grad.to(dtype)
    q, v = wide.flatten(1, 2), value.to(dtype).flatten(1, 2)
    dq, dv = q.new_zeros(q.shape), v.new_zeros(v.shape)
    with torch.autocast(query.device.type, enabled=False):
        chunks = _chunks(wide, Windowing(grad.shape[2], stride, grad.shape[1]), decay)
        for place, held, mine, decays, scores in chunks:
            g, weights = grad[place], scores.softmax(-1)
            dv[mine].add_(g)
            dv[held].addcmul_(weights.mT @ g, decays)
            # These two are autograd's own single-pass kernels.
            gain = torch.ops.aten._softmax_backward_data(
                g @ (v[held] * decays).mT, weights, -1, dtype
            )
            gain = torch.ops.aten.leaky_relu_backward(gain, scores, 0.01, True)
            dq[mine].add_(gain @ q[held])
            dq[held].add_(gain.mT @ q[mine])
    return dq.view(query.shape).to(query.dtype), dv.view(value.shape).to(value.dtype)


def _save_chunked(ctx: Any, inputs: tuple, output: Tensor) -> None:
    query, value, _, ctx.stride, _, ctx.decay = inputs
    ctx.save_for_backward(query, value)


def _differentiate_chunked(ctx: Any, grad: Tensor) -> tuple:
    grads = _chunked_backward(grad, *ctx.saved_tensors, ctx.stride, ctx.decay)
    return *grads, None, None, None, None


def _fake_gradients(grad: Tensor, query: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), value.new_empty(value.shape)


_fused_backward.register_fake(_fake_gradients)
_chunked_backward.register_fake(_fake_gradients)
_fused.register_autograd(_differentiate_fused, setup_context=_save_fused)
_chunked.register_autograd(_differentiate_chunked, setup_context=_save_chunked)
