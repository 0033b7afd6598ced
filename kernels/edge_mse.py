"""Edge MSE through the Gram matrices zᵀz, zᵀk and kᵀk.

Forward: one program per case and slot streams the rows once for each 32 × 32 block of the Gram
matrices, and sums the loss in float64. Backward: ∂/∂z = 2(z·zᵀz − k·kᵀz − c·11ᵀz)/N², one program
per tile of rows; ∂/∂k is the same with the roles swapped and c negated, summed over the cases.

The loss is a small difference of large terms. Bfloat16 products are exact in float32, so for them
each tile of rows goes through the tensor cores and only the sum over tiles is float64: the error
stays far below the input's own rounding. Float32 needs float64 products, and so does float16,
which comes here widened. Even at the 1/64 rate of a consumer card, they cost no more than the
float32 products of the direct form, which are 2N/d times as many.

Bound by bytes: z is read three times, and its gradient written once.
"""

import triton
import triton.language as tl
from torch import Tensor

from klink_fast.kernels.common import dot, launch, narrow

BLOCK = tl.constexpr(32)


@triton.jit
def _load(
    x: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    strides: tl.tuple,
    N: int,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    place = rows[:, None].to(tl.int64) * strides[2] + columns[None, :].to(tl.int64) * strides[3]
    return tl.load(x + place, (rows[:, None] < N) & (columns[None, :] < WIDTH), 0.0)


@triton.jit
def _add_gram(total: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Float64 total + aᵀb."""
    if a.dtype == tl.bfloat16:
        return total + dot(tl.trans(a), b, None, "ieee").to(tl.float64)
    else:
        return tl.dot(tl.trans(a.to(tl.float64)), b.to(tl.float64), total, out_dtype=tl.float64)


@triton.jit
def _add_product(total: tl.tensor, x: tl.tensor, gram: tl.tensor) -> tl.tensor:
    """total + x·gram, to the precision of `gram`."""
    if gram.dtype == tl.float32:
        return dot(x.to(tl.float32), gram, total, "tf32x3")
    else:
        return tl.dot(x.to(tl.float64), gram, total, out_dtype=tl.float64)


@triton.jit(do_not_specialize=["slots"])
def _edge_mse_forward(
    z: tl.tensor,
    k: tl.tensor,
    offset: tl.tensor,
    loss: tl.tensor,
    grams: tl.tensor,
    sums: tl.tensor,
    z_strides: tl.tuple,
    k_strides: tl.tuple,
    slots: int,
    N: int,
    D: tl.constexpr,
    E: tl.constexpr,
    W: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    matrix = tl.program_id(0).to(tl.int64)
    z += matrix // slots * z_strides[0] + matrix % slots * z_strides[1]
    k += matrix % slots * k_strides[1]
    grams += matrix * (3 * W * W)
    work: tl.constexpr = grams.dtype.element_ty
    squares = tl.zeros((), tl.float64)
    for top in range(0, W, BLOCK):
        for left in range(0, W, BLOCK):
            i, j = top + tl.arange(0, BLOCK), left + tl.arange(0, BLOCK)
            zz = tl.zeros((BLOCK, BLOCK), tl.float64)
            zk = tl.zeros((BLOCK, BLOCK), tl.float64)
            kk = tl.zeros((BLOCK, BLOCK), tl.float64)
            for first in range(0, N, ROWS):
                rows = first + tl.arange(0, ROWS)
                z_i = _load(z, rows, i, z_strides, N, D)
                k_i = _load(k, rows, i, k_strides, N, E)
                if W == BLOCK:
                    z_j, k_j = z_i, k_i
                else:
                    z_j = _load(z, rows, j, z_strides, N, D)
                    k_j = _load(k, rows, j, k_strides, N, E)
                zz = _add_gram(zz, z_i, z_j)
                zk = _add_gram(zk, z_i, k_j)
                kk = _add_gram(kk, k_i, k_j)
            place = grams + i[:, None] * W + j[None, :]
            tl.store(place, zz.to(work))
            tl.store(place + W * W, zk.to(work))
            tl.store(place + 2 * W * W, kk.to(work))
            squares += tl.sum(zz * zz - 2 * zk * zk + kk * kk)

    pairs = N * tl.full((), 1, tl.float64) * N
    if offset is not None:
        c = tl.load(offset + matrix).to(tl.float64)
        squares += c * c * pairs
        for left in range(0, W, BLOCK):
            j = left + tl.arange(0, BLOCK)
            z_sum = _sum_rows(z, j, z_strides, N, D, work)
            k_sum = _sum_rows(k, j, k_strides, N, E, work)
            tl.store(sums + matrix * (2 * W) + j, z_sum.to(work))
            tl.store(sums + matrix * (2 * W) + W + j, k_sum.to(work))
            squares -= 2 * c * tl.sum(z_sum * z_sum - k_sum * k_sum)
    tl.store(loss + matrix, (tl.where(squares < 0, 0, squares) / (2 * pairs)).to(tl.float32))


@triton.jit
def _sum_rows(
    x: tl.tensor,
    columns: tl.tensor,
    strides: tl.tuple,
    N: int,
    WIDTH: tl.constexpr,
    work: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((128, BLOCK), work)
    for first in range(0, N, 128):
        total += _load(x, first + tl.arange(0, 128), columns, strides, N, WIDTH).to(work)
    return tl.sum(total.to(tl.float64), 0)


@triton.jit(do_not_specialize=["slots", "cases"])
def _edge_mse_backward(
    own: tl.tensor,
    other: tl.tensor,
    offset: tl.tensor,
    grams: tl.tensor,
    sums: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    own_strides: tl.tuple,
    other_strides: tl.tuple,
    slots: int,
    cases: int,
    N: int,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
    W: tl.constexpr,
    OF_K: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The gradient of `own`, which is k if OF_K and else z, summed over `cases` cases."""
    tiles = tl.cdiv(N, ROWS)
    target = (tl.program_id(0) // tiles).to(tl.int64)
    rows = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    j = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    work: tl.constexpr = grams.dtype.element_ty
    total = tl.zeros((ROWS, BLOCK), work)
    for step in range(cases):
        case, slot = target // slots + step, target % slots
        matrix = case * slots + slot
        own_rows = own + case * own_strides[0] + slot * own_strides[1]
        other_rows = other + case * other_strides[0] + slot * other_strides[1]
        own_gram = grams + (matrix * 3 + (2 if OF_K else 0)) * (W * W)
        cross_gram = grams + (matrix * 3 + 1) * (W * W)
        pull = tl.zeros((ROWS, BLOCK), work)
        for left in range(0, W, BLOCK):
            i = left + tl.arange(0, BLOCK)
            plain = i[:, None] * W + j[None, :]
            cross = plain if OF_K else i[:, None] + j[None, :] * W
            x = _load(own_rows, rows, i, own_strides, N, OWN)
            pull = _add_product(pull, x, tl.load(own_gram + plain))
            x = _load(other_rows, rows, i, other_strides, N, OTHER)
            pull = _add_product(pull, x, -tl.load(cross_gram + cross))
        if offset is not None:
            c = tl.load(offset + matrix).to(work)
            row_sum = tl.load(sums + (matrix * 2 + (1 if OF_K else 0)) * W + j)
            pull += (c if OF_K else -c) * row_sum[None, :]
        total += pull * tl.load(grad + matrix).to(work)
    total *= 2 / (N * tl.full((), 1, work) * N)
    place = out + (target * N + rows[:, None]) * OWN + j[None, :]
    inside = (rows[:, None] < N) & (j[None, :] < OWN)
    tl.store(place, narrow(total.to(tl.float32), out.dtype.element_ty), inside)


def forward(
    z: Tensor, k: Tensor, offset: Tensor | None, loss: Tensor, grams: Tensor, sums: Tensor
) -> None:
    """Fill `loss`, `grams` and, if there is an offset, `sums`.

    Args:
        z: (cases, slots, N, d).
        k: (slots, N, e).
        offset, loss: (cases, slots).
        grams: (cases, slots, 3, W, W), with W a multiple of 32 that covers d and e.
        sums: (cases, slots, 2, W).
    """
    cases, slots, rows, width = z.shape
    launch(
        _edge_mse_forward,
        (cases * slots,),
        *(z, k, None if offset is None else offset.contiguous(), loss, grams, sums),
        *(z.stride(), (0, *k.stride()), slots, rows),
        D=width,
        E=k.shape[-1],
        W=grams.shape[-1],
        ROWS=16 if grams.element_size() == 8 else 128 if grams.shape[-1] == 32 else 64,
        num_warps=8,
        num_stages=3,
    )


def backward(
    z: Tensor,
    k: Tensor,
    offset: Tensor | None,
    grams: Tensor,
    sums: Tensor,
    grad: Tensor,
    gradients: tuple[Tensor, Tensor],
) -> None:
    """Fill the contiguous `gradients` of z and k, from `grad`, (cases, slots)."""
    cases, slots, rows, _ = z.shape
    offset, grad = None if offset is None else offset.contiguous(), grad.contiguous()
    sides = [(z, z.stride()), (k, (0, *k.stride()))]
    # From 64 rows on, Triton 3.6 gives float64 products to sm_100's tensor memory, and fails.
    height = 32 if grams.element_size() == 8 else 64
    for of_k, out in enumerate(gradients):
        (own, own_strides), (other, other_strides) = sides[of_k], sides[1 - of_k]
        matrices = slots if of_k else cases * slots
        launch(
            _edge_mse_backward,
            (matrices * triton.cdiv(rows, height), triton.cdiv(own.shape[-1], 32)),
            *(own, other, offset, grams, sums, grad, out, own_strides, other_strides),
            *(slots, cases if of_k else 1, rows),
            OWN=own.shape[-1],
            OTHER=other.shape[-1],
            W=grams.shape[-1],
            OF_K=bool(of_k),
            ROWS=height,
            num_warps=4,
            num_stages=2,
        )
