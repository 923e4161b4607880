"""A pure program made ready to run, and the two ways to run it: in C, or else in Python."""

import contextvars
import dataclasses
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.backends.cpu.codegen.fusion import generate_kernels
from parallel_ad.backends.cpu.encoding import encode
from parallel_ad.backends.cpu.instructions.inner_loops import calls_blas, loop_of
from parallel_ad.backends.cpu.instructions.program import (
    Control,
    Generated,
    Instruction,
    PaddedCopy,
    Program,
    PythonCall,
    is_unbounded,
)
from parallel_ad.backends.cpu.instructions.views import BYTE, Buffer, View, fresh
from parallel_ad.backends.cpu.passes import EARLY_PASSES, LATE_PASSES, PASSES
from parallel_ad.backends.cpu.passes.pack_matrices import use_kept_panels
from parallel_ad.backends.cpu.passes.tiles import cut_into_tiles, gains_from_fine_tiles
from parallel_ad.backends.cpu.tasks.memory import ARENA, plan_memory
from parallel_ad.backends.cpu.tasks.schedule import Task, schedule, width_of
from parallel_ad.backends.cpu.tasks.trial import Trial, is_fine_grained
from parallel_ad.core.mode import no_grad
from parallel_ad.errors import ShapeError
from parallel_ad.kernels.panels import packed_panels
from parallel_ad.native import IS_BUILT
from parallel_ad.runtime import blas, sync
from parallel_ad.runtime.engine import current_engine
from parallel_ad.runtime.observing import Released, note_report, task_observer
from parallel_ad.runtime.settings import is_special, special_errors_are_reported
from parallel_ad.runtime.tasks import run_tasks
from parallel_ad.state.frozen import kept_panels
from parallel_ad.transforms.while_loop import too_many_steps

#: The external buffers of one call. Python objects are kept by their view.
Values = dict[Buffer | View, Array]


class Plan:
    """The Plan of a loop's body or a branch is given its `externals`, and runs `repeats` times.

    `keep` tells which external matrices are frozen Parameters, whose panels it can look up.
    """

    def __init__(
        self,
        program: Program,
        externals: list[Buffer] | None = None,
        repeats: int = 1,
        keep: Callable[[View], bool] | None = None,
    ) -> None:
        program, kept = use_kept_panels(program, keep) if keep else (program, {})
        for rewrite in EARLY_PASSES:
            program = rewrite(program)
        fine = externals is None and gains_from_fine_tiles(program)
        program, plans = generate_kernels(program, repeats, fine), dict[int, list[Plan]]()
        program = [_with_plans(step, repeats, plans) for step in program]
        for rewrite in PASSES:
            program = rewrite(program)
        program = cut_into_tiles(program, fine)
        for rewrite in LATE_PASSES:
            program = rewrite(program)
        loops = [loop_of(step) for step in program]
        self._native = IS_BUILT
        controls = [step.routine for step in program if isinstance(step.routine, Control)]
        parts: list[Plan] = [part for control in controls for part in control.parts]
        self._uses_blas: bool = any(part._uses_blas for part in parts) or any(
            max([view.size for view in step.operands], default=0) > blas.TINY
            for step, loop in zip(program, loops, strict=True)
            if (
                calls_blas(loop[0], step.inputs[0].dtype)
                if loop
                else not isinstance(step.routine, Control | Generated)
            )
        )
        # Without the extension nothing is native, but tasks are grouped all the same.
        alone = [
            step.stands_alone or (self._native and not (loop or type(step.routine) is Generated))
            for step, loop in zip(program, loops, strict=True)
        ]
        self.tasks, self.parallel = schedule(program, alone, nested=externals is not None)
        width = width_of(self.tasks, self.parallel, repeats)
        #: How many threads it can keep busy, or more.
        self.width: int = max([width, *(x.width for x in parts)])
        #: In nanoseconds, roughly. It is infinite if a loop's length depends on values.
        self.cost: float = math.inf if is_unbounded(program) else sum(x.cost for x in self.tasks)
        in_python = any(task.in_python for task in self.tasks)
        self.calls_python: bool = in_python or any(part.calls_python for part in parts)
        self._uses_special: bool = any(part._uses_special for part in parts) or any(
            self.calls_python or (loop and is_special(loop[0])) for loop in loops
        )
        self._trial = Trial() if self.width > 1 and is_fine_grained(self.tasks) else None
        self.memory = plan_memory(self.tasks, use_scratch=self._native)
        buffers = {kept.get(x.buffer, x.buffer): None for step in program for x in step.operands}
        #: The external buffers that it reads or writes.
        self.externals = externals or list(
            {b.parent or b: None for b in buffers if b.external and b.nbytes}
        )
        self._bases = {buffer: ARENA + 1 + k for k, buffer in enumerate([*self.externals, *kept])}
        self._packed = [self._bases[matrix] - ARENA for matrix in kept.values()]
        if self._native:
            sizes = [self.memory.scratch_bytes, self.memory.arena_bytes]
            sizes += [buffer.nbytes for buffer in (*self.externals, *kept)]
            self.runner = encode(self.tasks, self._place_of, sizes)

    def _place_of(self, buffer: Buffer) -> tuple[int, int]:
        if buffer.external:
            return self._bases.get(buffer.parent or buffer, ARENA), buffer.start
        return self.memory.places[buffer]

    def run(self, values: Values) -> None:
        arena = np.empty(self.memory.arena_bytes, np.uint8)
        self.run_on((arena, *map(values.__getitem__, self.externals)), values)

    def run_on(self, arrays: tuple[Array, ...], values: Values) -> None:
        """On the arena and the externals. `values` is only for Python objects."""
        run = self._run_natively if self._native else self._run_in_python
        if self._packed:
            arrays += tuple([_panels_of(arrays[k]) for k in self._packed])
        work = partial(run, arrays, values)
        blas.single_threaded(work) if self._uses_blas else work()

    @property
    def needs_no_python(self) -> bool:
        """Whether all that `run_on` does is call the runner."""
        extras = self._uses_blas, self._uses_special, self._trial, self._packed
        return self._native and not any(extras)

    def _run_natively(self, arrays: tuple[Array, ...], values: Values) -> None:
        context, engine = contextvars.copy_context(), current_engine()

        def call_python(number: int, plan: Plan = self, own: tuple[Array, ...] = arrays) -> None:
            work: Callable[[], None] = partial(plan._perform, own, values, number)
            context.copy().run(partial(blas.single_threaded, work) if plan._uses_blas else work)

        trial = self._trial if engine.workers > 1 else None
        # Helpers cannot adopt `scipy.special.errstate` here, so under it the caller works alone.
        helped = (not trial or trial.wants_help()) and not (
            self._uses_special and special_errors_are_reported()
        )
        start = time.perf_counter()
        width, callback = self.width if helped else 1, call_python if self.calls_python else None
        self.runner.run(arrays, engine._scheduler, width, self.cost, callback)
        if trial:
            trial.note(helped, time.perf_counter() - start)

    def _run_in_python(self, arrays: tuple[Array, ...], values: Values) -> None:
        waiting = [len(task.needs) for task in self.tasks]
        lock = sync.make_lock()  # Guards `waiting`.
        run = partial(self._run_task, partial(self._perform, arrays, values), waiting, lock)
        run_tasks([(partial(run, task), task.cost) for task in self.tasks if not task.needs])

    def _run_task(
        self, perform: Callable[[int], None], waiting: list[int], lock: sync.Lock, task: Task
    ) -> Released:
        perform(task.number)
        with lock:
            for number in task.successors:
                waiting[number] -= 1
                note_report(self.tasks[number], is_last=not waiting[number])
            ready = [self.tasks[k] for k in task.successors if not waiting[k]]
        run = partial(self._run_task, perform, waiting, lock)
        return [(partial(run, released), released.cost) for released in ready]

    def _perform(self, arrays: tuple[Array, ...], values: Values, number: int) -> None:
        def array_of(view: View) -> Any:
            if view.dtype.hasobject:
                return values[view]
            base, offset = self._place_of(view.buffer)
            return view.of(arrays[base - ARENA], offset)

        if observer := task_observer.get():
            observer.describe(self.tasks[number])
        for step in self.tasks[number].instructions:
            inputs = map(array_of, step.inputs)
            if isinstance(step.routine, PythonCall):
                with no_grad():
                    _store(step, step.routine.function(*inputs), array_of, values)
            elif isinstance(step.routine, Control):
                _run_control(step.routine, list(map(array_of, step.operands)), values)
            else:
                assert not isinstance(step.routine, Generated | PaddedCopy)
                with np.errstate(all="ignore"):  # As in the C runner.
                    step.routine(*inputs, out=tuple(map(array_of, step.outputs)))


def _panels_of(matrix: Array) -> Array:
    return packed_panels(matrix) if (panels := kept_panels(matrix, 1)) is None else panels


def _with_plans(step: Instruction, repeats: int, made: dict[int, list[Plan]]) -> Instruction:
    """The parts of one loop have the same bodies, whose plans are `made` once."""
    if not isinstance(control := step.routine, Control):
        return step
    if (plans := made.get(id(control.bodies))) is None:
        repeats *= control.expected_steps * control.copies
        plans = [Plan(body.program, body.externals, repeats) for body in control.bodies]
        made[id(control.bodies)] = plans
    arena = fresh((max(plan.memory.arena_bytes for plan in plans),), BYTE)
    # The constants may have grown since the loop was lowered.
    constants = step.inputs[0]._replace(shape=(step.inputs[0].buffer.nbytes,))
    first, second, *rest = control.slots
    slots = [first._replace(nbytes=arena.nbytes), second._replace(nbytes=constants.nbytes), *rest]
    planned = dataclasses.replace(control, bodies=[], slots=slots, parts=plans)
    return Instruction(planned, (constants, *step.inputs[1:]), (*step.outputs[:-1], arena))


def _run_control(control: Control, operands: list[Array], values: Values) -> None:
    """The definition of what native/runner/control.c does."""
    slots = control.slots

    def arrays_at(count: int) -> tuple[Array, ...]:
        current = [slots[slot.partner] if count % 2 else slot for slot in slots]
        return tuple(operands[x.operand][x.start + count * x.step :][: x.nbytes] for x in current)

    def run(part: Plan, arrays: tuple[Array, ...]) -> None:
        for task in part.tasks:
            part._perform(arrays, values, task.number)

    count, first = 0, arrays_at(0)
    if control.branches:
        return run(control.parts[not first[control.flag][0]], first)
    arrays = first
    while count < control.limit if control.flag < 0 else arrays[control.flag][0]:
        if count == control.limit:
            raise too_many_steps(count)
        for part in control.parts:
            run(part, arrays)
        arrays = arrays_at(count := count + 1)
    for position, slot in enumerate(slots):
        if slot.partner > position:
            first[position][:] = arrays[position]
    if control.counter >= 0:
        first[control.counter].view(np.int64)[0] = count


def _store(
    step: Instruction, results: tuple[Any, ...], array_of: Callable[[View], Array], values: Values
) -> None:
    for view, result in zip(step.outputs, results, strict=True):
        if view.dtype.hasobject:
            values[view] = result
            continue
        result = np.asarray(result)
        if (result.shape, result.dtype) != (view.shape, view.dtype):
            raise ShapeError(
                f"jit needs shapes that do not depend on values, but {step.routine.__name__} gave "
                f"{result.dtype}{list(result.shape)} where it had given "
                f"{view.dtype}{list(view.shape)}. Instead of a boolean index, use np.where."
            )
        array_of(view)[...] = result
