"""FC-STGNN's two-convolution patch encoder and its projection, with no activation in memory.

With BatchNorm folded into the weights, each output step s of the second convolution is a tiny
perceptron on the patch x (which ends in a 1, for the bias), and the projection sums the steps:

    u_s = relu(x·first_s)        z = Σ_s relu(u_s·second + bias)·third_s

The second BatchNorm's statistics follow from the moments of u, which one more pass gathers. Every
pass recomputes u from x. The pass that gives z loops over the steps of ROWS patches; the others
own one step of CHUNK patches, keep their sums in registers, and write one partial sum each.

A training step reads x (P wide) four times and moves z (D wide) twice, where the layers as written
move each of steps·(h + E) activations a dozen times. The products are 12PU + 4U² + 8UE + 6ED FLOPs
for each patch and step, so on tensor cores the instructions around them are the bound.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from klink_fast.kernels.common import dot, dot_precision, launch, narrow
from klink_fast.kernels.rows import load_rows, padded, store_rows

CHUNK = 2048


@triton.jit
def _weights(
    base: tl.tensor, index: tl.tensor, M: tl.constexpr, N: tl.constexpr, like: tl.tensor
) -> tl.tensor:
    """Matrix `index` of a stack of (M, N), in the dtype that `like` points to."""
    matrix = load_rows(base + index * (M * N), tl.arange(0, padded(M)), M, N)
    return narrow(matrix.to(tl.float32), like.dtype.element_ty)


@triton.jit
def _vector(base: tl.tensor, N: tl.constexpr) -> tl.tensor:
    across = tl.arange(0, padded(N))
    return tl.load(base + across, across < N, 0.0).to(tl.float32)[None, :]


@triton.jit
def _store_matrix(base: tl.tensor, x: tl.tensor, M: tl.constexpr, N: tl.constexpr) -> None:
    store_rows(base + tl.program_id(0).to(tl.int64) * (M * N), tl.arange(0, padded(M)), M, x, N)


@triton.jit
def _store_column_sums(base: tl.tensor, x: tl.tensor, N: tl.constexpr) -> None:
    across = tl.arange(0, padded(N))
    tl.store(base + tl.program_id(0).to(tl.int64) * N + across, tl.sum(x, 0), across < N)


@triton.jit
def _relu(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    # Unlike `tl.maximum`, this passes a NaN on.
    return narrow(tl.where(x < 0, 0.0, x), dtype)


@triton.jit
def _chunk(count: tl.tensor, steps: tl.tensor, CHUNK: tl.constexpr) -> tuple:
    """This program's step, its first patch and how many it has."""
    start = (tl.program_id(0) // steps).to(tl.int64) * CHUNK
    return tl.program_id(0) % steps, start, tl.minimum(count - start, CHUNK).to(tl.int32)


@triton.jit(do_not_specialize=["count", "steps"])
def _moments(
    x: tl.tensor,
    first: tl.tensor,
    sums: tl.tensor,
    products: tl.tensor,
    count: tl.tensor,
    steps: tl.tensor,
    P: tl.constexpr,
    U: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    step, start, mine = _chunk(count, steps, CHUNK)
    w1 = _weights(first, step, P, U, x)
    total = tl.zeros((ROWS, padded(U)), tl.float32)
    gram = tl.zeros((padded(U), padded(U)), tl.float32)
    for row in range(0, mine, ROWS):
        patches = load_rows(x + start * P, row + tl.arange(0, ROWS), mine, P)
        u = _relu(dot(patches, w1, None, PRECISION), w1.dtype)
        total += u.to(tl.float32)
        gram = dot(tl.trans(u), u, gram, PRECISION)
    _store_column_sums(sums, total, U)
    _store_matrix(products, gram, U, U)


@triton.jit(do_not_specialize=["count", "steps"])
def _moments_backward(
    x: tl.tensor,
    first: tl.tensor,
    grad_mean: tl.tensor,
    symmetric: tl.tensor,
    grad_first: tl.tensor,
    count: tl.tensor,
    steps: tl.tensor,
    P: tl.constexpr,
    U: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    step, start, mine = _chunk(count, steps, CHUNK)
    w1 = _weights(first, step, P, U, x)
    slope, offset = _weights(symmetric, 0, U, U, x), _vector(grad_mean, U)
    dw1 = tl.zeros((padded(P), padded(U)), tl.float32)
    for row in range(0, mine, ROWS):
        patches = load_rows(x + start * P, row + tl.arange(0, ROWS), mine, P)
        hidden = dot(patches, w1, None, PRECISION)
        du = dot(_relu(hidden, w1.dtype), slope, None, PRECISION) + offset
        du = narrow(tl.where(hidden > 0, du, 0.0), w1.dtype)
        dw1 = dot(tl.trans(patches), du, dw1, PRECISION)
    _store_matrix(grad_first, dw1, P, U)


@triton.jit(do_not_specialize=["count", "steps"])
def _project(
    x: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    bias: tl.tensor,
    third: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    steps: tl.tensor,
    P: tl.constexpr,
    U: tl.constexpr,
    E: tl.constexpr,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    start, rows = tl.program_id(0).to(tl.int64) * ROWS, tl.arange(0, ROWS)
    patches = load_rows(x + start * P, rows, count - start, P)
    w2, shift = _weights(second, 0, U, E, x), _vector(bias, E)
    z = tl.zeros((ROWS, padded(D)), tl.float32)
    for step in range(steps):
        u = _relu(dot(patches, _weights(first, step, P, U, x), None, PRECISION), w2.dtype)
        y = _relu(dot(u, w2, None, PRECISION) + shift, w2.dtype)
        z = dot(y, _weights(third, step, E, D, x), z, PRECISION)
    store_rows(out + start * D, rows, count - start, z, D)


@triton.jit(do_not_specialize=["count", "steps"])
def _project_backward(
    x: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    bias: tl.tensor,
    third: tl.tensor,
    grad: tl.tensor,
    grad_first: tl.tensor,
    grad_second: tl.tensor,
    grad_bias: tl.tensor,
    grad_third: tl.tensor,
    count: tl.tensor,
    steps: tl.tensor,
    P: tl.constexpr,
    U: tl.constexpr,
    E: tl.constexpr,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    step, start, mine = _chunk(count, steps, CHUNK)
    w1, w2 = _weights(first, step, P, U, x), _weights(second, 0, U, E, x)
    w3, shift = _weights(third, step, E, D, x), _vector(bias, E)
    dw1 = tl.zeros((padded(P), padded(U)), tl.float32)
    dw2 = tl.zeros((padded(U), padded(E)), tl.float32)
    dw3 = tl.zeros((padded(E), padded(D)), tl.float32)
    dshift = tl.zeros((ROWS, padded(E)), tl.float32)
    for row in range(0, mine, ROWS):
        patches = load_rows(x + start * P, row + tl.arange(0, ROWS), mine, P)
        dz = load_rows(grad + start * D, row + tl.arange(0, ROWS), mine, D)
        hidden = dot(patches, w1, None, PRECISION)
        u = _relu(hidden, w1.dtype)
        y = dot(u, w2, None, PRECISION) + shift
        dw3 = dot(tl.trans(_relu(y, w1.dtype)), dz, dw3, PRECISION)
        dy = tl.where(y > 0, dot(dz, tl.trans(w3), None, PRECISION), 0.0)
        dshift += dy
        narrow_dy = narrow(dy, w1.dtype)
        dw2 = dot(tl.trans(u), narrow_dy, dw2, PRECISION)
        du = tl.where(hidden > 0, dot(narrow_dy, tl.trans(w2), None, PRECISION), 0.0)
        dw1 = dot(tl.trans(patches), narrow(du, w1.dtype), dw1, PRECISION)
    _store_matrix(grad_first, dw1, P, U)
    _store_matrix(grad_second, dw2, U, E)
    _store_column_sums(grad_bias, dshift, E)
    _store_matrix(grad_third, dw3, E, D)


def _meta(x: Tensor, first: Tensor) -> dict:
    return {
        "count": len(x),
        "steps": len(first),
        "P": first.shape[1],
        "U": first.shape[2],
        "ROWS": 32 if x.dtype == torch.float32 else 64,
        "PRECISION": dot_precision(),
        "num_warps": 4,
        "num_stages": 2,
        "maxnreg": 255,
    }


def _sum_by_chunks(
    kernel: triton.JITFunction, inputs: list[Tensor], shapes: Sequence[tuple], **meta: int
) -> list[Tensor]:
    """Run a kernel whose programs each write partial sums: (chunks, steps, *shape) per shape."""
    x, first = inputs[:2]
    programs = (triton.cdiv(len(x), CHUNK), len(first))
    partials = [x.new_empty(*programs, *shape, dtype=torch.float32) for shape in shapes]
    tensors = [each.contiguous() for each in inputs] + partials
    launch(kernel, (programs[0] * programs[1],), *tensors, CHUNK=CHUNK, **_meta(x, first), **meta)
    return partials


def moments(x: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
    """The means of u and of uᵀu over the patches and steps, in float32."""
    steps, _, units = first.shape
    sums, products = _sum_by_chunks(_moments, [x, first], [(units,), (units, units)])
    return sums.sum((0, 1)) / (len(x) * steps), products.sum((0, 1)) / (len(x) * steps)


def moments_backward(x: Tensor, first: Tensor, grad_mean: Tensor, grad_square: Tensor) -> Tensor:
    """The gradient of `first`. It is divided last, or float16 would flush the summands to zero."""
    inputs = [x, first, grad_mean, grad_square + grad_square.T]
    (partial,) = _sum_by_chunks(_moments_backward, inputs, [first.shape[1:]])
    return (partial.sum(0) / (len(x) * len(first))).to(first.dtype)


def project(x: Tensor, first: Tensor, second: Tensor, bias: Tensor, third: Tensor) -> Tensor:
    """z, in the dtype of x."""
    _, channels, width = third.shape
    out, meta = x.new_empty(len(x), width), _meta(x, first)
    tensors = [each.contiguous() for each in (x, first, second, bias, third)]
    grid = (triton.cdiv(len(x), meta["ROWS"]),)
    launch(_project, grid, *tensors, out, E=channels, D=width, **meta)
    return out


def project_backward(
    x: Tensor, first: Tensor, second: Tensor, bias: Tensor, third: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of the four weights."""
    _, channels, width = third.shape
    inputs = [x, first, second, bias, third, grad]
    shapes = [first.shape[1:], second.shape, bias.shape, third.shape[1:]]
    dw1, dw2, db, dw3 = _sum_by_chunks(_project_backward, inputs, shapes, E=channels, D=width)
    return (
        dw1.sum(0).to(first.dtype),
        dw2.sum((0, 1)).to(second.dtype),
        db.sum((0, 1)).to(bias.dtype),
        dw3.sum(0).to(third.dtype),
    )
