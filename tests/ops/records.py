"""One record of sample calls for each function. Every file in samples/ adds its family's.

    record(np.sum, call(real(2, 3), axis=0), call(real()), complex=True, varied=over_axes())
    record(np.concatenate, call([real(2), real(3)]), complex=True)
    record("__getitem__", call(real(4), ints(2, high=4)), run=operator.getitem)
    record(np.argmax, call(real(5)), gradient=False)

`real`, `ints` and `bools` stand for arrays, anywhere in the arguments. The tests draw them afresh
in each dtype and pass them as Tensors. All other arguments are passed as they are.
"""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as shapes

from parallel_ad import trees


class Input:
    """No dataclass, since it must be a leaf. A dtype of None follows the test."""

    def __init__(self, shape, low, high, dtype=None, then=None, stays_real=False):
        self.shape, self.low, self.high = shape, low, high
        self.dtype, self.then, self.stays_real = dtype, then, stays_real

    def with_shape(self, shape):
        return Input(**vars(self) | {"shape": shape})

    def __repr__(self):
        return f"<array of shape {self.shape}>"

    def draw(self, rng, dtype):
        if self.dtype is not None:
            return np.asarray(rng.integers(self.low, self.high, self.shape), self.dtype)
        dtype = np.finfo(dtype).dtype if self.stays_real else np.dtype(dtype)
        values = rng.uniform(self.low, self.high, self.shape)
        if dtype.kind == "c":
            values = values + 1j * rng.uniform(-1, 1, self.shape)
        return np.array(self.then(values) if self.then else values, dtype)


def real(*shape, low=-2.0, high=2.0, then=None, stays_real=False):
    """Uniform values, passed through `then`. Complex tests add an imaginary part first."""
    return Input(shape, low, high, None, then, stays_real)


def positive(*shape, **options):
    return real(*shape, low=0.3, high=2.5, **options)


def ints(*shape, low=0, high):
    return Input(shape, low, high, np.intp)


def bools(*shape):
    return Input(shape, 0, 2, np.bool)


class call:
    """The arguments of one sample."""

    def __init__(self, /, *args, **options):
        self.arguments = args, options
        self.leaves, self.structure = trees.flatten(self.arguments)
        self.inputs = [leaf for leaf in self.leaves if isinstance(leaf, Input)]

    def draw(self, dtype, seed=0):
        rng = np.random.default_rng(seed)
        return [spec.draw(rng, dtype) for spec in self.inputs]

    def bind(self, function):
        """`function` as a function of the drawn arrays alone."""

        def bound(*arrays):
            remaining = iter(arrays)
            leaves = (next(remaining) if isinstance(x, Input) else x for x in self.leaves)
            args, options = trees.unflatten(self.structure, leaves)
            return function(*args, **options)

        return bound

    def __repr__(self):
        return f"call{self.arguments}"


@dataclass
class Record:
    key: object
    calls: tuple[call, ...]
    run: Callable
    reference: Callable
    complex: bool
    gradient: bool
    jit: bool
    keeps_dtype: bool
    varied: st.SearchStrategy | None
    alias_of: object

    @property
    def name(self):
        if isinstance(self.key, str):
            return self.key
        module = getattr(self.key, "__module__", None)
        if isinstance(self.key, np.ufunc):
            module = (
                "numpy" if getattr(np, self.key.__name__, None) is self.key else "scipy.special"
            )
        return f"{module}.{self.key.__name__}"


_records: dict[object, Record] = {}


def record(
    key,
    *calls,
    run=None,
    reference=None,
    then=None,
    complex=False,
    gradient=True,
    jit=True,
    keeps_dtype=True,
    varied=None,
    aliases=(),
):
    """Describe the function that the registry knows as `key`, or one of the library's own.

    run: what to call, if not `key`.
    reference: what gives the right value on ndarrays, if not `run`.
    then: applied to both results, to remove what is arbitrary, such as an eigenvector's sign.
    complex: whether it takes complex input.
    gradient: False if the result is not floating-point, or its gradient is always zero.
    jit: False if the result's shape or type depends on values, so that `jit` may not replay it.
    keeps_dtype: False if the reference's dtype is not ours, as where it widens float32.
    varied: a Hypothesis strategy of further calls.
    aliases: other keys for the same function, which the table of functions counts once.
    """
    assert calls, f"{key} has no samples"
    for name in dict.fromkeys((key, *aliases)):
        assert name not in _records, f"{name} has two records"
        is_alias = name is not key
        _records[name] = Record(
            name,
            calls[:1] if is_alias else calls,
            _followed_by(run or name, then),
            _followed_by(reference or run or name, then),
            complex,
            gradient,
            jit,
            keeps_dtype,
            None if is_alias else varied,
            key if is_alias else None,
        )


def _followed_by(function, then):
    return function if then is None else lambda *args, **options: then(function(*args, **options))


@cache
def all_records():
    for family in pkgutil.iter_modules([str(Path(__file__).parent / "samples")]):
        importlib.import_module(f"ops.samples.{family.name}")
    return _records


def broadcasting(*inputs, **options):
    """Calls whose inputs have any shapes that broadcast together, empty ones included."""
    drawn = shapes.mutually_broadcastable_shapes(
        num_shapes=len(inputs), max_dims=3, min_side=0, max_side=3
    )

    def with_shapes(found):
        pairs = zip(inputs, found.input_shapes, strict=True)
        return call(*(spec.with_shape(shape) for spec, shape in pairs), **options)

    return drawn.map(with_shapes)


@st.composite
def over_axes(draw, spec=None, *, tuples=True, none=True, keepdims=True, min_side=1, **options):
    """Calls on one input of any shape, with any `axis` of the kinds allowed."""
    shape = draw(shapes.array_shapes(min_dims=1, max_dims=3, min_side=min_side, max_side=4))
    axes = [st.integers(-len(shape), len(shape) - 1)]
    axes += [shapes.valid_tuple_axes(len(shape), min_size=1)] * tuples + [st.none()] * none
    if keepdims:
        options["keepdims"] = draw(st.booleans())
    return call((spec or real()).with_shape(shape), axis=draw(st.one_of(axes)), **options)
