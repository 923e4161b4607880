"""checkpoint: drop a function's intermediate results, and compute them again in backward.

What runs again is the list of operations that the function applied, not the Python function. So
the second run has the same weights, random draws and branches, and repeats no side effect.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from parallel_ad.arrays import Array, Value, conjugated
from parallel_ad.graph import trees
from parallel_ad.graph.mode import Watcher, changed_mode, current_mode
from parallel_ad.graph.node import Node
from parallel_ad.graph.operation import Builtin, Operation, run
from parallel_ad.graph.saved import COPY_LIMIT_BYTES, fingerprint
from parallel_ad.graph.tensor import Tensor, alias, unwrap
from parallel_ad.transforms.reverse import Function
from parallel_ad.transforms.tape import Tape

T = TypeVar("T")


def checkpoint(function: Function) -> Function:
    """Make a function with the same results and gradients that keeps only its inputs for backward.

    Parameters and other Tensors that `function` closes over count as inputs.
    """

    @functools.wraps(function, updated=())
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        mode = current_mode()
        if not mode.recording or mode.tracer is not None:
            return function(*args, **kwargs)
        recorder = _Recorder(mode.watcher)
        with changed_mode(watcher=recorder):
            result = function(*args, **kwargs)
        leaves, structure = trees.flatten(result)
        made = {id(y): y for y in leaves if recorder.made_with_graph(y)}
        if not made:
            return result
        program, inputs, fingerprints = recorder.program_for(list(made.values()))
        arrays = [y._data for y in made.values()]
        outputs = Recompute.apply(*inputs, program=program, known=arrays, watched=fingerprints)
        replaced = dict(zip(made, outputs, strict=True))
        return trees.unflatten(structure, (replaced.get(id(y), y) for y in leaves))

    return checkpointed


class _Place:
    """Stands for a value in a recorded program."""

    __slots__ = ()


class _Step(NamedTuple):
    blank: Operation  # As it was before its forward ran.
    inputs: list[Any]  # Places, and constants.
    outputs: list[_Place]


class _Program(NamedTuple):
    inputs: list[_Place]
    steps: list[_Step]
    outputs: list[_Place]

    def __call__(self, *arguments: Value) -> list[Value]:
        values, mode = dict(zip(self.inputs, arguments, strict=True)), current_mode()
        for blank, inputs, outputs in self.steps:
            operands = [values[x] if type(x) is _Place else x for x in inputs]
            result = run(copy.copy(blank), operands, mode)
            values.update(zip(outputs, _each(result), strict=True))
        return [values[place] for place in self.outputs]


def _each(result: Value) -> tuple[Value, ...]:
    return result if isinstance(result, tuple) else (result,)


def _identity(tensor: Tensor) -> tuple[Node | None, int]:
    return tensor._node, id(tensor._data)


class _Recorder:
    """Notes each operation. A Tensor with a graph that none of them made is an input.

    Passes inside the function may call it from several threads, and each of its changes is atomic.
    """

    def __init__(self, outer: Watcher | None) -> None:
        # An enclosing checkpoint sees only the one operation that replaces ours.
        self._outer: Watcher | None = outer._outer if isinstance(outer, _Recorder) else outer
        self._steps: list[_Step] = []
        # Each entry keeps its Tensor, so that no identity is used again.
        self._made: dict[object, tuple[_Place, Tensor]] = {}
        self._given: dict[object, tuple[_Place, Tensor]] = {}
        self._fingerprints: dict[int, tuple[Array, bytes]] = {}

    def forward(self, operation: Any, inputs: Sequence[Value], run: Callable[[], T]) -> T:
        if not any(isinstance(x, Tensor) for x in inputs):
            return run() if self._outer is None else self._outer.forward(operation, inputs, run)
        step = _Step(copy.copy(operation), [self._operand(x) for x in inputs], [])
        result = run() if self._outer is None else self._outer.forward(operation, inputs, run)
        step.outputs.extend(_Place() for _ in _each(result))
        self._steps.append(step)
        for place, y in zip(step.outputs, _each(result), strict=True):
            self._made[_identity(y)] = place, alias(y)
        return result

    def backward(self, operation: Any, grad: Value, run: Callable[[], T]) -> T:
        return run() if self._outer is None else self._outer.backward(operation, grad, run)

    def _operand(self, value: Value) -> Any:
        if isinstance(value, Tensor):
            if (identity := _identity(value)) in self._made:
                return self._made[identity][0]
            if value._node is not None:
                return self._given.setdefault(identity, (_Place(), alias(value)))[0]
        value = unwrap(value)
        if not isinstance(value, np.ndarray):
            return np.array(value) if isinstance(value, list) else value
        # The user may refill an array. As for saved ones, copy it if small and else watch it.
        if value.nbytes <= COPY_LIMIT_BYTES or value.dtype.kind in "biu":
            return value.copy("K")
        self._fingerprints.setdefault(id(value), (value, fingerprint(value)))
        return value

    def made_with_graph(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.requires_grad and _identity(value) in self._made

    def program_for(self, results: list[Tensor]) -> tuple[_Program, list[Tensor], tuple[Any, ...]]:
        """The steps that lead to these results, their inputs, and their large constants."""
        outputs = [self._made[_identity(y)][0] for y in results]
        needed, steps = set(map(id, outputs)), []
        for step in reversed(self._steps):
            if not needed.isdisjoint(map(id, step.outputs)):
                needed.update(map(id, step.inputs))
                steps.append(step)
        given = {place: x for place, x in self._given.values() if id(place) in needed}
        watched = tuple(pair for key, pair in self._fingerprints.items() if key in needed)
        return _Program(list(given), steps[::-1], outputs), list(given.values()), watched


class Recompute(Builtin):
    cost = None  # type: ignore[assignment]
    _uses_blas = True

    def __init__(self, program: _Program, known: list[Array], watched: tuple[Any, ...]) -> None:
        self.program, self.known, self._fingerprints = program, known, watched

    def forward(self, *inputs: Array) -> tuple[Array, ...]:
        self.save(*inputs)
        # Emptied in place, since an enclosing checkpoint's copy of this operation shares the list.
        results, self.known[:] = tuple(self.known), []
        return results or tuple(self.program(*inputs))

    def backward(self, grads: tuple[Value, ...], *inputs: Value) -> Value:
        used = [position for position, grad in enumerate(grads) if grad is not None]

        def recompute(*arguments: Value) -> list[Value]:
            outputs = self.program(*arguments)
            return [outputs[position] for position in used]

        tape = Tape(recompute, inputs, "checkpoint", has_aux=False)
        # A rule works on conjugates, which a whole pass does not.
        found, _ = tape.gradients([conjugated(grads[position]) for position in used], retain=False)
        return [None if grad is None else conjugated(grad) for grad in found]
