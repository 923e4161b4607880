"""One traced call of a function: its segments, and how to replay them on new arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parallel_ad.arrays import Array, Value, packed
from parallel_ad.compiler.buffers.costs import is_mostly_shared
from parallel_ad.compiler.buffers.plan import Values
from parallel_ad.compiler.buffers.sources import external, in_place
from parallel_ad.compiler.buffers.views import View
from parallel_ad.compiler.calls import call_compiled
from parallel_ad.compiler.native_replay import Result, array_of, native_replay
from parallel_ad.compiler.segments import Segment, optimized_pieces, pieces_of
from parallel_ad.compiler.stages import Piece, Stage, compile_stages
from parallel_ad.compiler.tracer import Tracer
from parallel_ad.engine.traversal import Traversal
from parallel_ad.errors import TraceError
from parallel_ad.graph import trees
from parallel_ad.graph.frozen import StayPacked, is_frozen, is_kept_for_plans
from parallel_ad.graph.mode import changed_mode, current_mode
from parallel_ad.graph.tensor import Tensor, stand_in_for, unwrap, wrap
from parallel_ad.graph.trees import Tree
from parallel_ad.ir.graph import Graph, Var, split
from parallel_ad.native import extension
from parallel_ad.ops.sparse_lookup import joined_to, sparse_lookup

_IMMUTABLE = (type(None), bool, int, float, complex, str, bytes, np.generic, np.dtype, type)
#: Sees a segment's number, what it read from outside, and what leaves it, before its effect.
Observer = Callable[[int, Sequence[Value], Sequence[Value]], None]


class Trace:
    """`function` takes the flat list of arguments. Those at the positions `traced` are inputs."""

    def __init__(
        self,
        function: Callable[[list[Value]], Tree],
        arguments: Sequence[Value],
        traced: Sequence[int],
    ) -> None:
        tracer, stand_ins = Tracer(), list(arguments)
        for position in traced:
            stand_ins[position] = tracer.argument(arguments[position], position)
        self._traced = traced
        self._arguments: list[Var] = [stand_ins[position]._slot for position in traced]
        with changed_mode(
            tracer=tracer, watcher=None, in_transform=False, stand_ins=None, partition=None
        ):
            leaves, self._structure = trees.flatten(function(stand_ins))
            results = {k: tracer.adopt(y) for k, y in enumerate(leaves) if _is_array(y)}
            #: The results that are Tensors, since a gradient can still flow back from them.
            self.live = {k for k, y in results.items() if _has_live_graph(y, tracer)}
            tracer.segments[-1].leaving = [
                y._slot if k in self.live else tracer.detached(y._slot) for k, y in results.items()
            ]
        #: What it returns, with None for each array, and the places of those.
        self.constants = [None if k in results else y for k, y in enumerate(leaves)]
        self._places = list(results)
        self._scalars = [k for k, y in results.items() if not y.shape and k not in self.live]
        self.segments = tracer.segments
        self.pieces = pieces_of([Graph((), x.steps, x.leaving) for x in self.segments])
        for segment in self.segments:
            segment.steps = []
        for watched in tracer.closed_over.values():
            watched.freeze_if_changed()
        self._closed_over = {var: watched.array for var, watched in tracer.closed_over.items()}
        self._guards, self._formulas = tracer.guards, tracer.formulas
        self._layouts = [
            (tensor, var.shape, var.dtype)
            for segment in self.segments
            for var, tensor in segment.tensors.items()
        ] + tracer.tables
        # Only a backward inside the function depends on which Parameters are frozen.
        pulls_back = any(segment.effect and segment.effect.sources for segment in self.segments)
        frozen = [(source, leaf.frozen) for leaf, source in tracer.sources.items()]
        self._frozen = frozen if pulls_back or any(flag for _, flag in frozen) else []
        self._compiled: _Stages | None = None
        #: Once it is prepared: `replay` on arrays, in C.
        self.native: Any = None

    @property
    def has_effects(self) -> bool:
        return len(self.segments) > 1 or bool(self.segments[0].lookups)

    def prepare(self) -> None:
        """Compile. Apart from tracing, so that the example values can go first."""
        if self.live:
            return
        self.stages()
        if extension and (compiled := self._compiled):
            inputs = dict(zip(self._traced, compiled.arguments, strict=True))
            result = Result(self._structure, self.constants, self._places, self._scalars)
            self.native = native_replay(compiled.order, compiled.fixed, inputs, result)

    def stages(self) -> list[Stage]:
        if self._compiled is None:
            with changed_mode(watcher=None):
                self._compiled = _Stages(
                    self.pieces, self.segments, self._arguments, self._closed_over
                )
            if self._compiled.packed:
                self._guards.append((StayPacked(self._compiled.packed), True))
        return self._compiled.stages

    def saves_little(self) -> bool:
        """Whether eager mode is nearly as fast, since the time goes to kernels that both share."""
        steps = [step for piece in self.pieces for step in piece.graph.steps]
        if self._compiled is None or any(step.graphs() for step in steps):
            return False
        plans = [stage.plan for stage in self._compiled.stages if stage.plan]
        instructions = [x for plan in plans for task in plan.tasks for x in task.instructions]
        return is_mostly_shared(instructions, len(steps))

    def is_current(self, arguments: Sequence[Value]) -> bool:
        for tensor, shape, dtype in self._layouts:
            if tensor.shape != shape or tensor.dtype != dtype:
                return False
        for source, frozen in self._frozen:
            parameter: Value = arguments[source] if type(source) is int else source
            if parameter._node.frozen != frozen:
                return False
        return all(read() == value for read, value in self._guards) and self._formulas.hold_for(
            arguments
        )

    def conditions(self) -> tuple[object, object, object, bool]:
        """What `is_current` looks at, and whether that includes the values of numbers."""
        return tuple(self._layouts), tuple(self._frozen), tuple(self._guards), self._formulas.matter

    def replay(self, arguments: Sequence[Value], observer: Observer | None = None) -> Tree:
        """The calling thread holds a permit."""
        mode = current_mode()
        if self.native and not (mode.tracer or mode.watcher or observer):
            return self.native(list(arguments), bool(mode.pinned))
        if self.live or mode.tracer is not None:
            outputs = self._replay_on_tensors(arguments, observer)
        else:
            outputs = self._replay_on_arrays(arguments, observer)
        if len(outputs) < len(self.constants):
            results = list(self.constants)
            for position, output in zip(self._places, outputs, strict=True):
                results[position] = output
        else:
            results = outputs
        for position in self._scalars:
            scalar: Value = results[position]
            results[position] = scalar[()]
        return trees.unflatten(self._structure, results)

    def _replay_on_arrays(
        self, arguments: Sequence[Value], observer: Observer | None
    ) -> list[Value]:
        compiled = self._compiled
        assert compiled is not None
        values = compiled.bind([array_of(arguments[position]) for position in self._traced])
        leaving: list[Array] = []
        for number, (segment, stage, keys) in enumerate(compiled.order):
            indices = segment.indices(arguments, leaving) if segment.lookups else ()
            outside = segment.read_outside(indices) if keys else []
            values.update(zip(keys, map(packed, outside), strict=True))
            leaving = stage.run(values)
            if observer is not None:
                observer(number, outside, leaving)
            if segment.effect is not None:
                segment.effect.take(leaving, arguments)
        return leaving

    def _replay_on_tensors(
        self, arguments: Sequence[Value], observer: Observer | None
    ) -> list[Value]:
        """Each segment is one Operation, in the caller's graph or in what a transform records."""
        values = self.start(arguments)
        leaving: list[Value] = []
        for number, segment in enumerate(self.segments):
            outside = _outside_as_tensors(segment, segment.indices(arguments, leaving))
            leaving = self.advance(number, values, outside, call_compiled)
            if observer is not None:
                observer(number, outside, leaving)
            if segment.effect is not None:
                segment.effect.take(list(map(unwrap, leaving)), arguments)
        if current_mode().tracer is not None:
            return leaving
        return [
            y if k in self.live else unwrap(y) for k, y in zip(self._places, leaving, strict=True)
        ]

    def start(self, arguments: Sequence[Value]) -> dict[Var, Value]:
        given = (arguments[position] for position in self._traced)
        given = (x if isinstance(x, Tensor) else np.asarray(x) for x in given)
        return self._closed_over | dict(zip(self._arguments, given, strict=True))

    def advance(
        self,
        number: int,
        values: dict[Var, Value],
        outside: Sequence[Value],
        run: Callable[[Graph, list[Value]], Sequence[Value]],
    ) -> list[Value]:
        """Have `run` do one segment's Graph, and return what leaves it."""
        segment, (graph, handed_on) = self.segments[number], self.pieces[number]
        values.update(zip(segment.outside_vars(), outside, strict=True))
        outputs = run(graph, [values[var] for var in graph.inputs])
        leaving, kept = split(outputs, len(segment.leaving))
        values.update(zip(handed_on, kept, strict=True))
        return leaving


class _Stages:
    """A trace compiled as a whole, so that values cross its effects in their own layouts."""

    def __init__(
        self,
        pieces: Sequence[Piece],
        segments: Sequence[Segment],
        arguments: Sequence[Var],
        closed_over: dict[Var, Array],
    ) -> None:
        outside = [segment.outside_vars() for segment in segments]
        given = [*arguments, *(var for variables in outside for var in variables)]
        views = {var: external(var.shape, var.dtype) for var in given}
        cores: Values = {}
        for var, array in closed_over.items():
            core, views[var] = in_place(array)
            cores[views[var].buffer] = core
        frozen = {views[var]: x for s in segments for var, x in s.tensors.items() if is_frozen(x)}
        #: The Parameters whose kept panels it reads.
        self.packed: list[Tensor] = []

        def keep(matrix: View) -> bool:
            if matrix not in frozen or not is_kept_for_plans(frozen[matrix]):
                return False
            self.packed.append(frozen[matrix])
            return True

        pieces = optimized_pieces(pieces)
        self.stages, self.fixed = compile_stages(pieces, views, keep if frozen else None)
        self._scattered = [(key, core) for key, core in cores.items() if packed(core) is not core]
        self.fixed |= cores
        self.arguments = [views[var].buffer for var in arguments]
        keys = [[views[var].buffer for var in variables] for variables in outside]
        self.order = list(zip(segments, self.stages, keys, strict=True))

    def bind(self, arguments: Sequence[Array]) -> Values:
        values = dict(self.fixed)
        values.update(zip(self.arguments, arguments, strict=True))
        for buffer, array in self._scattered:
            values[buffer] = packed(array)
        return values


def _outside_as_tensors(segment: Segment, indices: Sequence[Array]) -> list[Value]:
    mode, tensors = current_mode(), list(segment.tensors.values())
    if (tracer := mode.tracer) is not None:
        examples = [[var.placeholder() for var in variables] for _, variables in segment.reads]
        drawn = map(tracer.read_all, (source for source, _ in segment.reads), examples)
        return [*tensors, *(value for values in drawn for value in values)]
    whole, taken, rest = split(segment.read_outside(indices), len(tensors), len(indices))
    stand_ins = mode.stand_ins or {}
    outside = [
        wrap(data, x._node) if (stand_in := stand_in_for(x, stand_ins)) is None else stand_in
        for x, data in zip(tensors, whole, strict=True)
    ]
    for (table, padding, *_), rows, values in zip(
        segment.lookups.values(), indices, taken, strict=True
    ):
        if id(table) in stand_ins:
            outside.append(sparse_lookup(table, rows, padding))
        else:
            outside.append(joined_to(table, rows, values, padding))
    return outside + rest


def _is_array(result: object) -> bool:
    if isinstance(result, Tensor | np.ndarray):
        return True
    if not isinstance(result, _IMMUTABLE):
        raise TraceError(
            f"jit cannot replay a result of type {type(result).__name__}. Return arrays and "
            "numbers, in dicts, lists or tuples."
        )
    return False


def _has_live_graph(result: Tensor, tracer: Tracer) -> bool:
    if result._node is None or not current_mode().recording or not tracer.is_live(result._slot):
        return False
    return all(node.operation is not None for node in Traversal([result._node]).inner)
