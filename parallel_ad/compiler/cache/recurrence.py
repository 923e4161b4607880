"""Tells a signature that has come to stay from one of many that pass by."""

import itertools
from collections.abc import Hashable

#: A trace that serves this many calls was worth making.
WORTHWHILE_CALLS = 20
# So few signatures can reach that count in this many calls that the cache holds them all.
_WINDOW = 1024


class Recurrence:
    """Counts calls and never time, so the same sequence of calls gets the same answers."""

    def __init__(self) -> None:
        self._calls = itertools.count()
        self._sightings: dict[int, int] = {}

    def sightings(self, signature: Hashable) -> int:
        """Note a call that found no trace. The count starts again after `WORTHWHILE_CALLS`."""
        if next(self._calls) % _WINDOW == 0:
            self._sightings = {}
        sightings, key = self._sightings, hash(signature)
        sightings[key] = count = sightings.get(key, 0) % WORTHWHILE_CALLS + 1
        return count
