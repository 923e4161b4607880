"""One recorded call of a function, which every transform is built on.

Each transform gives its arguments nodes of a new, higher level. Its pass stops at those nodes and
skips all that is older, so nested transforms never confuse their arguments.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parallel_ad import trees
from parallel_ad.arrays import unmasked
from parallel_ad.core.mode import changed_mode, current_mode, restoring_mode
from parallel_ad.core.node import Node
from parallel_ad.core.operation import Builtin, Gradients
from parallel_ad.core.tensor import (
    Parameter,
    Tensor,
    Value,
    alias,
    constant,
    resolved,
    settled,
    wrap,
)
from parallel_ad.engine.backward import run_pass, seed_for
from parallel_ad.engine.traversal import Traversal
from parallel_ad.kernels.memory import recycling
from parallel_ad.stand_ins.arrays import TracedFloat, as_plain

_levels = itertools.count(1)


class Argument(Builtin):
    """Joins a transform's argument to the graph that it came from."""

    index = None  # native/python/following.c reads it, as it does an Output's.

    def backward(self, grad: Value) -> Gradients:
        return grad


class Tape:
    """Calls `function(*arguments)`, and pulls gradients back from its result to the arguments."""

    def __init__(
        self, function: Callable[..., Any], arguments: Sequence[Any], caller: str, has_aux: bool
    ) -> None:
        self._caller = caller
        self.level = next(_levels)
        self._originals, structure = trees.flatten(tuple(arguments))
        self._argument_structure = structure
        self._inputs = list(map(self._watch, trees.inexact(self._originals, structure)))
        restoring_mode(lambda: self._record(function, has_aux))
        self.targets = [x._node for x in self._inputs if x is not None and x._node is not None]
        self._traversal = self._traverse(self.outputs)
        #: Whether an enclosing transform, or a later `backward`, may differentiate the results.
        self.differentiable = current_mode().recording and self._traversal.reaches_outside

    def _record(self, function: Callable[..., Any], has_aux: bool) -> None:
        inside = {"levels": (*current_mode().levels, self.level), "stand_ins": self._stand_ins()}
        with changed_mode(recording=True, in_transform=True, **inside), recycling():
            # Aliases, since the function may assign to its arguments.
            pairs = zip(self._inputs, self._originals, strict=True)
            given = [original if x is None else alias(x) for x, original in pairs]
            result = function(*trees.unflatten(self._argument_structure, given))
            self._aux = None
            if has_aux:
                if not isinstance(result, tuple | list) or len(result) != 2:
                    raise TypeError(
                        f"{self._caller}: with has_aux the function must return a pair."
                    )
                result, self._aux = result
            leaves, self.output_structure = trees.flatten(result)
            self.outputs = [self._as_output(leaf) for leaf in leaves]

    def _stand_ins(self) -> dict[int, Tensor]:
        """Map each Parameter among the arguments to its argument, for uses through a closure."""
        outer = current_mode().stand_ins or {}
        # An enclosing transform hands on aliases of its own stand-ins.
        keys = {stand_in._node: key for key, stand_in in outer.items()}
        found: dict[int, Tensor] = {}
        for original, argument in zip(self._originals, self._inputs, strict=True):
            if argument is not None and isinstance(original, Tensor):
                if isinstance(original, Parameter):
                    found.setdefault(id(original), argument)
                elif original._node in keys:
                    found.setdefault(keys[original._node], argument)
        return {**outer, **found}

    def _watch(self, leaf: Any) -> Tensor | None:
        if leaf is None:
            return None
        tracer = current_mode().tracer
        if tracer is not None and isinstance(leaf, TracedFloat):
            leaf = tracer.adopt(leaf)  # type: ignore[arg-type]
        elif not isinstance(leaf, Tensor):
            array = np.asarray(unmasked(leaf, self._caller))
            leaf = wrap(array, None) if tracer is None else tracer.adopt(array)
        leaf = resolved(leaf)
        if leaf.dtype.kind not in "fc":
            raise TypeError(
                f"{self._caller} differentiates floating-point or complex arguments, not "
                f"{leaf.dtype}. Convert an integer with `float()` or `.astype(float)`, or leave "
                "it out of `argnums`."
            )
        if leaf._node is None or not current_mode().recording:
            node = Node(None, (), leaf.shape, leaf.dtype, self.level)
            alone: Tensor = leaf if leaf._slot is None else leaf.detach()
            return alone._with_node(node)
        node = Node(Argument(), (leaf._node,), leaf.shape, leaf.dtype, self.level)
        return wrap(leaf._data.view(), node) if leaf._slot is None else leaf._with_node(node)

    def _as_output(self, leaf: Any) -> Tensor:
        if isinstance(leaf, Tensor):
            return alias(leaf)
        if not isinstance(leaf, np.ndarray | np.generic | int | float | complex):
            raise TypeError(
                f"{self._caller}: the function must return arrays, not {type(leaf).__name__}."
            )
        return constant(np.asarray(leaf))

    def _traverse(self, outputs: Sequence[Tensor]) -> Traversal:
        roots = [output._node for output in outputs if output._node is not None]
        return Traversal(roots, self.targets, self.level)

    def nodes(self) -> list[Node]:
        """Those between the arguments and the results."""
        return self._traversal.inner

    def value(self) -> Any:
        leaves = (self.exported(output, self.differentiable) for output in self.outputs)
        return trees.unflatten(self.output_structure, leaves)

    def copied_value(self) -> Any:
        """For a tape that is kept. It may have saved the arrays, which the caller may overwrite."""
        return trees.map_leaves(lambda y: y.copy() if type(y) is np.ndarray else y, self.value())

    def aux(self) -> Any:
        def export(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return settled(leaf)
            leaf = resolved(leaf)
            keep = current_mode().recording and self._traverse([leaf]).reaches_outside
            self.differentiable |= keep  # Its graph must then outlive our pass.
            return self.exported(leaf, keep)

        return trees.map_leaves(export, self._aux)

    def exported(self, value: Value, keep_graph: bool, scalar: bool = True) -> Value:
        if isinstance(value, Tensor):
            if keep_graph:
                return alias(value)
            if value._slot is not None:
                return as_plain(value.detach())
            value = value._data
        if keep_graph:
            return constant(np.asarray(value))
        return value[()] if scalar and not value.ndim else value

    def gradients(self, grads: Sequence[Any], retain: bool) -> tuple[list[Value | None], bool]:
        """A gradient or None for each leaf of the arguments, and whether they have a graph."""
        seeds = [
            seed_for(output, grad, self._caller)
            for output, grad in zip(self.outputs, grads, strict=True)
            if output._node is not None
        ]
        differentiable = current_mode().recording and (
            self.differentiable or any(getattr(seed, "requires_grad", False) for seed in seeds)
        )
        if retain:
            self._traversal.keep()
        found: dict[Any, Value] = run_pass(self._traversal, seeds, retain, differentiable)
        return [None if x is None else found.get(x._node) for x in self._inputs], differentiable

    def pull_back(self, grads: Sequence[Any], retain: bool) -> tuple[Any, ...]:
        """One gradient for each argument, given one seed (or None, for ones) for each output."""
        found, differentiable = self.gradients(grads, retain)

        def gradient(x: Tensor | None, original: object, grad: Value | None) -> Value | None:
            if x is None:
                return None
            grad = np.zeros(x.shape, x.dtype) if grad is None else grad
            return self.exported(grad, differentiable, scalar=not isinstance(original, np.ndarray))

        leaves = map(gradient, self._inputs, self._originals, found)
        gradients: tuple[Any, ...] = trees.unflatten(self._argument_structure, leaves)
        return gradients
