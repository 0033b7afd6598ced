"""Inference: large inputs in batches, and small ones that recur from a CUDA graph."""

import threading
from collections import Counter
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from klink_fast.errors import InputError, UnavailableError
from klink_fast.ops.backends import give_up_triton, sum_dtype
from klink_fast.training.cases import Cases, Feed
from klink_fast.training.devices import is_out_of_memory
from klink_fast.training.lane import TURN, Lane
from klink_fast.training.learner import input_dtype

# Readings in a batch: on the CPU, few enough for the activations to stay near the cache.
_READINGS = {"cpu": 2**15, "cuda": 2**20}
# Launches are the cost only of small inputs, and each graph holds on to its memory.
_CAPTURED_READINGS = 2**18
_CAPTURED_SHAPES = 8


class Predictor:
    """Calls a model in evaluation mode, on its own device, and returns numpy arrays.

    Keep the object between calls: the second time that a small shape comes, it is captured.

    Args:
        model: is put in evaluation mode. Its weights may change in place, and it may be moved.
        method: the name of the method to call, such as "embed".
        batch_size: cases a batch; by default from their size. It is halved if memory runs out.
    """

    def __init__(
        self, model: nn.Module, method: str = "forward", batch_size: int | None = None
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise InputError(f"batch_size is {batch_size}, but must be 1 or more.")
        self.model, self.method, self.batch_size = model.eval(), method, batch_size
        self._function = model if method == "forward" else getattr(model, method)
        self._lock = threading.Lock()
        self._settle()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self.method, self.batch_size)

    def _settle(self) -> None:
        """Start anew where the model now is."""
        self._tensors = [*self.model.parameters(), *self.model.buffers()]
        # Aliases keep the memory that the graphs read from being given to others.
        self._aliases = [tensor.detach() for tensor in self._tensors]
        self._addresses = [tensor.data_ptr() for tensor in self._tensors]
        self._device = self._tensors[0].device if self._tensors else torch.device("cpu")
        self._dtype = input_dtype(self.model)
        self._lane = Lane(self._device)
        self._captures = self._lane.can_capture
        self._seen: Counter[tuple[int, ...]] = Counter()

    def __call__(self, x: Any) -> np.ndarray:
        """(cases, sensors, time), as an array, a tensor or `Cases` -> (cases, ...)."""
        cases = x if isinstance(x, Cases) else Cases(x)
        with self._lock, torch.inference_mode(False), torch.no_grad():
            if self._addresses != [tensor.data_ptr() for tensor in self._tensors]:
                self._settle()
            if self.model.training:
                self.model.eval()
            # A graph would go on reading autocast's copies of the weights after they were freed.
            plain = torch.autocast(self._device.type, enabled=False)
            with plain, TURN if self._lane.can_capture else nullcontext():
                try:
                    return self._predict(cases)
                except RuntimeError as error:
                    if not give_up_triton(self._device, error):
                        raise
                return self._predict(cases)

    def _predict(self, cases: Cases) -> np.ndarray:
        count, sensors, length = cases.shape
        size = self.batch_size or _READINGS.get(self._device.type, 2**20) // (sensors * length)
        size = min(max(size, 1), count)
        small = size == count and cases.starts is None and cases.x.numel() <= _CAPTURED_READINGS
        if small and self._captures:
            return self._replayed(cases.x)
        while True:
            try:
                return self._batched(cases, size)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            if size == 1:
                raise UnavailableError(f"{self._device} has too little memory for one case.")
            size //= 2

    def _batched(self, cases: Cases, size: int) -> np.ndarray:
        if cases.starts is None:
            batches: Any = cases.x.split(size) if size < len(cases) else [cases.x]
        else:
            feed = Feed(cases, cases.x.device)
            index = torch.arange(len(cases), device=feed.home)
            batches = (feed.cut(part).x for part in index.split(size))
        outputs = [self._function(x.to(self._device, self._dtype)) for x in batches]
        return _to_numpy(outputs[0] if len(outputs) == 1 else torch.cat(outputs))

    def _replayed(self, x: Tensor) -> np.ndarray:
        x = x.to(self._device, self._dtype)
        if x.shape in self._seen or len(self._seen) < _CAPTURED_SHAPES:
            self._seen[x.shape] += 1
        self._lane.follow_caller()
        if self._seen[x.shape] == 2:
            # Not inside `replayed()`: other kernels would round otherwise than in the first call.
            with self._lane:
                self._captures = self._lane.capture([(self._function, (x,))], self.model)
        with self._lane:
            return _to_numpy(self._lane.call(self._function, x))


def _to_numpy(output: Tensor) -> np.ndarray:
    """Always a copy: a graph's output is overwritten by the next call."""
    return output.to("cpu", sum_dtype(output.dtype), copy=True).numpy()
