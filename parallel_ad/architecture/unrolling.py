"""Runs a template's loops without any numbers, to get a plan and every fault of name or shape."""

import math
from collections import Counter, defaultdict

from parallel_ad.architecture.architecture_file import Entry, LayerLoop, Template
from parallel_ad.architecture.faults import ArchitectureError, Fault, Findings
from parallel_ad.architecture.names import Names, UnknownName
from parallel_ad.architecture.network_plan import (
    Coordinates,
    Earlier,
    GradientTap,
    NetworkInstruction,
    NetworkPlan,
    Read,
    Repeat,
    Site,
)
from parallel_ad.architecture.signatures import describe
from parallel_ad.architecture.wiring_file import MAX_SIZE, Constant, Weight, Wiring
from parallel_ad.arrays import Shape
from parallel_ad.nn import softmax


class Unroller:
    """Builds a plan. With blank wiring, unknown names go to `required` instead of being faults."""

    def __init__(
        self, template: Template, wiring: Wiring, steps: int, limit: int, findings: Findings
    ) -> None:
        entries = template.entries.values()
        count = steps * sum(math.prod(wiring.counts[loop] for loop in e.loops) for e in entries)
        if count > limit:
            raise ArchitectureError(
                f"{template.name}: {steps:,} steps unroll to {count:,} operations, over the limit "
                f"of {limit:,}. Use fewer steps or layers, or raise `max_operations`."
            )
        self.template, self.wiring, self.steps, self.findings = template, wiring, steps, findings
        self.names = Names(template, wiring, steps, budget=limit - count)
        self.plan = self.names.plan
        self.required: dict[str, None] = {}
        self._writers = self._slot_writers()

    def run(self) -> NetworkPlan:
        for step in range(self.steps):
            start = len(self.plan.instructions)
            self.names.begin_step()
            self._run(self.template.body, (step,))
            # The first step is unlike the others, since it has none before it.
            if 0 < step < self.steps - 1 and not self.names.gathers_steps:
                self.plan.repeat = self._repeat(step, start)
            if self.plan.repeat:
                break
        if not self.findings.faults and self.wiring.name:
            self._connect_gradient_slots()
        return self.plan

    def _repeat(self, step: int, start: int) -> Repeat | None:
        """This step as the body of a loop, or None if the values it carries change shape."""
        instructions, carried = self.plan.instructions, {}
        for number, each in enumerate(instructions[start:], start):
            if isinstance(earlier := each.action, Earlier):
                carried[number] = self.names.ran[earlier.id, (step, *earlier.position[1:])]
                if instructions[carried[number]].shape != each.shape:
                    return None
        return Repeat(step, start, carried)

    def _slot_writers(self) -> dict[Entry, str]:
        *_, last = entries = self.template.entries.values()
        writers: dict[str, Entry] = {}
        for entry in entries:
            if entry.result_slot in writers:
                self.findings.note(
                    f"{self.template.name}: operation {entry.id!r} overwrites the result slot "
                    f"{entry.result_slot!r}."
                )
            if entry.result_slot:
                writers[entry.result_slot] = entry
        return {entry: slot for slot, entry in writers.items()} or {last: last.id}

    def _run(self, body: list[Entry | LayerLoop], at: Coordinates) -> None:
        for item in body:
            if isinstance(item, Entry):
                self._add(Site(item, at))
            else:
                for index in range(self.wiring.counts[item.name]):
                    self._run(item.body, (*at, index))

    def _add(self, site: Site) -> None:
        entry, names = site.entry, self.names
        inputs = tuple(self._input(site, name) for name in entry.inputs)
        shape = self._shape(site, [self.plan.instructions[value] for value in inputs])
        value = names.ran[entry.id, site.at] = self.plan.add(site, inputs, shape)
        if entry.result_slot:
            names.slots[entry.result_slot] = value
        if (slot := self._writers.get(entry)) is not None:
            filled = self.plan.results.setdefault(slot, {})
            filled[site.at] = value
            first = self.plan.instructions[next(iter(filled.values()))].shape
            if shape and first and shape != first:
                self._fault(
                    site,
                    f"the slot {slot!r} cannot stack {describe(first)} and {describe(shape)}.",
                    "slot",
                )

    def _input(self, site: Site, name: str) -> int:
        if (site.entry, "input", name) not in self.findings.faults:
            try:
                return self.names.lookup(name, site)
            except Fault as fault:
                if isinstance(fault, UnknownName) and not self.wiring.name:
                    self.required[name] = None
                else:
                    self._fault(site, str(fault), "input", name)
        return self.plan.add(None, (), None)

    def _shape(self, site: Site, inputs: list[NetworkInstruction]) -> Shape | None:
        shapes = [x.shape for x in inputs if x.shape is not None]
        if (kind := site.entry.kind) is None or len(shapes) < len(inputs):
            return None
        constants = [x.action.scalar if isinstance(x.action, Constant) else None for x in inputs]
        signature = kind.signature_under(self.wiring.settings)
        try:
            shape = signature.result(shapes, constants, kind.batch)
        except Fault as fault:
            pairs = zip(site.entry.inputs, shapes, strict=True)
            given = ", ".join(f"{name!r} is {describe(shape)}" for name, shape in pairs)
            takes = f"{site.entry.type} is {signature.text}"
            self._fault(site, f"shape mismatch: {given}. {takes}, and {fault}.", "shape")
            return None
        if math.prod(shape) > MAX_SIZE:
            cause = f"a result of {describe(shape)} is over the limit of {MAX_SIZE:,} numbers."
            self._fault(site, cause, "shape")
            return None
        self.plan.has_batch |= len(shape) > len(signature.output)
        if kind.function is softmax and shape[-1] == 1 < shape[-2]:
            self.findings.note(
                f"{self.template.name}: operation {site.entry.id!r}: Softmax works on each row, so "
                "for a column it gives only ones, and no gradient. Transpose its input."
            )
        return shape

    def _fault(self, site: Site, cause: str, *key: str) -> None:
        self.findings.fault(f"{self.template.name}: {site}: {cause}", (site.entry, *key))

    def _connect_gradient_slots(self) -> None:
        """A slot that gets all of one weight's gradient is its `.grad`. Any other gets a tap."""
        old = self.plan.instructions
        uses: dict[str, list[tuple[int, int]]] = defaultdict(list)
        reads = Counter(self._weight(old[value]) for each in old for value in each.inputs)
        for number, each in enumerate(old):
            if isinstance(each.action, Site):
                for k, slot in enumerate(each.action.entry.gradient_slots):
                    if slot is not None:
                        uses[slot].append((number, k))
        taps: dict[int, dict[int, GradientTap]] = defaultdict(dict)
        for slot, places in uses.items():
            weight, *others = {self._weight(old[old[number].inputs[k]]) for number, k in places}
            if weight is not None and not others and reads[weight] == len(places):
                self.plan.gradients[slot] = weight
            else:
                self._tap(slot, places, taps)
        if taps:
            self._insert(taps)

    def _weight(self, instruction: NetworkInstruction) -> str | None:
        read = instruction.action
        if isinstance(read, Read) and isinstance(self.wiring.names[read.name], Weight):
            return read.name
        return None

    def _tap(
        self, slot: str, places: list[tuple[int, int]], taps: dict[int, dict[int, GradientTap]]
    ) -> None:
        for number, k in places:
            reader = self.plan.instructions[number]
            source = self.plan.instructions[reader.inputs[k]]
            site = reader.action
            assert isinstance(site, Site)
            if isinstance(read := source.action, Read) and self._weight(source):
                position, copies = read.position, self.wiring.weights[read.name].copies
            else:
                position = site.at[1:]
                copies = tuple(self.wiring.counts[loop] for loop in site.entry.loops)
            if not source.shape:  # A scalar has no gradient, as in PRAD.
                continue
            shape = copies + source.shape
            if (first := self.plan.gradients.setdefault(slot, shape)) != shape:
                assert not isinstance(first, str)
                sizes = f"{describe(first)} and {describe(shape)}"
                self._fault(site, f"the slot {slot!r} cannot add up {sizes}.", "gradient", slot)
            taps[number][k] = GradientTap(slot, position)

    def _insert(self, taps: dict[int, dict[int, GradientTap]]) -> None:
        old, self.plan.instructions = self.plan.instructions, []
        moved: list[int] = []
        for number, each in enumerate(old):
            inputs = [moved[value] for value in each.inputs]
            for k, tap in taps.get(number, {}).items():
                shape = old[each.inputs[k]].shape
                inputs[k] = self.plan.add(tap, (inputs[k],), shape)
            moved.append(self.plan.add(each.action, tuple(inputs), each.shape))
        for filled in self.plan.results.values():
            filled.update({at: moved[value] for at, value in filled.items()})
        if self.plan.repeat:
            step, start, carried = self.plan.repeat
            carried = {moved[earlier]: moved[value] for earlier, value in carried.items()}
            self.plan.repeat = Repeat(step, moved[start - 1] + 1, carried)
