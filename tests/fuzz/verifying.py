"""Has every Graph, and every program of instructions, verified at each pass that rewrites it."""

import functools

import numpy as np

from parallel_ad.backends.cpu import plan
from parallel_ad.compiler import passes as graph_passes
from parallel_ad.ir import bodies
from parallel_ad.ir.graph import Literal, Var
from parallel_ad.ir.nested import nested_in
from parallel_ad.transforms.batching import Looped, stacked, widened
from parallel_ad.transforms.call import Call
from parallel_ad.transforms.checkpoint import Recompute
from parallel_ad.transforms.cond import Cond
from parallel_ad.transforms.custom.traced import CustomJvp, CustomVjp
from parallel_ad.transforms.scan import Scan
from parallel_ad.transforms.while_loop import While


class InvalidGraph(AssertionError):
    """A bug in the library, never in the user's code."""


def verify(graph):
    """Each Var is defined once, before it is read, and Graphs fit the Steps that hold them."""
    defined = set()

    def define(variables, place):
        for var in variables:
            if var in defined or type(var) is Literal:
                raise InvalidGraph(f"{place} defines a value that is defined already.")
            defined.add(var)

    def read(variables, place):
        if any(var not in defined and type(var) is not Literal for var in variables):
            raise InvalidGraph(f"{place} reads a value that nothing has defined.")

    define(graph.inputs, "An input")
    for number, step in enumerate(graph.steps):
        place = f"Step {number} ({step.kind.__name__})"
        read(step.inputs, place)
        define(step.outputs, place)
        for inner in step.graphs():
            verify(inner)
        if nested := nested_in(step):
            for found, expected in _agreements(nested, step):
                if [(x.shape, x.dtype) for x in found] != [(x.shape, x.dtype) for x in expected]:
                    raise InvalidGraph(f"{place} has values that do not fit its Graph.")
    read(graph.outputs, "An output")


def _agreements(nested, step):
    """Pairs of lists that must agree in shapes and dtypes."""
    yield step.outputs, nested.results()
    match nested:
        case Call(graph=graph):
            yield step.inputs, graph.inputs
        case Recompute(graph=graph):
            yield step.inputs, [*graph.inputs, *graph.outputs]
        case CustomVjp(function=function, rule=rule):
            yield step.inputs, [*function.inputs, *function.outputs]
            ends = [function.outputs, function.inputs[-nested.values :]]
            taken, given = ends[:: -1 if isinstance(nested, CustomJvp) else 1]
            if rule is not None:
                yield rule.inputs, [*function.inputs, *taken]
                yield rule.outputs, given
        case Looped(graph=graph):
            yield step.inputs, widened(graph.inputs, nested.batched, nested.size)
        case Cond():
            for branch in nested.branches:
                yield step.inputs, [Var((), np.dtype(bool)), *branch.inputs]
                yield step.outputs, branch.outputs
        case Scan(body=body):
            constants, carries, rows = nested.parts(body.inputs)
            yield step.inputs, [*constants, *carries, *stacked(rows, nested.length)]
            yield body.outputs[: nested.carries], carries
        case While(body=body):
            yield step.inputs, body.inputs
            yield body.outputs, body.inputs[nested.constants :]
        case _:
            raise NotImplementedError(f"Say here what {step.kind.__name__} takes.")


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
    for name in "simplified", "drop_markers", "fuse_patterns", "expand_plain_forms":
        setattr(graph_passes, name, _verifying(getattr(graph_passes, name)))
    bodies.simplified = _verifying(bodies.simplified)
    plan.generate_kernels = _verifying(plan.generate_kernels, verify_program)
    plan.cut_into_tiles = _verifying(plan.cut_into_tiles, verify_program)
    for name in "EARLY_PASSES", "PASSES", "LATE_PASSES":
        setattr(plan, name, tuple(_verifying(x, verify_program) for x in getattr(plan, name)))
