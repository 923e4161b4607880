"""Times a step at several worker counts, which take turns so that noise hits all alike."""

import platform
import statistics
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter, sleep
from typing import Any, Self

import numpy as np

from parallel_ad.native import IS_BUILT
from parallel_ad.runtime.cores import available_cores
from parallel_ad.runtime.engine import Engine
from parallel_ad.runtime.tasks import gil_enabled
from parallel_ad.scaling.steps import Step
from parallel_ad.version import __version__

MIN_CALLS = 3
SETTLE_SECONDS = 0.02  # Lets the last engine's spinning helpers go to sleep.


@dataclass(frozen=True)
class Spread:
    """The median and the range of one figure, over all turns."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        return cls(statistics.median(values), min(values), max(values))


@dataclass(frozen=True)
class WorkerPoint:
    workers: int
    seconds: Spread
    speedup: Spread
    efficiency: Spread
    turns_s: Sequence[float]


@dataclass(frozen=True)
class Curve:
    workload: str
    mode: str
    points: Sequence[WorkerPoint]


def measure(
    step: Step, counts: Sequence[int], turns: int, seconds: float, on_turn: Callable[[], object]
) -> list[WorkerPoint]:
    """`counts` includes 1. A turn lasts about `seconds`, and gives the median of its calls."""
    times: dict[int, list[float]] = {count: [] for count in counts}
    with ExitStack() as stack:
        engines = {}
        for count in counts:
            engines[count] = stack.enter_context(Engine(count))
            step()  # Tracing, starting threads and first touches of memory are not timed.
        for turn in range(turns):
            first = turn % len(counts)
            for count in (*counts[first:], *counts[:first]):
                sleep(SETTLE_SECONDS)
                with engines[count].activate():
                    times[count].append(_one_turn(step, seconds))
                on_turn()
    return [_point(count, times[count], times[1]) for count in counts]


def _one_turn(step: Step, seconds: float) -> float:
    marks = [perf_counter()]
    while len(marks) <= MIN_CALLS or marks[-1] - marks[0] < seconds:
        step()
        marks.append(perf_counter())
    return float(np.median(np.diff(marks)))


def _point(workers: int, times: Sequence[float], serial_times: Sequence[float]) -> WorkerPoint:
    # Each ratio is of neighbouring turns, so a slow drift of the machine cancels.
    speedups = [serial / time for serial, time in zip(serial_times, times, strict=True)]
    efficiencies = [speedup / workers for speedup in speedups]
    return WorkerPoint(
        workers, Spread.of(times), Spread.of(speedups), Spread.of(efficiencies), times
    )


def machine() -> dict[str, Any]:
    """The hardware and versions to report with the figures."""
    processor = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        line = Path("/proc/cpuinfo").read_text().split("model name", 1)[1].splitlines()[0]
        processor = line.partition(":")[2].strip()
    return {
        "processor": processor,
        "cores": available_cores(),
        "system": platform.system(),
        "python": platform.python_version(),
        "gil": gil_enabled(),
        "numpy": np.__version__,
        "parallel_ad": __version__,
        "native": IS_BUILT,
    }
