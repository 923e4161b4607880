"""Runs the solver's loops, which no derivative passes through, and keeps their recordings.

`jit` records a function at least twice, and forward mode records an adjoint that it never runs.
The loops are long, but depend only on the equation and the shapes, so one recording serves all.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TypeVar

import numpy as np

from parallel_ad import trees
from parallel_ad.compiler.following.keys import key_of
from parallel_ad.core.mode import changed_mode, current_mode
from parallel_ad.core.tensor import Value, unwrap
from parallel_ad.ir.graph import Graph, Var
from parallel_ad.ir.replay import replay
from parallel_ad.observation import unobserved
from parallel_ad.ops.logic import detached
from parallel_ad.transforms.containers import traced
from parallel_ad.transforms.pullbacks import derive
from parallel_ad.trees import Structure, Tree

T = TypeVar("T")
_MOST_RECORDINGS = 16


def numerically(function: Callable[..., T], *values: Tree) -> T:
    """`function(*values)` with no gradient, and on plain arrays unless it is traced."""
    plain = unwrap if current_mode().tracer is None else lambda x: traced(detached(x))
    # A step that is too long may overflow, and is then rejected.
    with changed_mode(recording=False, in_transform=False), np.errstate(all="ignore"):
        return function(*trees.map_leaves(plain, values))


def recorded_once(function: Callable[..., T], *values: Tree) -> T:
    """`function(*values)` in a recording. It must close over no array, and have a key."""
    arrays, structure = trees.flatten(values)
    layouts = tuple([(x.shape, x.dtype) for x in arrays])
    graph, results = unobserved(
        lambda: _recording(_Call(key_of(function), structure, layouts, function))
    )
    found: T = trees.unflatten(results, map(traced, replay(graph, arrays)))
    return found


@dataclass(frozen=True)
class _Call:
    key: Hashable
    structure: Structure
    layouts: tuple[Tree, ...]
    function: Callable[..., Tree] = field(compare=False)


@lru_cache(_MOST_RECORDINGS)
def _recording(call: _Call) -> tuple[Graph, Structure]:
    structures = []

    def flat(*arrays: Value) -> list[Value]:
        found = numerically(call.function, *trees.unflatten(call.structure, arrays))
        results, structure = trees.flatten(found)
        structures.append(structure)
        return list(map(traced, results))

    return derive(flat, [Var(*layout) for layout in call.layouts], varied=False)[0], structures[0]
