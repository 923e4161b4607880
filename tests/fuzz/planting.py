"""Faults that the compiler has had, put back so that the tests can see the generator find them."""

import inspect
import textwrap
from unittest import mock

from parallel_ad.backends.cpu.codegen import nests
from parallel_ad.backends.cpu.lowering import builder, translation
from parallel_ad.compiler.passes import loop_products


def _edited(owner, name, right, wrong):
    function = getattr(owner, name)
    source = textwrap.dedent(inspect.getsource(function))
    assert right in source, f"{name} has changed, and so must the fault that is planted in it."
    exec(source.replace(right, wrong), function.__globals__, made := {})
    return mock.patch.object(owner, name, made[name])


FAULTS = {
    "an array is overwritten while its old version is needed": lambda: _edited(
        translation._Translation, "_make_private", "self._still_needed(view.buffer)", "[]"
    ),
    "a read moves past the write that follows it": lambda: _edited(
        builder.Builder, "forget", "self._keys.pop(buffer, ())", "()"
    ),
    "a broadcast value is summed once": lambda: _edited(
        nests, "_with_accumulator", "combine, lanes)", "combine, min(lanes, value.lanes))"
    ),
    "products leave a loop out of order": lambda: _edited(
        loop_products._Mover, "result", "in_dependency_order(", "list("
    ),
}
#: These are tried first. If the generator changes, the search only takes a few minutes longer.
LIKELY_SEEDS = {23, 82, 300, 689}
