"""A kernel's loads and stores. It knows what memory holds, and how far every address reaches."""

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from parallel_ad.arrays import DType
from parallel_ad.backends.cpu.codegen.code import Code, CodeBlock, Line
from parallel_ad.backends.cpu.codegen.complex_values import Complex, in_memory_order, parts_of
from parallel_ad.backends.cpu.codegen.forwarding import LastWrite
from parallel_ad.backends.cpu.codegen.machine import vector_bytes
from parallel_ad.backends.cpu.codegen.nests import Lanes, LoopNest, Storage, width_of
from parallel_ad.backends.cpu.codegen.statements import Access, Inside, Known
from parallel_ad.backends.cpu.codegen.values import (
    BOOL,
    INDEX,
    INT32,
    Scalar,
    constant,
    lane_numbers,
    mangled,
    type_of,
    where,
)
from parallel_ad.backends.cpu.instructions.views import BYTE

# Local memory up to this size is on the stack, from where LLVM can move it to registers.
_LARGEST_ON_STACK, _MOST_ON_STACK = 1024, 1 << 15
_LARGEST_IN_REGISTERS = 256
_ALIGNMENT = 64
_MOST_APART = _MOST_UNROLLED = 4
_Terms = tuple[tuple[Hashable, int], ...]


@dataclass(eq=False)
class Region:
    """The bytes from `low` to `high` of a Storage, plus `stride` for each iteration of a tile."""

    storage: Storage
    stride: int
    low: int = 1 << 62
    high: int = -(1 << 62)
    read: bool = False
    written: bool = False
    #: Whether a loop both reads and writes it, in a kernel that is not cut into tiles.
    is_carried: bool = False
    #: For each short access: its offset, and the length and stride of each run of bytes.
    reached: list[tuple[int, list[tuple[int, int]]]] = field(default_factory=list)

    @property
    def has_gaps(self) -> bool:
        """Whether some bytes may be those of another task, which nothing orders with this one."""
        found = {
            offset + sum(steps)
            for offset, runs in self.reached
            for steps in itertools.product(*[[k * n for k in range(count)] for count, n in runs])
        }
        return len(found) < self.high - self.low

    @property
    def is_local(self) -> bool:
        return self.storage.local and not self.stride


class _Address(NamedTuple):
    region: Region
    pointer: Line
    lanes: int
    #: From one lane to the next, in bytes.
    step: int
    #: Further bytes for each lane, if they depend on data.
    apart: Scalar | None


class Memory:
    def __init__(self, code: Code, tiled: LoopNest | None) -> None:
        self.code, self._tiled = code, tiled
        #: For each loop: its index, and its number of iterations.
        self.counters: dict[Hashable, tuple[Scalar, int]] = {}
        #: For some loops, a range that is known to hold all their lanes.
        self.interiors: Mapping[Any, range] = {}
        self._regions: dict[tuple[Storage, int], Region] = {}
        self._last_writes: dict[Region, LastWrite] = {}
        self._pointers: dict[Region, Line] = {}
        # Loads use this line and it uses the stores, so stores which nothing loads are dropped.
        self._contents: dict[Region, Line] = {}
        #: For a last vector that overlaps another: its new lanes, and whether to store only them.
        self.fresh: Scalar | None = None
        self.in_place = False
        self._holds: dict[Hashable, dict[_Terms, dict[int, tuple[Scalar, CodeBlock]]]] = {}
        self._writers: list[tuple[int, set[Hashable]]] = []
        self._start = Scalar(code, code.loaded("i64", "%sizes", 8), INDEX, 1)

    @contextmanager
    def writing(self, outputs: Iterable[Access]) -> Iterator[None]:
        """Forget what `outputs` hold, around a block that may run many times or not at all."""
        written = {x.memory for x in outputs}
        for memory in written:
            self._holds.pop(memory, None)
        self._writers.append((len(self.code.blocks) - 1, written))
        yield
        self._writers.pop()

    def operand(self, x: Access, offset: int) -> "Core | Scalar":
        return Core(self, x, offset) if x.core or x.window else self.load(x, offset)

    def load(self, x: Access, offset: int, row: Scalar | None = None) -> Scalar:
        if x.dtype.kind == "c":
            return Complex(*[self.load(part, at, row) for part, at in _parts(x, offset)])
        if type(x.memory) is Known:
            value = np.frombuffer(x.memory.data, BYTE if x.dtype == BOOL else x.dtype)[0]
            return constant(self.code, value, x.dtype)
        if type(x.memory) is Inside:
            return self._is_inside(x.terms, offset, x.memory.length)
        if row is not None:
            value = self._read(x, address := self._address(x, offset, row))
            if address.region.is_carried and address.lanes == 1 and x.dtype.kind == "f":
                return self._last_write(address.region, x.dtype).instead_of(value, address.pointer)
            return value
        holds = self._holds.setdefault(x.memory, {}).setdefault(x.terms, {})
        if offset not in holds or not holds[offset][1].is_open or holds[offset][0].dtype != x.dtype:
            value = self._read(x, self._address(x, offset))
            holds[offset] = value, value.line.block
        return holds[offset][0]

    def load_where(
        self, x: Access, offset: int, conditions: Sequence[Scalar], otherwise: Scalar
    ) -> Scalar:
        if x.dtype.kind == "c":
            pairs = zip(_parts(x, offset), parts_of(otherwise), strict=True)
            return Complex(*[self.load_where(*part, conditions, other) for part, other in pairs])
        address = self._address(x, offset)
        # If all lanes share one address, conditions that vary by lane do not affect the load.
        mask = constant(self.code, True, BOOL)
        for condition in sorted(conditions, key=lambda flag: flag.line.block.depth):
            if condition.lanes <= address.lanes:
                mask = condition if mask.known else mask & condition
        value = self._read(x, address, None if mask.known else mask.spread(address.lanes))
        for condition in conditions if otherwise.known != 0 or address.lanes == 1 else ():
            value = where(condition, value, otherwise)
        return value

    def store(self, x: Access, offset: int, value: Scalar, row: Scalar | None = None) -> None:
        if x.dtype.kind == "c":
            return self._store_complex(x, offset, value, row)
        value, address = value.astype(x.dtype), self._address(x, offset, row)
        self._remember(x, offset, value, row)
        value = (value.astype(BYTE) if x.dtype == BOOL else value).spread(address.lanes)
        moves = any(type(loop) is LoopNest and loop.lanes > 1 for loop, _ in x.terms)
        mask = self.fresh if self.in_place and moves else None
        if mask is None and vector_bytes() == 64 and (runs := self._runs(x, address)):
            for run, lanes_at in runs:
                lane_of = {place: lane for lane, place in lanes_at.items()}
                places = range(run.lanes)
                flags = ", ".join(f"i1 {int(k in lane_of)}" for k in places)
                wanted = self.code.literal(f"<{flags}>")
                part = value.shuffled(value, [lane_of.get(k, 0) for k in places])
                self._write(x, run, part, Scalar(self.code, wanted, BOOL, run.lanes))
        else:
            self._write(x, address, value, mask)

    def _remember(self, x: Access, offset: int, value: Scalar, row: Scalar | None) -> None:
        holds = {} if row is not None else self._holds.get(x.memory, {}).get(x.terms, {})
        self._holds[x.memory] = {x.terms: holds}
        if row is None:
            holds[offset] = value, self.code.blocks[-1]

    def _store_complex(self, x: Access, offset: int, value: Scalar, row: Scalar | None) -> None:
        (real, _), _ = parts = _parts(x, offset)
        values = [part.astype(real.dtype) for part in parts_of(value)]
        # Neighbouring lanes are stored as one vector, in which the parts take turns.
        in_a_row = any(width_of(k) > 1 and n == x.dtype.itemsize for k, n in real.terms)
        as_one = in_a_row and row is None and not self.in_place
        for part, own in zip(parts, values, strict=True):
            (self._remember if as_one else self.store)(*part, own, row)
        if as_one:
            address = self._address(x, offset)
            vector = in_memory_order(Complex(*values).spread(address.lanes))
            address = address._replace(lanes=vector.lanes, step=real.dtype.itemsize)
            self._write(real, address, vector, None)

    def _runs(self, x: Access, address: _Address) -> list[tuple[_Address, dict[int, int]]]:
        """Where lanes lie close together: whole vectors that cover them, and each lane's place."""
        (apart, rest), lanes = divmod(address.step, x.dtype.itemsize), address.lanes
        close = 1 < apart <= _MOST_APART and not rest and address.apart is None
        if not close or x.dtype.kind != "f" or lanes < 4 or lanes & lanes - 1:
            return []
        runs = []
        for first in range(0, lanes * apart, lanes):
            start = min(first, (lanes - 1) * (apart - 1))  # The last one ends at the last lane.
            distance = constant(self.code, start * x.dtype.itemsize, INDEX)
            pointer = self._moved(address.pointer, distance)
            held = {k: k * apart - start for k in range(lanes) if 0 <= k * apart - first < lanes}
            runs.append((address._replace(pointer=pointer, step=x.dtype.itemsize), held))
        return runs

    def _write(self, x: Access, address: _Address, value: Scalar, mask: Scalar | None) -> None:
        if mask is None and _is_one_run(x, address):
            text, uses = f"store {value.typed}, ptr {address.pointer}, align 1", [address.pointer]
        else:
            mask = mask or constant(self.code, True, BOOL, address.lanes)
            name, kind, pointers = self._masked(x, address, "store", "scatter")
            self.code.declare("void", name, [value.type, kind, "i32", mask.type])
            text = f"call void @{name}({value.typed}, {kind} {pointers}, i32 1, {mask.typed})"
            uses = [pointers, mask.line]
        (region := address.region).written = True
        is_single = mask is None and address.lanes == 1
        self._last_write(region, x.dtype).note(address.pointer, value if is_single else None)
        if region.is_local:
            self._contents[region].uses.append(self.code.here(text, value.line, *uses))
        else:
            self.code.effect(text, value.line, *uses)

    def _last_write(self, region: Region, dtype: DType) -> LastWrite:
        if region not in self._last_writes:
            self._last_writes[region] = LastWrite(self.code, dtype)
        return self._last_writes[region]

    def _read(self, x: Access, address: _Address, mask: Scalar | None = None) -> Scalar:
        """Lanes outside the mask are 0."""
        if mask is None and (runs := self._runs(x, address)):
            value = None
            for run, lanes_at in runs:
                part = self._read(x, run)
                picks = [run.lanes + lanes_at[k] if k in lanes_at else k for k in range(run.lanes)]
                value = (value or part).shuffled(part, picks)
            assert value is not None
            return value
        dtype, lanes = BYTE if x.dtype == BOOL else x.dtype, address.lanes
        result, (region := address.region).read = type_of(dtype, lanes), True
        if mask is None and _is_one_run(x, address):
            text, uses = f"%$ = load {result}, ptr {address.pointer}, align 1", [address.pointer]
        elif mask is not None and lanes == 1:
            uses = [address.pointer, mask.line]
            text = (
                f"br label %$.ask\n$.ask:\nbr {mask.typed}, label %$.load, label %$.done\n$.load:\n"
                f"%$.x = load {result}, ptr {address.pointer}, align 1\nbr label %$.done\n"
                f"$.done:\n%$ = phi {result} [zeroinitializer, %$.ask], [%$.x, %$.load]"
            )
        else:
            mask = mask or constant(self.code, True, BOOL, lanes)
            name, kind, pointers = self._masked(x, address, "load", "gather")
            self.code.declare(result, name, [kind, "i32", mask.type, result])
            arguments = f"{kind} {pointers}, i32 1, {mask.typed}, {result} zeroinitializer"
            text, uses = f"%$ = call {result} @{name}({arguments})", [pointers, mask.line]
        depth = max([depth for depth, written in self._writers if x.memory in written], default=0)
        region.is_carried |= depth > 0 and self._tiled is None
        line = self.code.within(depth, text, self._contents[region], *uses)
        return Scalar(self.code, line, dtype, lanes).astype(x.dtype)

    def _masked(self, x: Access, address: _Address, run: str, apart: str) -> tuple[str, str, Line]:
        """The intrinsic's name, and the type and value of its pointer or pointers."""
        values = mangled(BYTE if x.dtype == BOOL else x.dtype, address.lanes)
        if _is_one_run(x, address):
            return f"llvm.masked.{run}.{values}.p0", "ptr", address.pointer
        distances = lane_numbers(self.code, address.lanes, step=address.step)
        distances = distances if address.apart is None else address.apart + distances
        name = f"llvm.masked.{apart}.{values}.v{address.lanes}p0"
        return name, f"<{address.lanes} x ptr>", self._moved(address.pointer, distances)

    def _moved(self, pointer: Line, distance: Scalar) -> Line:
        if distance.known == 0:
            return pointer
        text = f"%$ = getelementptr i8, ptr {pointer}, {distance.typed}"
        return self.code.pure(text, pointer, distance.line)

    def _address(self, x: Access, offset: int, row: Scalar | None = None) -> _Address:
        assert type(x.memory) is Storage
        moves = 0 if x.window else sum(stride for loop, stride in x.terms if loop is self._tiled)
        if (region := self._regions.get((x.memory, moves))) is None:
            region = self._regions[x.memory, moves] = Region(x.memory, moves)
            self._pointers[region] = self.code.at_entry("")
            self._contents[region] = self.code.at_entry("")
        pointer, lanes, step, apart = self._pointers[region], 1, 0, None
        reaches = [0, x.dtype.itemsize] if x.window is None else list(x.window)
        runs = []
        for loop, stride in x.terms:
            if width_of(loop) > 1:
                lanes, step = width_of(loop), stride
            index, iterations = self.counters.get(loop) or (None, width_of(loop))
            if index is not None and index.known != 0:
                absolute = index + self._start if loop is self._tiled and not moves else index
                pointer = self._moved(pointer, absolute * stride)
            # A window holds all that the loops over its own axes may read.
            if loop is not self._tiled and (x.window is None or type(loop) is int):
                runs.append((iterations, stride))
        if row is not None:
            ((length, stride),) = x.core
            clamped = row.view(np.dtype(np.uint64)).intrinsic("umin", length - 1)
            distance = clamped.view(INDEX) * stride
            runs.append((length, stride))
            if distance.lanes > 1:
                lanes, apart = distance.lanes, distance
            else:
                pointer = self._moved(pointer, distance)
        origin = offset if x.window is None else x.offset
        spans = [(count - 1) * stride for count, stride in runs]
        if x.window is None and math.prod(count for count, _ in runs) <= _LARGEST_IN_REGISTERS:
            region.reached.append((offset, [*runs, (x.dtype.itemsize, 1)]))
        region.low = min(region.low, origin + reaches[0] + sum(n for n in spans if n < 0))
        region.high = max(region.high, origin + reaches[1] + sum(n for n in spans if n > 0))
        pointer = self._moved(pointer, constant(self.code, offset, INDEX))
        return _Address(region, pointer, lanes, step, apart)

    def position(self, loop: Hashable) -> Scalar:
        """The index of the loop's first lane, among all tiles."""
        index = self.counters[loop][0]
        return index + self._start if loop is self._tiled else index

    def _is_inside(self, terms: _Terms, offset: int, length: int) -> Scalar:
        if not terms:
            return constant(self.code, 0 <= offset < length, BOOL)
        span = self.interiors.get(terms[0][0]) if [n for _, n in terms] == [1] else None
        if span and not any(edge - offset in span[1:] for edge in (0, length)):
            return constant(self.code, 0 <= span.start + offset < length, BOOL)
        position = constant(self.code, offset, INT32)
        for loop, stride in terms:  # Several, if the axis has been split.
            position += self.position(loop).astype(INT32) * stride
            if width_of(loop) > 1:
                position += lane_numbers(self.code, width_of(loop), INT32, stride)
        return position.view(np.dtype(np.uint32)) < length

    def settle(self) -> tuple[list[Region], int]:
        """Give every Region its address. Returns the operands, and the size of one more after them.

        That last one is a workspace, for local memory that is too large for the stack.
        """
        regions = self._regions.values()
        operands = sorted((x for x in regions if not x.is_local), key=lambda x: x.written)
        on_stack = workspace = 0
        for region in regions:
            size = -(-(region.high - region.low) // _ALIGNMENT) * _ALIGNMENT
            if not region.is_local:
                position, shift = operands.index(region), 0
            elif size <= _LARGEST_ON_STACK and on_stack + size <= _MOST_ON_STACK:
                position, shift, on_stack = -1, 0, on_stack + size
            else:
                position, shift = len(operands), workspace
                workspace += size * region.read
            pointer = self._pointers[region]
            pointer.text = (
                f"%$.low = {_on_stack(size)}"
                if position < 0
                else f"%$.at = getelementptr ptr, ptr %operands, i64 {position}\n"
                "%$.low = load ptr, ptr %$.at"
            )
            is_small = size <= _LARGEST_IN_REGISTERS
            if region.is_carried and is_small and not (region.is_local or region.has_gaps):
                self._work_on_a_copy(pointer, region.high - region.low, size)
            pointer.text += f"\n%$ = getelementptr i8, ptr %$.low, i64 {shift - region.low}"
        return operands, workspace

    def _work_on_a_copy(self, pointer: Line, count: int, room: int) -> None:
        """So that no step of a loop waits for the last one's results to come back from memory."""
        self.code.declare("void", name := "llvm.memcpy.p0.p0.i64", ["ptr", "ptr", "i64", "i1"])
        copy = f"call void @{name}(ptr {{}}, ptr {{}}, i64 {count}, i1 false)".format
        pointer.text = pointer.text.replace("%$.low", "%$.home")
        pointer.text += f"\n%$.low = {_on_stack(room)}\n{copy('%$.low', '%$.home')}"
        self.code.effect(copy(f"{pointer}.home", f"{pointer}.low"), pointer)


class Core:
    """An operand's own axes, which a form indexes. An index that is a Scalar is kept in range."""

    def __init__(self, memory: Memory, access: Access, offset: int) -> None:
        self._memory, self._access, self._offset = memory, access, offset
        self.shape = tuple([length for length, _ in access.core])

    def _place(self, index: int | Scalar | tuple[int, ...]) -> tuple[int, Scalar | None]:
        if isinstance(index, Scalar):
            return self._offset, index
        pairs = zip(index if isinstance(index, tuple) else [index], self._access.core, strict=True)
        return self._offset + sum(k * stride for k, (_, stride) in pairs), None

    def __getitem__(self, index: int | Scalar | tuple[int, ...]) -> Scalar:
        return self._memory.load(self._access, *self._place(index))

    def __setitem__(self, index: int | Scalar | tuple[int, ...], value: Scalar) -> None:
        offset, row = self._place(index)
        self._memory.store(self._access, offset, value, row)

    def places(self) -> Iterator[int | Scalar]:
        """Each index along its one axis. Many become a loop around the caller's code."""
        code, (length,) = self._memory.code, self.shape
        if length <= _MOST_UNROLLED:
            yield from range(length)
            return
        with code.loop(constant(code, length, INDEX).line) as (count, _):
            yield Scalar(code, count, INDEX, 1)

    def where(self, conditions: Sequence[Scalar], otherwise: Scalar) -> Scalar:
        """The element, which is read only if all the conditions hold."""
        return self._memory.load_where(self._access, self._offset, conditions, otherwise)


def _on_stack(size: int) -> str:
    return f"alloca [{size} x i8], align {min(size & -size, _ALIGNMENT)}"


def _parts(x: Access, offset: int) -> list[tuple[Access, int]]:
    """A complex element as two real ones. In `Lanes`, each part is a vector of its own."""
    x, half = x._replace(dtype=np.finfo(x.dtype).dtype), x.dtype.itemsize // 2
    if type(x.memory) is Known:
        return [(x._replace(memory=Known(x.memory.data[k : k + half])), 0) for k in (0, half)]
    width = max([loop.width for loop, _ in x.terms if type(loop) is Lanes], default=1)
    x = x._replace(terms=tuple([(k, half if type(k) is Lanes else n) for k, n in x.terms]))
    return [(x, offset), (x, offset + half * width)]


def _is_one_run(x: Access, address: _Address) -> bool:
    return address.apart is None and (address.lanes == 1 or address.step == x.dtype.itemsize)
