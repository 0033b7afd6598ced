"""`klink-fast train`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from klink_fast.cli import options
from klink_fast.cli.console import figures, say, telling
from klink_fast.cli.memory import lasting_imports
from klink_fast.cli.options import keywords, reading


def _model(help: str, *names: str, **others: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="The model", **others)


def _training(help: str, *names: str, **others: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Training", **others)


def _column(help: str) -> Any:
    return reading(f"The column {help}; 'none' if there is none.", metavar="COLUMN")


def train(
    train: options.Data,
    out: Annotated[Path, typer.Option(help="The run's folder.")],
    test: Annotated[str | None, typer.Option(help="Data to score the finished model on.")] = None,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    device: options.Device = "auto",
    model: Annotated[str, _model("todynet or klink.")] = "todynet",
    backbone: Annotated[
        str | None, _model("K-Link's: fcstgnn, todynet, hiercorrpool or hagcn.")
    ] = None,
    backbone_option: Annotated[
        list[str] | None, _model("Such as slots=6. Repeat for more.", metavar="NAME=VALUE")
    ] = None,
    description: Annotated[
        str | None, _model("A TOML file of the task, sensors and labels in words, for K-Link.")
    ] = None,
    text_encoder: options.TextEncoder = None,
    alignment_option: Annotated[
        list[str] | None, _model("Such as edge_weight=0.01. Repeat for more.", metavar="NAME=VALUE")
    ] = None,
    ablation: Annotated[
        list[str] | None, _model("Such as no-graph, no-pooling, no-edge or random-vectors.")
    ] = None,
    members: Annotated[int | None, _model("Networks in the ensemble.")] = None,
    recipe: Annotated[str, _training("default, or paper for the paper's settings.")] = "default",
    epochs: Annotated[int | None, _training("By default, from the data's size.")] = None,
    batch_size: Annotated[int | None, _training("Cases in a step.")] = None,
    learning_rate: Annotated[float | None, _training("Adam's peak rate.")] = None,
    weight_decay: Annotated[float | None, _training("Adam's weight decay.")] = None,
    scaling: Annotated[str | None, _training("standard, minmax or none.")] = None,
    validation_fraction: Annotated[
        float | None, _training("The share of the training cases that chooses the epoch.")
    ] = None,
    patience: Annotated[int | None, _training("Stop after so many epochs with no gain.")] = None,
    recipe_option: Annotated[
        list[str] | None, _training("Such as noise=0.1. Repeat for more.", metavar="NAME=VALUE")
    ] = None,
    seed: Annotated[int, _training("The first seed.")] = 0,
    seeds: Annotated[int, _training("How many seeds to run, on a GPU at once.")] = 1,
    deterministic: Annotated[
        bool, _training("The same bits each time on a GPU too.", "--deterministic")
    ] = False,
    regression: Annotated[
        bool | None,
        reading("What the labels are, if the file does not say.", "--regression/--classification"),
    ] = None,
    data_folder: options.DataFolder = None,
    format: options.Format = None,
    label: Annotated[str | None, _column("of labels")] = None,
    case: Annotated[str | None, _column("that says which case a row belongs to")] = None,
    group: Annotated[str | None, _column("of subjects or machines")] = None,
    time: Annotated[str | None, _column("of times")] = None,
    sensor: Annotated[str | None, _column("of sensor names in a long table")] = None,
    value: Annotated[str | None, _column("of readings in a long table")] = None,
    sensors: Annotated[
        list[str] | None, reading("A sensor to use, or a pattern such as 'acc_*'. Repeat for more.")
    ] = None,
    ignore: Annotated[list[str] | None, reading("A column to leave out. Repeat for more.")] = None,
    window: Annotated[int | None, reading("Cut a log into windows of so many steps.")] = None,
    step: options.Step = None,
    delimiter: options.Delimiter = None,
    decimal: options.Decimal = None,
    date_format: options.DateFormat = None,
    encoding: options.Encoding = None,
) -> None:
    """Train a classifier or a regressor, and save it with its figures in a run folder."""
    with lasting_imports():
        from klink_fast.estimators.runs import Origin, make_estimator

    roles = {"label": label, "case": case, "group": group, "time": time}
    roles |= {"sensor": sensor, "value": value}
    given = {role: False if column == "none" else column for role, column in roles.items()} | {
        "continuous": regression,
        "format": format,
        "sensors": sensors or None,
        "ignore": ignore or None,
        "window": window,
        "step": step,
        "delimiter": delimiter,
        "decimal": decimal,
        "date_format": date_format,
        "encoding": encoding,
    }
    given = {name: option for name, option in given.items() if option is not None}
    origin = Origin(train, test, data_folder, description, given)
    data, test_data = origin.read()
    estimator = make_estimator(
        model,
        data,
        ablation or (),
        backbone=backbone,
        backbone_options=keywords("--backbone-option", backbone_option),
        text_encoder=text_encoder,
        alignment=keywords("--alignment-option", alignment_option),
        members=members,
        recipe=recipe,
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        scaling=scaling,
        validation_fraction=validation_fraction,
        patience=patience,
        recipe_options=keywords("--recipe-option", recipe_option),
        random_state=seed,
        device=device,
        deterministic=deterministic,
    )
    run(estimator, data, test_data, out, origin, seeds=seeds, resume=resume, overwrite=overwrite)


def run(estimator: Any, data: Any, test: Any, out: Path, origin: Any, **others: Any) -> None:
    """`train_run`, with a line before it and its figures after it."""
    from klink_fast.estimators.runs import train_run

    say(f"Training a {type(estimator).__name__} on {data!r}.")
    if data.options.get("format") == "table":
        say(_columns_taken(data.options))
    try:
        record = train_run(estimator, data, test, out.expanduser(), origin, **others)
    except KeyboardInterrupt:
        if "resume" in others:
            say(f"Stopped. Add --resume to go on from the last checkpoint in {out}.", error=True)
        raise
    cases = f"{record['cases']} {'test' if record['split'] == 'test' else 'training'} cases"
    epochs = ", ".join(map(str, dict.fromkeys(estimator.settings_["kept_epochs"])))
    say(
        f"On the {cases}, with the weights of epoch {epochs}: {figures(telling(record, estimator))}"
    )
    if seeds := record.get("seeds"):
        mean = telling(seeds["mean"], estimator)
        say(f"Over {len(seeds['each'])} seeds: {figures(mean, seeds['std'])}")
    if test is None:
        say("Figures on training cases flatter a model. Give --test for honest ones.")
    say(f"Saved in {out}. The commands predict and report take that folder.")


def _columns_taken(options: dict[str, Any]) -> str:
    """Roles are mostly inferred, so the user sees them before waiting for a model."""
    from klink_fast.data.messages import listing

    roles = ("label", "case", "group", "time", "sensors")
    taken = {role: names for role in roles if (names := options.get(role))}
    return "; ".join(
        f"{role}: {listing([names] if isinstance(names, str) else names)}"
        for role, names in taken.items()
    )
