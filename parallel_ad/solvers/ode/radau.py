"""The implicit Radau IIA method of three stages and order 5, for stiff problems.

A step is the cubic whose slope obeys the equation at three nodes. With Z for its rise to each node,
F for the slopes there and D for the matrix that differentiates the cubic, h F(y + Z) = D Z.
Newton's method solves that with one Jacobian for all nodes. In the basis of D's eigenvectors its
matrix then falls apart, into one block for the real eigenvalue and one for the complex pair. The
Jacobian and the factors serve for as many steps as they can.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.tensor import Value
from parallel_ad.ops.lu import LuFactor, LuSolve
from parallel_ad.solvers.ode.fields import OdePoint
from parallel_ad.solvers.ode.methods import Method, MethodState, System, Trial, combined, growth
from parallel_ad.solvers.typed import FALSE, TRUE, ZERO, abs
from parallel_ad.transforms.cond import cond
from parallel_ad.transforms.containers import traced
from parallel_ad.transforms.while_loop import while_loop

_NODES = ((4 - 6**0.5) / 10, (4 + 6**0.5) / 10, 1.0)
# About where a cubic through the step's start and its nodes strays furthest.
_PROBE = 0.86
# The highest coefficient of the quartic whose slope is 1 at the start, and 0 at the nodes.
_BEND = -0.25 / (_NODES[0] * _NODES[1])
_POWERS = np.arange(1, 4)
# From Z to the cubic's coefficients of theta, theta² and theta³.
_TO_POWERS = np.linalg.inv(np.power.outer(_NODES, _POWERS))


def _rise_at(theta: float) -> Array:
    return theta**_POWERS @ _TO_POWERS


def _slope_at(theta: float) -> Array:
    return _POWERS * theta ** (_POWERS - 1) @ _TO_POWERS


def _real_eigenvectors(matrix: Array) -> Array:
    """The real eigenvector, then the real and imaginary parts of a complex one, as columns."""
    values, vectors = np.linalg.eig(matrix)
    real, pair = vectors[:, np.abs(values.imag).argmin()], vectors[:, values.imag.argmax()]
    return np.stack([real.real, pair.real, pair.imag], axis=1)


_DERIVATIVE = np.stack([_slope_at(theta) for theta in _NODES])
_BASIS = _real_eigenvectors(_DERIVATIVE)
_TO_BASIS = np.linalg.inv(_BASIS)
_BLOCKS = _TO_BASIS @ _DERIVATIVE @ _BASIS
_REAL_EIGENVALUE = float(_BLOCKS[0, 0])
# From an integrand at the nodes, to its mean over the step and to its parabola at the start.
_MEAN, _AT_START = (np.stack([_rise_at(1), _slope_at(0)]) @ np.linalg.inv(_DERIVATIVE)).tolist()

_MOST_ITERATIONS = 7
# Newton's method leaves at most this fraction of the tolerance.
_COARSEST_GOAL = 0.03
# The Jacobian is renewed if Newton's method took over two iterations, at a slower rate than this.
_SLOW_RATE = 1e-3
# A step stays as it is, to keep the factors, unless it could grow by this factor.
_WORTH_FACTORING = 1.2
# Steps that differ by less than this fraction share their factors.
_SAME_LENGTH = 1e-3


class _Memory(NamedTuple):
    #: Where the Jacobian was taken, whether the next step starts there, and whether to renew it.
    anchor: OdePoint
    is_current: Value
    is_outdated: Value
    #: The length of step that the factors are for.
    factored: Value
    #: The last accepted step's Z, length and squared error.
    rises: Value
    length: Value
    error: Value


class _Lu(NamedTuple):
    #: Transposed, since a loop keeps its arrays by rows and LAPACK reads by columns.
    factors: Value
    pivots: Value

    @classmethod
    def of(cls, matrix: Value) -> "_Lu":
        factors, pivots, _ = cast(tuple[Value, ...], LuFactor.apply(matrix))
        return cls(factors.T, pivots)

    def solve(self, rows: Value) -> Value:
        return LuSolve.apply(self.factors.T, self.pivots, rows.T, transposed=False).T


class _Matrices(NamedTuple):
    jacobian: Value
    real: _Lu
    pair: _Lu
    #: Whether they are only placeholders.
    are_missing: Value


class _Newton(NamedTuple):
    goes_on: Value
    has_converged: Value
    iterations: Value
    rises: Value
    #: The last correction, its size in units of the tolerance, and the ratio to the one before.
    change: Value
    size: Value
    rate: Value


class _Outcome(NamedTuple):
    memory: _Memory
    matrices: _Matrices
    newton: _Newton
    length: Value


class Radau(Method):
    nodes = (0, *_NODES, _PROBE)
    is_implicit = True

    def first_memory(self, here: OdePoint) -> _Memory:
        never, one = cast(tuple[Value, Value], (np.float64(np.inf), np.float64(1)))
        rises = np.zeros((3, len(here.y)), here.y.dtype)
        return _Memory(here, FALSE, TRUE, never, rises, never, one)

    def resumed(self, memory: _Memory) -> MethodState:
        size, dtype = len(memory.anchor.y), memory.anchor.y.dtype

        def blank(rows: int) -> _Lu:
            factors = np.broadcast_to(traced(dtype.type(0)), (rows, rows))
            return _Lu(factors, np.zeros(rows, np.int32))

        real = blank(size)
        return MethodState(memory, _Matrices(real.factors, real, blank(2 * size), TRUE))

    def attempt(
        self, system: System, values: Sequence[Value], length: Value, state: MethodState
    ) -> Trial:
        *integrals, y = values
        memory, matrices, work = _prepared(system, length, *state)
        h = length.astype(y.dtype)
        newton = _iterated(system, y, length, memory, matrices)
        z = newton.rises

        def defect(theta: float) -> Value:
            """How far the cubic is from obeying the equation, between its nodes."""
            point = y + _times(_rise_at(theta), z) if theta else y
            return h * system.rates(point, theta)[-1] - _times(_slope_at(theta), z)

        # A stiff component follows a defect only weakly, which the real block accounts for. Such a
        # component is accurate at the nodes however long the step, so only a probe shows the rest.
        defects = [defect(theta) for theta in (0, _PROBE)[: 1 + system.is_interpolated]]
        estimates = matrices.real.solve(np.stack(defects))
        news, errors = [], []
        if integrals:
            stages = [system.rates(y + z[k], theta)[:-1] for k, theta in enumerate(_NODES)]
            firsts = system.rates(y + estimates[0], 0)[:-1]
            for old, first, *column in zip(integrals, firsts, *stages, strict=True):
                own = length.astype(old.dtype)
                news.append(old + own * combined(_MEAN, column))
                errors.append(own * (first - combined(_AT_START, column)) / _REAL_EIGENVALUE)
        errors.append(np.where(newton.has_converged, abs(estimates).max(axis=0), np.inf))
        # A quartic that also obeys the equation at the start has the same end, and one more order.
        gain = _REAL_EIGENVALUE * estimates[0]
        curve = (_times(_slope_at(0), z) + gain) / h, _times(_slope_at(1), z) / h, _BEND * gain
        counts = np.stack([3 * newton.iterations + len(defects), *work])
        outcome = _Outcome(memory, matrices, newton, length)
        return Trial([*news, y + z[2]], errors, curve, counts, outcome)

    def judged(self, trial: Trial, error: Value, is_cut: Value) -> tuple[Value, MethodState]:
        memory, matrices, newton, length = cast(_Outcome, trial.state)
        good, ratio = error <= 1, length / memory.length
        # Gustafsson's rule: where the error grows from step to step, expect it to go on growing.
        expected = np.maximum(memory.error, 1e-4) * np.clip(ratio, 0.2, 100) ** 8
        trend = np.maximum(error / expected, 1)
        factor = growth(error * np.where(good & (ratio > 0.2), trend, 1.0), 4)
        is_slow = (newton.iterations > 2) & (newton.rate > _SLOW_RATE)
        is_outdated = np.where(good, is_slow | is_cut, ~memory.is_current)
        stays = ~is_outdated & (factor >= 1) & (factor < _WORTH_FACTORING)
        # If Newton's method failed, try a new Jacobian first, and then a shorter step.
        retry = np.where(memory.is_current, 0.5, 1.0)
        factor = np.where(newton.has_converged, np.where(stays, 1.0, factor), retry)
        memory = memory._replace(
            is_current=memory.is_current & ~good,
            is_outdated=is_outdated,
            rises=np.where(good, newton.rises, memory.rises),
            length=np.where(good, length, memory.length),
            error=np.where(good, error, memory.error),
        )
        return factor, MethodState(memory, matrices)


def _times(weights: Array, rows: Value) -> Value:
    return cast(Value, weights.astype(rows.dtype) @ rows)


def _prepared(
    system: System, length: Value, memory: _Memory, old: _Matrices
) -> tuple[_Memory, _Matrices, list[Value]]:
    """The matrices for a step of this length, and the counts of Jacobians and factorisations."""
    renews = memory.is_outdated
    changes = renews | (abs(length / memory.factored - 1) > _SAME_LENGTH)
    pairs = zip(system.here, memory.anchor, strict=True)
    memory = memory._replace(
        anchor=OdePoint(*(np.where(renews, *pair) for pair in pairs)),
        is_current=renews | memory.is_current,
        factored=np.where(changes, length, memory.factored),
    )

    def jacobian() -> Value:
        # An infinite entry, as from a square root at 0, would keep its component from moving.
        found = system.jacobian(memory.anchor)
        return np.where(np.isfinite(found), found, 0.0)

    def factored() -> _Matrices:
        matrix = cond(renews | old.are_missing, jacobian, lambda: old.jacobian)
        scaled = memory.factored.astype(matrix.dtype) * matrix
        eye = traced(np.eye(len(matrix), dtype=matrix.dtype))
        (a, b), (c, d) = _BLOCKS[1:, 1:].tolist()
        halves = [a * eye - scaled, b * eye], [c * eye, d * eye - scaled]
        pair = np.concatenate([np.concatenate(half, axis=1) for half in halves])
        return _Matrices(matrix, _Lu.of(_REAL_EIGENVALUE * eye - scaled), _Lu.of(pair), FALSE)

    matrices = cond(changes | old.are_missing, factored, lambda: old)
    return memory, matrices, [renews.astype(np.int64), 2 * changes.astype(np.int64)]


def _extrapolated(memory: _Memory, length: Value) -> Value:
    """A guess at Z from the last step's cubic, or zeros if that step was much shorter."""
    ratio = length / memory.length
    ratio = np.where((ratio > 0) & (ratio < 12), ratio, 0.0).astype(memory.rises.dtype)
    theta = 1 + ratio * np.array(_NODES, ratio.dtype)[:, None]
    first, second, third = _times(_TO_POWERS, memory.rises)
    return (theta - 1) * (first + (theta + 1) * second + (theta * theta + theta + 1) * third)


def _iterated(
    system: System, y: Value, length: Value, memory: _Memory, matrices: _Matrices
) -> _Newton:
    h, guess = length.astype(y.dtype), _extrapolated(memory, length)
    eps = float(np.finfo(y.dtype).eps)
    rtol = np.where(system.rtol > 0, system.rtol, 1e-6).min().astype(float)
    # The method is far more accurate than its estimate at fine tolerances, so Z must be too.
    goal = np.minimum(np.maximum(np.sqrt(rtol), 10 * eps / rtol), _COARSEST_GOAL)

    def improved(last: _Newton) -> _Newton:
        z, count = last.rises, last.iterations + 1
        slopes = np.stack([system.rates(y + z[k], theta)[-1] for k, theta in enumerate(_NODES)])
        residual = _times(_TO_BASIS, h * slopes - _times(_DERIVATIVE, z))
        pair = matrices.pair.solve(residual[1:].reshape(1, -1)).reshape(2, -1)
        change = _times(_BASIS, np.concatenate([matrices.real.solve(residual[:1]), pair]))
        z = z + change
        magnitude = np.maximum(abs(y), abs(y + z[2]))
        allowed = system.allowed(magnitude)
        scaled = (change / allowed).astype(float)
        size = np.sqrt((scaled * scaled).mean())
        rate = size / last.size  # NaN at first, so that neither test of it holds.
        left = size * rate / np.maximum(1 - rate, eps)
        # Corrections that are only rounding have no rate.
        is_felt = ~(abs(change) <= 16 * eps * magnitude + 1e-9 * allowed)
        # Where the Jacobian is much too stiff, a component creeps by the same tiny correction
        # each time, which the progress of the others would hide.
        creeps = (is_felt & (abs(change - last.change) < 0.01 * abs(change))).any()
        # Rounding in the slope, times a long step, may keep the goal out of reach.
        is_near = memory.is_current & (size < _COARSEST_GOAL)
        stalls = is_near & ((rate > 0.5) | (count == _MOST_ITERATIONS))
        has_converged = ((((rate < 1) & (left < goal)) | stalls) & ~creeps) | ~is_felt.any()
        at_best = left * np.minimum(rate, 1) ** (_MOST_ITERATIONS - count)
        is_hopeless = ~np.isfinite(size) | (~is_near & ((rate >= 1) | (at_best > goal)))
        goes_on = ~has_converged & ~is_hopeless & (count < _MOST_ITERATIONS)
        return _Newton(goes_on, has_converged, count, z, change, size, rate)

    unknown: Any = np.float64(np.nan)
    start = _Newton(TRUE, FALSE, ZERO, guess, np.zeros_like(guess), unknown, unknown)
    return while_loop(lambda state: state.goes_on, improved, start)


RADAU = Radau()
