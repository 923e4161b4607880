"""Measures the steps a second of several threads on one engine, alternating between counts."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from time import perf_counter

from parallel_ad.runtime.engine import Engine
from parallel_ad.scaling.measure import Spread
from parallel_ad.scaling.steps import Step

MAX_CALLERS = 1024


@dataclass(frozen=True)
class CallerPoint:
    callers: int
    steps_a_second: Spread
    #: Over one caller on the same engine.
    speedup: Spread
    turns_steps_a_second: Sequence[float]


@dataclass(frozen=True)
class CallerCurve:
    workload: str
    mode: str
    workers: int
    points: Sequence[CallerPoint]


def measure_callers(
    step: Step,
    workers: int,
    counts: Sequence[int],
    turns: int,
    seconds: float,
    on_turn: Callable[[], object],
) -> list[CallerPoint]:
    """`counts` includes 1."""
    rates: dict[int, list[float]] = {count: [] for count in counts}
    with Engine(workers) as engine, ThreadPoolExecutor(max(counts)) as threads:
        _one_turn(step, engine, threads, max(counts), 0.0)  # Warms up every thread.
        for turn in range(turns):
            first = turn % len(counts)
            for count in (*counts[first:], *counts[:first]):
                rates[count].append(_one_turn(step, engine, threads, count, seconds))
                on_turn()
    return [_point(count, rates[count], rates[1]) for count in counts]


def _one_turn(
    step: Step, engine: Engine, threads: ThreadPoolExecutor, callers: int, seconds: float
) -> float:
    started: list[float] = []
    together = threading.Barrier(callers, action=lambda: started.append(perf_counter()))

    def call() -> tuple[int, float]:
        together.wait()
        steps = 0
        with engine.activate():
            while not steps or perf_counter() < started[0] + seconds:
                step()
                steps += 1
        return steps, perf_counter()

    try:
        results = [future.result() for future in list(map(threads.submit, [call] * callers))]
    finally:
        together.abort()  # Otherwise, after Ctrl-C, some would wait for threads that never come.
    return sum(steps for steps, _ in results) / (max(end for _, end in results) - started[0])


def _point(callers: int, rates: Sequence[float], alone: Sequence[float]) -> CallerPoint:
    speedups = [rate / base for rate, base in zip(rates, alone, strict=True)]
    return CallerPoint(callers, Spread.of(rates), Spread.of(speedups), rates)
