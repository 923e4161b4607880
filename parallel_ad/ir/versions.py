"""Which values of a Graph are later versions of others, and so can take over their memory."""

from collections.abc import Sequence

from parallel_ad.ir.graph import Graph, Step, Var
from parallel_ad.ir.masked_writes import is_same_elements
from parallel_ad.ir.nested import nested_in
from parallel_ad.ops.arithmetic import Add
from parallel_ad.ops.indexing import Assign, ScatterAdd


def versions(step: Step) -> dict[int, int]:
    """For each output that is an input with changes, by position, that input's position."""
    if step.kind in (Assign, ScatterAdd):
        return {0: 0}
    return nested.versions() if (nested := nested_in(step)) else {}


def changed_inputs(branches: Sequence[Graph]) -> dict[int, int]:
    """`versions`, for Graphs of which one runs. One at least changes the input."""
    found: dict[int, int] = {}
    for k, origins in enumerate(zip(*map(_origins, branches), strict=True)):
        source, *others = {source for source, _ in origins}
        is_free = not others and source not in found.values()
        if source is not None and is_free and any(is_changed for _, is_changed in origins):
            found[k] = source
    return found


def earlier_version(var: Var, step: Step) -> Var | None:
    """The input of which this output of the Step is a version, perhaps in another shape."""
    if is_same_elements(step):
        return step.inputs[0]
    position = versions(step).get(step.outputs.index(var))
    return None if position is None else step.inputs[position]


def _origins(graph: Graph) -> list[tuple[int | None, bool]]:
    """For each output: the input of which it is a version, if any, and whether it is changed."""

    def find() -> list[tuple[int | None, bool]]:
        makers, found = graph.makers(), []
        places = {var: k for k, var in enumerate(graph.inputs)}
        for y in graph.outputs:
            var, is_changed = y, False
            while var in makers and (before := earlier_version(var, makers[var])) is not None:
                var, is_changed = before, is_changed or not is_same_elements(makers[var])
            found.append((places.get(var) if var.shape == y.shape else None, is_changed))
        return found

    return graph.derived("origins", find)


def only_adds(graph: Graph, old: Var, new: Var, to_parts: bool = False) -> bool:
    """Whether `new` is `old` plus terms, and nothing else reads `old` or a partial sum.

    With `to_parts`, no term may be a whole array.
    """
    makers, readers = graph.makers(), graph.readers()
    while new is not old:
        if readers[new] > 1 or (step := makers.get(new)) is None:
            return False
        if step.kind is Add and not to_parts:
            new = step.inputs[old is step.inputs[1]]
        elif (before := earlier_version(new, step)) and adds_to_parts(step, new):
            new = before
        else:
            return False
    return readers[old] == 1


def adds_to_parts(step: Step, var: Var) -> bool:
    """For an output that is a version of an input: whether the Step only adds to parts of it."""
    if not step.graphs():
        return step.kind is not Assign
    k = step.outputs.index(var)
    source = versions(step)[k] - len(step.inputs)  # A Cond's first input is not its branches'.
    return all(only_adds(x, x.inputs[source], x.outputs[k], to_parts=True) for x in step.graphs())
