"""LU factorisation and solving, through LAPACK. Pivots count from 0, as in SciPy."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.kernels.factors import CALLING_LAPACK, for_each, lapack_cost
from parallel_ad.kernels.kernel import KERNELS, Kernel, core_dimensions, kernel
from parallel_ad.kernels.tiling import for_pieces
from parallel_ad.native import extension
from parallel_ad.runtime import blas
from parallel_ad.runtime.tiles import TILE_NS

# Less work goes in steps that are too short to share.
_WORTH_SHARING_NS, _FEWEST_SHARED = 200_000.0, 4096


@functools.cache
def load_lapack() -> None:
    """SciPy takes long to import, so it waits until it is needed."""
    from scipy.linalg import cython_lapack

    routines = cython_lapack.__pyx_capi__
    # A capsule is named by its C signature. Our C passes `int`, but SciPy can be built for 64-bit
    # integers. The definitions then serve, since they go through NumPy's and SciPy's wrappers.
    if '"void (int *' not in repr(routines["dgetrf"]):
        for name in CALLING_LAPACK:
            KERNELS[name].ufunc = None
    else:
        extension.use_lapack(routines, np.linalg.LinAlgError)
    blas.cover_new_libraries()


def on_one_thread(function: Callable[..., Array], *arguments: object) -> Array:
    """Call a function of SciPy's, whose own BLAS must be loaded before it can be limited."""
    load_lapack()
    return blas.single_threaded(functools.partial(function, *arguments))


def is_limited_per_thread(library: dict[str, Any]) -> bool:
    """For one of `blas.describe()`. Only a Python call can limit such a BLAS, and no piece."""
    return library["internal_api"] == "mkl" or library.get("threading_layer") == "openmp"


def run_lapack(routine: Kernel, inputs: Sequence[Any], out: tuple[Array, ...]) -> None:
    """An eager call of a LAPACK kernel, after `load_lapack`. The workers share a long one."""
    work = functools.partial(routine.ufunc or routine, *inputs, out=out)
    if inputs[0].size + out[0].size >= _FEWEST_SHARED:
        rank = out[0].ndim - len(core_dimensions(routine.signature)[len(inputs)])
        if (cost := lapack_cost(routine.__name__, inputs[0], out[0], rank)) >= _WORTH_SHARING_NS:
            work = functools.partial(_share, routine, inputs, out, rank, cost)
    blas.single_threaded(work)


def _share(
    routine: Kernel, inputs: Sequence[Any], out: tuple[Array, ...], rank: int, cost: float
) -> None:
    loops, operands = out[0].shape[:rank], []
    for x, core in zip(inputs, core_dimensions(routine.signature), strict=False):
        shape = loops + x.shape[x.ndim - len(core) :]
        operands.append(np.asarray(x) if x.shape == shape else np.broadcast_to(x, shape))
    tiles = for_pieces(routine, loops[:-1], cost // TILE_NS)
    if not (_may_share(math.prod(loops)) and tiles.run_in_c((*operands, *out))):
        (routine.ufunc or routine)(*inputs, out=out)


def _may_share(matrices: int) -> bool:
    """Calls into a threaded BLAS must not overlap, and those for a single matrix never do."""
    return not any(
        is_limited_per_thread(library) or (matrices > 1 and library["num_threads"] != 1)
        for library in blas.describe()
    )


@kernel("(n,n)->(n,n),(n)", makes_pieces=True)
def lu_factor(a: Array) -> tuple[Array, Array]:
    from scipy.linalg import get_lapack_funcs

    getrf: Any = get_lapack_funcs("getrf", dtype=a.dtype)
    factors, pivots = np.empty(a.shape, a.dtype), np.empty(a.shape[:-1], np.int32)
    for index in np.ndindex(a.shape[:-2] if a.size else (0,)):
        factors[index], pivots[index], _ = getrf(a[index])
    return factors, pivots


@kernel("(n,n),(n),(n,k),()->(n,k)", makes_pieces=True)
def lu_solve(factors: Array, pivots: Array, b: Array, transposed: Array) -> Array:
    def call(getrs: Any, factors: Array, pivots: Array, b: Array) -> Any:
        # SciPy changes the pivots while it runs, with the GIL released.
        return getrs(factors, pivots[0].copy(), b, int(transposed.any()))

    return for_each("getrs", call, factors, pivots[..., None, :], b)


@kernel("(n,k),(n),()->(n,k)", makes_pieces=True)
def permuted_rows(x: Array, pivots: Array, inverse: Array) -> Array:
    """`P @ x`, or `P.T @ x`, for the row swaps in `pivots`."""
    order = np.empty(pivots.shape, np.intp)
    for index in np.ndindex(pivots.shape[:-1]):
        rows = list(range(pivots.shape[-1]))
        for row, other in enumerate(pivots[index].tolist()):
            rows[row], rows[other] = rows[other], rows[row]
        order[index] = np.argsort(rows) if inverse.any() else rows
    return np.take_along_axis(x, np.broadcast_to(order, x.shape[:-1])[..., None], axis=-2)


@kernel("(n)->(n)")
def valid_pivots(pivots: Array) -> Array:
    if (wrong := pivots[(pivots < 0) | (pivots >= pivots.shape[-1])]).size:
        raise ValueError(
            f"pivots must be from 0 to {pivots.shape[-1] - 1}, as lu_factor gives them, not "
            f"{wrong[0]}."
        )
    return pivots.astype(np.int32)


@kernel("(n),(n,n)->(n)")
def regular_pivots(pivots: Array, factors: Array) -> Array:
    if not np.diagonal(factors, axis1=-2, axis2=-1).all():
        raise np.linalg.LinAlgError("Singular matrix")
    return pivots.copy()


@kernel("(n,n),(n)->(),()")
def lu_slogdet(factors: Array, pivots: Array) -> tuple[Array, Array]:
    entries = np.diagonal(factors, axis1=-2, axis2=-1)
    entries = np.where(pivots == np.arange(pivots.shape[-1]), entries, -entries)
    singular = ~entries.all(axis=-1)
    with np.errstate(all="ignore"):
        sign, logarithm = np.sign(entries).prod(axis=-1), np.log(abs(entries)).sum(axis=-1)
    return np.where(singular, 0, sign), np.where(singular, -np.inf, logarithm)
