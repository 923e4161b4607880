"""The operation types that files may name: the built-in ones, and the user's."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from parallel_ad.architecture.faults import Fault
from parallel_ad.architecture.signatures import Signature
from parallel_ad.core.tensor import Value
from parallel_ad.suggestions import suggestion

F = TypeVar("F", bound=Callable[..., Any])
FIRST_VERSION, LATER_VERSION = "1.0.8", "1.2.23"
DEFAULT_PADDING = DEFAULT_POOL = 2
# Types that only PRAD's Swin example has, with the number of inputs that it gives each.
_SWIN_TYPES = {
    "AdaptiveAveragePoolOperation": 2,
    "ClassificationHeadOperation": 4,
    "CyclicShiftOperation": 2,
    "DropPathOperation": 3,
    "MLPOperation": 6,
    "PatchMergingOperation": 5,
    "WindowAttentionOperation": 7,
    "WindowPartitionOperation": 2,
    "WindowReverseOperation": 2,
}


@dataclass(frozen=True)
class Settings:
    """What PRAD's host program sets, and what differs between its versions."""

    version: str
    epsilon: float
    slope: float
    dropout: float
    padding: int
    pool: int
    training: bool = True


@dataclass(frozen=True)
class OperationType:
    function: Callable[..., Value]
    signature: Signature
    #: The version of PRAD that added it, or None for a user's.
    since: str | None = None
    takes_settings: bool = False
    vectorized: bool = True
    #: Whether it was named in its `Batch` form.
    batch: bool = False
    #: Whether `register` refuses its name.
    reserved: bool = False
    #: A form with fewer inputs, which an earlier PRAD had.
    older: Signature | None = None
    #: The signature's text with `{padding}` or `{pool}`, if those settings change the shapes.
    adjustable: str | None = None

    def signature_under(self, settings: Settings) -> Signature:
        if self.adjustable is None:
            return self.signature
        return Signature(self.adjustable.format_map(vars(settings)))

    def __call__(self, inputs: Sequence[Value], settings: Settings) -> Value:
        if self.takes_settings:
            return self.function(*inputs, settings)
        if self.vectorized:
            return self.function(*inputs)
        return for_each_item(self.function, inputs, self.signature.ranks)


def for_each_item(
    function: Callable[..., Value], inputs: Sequence[Value], ranks: Sequence[int]
) -> Value:
    """Apply `function` along the leading axis of the inputs that have one, sharing the others."""
    pairs = [(x, np.ndim(x) > rank) for x, rank in zip(inputs, ranks, strict=True)]
    if not (count := max(len(x) if batched else 0 for x, batched in pairs)):
        return function(*inputs)
    items = ([x[k] if batched else x for x, batched in pairs] for k in range(count))
    return np.stack([function(*item) for item in items])


BUILT_IN: dict[str, OperationType] = {}
#: The built-in types, as `register` has added to them or replaced them.
TYPES: dict[str, OperationType] = {}


def builtin(
    name: str,
    shapes: str = "(m,n)->(m,n)",
    since: str = LATER_VERSION,
    settings: bool = False,
    *,
    condition: Callable[..., None] | None = None,
    older: str | None = None,
    reserved: bool = True,
) -> Callable[[F], F]:
    """Register a built-in type. Its function must work on the last axes, to allow a batch."""

    def add(function: F) -> F:
        TYPES[_full_name(name)] = BUILT_IN[_full_name(name)] = OperationType(
            function,
            Signature(shapes.format(padding=DEFAULT_PADDING, pool=DEFAULT_POOL), condition),
            since,
            settings,
            reserved=reserved,
            older=Signature(older) if older else None,
            adjustable=shapes if "{" in shapes else None,
        )
        return function

    return add


# A built-in type that `register` may replace, since users' programs define types of these names.
replaceable = partial(builtin, reserved=False)


def _full_name(name: str) -> str:
    return name if "Operation" in name else f"{name}Operation"


def register(
    name: str, shapes: str = "(m,n)->(m,n)", *, vectorized: bool = False
) -> Callable[[F], F]:
    """Decorate a function of Tensors, or a `pad.Operation`, to make it the type `name`.

    `shapes` gives the inputs and the result, as in "(m,k),(k,n)->(m,n)". The `Batch` form comes
    with it: a call for each item, or a single one with a leading axis if `vectorized`.
    """
    if not isinstance(name, str):
        raise TypeError('register needs a name first: @register("CubeOperation").')
    name = _full_name(name)
    if (known := _lookup(name, TYPES)) is not None and known.reserved:
        raise ValueError(f"{name} is built in. Choose another name.")
    signature = Signature(shapes)

    def add(function: F) -> F:
        TYPES[name] = OperationType(
            getattr(function, "apply", function), signature, vectorized=vectorized
        )
        return function

    return add


def _lookup(name: str, types: Mapping[str, OperationType]) -> OperationType | None:
    if name in types:
        return types[name]
    plain = re.sub(r"^(NewGpu|Gpu|Cuda)(?=MatrixMultiplyO)", "", name.removeprefix("Batch"))
    kind = types.get(plain) or types.get(plain.replace("ElementWise", "Elementwise"))
    if kind is None:
        return None
    return replace(kind, since=kind.since and LATER_VERSION, batch=name.startswith("Batch"))


def find(name: str, input_count: int, types: Mapping[str, OperationType]) -> OperationType:
    if (kind := _lookup(name, types)) is None:
        raise Fault(f"unknown operation type {name!r}.{_about_unknown(name, input_count)}")
    if kind.older and len(kind.older.inputs) == input_count:
        return replace(kind, signature=kind.older)
    if (expected := len(kind.signature.inputs)) != input_count:
        joins = kind.signature.ranks == [3] and input_count > 1
        raise Fault(
            f"{name} takes {expected} input{'s' * (expected > 1)}, not {input_count}. "
            f"Its shapes are {kind.signature.text}."
            + " Join the matrices in a `stack` binding, and give its name."
            * joins
        )
    return kind


def _about_unknown(name: str, input_count: int) -> str:
    if name == "InternalOperation":
        return " PRAD does not define it either. Write out the inner network's operations here."
    if (expected := _SWIN_TYPES.get(name)) is not None:
        clash = f", and there it takes {expected} inputs, not {input_count}"
        return (
            f" Only PRAD's Swin example has it{clash * (expected != input_count)}. "
            "Register a type of your own under this name."
        )
    prefix = "Batch" if name.startswith("Batch") else ""
    return suggestion(name, (prefix + other for other in list(TYPES)))
