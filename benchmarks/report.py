"""Turn the JSON of compare.py into Markdown tables, on standard output, and a plot.

python benchmarks/report.py comparison.json --plot comparison.png
"""

import argparse
import json
import re
from pathlib import Path
from statistics import geometric_mean

from parallel_ad.scaling.display import new_figure

TITLES = {
    "jit": "parallel_ad jit",
    "eager": "parallel_ad eager",
    "torch": "PyTorch eager",
    "torch-compile": "torch.compile",
    "jax": "JAX jit",
    "autograd": "HIPS autograd",
    "c": "C by hand",
}
PEERS = ("torch", "jax", "autograd")
# These are chains of short steps, so the mean of two workers over one leaves them out.
SERIAL = ("lstm64", "ode", "long_ode", "kalman", "wave")


def best(rows, *names, key="step_s"):
    """These libraries' best row at any core count, with that count. Wrong results are skipped."""
    candidates = [
        {**row, "cores": library.split(":")[1]}
        for library, row in rows.items()
        if library.split(":")[0] in names and row["agrees"]
    ]
    return min(candidates, key=lambda row: row[key], default=None)


def ratio(top, bottom, key="step_s"):
    return top[key] / bottom[key] if top and bottom else None


def measures(rows):
    """One workload's ratios, each None where a library that it needs is missing."""

    def cost(names, over, key="step_s"):
        return ratio(best(rows, *names, key=key), best(rows, over, key=key), key)

    right = {library: row for library, row in rows.items() if row["agrees"]}
    return {
        "jit: speed over the fastest peer": cost(PEERS, over="jit"),
        "eager: speed over PyTorch": cost(["torch"], over="eager"),
        "jit: speed of 2 workers over 1": ratio(right.get("jit:1"), right.get("jit:2")),
        "first two calls: time over JAX's": cost(["jit"], over="jax", key="first_call_s"),
        "peak memory over PyTorch's": cost(["jit"], over="torch", key="peak_mib"),
        "jit: speed over torch.compile": cost(["torch-compile"], over="jit"),
    }


def table(heading, rows):
    def line(cells):
        escaped = (re.sub(r"([\\|<`\[])", r"\\\1", " ".join(cell.split())) for cell in cells)
        return f"| {' | '.join(escaped)} |"

    return "\n".join([line(heading), "|---" + "|---:" * (len(heading) - 1) + "|", *map(line, rows)])


def libraries_in(report):
    return [name for name in TITLES if any(x.split(":")[0] == name for x in report["libraries"])]


def by_library(report, cell, workloads=None, key="step_s"):
    """A table of `cell(workload, row)`, with each library at its better core count by `key`."""
    names, lines = libraries_in(report), []
    for workload in workloads or report["results"]:
        rows = [best(report["results"][workload], name, key=key) for name in names]
        lines.append([workload, *(cell(workload, row) if row else "-" for row in rows)])
    return table(["Workload", *(TITLES[name] for name in names)], lines)


def summary(report):
    found = {workload: measures(rows) for workload, rows in report["results"].items()}
    lines = []
    for measure in measures({}):
        values = {workload: ratios[measure] for workload, ratios in found.items()}
        known = {workload: value for workload, value in values.items() if value}
        counted = [v for name, v in known.items() if "workers" not in measure or name not in SERIAL]
        if known:
            mean = f"**{geometric_mean(counted):.2f}**" if counted else "-"
            lines.append([measure, *(f"{v:.2f}" if v else "-" for v in values.values()), mean])
    return table(["Measure", *found, "Geometric mean"], lines)


def problems(report):
    for workload, rows in report["results"].items():
        for library, reason in report["failures"][workload].items():
            yield [workload, library, reason]
        yield from ([workload, x, "gradients differ"] for x in rows if not rows[x]["agrees"])


def sections(report):
    host = report["machine"]
    versions = "".join(f", {name} {version}" for name, version in report["versions"].items())
    yield (
        f"Measured on {host['cores']} cores of {host['processor']}, with Python {host['python']}, "
        f"NumPy {host['numpy']}{versions}:"
    )
    yield f"    {report['command']}"
    yield "Milliseconds for a step, at the better core count (in brackets):"
    yield by_library(report, lambda _, row: f"{row['step_s'] * 1e3:.2f} ({row['cores']})")
    peers = ", ".join(TITLES[name] for name in libraries_in(report) if name in PEERS) or "absent"
    yield (
        f"The peers are {peers}. A speed below 1 is a loss. The mean of 2 workers over 1 leaves "
        "out the chains of short steps."
    )
    yield summary(report)
    yield "Seconds for the first two calls, with any tracing and compiling:"
    yield by_library(report, lambda _, row: f"{row['first_call_s']:.2f}", key="first_call_s")
    if report["tenfold"]:
        growth = " and ".join(f"{x:.1f} times ({name})" for name, x in report["tenfold"].items())
        yield f"With a program ten times the size, jit's first two calls take {growth} as long."
    yield "Peak memory of the process, in MiB:"
    yield by_library(report, lambda _, row: f"{row['peak_mib']:.0f}", key="peak_mib")
    if flops := report["flops"]:
        cores, peak = max(report["peak_flops"].items(), key=lambda entry: entry[1])
        yield (
            f"Share of the peak rate, {peak / 1e9:.0f} GFLOP/s, measured on {cores} cores with "
            "large float32 products in the fastest of NumPy, PyTorch and `jit`. Only the "
            "arithmetic of matrix products is counted:"
        )
        yield by_library(report, lambda name, x: f"{flops[name] / x['step_s'] / peak:.0%}", flops)
    if failed := list(problems(report)):
        yield table(["Workload", "Left out", "Why"], failed)


def plot(report, path):
    figure, results = new_figure(path), report["results"]
    figure.set_size_inches(11, 4)
    speed, scaling = figure.subplots(1, 2, width_ratios=[2, 1])
    names = libraries_in(report)
    width = 0.8 / len(names)
    for k, name in enumerate(names):
        bars = {
            place - 0.4 + (k + 0.5) * width: value
            for place, rows in enumerate(results.values())
            if (value := ratio(best(rows, *PEERS), best(rows, name)))
        }
        speed.bar(list(bars), list(bars.values()), width, label=TITLES[name])
    speed.axhline(1, color="black", linewidth=0.6)
    speed.set_xticks(range(len(results)), list(results))
    speed.set(ylabel="speed over the fastest peer")
    figure.legend(loc="outside upper center", ncols=len(names), frameon=False)
    gains = {name: ratio(rows.get("jit:1"), rows.get("jit:2")) for name, rows in results.items()}
    gains = {name: gain for name, gain in gains.items() if gain}
    scaling.bar_label(scaling.barh(list(gains), list(gains.values())), fmt="%.2f", padding=2)
    scaling.axvline(1, color="black", linewidth=0.6)
    scaling.set(xlabel="jit: speed of 2 workers over 1", xlim=(0, max([2, *gains.values()]) * 1.15))
    scaling.invert_yaxis()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("json", type=Path, help="what compare.py --json wrote")
    parser.add_argument("--plot", type=Path, help="draw a .png, .svg or .pdf")
    arguments = parser.parse_args()
    report = json.loads(arguments.json.read_bytes())
    if report.get("format_version") != 1 or "libraries" not in report:
        parser.error(f"{arguments.json} was not written by this version of compare.py")
    print("\n\n".join(sections(report)))
    if arguments.plot:
        plot(report, arguments.plot)


if __name__ == "__main__":
    main()
