"""`parallel-ad bench`."""

import argparse
import json
import math
import sys
import traceback
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from tqdm import tqdm

from parallel_ad.runtime.cores import available_cores
from parallel_ad.runtime.engine import MAX_WORKERS
from parallel_ad.scaling import display, steps
from parallel_ad.scaling.callers import MAX_CALLERS, CallerCurve, measure_callers
from parallel_ad.scaling.measure import Curve, machine, measure
from parallel_ad.scaling.workloads import WORKLOADS

FORMAT_VERSION = 1


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "workloads",
        nargs="*",
        metavar="WORKLOAD",
        help=f"{', '.join(WORKLOADS)} (default: all of them), or module:function or "
        "file.py:function, which takes no arguments and either does one step or returns a "
        "function that does",
    )
    parser.add_argument(
        "--workers",
        nargs="+",
        type=int,
        metavar="N",
        help="the counts to compare with 1 (default: doubling, up to the cores available)",
    )
    parser.add_argument(
        "--callers",
        nargs="+",
        type=int,
        metavar="N",
        help="the counts of threads that call the step at once, on the most workers, to compare "
        "with 1 (default: 2 and 8 for a built-in workload, and none for yours)",
    )
    parser.add_argument(
        "--mode",
        choices=["eager", "jit", "both"],
        help="default: jit for a built-in workload, and eager, which runs it as it is, for yours",
    )
    parser.add_argument("--turns", type=int, default=7, help="for each count (default: 7)")
    parser.add_argument("--seconds", type=float, default=0.2, help="of a turn (default: 0.2)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw a .png, .svg or .pdf")


def run(arguments: argparse.Namespace) -> int:
    counts, cores = _counts(arguments.workers), available_cores()
    if arguments.turns < 1 or not 0 <= arguments.seconds < math.inf:
        raise ValueError("--turns must be at least 1, and --seconds at least 0 and finite.")
    if not all(1 <= count <= MAX_CALLERS for count in arguments.callers or ()):
        raise ValueError(f"--callers must be from 1 to {MAX_CALLERS}, not {arguments.callers}.")
    for path in filter(None, (arguments.json, arguments.plot)):
        if path.is_dir() or not path.parent.is_dir():
            raise OSError(f"Cannot write {path}: name a file in a folder that exists.")
    figure = arguments.plot and display.new_figure(arguments.plot)
    makers = {name: steps.find(name) for name in arguments.workloads or WORKLOADS}
    jobs = [(name, mode) for name in makers for mode in _modes(name, arguments.mode)]

    host = machine()
    print(f"{host['processor']}, {cores} cores, Python {host['python']}")
    print(f"Median of {arguments.turns} turns (lowest-highest).")
    if counts[-1] > cores:
        print(f"Counts above {cores} have no more cores to use.")
    curves, crowds, failed = [], [], False
    callers = {name: _callers(name, arguments.callers) for name in makers}
    total = sum(len(counts) + len(callers[name]) for name, _ in jobs) * arguments.turns
    with tqdm(total=total, unit="turn", leave=False, disable=None) as progress:
        for name, mode in jobs:
            try:
                step = makers[name](mode == "jit")
                turns = arguments.turns, arguments.seconds, progress.update
                curves.append(Curve(name, mode, measure(step, counts, *turns)))
                progress.write("\n".join(["", *display.table(curves[-1])]))
                if callers[name]:
                    points = measure_callers(step, counts[-1], callers[name], *turns)
                    crowds.append(CallerCurve(name, mode, counts[-1], points))
                    progress.write("\n".join(["", *display.callers_table(crowds[-1])]))
            except Exception:  # The other workloads still run.
                progress.write(f"{name!r} failed in mode {mode}:", sys.stderr)
                progress.write(traceback.format_exc(), sys.stderr)
                failed = True

    if arguments.json and curves:
        results = [asdict(curve) for curve in curves]
        report = {"format_version": FORMAT_VERSION, "machine": host, "results": results}
        report["callers"] = [asdict(crowd) for crowd in crowds]
        arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    if figure and curves:
        display.plot(curves, figure)
        figure.savefig(arguments.plot)
    return int(failed)


def _counts(chosen: Sequence[int] | None) -> list[int]:
    if chosen is None:
        cores = min(available_cores(), MAX_WORKERS)
        chosen = [cores, *(2**power for power in range(cores.bit_length()))]
    if not all(1 <= count <= MAX_WORKERS for count in chosen):
        raise ValueError(f"--workers must be from 1 to {MAX_WORKERS}, not {list(chosen)}.")
    return sorted({1, *chosen})


def _callers(name: str, chosen: Sequence[int] | None) -> list[int]:
    """Only its author knows whether a user's step may be called from several threads."""
    counts = sorted({1, *(chosen or ((2, 8) if name in WORKLOADS else ()))})
    return counts if len(counts) > 1 else []


def _modes(name: str, chosen: str | None) -> list[str]:
    if chosen is None:
        return ["jit" if name in WORKLOADS else "eager"]
    return ["eager", "jit"] if chosen == "both" else [chosen]
