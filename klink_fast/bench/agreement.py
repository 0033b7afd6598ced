"""Whether a side computes what the reference does. No time is reported for one that does not."""

import math
import statistics
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from klink_fast.bench.calls import Manner, prepared
from klink_fast.bench.rows import Row
from klink_fast.dropin import GNNStack
from klink_fast.training.devices import is_out_of_memory

# What a side may err by, relatively, on top of three times plain PyTorch's error in its precision.
MARGINS = {
    "fp32": {"output": 1e-3, "gradient": 1e-2},
    "tf32": {"output": 5e-3, "gradient": 2e-2},
    "bf16": {"output": 2e-2, "gradient": 5e-2},
}
# In a narrow layer, one activation that rounding takes across a ReLU's corner moves a gradient past
# any margin. That does not recur on other data and a fault does, so it is tried on so many seeds.
TRIES = 3

Answer = tuple[list[Tensor], list[Tensor]]


def check(row: Row, side: str, device: torch.device, share: float = 1.0) -> dict[str, Any]:
    """Compare outputs and gradients with the reference's in exact float32, with dropout off.

    Args:
        share: of a card's memory, which the comparison may take.

    Returns:
        "agrees"; "error" and "allowed", both relative, for the array nearest to its limit, and
        "where" that is; "tries"; and "batch", which is halved while memory runs out.
    """
    if device.type != "cuda":
        return _check(row, side, device)
    torch.cuda.set_per_process_memory_fraction(share, device)
    try:
        return _check(row, side, device)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)


def _check(row: Row, side: str, device: torch.device) -> dict[str, Any]:
    while True:
        try:
            for seed in range(TRIES):
                verdict = _compare(row, Manner.of(row, side), device, seed)
                if verdict["agrees"] or not (
                    verdict["error"] < 1 and "gradient" in verdict["where"]
                ):
                    break
            return verdict | {"batch": row.shape.batch, "tries": seed + 1}
        except RuntimeError as error:
            if row.shape.batch == 1 or not is_out_of_memory(error):
                raise
        row = replace(row, shape=row.shape._replace(batch=row.shape.batch // 2))


def _compare(row: Row, manner: Manner, device: torch.device, seed: int) -> dict[str, Any]:
    exact = usual = _answer(row, Manner("reference", "exact"), device, seed)
    if device.type == "cuda" or manner.precision == "bf16":
        usual = _answer(row, Manner("reference", manner.precision), device, seed)
    return _verdict(exact, usual, _answer(row, manner, device, seed), MARGINS[manner.precision])


def _answer(row: Row, manner: Manner, device: torch.device, seed: int) -> Answer:
    with prepared(row, manner, device, seed) as call:
        task = call.task
        for module in task.module.modules() if task.module else ():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
            elif isinstance(module, GNNStack):
                module.dropout = 0.0
        outputs, grads = call.answer()
        shared = [
            torch.zeros_like(leaf) if grad is None else grad
            for leaf, grad in zip(task.leaves(), grads, strict=True)
            if not any(leaf is other for other in task.unshared)
        ]
        return _flat(outputs, device), _flat(shared, device)


def _flat(tensors: Any, device: torch.device) -> list[Tensor]:
    # An estimator's predictions come back on the host.
    return [tensor.detach().flatten().to(device, torch.float32) for tensor in tensors]


def _norm(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.float64))


def _verdict(
    exact: Answer, usual: Answer, ours: Answer, margins: dict[str, float]
) -> dict[str, Any]:
    findings = []
    for kind, *arrays in zip(("output", "gradient"), exact, usual, ours, strict=True):
        sizes = [_norm(want) for want in arrays[0]]
        # A bias before a BatchNorm has only noise for a gradient, so it is judged on the others'.
        least = statistics.median(sizes) if kind == "gradient" and sizes else 0
        for index, (size, want, plain, got) in enumerate(zip(sizes, *arrays, strict=True)):
            scale = max(size, least, 1e-12)
            error = _norm(got - want) / scale
            allowed = margins[kind] + 3 * _norm(plain - want) / scale
            excess = error / allowed if math.isfinite(error + allowed) else math.inf
            findings.append((excess, error, allowed, f"{kind} {index}"))
    excess, error, allowed, where = max(findings, default=(0.0, 0.0, 0.0, "nothing"))
    return {"agrees": excess <= 1, "error": error, "allowed": allowed, "where": where}
