"""A lane: the random state, the CUDA stream and the CUDA graphs of one run or one predictor."""

import gc
import random
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

Call = tuple[Callable[..., Any], tuple[Any, ...]]

# The default generators, capture and its ban on waits belong to the process, so threads take turns.
TURN = threading.RLock()


class _Graph(NamedTuple):
    replay: Callable[[], None]
    inputs: tuple[Any, ...]
    output: Any


def signature(function: Callable[..., Any], inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Calls with one signature can replay one graph."""
    return function, *((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in inputs)


class Lane:
    """Inside `with lane:`, work goes to the lane's stream and draws from the lane's generators.

    The caller's random state is back in place on leaving. The lane's own is not kept for the CPU:
    call `seed` after entering.
    """

    def __init__(self, device: torch.device, stream: torch.cuda.Stream | None = None) -> None:
        self.device = device
        self._graphs: dict[tuple[Any, ...], _Graph] = {}
        self._stream = self._generator = None
        self._pool: Any = None
        if device.type == "cuda":
            torch.cuda.init()
            self._stream = torch.cuda.Stream(device) if stream is None else stream
            self._generator = torch.Generator(device)

    @property
    def can_capture(self) -> bool:
        return self._stream is not None

    def __enter__(self) -> None:
        with ExitStack() as stack:
            stack.enter_context(TURN)
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            if self._generator is not None:
                # Entered from another device, a stream would leave a context on that one.
                stack.enter_context(torch.cuda.device(self.device))
                stack.enter_context(torch.cuda.stream(self._stream))
                # A graph keeps the state that the default generator points to at its capture, and
                # each replay writes its seed there. Two streams must not share one.
                default = torch.cuda.default_generators[self.device.index]
                stack.callback(default.graphsafe_set_state, default.graphsafe_get_state())
                default.graphsafe_set_state(self._generator)
            self._entered = stack.pop_all()

    def __exit__(self, *exception: object) -> None:
        self._entered.close()

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self._generator is not None:
            self._generator.manual_seed(seed)

    def follow_caller(self) -> None:
        """Outside the lane: make it wait for what the current stream has been given so far."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self.device))

    def call(self, function: Callable[..., Any], *inputs: Any) -> Any:
        """`function(*inputs)`, from its graph if it has one. The next call may reuse the output."""
        graph = self._graphs.get(signature(function, inputs)) if self._graphs else None
        if graph is None:
            return function(*inputs)
        for static, given in zip(graph.inputs, inputs, strict=True):
            if isinstance(static, Tensor):
                static.copy_(given)
        graph.replay()
        return graph.output

    def capture(self, calls: Sequence[Call], model: nn.Module) -> bool:
        """Make graphs of `calls` to `model`, or warn of why not. Each is really run, twice.

        All are rehearsed before any is captured, and the graphs share their memory, so the peak is
        that of the largest call.
        """
        statics = {
            signature(function, inputs): (
                function,
                tuple(x.clone() if isinstance(x, Tensor) else x for x in inputs),
            )
            for function, inputs in calls
        }
        # The first call compiles kernels and fills caches, which may wait for the device.
        for function, inputs in statics.values():
            function(*inputs)
        try:
            buffers = list(model.buffers())
            with self._forbid_host():
                for function, inputs in statics.values():
                    function(*inputs)
            if list(map(id, buffers)) != list(map(id, model.buffers())):
                raise RuntimeError("it replaces a buffer instead of updating it in place")
            for key, (function, inputs) in statics.items():
                self._graphs[key] = self._record(function, inputs)
        except RuntimeError as error:
            self.close()
            if self._generator is not None:
                # A capture that breaks off leaves its generator unusable.
                self._generator = torch.Generator(self.device)
            # Ending a broken capture raises too, and hides what broke it.
            cause = error.__context__ if isinstance(error.__context__, RuntimeError) else error
            reason = str(cause).partition("\n")[0]
            name = type(model).__name__
            warnings.warn(f"{name} runs without CUDA graphs, so slower: {reason}", stacklevel=1)
            return False
        return True

    def wait(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    def close(self) -> None:
        """Wait for the lane's work, and free its graphs."""
        self.wait()
        self._graphs.clear()
        self._pool = None

    @contextmanager
    def _forbid_host(self) -> Iterator[None]:
        """Raise on what a graph would freeze or break on: waits and the host's random numbers."""
        before, mode = _host_random_state(), torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        if _host_random_state() != before:
            raise RuntimeError("it draws random numbers on the CPU")

    def _record(self, function: Callable[..., Any], inputs: tuple[Any, ...]) -> _Graph:
        graph = torch.cuda.CUDAGraph()
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        with ExitStack() as stack:
            # Collecting some dead graph would break this capture.
            if gc.isenabled():
                gc.disable()
                stack.callback(gc.enable)
            # As Inductor does: cuBLAS's workspace then lies in this lane's pool, and only there.
            torch._C._cuda_clearCublasWorkspaces()
            stack.callback(torch._C._cuda_clearCublasWorkspaces)
            with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                output = function(*inputs)
        return _Graph(graph.replay, inputs, output)


def _host_random_state() -> tuple[Any, ...]:
    legacy: Any = np.random.get_state()
    return torch.get_rng_state().tolist(), random.getstate(), legacy[1].tolist(), legacy[2:]
