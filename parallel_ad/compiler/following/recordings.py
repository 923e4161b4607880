"""All that one function has recorded, and whether a call may record more.

Decisions count calls and never time, so the same sequence of calls gets the same answers. Threads
may race over the counts, which only decide what is worth trying.
"""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

from parallel_ad.compiler.following.entries import TreeEntry
from parallel_ad.compiler.programs.plans import CompiledGraph, saves_little
from parallel_ad.observation.exact_types import identity_test, way_past_views

#: How many calls in a row may record a new path or new shapes before such calls run eagerly.
MOST_RECORDINGS_IN_A_ROW = 8
#: The same limit for new shapes, once their plans hold `_COSTLY_STEPS` Operations.
MOST_COSTLY_RECORDINGS = 3
#: A recording that serves this many calls was worth making.
WORTHWHILE_CALLS = 20
MOST_PLANS, MOST_ENTRIES, MOST_SHAPES = 256, 100_000, 64
MOST_PLANS_A_CALL = 64
_COSTLY_STEPS = 400
# Recording fewer Steps takes only some tens of milliseconds.
_NOTICEABLE_STEPS = 100
# Shapes are counted over this many calls. Fewer than MOST_SHAPES can be worthwhile in so few.
_WINDOW = 1024
_LONGEST_WAIT = 4096


class RecordingTree:
    """A function's recorded paths. One that grows too large is replaced for later calls."""

    def __init__(self) -> None:
        self.root = TreeEntry(None, ())
        #: What was recorded apart from a stretch: backward passes, and operations that run at once.
        self.apart: dict[Hashable, Any] = {}
        #: The first scalar that was met at each place of a stretch.
        self.scalars: dict[Hashable, Hashable] = {}
        self.shapes: set[Hashable] = set()
        self.entries = self.plans = 0


class Recordings:
    def __init__(self, function: object, always: bool) -> None:
        self.tree, self._function, self.always = RecordingTree(), function, always
        self._largest_call = 0
        # For new paths: how many more calls may take one, and how long to wait when none may.
        self._credit, self._wait = 2.0 * MOST_RECORDINGS_IN_A_ROW, WORTHWHILE_CALLS
        # For new shapes.
        self._sightings: dict[int, int] = {}
        self._cheap_eagerly: set[Hashable] = set()
        self._missed = self._misses = self._hits = self._steps = 0

    @cached_property
    def way_past_views(self) -> str | None:
        return way_past_views(self._function)

    @cached_property
    def identity_test(self) -> str | None:
        return identity_test(self._function)

    def may_record(self) -> bool:
        """For a call with known shapes that has left the known paths."""
        if self.always or self._credit >= 1:
            self._credit = max(self._credit - 1, 0)
            return True
        self._credit += 1 / self._wait
        if self._credit >= 1:
            self._wait = min(2 * self._wait, _LONGEST_WAIT)
        return False

    def note_hits(self, count: int) -> None:
        """`count` calls needed no recording, which earns budget for new paths."""
        self._hits += count
        self._credit = min(self._credit + count / 4, 2 * MOST_RECORDINGS_IN_A_ROW)
        if self._credit >= MOST_RECORDINGS_IN_A_ROW:
            self._wait = WORTHWHILE_CALLS

    def are_worth_recording(self, shapes: Hashable, ranks: Hashable) -> bool:
        """For arguments with new shapes. `ranks` is the same without the lengths of their axes."""
        hits, self._hits = self._hits, 0
        if hits >= WORTHWHILE_CALLS:
            self._misses = self._steps = 0
        is_cheap = ranks in self._cheap_eagerly
        # A last short batch is not even counted, so that a resumed run treats it the same.
        if hits > 1 and is_cheap:
            return False
        if self._missed % _WINDOW == 0:
            self._sightings = {}
        self._missed += 1
        sightings = self._sightings.get(hash(shapes), 0) % WORTHWHILE_CALLS + 1
        self._sightings[hash(shapes)] = sightings
        self._misses += sightings == 1
        limit = MOST_RECORDINGS_IN_A_ROW if self._steps < _COSTLY_STEPS else MOST_COSTLY_RECORDINGS
        return sightings == WORTHWHILE_CALLS or (not is_cheap and self._misses <= limit)

    def note_new_shapes(self, ranks: Hashable, plans: Sequence[CompiledGraph]) -> None:
        self._steps += (steps := sum(len(plan.graph.steps) for plan in plans))
        if steps >= _NOTICEABLE_STEPS and saves_little(plans):
            self._cheap_eagerly = {*list(self._cheap_eagerly)[-MOST_SHAPES:], ranks}

    def note_growth(self, entries: int) -> None:
        """Start a new tree if this one has grown to several times the largest call's size."""
        self._largest_call = max(self._largest_call, entries)
        tree = self.tree
        too_large = tree.entries > max(MOST_ENTRIES, 4 * self._largest_call)
        if too_large or tree.plans > MOST_PLANS or len(tree.shapes) > MOST_SHAPES:
            self.tree = RecordingTree()
