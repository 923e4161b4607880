"""What a loop hands from each step to the next, which must keep its nesting, shapes and dtypes."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from parallel_ad.core.mode import current_mode
from parallel_ad.core.tensor import Value, alias, outline, settled, wrap
from parallel_ad.errors import NumberError
from parallel_ad.ir.bodies import RecordedBody, record
from parallel_ad.ir.graph import Var
from parallel_ad.ir.integers import without_checks_of_counts
from parallel_ad.ir.numbers import is_number
from parallel_ad.stand_ins.traced_arrays import as_tensor, is_plain
from parallel_ad.stand_ins.work_arrays import WorkArray
from parallel_ad.transforms.containers import (
    ArrayTree,
    as_given,
    converted,
    describe,
    own,
    takes_dtype,
    traced,
)
from parallel_ad.trees import Tree


class Carry:
    def __init__(self, init: Tree, caller: str) -> None:
        self.caller = caller
        self.nest = ArrayTree(init, f"{caller}: the carry")

    @cached_property
    def values(self) -> list[Value]:
        """What a traced loop starts with."""
        values = [traced(x) for x in self.nest.arrays]
        pairs = zip(values, _as_tensors(values), strict=True)
        return [as_tensor(x) if flag else x for x, flag in pairs]

    def own_copies(self) -> list[Value]:
        """What an eager loop starts with. Its body may assign to them, as a traced one may."""
        values = [own(x if isinstance(x, WorkArray) else settled(x)) for x in self.nest.arrays]
        pairs = zip(values, _as_tensors(values), strict=True)
        return [
            wrap(settled(x), None) if flag and isinstance(x, np.ndarray) else x for x, flag in pairs
        ]

    def checked(self, old: Sequence[Value], result: Tree) -> list[Value]:
        """The arrays of what the body returned, checked against those that it was given."""
        new = self.nest.arrays_in(result, f"{self.caller}: the carry that the body returned")
        for position, (before, after) in enumerate(zip(old, new, strict=True)):
            if is_number(after) and (
                not takes_dtype(before, after) if is_number(before) else takes_dtype(after, before)
            ):
                new[position] = converted(after, before)
            elif _layout(before) != _layout(after) and not takes_dtype(before, after):
                change = "shape" if np.shape(before) != np.shape(after) else "dtype"
                raise TypeError(
                    f"{self.caller}: the carry{self.nest.path(position)} changes its {change}: "
                    f"the body was given {describe(before)} and returned {describe(after)}. "
                    f"Start it with the {change} that it will have, or convert what is returned."
                )
        return new

    def after_eager_step(self, old: Sequence[Value], result: Tree) -> list[Value]:
        """`checked`, with copies: as when traced, assigning to one changes no other array."""
        pairs = zip(old, self.checked(old, result), strict=True)
        return [alias(new) if new is before else own(new) for before, new in pairs]

    def record(
        self, body: Callable[..., tuple[Tree, Tree]], others: Sequence[Value | Var]
    ) -> RecordedBody:
        """Record `carry, more = body(carry, *others)`. The result is the new values and `more`.

        If the body changes the dtype of a Python number, it is recorded again with that dtype.
        """
        count = len(self.values)

        def flat(*values: Value) -> tuple[list[Value], Tree]:
            given = [x if is_number(x) else alias(x) for x in values[:count]]
            result, more = body(self.nest.of(given), *values[count:])
            return self.checked(values[:count], result), more

        while True:
            recording = record(flat, [*self.values, *others], self.caller)
            firsts = list(map(self._first, self.values, recording.result[0]))
            if all(a is b for a, b in zip(firsts, self.values, strict=True)):
                break
            self.values = firsts
        graph = recording.graph
        olds = graph.inputs[len(recording.captured) :]
        carries = zip(self.values, olds, graph.outputs, strict=False)
        return recording._replace(graph=without_checks_of_counts(graph, carries))

    def _first(self, first: Value, like: Value) -> Value:
        """A starting value, converted if it is a Python number that the body makes `like`."""
        if not is_number(first) or (is_number(like) and _layout(first) == _layout(like)):
            return first
        try:
            return converted(first, like)
        except OverflowError:
            raise NumberError(
                f"{self.caller}: the carry starts from the Python int {first}, which does not fit "
                f"the {describe(like)} that the body makes of it. Return a wider dtype."
            ) from None

    def final(self, values: Sequence[Value]) -> Tree:
        return self.nest.of(map(as_given, values, self.values))


def _as_tensors(values: Sequence[Value]) -> list[bool]:
    """Which values the body gets as Tensors, so that it can assign Tensors to their elements."""
    tensors = current_mode().in_transform or not all(map(is_plain, values))
    return [tensors and not is_number(x) and x.dtype.kind in "fc" for x in values]


def _layout(value: Value) -> tuple[object, object]:
    array = np.asarray(outline(value))
    return array.shape, array.dtype
