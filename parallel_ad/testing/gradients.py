"""Checks a function's gradients against finite differences."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from parallel_ad import trees
from parallel_ad.arrays import Array
from parallel_ad.core.mode import no_grad
from parallel_ad.core.tensor import Tensor, Value, unwrap
from parallel_ad.transforms.reverse import vjp

# Takes the floating-point arguments, and gives the floating-point results.
FlatFunction = Callable[..., list[Value]]


def check_grads(
    f: Callable[..., Any],
    args: Sequence[Any],
    order: int = 2,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
) -> None:
    """Raise AssertionError unless the derivatives of `f(*args)`, up to `order`, are right.

    Arguments and results may be real or complex, and nested in dicts, lists and tuples. Each
    floating-point argument is moved in a random direction, and the rest are held fixed. Results
    that are not finite are left out. `f` must be repeatable, and smooth around `args`.

    Gradients are taken in the arguments' own precision, and differences in double precision if
    `f` keeps it. The tolerances default to what those precisions allow.
    """
    if not isinstance(args, tuple | list):
        raise TypeError("check_grads: args must be a tuple. For one argument, write `(x,)`.")
    if order < 1:
        raise ValueError(f"check_grads: order must be at least 1, not {order}.")
    leaves, structure = trees.flatten(tuple(args))
    varied = [k for k, leaf in enumerate(leaves) if _is_inexact(leaf)]
    if not varied:
        raise TypeError("check_grads needs an argument that is floating-point or complex.")

    def flat(*values: Value) -> list[Value]:
        replaced = dict(zip(varied, values, strict=True))
        result = f(*trees.unflatten(structure, (replaced.get(k, x) for k, x in enumerate(leaves))))
        if not (outputs := list(filter(_is_inexact, trees.flatten(result)[0]))):
            raise TypeError("check_grads: the function returned no floating-point result.")
        return outputs

    paths = list(_paths(structure, "args"))
    point = [np.array(unwrap(leaves[k])) for k in varied]
    check = _Check(point, [paths[k] for k in varied], np.random.default_rng(seed), rtol, atol)
    function: FlatFunction = flat
    with no_grad():
        for level in range(1, order + 1):
            function = check.gradient_of(function, level)


@dataclass
class _Check:
    point: list[Array]
    names: list[str]
    rng: np.random.Generator
    rtol: float | None
    atol: float | None
    eps: float = 0.0  # Of the coarsest dtype seen so far, in a gradient
    probe_eps: float = 0.0  # and in a result at the double-precision point.

    def gradient_of(self, function: FlatFunction, level: int) -> FlatFunction:
        """Check the gradient of a random weighting of the results, and return it as a function."""
        outputs, pullback = vjp(function, *self.point)
        if (
            level == 1
            and any(map(np.size, outputs))
            and not any(np.isfinite(y).any() for y in outputs)
        ):
            raise AssertionError("check_grads: no result is finite, so nothing can be checked.")
        weights = [self.weights_for(y) for y in outputs]
        gradients = pullback(weights)
        wide = [x.astype(np.result_type(x, np.float64)) for x in self.point]
        self.probe_eps = max(self.probe_eps, *map(_eps, function(*wide)))
        self.eps = max(self.eps, self.probe_eps, *map(_eps, [*self.point, *outputs]))
        for position, gradient in enumerate(gradients):
            if mismatch := self.compare(function, wide, position, weights, gradient):
                raise AssertionError(
                    f"check_grads: the derivative of order {level} in {self.names[position]} is "
                    f"wrong. {mismatch} If the rule is right, the function is random, or has a "
                    "kink near these arguments."
                )
        return lambda *values: list(vjp(function, *values)[1](weights))

    def weights_for(self, output: Array) -> Array:
        """Smaller for a large result, which would otherwise hide the errors of the others."""
        finite = np.isfinite(output)
        size = float(np.median(np.abs(output[finite]))) if finite.any() else 1.0
        return np.where(finite, self.random_like(output) / max(size, 1.0), 0)

    def compare(
        self,
        function: FlatFunction,
        wide: list[Array],
        position: int,
        weights: list[Array],
        gradient: Array,
    ) -> str | None:
        x = wide[position]
        if not np.isfinite(gradient).all():
            return f"The gradient is not finite: {gradient}."
        sizes = np.abs(x[np.isfinite(x) & (x != 0)])
        direction = self.random_like(x) * (np.median(sizes) if sizes.size else 1.0)
        terms = (np.conjugate(gradient) * direction).real
        claimed = terms.sum()
        rtol = 8 * self.eps**0.45 if self.rtol is None else self.rtol
        atol = self.eps**0.6 if self.atol is None else self.atol

        def weighted_at(step: float) -> Array:
            moved = np.asarray(x + step * direction)
            outputs = function(*wide[:position], moved, *wide[position + 1 :])
            parts = [
                (np.conjugate(w) * np.where(w == 0, 0, unwrap(y))).real.ravel()
                for w, y in zip(weights, outputs, strict=True)
            ]
            return np.concatenate(parts, dtype=np.float64)

        def estimate(step: float) -> tuple[float, float]:
            """The slope, and what rounding may have added to it."""
            above, below = weighted_at(step), weighted_at(-step)
            rounding = 2 * self.probe_eps * np.linalg.norm(above) / step
            return float((above - below).sum() / (2 * step)), float(rounding)

        # No one step suits every function: the smaller dodges curvature, the larger rounding.
        factors = (1, 0.03, 100) if self.probe_eps < 1e-10 else (1, 0.2, 5)
        steps = self.probe_eps ** (1 / 3) * np.array(factors)
        slopes = []
        for step in steps:
            slope, rounding = estimate(step)
            slopes.append(slope)
            allowed = rtol * np.linalg.norm(terms) + atol + rounding
            if np.isfinite(allowed) and abs(slope - claimed) <= allowed:
                break
        else:
            return _mismatch(claimed, slopes[0])
        if self.rtol is not None or self.atol is not None or _agree(slope, claimed):
            return None
        # The tolerances allow for noise, and may exceed a small slope. But steps of all sizes
        # do not agree on noise, and a gradient in double precision has little of its own.
        slopes += [estimate(step)[0] for step in steps[len(slopes) :]]
        if not (slope and all(_agree(slope, other) for other in slopes)):
            return None
        outputs, pullback = vjp(function, *wide)
        seeds = [w.astype(np.result_type(y)) for w, y in zip(weights, outputs, strict=True)]
        precise = (np.conjugate(pullback(seeds)[position]) * direction).real.sum()
        return None if _agree(slope, precise, 0.05) else _mismatch(precise, slope)

    def random_like(self, value: Value) -> Array:
        shape, dtype = np.shape(value), np.result_type(value)
        # Away from zero, so that no element goes unchecked.
        real, imag = self.rng.uniform(0.5, 1.5, (2, *shape)) * self.rng.choice([-1, 1], (2, *shape))
        return np.asarray(real + 1j * imag if dtype.kind == "c" else real, dtype)


def _agree(slope: float, other: float, share: float = 1e-3) -> bool:
    return abs(slope - other) <= share * abs(slope)


def _mismatch(claimed: float, slope: float) -> str:
    return (
        f"Along a random direction, the gradient gives a slope of {claimed:.8g}, and finite "
        f"differences give {slope:.8g}."
    )


def _is_inexact(leaf: Any) -> bool:
    numeric = isinstance(leaf, Tensor | np.ndarray | np.generic | float | complex)
    return numeric and np.result_type(unwrap(leaf)).kind in "fc"


def _eps(value: Value) -> float:
    return float(max(np.finfo(np.result_type(unwrap(value))).eps, np.finfo(np.float64).eps))


def _paths(structure: Any, prefix: str) -> Iterator[str]:
    if structure is None:
        yield prefix
        return
    _, keys, children = structure
    for key, child in zip(keys or range(len(children)), children, strict=True):
        yield from _paths(child, f"{prefix}[{key!r}]")
