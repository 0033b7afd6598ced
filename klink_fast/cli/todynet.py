"""`klink-fast todynet`: the flags of the authors' train.py."""

import time
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from klink_fast.cli import options
from klink_fast.cli.console import figures, say
from klink_fast.cli.train import run
from klink_fast.errors import InputError

_UNUSED = "Accepted so that scripts run; it has no effect."


def todynet(
    arch: Annotated[str, Option("--arch", "-a", help="dyGIN2d or dyGCN2d.")] = "dyGIN2d",
    dataset: Annotated[
        str, Option("--dataset", "-d", help="A folder of ../data/UCR, or any data set's name.")
    ] = "StandWalkJump",
    num_layers: Annotated[int, Option("--num_layers", min=1, help="Graph layers.")] = 3,
    groups: Annotated[int, Option(help="Time slots, each with its own graph.")] = 4,
    pool_ratio: Annotated[float, Option("--pool_ratio", help="Nodes pooled by a layer.")] = 0.2,
    kern_size: Annotated[str, Option("--kern_size", help="Each layer's kernel.")] = "9,5,3",
    in_dim: Annotated[int, Option("--in_dim", help="The first layer's width.")] = 64,
    hidden_dim: Annotated[int, Option("--hidden_dim", help="The inner layers' width.")] = 128,
    out_dim: Annotated[int, Option("--out_dim", help="The last layer's width.")] = 256,
    epochs: Annotated[int, Option(help="Passes over the training cases.")] = 2000,
    batch_size: Annotated[int, Option("--batch-size", "-b", help="Cases in a step.")] = 16,
    lr: Annotated[float, Option("--lr", "--learning-rate", help="Adam's first rate.")] = 1e-4,
    wd: Annotated[float, Option("--wd", "--weight-decay", help="The L2 term's weight.")] = 1e-4,
    evaluate: Annotated[
        bool, Option("--evaluate", "-e", help="Score the run in --out; do not train.")
    ] = False,
    seed: Annotated[int, Option(help="The seed.")] = 42,
    gpu: Annotated[int, Option(help="The GPU's number. With no GPU, the CPU is used.")] = 0,
    tag: Annotated[str, Option(help="Starts the run's name; 'date' is today's.")] = "date",
    workers: Annotated[int, Option("--workers", "-j", help=_UNUSED)] = 0,
    val_batch_size: Annotated[int, Option(help=_UNUSED)] = 16,
    use_benchmark: Annotated[bool, Option("--use_benchmark", help=_UNUSED)] = False,
    out: Annotated[
        Path | None, Option(help="The run's folder.", show_default="runs/TAG_gpuN_ARCH_DATASET")
    ] = None,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    data_folder: options.DataFolder = None,
) -> None:
    """Train TodyNet with the flags, the recipe and the data folders of its authors' program."""
    from klink_fast.estimators import TodyNetClassifier, load
    from klink_fast.estimators import todynet_program as program
    from klink_fast.estimators.runs import free_folder

    dims, device = (in_dim, hidden_dim, out_dim), program.device_of(gpu)
    sizes = program.backbone_options(arch, num_layers, kern_size, dims, groups, pool_ratio)
    origin = program.origin_of(dataset, data_folder)
    data, test = origin.read()
    if test is None:
        raise InputError(f"{dataset} has no test part, such as X_valid.pt. Use klink-fast train.")
    tag = time.strftime("%m.%d") if tag == "date" else tag
    folder = out or Path("runs") / f"{tag}_gpu{gpu}_{arch}_{Path(dataset).name}"
    if evaluate:
        say(f"{folder}, on {len(test)} test cases: {figures(load(folder, device).evaluate(test))}")
        raise typer.Exit
    if out is None and not (resume or overwrite):
        folder = free_folder(folder)
    estimator = TodyNetClassifier(
        recipe="paper",
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=lr,
        weight_decay=wd,
        backbone_options=sizes,
        random_state=seed,
        device=device,
    )
    run(estimator, data, test, folder, origin, watch_test=True, resume=resume, overwrite=overwrite)
    epoch, accuracy = program.best_test_epoch(estimator)
    say(
        f"The authors' program would print the best test epoch: accuracy {accuracy:.4f}, at epoch "
        f"{epoch}. That is chosen on the test set; use it only to compare with their tables."
    )
