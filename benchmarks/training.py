"""Time whole training steps, optimizer included, beside PyTorch.

The transformer is that of examples/char_transformer.py. Each contender has its own process, and
they take turns. All start from the same weights and see the same batches, and their losses must
agree.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path

import numpy as np

import parallel_ad as pad

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import char_transformer as example

OURS = ("jit", "eager")
RATE, BATCHES = 1e-3, 5
# Rounding grows from step to step, so only the first few losses can be compared this closely.
LOSS_TOLERANCE = 1e-3
# Long enough for the last contender's threads to stop spinning.
PAUSE_SECONDS = 0.2


def convnet(nn):
    """`nn` is either library's."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def batchnorm(nn):
    def block(inputs, outputs, stride):
        convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        return convolution, nn.BatchNorm2d(outputs), nn.ReLU()

    return nn.Sequential(
        *(*block(3, 32, 1), *block(32, 32, 1), *block(32, 64, 2), *block(64, 64, 1)),
        *(nn.AvgPool2d(4), nn.Flatten(), nn.Linear(64 * 4 * 4, 10)),
    )


def lstm(nn):
    class LastOutput(nn.Module):
        def forward(self, outputs_and_state):
            return outputs_and_state[0][:, -1]

    return nn.Sequential(nn.LSTM(64, 128, 2, batch_first=True), LastOutput(), nn.Linear(128, 10))


# Each model, which has ten classes, and the shape of its batch.
CLASSIFIERS = {
    "convnet": (convnet, (64, 1, 28, 28)),
    "batchnorm": (batchnorm, (32, 3, 32, 32)),
    "lstm": (lstm, (32, 50, 64)),
}


def workload(name):
    """Our model, and its batches."""
    pad.seed(0)
    rng = np.random.default_rng(0)
    if name in CLASSIFIERS:
        build, shape = CLASSIFIERS[name]
        inputs = rng.standard_normal((BATCHES, *shape), np.float32)
        labels = rng.integers(10, size=inputs.shape[:2])
        return build(pad.nn), list(zip(inputs, labels, strict=True))
    alphabet, text, _ = example.load_text()
    batches = [example.draw_batch(text, rng) for _ in range(BATCHES)]
    return example.Transformer(len(alphabet)), batches


def our_step(model, threads, compiled):
    pad.set_workers(threads)
    optimizer = pad.optim.AdamW(model.parameters(), lr=RATE)

    def step(inputs, labels):
        loss = example.loss_of(model, inputs, labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return pad.jit(step) if compiled else step


def torch_transformer(alphabet_size):
    """Written for speed, as small GPTs are: one packed projection, and fused attention."""
    import torch
    from torch import nn

    width = example.WIDTH

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(width)
            self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
            self.mlp = nn.Sequential(
                *(nn.LayerNorm(width), nn.Linear(width, 4 * width)),
                *(nn.GELU(), nn.Linear(4 * width, width)),
            )

        def forward(self, x):
            parts = self.qkv(self.norm(x)).split(width, dim=-1)
            q, k, v = (part.unflatten(-1, (example.HEADS, -1)).transpose(1, 2) for part in parts)
            mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + self.out(mixed.transpose(1, 2).flatten(2))
            return x + self.mlp(x)

    class Embeddings(nn.Module):
        def __init__(self):
            super().__init__()
            self.characters = nn.Parameter(torch.empty(alphabet_size, width))
            self.positions = nn.Parameter(torch.empty(example.CONTEXT, width))

        def forward(self, tokens):
            return nn.functional.embedding(tokens, self.characters) + self.positions

    blocks = [Block() for _ in range(example.DEPTH)]
    return nn.Sequential(
        Embeddings(), *blocks, nn.LayerNorm(width), nn.Linear(width, alphabet_size)
    )


def torch_step(name, ours, threads, channels_last):
    import torch

    torch.set_num_threads(threads)
    if name in CLASSIFIERS:
        model = CLASSIFIERS[name][0](torch.nn)
    else:
        model = torch_transformer(ours.characters.num_embeddings)
    for (key, tensor), array in zip(
        model.state_dict().items(), ours.state_dict().values(), strict=True
    ):
        is_linear = array.ndim == 2 and "weight" in key
        tensor.copy_(torch.from_numpy(array.T if is_linear else array))
    if channels_last:
        model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)

    def step(inputs, labels):
        optimizer.zero_grad()
        logits = model(torch.from_numpy(inputs)).flatten(0, -2)
        loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels).flatten())
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


contender = {}  # The step and batches of this process.


def prepare(name, library, threads):
    """Returns the losses of the first steps, which also trace and warm up."""
    model, batches = workload(name)
    if library in OURS:
        step = our_step(model, threads, compiled=library == "jit")
    else:
        step = torch_step(name, model, threads, channels_last=library != "PyTorch")
    contender.update(step=step, batches=batches)
    return [float(step(*batch)) for batch in batches]


def time_steps(steps):
    times = []
    for batch in islice(cycle(contender["batches"]), steps):
        start = time.perf_counter()
        contender["step"](*batch)
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def compare(name, options):
    libraries = [*OURS, "PyTorch"] + ["PyTorch channels-last"] * (name in ("convnet", "batchnorm"))
    times = {(library, threads): [] for library in libraries for threads in options.threads}
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        processes = {key: stack.enter_context(ProcessPoolExecutor(1, spawn)) for key in times}
        losses = {key: processes[key].submit(prepare, name, *key).result() for key in times}
        expected = losses["PyTorch", options.threads[0]]
        for key, found in losses.items():
            if not np.allclose(found, expected, rtol=LOSS_TOLERANCE):
                raise SystemExit(f"{name}: {key} has losses {found}, but PyTorch has {expected}.")
        for _ in range(options.rounds):
            for key, process in processes.items():
                time.sleep(PAUSE_SECONDS)
                times[key].append(process.submit(time_steps, options.steps).result())

    print(f"{name}: ms a step, as the median and range of {options.rounds} rounds")
    medians = {key: statistics.median(rounds) for key, rounds in times.items()}
    for (library, threads), rounds in times.items():
        figures = f"{medians[library, threads]:7.2f} ({min(rounds):.2f}-{max(rounds):.2f})"
        print(f"  {library:<22}{threads:>2} thread(s) {figures}")
    theirs = min(ms for (library, _), ms in medians.items() if library not in OURS)
    for mode in OURS:
        ours = min(medians[mode, threads] for threads in options.threads)
        print(f"  Speed of {mode} over PyTorch, each at its best: {theirs / ours:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = ["transformer", *CLASSIFIERS]
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--threads", nargs="+", type=int, default=sorted({1, pad.get_workers()}))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=15, help="in each round")
    options = parser.parse_args()
    if min(options.rounds, options.steps, *options.threads) < 1:
        parser.error("rounds, steps and threads must be at least 1")
    for name in options.workloads:
        compare(name, options)


if __name__ == "__main__":
    main()
