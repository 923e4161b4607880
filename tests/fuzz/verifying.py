"""Has every Graph verified before and after each pass that rewrites it."""

import functools

from parallel_ad.compiler import graph_passes
from parallel_ad.ir import bodies
from parallel_ad.ir.verify import InvalidGraph, verify


def _verifying(rewrite):
    @functools.wraps(rewrite)
    def checked(graph, *args):
        for moment in "before", "after":
            try:
                verify(graph := rewrite(graph, *args) if moment == "after" else graph)
            except InvalidGraph as error:
                raise InvalidGraph(f"{moment} {rewrite.__name__}: {error}") from None
        return graph

    return checked


@functools.cache
def verify_every_pass():
    """From now on, in this process."""
    graph_passes.PASSES = tuple(map(_verifying, graph_passes.PASSES))
    for name in "simplified", "drop_markers", "fuse_activations":
        setattr(graph_passes, name, _verifying(getattr(graph_passes, name)))
    bodies.simplified = _verifying(bodies.simplified)
