"""Run every GPU test and benchmark, offline, into one JSON file: python -m benchmarks.gpu OUT.json

Each result is saved as it comes, and a second call goes on where the first stopped. The status is
0 if all is done and well, 1 if anything failed, and 3 if there is more to do.
"""

import argparse
import math
import os
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

from klink_fast.bench import suites, tables
from klink_fast.bench.results import Results
from klink_fast.bench.rows import Row, Shape, Target, select
from klink_fast.bench.runner import Bench
from klink_fast.errors import KLinkError

ROOT = Path(__file__).parents[1]
SANITIZERS = ("memcheck", "racecheck")
STAGES = ("headline", "tests", "profile", "rows", "shapes", *SANITIZERS)
QUICK_ROWS = [
    Row("todynet-step", Shape(5, 16, 2), targets=(Target(1, "eager", 1),)),
    Row("edge-mse", Shape(5, 16, 2), "bf16"),
]


class Campaign:
    """The stages. Each takes no arguments, and returns whether it reached its end."""

    def __init__(self, bench, options):
        self.bench, self.options = bench, options
        self.deadline = time.monotonic() + options.seconds
        rows = QUICK_ROWS if options.quick else suites.suite("gpu", bench.kind)
        self.first = rows[: 1 if options.quick else suites.HEADLINE]
        self.selected = select(rows, options.only)

    def late(self):
        return time.monotonic() > self.deadline

    def saved(self, part):
        return self.bench.results.devices.get(self.bench.name, {}).get(part, {})

    def each(self, part, jobs, work):
        """Store `work(job)` for each of the named `jobs` that has no result yet."""
        for name, job in jobs.items():
            earlier = self.saved(part).get(name)
            if earlier and not (self.options.retry and "failed" in earlier):
                continue
            if self.late():
                return False
            result = work(job)
            self.bench.results.store(self.bench.name, part, name, result)
            print(f"{part} {name}: {result.get('failed', 'ok')}", flush=True)
        return True

    def measure(self, rows):
        def done(entry):
            print(tables.line(entry), flush=True)

        return self.bench.run(rows, True, self.options.retry, done, self.late)

    def headline(self):
        return self.measure(row for row in self.selected if row in self.first)

    def rows(self):
        return self.measure(self.selected)

    def profile(self):
        steps = {row.name: row for row in self.first}
        return self.each("profile", steps, lambda row: self.bench.worker.ask("profile", row))

    def shapes(self):
        def check(row):
            verdict = self.bench.worker.ask("check", row, side="ours")
            return verdict if verdict.get("agrees", True) else verdict | {"failed": "disagrees"}

        count = self.options.shapes or (3 if self.options.quick else 1000)
        rows = suites.random_rows(count, 0, self.bench.kind)
        return self.each("shapes", {row.name: row for row in rows}, check)

    def tests(self):
        return self.each("tests", self.test_files(), self.pytest)

    def sanitized(self, tool):
        command = [self.options.sanitizer, "--tool", tool, "--error-exitcode", "86"]
        # The caching allocator would hide an overrun inside one of its own blocks. Graphs cannot
        # be captured without it, so the tests that need a real GPU are left to the plain run.
        settings = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        return self.each(
            tool, self.test_files(), lambda file: self.pytest(file, command, settings, "triton")
        )

    def test_files(self):
        """Those that mark a test for a GPU or for Triton."""
        files = sorted(self.options.tests.resolve().rglob("test_*.py"))
        marked = [
            file
            for file in files
            if any(mark in file.read_bytes() for mark in (b"mark.gpu", b"mark.triton"))
        ]
        return {f"{file.parent.name}/{file.name}": file for file in marked}

    def pytest(self, file, wrapper=(), settings=None, marks="gpu or triton"):
        self.bench.close()  # The tests may need the worker's memory.
        arguments = [
            file,
            "-q",
            "--tb=short",
            "-p",
            "no:cacheprovider",
            "-m",
            f"({marks}) and not hub",
        ]
        start = time.monotonic()
        ended = subprocess.run(
            [*wrapper, sys.executable, "-m", "pytest", *arguments],
            cwd=ROOT,
            env=os.environ | {"HF_HUB_OFFLINE": "1"} | (settings or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        output, seconds = ended.stdout.decode(errors="replace"), time.monotonic() - start
        summary = output.strip().rpartition("\n")[2]
        if ended.returncode in (0, 5):  # With 5, pytest found no test to run.
            return {"summary": summary, "seconds": seconds}
        return {"failed": f"status {ended.returncode}: {summary}", "output": output[-12_000:]}

    def failures(self):
        results, name = self.bench.results, self.bench.name
        broken = [entry.row.name for entry in results.entries(name) if entry.broken]
        for part in ("tests", "profile", "shapes", *SANITIZERS):
            broken += [
                f"{part} {key}" for key, each in self.saved(part).items() if "failed" in each
            ]
        return broken


def parse(arguments):
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("out", type=Path, help="the JSON file, which is added to")
    add("--stages", nargs="+", choices=STAGES, default=STAGES[:-2], help="in this order")
    add("--sanitize", action="store_true", help="add the stages memcheck and racecheck")
    add("--only", nargs="+", default=[], metavar="NAME", help="only rows whose name holds one")
    add("--seconds", type=float, default=math.inf, help="start nothing new after so long")
    add("--no-best", action="store_true", help="leave the sides that compile for a later call")
    add("--retry", action="store_true", help="run again what failed before")
    add("--shapes", type=int, help="random shapes to check: 1000, or 3 with --quick")
    add("--tests", type=Path, default=ROOT / "tests", help="the folder of tests")
    add("--sanitizer", default="compute-sanitizer", help="the program, if it is not on PATH")
    add("--quick", action="store_true", help="try this command itself, on tiny rows and any device")
    options = parser.parse_args(arguments)
    options.stages = [*dict.fromkeys([*options.stages, *SANITIZERS * options.sanitize])]
    if set(SANITIZERS) & set(options.stages) and not shutil.which(options.sanitizer):
        parser.error(f"{options.sanitizer} was not found; give its path with --sanitizer")
    return options


def main(arguments):
    options = parse(arguments)
    typed = [options.out.name if Path(word) == options.out else word for word in arguments]
    command = f"python -m benchmarks.gpu {shlex.join(typed)}"
    device, seconds = ("auto", 0) if options.quick else ("cuda", 0.5)
    best = False if options.no_best else None
    with closing(Bench(device, Results(options.out), command, best, seconds)) as bench:
        campaign = Campaign(bench, options)
        finished = all(
            campaign.sanitized(stage) if stage in SANITIZERS else getattr(campaign, stage)()
            for stage in options.stages
        )
    failures = campaign.failures()
    print(*(f"FAILED {name}" for name in failures), sep="\n")
    print("All done." if finished else "Out of time. The same command goes on from here.")
    return 1 if failures else 0 if finished else 3


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KLinkError as error:
        sys.exit(f"Error: {error}")
