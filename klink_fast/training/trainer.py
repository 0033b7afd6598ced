"""The training loop of one run, cut into turns so that many runs can share a device."""

import math
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field

import numpy as np
import torch
from torch import Tensor

from klink_fast.errors import InputError
from klink_fast.ops.backends import replayed
from klink_fast.training import processes
from klink_fast.training.cases import Feed, checksum
from klink_fast.training.checkpoint import Checkpoint, Folder
from klink_fast.training.divergence import explain_divergence
from klink_fast.training.judge import Judge
from klink_fast.training.lane import Call, Lane
from klink_fast.training.learner import Learner
from klink_fast.training.log import Log
from klink_fast.training.recipe import Plateau
from klink_fast.training.run import DivergedError, Options, Result, Run


def batch_sizes(cases: int, size: int, count: int) -> list[int]:
    """The sizes of an epoch's batches, for `count` processes.

    A remainder too small for BatchNorm, or to give each process a case, joins the batch before it.
    """
    if min(cases, size) < count:
        raise InputError(
            f"A batch has {min(cases, size)} cases, but each of the {count} processes needs one."
        )
    whole, rest = divmod(cases, size)
    if whole and rest < max(2, count):
        return [size] * (whole - 1) + [size + rest]
    return [size] * whole + [rest]


@dataclass
class Progress:
    """All of a run's state that is not a tensor."""

    step: int = 0
    history: list[dict[str, float]] = field(default_factory=list)
    plateau: Plateau = field(default_factory=Plateau)
    best: list[float] = field(default_factory=list)
    best_epoch: int = 0
    kept_epoch: int = 0
    finished: bool = False


class Trainer:
    """Carries out `run`. Advance `turns()` inside `with trainer.lane:` until it ends.

    Each step is seeded from the run's seed and its own number, and each epoch's order likewise. So
    no random state needs saving, and nothing done between steps can change the next.
    """

    def __init__(
        self, run: Run, options: Options, feeds: dict[str, Feed], lane: Lane, folder: Folder | None
    ) -> None:
        self.run, self.lane, self._options, self._folder = run, lane, options, folder
        self._feed = feeds["train"]
        self._rank, self._count = processes.place()
        self._sizes = batch_sizes(len(run.train), run.recipe.batch_size, self._count)
        self.steps = run.recipe.epochs * len(self._sizes)
        self.progress = Progress()
        self.stopping = False
        with lane:
            lane.seed(run.seed)
            model = run.build()
        # Moved outside the lane, so that the weights' memory belongs to the caller's stream.
        lane.wait()
        self.model = model.to(lane.device)
        self._learner = Learner(model, run.recipe, self._feed)
        judged = len(feeds) > 1 or run.recipe.averaging
        self._judge = Judge(run, self._learner, feeds, lane) if judged else None
        self._kept = {name: t.clone() for name, t in model.state_dict().items()} if judged else {}
        self._figures = torch.zeros(len(self._sizes), 3, dtype=torch.float64, device=lane.device)
        self._first_seed = int(np.random.default_rng([run.seed, 0, self._rank]).integers(2**62))
        self._log = Log(folder.path) if folder else None
        self._saved_at = self._logged_at = time.monotonic()
        self.owns_folder = False
        if self._count > 1:
            weights = checksum(model.state_dict().values())
            processes.check_agreement(run.identity() | {"the initial weights": weights})
        if folder and options.resume and (checkpoint := processes.on_main(folder.load)):
            self._restore(checkpoint)
        lane.follow_caller()

    def turns(self) -> Iterator[None]:
        """The run, pausing after each step and before each wait for the device."""
        with ExitStack() as stack:
            if self._count > 1:
                stack.enter_context(processes.shared_statistics(self.model))
                if self._judge:
                    stack.enter_context(processes.shared_statistics(self._judge.twin))
            if not self.progress.finished:
                self._capture()
                yield
            while not self.progress.finished and not self.stopping:
                yield from self._epoch()
        self._save()

    def result(self) -> Result:
        """Once the run has finished and its lane is closed."""
        if self._kept:
            self.model.load_state_dict(self._kept)
        return Result(self.model.eval(), self.progress.history, self.progress.kept_epoch)

    def _joined_batches(self, epoch: int) -> list[Tensor]:
        """The batches of an epoch, as indices of cases."""
        order = np.random.default_rng([self.run.seed, epoch]).permutation(len(self.run.train))
        return list(torch.from_numpy(order).to(self._feed.home).split(self._sizes))

    def _batches(self, epoch: int) -> list[Tensor]:
        """This process's share of each."""
        batches = self._joined_batches(epoch)
        if self._count == 1:
            return batches
        return [batch.tensor_split(self._count)[self._rank] for batch in batches]

    def _step_call(self, batches: list[Tensor], number: int) -> Call:
        return self._learner.step, (self._sizes[number], *self._feed.fetch(batches[number]))

    def _capture(self) -> None:
        if not (self._options.capture and self.lane.can_capture):
            return
        if not processes.can_capture_collectives():
            return
        batches = self._batches(1)
        calls = [self._step_call(batches, 0), self._step_call(batches, -1)]
        if self._judge:
            calls += self._judge.calls(batches[0])
        before = {name: tensor.clone() for name, tensor in self._learner.state().items()}
        with replayed():
            self.lane.capture(calls, self.model)
        self._learner.adam.take_gradients()
        for name, tensor in self._learner.state().items():
            tensor.copy_(before[name])

    def _epoch(self) -> Iterator[None]:
        progress, recipe, learner = self.progress, self.run.recipe, self._learner
        epoch, began = len(progress.history) + 1, time.monotonic()
        batches = self._batches(epoch)
        for number in range(progress.step % len(batches), len(batches)):
            if self.stopping:
                return
            if time.monotonic() - self._saved_at >= self._options.checkpoint_seconds:
                self._save()
            rate = recipe.rate_at(progress.step, self.steps) * progress.plateau.factor
            learner.adam.rate.fill_(rate)
            self.lane.seed(self._first_seed + progress.step)
            function, inputs = self._step_call(batches, number)
            self._figures[number] = self.lane.call(function, *inputs)
            progress.step += 1
            learner.update_average(progress.step)
            yield
        row = {"epoch": epoch, "rate": rate} | self._training_figures(epoch)
        if recipe.schedule == "plateau":
            progress.plateau.observe(row.get("accuracy", 1 / (row["loss"] + 1e-30)), recipe.rate)
        progress.finished = epoch == recipe.epochs
        row |= yield from self._assess(epoch, batches)
        progress.history.append(row | {"seconds": time.monotonic() - began})
        if not self.owns_folder:
            self._save()
        elif time.monotonic() - self._logged_at > 1:
            self._write_log()

    def _training_figures(self, epoch: int) -> dict[str, float]:
        """The epoch's means: the one time that its steps' figures are read back."""
        figures = self._figures.cpu().numpy()
        if not np.isfinite(figures).all():
            number = int(np.argmin(np.isfinite(figures).all(1)))
            added_only = bool(np.isfinite(figures[number, 0]))
            met = self._joined_batches(epoch)[: number + 1]
            cause = explain_divergence(self._feed, met, added_only, self.run.recipe)
            raise self._diverged(f"the loss was not finite at step {number + 1}. {cause}")
        loss, added, accuracy = (self._sizes @ figures / len(self.run.train)).tolist()
        row = {"loss": loss, "added_loss": added}
        return row | {"accuracy": accuracy} if self.run.train.classes else row

    def _assess(self, epoch: int, batches: list[Tensor]) -> Generator[None, None, dict[str, float]]:
        """Score the epoch, keep its weights if they are the ones, and only then score `watch`."""
        run, judge, progress = self.run, self._judge, self.progress
        figures: dict[str, float] = {}
        if judge and (progress.finished or run.validation or run.watch):
            self.lane.seed(self._first_seed - epoch)
            judge.refresh(batches if self._sizes[-1] == self._sizes[0] else batches[:-1])
        if judge and run.validation:
            prediction = judge.predict("validation")
            yield
            figures = judge.score("validation", prediction)
            self._compare(epoch, figures)
        selects = run.validation and run.recipe.select != "last"
        if progress.best_epoch == epoch if selects else progress.finished:
            progress.kept_epoch = epoch
            if judge:
                weights = list(judge.twin.state_dict().values())
                torch._foreach_copy_(list(self._kept.values()), weights)
        if progress.finished and _has_nan(self._kept or self.model.state_dict()):
            cause = explain_divergence(self._feed, self._joined_batches(epoch), False, run.recipe)
            raise self._diverged(f"the weights are not finite. {cause}")
        if judge and run.watch:
            self.lane.seed(self._first_seed - epoch)
            prediction = judge.predict("watch")
            yield
            figures |= judge.score("watch", prediction)
        return figures

    def _compare(self, epoch: int, figures: dict[str, float]) -> None:
        """Note whether this is the best epoch yet on the validation cases, and whether to stop."""
        recipe, progress = self.run.recipe, self.progress
        standing = [figures["validation_loss"]]
        if not math.isfinite(standing[0]):
            raise self._diverged(
                "the validation loss is not finite. Look for NaN or infinite values in those "
                f"cases; if there are none, try a rate below {recipe.rate:g}."
            )
        if recipe.select == "accuracy":
            standing.insert(0, -figures["validation_accuracy"])
        if not progress.best or standing < progress.best:
            progress.best, progress.best_epoch = standing, epoch
        if recipe.patience and epoch - progress.best_epoch >= recipe.patience:
            progress.finished = True

    def _diverged(self, what: str) -> DivergedError:
        if self.owns_folder:
            self._write_log()
        epoch = len(self.progress.history) + 1
        return DivergedError(f"The run with seed {self.run.seed} stopped in epoch {epoch}: {what}")

    def _state(self) -> dict[str, Tensor]:
        kept = {f"kept/{name}": tensor for name, tensor in self._kept.items()}
        return {**self._learner.state(), **kept, "figures": self._figures}

    def _save(self) -> None:
        # A run that fails at its first step leaves the folder as it was.
        if self._folder and self._rank == 0 and self.progress.step:
            state = {name: tensor.cpu() for name, tensor in self._state().items()}
            # The epoch's end will report the cause; until then the last good checkpoint stays.
            if self.progress.finished or not _has_nan(state):
                progress = vars(self.progress) | {"plateau": asdict(self.progress.plateau)}
                self._folder.save(Checkpoint(state, progress))
                self.owns_folder = True
                self._write_log()
        self._saved_at = time.monotonic()

    def _write_log(self) -> None:
        assert self._log is not None
        self._log.write(self.progress.history)
        self._logged_at = time.monotonic()

    def _restore(self, checkpoint: Checkpoint) -> None:
        state = self._state()
        ours, saved = (
            {k: (t.shape, t.dtype) for k, t in s.items()} for s in (state, checkpoint[0])
        )
        if ours != saved:
            name = next(name for name in ours | saved if ours.get(name) != saved.get(name))
            raise InputError(
                f"{self.run.folder} holds another model: they differ in {name}. Resume it with "
                "its own settings, or choose another folder."
            )
        for name, tensor in state.items():
            tensor.copy_(checkpoint.tensors[name])
        self.progress = Progress(**checkpoint.progress)
        self.progress.plateau = Plateau(**checkpoint.progress["plateau"])


def _has_nan(tensors: dict[str, Tensor]) -> bool:
    """Not `isfinite`: a mask may hold infinities, and an infinite weight soon makes NaN."""
    return bool(torch.stack([tensor.isnan().any() for tensor in tensors.values()]).any())
