"""Stand-ins for Python's numbers, which unlike arrays take on the dtype of what they meet."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from parallel_ad.arrays import DType
from parallel_ad.core.dispatch import IMPLEMENTATIONS
from parallel_ad.core.mode import Tracer
from parallel_ad.core.operation import PYTHON_SCALARS, Operation, as_operand
from parallel_ad.core.pending import Pending, pending
from parallel_ad.core.tensor import Operand, Tensor, outline, resolved, settled, wrap
from parallel_ad.ir import integers
from parallel_ad.ir.integers import ANY, Bounds, checked_literal
from parallel_ad.ops.shapes import Cast
from parallel_ad.stand_ins.arrays import PendingArray, TracedFloat
from parallel_ad.stand_ins.traced_arrays import marked_plain

T = TypeVar("T")
_PYTHON_TYPES = {"b": bool, "i": int, "f": float, "c": complex}
_INEXACT = (float, complex, np.inexact)


def is_number(value: object) -> bool:
    """Whether it is a Python number, or stands for one."""
    kind = value.__class__ if issubclass(type(value), TracedFloat) else type(value)
    return kind in PYTHON_SCALARS or kind is Number or _is_pending_number(value)


def _is_pending_number(x: object) -> bool:
    return type(x) is PendingArray and x._cell.is_number


def number(tensor: Tensor, bounds: Bounds = ANY) -> Tensor:
    """Make a fresh result stand for a Python number."""
    if isinstance(tensor, Pending):
        tensor._cell.is_number = tensor._cell.call.has_numbers = True
        return pending(PendingArray, tensor._cell, None)
    made = object.__new__(Number)
    made._data, made._node, made._slot, made.bounds = tensor._data, None, tensor._slot, bounds
    return made


def bounds_of(x: object) -> Bounds:
    return x.bounds if type(x) is Number else checked_literal(x) if type(x) is int else ANY


def _operator(ufunc: np.ufunc, reflected: bool = False) -> Callable[..., Operand]:
    keeps_bools = ufunc in (np.bitwise_and, np.bitwise_or, np.bitwise_xor)

    def method(*given: Any) -> Any:
        # A number that is pending under `jit` becomes a Number of the body.
        given = tuple([resolved(x) if _is_pending_number(x) else x for x in given])
        operands = (given[1], given[0], *given[2:]) if reflected else given
        if len(operands) == 3:  # `pow` with a modulus, which NumPy does not have.
            return pow(*[x.item() if type(x) is Number else x for x in operands])
        if not all(map(is_number, operands)):
            return IMPLEMENTATIONS[ufunc](*operands)
        widened = operands if keeps_bools else list(map(_bool_as_int, operands))
        are_ints = all(map(_is_int, widened))
        if ufunc is np.divide or (not are_ints and ufunc in (np.floor_divide, np.remainder)):
            widened = [widened[0], _divisor(widened[1])]
        if ufunc is np.power and not _is_int(widened[1]):
            widened = [_base(*widened), widened[1]]
        if ufunc is np.divide or _gives_bools(ufunc) or not are_ints:
            return number(IMPLEMENTATIONS[ufunc](*widened))
        bounds = list(map(bounds_of, widened))
        if ufunc is np.power and bounds[1].low < 0 and bounds[1].high <= 0:
            return number(IMPLEMENTATIONS[ufunc](widened[0] * 1.0, widened[1]))
        return number(*integers.exact(ufunc, list(map(_as_array, widened)), bounds))

    return method


def _divisor(x: Tensor | float) -> Tensor | float:
    """Python raises where NumPy would give an infinity."""
    low, high = bounds_of(x)
    is_safe = (low > 0 or high < 0) if type(x) is Number else x != 0
    return x if is_safe else number(integers.nonzero(_as_array(x)))


def _base(x: Tensor | float, exponent: Tensor | float) -> Tensor | float:
    """Where NumPy would give a NaN or an infinity, Python gives a complex number or raises."""
    is_safe = isinstance(x, complex) or (x.bounds.low if type(x) is Number else x) > 0
    if is_safe or np.iscomplexobj(exponent):
        return x
    return number(integers.with_real_power(_as_array(x), _as_array(exponent)))


def _is_int(x: object) -> bool:
    return type(x) is int or (type(x) is Number and x.dtype.kind == "i")


def _as_array(x: Tensor | float) -> Tensor | float:
    return x._as_array() if type(x) is Number else x


def _bool_as_int(x: Tensor | float) -> Tensor | float:
    if type(x) is Number:
        return number(x.astype(np.int64), bounds=Bounds(0, 1)) if x.dtype.kind == "b" else x
    return int(x) if type(x) is bool else x


def _on_value(function: Callable[..., T]) -> Callable[..., T]:
    return lambda self, *options: function(self._read("Using a Python number").item(), *options)


class Number(Tensor):
    """A Python number in a traced body, such as a loop's counter."""

    __slots__ = ("bounds",)
    _is_number = True
    _is_plain = True
    #: For an int, what is known of its value at every replay.
    bounds: Bounds

    def _as_array(self) -> Tensor:
        return marked_plain(wrap(self._data, None, self._slot))

    def astype(self, dtype: DTypeLike, *args: Any, **options: Any) -> Tensor:
        x: Tensor = self
        if _is_int(self):
            x = integers.fitting(self._as_array(), self.bounds, np.dtype(dtype))
        return Tensor.astype(x, dtype, *args, **options)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(x, float)` and `np.isscalar(x)` hold."""
        return _PYTHON_TYPES[self.dtype.kind]

    __hash__ = _on_value(hash)
    __round__, __trunc__ = _on_value(round), _on_value(math.trunc)
    __floor__, __ceil__ = _on_value(math.floor), _on_value(math.ceil)
    is_integer = _on_value(lambda x: x == int(x) if math.isfinite(x) else False)


for _name, _ufunc in {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide},
    **{"floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    **{"lshift": np.left_shift, "rshift": np.right_shift},
}.items():
    setattr(Number, f"__{_name}__", _operator(_ufunc))
    setattr(Number, f"__i{_name}__", _operator(_ufunc))
    setattr(Number, f"__r{_name}__", _operator(_ufunc, reflected=True))
for _name, _plain in {
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal},
    **{"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert},
}.items():
    setattr(Number, f"__{_name}__", _operator(_plain))


def in_loop_dtypes(operands: list[Operand], operation: Operation) -> list[Operand]:
    """Give Numbers the dtype that NumPy would give Python's, so that float32 stays float32."""
    given = [x for x in operands if x is not None]
    kinds = [x._data.item() if type(x) is Number else getattr(x, "dtype", x) for x in given]
    if all(type(kind) in PYTHON_SCALARS for kind in kinds):
        return operands
    ufunc = getattr(operation, "ufunc", None)
    dtypes = loop_dtypes(ufunc, kinds) or [np.result_type(*kinds)] * len(operands)

    def cast(x: Operand, dtype: DType) -> Operand:
        if type(x) is not Number or x.dtype.kind == "b":  # A bool never widens the other operand.
            return x
        # NumPy compares integers with a Python int of any size.
        is_compared = dtype.kind in "iu" and _gives_bools(ufunc) and _is_int(x)
        return x if is_compared else x.astype(dtype, copy=False)

    return list(map(cast, operands, dtypes))


def with_weak_numbers(operands: Sequence[Any], operation: Operation) -> list[Operand]:
    """`in_loop_dtypes` under `jit`. A pending number is computed if a cast might not be exact."""
    pending_numbers = [type(x) is PendingArray and x._cell.is_number for x in operands]
    if not any(pending_numbers) or (operation._builtin and not operation._takes_scalars):
        return list(operands)
    kinds = [
        outline(x).item() if flag else getattr(x, "dtype", x)
        for x, flag in zip(operands, pending_numbers, strict=True)
    ]
    if operation._builtin and all(type(kind) in PYTHON_SCALARS for kind in kinds):
        return list(operands)
    dtypes: Sequence[DType | None]
    dtypes = loop_dtypes(getattr(operation, "ufunc", None), kinds) or [None] * len(operands)

    def weak(x: Tensor, dtype: DType | None) -> Operand:
        if dtype is None or (dtype != x.dtype and dtype.kind not in "fc"):
            return settled(x)
        return x if dtype == x.dtype else Cast.apply(x, dtype=dtype)

    pairs = zip(operands, dtypes, pending_numbers, strict=False)
    return [weak(x, dtype) if flag else x for x, dtype, flag in pairs]


def with_scalar_inputs(
    tracer: Tracer, operation: Operation, inputs: Sequence[Operand]
) -> Sequence[Operand]:
    """Replace the scalars that `jit` has seen to vary by Tensors, so that one Graph serves all."""
    operands: list[Any] = list(map(_as_scalar, inputs))
    # In other operations an integer may decide a shape.
    kinds = (*_INEXACT, int, np.integer) if operation._takes_scalars else _INEXACT
    places = [k for k, x in enumerate(operands) if is_scalar(x) and isinstance(x, kinds)]
    if not (places and operation._builtin):
        return inputs
    are_weak = not all(map(is_number, operands))
    for k, x in enumerate(operands):
        if not isinstance(x, Tensor):
            is_kept = is_scalar(x) or isinstance(x, TracedFloat)
            operands[k] = x if is_kept else as_operand(x, operation)
        elif is_number(x) and are_weak:
            operands[k] = outline(x).item()
    result = list(inputs)
    for k in places:
        if (x := tracer.scalar_operand(operation, operands, k)) is not operands[k]:
            result[k] = x
    return result


def _as_scalar(x: Operand) -> Operand:
    """The scalar that a Tensor was adopted from, if it was, and otherwise `x`."""
    if not isinstance(x, Tensor) or x._in_pieces or x._node is not None:
        return x
    source: Any = x._cell.source if isinstance(x, Pending) else getattr(x._slot, "value", None)
    return source if issubclass(type(source), np.generic) and type(x) is not Number else x


def is_scalar(x: object) -> bool:
    return not isinstance(x, Tensor) and isinstance(x, int | float | complex | np.generic)


def loop_dtypes(ufunc: object, kinds: Sequence[Any]) -> Sequence[DType]:
    """The dtypes of the ufunc's inner loop for these dtypes and Python numbers, or else `()`."""
    if not isinstance(ufunc, np.ufunc) or ufunc.nin != len(kinds):
        return ()
    weak = [type(x) if type(x) in (int, float, complex) else np.result_type(x) for x in kinds]
    try:
        return ufunc.resolve_dtypes((*weak, *[None] * ufunc.nout))
    except TypeError:  # The Operation raises it again, and names itself.
        return ()


def _gives_bools(ufunc: object) -> bool:
    return isinstance(ufunc, np.ufunc) and all(x.endswith("?") or "O" in x for x in ufunc.types)
