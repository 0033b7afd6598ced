"""Entries as text: a line for each, and Markdown tables that also read well in a terminal."""

import math
from collections.abc import Callable, Sequence

from klink_fast.bench.results import Entry
from klink_fast.bench.rows import SIDES, Target

VERDICTS = {True: "met", False: "**missed**", None: "not measured"}


def _digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def duration(ms: float) -> str:
    return f"{_digits(ms / 1e3)} s" if ms >= 1e3 else f"{_digits(ms)} ms"


def _amount(value: float, base: int, units: Sequence[str]) -> str:
    power = min(int(math.log(max(value, 1), base)), len(units) - 1)
    return f"{_digits(value / base**power)} {units[power]}"


def _size(count: float) -> str:
    return _amount(count, 1024, ("B", "KiB", "MiB", "GiB"))


def _time(entry: Entry, side: str) -> str:
    record = entry.sides.get(side)
    if record is None:
        return "–"
    if "ms" not in record:
        cause = "disagrees" if "disagrees" in record else record["failed"]
        return cause if cause in ("disagrees", "out of memory") else "failed"
    if side in ("ours", "compiled", "ten-seeds"):
        return duration(record["ms"])
    speed = entry.ratio("ms", side, "ours")
    return duration(record["ms"]) + ("" if speed is None else f" ({speed:.2f}×)")


def _across(entry: Entry, key: str, spell: Callable[[float], str]) -> str:
    """A figure of the library and of both baselines."""
    records = [entry.sides[side] for side in ("ours", "eager", "best") if side in entry.sides]
    return " / ".join(spell(record[key]) if key in record else "–" for record in records)


def _floor(entry: Entry) -> str:
    ours = entry.sides.get("ours", {})
    if "floor_ms" not in ours:
        return "–"
    work = _amount(ours["flops"], 1000, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"))
    return f"{duration(ours['floor_ms'])} ({work}, {_size(ours['bytes'])})"


def _target(entry: Entry, target: Target) -> str:
    parts = []
    if target.speed:
        who = "" if target.side == "ours" else f"{target.side} "
        parts.append(f"{who}{target.speed:.2g}× {target.against}")
        speed = entry.ratio("ms", target.against, target.side)
        if speed and (who or target.against not in ("eager", "best")):
            parts[-1] += f" (is {speed:.2f}×)"
    if target.memory:
        parts.append(f"{target.memory:.0%} of its memory")
    if target.ms:
        parts.append(f"under {target.ms:g} ms")
    if target.first_ms:
        parts.append(f"first under {target.first_ms / 1e3:g} s")
    return f"{', '.join(parts)}: {VERDICTS[entry.meets(target)]}"


def remarks(entry: Entry) -> list[str]:
    """Why a side has no time, and whatever made a measurement differ from the usual."""
    texts = []
    for side, record in entry.sides.items():
        if record.get("failed", "out of memory") != "out of memory":
            texts.append(f"{side} failed: {record['failed']}")
        if "disagrees" in record:
            texts.append(f"{side} disagrees with the reference: {record['disagrees']} allowed")
        if "no_graph" in record:
            texts.append(f"{side} ran without a CUDA graph: {record['no_graph']}")
        if record.get("checked_batch", math.inf) < entry.row.shape.batch:
            texts.append(f"{side} was checked at batch {record['checked_batch']}")
    return texts


def line(entry: Entry) -> str:
    """The row's name and times."""
    times = ", ".join(f"{side} {_time(entry, side)}" for side in entry.sides)
    return "; ".join([f"{entry.row.name}: {times}", *remarks(entry)])


def worst_first(entries: Sequence[Entry]) -> list[Entry]:
    """Failures, and then by the speed-up over eager PyTorch."""

    def speed(entry: Entry) -> float:
        timed = "ms" in entry.sides.get("ours", {})
        return entry.ratio("ms", "eager", "ours") or (math.inf if timed else 0)

    return sorted(entries, key=speed)


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A table with its columns aligned."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, cells, widths)) + " |" for cells in lines)


def tables(entries: Sequence[Entry]) -> tuple[str, str]:
    """The times beside their targets; and the peak memory, first call and floor."""
    present = [side for side in SIDES if any(side in entry.sides for entry in entries)]
    main = [side for side in present if side in ("ours", "eager", "best")]
    times, details = [], []
    for entry in entries:
        targets = "; ".join(_target(entry, target) for target in entry.row.targets)
        times.append([entry.row.name, *(_time(entry, side) for side in main), targets])
        memory, first = _across(entry, "peak_bytes", _size), _across(entry, "first_ms", duration)
        details.append([entry.row.name, memory, first, _floor(entry)])
    order = " / ".join(main)
    return (
        markdown(["Row", *(side.capitalize() for side in main), "Target"], times),
        markdown(["Row", f"Peak memory: {order}", f"First call: {order}", "Floor"], details),
    )
