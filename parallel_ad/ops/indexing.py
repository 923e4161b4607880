"""Indexing, and the scattering that is its gradient.

An index is split into a *template* and its arrays. The arrays are inputs of the operation, so
they are copied when saved and read at every call of a compiled function.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from functools import partial
from types import EllipsisType, NoneType
from typing import Any, ClassVar, NamedTuple, Self, cast

import numpy as np

from parallel_ad.arrays import Array, DType, Shape
from parallel_ad.core.deferred import Deferred
from parallel_ad.core.dispatch import implements
from parallel_ad.core.mode import current_mode
from parallel_ad.core.node import REWRITTEN, Node
from parallel_ad.core.operation import Builtin, Gradients, InputGradient
from parallel_ad.core.ownership import is_donatable
from parallel_ad.core.tensor import Tensor, Value, alias, known
from parallel_ad.core.views import REUSED_BYTES, Loan, ViewKind, as_view
from parallel_ad.kernels.lookup import add_at, add_rows, fold_rows, placed
from parallel_ad.ops.batching import ONE_BY_ONE, Batched, all_batched, batch_size, with_rank
from parallel_ad.ops.numpy_types import moveaxis
from parallel_ad.ops.traced_slices import with_traced_slices
from parallel_ad.state.effects import is_eager

Template = tuple[Any, ...]
#: Marks the place of an array in a template.
ARRAY = "array"
_FEW_ELEMENTS = 1024


def _is_integer(item: object) -> bool:
    """Whether this is a Tensor where NumPy would have an integer scalar, as from `argmax`."""
    return isinstance(item, Tensor) and not item.ndim and item.dtype.kind in "iu"


def split_index(index: object, shape: Shape) -> tuple[Template, list[Value]]:
    """For an array of this shape."""
    items = index if isinstance(index, tuple) else (index,)
    template: list[Any] = []
    arrays = []
    for item in with_traced_slices(items, shape) or items:
        if type(item) is int or item is None or item is Ellipsis:
            template.append(item)
        elif isinstance(item, slice):
            bounds = item.start, item.stop, item.step
            template.append(slice(*(n if n is None else operator.index(n) for n in bounds)))
        elif known(item) is not None if _is_integer(item) else isinstance(item, np.integer):
            template.append(int(item))
        else:
            array = item if isinstance(item, Tensor | np.ndarray) else np.asarray(item)
            template.append(ARRAY)
            arrays.append(array.astype(np.intp) if array is not item and not array.size else array)
    return tuple(template), arrays


def _is_basic(index: object) -> bool:
    """Whether NumPy would give a view."""
    items = index if isinstance(index, tuple) else (index,)
    kinds = slice, int, np.integer, NoneType, EllipsisType
    return all(_is_integer(x) or (isinstance(x, kinds) and not isinstance(x, bool)) for x in items)


def join_index(template: Template, arrays: Iterator[Value | int]) -> tuple[Any, ...]:
    return tuple(next(arrays) if item is ARRAY else item for item in template)


class BatchedIndex(NamedTuple):
    """An index rewritten for `vmap`, so that one lookup serves every member of the batch."""

    template: Template
    arrays: Sequence[Value]
    #: The transposition of the indexed result that gives the batch axis, then a member's axes.
    axes: list[int]

    def in_order(self, picked: Value) -> Value:
        return picked if self.axes == sorted(self.axes) else picked.transpose(self.axes)

    def to_store(self, value: Value, batched: bool) -> Value:
        """`value`, reshaped and transposed to be assigned at this index."""
        own = np.shape(value)[batched:]
        own = (1,) * (len(self.axes) - 1) + own
        shape = (len(value) if batched else 1, *own[len(own) - len(self.axes) + 1 :])
        value = value if np.shape(value) == shape else np.reshape(value, shape)
        back = np.argsort(self.axes).tolist()
        return value if back == self.axes == sorted(back) else value.transpose(back)


def batched_index(
    template: Template, arrays: Sequence[Value], batched: Batched, ndim: int, size: int | None
) -> BatchedIndex | None:
    """The index for an array whose members have `ndim` axes. `size` is None if it is not batched.

    Returns None if a boolean index differs between members, since then shapes may too.
    """
    each = [(x.ndim, x.dtype.kind == "b", flag) for x, flag in zip(arrays, batched, strict=True)]
    if any(is_mask and (flag or not rank) for rank, is_mask, flag in each):
        return None
    picks = max((1 if is_mask else rank - flag for rank, is_mask, flag in each), default=0)
    named = [k for k, item in enumerate(template) if item is ARRAY or type(item) is int]
    taken = len(named) + sum(rank - 1 for rank, is_mask, _ in each if is_mask)
    rest = ndim - taken + sum(item is None for item in template)
    # Advanced indexing leaves the arrays' axes in place if adjacent, and else puts them first.
    together = not arrays or named[-1] - named[0] < len(named)
    before = named[0] if arrays and together else 0
    if any(item is Ellipsis for item in template[:before]):
        before += rest - (len(template) - len(named))

    def to_front(axis: int) -> list[int]:
        return [axis, *(k for k in range(1 + picks + rest) if k != axis)]

    if not any(batched):
        return BatchedIndex((slice(None), *template), arrays, to_front(0 if together else picks))
    arrays = [with_rank(x, picks) if flag else x for x, flag in zip(arrays, batched, strict=True)]
    if size is None:
        return BatchedIndex(template, arrays, to_front(before))
    others = range(1 + picks, 1 + picks + rest)
    axes = [0, *others[:before], *range(1, 1 + picks), *others[before:]]
    return BatchedIndex((ARRAY, *template), [with_rank(np.arange(size), picks), *arrays], axes)


class Index(Builtin):
    def __init__(self, template: Template) -> None:
        self.template = template

    def forward(self, x: Array, *arrays: Array) -> Any:
        if not arrays:
            return x[self.template]
        self.save(*arrays)
        return x[join_index(self.template, iter(arrays))]

    def backward(self, grad: Value, *arrays: Value) -> Gradients:
        return Scattered(grad, self.template, arrays), *[None] * len(arrays)

    def batch(self, batched: Batched, x: Value, *arrays: Value) -> Value:
        size = len(x) if batched[0] else None
        index = batched_index(self.template, arrays, batched[1:], x.ndim - batched[0], size)
        if index is None:
            return ONE_BY_ONE
        return index.in_order(self.again(x, *index.arrays, template=index.template))


@implements("__getitem__")
def getitem(x: Value, index: object) -> Value:
    if type(index) is int:
        template: Template = (index,)
    else:
        template, arrays = split_index(index, x.shape)
        if arrays:
            y = Index.apply(x, *arrays, template=template)
            if y.ndim and _is_basic(index):
                as_view(y, x, SLICED_AT_TRACED, (template, list(map(alias, arrays)), _kept(index)))
            return y
    y = Index.apply(x, template=template)
    # In NumPy a single element is a scalar, not a view.
    if isinstance(x, Tensor) and (y.ndim or Ellipsis in template):
        as_view(y, x, SLICED, template)
    return y


class Lookup(Builtin):
    """`weight[indices]`, except that a negative index is an error and one row may be frozen."""

    def __init__(self, frozen: int | None) -> None:
        self.frozen = frozen

    def forward(self, weight: Array, indices: Array) -> Array:
        if (outside := (indices < 0) | (indices >= len(weight))).any():
            raise IndexError(f"index {indices[outside][0]} is not from 0 to {len(weight) - 1}.")
        self.save(indices)
        return weight.take(indices, axis=0)

    def backward(self, grad: Value, indices: Value) -> Gradients:
        return lookup_gradient(indices, grad, self.frozen), None

    def batch(self, batched: Batched, weight: Value, indices: Value) -> Value:
        if not batched[0]:
            return self.again(weight, indices)
        # The tables go side by side, and each member then takes its own part of the rows.
        rows = self.again(weight.swapaxes(0, 1).reshape(weight.shape[1], -1), indices)
        rows = rows.reshape(*indices.shape, len(weight), *weight.shape[2:])
        rows = moveaxis(rows, indices.ndim, 0)
        return rows[(np.arange(len(weight)),) * 2] if batched[1] else rows


def along(axis: int, index: object) -> tuple[Any, ...]:
    """The index that applies `index` to one axis, which is not negative."""
    return (*[slice(None)] * axis, index)


class Assign(Builtin):
    """A copy of `x` with `value` at an index. The inputs after those two are the index arrays."""

    overwrites: ClassVar[bool] = False

    def __init__(self, template: Template) -> None:
        self.template = template

    def forward(self, x: Array, value: Array, *arrays: Array) -> Array:
        self.save(*arrays)
        self.value_ndim = value.ndim
        y = x if self.overwrites else x.copy("K")
        y[join_index(self.template, iter(arrays))] = value
        return y

    def backward(self, grad: Value, *arrays: Value) -> Gradients:
        is_large = type(grad) is np.ndarray and grad.nbytes >= REUSED_BYTES

        def in_value() -> Value:
            picked = Index.apply(grad, *arrays, template=self.template)
            if any(array.dtype.kind != "b" and array.size > 1 for array in arrays):
                last = IsLast.apply(*arrays, shape=grad.shape, template=self.template)
                picked = np.where(last, picked, np.zeros((), picked.dtype))
            if type(picked) is np.ndarray and is_large:  # A view would keep `grad` from reuse.
                picked = picked.copy()
            missing = self.value_ndim - picked.ndim
            return picked[(None,) * missing] if missing > 0 else picked

        in_x: InputGradient
        if is_large and is_eager() and not current_mode().recording:
            in_x = Cleared(cast(Array, grad), join_index(self.template, iter(arrays)))
        else:
            in_x = partial(
                Assign.apply, grad, np.zeros((), grad.dtype), *arrays, template=self.template
            )
        return in_x, in_value, *[None] * len(arrays)

    def batch(self, batched: Batched, x: Value, value: Value, *arrays: Value) -> Value:
        x = all_batched(batched, (x, value, *arrays))[0]
        if (index := batched_index(self.template, arrays, batched[2:], x.ndim - 1, len(x))) is None:
            return ONE_BY_ONE
        value = index.to_store(value, batched[1])
        return self.again(x, value, *index.arrays, template=index.template)


class _Overwrite(Assign):
    """In eager mode, for an array that nothing else could see."""

    _name, overwrites = "Assign", True


def assigned(x: Value, value: Value, *arrays: Value, template: Template) -> Value:
    """`Assign`. It may overwrite `x`, if that is the old value of a Tensor being updated."""
    if type(loan := getattr(x, "_link", None)) is not Loan:
        return Assign.apply(x, value, *arrays, template=template)
    y: Any = (_Overwrite if loan.is_free() else Assign).apply(x, value, *arrays, template=template)
    if y._node is not None:
        y._node.borrowed = REWRITTEN
    return cast(Value, y)


class Cleared(Deferred):
    """A gradient with zeros at an index. By the time it is added up, it may be cleared in place."""

    __slots__ = ("grad", "index", "size")

    def __init__(self, grad: Array, index: tuple[Any, ...]) -> None:
        self.grad, self.index, self.size = grad, index, grad.size

    @classmethod
    def total(cls, parts: Sequence[Self], node: Node) -> Value:
        arrays = [part.grad if is_donatable(part, "grad") else part.grad.copy() for part in parts]
        for array, part in zip(arrays, parts, strict=True):
            array[part.index] = 0
        return functools.reduce(operator.iadd, arrays)


class IsLast(Builtin):
    """A mask of the assigned values that survive: where an index repeats, the last write wins."""

    def __init__(self, shape: Shape, template: Template) -> None:
        self.shape, self.template = shape, template

    def forward(self, *arrays: Array) -> Array:
        index, places = join_index(self.template, iter(arrays)), np.empty(self.shape, np.intp)
        picked = places[index]
        numbers = np.arange(picked.size).reshape(picked.shape)
        places[index] = numbers
        return np.asarray(places[index] == numbers)

    def batch(self, batched: Batched, *arrays: Value) -> Value:
        size = batch_size(batched, arrays)
        if (index := batched_index(self.template, arrays, batched, len(self.shape), size)) is None:
            return ONE_BY_ONE
        shape = (size, *self.shape)
        return index.in_order(self.again(*index.arrays, shape=shape, template=index.template))


def _at_traced(base: Value, index: tuple[Any, ...]) -> Any:
    """`index` has the template, its arrays, and the basic index that they stand for."""
    if type(base) is np.ndarray:  # NumPy gives a view for an int, but a copy for a 0-d array.
        return base[tuple([int(x) if _is_integer(x) else x for x in index[2]])]
    return Index.apply(base, *index[1], template=index[0])


def _kept(index: object) -> tuple[Any, ...]:
    """A basic index that no later assignment changes."""
    items = index if isinstance(index, tuple) else (index,)
    return tuple(
        [
            slice(alias(x.start), alias(x.stop), x.step) if isinstance(x, slice) else alias(x)
            for x in items
        ]
    )


SLICED = ViewKind(
    lambda base, template: Index.apply(base, template=template),
    lambda base, template, new: assigned(base, new, template=template),
)
SLICED_AT_TRACED = ViewKind(
    _at_traced, lambda base, index, new: Assign.apply(base, new, *index[1], template=index[0])
)


class Scatter(Builtin):
    """Zeros, plus each value at its index. The inputs are the values, then the index arrays."""

    def __init__(self, templates: Sequence[Template], shape: Shape, dtype: DType) -> None:
        self.templates, self.shape, self.dtype = templates, shape, dtype

    def forward(self, *inputs: Array) -> Array:
        self.save(*inputs[len(self.templates) :])
        return add_into(np.zeros(self.shape, self.dtype), self.templates, inputs)

    def backward(self, grad: Value, *arrays: Value) -> Gradients:
        remaining = iter(arrays)
        picks = [partial(getitem, grad, join_index(t, remaining)) for t in self.templates]
        return *picks, *[None] * len(arrays)

    def batch(self, batched: Batched, *inputs: Value) -> Value:
        size, start = batch_size(batched, inputs), len(self.templates)
        values, templates, arrays = [], [], list[Value]()
        for template, value in zip(self.templates, all_batched(batched, inputs), strict=False):
            own = slice(start, start := start + template.count(ARRAY))
            index = batched_index(template, inputs[own], batched[own], len(self.shape), size)
            if index is None:
                return ONE_BY_ONE
            values.append(index.to_store(value, batched=True))
            templates.append(index.template)
            arrays += index.arrays
        return self.again(*values, *arrays, templates=templates, shape=(size, *self.shape))


class ScatterAdd(Builtin):
    """A first input, plus the Scatter of the others. Only the compiler makes it."""

    def __init__(self, templates: Sequence[Template]) -> None:
        self.templates = templates

    def forward(self, x: Array, *inputs: Array) -> Array:
        return add_into(x.copy(), self.templates, inputs)


def add_into(total: Array, templates: Sequence[Template], inputs: Sequence[Array]) -> Array:
    """Add to an array in C order, in place. The inputs are those of a Scatter."""
    remaining = iter(inputs[len(templates) :])
    for template, value in zip(templates, inputs, strict=False):
        if ARRAY in template:
            _add_at(total, join_index(template, remaining), value)
        else:
            total[template] += value
    return total


def _picks_rows(index: tuple[Any, ...], ndim: int) -> bool:
    """Whether it is integer arrays, for the first axis or for all."""
    for item in index:
        if not isinstance(item, np.ndarray) or item.dtype.kind == "b":
            return False
    return len(index) in (1, ndim)


def _add_at(total: Array, index: tuple[Any, ...], value: Array) -> None:
    is_few = value.size < _FEW_ELEMENTS and len(index) == total.ndim
    if is_few or not value.size or not _picks_rows(index, total.ndim):
        add_at(total, index, value)
        return
    # Whole rows or many elements, for which `np.add.at` is slow, and on one thread.
    rows, count = placed(index[0], -len(total), len(total)), len(total)
    for item, length in zip(index[1:], total.shape[1:], strict=False):
        rows, count = rows * length + placed(item, -length, length), count * length
    table, rows = total.reshape(count, -1), rows.reshape(-1)
    if add_rows.ufunc and total.dtype.char in "fd" and value.dtype == total.dtype:
        fold_rows(add_rows, value.reshape(len(rows), -1), rows, table, table)
    else:
        positions = rows[:, None] * table.shape[1] + np.arange(table.shape[1])
        add_at(total.reshape(-1), positions.reshape(-1), value.reshape(-1))


class Scattered(Deferred):
    """The gradient of one lookup, deferred so that many are added into one array of zeros."""

    __slots__ = ("arrays", "grad", "size", "template")

    def __init__(self, grad: Value, template: Template, arrays: Sequence[Value]) -> None:
        self.grad, self.template, self.arrays = grad, template, arrays
        self.size = grad.size

    @classmethod
    def total(cls, parts: Sequence[Self], node: Node) -> Value:
        return Scatter.apply(
            *(part.grad for part in parts),
            *(array for part in parts for array in part.arrays),
            templates=[part.template for part in parts],
            shape=node.shape,
            dtype=node.dtype,
        )

    @classmethod
    def add_into(cls, total: Array, parts: Sequence[Self]) -> bool:
        inputs: list[Any] = [
            *(part.grad for part in parts),
            *(x for part in parts for x in part.arrays),
        ]
        if total.flags.c_contiguous and not any(isinstance(x, Tensor) for x in inputs):
            add_into(total, [part.template for part in parts], inputs)
            return True
        return False


def lookup_gradient(indices: Value, grad: Value, frozen: int | None) -> Scattered:
    if frozen is not None:
        grad = np.where((indices == frozen)[..., None], 0.0, grad)
    return Scattered(grad, (ARRAY,), (indices,))
