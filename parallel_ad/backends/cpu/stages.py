"""Compiles Graphs that run one after another, each of which may read what earlier ones made."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from parallel_ad.arrays import Array, DType, Shape
from parallel_ad.backends.cpu.instructions.program import Program
from parallel_ad.backends.cpu.instructions.views import BYTE, Buffer, View
from parallel_ad.backends.cpu.lowering import control  # noqa: F401 (It registers its lowerings.)
from parallel_ad.backends.cpu.lowering.builder import Builder
from parallel_ad.backends.cpu.lowering.translation import translate
from parallel_ad.backends.cpu.passes.dead_code import drop_dead_code
from parallel_ad.backends.cpu.plan import Plan, Values
from parallel_ad.ir.graph import Graph, Var

_ALIGNMENT = 64
#: A Graph, and the Vars that later parts know its last outputs by. The other outputs leave.
_Part = tuple[Graph, Sequence[Var]]


class Stage(NamedTuple):
    plan: Plan | None
    #: The arrays to make for what it writes.
    written: list[tuple[Buffer, Shape, DType]]
    #: The keys among a call's values of the outputs that leave, as arrays that share no memory.
    leaving: list[Buffer | View]

    def run(self, values: Values) -> list[Array]:
        """The calling thread holds a permit."""
        empty = np.empty
        for buffer, shape, dtype in self.written:
            values[buffer] = empty(shape, dtype)
        if self.plan is not None:
            self.plan.run(values)
        return list(map(values.__getitem__, self.leaving))


def key_of(view: View) -> Buffer | View:
    """What a call's values know this external view's array by."""
    return view if view.dtype.hasobject else view.buffer


def compile_stages(
    parts: Sequence[_Part], inputs: dict[Var, View], keep: Callable[[View], bool] | None = None
) -> tuple[list[Stage], Values]:
    """Also returns the values that every call starts with. `keep` is as for a Plan."""
    builder, views = Builder(), dict(inputs)
    programs, exports = [], []
    for graph, handed_on in parts:
        outputs = translate(builder, graph, [views[var] for var in graph.inputs])
        count = len(outputs) - len(handed_on)
        exports.append([_exported(builder, view) for view in outputs[:count]])
        views.update(zip(handed_on, outputs[count:], strict=True))
        programs.append(builder.cut())

    stages, read_later = [], set[Buffer]()
    for program, leaving in zip(programs[::-1], exports[::-1], strict=True):
        written = [(x.buffer, x.shape, x.dtype) for x in leaving if not x.dtype.hasobject]
        if (kept := _keep_together(program, read_later)).nbytes:
            written.append((kept, (kept.nbytes,), BYTE))
        program = drop_dead_code(program)
        read_later.update(view.buffer for step in program for view in step.inputs)
        stages.append((program, written, [key_of(view) for view in leaving]))
    planned = [
        Stage(Plan(x, keep=keep) if x else None, written, keys) for x, written, keys in stages[::-1]
    ]
    return planned, {builder.constants: builder.constants.data()}


def _exported(builder: Builder, view: View) -> View:
    """The view of a buffer that will be a new array with this value."""
    if not view.dtype.hasobject:
        view = builder.recomputed(view) or view
        if not view.can_be_handed_out or view.buffer in builder.earlier:
            view = builder.copied(view)
    view.buffer.external = True
    return view


def _keep_together(program: Program, read_later: set[Buffer]) -> Buffer:
    """Make what later stages read the parts of one array, which costs a call one allocation."""
    kept = Buffer(0, external=True)
    for step in program:
        for view in step.outputs:
            if (buffer := view.buffer) in read_later and not buffer.external:
                buffer.external, buffer.parent, buffer.start = True, kept, kept.nbytes
                kept.nbytes += -(-buffer.nbytes // _ALIGNMENT) * _ALIGNMENT
    return kept
