"""Whether helpers repay a plan of very short tasks depends on the machine, so we try both ways.

The choice changes no bit of any result. Callers may race here, which at worst delays a decision.
"""

from collections import deque

from parallel_ad.compiler.schedule import Task

_SHORT_TASK_NS = 5_000.0
_PERIOD, _SAMPLES = 512, 4


def is_fine_grained(tasks: list[Task]) -> bool:
    short = sum(task.cost for task in tasks) < _SHORT_TASK_NS * len(tasks)
    return short and not any(task.in_python for task in tasks)


class Trial:
    def __init__(self) -> None:
        self._calls = 0
        self._seconds = {helped: deque([0.0], _SAMPLES) for helped in (True, False)}

    def wants_help(self) -> bool:
        phase, self._calls = self._calls % _PERIOD, self._calls + 1
        if phase < 3 * _SAMPLES:  # Twice as long with help, which is slow to wake.
            return phase < 2 * _SAMPLES
        return min(self._seconds[True].copy()) < min(self._seconds[False].copy())

    def note(self, helped: bool, seconds: float) -> None:
        self._seconds[helped].append(seconds)
