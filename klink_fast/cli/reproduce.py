"""`klink-fast reproduce`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from klink_fast.cli import options
from klink_fast.cli.console import figures, say
from klink_fast.errors import InputError


def _several(help: str, default: str) -> Any:
    return typer.Option(help=f"{help} Repeat for more.", show_default=default)


def reproduce(
    paper: Annotated[
        str | None,
        typer.Argument(help="todynet or klink. Without it, only the tables are written again."),
    ] = None,
    out: Annotated[Path, typer.Option(help="The results' folder.")] = Path("runs/reproduce"),
    data_folder: options.DataFolder = None,
    study: Annotated[
        list[str] | None,
        _several("main, ablations, sweeps or all; for K-Link also tenth and backbones.", "main"),
    ] = None,
    dataset: Annotated[
        list[str] | None, _several("A data set in the data folder.", "the paper's")
    ] = None,
    variant: Annotated[list[str] | None, _several("Such as no-graph or slots.", "all")] = None,
    seeds: Annotated[int, typer.Option(help="How many seeds to run, on a GPU at once.")] = 10,
    seed: Annotated[int, typer.Option(help="The first seed.")] = 0,
    best_epoch: Annotated[
        bool, typer.Option(help="Also give the authors' protocol: score the test set every epoch.")
    ] = True,
    recipe: Annotated[str, typer.Option(help="default, or paper for its settings.")] = "default",
    epochs: Annotated[int | None, typer.Option(help="In place of the recipe's.")] = None,
    members: Annotated[int | None, typer.Option(help="Networks in the main table's fits.")] = None,
    text_encoder: options.TextEncoder = None,
    device: options.Device = "auto",
) -> None:
    """Run a paper's experiments, and write tables and plots. Run it again to continue."""
    from klink_fast.data import sets_in_folder
    from klink_fast.reproduce import Results, Setup, plan_trials, run_trials, write_summary

    results = Results(out)
    if paper is not None:
        if not (folder := data_folder or os.environ.get("KLINK_FAST_DATA")):
            raise InputError("Say where the data sets lie, with --data-folder or KLINK_FAST_DATA.")
        sources = sets_in_folder(folder)
        trials = plan_trials(
            paper,
            sources,
            studies=study or ["main"],
            datasets=dataset or [],
            variants=variant or [],
            seeds=range(seed, seed + seeds),
        )
        say(f"Fits: {len(trials)}. Those already in {results.path} are skipped.")
        setup = Setup(recipe, epochs, members, text_encoder)
        for row in run_trials(
            trials, sources, results, setup, best_epoch=best_epoch, device=device
        ):
            say(f"{row['dataset']}, {row['variant']}, seed {row['seed']}: {_outcome(row)}")
    say(f"Tables and plots: {write_summary(results)}")


def _outcome(row: dict[str, Any]) -> str:
    parts = []
    for prefix, name in (("honest_", "honest"), ("authors_", "the authors' protocol")):
        own = {k.removeprefix(prefix): v for k, v in row.items() if k.startswith(prefix)}
        if own:
            parts.append(f"{figures(own)} ({name})")
    return "; ".join(parts) or row["status"]
