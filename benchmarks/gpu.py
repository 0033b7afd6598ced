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
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from benchmarks.crowd import Crowd, Job
from klink_fast.bench import suites, tables
from klink_fast.bench.results import Entry, Results
from klink_fast.bench.rows import SIDES, Row, Shape, Target, select
from klink_fast.bench.runner import Bench
from klink_fast.errors import KLinkError

ROOT = Path(__file__).parents[1]
SANITIZERS = ("memcheck", "racecheck")
STAGES = ("headline", "tests", "profile", "rows", "shapes", *SANITIZERS)
# Parts of the mangled names of PyTorch's and NVIDIA's kernels, which the sanitizers skip.
FOREIGN_KERNELS = ("_ZN2at", "cublas", "cudnn", "cutlass", "xmma", "gemm", "gemv", "nvjet")
# What a process takes on a card before it has any data.
CONTEXT_BYTES = 1e9
QUICK_ROWS = [
    Row("todynet-step", Shape(5, 16, 2), targets=(Target(1, "eager", 1),)),
    Row("edge-mse", Shape(5, 16, 2), "bf16"),
]


def bytes_of(row, side):
    """About the memory that a side needs on a card. A whole run needs the machine to itself."""
    if row.is_fit or row.is_epoch:
        return math.inf
    readings = row.shape.sensors * row.shape.length * row.shape.batch
    each = {"eager": 9e3, "best": 4.5e3 if row.precision == "bf16" else 9e3}.get(side, 3e3)
    whole = any(word in row.workload for word in ("step", "graph-block"))
    return readings * each / (1 if whole else 3)


def bytes_of_tests(file):
    return 25e9 if b"needs_memory" in file.read_bytes() else 0


class Campaign:
    """The stages. Each takes no arguments, and gives the jobs that have no result yet."""

    def __init__(self, bench, options):
        self.bench, self.options = bench, options
        self.saving = threading.Lock()
        rows = QUICK_ROWS if options.quick else suites.suite("gpu", bench.kind)
        self.selected = select(rows, options.only)
        first = rows[: 1 if options.quick else suites.HEADLINE]
        self.first = [row for row in self.selected if row in first]

    def jobs(self):
        for stage in self.options.stages:
            yield from self.sanitized(stage) if stage in SANITIZERS else getattr(self, stage)()

    def saved(self, part):
        return self.bench.results.devices.get(self.bench.name, {}).get(part, {})

    def is_due(self, earlier):
        return not earlier or (self.options.retry and bool({"failed", "disagrees"} & set(earlier)))

    def job(self, work, keep, need):
        """`keep(work(bench, share))`, unless the others left it too little memory."""

        def run(bench, share):
            result = work(bench, share)
            if share < 1 and "out of memory" in str(result):
                return False
            with self.saving:
                keep(result)
            return True

        room = (self.bench.card_bytes or 1e12) - self.options.jobs * CONTEXT_BYTES
        return Job(run, min(1.0, (need + CONTEXT_BYTES) / max(room, 1)))

    def each(self, part, items, work, need):
        """Jobs that store `work(item, bench, share)` for each of the named `items`."""

        def keep(name, result):
            self.bench.results.store(self.bench.name, part, name, result)
            print(f"{part} {name}: {result.get('failed', 'ok')}", flush=True)

        for name, item in items.items():
            if self.is_due(self.saved(part).get(name)):
                yield self.job(partial(work, item), partial(keep, name), need(item))

    def entry(self, row):
        saved = self.bench.results.entry(self.bench.name, row.name)
        return Entry(row, saved.sides if saved else {}, **self.bench.origin)

    def sides(self, pairs):
        def work(row, side, bench, share):
            return bench.side(row, side, share)

        def keep(row, side, record):
            entry = self.entry(row)
            entry.sides[side] = record
            self.bench.results.put(self.bench.name, entry)
            print(tables.line(entry), flush=True)

        for row, side in pairs:
            if side in self.options.sides and self.is_due(self.entry(row).sides.get(side)):
                yield self.job(
                    partial(work, row, side), partial(keep, row, side), bytes_of(row, side)
                )

    def headline(self):
        return self.sides((row, side) for row in self.first for side in row.sides(True))

    def rows(self):
        """The sides that compile come last, since they take longest."""
        done = self.first if "headline" in self.options.stages else []
        pairs = [
            (row, side) for row in self.selected if row not in done for side in row.sides(True)
        ]
        return self.sides(sorted(pairs, key=lambda pair: pair[1] not in pair[0].sides(False)))

    def profile(self):
        def work(row, bench, _):
            return bench.worker.ask("profile", row)

        rows = {row.name: row for row in (self.selected if self.options.only else self.first)}
        return self.each("profile", rows, work, lambda row: bytes_of(row, "ours"))

    def shapes(self):
        def check(row, bench, share):
            verdict = bench.worker.ask("check", row, side="ours", share=share)
            return verdict if verdict.get("agrees", True) else verdict | {"failed": "disagrees"}

        count = self.options.shapes or (3 if self.options.quick else 1000)
        rows = {row.name: row for row in suites.random_rows(count, 0, self.bench.kind)}
        return self.each("shapes", rows, check, lambda row: max(4e9, bytes_of(row, "ours")))

    def tests(self):
        return self.each("tests", self.test_files(), self.pytest, bytes_of_tests)

    def sanitized(self, tool):
        command = [self.options.sanitizer, "--tool", tool, "--error-exitcode", "86"]
        command += ["--kernel-name-exclude", ",".join(f"kns={name}" for name in FOREIGN_KERNELS)]
        # The caching allocator would hide an overrun inside one of its own blocks. Graphs cannot
        # be captured without it, so the tests that need a real GPU are left to the plain run.
        settings = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        work = partial(self.pytest, wrapper=command, settings=settings, marks="triton and not gpu")
        return self.each(tool, self.test_files(), work, lambda _: CONTEXT_BYTES)

    def test_files(self):
        """Those that mark a test for a GPU or for Triton."""
        files = sorted(self.options.tests.resolve().rglob("test_*.py"))
        marked = [
            file
            for file in files
            if any(mark in file.read_bytes() for mark in (b"mark.gpu", b"mark.triton"))
        ]
        return {f"{file.parent.name}/{file.name}": file for file in marked}

    def pytest(self, file, _bench, _share, wrapper=(), settings=None, marks="gpu or triton"):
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
        # A sanitizer's verdict follows pytest's.
        summary = "; ".join(output.strip().splitlines()[-2 if wrapper else -1 :])
        if ended.returncode in (0, 5):  # With 5, pytest found no test to run.
            return {"summary": summary, "seconds": seconds}
        return {"failed": f"status {ended.returncode}: {summary}", "output": output[-40_000:]}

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
    add("--sides", nargs="+", choices=SIDES, default=SIDES, help="leave the rest for a later call")
    add("--jobs", type=int, default=1, help="compile so many at once; each is still timed alone")
    add("--timing", type=float, default=0.5, help="about the seconds for which a side is timed")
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
    device, seconds = ("auto", 0) if options.quick else ("cuda", options.timing)
    deadline, results = time.monotonic() + options.seconds, Results(options.out)
    with ExitStack() as stack:

        def start(_):
            return stack.enter_context(closing(Bench(device, results, command, True, seconds)))

        with ThreadPoolExecutor(options.jobs) as threads:
            benches = list(threads.map(start, range(options.jobs)))
        campaign = Campaign(benches[0], options)
        crowd = Crowd(campaign.jobs(), lambda: time.monotonic() > deadline)
        for bench in benches:
            bench.worker.alone = crowd.alone
        finished = crowd.run(benches)
    failures = campaign.failures()
    print(*(f"FAILED {name}" for name in failures), sep="\n")
    print("All done." if finished else "Out of time. The same command goes on from here.")
    return 1 if failures else 0 if finished else 3


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KLinkError as error:
        sys.exit(f"Error: {error}")
