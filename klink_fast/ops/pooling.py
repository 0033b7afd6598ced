"""Temporal graph pooling, M A Mᵀ, on the extension or in PyTorch.

Every slot's factors, or adjacency, lie side by side, so that one product with M pools them all.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from klink_fast.errors import InputError, UnavailableError
from klink_fast.ops.backends import (
    KERNEL_DTYPES,
    check_backend,
    check_same_device,
    compute_dtype,
    constant_when_compiled,
)
from klink_fast.ops.dygin import row_sums
from klink_fast.ops.extension import extension_obstacle, library
from klink_fast.reference import graph as reference
from klink_fast.reference.graph import FactoredGraph

# With fewer nodes, calling the extension costs more than it saves.
LEAST_NODES = 256


@torch.library.custom_op("klink_fast::pool", mutates_args=())
def _pool(taps: Tensor, mix: Tensor, graph: Tensor) -> tuple[Tensor, Tensor]:
    return library(graph.device).pool(taps.contiguous(), mix.contiguous(), graph)


@_pool.register_fake
def _(taps: Tensor, mix: Tensor, graph: Tensor) -> tuple[Tensor, Tensor]:
    nodes, columns = graph.shape
    return graph.new_empty(taps.shape[0], nodes), graph.new_empty(taps.shape[0], columns)


@torch.library.custom_op("klink_fast::pool_backward", mutates_args=())
def _pool_gradients(
    grad: Tensor, direct: Tensor | None, taps: Tensor, mix: Tensor, graph: Tensor, of_mix: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of the taps and, if asked, the mix. `direct` is what M got from other uses."""
    extension = library(graph.device)
    grad_m = extension.pool_backward(grad.contiguous(), graph)
    if direct is not None:
        grad_m += direct
    grad_taps, shares = extension.blend_backward(grad_m, taps.contiguous(), mix.contiguous())
    return grad_taps, shares.sum(0, dtype=torch.float64).float() if of_mix else mix.new_empty(0)


@_pool_gradients.register_fake
def _(
    grad: Tensor, direct: Tensor | None, taps: Tensor, mix: Tensor, graph: Tensor, of_mix: bool
) -> tuple[Tensor, Tensor]:
    return taps.new_empty(taps.shape), mix.new_empty(mix.shape if of_mix else 0)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[0], *inputs)


def _backward(ctx: Any, direct: Tensor | None, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    m, taps, mix, graph = ctx.saved_tensors
    if grad is None:
        grad = m.new_zeros(m.shape[0], graph.shape[1])
    grad_taps = grad_mix = None
    of_taps, of_mix, of_graph = ctx.needs_input_grad
    if of_taps or of_mix:
        grad_taps, grad_mix = _pool_gradients(grad, direct, taps, mix, graph, of_mix)
    return grad_taps, grad_mix if of_mix else None, m.T @ grad if of_graph else None


_pool.register_autograd(_backward, setup_context=_save)


def _on_extension[Graph: (Tensor, FactoredGraph)](taps: Tensor, mix: Tensor, adj: Graph) -> Graph:
    if isinstance(adj, FactoredGraph):
        parts = torch.cat([factor.transpose(0, 1) for factor in adj], 1)
    else:
        parts = adj.transpose(0, 1)
    parts = parts.to(compute_dtype(parts))
    # Sizes in multiples of 8 let cuBLAS use its tensor-core kernels.
    if spare := -taps.shape[1] % 8:
        parts = F.pad(parts, (0, 0 if isinstance(adj, FactoredGraph) else spare, 0, 0, 0, spare))
    m, pooled = _pool(taps.float(), mix.float(), parts.flatten(1).contiguous())
    pooled = pooled.unflatten(1, parts.shape[1:]).transpose(0, 1).contiguous()
    if isinstance(adj, FactoredGraph):
        return FactoredGraph(*pooled.unflatten(0, (2, -1)).unbind())
    return pooled @ m.T


def _in_pytorch[Graph: (Tensor, FactoredGraph)](m: Tensor, adj: Graph) -> Graph:
    if m.shape[1] > (64 if m.is_cpu else LEAST_NODES):
        return reference.pool_adjacency(m, adj)
    # `@` would fold the slots into one product, whose copies cost more than it saves here.
    if isinstance(adj, FactoredGraph):
        m = m.expand(adj.P.shape[0], -1, -1)
        return FactoredGraph(torch.bmm(m, adj.P), torch.bmm(m, adj.Q))
    m = m.expand(adj.shape[0], -1, -1)
    return torch.bmm(torch.bmm(m, adj), m.mT)


def _check(name: str, weight: Tensor, adj: Tensor | FactoredGraph) -> Tensor:
    """Refuse a graph that `weight`, (clusters, nodes, ...), cannot pool. Returns a part of it."""
    first, second = adj if isinstance(adj, FactoredGraph) else (adj, adj)
    nodes = weight.shape[1]
    square = isinstance(adj, FactoredGraph) or first.shape[2:] == (nodes,)
    if first.ndim != 3 or first.shape != second.shape or first.shape[1] != nodes or not square:
        given = f"{tuple(first.shape)}"
        if isinstance(adj, FactoredGraph):
            given = f"factors {given} and {tuple(second.shape)}"
        raise InputError(
            f"adj is {given}, but {name} has {nodes} nodes, so it must be "
            f"(slots, {nodes}, {nodes}) or two factors (slots, {nodes}, width)."
        )
    check_same_device(**{name: weight, "adj": first, "adj.Q": second})
    for part in (first, second):
        if not part.is_floating_point() or compute_dtype(part) != compute_dtype(weight):
            raise InputError(
                f"{name} is {weight.dtype} and adj is {part.dtype}, "
                "but they must share a floating dtype."
            )
    return first


def _obstacle(device: torch.device, dtype: torch.dtype) -> str:
    if dtype not in KERNEL_DTYPES:
        return f"it takes float32, bfloat16 and float16, and the dtype is {dtype}"
    return extension_obstacle(device)


constant_when_compiled(_obstacle)


def _use_extension(backend: str, weight: Tensor, graph: Tensor, pays: bool) -> bool:
    check_backend(backend, "cpp")
    if backend == "torch" or (backend == "auto" and (not pays or torch.compiler.is_exporting())):
        return False
    empty = weight.numel() == 0 or graph.numel() == 0
    reason = "the graph is empty" if empty else _obstacle(graph.device, graph.dtype)
    if reason and backend == "cpp":
        raise UnavailableError(f"backend='cpp' cannot run this call: {reason}.")
    return not reason


def pool_adjacency[Graph: (Tensor, FactoredGraph)](
    m: Tensor, adj: Graph, backend: str = "auto"
) -> Graph:
    """Edges between clusters, M A Mᵀ.

    Args:
        m: (clusters, nodes).
        adj: (slots, nodes, nodes), or its factors.
        backend: "auto", "torch" or "cpp".

    Returns:
        (slots, clusters, clusters), or its factors.
    """
    if m.ndim != 2:
        raise InputError(f"m is {tuple(m.shape)}, but must be (clusters, nodes).")
    if _use_extension(backend, m, _check("m", m, adj), pays=m.shape[1] >= LEAST_NODES):
        return _on_extension(m[:, :, None], m.new_ones(1), adj)
    return _in_pytorch(m, adj)


def pool_graph[Graph: (Tensor, FactoredGraph)](
    taps: Tensor, mix: Tensor, adj: Graph, backend: str = "auto"
) -> tuple[Graph, Tensor]:
    """`pool_adjacency` with M = taps·mix, and the pooled graph's degrees.

    Args:
        taps: (clusters, nodes, kernel), the weights of the pooling convolution.
        mix: (kernel,).
        adj: (slots, nodes, nodes), or its factors.
        backend: "auto", "torch" or "cpp".

    Returns:
        The pooled graph, and its row sums (slots, clusters) in float32 or float64.
    """
    if taps.ndim != 3 or mix.shape != taps.shape[2:]:
        raise InputError(
            f"taps is {tuple(taps.shape)} and mix is {tuple(mix.shape)}, "
            "but they must be (clusters, nodes, kernel) and (kernel,)."
        )
    check_same_device(taps=taps, mix=mix)
    if _use_extension(backend, taps, _check("taps", taps, adj), taps.shape[1] >= LEAST_NODES):
        pooled = _on_extension(taps, mix, adj)
    else:
        pooled = _in_pytorch(taps @ mix, adj)
    return pooled, row_sums(pooled)
