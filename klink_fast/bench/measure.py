"""Times, peak memory, floors and profiles, in this process."""

import functools
import math
import statistics
from collections.abc import Callable, Iterable
from itertools import accumulate
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from klink_fast.bench import fits
from klink_fast.bench.calls import Call, Manner, prepared
from klink_fast.bench.rows import Row

# Calls are timed in runs of at least this many seconds, so that waiting for a GPU does not count.
SAMPLE_SECONDS = 0.005


def measure(
    row: Row,
    side: str,
    device: torch.device,
    seconds: float,
    capture: bool = True,
    warm: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """The "first_ms", the median "ms" and the "peak_bytes" of a side, and the library's floor.

    Args:
        seconds: about how long to keep timing.
        capture: False forgoes the CUDA graph.
        warm: is called between warming up and timing.
    """
    if row.is_epoch and side == "ours":
        return {"ms": fits.trainer_step_ms(row, device)}
    with prepared(row, Manner.of(row, side), device) as call:
        if row.is_on_host:
            first = _seconds(call, call.wait, 1)
            return {"first_ms": 1e3 * first, "ms": 1e3 * _median_seconds(call, call.wait, seconds)}
        record = warm_up(call, capture)
        warm()
        await_idle(device)
        record["ms"] = 1e3 * _median_seconds(call, call.wait, seconds)
        return record | (floor(call, row.precision) if side == "ours" else {})


def warm_up(call: Call, capture: bool = True) -> dict[str, Any]:
    """Make `call` ready to be timed, and return its "first_ms" and "peak_bytes"."""
    call.wait()
    first = _seconds(call, call.wait, 1)
    peak = _transient_bytes(call) + _bytes(call.held())
    if capture and call.capturable:
        first += _seconds(call.capture, call.wait, 1)
    return {"first_ms": 1e3 * first, "peak_bytes": peak}


def await_idle(device: torch.device) -> None:
    """Wait, for three seconds at most, until a card has no other process's work left.

    While it has, a tiny kernel now and then waits for a whole time slice.
    """
    if device.type != "cuda":
        return
    cell = torch.zeros(1, device=device)
    start = delayed = perf_counter()
    while perf_counter() < min(delayed + 0.02, start + 3):
        if _seconds(cell.zero_, torch.cuda.synchronize, 1) > 5e-4:
            delayed = perf_counter()


def _seconds(work: Callable[[], Any], wait: Callable[[], None], calls: int) -> float:
    start = perf_counter()
    for _ in range(calls):
        work()
    wait()
    return (perf_counter() - start) / calls


def _median_seconds(work: Callable[[], Any], wait: Callable[[], None], seconds: float) -> float:
    """Of three samples at least, unless a single call takes several times `seconds`."""
    end = perf_counter() + seconds
    once = _seconds(work, wait, 1)
    calls = math.ceil(SAMPLE_SECONDS / max(once, 1e-6))
    samples = [once] if calls == 1 else []
    while perf_counter() < end or len(samples) < (3 if once < 4 * seconds else 1):
        samples.append(_seconds(work, wait, calls))
    return statistics.median(samples)


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())


def _transient_bytes(call: Call) -> int:
    """The most that one call takes from PyTorch's allocator at a time."""
    if call.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        call.wait()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    recording: Any = profiler.profiler
    events = [event for event in recording.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(max(accumulate((event.nbytes() for event in events), initial=0)))


def floor(call: Call, precision: str) -> dict[str, float]:
    """The least "flops" and "bytes" of a call, and the "floor_ms" that the device needs for them.

    The bytes are one pass over each input, weight, gradient and moment. A backward pass counts as
    twice the forward's arithmetic.
    """
    task = call.task
    flops = task.flops * (3 if task.trains else 1)
    moved = _bytes(call.held()) + _bytes(task.leaves()) + _bytes(call.cotangents)
    rate, bandwidth = _limits(call.device, precision)
    return {"flops": flops, "bytes": moved, "floor_ms": 1e3 * max(flops / rate, moved / bandwidth)}


@functools.cache
def _limits(device: torch.device, precision: str) -> tuple[float, float]:
    """FLOPs a second in a large product, and bytes a second in a large copy, as measured here."""
    gpu = device.type == "cuda"
    size, wait = (8192, torch.cuda.synchronize) if gpu else (768, lambda: None)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    source, target = torch.zeros(2, 1 << (26 if gpu else 24), device=device)
    works = (lambda: matrix @ matrix), (lambda: target.copy_(source))
    product, copy = (min(_seconds(work, wait, 2) for _ in range(4)) for work in works)
    return 2 * size**3 / product, 2 * source.nbytes / copy


def kernels(
    row: Row, device: torch.device, calls: int = 3, warm: Callable[[], None] = lambda: None
) -> list[dict[str, Any]]:
    """Each kernel of the library's call, with its launches and time, the longest first.

    On a CPU they are PyTorch's operators.
    """
    gpu = device.type == "cuda"
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * gpu]
    with prepared(row, Manner.of(row, "ours"), device) as call:
        _seconds(call, call.wait, 2)
        warm()
        await_idle(device)
        with profile(activities=activities) as profiler:
            _seconds(call, call.wait, calls)
    found = [
        {
            "name": event.key[:120],
            "launches": event.count / calls,
            "ms": (event.self_device_time_total if gpu else event.self_cpu_time_total)
            / calls
            / 1e3,
        }
        for event in profiler.key_averages()
        if event.device_type.name == device.type.upper() and not event.is_user_annotation
    ]
    return sorted(found, key=lambda kernel: -kernel["ms"])
