"""Where an optimizer stands in the training loop, so that a checkpoint can fall between iterations.

Another thread may save after `optimizer.step()` and before the `schedule.step()` that goes with it.
So a step that a schedule is expected to follow keeps what it replaced, until the schedule has.
"""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from parallel_ad.optim.groups import Assignment
from parallel_ad.state import trails
from parallel_ad.state.randomness import default_generator, state_of

Replaced: TypeAlias = tuple[object, str, object, object]  # An owner, an attribute, old and new.


class Moment(NamedTuple):
    """When a step was taken, by which thread, and where the default generator then stood."""

    time: int
    thread: int
    random_state: Mapping[str, Any]


def _replaced_by(swaps: Iterable[Assignment]) -> list[Replaced]:
    return [(owner, name, getattr(owner, name), new) for owner, name, new in swaps]


class Pace(NamedTuple):
    """Replaced whole, under the optimizer's guard. It starts anew when a state is loaded."""

    steps: int = 0
    latest: Moment | None = None
    previous: Moment | None = None
    #: For the key of each schedule: the count of steps at its latest step, or when it was made,
    #: and how many it is expected to let pass from then. None expects nothing of it.
    habits: Mapping[object, tuple[int, int | None]] = {}
    #: What the latest step changed, while a schedule is due.
    replaced: Sequence[Replaced] = ()

    def is_due(self, key: object) -> bool:
        since, interval = self.habits.get(key, (0, None))
        return interval == self.steps - since

    def keeps_next_step(self) -> bool:
        """Whether the next step must keep what it replaces."""
        habits = self.habits.values()
        return bool(habits) and any(gap == self.steps + 1 - since for since, gap in habits)

    def stepped(self, swaps: Iterable[Assignment]) -> "Pace":
        now = Moment(trails.mark_step(), threading.get_native_id(), state_of(default_generator()))
        pace = Pace(self.steps + 1, now, self.latest, self.habits)
        if not self.keeps_next_step():
            return pace
        return pace._replace(replaced=_replaced_by(swap for swap in swaps if swap[1] != "grad"))

    def joined(self, *keys: object) -> "Pace":
        """Until it shows otherwise, a schedule is expected to follow every step."""
        return self._replace(habits={**self.habits, **dict.fromkeys(keys, (self.steps, 1))})

    def followed(self, key: object, swaps: Iterable[Assignment]) -> "Pace":
        """After a schedule's step. One that comes before the optimizer's first is never due."""
        since, interval = self.habits[key]
        leads = interval is None or self.steps == 0
        habit = self.steps, None if leads else self.steps - since or interval
        pace = self._replace(habits={**self.habits, key: habit}, replaced=())
        if not (self.replaced and any(map(pace.is_due, pace.habits))):
            return pace
        return pace._replace(replaced=[*self.replaced, *_replaced_by(swaps)])

    def restarted(self) -> "Pace":
        return Pace().joined(*self.habits)

    def earlier_values(self) -> dict[tuple[int, str], Any]:
        """What was replaced, by owner's id and attribute. Empty if it has been set again since."""
        newest = {(id(owner), name): (owner, name, new) for owner, name, _, new in self.replaced}
        if any(getattr(owner, name) is not new for owner, name, new in newest.values()):
            return {}
        return {(id(owner), name): old for owner, name, old, _ in reversed(self.replaced)}
