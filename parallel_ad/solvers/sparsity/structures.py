"""Keeps the patterns and colourings that a function has had, and knows when one still holds."""

import hashlib
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from parallel_ad.compiler.following.keys import key_of
from parallel_ad.ir.graph import NUMERIC, Graph, Literal, Step, Var
from parallel_ad.ops import patterns
from parallel_ad.ops.patterns import Pattern
from parallel_ad.solvers.sparsity.colouring import Colouring, colouring_of
from parallel_ad.solvers.sparsity.dependence import pattern_of
from parallel_ad.solvers.sparsity.knowledge import Fact, Knowledge, Lazy, given

_MOST_KEPT = 8
# A plan knows a pattern by its identity, and a compiled function may make its Jacobian anew.
_patterns = WeakValueDictionary[Hashable, Pattern]()


class Structure(NamedTuple):
    pattern: Pattern
    colouring: Colouring
    #: Whether all products must be taken in reverse mode.
    only_reverse: bool


class _Found(NamedTuple):
    key: Hashable
    #: It keeps alive the objects whose ids are in the key.
    graph: Graph | None
    facts: Sequence[Fact]
    structure: Structure


class Structures:
    """It has no lock: threads that race only find a pattern twice."""

    def __init__(self, caller: str, is_symmetric: bool, pattern: Any) -> None:
        self._caller, self._is_symmetric, self._given = caller, is_symmetric, pattern
        self._found: tuple[_Found, ...] = ()

    def of(self, graph: Graph, inputs: Sequence[Lazy]) -> Structure:
        """For the derivative of the Graph's output in its last input."""
        # Forward mode differentiates each rule, which a user's may not allow.
        only_reverse = graph.calls_users or any(
            step.settings.get("has_user_code") for step in graph.all_steps()
        )
        if self._given is not None:
            return self._of_given((graph.outputs[0].size, graph.inputs[-1].size), only_reverse)
        graph, numbers = _with_numbers_as_inputs(graph)
        knowledge = Knowledge(graph, [*map(given, numbers), *inputs])
        key = key_of(Graph(graph.inputs, list(map(_by_contents, graph.steps)), graph.outputs))
        for found in self._found:
            if found.key == key and all(map(knowledge.holds, found.facts)):
                return found.structure
        structure = self._coloured(pattern_of(graph, knowledge), only_reverse)
        return self._keep(_Found(key, graph, knowledge.facts, structure))

    def _of_given(self, shape: tuple[int, int], only_reverse: bool) -> Structure:
        if self._given.shape != shape:
            raise ValueError(
                f"{self._caller}: the pattern has shape {self._given.shape}, but there are "
                f"{shape[0]} results and {shape[1]} unknowns."
            )
        for found in self._found:
            if found.key == only_reverse:
                return found.structure
        return self._keep(_Found(only_reverse, None, (), self._coloured(self._given, only_reverse)))

    def _keep(self, found: _Found) -> Structure:
        self._found = (found, *self._found)[:_MOST_KEPT]
        return found.structure

    def _coloured(self, matrix: Any, only_reverse: bool) -> Structure:
        matrix = (matrix + matrix.T if self._is_symmetric else matrix).tocsr(copy=True)
        matrix.sum_duplicates()
        pattern = patterns.pattern_of("csr", matrix.indices, matrix.indptr, matrix.shape)
        digest = hashlib.blake2b(np.stack([pattern.rows, pattern.columns]).tobytes()).digest()
        pattern = _patterns.setdefault((pattern.shape, digest), pattern)
        for old in (found.structure for found in self._found):
            if old.only_reverse == only_reverse and old.pattern is pattern:
                return old
        return Structure(
            pattern, colouring_of(pattern, self._is_symmetric, only_reverse), only_reverse
        )


def _with_numbers_as_inputs(graph: Graph) -> tuple[Graph, list[object]]:
    """So that a number which changes, such as the time, does not make it another Graph."""
    read = (x for step in graph.steps for x in step.inputs)
    literals = [x for x in read if isinstance(x, Literal) and isinstance(x.value, NUMERIC)]
    twins: dict[Var, Var] = {x: x.twin() for x in literals}
    steps = [step.reading(twins) for step in graph.steps]
    numbers = [x.value for x in dict.fromkeys(literals)]
    return Graph([*twins.values(), *graph.inputs], steps, graph.outputs), numbers


def _by_contents(step: Step) -> Step:
    """For a key: a sparse matrix that the function builds anew at each call is still the same."""
    if not isinstance(pattern := step.settings.get("pattern"), Pattern):
        return step
    return step._replace(settings=step.settings | {"pattern": (pattern.rows, pattern.columns)})
