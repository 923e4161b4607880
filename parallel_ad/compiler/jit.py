"""`jit` itself: each call is replayed if that is sure to be right, and otherwise followed."""

import functools
import types
from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from parallel_ad.compiler.following.follower import Following
from parallel_ad.compiler.following.journal import Journal
from parallel_ad.compiler.following.recordings import Recordings
from parallel_ad.compiler.following.results import eager_results
from parallel_ad.compiler.following.running import follow
from parallel_ad.compiler.history import History
from parallel_ad.compiler.listing import list_graphs, list_plans
from parallel_ad.compiler.replaying.formulas import Abandoned
from parallel_ad.compiler.replaying.rehearsals import rehearse
from parallel_ad.compiler.replaying.replays import ReplayAttempts, Replays
from parallel_ad.compiler.replaying.signatures import CallSignature, signature_of
from parallel_ad.compiler.replaying.variants import Variant
from parallel_ad.core.mode import Mode, current_mode
from parallel_ad.native import extension
from parallel_ad.observation import Observation
from parallel_ad.public_names import global_name
from parallel_ad.runtime.signals import raise_if_signalled
from parallel_ad.state.randomness import in_key_stream
from parallel_ad.transforms.signatures import Transformed

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
_take_shortcut = extension.take_shortcut
# Following costs about this much for each value of a call, and to copy a byte of its constants.
_NS_PER_VALUE, _NS_PER_BYTE, _NS_PER_CALL = 3000.0, 0.2, 30_000.0


class Compiled(Generic[P, R]):
    """What `jit` returns. Any number of threads may call it."""

    def __init__(self, function: Callable[P, R], check: bool, always: bool = False) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function: Callable[..., Any] = function
        self._check, self._always = check, always
        self._recordings = Recordings(function, always)
        self._replays, self._history = Replays(), History()
        self._transformed: dict[object, Compiled[..., Any]] = {}

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Compiled[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> "Compiled[Q, R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A copy starts with no recordings. A decorated function goes by its name, as any other."""
        again = functools.partial(jit, check=self._check, always=self._always)
        return global_name(self) or (again, (self._function,))

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        mode = current_mode()
        try:
            result: R = _take_shortcut(self._replays.newest_first, mode, args, kwargs)
            if result is not NotImplemented:
                return result
        except Exception as error:
            signature = signature_of(args, kwargs)
            variants = self._replays.all_for(signature)
            variant = next((x for x in variants if x.replay_for(signature.arguments)), None)
            if variant is None or not self._starts_again(variant, error):
                raise
            result = self._follow(signature, args, kwargs, None, "raised an error when replayed")
        else:
            result = self._call(mode, args, kwargs)
        return result

    def _call(self, mode: Mode, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if mode.tracer or mode.partition or _must_see_operations(mode.watcher):
            return self._function(*args, **kwargs)
        signature = signature_of(args, kwargs)
        why: object = None
        if self._check or mode.stand_ins:
            why = "is checked" if self._check else "runs in a transform of a Parameter"
            return self._follow(signature, args, kwargs, None, why)
        wide = self._replays.widened(signature)
        for variant in (variants := self._replays.variants_for(signature, wide)):
            if (replay := variant.replay_for(signature.arguments)) is None:
                why = why or variant.why_not(signature.arguments)
                continue
            try:
                variant.hits += 1
                return replay()
            except Exception as error:
                if not self._starts_again(variant, error):
                    raise
            return self._follow(signature, args, kwargs, None, "raised an error when replayed")
        self._count_replays()
        candidate = self._replays.candidate_for(signature, wide, variants)
        why = why or (wide and wide.candidate.obstacle)
        widened = wide.signature if wide and candidate is wide.candidate else None
        return self._follow(signature, args, kwargs, candidate, why, widened)

    def _starts_again(self, variant: Variant, error: Exception) -> bool:
        """Whether to follow a call whose replay raised, since its Python may handle the error."""
        raise_if_signalled(error)
        if not variant.may_start_again(error):
            return False
        variant.hits -= 1
        variant.note_failure()
        return True

    def _count_replays(self) -> None:
        if self._replays.newest_first and (hits := self._replays.take_hits()):
            self._recordings.note_hits(hits)
            self._history.note("replayed", calls=hits)

    def _follow(
        self,
        signature: CallSignature,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        candidate: ReplayAttempts | None,
        why: object,
        widened: CallSignature | None = None,
    ) -> Any:
        recordings, layouts = self._recordings, signature.layouts
        # With a seeded stream of keys, the bits must not depend on what other threads have called.
        must_record = self._always or in_key_stream()
        if is_new := layouts not in recordings.tree.shapes:
            ranks = tuple([(len(shape), dtype) for shape, dtype in layouts])
            if not (must_record or recordings.are_worth_recording(layouts, ranks)):
                self._history.note("eager", "has arguments of shapes that seldom come")
                return eager_results(self._function, args, kwargs)
            recordings.tree.shapes.add(layouts)

        journal = observation = None
        if candidate is not None and candidate.wait > 0:
            candidate.wait -= 1
        elif candidate is not None:
            journal = Journal(signature.tensors())
            if candidate.fingerprint is not None:
                observation = Observation([self._function, *signature.objects()])
        call = Following(recordings, journal, is_new or must_record)
        call.is_checked = self._check
        try:
            result = follow(call, self._function, (args, kwargs), signature.arguments, observation)
            if journal is not None and candidate is not None:
                if call.journal is not None and signature_of(args, kwargs).key != signature.key:
                    journal.obstacle = "changes a container among its arguments"
                self._consider(candidate, (args, kwargs), widened or signature, call, observation)
            return result
        finally:
            if call.new_entries or call.new_plans:
                self._history.note_recording(len(call.new_plans))
                recordings.note_growth(call.new_entries)
                if is_new:
                    recordings.note_new_shapes(ranks, call.new_plans)
            elif not call.has_given_up:
                recordings.note_hits(1)
            why = call.obstacle or (candidate and candidate.obstacle) or why
            self._history.note("eager" if call.has_given_up else "followed", why)
            call.forget()

    def _consider(
        self,
        candidate: ReplayAttempts,
        given: tuple[tuple[Any, ...], dict[str, Any]],
        signature: CallSignature,
        call: Following,
        seen: Observation | None,
    ) -> None:
        """After a call that kept a journal: make a Variant of it, or note why not."""
        journal = call.journal
        if journal is None or journal.obstacle:
            candidate.note_attempt(call.obstacle or (journal and journal.obstacle))
        elif seen is None:
            candidate.fingerprint = journal.fingerprint()
        elif obstacle := seen.obstacle or _obstacle(signature, journal, seen, call.value_count):
            candidate.note_attempt(obstacle)
        elif signature.has_open_floats and not (call.new_entries or call.new_plans):
            try:
                derivation = rehearse(self._function, given, signature, call, seen)
            except Abandoned as abandoned:
                return candidate.note_attempt(str(abandoned))
            candidate.note_attempt(None)
            self._replays.keep(signature.key, Variant(signature, journal, seen, derivation))
        elif signature.has_open_floats or journal.fingerprint() != candidate.fingerprint:
            candidate.note_attempt("does other arithmetic from one call to the next")
        else:
            candidate.note_attempt(None)
            self._replays.keep(signature.key, Variant(signature, journal, seen, None))

    def _run_transformed(
        self,
        transform: Callable[..., Callable[..., Any]],
        options: tuple[object, ...],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """An outermost `transform(self, *options)` as one program, or else NotImplemented."""
        mode = current_mode()
        if mode.tracer or mode.in_transform or mode.partition or mode.watcher is not None:
            return NotImplemented
        if (whole := self._transformed.get(key := (transform, repr(options)))) is None:
            whole = Compiled(transform(self._function, *options), self._check, self._always)
            whole._history = self._history
            whole = self._transformed.setdefault(key, whole)
        return whole(*args, **kwargs)

    def explain(self) -> str:
        """How its calls have run, and what kept any of them from the faster way."""
        self._count_replays()
        for compiled in list(self._transformed.values()):
            compiled._count_replays()
        return self._history.text(getattr(self, "__qualname__", type(self._function).__name__))

    def plan(self, *args: Any, **kwargs: Any) -> str:
        """A call's tasks and instructions. The function runs, without the library's effects."""
        return list_plans(self._rehearse(args, kwargs))

    def graph(self, *args: Any, **kwargs: Any) -> str:
        """The Operations of such a call, as recorded and as optimised."""
        return list_graphs(self._rehearse(args, kwargs))

    def _rehearse(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Journal:
        signature = signature_of(args, kwargs)
        call = Following(self._recordings, journal := Journal(signature.tensors()), True)
        call.rehearsal = True
        follow(call, self._function, (args, kwargs), signature.arguments)
        call.forget()
        return journal


def _obstacle(
    signature: CallSignature, journal: Journal, seen: Observation, values: int
) -> str | None:
    """What keeps a pure function from being replayed."""
    tensors = [signature.arguments[position] for position in signature.tensors().values()]
    if any(map(seen.reached, tensors)):
        return "reaches a Tensor both as an argument and by another way"
    if signature.may_tell_instances_apart(seen):
        return "could tell a dataclass among its arguments from an equal one"
    if journal.has_effects and any(x._node is not None for x in tensors):
        return "has effects, and an argument with a graph"
    if obstacle := seen.interference(x for own in journal.hooks.values() for x in own):
        return str(obstacle)
    if seen.catches and (journal.has_effects or journal.has_draws):
        return "could catch an error, and has effects or draws that a replay cannot take back"
    following = _NS_PER_CALL + _NS_PER_VALUE * values + _NS_PER_BYTE * journal.constant_bytes()
    return "reads more than is worth comparing" if seen.guard_nanoseconds > following else None


def _must_see_operations(watcher: object) -> bool:
    return watcher is not None and not getattr(watcher, "allows_plans", False)


@overload  # A transform converts its arguments, which a Compiled[P, R] would refuse.
def jit(
    function: Transformed[..., R], *, check: bool = ..., always: bool = ...
) -> Compiled[..., R]: ...
@overload
def jit(function: Callable[P, R], *, check: bool = ..., always: bool = ...) -> Compiled[P, R]: ...
@overload
def jit(*, check: bool = ..., always: bool = ...) -> Callable[[Callable[P, R]], Compiled[P, R]]: ...
def jit(
    function: Callable[..., Any] | None = None, *, check: bool = False, always: bool = False
) -> Any:
    """Make a function that does what `function` does, with its arithmetic compiled.

    The function's Python runs at every call, until it has been observed to be pure. `check=True`
    never skips it, and compares each plan with eager mode. Shapes and paths that seldom come run
    eagerly, unless `always=True`.
    """
    if function is None:
        return functools.partial(jit, check=check, always=always)
    if not callable(function):
        raise TypeError(f"jit needs a function, not {type(function).__name__}.")
    return Compiled(function, check, always)
