"""The base of Operations that hold Graphs, such as loops and branches."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from parallel_ad.arrays import Array
from parallel_ad.core.operation import Builtin
from parallel_ad.core.tensor import Value
from parallel_ad.ir.graph import Graph, Mask, Step, Var


class Nested(Builtin):
    """Its Graphs are among its settings. It always gives a tuple, and saves its inputs."""

    cost = 1000.0
    if TYPE_CHECKING:

        @classmethod
        def apply(cls, *inputs: object, **settings: object) -> tuple[Value, ...]: ...  # type: ignore[override]

    def graphs(self) -> list[Graph]:
        return [value for value in vars(self).values() if type(value) is Graph]

    def run(self, *inputs: Array) -> Sequence[Array]:
        raise NotImplementedError

    def results(self) -> Sequence[Var]:
        """The shapes and dtypes of what `run` gives."""
        raise NotImplementedError

    def pruned(self, step: Step, used: Mask) -> Step:
        """A Step that gives at least the `used` outputs, with less work if that is possible."""
        return step

    def versions(self) -> dict[int, int]:
        """For each output that is an input with changes, by position, that input's position."""
        return {}

    def keep(self, inputs: Sequence[Array], results: Sequence[Array]) -> None:
        self.save(*inputs)

    def forward(self, *inputs: Array) -> tuple[Array, ...]:
        # New views, since saved arrays are matched to inputs and outputs by identity.
        results = tuple([result[...] for result in self.run(*inputs)])
        self.keep(inputs, results)
        return results

    def sketch(self, *inputs: Array) -> tuple[Array, ...]:
        """Stands in for `forward` while recording, when a loop must not run."""
        results = tuple([var.placeholder()[...] for var in self.results()])
        self.keep(inputs, results)
        return results


class PassingThrough(Nested):
    """Returns its last inputs, and exists only for its rule. The compiler drops it."""

    def run(self, *inputs: Array) -> Sequence[Array]:
        return inputs[-len(self.results()) :]

    def sketch(self, *inputs: Array) -> tuple[Array, ...]:
        return Nested.forward(self, *inputs)

    def keep(self, inputs: Sequence[Array], results: Sequence[Array]) -> None:
        self.save(*inputs[: -len(results)])


def nested_in(step: Step) -> Nested | None:
    """The Step's Operation, if it is one that holds Graphs."""
    return step.kind(**step.settings) if issubclass(step.kind, Nested) else None
