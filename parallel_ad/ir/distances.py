"""Finds that two traced integers are a fixed distance apart, as `i` and `i + 3` are."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias, cast

from parallel_ad.ir.graph import Literal, Step
from parallel_ad.ir.replay import Detach
from parallel_ad.ir.simplify import frozen, identity
from parallel_ad.ops.arithmetic import Add, Multiply, Subtract
from parallel_ad.ops.checks import UnlessUnlikePython
from parallel_ad.ops.shapes import Cast

#: For a traced value: the Step that made it, with its operands. For an input, its identity.
Origin: TypeAlias = Callable[[Any], tuple[Step, Sequence[Any]] | Hashable]
#: A sum of terms, as the factor of each. The term None is 1.
_Sum: TypeAlias = dict[Hashable, int]
_DEEPEST = 12


def distance(start: object, stop: object, origin: Origin) -> int | None:
    """`stop - start`, if that is the same for all inputs."""
    terms = _added(_as_sum(stop, origin, _DEEPEST), _as_sum(start, origin, _DEEPEST), -1)
    return terms.get(None, 0) if terms.keys() <= {None} else None


def _added(a: _Sum, b: _Sum, factor: int) -> _Sum:
    return {term: n for term in a | b if (n := a.get(term, 0) + factor * b.get(term, 0))}


def _as_sum(x: Any, origin: Origin, depth: int) -> _Sum:
    if isinstance(x, Literal):
        is_integer = x.dtype.kind in "iu" and not x.shape
        return {None: int(x.value)} if is_integer else {identity(x): 1}
    if not depth or type(found := origin(x)) is not tuple:
        return {cast(Hashable, found) if depth else object(): 1}
    step, operands = found
    kind, is_integer = step.kind, step.inputs[0].dtype.kind in "iu"
    if is_integer and kind in (Cast, Detach, UnlessUnlikePython):
        return _as_sum(operands[0], origin, depth)
    sums = [_as_sum(operand, origin, depth - 1) for operand in operands]
    if is_integer and kind in (Add, Subtract):
        return _added(sums[0], sums[1], 1 if kind is Add else -1)
    for factor, other in (sums, sums[::-1]) if is_integer and kind is Multiply else ():
        if factor.keys() <= {None}:
            return _added({}, other, factor.get(None, 0))
    # Equal work gives equal values, such as `i % 4` written twice.
    return {(kind, frozen(step.settings), *(frozenset(each.items()) for each in sums)): 1}
