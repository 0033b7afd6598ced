"""`klink-fast demo`."""

from pathlib import Path
from typing import Annotated

import typer

from klink_fast.cli import options
from klink_fast.cli.console import say
from klink_fast.cli.train import run


def demo(
    out: Annotated[
        Path, typer.Option(help="The run's folder. If it is in use, a number is added.")
    ] = Path("runs/demo"),
    epochs: Annotated[int | None, typer.Option(help="By default, from the data's size.")] = None,
    text_encoder: options.TextEncoder = None,
    device: options.Device = "auto",
) -> None:
    """Train K-Link with GPT-2 on a small real data set that ships in the package."""
    from klink_fast.estimators.runs import Origin, free_folder, make_estimator

    say("BasicMotions, from the UEA archive: a watch's sensors during four activities.")
    origin = Origin()
    data, test = origin.read()
    estimator = make_estimator(
        "klink", data, epochs=epochs, text_encoder=text_encoder, device=device
    )
    run(estimator, data, test, free_folder(out.expanduser()), origin)
