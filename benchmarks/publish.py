"""Make the speed tables and the chart from benchmarks/results.json: python -m benchmarks.publish

Files of other runs, if given, are merged into it first. A row replaces only the one of its own name
on its own device.
"""

import argparse
import statistics
import sys
from pathlib import Path

from klink_fast.bench import tables
from klink_fast.bench.results import Results
from klink_fast.errors import InputError, KLinkError
from klink_fast.report.drawing import COLOURS, INK, MUTED, VERBATIM, canvas, set_title, to_svg

ROOT = Path(__file__).parents[1]
START, END = "<!-- results:start -->", "<!-- results:end -->"
MODELS = {
    "todynet-step": "TodyNet, training step",
    "todynet-inference": "TodyNet, inference",
    "klink-fcstgnn-step": "K-Link, training step",
    "fcstgnn-inference": "K-Link, inference",
}
#: A device's tables, by the suite that has one of its own.
PARTS = {"": "Models, layers and ops", "interfaces": "Interfaces", "random": "Random shapes"}
MOST_BARS, MOST_KERNELS = 12, 20


def merge(results, other):
    """Take the rows and the profiles, and of the random shapes how many agreed."""
    for device, parts in other.devices.items():
        for part in ("rows", "profile"):
            for name, value in parts.get(part, {}).items():
                results.store(device, part, name, value)
        for part in parts.keys() - {"rows", "profile", "checks"}:
            failed = [name for name, value in parts[part].items() if "failed" in value]
            results.store(device, "checks", part, {"run": len(parts[part]), "failed": failed})


def device_section(results, device):
    entries, parts = results.entries(device), results.devices[device]
    blocks = [f"### {device}"]
    for suite, title in PARTS.items():
        if own := [entry for entry in entries if part_of(entry) == suite]:
            blocks += [f"#### {title}", *tables_of(suite, own)]
    notes = [f"- {e.row.name}: `{text}`" for e in entries for text in tables.remarks(e)]
    for part, check in sorted(parts.get("checks", {}).items()):
        failed = f", and these failed: {', '.join(check['failed'])}" * bool(check["failed"])
        notes.append(f"- Stage {part}: {check['run'] - len(check['failed'])} passed{failed}.")
    blocks += ["\n".join(notes)] * bool(notes)
    for name, profile in parts.get("profile", {}).items():
        if kernels := profile.get("kernels"):
            blocks.append(folded(f"The longest kernels of {name}", kernel_table(kernels)))
    return "\n\n".join(blocks)


def part_of(entry):
    return next((suite for suite in PARTS if suite and f"--suite {suite}" in entry.command), "")


def tables_of(suite, entries):
    origins = dict.fromkeys((entry.command, entry.versions) for entry in entries)
    made = "\n".join(f"- `{command}` with {versions}" for command, versions in origins)
    if suite == "random":
        speeds = [speed for e in entries if (speed := e.ratio("ms", "eager", "ours"))]
        summary = f"Timed shapes: {len(speeds)}. Slower than eager: {sum(s < 1 for s in speeds)}."
        if speeds:
            low, middle, high = min(speeds), statistics.median(speeds), max(speeds)
            summary += f" Speed-ups run from {low:.2f}× to {high:.1f}×, with median {middle:.2f}×."
        rows = tables.tables(tables.worst_first(entries))[0]
        return [made, summary, folded("Every row, the worst first", rows)]
    times, details = tables.tables(entries)
    return [made, times, *[folded("Peak memory, first call and floor", details)] * (not suite)]


def folded(summary, body):
    return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"


def kernel_table(kernels):
    total = sum(kernel["ms"] for kernel in kernels)
    rows = [
        [
            f"`{k['name'][:70]}`",
            f"{k['launches']:g}",
            tables.duration(k["ms"]),
            f"{k['ms'] / total:.1%}",
        ]
        for k in kernels[:MOST_KERNELS]
    ]
    return tables.markdown(["Kernel", "Launches", "Time", "Share"], rows)


def bars(results, device):
    """The baseline, and (label, speed-up, text) for the models on the papers' data sets."""
    entries = [e for e in results.entries(device) if e.row.workload in MODELS and e.row.shape.name]
    against = "best" if any(e.ratio("ms", "best", "ours") for e in entries) else "eager"
    found = {}
    for entry in entries:
        if speed := entry.ratio("ms", against, "ours"):
            theirs, ours = (tables.duration(entry.sides[side]["ms"]) for side in (against, "ours"))
            row, shape = entry.row, entry.row.shape
            size = f"{shape.sensors:,} sensors, batch {shape.batch}, {row.precision}"
            label = f"{MODELS[row.workload]}: {shape.name} ({size})"
            found.setdefault(label, (-shape.sensors, speed, f"{speed:.1f}× ({theirs} → {ours})"))
    # The widest shapes are kept, whatever their results.
    kept = sorted(found.items(), key=lambda item: item[1][0])[:MOST_BARS]
    return against, [(label, speed, text) for label, (_, speed, text) in kept]


def chart(results):
    """A panel of speed-ups for each device, as SVG; None if there is nothing to draw."""
    panels = {device: found for device in results.devices if (found := bars(results, device))[1]}
    if not panels:
        return None
    height = sum(0.9 + 0.3 * len(rows) for _, rows in panels.values())
    figure, grid = canvas(10, height, rows=len(panels))
    grid[0].get_gridspec().set_height_ratios([len(rows) for _, rows in panels.values()])
    for axes, (device, (against, rows)) in zip(grid, panels.items(), strict=True):
        labels, speeds, texts = zip(*rows, strict=True)
        colours = [COLOURS[0] if speed >= 1 else COLOURS[3] for speed in speeds]
        drawn = axes.barh(range(len(rows)), speeds, 0.68, color=colours)
        axes.bar_label(drawn, texts, padding=5, color=INK, size=8.5)
        axes.set_yticks(range(len(rows)), labels, **VERBATIM)
        axes.axvline(1, color=MUTED, lw=0.9, ls="--", zorder=0)
        axes.set(xlim=(0, 1.5 * max(1, *speeds)), ylim=(len(rows) - 0.5, -0.5))
        axes.set_xlabel(f"speed-up over {'compiled' if against == 'best' else 'eager'} PyTorch")
        set_title(axes, device)
    return to_svg(figure)


def rewritten(page, body):
    before, start, rest = page.read_text(encoding="utf-8").partition(START)
    _, end, after = rest.partition(END)
    if not (start and end):
        raise InputError(f"{page} needs the lines {START} and {END}, between which the tables go.")
    return f"{before}{START}\n\n{body}\n\n{END}{after}"


def main(arguments):
    parser = argparse.ArgumentParser("python -m benchmarks.publish", description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, help="results to merge in")
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks/results.json")
    parser.add_argument("--page", type=Path, default=ROOT / "docs/speed.md")
    parser.add_argument("--chart", type=Path, default=ROOT / "docs/speed.svg")
    options = parser.parse_args(arguments)
    for path in (options.page, *(options.runs or [options.results])):
        if not path.is_file():
            raise InputError(f"{path} does not exist.")
    results = Results(options.results)
    for path in options.runs:
        merge(results, Results(path))
    body = "\n\n".join(device_section(results, device) for device in results.devices)
    options.page.write_text(rewritten(options.page, body), encoding="utf-8")
    if svg := chart(results):
        options.chart.write_text(svg, encoding="utf-8")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except KLinkError as error:
        sys.exit(f"Error: {error}")
