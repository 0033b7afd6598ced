"""The interpreter accepts code that the compiler rejects, so every kernel is compiled as well."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

MODULES = sorted(path.stem for path in Path(__file__).parent.glob("compiled/[a-z]*.py"))


@pytest.mark.triton
@pytest.mark.parametrize("module", MODULES)
def test_kernels_compile_and_fit_shared_memory(module):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.compiled", module],
        cwd=Path(__file__).parents[1],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "sm_80" in done.stdout
    assert "sm_90" in done.stdout
