"""Measure speed against cores beside PyTorch and JAX, on Linux, and plot it with the prediction.

    pip install torch jax matplotlib
    python benchmarks/scaling.py models:resnet programs gradients:mlp --plot scaling.png

A name is a suite, or one workload of it. Each library and count of cores has a process of its own,
and they take turns, as in compare.py. Speeds are over that of `jit` on one core.
"""

import argparse
import importlib
import json
import math
import os
import statistics
import sys
from importlib.util import find_spec
from pathlib import Path

from compare import SUITES, first_call, in_new_process, measure

USUAL = ["gradients:mlp", "gradients:transformer", "models:resnet", "programs:mixture"]
PEERS = {"torch": "PyTorch", "jax": "JAX"}
PREDICTED_FOR = 1, 2, 4, 8, 16, 32, 64


def predict(suite_name, workload_name, counts):
    step = first_call(suite_name, workload_name, "jit:2", {})[0]
    import parallel_ad as pad

    step(), step()
    profile = pad.profile(step)
    speedups = {count: profile.predicted_speedup(count) for count in counts}
    return {
        "predicted": speedups,
        "bytes_moved": profile.bytes_moved,
        "on_two": profile.measured_speedup,
    }


def curves(suite_name, workload_name, cores, turns):
    """The prediction, and for each library its speed by cores."""
    counts = sorted({*PREDICTED_FOR, *cores})
    found = in_new_process(predict, suite_name, workload_name, counts)
    found |= {"measured": {}, "faults": {}}
    if not turns:
        return found
    offered = importlib.import_module(suite_name).LIBRARIES
    names = ["jit", *(name for name in PEERS if name in offered and find_spec(name))]
    libraries = [f"{name}:{count}" for name in names for count in cores]
    rows, found["faults"] = measure(suite_name, workload_name, libraries, turns, patience=600)
    for library, row in rows.items() if "jit:1" in rows else ():
        name, count = library.split(":")
        pairs = zip(rows["jit:1"]["turns_s"], row["turns_s"], strict=True)
        speed = statistics.median(alone / own for alone, own in pairs)
        found["measured"].setdefault(name, {})[int(count)] = speed
        if not row["agrees"]:
            found["faults"][library] = "its results differ"
    return found


def plot(results, path):
    from matplotlib.figure import Figure

    columns = math.ceil(len(results) ** 0.5)
    rows = math.ceil(len(results) / columns)
    figure = Figure(figsize=(4 * columns, 3.2 * rows), dpi=150, layout="constrained")
    for number, (name, found) in enumerate(results.items(), 1):
        axes, counts = figure.add_subplot(rows, columns, number), list(found["predicted"])
        axes.plot(counts, counts, ":", color="grey", label="ideal")
        axes.plot(counts, list(found["predicted"].values()), "--C0", label="jit, predicted")
        for library, speeds in found["measured"].items():
            colour = f"C{['jit', *PEERS].index(library)}"
            label = f"{PEERS.get(library, library)}, measured"
            axes.plot(list(speeds), list(speeds.values()), "o-", color=colour, label=label)
        axes.set(title=name, xscale="log", yscale="log", xlabel="cores", ylabel="speed")
        axes.set_xticks(counts, map(str, counts))
        axes.set_yticks(PREDICTED_FOR, map(str, PREDICTED_FOR))
        axes.minorticks_off()
        axes.legend(fontsize="small")
    figure.savefig(path)


def parse_arguments():
    most = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=USUAL)
    doubling = [1 << k for k in range(most.bit_length())]
    parser.add_argument("--cores", type=int, nargs="+", default=[*doubling, most])
    parser.add_argument("--turns", type=int, default=7, help="with 0, only predict")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    arguments.cores = sorted({1, *arguments.cores})
    if arguments.cores[0] < 1 or arguments.cores[-1] > most:
        parser.error(f"--cores must be from 1 to {most}, which this process may use")
    if arguments.plot and not find_spec("matplotlib"):
        parser.error("--plot needs matplotlib")
    arguments.workloads = []
    for name in arguments.names:
        suite, _, workload = name.partition(":")
        if suite not in SUITES:
            parser.error(f"{suite!r} is not one of {[*SUITES]}")
        known = list(importlib.import_module(suite).WORKLOADS)
        if workload not in ("", *known):
            parser.error(f"{workload!r} is not one of {known}")
        arguments.workloads += [(suite, x) for x in ([workload] if workload else known)]
    return arguments


def main():
    arguments, results = parse_arguments(), {}
    for suite, name in arguments.workloads:
        found = results[name] = curves(suite, name, arguments.cores, arguments.turns)
        print(f"{name}, {found['bytes_moved'] / 1e6:.0f} MB a step")
        print(f"  two workers over one, call by call: {found['on_two']:.2f}")
        for label, speeds in {"predicted": found["predicted"], **found["measured"]}.items():
            print(
                f"  {label:10}", "  ".join(f"{n}: {x:.2f}" for n, x in speeds.items()), flush=True
            )
        for library, fault in found["faults"].items():
            print(f"  {library} FAILED: {fault}")
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    if arguments.plot:
        plot(results, arguments.plot)
    return int(any(found["faults"] for found in results.values()))


if __name__ == "__main__":
    sys.exit(main())
