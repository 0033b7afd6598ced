"""The rows of `klink-fast bench` under pytest-benchmark, which can compare two commits.

pytest benchmarks -k "NATOPS and :ours" --benchmark-autosave
git switch other-branch
pytest benchmarks -k "NATOPS and :ours" --benchmark-compare
"""

from contextlib import closing

import pytest
import torch

from klink_fast.bench import agreement, fits, measure
from klink_fast.bench.calls import Manner, prepared
from klink_fast.bench.worker import Worker
from klink_fast.training import choose_device


def whole_process(row, side, device):
    with closing(Worker(str(device))) as worker:
        record = worker.ask("fit", row, side=side)
    assert "failed" not in record, record
    return record


def run(benchmark, row, side, device):
    """Time the side, and return its other figures."""
    if row.checks(side):
        verdict = agreement.check(row, side, device)
        assert verdict["agrees"], verdict
    if row.is_fit:
        return benchmark.pedantic(whole_process, (row, side, device))
    if row.is_epoch and side == "ours":
        return {"step_ms": benchmark.pedantic(fits.trainer_step_ms, (row, device))}
    with prepared(row, Manner.of(row, side), device) as call:
        record = measure.warm_up(call)
        benchmark(lambda: (call(), call.wait()))
        return record | (measure.floor(call, row.precision) if side == "ours" else {})


def test_speed(benchmark, row, side):
    benchmark.group = row.name
    try:
        benchmark.extra_info.update(run(benchmark, row, side, choose_device()))
    except torch.OutOfMemoryError:
        pytest.skip("out of memory")
