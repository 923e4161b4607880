"""Reverse mode through a loop of unknown length, in a fixed amount of memory.

A stack holds earlier states. To pull back through a step, the loop runs forward again from the
newest state on the stack, and pushes more on its way. They are spaced as in Griewank's binomial
checkpointing, so with s places, s steps take one more sweep forward, s²/2 take two, s³/6 three.
All of this is a while_loop itself, which is how it is batched, compiled and differentiated again.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parallel_ad.arrays import Value
from parallel_ad.ir.graph import Graph, Mask, chosen, spread
from parallel_ad.ir.replay import replay
from parallel_ad.ops.indexing import ARRAY, Assign, Index
from parallel_ad.ops.logic import Where
from parallel_ad.transforms.cond import cond
from parallel_ad.transforms.containers import or_zeros, traced
from parallel_ad.transforms.loops import Loop
from parallel_ad.transforms.pullbacks import Pullback

_FEWEST_PLACES, _MOST_PLACES, _STACK_BYTES = 24, 512, 1 << 15


def pull_back_through(
    loop: Loop,
    pullback: Pullback,
    flowing: Mask,
    inputs: Sequence[Value],
    count: Value,
    grads: Sequence[Value],
    while_loop: Callable[..., Any],
) -> list[Value]:
    """The gradient in each input of a While that took at most `count` steps."""
    constants, init, _ = loop.parts([traced(x) for x in inputs])
    fixed, carried, _ = loop.parts(loop.body.inputs)
    summed = loop.parts(pullback.reached)[0]
    seeds = chosen(carried, flowing)
    places = _STACK_BYTES // max(sum(var.nbytes for var in carried), 1)
    places = min(max(places, _FEWEST_PLACES), _MOST_PLACES)

    def advance(state: tuple[Value, list[Value]]) -> tuple[Value, list[Value]]:
        left, values = state
        return left - 1, _replayed(loop.body, [*constants, *values])

    def pull(state: list[Value], totals: list[Value], flows: list[Value]) -> Any:
        found = spread(replay(pullback.graph, [*constants, *state, *flows]), pullback.reached)
        in_constants, in_carries, _ = loop.parts(found)
        totals = list(map(operator.add, totals, chosen(in_constants, summed)))
        return totals, list(map(or_zeros, chosen(in_carries, flowing), seeds))

    def turn(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        remaining, top, positions, stacks, gradients = carry
        position, state = _at(positions, top), [_at(stack, top) for stack in stacks]
        gap = remaining - 1 - position
        jump = _jump(gap, places - top)
        # Under vmap a member may end before `count`, and its later steps must change nothing.
        _, state = while_loop(lambda s: (s[0] > 0) & s[1][0], advance, (jump, state))
        arrived = jump == gap
        gradients = cond(
            arrived,
            lambda: cond(state[0], lambda: pull(state, *gradients), lambda: gradients),
            lambda: gradients,
        )
        return (
            remaining - arrived,
            top + (jump != gap) - (gap == 0),
            _put(positions, top + 1, position + jump),
            [_put(stack, top + 1, x) for stack, x in zip(stacks, state, strict=True)],
            gradients,
        )

    zero = traced(np.int64(0))
    start = (
        count,
        zero,
        np.broadcast_to(zero, (places + 1,)),
        [np.broadcast_to(x, (places + 1, *x.shape)) for x in init],
        (
            [or_zeros(None, var) for var in chosen(fixed, summed)],
            list(map(or_zeros, chosen(grads, flowing), seeds)),
        ),
    )
    totals, flows = while_loop(lambda carry: carry[0] > 0, turn, start)[-1]
    return [*spread(totals, summed), *spread(flows, flowing)]


def _replayed(graph: Graph, inputs: list[Value]) -> list[Value]:
    return [traced(y) for y in replay(graph, inputs)]


def _at(stack: Value, index: Value) -> Value:
    return Index.apply(stack, index, template=(ARRAY,))


def _put(stack: Value, index: Value, value: Value) -> Value:
    return Assign.apply(stack, value, index, template=(ARRAY,))


def _jump(gap: Value, free: Value) -> Value:
    """How far to go before the next push, with `gap` steps to go and `free` places, from 1."""
    steps, places = gap.astype(np.float64), free.astype(np.float64)
    sweeps = 1 + np.ceil(np.log(np.maximum(steps, 1)) / np.log(places + math.ulp(1e3)))
    spaced = np.ceil(steps * sweeps / (places + sweeps - 1))
    return np.minimum(Where.apply(steps <= places, 1.0, spaced), steps).astype(np.int64)
