"""The mode of the calling context: whether operations are recorded, traced, watched or pinned."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, overload

from numpy.typing import ArrayLike

from parallel_ad.arrays import Array
from parallel_ad.core.decorating import F, decorated
from parallel_ad.runtime.context import context_variable
from parallel_ad.runtime.sync import with_cleanup

if TYPE_CHECKING:
    from parallel_ad.core.node import Leaf, Node
    from parallel_ad.core.operation import Operation
    from parallel_ad.core.tensor import Tensor, Value

T = TypeVar("T")


class Tracer(Protocol):
    """Records a function's operations as a Graph. ir/ and compiler/ implement it."""

    #: Whether the Graph will be compiled, or is part of one that will.
    compiling: bool
    #: True under `jit`, where the function really runs. False for a body that is traced once.
    is_real: bool

    def apply(
        self, operation: Operation, inputs: Sequence[Value], settings: dict[str, Any]
    ) -> Value:
        """Run and record one operation."""

    def adopt(self, value: Value) -> Tensor:
        """The traced stand-in for a Tensor or array from outside the function."""

    def scalar_operand(
        self, operation: Operation, operands: Sequence[Value], position: int
    ) -> Value:
        """The scalar at `position`, or a Tensor for it if it differs from call to call."""

    def repeat(self, step: Any, operands: Sequence[Value]) -> Sequence[Value]:
        """Record a Step that has no gradient again, without running it."""

    def detach(self, tensor: Tensor) -> Tensor:
        """The same value, through which no gradient flows."""

    def share(self, new: Tensor, tensor: Tensor) -> None:
        """Give a new Tensor the value of another."""

    def not_replayed(self, why: str) -> None:
        """Note that the function's Python cannot be skipped. In a body this raises TraceError."""

    def flush(self) -> None:
        """Compute what is pending."""

    def owns(self, tensor: Tensor) -> bool:
        """Whether it is a value of this recording, so that an assignment to it is recorded."""

    def note_leaf(self, leaf: Leaf) -> None:
        """Note that the function has asked whether this leaf is frozen."""

    def value_of(self, tensor: Tensor, how: str) -> Array:
        """The array of a Tensor that Python looks at, or TraceError if it could go stale."""

    def distance(self, start: Tensor, stop: Tensor) -> int | None:
        """The difference of two of its integers, if that is the same in every run."""

    def note_pass(self, nodes: Iterable[Node]) -> None:
        """A backward pass is about to call the rules of these nodes."""

    def rule_of(self, node: Node, operation: Operation) -> Operation:
        """The operation whose rule to call, for a user's Operation that ran before recording."""

    def effect(self, action: Callable[..., object], values: Sequence[Any]) -> None:
        """Have every replay call `action` with the arrays of `values`, at this point."""

    def read(self, source: Callable[[], Value], example: Value) -> Value:
        """A traced value that every replay gets from `source`, in program order."""

    def read_all(
        self, source: Callable[[], Sequence[Array]], examples: Sequence[Value]
    ) -> list[Any]:
        """`read`, for a source of several values."""

    def read_once(self, source: Callable[[], Value]) -> Value:
        """`read`, for a source that changes nothing, and so serves all the steps of a loop."""

    def take_rows(self, table: Any, indices: Value, padding: int | None) -> Value | None:
        """A sparse lookup that every replay makes, or None if it can only be a dense one."""

    def guard(self, read: Callable[[], T]) -> T:
        """Return `read()`, and replay only those calls for which it gives the same value."""

    def backward(
        self,
        gradients: Mapping[Any, Value],
        receive: Callable[[dict[Any, Any]], object],
        groups: Sequence[Sequence[Any]],
    ) -> None:
        """Have every replay pass these gradients to `receive`, keyed by its own leaves.

        Each of the `groups` of leaves gets a call of its own, before the rest is computed.
        """


class Watcher(Protocol):
    """Sees each piece of eager work, on the thread that does it.

    A compiled function runs eagerly, unless the watcher has a true `allows_plans` attribute.
    """

    def forward(self, operation: Operation, inputs: Sequence[Value], run: Callable[[], T]) -> T: ...

    def backward(self, operation: Operation, grad: Value | None, run: Callable[[], T]) -> T: ...


class Partitioner(Protocol):
    """Runs each operation on the shards of `data_parallel`."""

    def apply(
        self, kind: type[Operation], inputs: Sequence[Value], settings: dict[str, Any]
    ) -> Value: ...

    def note_use(self, values: Sequence[Value]) -> None: ...

    def by_shards(self, function: Callable[[Value], Value], x: Value) -> Value: ...


@dataclass(slots=True)
class Mode:
    """Never changed while its block is open, so threads can share it."""

    recording: bool = True
    in_transform: bool = False
    #: Of the transforms whose functions are running, from the outermost.
    levels: tuple[int, ...] = ()
    tracer: Tracer | None = None
    watcher: Watcher | None = None
    pinned: Mapping[int, ArrayLike] | None = None  # The data to use for a Parameter, by its id.
    #: What a transform that was given a Parameter uses in its place, by the Parameter's id.
    stand_ins: Mapping[int, Tensor] | None = None
    partition: Partitioner | None = None
    outer: Mode | None = None
    block: changed_mode | None = None  # What made this from `outer`.

    @property
    def keeps_graph(self) -> bool:
        """Within a backward pass: whether gradients are Tensors, not plain arrays."""
        return self.recording or self.tracer is not None


mode_variable = context_variable("mode", default=Mode())
current_mode = mode_variable.get
_inherited = attrgetter(
    *[field.name for field in fields(Mode)][:-2]
)  # All but `outer` and `block`.


class changed_mode:
    """Change fields of the mode in a block. The state is in the context, so this can be shared."""

    def __init__(self, **changes: object) -> None:
        self._changes = changes

    def __call__(self, function: F) -> F:
        return decorated(function, self)

    def __enter__(self) -> None:
        outer = mode_variable.get()
        mode = Mode(*_inherited(outer), outer, self)  # type: ignore[call-arg]
        for field, value in self._changes.items():
            setattr(mode, field, value)
        mode_variable.set(mode)

    def __exit__(self, *_: object) -> None:
        # A suspended generator may have left a block open inside this one, or in another context.
        mode = mode_variable.get()
        while mode.outer is not None:
            if mode.block is self:
                mode_variable.set(mode.outer)
                mode.tracer = None  # A copy of the context may outlive the recording.
                return
            mode = mode.outer


def restoring_mode(work: Callable[[], T]) -> T:
    """Run `work`, and put the mode back even if Ctrl-C makes a `with` block skip its exit."""
    return with_cleanup(work, partial(mode_variable.set, mode_variable.get()))


class _NoGrad(changed_mode):
    def __exit__(self, *_: object) -> None:
        modes = [mode_variable.get()]
        while modes[-1].block is not self and modes[-1].outer is not None:
            modes.append(modes[-1].outer)
        if len(modes) == 1:
            super().__exit__()
            return
        # A generator may end its block inside later ones. They stay open, without its change.
        for mode in reversed(modes):
            if (block := mode.block) is self:
                mode.block = block = None
            if mode.outer and not (block and "recording" in block._changes):
                mode.recording = mode.outer.recording


@overload
def no_grad() -> changed_mode: ...
@overload
def no_grad(function: F, /) -> F: ...
def no_grad(function: Any = None, /) -> Any:
    """Record no graph, in a `with` block or a decorated function, on the calling thread only."""
    if function is not None and not callable(function):
        raise TypeError(f"no_grad decorates a function, not {type(function).__name__}.")
    block = _NoGrad(recording=False)
    return block if function is None else block(function)


def fixed_distance(start: Tensor, stop: Tensor) -> int | None:
    """`stop - start` for two traced integers, if that is known not to depend on their values."""
    return None if (tracer := current_mode().tracer) is None else tracer.distance(start, stop)
