"""Calls one of NumPy's own inner loops from generated code, on the lanes of a vector."""

from collections.abc import Sequence

import numpy as np

from parallel_ad.arrays import DType
from parallel_ad.backends.cpu.codegen.code import pointer_to
from parallel_ad.backends.cpu.codegen.complex_values import from_memory_order, in_memory_order
from parallel_ad.backends.cpu.codegen.values import Scalar, aligned, type_of, where
from parallel_ad.backends.cpu.instructions.inner_loops import native_loop
from parallel_ad.native import extension


def can_call(routine: object, dtypes: Sequence[DType]) -> bool:
    """SciPy's loops may raise, so only the runner calls those."""
    own = isinstance(routine, np.ufunc) and getattr(np, routine.__name__, None) is routine
    inexact = all(d.kind in "fc" for d in dtypes)
    return own and inexact and bool(native_loop(routine, tuple(dtypes)))


def by_numpy(
    ufunc: np.ufunc,
    inputs: Sequence[Scalar],
    dtype: DType,
    only: Scalar | None = None,
    otherwise: Scalar | None = None,
) -> Scalar:
    """With `only`, the other lanes get `otherwise`, and if those are all, no call is made."""
    inputs = aligned(*inputs)
    code, lanes = inputs[0].code, inputs[0].lanes
    dtypes = (*(x.dtype for x in inputs), dtype)
    found = native_loop(ufunc, dtypes)
    assert found is not None
    function, data = extension.inner_loop(*found)
    inputs = list(map(in_memory_order, inputs))
    part, width = np.finfo(dtype).dtype, lanes * (1 + (dtype.kind == "c"))
    count, result = len(dtypes), type_of(part, width)
    # Further apart than any vector is wide, or NumPy would fear an overlap.
    cells = [code.at_entry(f"%$ = alloca [{lanes * 16 + 128} x i8], align 64") for _ in dtypes]
    table = code.at_entry(f"%$ = alloca [{2 * count + 1} x i64]")
    entries = [*(f"ptr {x}" for x in cells), *(f"i64 {d.itemsize}" for d in dtypes), f"i64 {lanes}"]
    text = [f"store {x.typed}, ptr {cell}, align 8" for x, cell in zip(inputs, cells, strict=False)]
    for k, entry in enumerate(entries):
        text += f"%$.{k} = getelementptr i64, ptr {table}, i64 {k}", f"store {entry}, ptr %$.{k}"
    text += [
        f"call void {pointer_to(function).removeprefix('ptr ')}"
        f"(ptr {table}, ptr %$.{2 * count}, ptr %$.{count}, {pointer_to(data)})",
        f"%${'.slow' if only else ''} = load {result}, ptr {cells[-1]}, align 8",
    ]
    uses = [table, *cells, *(x.line for x in inputs)]
    if only is None or otherwise is None:
        return from_memory_order(
            Scalar(code, code.pure("\n".join(text), *uses), part, width), dtype
        )
    needed = only.any().line
    text = [
        f"br label %$.ask\n$.ask:\nbr i1 {needed}, label %$.call, label %$.done, !prof !0\n$.call:",
        *text,
        "br label %$.done\n$.done:",
        f"%$ = phi {result} [zeroinitializer, %$.ask], [%$.slow, %$.call]",
    ]
    slow = Scalar(code, code.pure("\n".join(text), needed, *uses), part, width)
    return where(only, from_memory_order(slow, dtype), otherwise)
