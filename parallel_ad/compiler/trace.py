"""One traced call of a function: its segments, and how to replay them on new arguments."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from parallel_ad.arrays import Array, Value, conjugated
from parallel_ad.compiler.buffers.plan import Values
from parallel_ad.compiler.buffers.views import Buffer, View
from parallel_ad.compiler.segments import Segment, Source, resolve
from parallel_ad.compiler.sources import packed
from parallel_ad.compiler.tracer import Tracer
from parallel_ad.engine.backward import run_pass
from parallel_ad.engine.traversal import Traversal
from parallel_ad.errors import GraphError, TraceError
from parallel_ad.graph import trees
from parallel_ad.graph.mode import changed_mode, current_mode
from parallel_ad.graph.operation import Builtin
from parallel_ad.graph.tensor import Tensor, resolved
from parallel_ad.threads.pool import current_crew

_is_one_block = operator.attrgetter("flags.carray")
_IMMUTABLE = (type(None), bool, int, float, complex, str, bytes, np.generic, np.dtype, type)


class Trace:
    """`function` takes the flat list of arguments. Those at the positions `traced` are inputs."""

    def __init__(
        self,
        function: Callable[[list[Any]], Any],
        arguments: Sequence[Any],
        traced: Sequence[int],
        draws: bool = False,
    ) -> None:
        tracer, stand_ins = Tracer(draws), list(arguments)
        for position in traced:
            stand_ins[position] = tracer.input(arguments[position], position)
        self._traced = traced
        self._inputs = [stand_ins[position]._slot.buffer for position in traced]
        self._plain = all(type(x) is np.ndarray and x.dtype.isnative for x in arguments)
        self._pullback: _Pullback | None = None
        with changed_mode(tracer=tracer, watcher=None):
            results, self._structure = trees.flatten(function(stand_ins))
            self.results = [_as_result(tracer, result) for result in results]
            tracer.end_segment()
            self.segments = tracer.segments[:-1]
            results = [resolved(x) if isinstance(x, Tensor) else x for x in results]
            self._live = [k for k, result in enumerate(results) if _has_live_graph(result, tracer)]
            if self._live:
                self._pullback = _Pullback(tracer, [results[k] for k in self._live])
        self._buffers = [x.buffer if type(x) is View else None for x in self.results]
        self._scalars = [
            k
            for k, x in enumerate(self.results)
            if type(x) is View and not x.shape and k not in self._live
        ]
        self._guards, self.drawn, self.examples = tracer.guards, tracer.drawn, tracer.examples
        self._layouts = [
            (tensor, view.shape, view.dtype)
            for segment in self.segments
            for tensor, view in zip(segment.tensors, segment.tensor_views, strict=True)
        ]
        self._constants = tracer.builder.constant_data()
        self._fixed: Values = {tracer.builder.constants: self._constants}
        self._scattered: list[tuple[Buffer, Array]] = []
        for source in tracer.closed_over:
            source.freeze_if_changed()
            if packed(source.array) is source.array:
                self._fixed[source.view.buffer] = source.array
            else:
                self._scattered.append((source.view.buffer, source.array))
        self._unprepared = tracer.segments, tracer.exported

    def prepare(self) -> None:
        """Plan the segments. Apart from tracing, so that the example values can go first."""
        segments, exported = self._unprepared
        made_earlier: set[Buffer] = set()
        for segment in segments:
            for step in segment.program if made_earlier else ():
                for view in step.inputs:
                    view.buffer.external |= view.buffer in made_earlier
            made_earlier.update(view.buffer for step in segment.program for view in step.outputs)
        for segment in segments:
            segment.prepare(exported)

    def frozen(self) -> bytes:
        """The numbers that Python computed while tracing."""
        return self._constants.tobytes()

    def is_current(self) -> bool:
        for tensor, shape, dtype in self._layouts:
            if tensor._data.shape != shape or tensor._data.dtype != dtype:
                return False
        return all(read() == value for read, value in self._guards)

    def bind(self, arguments: Sequence[Any]) -> Values:
        values = dict(self._fixed)
        if not (self._plain and all(map(_is_one_block, arguments))):
            arguments = [_array_of(arguments[position]) for position in self._traced]
        values.update(zip(self._inputs, arguments, strict=True))
        for buffer, array in self._scattered:
            values[buffer] = packed(array)
        return values

    def replay(
        self, arguments: Sequence[Any], values: Values, check: Callable[[], None] | None = None
    ) -> Any:
        """`check` is called after the first segment, before any effect."""
        crew = current_crew()
        for segment in self.segments:
            segment.compute(values, crew)
            if check is not None and segment is self.segments[0]:
                check()
            segment.take_effect(values, arguments)
        results: list[Any] = list(map(values.get, self._buffers, self.results))
        if self._pullback is not None:
            connected = self._pullback.connect([results[k] for k in self._live], values, arguments)
            for position, tensor in zip(self._live, connected, strict=True):
                results[position] = tensor
        for position in self._scalars:
            results[position] = results[position][()]
        return trees.unflatten(self._structure, results)


def _array_of(value: Any) -> Array:
    return packed(resolved(value)._data if isinstance(value, Tensor) else np.asarray(value))


def _as_result(tracer: Tracer, result: Any) -> Any:
    if isinstance(result, Tensor | np.ndarray):
        return tracer.export(result)
    if not isinstance(result, _IMMUTABLE):
        raise TraceError(
            f"jit cannot replay a result of type {type(result).__name__}. Return arrays and "
            "numbers, in dicts, lists or tuples."
        )
    return result


def _has_live_graph(result: Any, tracer: Tracer) -> bool:
    if not isinstance(result, Tensor) or result._node is None or not current_mode().recording:
        return False
    traversal = Traversal([result._node])
    return any(end in tracer.sources for end in traversal.ends) and all(
        node.operation is not None for node in traversal.inner
    )


class _Pullback:
    """The compiled backward of results that still depend on Parameters when the call returns."""

    def __init__(self, tracer: Tracer, outputs: Sequence[Tensor]) -> None:
        self._segment: Segment = tracer.segments[-1]
        seeds = [tracer.input(np.ones(y.shape, y.dtype)) for y in outputs]
        self._seeds: list[View] = [seed._slot for seed in seeds]
        traversal = Traversal([y._node for y in outputs if y._node is not None])
        ends = [end for end in traversal.ends if end in tracer.sources]
        self._sources: list[Source] = [tracer.sources[end] for end in ends]
        self._gradients: list[View | None] = []
        self._failure: str | None = None
        try:
            with np.errstate(all="ignore"):
                found = run_pass(traversal, seeds, retain=False)
        except (GraphError, NotImplementedError, AttributeError) as error:
            self._failure = str(error)  # It matters only if backward is ever called.
        else:
            self._gradients = [tracer.export(found[end]) if end in found else None for end in ends]
        tracer.end_segment()
        if (
            self._failure is not None
            or len(tracer.segments) > tracer.segments.index(self._segment) + 2
        ):
            self._failure = self._failure or "jit cannot replay an effect in this backward."
            self._segment.program = []

    def connect(
        self, results: list[Array], values: Values, arguments: Sequence[Any]
    ) -> tuple[Tensor, ...]:
        plan = self._segment.plan
        kept = [buffer for buffer in (plan.externals if plan else ()) if buffer in values]
        kept = [buffer for buffer in kept if isinstance(values[buffer], np.ndarray)]
        objects = {key: value for key, value in values.items() if type(key) is View}
        sources = resolve(self._sources, arguments)
        run = partial(self._run, kept, objects)
        outputs: tuple[Tensor, ...] = CompiledCall.apply(
            *sources,
            *(values[buffer] for buffer in kept),
            results=results,
            run=run,
            sources=len(sources),
        )
        return outputs

    def _run(
        self, kept: list[Buffer], objects: Values, grads: Sequence[Value], saved: Sequence[Array]
    ) -> list[Array | None]:
        if self._failure is not None:
            raise GraphError(self._failure)
        values = {**objects, **dict(zip(kept, map(packed, saved), strict=True))}
        for view, grad in zip(self._seeds, grads, strict=True):
            seed = np.zeros(view.shape, view.dtype) if grad is None else conjugated(grad)
            values[view.buffer] = packed(np.asarray(seed))
        self._segment.compute(values, current_crew())
        return [view and conjugated(values[view.buffer]) for view in self._gradients]


class CompiledCall(Builtin):
    """One node for a whole call. Its inputs: the source Tensors, then what backward will read."""

    cost = 1000.0

    def __init__(self, results: list[Array], run: Callable[..., Any], sources: int) -> None:
        self._results, self._run, self._sources = results, run, sources

    def forward(self, *inputs: Array) -> tuple[Array, ...]:
        self.save(*inputs[self._sources :])
        results, self._results = self._results, []
        return tuple(results)

    def backward(self, grads: Sequence[Value], *saved: Array) -> Value:
        return *self._run(grads, saved), *[None] * len(saved)
