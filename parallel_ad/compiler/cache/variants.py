"""One way to serve a signature: a trace or eager mode, and the state in which it is right."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from parallel_ad.compiler.cache.choices import gather
from parallel_ad.compiler.cache.guards import Change, Guards, watched
from parallel_ad.compiler.cache.lifting import Lifted
from parallel_ad.compiler.cache.places import Place
from parallel_ad.compiler.cache.shortcuts import shortcut_for
from parallel_ad.compiler.cache.signatures import Call, Identical
from parallel_ad.compiler.trace import Trace
from parallel_ad.kernels.memory import recycling
from parallel_ad.runtime.pool import current_crew
from parallel_ad.threads import sync

#: Held while stand-ins lie in places, and to read or write lifted places, so that no call meets
#: another thread's stand-ins.
places_lock = sync.make_lock()


class Program:
    """A trace, with the draws and the writes that go with it."""

    def __init__(self, trace: Trace, lifted: Lifted) -> None:
        self.trace, self.choice = trace, lifted.choice
        self.is_reusable = True
        self._draws, self._writes = lifted.draws, lifted.writes

    def run(self, arguments: Sequence[Any]) -> Any:
        with recycling():
            return self.around(arguments, partial(self.trace.replay, arguments))

    @property
    def is_only_a_trace(self) -> bool:
        return self._draws is None and not self._writes

    @property
    def is_pure(self) -> bool:
        return not (self._draws or self._writes or self.trace.has_effects)

    def around(self, arguments: Sequence[Any], replay: Callable[[], Any]) -> Any:
        """Call `replay`, which runs the trace in some way, and then make the function's writes."""
        if self._draws is not None:
            replay = partial(self._draws.during, arguments, replay)
        result = current_crew().run(replay)
        if not self._writes:
            return result
        result, written = result
        with places_lock:
            self._writes.make(arguments, written)
        return result


class Variant:
    """`program` is None if the function must run eagerly."""

    def __init__(self, program: Program | None, lifted: Lifted, call: Call) -> None:
        expire = partial(_expire, weakref.ref(self))
        #: Why it can serve no more calls, if that is so.
        self.spent: list[Change] | None = None
        self.program = program
        self._inputs, self._keys = lifted.inputs, lifted.keys
        self._guards: Guards | None = lifted.guards(expire)
        #: What native/shortcut.c needs to serve a call, if it can.
        self.shortcut: Any = None
        self._last_hits = 0
        argument = Change("an argument", Place((), "__class__"))
        entries = [*call.key[2:], *(entry for key in self._keys for entry in key[1:])]
        self._known_by_id = [
            watched(value, expire, argument)
            for value, entry in zip(lifted.arguments, entries, strict=True)
            if type(entry) is Identical
        ]

    def arguments_for(self, call: Call) -> list[Any] | None:
        """The program's arguments, or None if it would not give what the function gives."""
        guards, program = self._guards, self.program
        if guards is None or not guards.hold():
            return None
        trace = None if program is None else program.trace
        return _completed(self._inputs, self._keys, trace, call.arguments)

    def make_shortcut(self, call: Call) -> None:
        """Once its trace is compiled."""
        guards, program = self._guards, self.program
        if guards is not None and program is not None and program.is_only_a_trace:
            complete = partial(_completed, self._inputs, self._keys, program.trace)
            self.shortcut = shortcut_for(call, program.trace, guards, complete, bool(self._inputs))
        if self.spent is not None:  # Meanwhile.
            self.shortcut = None

    def changes(self) -> list[Change]:
        if (guards := self._guards) is None:
            return self.spent or []
        return list(guards.changes())

    def misfits(self) -> dict[str, Hashable]:
        """The lifted places whose values have a new shape or type, by name, with their keys."""
        keys = zip(self._inputs, self._keys, gather(self._inputs, [])[1], strict=True)
        return {lifted.name: new for lifted, old, new in keys if old != new}

    def take_hits(self) -> int:
        """How many calls its shortcut has served since this was last asked."""
        hits, self._last_hits, shortcut = self._last_hits, 0, self.shortcut
        return hits + (shortcut.take_hits() if shortcut else 0)

    def spend(self, changes: list[Change]) -> None:
        """Let go of the trace, and so of the models that it keeps alive."""
        self._last_hits = self.take_hits()
        self.spent, self.shortcut, self._guards, self.program = changes, None, None, None


def _completed(
    inputs: Sequence[Any], keys: Sequence[Hashable], trace: Trace | None, arguments: list[Any]
) -> list[Any] | None:
    """The arguments and then the lifted values, if the trace is right for them."""
    if inputs:
        with places_lock:
            if gather(inputs, arguments := list(arguments))[1] != keys:
                return None
    return arguments if trace is None or trace.is_current(arguments) else None


def _expire(variant: "weakref.ref[Variant]", change: Change, _: object) -> None:
    if (alive := variant()) is not None:
        alive.spend([change])
