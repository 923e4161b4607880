"""Time parallel_ad beside its peers on one suite, on Linux.

    pip install torch jax autograd
    python benchmarks/compare.py programs --json comparison.json
    python benchmarks/report.py comparison.json --plot comparison.png

A suite is the file of its name. `name:N` runs one of its libraries on N cores, by CPU affinity and
the library's own thread setting. Each runs in a process of its own, and they take turns, so a noisy
neighbour hits all alike. The exit status is 1 if a library fails, or if its results differ from the
first one's.
"""

# NumPy is imported late: a BLAS counts the cores when it loads, which must follow the pinning.
import argparse
import importlib
import json
import multiprocessing
import os
import shlex
import statistics
import sys
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path

SUITES = ("gradients", "programs", "simulations", "loops", "models", "trainers", "scientific")
TURN_SECONDS = 0.25
SETTLE_SECONDS = 0.15  # Lets the last library's spinning threads go to sleep.
PRODUCT_BOUND = ("towers", "mlp", "transformer")
TENFOLD = {"ode": {"steps": 5000}, "lstm64": {"steps": 200}}
SPAWN = multiprocessing.get_context("spawn")


def pin(cores):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])


def first_call(suite_name, workload_name, library, sizes):
    """The step, how long its first two calls took, and its results. None if there is no such.

    The second counts too, since that is where `jit` observes a function.
    """
    name, cores = library.split(":")
    pin(int(cores))
    suite = importlib.import_module(suite_name)
    if (step := suite.LIBRARIES[name](suite.WORKLOADS[workload_name](**sizes), int(cores))) is None:
        return None
    start = time.perf_counter()
    step()
    _, grads = step()
    seconds = time.perf_counter() - start
    for _ in range(getattr(suite, "STEPS_BEFORE_COMPARING", 0)):
        _, grads = step()
    return step, seconds, grads


def serve(pipe, *names):
    if (found := first_call(*names, {})) is None:
        return pipe.send((None, None))
    step, seconds, grads = found
    import numpy as np

    pipe.send((seconds, {key: np.array(np.asarray(grad)) for key, grad in grads.items()}))
    while pipe.recv():
        times, end = [], time.perf_counter() + TURN_SECONDS
        while len(times) < 3 or time.perf_counter() < end:
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
        pipe.send(statistics.median(times))
    # Not getrusage, whose peak starts from that of the parent process.
    pipe.send(int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024)


def agree(grads, reference):
    import numpy as np

    scale = max(np.abs(grad).max() for grad in reference.values())
    return all(
        grads[key].dtype == grad.dtype
        and np.allclose(grads[key], grad, rtol=0, atol=scale * np.finfo(grad.dtype).eps ** 0.5 * 8)
        for key, grad in reference.items()
    )


def measure(suite_name, workload_name, libraries, turns, patience):
    """A row for each library that works, and the reason for each that does not."""
    pipes, rows, failures, reference = {}, {}, {}, None
    for library in libraries:
        pipe, child = SPAWN.Pipe()
        names = suite_name, workload_name, library
        process = SPAWN.Process(target=serve, args=(child, *names), daemon=True)
        process.start()
        child.close()
        if not pipe.poll(patience):
            process.kill()
            failures[library] = f"no first call within {patience:g} s"
            continue
        try:
            seconds, grads = pipe.recv()
        except EOFError:
            failures[library] = "raised an error"
            continue
        if seconds is None:
            continue
        pipes[library], reference = pipe, reference or grads
        rows[library] = {"first_call_s": seconds, "agrees": agree(grads, reference), "turns_s": []}
    for _ in range(turns):
        for library, pipe in pipes.items():
            time.sleep(SETTLE_SECONDS)
            pipe.send(True)
            rows[library]["turns_s"].append(pipe.recv())
    for library, pipe in pipes.items():
        pipe.send(False)
        rows[library]["peak_mib"] = pipe.recv()
        rows[library]["step_s"] = statistics.median(rows[library]["turns_s"])
    return rows, failures


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, SPAWN) as pool:
        return pool.submit(function, *arguments).result()


def first_call_seconds(workload_name, library, sizes):
    return first_call("gradients", workload_name, library, sizes)[1]


def tenfold_growth(workload_name, library):
    """How much longer the first call takes at ten times the size: the median of three pairs."""
    seconds = partial(in_new_process, first_call_seconds, workload_name, library)
    return statistics.median(seconds(TENFOLD[workload_name]) / seconds({}) for _ in range(3))


def peak_flops(cores):
    """The best rate of a large float32 product, in NumPy's BLAS, PyTorch's or our own kernels."""
    pin(cores)
    import numpy as np
    import torch

    import parallel_ad as pad

    torch.set_num_threads(cores)
    best = 0.0
    for size in (512, 1024, 2048):
        a, b, out = np.random.default_rng(0).random((3, size, size), np.float32)
        for product in (
            partial(np.matmul, a, b, out=out),
            partial(torch.matmul, *map(torch.from_numpy, (a, b)), out=torch.from_numpy(out)),
            partial(pad.jit(np.matmul), a, b),
        ):
            time.sleep(SETTLE_SECONDS)
            best = max(best, 2 * size**3 / min(timeit.repeat(product, number=1, repeat=8)))
    return best


def product_flops(workload_name):
    """The multiplications and additions in one step's matrix products, as PyTorch counts them."""
    from gradients import LIBRARIES, WORKLOADS
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    step = LIBRARIES["torch"](WORKLOADS[workload_name](), 1)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        step()
    return counter.get_total_flops()


def parse_arguments():
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite", choices=SUITES, nargs="?", default="gradients")
    parser.add_argument("--workloads", nargs="+")
    parser.add_argument("--libraries", nargs="+")
    parser.add_argument("--also", nargs="+", default=[], help="more libraries")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--patience", type=float, default=300, help="seconds for a first call")
    parser.add_argument("--json", type=Path, help="write all that report.py needs to this file")
    arguments = parser.parse_args()
    suite = importlib.import_module(arguments.suite)

    def library(text):
        name, _, count = text.partition(":")
        if name not in suite.LIBRARIES or count not in ("", *map(str, range(1, cores + 1))):
            parser.error(f"{text!r} is not name:N, with N up to {cores}, of {[*suite.LIBRARIES]}")
        return f"{name}:{count or cores}"

    usual = [text for text in suite.CONTENDERS if int(text.partition(":")[2]) <= cores]
    chosen = map(library, (arguments.libraries or usual) + arguments.also)
    arguments.libraries = list(dict.fromkeys(chosen))
    arguments.workloads = arguments.workloads or list(suite.WORKLOADS)
    if unknown := set(arguments.workloads) - set(suite.WORKLOADS):
        parser.error(f"{min(unknown)!r} is not one of {[*suite.WORKLOADS]}")
    if arguments.turns < 1:
        parser.error("--turns must be at least 1")
    return arguments


def background(suite_name, libraries):
    from parallel_ad.scaling.measure import machine

    versions = {}
    for package in ("torch", "jax", "autograd"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "format_version": 1,
        "command": shlex.join(["python", "benchmarks/compare.py", *sys.argv[1:]]),
        "suite": suite_name,
        "machine": machine(),
        "versions": versions,
        "libraries": libraries,
        **{key: {} for key in ("results", "failures", "tenfold", "flops", "peak_flops")},
    }


def add_context(report, name):
    """What gives a workload's times their scale: its arithmetic, and its first call's growth."""
    rows = report["results"][name]
    if name in TENFOLD and (jit := next((x for x in rows if x.startswith("jit:")), None)):
        report["tenfold"][name] = tenfold_growth(name, jit)
    if name in PRODUCT_BOUND and "torch" in report["versions"]:
        report["flops"][name] = in_new_process(product_flops, name)
        # Measured beside each workload, since a shared machine's speed comes and goes.
        for cores in {library.split(":")[1] for library in rows}:
            rate = in_new_process(peak_flops, int(cores))
            report["peak_flops"][cores] = max(rate, report["peak_flops"].get(cores, 0))


def main():
    arguments = parse_arguments()
    report = background(arguments.suite, arguments.libraries)
    print(f"{'workload':18}{'library':16}{'step ms':>10}{'/ first':>9}{'2 calls s':>12}{'MiB':>7}")
    for name in arguments.workloads:
        rows, failures = measure(
            arguments.suite, name, arguments.libraries, arguments.turns, arguments.patience
        )
        report["results"][name], report["failures"][name] = rows, failures
        for library, row in rows.items():
            ratio = row["step_s"] / next(iter(rows.values()))["step_s"]
            print(
                f"{name:18}{library:16}{row['step_s'] * 1e3:10.2f}{ratio:9.2f}"
                f"{row['first_call_s']:12.2f}{row['peak_mib']:7.0f}"
                + ("" if row["agrees"] else "  RESULTS DIFFER"),
                flush=True,
            )
        for library, reason in failures.items():
            print(f"{name:18}{library:16}  FAILED: {reason}", flush=True)
        if arguments.json:  # After every workload, so that an interrupted run keeps its figures.
            add_context(report, name)
            arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    rows = [row for rows in report["results"].values() for row in rows.values()]
    return int(any(report["failures"].values()) or not all(row["agrees"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
