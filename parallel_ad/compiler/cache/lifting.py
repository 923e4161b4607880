"""Makes a function pure: what it keeps in places becomes arguments, and what it writes, results.

While it is traced, stand-ins lie in the lifted places. Afterwards each place holds what it held
before, and every replay ends by making the writes.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from parallel_ad.compiler.cache import draws, writes
from parallel_ad.compiler.cache.choices import Choice, Input, gather, is_array, leaves_of
from parallel_ad.compiler.cache.frames import numbers_of
from parallel_ad.compiler.cache.guards import Expire, Guards, contents_of
from parallel_ad.compiler.cache.places import PLAIN
from parallel_ad.compiler.cache.signatures import Call
from parallel_ad.compiler.cache.survey import Container, Finding, Survey
from parallel_ad.compiler.cache.writes import Unreplayable, holds_traced
from parallel_ad.compiler.trace import Trace
from parallel_ad.graph import trees
from parallel_ad.graph.mode import current_mode, restoring_mode
from parallel_ad.graph.tensor import Tensor, constant
from parallel_ad.threads import sync


class _Placed(NamedTuple):
    """What lies in a lifted place during the trace."""

    value: Any
    leaves: list[Any]
    structure: trees.Structure


class _Writable(NamedTuple):
    name: str
    original: Any
    stand_in: Tensor
    #: A change in place gives the stand-in another.
    slot: object
    store: writes.Store


class Lifted:
    """One attempt to trace a call, with one choice of places to lift."""

    def __init__(self, survey: Survey, choice: Choice, call: Call) -> None:
        self._survey, self._call, self.choice = survey, call, choice
        findings = survey.findings.items()
        self._inputs = [finding for identity, finding in findings if identity in choice.inputs]
        self._live = [finding for identity, finding in findings if identity in choice.live]
        self.inputs = [Input(x.place, x.name, x.written) for x in self._inputs]
        self.arguments = list(call.arguments)
        traced, self.keys = gather(self.inputs, self.arguments)
        self._traced = [*call.traced, *traced]
        self.draws = draws.Draws() if survey.generators else None
        self.writes = writes.Writes()
        self._compared = [
            (array.value, array.name, contents_of(array.value))
            for array in survey.arrays.values()
            if not all(
                x and (self._is_input(x) or x.place.identity in choice.live) for x in array.holders
            )
        ]
        self._placed: dict[Finding, _Placed] = {}
        self._writable: list[_Writable] = []
        self._assigned: set[Finding] = set()
        self._finished = False

    def trace(self, function: Callable[..., Any]) -> Trace:
        def flat_function(stand_ins: list[Any]) -> Any:
            tracer: Any = current_mode().tracer
            for frame in self._survey.frames.values():
                tracer.guard(partial(numbers_of, frame))
            return sync.with_cleanup(partial(self._run, function, list(stand_ins)), self._restore)

        traced = partial(Trace, flat_function, self.arguments, self._traced)
        if self.draws is None:
            return restoring_mode(traced)
        return sync.with_cleanup(
            partial(self.draws.during, self.arguments, traced), self.draws.close
        )

    def guards(self, expire: Expire) -> Guards:
        """On all that was read and not lifted, as it was before the function ran."""
        logs = {key for key, x in self._survey.containers.items() if self._is_log(x)}
        places = [
            (x.place, x.name, x.value)
            for x in self._survey.findings.values()
            if not self._is_input(x) and id(x.place.holder) not in logs
            # An assignment of what the place held already would have gone unseen.
            if x.read or (x.written and x not in self._assigned and isinstance(x.value, PLAIN))
        ]
        containers = [
            (x.value, x.name, len(x.before) if isinstance(x.value, list) else tuple(x.before))
            for key, x in self._survey.containers.items()
            if x.read and key not in self.choice.copied and key not in logs
        ]
        return Guards(places, containers + self._compared, expire)

    def _is_input(self, finding: Finding) -> bool:
        identity = finding.place.identity
        return identity in self.choice.inputs or identity[0] in self.choice.copied

    def _is_log(self, container: Container) -> bool:
        """Whether it was only passed on, to something that added to it."""
        passed_on = self._survey.has_loggers and not (container.written or container.owned)
        return passed_on and container.has_changed()

    def _run(self, function: Callable[..., Any], stand_ins: list[Any]) -> Any:
        for position, value in enumerate(self.arguments):
            if self.draws and draws.is_random(value):
                stand_ins[position] = self.draws.stand_in(value, position)
        self._place_stand_ins(stand_ins)
        args, kwargs = trees.unflatten(self._call.structure, stand_ins)
        result = function(*args, **kwargs)
        written = self._note_writes()
        self._finished = True
        return (result, written) if self.writes else result

    def _place_stand_ins(self, stand_ins: list[Any]) -> None:
        positions = iter(range(len(self._call.arguments), len(stand_ins)))
        for finding in self._inputs:
            leaves, structure = leaves_of(finding.value, finding.written)
            for k, (leaf, position) in enumerate(zip(leaves, positions, strict=False)):
                leaves[k] = stand_ins[position]
                if is_array(leaf):  # An argument itself refuses writes.
                    leaves[k] = leaves[k].copy()
                    self._watch(finding, leaf, leaves[k], writes.overwriting_argument(position))
            self._place(finding, leaves, structure)
        for finding in self._live:
            leaves, structure = leaves_of(finding.value, False)
            for k, leaf in enumerate(leaves):
                if type(leaf) is np.ndarray and is_array(leaf):
                    leaves[k] = constant(leaf)
                    self._watch(finding, leaf, leaves[k], writes.overwriting(leaf))
            self._place(finding, leaves, structure)

    def _watch(self, finding: Finding, array: Any, stand_in: Tensor, store: writes.Store) -> None:
        self._writable.append(_Writable(finding.name, array, stand_in, stand_in._slot, store))

    def _place(self, finding: Finding, leaves: list[Any], structure: trees.Structure) -> None:
        self._placed[finding] = _Placed(trees.unflatten(structure, leaves), leaves, structure)
        finding.place.set(self._placed[finding].value)

    def _note_writes(self) -> list[Any]:
        results: list[Any] = []
        for name, original, stand_in, slot, store in self._writable:
            if stand_in._slot is not slot:
                self._refuse_shared(name, original)
                self.writes.add(name, store, stand_in, None, results)
        for container in self._survey.containers.values():
            if added := self._appended(container):
                self.writes.add(
                    container.name, writes.extending(container.value), added, None, results
                )
        for finding in self._survey.findings.values():
            if self._is_assigned(finding):
                self._assigned.add(finding)
                now = finding.place.get()
                self.writes.add(
                    finding.name, writes.assigning(finding), now, finding.value, results
                )
        return results

    def _refuse_shared(self, name: str, array: Any) -> None:
        others = [x.value for x in self._survey.arrays.values() for _ in x.holders]
        others += (x for x in self._call.arguments if type(x) is np.ndarray)
        if type(array) is np.ndarray and sum(np.may_share_memory(x, array) for x in others) > 1:
            raise Unreplayable(f"it changes `{name}` in place, which has another name too")

    def _is_assigned(self, finding: Finding) -> bool:
        """Any other change is left as it is, and fails the guards."""
        now = finding.place.get()
        if (placed := self._placed.get(finding)) is None:
            return now is not finding.value and (finding.written or holds_traced([now]))
        if now is not placed.value:
            return True
        leaves, structure = leaves_of(now, finding.written)
        return structure != placed.structure or any(map(operator.is_not, leaves, placed.leaves))

    def _appended(self, container: Container) -> list[Any]:
        """What a Module's list gained, if the function does not read it."""
        value, before = container.value, container.before
        if not (container.read or container.owned):
            return []
        if type(value) is list and not container.read:
            return value[len(before) :]
        container.read = True
        if isinstance(value, dict):
            known = self._survey.findings
            added = [value[key] for key in value.keys() - before if (id(value), key) not in known]
        else:
            added = list(value)[len(before) if isinstance(value, list) else 0 :]
        if holds_traced(added) and not self._is_log(container):
            raise Unreplayable(f"it adds arrays to `{container.name}`, which it may also read")
        return []

    def _restore(self) -> None:
        for container in self._survey.containers.values():
            if type(container.value) is list and container.owned and not container.read:
                del container.value[len(container.before) :]
            elif not self._finished and container.read and container.has_changed():
                members = (
                    container.value.values()
                    if isinstance(container.value, dict)
                    else container.value
                )
                if container.written or holds_traced(members):
                    container.restore()
        for finding in self._survey.findings.values():
            if finding in self._placed or self._is_assigned(finding):
                finding.place.set(finding.value)
