"""Checks of the settings that layers and their functions share."""

from collections.abc import Collection, Sequence
from numbers import Integral

from parallel_ad.arrays import Shape

#: One size for every axis, or one for each.
Sizes = int | Sequence[int]


def whole(owner: str, name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{owner}: {name} must be a whole number, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{owner}: {name} must be at least {least}, not {value}.")
    return int(value)


def per_axis(owner: str, name: str, value: Sizes, axes: int, least: int = 1) -> Shape:
    sizes = value if isinstance(value, tuple | list) else [value] * axes
    if len(sizes) != axes:
        raise ValueError(f"{owner}: {name} must be one number, or {axes} in a tuple, not {value}.")
    return tuple(whole(owner, name, size, least) for size in sizes)


def fraction(owner: str, name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"{owner}: {name} must be from 0 to 1, not {value}.")
    return value


def one_of(owner: str, name: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{owner}: {name} must be one of {listed}, not {value!r}.")
    return value
