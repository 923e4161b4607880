"""An architecture file as a program: operations, and loops over them, for one time step."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from parallel_ad.architecture.documents import Document, Json, conformed
from parallel_ad.architecture.faults import Fault, Findings
from parallel_ad.architecture.registry import OperationType, find

NESTED = "nestedLayers"
# In the order in which they run. A loop has the name of the size that counts it.
_SECTIONS = (
    "startOperations",
    "layers",
    "firstLayers",
    "middleOperations",
    "postFirstOperations",
    "secondLayers",
    "postSecondOperations",
    "thirdLayers",
    "postThirdOperations",
    "fourthLayers",
    "endOperations",
)
STAGES = tuple(section for section in _SECTIONS if not section.endswith("Operations"))


@dataclass(frozen=True, eq=False)
class Entry:
    """One operation of the file. `kind` is None if it cannot run, which has been reported."""

    id: str
    type: str
    kind: OperationType | None
    inputs: tuple[str, ...]
    result_slot: str | None
    gradient_slots: tuple[str | None, ...]
    loops: tuple[str, ...]


@dataclass(frozen=True)
class LayerLoop:
    name: str
    body: list["Entry | LayerLoop"]


@dataclass
class Template:
    name: str
    body: list[Entry | LayerLoop] = field(default_factory=list)
    entries: dict[str, Entry] = field(default_factory=dict)
    inline_wiring: Document | None = None
    #: False if an entry is missing, in which case resolving names would report false faults.
    complete: bool = True
    #: The file's JSON, which a pickle stores. None if this came from a pickle of commit a0170d9.
    content: Json = None

    @property
    def loops(self) -> list[str]:
        return list(dict.fromkeys(name for e in self.entries.values() for name in e.loops))


def bare(name: str) -> str:
    """Brackets are decoration: `Wf[layerIndex]` is `Wf`."""
    return name.partition("[")[0]


def parse_template(
    document: Document, types: Mapping[str, OperationType], findings: Findings
) -> Template:
    earlier = len(findings.faults)
    content = conformed(document, "architecture", findings) or {}
    template = Template(
        document.name, complete=len(findings.faults) == earlier, content=document.content
    )
    if content.get("wiring") is not None:
        template.inline_wiring = Document(f"{document.name} (wiring)", content["wiring"])
    parser = _TemplateParser(template, types, findings)
    for step in _items(content, "timeSteps"):
        if step.get("layers") and any(map(step.get, STAGES[1:])):
            findings.fault(f"{document.name}: a step has `layers` or numbered stages, not both.")
        for section in _SECTIONS:
            if section in STAGES:
                template.body += parser.loop(step, section, (section,))
            else:
                template.body += parser.entries(step, section, ())
    if template.complete and not template.entries:
        findings.fault(f"{document.name}: there are no operations.")
    return template


def _items(holder: Json, key: str) -> list[Json]:
    return [item for item in holder.get(key) or () if item is not None]


@dataclass
class _TemplateParser:
    template: Template
    types: Mapping[str, OperationType]
    findings: Findings

    def loop(self, holder: Json, key: str, loops: tuple[str, ...]) -> list[LayerLoop]:
        body: list[Entry | LayerLoop] = []
        for block in _items(holder, key):
            body += self.entries(block, "startOperations", loops)
            body += self.entries(block, "operations", loops)
            body += self.loop(block, "layers", (*loops, NESTED))
            body += self.entries(block, "endOperations", loops)
            if block.get("operations") and block.get("layers"):
                self.findings.fault(
                    f"{self.template.name}: a block of {loops[0]} has both `operations` and "
                    "`layers`. Move the operations to its startOperations or endOperations."
                )
        return [LayerLoop(loops[-1], body)] if body else []

    def entries(self, holder: Json, key: str, loops: tuple[str, ...]) -> Iterator[Entry]:
        for fields in _items(holder, key):
            if None in (fields["id"], fields["type"], *(fields["inputs"] or ())):
                continue
            entry = self._entry(fields, loops)
            if self.template.entries.setdefault(entry.id, entry) is entry:
                yield entry
            else:
                self.findings.fault(
                    f"{self.template.name}: operation {entry.id!r} in {'.'.join((*loops, key))}: "
                    "duplicate id. An earlier operation has it too; rename one."
                )

    def _entry(self, fields: Json, loops: tuple[str, ...]) -> Entry:
        place = f"{self.template.name}: operation {fields['id']!r}"
        inputs = fields["inputs"] or []
        for name in inputs:
            if any(sign in name.partition("[")[2] for sign in "+-"):
                self.findings.note(
                    f"{place}: {name!r} is the same as {bare(name)!r}, since brackets are "
                    "decoration. An earlier step or layer is read through a binding."
                )
        slots = [bare(slot or "") or None for slot in fields.get("gradientResultTo") or ()]
        # Known files have a null too many before the bias's slot.
        while len(slots) > len(inputs) and None in slots:
            slots.pop(-1 if slots[-1] is None else slots.index(None))
        kind = None
        try:
            kind = find(fields["type"], len(inputs), self.types)
            if len(slots) > len(inputs):
                raise Fault(f"gradientResultTo has {len(slots)} names for {len(inputs)} inputs.")
        except Fault as fault:
            self.findings.fault(f"{place}{''.join(f' in {name}' for name in loops[::-1])}: {fault}")
        return Entry(
            id=bare(fields["id"]),
            type=fields["type"],
            kind=kind,
            inputs=tuple(map(bare, inputs)),
            result_slot=bare(fields.get("setResultTo") or "") or None,
            gradient_slots=(*slots, *[None] * len(inputs))[: len(inputs)],
            loops=loops,
        )
