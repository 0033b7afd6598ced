"""The commands that use a trained model: `predict`, `evaluate` and `export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from klink_fast.cli import options
from klink_fast.cli.console import figures, say, telling
from klink_fast.cli.memory import lasting_imports


def _open(run: str, device: str, file: str, **reading: Any) -> tuple[Any, Any]:
    """The run's estimator, and `file` read as its training data was."""
    from klink_fast.estimators import load
    from klink_fast.estimators.runs import read_new

    estimator = load(run, device)
    return estimator, read_new(file, estimator.reading_, **reading)


def predict(
    run: options.Run,
    file: options.Data,
    out: Annotated[Path | None, typer.Option(help="Write here, not to standard output.")] = None,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Add a column for each class.")
    ] = False,
    device: options.Device = "auto",
    data_folder: options.DataFolder = None,
    format: options.Format = None,
    step: options.Step = None,
    delimiter: options.Delimiter = None,
    decimal: options.Decimal = None,
    date_format: options.DateFormat = None,
    encoding: options.Encoding = None,
) -> None:
    """Predict each case of a file, as CSV. The file is read as the training file was."""
    with lasting_imports():
        from klink_fast.estimators.predictions import predictions_csv, write_predictions

    text = {"delimiter": delimiter, "decimal": decimal, "date_format": date_format}
    text |= {"format": format, "encoding": encoding}
    estimator, data = _open(run, device, file, folder=data_folder, label=False, step=step, **text)
    table = predictions_csv(estimator, data, probabilities)
    if out is None:
        typer.echo(table.encode(), nl=False)
    else:
        write_predictions(out.expanduser(), table)
        say(f"Wrote {len(data)} predictions to {out}")


def evaluate(
    run: options.Run,
    file: options.Data,
    json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    device: options.Device = "auto",
    data_folder: options.DataFolder = None,
    format: options.Format = None,
    step: options.Step = None,
    delimiter: options.Delimiter = None,
    decimal: options.Decimal = None,
    date_format: options.DateFormat = None,
    encoding: options.Encoding = None,
) -> None:
    """Score a model on labelled data."""
    with lasting_imports():
        from klink_fast.estimators.runs import finite_or_none
        from klink_fast.estimators.saving import json_bytes

    text = {"delimiter": delimiter, "decimal": decimal, "date_format": date_format}
    text |= {"format": format, "encoding": encoding}
    estimator, data = _open(run, device, file, folder=data_folder, step=step, **text)
    record = estimator.evaluate(data) | {"cases": len(data)}
    if json:
        typer.echo(json_bytes(finite_or_none(record)), nl=False)
    else:
        say(f"On {len(data)} cases: {figures(telling(record, estimator))}")


def export(
    run: options.Run, file: Annotated[Path, typer.Argument(help="The .onnx file to write.")]
) -> None:
    """Write a model as ONNX. It takes raw readings, in batches of any size."""
    from klink_fast.estimators import load

    load(run, "cpu").export_onnx(file)
    say(f"Wrote {file}")
