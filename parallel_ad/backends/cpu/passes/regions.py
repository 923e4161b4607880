"""Makes a buffer of each part of a buffer that no instruction uses together with another part.

h[:64] = f(x[:64]);  y[:64] = g(h[:64])   =>   h0 = f(x[:64]);  y[:64] = g(h0)
h[64:] = f(x[64:]);  y[64:] = g(h[64:])        h1 = f(x[64:]);  y[64:] = g(h1)

A part that only one task uses can then live in that thread's scratch memory.
"""

import bisect

from parallel_ad.backends.cpu.instructions.program import Program, writers_of
from parallel_ad.backends.cpu.instructions.views import Buffer, View


def separate_regions(program: Program) -> Program:
    extents: dict[Buffer, set[tuple[int, int]]] = {
        buffer: set() for buffer, writers in writers_of(program).items() if len(writers) > 1
    }
    for step in program:
        for view in step.operands:
            if view.buffer in extents:
                extents[view.buffer].add(view.extent)
    regions = {
        buffer: parts for buffer, used in extents.items() if len(parts := _parts(buffer, used)) > 1
    }

    def moved(view: View) -> View:
        if (parts := regions.get(view.buffer)) is None or not view.size:
            return view
        place = view.buffer.start + view.offset  # The buffer may itself be a part of another.
        part = parts[bisect.bisect(parts, place, key=lambda part: part.start) - 1]
        return view._replace(buffer=part, offset=place - part.start)

    return [
        step.on(map(moved, step.operands), step.tile)
        if any(view.buffer in regions for view in step.operands)
        else step
        for step in program
    ]


def _parts(buffer: Buffer, extents: set[tuple[int, int]]) -> list[Buffer]:
    parts: list[Buffer] = []
    for low, high in sorted(extents - {(0, 0)}):
        if parts and buffer.start + low < parts[-1].start + parts[-1].nbytes:
            parts[-1].nbytes = max(parts[-1].nbytes, buffer.start + high - parts[-1].start)
        else:
            parts.append(part := Buffer(high - low, buffer.external))
            part.parent, part.start = buffer.parent or buffer, buffer.start + low
    return parts
