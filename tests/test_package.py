"""The package as users get it: from a wheel, and on a machine with nothing but PyTorch."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_wheel_holds_every_source_and_data_file(tmp_path):
    pytest.importorskip("build")
    source, junk = tmp_path / "source", shutil.ignore_patterns("__pycache__", "*.so")
    for folder in ("klink_fast", "kernels", "csrc"):
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=junk)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    wanted = {
        str(Path(prefix, path.relative_to(source)))
        for prefix, folder in [
            ("", "klink_fast"),
            ("klink_fast", "kernels"),
            ("klink_fast", "csrc"),
        ]
        for path in (source / folder).rglob("*")
        if path.is_file()
    }
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, source)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert wanted - set(wheel.namelist()) == set()


def test_importing_is_light_and_models_need_no_triton():
    script = """
import sys
import klink_fast
assert "torch" not in sys.modules
sys.modules["triton"] = None
import torch
from klink_fast import dropin, models, ops, reference
print(tuple(models.TodyNet(3, 8, 2)(torch.zeros(2, 3, 8)).shape), "transformers" in sys.modules)
"""
    assert python("-c", script, cwd=ROOT).strip() == "(2, 2) False"
