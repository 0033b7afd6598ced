"""A process that measures, so that a crash or a poisoned GPU context loses only one measurement.

It reads a request a line as JSON, and answers each with a line. Before it times anything it writes
`WARM`, and waits for an empty line. It ends when its input does.
"""

import gc
import json
import os
import platform
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from klink_fast import __version__
from klink_fast.bench.rows import SEEDS, Row
from klink_fast.errors import KLinkError

WARM = "warm\n"


class Worker:
    """The caller's end. The process starts on demand, and anew after any failure.

    Attributes:
        alone: is given the process's id, and is held while the process times something.
    """

    def __init__(self, device: str, environment: Mapping[str, str] | None = None) -> None:
        self.device, self._environment = device, dict(environment or {})
        self._process: Any = None
        self.alone: Callable[[int], AbstractContextManager[object]] = nullcontext

    def ask(self, what: str, row: Row | None = None, **arguments: Any) -> dict[str, Any]:
        """The answer to a request, or {"failed": the cause}."""
        if self._process is None:
            # The same packages as here, even those that only this process's start put in reach.
            path = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={"KINETO_LOG_LEVEL": "6", **os.environ, **path, **self._environment},
                encoding="utf-8",
            )
        request = {"what": what, "device": self.device, "row": row and vars(row), **arguments}
        line = self._exchange(json.dumps(request))
        if line == WARM:
            with self.alone(self._process.pid):
                line = self._exchange("")
        if line:
            answer: dict[str, Any] = json.loads(line)
        else:
            status = self._process.wait()
            hint = ", as it does when memory runs out" * (status == -9)
            answer = {"failed": f"the process ended with status {status}{hint}"}
        if "failed" in answer:
            self.close()
        return answer

    def _exchange(self, line: str) -> str:
        with suppress(BrokenPipeError):
            print(line, file=self._process.stdin, flush=True)
        return str(self._process.stdout.readline())

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            with suppress(BrokenPipeError):
                self._process.communicate()
            self._process = None


def _proc_field(file: str, name: str) -> str:
    """A value that Linux lists in /proc, or "" elsewhere."""
    with suppress(OSError):
        for line in Path("/proc", file).read_text().splitlines():
            if line.startswith(name):
                return line.partition(":")[2].strip()
    return ""


def _describe(requested: str) -> dict[str, Any]:
    import torch

    from klink_fast.training.devices import choose_device

    device = choose_device(requested)
    versions = {"klink-fast": __version__, "torch": torch.__version__}
    memory = None
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
        memory = torch.cuda.get_device_properties(device).total_memory
        versions["CUDA"] = str(torch.version.cuda)
        with suppress(metadata.PackageNotFoundError):
            versions["triton"] = metadata.version("triton")
    else:
        model, threads = _proc_field("cpuinfo", "model name"), torch.get_num_threads()
        name = f"{model or platform.machine()}, {threads} thread{'s' * (threads > 1)}"
    versions["Python"] = platform.python_version()
    listed = ", ".join(f"{package} {version}" for package, version in versions.items())
    return {"device": str(device), "name": name, "versions": listed, "memory": memory}


def _fit(row: Row, side: str, device: Any) -> dict[str, Any]:
    import torch

    from klink_fast.bench import fits

    if side == "eager":
        fits.eager_fit(row, device)
    else:
        fits.library_fit(row, device, SEEDS if side == "ten-seeds" else 1)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        return {"peak_bytes": torch.cuda.max_memory_allocated(device)}
    resident = _proc_field("self/status", "VmHWM").split()
    return {"peak_bytes": 1024 * int(resident[0])} if resident else {}


def answer(
    what: str,
    device: str,
    row: Any = None,
    warm: Callable[[], None] = lambda: None,
    **arguments: Any,
) -> dict[str, Any]:
    """Serve one request in this process. `warm` is called between warming up and timing."""
    import torch

    if what == "describe":
        return _describe(device)
    row, place = Row.from_json(row), torch.device(device)
    if what == "fit":
        return _fit(row, arguments["side"], place)
    from klink_fast.bench import agreement, measure

    if what == "profile":
        return {"kernels": measure.kernels(row, place, warm=warm)}
    if what == "check":
        return agreement.check(row, device=place, **arguments)
    return measure.measure(row, device=place, warm=warm, **arguments)


def _cause(error: Exception) -> str:
    from klink_fast.training.devices import is_out_of_memory

    if is_out_of_memory(error) or isinstance(error, MemoryError):
        return "out of memory"
    kind = "" if isinstance(error, KLinkError) else f"{type(error).__name__}: "
    return kind + " ".join(str(error).split())[:600]


def _serve() -> None:
    # Compilers and libraries print, so the answers keep the pipe to themselves.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def warm() -> None:
        print(WARM, end="", file=answers, flush=True)
        sys.stdin.readline()

    for line in sys.stdin:
        try:
            result = answer(**json.loads(line), warm=warm)
        except Exception as error:  # Whatever it was, it is this row's result.
            result = {"failed": _cause(error)}
        print(json.dumps(result), file=answers, flush=True)
        # Freeing what a request left takes no time once the libraries' objects are set aside.
        gc.collect()
        gc.freeze()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()  # Other processes may share the card.


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        _serve()
