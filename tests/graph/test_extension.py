import ctypes
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from klink_fast.errors import InputError, UnavailableError
from klink_fast.ops import extension, pooling

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")


@pytest.fixture
def fresh(monkeypatch, tmp_path):
    """An empty cache, nothing loaded, and sources that compile at once."""
    sources = tmp_path / "sources with $ and spaces"
    sources.mkdir()
    for name in ("pooling", "cpu"):
        (sources / f"{name}.cpp").write_text(f"int {name};")
    monkeypatch.setattr(extension, "SOURCES", sources)
    monkeypatch.setattr(extension, "_obstacles", {})
    monkeypatch.setenv("KLINK_FAST_CACHE", str(tmp_path / "cache"))
    return sources


def test_first_uses_at_once_all_succeed_and_later_ones_need_no_compiler(fresh, monkeypatch):
    with ThreadPoolExecutor(3) as pool:
        paths = list(pool.map(extension.find_or_build, ["cpu"] * 3))
    assert all(ctypes.CDLL(path) for path in paths)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert extension.find_or_build("cpu") in paths


def test_a_truncated_library_and_a_killed_build_are_passed_over(fresh):
    path = extension.find_or_build("cpu")
    path.write_bytes(path.read_bytes()[:1000])
    (path.parent / "building-killed").mkdir()
    (path.parent / "building-killed/library.so").write_bytes(b"half")
    assert extension.find_or_build("cpu").stat().st_size > 1000
    assert extension.extension_obstacle(CPU) == ""


def test_a_library_built_ahead_is_used_until_the_sources_change(fresh):
    ahead = extension.build("cpu", fresh)
    assert extension.find_or_build("cpu") == ahead
    (fresh / "cpu.cpp").write_text("int changed;")
    assert extension.find_or_build("cpu").parent != fresh


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("compiler", "needs no-such-compiler"),
        ("source", "failed to compile"),
        ("cache", "directory"),
    ],
)
def test_without_it_pytorch_stands_in_with_one_message(fresh, monkeypatch, caplog, fault, message):
    if fault == "compiler":
        monkeypatch.setenv("CXX", "no-such-compiler")
    elif fault == "source":
        (fresh / "cpu.cpp").write_text("not C++")
    else:
        monkeypatch.setenv("KLINK_FAST_CACHE", str(fresh / "cpu.cpp"))
    m, adj = torch.randn(3, pooling.LEAST_NODES), torch.eye(pooling.LEAST_NODES)[None]
    for _ in range(2):
        torch.testing.assert_close(pooling.pool_adjacency(m, adj)[0], m @ m.T)
    assert len(caplog.messages) == 1
    assert message in caplog.text
    with pytest.raises(UnavailableError, match=message):
        pooling.pool_adjacency(m, adj, backend="cpp")


def test_nothing_is_built_during_a_capture(fresh, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(extension, "_target", lambda device: "sm_90")
    assert "captured" in extension.extension_obstacle(torch.device("cuda"))
    assert not extension._obstacles


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_toolkit_of_another_release_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.version, "cuda", "9.2")
    with pytest.raises(UnavailableError, match="torch uses CUDA 9"):
        extension.build("sm_90", tmp_path)


def test_an_unknown_target_is_refused(tmp_path):
    with pytest.raises(InputError, match="'h100'"):
        extension.build("h100", tmp_path)


@pytest.mark.skipif(not (shutil.which("nvcc") and torch.version.cuda), reason="needs nvcc")
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_it_builds_and_loads_for_a_card(target):
    torch.ops.load_library(extension.find_or_build(target))
    for name in ("pool", "pool_backward", "blend_backward"):
        assert torch._C._dispatch_has_kernel_for_dispatch_key(
            f"klink_fast_{target}::{name}", "CUDA"
        )


@pytest.fixture(scope="module")
def cuda_on_host(tmp_path_factory):
    path = tmp_path_factory.mktemp("host") / "kernels.so"
    source = Path(__file__).with_name("cuda_on_host.cpp")
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{extension.SOURCES}"]
    subprocess.run(["c++", *flags, source, "-o", path], check=True)
    return ctypes.CDLL(path)


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 601, 9), (2, 16, 4), (2, 3, 515)])
def test_the_cuda_kernels_are_right_on_the_host(cuda_on_host, shape):
    clusters, nodes, kernel = shape
    taps, mix = torch.randn(shape, requires_grad=True), torch.randn(kernel, requires_grad=True)
    want = F.pad(taps.double() @ mix.double(), (0, -nodes % 8)).float()
    grad = torch.randn_like(want)
    want.backward(grad)
    m, grad_taps = torch.full_like(want, torch.nan), torch.full_like(taps, torch.nan)
    shares = torch.full((clusters * 513, kernel), torch.nan)
    pointers = [ctypes.c_void_p(x.data_ptr()) for x in (taps, mix, grad, m, grad_taps, shares)]
    written = clusters * cuda_on_host.run(*pointers, *map(ctypes.c_int64, (*shape, m.shape[1])))
    torch.testing.assert_close(
        (m, grad_taps, shares[:written].sum(0)), (want, taps.grad, mix.grad), rtol=1e-5, atol=1e-4
    )
    assert shares[written:].isnan().all()
