"""What the scheduler spends on an empty native task, and on handing one over, in nanoseconds."""

import argparse
import time

import numpy as np

import parallel_ad as pad
from parallel_ad.native import extension
from parallel_ad.profiling.recorder import Recorder
from parallel_ad.runtime.engine import current_scheduler

TASKS, LAYER = 16_384, 64
SHAPES = {
    "independent": lambda task: [],
    "one chain": lambda task: [task + 1],
    "layers of 64": lambda task: [task + LAYER, task // LAYER * LAYER + LAYER + (task + 1) % LAYER],
}


def empty_plan(successors_of):
    tasks, edges = [], []
    for task in range(TASKS):
        following = [other for other in successors_of(task) if other < TASKS]
        tasks += 0, 0, len(edges), len(edges) + len(following), -1, 1
        edges += following
    return extension.Plan((), (), np.empty(0, np.int64), tasks, np.array(edges, np.int64), [0])


def handover(pause):
    """From a job's start to that of a helper's first task, and from its last task to its end."""
    x, recorder, starts, ends = pad.Tensor(np.ones(1 << 17)), Recorder(), [], []
    with pad.Engine(2):
        for _ in range(300):
            np.exp(x)
            time.sleep(pause) if pause else None
            rows = recorder.record(lambda: np.exp(x), 2, alone=False).rows
            (_, _, end, caller, *_), tasks = rows[0], rows[1:]
            if len(helped := tasks[tasks[:, 3] != caller]):
                starts.append(helped[:, 1].min() - tasks[:, 1].min())
                ends.append(end - tasks[:, 2].max())
    return np.median(starts), np.median(ends)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 64])
    counts = parser.parse_args().workers
    for name, successors_of in SHAPES.items():
        plan = empty_plan(successors_of)
        for workers in counts:
            with pad.Engine(workers):
                marks = [time.perf_counter_ns()]
                for _ in range(101):
                    plan.run((), current_scheduler(), TASKS, 10.0 * TASKS)
                    marks.append(time.perf_counter_ns())
            print(f"{name}, {workers} workers: {np.median(np.diff(marks)) / TASKS:.0f}")
    for name, pause in ("spinning", 0), ("sleeping", 0.002):
        there, back = handover(pause)
        print(f"handing over to a {name} helper: {there:.0f}, and back: {back:.0f}")


if __name__ == "__main__":
    main()
