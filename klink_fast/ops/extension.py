"""Finds, builds and loads the pooling extension: one library for the CPU and one for each card.

A library's name holds a hash of its sources and flags, and one of its own bytes. It appears under
that name only when it is complete. So builds need no lock, and a damaged file is never loaded.
"""

import functools
import hashlib
import logging
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

import torch

from klink_fast.errors import InputError, UnavailableError
from klink_fast.paths import cache_folder

SOURCES = (Path(__file__).parents[1] / "csrc").resolve()
# Torch's stable ABI as of 2.10, which every later release loads.
FLAGS = ["-O3", "-std=c++20", "-DTORCH_TARGET_VERSION=0x020a000000000000"]

_loading = threading.Lock()
_obstacles: dict[str, str] = {}


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _stem(target: str) -> str:
    files = sorted(p for p in SOURCES.iterdir() if p.suffix in (".cpp", ".h", ".cu", ".cuh"))
    recipe = b"".join(path.read_bytes() for path in files) + " ".join(FLAGS).encode()
    return f"pooling-{target}-{platform.machine()}-{_digest(recipe)}"


def _program(name: str, *likely: Path) -> str:
    folders = os.pathsep.join([*map(str, likely), os.environ.get("PATH", os.defpath)])
    found = shutil.which(name, path=folders)
    if not found:
        raise UnavailableError(f"building it needs {name}, which is not on PATH")
    return os.path.abspath(found)


def _nvcc() -> str:
    """A CUDA compiler of torch's major release. A newer one's code may not run on the driver."""
    if not torch.version.cuda:
        raise UnavailableError("this build of torch has no CUDA")
    nvcc = _program("nvcc", Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "bin"))
    major = torch.version.cuda.split(".")[0]
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    if f"release {major}." not in banner:
        raise UnavailableError(f"torch uses CUDA {major} and {nvcc} does not; set CUDA_HOME")
    return nvcc


def _commands(target: str) -> tuple[dict[str, list[str]], list[str]]:
    """The command that compiles each source, and the one that links them."""
    home = Path(torch.__file__).parent
    host = _program(os.environ.get("CXX") or "c++")
    private = ["-fPIC", "-fvisibility=hidden"]
    cpp = [host, *FLAGS, *private, f"-I{home / 'include'}", f"-DKLINK_LIBRARY=klink_fast_{target}"]
    link = ["-shared", f"-L{home / 'lib'}", "-ltorch_cpu"]
    if target == "cpu":
        cpp += ["-fopenmp-simd", "-DKLINK_DEVICE=CPU"]
        return {"pooling.cpp": cpp, "cpu.cpp": cpp}, [host, *link]
    nvcc = [_nvcc(), f"-ccbin={host}", f"-arch={target}"]
    sources = {
        "pooling.cpp": [*cpp, "-DUSE_CUDA", "-DKLINK_DEVICE=CUDA"],
        "cuda.cu": [*nvcc, *FLAGS, f"-Xcompiler={','.join(private)}"],
    }
    return sources, [*nvcc, *link, "-ltorch_cuda"]


def _ninja_file(target: str) -> str:
    def step(output: str, inputs: list[str], command: list[str]) -> str:
        line = shlex.join([*command, "-o", output]).replace("$", "$$")
        return f"build {output}: run {' '.join(inputs)}\n  line = {line}\n"

    sources, (linker, *link) = _commands(target)
    objects = [f"{name}.o" for name in sources]
    steps = [step(f"{name}.o", [], [*c, "-c", str(SOURCES / name)]) for name, c in sources.items()]
    steps.append(step("library.so", objects, [linker, *objects, *link]))
    return "rule run\n  command = $line\n" + "".join(steps)


def build(target: str, folder: Path) -> Path:
    """Compile the library for "cpu" or for a card such as "sm_90" into `folder`. Needs no GPU."""
    if not re.fullmatch(r"cpu|sm_\d+", target):
        raise InputError(f"The target is {target!r}, but must be 'cpu' or a card such as 'sm_90'.")
    if sys.platform != "linux":
        raise UnavailableError("it builds only on Linux")
    recipe, ninja = _ninja_file(target), _program("ninja", Path(sys.executable).parent)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="building-", dir=folder) as scratch:
        Path(scratch, "build.ninja").write_text(recipe)
        done = subprocess.run([ninja], cwd=scratch, capture_output=True)
        if done.returncode:
            log = folder / f"{_stem(target)}.log"
            log.write_bytes(done.stdout + done.stderr)
            raise UnavailableError(f"it failed to compile, as {log} shows")
        built = Path(scratch, "library.so")
        return built.replace(folder / f"{_stem(target)}-{_digest(built.read_bytes())}.so")


def find_or_build(target: str) -> Path:
    """An intact library: one installed with the package, a cached one, or else a new one."""
    # Machines that share a cache may not share a C library.
    cache = cache_folder("extension") / "-".join(platform.libc_ver())
    for folder in (SOURCES, cache):
        for path in folder.glob(f"{_stem(target)}-*.so"):
            if path.stem.endswith(_digest(path.read_bytes())):
                return path
    return build(target, cache)


@functools.cache
def _target(device: torch.device) -> str:
    if device.type == "cpu":
        return "cpu"
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))


def _load(target: str) -> str:
    try:
        torch.ops.load_library(str(find_or_build(target)))
    except (UnavailableError, OSError) as error:
        reason = f"{error} ({error.__cause__})" if error.__cause__ else str(error)
        logging.getLogger("klink_fast").warning(
            "The pooling extension is unavailable for %s, so PyTorch stands in: %s.", target, reason
        )
        return reason
    return ""


def extension_obstacle(device: torch.device) -> str:
    """Why the extension cannot run on `device`, or "" if it can. The first call may build it."""
    if device.type != "cpu" and (device.type != "cuda" or torch.version.hip):
        return f"it runs on the CPU and on NVIDIA GPUs, and the device is {device}"
    if device.type == "cuda" and not torch.cuda.is_available():
        return "no CUDA device is available"
    target = _target(device)
    if target not in _obstacles:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return "it cannot be loaded while a CUDA graph is captured; run one step before that"
        with _loading:
            if target not in _obstacles:
                _obstacles[target] = _load(target)
    return _obstacles[target]


def library(device: torch.device) -> Any:
    """The extension's functions for `device`."""
    if reason := extension_obstacle(device):
        raise UnavailableError(f"The pooling extension cannot run: {reason}.")
    return getattr(torch.ops, f"klink_fast_{_target(device)}")
