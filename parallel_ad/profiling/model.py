"""Predicts the time on any number of workers, by simulating the work that one worker recorded.

It knows dependencies, durations and the GIL. It does not know that cores share memory bandwidth
and caches, so it errs on the optimistic side.
"""

import heapq
from dataclasses import dataclass, field

from parallel_ad.backends.cpu import HANDOVER_NS
from parallel_ad.profiling.recorder import Span, Timeline
from parallel_ad.runtime.tasks import WORTH_A_THREAD_NS


@dataclass(eq=False)
class _WorkItem:
    duration: float
    needs: list[int]
    #: Only one such item runs at a time: it is Python, or too small to hand to another thread.
    serial: bool
    #: What a worker pays for taking over an item whose predecessor ran elsewhere.
    handover: float = 0.0
    followers: list[int] = field(default_factory=list)


class ScalingModel:
    def __init__(self, recording: Timeline) -> None:
        self._items: list[_WorkItem] = []
        done: dict[Span, int] = {}
        barrier = self._add(0, [], serial=True)
        since: list[int] = []
        clock, phase = recording.start, ""
        for span in recording.spans:
            gap, clock = max(span.start - clock, 0), max(span.end, clock)
            kind = span.kind.removeprefix("python ")
            # A backward pass or a replay overlaps within itself, but not with what comes after.
            if kind != phase or kind == "forward" or (kind != "backward" and gap > 20_000):
                barrier, since, gap = self._add(gap, [barrier, *since], serial=True), [], 0
            needs = [barrier, *(done[other] for other in span.needs if other in done)]
            if gap and kind == "backward":
                needs = [self._add(gap, needs, serial=True)]
            done[span], phase = self._add_span(span, needs), kind
            since.append(done[span])
        self._add(recording.end - clock, [barrier, *since], serial=True)

        self._urgency = [item.duration for item in self._items]
        for number in reversed(range(len(self._items))):
            for needed in self._items[number].needs:
                through = self._items[needed].duration + self._urgency[number]
                self._urgency[needed] = max(self._urgency[needed], through)
        self.work = sum(item.duration for item in self._items)
        self.critical_path = self._urgency[0]
        self.serial = sum(item.duration for item in self._items if item.serial)

    def _add(self, duration: float, needs: list[int], serial: bool, handover: float = 0) -> int:
        self._items.append(_WorkItem(duration, list(set(needs)), serial, handover))
        for needed in self._items[-1].needs:
            self._items[needed].followers.append(len(self._items) - 1)
        return len(self._items) - 1

    def _add_span(self, span: Span, needs: list[int]) -> int:
        own = span.duration - sum(tile.duration for tiles in span.tiles for tile in tiles)
        if span.kind == "task":
            return self._add(own, needs, serial=False, handover=HANDOVER_NS)
        serial = span.kind == "forward" or (own < WORTH_A_THREAD_NS and span.kind != "tile")
        last = self._add(max(own, 0), needs, serial, WORTH_A_THREAD_NS / 2)
        for tiles in span.tiles:
            last = self._add(0, [self._add_span(tile, [last]) for tile in tiles] or [last], False)
        return last

    def time_on(self, workers: int) -> float:
        """List scheduling, the most urgent item first."""
        waiting = [len(item.needs) for item in self._items]
        ready: dict[bool, list[tuple[float, int]]] = {True: [(0, 0)], False: []}
        running: list[tuple[float, int]] = []
        clock, serial_running = 0.0, False
        while running or ready[True] or ready[False]:
            kept = True  # The thread that has just finished goes on without a handover.
            while len(running) < workers:
                queues = [q for serial, q in ready.items() if q and not (serial and serial_running)]
                if not queues:
                    break
                _, number = heapq.heappop(min(queues, key=lambda queue: queue[0]))
                item = self._items[number]
                serial_running |= item.serial
                delay = 0 if kept or item.serial else item.handover
                heapq.heappush(running, (clock + delay + item.duration, number))
                kept = False
            clock, number = heapq.heappop(running)
            serial_running &= not self._items[number].serial
            for follower in self._items[number].followers:
                waiting[follower] -= 1
                if not waiting[follower]:
                    entry = -self._urgency[follower], follower
                    heapq.heappush(ready[self._items[follower].serial], entry)
        return clock
