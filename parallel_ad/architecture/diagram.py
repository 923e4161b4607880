"""A picture of one time step: a box for each loop, and dashed arrows from earlier runs."""

from parallel_ad.architecture.architecture_file import Entry, LayerLoop, Template
from parallel_ad.architecture.network_plan import NetworkPlan, Site
from parallel_ad.architecture.signatures import describe
from parallel_ad.architecture.wiring_file import (
    AXES,
    Constant,
    Input,
    Reference,
    Weight,
    Wiring,
    parts_of,
)
from parallel_ad.drawing import DotGraph


class Diagram(DotGraph):
    """Without wiring, the names that it would supply are plain ovals."""

    def __init__(self, template: Template, wiring: Wiring | None, plan: NetworkPlan | None) -> None:
        super().__init__()
        self.entries = template.entries
        self.names = wiring.names if wiring else {}
        self.counts = wiring.counts if wiring else {}
        self.shapes = {
            each.action.entry: describe(each.shape)
            for each in reversed(plan.instructions if plan else [])
            if isinstance(each.action, Site) and each.shape
        }
        self.slots = {e.result_slot: e for e in self.entries.values() if e.result_slot}
        self._paint(template.body)
        earlier = set()
        for entry in self.entries.values():
            for name in entry.inputs:
                self.edge(self.entries[name] if name in earlier else self._node_for(name), entry)
            earlier.add(entry.id)
        for name, source in sorted(self.names.items()):
            for part in parts_of(source) if name in self else ():
                if isinstance(part, Reference):
                    indices = zip(AXES, part.indices, strict=True)
                    label = ", ".join(f"{axis}: {k}" for axis, k in indices if k is not None)
                    origin = self.entries.get(part.name) or self._node_for(part.name)
                    self.edge(origin, name, label, backwards="previous" in part.indices)
                elif isinstance(part, str):
                    self.edge(self.entries.get(part) or self._node_for(part), name)

    def _paint(self, body: list[Entry | LayerLoop]) -> None:
        for item in body:
            if isinstance(item, LayerLoop):
                count = f" x {self.counts[item.name]}" if self.counts else ""
                with self.box(item.name + count):
                    self._paint(item.body)
            else:
                slot = item.result_slot and f"-> {item.result_slot}"
                lines = [item.id, item.type.removesuffix("Operation"), self.shapes.get(item), slot]
                role = "fault" if item.kind is None else "result" if slot else "operation"
                self.node(item, lines, role)

    def _node_for(self, name: str) -> Entry | str:
        meaning = self.names.get(name)
        if meaning is None and (entry := self.entries.get(name) or self.slots.get(name)):
            return entry
        if isinstance(meaning, Weight):
            self.node(name, [name, ", ".join(map(describe, meaning.stored_shapes))], "weight")
        elif isinstance(meaning, Input | Constant):
            role = "input" if isinstance(meaning, Input) else "other"
            self.node(name, [name, describe(meaning.shape)], role)
        else:
            self.node(name, [name], "other")
        return name
