"""A user's Operation in a Graph: both of its methods run on ndarrays, at every replay.

Its forward gives one more result, a *handle* to the fresh node. Its rule becomes calls that take
the handle, and so are ordered after the forward.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from parallel_ad.arrays import Array, DType, Shape, read_only
from parallel_ad.core.mode import current_mode
from parallel_ad.core.node import Node
from parallel_ad.core.operation import Builtin, Gradients, InputGradient, Operation, name_of
from parallel_ad.core.side_channels import SideChannels
from parallel_ad.core.tensor import Operand, Tensor, Value, conjugated, unwrap, wrap
from parallel_ad.engine.rules import fitted, not_twice_differentiable, one_entry_each
from parallel_ad.engine.tape import Tape
from parallel_ad.ir.graph import NUMERIC, Grads, Results, Settings, is_numeric

Layout: TypeAlias = tuple[Shape, DType]
_OBJECT: Layout = ((), np.dtype(object))


def boxed(value: object) -> Array:
    """Any object as an array, which can pass through a Graph."""
    box = np.empty((), object)
    box[()] = value
    return box


class ForwardSummary(NamedTuple):
    """What one run of a user's `forward` showed, which is assumed to hold for every run."""

    rule: "UserRule"
    #: For each saved array that the rule depends on: `k` for input k, or `~k` for output k.
    origins: Sequence[int]

    def key(self) -> Hashable:
        return self.rule._key(), *self.origins


def seen_in(user: Operation, inputs: Sequence[Operand], result: Results) -> ForwardSummary:
    """The summary of a user's Operation that has run eagerly."""
    results = result if isinstance(result, tuple) else (result,)
    layouts = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in inputs]
    origins = user._origins or [None] * len(user._saved)
    known, outputs = [k is not None for k in origins], [(y.shape, y.dtype) for y in results]
    rule = UserRule(user, layouts, outputs, isinstance(result, tuple), known)
    return ForwardSummary(rule, [k for at in rule.connected if (k := origins[at]) is not None])


class UserForward(Builtin):
    """Runs a user's `forward`. The inputs at the positions `numbers` reach it as Python numbers.

    Once it has been `seen`, transforms record it again without running it on made-up values.
    """

    cost = None  # type: ignore[assignment]
    _uses_blas = _takes_scalars = runs_unused = calls_users = True
    seen: ForwardSummary

    def __init__(
        self,
        kind: type[Operation],
        settings: Settings,
        numbers: Sequence[int],
        seen: ForwardSummary | None = None,
    ) -> None:
        self._user, self._numbers = kind(**settings), numbers
        self._name, self._user._settings = name_of(self._user), settings
        self._kept = None if seen is None else seen.rule.kept
        if seen is not None:
            self.seen, self.sketch = seen, self._placeholders

    def forward(self, *inputs: Any) -> tuple[Array, ...]:
        # Copies, since it may save them, and a plan will reuse their memory.
        given = [
            x.item() if k in self._numbers else x.copy() if is_numeric(x) else x
            for k, x in enumerate(inputs)
        ]
        user, kept = self._user, self._kept
        if kept is None:
            varied = [is_numeric(x) and x.dtype.kind in "fc" for x in given]
            channels = SideChannels(user, given, varied)
        result = user.forward(*given)
        if kept is None:
            kept = channels.sources_anywhere() if channels.found_after(user) else ()
        several = isinstance(result, tuple)
        results = result if several else (result,)
        origins = {id(y): ~k for k, y in enumerate(results)}
        origins |= {id(x): k for k, x in enumerate(given)}
        layouts = [(x.shape, x.dtype) if is_numeric(x) else None for x in inputs]
        numbers = (y for y in results if isinstance(y, NUMERIC))
        outputs, saved = [(np.shape(y), np.result_type(y)) for y in numbers], user._saved
        rule = UserRule(user, layouts, outputs, several, [id(x) in origins for x in saved], kept)
        self.seen = ForwardSummary(rule, [origins[id(saved[k])] for k in rule.connected])
        return self._with_handle(inputs, results)

    def _placeholders(self, *inputs: Array) -> tuple[Array, ...]:
        return self._with_handle(inputs, [np.zeros(*layout) for layout in self.seen.rule.outputs])

    def _with_handle(self, inputs: Sequence[Array], results: Sequence[Array]) -> tuple[Array, ...]:
        handle = boxed(self._user)
        connected = [inputs[k] if k >= 0 else results[~k] for k in self.seen.origins]
        self.save(handle, *connected, *(inputs[k] for k in self.seen.rule.hidden))
        return *results, handle

    def backward(self, grads: Grads, handle: Value, *saved: Value) -> Gradients:
        return self.seen.rule.apply(handle, grads[:-1], saved)


class RecordedRule(Builtin):
    """Takes the place of a user's Operation that ran eagerly, while its backward is recorded."""

    def __init__(self, node: Node, user: Operation) -> None:
        self._name, self._edges = name_of(user), node.edges
        self._handle = vars(user).get("_handle", boxed(user))  # Under `jit` it is an input.
        self._saved, self._origins = user._saved, user._origins
        self._outputs = user._outputs
        layouts = [None if edge is None else (edge.shape, edge.dtype) for edge in node.edges]
        outputs = user._outputs or [(node.shape, node.dtype)]
        known = [origin is not None for origin in user._origins]
        self._rule = UserRule(user, layouts, outputs, bool(user._outputs), known)

    def backward(self, grad: Any, *saved: Value) -> Gradients:
        operands = [saved[k] for k in self._rule.connected]
        edges = (self._edges[k] for k in self._rule.hidden)
        operands += [wrap(np.zeros(e.shape, e.dtype), e) for e in edges if e is not None]
        return self._rule.apply(self._handle, grad if self._outputs else [grad], operands)


class UserCall(Builtin):
    """Calls `function` on arrays at every replay, and differentiates it the same way.

    Only the first `taken` inputs are passed. It depends on the others in ways that are unknown.
    """

    cost = None  # type: ignore[assignment]
    _uses_blas = calls_users = True

    def __init__(
        self, function: Callable[..., Value], name: str, gives: Layout, taken: int
    ) -> None:
        self.function, self._name, self.gives, self.taken = function, name, gives, taken

    def forward(self, *arrays: Array) -> Value:
        self.save(*arrays)
        return self.function(*(array.copy() for array in arrays[: self.taken]))

    def sketch(self, *arrays: Array) -> Array:
        self.save(*arrays)
        return np.zeros(*self.gives)

    def backward(self, grad: Value, *inputs: Value) -> Gradients:
        function = self.function

        def pull_back(position: int, grad: Value, *inputs: Value) -> Value:
            def of_one(x: Value) -> Value:
                return function(*inputs[:position], x, *inputs[position + 1 :])

            tape = Tape(of_one, [inputs[position]], "vjp", has_aux=False)
            return conjugated(*tape.pull_back([conjugated(grad)], retain=False))

        def entry(position: int) -> Value:
            if position >= self.taken:
                raise not_twice_differentiable(self._name.removesuffix(".backward"))
            gives = inputs[position].shape, inputs[position].dtype
            part, taken = partial(pull_back, position), self.taken + 1
            return UserCall.apply(
                grad, *inputs, function=part, name=self._name, gives=gives, taken=taken
            )

        return [partial(entry, position) for position in range(len(inputs))]


class UserRule:
    """How to call a user's rule, given a handle. It holds no array."""

    def __init__(
        self,
        user: Operation,
        inputs: Sequence[Layout | None],
        outputs: Sequence[Layout],
        several: bool,
        known: Sequence[bool],
        kept: Collection[int] | None = None,
    ) -> None:
        if kept is None:
            kept = () if user._side_channels is None else user._side_channels.sources
        self._name = f"{name_of(user)}.backward"
        self._inputs, self.outputs, self.several = inputs, outputs, several
        inexact = [_is_array(x) and x.dtype.kind in "fc" for x in user._saved]
        #: The positions of the saved arrays that are inputs or outputs.
        self.connected = [k for k, is_known in enumerate(known) if is_known and inexact[k]]
        #: The positions of the inputs behind what `forward` left in a side channel.
        self.kept = kept
        #: The positions of all the inputs on which the rule may depend in an unknown way.
        self.hidden = range(len(inputs)) if sum(inexact) > len(self.connected) else sorted(kept)

    def _key(self) -> Hashable:
        layouts = tuple(self._inputs), tuple(self.outputs)
        return self._name, *layouts, self.several, tuple(self.connected), tuple(self.hidden)

    def apply(self, handle: Value, grads: Grads, saved: Sequence[Value]) -> list[InputGradient]:
        """An entry for each input. `saved` has the `connected` values, then the `hidden` ones."""
        pairs = zip(grads, self.outputs, strict=True)
        grads = [np.zeros(*output) if grad is None else grad for grad, output in pairs]
        taken = 1 + len(grads)
        function: Callable[..., Value]
        if current_mode().recording:
            # To be differentiated, each entry must be a function of all that the rule depends on.
            operands, function = [handle, *grads, *filter(_is_array, saved)], self._entry
            taken += len(self.connected)
        else:
            settings = {"function": self._boxed_entries, "gives": _OBJECT, "taken": taken}
            operands = [UserCall.apply(handle, *grads, name=self._name, **settings)]
            function, taken = self._unboxed, 1
        call = partial(UserCall.apply, *operands, name=self._name, taken=taken)
        return [
            partial(call, function=partial(function, position), gives=layout) if layout else None
            for position, layout in enumerate(self._inputs)
        ]

    def _entries(self, user: Operation, values: Sequence[Value]) -> Sequence[InputGradient]:
        count = len(self.outputs)
        grads = [
            None if g.dtype.kind not in "fc" else g if isinstance(g, Tensor) else read_only(g)
            for g in values[:count]
        ]
        saved = list(user._saved)
        for position, value in zip(self.connected, values[count:], strict=False):
            saved[position] = value
        entries = user.backward(tuple(grads) if self.several else grads[0], *saved)
        return one_entry_each(entries, len(self._inputs), user)

    def _gradient(self, position: int, user: Operation, entries: Sequence[Any]) -> Value:
        layout, entry = self._inputs[position], entries[position]
        assert layout is not None
        entry = entry() if callable(entry) else entry
        if entry is None:
            return np.zeros(*layout)
        return fitted(entry, Node(None, (), *layout, level=0), user, position)

    def _boxed_entries(self, handle: Array, *grads: Array) -> Array:
        return boxed((handle.item(), self._entries(handle.item(), grads)))

    def _unboxed(self, position: int, entries: Array) -> Value:
        return self._gradient(position, *entries.item())

    def _entry(self, position: int, handle: Value, *values: Value) -> Value:
        user = np.asarray(unwrap(handle)).item()
        return self._gradient(position, user, self._entries(user, values))


def _is_array(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray | np.generic) and value.dtype.kind in "biufc"
