"""Hands a loop's last write straight to a read of the same place, as in `u[i] = f(u[i - 1])`.

The way through memory would add about ten cycles to each step. The places are compared as the loop
runs, in a branch that the processor predicts.
"""

from parallel_ad.arrays import DType
from parallel_ad.backends.cpu.codegen.code import Code, Line
from parallel_ad.backends.cpu.codegen.values import BOOL, Scalar, forked, type_of


class LastWrite:
    """Of one array. Its lines are dropped unless a read uses them."""

    def __init__(self, code: Code, dtype: DType) -> None:
        self._code, self._dtype = code, dtype
        self._place = code.at_entry("%$ = alloca ptr\nstore ptr null, ptr %$")
        self._value = code.at_entry(f"%$ = alloca {type_of(dtype)}")

    def note(self, pointer: Line, value: Scalar | None) -> None:
        """For every write to the array. Without a `value`, it is not that of one element."""
        text, uses = f"store ptr null, ptr {self._place}", [self._place]
        if value is not None and value.dtype == self._dtype:
            text = f"store ptr {pointer}, ptr {self._place}\nstore {value.typed}, ptr {self._value}"
            uses += [self._value, pointer, value.line]
        self._place.uses.append(self._code.here(text, *uses))

    def instead_of(self, loaded: Scalar, pointer: Line) -> Scalar:
        """The element at the pointer, which has just been `loaded`."""
        if loaded.dtype != self._dtype:
            return loaded
        code, uses = self._code, (self._place, self._value, loaded.line)
        text = f"%$.last = load ptr, ptr {self._place}\n%$ = icmp eq ptr %$.last, {pointer}"
        is_same = Scalar(code, code.within(0, text, *uses), BOOL, 1)
        kept = code.within(0, f"%$ = load {loaded.type}, ptr {self._value}", *uses)
        return forked(is_same, Scalar(code, kept, loaded.dtype, 1), loaded)
