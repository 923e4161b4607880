"""Faults that the compiler has had, put back so that the tests can see the generator find them."""

import inspect
import textwrap
from unittest import mock

from parallel_ad.backends.cpu.codegen import nests
from parallel_ad.backends.cpu.lowering import control
from parallel_ad.compiler.passes import loop_products


def _edited(owner, name, right, wrong):
    function = getattr(owner, name)
    source = textwrap.dedent(inspect.getsource(function))
    assert right in source, f"{name} has changed, and so must the fault that is planted in it."
    exec(source.replace(right, wrong), function.__globals__, made := {})
    return mock.patch.object(owner, name, made[name])


FAULTS = {
    "an Assign that is added to a carry is made in place": lambda: _edited(
        control, "_updates_in_place", "scatter.kind is Scatter", "scatter.kind in (Scatter, Assign)"
    ),
    "a Scatter of a carry is made in place": lambda: _edited(
        control, "_updates_in_place", "step.kind is Assign", "step.kind in (Assign, Scatter)"
    ),
    "a broadcast value is summed once": lambda: _edited(
        nests, "_with_accumulator", "combine, lanes)", "combine, min(lanes, value.lanes))"
    ),
    "products leave a loop out of order": lambda: _edited(
        loop_products._Mover, "result", "in_dependency_order(", "list("
    ),
}
