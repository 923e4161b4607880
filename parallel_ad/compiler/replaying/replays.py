"""A compiled function's Variants, and which of its calls are watched in order to make one.

A call is observed when the one before it with the same signature has left a journal. After each
attempt the next waits twice as long, until replays have shown that attempts pay.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from parallel_ad.compiler.following.recordings import WORTHWHILE_CALLS
from parallel_ad.compiler.replaying.signatures import CallSignature
from parallel_ad.compiler.replaying.variants import Variant
from parallel_ad.runtime import sync

MOST_VARIANTS = 64
_FOR_ONE_SIGNATURE = 8
_REMEMBERED = 1024
# With more signatures than this, most never come back, and a first call keeps no journal.
_FEW_SIGNATURES = 16
_FREE_ATTEMPTS, _LONGEST_WAIT = 3, 4096
_MOST_MISSES = 64


@dataclass(slots=True)
class ReplayAttempts:
    """The attempts to replay one signature. It has no lock: a race only shifts the next attempt."""

    #: How many calls are to pass before the next journal.
    wait: int = 0
    attempts: int = 0
    #: The last call's journal's, if it kept one.
    fingerprint: Hashable = None
    #: What the last attempt ran into.
    obstacle: object = None

    def note_attempt(self, obstacle: object) -> None:
        self.obstacle = obstacle
        self.attempts += 1
        self.wait = min(2 ** max(self.attempts - _FREE_ATTEMPTS + 1, 0) - 1, _LONGEST_WAIT)
        self.fingerprint = None


class Widened(NamedTuple):
    """A signature that takes any float in place of those that vary."""

    signature: CallSignature
    candidate: ReplayAttempts


class Replays:
    def __init__(self) -> None:
        # Guards changes to _variants, whose oldest entry is first.
        self._lock = sync.make_lock()
        self._variants: dict[tuple[Hashable, ...], tuple[Variant, ...]] = {}
        #: All of those, the newest first.
        self.newest_first: tuple[Variant, ...] = ()
        self._candidates: dict[int, ReplayAttempts] = {}
        # For calls that differ in their floats alone: the first ones, with None where they vary.
        self._floats: dict[int, tuple[dict[int, Hashable], ReplayAttempts]] = {}
        self._hits = 0

    def widened(self, signature: CallSignature) -> Widened | None:
        """None unless some of its floats have been seen to vary."""
        if not (floats := signature.floats()):
            return None
        if (known := self._floats.get(key := hash(signature.with_any_floats(floats).key))) is None:
            if len(self._floats) >= _REMEMBERED:
                self._floats = {}
            known = self._floats[key] = floats, ReplayAttempts()
        first, candidate = known
        varying = {k: None for k, entry in floats.items() if first.get(k) != entry}
        first.update(varying)
        return Widened(signature.with_any_floats(varying), candidate) if varying else None

    def variants_for(self, signature: CallSignature, wide: Widened | None) -> tuple[Variant, ...]:
        if not self._variants:
            return ()
        exact = self._variants.get(signature.key, ())
        return exact + self._variants.get(wide.signature.key, ()) if wide else exact

    def all_for(self, signature: CallSignature) -> list[Variant]:
        """Also those from when fewer of its floats had varied, which the shortcut still takes."""
        floats = signature.floats()
        return [
            variant
            for key, own in self._variants.copy().items()
            if len(key) == len(signature.key)
            and key == signature.with_any_floats([k for k in floats if key[2 + k] is float]).key
            for variant in own
        ]

    def candidate_for(
        self, signature: CallSignature, wide: Widened | None, missed: Sequence[Variant]
    ) -> ReplayAttempts:
        """For a call that none of its Variants could serve."""
        for variant in missed:
            variant.misses += 1
            if variant.misses > _MOST_MISSES:
                variant.retire()
        candidate = self._candidates.get(key := hash(signature.key))
        if is_new := candidate is None:
            if len(self._candidates) >= _REMEMBERED:
                self._candidates = {}
            candidate = ReplayAttempts(wait=len(self._candidates) >= _FEW_SIGNATURES)
            self._candidates[key] = candidate
        # Where no replay can take any float, one may still take those that come again.
        if wide and (is_new or wide.candidate.obstacle is None):
            candidate, is_new = wide.candidate, False
        assert candidate is not None
        if not is_new and self._hits >= WORTHWHILE_CALLS:
            candidate.wait = candidate.attempts = self._hits = 0
        return candidate

    def take_hits(self) -> int:
        total = 0
        for variant in self.newest_first:
            if hits := variant.take_hits():
                total, variant.misses = total + hits, 0
        self._hits += total
        return total

    def keep(self, key: tuple[Hashable, ...], variant: Variant) -> None:
        with self._lock:
            others = [x for x in self._variants.pop(key, ()) if not x.is_retired]
            self._variants[key] = (variant, *others)[:_FOR_ONE_SIGNATURE]
            while sum(map(len, self._variants.values())) > MOST_VARIANTS:
                del self._variants[next(iter(self._variants))]
            self.newest_first = tuple([x for own in reversed(self._variants.values()) for x in own])
