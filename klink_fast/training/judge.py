"""Scores a run's weights after an epoch, on a copy, so that scoring cannot change the run."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from klink_fast.nn.norm import BatchNorm
from klink_fast.training import processes
from klink_fast.training.cases import Feed
from klink_fast.training.lane import Call, Lane
from klink_fast.training.learner import Learner, input_dtype, task_loss
from klink_fast.training.metrics import classification_metrics, regression_metrics
from klink_fast.training.run import Run

_REFIT_BATCHES = 32


class Judge:
    """Holds `twin`, a copy of the learner's model in evaluation mode."""

    def __init__(self, run: Run, learner: Learner, feeds: dict[str, Feed], lane: Lane) -> None:
        self._run, self._feeds, self._lane = run, feeds, lane
        model = learner.model
        # Moving it, even nowhere, packs a recurrent layer's weights again for cuDNN.
        self.twin = copy.deepcopy(model).to(lane.device).eval()
        self._dtype = input_dtype(model)
        self._weights: list[Tensor] = list(self.twin.parameters())
        self._sources = [learner.average.get(name, p) for name, p in model.named_parameters()]
        # By name, since a module may replace a buffer as it runs.
        saved = set(map(id, model.state_dict(keep_vars=True).values()))
        self._buffers = [
            (source, target, name)
            for source, target in zip(model.modules(), self.twin.modules(), strict=True)
            for name, buffer in source.named_buffers(recurse=False)
            if id(buffer) in saved
        ]
        self._norms = [
            module
            for module in self.twin.modules()
            if learner.average and isinstance(module, BatchNorm) and module.running_mean is not None
        ]
        self._statistics: list[Tensor] = [
            norm.get_buffer(name)
            for norm in self._norms
            for name in ("running_mean", "running_var")
        ]
        self._sums = [torch.zeros_like(statistic) for statistic in self._statistics]
        self._batches = {name: self._split(feed) for name, feed in feeds.items() if name != "train"}

    def _split(self, feed: Feed) -> Sequence[Tensor]:
        """This process's batches. The last case repeats to make the processes' shares equal."""
        rank, count = processes.place()
        share = -(-len(feed.cases) // count)
        index = torch.arange(rank * share, (rank + 1) * share, device=feed.home)
        # With no activations to keep, a GPU has room for more cases than in training.
        size = max(1, self._run.recipe.batch_size // count) * (
            4 if feed.device.type == "cuda" else 1
        )
        return index.clamp(max=len(feed.cases) - 1).split(size)

    def calls(self, batch: Tensor) -> list[Call]:
        """One call of each shape that `refresh` and `predict` make."""
        calls: list[Call] = [(self._mirror, ())]
        if self._norms:
            calls.append((self._measure, self._feeds["train"].fetch(batch)))
        for name, batches in self._batches.items():
            for index in (batches[0], batches[-1]):
                calls.append((self._forward, (name, *self._feeds[name].fetch(index))))
        return calls

    def refresh(self, batches: Sequence[Tensor]) -> None:
        """Give the twin the weights to judge.

        The running statistics belong to the weights that were trained, so for averaged ones they
        are measured again, on some of these training batches, with dropout off.
        """
        self._lane.call(self._mirror)
        if self._norms:
            batches = batches[:_REFIT_BATCHES]
            torch._foreach_zero_(self._sums)
            for index in batches:
                self._lane.call(self._measure, *self._feeds["train"].fetch(index))
            torch._foreach_div_(self._sums, len(batches))
            torch._foreach_copy_(self._statistics, self._sums)

    def predict(self, name: str) -> Tensor:
        """The twin's (cases, outputs) on the cases `name`, still on the device."""
        feed = self._feeds[name]
        parts = [
            self._lane.call(self._forward, name, *feed.fetch(index)).clone()
            for index in self._batches[name]
        ]
        return processes.gather(torch.cat(parts))[: len(feed.cases)]

    def score(self, name: str, prediction: Tensor) -> dict[str, float]:
        """The figures of the cases `name`, each with that name before its own."""
        cases = self._feeds[name].cases
        assert cases.y is not None
        prediction, y = prediction.cpu(), cases.y.cpu()
        figures = {"loss": float(task_loss(prediction, y, cases.classes))}
        usual = classification_metrics if cases.classes else regression_metrics
        if self._run.metrics is None or self._run.recipe.select == "accuracy":
            figures |= usual(prediction.numpy(), y.numpy())
        if self._run.metrics is not None and prediction.isfinite().all():
            figures |= self._run.metrics(prediction.numpy(), y.numpy())
        return {f"{name}_{key}": float(value) for key, value in figures.items()}

    @torch.no_grad()
    def _mirror(self) -> None:
        torch._foreach_copy_(self._weights, self._sources)
        for source, target, name in self._buffers:
            getattr(target, name).copy_(getattr(source, name))

    @torch.no_grad()
    def _measure(self, *fetched: Tensor | None) -> None:
        with _holding_batch_statistics(self._norms):
            self.twin(self._feeds["train"].open(*fetched).x.to(self._dtype))
        torch._foreach_add_(self._sums, self._statistics)

    @torch.no_grad()
    def _forward(self, name: str, *fetched: Tensor | None) -> Tensor:
        x = self._feeds[name].open(*fetched).x
        return self.twin(x.to(self._dtype)).reshape(len(x), -1)


@contextmanager
def _holding_batch_statistics(norms: Sequence[nn.Module]) -> Iterator[None]:
    """Meanwhile a forward pass leaves its own statistics as the running ones."""
    # Not `momentum=None`, the plain mean, since that reads the count of batches back.
    for norm in norms:
        vars(norm).update(training=True, momentum=1.0)
    try:
        yield
    finally:
        for norm in norms:
            norm.training = False
