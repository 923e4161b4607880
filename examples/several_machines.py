"""Train a classifier of handwritten digits on several processes or machines.

    mpiexec -n 2 python examples/several_machines.py
    python examples/several_machines.py            # the same result, on one

The data are the UCI optical digits of E. Alpaydin and C. Kaynak, which ship with scikit-learn.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import parallel_ad as pad
from parallel_ad import distributed, nn

BATCH = 125
HELD_OUT = 297


def main():
    distributed.init()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--checkpoint", type=Path, help="save here, and resume from here")
    parser.add_argument("--eager", action="store_true", help="do not compile the step")
    options = parser.parse_args()
    leader = distributed.rank() == 0

    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    pad.seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = pad.optim.AdamW(model.parameters(), lr=3e-3)
    generators = {"order": np.random.default_rng(0)}

    # Only rank 0 touches the file, so the machines need no shared disk.
    done = 0
    if leader and options.checkpoint and options.checkpoint.exists():
        done = pad.load_checkpoint(options.checkpoint, model, optimizer, generators=generators)
    done = distributed.broadcast(model, optimizer, generators=generators, metadata=done)

    backward = distributed.data_parallel(
        lambda x, y: nn.cross_entropy(model(x), y), model.parameters()
    )

    def step(x, y):
        loss = backward(x, y)
        optimizer.step(clip_norm=1.0)
        return loss

    step = step if options.eager else pad.jit(step)
    if leader:
        print(f"ranks: {distributed.size()}, workers on rank 0: {pad.get_workers()}")
    for epoch in range(done + 1, options.epochs + 1):
        order = HELD_OUT + generators["order"].permutation(len(images) - HELD_OUT)
        loss = np.mean([step(images[rows], labels[rows]) for rows in order.reshape(-1, BATCH)])
        if leader:
            guesses = model(images[:HELD_OUT]).data.argmax(axis=1)
            accuracy = np.mean(guesses == labels[:HELD_OUT])
            print(f"epoch {epoch}: loss {loss:.4f}, held-out accuracy {accuracy:.1%}", flush=True)
        if leader and options.checkpoint:
            pad.save_checkpoint(
                options.checkpoint, model, optimizer, generators=generators, metadata=epoch
            )


if __name__ == "__main__":
    main()
