"""`parallel-ad stress`."""

import argparse
import itertools
import math
import os
import platform
import sys
import time
import traceback
from collections import Counter

from tqdm import tqdm

from parallel_ad.native import extension
from parallel_ad.runtime.tasks import gil_enabled
from parallel_ad.testing.rounds import Round
from parallel_ad.testing.scenarios import SCENARIOS

_DEFAULT_SECONDS = 10.0


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--seconds", type=float, help=f"stop after this long ({_DEFAULT_SECONDS:g} with no count)")
    add("--seed", type=int, default=0, help="the first round's seed; each round adds 1 (default 0)")
    add("--schedules", type=int, help="explore at least this many schedules")
    add("--passes", type=int, help="check at least this many passes on real threads")
    add("--rounds", type=int, help="stop after this many rounds")


class _Tally:
    """What has been tried, against the limits asked for."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        limits = {n: getattr(arguments, n) for n in ("seconds", "schedules", "passes", "rounds")}
        for name, limit in limits.items():
            if limit is not None and not limit > 0:
                raise ValueError(f"--{name} must be above 0, not {limit:g}.")
        self._seconds = arguments.seconds or math.inf if any(limits.values()) else _DEFAULT_SECONDS
        self._rounds = arguments.rounds or math.inf
        counted = arguments.schedules or arguments.passes
        # These two are keyed by whether a round is explored.
        self._goals = {
            True: arguments.schedules or (0 if counted else math.inf),
            False: arguments.passes or (0 if counted else math.inf),
        }
        self.counts: dict[bool, Counter[str]] = {True: Counter(), False: Counter()}
        self.rounds = 0
        self._start = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def wants(self, explored: bool) -> bool:
        return bool(self.counts[explored].total() < self._goals[explored])

    def progress(self) -> float:
        counts = min(self.counts[kind].total() / goal for kind, goal in self._goals.items() if goal)
        return float(min(1, max(counts, self.elapsed / self._seconds, self.rounds / self._rounds)))

    def summary(self) -> str:
        schedules, passes = (self.counts[explored].total() for explored in (True, False))
        return f"{schedules:,} explored schedules and {passes:,} real-thread passes"


def run(arguments: argparse.Namespace) -> int:
    tally = _Tally(arguments)
    native = "in use" if extension.instruction_set else "not in use"
    print(
        f"Python {platform.python_version()}, GIL {'enabled' if gil_enabled() else 'disabled'}, "
        f"native runner {native}, seed {arguments.seed}",
        flush=True,
    )
    tqdm.monitor_interval = 0  # Its thread would show among the scenario's in a report.
    layout = "{percentage:3.0f}%|{bar}| {elapsed} {desc}"
    try:
        with tqdm(
            total=1, bar_format=layout, mininterval=0.2 if sys.stderr.isatty() else 10
        ) as bar:
            for current in map(Round, itertools.count(arguments.seed)):
                if tally.wants(current.explored):
                    tally.counts[current.explored][current.scenario.name] += current.run()
                    tally.rounds += 1
                    bar.set_description_str(tally.summary(), refresh=False)
                    progress = tally.progress()
                    bar.update(progress - bar.n)
                    if progress == 1:
                        break
    except KeyboardInterrupt:
        _report(tally, "Interrupted, with no failure")
        raise
    except Exception as error:
        traceback.print_exception(error)
        _report(tally, f"FAILED in {current.scenario.name}, after no failure")
        print(f"Repeat the round with: parallel-ad stress --seed {current.seed} --rounds 1")
        if isinstance(error.__cause__ or error, TimeoutError):
            sys.stdout.flush()
            os._exit(1)  # An ordinary exit would wait for the threads that hang.
        return 1
    _report(tally, "No mismatch, lost update or hang")
    return 0


def _report(tally: _Tally, verdict: str) -> None:
    print(f"{'scenario':<28}{'schedules':>10}{'passes':>10}")
    for name in (scenario.name for scenario in SCENARIOS):
        print(f"{name:<28}{tally.counts[True][name]:>10,}{tally.counts[False][name]:>10,}")
    print(f"{verdict} in {tally.summary()} ({tally.rounds:,} rounds, {tally.elapsed:.0f} s).")
