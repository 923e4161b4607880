"""The base of fused operations, which do the work of several plain ones in one kernel."""

from collections.abc import Callable, Sequence, Set
from typing import Any, ClassVar, NamedTuple

import numpy as np

from parallel_ad.arrays import Array, DType, Shape
from parallel_ad.core.operation import Builtin
from parallel_ad.core.tensor import Operand, Value
from parallel_ad.kernels.blocks import EAGER
from parallel_ad.native import extension
from parallel_ad.ops.batching import Batched, all_batched
from parallel_ad.state.effects import is_eager

#: The fused operations that stand for a pattern of Steps.
PATTERNS: list[type["Fused"]] = []


class Expression(NamedTuple):
    """A value of a Graph, and how it was computed. A reshape changes only its shape."""

    var: object
    shape: Shape
    dtype: DType
    #: Its readers: each one's class of Operation, and which of its inputs this is.
    uses: Set[tuple[type, int]]
    #: The class of the Operation whose only result it is, and that one's inputs.
    kind: type = object
    inputs: Sequence["Expression"] = ()
    constant: object = None


class Match(NamedTuple):
    """The arguments of a fused operation that replaces a pattern, and the shape of its result."""

    inputs: Sequence[Expression]
    settings: dict[str, object]
    shape: Shape


class Fused(Builtin):
    """A subclass has a kernel form, and may have a plain form and a pattern too.

    Kernel form: `compute(space, *inputs)` runs kernels through a Workspace, and so serves both
    eager mode and plans. A kernel that is only for eager mode overrides `forward` instead. A kernel
    must not raise on any values. Its caller gives all floating-point inputs one dtype.

    Plain form: `plain(*inputs)` does the same with other operations. `call` falls back on it for
    inputs that the kernel form does not accept. With no `compute`, it is also what Graphs hold.

    Pattern: in a Graph that has a Step of the kind `pattern_start`, the compiler offers the result
    of every Step to `match`. Nothing transforms that Graph, so this needs no `backward` or `batch`.
    """

    compute: Callable[..., Any]
    plain: Callable[..., Any]
    pattern_start: ClassVar[type[Builtin]]
    #: `backward` gets the inputs, and with this set the results after them.
    saves_outputs: ClassVar[bool] = False
    #: Whether `forward` leaves `backward` other values too. `jit` then follows the plain form.
    keeps_intermediates: ClassVar[bool] = False
    # Most make one pass over memory, which is not worth a thread of its own.
    cost = 0.0 if extension.kernel_dtypes else 10.0
    _runs_in_tiles = True

    def __init_subclass__(cls) -> None:
        if hasattr(cls, "pattern_start"):
            PATTERNS.append(cls)

    @classmethod
    def call(cls, *inputs: Operand | None, **settings: object) -> Any:
        """`apply` where the kernel form can serve, and `plain` elsewhere."""
        operation = cls(**settings)
        may_run = is_eager(or_followed=not cls.keeps_intermediates) or hasattr(cls, "compute")
        if may_run and operation.accepts(*inputs):
            return cls.apply(*inputs, **settings)
        return operation.plain(*inputs)

    def accepts(self, *inputs: Any) -> bool:
        """Whether the kernel form takes inputs of these shapes and dtypes."""
        return True

    @classmethod
    def match(cls, y: Expression) -> Match | None:
        """How this operation computes `y`, if it can."""
        return None

    def forward(self, *inputs: Array) -> Any:
        # NumPy would align them too, but not keep their layout.
        result = self.compute(EAGER, *[x if x.flags.aligned else x.copy("K") for x in inputs])
        outputs = result if type(result) is tuple else (result,)
        self.save(*inputs, *(outputs if self.saves_outputs else ()))
        return result


class PerSample(Fused):
    """Its inputs and results have samples along their first axis, and it treats each one alone."""

    def batch(self, batched: Batched, *inputs: Value) -> Value | tuple[Value, ...]:
        members = all_batched(batched, inputs)
        size, samples = members[0].shape[:2]
        result = self.again(*(x.reshape(size * samples, *x.shape[2:]) for x in members))
        several = isinstance(result, tuple)
        split = [y.reshape(size, samples, *y.shape[1:]) for y in (result if several else [result])]
        return tuple(split) if several else split[0]


def in_one_dtype(inputs: Sequence[Value]) -> list[Value]:
    """Cast to their common dtype, in this machine's byte order."""
    dtype = np.result_type(*[x.dtype for x in inputs])
    return [x if x.dtype == dtype else x.astype(dtype) for x in inputs]
