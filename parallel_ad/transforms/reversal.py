"""Reverse mode through a loop of unknown length, in a fixed amount of memory.

A stack holds earlier states. To pull back through a step, the loop runs forward again from the
newest state on the stack, and pushes more on its way. All of this is a while_loop itself, which is
how it is batched, compiled and differentiated again.
"""

import operator
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from parallel_ad.core.tensor import Value
from parallel_ad.ir.graph import Grads, chosen, spread
from parallel_ad.ir.replay import replay
from parallel_ad.transforms.cond import cond
from parallel_ad.transforms.containers import or_zeros, traced
from parallel_ad.transforms.loops import Loop
from parallel_ad.transforms.pullbacks import present
from parallel_ad.transforms.signatures import Function
from parallel_ad.transforms.state_stack import StateStack

_FEWEST_PLACES, _MOST_PLACES, _STACK_BYTES = 24, 512, 1 << 15
#: The sums of the constants' gradients so far, and the gradients of the carries.
_Gradients: TypeAlias = tuple[list[Value], list[Value]]


def pull_back_through(
    loop: Loop, inputs: Sequence[Value], count: Value, grads: Grads, while_loop: Function
) -> Grads:
    """The gradient in each input of a While that took at most `count` steps."""
    pullback, flowing = loop.step_pullback(present(grads), ())
    constants, init, _ = loop.parts([traced(x) for x in inputs])
    fixed, carried, _ = loop.parts(loop.body.inputs)
    summed = loop.parts(pullback.reached)[0]
    seeds = chosen(carried, flowing)

    def advance(state: tuple[Value, list[Value]]) -> tuple[Value, list[Value]]:
        left, values = state
        return left - 1, list(map(traced, replay(loop.body, [*constants, *values])))

    def pull(state: list[Value], totals: list[Value], flows: list[Value]) -> _Gradients:
        found = replay(pullback.graph, [*constants, *state, *flows])
        in_constants, in_carries, _ = loop.parts(spread(found, pullback.reached))
        totals = list(map(operator.add, totals, chosen(in_constants, summed)))
        return totals, list(map(or_zeros, chosen(in_carries, flowing), seeds))

    def turn(carry: tuple[Value, StateStack, _Gradients]) -> tuple[Value, StateStack, _Gradients]:
        remaining, stack, gradients = carry
        position, *state = stack.newest()
        gap = remaining - 1 - position
        jump = stack.steps_to_next_push(gap)
        # Under vmap a member may end before `count`, and its later steps must change nothing.
        _, state = while_loop(lambda s: (s[0] > 0) & s[1][0], advance, (jump, state))
        arrived = jump == gap
        gradients = cond(
            arrived,
            lambda: cond(state[0], lambda: pull(state, *gradients), lambda: gradients),
            lambda: gradients,
        )
        stack = stack.pushed([position + jump, *state], ~arrived).popped(gap == 0)
        return remaining - arrived, stack, gradients

    first = [traced(np.int64(0)), *init]
    stack = StateStack.holding(first, _STACK_BYTES, _FEWEST_PLACES, _MOST_PLACES)
    zeros = [or_zeros(None, var) for var in chosen(fixed, summed)]
    start = count, stack, (zeros, list(map(or_zeros, chosen(grads, flowing), seeds)))
    totals, flows = while_loop(lambda carry: carry[0] > 0, turn, start)[-1]
    return [*spread(totals, summed), *spread(flows, flowing)]
