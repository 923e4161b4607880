"""Keys, and the counters that are enciphered with them."""

import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from parallel_ad.arrays import DType, Shape
from parallel_ad.core.mode import current_mode
from parallel_ad.core.tensor import Value, operand
from parallel_ad.ir.numbers import is_number
from parallel_ad.ops.matmul import broadcasts
from parallel_ad.ops.random import RandomBits, RandomFraction

#: One int64.
Key: TypeAlias = Value | np.int64
#: A draw is typed as Any, since it is a Tensor exactly if what it is computed from is one.
Draw: TypeAlias = Any
# Each use of a key changes it in its own way first, so that no use repeats another's bits. These
# are the first hexadecimal digits of pi's fraction.
_SEEDING, _SPLITTING, _FOLDING = 0x243F6A8885A308D3, 0x13198A2E03707344, 0x24093822299F31D0
_ROW = 4096


def key(seed: int | np.integer[Any] | Value) -> Key:
    """The key for an integer seed."""
    return _bits(np.int64(_SEEDING), _as_word(seed, "random.key: the seed"))


def split(key: Key, num: int | Sequence[int] = 2) -> Draw:
    """An array of `num` new keys, which are independent of each other and of `key`."""
    shape = as_shape(num, "random.split: num")
    return _bits(checked(key, "split") ^ _SPLITTING, counters(math.prod(shape))).reshape(shape)


def fold_in(key: Key, data: int | np.integer[Any] | Value) -> Key:
    """A new key for each integer `data`, such as the number of a step."""
    return _bits(checked(key, "fold_in") ^ _FOLDING, _as_word(data, "random.fold_in: data"))


def bits(key: Key, shape: Shape) -> Value:
    return _bits(key, counters(math.prod(shape))).reshape(shape)


def fractions(key: Key, shape: Shape) -> Value:
    """Uniform float64 from 0 up to 1, on a grid of 2**-52."""
    return RandomFraction.apply(key, counters(math.prod(shape))).reshape(shape)


def _bits(key: Key, counter: Key) -> Value:
    return RandomBits.apply(key, counter)


def counters(count: int) -> Value:
    """`np.arange(count)`. A recording gets it from two short constants, and not from one long."""
    if count <= _ROW or current_mode().tracer is None:
        return operand(np.arange(count, dtype=np.int64))
    starts = operand(np.arange(0, count, _ROW, dtype=np.int64))
    return (starts[:, None] + counters(_ROW)).reshape(-1)[:count]


def checked(key: Key, caller: str) -> Key:
    if is_number(key) or getattr(key, "dtype", None) != np.int64:
        raise TypeError(
            f"random.{caller} needs a key, not {getattr(key, 'dtype', type(key).__name__)}. Make "
            "one with pad.random.key(seed)."
        )
    if key.shape:
        raise ValueError(
            f"random.{caller} takes one key, not an array of shape {key.shape}. Use pad.vmap."
        )
    return key


def _as_word(x: Any, what: str) -> Key:
    if type(x) is int:
        if not -(2**63) <= x < 2**64:
            raise OverflowError(f"{what} must fit in 64 bits, and {x} does not.")
        return np.int64((x + 2**63) % 2**64 - 2**63)
    if not hasattr(x, "dtype") or x.dtype.kind not in "iu" or x.shape:
        found = f"{x.dtype}{list(x.shape)}" if hasattr(x, "dtype") else type(x).__name__
        raise TypeError(f"{what} must be one integer, not {found}.")
    word: Key = x.astype(np.int64)
    return word


def as_shape(shape: Any, what: str) -> Shape:
    try:
        lengths = tuple(map(operator.index, shape if isinstance(shape, tuple | list) else [shape]))
    except TypeError:
        raise TypeError(f"{what} must be an integer or a tuple of them, not {shape!r}.") from None
    if any(n < 0 for n in lengths):
        raise ValueError(f"{what} must not be negative, as {shape} is.")
    return lengths


def result_shape(shape: Any, caller: str, *parameters: Shape) -> Shape:
    """`shape`, to which the parameters' shapes must broadcast. None means the parameters' own."""
    if shape is None:
        return np.broadcast_shapes(*parameters)
    lengths = as_shape(shape, f"random.{caller}: shape")
    if misfits := [x for x in parameters if not broadcasts(x, lengths)]:
        raise ValueError(
            f"random.{caller}: a parameter of shape {misfits[0]} does not fit the shape {lengths}."
        )
    return lengths


def result_dtype(dtype: DTypeLike | None, caller: str, default: type) -> DType:
    found, is_float = np.dtype(default if dtype is None else dtype), default is float
    if found.kind not in ("f" if is_float else "iu"):
        kind = "a real floating-point" if is_float else "an integer"
        raise TypeError(f"random.{caller} needs {kind} dtype, not {found}.")
    return found
