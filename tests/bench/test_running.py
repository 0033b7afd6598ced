import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from benchmarks import gpu, publish
from klink_fast.bench import suites, tables
from klink_fast.bench.results import Entry, Results
from klink_fast.bench.rows import Row, Shape, Target, select
from klink_fast.bench.runner import Bench
from klink_fast.bench.worker import Worker
from klink_fast.cli import app
from klink_fast.errors import InputError

STEP = Row("todynet-step", suites.PEMS, "bf16", {"kernel_sizes": [9, 3]}, (Target(4, memory=0.5),))


def entry(row=STEP, **times):
    sides = {side: {"ms": ms, "peak_bytes": ms * 2**20} for side, ms in times.items()}
    return Entry(row, sides, "torch 0", "klink-fast bench")


@pytest.fixture
def scripted(monkeypatch):
    """A bench whose worker answers by `reply(what, side)`, and the requests that it got."""

    def make(reply, device="cpu"):
        asked = []

        def ask(self, what, row=None, **arguments):
            if what == "describe":
                return {"device": device, "name": "a device", "versions": ""}
            asked.append((what, arguments, self._environment, row))
            agreed = {"agrees": True, "error": 0.0, "batch": row.shape.batch}
            return reply(what, arguments) or (agreed if what == "check" else {"ms": 1.0})

        monkeypatch.setattr(Worker, "ask", ask)
        return Bench("auto", Results(), "command"), asked

    return make


@given(st.integers(0, 10**6), st.sampled_from(["cpu", "cuda"]))
def test_random_shapes_are_seeded_and_within_range(seed, device):
    rows = list(suites.random_rows(20, seed, device))
    assert rows == list(suites.random_rows(20, seed, device))
    for sensors, length, batch, *_ in (row.shape for row in rows):
        assert (2 <= sensors <= 3000, 8 <= length <= 20_000, 1 <= batch <= 512) == (True,) * 3


def test_rows_are_selected_by_any_part_of_their_name():
    rows = suites.suite("gpu", "cuda")
    assert [row.shape.name for row in select(rows, ["edge-mse/duck"])] == ["DuckDuckGeese"]
    assert len(select(rows, ["topk*tf32", "TOPK/pems"])) == 2
    with pytest.raises(InputError, match=r"'typo'.*todynet-step"):
        select(rows, ["topk", "typo"])


def test_a_target_needs_all_its_parts():
    assert entry(ours=10, best=40).meets(STEP.targets[0])
    assert entry(ours=10, best=39).meets(STEP.targets[0]) is False
    assert entry(ours=10, eager=400).meets(STEP.targets[0]) is None
    hungry = entry(ours=10, best=50)
    hungry.sides["ours"]["peak_bytes"] *= 3
    assert "(5.00×) | 4× best, 50% of its memory: **missed**" in tables.tables([hungry])[0]


def test_no_time_is_kept_for_a_wrong_result(scripted):
    wrong = {"agrees": False, "error": 0.5, "allowed": 0.01, "where": "output 0"}
    bench, _ = scripted(lambda what, _: what == "check" and wrong)
    bench.run([STEP])
    (result,) = bench.results.entries("a device")
    assert result.broken
    assert result.sides == {"ours": {"disagrees": "output 0 errs by 0.5 of 0.01"}}
    assert tables.worst_first([entry(ours=9, eager=1), result])[0] is result


@pytest.mark.parametrize(
    ("times", "kept"),
    [([9, 2, 1, 40, 3, 4], [3, 4]), ([9, 2000], [9, 2000])],
    ids=["quick", "slow"],
)
def test_quick_sides_take_turns_on_a_cpu(scripted, times, kept):
    given = iter(times)
    bench, asked = scripted(lambda what, _: what == "measure" and {"ms": next(given)})
    bench.run([Row("edge-mse", suites.HAR)])
    sides = [arguments["side"] for what, arguments, *_ in asked if what == "measure"]
    assert sides == ["ours", "eager"] * (len(times) // 2)
    assert [side["ms"] for side in bench.results.entries(bench.name)[0].sides.values()] == kept


def test_a_side_that_cannot_be_captured_runs_without_a_graph(scripted):
    def reply(what, arguments):
        cramped = arguments["side"] == "eager" or "capture" not in arguments
        return what == "measure" and cramped and {"failed": "out of memory"}

    bench, asked = scripted(reply, "cuda:0")
    bench.run([STEP])
    (result,) = bench.results.entries("a device")
    assert "eager out of memory, best 1.00 ms" in tables.line(result)
    assert "best ran without a CUDA graph" in tables.line(result)
    asked.clear()
    bench.run([STEP], resume=True)
    assert not asked
    bench.run([STEP], resume=True, retry=True)
    assert [arguments["side"] for _, arguments, *_ in asked] == ["eager"]


def test_a_fit_runs_cold_and_then_warm_on_caches_of_its_own(scripted):
    bench, asked = scripted(lambda *_: None)
    bench.run(select(suites.gpu_rows(), ["todynet-fit/NATOPS"]))
    runs = [(a["side"], row.options["epochs"], env) for what, a, env, row in asked if what == "fit"]
    assert [side for side, *_ in runs] == ["ours", "ours", "eager", "ours", "ten-seeds"]
    assert [epochs for _, epochs, _ in runs] == [2000, 2000, 2000, 1, 2000]
    assert runs[0][2] == runs[1][2] != runs[3][2] == runs[4][2]
    assert "TRITON_CACHE_DIR" in runs[0][2]


def test_the_worker_outlives_a_failure_and_a_kill():
    with closing(Worker("cpu")) as worker:
        assert (
            "out of memory"
            in worker.ask("check", Row("topk", Shape(2**45, 8, 1)), side="ours")["failed"]
        )
        row = Row("todynet-fit", Shape(2, 4, 2), options={"cases": 2, "tests": 0, "epochs": 1})
        assert "failed" not in worker.ask("fit", row, side="eager")
        worker._process.kill()
        assert "the process ended" in worker.ask("describe")["failed"]


def test_results_never_replace_another_file(tmp_path):
    (path := tmp_path / "metrics.json").write_text('{"accuracy": 1}')
    with pytest.raises(InputError, match="not a file of benchmark results"):
        Results(path)


def test_publishing_merges_by_device_and_keeps_losing_rows(tmp_path):
    kept, new, page, chart = (tmp_path / name for name in ("a.json", "b.json", "p.md", "c.svg"))
    Results(kept).put("CPU", entry(ours=20, eager=10))
    Results(kept).put("GPU", entry(ours=77, best=1))
    Results(new).put("GPU", entry(ours=10, eager=90, best=50))
    Results(new).store("GPU", "shapes", "topk/2x8", {"failed": "disagrees"})
    Results(new).store(
        "GPU", "profile", "step", {"kernels": [{"name": "k", "launches": 2, "ms": 3}]}
    )
    page.write_text(f"Before\n{publish.START}\nold\n{publish.END}\nAfter\n")
    places = ["--results", str(kept), "--page", str(page), "--chart", str(chart)]
    publish.main([str(new), *places])
    text, picture = page.read_text(encoding="utf-8"), chart.read_bytes()
    assert (text[:7], text[-6:]) == ("Before\n", "After\n")
    for part in (
        "(0.50×)",
        "(5.00×)",
        "failed: topk/2x8",
        "`k`",
        "`klink-fast bench` with torch 0",
    ):
        assert part in text
    assert "77" not in text
    assert "over compiled PyTorch" in "".join(ElementTree.fromstring(picture).itertext())
    assert Results(kept).entry("GPU", STEP.name).row == STEP
    publish.main(places)
    assert (page.read_text(encoding="utf-8"), chart.read_bytes()) == (text, picture)


def test_random_shapes_are_summed_up_and_the_worst_comes_first():
    results = Results()
    for sensors, eager in ((2, 30), (3, 5), (4, 20)):
        drawn = entry(Row("topk", Shape(sensors, 8, 1)), ours=10, eager=eager)
        drawn.command += " --suite random"
        results.put("CPU", drawn)
    text = publish.device_section(results, "CPU")
    assert "Slower than eager: 1. Speed-ups run from 0.50× to 3.0×, with median 2.00×." in text
    assert text.index("topk/3x8") < text.index("topk/4x8") < text.index("topk/2x8")


def test_the_command_measures_a_users_shape(tmp_path):
    arguments = ["bench", "info-nce", "--sensors", "4", "--length", "8", "--seconds", "0"]
    result = CliRunner().invoke(app, [*arguments, "--no-best", "--out", str(tmp_path / "r.json")])
    assert result.exit_code == 0, result.output
    assert "| info-nce/4x8/b16/" in result.stdout
    results = Results(tmp_path / "r.json")
    ((measured,),) = map(results.entries, results.devices)
    assert {"ms", "first_ms", "peak_bytes", "floor_ms"} <= measured.sides["ours"].keys()


@pytest.mark.parametrize(
    ("arguments", "message"), [(["--sensors", "4"], "--length"), (["--resume"], "--out")]
)
def test_the_command_names_what_is_missing(arguments, message):
    result = CliRunner().invoke(app, ["bench", *arguments])
    assert (result.exit_code, message in result.output) == (1, True)


def test_the_gpu_command_runs_every_stage_and_resumes(tmp_path, monkeypatch):
    tests, out, sanitizer = tmp_path / "kernel", tmp_path / "out.json", tmp_path / "sanitizer"
    tests.mkdir()
    marked = "import pytest\n@pytest.mark." + "triton\ndef test_it(): pass\n"
    (tests / "test_it.py").write_text(marked)
    sanitizer.write_text('#!/bin/sh\necho "$2 found an error"\n[ "$2" = memcheck ] || exit $4\n')
    sanitizer.chmod(0o755)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    arguments = [str(out), "--quick", "--shapes", "1", "--tests", str(tests), "--jobs", "2"]
    arguments += ["--sides", "ours", "eager"]
    stages = ["--stages", "headline", "profile", "rows", "shapes", "tests"]
    assert gpu.main([*arguments, *stages, "--sanitize", "--sanitizer", str(sanitizer)]) == 1
    (parts,) = json.loads(out.read_bytes())["devices"].values()
    assert [len(parts[part]) for part in ("rows", "shapes", "memcheck")] == [2, 1, 1]
    assert "1 passed" in parts["tests"]["kernel/test_it.py"]["summary"]
    assert "status 86: racecheck" in parts["racecheck"]["kernel/test_it.py"]["failed"]
    assert all(shape["agrees"] for shape in parts["shapes"].values())
    assert len(next(iter(parts["profile"].values()))["kernels"]) > 5
    before = out.read_bytes()
    gpu.main([*arguments, "--shapes", "2", "--seconds", "0"])
    assert out.read_bytes() == before


def test_pytest_benchmark_runs_a_row(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # It would turn benchmarks off.
    options = ["--suite=cpu", "--benchmark-max-time=0", f"--benchmark-json={tmp_path}/b.json"]
    command = [sys.executable, "-m", "pytest", "benchmarks", "-k", "edge-mse/Finger and :ours"]
    subprocess.run([*command, *options], cwd=Path(__file__).parents[2], check=True)
    (measured,) = json.loads((tmp_path / "b.json").read_bytes())["benchmarks"]
    assert measured["extra_info"]["peak_bytes"] > 0
