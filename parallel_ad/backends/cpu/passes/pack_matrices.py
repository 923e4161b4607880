"""Packs once a matrix that many short products share, in a loop or one after another.

scan: h = f(h @ w)      =>      panels = pack(w)
                                scan: h = f(h @ panels)

Otherwise each product packs the matrix anew, which takes as long as multiplying a dozen rows.
A matrix of many short rows, such as a regression's data, is transposed instead, so that its
products with vectors run along memory.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from parallel_ad.backends.cpu.instructions.program import (
    BodySlot,
    Control,
    Instruction,
    Program,
    overwritten_in,
)
from parallel_ad.backends.cpu.instructions.views import BYTE, Buffer, View, external, fresh
from parallel_ad.kernels.channels import relay
from parallel_ad.kernels.panels import FEWEST_USES, gains_from_panels, panel_count, panel_width
from parallel_ad.kernels.products import BARE, IN_C
from parallel_ad.state.frozen import gains_from_keeping

_MOST_PACKED_BYTES = 1 << 27
_SHORT_ROW_BYTES, _MANY_ROWS, _FEW_VECTORS = 256, 256, 16


class _Packing(NamedTuple):
    """Which operand of a product to read from a copy, and that operand in the copy's order."""

    position: int
    source: View
    in_panels: bool


def pack_matrices(program: Program) -> Program:
    rewritten: Program = []
    pack = partial(_packed, rewritten)
    for step in _from_copies(program, _shared_sources(program, 1), pack):
        control = step.routine
        loops = isinstance(control, Control) and control.expected_steps > 1
        rewritten.append(_given_copies(step, pack) if loops else step)
    return rewritten


def pack_for_tiles(program: Program) -> Program:
    """The same after cutting, for the matrices that the blocks of one product share."""
    rewritten: Program = []
    sources = _shared_sources(program, 1, of_tiles=True)
    for step in _from_copies(program, sources, partial(_packed, rewritten)):
        rewritten.append(step)
    return rewritten


def _packed(program: Program, source: View) -> View:
    program.append(Instruction(relay, (source,), (fresh(source.shape, source.dtype),)))
    return program[-1].outputs[0]


def use_kept_panels(
    program: Program, keep: Callable[[View], bool]
) -> tuple[Program, dict[Buffer, Buffer]]:
    """For the matrices that `keep` says are packed from call to call. Also gives the external
    buffer of each one's panels, with the matrix's own."""
    kept: dict[Buffer, Buffer] = {}

    def outside(source: View) -> View:
        panels = external(source.shape, source.dtype)
        kept[panels.buffer] = source.buffer
        return panels

    # One with many uses may be part of a long product, and is otherwise packed once a call.
    uses = Counter(view.buffer for step in program for view in step.inputs)
    sources = {
        packing.source
        for step in program
        if (packing := _packing_for(step)) is not None
        and packing.in_panels
        and uses[(matrix := step.inputs[1]).buffer] < FEWEST_USES
        and gains_from_keeping(step.inputs[0].shape[0], matrix.shape, matrix.dtype)
        and keep(matrix)
    }
    return list(_from_copies(program, sources, outside)), kept


def _packing_for(step: Instruction) -> _Packing | None:
    """None unless this is a product that gains from having an operand packed."""
    if step.routine not in BARE or step.loop_axes:
        return None
    (a, b, *_), (out,) = step.inputs, step.outputs
    along_rows = a.strides[1] == out.strides[1] == b.dtype.itemsize
    if along_rows and gains_from_panels(a.shape[0], b.shape, b.dtype):
        return _Packing(1, _panels_of(b), in_panels=True)
    for position, matrix, vectors in (1, b, a.shape[0]), (0, a.mT, b.shape[1]):
        # Along the sum, only a single vector gains.
        for oriented, most in (matrix, _FEW_VECTORS), (matrix.mT, 1):
            if vectors <= most and _is_worth_transposing(oriented):
                return _Packing(position, oriented.indexed((None,)), in_panels=False)
    return None


def _is_worth_transposing(x: View) -> bool:
    (short, long), size = x.shape, x.dtype.itemsize
    is_thin = 1 < short <= _SHORT_ROW_BYTES // size and long >= max(_MANY_ROWS, 4 * short)
    return is_thin and x.strides[0] == size < x.strides[1] and x.dtype in IN_C


def _shared_sources(program: Program, repeats: int, of_tiles: bool = False) -> set[View]:
    found, room = set(), _MOST_PACKED_BYTES
    counts = Counter(
        x.source for x in (_packing_for(y) for y in program if y.tile or not of_tiles) if x
    )
    changing = overwritten_in(program) if counts else ()
    for source, uses in counts.items():
        if (
            uses * repeats >= FEWEST_USES
            and source.nbytes <= room
            and source.buffer not in changing
        ):
            found.add(source)
            room -= source.nbytes
    return found


def _panels_of(x: View) -> View:
    """The whole panels among the columns, as (panels, rows, width)."""
    (rows, columns), (down, across), width = x.shape, x.strides, panel_width(x.dtype)
    count = panel_count(columns, x.dtype)
    return x.with_layout((count, rows, width), (width * across, down, across))


def _from_copies(
    program: Program, sources: set[View], pack: Callable[[View], View]
) -> Iterator[Instruction]:
    """`pack` is called just before the first product that reads each of the `sources`."""
    packed: dict[View, View] = {}
    for step in program:
        if not sources or (packing := _packing_for(step)) is None or packing.source not in sources:
            yield step
            continue
        panels = packed[packing.source] = packed.get(packing.source) or pack(packing.source)
        if not packing.in_panels:
            copy, operands = panels.indexed((0,)), list(step.operands)
            is_upright = copy.shape == operands[packing.position].shape
            operands[packing.position] = copy if is_upright else copy.mT
            yield step.on(operands, step.tile)
            continue
        (a, _, *addends), (out,), (count, _, width) = step.inputs, step.outputs, panels.shape
        inputs = a.broadcast((count, *a.shape)), panels, *map(_panels_of, addends)
        yield Instruction(step.routine, inputs, (_panels_of(out),), step.tile)
        if count * width < out.shape[1]:
            *others, rest = (x.sliced(1, count * width, out.shape[1]) for x in step.operands[1:])
            yield Instruction(step.routine, (a, *others), (rest,), step.tile)


def _given_copies(step: Instruction, pack: Callable[[View], View]) -> Instruction:
    """The loop, with a slot for the copy of each matrix that none of its steps changes."""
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

    fixed = {x for x in _shared_sources(body.program, loop.expected_steps) if x.buffer in outside}
    if not fixed:
        return step
    body = body._replace(program=list(_from_copies(body.program, fixed, pack_outside)))
    # The new inputs move the outputs along.
    added = len(slots)
    slots[:0] = [x._replace(operand=x.operand + added * (x.operand >= given)) for x in loop.slots]
    bodies = [x._replace(externals=[*x.externals, *externals]) for x in (body, *others)]
    changed = dataclasses.replace(loop, slots=slots, bodies=bodies)
    return Instruction(changed, tuple(inputs), step.outputs)
