"""Checks the programs of a range of seeds, and prints each failure as a few lines."""

import argparse
import faulthandler
import gc
import os
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import stateful.generator
import stateful.oracle
import stateful.shrink
from fuzz.checks import check
from fuzz.definitions import Unsettled
from fuzz.generator import generate
from fuzz.oracle import Wrong
from fuzz.shrink import failure_of, shrunk
from fuzz.verifying import verify_every_pass

_CHUNK = 100
# A program that takes longer hangs, and ends the run with a traceback.
_LONGEST_SECONDS = 120


class _Suite(NamedTuple):
    generate: Callable
    check: Callable
    failure_of: Callable
    shrunk: Callable


_ARITHMETIC = _Suite(generate, check, failure_of, shrunk)
_STATEFUL = _Suite(
    stateful.generator.generate,
    stateful.oracle.check,
    stateful.shrink.failure_of,
    stateful.shrink.shrunk,
)


def _verdict(suite, seed, seconds):
    faulthandler.dump_traceback_later(_LONGEST_SECONDS + seconds, exit=True)
    program = suite.generate(seed)
    try:
        suite.check(program)
    except Unsettled:
        return "unsettled"
    except Exception as first:
        error = suite.failure_of(program := suite.shrunk(program, seconds)) or first
        limit = 0 if isinstance(error, Wrong | stateful.oracle.Differs) else -4
        lines = traceback.format_exception(error, limit=limit, chain=False)
        print(program, "".join(lines), sep="\n", flush=True)
        return "wrong"
    return "right"


def _verdicts(suite, seeds, seconds):
    faulthandler.enable()
    verify_every_pass()
    gc.freeze()  # Or else every collection goes through all of SciPy.
    return Counter(_verdict(suite, seed, seconds) for seed in seeds)


def main():
    parser = argparse.ArgumentParser("scripts/fuzz", description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, nargs="?", default=1, help="how many programs")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes")
    parser.add_argument("--shrink", type=float, default=60, help="seconds for each failure")
    parser.add_argument("--show", action="store_true", help="print the programs, and check none")
    parser.add_argument("--stateful", action="store_true", help="programs with state and threads")
    options = parser.parse_args()
    suite = _STATEFUL if options.stateful else _ARITHMETIC
    seeds = range(options.first, options.first + options.count)
    if options.show:
        print(*map(suite.generate, seeds), sep="\n\n")
        return 0
    chunks = [seeds[k : k + _CHUNK] for k in range(0, len(seeds), _CHUNK)]
    total, start = Counter(right=0, unsettled=0, wrong=0), time.monotonic()
    with ProcessPoolExecutor(min(options.jobs, len(chunks))) as pool:
        results = pool.map(partial(_verdicts, suite, seconds=options.shrink), chunks)
        for chunk, verdicts in zip(chunks, results, strict=True):
            total.update(verdicts)
            counts = ", ".join(f"{count} {verdict}" for verdict, count in total.items())
            seconds = time.monotonic() - start
            print(f"Up to seed {chunk[-1]}: {counts}, in {seconds:.0f} s", file=sys.stderr)
    return int(total["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
