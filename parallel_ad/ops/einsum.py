"""Einstein summation, as a chain of matrix products between pairs of operands."""

import math
import operator
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from parallel_ad.core.dispatch import implements
from parallel_ad.core.tensor import Value
from parallel_ad.ops.contraction_order import Order, cheapest_order
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.matmul import matmul
from parallel_ad.ops.numpy_types import Casting, DTypeLike
from parallel_ad.ops.reductions import summed

Labels = list[Hashable]


class Term(NamedTuple):
    """An operand, with a label for each axis."""

    value: Value
    labels: Labels

    def arranged(self, *groups: Labels) -> Value:
        """The value, with the axes of each group merged into one."""
        order = [self.labels.index(label) for group in groups for label in group]
        value = self.value if order == sorted(order) else self.value.transpose(order)
        sizes = self.sizes()
        return _reshaped(value, [math.prod(sizes[label] for label in group) for group in groups])

    def sizes(self) -> dict[Hashable, int]:
        return dict(zip(self.labels, self.value.shape, strict=True))


# Takes the place of an operand that has been multiplied into another.
_USED = Term(np.empty(()), [])


def _reshaped(value: Value, shape: Sequence[int]) -> Value:
    return value if value.shape == tuple(shape) else value.reshape(shape)


@implements(np.einsum)
def einsum(
    *operands: Any,
    optimize: object = False,
    dtype: DTypeLike = None,
    order: str = "K",
    casting: Casting = "safe",
) -> Value:
    """The order of the products is always chosen from the shapes, whatever `optimize` says."""
    values, subscripts, output = _parse(operands)
    dtype = np.result_type(*(x.dtype for x in values)) if dtype is None else np.dtype(dtype)
    terms = []
    for position, (value, labels) in enumerate(zip(values, subscripts, strict=True)):
        if not np.can_cast(value.dtype, dtype, casting):
            raise TypeError(f"einsum: cannot cast {value.dtype} to {dtype} with {casting=}.")
        labels = _expanded(labels, value.ndim - len(labels) + 1)
        if len(labels) != value.ndim:
            raise ValueError(
                f"einsum: operand {position} has shape {value.shape}, but {len(labels)} subscripts."
            )
        terms.append(Term(value.astype(dtype, copy=False), labels))
    result = contract(terms, _output_labels(output, terms), "einsum")
    return result.astype(dtype, copy=False)


def _parse(operands: Sequence[Any]) -> tuple[list[Value], list[Labels], Labels | None]:
    if not isinstance(operands[0], str):
        lists = [*operands[1::2], *operands[len(operands) // 2 * 2 :]]
        labels: list[Labels] = [[k if k is ... else operator.index(k) for k in x] for x in lists]
        output = labels.pop() if len(operands) % 2 else None
        return list(map(as_value, operands[:-1:2])), labels, output
    inputs, arrow, result = operands[0].replace(" ", "").partition("->")
    labels = list(map(_letters, inputs.split(",")))
    if len(labels) != len(operands) - 1:
        raise ValueError(
            f"einsum: {operands[0]!r} names {len(labels)} operands, but got {len(operands) - 1}."
        )
    return list(map(as_value, operands[1:])), labels, _letters(result) if arrow else None


def _letters(text: str) -> Labels:
    before, dots, after = text.partition("...")
    if not all(letter.isascii() and letter.isalpha() for letter in before + after):
        raise ValueError(f"einsum: subscripts are letters and at most one '...', not {text!r}.")
    return [*before, *[...] * bool(dots), *after]


def _expanded(labels: Labels, count: int) -> Labels:
    """Replace an ellipsis by `count` labels, numbered from the right as broadcasting does."""
    if ... not in labels:
        return labels
    at = labels.index(...)
    return [*labels[:at], *((..., k) for k in range(-count, 0)), *labels[at + 1 :]]


def _output_labels(output: Labels | None, terms: Sequence[Term]) -> Labels:
    counts: Counter[Any] = Counter(label for term in terms for label in term.labels)
    broadcast = sum(isinstance(label, tuple) for label in counts)
    if output is None:
        once = (label for label, n in counts.items() if n == 1 and not isinstance(label, tuple))
        output = [..., *sorted(once)]
    if broadcast and ... not in output:
        raise ValueError("einsum: the operands have axes under '...', so the output needs it too.")
    output = _expanded(output, broadcast)
    if len(set(output)) != len(output) or not counts.keys() >= set(output):
        raise ValueError("einsum: each output subscript must be in an input, and appear once.")
    return output


def contract(terms: Sequence[Term], output: Labels, caller: str) -> Value:
    """The product of the terms, summed over every label that is not in `output`."""
    terms = [_without_repeats(term, caller) for term in terms]
    sizes = _sizes(terms, caller)
    terms = [_without_stretched_axes(term, sizes) for term in terms]

    def needed_beyond(*positions: int) -> set[Hashable]:
        others = (term.labels for k, term in enumerate(terms) if k not in positions)
        return set(output).union(*others)

    terms = [_summed(term, needed_beyond(k)) for k, term in enumerate(terms)]
    for first, second in _order(terms, output, sizes):
        terms[first] = _product(terms[first], terms[second], needed_beyond(first, second))
        terms[second] = _USED
    return terms[0].arranged(*([label] for label in output))


def _order(terms: Sequence[Term], output: Labels, sizes: dict[Hashable, int]) -> Order:
    if len(terms) < 3:
        return [(0, 1)] * (len(terms) - 1)
    bits = {label: 1 << k for k, label in enumerate(sizes)}
    masks = tuple(sum(bits[label] for label in term.labels) for term in terms)
    return cheapest_order(masks, sum(bits[label] for label in output), tuple(sizes.values()))


def _without_repeats(term: Term, caller: str) -> Term:
    value, labels = term
    for label in [label for label, count in Counter(labels).items() for _ in range(count - 1)]:
        axes = [axis for axis, other in enumerate(labels) if other == label][:2]
        if value.shape[axes[0]] != value.shape[axes[1]]:
            raise ValueError(f"{caller}: {label!r} repeats on unequal axes of {term.value.shape}.")
        value = np.diagonal(value, 0, *axes)
        labels = [other for axis, other in enumerate(labels) if axis not in axes] + [label]
    return Term(value, labels)


def _sizes(terms: Sequence[Term], caller: str) -> dict[Hashable, int]:
    sizes: dict[Hashable, int] = {}
    for term in terms:
        for label, size in term.sizes().items():
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                shapes = ", ".join(str(term.value.shape) for term in terms)
                raise ValueError(
                    f"{caller}: shape mismatch among {shapes}: axes of length {sizes[label]} and "
                    f"{size} have the same subscript."
                )
    return sizes


def _without_stretched_axes(term: Term, sizes: dict[Hashable, int]) -> Term:
    kept = {label: size for label, size in term.sizes().items() if size == sizes[label]}
    return Term(_reshaped(term.value, list(kept.values())), list(kept))


def _summed(term: Term, needed: Collection[Hashable]) -> Term:
    axes = tuple(axis for axis, label in enumerate(term.labels) if label not in needed)
    if not axes:
        return term
    return Term(summed(term.value, axes), [label for label in term.labels if label in needed])


def _product(a: Term, b: Term, needed: Collection[Hashable]) -> Term:
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    stack = [batch] if batch else []
    if not inner:
        value = a.arranged(*stack, rows, []) * b.arranged(*stack, [], columns)
    elif batch and not rows and not columns:  # Many dot products, too thin for BLAS.
        value = summed(a.arranged(batch, inner) * b.arranged(batch, inner), (1,))
    else:
        value = matmul(a.arranged(*stack, rows, inner), b.arranged(*stack, inner, columns))
    labels, sizes = batch + rows + columns, a.sizes() | b.sizes()
    return Term(_reshaped(value, [sizes[label] for label in labels]), labels)
