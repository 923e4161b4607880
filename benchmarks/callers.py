"""Throughput of one compiled step called from several threads, beside one thread on one worker."""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import parallel_ad as pad
from parallel_ad.scaling.steps import OPS
from parallel_ad.scaling.workloads import WORKLOADS

TURN_SECONDS = 0.5


def steps_a_second(step, engine, callers):
    start = time.perf_counter()

    def count(_):
        steps = 0
        with engine.activate():
            while time.perf_counter() < start + TURN_SECONDS:
                step()
                steps += 1
        return steps

    with ThreadPoolExecutor(callers) as threads:
        return sum(threads.map(count, range(callers))) / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="towers")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--callers", type=int, nargs="+", default=[1, 2, 8])
    parser.add_argument("--turns", type=int, default=7)
    options = parser.parse_args()
    params, batch, loss = WORKLOADS[options.workload]()
    step = partial(pad.jit(pad.value_and_grad(partial(loss, OPS))), params, batch)
    step()
    ratios = {callers: [] for callers in options.callers}
    with pad.Engine(1) as alone, pad.Engine(options.workers) as shared:
        for _ in range(options.turns):
            base = steps_a_second(step, alone, 1)
            for callers, found in ratios.items():
                found.append(steps_a_second(step, shared, callers) / base)
    for callers, found in ratios.items():
        spread = f"{min(found):.2f} to {max(found):.2f}"
        print(f"{callers} on {options.workers} workers: {statistics.median(found):.2f} ({spread})")


if __name__ == "__main__":
    main()
