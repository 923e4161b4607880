"""What a program should give, from plain NumPy and finite differences."""

import ast
import functools

import numpy as np
from fuzz.definitions import Unsettled
from fuzz.namespaces import PLAIN, WIDE, widened
from fuzz.program import defined

# How many more runs, with other rounding, may show that rounding decides a result.
_TRIALS = 10


class Wrong(AssertionError):
    """The library's result is not the right one."""


class WrongSlope(Wrong):
    """A derivative differs from the finite differences."""


class Oracle:
    def __init__(self, program):
        self._program, self._rng = program, np.random.default_rng(program.seed)
        self._plain = defined(_parsed(program), PLAIN)

    def results(self, values):
        return self._plain(*values)

    def rounded_otherwise(self, values):
        """The results if every operation were off by a few units in the last place."""
        tree = _Shaking().visit(_parsed(self._program))
        function = defined(ast.fix_missing_locations(tree), PLAIN | {"shaken": self._shaken_if_new})
        return function(*map(self.shaken, values))

    def check_conditioning(self, values):
        expected = self.results(values)
        for _ in range(_TRIALS):
            pairs = zip(self.rounded_otherwise(values), expected, strict=True)
            if any(distance(*map(np.asarray, pair)) > self._program.tolerance for pair in pairs):
                raise Unsettled("Rounding decides a result.")

    def shaken(self, x):
        if x.dtype.kind not in "fc":
            return x
        units = self._rng.integers(-4, 5, x.shape) * np.finfo(x.dtype).eps
        return np.asarray(x * (1 + units), x.dtype)

    def _shaken_if_new(self, x):
        # A view must stay one, since a write may follow.
        is_new = isinstance(x, np.generic) or (isinstance(x, np.ndarray) and x.base is None)
        return self.shaken(x)[()] if is_new and x.dtype.kind in "fc" else x

    def direction(self, values, varied):
        def draw(x):
            real, imaginary = self._rng.standard_normal((2, *x.shape))
            return np.asarray(real + 1j * imaginary if x.dtype.kind == "c" else real, x.dtype)

        return {k: draw(values[k]) for k in varied}

    def check_slope(self, found, size, values, *directions):
        """`found` is the loss's derivative along each direction in turn, a sum of this `size`."""
        function = defined(_parsed(self._program), WIDE)
        start = [x.astype(widened(x.dtype)) for x in values]

        def difference(point, remaining, h, ends=(1, -1)):
            if not remaining:
                return float(function(*point)[0])
            after, before = (
                difference(_moved(point, remaining[0], h * end), remaining[1:], h, ends)
                for end in ends
            )
            return (after - before) / (h * (ends[0] - ends[1]))

        steps = (1e-5, 1e-6, 1e-7) if len(directions) == 1 else (2e-4, 1e-3, 3e-5)
        share = max(10 * self._program.tolerance, 1e-6 if len(directions) == 1 else 1e-4)
        estimates = []
        for h in steps:
            estimates.append(difference(start, directions, h))
            if abs(estimates[-1] - found) <= share * (size + 0.1):
                return
        # On a kink, differences agree for all lengths of step, but not on both sides.
        estimates += [difference(start, directions, steps[0], ends) for ends in ((1, 0), (0, -1))]
        room = np.fmin(abs(estimates[0]) + 0.01, abs(estimates[0] - found))
        if not 4 * np.ptp(estimates) < room:
            raise Unsettled("Finite differences disagree among themselves.")
        raise WrongSlope(f"a derivative is {found}, but finite differences give {estimates[0]}")


def _parsed(program):
    """What is assigned is copied first. NumPy may read a vector that it has half overwritten."""
    tree = ast.parse(program.source)
    for node in ast.walk(tree):
        is_write = isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Subscript)
        if is_write and not isinstance(node.value, ast.Constant):
            node.value = ast.Call(ast.parse("np.copy", mode="eval").body, [node.value], [])
    return ast.fix_missing_locations(tree)


def _moved(point, direction, h):
    return [
        x + h * direction[k].astype(x.dtype) if k in direction else x for k, x in enumerate(point)
    ]


class _Shaking(ast.NodeTransformer):
    def shake(self, node):
        return ast.Call(ast.Name("shaken", ast.Load()), [self.generic_visit(node)], [])

    visit_BinOp = visit_Call = shake


def distance(found, expected):
    """The largest difference, as a share of the largest value. Integers must be equal."""
    if expected.dtype.kind in "biu":
        return 0.0 if np.array_equal(found, expected) else np.inf
    finite = np.isfinite(expected)
    if expected.dtype.kind == "c":  # Which part is NaN depends on the formula.
        if not np.array_equal(np.isfinite(found), finite):
            return np.inf
    elif not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
        return np.inf
    found, expected = (x[finite].astype(widened(x.dtype)) for x in (found, expected))
    gap = abs(found - expected).max(initial=0) / (1 + abs(expected).max(initial=0))
    return np.inf if np.isnan(gap) else gap


def compare(what, found, expected, tolerance, again):
    """`again` gives what is expected with other rounding, and is called only on a difference."""
    if len(found) != len(expected):
        raise Wrong(f"{what} gives {len(found)} results, not {len(expected)}")
    others = functools.cache(lambda trial: again())
    for k, (ours, theirs) in enumerate(zip(found, map(np.asarray, expected), strict=True)):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            layouts = [f"{x.dtype}{list(x.shape)}" for x in (ours, theirs)]
            raise Wrong(
                f"{what} has another shape or dtype: result {k} is {', not '.join(layouts)}"
            )
        if (gap := distance(ours, theirs)) <= tolerance:
            continue
        for trial in range(_TRIALS):
            other = np.asarray(others(trial)[k])
            if other.shape != theirs.shape or 10 * distance(other, theirs) >= min(gap, 1):
                raise Unsettled("Rounding decides a result.")
        raise Wrong(f"{what} gives other values: result {k} is off by {gap:.2g} of its size")
