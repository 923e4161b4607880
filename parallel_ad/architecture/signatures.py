"""The shapes that an operation takes and gives, written like `(m,k),(k,n)->(m,n)`.

An input is `(rows,columns)`, a stack `(count,rows,columns)`, a list of stacks with four lengths, a
scalar `()`, or a bare name for a whole-number constant. Its lengths are names, numbers, or
multiples such as `2*h`. The result's lengths may use `+`, `-` and `*`.
"""

import math
import re
from collections.abc import Callable, Sequence

from parallel_ad.architecture.faults import Fault
from parallel_ad.arrays import Shape

_NAME = r"[A-Za-z]\w*"
_LENGTH = rf"(?:[1-9]\d*|(?:[1-9]\d*\*)?{_NAME})"
_INPUT = rf"(?:\(\)|\({_LENGTH}(?:,{_LENGTH}){{1,3}}\)|{_NAME})"
_FORMULA = rf"(?:\d+|{_NAME})(?:[-+*](?:\d+|{_NAME}))*"
_SIGNATURE = re.compile(rf"({_INPUT}(?:,{_INPUT})*)->\(({_FORMULA}(?:,{_FORMULA}){{1,2}})\)")
_KINDS = {2: "matrix", 3: "stack", 4: "list of stacks"}


def describe(shape: Shape) -> str:
    return "x".join(map(str, shape)) if shape else "a scalar"


class Signature:
    """`condition` gets the shapes without a batch axis, and raises a Fault for any further rule."""

    def __init__(self, text: str, condition: Callable[..., None] | None = None) -> None:
        self.text, self.condition = "".join(text.split()), condition
        match = _SIGNATURE.fullmatch(self.text)
        if not match or {*re.findall(_NAME, match[2])} - {*re.findall(_NAME, match[1])}:
            raise ValueError(
                f"{text!r} is not a signature like '(m,k),(k,n)->(m,n)', in which the result's "
                "lengths come from the inputs'."
            )
        self.inputs: list[str | list[str]] = [
            re.findall(r"[\w*]+", part) if part[0] == "(" else part
            for part in re.findall(_INPUT, match[1])
        ]
        self.output = match[2].split(",")
        #: The axes of each input that are not a batch. A scalar may come as a 1x1 matrix.
        self.ranks = [2 if isinstance(part, str) else len(part) or 2 for part in self.inputs]

    def result(
        self, shapes: Sequence[Shape], constants: Sequence[float | None], batch: bool
    ) -> Shape:
        """With `batch`, inputs may have one leading axis, which the result then has too."""
        lengths: dict[str, int] = {}
        leading = set()
        for part, rank, shape, value in zip(
            self.inputs, self.ranks, shapes, constants, strict=True
        ):
            if isinstance(part, str):
                if value is None or value < 1 or value != int(value):
                    raise Fault(f"`{part}` must be a constant whole number")
                lengths[part] = int(value)
            elif part or shape:
                if not rank <= len(shape) <= rank + batch:
                    raise Fault(f"{describe(shape)} is not a {_KINDS[rank]}")
                leading.add(shape[:-rank])
                for pattern, length in zip(part or "11", shape[-rank:], strict=True):
                    _bind(pattern, length, lengths)
        if len(leading - {()}) > 1:
            raise Fault("the batches differ in length")
        if self.condition:
            self.condition(*(shape[-rank:] for shape, rank in zip(shapes, self.ranks, strict=True)))
        result = tuple(_evaluate(formula, lengths) for formula in self.output)
        if min(result) < 1:
            raise Fault("the result would be empty")
        return (*max(leading, default=()), *result)


def require_corner(name: str, shape: Shape, corner: Shape) -> None:
    """PRAD reads just the top left corner of a matrix that is larger than it needs."""
    if shape[0] < corner[0] or shape[1] < corner[1]:
        raise Fault(f"the {name} must be at least {describe(corner)}")


def _bind(pattern: str, length: int, lengths: dict[str, int]) -> None:
    factor, _, name = pattern.rpartition("*")
    share, rest = divmod(length, int(factor or 1))
    if rest:
        raise Fault(f"{length} is not a multiple of {factor}")
    if name.isdigit():
        if share != int(name):
            raise Fault(f"a length is {length} where it must be {name}")
    elif lengths.setdefault(name, share) != share:
        raise Fault(f"`{name}` is both {lengths[name]} and {share}")


def _evaluate(formula: str, lengths: dict[str, int]) -> int:
    return sum(
        int(f"{sign}1") * math.prod(int(lengths.get(f, f)) for f in term.split("*"))
        for sign, term in re.findall(r"([-+]?)([\w*]+)", formula)
    )
