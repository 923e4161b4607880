"""Reads and writes of state outside the graph, which `jit` must repeat at every call."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from parallel_ad.arrays import Array
from parallel_ad.core.mode import changed_mode, current_mode
from parallel_ad.core.node import Leaf, with_leaves_locked
from parallel_ad.core.tensor import Tensor, Value, visible_data
from parallel_ad.state.tables import Table, results_of

T = TypeVar("T")


def effect(action: Callable[..., object], *values: object) -> None:
    """Call `action` now, and under `jit` at this point of every replay. Tensors become arrays."""
    if (tracer := current_mode().tracer) is not None:
        tracer.effect(action, values)
    else:
        action(*(value.data if isinstance(value, Tensor) else value for value in values))


def update(state: Sequence[Tensor], action: Callable[..., object], *values: Value) -> None:
    """An effect that only replaces the arrays of `state`, and reads no setting.

    So that it need not cut a plan in two, `jit` puts it off until the values have been computed for
    another reason, or `state` is read.
    """
    tracer: Any = current_mode().tracer
    if tracer is not None and tracer.is_real:
        tracer.update(state, action, values)
    else:
        effect(action, *values)


def read(source: Callable[[], Value]) -> Value:
    """`source()`: now, and under `jit` at this point of every replay. It must change nothing."""
    tracer = current_mode().tracer
    return source() if tracer is None else tracer.read_once(source)


def read_rows(
    now: Callable[[], Tensor], table: Table, indices: Value, padding: int | None
) -> Value | None:
    """`now()`, or under `jit` that sparse lookup at every replay. None if it must be dense."""
    tracer = current_mode().tracer
    return now() if tracer is None else tracer.take_rows(table, indices, padding)


def is_eager(or_followed: bool = False) -> bool:
    """Whether nothing records Operations. `or_followed` allows `jit` to, outside any body."""
    tracer = current_mode().tracer
    return tracer is None or (or_followed and tracer.is_real)


def guard(source: Callable[[], T]) -> T:
    """`source()`. Under `jit`, no call for which it gives another value is replayed."""
    tracer = current_mode().tracer
    return source() if tracer is None else tracer.guard(source)


@contextmanager
def eagerly(why: str) -> Iterator[None]:
    """Run a block as if `jit` were not there. In the body of a loop this raises TraceError."""
    if (tracer := current_mode().tracer) is None:
        yield
        return
    tracer.not_replayed(why)
    tracer.flush()  # The block may take locks, under which no plan should wait for a permit.
    with changed_mode(tracer=None):
        yield


def is_from_outside(tensor: Tensor) -> bool:
    """Whether a recording is under way, and the Tensor is not one of its values."""
    tracer = current_mode().tracer
    return tracer is not None and not tracer.owns(tensor)


def note_use(tensors: Sequence[Tensor]) -> None:
    """Note Parameters or Buffers that no Operation reads, so that ranks still compare them."""
    if (partition := current_mode().partition) is not None:
        partition.note_use(tensors)


def _at_one_instant(tensors: Iterable[Tensor], work: Callable[[], T]) -> T:
    """Run `work`, which reads these Tensors, with no optimizer step between its reads."""
    return with_leaves_locked([x._node for x in tensors if isinstance(x._node, Leaf)], work)


def read_together(
    tensors: Sequence[Tensor], tables: Sequence[Table] = (), rows: Sequence[Array] = ()
) -> list[Array]:
    """The Tensors' arrays, and then those rows of each table, all of one instant."""
    note_use(tensors)
    arrays, readings = _at_one_instant(
        (*tensors, *tables),
        lambda: (list(map(visible_data, tensors)), list(map(Table._begin_read, tables, rows))),
    )
    return arrays + results_of(readings) if readings else arrays


@contextmanager
def snapshot(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Compute with the weights of one instant, while other threads go on stepping.

    Gradients still reach the Parameters. Nothing is copied, since a step swaps in new arrays, or
    saves the rows that it overwrites.
    """
    outer = current_mode().pinned or {}
    tensors = [tensor for tensor in parameters if id(tensor) not in outer]
    tracer: Any = current_mode().tracer
    if tracer is not None and tracer.is_real:
        tracer.catch_up()  # Perform the updates that `jit` has put off.
    pinned = _at_one_instant(
        tensors, lambda: {id(x): x._pin() if isinstance(x, Table) else x._data for x in tensors}
    )
    with changed_mode(pinned={**outer, **pinned}):
        yield
