"""Takes apart the containers that loops, branches and `vmap` are given, and checks what returns."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from parallel_ad import trees
from parallel_ad.arrays import unmasked
from parallel_ad.core.mode import current_mode
from parallel_ad.core.node import Leaf
from parallel_ad.core.tensor import Operand, Tensor, Value, alias, outline, settled
from parallel_ad.ir.bodies import is_array
from parallel_ad.ir.graph import Var, chosen, spread
from parallel_ad.ir.numbers import is_number, number
from parallel_ad.ops.shapes import Reshape
from parallel_ad.stand_ins.pieces import Sharded, first_part
from parallel_ad.trees import Tree


class ArrayTree:
    """The arrays in a container, and how to put others in their places. None holds no array."""

    def __init__(self, tree: Tree, what: str) -> None:
        leaves, self._structure = trees.flatten(tree)
        self._present = [leaf is not None for leaf in leaves]
        self._dense = all(self._present)
        self.arrays = [_array(leaf, what) for leaf in leaves if leaf is not None]

    @property
    def objects(self) -> list[object]:
        """What a body can reach through it besides arrays, for the check of its purity."""
        return trees.objects_in(self._structure)

    def of(self, arrays: Iterable[Operand]) -> Tree:
        leaves = arrays if self._dense else spread(arrays, self._present)
        return trees.unflatten(self._structure, leaves)

    def arrays_in(self, tree: Tree, what: str) -> list[Value]:
        """The arrays of a container that must be nested like this one."""
        try:
            leaves = self.parts_of(tree)
        except ValueError as error:
            raise TypeError(f"{what} is nested differently: {error}") from None
        for place, (leaf, present) in enumerate(zip(leaves, self._present, strict=True)):
            if present != (leaf is not None) or trees.is_container(leaf):
                found, expected = type(leaf).__name__, "an array" if present else "None"
                path = trees.paths(self._structure)[place]
                raise TypeError(f"{what}{path} must be {expected}, not {found}.")
        return [_array(leaf, what) for leaf in leaves if leaf is not None]

    def parts_of(self, tree: Tree) -> list[Tree]:
        return trees.flatten_like(self._structure, tree, "it", exactly=True)

    def path(self, position: int) -> str:
        """How to index the container for one of its arrays."""
        return chosen(trees.paths(self._structure), self._present)[position]


def _array(leaf: Tree, what: str) -> Value:
    if not (type(leaf) is np.ndarray or isinstance(leaf, Tensor) or is_number(leaf)):
        leaf = unmasked(leaf, f"Taking apart {what}")
        if (array := np.asarray(leaf)).dtype.kind not in "biufc":
            raise TypeError(
                f"{what} must hold arrays and numbers, in dicts, lists, tuples or dataclasses, "
                f"not {type(leaf).__name__}."
            )
        if not is_array(leaf):
            return array
    return leaf  # type: ignore[no-any-return]


def describe(value: Value) -> str:
    return f"{np.result_type(outline(value))}{list(np.shape(value))}"


def traced(value: Any) -> Value:
    """While recording, any array as a Tensor, since NumPy calls on an ndarray are not recorded."""
    tracer = current_mode().tracer
    if tracer is None or is_number(value):
        return value  # type: ignore[no-any-return]  # Callers treat a scalar as a 0-d array.
    return alias(value if type(value) is Sharded else tracer.adopt(value))


def own(value: Value) -> Value:
    """A copy for an eager body or branch. As when traced, an assignment to it stays inside."""
    if isinstance(value, np.ndarray):
        return value.__copy__()  # It keeps the order in memory, and a WorkArray stays one.
    if isinstance(getattr(first_part(value), "_node", None), Leaf) and current_mode().recording:
        return Reshape.apply(value, shape=value.shape)  # A leaf cannot be assigned to.
    return alias(value)


def or_zeros(grad: Value | None, var: Var) -> Value:
    return np.broadcast_to(traced(var.dtype.type(0)), var.shape) if grad is None else grad


def takes_dtype(value: Value, other: Value) -> bool:
    """Whether `value` is a Python number that NumPy would give the dtype of `other`."""
    if not is_number(value) or np.ndim(other):
        return False
    dtype = np.result_type(outline(other))
    return bool(np.result_type(np.asarray(outline(value)).item(), dtype) == dtype)


def converted(value: Value, like: Value) -> Value:
    """A Python number in the dtype of `like`, and a Python number again only if that is one."""
    dtype = np.result_type(outline(like))
    if getattr(value, "_is_pending", False) and dtype.kind in "iu":
        value = settled(value)  # It may not fit.
    if isinstance(value, Tensor):
        value = value.astype(dtype)
        return number(value) if is_number(like) else value
    result: Value = dtype.type(value).item() if is_number(like) else dtype.type(value)
    return result


def as_given(value: Value, like: Value) -> Value:
    """An Operation's result in the form that the function gave: a Python number if `like` is."""
    if isinstance(value, Tensor):
        return number(value) if is_number(like) and value._slot is not None else value
    return value.item() if is_number(like) else value[()] if not value.ndim else value


def as_predicate(value: Operand, what: str) -> Tensor | np.bool:
    if not is_array(value) or np.size(value) != 1:
        found = f"shape {np.shape(value)}" if is_array(value) else type(value).__name__
        raise TypeError(
            f"{what} must be a single truth value, not {found}. Use `.any()` or `.all()`, or "
            "np.where or pad.vmap to choose element by element."
        )
    value = traced(value) if isinstance(value, np.ndarray) else value
    if not isinstance(value, Tensor):
        return np.bool(np.asarray(value).item())
    value = value.reshape(()) if value.ndim else value
    return value if value.dtype.kind == "b" else value != 0


def objects_among(tree: Tree) -> list[object]:
    """All that it holds but arrays, which the check of a body's purity must be able to reach."""
    leaves, structure = trees.flatten(tree)
    return [*(x for x in leaves if not is_array(x)), *trees.objects_in(structure)]
