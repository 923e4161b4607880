"""Writes the code of one kernel."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from parallel_ad.backends.cpu.codegen.code import Code
from parallel_ad.backends.cpu.codegen.machine import machine_code
from parallel_ad.backends.cpu.codegen.memory import Core, Memory, Region
from parallel_ad.backends.cpu.codegen.nests import LoopNest, Node, nests
from parallel_ad.backends.cpu.codegen.statements import (
    Access,
    ControlFlow,
    Inside,
    Item,
    Reducer,
    Statement,
)
from parallel_ad.backends.cpu.codegen.values import (
    BOOL,
    INDEX,
    INT32,
    Scalar,
    constant,
    lane_numbers,
    where,
)
from parallel_ad.backends.cpu.instructions.program import MachineCode
from parallel_ad.transforms.while_loop import too_many_steps

_MOST_OPERANDS = 511  # native/runner/plan.h has room for one more, the workspace.
_LEAST_INTERIOR = 0.7


class CompiledKernel(NamedTuple):
    code: MachineCode
    #: The operands that it only reads come first.
    operands: list[Region]
    workspace_bytes: int
    #: The iterations of its outermost loop, which tiles share out, and how many it takes at a time.
    iterations: int
    lanes: int


def compile_kernel(items: Sequence[Item], one_loop: bool) -> CompiledKernel | None:
    """With `one_loop` the items are one group, whose loop can be cut into tiles.

    None if it has more operands than a call takes. Only the written code can tell, since one
    Storage is an operand for each way in which the tiles move through it.
    """
    own = {x.memory for item in items for x in item.operands if getattr(x.memory, "local", False)}
    nodes = nests(items, own)
    tiled = _shared_loop(nodes, items) if one_loop else None
    writer = _Writer(tiled)
    writer.nodes(nodes)
    operands, workspace = writer.memory.settle()
    if len(operands) > _MOST_OPERANDS:
        return None
    iterations, lanes = (1, 1) if tiled is None else (tiled.length, tiled.lanes)
    return CompiledKernel(machine_code(writer.code.text()), operands, workspace, iterations, lanes)


def _shared_loop(nodes: Sequence[Node], items: Sequence[Item]) -> LoopNest | None:
    """The loop that holds all the items, if any. Only the starts and ends of totals are outside."""

    def count(node: Node) -> int:
        if isinstance(node, LoopNest):
            return sum(map(count, node.body))
        return isinstance(node, Statement) and not node.is_extra

    loops = (node for node in nodes if isinstance(node, LoopNest) and node.length > node.lanes)
    return next((loop for loop in loops if count(loop) == len(items)), None)


def _interiors(nest: LoopNest) -> dict[LoopNest, range]:
    """For this loop and those around it, the longest stretch without an edge of a window.

    It is empty unless those stretches hold most of the work.
    """
    edges: dict[LoopNest, set[int]] = {}
    for x in (x for node in nest.body if isinstance(node, Statement) for x in node.inputs):
        if type(x.memory) is Inside and [stride for _, stride in x.terms] == [1]:
            loop = cast(LoopNest, x.terms[0][0])
            found = edges.setdefault(loop, {0, loop.length})
            found |= {-x.offset, x.memory.length - x.offset}
    longest = {
        loop: max(itertools.starmap(range, itertools.pairwise(sorted(found))), key=len)
        for loop, found in edges.items()
    }
    share = math.prod((len(span) - loop.lanes + 1) / loop.length for loop, span in longest.items())
    return longest if share > _LEAST_INTERIOR else {}


class _Writer:
    def __init__(self, tiled: LoopNest | None) -> None:
        self.code, self._tiled = Code(), tiled
        self.memory = Memory(self.code, tiled)

    def nodes(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if isinstance(node, Statement):
                self._statement(node)
            elif isinstance(node, LoopNest):
                self._nest(node)
            elif node.branches:
                self._branch(node)
            else:
                self._repeat(node)

    def _number(self, value: int) -> Scalar:
        return constant(self.code, value, INDEX)

    def _nest(self, nest: LoopNest) -> None:
        code, memory = self.code, self.memory
        if nest.length == nest.lanes:
            memory.counters[nest] = self._number(0), nest.length
            return self.nodes(nest.body)
        stop = self._number(nest.length)
        if nest is self._tiled:
            stop = Scalar(code, code.loaded("i64", "%sizes", 0), INDEX, 1)
        with code.loop(stop.line, nest.lanes) as (count, _), memory.writing(nest.outputs):
            index = wanted = Scalar(code, count, INDEX, 1)
            if nest.length % nest.lanes:
                index = wanted.intrinsic("smin", stop - nest.lanes)
                repeated = (wanted - index).astype(INT32)
                memory.fresh = lane_numbers(code, nest.lanes, INT32) >= repeated
                memory.in_place = nest.in_place
            memory.counters[nest] = index, nest.length
            if nest.lanes > 1 and (interiors := _interiors(nest)):
                self._with_interior(nest, interiors)
            else:
                self.nodes(nest.body)
        if nest.lanes > 1:
            memory.fresh, memory.in_place = None, False

    def _with_interior(self, nest: LoopNest, interiors: dict[LoopNest, range]) -> None:
        """Write the body twice, since away from the windows' edges it needs no masks."""
        code, memory = self.code, self.memory
        index, is_interior = memory.counters[nest][0], constant(code, True, BOOL)
        for loop, span in interiors.items():
            first = memory.position(loop)
            is_interior &= (first >= span.start) & (first <= span.stop - loop.lanes)
        for condition, known in (is_interior, interiors), (~is_interior, {}):
            with code.when(condition.line), memory.writing(nest.outputs):
                # With an index of its own, the branch's work cannot move out in front of it.
                own = code.here(f"%$ = add {index.typed}, 0", index.line)
                memory.counters[nest] = Scalar(code, own, INDEX, 1), nest.length
                memory.interiors = known
                self.nodes(nest.body)

    def _statement(self, statement: Statement) -> None:
        memory, form = self.memory, statement.form
        totals: dict[int, Scalar | None] = {}
        for index in itertools.product(*map(range, statement.shape)):

            def offset(x: Access, index: tuple[int, ...] = index) -> int:
                return x.offset + sum(map(operator.mul, index, x.strides))

            operands: list[Any] = [memory.operand(x, offset(x)) for x in statement.inputs]
            if isinstance(form, Reducer):
                (out,) = statement.outputs
                if (at := offset(out)) not in totals:
                    totals[at] = memory.load(out, at) if statement.accumulates else None
                totals[at] = form.step(totals[at], *[x.astype(out.dtype) for x in operands])
                continue
            operands += [Core(memory, x, offset(x)) for x in statement.outputs if x.core]
            results = form(*operands)
            plain = [x for x in statement.outputs if not x.core]
            for x, result in zip(plain, results if len(plain) > 1 else [results], strict=False):
                memory.store(x, offset(x), result)
        for at, total in totals.items():
            assert total is not None
            if statement.by_lanes and memory.fresh is not None:
                total = where(memory.fresh, total, memory.load(out, at))
            memory.store(out, at, total)

    def _flag(self, flow: ControlFlow) -> Scalar:
        assert flow.flag is not None
        return self.memory.load(flow.flag, flow.flag.offset)

    def _branch(self, flow: ControlFlow) -> None:
        flag = self._flag(flow)
        for body, condition in zip(flow.bodies, (flag, ~flag), strict=True):
            with self.code.when(condition.line), self.memory.writing(flow.outputs):
                self.nodes(body)

    def _repeat(self, flow: ControlFlow) -> None:
        code, memory, counter = self.code, self.memory, flow.counter
        if counter is not None:
            memory.store(counter, counter.offset, self._number(0))
        stop = self._number(flow.limit).line if flow.flag is None else None
        with code.loop(stop) as (line, end), memory.writing(flow.outputs):
            count = Scalar(code, line, INDEX, 1)
            memory.counters[flow.depth] = count, flow.limit
            if flow.flag is not None:
                code.leave_if((~self._flag(flow)).line, end)
                if flow.limit >= 0:
                    error = too_many_steps(flow.limit)
                    code.fail_if((count == flow.limit).line, type(error), str(error))
            if flow.flag is not None or flow.limit >= flow.poll_every:
                with code.when((((count + 1) & (flow.poll_every - 1)) == 0).line, rarely=True):
                    code.stop_if_asked()
            for body in flow.bodies:
                self.nodes(body)
            if counter is not None:
                memory.store(counter, counter.offset, count + 1)
