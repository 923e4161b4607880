"""The eager backward pass alone: how many times as fast it is on two workers as on one."""

import statistics
import time
from unittest import mock

import gradients
import models

import parallel_ad as pad
from parallel_ad.engine import backward
from parallel_ad.scaling.steps import built_in_step

SECONDS = 10
STEPS = {
    "transformer": lambda: built_in_step(gradients.WORKLOADS["transformer"](), False),
    "mlp": lambda: built_in_step(gradients.WORKLOADS["mlp"](), False),
    "resnet": lambda: models.LIBRARIES["eager"](models.WORKLOADS["resnet"](), 1),
}


def seconds_in_passes(step, engine):
    spent, visit_nodes = [], backward.visit_nodes

    def timed(*arguments):
        start = time.perf_counter()
        gradients = visit_nodes(*arguments)
        spent.append(time.perf_counter() - start)
        return gradients

    with engine.activate(), mock.patch.object(backward, "visit_nodes", timed):
        step()
    return sum(spent)


def main():
    one, two = pad.Engine(1), pad.Engine(2)
    for name, make in STEPS.items():
        step, gains, end = make(), [], time.monotonic() + SECONDS
        while time.monotonic() < end:
            gains.append(seconds_in_passes(step, one) / seconds_in_passes(step, two))
        print(f"{name}: {statistics.median(gains):.2f}")


if __name__ == "__main__":
    main()
