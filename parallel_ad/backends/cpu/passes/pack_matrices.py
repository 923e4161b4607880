"""Packs once a matrix that many short products share, in a loop or one after another.

scan: h = f(h @ w)      =>      panels = pack(w)
                                scan: h = f(h @ panels)

Otherwise each product packs the matrix anew, which takes as long as multiplying a dozen rows.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator

from parallel_ad.backends.cpu.instructions.program import BodySlot, Control, Instruction, Program
from parallel_ad.backends.cpu.instructions.views import BYTE, Buffer, View, external, fresh
from parallel_ad.kernels.channels import relay
from parallel_ad.kernels.panels import FEWEST_USES, gains_from_panels, panel_count, panel_width
from parallel_ad.kernels.products import BARE
from parallel_ad.state.frozen import gains_from_keeping

_MOST_PACKED_BYTES = 1 << 27


def pack_matrices(program: Program) -> Program:
    rewritten: Program = []

    def pack(matrix: View) -> View:
        source = _panels_of(matrix)
        rewritten.append(Instruction(relay, (source,), (fresh(source.shape, source.dtype),)))
        return rewritten[-1].outputs[0]

    for step in _by_panels(program, _shared_matrices(program, 1), pack):
        control = step.routine
        loops = isinstance(control, Control) and control.expected_steps > 1
        rewritten.append(_given_panels(step, pack) if loops else step)
    return rewritten


def use_kept_panels(
    program: Program, keep: Callable[[View], bool]
) -> tuple[Program, dict[Buffer, Buffer]]:
    """For the matrices that `keep` says are packed from call to call. Also gives the external
    buffer of each one's panels, with the matrix's own."""
    kept: dict[Buffer, Buffer] = {}

    def outside(matrix: View) -> View:
        panels = external(_panels_of(matrix).shape, matrix.dtype)
        kept[panels.buffer] = matrix.buffer
        return panels

    # One with many uses may be part of a long product, and is otherwise packed once a call.
    uses = Counter(view.buffer for step in program for view in step.inputs)
    matrices = {
        matrix
        for step in program
        if (matrix := _matrix_of(step)) is not None
        and uses[matrix.buffer] < FEWEST_USES
        and gains_from_keeping(step.inputs[0].shape[0], matrix.shape, matrix.dtype)
        and keep(matrix)
    }
    return list(_by_panels(program, matrices, outside)), kept


def _matrix_of(step: Instruction) -> View | None:
    """The right operand, if this is a product that gains from having it packed."""
    if step.routine not in BARE or step.loop_axes:
        return None
    (a, b, *_), (out,) = step.inputs, step.outputs
    along_rows = a.strides[1] == out.strides[1] == b.dtype.itemsize
    return b if along_rows and gains_from_panels(a.shape[0], b.shape, b.dtype) else None


def _shared_matrices(program: Program, repeats: int) -> set[View]:
    found, room = set(), _MOST_PACKED_BYTES
    for matrix, uses in Counter(map(_matrix_of, program)).items():
        if matrix is not None and uses * repeats >= FEWEST_USES and matrix.nbytes <= room:
            found.add(matrix)
            room -= matrix.nbytes
    return found


def _panels_of(x: View) -> View:
    """The whole panels among the columns, as (panels, rows, width)."""
    (rows, columns), (down, across), width = x.shape, x.strides, panel_width(x.dtype)
    count = panel_count(columns, x.dtype)
    return x.with_layout((count, rows, width), (width * across, down, across))


def _by_panels(
    program: Program, matrices: set[View], pack: Callable[[View], View]
) -> Iterator[Instruction]:
    """`pack` is called just before the first product with each of the `matrices`."""
    packed: dict[View, View] = {}
    for step in program:
        if not matrices or (matrix := _matrix_of(step)) is None or matrix not in matrices:
            yield step
            continue
        panels = packed[matrix] = packed.get(matrix) or pack(matrix)
        (a, _, *addends), (out,), (count, _, width) = step.inputs, step.outputs, panels.shape
        inputs = a.broadcast((count, *a.shape)), panels, *map(_panels_of, addends)
        yield Instruction(step.routine, inputs, (_panels_of(out),))
        if count * width < out.shape[1]:
            *others, rest = (x.sliced(1, count * width, out.shape[1]) for x in step.operands[1:])
            yield Instruction(step.routine, (a, *others), (rest,))


def _given_panels(step: Instruction, pack: Callable[[View], View]) -> Instruction:
    """The loop, with a slot for the panels of each matrix that none of its steps changes."""
    loop = step.routine
    assert isinstance(loop, Control)
    (body, *others), inputs, given = loop.bodies, list(step.inputs), len(step.inputs)
    outside = {
        buffer: step.inputs[slot.operand].sliced(0, slot.start, slot.start + slot.nbytes)
        for buffer, slot in zip(body.externals, loop.slots[1:], strict=True)
        if not slot.step and slot.operand < given
    }
    slots: list[BodySlot] = []
    externals: list[Buffer] = []

    def pack_outside(matrix: View) -> View:
        place = outside[matrix.buffer]
        panels = pack(matrix._replace(buffer=place.buffer, offset=place.offset + matrix.offset))
        number = len(loop.slots) + len(slots)
        slots.append(BodySlot(len(inputs), 0, panels.nbytes, 0, number, panels.dtype))
        inputs.append(View(panels.buffer, 0, (panels.nbytes,), (1,), BYTE))
        externals.append(inner := Buffer(panels.nbytes, external=True))
        return panels._replace(buffer=inner)

    fixed = {x for x in _shared_matrices(body.program, loop.expected_steps) if x.buffer in outside}
    if not fixed:
        return step
    body = body._replace(program=list(_by_panels(body.program, fixed, pack_outside)))
    # The new inputs move the outputs along.
    added = len(slots)
    slots[:0] = [x._replace(operand=x.operand + added * (x.operand >= given)) for x in loop.slots]
    bodies = [x._replace(externals=[*x.externals, *externals]) for x in (body, *others)]
    changed = dataclasses.replace(loop, slots=slots, bodies=bodies)
    return Instruction(changed, tuple(inputs), step.outputs)
