"""Train a classifier with four parallel branches on handwritten digits, on all cores.

The images are E. Alpaydin and C. Kaynak's "Optical Recognition of Handwritten Digits", from the
UCI Machine Learning Repository, as scikit-learn ships them.
"""

import argparse
import time

import numpy as np
from tqdm import tqdm

import parallel_ad as pad
from parallel_ad import nn

try:
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split
except ImportError:
    raise SystemExit("This example needs scikit-learn: pip install '.[examples]'") from None

BATCH, WIDTH, BRANCHES = 128, 256, 4


class Classifier(nn.Module):
    """No branch depends on another, so the engine runs them side by side."""

    def __init__(self):
        self.branches = [
            nn.Sequential(nn.Linear(64, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU())
            for _ in range(BRANCHES)
        ]
        self.head = nn.Linear(BRANCHES * WIDTH, 10)

    def forward(self, images):
        return self.head(np.concatenate([branch(images) for branch in self.branches], axis=1))


def make_step(model):
    optimizer = pad.optim.AdamW(model.parameters(), lr=3e-3)

    @pad.jit
    def step(images, labels):
        loss = nn.cross_entropy(model(images), labels, label_smoothing=0.1)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def train(model, images, labels, epochs, rng):
    step, batches = make_step(model), len(images) // BATCH
    with tqdm(range(epochs), desc="training", unit="epoch") as progress:
        for _ in progress:
            order = rng.permutation(len(images))[: batches * BATCH].reshape(batches, BATCH)
            losses = [step(images[batch], labels[batch]) for batch in order]
            progress.set_postfix(loss=f"{np.mean(losses):.3f}")


def seconds_per_step(worker_counts, images, labels, rounds, steps=20):
    """The median for each count. They take turns, so that noise falls on all alike."""
    step = make_step(Classifier())
    times = {workers: [] for workers in worker_counts}
    for _ in range(rounds):
        for workers, measured in times.items():
            with pad.Engine(workers):
                step(images, labels)  # Traces the first time, and starts the threads.
                start = time.perf_counter()
                for _ in range(steps):
                    step(images, labels)
                measured.append((time.perf_counter() - start) / steps)
    return {workers: np.median(measured) for workers, measured in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=7, help="of timing; 0 skips it")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if min(vars(options).values()) < 0:
        parser.error("no option may be negative")

    pixels, digits = load_digits(return_X_y=True)
    images, held_images, labels, held_labels = train_test_split(
        pixels.astype(np.float32) / 16, digits, stratify=digits, random_state=options.seed
    )
    pad.seed(options.seed)
    model, start = Classifier(), time.perf_counter()
    train(model, images, labels, options.epochs, np.random.default_rng(options.seed))
    print(f"Trained on {len(images)} images in {time.perf_counter() - start:.1f} s.")
    with pad.no_grad():
        accuracy = np.mean(model(held_images).data.argmax(axis=1) == held_labels)
    print(f"Accuracy on {len(held_images)} held-out images: {accuracy:.1%}")

    if (workers := pad.get_workers()) == 1:
        print("There is only one worker, so no speed-up to measure.")
    elif options.rounds:
        seconds = seconds_per_step((1, workers), images[:BATCH], labels[:BATCH], options.rounds)
        print(
            f"A step takes {1e3 * seconds[1]:.2f} ms on 1 worker and {1e3 * seconds[workers]:.2f} "
            f"ms on {workers}: a speed-up of {seconds[1] / seconds[workers]:.2f}."
        )


if __name__ == "__main__":
    main()
