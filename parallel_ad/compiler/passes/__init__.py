"""Rewrites of a Graph that will only be run, never differentiated. Each keeps its inputs."""

from parallel_ad.compiler.passes.expand import expand_plain_forms
from parallel_ad.compiler.passes.fuse_loops import fuse_loops
from parallel_ad.compiler.passes.fuse_patterns import fuse_patterns
from parallel_ad.compiler.passes.hoist import hoist_invariants
from parallel_ad.compiler.passes.lift_work import lift_costly_work
from parallel_ad.compiler.passes.loop_products import batch_loop_products
from parallel_ad.compiler.passes.markers import drop_markers
from parallel_ad.compiler.passes.sparse_sums import add_sparse_sums
from parallel_ad.ir.graph import Graph
from parallel_ad.ir.simplify import simplified

PASSES = (fuse_loops, hoist_invariants, batch_loop_products, lift_costly_work)


def optimized(graph: Graph) -> Graph:
    graph = simplified(fuse_patterns(drop_markers(graph)))
    return add_sparse_sums(_with_loops_rewritten(expand_plain_forms(graph)))


def _with_loops_rewritten(graph: Graph) -> Graph:
    """Inner loops first, so that work moved out of one may move out of the next too."""
    if not any(step.graphs() for step in graph.steps):
        return graph
    steps = [step.with_graphs(_with_loops_rewritten) for step in graph.steps]
    graph = Graph(graph.inputs, steps, graph.outputs)
    for rewrite in PASSES:
        graph = simplified(rewrite(graph))
    return graph
