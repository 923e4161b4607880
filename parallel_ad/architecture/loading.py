"""From files to a Network, or to a report of why not."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from parallel_ad.architecture import registry
from parallel_ad.architecture.architecture_file import Template, parse_template
from parallel_ad.architecture.documents import Origin, read
from parallel_ad.architecture.faults import ArchitectureError, Findings
from parallel_ad.architecture.network import Network
from parallel_ad.architecture.network_plan import NetworkPlan
from parallel_ad.architecture.unrolling import Unroller
from parallel_ad.architecture.wiring_file import (
    Constant,
    Wiring,
    blank_wiring,
    parse_wiring,
    parts_of,
)

MAX_OPERATIONS = 1_000_000
MAX_WEIGHT_BYTES = 2 * 2**30


@dataclass(frozen=True)
class Report:
    """What `check` found. Each fault and note is one line, which names the file and the place."""

    faults: tuple[str, ...]
    notes: tuple[str, ...]
    #: The names that the file leaves to its wiring, in order of first use.
    required_names: tuple[str, ...]
    #: The sizes that count its loops.
    required_sizes: tuple[str, ...]


class Examination:
    """Reads and checks as far as the faults allow. Nothing of a weight's size is allocated."""

    template: Template | None = None
    wiring: Wiring | None = None
    plan: NetworkPlan | None = None

    def __init__(
        self,
        architecture: Origin,
        wiring: Origin | None,
        sizes: Mapping[str, int] | None,
        max_operations: int = MAX_OPERATIONS,
        max_weight_bytes: int = MAX_WEIGHT_BYTES,
    ) -> None:
        self.findings, self.required = Findings(), list[str]()
        self._max_operations, self._max_weight_bytes = max_operations, max_weight_bytes
        try:
            template = parse_template(
                read(architecture, "architecture"), registry.TYPES, self.findings
            )
            self._examine(template, wiring, sizes or {})
        except ArchitectureError as error:
            for line in str(error).split("\n"):
                if line not in self.findings.faults.values():
                    self.findings.faults[line] = line

    def _examine(self, template: Template, wiring: Origin | None, sizes: Mapping[str, int]) -> None:
        self.template = template
        document = template.inline_wiring if wiring is None else read(wiring, "wiring")
        if document is not None:
            self.wiring = parse_wiring(document, sizes, template, self.findings)
        elif sizes:
            self.findings.fault(f"{template.name}: sizes were given, but no wiring.")
        if not template.complete or not template.entries:
            return
        # This run only finds the required names. If there is wiring, its faults are discarded,
        # since a name that is used before its operation may be a binding.
        findings = self.findings if document is None else Findings()
        unwired = Unroller(template, blank_wiring(template), 1, MAX_OPERATIONS, findings)
        unwired.run()
        self.required = list(unwired.required)
        if self.wiring is not None:
            self._unroll(template, self.wiring)

    def _unroll(self, template: Template, wiring: Wiring) -> None:
        parts = [part for source in wiring.names.values() for part in parts_of(source)]
        shapes = [shape for weight in wiring.weights.values() for shape in weight.stored_shapes]
        shapes += [part.shape for part in parts if isinstance(part, Constant)]
        self._check_memory(wiring, shapes)
        unroller = Unroller(
            template, wiring, wiring.first_steps, self._max_operations, self.findings
        )
        self.plan = unroller.run()
        taps = [shape for shape in self.plan.gradients.values() if not isinstance(shape, str)]
        self._check_memory(wiring, shapes + taps)
        for name in wiring.names:
            if name not in unroller.names.used:
                self.findings.note(f"{wiring.name}: {name!r} is never read.")

    def _check_memory(self, wiring: Wiring, shapes: list[tuple[int, ...]]) -> None:
        if (needed := 8 * sum(map(math.prod, shapes))) > self._max_weight_bytes:
            raise ArchitectureError(
                f"{wiring.name}: the weights and constants need {needed:,} bytes, over the limit "
                f"of {self._max_weight_bytes:,}. Use smaller sizes, or raise `max_weight_bytes`."
            )

    def report(self) -> Report:
        return Report(
            faults=tuple(self.findings.faults.values()),
            notes=tuple(self.findings.notes),
            required_names=tuple(self.required),
            required_sizes=tuple(self.template.loops if self.template else ()),
        )

    def network(self) -> Network:
        self.findings.raise_faults()
        assert self.template is not None
        if self.wiring is None or self.plan is None:
            raise ArchitectureError(
                f"{self.template.name} has no wiring. Give wiring that supplies "
                f"{', '.join(self.required)}."
            )
        return Network(self.template, self.wiring, self.plan, self._max_operations)


def load(
    path: Origin,
    wiring: Origin | None = None,
    sizes: Mapping[str, int] | None = None,
    *,
    max_operations: int = MAX_OPERATIONS,
    max_weight_bytes: int = MAX_WEIGHT_BYTES,
) -> Network:
    """The network of an architecture file, with fresh weights.

    `path` and `wiring` are files or dicts. Without `wiring`, the file's own "wiring" is used.
    `sizes` replaces sizes of the wiring. An ArchitectureError names every fault.
    """
    return Examination(path, wiring, sizes, max_operations, max_weight_bytes).network()


def check(
    path: Origin,
    wiring: Origin | None = None,
    sizes: Mapping[str, int] | None = None,
    *,
    max_operations: int = MAX_OPERATIONS,
    max_weight_bytes: int = MAX_WEIGHT_BYTES,
) -> Report:
    """Find the faults that `load` would, or without any wiring, those of the file alone."""
    return Examination(path, wiring, sizes, max_operations, max_weight_bytes).report()
