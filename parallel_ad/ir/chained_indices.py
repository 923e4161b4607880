"""Makes one index of two, so that `x[i][j]` costs what `x[i, j]` does, and so does its gradient.

row = Index(x, i)
new = Assign(row, v, j)     =>      y = Assign(x, v, (i, j))
y = Assign(x, new, i)
"""

from typing import Any

from parallel_ad.ir.graph import Graph, Step, Var
from parallel_ad.ir.masked_writes import FEWEST_BYTES
from parallel_ad.ir.simplify import drop_dead_work, frozen
from parallel_ad.ops.indexing import ARRAY, Assign, Index
from parallel_ad.ops.shapes import Copy, Transpose


def join_indices(graph: Graph) -> Graph:
    makers, joined = graph.makers(), dict[Var, Step]()

    def of_large(var: Var, kind: type, made: dict[Var, Step]) -> Step | None:
        step = made.get(var)
        return step if step and step.kind is kind and var.nbytes >= FEWEST_BYTES else None

    def read(step: Step) -> Step | None:
        if view := of_large(step.inputs[0], Index, joined):
            return _at(step, view.inputs[:1], _composed(view, step))
        if (view := of_large(step.inputs[0], Transpose, joined)) and not step.outputs[0].shape:
            places = dict(zip(view.settings["axes"], _items(step) or (), strict=False))
            return _at(step, view.inputs[:1], [places[axis] for axis in sorted(places)])
        return None

    def write(step: Step) -> Step | None:
        x, new, *arrays = step.inputs
        is_alike = (x.shape, x.dtype) == (new.shape, new.dtype) and x.nbytes >= FEWEST_BYTES
        if is_alike and _items(step) == list(map(range, x.shape)):
            return Step(Copy, {}, (new,), step.outputs)
        inner = of_large(new, Assign, joined)
        view = inner and of_large(inner.inputs[0], Index, makers)
        is_same = (
            view and view.inputs == (x, *arrays) and frozen(view.settings) == frozen(step.settings)
        )
        return (
            _at(step, (x, inner.inputs[1]), _composed(view, inner))
            if inner and view and is_same
            else None
        )

    steps, changed = [], False
    for step in graph.steps:
        shorter = read(step) if step.kind is Index else write(step) if step.kind is Assign else None
        steps.append(shorter or step)
        joined.update(dict.fromkeys(step.outputs, steps[-1]))
        changed |= shorter is not None
    return drop_dead_work(Graph(graph.inputs, steps, graph.outputs)) if changed else graph


def _items(step: Step) -> list[int | range | Var] | None:
    """The index, with one item for each axis. None if it has a mask or adds an axis."""
    shape, template = step.inputs[0].shape, step.settings["template"]
    arrays = list(step.inputs[1 if step.kind is Index else 2 :])
    if any(x is None for x in template) or any(x.dtype.kind == "b" for x in arrays):
        return None
    gap = next((k for k, x in enumerate(template) if x is ...), len(template))
    before, after = template[:gap], template[gap + 1 :]
    items = *before, *[slice(None)] * (len(shape) - len(before) - len(after)), *after
    return [
        arrays.pop(0) if x is ARRAY else range(length)[x]
        for x, length in zip(items, shape, strict=True)
    ]


def _composed(view: Step, step: Step) -> list[Any] | None:
    """The items that pick from the view's base what the Step picks from the view."""
    outer, inner = _items(view), _items(step)
    if outer is None or inner is None or any(isinstance(x, Var) and x.shape for x in outer):
        return None
    items: list[Any] = []
    for item, length in zip(outer, view.inputs[0].shape, strict=True):
        if not isinstance(item, range):
            items.append(item)
        elif not isinstance(own := inner.pop(0), Var):
            items.append(item[_as_slice(own) if isinstance(own, range) else own])
        elif item == range(length):
            items.append(own)
        else:
            return None
    # With a slice or an empty `...` between arrays and integers, NumPy moves the arrays' axes.
    picks = [k for k, x in enumerate(items) if not isinstance(x, range)]
    has_axes = any(isinstance(x, Var) and x.shape for x in items)
    may_move = has_axes and (picks[-1] - picks[0] >= len(picks) or ... in step.settings["template"])
    return None if may_move else items


def _as_slice(positions: range) -> slice:
    if not positions:
        return slice(0, 0)
    return slice(positions.start, positions.stop if positions.stop >= 0 else None, positions.step)


def _at(step: Step, operands: tuple[Var, ...], items: list[Any] | None) -> Step | None:
    if not items:
        return None
    template = [
        ARRAY if isinstance(x, Var) else _as_slice(x) if isinstance(x, range) else x for x in items
    ]
    inputs = *operands, *(x for x in items if isinstance(x, Var))
    return step._replace(settings={"template": tuple(template)}, inputs=inputs)
