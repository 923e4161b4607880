"""Whether helpers repay a plan of very short tasks depends on the machine, so we try both ways.

The choice changes no bit of any result. Callers may race here, which at worst delays a decision.
"""

import math

from parallel_ad.backends.cpu.tasks.schedule import Task, piece_counts

_SHORT_TASK_NS = 5_000.0
# Two thirds of a trial's calls use helpers, since those are slow to wake.
_HELPED_CALLS, _TRIAL_CALLS = 8, 12
# Going alone by mistake costs far more than needless help, so it takes a clear win, and is soon
# tried again: the other cores may only have been busy for a moment.
_CLEAR_WIN = 1.05
_PERIOD_ALONE, _PERIOD_HELPED = 64, 512


def is_fine_grained(tasks: list[Task]) -> bool:
    for task in tasks:
        for part in task.control.parts if task.control else ():
            if part.width > 1 and is_fine_grained(part.tasks):
                return True
    # Two workers make about two pieces of an instruction that they share.
    handovers = len(tasks) + 2 * len(piece_counts(tasks))
    short = sum(task.cost for task in tasks) < _SHORT_TASK_NS * handovers
    return short and not any(task.in_python for task in tasks)


class Trial:
    def __init__(self) -> None:
        self._calls = 0
        self._best = {True: math.inf, False: math.inf}

    def wants_help(self) -> bool:
        helps = self._best[True] <= _CLEAR_WIN * self._best[False]
        if self._calls >= (_PERIOD_HELPED if helps else _PERIOD_ALONE):
            self._calls, self._best = 0, {True: math.inf, False: math.inf}
        self._calls += 1
        return self._calls <= _HELPED_CALLS if self._calls <= _TRIAL_CALLS else helps

    def note(self, helped: bool, seconds: float) -> None:
        self._best[helped] = min(self._best[helped], seconds)
