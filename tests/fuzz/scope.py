"""A function that is being written. Each line runs in NumPy at once, so shapes are always known."""

import itertools
import math
import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
from fuzz.namespaces import DTYPES, PLAIN
from fuzz.program import Input

NAME = re.compile(r"\b[avi]\d+\b")
_LARGEST_VALUE = 1e3
# Even a program of small arrays may have such weights.
_LARGE_MATRIX = 257**2


class Rejected(Exception):
    """What was tried does not fit the values at hand, and something else is tried instead."""


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype

    def __str__(self):
        return self.name

    @property
    def ndim(self):
        return len(self.shape)

    @property
    def size(self):
        return math.prod(self.shape)


def is_real(x):
    return x.dtype.kind == "f" and x.dtype.itemsize > 2


def is_inexact(x):
    return x.dtype.kind in "fc"


def broadcasts(shape, to):
    pairs = zip(shape[::-1], to[::-1], strict=False)
    return len(shape) <= len(to) and all(a in (1, b) for a, b in pairs)


class Draft:
    """What all the scopes of one program share."""

    def __init__(self, rng, lengths, dtypes, makers, *, mode, finite):
        self.rng, self.lengths, self.dtypes, self.makers = rng, lengths, dtypes, makers
        self.mode, self.finite = mode, finite
        #: How many more statements it may get before it opens no more functions.
        self.room = mode.statements
        self.most_elements = max(2000, 3 * math.prod(sorted(lengths)[-2:]))
        #: Names are unique, so one namespace holds the example values of all scopes.
        self.values = dict(PLAIN)
        self.inputs, self.numbers = {}, itertools.count()
        self.tolerance = 1e-9

    def note_precision(self, dtype):
        if dtype.kind in "fc":
            tolerance = {16: 2e-2, 32: 1e-4, 64: 0}[np.finfo(dtype).bits]
            self.tolerance = max(self.tolerance, tolerance)


class Scope:
    def __init__(self, draft, outer=None, repeats=1):
        self.draft, self.rng, self.lines = draft, draft.rng, []
        self.variables = list(outer.variables) if outer else []
        #: The names of the Python ints in scope, none of which is negative.
        self.counters = list(outer.counters) if outer else []
        self.depth = outer.depth + 1 if outer else 0
        #: How often one run of the program runs this scope.
        self.repeats = repeats * (outer.repeats if outer else 1)
        self._inherited = len(self.variables)

    def choice(self, *options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return self.rng.random() < probability

    def below(self, stop, start=0):
        if stop <= start:
            raise Rejected
        return int(self.rng.integers(start, stop))

    def axis(self, x):
        return self.below(x.ndim)

    def length(self):
        return self.choice(*self.draft.lengths)

    def name(self, letter):
        return f"{letter}{next(self.draft.numbers)}"

    def pick(self, suits=lambda x: True):
        """A Variable in scope, most likely a recent one."""
        if not (found := [x for x in self.variables if suits(x)]):
            raise Rejected
        return found[~(int(self.rng.geometric(0.55) - 1) % len(found))]

    def real(self, least_ndim=0):
        return self.pick(lambda x: is_real(x) and x.ndim >= least_ndim and x.size)

    def partner(self, shape, dtype=None):
        """One that broadcasts to `shape`. If none is in scope, it is a new input."""

        def suits(x):
            return broadcasts(x.shape, shape) and (dtype is None or x.dtype == dtype)

        if any(map(suits, self.variables)) and self.chance(0.8):
            return self.pick(suits)
        kept = [1 if self.chance(0.2) else n for n in shape][self.choice(0, 0, 0, 1) :]
        return self.input(kept, dtype)

    def input(self, shape, dtype=None, scale=1.0, draw=None, role=None):
        dtype = self.choice(*self.draft.dtypes) if dtype is None else np.dtype(dtype)
        if math.prod(shape) > max(8 * self.draft.most_elements, _LARGE_MATRIX):
            raise Rejected
        draw = draw or (lambda: self._drawn(tuple(shape), dtype, scale))
        layout = self.choice(*[np.array] * 6, _in_fortran_order, _backwards)
        role = role or self.choice(*["argument"] * 8, "closed over")
        role = "argument" if not self.draft.inputs or dtype.kind != "f" else role
        value = layout(np.asarray(draw(), dtype))
        decoy = layout(np.asarray(draw(), dtype)) if role == "argument" else value
        self.draft.inputs[name := self.name("a")] = Input(value, decoy, role)
        self.draft.values[name] = value
        self.draft.note_precision(dtype)
        return Variable(name, value.shape, dtype)

    def weights(self, *shape, dtype):
        frozen = self.chance(0.03 if self.draft.mode.differentiates else 0.3)
        return self.input(shape, dtype, max(shape[0], 1) ** -0.5, role="frozen" * frozen)

    def indices(self, shape, length, negative=True):
        low, dtype = -length * negative, self.choice("int64", "int64", "int32")
        return self.input(shape, dtype, draw=lambda: self.rng.integers(low, length, shape))

    def _drawn(self, shape, dtype, scale):
        rng = self.rng
        if dtype.kind == "b":
            return rng.random(shape) < 0.5
        if dtype.kind in "iu":
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            low, high = (low, high) if self.chance(0.3) else (max(low, -9), 9)
            return rng.integers(low, high, shape, dtype, endpoint=True)
        values = scale * rng.standard_normal(shape)
        if dtype.kind == "c":
            return values + 1j * scale * rng.standard_normal(shape)
        if self.draft.finite or self.chance(0.5):
            return values
        odd = rng.choice([np.nan, np.inf, -np.inf], shape)
        return np.where(rng.random(shape) < 1 / (3 + values.size / 3), odd, values)

    def run(self, *lines):
        try:
            with np.errstate(all="ignore"):
                exec("\n".join(lines), self.draft.values)
        except (ArithmeticError, ValueError, TypeError, IndexError) as error:
            raise Rejected from error
        self.lines += lines

    def value(self, expression):
        try:
            with np.errstate(all="ignore"):
                return eval(expression, self.draft.values)
        except (ArithmeticError, ValueError, TypeError, IndexError) as error:
            raise Rejected from error

    def let(self, expression):
        self.run(f"{(name := self.name('v'))} = {expression}")
        return self.bound(name)

    def unpack(self, counts, expression):
        """Bind a sequence of this many values, or a sequence of such sequences."""
        groups = [[self.name("v") for _ in range(n)] for n in np.atleast_1d(counts)]
        targets = list(map(listed, groups))
        self.run(f"{', '.join(targets)} = {expression}")
        return [self.bound(name) for group in groups for name in group]

    def parameter(self, example):
        self.draft.values[name := self.name("v")] = np.copy(example)[()]
        return self.bound(name)

    def counter(self, example):
        self.draft.values[name := self.name("i")] = example
        self.counters.append(name)
        return name

    def bound(self, name):
        """Bring into scope a name that has its value, if that is of a size to go on with."""
        value = np.asarray(self.draft.values[name])
        if value.size > self.draft.most_elements or value.dtype.name not in DTYPES:
            raise Rejected
        if is_inexact(value):
            finite = np.isfinite(value)
            if (self.draft.finite and not finite.all()) or (
                abs(value[finite]) > _LARGEST_VALUE
            ).any():
                raise Rejected
        self.draft.note_precision(value.dtype)
        self.variables.append(made := Variable(name, value.shape, value.dtype))
        return made

    def grow(self, count, makers=None):
        """Add this many statements, by default of the kinds that the program draws on."""
        makers, weights = zip(*(makers or self.draft.makers).items(), strict=True)
        for _ in range(8 * count):
            before = len(self.lines), len(self.variables), self.draft.tolerance
            try:
                makers[self.rng.choice(len(makers), p=np.divide(weights, sum(weights)))](self)
            except Rejected:
                del self.lines[before[0] :], self.variables[before[1] :]
                self.draft.tolerance = before[2]
            else:
                self.draft.room -= 1
                if not (count := count - 1):
                    return

    def unused(self):
        """Its own Variables that no line reads, the latest first."""
        mentions = Counter(NAME.findall("\n".join(self.lines)))
        own = self.variables[self._inherited :][::-1]
        return [x for x in own if mentions[x.name] < 2 and x.name[0] == "v"]

    def cast(self, x, dtype):
        """An expression for `x` in `dtype`, whose value C leaves to no compiler."""
        if x.dtype == dtype:
            return x.name
        text = f"{x}.real" if x.dtype.kind == "c" and dtype.kind != "c" else x.name
        if is_inexact(x) and dtype.kind in "biu":
            text = f"({text} > 0.1)" if dtype.kind == "b" else f"np.fmin(abs({text}) * 9, 99.5)"
        elif x.dtype.kind in "iu" and dtype.kind in "fc":
            text = f"({text} % 7)"
        return f"{text}.astype({dtype})"

    def fitted(self, x, shape, dtype):
        """An expression of this shape and dtype that depends on `x`."""
        text, size = self.cast(x, np.dtype(dtype)), math.prod(shape)
        if x.shape == shape:
            return text
        if x.size == size:
            return f"{text}.reshape({shape})"
        if broadcasts(x.shape, shape):
            return f"np.broadcast_to({text}, {shape})"
        if x.size > size and self.chance(0.5):
            return f"{text}.reshape(-1)[{x.size - size}:].reshape({shape})"
        if not x.size:
            return f"np.zeros_like({text}, shape={shape})"
        return f"{text}.reshape(-1)[np.arange({size}).reshape({shape}) * 3 % {x.size}]"

    def define(self, parameters, inner, results):
        """Add a function whose body is the scope `inner`, and return its name."""
        lines = [*inner.lines, f"return {results}"]
        self.run(f"def {(name := self.name('f'))}({parameters}):", *[f"    {x}" for x in lines])
        return name


def listed(items):
    return f"({', '.join(map(str, items))}{',' * (len(items) == 1)})"


def _in_fortran_order(array):
    return array.copy("F")


def _backwards(array):
    return np.flip(np.flip(array).copy()) if array.ndim else array
