"""Checks that a Graph is well formed. Tests run it after every transform and pass."""

from collections.abc import Iterable

from parallel_ad.ir.graph import Graph, Literal, Var
from parallel_ad.ir.nested import nested_in


class InvalidGraph(AssertionError):
    """A bug in the library, never in the user's code."""


def verify(graph: Graph) -> None:
    """Each Var is defined once, before it is read, and Graphs fit the Steps that hold them."""
    defined: set[Var] = set()

    def define(variables: Iterable[Var], place: str) -> None:
        for var in variables:
            if var in defined or type(var) is Literal:
                raise InvalidGraph(f"{place} defines a value that is defined already.")
            defined.add(var)

    def read(variables: Iterable[Var], place: str) -> None:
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
            for found, expected in nested.agreements(step):
                if [(x.shape, x.dtype) for x in found] != [(x.shape, x.dtype) for x in expected]:
                    raise InvalidGraph(f"{place} has values that do not fit its Graph.")
    read(graph.outputs, "An output")
