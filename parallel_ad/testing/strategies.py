"""Ways to choose which thread runs next."""

import random
import sys
from collections.abc import Sequence

Choices = tuple[tuple[int, int], ...]  # Pairs of a step and the thread to run from there.


class Scripted:
    """Keeps the running thread, or else takes the next in turn, except at `choices`."""

    def __init__(self, choices: Choices = ()) -> None:
        self._choices = dict(choices)

    def choose(self, step: int, ready: Sequence[int], running: int | None) -> int:
        wanted = self._choices.get(step, ready[0])
        return wanted if wanted in ready else ready[0]

    def next_stop(self, step: int) -> int:
        return min((later for later in self._choices if later > step), default=sys.maxsize)

    def demote(self, thread: int, step: int) -> None:
        """Round-robin order is fair already."""


class Branching(Scripted):
    """Follows `choices`, and notes each later place where another thread could have run."""

    def __init__(self, choices: Choices, may_preempt: bool) -> None:
        super().__init__(choices)
        self._last = choices[-1][0] if choices else -1
        self._may_preempt = may_preempt
        #: A step, a thread, and whether running it there is a preemption.
        self.branches: list[tuple[int, int, bool]] = []

    def choose(self, step: int, ready: Sequence[int], running: int | None) -> int:
        if step > self._last and (running is None or self._may_preempt):
            self.branches += [(step, other, running is not None) for other in ready[1:]]
        return super().choose(step, ready, running)

    def next_stop(self, step: int) -> int:
        return step + 1 if self._may_preempt else super().next_stop(step)


class Priorities:
    """Probabilistic concurrency testing (PCT; Burckhardt, Kothari, Musuvathi, Nagarakatte, 2010).

    Threads get random priorities and the highest runs. At `depth - 1` random steps the running
    thread drops below all others. A bug that needs `depth` orderings among n threads and k steps
    is found with a probability of at least 1 / (n * k ** (depth - 1)).
    """

    def __init__(self, generator: random.Random, steps: int, depth: int) -> None:
        self._generator = generator
        self._drops = sorted((generator.randint(1, steps) for _ in range(depth - 1)), reverse=True)
        self._priorities: dict[int, float] = {}
        self._last = 0

    def choose(self, step: int, ready: Sequence[int], running: int | None) -> int:
        for thread in ready:
            if thread not in self._priorities:
                self._priorities[thread] = self._generator.random()
        while self._drops and self._drops[-1] <= step:
            self._drops.pop()
            self._priorities[self._last] = -1 - self._generator.random()
        self._last = max(ready, key=self._priorities.__getitem__)
        return self._last

    def next_stop(self, step: int) -> int:
        return self._drops[-1] if self._drops else sys.maxsize

    def demote(self, thread: int, step: int) -> None:
        self._priorities[thread] = -2 - step
