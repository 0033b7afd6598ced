import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    if find_spec("triton"):
        from tests import sanitizer

        sanitizer.install()
# Accuracy in float32 is what the tests measure, and convolutions use TF32 by default.
torch.backends.cudnn.allow_tf32 = False
os.environ.setdefault("KLINK_FAST_CACHE", str(Path(__file__).parents[1] / ".pytest_cache/library"))
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--shapes", type=int, default=20, help="random shapes to try the kernels on")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("triton") and not find_spec("triton"):
        pytest.skip("needs Triton")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _same_threads():
    """Numba resets OpenMP's thread count as it starts, and sums round by how they are split."""
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def nan_buffers():
    """Fresh buffers hold NaN, so that a kernel which skips an element is caught."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="session")
def real_data():
    """The folder of benchmark data sets."""
    default = Path(__file__).parents[2] / "shared/data"
    folder = Path(os.environ.get("KLINK_FAST_DATA", default))
    if not (folder / "NATOPS").is_dir():
        pytest.skip("needs the benchmark data sets; set KLINK_FAST_DATA")
    return folder
