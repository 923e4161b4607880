"""The suite of trainers: one small model, and steps with the Python that people put around them.

A workload is `build(lib, model, optimizer)`, which gives `(step, arguments)`: the function to
compile, and the arguments of its k-th call. What is compared is the loss of the twelfth call.
"""

import dataclasses
import itertools
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
from models import filled

CONTENDERS = ["eager:2", "jit:2", "torch:2"]
STEPS_BEFORE_COMPARING = 10
ROWS, WIDTH, LAYERS, CLASSES = 32, 32, 6, 4


def batch_of(lib):
    rng = np.random.default_rng(0)
    return lib.array(rng.standard_normal((ROWS, WIDTH), np.float32)), lib.array(
        rng.integers(CLASSES, size=ROWS)
    )


def bare(lib, model, optimizer):
    data = batch_of(lib)

    def step(x, labels):
        loss = lib.cross_entropy(model(x), labels)
        loss.backward()
        lib.update(optimizer)
        return loss.detach()

    return step, lambda k: data


def warm_up(lib, model, optimizer):
    """A trainer that counts its steps, sets the rate from the count, and keeps its losses."""
    inner, arguments = bare(lib, model, optimizer)

    class Trainer:
        def __init__(self):
            self.steps, self.losses = 0, []

        def step(self, x, labels):
            self.steps += 1
            optimizer.param_groups[0]["lr"] = 1e-3 * min(1, self.steps / 1_000_000 + 0.1)
            self.losses.append(inner(x, labels).item())
            return self.losses[-1]

    return Trainer().step, arguments


def guarded(lib, model, optimizer):
    """Batches are dataclasses, a bad one is skipped, and other threads can hold the updates up."""
    Batch = dataclasses.make_dataclass("Batch", ["x", "labels", "name"])
    lock, stop, data = threading.Lock(), threading.Event(), batch_of(lib)

    def step(batch):
        loss = lib.cross_entropy(model(batch.x), batch.labels)
        if loss < 1e6 and not stop.is_set():
            loss.backward()
            with lock:
                lib.update(optimizer)
        return loss.detach()

    return step, lambda k: (Batch(*data, f"batch {k}"),)


def mixup(lib, model, optimizer):
    """Mixes samples by a NumPy generator, and steps after every fourth batch."""
    rng, data = np.random.default_rng(1), batch_of(lib)

    def step(x, labels, index):
        share, order = float(rng.beta(2, 2)), lib.array(rng.permutation(ROWS))
        scores = model(share * x + (1 - share) * x[order])
        loss = share * lib.cross_entropy(scores, labels) + (1 - share) * lib.cross_entropy(
            scores, labels[order]
        )
        loss.backward()
        if index % 4 == 3:
            lib.update(optimizer)
        return loss.detach()

    return step, lambda k: (*data, k)


BUILDS = {"bare": bare, "warm_up": warm_up, "guarded": guarded, "mixup": mixup}
WORKLOADS = {name: partial(lambda build: build, build) for name, build in BUILDS.items()}


def run(lib, build, wrap):
    nn = lib.nn
    hidden = (
        layer
        for _ in range(LAYERS)
        for layer in (nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU())
    )
    model = filled(lib, nn.Sequential(*hidden, nn.Linear(WIDTH, CLASSES)))
    step, arguments = build(lib, model, lib.AdamW(model.parameters(), lr=1e-4))
    step, count = wrap(step), itertools.count()
    return lambda: (None, {"loss": np.float32(float(step(*arguments(next(count)))))})


def parallel_ad(build, threads, compiled):
    import parallel_ad as pad

    pad.set_workers(threads)
    lib = SimpleNamespace(
        nn=pad.nn,
        stores_inputs_first=True,
        array=np.asarray,
        assign=lambda parameter, values: setattr(parameter, "data", values),
        cross_entropy=pad.nn.cross_entropy,
        AdamW=pad.optim.AdamW,
        update=lambda optimizer: optimizer.step(),
    )
    return run(lib, build, pad.jit if compiled else lambda step: step)


def pytorch(build, threads):
    import torch

    torch.set_num_threads(threads)
    lib = SimpleNamespace(
        nn=torch.nn,
        stores_inputs_first=False,
        array=torch.from_numpy,
        assign=lambda parameter, values: parameter.data.copy_(torch.from_numpy(values)),
        cross_entropy=torch.nn.functional.cross_entropy,
        AdamW=partial(torch.optim.AdamW, fused=True),
        update=lambda optimizer: (optimizer.step(), optimizer.zero_grad()),
    )
    return run(lib, build, lambda step: step)


LIBRARIES = {
    "jit": partial(parallel_ad, compiled=True),
    "eager": partial(parallel_ad, compiled=False),
    "torch": pytorch,
}
