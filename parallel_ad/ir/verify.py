"""Checks that a Graph is well formed. Tests run it after every transform and pass."""

from parallel_ad.ir.graph import Graph, Literal, Var
from parallel_ad.ir.nested import nested_in


class InvalidGraph(AssertionError):
    """A bug in the library, never in the user's code."""


def verify(graph: Graph) -> None:
    """Each Var is defined once, before it is read, and Graphs fit the Steps that hold them."""
    defined: set[Var] = set()

    def define(var: Var, place: str) -> None:
        if var in defined or type(var) is Literal:
            raise InvalidGraph(f"{place} defines a value that is defined already.")
        defined.add(var)

    def read(var: Var, place: str) -> None:
        if var not in defined and type(var) is not Literal:
            raise InvalidGraph(f"{place} reads a value that nothing has defined.")

    for var in graph.inputs:
        define(var, "An input")
    for number, step in enumerate(graph.steps):
        place = f"Step {number} ({step.kind.__name__})"
        for var in step.inputs:
            read(var, place)
        for var in step.outputs:
            define(var, place)
        for inner in step.graphs():
            verify(inner)
        if nested := nested_in(step):
            for found, expected in nested.agreements(step):
                if [(x.shape, x.dtype) for x in found] != [(x.shape, x.dtype) for x in expected]:
                    raise InvalidGraph(f"{place} has values that do not fit its Graph.")
    for var in graph.outputs:
        read(var, "An output")
