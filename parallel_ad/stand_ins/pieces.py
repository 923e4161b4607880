"""A Tensor that `data_parallel` holds in pieces, one for each shard.

It stands for the whole value, and whatever asks for its array or its node gets the whole one's. So
code that knows nothing of shards still works, and only pays for joining the pieces.
"""

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from parallel_ad.arrays import Array, DType, Shape
from parallel_ad.core.mode import Tracer, current_mode
from parallel_ad.core.node import Node
from parallel_ad.core.pending import Pending, set_class
from parallel_ad.core.tensor import Tensor, alias

T = TypeVar("T")


class Cut(NamedTuple):
    """Where the samples are: along `axis`, which is (outer, samples, inner) flattened."""

    axis: int
    outer: int = 1
    inner: int = 1

    def shape(self, shape: Shape, samples: int) -> Shape:
        """The shape of the same value with another number of samples."""
        return (*shape[: self.axis], self.outer * samples * self.inner, *shape[self.axis + 1 :])

    def along(self, axis: int) -> "Cut":
        return self if axis == self.axis else Cut(axis, self.outer, self.inner)


class Joiner(Protocol):
    #: What was recording when the shards were made.
    tracer: Tracer | None
    #: Whether a process has just one sample, so that its part does not show the whole's strides.
    hides_layout: bool

    def joined(self, pieces: Sequence[Tensor], cut: Cut) -> Tensor: ...


class Pieces:
    """The parts of a value of this `shape` that this process has. They never change."""

    __slots__ = ("_whole", "cut", "owner", "parts", "shape")

    def __init__(self, owner: Joiner, parts: Sequence[Tensor], cut: Cut, shape: Shape) -> None:
        self.owner, self.parts, self.cut, self.shape = owner, parts, cut, shape
        self._whole: Tensor | None = None

    def whole(self) -> Tensor:
        if self._whole is None:
            self._whole = self.owner.joined(self.parts, self.cut)
        return self._whole

    def may_be_a_copy_of(self, base: "Pieces") -> bool:
        """For a reshape of `base`: whether the parts cannot tell if NumPy would give a view."""
        merges_samples = self.cut.outer > base.cut.outer or self.cut.inner > base.cut.inner
        return merges_samples and self.owner.hides_layout

    def like(self, parts: Iterable[Tensor]) -> "Sharded":
        return Pieces(self.owner, list(parts), self.cut, self.shape).tensor()

    def tensor(self) -> "Sharded":
        tensor = object.__new__(Sharded)
        tensor.pieces = self  # type: ignore[misc]
        return tensor


def _of_the_whole(name: str) -> Any:
    def assign(tensor: "Sharded", value: object) -> None:
        setattr(tensor.join(), name, value)

    return property(lambda tensor: getattr(tensor.pieces.whole(), name), assign)


class Sharded(Tensor):
    """It adds no slot, so that an assignment can change its class to Tensor."""

    __slots__ = ()
    _in_pieces = True
    pieces: Pieces = vars(Tensor)["_slot"]
    _data, _node, _slot = map(_of_the_whole, ("_data", "_node", "_slot"))

    def join(self) -> Tensor:
        """Become the whole value."""
        become(self, self.pieces.whole())
        return self

    shape: Shape = property(lambda self: self.pieces.shape)  # type: ignore[assignment]
    dtype: DType = property(lambda self: self.pieces.parts[0].dtype)  # type: ignore[assignment]
    ndim: int = property(lambda self: len(self.pieces.shape))  # type: ignore[assignment]
    size: int = property(lambda self: math.prod(self.pieces.shape))  # type: ignore[assignment]

    @property
    def requires_grad(self) -> bool:
        return self.pieces.parts[0].requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.join().requires_grad = wanted

    def detach(self) -> Tensor:
        if current_mode().tracer is not self.pieces.owner.tracer:
            return super().detach()
        return self.pieces.like(part.detach() for part in self.pieces.parts)

    def _in_the_same_pieces(self) -> Tensor | None:
        return self.pieces.tensor() if current_mode().tracer is self.pieces.owner.tracer else None

    def _outline(self) -> Array:
        return np.broadcast_to(np.zeros((), self.dtype), self.shape)

    def _memory(self) -> Array:
        return self.pieces.parts[0]._memory()

    def _with_node(self, node: Node | None) -> Tensor:
        return self.pieces.whole()._with_node(node)

    def _read(self, how: str) -> Array:
        return self.join()._read(how)  # The caller may write to it, which pieces would not show.

    def __reduce__(self) -> Any:
        return self.join().__reduce__()

    def __repr__(self) -> str:
        return repr(self.pieces.whole())


def whole(value: T) -> T | Tensor:
    return value.pieces.whole() if type(value) is Sharded else value  # type: ignore[attr-defined]


def first_part(value: T) -> T | Tensor:
    """For asking whether a value has a graph, or is traced, without joining it."""
    return value.pieces.parts[0] if type(value) is Sharded else value  # type: ignore[attr-defined]


def become(tensor: Tensor, value: Tensor) -> None:
    """Give `tensor` the array of `value` and its place in the graph, in pieces if it has them."""
    if type(tensor) is Tensor or tensor._in_pieces or tensor._is_pending:
        if value._in_pieces:
            pieces = value.pieces  # type: ignore[attr-defined]
            set_class(tensor, Tensor)
            tensor._data, tensor._node, tensor._slot = value._outline(), None, pieces
            set_class(tensor, Sharded)
            return
        if isinstance(value, Pending):
            # A stand-in for an array stays one, unless it is given a graph.
            is_plain = type(tensor) is not Pending and tensor._is_pending and value._node is None
            cell, node, kind = value._cell, value._node, type(tensor) if is_plain else Pending
            if not tensor._is_pending:
                cell.call.tensors.append(weakref.ref(tensor))  # type: ignore[arg-type]
            link = getattr(tensor, "_link", None)
            set_class(tensor, kind)
            tensor._cell, tensor._node, tensor._backing, tensor._link = cell, node, None, link  # type: ignore[attr-defined]
            return
        set_class(tensor, Tensor)
    tensor._data, tensor._node, tensor._slot = value._data, value._node, value._slot


def in_parts(values: Sequence[object]) -> tuple[list[Any], Callable[[Iterable[Any]], list[Any]]]:
    """The values with each Sharded one as its parts, and how to put such a list together again."""
    found = [x.pieces if type(x) is Sharded else None for x in values]
    pairs = zip(values, found, strict=True)

    def together(parts: Iterable[Any]) -> list[Any]:
        rest = iter(parts)
        return [x.like(alias(next(rest)) for _ in x.parts) if x else next(rest) for x in found]

    return [part for x, pieces in pairs for part in (pieces.parts if pieces else [x])], together
