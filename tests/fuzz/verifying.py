"""Has every Graph, and every program of instructions, verified at each pass that rewrites it."""

import functools

from parallel_ad.backends.cpu import plan
from parallel_ad.compiler import passes as graph_passes
from parallel_ad.ir import bodies
from parallel_ad.ir.verify import InvalidGraph, verify


def verify_program(program):
    """What an instruction reads has been written. Otherwise it gets whatever the memory held."""
    written = set()
    for step in program:
        # A loop also lists what its body no longer reads, and a kernel what it only waits for.
        read = () if step.stands_alone else step.inputs[getattr(step.routine, "awaited", 0) :]
        if not all(x.buffer in written or x.buffer.external or not x.size for x in read):
            raise InvalidGraph(f"{step} reads memory that nothing has written.")
        written.update(x.buffer for x in step.outputs)


def _verifying(rewrite, verify=verify):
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
    for name in "simplified", "drop_markers", "fuse_patterns":
        setattr(graph_passes, name, _verifying(getattr(graph_passes, name)))
    bodies.simplified = _verifying(bodies.simplified)
    plan.generate_kernels = _verifying(plan.generate_kernels, verify_program)
    for name in "EARLY_PASSES", "PASSES":
        setattr(plan, name, tuple(_verifying(x, verify_program) for x in getattr(plan, name)))
