"""A Program, and the state of Python in which it does what its function would."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from parallel_ad.compiler.following.journal import Journal
from parallel_ad.compiler.programs.native_replay import native_replay
from parallel_ad.compiler.programs.program import Program
from parallel_ad.compiler.replaying.formulas import Derivation
from parallel_ad.compiler.replaying.shortcuts import shortcut_for
from parallel_ad.compiler.replaying.signatures import CallSignature
from parallel_ad.core.error_state import raises_on_errors
from parallel_ad.core.tensor import wrap
from parallel_ad.errors import ShapeError
from parallel_ad.observation import Guards, Observation

_MOST_FAILURES = 2


class _Conditions:
    """What a Program needs of the library's own state, and of the arguments."""

    def __init__(
        self, journal: Journal, program: Program, signature: CallSignature, seen: Observation
    ) -> None:
        segments, given = program.segments, signature.tensors()
        layouts = (
            *seen.layouts,
            *((x, slot.shape, slot.dtype) for s in segments for slot, x in s.tensors),
            *((x.table, x.table_shape, x.rows.dtype) for s in segments for x in s.lookups),
        )
        self.layouts = tuple({(id(x[0]), *x[1:]): x for x in layouts}.values())
        own = {signature.arguments[position]._node for position in given.values()}
        leaves = [(leaf, flag) for leaf, flag in journal.leaves.items() if leaf not in own]
        self.frozen = tuple([(wrap(np.empty(0), leaf), flag) for leaf, flag in leaves])
        packed = [x.plan.stays_packed for x in segments if x.plan and x.plan.stays_packed]
        self.readings: tuple[tuple[Callable[[], object], object], ...] = (
            (raises_on_errors, False),
            *journal.guards,
            *((guard, True) for guard in packed),
            *((partial(getattr, leaf, "hooks"), own) for leaf, own in journal.hooks.items()),
        )
        same = [(given[id(x)], k) for k, x in enumerate(signature.arguments) if id(x) in given]
        self.twins = [*journal.twins, *((a, b) for a, b in same if a != b)]
        replaceable = {id(signature.arguments[k]): k for k in signature.replaceable()}
        #: The positions of arguments that must be different objects.
        self.distinct = tuple(replaceable.values()) if seen.tests_identity else ()

    def first_change(self, arguments: Sequence[Any]) -> str | None:
        if not all(x.shape == shape and x.dtype == dtype for x, shape, dtype in self.layouts):
            return "a Parameter's shape or dtype"
        if any(x._node.frozen != flag for x, flag in self.frozen):  # type: ignore[union-attr]
            return "a Parameter's `requires_grad`"
        if not all(read() == value for read, value in self.readings):
            return "an optimizer's setting, a gradient hook or NumPy's error state"
        is_distinct = len({id(arguments[k]) for k in self.distinct}) == len(self.distinct)
        if not (is_distinct and all(arguments[a] is arguments[b] for a, b in self.twins)):
            return "which of its arguments are one array"
        return None


class Variant:
    def __init__(
        self,
        signature: CallSignature,
        journal: Journal,
        observation: Observation,
        derivation: Derivation | None,
    ) -> None:
        self._derivation = derivation
        expire = partial(_expire, weakref.ref(self))
        program = journal.program()
        program.native = native_replay(program)
        conditions = _Conditions(journal, program, signature, observation)
        guards = observation.guards(expire)
        self._held: tuple[Program, _Conditions, Guards] | None = program, conditions, guards
        self._changes_nothing = not (journal.has_effects or journal.has_draws)
        self._objects = [_watched(x, expire) for x in signature.objects()]
        #: The calls that it has served in Python, and those in a row that it could not serve.
        self.hits = self.misses = self._failures = 0
        native = conditions.layouts, conditions.frozen, conditions.readings
        pairs = tuple(conditions.twins), conditions.distinct
        #: What native/python/shortcut.c needs to serve a call, if it can.
        self.shortcut = shortcut_for(
            signature, guards.native, (*native, *pairs), derivation, program
        )

    @property
    def is_retired(self) -> bool:
        return self._held is None

    def replay_for(self, arguments: list[Any]) -> Callable[[], Any] | None:
        """None unless it would do what the function does."""
        if (held := self._held) is None:
            return None
        program, conditions, guards = held
        if conditions.first_change(arguments) or not guards.hold():
            return None
        values = self._derivation.extended(arguments) if self._derivation else arguments
        return partial(program.run, values) if values is not None and self._held else None

    def why_not(self, arguments: list[Any]) -> str | None:
        """For a call that it could not serve."""
        if (held := self._held) is None:
            return None
        name = held[2].first_change()
        change = f"`{name}`" if name else held[1].first_change(arguments)
        return change and f"found {change} changed"

    def may_start_again(self, error: Exception) -> bool:
        """Whether the replay that raised this has left no trace, so that the function can run."""
        return self._changes_nothing or isinstance(error, ShapeError)

    def note_failure(self) -> None:
        """A replay that raises is wasted work, so a few of them retire the Variant."""
        self._failures += 1
        if self._failures > _MOST_FAILURES:
            self.retire()

    def take_hits(self) -> int:
        """How many calls it has served since this was last asked."""
        hits, self.hits, shortcut = self.hits, 0, self.shortcut
        return hits + (shortcut.take_hits() if shortcut else 0)

    def retire(self) -> None:
        """Let go of the Program, and so of the models that it keeps alive."""
        self.hits = self.take_hits()
        self.shortcut = self._held = None


def _watched(value: object, expire: Callable[[], None]) -> object:
    """Hold or watch an object whose id is in a key, so that no other object can take that id."""
    return weakref.ref(value, lambda _: expire()) if type(value).__weakrefoffset__ else value


def _expire(variant: "weakref.ref[Variant]") -> None:
    if (alive := variant()) is not None:
        alive.retire()
