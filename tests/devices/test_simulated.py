"""Runs the GPU's branches on `simulator`, in a process of their own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent


@pytest.mark.triton
@pytest.mark.skipif(
    sys.platform != "linux" or not torch.version.cuda or torch.cuda.is_available(),
    reason="needs a CUDA build of PyTorch on Linux, and no GPU",
)
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_fits_and_predictions_on_a_simulated_card(tmp_path):
    driver = tmp_path / "libcuda.so.1"
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{driver.name}"]
    subprocess.run(["cc", *flags, HERE / "driver.c", "-o", driver], check=True)
    plugins = ["-p", "tests.devices.simulator", "-p", "no:cacheprovider"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", *plugins, HERE / "on_card.py"],
        cwd=HERE.parents[1],
        env=os.environ | {"LD_PRELOAD": str(driver), "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
