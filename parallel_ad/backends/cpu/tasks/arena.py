"""Places buffers in one call's arena, in the order of their first tasks.

A buffer may take the place of others only if every task that used those is sure to finish before
any task that uses it starts. A set of tasks is a bit mask, as in `Task.ancestors`.
"""

from typing import NamedTuple

from parallel_ad.backends.cpu.tasks.schedule import Task

# Bounds that keep planning linear. A smaller buffer takes only a place of its own size.
_SAME_SIZE_TRIES, _RUN_TRIES, _WORTH_A_SEARCH = 12, 256, 32 << 10


class _Gap(NamedTuple):
    offset: int
    size: int
    #: The last task that used it, and as bits from there, the users that may finish after it.
    last: int
    users: int


class Arena:
    def __init__(self) -> None:
        self.nbytes = 0
        self._by_size: dict[int, dict[int, _Gap]] = {}
        self._large: dict[int, _Gap] = {}

    def place(self, size: int, users: list[Task]) -> int:
        """The offset for a buffer that these tasks use. They are in order."""
        first, finished = users[0].number, -1
        for task in users:
            finished &= (task.ancestors | 1) >> task.number - first

        def is_free(gap: _Gap) -> bool:
            return gap.users & finished >> first - gap.last == gap.users

        # The newest is the likeliest to be in cache, and the oldest to be free.
        same = self._by_size.get(size, {}).values()
        for gaps in reversed(same), iter(same):
            for _, gap in zip(range(_SAME_SIZE_TRIES), gaps, strict=False):
                if is_free(gap):
                    return self._fill([gap], size)
        if size < _WORTH_A_SEARCH:
            return self._fill([], size)
        recent = zip(range(_RUN_TRIES), reversed(self._large.values()), strict=False)
        free = sorted(gap for _, gap in recent if is_free(gap))
        return self._fill(self._best_run(free, size), size)

    def release(self, offset: int, size: int, users: list[Task]) -> None:
        last, bits = users[-1], 0
        for task in users:
            if not last.follows(task):
                bits |= 1 << last.number - task.number
        self._add(_Gap(offset, size, last.number, bits))

    def _best_run(self, gaps: list[_Gap], size: int) -> list[_Gap]:
        """The shortest row of neighbours that is long enough, or else the one that can grow."""
        runs: list[list[_Gap]] = []
        for gap in gaps:
            if runs and _end(runs[-1]) == gap.offset:
                runs[-1].append(gap)
            else:
                runs.append([gap])
        if enough := [run for run in runs if _end(run) - run[0].offset >= size]:
            return min(enough, key=lambda run: _end(run) - run[0].offset)
        return runs[-1] if runs and _end(runs[-1]) == self.nbytes else []

    def _fill(self, run: list[_Gap], size: int) -> int:
        start = run[0].offset if run else self.nbytes
        end = start + size
        for gap in run:
            if gap.offset < end:
                del self._by_size[gap.size][gap.offset]
                self._large.pop(gap.offset, None)
                if (rest := gap.offset + gap.size - end) > 0:
                    self._add(gap._replace(offset=end, size=rest))
        self.nbytes = max(self.nbytes, end)
        return start

    def _add(self, gap: _Gap) -> None:
        if gap.size:
            self._by_size.setdefault(gap.size, {})[gap.offset] = gap
        if 8 * gap.size >= _WORTH_A_SEARCH:
            self._large[gap.offset] = gap


def _end(run: list[_Gap]) -> int:
    return run[-1].offset + run[-1].size
