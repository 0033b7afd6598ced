"""`klink-fast bench`."""

import shlex
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from klink_fast.cli import options
from klink_fast.cli.console import say
from klink_fast.errors import InputError


def _own(help: str, **others: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Your own shape", **others)


def bench(
    names: Annotated[
        list[str] | None,
        typer.Argument(help="Only the rows whose name holds one of these, such as 'step/PEMS'."),
    ] = None,
    suite: Annotated[
        str | None,
        typer.Option(help="gpu, cpu, interfaces or random.", show_default="the device's"),
    ] = None,
    sensors: Annotated[int | None, _own("Sensors in a case.")] = None,
    length: Annotated[int | None, _own("Steps in a case.")] = None,
    batch: Annotated[int | None, _own("Cases in a batch.", show_default="16")] = None,
    precision: Annotated[
        str | None, _own("fp32, tf32 or bf16.", show_default="bf16 on a GPU, else fp32")
    ] = None,
    count: Annotated[int, typer.Option(help="Shapes in the random suite.")] = 54,
    seed: Annotated[int, typer.Option(help="The random suite's seed.")] = 0,
    best: Annotated[
        bool | None,
        typer.Option(help="Also time compiled PyTorch, which is slow.", show_default="on a GPU"),
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to time each side.")] = 0.5,
    out: Annotated[Path | None, typer.Option(help="A JSON file to add the results to.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Skip what --out has already.")] = False,
    list_rows: Annotated[bool, typer.Option("--list", help="Only print the rows' names.")] = False,
    device: options.Device = "auto",
) -> None:
    """Time the library beside plain PyTorch, on a suite of shapes or on your own."""
    from klink_fast.bench import suites, tables
    from klink_fast.bench.results import Entry, Results
    from klink_fast.bench.rows import Shape, select
    from klink_fast.bench.runner import Bench

    own = (sensors, length, batch, precision) != (None,) * 4
    if own and (sensors is None or length is None or suite is not None):
        raise InputError("A shape of your own needs --sensors and --length, and no --suite.")
    if resume and out is None:
        raise InputError("--resume needs --out, the file that has the results so far.")
    entries: list[Entry] = []

    def done(entry: Entry) -> None:
        entries.append(entry)
        say(f"[{len(entries)}/{len(rows)}] {tables.line(entry)}", error=True)

    results, command = Results(out and out.expanduser()), shlex.join(["klink-fast", *sys.argv[1:]])
    with closing(Bench(device, results, command, best, seconds)) as runner:
        gpu = runner.kind == "cuda"
        if sensors is not None and length is not None:
            shape = Shape(sensors, length, 16 if batch is None else batch)
            rows = suites.own_rows(shape, precision or ("bf16" if gpu else "fp32"), bool(names))
        else:
            rows = suites.suite(suite or ("gpu" if gpu else "cpu"), runner.kind, count, seed)
        rows = select(rows, names or ())
        if list_rows:
            say("\n".join(row.name for row in rows))
            return
        runner.run(rows, resume, done=done)
    shown = tables.worst_first(entries) if suite == "random" else entries
    say(f"{runner.name}; {entries[0].versions}. In brackets, the library's speed-up.\n")
    say("\n\n".join(tables.tables(shown)))
    if any(entry.broken for entry in entries):
        raise typer.Exit(1)
