"""The method of conjugate gradients."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from parallel_ad.core.mode import no_grad
from parallel_ad.core.tensor import Tensor, Value
from parallel_ad.ops.checks import unless
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.logic import detached
from parallel_ad.ops.matrices import conj, lapack_dtype
from parallel_ad.solvers.purity import traced_if_pure
from parallel_ad.solvers.typed import TRUE
from parallel_ad.solvers.vectors import largest_response, like_start, squared
from parallel_ad.transforms.cond import cond
from parallel_ad.transforms.containers import traced
from parallel_ad.transforms.implicit import Map, scale_of, with_implicit_gradient
from parallel_ad.transforms.while_loop import while_loop
from parallel_ad.trees import Tree

_RTOL, _ROUNDS = 1e-5, 4
# Rows whose sizes differ by less than this factor are judged by the unweighted residual alone.
_UNEVEN = 30
# A residual that is only rounding error may be this many times the tolerance.
_SLACK = 10
#: Dense, sparse, or a function of a vector.
Matrix: TypeAlias = Any


def cg(
    A: Matrix,
    b: ArrayLike,
    x0: ArrayLike | None = None,
    *,
    rtol: float = _RTOL,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Matrix = None,
) -> tuple[Value, Value]:
    """Solve `A x = b` for a Hermitian positive definite `A`, and return `(x, info)`.

    `A`, and the approximate inverse `M`, are dense or sparse matrices or functions of a vector.
    `info` is 0, or else the number of steps after which it had not converged. The gradient is then
    NaN, unless only rounding error prevented convergence. The gradient takes a second solve, which
    raises RuntimeError if it does not converge.
    """
    functions = [x for x in (A, M) if callable(x)]
    solve = partial(_cg, A, b, x0, rtol, atol, maxiter, M)
    return traced_if_pure(
        "cg", functions, lambda: [f(like_start(as_value(b))) for f in functions], solve
    )


def _cg(
    A: Matrix, b: Tree, x0: Tree, rtol: float, atol: float, maxiter: int | None, M: Matrix
) -> tuple[Value, Value]:
    b = traced(as_value(b))
    if not b.size or (maxiter is not None and operator.index(maxiter) < 1):
        raise ValueError("cg needs a b that is not empty, and a maxiter of at least 1.")
    b = b.astype(lapack_dtype(b, *(x for x in (A, M) if hasattr(x, "dtype"))), copy=False)
    product, inverse = _as_map(A, "A", b), (lambda v: v) if M is None else _as_map(M, "M", b)
    if x0 is not None and (x0 := traced(as_value(x0))).shape != b.shape:
        raise ValueError(f"cg: x0 has shape {x0.shape}, but b has {b.shape}.")
    limit = 10 * b.size if maxiter is None else maxiter
    x, info, usable = _solve(product, b, x0, inverse, rtol, atol, limit)
    # `atol` is in the units of `b`, which are not those of a gradient.
    return _differentiable(x, usable, product, b, inverse, float(rtol) or _RTOL, int(limit)), info


def _as_map(matrix: Matrix, name: str, b: Value) -> Map:
    if hasattr(matrix, "matvec"):
        raise TypeError(f"cg: a LinearOperator cannot take a Tensor. Give {name} as a function.")
    function: Callable[[Value], Value] = matrix
    if not callable(matrix):
        matrix = matrix if hasattr(matrix, "nnz") else as_value(matrix)
        if matrix.shape != (b.size, b.size) or b.shape[0] != b.size:
            raise ValueError(f"cg: shape mismatch between {name} {matrix.shape} and b {b.shape}.")
        function = partial(operator.matmul, matrix)
    shape, dtype = b.shape, b.dtype

    def checked(v: Value) -> Value:
        y = as_value(function(v))
        if y.shape != shape or not np.can_cast(y.dtype, dtype, "same_kind"):
            raise ValueError(
                f"cg: {name} must return {dtype}{list(shape)} like b, not {y.dtype}{list(y.shape)}."
            )
        return y.astype(dtype, copy=False)

    return checked


def _iterate(
    product: Map, inverse: Map, count: Value, x: Value, r: Value, goal: Value, limit: int
) -> tuple[Value, ...]:
    """Iterate from `x` and its residual `r`, until the squared residual is within `goal`."""

    def dot(u: Value, v: Value) -> Value:
        return (conj(u) * v).sum().real

    def step(state: tuple[Value, ...]) -> tuple[Value, ...]:
        count, x, r, p, weight = state
        image = product(p)
        length = weight / dot(p, image)
        r = r - length * image
        z = inverse(r)
        new = dot(r, z)
        return count + 1, x + length * p, r, z + new / weight * p, new

    z = inverse(r)
    return while_loop(
        lambda state: (squared(state[2]).sum() > goal) & (state[0] < limit),
        step,
        (count, x, r, z, dot(r, z)),
    )[:2]


def _solve(
    product: Map, b: Value, x0: Value | None, inverse: Map, rtol: float, atol: float, limit: int
) -> tuple[Value, Value, Value]:
    """The solution, `info`, and whether it converged or only rounding error prevented that.

    The updated residual drifts from the true one, so each round ends by computing the true one.
    """
    eps, tiny = float(np.finfo(b.dtype).eps), np.finfo(b.dtype).tiny
    rtol = np.maximum(rtol, 4 * eps).astype(tiny.dtype)
    with no_grad():
        scale = scale_of(b)
        b = detached(b) / scale
        size, absolute = squared(b).sum(), np.square(atol / scale)
        # An equation with small coefficients has a small residual, however wrong its unknown is.
        rows = largest_response(product, np.ones_like(b))
        weights = np.where(rows > 0, np.where(rows > 0, rows, np.inf).min(), 0.0) / (rows + tiny)
        weighted = squared(_UNEVEN * b * weights).sum()

        def excess(r: Value) -> Value:
            """The squared residual over its limit: the worse of the plain and the row-scaled."""
            plain, scaled = squared(r).sum(), squared(r * weights).sum()
            relative = np.maximum(plain / (size + tiny), scaled / (weighted + tiny))
            return np.where(plain <= absolute, 0.0, relative / (rtol * rtol))

        def one_round(state: tuple[Value, ...]) -> tuple[Value, ...]:
            rounds, count, x, r = state
            goal = squared(r).sum() / excess(r) / np.where(rounds > 0, 4, 1).astype(tiny.dtype)
            goal = np.where(rounds > 0, goal, rtol * rtol * size)
            count, x = _iterate(product, inverse, count, x, r, np.maximum(goal, absolute), limit)
            return rounds + 1, count, x, b - product(x)

        x: Value = 0 * b if x0 is None else np.where(size == 0, 0.0, x0.astype(b.dtype) / scale)
        if isinstance(rows, Tensor) and not isinstance(x, Tensor):
            x = Tensor(x)  # It depends on the matrix, even if it takes no step.
        _, count, x, r = while_loop(
            lambda state: (excess(state[3]) > 1) & (state[0] < _ROUNDS) & (state[1] < limit),
            one_round,
            (np.int64(0), np.int64(0), x, b if x0 is None else b - product(x)),
        )

        def is_rounding() -> Value:
            noise = excess(16 * eps * largest_response(product, x))
            limit: Value = np.minimum(noise, eps ** (2 / 3) / (rtol * rtol))
            return excess(r) <= limit

        usable = cond(excess(r) <= 1, lambda: TRUE, is_rounding)
        found = usable & (excess(r) <= _SLACK**2)
        return x * scale, np.where(found, 0, np.maximum(count, 1))[()], usable


def _differentiable(
    x: Value, usable: Value, product: Map, b: Value, inverse: Map, rtol: float, limit: int
) -> Value:
    solve = partial(_solve_transposed, rtol, limit)
    return with_implicit_gradient(x, lambda x: product(x) - b, solve, "cg", usable, inverse)


def _solve_transposed(rtol: float, limit: int, product: Map, b: Value, inverse: Map) -> Value:
    def transposed_inverse(v: Value) -> Value:
        return conj(inverse(conj(v)))

    x, _, usable = _solve(product, b, None, transposed_inverse, rtol, 0.0, limit)
    x = unless(
        ~usable & np.isfinite(scale_of(b)),
        x,
        "cg did not converge for the gradient. Raise maxiter or rtol, or check that A is "
        "symmetric and positive definite.",
    )
    return _differentiable(x, usable, product, b, transposed_inverse, rtol, limit)
