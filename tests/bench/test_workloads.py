import json
import subprocess
from dataclasses import replace

import pytest
import torch

from klink_fast import ops
from klink_fast.bench import agreement, fits, measure, suites
from klink_fast.bench.calls import WORKLOADS, Manner, prepared
from klink_fast.bench.rows import Row, Shape
from klink_fast.training import choose_device

DEVICE = choose_device()
TINY = Shape(5, 20, 3)


def tiny_row(workload, precision="fp32", **options):
    fixed = {"dropin-fcstgnn-step": suites.FD002} | {
        f"read-{k}": v for k, v in suites.FILES.items()
    }
    shape = fixed.get(workload, TINY)._replace(batch=3)
    return Row(workload, shape, precision, options)


# These give no numbers; tests of their own follow.
SILENT = [name for name in WORKLOADS if name.startswith(("process-", "model-save", "model-report"))]


@pytest.mark.parametrize("workload", [name for name in WORKLOADS if name not in SILENT])
def test_every_workload_agrees_with_its_baseline(workload):
    verdict = agreement.check(tiny_row(workload), "ours", DEVICE)
    assert verdict["agrees"], verdict


@pytest.mark.parametrize(
    ("row", "side"),
    [
        (tiny_row("dygin", "bf16", layout="model"), "ours"),
        (tiny_row("pool", factored=False), "ours"),
        (tiny_row("klink-fcstgnn-step", "bf16", patch_length=5, hidden_dim=16), "ours"),
        (Row("klink-predict", Shape(5, 20, 1, 1)), "ours"),
        (tiny_row("topk"), "untied"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_variants_agree(row, side):
    verdict = agreement.check(row, side, DEVICE)
    assert verdict["agrees"], verdict


@pytest.mark.parametrize("side", ["ours", "eager"])
def test_both_sides_of_a_command_print_a_prediction_for_each_case(monkeypatch, side):
    run, printed = subprocess.run, []
    monkeypatch.setattr(subprocess, "run", lambda *a, **k: printed.append(run(*a, **k).stdout))
    row = tiny_row("process-predict")
    with prepared(row, Manner.of(row, side), torch.device("cpu")) as call:
        call()
    lines = printed[0].splitlines()
    assert len(lines[1:] if side == "ours" else json.loads(lines[0])) == TINY.batch


@pytest.mark.parametrize("workload", ["model-save", "model-report", "process-import"])
def test_work_on_the_host_gets_a_time_and_no_memory(workload):
    record = measure.measure(tiny_row(workload), "ours", DEVICE, 0)
    assert record.keys() == {"first_ms", "ms"}
    assert record["ms"] > 0


def test_a_row_with_no_baseline_is_only_timed():
    rows = {row.name: row for row in suites.interface_rows()}
    assert (rows["process-help"].sides(True), rows["process-help"].checks("ours")) == (
        ["ours"],
        False,
    )
    assert rows["process-import-dropin"].sides(True) == ["ours", "eager"]


def test_every_row_of_the_suites_has_a_workload_and_its_own_name():
    for name in suites.SUITES:
        rows = suites.suite(name, "cpu")
        assert len({row.name for row in rows}) == len(rows)
        assert {row.workload for row in rows} <= WORKLOADS.keys()


@pytest.mark.parametrize(
    ("fault", "where"),
    [
        (lambda out, x: out + out.detach() / 100, "output 0"),
        (lambda out, x: out + (x - x.detach()) / 10, "gradient 0"),
        (lambda out, x: out * torch.nan, None),
    ],
)
def test_a_wrong_result_is_caught(monkeypatch, fault, where):
    right = ops.dygin_aggregate
    monkeypatch.setattr(ops, "dygin_aggregate", lambda x, *rest: fault(right(x, *rest), x))
    verdict = agreement.check(tiny_row("dygin"), "ours", torch.device("cpu"))
    assert not verdict["agrees"]
    assert where in (None, verdict["where"])


def test_the_check_halves_a_batch_that_does_not_fit(monkeypatch):
    def cramped(setup, workload=WORKLOADS["edge-mse"]):
        if setup.shape.batch > 2:
            raise torch.OutOfMemoryError
        return workload(setup)

    monkeypatch.setitem(WORKLOADS, "edge-mse", cramped)
    assert agreement.check(Row("edge-mse", Shape(5, 8, 9)), "ours", DEVICE)["batch"] == 2


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_does_the_graph_blocks_job():
    outputs = []
    for code in ("reference", "flex"):
        with prepared(tiny_row("graph-block"), Manner(code, "exact"), torch.device("cpu")) as call:
            call.task.mode = "inference"  # It has no backward pass on a CPU.
            outputs.append(call.answer()[0][0])
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("workload", ["klink-todynet-step", "klink-fcstgnn-step"])
def test_the_best_baseline_is_one_compiled_graph(monkeypatch, workload):
    graphs, compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda *a, **k: compile(*a, **k, backend=backend))
    row = tiny_row(workload, "bf16")
    with prepared(row, Manner.of(row, "best"), DEVICE) as call:
        before = [leaf.clone() for leaf in call.task.leaves()]
        call()
        call()
        assert not torch.equal(before[-1], call.task.leaves()[-1])
        assert call.task.module.training
    assert len(graphs) == 1


def test_peak_memory_sees_the_arrays_that_the_library_avoids():
    row, edges = Row("edge-mse", Shape(300, 8, 2)), 2 * 12 * 300 * 300 * 4
    ours, eager = (measure.measure(row, side, DEVICE, 0) for side in ("ours", "eager"))
    assert 2 * 12 * 300 * 32 * 4 < ours["peak_bytes"] < 2 * edges <= eager["peak_bytes"]
    assert ours["flops"] == 3 * (2 * 12 * 300 * 32) * 96


def test_switches_are_put_back():
    before = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    with prepared(tiny_row("topk"), Manner("reference", "exact"), DEVICE):
        assert not torch.backends.cudnn.allow_tf32
    assert before == (torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32)


@pytest.mark.parametrize(("workload", "outputs"), [("todynet-fit", 3), ("klink-fit", 1)])
def test_both_fits_take_the_same_steps_and_score_each_epoch(monkeypatch, workload, outputs):
    from klink_fast.estimators import jobs

    row = Row(workload, Shape(3, 8, 4, outputs), options={"cases": 10, "tests": 2, "epochs": 2})
    sizes, loss = [], fits.task_loss
    monkeypatch.setattr(fits, "task_loss", lambda p, y: sizes.append(len(y)) or loss(p, y))
    fits.eager_fit(row, DEVICE)
    assert sizes == [4, 4, 2, 2] * 2
    finished = []
    monkeypatch.setattr(jobs.Job, "finish", lambda job, results: finished.append((job, results)))
    fits.library_fit(row, DEVICE, 2)
    assert [job.settings["seed"] for job, _ in finished] == [0, 1]
    job, (result,) = finished[0]
    assert (len(job.material.train), job.plan.training.batch_size) == (10, 4)
    assert ["watch_loss" in epoch for epoch in result.history] == [True, True]


def test_the_trainers_step_and_a_served_case_are_measured():
    assert measure.measure(Row("todynet-epoch", Shape(2, 4, 2)), "ours", DEVICE, 0)["ms"] > 0
    assert measure.measure(tiny_row("todynet-predict"), "eager", DEVICE, 0)["peak_bytes"] > 2**20


@pytest.mark.gpu
@pytest.mark.parametrize("workload", ["todynet-step", "dygin", "todynet-predict"])
def test_a_captured_call_runs(workload):
    row = replace(tiny_row(workload), precision="bf16")
    with prepared(row, Manner("reference", "bf16", tuned=True), DEVICE) as call:
        assert measure.warm_up(call)["peak_bytes"] > 0
        before = [leaf.clone() for leaf in call.task.leaves()]
        call()
        moved = any(not torch.equal(a, b) for a, b in zip(before, call.task.leaves(), strict=True))
        assert moved == (workload == "todynet-step")
