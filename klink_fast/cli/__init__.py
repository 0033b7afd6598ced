"""The `klink-fast` command: arguments in, text out.

A command imports torch, NumPy and the rest inside its function, so that `--help` is instant.
"""

from collections.abc import Sequence

import typer

from klink_fast import __version__
from klink_fast.cli import bench, demo, doctor, predict, prompts, report, reproduce, todynet, train
from klink_fast.cli.console import reporting_errors
from klink_fast.cli.memory import keep_freed_memory
from klink_fast.cli.threads import yield_when_busy

# Every command, in the order of --help. Its name is its function's, with hyphens.
COMMANDS = (
    demo.demo,
    train.train,
    predict.predict,
    predict.evaluate,
    report.report,
    predict.export,
    todynet.todynet,
    prompts.export_prompts,
    prompts.import_prompts,
    reproduce.reproduce,
    bench.bench,
    doctor.doctor,
)

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for _command in COMMANDS:
    app.command()(reporting_errors(_command))


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: bool = typer.Option(False, "--version", help="Print the version."),
) -> None:
    """TodyNet and K-Link: graph networks for multivariate time series."""
    if version:
        typer.echo(f"klink-fast {__version__}")
        raise typer.Exit
    if context.invoked_subcommand != "bench":  # Its baselines keep PyTorch's defaults.
        yield_when_busy()


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command line, by default this process's, and exit with its status."""
    keep_freed_memory()
    app(arguments, prog_name="klink-fast")
