"""A pure program made ready to run, and the two ways to run it: in C, or else in Python."""

import contextvars
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.compiler.buffers.encoding import calls_blas, encode, loop_of
from parallel_ad.compiler.buffers.memory import ARENA, plan_memory
from parallel_ad.compiler.buffers.passes import PASSES
from parallel_ad.compiler.buffers.program import Instruction, Program, PythonCall
from parallel_ad.compiler.buffers.schedule import Task, schedule
from parallel_ad.compiler.buffers.trial import Trial, is_fine_grained
from parallel_ad.compiler.buffers.views import Buffer, View
from parallel_ad.errors import TraceError
from parallel_ad.graph.mode import no_grad
from parallel_ad.native import extension
from parallel_ad.threads import blas, sync
from parallel_ad.threads.crew import Crew
from parallel_ad.threads.scheduler import Job, Released

#: The external buffers of one call. Python objects are kept by their view.
Values = dict[Any, Any]


class Plan:
    def __init__(self, program: Program) -> None:
        for rewrite in PASSES:
            program = rewrite(program)
        loops = [loop_of(step) for step in program]
        self._native = bool(extension)
        self._uses_blas = any(loop is None or calls_blas(loop[0]) for loop in set(loops))
        # Without the extension nothing is native, but tasks are grouped all the same.
        in_python = [
            loop is None if self._native else isinstance(step.routine, PythonCall)
            for step, loop in zip(program, loops, strict=True)
        ]
        self.schedule = schedule(program, in_python)
        self.tasks = self.schedule.tasks
        self._trial = Trial() if self.schedule.parallel and is_fine_grained(self.tasks) else None
        self.memory = plan_memory(self.tasks, use_scratch=self._native)
        self._successors: list[list[int]] = [[] for _ in self.tasks]
        for task in self.tasks:
            for needed in task.needs:
                self._successors[needed.number].append(task.number)
        buffers = {view.buffer: None for step in program for view in step.operands}
        #: The external buffers that it reads or writes.
        self.externals = list({b.parent or b: None for b in buffers if b.external and b.nbytes})
        self._bases = {buffer: ARENA + 1 + k for k, buffer in enumerate(self.externals)}
        if self._native:
            sizes = [self.memory.scratch_bytes, self.memory.arena_bytes]
            sizes += [buffer.nbytes for buffer in self.externals]
            self._runner = encode(self.tasks, self._successors, self._place_of, sizes)

    def _place_of(self, buffer: Buffer) -> tuple[int, int]:
        if buffer.external:
            return self._bases.get(buffer.parent or buffer, ARENA), buffer.start
        return self.memory.places[buffer]

    def run(self, values: Values, crew: Crew, timeline: Array | None = None) -> None:
        """The calling thread holds a permit. `timeline` gets each task's start, end and thread."""
        arena = np.empty(self.memory.arena_bytes, np.uint8)
        arrays = (arena, *map(values.__getitem__, self.externals))
        perform = partial(self._perform, arrays, values)
        work = partial(
            self._run_natively if self._native else self._run_in_python,
            *(arrays, perform, crew, timeline),
        )
        blas.single_threaded(work) if self._uses_blas else work()

    def _run_natively(
        self, arrays: tuple[Array, ...], perform: Callable[[int], None], crew: Crew, timeline: Any
    ) -> None:
        context = contextvars.copy_context()

        def call_python(number: int) -> None:
            context.copy().run(blas.single_threaded, partial(perform, number))

        trial = self._trial if crew.workers > 1 else None
        helped = trial.wants_help() if trial else self.schedule.parallel
        team = crew.muster(len(self.tasks)) if helped else None
        on_main_thread = threading.current_thread() is threading.main_thread()
        start = time.perf_counter()
        self._runner.run(arrays, team, call_python, on_main_thread, timeline)
        if trial:
            trial.note(helped, time.perf_counter() - start)

    def _run_in_python(
        self, arrays: tuple[Array, ...], perform: Callable[[int], None], crew: Crew, timeline: Any
    ) -> None:
        waiting = [len(task.needs) for task in self.tasks]
        lock = sync.make_lock()  # Guards `waiting`.
        run = partial(self._run_task, perform, waiting, lock, timeline)
        Job().run([(partial(run, task), task.cost) for task in self.tasks if not task.needs])

    def _run_task(
        self,
        perform: Callable[[int], None],
        waiting: list[int],
        lock: sync.Lock,
        timeline: Any,
        task: Task,
    ) -> Released:
        start = time.monotonic_ns()
        perform(task.number)
        if timeline is not None:
            timeline[task.number] = start, time.monotonic_ns(), threading.get_ident()
        with lock:
            for number in self._successors[task.number]:
                waiting[number] -= 1
            ready = [self.tasks[k] for k in self._successors[task.number] if not waiting[k]]
        run = partial(self._run_task, perform, waiting, lock, timeline)
        return [(partial(run, released), released.cost) for released in ready]

    def _perform(self, arrays: tuple[Array, ...], values: Values, number: int) -> None:
        def array_of(view: View) -> Any:
            if view.dtype.hasobject:
                return values[view]
            base, offset = self._place_of(view.buffer)
            return view.of(arrays[base - ARENA], offset)

        for step in self.tasks[number].instructions:
            inputs = map(array_of, step.inputs)
            if isinstance(step.routine, PythonCall):
                with no_grad():
                    _store(step, step.routine.function(*inputs), array_of, values)
            else:
                with np.errstate(all="ignore"):  # As in the C runner.
                    step.routine(*inputs, out=tuple(map(array_of, step.outputs)))


def _store(
    step: Instruction, results: tuple[Any, ...], array_of: Callable[[View], Array], values: Values
) -> None:
    for view, result in zip(step.outputs, results, strict=True):
        if view.dtype.hasobject:
            values[view] = result
            continue
        result = np.asarray(result)
        if (result.shape, result.dtype) != (view.shape, view.dtype):
            raise TraceError(
                f"jit needs shapes that do not depend on values, but {step.routine.__name__} gave "
                f"{result.dtype}{list(result.shape)} where it had given "
                f"{view.dtype}{list(view.shape)}. Instead of a boolean index, use np.where."
            )
        array_of(view)[...] = result
