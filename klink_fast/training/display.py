"""One progress bar for all the runs of a call, with the time left."""

import sys
from collections.abc import Sequence

from klink_fast.training.run import Run

_SHOWN = ("loss", "accuracy", "validation_loss", "validation_accuracy", "validation_rmse")


class Display:
    """Counts in cases, since runs may differ in their batches."""

    def __init__(self, runs: Sequence[Run], shown: bool | None) -> None:
        self._sizes = [run.recipe.epochs * len(run.train) for run in runs]
        self._done = [0.0] * len(runs)
        self._epochs = [run.recipe.epochs for run in runs]
        self._row: dict[str, float] | None = None
        self._bar = None
        if shown or (shown is None and sys.stderr is not None and sys.stderr.isatty()):
            from rich import progress
            from rich.console import Console

            self._bar = progress.Progress(
                progress.TextColumn("Training" if len(runs) == 1 else f"Training {len(runs)} runs"),
                progress.BarColumn(bar_width=20),
                progress.TaskProgressColumn(),
                progress.TimeRemainingColumn(elapsed_when_finished=True),
                progress.TextColumn("{task.description}", markup=False),
                console=Console(stderr=True),
                refresh_per_second=4,
                redirect_stdout=False,
            )
            self._task = self._bar.add_task("", total=sum(self._sizes))

    def __enter__(self) -> "Display":
        if self._bar is not None:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    def start(self, number: int, share: float) -> None:
        """Run `number` begins with `share` of it done, which must not count towards the speed."""
        self._done[number] = share * self._sizes[number]
        if self._bar is not None and share:
            self._bar.reset(self._task, completed=round(sum(self._done)))

    def update(self, number: int, share: float, history: list[dict[str, float]]) -> None:
        if self._bar is None:
            return
        self._done[number] = share * self._sizes[number]
        self._bar.update(self._task, completed=sum(self._done))
        if history and history[-1] is not self._row:
            row = self._row = history[-1]
            names = [name for name in _SHOWN if name in row]
            figures = [f"{name.replace('validation_', 'val. ')} {row[name]:.3g}" for name in names]
            epoch = f"epoch {row['epoch']}/{self._epochs[number]}"
            self._bar.update(self._task, description=", ".join([epoch, *figures[-2:]]))
