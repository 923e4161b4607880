"""Matrix products, cut into tiles by shape alone, so every worker count gives the same bits."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from parallel_ad.arrays import Array, DType, Shape, broadcast
from parallel_ad.kernels.kernel import Kernel, kernel
from parallel_ad.kernels.tiling import CUTS_KEPT, Tiles, boxes_of
from parallel_ad.native import extension
from parallel_ad.runtime import blas
from parallel_ad.runtime.tasks import spread
from parallel_ad.runtime.tiles import even_slices, product_grid, tile_count

# Sizes are in multiply-adds, of which a core does about 40 a nanosecond in float32.
NS_PER_MULTIPLY_ADD = 0.025
_TILE_WORK, _BLAS_TILE_WORK = 1_000_000, 8_000_000
# However thin a product is, each element of its result is written, and each operand's is read.
_WRITE_WORK, _READ_WORK = 8, 16
_TINY = 1024


@kernel("(m,k),(k,n)->(m,n)", makes_pieces=True)
def matmul(a: Array, b: Array) -> Array:
    # An outer product is twice as fast by broadcasting.
    return np.asarray(a * b if a.shape[-1] == 1 == b.shape[-2] else np.matmul(a, b))


@kernel("(m,k),(k,n),(m,n)->(m,n)", makes_pieces=True)
def matmul_add(a: Array, b: Array, addend: Array) -> Array:
    return np.asarray(matmul.definition(a, b) + addend)


def _with_zeros_winning(a: Array, b: Array, product: Array) -> Array:
    """`chain_matmul(a, b)`, given `a @ b`."""
    # What is not finite spoils a whole row or column, and so shows in the first column or row.
    if np.isfinite(product[..., :1, :]).all() and np.isfinite(product[..., :1]).all():
        return product
    finite_a, finite_b = np.isfinite(a), np.isfinite(b)
    mended = matmul.definition(np.where(finite_a, a, 0), np.where(finite_b, b, 0))

    def meet(left: Array, right: Array) -> Array:
        return np.asarray(left.astype(np.float32) @ right.astype(np.float32) > 0)

    spoilt = meet(~finite_a, b != 0) | meet(a != 0, ~finite_b)
    if a.dtype.kind == "c" or not spoilt.any():
        return np.where(spoilt, product, mended)

    def reaches_infinity(x: Array) -> Array:
        rising = meet(x == np.inf, b > 0) | meet(x > 0, b == np.inf)
        return rising | meet(x == -np.inf, b < 0) | meet(x < 0, b == -np.inf)

    up, down = reaches_infinity(a), reaches_infinity(-a)
    undefined = up & down | meet(np.isnan(a), b != 0) | meet(a != 0, np.isnan(b))
    return np.select([undefined, up, down], [np.nan, np.inf, -np.inf], mended).astype(a.dtype)


@kernel("(m,k),(k,n)->(m,n)", makes_pieces=True)
def chain_matmul(a: Array, b: Array) -> Array:
    """`a @ b` without the terms that have a zero factor, even if the other is infinite or NaN."""
    with np.errstate(invalid="ignore"):
        return _with_zeros_winning(a, b, matmul.definition(a, b))


@kernel("(m,k),(k,n),(m,n)->(m,n)", makes_pieces=True)
def chain_matmul_add(a: Array, b: Array, addend: Array) -> Array:
    return np.asarray(chain_matmul.definition(a, b) + addend)


def convolution(a: Array, v: Array, full: bool, zeros_win: bool) -> Array:
    """`np.convolve` along the last axis, in mode "full" or "valid". The other axes broadcast."""
    slide = partial(_slide, full=full)
    y: Array = slide(a, v)
    if not zeros_win or np.isfinite(y).all():
        return y
    finite_a, finite_v = np.isfinite(a), np.isfinite(v)
    spoilt = slide(~finite_a, v != 0) | slide(a != 0, ~finite_v)
    return np.where(spoilt, y, slide(np.where(finite_a, a, 0), np.where(finite_v, v, 0)))


def _slide(a: Array, v: Array, full: bool) -> Array:
    if a.ndim == v.ndim == 1:
        return np.convolve(a, v, "full" if full else "valid")
    a, v = (a, v) if a.shape[-1] >= v.shape[-1] else (v, a)
    batch, length, taps = np.broadcast_shapes(a.shape[:-1], v.shape[:-1]), a.shape[-1], v.shape[-1]
    y = np.zeros((*batch, length + taps - 1), np.result_type(a, v))
    with np.errstate(all="ignore"):  # np.convolve does not warn either.
        for tap in range(taps):
            y[..., tap : tap + length] += a * v[..., tap, None]
    return y if full else y[..., taps - 1 : length]


@kernel("(n),(k),(),()->(m)")
def convolved_row(a: Array, v: Array, full: Array, zeros_win: Array) -> Array:
    return convolution(a, v, bool(full.any()), bool(zeros_win.any()))


WITH_ADDEND: dict[object, Kernel] = {matmul: matmul_add, chain_matmul: chain_matmul_add}
#: For every kind of product, the same without an addend.
BARE: dict[object, Any] = {
    form: bare for bare, adding in WITH_ADDEND.items() for form in (bare, adding)
}
IN_C = frozenset(map(np.dtype, extension.kernel_dtypes))
#: For complex numbers, the C of these calls NumPy's BLAS.
MADE_OF_PRODUCTS = frozenset(x.__name__ for x in (*BARE, convolved_row))  # type: ignore[attr-defined]


def product(a: Array, b: Array, bias: Array | None = None, kind: Any = matmul) -> Array:
    """`a @ b + bias` for arrays of two or more dimensions. `bias` broadcasts to the result.

    Without a bias, `kind` may be `chain_matmul`.
    """
    dtype = a.dtype
    if bias is not None:
        kind = matmul_add
    if dtype == b.dtype and a.ndim == 2 == b.ndim and dtype in IN_C:
        (rows, depth), (inner, columns) = a.shape, b.shape
        if depth == inner and (bias is None or bias.dtype == dtype):
            shape = rows, columns
            tiles = _tiles(kind, shape, depth, dtype)
            in_c: Callable[..., Array] = kind.ufunc
            if tiles is None:
                return in_c(a, b) if bias is None else in_c(a, b, broadcast(bias, shape))
            out = np.empty(shape, dtype)
            if tiles.run_in_c((a, b, out) if bias is None else (a, b, bias, out), True):
                return out
    return _any_product(kind, a, b, [] if bias is None else [bias])


def _any_product(kind: Kernel, a: Array, b: Array, addends: list[Array]) -> Array:
    if (depth := a.shape[-1]) != b.shape[-2]:
        raise ValueError(
            f"shape mismatch: the left operand has {depth} columns, but the right one has "
            f"{b.shape[-2]} rows."
        )
    dtype = a.dtype
    if dtype not in IN_C or b.dtype != dtype or (addends and addends[0].dtype != dtype):
        dtype = np.result_type(a, b, *addends)
        a, b, *addends = (x.astype(dtype, copy=False) for x in (a, b, *addends))
    if not addends and a.ndim == b.ndim == 2 and max(a.size, b.size) <= _TINY:
        return kind.definition(a, b)  # type: ignore[no-any-return]
    if (batch := a.shape[:-2]) != b.shape[:-2]:
        batch = np.broadcast_shapes(batch, b.shape[:-2])
        a, b = (np.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    out = np.empty((*batch, a.shape[-2], b.shape[-1]), dtype)
    operands = (a, b, *[broadcast(addend, out.shape) for addend in addends], out)
    multiply = partial(_multiply, kind)
    if (tiles := _tiles(kind, out.shape, depth, dtype)) is None:
        whole = partial(multiply, *operands)
        whole() if dtype in IN_C else blas.single_threaded(whole)
    elif not (dtype in IN_C and tiles.run_in_c(operands, reports=True)):
        spread([partial(multiply, *share) for share in tiles.shares(operands)])
    return out


def task_cost(depth: int, itemsize: int) -> float:
    """For each element of a product, the nanoseconds that it takes."""
    return depth * itemsize * (NS_PER_MULTIPLY_ADD / 4)


def _multiply(kind: Kernel, a: Array, b: Array, *rest: Array) -> None:
    *addends, out = rest
    if out.dtype in IN_C:
        kind(a, b, *addends, out=(out,))
        return
    multiply = np.multiply if a.shape[-1] == 1 else np.matmul
    if kind is chain_matmul:
        with np.errstate(invalid="ignore"):
            out[...] = _with_zeros_winning(a, b, multiply(a, b, out=out))
        return
    multiply(a, b, out=out)
    for addend in addends:
        out += addend


@lru_cache(maxsize=CUTS_KEPT)
def _tiles(kind: Kernel, shape: Shape, depth: int, dtype: DType) -> Tiles | None:
    """For a product with a result of this shape. None if it is too small to cut."""
    *batch, rows, columns = shape
    each = max(rows * columns * (depth + _WRITE_WORK), (rows + columns) * depth * _READ_WORK)
    work = depth and math.prod(batch) * each * dtype.itemsize // 4
    tile_work = _TILE_WORK if dtype in IN_C else _BLAS_TILE_WORK
    if work < 2 * tile_work or not rows * columns:
        return None
    if (longest := max(batch, default=1)) > 1:
        pieces = {str(batch.index(longest)): even_slices(longest, tile_count(work / tile_work))}
    else:
        times = work * NS_PER_MULTIPLY_ADD, tile_work * NS_PER_MULTIPLY_ADD
        pieces = dict(zip("mn", product_grid(rows, columns, *times), strict=True))
    return Tiles(kind, boxes_of(pieces), cost=work * NS_PER_MULTIPLY_ADD)
