"""Reads instructions as Statements and ControlFlows, where generated code can do their work."""

import functools
import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from parallel_ad.arrays import Shape
from parallel_ad.backends.cpu.codegen import calls, cores, elementwise, maths
from parallel_ad.backends.cpu.codegen.statements import (
    Access,
    ControlFlow,
    Inside,
    Item,
    Known,
    Reducer,
    Statement,
    replaced,
)
from parallel_ad.backends.cpu.codegen.values import BOOL, Scalar, aligned, is_supported, where
from parallel_ad.backends.cpu.instructions.constants import Constants
from parallel_ad.backends.cpu.instructions.costs import cost_of
from parallel_ad.backends.cpu.instructions.program import (
    Control,
    Generated,
    Instruction,
    PaddedCopy,
    Program,
    PythonCall,
    Routine,
)
from parallel_ad.backends.cpu.instructions.views import Buffer, View
from parallel_ad.errors import NumberError
from parallel_ad.kernels import lookup, products, rows, sums
from parallel_ad.kernels.kernel import Kernel
from parallel_ad.kernels.panels import are_panels
from parallel_ad.ops.elementwise import MutualChain
from parallel_ad.ops.piecewise import Maximum, Minimum

_CALL_WORK = 20
# A product's kernel in C is the faster, unless each matrix is this small or two sides are.
_SMALL_PRODUCT, _THIN_PRODUCT = 1024, 36
# Past this, one call of NumPy's loop on the whole array beats a call for each vector.
_MOST_CALLED = 64
_MOST_ROWS = 64
# Beyond these limits, the overhead of the runner's own loop is negligible.
_LONGEST_STEP_NS, _MOST_CARRIED_BYTES, _LONGEST_BODY = 8_000.0, 4096, 1500
_TINY_NS, _LONGEST_SERIAL_STEP_NS = 100.0, 50_000.0
_POLL_NS = 200_000.0


class _Place(NamedTuple):
    """Where a buffer of a loop's body lies in the memory around the loop."""

    memory: Hashable
    offset: int = 0
    terms: tuple[tuple[Hashable, int], ...] = ()


def _added(total: Scalar | None, term: Scalar) -> Scalar:
    return term if total is None else total + term


def _product_step(total: Scalar | None, a: Scalar, b: Scalar) -> Scalar:
    return a * b if total is None else a.times_plus(b, total)


def _chain_step(total: Scalar | None, a: Scalar, b: Scalar) -> Scalar:
    if total is None:
        return MutualChain.scalar(a, b)  # type: ignore[arg-type, return-value]
    a, b = aligned(a, b)  # To spread a number over the lanes is much cheaper than to spread a flag.
    return where((a != 0) & (b != 0), a.times_plus(b, total), total)


def _extreme(combine: elementwise.Form, identity: float, routine: Kernel) -> Reducer:
    return Reducer(lambda x, y: y if x is None else combine(x, y), combine, identity, routine)


_REDUCTIONS: dict[object, Reducer] = {
    sums.row_sum: Reducer(_added, _added, 0, sums.row_sum),
    rows.row_max: _extreme(Maximum.scalar, -math.inf, rows.row_max),
    rows.row_min: _extreme(Minimum.scalar, math.inf, rows.row_min),
}
_PRODUCTS: dict[object, Reducer] = {
    products.matmul: Reducer(_product_step, _added, 0, sums.row_sum),
    products.chain_matmul: Reducer(_chain_step, _added, 0, sums.row_sum),
}
_CHECKS: dict[object, type[Exception]] = {
    lookup.unless_failed: RuntimeError,
    lookup.unless_invalid: ValueError,
    lookup.unless_unlike_python: NumberError,
}


def is_small_product(step: Instruction) -> bool:
    (a, b, *_), (out,) = step.inputs, step.outputs
    least, middle, most = sorted([*out.shape[-2:], a.shape[-1]])
    small = least * middle * most <= _SMALL_PRODUCT or least * middle <= _THIN_PRODUCT
    if least > 1 and are_panels(b.shape, b.strides, b.dtype):
        return False
    # A matrix times a vector is worth generating only if the matrix has few columns or rows.
    return b.dtype.kind in "fciu" and (a.shape[-1] == 1 or (small and middle <= 16))


def with_addends_apart(program: Program) -> Program:
    """Split the addend off each small product. A later pass rejoins any that gets no code."""
    steps = []
    for step in program:
        if step.routine in products.WITH_ADDEND.values() and is_small_product(step):
            (out,) = step.outputs
            bare = out._replace(buffer=Buffer(out.buffer.nbytes))
            steps.append(Instruction(products.BARE[step.routine], step.inputs[:2], (bare,)))
            step = Instruction(np.add, (bare, step.inputs[2]), step.outputs)
        steps.append(step)
    return steps


class Reader:
    """Reads one program's instructions, in their order."""

    def __init__(self, places: Mapping[Buffer, _Place] | None = None, depth: int = 0) -> None:
        self._places, self._depth = places or {}, depth
        self._written: dict[Hashable, Shape] = {}

    def item(self, step: Instruction) -> Item | None:
        if isinstance(step.routine, Control):
            return self._flow(step.routine, step)
        if isinstance(step.routine, PythonCall | Generated):
            return None
        if not all(view.size and is_supported(view.dtype) for view in step.operands):
            return None
        if (statement := self._statement(step)) is None:
            return None
        statement = self._split_like_writers(statement)
        self._written.update([(x.memory, x.strides) for x in statement.outputs])
        return statement

    def _access(self, view: View, strides: Shape | None = None, core: slice = slice(0)) -> Access:
        memory, offset, terms = self._places.get(view.buffer) or _Place(view.buffer)
        strides, offset = view.strides if strides is None else strides, offset + view.offset
        axes = tuple(zip(view.shape[core], view.strides[core], strict=True))
        if type(memory) is Constants and not (terms or axes or any(view.strides)):
            return Access(Known(memory.read(offset, view.dtype)), 0, strides, view.dtype)
        return Access(memory, offset, strides, view.dtype, axes, terms)

    def _statement(self, step: Instruction) -> Statement | None:
        routine, out = step.routine, step.outputs[0]
        if isinstance(routine, PaddedCopy):
            return self._window(routine, *step.operands)
        if routine.signature is None:
            return self._elementwise(step)
        kinds = "fciu" if routine is sums.row_sum else "f"
        if routine in _REDUCTIONS and out.dtype.kind in kinds:
            (x,) = step.inputs
            total = self._access(out, (*out.strides, 0))
            return Statement(_REDUCTIONS[routine], x.shape, (self._access(x),), (total,))
        if routine in _PRODUCTS:
            return self._product(step) if is_small_product(step) else None
        if routine in (lookup.take_row, lookup.add_rows, lookup.put_rows):
            return self._rows(step)
        if routine in _CHECKS:
            return self._check(step)
        if (found := cores.small_matrix_form(step)) is None:
            return None
        count = step.loop_axes
        operands = [self._access(x, x.strides[:count], slice(count, None)) for x in step.operands]
        inputs, outputs = operands[: len(step.inputs)], operands[len(step.inputs) :]
        return Statement(found[0], out.shape[:count], tuple(inputs), tuple(outputs), found[1])

    def _elementwise(self, step: Instruction) -> Statement | None:
        routine, out = step.routine, step.outputs[0]
        inputs = tuple(map(self._access, step.inputs))
        form, work = elementwise.form_of(routine, tuple([x.dtype for x in inputs])) or (None, 1)
        if routine is lookup.place and not all(type(x.memory) is Known for x in inputs[1:]):
            return None
        if routine is np.power and out.dtype.kind == "f" and type(inputs[1].memory) is Known:
            exponent = float(np.frombuffer(inputs[1].memory.data, out.dtype)[0])
            form = _power if maths.is_simple_exponent(exponent) else None
        if form is None and out.size <= _MOST_CALLED and len(step.outputs) == 1:
            callable_ = calls.can_call(routine, [x.dtype for x in step.operands])
            form, work = _called(routine) if callable_ else None, _CALL_WORK
        return form and Statement(form, out.shape, inputs, (self._access(out),), work)

    def _check(self, step: Instruction) -> Statement | None:
        (*values, letters), (out,) = step.inputs, step.outputs
        if not isinstance(constants := letters.buffer, Constants):
            return None
        text = constants.read(letters.offset, np.dtype((np.bytes_, letters.shape[-1]))).decode()
        form = _unless(step.routine, text)
        return Statement(form, out.shape, tuple(map(self._access, values)), (self._access(out),))

    def _window(self, window: PaddedCopy, source: View, otherwise: View, out: View) -> Statement:
        inside = self._access(source)
        if inside.is_stored:
            low, high = (end - source.offset for end in source.extent)
            back = sum(k * stride for k, stride in zip(window.corner, source.strides, strict=True))
            inside = inside._replace(offset=inside.offset - back, window=(low + back, high + back))
        axes = range(len(out.shape))
        flags = [
            Access(Inside(length), -start, tuple([int(k == axis) for k in axes]), BOOL)
            for axis, length, start in zip(axes, source.shape, window.corner, strict=True)
            if length < out.shape[axis]
        ]
        inputs = inside, self._access(otherwise), *flags
        return Statement(cores.window, out.shape, inputs, (self._access(out),), 2)

    def _product(self, step: Instruction) -> Statement:
        (a, b), (out,) = step.inputs, step.outputs
        left = self._access(a, (*a.strides[:-1], 0, a.strides[-1]))
        right = self._access(b, (*b.strides[:-2], 0, b.strides[-1], b.strides[-2]))
        total, shape = self._access(out, (*out.strides, 0)), (*out.shape, a.shape[-1])
        return Statement(_PRODUCTS[step.routine], shape, (left, right), (total,))

    def _rows(self, step: Instruction) -> Statement | None:
        """The row's elements are an axis like the others. The form picks the row."""

        def table(view: View) -> Access:
            return self._access(view, (*view.strides[:-2], view.strides[-1]), slice(-2, -1))

        (out,) = step.outputs
        if step.routine is lookup.take_row:
            source, row = step.inputs
            inputs = table(source), self._access(row, (*row.strides, 0))
            return Statement(cores.take_row, out.shape, inputs, (self._access(out),), 3)
        values, places, before = step.inputs
        if before != out or places.shape[-1] > _MOST_ROWS or out.dtype.kind == "b":
            return None
        picks = self._access(places, (*places.strides[:-1], 0), slice(-1, None))
        form = cores.add_rows if step.routine is lookup.add_rows else cores.put_rows
        shape = (*out.shape[:-2], out.shape[-1])
        return Statement(form, shape, (table(values), picks, table(out)), (table(out),), 6)

    def _split_like_writers(self, statement: Statement) -> Statement:
        """Split an axis that spans several axes of an input's writer, so both can share a loop."""
        for position, operand in enumerate(statement.inputs):
            for outer in self._written.get(operand.memory, ()):
                for axis, inner in enumerate(statement.inputs[position].strides):
                    length = statement.shape[axis]
                    if 0 < inner < outer < inner * length and not length * inner % outer:
                        if not outer % inner:
                            statement = _split(statement, axis, outer // inner)
                        break
        return statement

    def _flow(self, control: Control, step: Instruction) -> ControlFlow | None:
        swapped = [k for k, slot in enumerate(control.slots) if slot.partner > k]
        cost = control.cost / control.expected_steps
        if (
            (cost > _LONGEST_STEP_NS and not _is_all_overhead(control, cost))
            or control.limit == 0
            or sum(control.slots[k].nbytes for k in swapped) > _MOST_CARRIED_BYTES
            or not all(is_supported(control.slots[k].dtype) for k in swapped)
            or sum(len(body.program) for body in control.bodies) > _LONGEST_BODY
        ):
            return None
        places = []
        for slot in control.slots:
            view = step.operands[slot.operand]
            memory, offset, terms = self._places.get(view.buffer) or _Place(view.buffer)
            terms += ((self._depth, slot.step),) if slot.step else ()
            places.append(_Place(memory, offset + view.offset + slot.start, terms))

        def whole(k: int, *strides: int) -> Access:
            memory, offset, terms = places[k]
            return Access(memory, offset, strides, control.slots[k].dtype, terms=terms)

        bodies = []
        for body in control.bodies:
            reader = Reader(dict(zip(body.externals, places[1:], strict=True)), self._depth + 1)
            items = tuple(map(reader.item, with_addends_apart(body.program)))
            if None in items:
                return None
            bodies.append(items)
        carries = []
        for k in swapped:
            slot, size = control.slots[k], control.slots[k].dtype.itemsize
            if count := slot.nbytes // size:
                new, old = whole(slot.partner, size), whole(k, size)
                carries.append(Statement(elementwise.same, (count,), (new,), (old,)))
        flag, counter = (None if k < 0 else whole(k) for k in (control.flag, control.counter))
        poll_every = 1 << int(_POLL_NS / cost).bit_length()
        every = (*bodies, tuple(carries)) if carries else tuple(bodies)
        return ControlFlow(
            every, control.branches, self._depth, control.limit, flag, counter, poll_every
        )


def _is_all_overhead(control: Control, step_cost: float) -> bool:
    """Whether its step is too short to share, and has only tiny instructions at any depth."""

    def is_tiny(step: Instruction) -> bool:
        if isinstance(inner := step.routine, Control):
            return all(is_tiny(x) for body in inner.bodies for x in body.program)
        return cost_of(step) < _TINY_NS

    steps = (step for body in control.bodies for step in body.program)
    return step_cost < _LONGEST_SERIAL_STEP_NS and all(map(is_tiny, steps))


def _power(x: Scalar, exponent: Scalar) -> Scalar:
    return maths.simple_power(x, exponent.known)


@functools.cache
def _unless(check: Routine, message: str) -> elementwise.Form:
    def form(x: Scalar, failed: Scalar) -> Scalar:
        failed.code.fail_if(failed.any().line, _CHECKS[check], message.replace("%", "%%"))
        return x

    return form


@functools.cache
def _called(ufunc: Any) -> elementwise.Form:
    return lambda *operands: calls.by_numpy(ufunc, operands, operands[0].dtype)


def _split(statement: Statement, axis: int, inner: int) -> Statement:
    def change(x: Access) -> Access:
        stride = x.strides[axis]
        return x._replace(strides=replaced(x.strides, axis, stride * inner, stride))

    shape = replaced(statement.shape, axis, statement.shape[axis] // inner, inner)
    return statement.changed(shape, change)
