"""Compile kernels for GPUs that are not here: `python -m tests.compiled [MODULE ...]`.

Each module beside this one has a `launch_all()` that calls its kernels' launchers on uninitialised
CPU tensors of realistic shapes. Here a launch only compiles, and prints what the kernel would use.
Run it without TRITON_INTERPRET.
"""

import argparse
import importlib
import pkgutil
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

# Bytes of shared memory per block. sm_86 and sm_89 have the least, and run what sm_80 runs.
SHARED_LIMIT = {80: 101_376, 86: 101_376, 89: 101_376, 90: 232_448}


def registers_and_stack(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [int(number) for number in re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()]


def compile_for(capability, modules):
    """Every distinct kernel that the modules launch, compiled for one architecture."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    kernels = {}

    def compile_only(kernel, grid):
        assert all(axis <= 65_535 for axis in grid[1:]), f"{kernel} has the grid {grid}"

        def warm_up(*args, **meta):
            compiled = kernel.warmup(*args, grid=grid, **meta)
            kernels[compiled.hash] = compiled

        return warm_up

    triton.JITFunction.__getitem__ = compile_only
    for name in modules:
        importlib.import_module(f"tests.compiled.{name}").launch_all()
    return kernels.values()


def main():
    known = [m.name for m in pkgutil.iter_modules([str(Path(__file__).parent)]) if m.name[0] != "_"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="*", default=known)
    parser.add_argument("--sm", type=int, action="append", choices=SHARED_LIMIT)
    arguments = parser.parse_args()
    fits = True
    for capability in arguments.sm or [80, 90]:
        for compiled in compile_for(capability, arguments.modules):
            shared = compiled.metadata.shared
            registers, stack = registers_and_stack(compiled)
            print(f"sm_{capability} {compiled.name} {shared=} {registers=} {stack=}")
            fits &= shared <= SHARED_LIMIT[capability]
    sys.exit(0 if fits else "A kernel needs more shared memory than the card has.")


main()
