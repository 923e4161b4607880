"""Reads and writes of state outside the graph, which `jit` must repeat at every call."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from parallel_ad.arrays import Array, Value
from parallel_ad.errors import TraceError
from parallel_ad.graph.mode import changed_mode, current_mode
from parallel_ad.graph.node import Leaf, with_leaves_locked
from parallel_ad.graph.tables import Table, results_of
from parallel_ad.graph.tensor import Tensor, visible_data

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., object])


class Stateful:
    """The base of Module. `jit` replays what a function keeps on one, even counts and lists."""

    def _keep(self, name: str, value: object) -> None:
        """Store an attribute. A replay calls this, and no `__setattr__` of a subclass."""
        raise NotImplementedError


def walks_members(method: F) -> F:
    """Tell `jit` that a method reads which Modules and Tensors are within this Module, no more."""
    vars(method)["walks_members"] = True
    return method


def effect(
    action: Callable[..., object], *values: Value, changes: Callable[[], Iterable[Tensor]] = tuple
) -> None:
    """Call `action` with the values' arrays: now, or under `jit` at this point of every replay.

    `changes` lists the Tensors that it updates, in case they are arguments of the compiled call.
    """
    if (tracer := current_mode().tracer) is not None:
        tracer.effect(action, values)
        tracer.note_changes(changes())
    else:
        action(*(value.data if isinstance(value, Tensor) else value for value in values))


def read(source: Callable[[], Value]) -> Value:
    """`source()`: now, or under `jit` at this point of every replay. It must change nothing."""
    tracer = current_mode().tracer
    return source() if tracer is None else tracer.read_once(source)


def read_rows(
    now: Callable[[], Tensor], table: Table, indices: Value, padding: int | None
) -> Value:
    """`now()`, or under `jit` that sparse lookup at every replay. None if it must be dense."""
    tracer = current_mode().tracer
    return now() if tracer is None else tracer.take_rows(table, indices, padding)


def in_one_piece(whole: Callable[[], T], in_steps: Callable[[], T]) -> T:
    """`whole()`, or where Operations are being recorded, the same work as ones that passes know."""
    return whole() if current_mode().tracer is None else in_steps()


def follow(source: Callable[[], object]) -> None:
    """`guard`, for a value that only `jit` needs."""
    if (tracer := current_mode().tracer) is not None:
        tracer.guard(source)


def guard(source: Callable[[], T]) -> T:
    """`source()`. Under `jit`, a later call for which it gives another value is traced again."""
    tracer = current_mode().tracer
    return source() if tracer is None else tracer.guard(source)


def refuse_replay(what: str) -> None:
    """Raise under `jit`, for a use of outside state that cannot be an effect or a read."""
    if current_mode().tracer is not None:
        raise TraceError(f"jit cannot replay {what}. Do it outside the compiled function.")


def note_use(tensors: Sequence[Tensor]) -> None:
    """For Parameters or Buffers that no Operation gets: ranks check that they agree on them."""
    if (partition := current_mode().partition) is not None:
        partition.note_use(tensors)


def at_one_instant(tensors: Iterable[Tensor], work: Callable[[], T]) -> T:
    """Run `work`, which reads these Tensors, with no optimizer step between its reads."""
    return with_leaves_locked([x._node for x in tensors if isinstance(x._node, Leaf)], work)


def read_together(
    tensors: Sequence[Tensor], tables: Sequence[Table] = (), rows: Sequence[Array] = ()
) -> list[Array]:
    """The Tensors' arrays, and then those rows of each table, all of one instant."""
    note_use(tensors)
    arrays, readings = at_one_instant(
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
    pinned = at_one_instant(
        tensors, lambda: {id(x): x._pin() if isinstance(x, Table) else x._data for x in tensors}
    )
    with changed_mode(pinned={**outer, **pinned}):
        yield
