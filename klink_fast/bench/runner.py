"""Measuring rows on one device, and keeping each result as it comes."""

import math
import statistics
import tempfile
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from itertools import product
from pathlib import Path
from time import perf_counter
from typing import Any

from klink_fast.bench.results import Entry, Results
from klink_fast.bench.rows import SEEDS, Row
from klink_fast.bench.worker import Worker
from klink_fast.errors import UnavailableError

CACHES = ("TRITON_CACHE_DIR", "KLINK_FAST_CACHE", "CUDA_CACHE_PATH")
_TURNS, _QUICK_MS = 3, 1500


class Bench:
    """A device, and the worker that measures on it. Close it when done.

    Args:
        results: where the entries go. It is saved after each measurement.
        command: what to record as having made them.
        best: whether to run the sides that compile; by default only on a GPU.
        seconds: about how long each side is timed.
    """

    def __init__(
        self,
        device: str,
        results: Results,
        command: str,
        best: bool | None = None,
        seconds: float = 0.5,
    ) -> None:
        self.worker = Worker(device)
        facts = self.worker.ask("describe")
        if "failed" in facts:
            raise UnavailableError(facts["failed"])
        self.worker.device, self.name = facts["device"], facts["name"]
        self.card_bytes: int | None = facts.get("memory")
        self.kind = facts["device"].partition(":")[0]
        self.results, self.seconds = results, seconds
        self.best = self.kind == "cuda" if best is None else best
        self.origin = {"versions": facts["versions"], "command": command}

    def close(self) -> None:
        self.worker.close()

    def run(
        self,
        rows: Iterable[Row],
        resume: bool = False,
        retry: bool = False,
        done: Callable[[Entry], None] = lambda entry: None,
        stop: Callable[[], bool] = lambda: False,
    ) -> bool:
        """Measure `rows`, and return whether all were reached.

        Args:
            resume: keep the measurements that the results have already.
            retry: but not those that gave no time.
            done: is given each row's entry.
            stop: is asked before each measurement.
        """
        for row in rows:
            earlier = self.results.entry(self.name, row.name) if resume else None
            entry = earlier or Entry(row, {}, **self.origin)
            if retry:
                entry.sides = {side: each for side, each in entry.sides.items() if "ms" in each}
            fresh = not entry.sides
            for side in row.sides(self.best):
                if side in entry.sides or "disagrees" in entry.sides.get("ours", {}):
                    continue
                if stop():
                    return False
                entry.sides[side] = self.side(row, side)
                self.results.put(self.name, entry)
            if fresh and self._is_quick(entry):
                self._take_turns(entry)
                self.results.put(self.name, entry)
            done(entry)
        return True

    def _is_quick(self, entry: Entry) -> bool:
        """Whether the sides are on a CPU, and can be timed again at little cost."""
        row, times = entry.row, [each.get("ms", math.inf) for each in entry.sides.values()]
        plain = self.kind == "cpu" and not (self.best or row.is_fit or row.is_epoch)
        return plain and self.seconds > 0 and max(times) < _QUICK_MS * (10 if row.is_on_host else 1)

    def _take_turns(self, entry: Entry) -> None:
        """A shared CPU's pace drifts, so each side gets the median of several turns."""
        times = {side: [record["ms"]] for side, record in entry.sides.items()}
        for _, side in product(range(_TURNS - 1), times):
            if "ms" in (again := self._calls(entry.row, side)):
                times[side].append(again["ms"])
        for side, record in entry.sides.items():
            record["ms"] = statistics.median(times[side])

    def side(self, row: Row, side: str, share: float = 1.0) -> dict[str, Any]:
        """One side's record, which is not saved. Its check takes `share` of a card's memory."""
        # Timed first, or the check would have made the first call.
        record = self._whole_run(row, side) if row.is_fit else self._calls(row, side)
        if not row.checks(side) or "failed" in record:
            return record
        verdict = self.worker.ask("check", row, side=side, share=share)
        if "failed" in verdict:
            return {"failed": f"it could not be checked: {verdict['failed']}"}
        if not verdict["agrees"]:
            return {"disagrees": "{where} errs by {error:.2g} of {allowed:.2g}".format(**verdict)}
        return record | {"error": verdict["error"], "checked_batch": verdict["batch"]}

    def _calls(self, row: Row, side: str) -> dict[str, Any]:
        record = self.worker.ask("measure", row, side=side, seconds=self.seconds)
        captures = self.kind == "cuda" and side != "eager"
        if "failed" not in record or not captures:
            return record
        again = self.worker.ask("measure", row, side=side, seconds=self.seconds, capture=False)
        return record if "failed" in again else again | {"no_graph": record["failed"]}

    def _whole_run(self, row: Row, side: str) -> dict[str, Any]:
        """A new process's time: "first_ms" with empty caches, and "ms" with those it leaves."""
        self.worker.close()  # It holds memory that the run may need.
        if side == "eager":
            return self._process(row, side, {})
        with tempfile.TemporaryDirectory() as folder:
            caches = {name: str(Path(folder, name)) for name in CACHES}
            short = replace(row, options=row.options | {"epochs": 1})
            cold = self._process(row if side == "ours" else short, "ours", caches)
            warm = cold if "failed" in cold else self._process(row, side, caches)
        if "failed" in warm:
            return warm
        return warm | ({"first_ms": cold["ms"]} if side == "ours" else {"ms": warm["ms"] / SEEDS})

    def _process(self, row: Row, side: str, environment: dict[str, str]) -> dict[str, Any]:
        with closing(Worker(self.worker.device, environment)) as worker:
            start = perf_counter()
            record = worker.ask("fit", row, side=side)
            return record if "failed" in record else record | {"ms": 1e3 * (perf_counter() - start)}
