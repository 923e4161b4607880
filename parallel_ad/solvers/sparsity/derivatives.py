"""A function's sparse Jacobian or Hessian: record it, look up its structure, and take products.

The pattern and the values come from one recording, so they always agree. Plain calls go through
`jit`, which skips all but the products for as long as nothing that the function reads has changed.
"""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from operator import is_
from typing import Any, NamedTuple

import numpy as np

from parallel_ad import trees
from parallel_ad.arrays import Array, Shape
from parallel_ad.compiler.jit import jit
from parallel_ad.compiler.programs.containers import in_arguments, items_of, like, replaced
from parallel_ad.core.mode import changed_mode, current_mode, no_grad
from parallel_ad.core.tensor import Parameter, Tensor, Value, alias
from parallel_ad.errors import TraceError
from parallel_ad.ir.bodies import outside_value, record
from parallel_ad.ir.eager_recorder import EagerRecorder
from parallel_ad.ir.graph import Graph, Var
from parallel_ad.ir.replay import replay
from parallel_ad.ir.simplify import simplified
from parallel_ad.observation import unobserved
from parallel_ad.ops.patterns import Pattern
from parallel_ad.solvers.sparsity.colouring import Colours
from parallel_ad.solvers.sparsity.knowledge import Lazy, Steadiness
from parallel_ad.solvers.sparsity.structures import Structure, Structures
from parallel_ad.solvers.vectors import joined, real_layout
from parallel_ad.transforms.containers import traced
from parallel_ad.transforms.fallback import refuse_draws, traced_or_looped
from parallel_ad.transforms.forward import jvp
from parallel_ad.transforms.implicit import Map
from parallel_ad.transforms.reverse import grad, select_arguments, vjp
from parallel_ad.transforms.signatures import Function
from parallel_ad.transforms.vmap import BatchedInput, map_over
from parallel_ad.trees import Tree


class _Recording(NamedTuple):
    graph: Graph
    #: The values of the inputs before the last, which is the vector of unknowns.
    captured: Sequence[Value]
    #: The plain arrays behind some of those.
    constants: dict[Var, Any]


class _Integers(NamedTuple):
    """An array of indices, in a form that `jit` compares by value. The pattern may rest on it."""

    contents: bytes
    dtype: str
    shape: Shape


class _Untraceable(Exception):
    pass


class SparseDerivative:
    """It gives a SciPy CSR array, or `with_graph(values, pattern)` where a graph may be wanted."""

    def __init__(
        self,
        function: Function,
        pattern: Any,
        argnums: int,
        is_hessian: bool,
        with_graph: Callable[[Value, Pattern], Any],
    ) -> None:
        # With `__wrapped__`, guards reach the function and leave the private attributes alone.
        functools.update_wrapper(self, function, updated=())
        self._function, self._argnums, self._is_hessian = function, argnums, is_hessian
        self._caller = "sparse.hessian" if is_hessian else "sparse.jacobian"
        self._structures = Structures(self._caller, is_hessian, pattern)
        self._with_graph, self._compiled = with_graph, jit(self._as_arrays)
        self._is_traceable = True

    def __call__(self, *args: Tree, **kwargs: Tree) -> Any:
        from scipy.sparse import csr_array

        mode = current_mode()
        given, has_tensors = _for_jit(args, kwargs)
        if mode.tracer or mode.in_transform or has_tensors:
            return self._with_graph(*self._entries(args, kwargs, None))
        *arrays, shape = self._without_graph(given, args, kwargs)
        return csr_array(tuple(arrays), shape)

    def explain(self) -> str:
        """As for `jit`: how its plain calls have run."""
        return self._compiled.explain()

    def _without_graph(self, given: Any, args: Sequence[Tree], kwargs: dict[str, Tree]) -> Any:
        if self._is_traceable:
            try:
                return self._compiled(*given[0], **given[1])
            except _Untraceable:
                pass
        with no_grad():
            found = _csr_parts(*self._entries(args, kwargs, is_traced=False))
        self._is_traceable = False  # Only now, since the call itself may have been at fault.
        return found

    def _as_arrays(self, /, *args: Tree, **kwargs: Tree) -> Any:
        with no_grad():
            return _csr_parts(*self._entries(*_from_jit(args, kwargs), is_traced=True))

    def _entries(
        self, args: Sequence[Tree], kwargs: dict[str, Tree], is_traced: bool | None
    ) -> tuple[Value, Pattern]:
        """`is_traced` says how to record the function, or is None for whichever way works."""
        caller = self._caller
        of_chosen, (start,) = select_arguments(self._function, self._argnums, args, kwargs, caller)
        layout, leaves = real_layout(start, caller), trees.flatten(start)[0]
        x = traced(layout.start)

        def of_vector(vector: Value) -> Value:
            nested = layout.nested(alias(vector))
            pairs = zip(leaves, trees.flatten(nested)[0], strict=False)
            own = {id(old): alias(new) for old, new in pairs if isinstance(old, Parameter)}
            with changed_mode(stand_ins={**(current_mode().stand_ins or {}), **own}):
                return _checked(joined(of_chosen(nested)), caller, self._is_hessian)

        def function(vector: Value) -> Value:
            # Inside a transform, so that loops and custom rules prepare for the derivative to come.
            result: Value = vjp(grad(of_vector) if self._is_hessian else of_vector, vector)[0]
            return result

        def trace() -> Callable[[], tuple[Value, Pattern]]:
            return partial(self._evaluated, _traced(function, x, caller), x)

        def run() -> tuple[Value, Pattern]:
            if is_traced:
                raise _Untraceable
            return self._evaluated(_as_it_runs(function, x, caller), x)

        if is_traced is False:
            return run()
        return traced_or_looped(caller, [self._function, *args, *kwargs.values()], trace, run)

    def _evaluated(self, recording: _Recording, x: Value) -> tuple[Value, Pattern]:
        graph, captured, constants = recording
        tracer = current_mode().tracer

        def lazy(var: Var, value: Value) -> Lazy:
            if var in constants:
                return Lazy(Steadiness.CONSTANT, partial(np.asarray, constants[var]))
            steadiness = Steadiness.VARYING if var.is_inexact else Steadiness.INDEX
            return Lazy(steadiness, partial(_in_mode, tracer, outside_value, tracer, value))

        inputs = list(map(lazy, graph.inputs, [*captured, x]))
        structure = unobserved(partial(_in_mode, None, self._structures.of, graph, inputs))

        def function(vector: Value) -> Value:
            return replay(graph, [*captured, vector])[0]

        return _values(function, x, graph.outputs[0], structure, self._caller), structure.pattern


def _in_mode(tracer: Any, work: Callable[..., Any], *args: Any) -> Any:
    with changed_mode(tracer=tracer, watcher=None, partition=None):
        return work(*args)


def _checked(result: Value, caller: str, is_hessian: bool) -> Value:
    if result.dtype.kind not in "biuf":
        found = "complex numbers" if result.dtype.kind == "c" else result.dtype
        raise TypeError(f"{caller}: the function must return real arrays, not {found}.")
    if is_hessian and result.size != 1:
        raise TypeError(f"{caller}: the function must return a scalar, not shape {result.shape}.")
    return (result if result.dtype.kind == "f" else result.astype(float)).reshape(-1)


def _traced(function: Map, x: Value, caller: str) -> _Recording:
    constants: dict[Var, Any] = {}
    with changed_mode(recording=True):
        graph, captured, draws, _ = record(function, [x], caller, constants=constants)
    refuse_draws(draws, caller)
    return _Recording(graph, captured, constants)


def _as_it_runs(function: Map, x: Value, caller: str) -> _Recording:
    """For a function that reads values or has side effects. Its Graph holds only at this point."""
    recorder = EagerRecorder()
    own = (given := recorder.argument(x, differentiable=True))._slot
    outputs = recorder.outputs_of(lambda: [function(given)])
    if recorder.captured and current_mode().tracer is not None:
        raise TraceError(f"{caller} cannot trace a function that reads values or has effects.")
    constants = recorder.constants()
    inputs = constants | {var: tensor for tensor, var in recorder.captured.values()}
    graph = simplified(Graph([*inputs, own], recorder.steps, outputs))
    return _Recording(graph, list(inputs.values()), constants)


def _values(function: Map, x: Value, y: Var, structure: Structure, caller: str) -> Value:
    columns, rows, places = structure.colouring

    def products(linear: Map, colours: Colours, seed: Value | Var) -> Value:
        seeds = (np.arange(colours.total)[:, None] == colours.of).astype(seed.dtype)
        stack: Value = map_over(linear, [BatchedInput(seeds)], caller, in_chunks=True)
        return stack.astype(x.dtype, copy=False).reshape(-1)

    def forward(tangent: Value) -> Any:
        return jvp(function, (x,), (tangent,))[1]

    # A Hessian's columns are also its rows.
    by_rows = columns if structure.only_reverse and columns.total else rows
    parts = [products(forward, columns, x)] if columns.total and by_rows is rows else []
    if by_rows.total:
        pullback = vjp(function, x)[1]
        parts.append(products(lambda seed: pullback(seed)[0], by_rows, y))
    if not parts:
        return x[:0].copy()
    return (parts[0] if len(parts) == 1 else np.concatenate(parts))[places]


def _csr_parts(values: Value, pattern: Pattern) -> tuple[Value, Array, Array, tuple[int, int]]:
    """The indices are copies, since SciPy's methods may change them in place."""
    _, columns, bounds = pattern.by_rows
    values = values._data if type(values) is Tensor and values._slot is None else values
    return values, columns.copy(), bounds.copy(), pattern.shape


def _for_jit(args: Sequence[Tree], kwargs: dict[str, Tree]) -> tuple[Any, bool]:
    """The arguments with _Integers for their arrays of integers, and whether any is a Tensor."""
    given = args, kwargs
    if not kwargs and all(
        x.dtype.kind == "f" if type(x) is np.ndarray else type(x) in (float, np.float64)
        for x in args
    ):
        return given, False
    tensors: list[Tensor] = []

    def packed(x: Any) -> Any:
        if isinstance(x, Tensor):
            tensors.append(x)
        elif type(x) is np.ndarray and x.dtype.kind in "biu":
            return _Integers(x.tobytes(), x.dtype.str, x.shape)
        return x

    return replaced(given, packed, test=in_arguments), bool(tensors)


def _unless_same(container: Any, items: list[Any]) -> Any:
    """A view stays one, so that a write to it is noticed."""
    return container if all(map(is_, items_of(container), items)) else like(container, items)


def _from_jit(args: Sequence[Tree], kwargs: dict[str, Tree]) -> tuple[Any, Any]:
    def unpacked(x: Any) -> Any:
        is_packed = type(x) is _Integers
        return np.frombuffer(x.contents, x.dtype).reshape(x.shape) if is_packed else x

    def holds_any(x: Any) -> bool:
        return type(x) is not _Integers and in_arguments(x)

    found: tuple[Any, Any] = replaced((args, kwargs), unpacked, _unless_same, holds_any)
    return found
