"""Finds the places where a scenario's threads may be switched, and stops there.

In the library they are the start of each line and each write to an attribute, item or shared
variable, so `self.count += 1` can be cut in two. In the user's code they are also each such read.
"""

import dis
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from parallel_ad.testing.interleaving import current

_WRITES = frozenset(
    f"{verb}_{place}"
    for verb in ("STORE", "DELETE")
    for place in ("ATTR", "SUBSCR", "SLICE", "GLOBAL", "DEREF")
)
# An operator reads its operands' data, and from Python 3.14 indexing is an operator too.
_READS = frozenset({"LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF", "BINARY_SUBSCR", "BINARY_OP"})
_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_INSTALLED = (
    "<frozen",
    "<string>",  # The methods that dataclasses and named tuples generate.
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
)
# The parts of the library that touch what threads share. More would only slow the search.
_SHARING = tuple(
    _PACKAGE + part.replace("/", os.sep)
    for part in (
        *("runtime/engine", "runtime/worker_pool", "runtime/scheduler", "runtime/tasks"),
        *("runtime/sync", "runtime/semaphore", "engine/accumulation", "engine/commit"),
        *("engine/visitor", "state/effects", "state/randomness", "state/tables"),
        *("state/row_store", "state/undo", "compiler/jit", "backends/cpu/plan"),
        *("state/iterations", "sharding/data_parallel", "nn/", "optim/"),
        *("testing/scenarios", "testing/table_scenarios"),
    )
)
_SHARING_METHODS = (
    *("Tensor.data", "Tensor._replace_data", "Tensor.grad", "Tensor.register_hook"),
    *("Traversal.claim", "Traversal._take_operations"),
)


def _point() -> None:
    if (actor := current.actor) is not None:
        actor.run.point(actor)


class SwitchPoints:
    def __init__(self, scenario_file: str) -> None:
        self._scenario_file = scenario_file
        # By the id of a code object, which the value keeps alive.
        self._known: dict[int, tuple[CodeType, Any]] = {}

    def _accesses(self, code: CodeType) -> list[dis.Instruction] | None:
        """The instructions to stop at besides the starts of lines, or None to stop nowhere."""
        file = code.co_filename
        if file.startswith(_PACKAGE):
            shares = file.startswith(_SHARING) or code.co_qualname.startswith(_SHARING_METHODS)
            names = _WRITES if shares else None
        else:
            own = file == self._scenario_file or not file.startswith(_INSTALLED)
            names = _WRITES | _READS if own else None
        if names is None:
            return None
        return [step for step in dis.get_instructions(code) if step.opname in names]

    if sys.version_info >= (3, 12):

        def traced(self, work: Callable[[], object]) -> None:
            work()

        @contextmanager
        def installed(self) -> Iterator[None]:
            monitoring, events = sys.monitoring, sys.monitoring.events
            tool = next(tool for tool in (4, 3, 2, 1, 0) if monitoring.get_tool(tool) is None)

            def on_start(code: CodeType, _: int) -> object:
                if id(code) not in self._known and (accesses := self._accesses(code)) is not None:
                    offsets = {offset for offset, _ in dis.findlinestarts(code)}
                    self._known[id(code)] = code, offsets | {step.offset for step in accesses}
                    monitoring.set_local_events(tool, code, events.INSTRUCTION)
                return monitoring.DISABLE

            def on_instruction(code: CodeType, offset: int) -> object:
                if offset not in self._known[id(code)][1]:
                    return monitoring.DISABLE
                _point()
                return None

            monitoring.use_tool_id(tool, "parallel_ad explorer")
            try:
                monitoring.register_callback(tool, events.PY_START, on_start)
                monitoring.register_callback(tool, events.INSTRUCTION, on_instruction)
                monitoring.set_events(tool, events.PY_START)
                monitoring.restart_events()
                yield
            finally:
                monitoring.set_events(tool, 0)
                for code, _ in list(self._known.values()):
                    monitoring.set_local_events(tool, code, 0)
                monitoring.free_tool_id(tool)

    else:

        def traced(self, work: Callable[[], object]) -> None:
            sys.settrace(self._on_call)
            try:
                work()
            finally:
                sys.settrace(None)

        @contextmanager
        def installed(self) -> Iterator[None]:
            yield

        def _on_call(self, frame: FrameType, event: str, _: object) -> Any:
            code = frame.f_code
            if (known := self._known.get(id(code))) is None:
                accesses = self._accesses(code)
                known = self._known[id(code)] = code, accesses is not None and _tracer(accesses)
            return known[1] or None


def _tracer(accesses: list[dis.Instruction]) -> Callable[[FrameType, str, object], Any]:
    offsets = {step.offset for step in accesses}
    lines = {step.positions.lineno for step in accesses if step.positions}

    def on_event(frame: FrameType, event: str, _: object) -> None:
        if event == "opcode":
            if frame.f_lasti in offsets:
                _point()
        elif event == "line":
            frame.f_trace_opcodes = frame.f_lineno in lines
            _point()

    return on_event
