"""Runs a plan on Tensors: its instructions in order, and its repeated step through `scan`."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from parallel_ad.architecture.faults import ArchitectureError
from parallel_ad.architecture.network_plan import (
    Earlier,
    GradientTap,
    NetworkInstruction,
    NetworkPlan,
    Read,
    Repeat,
    Site,
)
from parallel_ad.architecture.operations import in_one_batch
from parallel_ad.architecture.registry import Settings
from parallel_ad.architecture.wiring_file import Constant
from parallel_ad.arrays import DType, Shape
from parallel_ad.core.tensor import Parameter, Tensor, Value
from parallel_ad.transforms.scan import scan

#: Values by the number of their instruction.
Values = dict[int, Value]


@dataclass(frozen=True)
class Execution:
    """One call of a network."""

    file: str
    plan: NetworkPlan
    #: The inputs and the weights.
    named: Mapping[str, Value | list[Parameter]]
    taps: Mapping[str, Tensor]
    settings: Settings
    dtype: DType
    batch: Shape

    def results(self) -> dict[str, Tensor]:
        plan, values = self.plan, Values()
        self._run(range(plan.repeat.start if plan.repeat else len(plan.instructions)), values)
        slots = self._slots(values, range(plan.repeat.step if plan.repeat else plan.steps))
        later = self._scan(plan.repeat, values) if plan.repeat else {}
        results = {}
        for slot, joined in slots.items():
            if slot in later:
                joined = np.concatenate([joined, later[slot].reshape(-1, *joined.shape[1:])])
            joined = joined if isinstance(joined, Tensor) else Tensor(joined)
            axes, shape = plan.result_shape(slot)
            results[slot] = joined if len(axes) == 1 else joined.reshape(axes + self.batch + shape)
        return results

    def _scan(self, repeat: Repeat, before: Values) -> dict[str, Value]:
        instructions, length = self.plan.instructions, self.plan.steps - repeat.step
        body = range(repeat.start, len(instructions))
        first = {k: self._batched(before, instructions[k].inputs[0]) for k in repeat.carried}
        inputs = {
            k: self.named[read.name][read.position[0] : read.position[0] + length]
            for k in body
            if isinstance(read := instructions[k].action, Read) and read.moving
        }

        def step(earlier: Values, read: Values) -> tuple[Values, dict[str, Value]]:
            values = before | earlier | read
            self._run(body, values)
            carried = {k: self._batched(values, source) for k, source in repeat.carried.items()}
            return carried, self._slots(values, range(repeat.step, repeat.step + 1))

        results: dict[str, Value] = scan(step, first, inputs, length)[1]
        return results

    def _batched(self, values: Values, number: int) -> Value:
        """The value with the caller's batch axis, even if no batched input has reached it yet."""
        value, shape = values[number], self.batch + (self.plan.instructions[number].shape or ())
        return value if value.shape == shape else np.broadcast_to(value, shape)

    def _slots(self, values: Values, steps: range) -> dict[str, Value]:
        return {
            slot: np.stack([self._batched(values, k) for at, k in filled.items() if at[0] in steps])
            for slot, filled in self.plan.results.items()
        }

    def _run(self, numbers: range, values: Values) -> None:
        """Run these instructions, except those whose values are given."""
        for number in numbers:
            if number not in values:
                values[number] = self._value(self.plan.instructions[number], values)
            for finished in self.plan.releases[number]:
                del values[finished]

    def _value(self, instruction: NetworkInstruction, values: Values) -> Value:
        action, inputs = instruction.action, [values[k] for k in instruction.inputs]
        if isinstance(action, Site):
            return self._apply(action, instruction.shape, inputs)
        if isinstance(action, Read):
            value, position = self.named[action.name], action.position
            if isinstance(value, list):
                value, position = value[position[0]], position[1:]
            return value[position] if position else value
        if isinstance(action, Constant):
            return action.value(self.dtype)  # type: ignore[return-value]  # A scalar is a float.
        if isinstance(action, GradientTap) and action.slot in self.taps:
            tap = self.taps[action.slot][action.position]
            return inputs[0] + tap.astype(self.dtype, copy=False)
        if isinstance(action, GradientTap | Earlier):
            return inputs[0]
        return np.stack(in_one_batch(inputs), axis=-3)

    def _apply(self, site: Site, shape: Shape | None, inputs: list[Value]) -> Value:
        kind = site.entry.kind
        assert kind is not None and shape is not None
        try:
            value = kind(inputs, self.settings)
        except ValueError as error:
            raise ArchitectureError(f"{self._place(site)}: {error}") from error
        except Exception as error:
            error.add_note(f"Raised by {self._place(site)}.")
            raise
        if kind.since is None:
            pairs = zip(inputs, kind.signature.ranks, strict=True)
            expected = max(np.shape(x)[:-rank] for x, rank in pairs)
            expected += shape[-len(kind.signature.output) :]
            if np.shape(value) != expected:
                raise ArchitectureError(
                    f"{self._place(site)}: {site.entry.type} gave shape {np.shape(value)}, but "
                    f"was registered as {kind.signature.text}, which means {expected}."
                )
        return value

    def _place(self, site: Site) -> str:
        repeated = self.plan.repeat is not None and site.at[0] == self.plan.repeat.step
        return f"{self.file}: {site}{' (or a later step)' * repeated}"
