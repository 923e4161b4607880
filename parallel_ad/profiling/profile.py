"""Measures a function on one worker and on two, and explains the difference."""

import json
import os
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import ParamSpec

from parallel_ad.profiling.model import ScalingModel
from parallel_ad.profiling.recorder import Span, Timeline, record
from parallel_ad.runtime.cores import available_cores
from parallel_ad.runtime.engine import Engine

P = ParamSpec("P")
_ROUNDS = 5
_PREDICTED_FOR = (4, 8, 16, 32, 64)


def profile(function: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> "Profile":
    """Call `function(*args, **kwargs)` 30 times, eager or compiled, and report on its scaling."""
    call = partial(function, *args, **kwargs)
    times: dict[int, list[float]] = {1: [], 2: []}
    recordings: dict[int, list[Timeline]] = {1: [], 2: []}
    with closing(Engine(1)) as one, closing(Engine(2)) as two:
        for engine in (one, two) * _ROUNDS:
            with engine.activate():
                call()  # Warms the caches and wakes the helper.
                start = time.perf_counter()
                call()
                times[engine.workers].append(time.perf_counter() - start)
                recordings[engine.workers].append(record(call))
    alone, paired = (
        sorted(recordings[n], key=lambda run: run.end - run.start)[_ROUNDS // 2] for n in (1, 2)
    )
    return Profile(alone, paired, statistics.median(times[1]) / statistics.median(times[2]))


class Profile:
    """What `profile` returns. `print` it for the report. Times are in seconds."""

    def __init__(self, alone: Timeline, paired: Timeline, measured_speedup: float) -> None:
        self._alone, self._paired, self._model = alone, paired, ScalingModel(alone)
        #: Of two workers over one, timed without the profiler's own overhead.
        self.measured_speedup = measured_speedup
        self.total_work = self._model.work / 1e9
        self.critical_path = self._model.critical_path / 1e9

    def predicted_speedup(self, workers: int) -> float:
        """Over one worker, from the measured tasks. It assumes that each worker has a core."""
        if workers < 1:
            raise ValueError(f"predicted_speedup: workers must be at least 1, not {workers}.")
        return self._model.work / self._model.time_on(workers)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the timeline on two workers, as JSON that Perfetto opens."""
        threads: dict[int, int] = {}
        events = [
            {
                "name": span.name,
                "cat": span.kind,
                "ph": "X",
                "ts": (span.start - self._paired.start) / 1000,
                "dur": span.duration / 1000,
                "pid": 1,
                "tid": threads.setdefault(span.thread, len(threads) + 1),
            }
            for span in _with_tiles(self._paired)
        ]
        Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")

    def __str__(self) -> str:
        model, wall = self._model, self._paired.end - self._paired.start
        predictions = ", ".join(f"{n}: {self.predicted_speedup(n):.1f}" for n in _PREDICTED_FOR)
        lines = [
            f"Total work: {model.work / 1e6:.2f} ms on one worker.",
            f"Critical path: {model.critical_path / 1e6:.2f} ms.",
            f"In Python, or too small to share: {model.serial / model.work:.0%} of the work.",
            f"Waiting: {self._idle() / (2 * wall):.0%} of two workers' time.",
            f"Speed-up on 2 workers: measured {self.measured_speedup:.2f}, "
            f"predicted {self.predicted_speedup(2):.2f}.",
            f"Predicted speed-up by workers (not measured): {predictions}.",
            *self._explanations(),
            "Dearest operations:",
        ]
        lines += [
            f"  {spent / 1e6:8.3f} ms {spent / model.work:4.0%}  {json.dumps(name)[1:-1]}"
            for name, spent in self._time_by_name().most_common(8)
        ]
        return "\n".join(lines)

    def _idle(self) -> float:
        """The second worker's idle time: all but that in which spans on two threads overlap."""
        changes = sorted(
            (moment, span.thread, step)
            for span in _with_tiles(self._paired)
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
        model = self._model
        if model.serial > model.work / 3:
            compiled = any(span.shares for span in self._alone.spans)
            remedy = "Give each call more work" if compiled else "Compile it with pad.jit"
            yield f"Much of the time goes to Python, which one thread runs at a time. {remedy}."
        elif model.critical_path > model.work / 3:
            yield (
                "Most of the work is one chain, each step waiting for the last. A larger batch, "
                "or independent branches, would give other workers something to do."
            )
        else:
            yield f"There is work for about {model.work / model.critical_path:.0f} workers."
        if available_cores() < 2:
            yield "This process has one core, so the measured speed-up says nothing."
        elif self.measured_speedup < 0.85 * self.predicted_speedup(2):
            yield (
                "Two workers gain less than predicted: the cores share memory bandwidth, the GIL "
                "is contended, or something else is running. Trust the predictions less."
            )

    def _time_by_name(self) -> Counter[str]:
        spent: Counter[str] = Counter()
        for span in self._alone.spans:
            for name, share in (span.shares or {span.name: 1}).items():
                spent[name] += round(share * span.duration)
        return spent


def _with_tiles(recording: Timeline) -> Iterator[Span]:
    for span in recording.spans:
        yield span
        yield from (tile for tiles in span.tiles for tile in tiles if tile.end)
