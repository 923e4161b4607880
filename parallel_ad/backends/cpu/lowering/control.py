"""Lowers loops, branches and calls. Each becomes one instruction that runs plans of its own."""

from collections.abc import Sequence
from typing import Any

from parallel_ad.backends.cpu.instructions.costs import cost_of
from parallel_ad.backends.cpu.instructions.program import Body, BodySlot, Control
from parallel_ad.backends.cpu.instructions.views import BYTE, Buffer, View, fresh
from parallel_ad.backends.cpu.lowering.builder import Builder
from parallel_ad.backends.cpu.lowering.operations import lowers
from parallel_ad.backends.cpu.lowering.translation import translate
from parallel_ad.backends.cpu.passes.dead_code import drop_dead_code
from parallel_ad.ir.graph import Graph, Var, split
from parallel_ad.ir.versions import changed_inputs, only_adds
from parallel_ad.transforms.call import Call
from parallel_ad.transforms.cond import Cond
from parallel_ad.transforms.loops import Loop
from parallel_ad.transforms.scan import Scan
from parallel_ad.transforms.while_loop import COUNT, While


class _Frame:
    """The memory that an instruction shares with its plans, each of which has its own builder."""

    def __init__(self, outer: Builder, parts: int) -> None:
        self._outer, constants = outer, outer.constants
        self.builders = [Builder(constants) for _ in range(parts)]
        self._externals: list[list[Buffer]] = [[constants] for _ in range(parts)]
        self._reads = [View(constants, 0, (constants.nbytes,), (1,), BYTE)]
        self._writes: list[View] = []
        # The arena's and the constants' come first, and get their sizes when the plans are made.
        # Until `emit`, an output is numbered `~k`, since the count of inputs is not yet known.
        self._slots = [BodySlot(0, 0, 0, 0, k, BYTE) for k in range(2)]

    def share(
        self, view: View, count: int = 1, step: int = 0, reads: bool = True, writes: bool = False
    ) -> tuple[int, View]:
        """The slot and the inner view for `view`, which moves by `step` bytes `count` times."""
        (low, high), reach = view.extent, (count - 1) * step if view.size else 0
        whole = View(view.buffer, low + min(reach, 0), (high - low + abs(reach),), (1,), BYTE)
        self._reads += [whole] * reads
        self._writes += [whole] * writes
        slot, operand = len(self._slots), -len(self._writes) if writes else len(self._reads) - 1
        start, step = -min(reach, 0), step if reach else 0
        self._slots.append(BodySlot(operand, start, high - low, step, slot, view.dtype))
        inner = Buffer(high - low, external=True)
        for externals in self._externals:
            externals.append(inner)
        return slot, view._replace(buffer=inner, offset=view.offset - low)

    def given(self, view: View) -> View:
        """The inner view of an input."""
        # Objects are not kept in memory, so they are only waited for. Every plan has the constants.
        if view.dtype.hasobject:
            self._reads.append(view)
        elif view.buffer is not self._outer.constants:
            view = self.share(view)[1]
        return view

    def spare(self, like: View) -> tuple[int, View]:
        return self.share(fresh(like.shape, like.dtype), reads=False, writes=True)

    def swap(self, first: int, second: int) -> None:
        self._slots[first] = self._slots[first]._replace(partner=second)
        self._slots[second] = self._slots[second]._replace(partner=first)

    def deliver(self, part: int, slot: int, target: View, value: View) -> None:
        """Have a part write `value` to a slot: where it is computed, if its layout allows."""
        builder = self.builders[part]
        value = builder.recomputed(value) or value
        if value.can_be_handed_out:
            value.buffer.external = True
            self._externals[part][slot - 1] = value.buffer
        else:
            builder.copy_into(target, value)

    def emit(self, name: str, **control: Any) -> None:
        programs = [drop_dead_code(builder.cut()) for builder in self.builders]
        bodies = [
            Body(program, externals, sum(map(cost_of, program)))
            for program, externals in zip(programs, self._externals, strict=True)
        ]
        slots, reads = self._slots, self._reads
        slots[0] = slots[0]._replace(operand=~len(self._writes))
        slots = [x._replace(operand=len(reads) + ~x.operand) if x.operand < 0 else x for x in slots]
        arena = fresh((0,), BYTE)
        self._outer.emit(Control(name, bodies, slots, **control), reads, *self._writes, arena)


@lowers(Call)
def _call(builder: Builder, call: Call, inputs: Sequence[View], y: Var) -> list[View]:
    return _one_of(builder, "call", [call.graph], inputs, None)


@lowers(Cond)
def _cond(builder: Builder, cond: Cond, inputs: Sequence[View], y: Var) -> list[View]:
    return _one_of(builder, "cond", cond.branches, inputs[1:], inputs[0])


def _one_of(
    builder: Builder, name: str, graphs: Sequence[Graph], inputs: Sequence[View], flag: View | None
) -> list[View]:
    frame, in_place = _Frame(builder, len(graphs)), changed_inputs(graphs)
    written = {j: frame.share(inputs[j], writes=True)[1] for j in in_place.values()}
    given = [written.get(j) or frame.given(view) for j, view in enumerate(inputs)]
    results = [
        inputs[in_place[k]] if k in in_place else fresh(y.shape, y.dtype)
        for k, y in enumerate(graphs[0].outputs)
    ]
    targets = {
        k: frame.share(view, reads=False, writes=True)
        for k, view in enumerate(results)
        if k not in in_place
    }
    for part, graph in enumerate(graphs):
        inner = frame.builders[part]
        values = translate(inner, graph, given, written.values())
        for k, target in targets.items():
            frame.deliver(part, *target, values[k])
        # A version that had to be made elsewhere goes back last, when the old one has been read.
        for k, j in in_place.items():
            if values[k] != written[j]:
                inner.copy_into(written[j], values[k])
    if flag is None:
        frame.emit(name, limit=1)
    else:
        frame.emit(name, limit=1, flag=frame.share(flag)[0], branches=True)
    return results


@lowers(Scan)
def _scan(builder: Builder, scan: Scan, inputs: Sequence[View], y: Var) -> list[View]:
    stacks = [fresh(var.shape, var.dtype) for var in scan.results()[scan.carries :]]
    if not scan.length:
        return [*scan.parts(inputs)[1], *stacks]
    loop = _LoopFrame(builder, scan, inputs)

    def row(view: View, writes: bool) -> tuple[int, View]:
        view = view.indexed((slice(None, None, -1),)) if scan.reverse else view
        return loop.share(view.indexed((0,)), scan.length, view.strides[0], not writes, writes)

    rows = [row(view, writes=False)[1] for view in scan.parts(inputs)[2]]
    for stack, value in zip(stacks, loop.translate_body(rows), strict=True):
        loop.deliver(0, *row(stack, writes=True), value)
    loop.emit("scan", limit=scan.length, totals=loop.carries if _only_adds(scan) else None)
    return [*loop.carries, *stacks]


def _only_adds(scan: Scan) -> bool:
    body = scan.body
    pairs = zip(scan.parts(body.inputs)[1], body.outputs, strict=False)
    return all(old.is_inexact and old.size and only_adds(body, old, new) for old, new in pairs)


@lowers(While)
def _while(builder: Builder, operation: While, inputs: Sequence[View], y: Var) -> list[View]:
    loop, count = _LoopFrame(builder, operation, inputs), fresh(COUNT.shape, COUNT.dtype)
    loop.translate_body([])
    counter, _ = loop.share(count, reads=False, writes=True)
    limit = -1 if operation.max_steps is None else operation.max_steps
    loop.emit("while", limit=limit, flag=loop.current[0][0], counter=counter)
    return [*loop.carries, count]


class _LoopFrame(_Frame):
    """A carry that the body changes in place stays where it is. Any other has two buffers."""

    def __init__(self, outer: Builder, loop: Loop, inputs: Sequence[View]) -> None:
        super().__init__(outer, 1)
        self._loop = loop
        constants, self.carries, _ = loop.parts(inputs)
        self._constants = list(map(self.given, constants))
        self.current = [self.share(carry, writes=True) for carry in self.carries]

    def translate_body(self, rows: Sequence[View]) -> list[View]:
        """Returns the views of the outputs that follow the carries."""
        current = [view for _, view in self.current]
        given = [*self._constants, *current, *rows]
        views = translate(self.builders[0], self._loop.body, given, current)
        new, others = split(views, len(current))
        for (slot, view), value in zip(self.current, new, strict=True):
            if value != view:
                spare, target = self.spare(view)
                self.swap(slot, spare)
                self.deliver(0, spare, target, value)
        return others
