"""Sees each operation of a loss that runs on a whole batch, and does it in shards where it can.

A shard's result is that part of the whole one, a sum over samples is the sum of the shards' sums,
and any other operation gets its inputs whole. So every value equals the unsharded loss's, whichever
axis is cut. That matters because NumPy may have reshaped the batch before any Operation sees it,
and its axis is then guessed from the lengths.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from parallel_ad.core.mode import changed_mode, current_mode
from parallel_ad.core.node import Leaf, Node
from parallel_ad.core.operation import Operation
from parallel_ad.core.pending import Pending
from parallel_ad.core.tensor import Tensor, Value, guard_of
from parallel_ad.ir.graph import Results, Settings
from parallel_ad.ops.indexing import Index
from parallel_ad.ops.kinks import Length
from parallel_ad.ops.logic import WithoutGradient
from parallel_ad.ops.shapes import BroadcastTo, Reshape, Transpose
from parallel_ad.runtime.tasks import spread
from parallel_ad.sharding.rules import Combined, Lead, Placement, random_placement, rule_for
from parallel_ad.sharding.shards import Shards
from parallel_ad.stand_ins.pieces import Cut, Sharded, whole

_VIEWS = (Reshape, Transpose, BroadcastTo)
_RESULTS = (Tensor, Pending)
# From this many elements in one shard's inputs, an operation is worth waking a worker for.
_WORTH_A_THREAD = 1 << 16


class Partition:
    """`given` has the arrays that are known to hold samples. With none, no axis is guessed."""

    def __init__(self, shards: Shards, given: Sequence[tuple[Value, Cut]] | None) -> None:
        self.shards, self.guesses = shards, given is not None
        self._known = {id(x): (weakref.ref(x), cut) for x, cut in given or ()}
        self._usual_axes = [cut.axis for _, cut in given or ()]
        #: The Parameters and Buffers that the loss has used.
        self.state: dict[Leaf, Tensor] = {}
        # The nodes of values made only from weights and sums over samples, which hold no samples.
        self._without_samples: set[Node] = set()
        self._mode = current_mode()
        self.suspended = changed_mode(partition=None)

    def is_active(self) -> bool:
        """False inside a recording or a transform that the loss began, which sees whole values."""
        mode = current_mode()
        return mode.tracer is self._mode.tracer and mode.in_transform == self._mode.in_transform

    def note_use(self, values: Sequence[Value]) -> None:
        for x in values:
            if type(x) is Sharded or not isinstance(x, Tensor) or x._slot is not None:
                continue
            if (guard := guard_of(x)) is not None:
                self.state.setdefault(guard, x)

    def apply(self, kind: type[Operation], inputs: Sequence[Value], settings: Settings) -> Any:
        self.note_use(inputs)
        with self.suspended:
            if self.is_active():
                return self.placed(kind, inputs, settings)
            return kind.apply(*inputs, **settings)

    def placed(self, kind: type[Operation], inputs: Sequence[Value], settings: Settings) -> Any:
        """The operation's result or results, computed in shards if a rule allows it."""
        is_view = kind in _VIEWS or (kind is Index and len(inputs) == 1)
        placement, is_worth_cutting = None, True
        if kind is WithoutGradient and self.guesses:
            placement = random_placement(settings, len(inputs), self.shards.samples)
        if not placement and (rule := rule_for(kind)):
            leads = self._leads(inputs, self.shards.cut_of)
            if is_guess := self.guesses and not leads:
                # A value without a gradient stays whole, and all shards read it.
                is_worth_cutting = not is_view and any(getattr(x, "_node", None) for x in inputs)
                leads = self._leads(inputs, self.known_cut)
                leads += self._guessed(inputs) if is_worth_cutting else []
            found = filter(None, map(partial(rule, kind(**settings), inputs), leads))
            useful = (x for x in found if not (is_guess and type(x.outputs) is Combined))
            placement = next(useful, None)
        if placement and is_worth_cutting:
            return self._in_shards(kind, inputs, settings, placement)
        if is_view:  # A view follows assignments to its base, which must then be whole too.
            inputs = [x.join() if type(x) is Sharded else x for x in inputs]
        result = kind.apply(*map(whole, inputs), **settings)
        if placement and type(placement.outputs) is Cut and isinstance(result, Tensor):
            self._known[id(result)] = weakref.ref(result), placement.outputs
        if not any(map(self.may_hold_samples, inputs)):
            self.note_no_samples(result)
        return result

    def _leads(self, inputs: Sequence[Value], cut_of: Callable[[Value], Cut | None]) -> list[Lead]:
        samples = self.shards.samples
        return [Lead(k, cut, samples) for k, x in enumerate(inputs) if (cut := cut_of(x))]

    def _guessed(self, inputs: Sequence[Value]) -> list[Lead]:
        """Guesses for the inputs whose cut is not known, the likeliest first."""
        samples, leads = self.shards.samples, list[Lead]()
        unknown = [
            (k, x.shape)
            for k, x in enumerate(inputs)
            if self.may_hold_samples(x) and x.size and not self.known_cut(x)
        ]
        for k, shape in unknown:
            axes = dict.fromkeys([*self._usual_axes, *range(len(shape))])
            leads += [Lead(k, Cut(n), samples) for n in axes if shape[n : n + 1] == (samples,)]
        for k, shape in unknown:
            if shape[0] > samples and not shape[0] % samples:  # It was flattened.
                more = shape[0] // samples
                cut = Cut(0, more, 1) if any(self._usual_axes[:1]) else Cut(0, 1, more)
                leads.append(Lead(k, cut, samples))
        return leads

    def known_cut(self, x: Value) -> Cut | None:
        """Where the samples are in an argument, or in a whole Tensor that was made from one."""
        if (known := self._known.get(id(x))) is None or id(known[0]()) != id(x):
            return None
        cut = known[1]
        return cut if cut.shape(x.shape, self.shards.samples) == x.shape else None

    def may_hold_samples(self, x: Any) -> bool:
        if type(x) in _RESULTS and x.ndim:
            is_weight = isinstance(x._node, Leaf) or x._node in self._without_samples
            return not is_weight or self.known_cut(x) is not None
        return type(x) is Sharded or (isinstance(x, np.ndarray) and x.ndim > 0)

    def note_no_samples(self, results: Any) -> None:
        for y in results if type(results) is tuple else (results,):
            if type(y) in _RESULTS and y._node is not None and y.ndim:
                self._without_samples.add(y._node)

    def _in_shards(
        self,
        kind: type[Operation],
        inputs: Sequence[Value],
        settings: Settings,
        placement: Placement,
    ) -> Results:
        shards, changes, instead = self.shards, placement.changes, placement.instead
        each = list(zip(*map(shards.parts, inputs, placement.inputs), strict=True))
        calls = [
            partial(instead, run, *parts)
            if instead
            else partial(kind.apply, *parts, **(settings | changes(run) if changes else settings))
            for parts, run in zip(each, shards.runs, strict=True)
        ]
        work = 0 if kind.cost == 0 and len(inputs) == 1 else sum(map(np.size, each[0]))
        results = self._results_of(calls, work)
        if placement.outputs is Combined.PICKS:
            return shards.total(results)
        several = type(results[0]) is tuple
        columns = list(zip(*results, strict=True)) if several else [results]
        if placement.outputs is Combined.MOMENTS:
            outputs = self._pooled(*columns)
        elif placement.outputs is Combined.SUM:
            outputs = (shards.total(results),)
        elif placement.outputs is Combined.LENGTH:
            # At order 1, Length gives its last input's value and passes the gradient on unchanged.
            outputs = (Length.apply(shards.total(results), 1, whole(inputs[2]), order=1),)
        else:
            given = placement.outputs
            cuts = given if isinstance(given, list) else [given] * len(columns)
            pairs = zip(columns, cuts, strict=True)
            outputs = tuple(shards.sharded(ys, cut) if cut else ys[0] for ys, cut in pairs)
        self.note_no_samples(outputs)
        return outputs if several else outputs[0]

    def _results_of(self, calls: Sequence[Callable[[], Any]], work: int) -> list[Any]:
        # In a recording, the compiler finds that the shards are independent.
        if work < _WORTH_A_THREAD or len(calls) == 1 or self._mode.tracer is not None:
            return [call() for call in calls]
        results = spread(calls)
        for result in results:  # Their rules are worth a thread too.
            several = type(result) is tuple
            if node := getattr(result[0] if several else result, "_node", None):
                (node.edges[0] if several else node).cost = math.inf
        return results

    def _pooled(self, means: Sequence[Tensor], variances: Sequence[Tensor]) -> tuple[Tensor, ...]:
        shards = self.shards
        shares = [len(run) / shards.samples for run in shards.runs]
        mean = shards.total([x * share for x, share in zip(means, shares, strict=True)])
        each = zip(means, variances, shares, strict=True)
        return mean, shards.total([(v + np.square(x - mean)) * share for x, v, share in each])

    def by_shards(self, function: Callable[[Value], Value], x: Value) -> Value:
        """`function(x)`, for a function that is not an Operation and at most appends axes."""
        with self.suspended:
            cut = self.shards.cut_of(x) if self.is_active() else None
            if self.is_active() and self.guesses and cut is None:
                cut = self.known_cut(x) or next((lead.cut for lead in self._guessed([x])), None)
            if cut is None:
                return function(x)
            return self.shards.sharded(list(map(function, self.shards.parts(x, cut))), cut)
