"""Lets a solver that works on one vector take dicts, lists and tuples of arrays."""

import itertools
import math

import numpy as np

from parallel_ad import trees
from parallel_ad.core.tensor import Value
from parallel_ad.ir.numbers import is_number
from parallel_ad.ops.joining import as_value
from parallel_ad.solvers.typed import abs
from parallel_ad.transforms.containers import ArrayTree, traced
from parallel_ad.transforms.implicit import Map
from parallel_ad.transforms.scan import scan
from parallel_ad.transforms.signatures import Function
from parallel_ad.trees import Tree


def _as_nested(tree: Tree) -> Tree:
    """A list of numbers is one array, as in SciPy."""
    is_list = tree.__class__ in (list, tuple)
    flat = is_list and not any(map(trees.is_container, tree))
    return as_value(tree) if flat and all(x is not None and not np.ndim(x) for x in tree) else tree


def _refuse_integer_attributes(tree: Tree, what: str) -> None:
    """In `State(x=1, steps=0)` an int may be meant as an unknown, or as no such thing."""
    leaves, structure = trees.flatten(tree)
    for k, inexact in enumerate(trees.inexact(leaves, structure)):
        if inexact is not leaves[k]:
            raise TypeError(
                f"{what}{trees.paths(structure)[k]} holds integers or booleans, which cannot vary "
                "smoothly. Make it a float if it is an unknown, and otherwise declare it with "
                '`field(metadata={"static": True})`.'
            )


class VectorLayout:
    """Where each array of a container lies in one vector."""

    def __init__(self, tree: Tree, what: str) -> None:
        self._nest = ArrayTree(tree := _as_nested(tree), what)
        self._is_array = not trees.is_container(tree)
        _refuse_integer_attributes(tree, what)
        self.shapes = [np.shape(x) for x in self._nest.arrays]
        self._ends = [0, *itertools.accumulate(map(math.prod, self.shapes))]
        if not self._ends[-1]:
            raise ValueError(f"{what} holds no numbers.")
        dtypes = [None if is_number(x) else x.dtype for x in self._nest.arrays]
        inexact = [dtype for dtype in dtypes if dtype is not None and dtype.kind in "fc"]
        weak = [1j for x in self._nest.arrays if np.iscomplexobj(x)]
        self.dtype = np.result_type(*inexact or [np.dtype(float)], *weak, np.float32)
        #: The container that it was made from, as a vector.
        self.start = self.vector(tree, what)

    def vector(self, tree: Tree, what: str, broadcast: bool = False) -> Value:
        parts = [as_value(tree)] if self._is_array else self._nest.arrays_in(tree, what)
        pieces = []
        for position, (part, shape) in enumerate(zip(parts, self.shapes, strict=True)):
            part = traced(as_value(part))
            if broadcast or part.size == math.prod(shape) == 1:
                part = np.broadcast_to(part.reshape(()) if part.size == 1 else part, shape)
            if part.shape != shape or not np.can_cast(part.dtype, self.dtype, "same_kind"):
                raise ValueError(
                    f"{what}{self._nest.path(position)} must be {self.dtype}{list(shape)}, like "
                    f"the starting value, not {part.dtype}{list(part.shape)}."
                )
            pieces.append(part.astype(self.dtype, copy=False).reshape(-1))
        if len(pieces) > 1:
            return np.concatenate(pieces)
        # A user's function may return a buffer that its next call fills again.
        return pieces[0].copy() if type(pieces[0]) is np.ndarray else pieces[0]

    def nested(self, vectors: Value) -> Tree:
        """The inverse of `vector`. Any leading axes stay in front of each array's own."""
        if len(self.shapes) == 1:
            parts = [vectors]
        else:
            parts = [vectors[..., start:stop] for start, stop in itertools.pairwise(self._ends)]
        pairs = zip(parts, self.shapes, strict=True)
        return self._nest.of(x.reshape(vectors.shape[:-1] + shape) for x, shape in pairs)


def real_layout(x0: Tree, caller: str) -> VectorLayout:
    if (layout := VectorLayout(x0, f"{caller}: the start")).dtype.kind == "c":
        raise TypeError(f"{caller} needs real unknowns: give real and imaginary parts.")
    return layout


def like_start(x0: Tree) -> Tree:
    """What the user's function gets at the start."""
    layout = VectorLayout(x0, "The start")
    return layout.nested(layout.start.copy())


def on_vectors(function: Function, layout: VectorLayout, caller: str) -> Map:
    return lambda x: layout.vector(function(layout.nested(x.copy())), f"{caller}: the result")


def largest_response(function: Map, x: Value) -> Value:
    """The largest magnitude of each result, over a few pseudo-random weightings of `x`.

    For a matrix's product, that is about `abs(matrix) @ abs(x)`: the size of the terms.
    """
    places = np.arange(1, x.size + 1).reshape(x.shape)
    real = np.finfo(x.dtype).dtype

    def larger(largest: Value, pace: Value) -> tuple[Value, None]:
        # Weights from -1 to 1, in no pattern that the terms of a stencil would cancel.
        weights = (2 * (places * places % 65521 * pace % 1) - 1).astype(real)
        return np.fmax(largest, abs(function(x * weights))), None

    return scan(larger, np.zeros(x.shape, real), np.sqrt([2.0, 3.0, 5.0, 7.0]))[0]


def joined(tree: Tree) -> Value:
    """All the numbers of a container, or the one array that it is."""
    if not trees.is_container(tree):
        return as_value(tree)
    return np.concatenate([as_value(x).reshape(-1) for x in trees.flatten(tree)[0]])


def as_arguments(args: object) -> tuple[object, ...]:
    """As in SciPy, anything but a tuple is a single argument."""
    return args if isinstance(args, tuple) else (args,)


def squared(x: Value) -> Value:
    return (x * x.conj()).real if x.dtype.kind == "c" else x * x
