"""Drops statements and calls from a failing program for as long as it still fails."""

import time
from dataclasses import replace

from stateful.oracle import COMPILED, check


def failure_of(program, subject=COMPILED):
    try:
        check(program, subject)
    except Exception as error:
        return error
    return None


def shrunk(program, seconds, subject=COMPILED):
    end, kind = time.monotonic() + seconds, type(failure_of(program, subject))
    while time.monotonic() < end:
        in_time = (x for x in _smaller(program) if time.monotonic() < end)
        smaller = next((x for x in in_time if type(failure_of(x, subject)) is kind), None)
        if smaller is None or kind is type(None):
            break
        program = smaller
    return program


def _smaller(program):
    calls = program.calls
    for body in _smaller_blocks(program.body):
        yield replace(program, body=body)
    for k in reversed(range(len(calls))):
        yield replace(program, calls=calls[:k] + calls[k + 1 :])
    for k, call in enumerate(calls):
        simpler = [replace(call, before=before) for before in _smaller_blocks(call.before)]
        simpler += [replace(call, way="plainly"), replace(call, resumes=False)]
        for other in simpler:
            if other != call:
                yield replace(program, calls=(*calls[:k], other, *calls[k + 1 :]))
    if program.frame != "function":
        yield replace(program, frame="function")


def _smaller_blocks(block):
    for k, statement in enumerate(block):
        before, after, blocks = block[:k], block[k + 1 :], statement.blocks
        yield before + after
        for j, inner in enumerate(blocks):
            yield before + inner + after
            for smaller in _smaller_blocks(inner):
                changed = replace(statement, blocks=(*blocks[:j], smaller, *blocks[j + 1 :]))
                yield (*before, changed, *after)
