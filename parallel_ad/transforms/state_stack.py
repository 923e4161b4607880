"""A stack of a loop's earlier states, with a fixed number of places, for reversing the loop.

States are spaced as in Griewank's binomial checkpointing, so with s places, s steps take one more
sweep forward, s²/2 take two, and s³/6 three.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from parallel_ad.core.tensor import Value
from parallel_ad.ops.indexing import ARRAY, Assign, Index
from parallel_ad.ops.logic import Where
from parallel_ad.transforms.containers import traced


class StateStack(NamedTuple):
    #: The place of the newest state.
    top: Value
    #: Each array of the state, with a leading axis of places.
    arrays: Sequence[Value]

    @classmethod
    def holding(cls, state: Sequence[Value], nbytes: int, fewest: int, most: int) -> "StateStack":
        """A first state, below as many free places as fit in `nbytes`, within the two bounds."""
        places = min(max(nbytes // sum(x.nbytes for x in state), fewest), most)
        arrays = [np.broadcast_to(x, (places + 1, *x.shape)) for x in state]
        return cls(traced(np.int64(0)), arrays)

    def free(self) -> Value:
        return len(self.arrays[0]) - 1 - self.top

    def newest(self) -> list[Value]:
        return [Index.apply(x, self.top, template=(ARRAY,)) for x in self.arrays]

    def pushed(self, state: Sequence[Value], kept: Value) -> "StateStack":
        """Write `state` above the top, which needs a free place, and push it if it is `kept`."""
        pairs = zip(self.arrays, state, strict=True)
        arrays = [Assign.apply(old, x, self.top + 1, template=(ARRAY,)) for old, x in pairs]
        return StateStack(self.top + kept, arrays)

    def popped(self, count: Value | int = 1) -> "StateStack":
        return self._replace(top=self.top - count)

    def steps_to_next_push(self, gap: Value) -> Value:
        """How far to advance when `gap` steps remain. There must be a free place."""
        steps, places = gap.astype(np.float64), self.free().astype(np.float64)
        sweeps = 1 + np.ceil(np.log(np.maximum(steps, 1)) / np.log(places + math.ulp(1e3)))
        spaced = np.ceil(steps * sweeps / (places + sweeps - 1))
        return np.minimum(Where.apply(steps <= places, 1.0, spaced), steps).astype(np.int64)
