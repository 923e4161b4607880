"""switch: one of several branches. A traced one is a binary search, made of Conds."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import numpy as np

from parallel_ad.core.tensor import Operand, Value, outline
from parallel_ad.ir.bodies import is_array
from parallel_ad.ir.graph import Graph, Var
from parallel_ad.transforms.cond import Branches, on_predicate
from parallel_ad.transforms.containers import describe, traced
from parallel_ad.transforms.pullbacks import derive
from parallel_ad.transforms.signatures import R
from parallel_ad.trees import Tree


def switch(index: Operand, branches: Sequence[Callable[..., R]], *operands: Tree) -> R:
    """`branches[index](*operands)`, for a traced index too. One out of range picks the nearest.

    All branches must return the same containers, shapes and dtypes. Only the chosen one runs.
    """
    is_integer = is_array(index) and np.asarray(outline(index)).dtype.kind in "iu"
    if type(index) is not int and (not is_integer or np.ndim(index)):
        found = describe(cast(Value, index)) if is_array(index) else type(index).__name__
        raise TypeError(
            f"switch: the index must be a single integer, not {found}. Use pad.cond for a truth "
            "value, or pad.vmap to choose element by element."
        )
    if callable(branches) or not all(map(callable, branches := list(branches))):
        raise TypeError("switch: branches must be a sequence of functions.")
    if (last := len(branches) - 1) < 0:
        raise ValueError("switch needs at least one branch.")
    named = {f"branches[{k}]": branch for k, branch in enumerate(branches)}
    choice = Branches("switch", named, lambda x: min(max(int(x), 0), last), partial(_search, 0))
    index = traced(index) if isinstance(index, np.ndarray) else index
    return cast(R, choice.run(index if last else 0, operands))


def _search(
    first: int, graphs: Sequence[Graph], index: Value, inputs: Sequence[Value]
) -> Sequence[Value]:
    """The results of the Graph that `index` chooses. They are numbered from `first`."""
    half, own = len(graphs) // 2, Var((), index.dtype)
    halves = [_one_graph(first, graphs[:half], own), _one_graph(first + half, graphs[half:], own)]
    return on_predicate(halves, index < first + half, [index, *inputs])


def _one_graph(first: int, graphs: Sequence[Graph], index: Var) -> Graph:
    """A Graph that takes the index before their inputs."""
    inputs = [index.twin(), *graphs[0].inputs]
    if len(graphs) == 1:
        return Graph(inputs, graphs[0].steps, graphs[0].outputs)
    return derive(lambda index, *values: _search(first, graphs, index, values), inputs)[0]
