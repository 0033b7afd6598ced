"""`klink-fast report`."""

from pathlib import Path
from typing import Annotated

import typer

from klink_fast.cli import options
from klink_fast.cli.console import say
from klink_fast.cli.memory import lasting_imports


def report(
    run: Annotated[Path, typer.Argument(help="A run's folder, or a saved model's.")],
    out: Annotated[
        Path | None, typer.Option(help="The page to write.", show_default="RUN/report.html")
    ] = None,
    data: Annotated[
        str | None,
        typer.Option(help="The cases to show the model on.", show_default="the run's test data"),
    ] = None,
    against: Annotated[
        Path | None, typer.Option(help="A run to compare the sensors with, say without K-Link.")
    ] = None,
    cases: Annotated[int | None, typer.Option(help="Use at most so many cases.")] = None,
    device: options.Device = "auto",
    data_folder: options.DataFolder = None,
) -> None:
    """Draw a run's curves, errors, graphs and features on one self-contained HTML page."""
    with lasting_imports():
        from klink_fast.report import write_report

    path = write_report(
        run, out, data=data, data_folder=data_folder, against=against, cases=cases, device=device
    )
    say(f"Wrote {path}")
