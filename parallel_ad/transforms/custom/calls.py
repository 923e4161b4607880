"""One call of a function with a custom rule, as functions of flat lists of arrays."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np

from parallel_ad import trees
from parallel_ad.core.tensor import Tensor, Value, alias, outline
from parallel_ad.ir.bodies import is_array
from parallel_ad.ir.graph import Grads, Var, chosen, merged, spread
from parallel_ad.ir.numbers import is_number
from parallel_ad.ops.joining import as_value
from parallel_ad.transforms.containers import own
from parallel_ad.transforms.custom.transposition import OF_TANGENTS, Pullback, transposed_rule
from parallel_ad.transforms.signatures import Function
from parallel_ad.transforms.tangents import fitted_to
from parallel_ad.trees import Structure, Tree


class FlatResult:
    """What the function returned. Its `arrays` are the leaves that can have a derivative."""

    def __init__(self, tree: Tree) -> None:
        self.leaves, self.structure = trees.flatten(tree)
        self._inexact = list(map(_is_inexact, self.leaves))
        self.arrays: list[Value] = [as_value(x) for x in chosen(self.leaves, self._inexact)]

    def of(self, arrays: Iterable[Value]) -> Tree:
        return trees.unflatten(self.structure, merged(arrays, self._inexact, self.leaves))

    def gradient(self, arrays: Iterable[Value]) -> Tree:
        return trees.unflatten(self.structure, spread(arrays, self._inexact))

    def derivatives_in(self, tree: Tree, what: str) -> Grads:
        found = chosen(_leaves_like(self.structure, tree, what), self._inexact)
        return [_fitting(x, like, what) for x, like in zip(found, self.arrays, strict=True)]


class CustomCall:
    """Its `values` are the arguments' floating-point Tensors, except at the `static` positions."""

    def __init__(
        self,
        name: str,
        function: Function,
        rules: Sequence[Function],
        args: Sequence[Tree],
        static: Sequence[int],
    ) -> None:
        self.name, self._function, self._rules = name, function, rules
        self._is_dynamic = [k not in static for k in range(len(args))]
        self._static = [args[k] for k in static]
        leaves, self._structure = trees.flatten(tuple(chosen(args, self._is_dynamic)))
        self._varies = [
            isinstance(x, Tensor) and _is_inexact(x) and not is_number(x) for x in leaves
        ]
        self._leaves: list[Any] = [
            None if flag else x for x, flag in zip(leaves, self._varies, strict=True)
        ]
        self.values: list[Tensor] = [alias(x) for x in chosen(leaves, self._varies)]

    def _dynamic(self, values: Iterable[Value]) -> tuple[Tree, ...]:
        """The arguments, as copies that the user's code may assign to, or keep."""
        leaves = map(own, merged(values, self._varies, self._leaves))
        return cast(tuple[Tree, ...], trees.unflatten(self._structure, leaves))

    def _all(self, values: Iterable[Value]) -> list[Tree]:
        sources = iter(self._static), iter(self._dynamic(values))
        return [next(sources[flag]) for flag in self._is_dynamic]

    def result(self, values: Iterable[Value]) -> Tree:
        return self._function(*self._all(values))

    def function(self, *values: Value) -> FlatResult:
        return FlatResult(self.result(values))

    def linearised(self, values: Sequence[Value]) -> tuple[FlatResult, Pullback]:
        raise NotImplementedError

    def _pair(self, result: Tree, what: str) -> Sequence[Tree]:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"{self.name}: {what}, not {type(result).__name__}.")
        return result


class VjpCall(CustomCall):
    def linearised(self, values: Sequence[Value]) -> tuple[FlatResult, Pullback]:
        forward, backward = self._rules
        tree, residuals = self._pair(
            forward(*self._all(values)), "fwd must return a pair, (result, residuals)"
        )
        result, like = FlatResult(tree), [Var(x.shape, x.dtype) for x in values]
        count, what = sum(self._is_dynamic), f"{self.name}: a gradient"

        def pullback(seeds: Sequence[Value]) -> Grads:
            found = backward(*self._static, residuals, result.gradient(seeds))
            if not isinstance(found, tuple | list) or len(found) != count:
                raise TypeError(
                    f"{self.name}: bwd must return a tuple with a gradient or None for each of its "
                    f"{count} arguments. For one, write `(gradient,)`."
                )
            leaves = chosen(_leaves_like(self._structure, found, what), self._varies)
            return [_fitting(x, var, what) for x, var in zip(leaves, like, strict=True)]

        return result, pullback


class JvpCall(CustomCall):
    def pushed(
        self, values: Sequence[Value], tangents: Sequence[Value]
    ) -> tuple[FlatResult, Grads]:
        zeros = [
            np.zeros(np.shape(x), np.result_type(x, 0.0))[()] if is_array(x) else None
            for x in self._leaves
        ]
        directions = trees.unflatten(self._structure, merged(tangents, self._varies, zeros))
        found = self._rules[0](*self._static, self._dynamic(values), directions)
        tree, tangent = self._pair(found, "the rule must return a pair, (result, tangent)")
        result = FlatResult(tree)
        return result, result.derivatives_in(tangent, f"{self.name}: a tangent")

    def linearised(self, values: Sequence[Value]) -> tuple[FlatResult, Pullback]:
        results = []

        def linear(*tangents: Value) -> Grads:
            result, pushed = self.pushed(values, tangents)
            results.append(result)
            return pushed

        pullback = transposed_rule(linear, values, self.name, OF_TANGENTS)
        return results[0], pullback


def _is_inexact(leaf: Any) -> bool:
    return is_array(leaf) and np.result_type(outline(leaf)).kind in "fc"


def _leaves_like(structure: Structure, tree: Tree, what: str) -> list[Any]:
    """As `flatten_like`, except that None may stand for all of a container."""
    if tree is None:
        return [None] * len(trees.paths(structure))
    if structure is None:
        return [tree]
    kind, keys, children = structure
    parts = trees.flatten_like((kind, keys, (None,) * len(children)), tree, what)
    return [
        leaf
        for child, part in zip(children, parts, strict=True)
        for leaf in _leaves_like(child, part, what)
    ]


def _fitting(derivative: Any, like: Value | Var, what: str) -> Value | None:
    if derivative is None:
        return None
    if (value := as_value(derivative)).shape != like.shape:
        raise ValueError(f"{what} has shape {value.shape}, for a value of shape {like.shape}.")
    return fitted_to(value, like)
