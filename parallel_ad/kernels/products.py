"""Matrix products, cut into tiles by shape alone, so every worker count gives the same bits."""

import math
from functools import partial
from typing import Any

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.kernels.kernel import kernel
from parallel_ad.threads import blas
from parallel_ad.threads.scheduler import spread

# Sizes are in multiply-adds, of which a core does about 40 a nanosecond in float32.
NS_PER_MULTIPLY_ADD = 0.025
_TILE_WORK = 8_000_000
_MIN_TILE_SIDE = 64
_MAX_TILES = 64
_TINY = 1024


@kernel("(m,k),(k,n)->(m,n)")
def matmul(a: Array, b: Array) -> Array:
    # An outer product is twice as fast by broadcasting.
    return np.asarray(a * b if a.shape[-1] == 1 == b.shape[-2] else np.matmul(a, b))


@kernel("(m,k),(k,n),(m,n)->(m,n)")
def matmul_add(a: Array, b: Array, addend: Array) -> Array:
    return np.asarray(matmul.definition(a, b) + addend)


_matmul_in_c: Any = matmul.ufunc
_matmul_add_in_c: Any = matmul_add.ufunc
_IN_C = frozenset(map(np.dtype, "fd" if _matmul_in_c else ""))


def even_slices(length: int, count: int, multiple: int = 1) -> list[slice]:
    """At most `count` slices that cover `length`, each but the last a multiple of `multiple`."""
    step = math.ceil(length / count / multiple) * multiple
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def product(a: Array, b: Array, bias: Array | None = None) -> Array:
    """`a @ b + bias` for arrays of two or more dimensions. `bias` broadcasts to the result."""
    dtype = a.dtype
    if dtype is b.dtype and a.ndim == 2 == b.ndim and dtype in _IN_C:
        (rows, depth), (inner, columns) = a.shape, b.shape
        if depth == inner and rows * depth * columns < _TILE_WORK:
            if bias is None:
                return _matmul_in_c(a, b)  # type: ignore[no-any-return]
            if bias.dtype is dtype:
                return _matmul_add_in_c(a, b, _broadcast(bias, (rows, columns)))  # type: ignore[no-any-return]
    if dtype != b.dtype or (bias is not None and bias.dtype != a.dtype):
        dtype = np.result_type(a, b, *([] if bias is None else [bias]))
        a, b = a.astype(dtype, copy=False), b.astype(dtype, copy=False)
        bias = bias if bias is None else bias.astype(dtype, copy=False)
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(
            f"shape mismatch: the left operand has {a.shape[-1]} columns, but the right one has "
            f"{b.shape[-2]} rows."
        )
    if bias is None and a.ndim == b.ndim == 2 and a.size <= _TINY >= b.size:
        return np.dot(a, b)  # type: ignore[no-any-return]
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if a.ndim + b.ndim > 4 else ()
    out = np.empty((*batch, a.shape[-2], b.shape[-1]), a.dtype)
    addends = [] if bias is None else [_broadcast(bias, out.shape)]
    tiles = _tiles(a, b, addends, out)
    if len(tiles) > 1:
        spread([partial(_multiply, *tile) for tile in tiles])
    elif a.dtype not in _IN_C:
        blas.single_threaded(partial(_multiply, *tiles[0]))
    else:
        _multiply(*tiles[0])
    return out


def _broadcast(bias: Array, shape: tuple[int, ...]) -> Array:
    if bias.shape != shape[-1:] or not bias.size or not bias.flags.c_contiguous:
        return np.broadcast_to(bias, shape)
    # The same, at a tenth of the cost.
    return np.ndarray(shape, bias.dtype, bias.data, 0, (0,) * (len(shape) - 1) + bias.strides)


def _multiply(a: Array, b: Array, addends: list[Array], out: Array) -> None:
    if out.dtype in _IN_C:
        (matmul_add if addends else matmul)(a, b, *addends, out=(out,))
        return
    (np.multiply if a.shape[-1] == 1 else np.matmul)(a, b, out=out)
    for addend in addends:
        out += addend


def _tiles(a: Array, b: Array, addends: list[Array], out: Array) -> list[tuple[Any, ...]]:
    work = out.size * a.shape[-1] * out.itemsize // 4
    count = min(work // _TILE_WORK, _MAX_TILES)
    if count < 2:
        return [(a, b, addends, out)]
    if out.ndim > 2 and len(out) > 1:
        a, b = (np.broadcast_to(x, out.shape[:-2] + x.shape[-2:]) for x in (a, b))
        parts = even_slices(len(out), count)
        return [(a[s], b[s], [c[s] for c in addends], out[s]) for s in parts]
    rows, columns = out.shape[-2:]
    count = max(1, min(count, max(rows, columns) // _MIN_TILE_SIDE))
    parts = even_slices(max(rows, columns), 1 << count.bit_length() - 1, _MIN_TILE_SIDE)
    if rows > columns:
        cuts = [(..., part, slice(None)) for part in parts]
        return [(a[s], b, [c[s] for c in addends], out[s]) for s in cuts]
    return [(a, b[..., s], [c[..., s] for c in addends], out[..., s]) for s in parts]
