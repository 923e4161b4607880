"""Measures a function on one worker and on two, and explains the difference."""

import functools
import json
import math
import os
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import ParamSpec

from parallel_ad.core.mode import changed_mode
from parallel_ad.profiling.model import Work, typical
from parallel_ad.profiling.operations import OperationWatcher, bytes_moved, time_by_name, title_of
from parallel_ad.profiling.recorder import MOST_ROWS, Recorder, Recording, Span
from parallel_ad.profiling.simulation import time_on
from parallel_ad.runtime.cores import available_cores
from parallel_ad.runtime.engine import Engine
from parallel_ad.runtime.tasks import WORTH_A_THREAD_NS

P = ParamSpec("P")
_ROUNDS = 5
_PREDICTED_FOR = (4, 8, 16, 32, 64)
# Kernels cut their work finer for more workers, which costs time too. So one worker runs it as it
# would be cut for each of these counts.
_CUT_FOR = (1, 16, 64)


def profile(function: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> "Profile":
    """Call `function(*args, **kwargs)` 30 times, eager or compiled, and report on its scaling."""
    call, recorder = functools.partial(function, *args, **kwargs), Recorder()
    speedups, watched = [], []
    recordings: dict[int, list[Recording]] = {workers: [] for workers in _CUT_FOR}
    with closing(Engine(1)) as one, closing(Engine(2)) as two:
        for _ in range(_ROUNDS):
            with two.activate():
                with changed_mode(watcher=(watcher := OperationWatcher())):
                    watched.append((recorder.record(call, 2, alone=False), watcher.spans))
                paired = _seconds(call)
            with one.activate():
                speedups.append(_seconds(call) / paired)
                for workers, made in recordings.items():
                    made.append(recorder.record(call, workers))
    watched.sort(key=lambda run: run[0].whole.duration)
    return Profile(recordings, *watched[_ROUNDS // 2], statistics.median(speedups))


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


class Profile:
    """What `profile` returns. `print` it for the report. Times are in seconds."""

    def __init__(
        self,
        recordings: Mapping[int, Sequence[Recording]],
        paired: Recording,
        operations: Sequence[Span],
        measured_speedup: float,
    ) -> None:
        self._works = {n: typical(map(Recording.timeline, made)) for n, made in recordings.items()}
        # From neighbouring calls, since a machine's speed comes and goes.
        self._efficiency = {
            n: statistics.median(
                uncut.whole.duration / max(cut.whole.duration, 1)
                for uncut, cut in zip(recordings[1], made, strict=True)
            )
            for n, made in recordings.items()
        }
        self._is_cut_short = any(x.is_cut_short for made in recordings.values() for x in made)
        self._paired, self._operations = paired.timeline(), operations
        self._predictions: dict[int, float] = {}
        #: Of two workers over one, timed without the profiler's own overhead.
        self.measured_speedup = measured_speedup
        self.total_work = statistics.median(work.total for work in self._works[1]) / 1e9
        self._judge_gil()
        self.critical_path = self.total_work / self._best(_CUT_FOR, Work.critical_path)
        #: What the tasks and eager operations of one call read and write, outside scratch memory.
        self.bytes_moved = bytes_moved(self._paired, operations)

    def predicted_speedup(self, workers: int) -> float:
        """Over one worker, from the measured tasks. It assumes that each worker has a core."""
        if workers < 1:
            raise ValueError(f"predicted_speedup: workers must be at least 1, not {workers}.")
        if workers not in self._predictions:
            coarser = max(n for n in _CUT_FOR if n <= workers)
            finer = min((n for n in _CUT_FOR if n >= workers), default=coarser)
            simulated = functools.partial(time_on, workers=workers)
            self._predictions[workers] = self._best({coarser, finer}, simulated)
        return self._predictions[workers]

    def _judge_gil(self) -> None:
        """Long Python tasks may hold the GIL or not. Take what fits the measurement better."""
        works = {work for made in self._works.values() for work in made}

        def error(limit: float) -> float:
            for work in works:
                work.set_gil_limit(limit)
            on_two = self._best(_CUT_FOR[:2], functools.partial(time_on, workers=2))
            return abs(on_two - self.measured_speedup)

        if any(item.in_python for work in works for item in work.items):
            error(min(WORTH_A_THREAD_NS, math.inf, key=error))

    def _best(self, cuts: Iterable[int], time_of: Callable[[Work], float]) -> float:
        """The highest speed-up over uncut work. What cutting adds to the work counts against it."""
        speedups = []
        for cut in cuts:
            ratios = {work: work.total / time_of(work) for work in set(self._works[cut])}
            median = statistics.median(map(ratios.__getitem__, self._works[cut]))
            speedups.append(median * min(self._efficiency[cut], 1))
        return max(speedups)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the timeline on two workers, as JSON that Perfetto opens."""
        threads: dict[int, int] = {}
        operations = set(self._operations)
        events = [
            {
                "name": title_of(span),
                "cat": "operation" if span in operations else "task",
                "ph": "X",
                "ts": (span.start - self._paired.start) / 1000,
                "dur": span.duration / 1000,
                "pid": 1,
                "tid": threads.setdefault(span.thread, len(threads) + 1),
            }
            for span in self._spans()
        ]
        Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")

    def __str__(self) -> str:
        wall, spent = self._paired.end - self._paired.start, self._time_by_name()
        predictions = ", ".join(f"{n}: {self.predicted_speedup(n):.1f}" for n in _PREDICTED_FOR)
        rate = self.bytes_moved / self.total_work / 1e9
        rates = ", ".join(f"{n}: {rate * self.predicted_speedup(n):.0f}" for n in _PREDICTED_FOR)
        lines = [
            f"Total work: {self.total_work * 1e3:.2f} ms on one worker.",
            f"Critical path: {self.critical_path * 1e3:.2f} ms.",
            f"In Python, or too small to share: {self._serial_share():.0%} of the work.",
            f"Waiting: {self._idle() / (2 * wall):.0%} of two workers' time.",
            f"Speed-up on 2 workers: measured {self.measured_speedup:.2f}, "
            f"predicted {self.predicted_speedup(2):.2f}.",
            f"Predicted speed-up by workers (not measured): {predictions}.",
            f"Bytes moved: {self.bytes_moved / 1e6:.1f} MB a call, {rate:.1f} GB/s on one worker.",
            f"GB/s that caches and memory would have to give, by workers: {rates}.",
            *self._explanations(),
            "Dearest operations:",
        ]
        lines += [
            f"  {time / 1e6:8.3f} ms {time / spent.total():4.0%}  {json.dumps(name)[1:-1]}"
            for name, time in spent.most_common(8)
        ]
        return "\n".join(lines)

    def _spans(self) -> list[Span]:
        return [*self._operations, *(span for job in self._paired.jobs for span in job.tasks)]

    def _time_by_name(self) -> Counter[str]:
        return +time_by_name(self._paired, self._operations)

    def _serial_share(self) -> float:
        return statistics.median(x.serial / x.total for x in self._works[_CUT_FOR[-1]])

    def _idle(self) -> float:
        """The second worker's idle time: all but that in which spans on two threads overlap."""
        changes = sorted(
            (moment, span.thread, step)
            for span in self._spans()
            for moment, step in ((span.start, 1), (span.end, -1))
        )
        depth: Counter[int] = Counter()
        both, last = 0, 0
        for moment, thread, step in changes:
            both += (moment - last) * (len(+depth) > 1)
            depth[thread] += step
            last = moment
        return self._paired.end - self._paired.start - both

    def _explanations(self) -> Iterator[str]:
        if not self._spans():
            yield "The calling thread gave the library no work. Other threads are not recorded."
            return
        if self._serial_share() > 1 / 3:
            compiled = any(span.planned for span in self._spans())
            remedy = "Give each call more work" if compiled else "Compile it with pad.jit"
            yield f"Much of the time goes to Python, which one thread runs at a time. {remedy}."
        elif self.critical_path > self.total_work / 3:
            yield (
                "Most of the work is one chain, each step waiting for the last. A larger batch, "
                "or independent branches, would give other workers something to do."
            )
        else:
            yield f"There is work for about {self.total_work / self.critical_path:.0f} workers."
        if self._is_cut_short:
            yield f"The call has over {MOST_ROWS:,} tasks. Later ones count as one worker's."
        if available_cores() < 2:
            yield "This process has one core, so the measured speed-up says nothing."
        elif self.measured_speedup < 0.85 * self.predicted_speedup(2):
            yield (
                "Two workers gain less than predicted: the cores share memory bandwidth, the GIL "
                "is contended, or something else is running. Trust the predictions less."
            )
