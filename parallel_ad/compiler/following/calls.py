"""The state of one followed call: its pending stretch, and how that gets computed."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from itertools import repeat
from operator import attrgetter, is_not
from threading import get_ident
from typing import Any, TypeVar

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.compiler.following.checking import compare
from parallel_ad.compiler.following.entries import MOST_COPIED, MOST_OPERATIONS, TreeEntry, graph_of
from parallel_ad.compiler.following.inputs import CallInputs, copy_of
from parallel_ad.compiler.following.journal import Journal
from parallel_ad.compiler.following.recordings import MOST_PLANS_A_CALL, Recordings
from parallel_ad.compiler.following.scalars import InnerScalars
from parallel_ad.compiler.following.stretches import Stretch, are_computed
from parallel_ad.compiler.programs.native_replay import native_plan
from parallel_ad.compiler.programs.plans import CompiledGraph
from parallel_ad.core.exposure import BEFORE_EXPOSING
from parallel_ad.core.mode import Mode, changed_mode, current_mode, mode_variable
from parallel_ad.core.pending import Cell, Pending
from parallel_ad.core.tensor import Parameter, Tensor
from parallel_ad.ir.graph import Graph, Var
from parallel_ad.native import twin
from parallel_ad.observation import Obstacle, is_observing, unobserved, users_line
from parallel_ad.runtime import sync
from parallel_ad.runtime.signals import ignoring
from parallel_ad.stand_ins.arrays import PendingArray
from parallel_ad.state.frozen import is_frozen

T = TypeVar("T")


class CallState:
    """With `may_record`, new paths are recorded without asking the budget in recordings.py."""

    # native/python/following.c reads these.
    __slots__ = ("__dict__", "__weakref__", "inputs", "journal", "stretch", "tensors", "thread")
    compiling = is_real = True
    #: A rehearsal leaves out the library's effects and draws.
    rehearsal = is_checked = has_second_order = has_numbers = False
    _most_tensors, _copied = 4096, 0
    arguments: Sequence[object] = ()
    inner_scalars: InnerScalars | None = None

    def __init__(self, recordings: Recordings, journal: Journal | None, may_record: bool) -> None:
        self.recordings, self.tree, self.journal = recordings, recordings.tree, journal
        self.stretch, self.inputs = Stretch(self.tree.root), CallInputs(self)
        self.tensors: list[weakref.ref[Pending]] = []
        self.is_open = True
        #: The calling thread, until the call has ended or has gone on eagerly.
        self.thread: int | None = get_ident()
        self.outer_mode: Mode = current_mode()
        #: The first thing that it did which a replay could not.
        self.obstacle: Obstacle | None = None
        self.has_given_up = False
        self.new_entries = self.value_count = 0
        self.new_plans: list[CompiledGraph] = []
        #: Effects that wait for the stretch to end, and the ids of the Tensors that they replace.
        self.updates: list[tuple[Callable[..., object], list[Cell]]] = []
        self.outdated: set[int] = set()
        self._may_record = may_record
        # Held while a plan reads the inputs, so that no other thread is handed one of them.
        self._running = sync.make_lock()

    def open(self) -> None:
        """Call this only where `close` is sure to follow, even after Ctrl-C."""
        BEFORE_EXPOSING.add(self._protect)

    def is_following(self) -> bool:
        return self.thread == get_ident() and current_mode().tracer is not None

    def not_replayed(self, why: str) -> None:
        """Rule out a replay. Waiting effects are applied, since the caller may read any Tensor."""
        if self.obstacle is None:
            self.note_obstacle(why)
        if self.updates:
            self.flush()

    def catch_up(self) -> None:
        if self.updates:
            self.flush()

    def note_obstacle(self, why: str) -> None:
        if self.obstacle is None and self.is_open:
            self.obstacle = Obstacle(why, users_line())
            self.journal = self.journal if self.rehearsal else None

    def may_record(self) -> bool:
        """If the budget refuses, this computes what is pending, and the call goes on eagerly."""
        self._may_record = self._may_record or self.recordings.may_record()
        if self._may_record and (len(self.new_plans) < MOST_PLANS_A_CALL or self.recordings.always):
            return True
        self.obstacle = None
        self.note_obstacle("keeps taking new paths")
        self.has_given_up, self.thread = True, None
        self.compute_eagerly()
        return False

    def added(self, key: Hashable, entry: TreeEntry) -> TreeEntry:
        """Add an entry to the tree. Threads that race to add it all get the same one back."""
        assert entry.parent is not None
        if entry.step and (entry.depth > MOST_OPERATIONS or self._has_copied_much(entry)):
            entry.is_last, entry.is_usual = True, False
        self.new_entries += 1
        self.tree.entries += 1
        return entry.parent.children.setdefault(key, entry)

    def _has_copied_much(self, entry: TreeEntry) -> bool:
        beyond = entry.copied - MOST_COPIED
        return beyond > 0 and beyond > sum(
            x.nbytes for x in self.arguments if type(x) is np.ndarray
        )

    def enter(self, cell: Cell) -> bool:
        """Make a computed value an input of the stretch. False if the call has given up."""
        stretch, key = self.stretch, (cell.shape, cell.dtype)
        if cell.array is None:  # Its own stretch has failed.
            self.compute(cell)
        if (entry := stretch.entry.children.get(key)) is None:
            if not self.may_record():
                return False
            entry = TreeEntry(stretch.entry, [Var(*key)])
            if cell.source is None and cell.entry is None:
                entry.copied += cell.value().nbytes
            entry = self.added(key, entry)
        source, cell.index = cell.source, len(stretch.cells)
        if type(source) is Parameter and source._node.frozen and is_frozen(source):
            stretch.frozen[cell.index] = source
        stretch.cells.append(cell)
        cell.stretch, stretch.entry = stretch, entry
        return True

    def compute(self, cell: Cell) -> Array:
        stretch, number = cell.stretch, cell.index
        if cell.array is None and stretch is self.stretch and self.thread == get_ident():
            self.flush()
        # The calling thread may end the stretch at any moment, so the array is asked for again.
        if cell.array is not None or ((own := stretch.copy()) and cell.array is not None):
            return cell.array
        # Another thread must not cut the stretch, or the caller's bits would depend on its timing.
        (array,) = unobserved(partial(own.preview, [number]))
        if stretch is not self.stretch:
            cell.array = array
        return array  # type: ignore[no-any-return]

    def flush(self) -> None:
        if self.stretch.entry.depth and self.thread == get_ident():
            self.inputs.before_flush()
            self.run(self.stretch.held())
        if self.updates and self.thread == get_ident():
            self._take_updates()

    def _take_updates(self) -> None:
        updates, self.updates, self.outdated = self.updates, [], set()
        for action, cells in updates:
            self.take_effect(action, cells)

    def take_effect(self, action: Callable[..., object], operands: Sequence[Any]) -> None:
        """Each Cell among the operands stands for its array."""
        kinds, arrays = set(map(type, operands)), operands
        if Cell in kinds and not (
            len(kinds) == 1 and are_computed(arrays := list(map(_array_of, operands)))
        ):
            arrays = [x.value() if type(x) is Cell else x for x in operands]
        if self.journal is not None:
            self.journal.effect(action, operands, current_mode().pinned)
        try:
            if not self.rehearsal:
                self.perform(partial(action, *arrays))
        finally:
            self.inputs.after_effect()

    def perform(self, work: Callable[[], T]) -> T:
        return unobserved(partial(self.outside, work)) if is_observing() else self.outside(work)

    def run(self, wanted: tuple[int, ...]) -> None:
        """End the stretch, and give the Cells with these numbers their arrays."""
        stretch = self.stretch
        key = (wanted, *map(id, stretch.frozen.values())) if stretch.frozen else wanted
        plan: CompiledGraph | None = stretch.entry.plans.get(key)
        if plan is None or (plan.stays_packed and not plan.stays_packed()):
            if not self.may_record():
                return
            plan = stretch.entry.plans[key] = unobserved(partial(self._compile, wanted))
        cells = stretch.cells
        inputs = list(map(cells.__getitem__, stretch.entry.numbers()[0]))
        # If the plan raises, what is pending can still be computed one value at a time.
        self.stretch = Stretch(self.tree.root)
        self.value_count += len(cells)
        results = unobserved(partial(self.run_plan, plan, inputs))
        if self.is_checked and not plan.graph.calls_users:
            compare(results, stretch.preview(wanted), stretch.previews.values())
        outputs = list(map(cells.__getitem__, wanted))
        any(map(setattr, outputs, repeat("array"), results))
        if self.journal is not None:
            self.journal.plan(plan, inputs, outputs)
        stretch.release()
        self._copied += stretch.entry.copied
        if len(self.tensors) > self._most_tensors or self._copied > MOST_COPIED:
            self._trim_memory()

    def _trim_memory(self) -> None:
        """Drop dead references, since one call may be a whole training run."""
        self.tensors, self._copied = [x for x in self.tensors if x() is not None], 0
        self._most_tensors = max(self._most_tensors, 2 * len(self.tensors))
        if self.journal is not None and self.journal.is_too_long():
            self.not_replayed("is too long")
        if self.journal is None:
            self.inputs.after_effect()

    def _compile(self, wanted: Sequence[int]) -> CompiledGraph:
        stretch = self.stretch
        positions = {number: k for k, number in enumerate(stretch.entry.numbers()[0])}
        frozen = {positions[number]: w for number, w in stretch.frozen.items()}
        return self.compile(graph_of(stretch.entry, wanted), frozen)

    def compile(self, graph: Graph, frozen: Mapping[int, Tensor]) -> CompiledGraph:
        plan = CompiledGraph(graph, frozen)
        plan.native = native_plan(plan)
        self.tree.plans += 1
        self.new_plans.append(plan)
        return plan

    def run_plan(self, plan: CompiledGraph, inputs: list[Cell]) -> list[Array]:
        if plan.native and not plan.calls_python and self.outer_mode.watcher is None:
            with self._running:
                return plan.native(list(map(_array_of, inputs)), False)
        arrays = [cell.value() for cell in inputs]
        return self.outside(partial(plan.run, arrays), pinned=None, stand_ins=None, partition=None)

    def outside(self, work: Callable[[], T], **changes: Any) -> T:
        """Run the library's own `work` as the caller of the compiled function would."""
        mode = current_mode()
        if mode.outer is not self.outer_mode or changes:
            with changed_mode(tracer=None, watcher=self.outer_mode.watcher, **changes):
                return work()
        try:
            mode_variable.set(self.outer_mode)
            return work()
        finally:
            mode_variable.set(mode)

    def compute_eagerly(self) -> None:
        """End the stretch without a plan."""
        stretch = self.stretch
        self.inputs.before_flush()
        wanted, self.stretch = stretch.held(), Stretch(self.tree.root)
        for number, array in zip(wanted, unobserved(partial(stretch.preview, wanted)), strict=True):
            stretch.cells[number].array = array
        stretch.release()
        self._take_updates()

    def end_stretch(self) -> None:
        """Drop the stretch without computing it, when nothing needs its values."""
        self.value_count += len(self.stretch.cells)
        self.stretch.release()
        self.stretch = Stretch(self.tree.root)

    def _protect(self, owner: Array) -> None:
        """Copy the inputs that lie in an array which `.data` is handing out, on any thread."""
        if (inputs := self.inputs) is not None and (cells := inputs.cells_in(owner)):
            with self._running:
                for cell in cells:
                    cell.array = copy_of(cell.value())

    def kept_tensors(self) -> list[Pending]:
        """The pending Tensors of this call that something still holds."""
        self.inputs.before_flush()
        alive: Iterable[Any] = filter(_is_alive, map(_target, self.tensors))
        return [x for x in alive if x._is_pending]

    def kept_tensors_matter(self) -> bool:
        """Whether a kept Tensor has yet to be computed, or has a graph."""
        return any(x._cell.array is None or x._node is not None for x in self.kept_tensors())

    def abort(self) -> None:
        """After an exception. What the function has stored still gets its values."""
        self.thread = None
        with ignoring(Exception):  # Then whoever asks for such a value gets the error.
            self.compute_eagerly()

    def close(self, has_live_graph: bool) -> None:
        """It is safe to repeat this."""
        kept = self.kept_tensors()
        self.inputs.close(has_live_graph or bool(kept))
        self.is_open, self.thread, self.tensors = False, None, []
        for tensor in kept:
            if type(tensor) is PendingArray:
                tensor.keep()
        BEFORE_EXPOSING.discard(self._protect)
        if not self.stretch.entry.depth:
            self.stretch.release()

    def forget(self) -> None:
        """Drop all references. A kept Tensor holds the call, and would keep them alive."""
        self.journal, self.inner_scalars, self.new_plans, self.arguments = None, None, [], ()
        self.stretch = self.tree = self.recordings = self.outer_mode = self.inputs = None  # type: ignore[assignment]

    def note_view(self, view: Pending) -> None:
        raise NotImplementedError


_array_of = attrgetter("array")
_target, _is_alive = weakref.ref.__call__, partial(is_not, None)


@twin
def enter_all(call: CallState, cells: list[Cell]) -> list[int] | None:
    """Their numbers in the call's stretch, or None if it has given up."""
    if not all(cell.stretch is call.stretch or call.enter(cell) for cell in cells):
        return None
    return [cell.index for cell in cells]
