"""Which of the library's backends and optional parts run on this machine, and why not."""

import platform
from collections.abc import Iterator
from importlib.util import find_spec
from typing import NamedTuple

import torch

from klink_fast import __version__
from klink_fast.knowledge import DEFAULT_TEXT_ENCODER
from klink_fast.ops.backends import triton_obstacle
from klink_fast.ops.extension import extension_obstacle
from klink_fast.paths import cache_folder
from klink_fast.training import choose_device


class Finding(NamedTuple):
    part: str
    works: bool
    detail: str


def findings() -> Iterator[Finding]:
    """One at a time, since the extension may have to be built. Nothing is downloaded."""
    device = choose_device()
    yield Finding("klink-fast", True, f"{__version__}, on Python {platform.python_version()}")
    yield Finding(
        "PyTorch backend", True, f"{torch.__version__}, {torch.get_num_threads()} threads"
    )
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        yield Finding("GPU", True, f"{card.name}, {card.total_memory / 2**30:.0f} GiB")
    else:
        built = torch.backends.cuda.is_built()
        why = "PyTorch finds no NVIDIA card and driver" if built else "this PyTorch has no CUDA"
        yield Finding("GPU", False, why)
    yield _finding("Triton kernels", triton_obstacle(device), f"on {device}")
    yield _finding("C++ extension", extension_obstacle(torch.device("cpu")), "on cpu")
    cuda_obstacle = extension_obstacle(device) if device.type == "cuda" else "there is no GPU"
    yield _finding("CUDA extension", cuda_obstacle, f"on {device}")
    yield _language_model()
    for part, modules in (("ONNX export", ["onnx", "onnxscript"]), ("aeon adapter", ["aeon"])):
        absent = not all(map(find_spec, modules))
        yield _finding(part, f"pip install {' '.join(modules)}" * absent, "installed")
    yield Finding("Cache", True, str(cache_folder("")))


def _finding(part: str, obstacle: str, otherwise: str) -> Finding:
    return Finding(part, not obstacle, obstacle or otherwise)


def _language_model() -> Finding:
    from huggingface_hub import try_to_load_from_cache

    if isinstance(try_to_load_from_cache(DEFAULT_TEXT_ENCODER, "model.safetensors"), str):
        return Finding("Language model", True, f"{DEFAULT_TEXT_ENCODER} is downloaded")
    why = f"{DEFAULT_TEXT_ENCODER} is not downloaded yet; K-Link's first fit does that"
    return Finding("Language model", False, why)
