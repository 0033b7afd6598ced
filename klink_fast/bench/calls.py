"""Turning a row into the call that a side makes: precision, compiling, Adam and CUDA graphs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from torch import Tensor

from klink_fast.bench import estimator_tasks, file_tasks, model_tasks, op_tasks
from klink_fast.bench.rows import Row
from klink_fast.bench.task import Setup, Task
from klink_fast.ops.backends import replayed

WORKLOADS = (
    op_tasks.WORKLOADS | model_tasks.WORKLOADS | estimator_tasks.WORKLOADS | file_tasks.WORKLOADS
)


class Manner(NamedTuple):
    """How a side runs.

    Attributes:
        precision: one of `PRECISIONS`, or "exact" for float32 without TF32 even in cuDNN.
        tuned: with fused Adam, and on a GPU in a CUDA graph.
    """

    code: str
    precision: str
    compiled: bool = False
    tuned: bool = False

    @classmethod
    def of(cls, row: Row, side: str) -> "Manner":
        if side == "eager":
            return cls("reference", "fp32")
        if side in ("best", "flex"):
            precision = "tf32" if row.precision == "fp32" else row.precision
            return cls("flex" if side == "flex" else "reference", precision, True, True)
        tuned = row.precision != "fp32"
        if side == "untied":
            return cls(side, row.precision, tuned, tuned)
        return cls("bare" if side == "bare" else "ours", row.precision, side == "compiled", tuned)


class Call:
    """One side's work on a row. Build it with `prepared`."""

    def __init__(
        self, row: Row, manner: Manner, device: torch.device, seed: int, scratch: Path
    ) -> None:
        torch.manual_seed(seed)
        self.device, dtype = device, torch.float32
        self._autocast: AbstractContextManager[object] = nullcontext()
        if manner.precision == "bf16":
            dtype = torch.bfloat16
            # Autocast's cache of cast weights would outlive a capture.
            self._autocast = torch.autocast(device.type, dtype, cache_enabled=False)
        setup = Setup(row.shape, manner.code, device, dtype, scratch)
        self.task: Task = WORKLOADS[row.workload](setup, **row.options)
        task = self.task
        self.capturable = manner.tuned and device.type == "cuda" and task.mode != "whole"
        self._function = task.function
        if manner.compiled:
            torch.compiler.reset()
            # A graph break would weaken a baseline unseen, so it is an error.
            self._function = torch.compile(task.function, fullgraph=True, dynamic=False)
        self._leaves = task.leaves()
        self.cotangents: list[Tensor] = []
        self._host = [x.cpu().clone() for x in task.inputs] if task.mode == "served" else []
        self._optimiser = None
        if task.mode == "step":
            fused = manner.tuned or None
            self._optimiser = torch.optim.Adam(
                self._leaves, 1e-4, fused=fused, capturable=self.capturable
            )
        self._replay: Callable[[], tuple[Tensor, ...]] | None = None

    def __call__(self) -> None:
        """Start the work. On a GPU it may still be running afterwards; see `wait`."""
        for given, host in zip(self.task.inputs, self._host, strict=False):
            given.copy_(host)
        outputs = self._once() if self._replay is None else self._replay()
        if self._host:
            outputs[0].cpu()

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def answer(self) -> tuple[tuple[Tensor, ...], tuple[Tensor | None, ...]]:
        """The outputs, and the gradient of each of the task's leaves."""
        with torch.set_grad_enabled(self.task.trains), self._autocast:
            outputs = self._function(*self.task.inputs)
        if not self.task.trains:
            return outputs, ()
        if self.task.mode == "step":
            return outputs, torch.autograd.grad(outputs[0], self._leaves, allow_unused=True)
        self.cotangents = self.cotangents or [_cotangent(out) for out in outputs]
        grads = torch.autograd.grad(outputs, self._leaves, self.cotangents, allow_unused=True)
        return outputs, grads

    def held(self) -> list[Tensor]:
        """The tensors that outlive a call."""
        states = self._optimiser.state.values() if self._optimiser else ()
        moments = [tensor for state in states for tensor in state.values()]
        return [*self.task.tensors(), *self.cotangents, *moments]

    def capture(self) -> None:
        """Replay a CUDA graph from now on."""
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._once()
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream):
            outputs = self._once()

        def replay() -> tuple[Tensor, ...]:
            graph.replay()
            return outputs

        self._replay = replay

    def _once(self) -> tuple[Tensor, ...]:
        outputs, grads = self.answer()
        if self._optimiser is not None:
            for leaf, grad in zip(self._leaves, grads, strict=True):
                # Fused Adam needs a gradient laid out as its weight is, as `backward` leaves it.
                leaf.grad = None if grad is None else grad.contiguous()
            self._optimiser.step()
            self._optimiser.zero_grad()
        return outputs


def _cotangent(output: Tensor) -> Tensor:
    """The same values for every side, laid out as its own output is."""
    generator = torch.Generator(output.device).manual_seed(2**31 - 1)
    values = torch.randn(output.shape, generator=generator, device=output.device)
    return torch.empty_like(output).copy_(values.bfloat16())


@contextmanager
def prepared(row: Row, manner: Manner, device: torch.device, seed: int = 0) -> Iterator[Call]:
    """The call, with PyTorch's switches set for it meanwhile."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    with ExitStack() as stack:
        stack.callback(setattr, matmul, "allow_tf32", matmul.allow_tf32)
        stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
        # The data is made exactly, so that every side gets the same.
        matmul.allow_tf32 = cudnn.allow_tf32 = False
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            torch.cuda.empty_cache()
        call = Call(row, manner, device, seed, Path(stack.enter_context(TemporaryDirectory())))
        matmul.allow_tf32 = device.type == "cuda" and manner.precision in ("tf32", "bf16")
        cudnn.allow_tf32 = manner.precision != "exact"
        if call.capturable:
            stack.enter_context(replayed())
        yield call
