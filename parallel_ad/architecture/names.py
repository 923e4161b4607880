"""Finds what an input's name means, at one place in the unrolled network."""

import itertools
from collections.abc import Hashable, Sequence

from parallel_ad.architecture.architecture_file import NESTED, Entry, Template
from parallel_ad.architecture.documents import MAX_NESTING
from parallel_ad.architecture.faults import ArchitectureError, Fault
from parallel_ad.architecture.network_plan import (
    Coordinates,
    Earlier,
    NetworkPlan,
    Read,
    Site,
)
from parallel_ad.architecture.signatures import describe
from parallel_ad.architecture.wiring_file import (
    AXES,
    Constant,
    Input,
    Reference,
    Source,
    StackOf,
    Weight,
    Wiring,
)
from parallel_ad.arrays import Shape
from parallel_ad.suggestions import suggestion


class UnknownName(Fault):
    """Nothing has this name here, so only wiring could supply it."""


class Names:
    """Resolves names to the numbers of the plan's instructions, adding instructions as needed."""

    def __init__(self, template: Template, wiring: Wiring, steps: int, budget: int) -> None:
        self.template, self.wiring, self.steps = template, wiring, steps
        self.plan = NetworkPlan(steps)
        self.ran: dict[tuple[str, Coordinates], int] = {}
        #: What each result slot holds, as far as this step has come.
        self.slots: dict[str, int] = {}
        self.used: set[str] = set()
        #: Whether a binding gathers all steps so far, which makes each step unlike the last.
        self.gathers_steps = False
        self._shared: dict[Hashable, int] = {}
        self._shared_in_step: dict[Hashable, int] = {}
        self._budget = budget

    def begin_step(self) -> None:
        self.slots.clear()
        self._shared_in_step.clear()

    def lookup(self, name: str, reader: Site, within: tuple[str, ...] = ()) -> int:
        """`within` lists the bindings being resolved, to detect a cycle."""
        entry, at = self.template.entries.get(name), reader.at
        # As in PRAD, whatever is outside the layer loop counts as layer 0.
        if entry is not None and (entry.loops or at[1:2] in ((), (0,))):
            same_place = (*at, 0)[: 1 + len(entry.loops)]
            visible = NESTED not in entry.loops or len(at) == len(AXES)
            if visible and (name, same_place) in self.ran:
                return self.ran[name, same_place]
        if name in self.wiring.names and name not in within:
            self.used.add(name)
            if len(within) >= MAX_NESTING:
                raise Fault(f"bindings lead to other bindings more than {MAX_NESTING} deep.")
            meaning = self.wiring.names[name]
            if isinstance(meaning, Input | Weight):
                return self._select(name, meaning, (None,) * len(AXES), reader)[0]
            return self._follow(meaning, reader, (*within, name))
        if (name, at[:1]) in self.ran:
            return self.ran[name, at[:1]]
        if name in self.slots:
            return self.slots[name]
        raise self._not_found(name, reader, within)

    def _not_found(self, name: str, reader: Site, within: tuple[str, ...]) -> Fault:
        if name in within:
            return Fault(f"the binding {name!r} leads back to itself.")
        if (entry := self.template.entries.get(name)) is None:
            known = [*self.template.entries.keys() - {reader.entry.id}, *self.wiring.names]
            hint = suggestion(name, known) if self.wiring.name else ""
            via = f" in the binding {within[-1]!r}" if within else ""
            return UnknownName(f"unknown name {name!r}{via}.{hint}")
        if (name, (reader.at[0], *[0] * len(entry.loops))) in self.ran and (
            entry.loops != reader.entry.loops[: len(entry.loops)]
        ):
            return UnknownName(f"{name!r} is in another loop; say which run of it in a binding.")
        return Fault(
            f"{name!r} is used before it is defined. Move it up, or bind a name to its "
            "previous step or layer."
        )

    def _follow(self, source: Source, reader: Site, within: tuple[str, ...]) -> int:
        self._spend(len(within) > 1)
        if isinstance(source, str):
            return self.lookup(source, reader, within)
        if isinstance(source, Constant):
            return self._once(source, source.shape)
        if isinstance(source, StackOf):
            return self._stack([self._follow(item, reader, within) for item in source.items])
        values = self._select(source.name, self._target(source), source.indices, reader)
        if values:
            return self._stack(values) if "all" in source.indices else values[0]
        if source.otherwise is None:
            raise Fault(
                f"the binding {within[-1]!r} finds no earlier {source.name!r}. "
                "Give it an `otherwise`."
            )
        return self._follow(source.otherwise, reader, within)

    def _target(self, reference: Reference) -> Entry | Input | Weight:
        name, entries = reference.name, self.template.entries
        if isinstance(target := entries.get(name) or self.wiring.names.get(name), Entry):
            return target
        if isinstance(target, Input | Weight):
            self.used.add(name)
            return target
        known = [*entries, *self.wiring.inputs, *self.wiring.weights]
        raise Fault(
            f"`from` needs an operation, input or weight, and {name!r} is none."
            + suggestion(name, known)
        )

    def _axes(self, target: Entry | Input | Weight) -> dict[str, int]:
        if isinstance(target, Weight):
            return dict(zip(AXES[1:], target.copies, strict=False))
        if isinstance(target, Input):
            return {"step": self.steps} if target.per_step else {}
        counts = [self.steps, *(self.wiring.counts[loop] for loop in target.loops)]
        return dict(zip(AXES, counts, strict=False))

    def _select(
        self,
        name: str,
        target: Entry | Input | Weight,
        indices: Sequence[str | int | None],
        reader: Site,
    ) -> list[int]:
        """The values at these indices: none for the step or layer before the first."""
        axes, ranges = self._axes(target), []
        for axis, index, here in itertools.zip_longest(AXES, indices, reader.at):
            if axis in axes:
                ranges.append(_positions(name, axis, index, here, axes[axis]))
            elif index is not None:
                raise Fault(f"{name!r} has no {axis} index; leave `{axis}` out of its binding.")
        self.gathers_steps |= indices[0] == "all"
        moving = "step" in axes and indices[0] in (None, "current", "previous")
        values = []
        for position in itertools.product(*ranges):
            self._spend("all" in indices)
            if not isinstance(target, Entry):
                shape = target.shape if isinstance(target, Input) else target.shape_at(position)
                values.append(self._once(Read(name, position, moving), shape))
            elif (name, position) in self.ran:
                value = self.ran[name, position]
                if indices[0] == "previous":
                    ran = self.plan.instructions[value]
                    value = self._once(Earlier(name, position), ran.shape, (value,))
                values.append(value)
            elif "all" not in indices:
                raise Fault(f"{Site(target, position)} is used before it is defined.")
        return values

    def _once(
        self, action: Read | Earlier | Constant, shape: Shape | None, inputs: tuple[int, ...] = ()
    ) -> int:
        # What differs from step to step is not shared between steps, so that one can be a loop.
        changes = isinstance(action, Earlier) or (isinstance(action, Read) and action.moving)
        shared = self._shared_in_step if changes else self._shared
        if action not in shared:
            shared[action] = self.plan.add(action, inputs, shape)
        return shared[action]

    def _stack(self, values: list[int]) -> int:
        self._spend(len(values))
        shapes = [self.plan.instructions[value].shape for value in values]
        known = list(dict.fromkeys(shape for shape in shapes if shape is not None))
        if len(known) > 1 or not all(2 <= len(shape) <= 3 for shape in known):
            found = " and ".join(map(describe, known[:2]))
            raise Fault(f"a stack needs matrices of one shape, not {found}.")
        shape = None if None in shapes else (*known[0][:-2], len(values), *known[0][-2:])
        self.plan.has_batch |= len(shape or ()) > 3
        return self.plan.add(None, tuple(values), shape)

    def _spend(self, work: int) -> None:
        self._budget -= work
        if self._budget < 0:
            raise ArchitectureError(
                f"{self.template.name}: its stacks and bindings take the network over the limit "
                "on unrolled operations. Use fewer steps or layers, or raise `max_operations`."
            )


def _positions(
    name: str, axis: str, index: str | int | None, here: int | None, count: int
) -> range:
    if index == "all":
        return range(here + 1 if axis == "step" and here is not None else count)
    if isinstance(index, int):
        position = index
    elif index in ("first", "last"):
        position = 0 if index == "first" else count - 1
    elif here is None:
        raise Fault(
            f"{name!r} has a {axis} index, but is read outside that loop. Say which in a "
            f'binding, such as {{"from": "{name}", "{axis}": "last"}}.'
        )
    else:
        position = here - (index == "previous")
    if position >= count:
        raise Fault(f"{name!r} has no {axis} {position}; the last is {count - 1}.")
    return range(max(position, 0), position + 1)
