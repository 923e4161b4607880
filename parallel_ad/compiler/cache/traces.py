"""A compiled function's traces: finding the one for a call, making one, and when to stop trying."""

import sys
import warnings
from collections.abc import Callable, Hashable
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

from parallel_ad.compiler.cache import draws
from parallel_ad.compiler.cache.choices import Ambition, Choice, choose, is_only_thread
from parallel_ad.compiler.cache.collector import without_collector
from parallel_ad.compiler.cache.guards import Change
from parallel_ad.compiler.cache.lifting import Lifted
from parallel_ad.compiler.cache.places import Identity
from parallel_ad.compiler.cache.recurrence import WORTHWHILE_CALLS, Recurrence
from parallel_ad.compiler.cache.signatures import Call, names_of, without_sizes
from parallel_ad.compiler.cache.survey import Survey
from parallel_ad.compiler.cache.variants import Program, Variant, places_lock
from parallel_ad.compiler.cache.writes import Unreplayable
from parallel_ad.compiler.trace import Trace
from parallel_ad.graph.mode import current_mode
from parallel_ad.graph.randomness import in_key_stream
from parallel_ad.threads import sync

MAX_TRACES = 64
#: This many misses in quick succession are "again and again".
PATIENCE = 8
#: For new signatures, this many are enough once their traces hold `_COSTLY_STEPS` Operations.
LEAST_PATIENCE = 3
_COSTLY_STEPS = 400
# Tracing fewer takes only some tens of milliseconds.
_NOTICEABLE_STEPS = 100
_REMEMBERED = 1024
#: The holder of `places_lock` may be a traced function that waits for this very thread.
_LONGEST_WAIT_SECONDS = 30.0


class Found(NamedTuple):
    #: None: run the function eagerly.
    program: Program | None
    arguments: list[Any]
    #: To call once it has run eagerly with no error of its own.
    confirm: Callable[[], None] | None = None


class Traces:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        # Guards changes to _variants, whose oldest entry is first. Never held while tracing, which
        # runs the user's code: threads that meet a new signature together each trace it.
        self._lock = sync.make_lock()
        self._variants: dict[tuple[Hashable, ...], tuple[Variant, ...]] = {}
        #: All of those, the newest first.
        self.newest_first: tuple[Variant, ...] = ()
        # The rest only decides what is worth trying, so a race over it does no harm.
        self._changed: set[Identity] = set()
        self._failed: set[Choice] = set()
        self._states_missed: set[Hashable] = set()
        self._recurrence = Recurrence()
        # Signatures, sizes aside, for which a trace costs far more than it saves in one call.
        self._cheap_eagerly: set[int] = set()
        self._under_way: list[int] = []  # The hash of each signature that a thread is compiling.
        self._hits = self._misses = self._steps_traced = 0
        self._warned = False

    def find(self, call: Call, always: bool) -> Found:
        """With `always`, a new signature is traced however many have come before it."""
        return self._cached(call) or self._missed(call, always)

    def trace_again(self, call: Call, program: Program) -> Trace:
        """A new trace like the program's, whose example values are this call's."""
        with places_lock:
            lifted = Lifted(self._survey(call), program.choice, call)
            return lifted.trace(self._function)

    def _cached(self, call: Call) -> Found | None:
        for variant in self._variants.get(call.key, ()):
            program = variant.program  # First, since the death of an object may spend it.
            if (arguments := variant.arguments_for(call)) is not None and variant.spent is None:
                self._hits += 1
                return Found(program, arguments)
        return None

    def _missed(self, call: Call, always: bool) -> Found:
        def release() -> None:
            if not nested and places_lock._is_owned():  # type: ignore[attr-defined]
                places_lock.release()

        def work() -> Found:
            if not nested and not places_lock.acquire(timeout=_LONGEST_WAIT_SECONDS):
                return Found(None, call.arguments)
            if found := self._cached(call):  # Another thread's stand-ins may have caused the miss.
                return found
            if not self._is_worth_tracing(call, always):
                return Found(None, call.arguments)
            self._under_way.append(hash(call.key))
            try:
                return without_collector(partial(self._compile, call, release))
            finally:
                self._under_way.remove(hash(call.key))

        nested = places_lock._is_owned()  # type: ignore[attr-defined]
        return sync.with_cleanup(work, release)

    def _survey(self, call: Call) -> Survey:
        others = set(range(len(call.arguments))).difference(call.traced)
        names = names_of(self._function, call) if others else []
        return Survey(self._function, [(names[k], call.arguments[k]) for k in sorted(others)])

    def _compile(self, call: Call, release_places: Callable[[], None]) -> Found:
        survey = self._survey(call)
        choices = list(dict.fromkeys(choose(survey, self._changed, x) for x in Ambition))
        least = choose(survey, self._changed, Ambition.LEAST)
        choices = [x for x in choices if x not in self._failed and x != least] + [least]
        if choices == [Choice()] and not survey.may_write():
            release_places()
        try:
            lifted, trace = self._first_that_works(survey, choices, call)
        except Unreplayable as obstacle:
            lifted = Lifted(survey, choose(survey, self._changed, Ambition.USUAL), call)
            eager = Variant(None, lifted, call)
            return Found(None, call.arguments, partial(self._settle, call, eager, str(obstacle)))
        variant = Variant(program := Program(trace, lifted), lifted, call)
        if changes := variant.changes():  # By the function's own doing, which no replay repeats.
            variant.spend(changes)
            program.is_reusable = False
        release_places()
        self._steps_traced += (steps := sum(len(piece.graph.steps) for piece in trace.pieces))
        trace.prepare()
        if steps >= _NOTICEABLE_STEPS and trace.saves_little():
            _remember(self._cheap_eagerly, [without_sizes(call.key)])
        variant.make_shortcut(call)
        self._keep(call, variant)
        return Found(program, lifted.arguments)

    def _first_that_works(
        self, survey: Survey, choices: list[Choice], call: Call
    ) -> tuple[Lifted, Trace]:
        if survey.obstacle is not None:
            raise Unreplayable(survey.obstacle)
        for choice in choices:
            lifted = Lifted(survey, choice, call)
            try:
                trace = self._without_unseen_draws(lifted)
            except Unreplayable:
                raise
            except Exception as error:
                if choice is not choices[-1]:
                    continue
                if not (lifted.inputs or lifted.draws):
                    raise
                names = [x.name for x in lifted.inputs] + [
                    x.name for x in survey.generators.values()
                ]
                listed = ", ".join(f"`{name}`" for name in list(dict.fromkeys(names))[:3])
                raise Unreplayable(f"its use of {listed} cannot be replayed ({error})") from None
            _remember(self._failed, choices[: choices.index(choice)])
            return lifted, trace
        raise AssertionError

    def _without_unseen_draws(self, lifted: Lifted) -> Trace:
        before = draws.global_states() if is_only_thread() else None
        trace = lifted.trace(self._function)
        if before is not None and is_only_thread() and draws.global_states() != before:
            draws.restore_global_states(before)
            raise Unreplayable("it draws from `random`, or through a library from `np.random`")
        return trace

    def _settle(self, call: Call, eager: Variant, obstacle: str) -> None:
        self._keep(call, eager)
        self._warn(f"runs eagerly, because {obstacle}. Do that outside the compiled function.")

    def _keep(self, call: Call, variant: Variant) -> None:
        with self._lock:
            others = [x for x in self._variants.pop(call.key, ()) if x.spent is None]
            self._variants[call.key] = (variant, *others)[:MAX_TRACES]
            while sum(map(len, self._variants.values())) > MAX_TRACES:
                del self._variants[next(iter(self._variants))]
            self.newest_first = tuple([x for own in reversed(self._variants.values()) for x in own])

    def _is_worth_tracing(self, call: Call, always: bool) -> bool:
        """Learn from a miss. What is new at every call is better served by eager mode."""
        if variants := self._variants.get(call.key):
            changes, misfits = variants[0].changes(), variants[0].misfits()
            if changes or misfits:
                return self._is_state_worth_tracing(call, changes, misfits)
            if self._count_miss() > PATIENCE:  # One of the trace's own guards has failed.
                self._warn(
                    "traces again and again, because a Parameter's shape or a Module's mode keeps "
                    "changing."
                )
            return True
        # The bits of such work must not depend on what other threads have called.
        if always or in_key_stream() or current_mode().partition is not None:
            return True
        if others := self._under_way.count(hash(call.key)):  # Then the signature is not new.
            return others < self._patience()
        is_cheap = bool(self._cheap_eagerly) and without_sizes(call.key) in self._cheap_eagerly
        # A last short batch is not even counted, so that a resumed run treats it the same.
        if self._take_hits() > 1 and is_cheap:
            return False
        sightings = self._recurrence.sightings(call.key)
        self._misses += sightings == 1
        if self._misses > PATIENCE and not self._warned:
            self._warn(
                f"runs eagerly with arguments that it seldom meets, because {self._novelty(call)} "
                "keeps changing. Each shape, dtype, int, string and object needs its own trace. "
                "Pad arrays to a few shapes, and pass numbers as floats or arrays."
            )
        return sightings == WORTHWHILE_CALLS or (not is_cheap and self._misses <= self._patience())

    def _patience(self) -> int:
        return PATIENCE if self._steps_traced < _COSTLY_STEPS else LEAST_PATIENCE

    def _is_state_worth_tracing(
        self, call: Call, changes: list[Change], misfits: dict[str, Hashable]
    ) -> bool:
        places = [change.place.identity for change in changes]
        may_be_lifted = not self._changed.issuperset(places)
        _remember(self._changed, places)
        state = hash((call.key, *misfits.values(), *(change.token() for change in changes)))
        if state in self._states_missed:
            return True
        _remember(self._states_missed, [state])
        if (misses := self._count_miss()) <= PATIENCE:
            return True
        name = changes[0].name if changes else next(iter(misfits))
        self._warn(
            f"traces again and again, because `{name}` keeps changing. It runs eagerly whenever it "
            "meets a new value. Pass what changes as an array or float argument."
        )
        return may_be_lifted and misses <= 2 * PATIENCE

    def _count_miss(self) -> int:
        """How many have now come in quick succession."""
        self._take_hits()
        self._misses += 1
        return self._misses

    def _take_hits(self) -> int:
        """The replays since the last miss. Enough of them end a succession of misses."""
        hits, self._hits = self._hits + sum(x.take_hits() for x in self.newest_first), 0
        if hits >= WORTHWHILE_CALLS:
            self._misses = self._steps_traced = 0
        return hits

    def _novelty(self, call: Call) -> str:
        with self._lock:
            latest = next(reversed(self._variants), call.key)
        if latest[0] != call.key[0]:
            return "the nesting of its arguments"
        names = zip(names_of(self._function, call), latest[2:], call.key[2:], strict=True)
        return next((f"the argument `{x}`" for x, old, new in names if old != new), "an argument")

    def _warn(self, text: str) -> None:
        with self._lock:
            warned, self._warned = self._warned, True
        if not warned:
            name = getattr(self._function, "__qualname__", type(self._function).__name__)
            warnings.warn(f"jit: {name} {text}", RuntimeWarning, stacklevel=_callers_level())


def _callers_level() -> int:
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("parallel_ad."):
        frame, level = frame.f_back, level + 1
    return level


def _remember(known: set[Any], news: list[Any]) -> None:
    if len(known) > _REMEMBERED:
        known.clear()
    known.update(news)
