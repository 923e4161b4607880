"""Ends a stretch with several effects, each of which waits only for the work that it needs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from parallel_ad.compiler.following.calls import CallState
from parallel_ad.compiler.following.entries import graph_of
from parallel_ad.compiler.following.stretches import Stretch
from parallel_ad.compiler.programs.plans import CompiledGraph
from parallel_ad.core.pending import Cell
from parallel_ad.ir.graph import Graph, Literal, Var, leading_to
from parallel_ad.observation import unobserved

#: An action and its operands.
Effect: TypeAlias = tuple[Callable[..., object], Sequence[object]]


class _EffectPlan(NamedTuple):
    plan: CompiledGraph
    #: What it reads, and what it leaves for later turns. The effect's values come before those.
    reads: list[Var]
    leaves: list[Var]


def in_turns(call: CallState, effects: Sequence[Effect]) -> None:
    stretch = call.stretch
    wanted = _wanted_by(call, effects)
    key = "in turns", wanted
    if key not in stretch.entry.plans and wanted and call.may_record():
        stretch.entry.plans[key] = unobserved(partial(_compile, call, wanted))
    if call.thread is None or key not in stretch.entry.plans:
        for effect in effects:
            call.flush()
            call.take_effect(*effect)
        return
    inputs, turns = stretch.entry.plans[key]
    cells = dict(zip(inputs, [stretch.cells[k] for k in stretch.entry.numbers()[0]], strict=True))
    call.stretch = Stretch(call.tree.root)
    call.value_count += len(stretch.cells)
    for turn, numbers, effect in zip(turns, wanted, effects, strict=True):
        given, left = [cells[x] for x in turn.reads], turn.leaves
        cells |= {x: Cell(call, x.shape, x.dtype, None) for x in left}
        made = [*(stretch.cells[k] for k in numbers), *(cells[x] for x in left)]
        arrays = unobserved(partial(call.run_plan, turn.plan, given))
        for cell, array in zip(made, arrays, strict=False):
            cell.array = array
        if call.journal is not None:
            call.journal.plan(turn.plan, given, made)
        call.take_effect(*effect)
    stretch.release()
    call.flush()


def _wanted_by(call: CallState, effects: Sequence[Effect]) -> tuple[tuple[int, ...], ...]:
    """The numbers of the values for each turn. The last also has all others that are held."""
    if not (call.is_following() and call.stretch.entry.depth) or call.is_checked:
        return ()
    call.inputs.before_flush()
    left, wanted = dict.fromkeys(call.stretch.held()), []
    for _, operands in effects[:-1]:
        own = {x.index for x in operands if type(x) is Cell and x.stretch is call.stretch}
        wanted.append(tuple([k for k in left if k in own]))
        left = {k: None for k in left if k not in own}
    return *wanted, tuple(left)


def _compile(
    call: CallState, wanted: Sequence[Sequence[int]]
) -> tuple[Sequence[Var], list[_EffectPlan]]:
    whole = graph_of(call.stretch.entry, [k for numbers in wanted for k in numbers])
    parts, steps, outputs = [], list(whole.steps), list(whole.outputs)
    for numbers in wanted[:-1]:
        results, outputs = outputs[: len(numbers)], outputs[len(numbers) :]
        parts.append(Graph((), leading_to(results, steps), results))
        done = parts[-1].makers().keys()
        steps = [step for step in steps if done.isdisjoint(step.outputs)]
    parts.append(Graph((), steps, outputs))
    turns, later = [], set[Var]()
    for part in reversed(parts):
        made, read = [y for step in part.steps for y in step.outputs], part.read()
        used = dict.fromkeys([*(x for step in part.steps for x in step.inputs), *part.outputs])
        leaves, own_values = [y for y in made if y in later], set(made)
        reads = [x for x in used if x not in own_values and not isinstance(x, Literal)]
        plan = call.compile(Graph(reads, part.steps, [*part.outputs, *leaves]), {})
        turns.append(_EffectPlan(plan, reads, leaves))
        later |= read
    return whole.inputs, turns[::-1]
