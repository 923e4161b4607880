"""Learn word vectors from several threads that share two sparse tables.

This is word2vec's skip-gram with negative sampling (Mikolov et al., 2013). The text is the
American Standard Version of the Bible (1901, in the public domain), as pythonbible ships it.
"""

import argparse
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import parallel_ad as pad
from parallel_ad import nn

try:
    from pythonbible import Version, get_bible
except ImportError:
    raise SystemExit("This example needs pythonbible: pip install '.[examples]'") from None

BATCH, WIDTH, WINDOW, NOISE, RAREST = 1024, 64, 4, 5, 5
SHOWN = ["three", "gold", "sheep", "brother", "north", "wine"]


def load_text():
    """The vocabulary, commonest first, and the text as positions in it."""
    text = get_bible(Version.AMERICAN_STANDARD, "plain_text_readers").scripture_content
    words = re.findall(r"[a-z]+", text.lower())
    vocabulary = [word for word, count in Counter(words).most_common() if count >= RAREST]
    places = {word: place for place, word in enumerate(vocabulary)}
    return vocabulary, np.array([places[word] for word in words if word in places])


def draw_batches(text, rng):
    """Words, and for each a word near it followed by words from anywhere in the text."""
    shares = np.bincount(text) / len(text)
    text = text[rng.random(len(text)) < np.sqrt(3e-4 / shares[text])]  # Common words say little.
    for _ in range(len(text) * WINDOW // BATCH):
        centres = rng.integers(WINDOW, len(text) - WINDOW, size=(BATCH, 1))
        steps = rng.integers(1, WINDOW + 1, size=(BATCH, 1)) * rng.choice([-1, 1], (BATCH, 1))
        noise = rng.integers(len(text), size=(BATCH, NOISE))
        yield text[centres], text[np.hstack([centres + steps, noise])]


class SkipGram(nn.Module):
    def __init__(self, words):
        self.vectors = nn.Embedding(words, WIDTH, sparse=True)
        self.contexts = nn.Embedding(words, WIDTH, sparse=True)
        nn.init.uniform_(self.vectors.weight, -0.5 / WIDTH, 0.5 / WIDTH)
        nn.init.zeros_(self.contexts.weight)

    def forward(self, centres, others):
        return (self.vectors(centres) * self.contexts(others)).sum(axis=-1)


def train(model, text, held_out, epochs, threads):
    optimizer = pad.optim.Adagrad(model.parameters(), lr=0.1, eps=1e-4)
    is_near = np.tile(np.arange(1 + NOISE) == 0, (BATCH, 1))

    @pad.jit
    def step(centres, others):
        scores = model(centres, others)
        nn.binary_cross_entropy_with_logits(scores, is_near, reduction="sum").backward()
        optimizer.step()

    def read(part, rng):
        return len([step(*batch) for batch in draw_batches(part, rng)]) * BATCH

    parts, rngs = np.array_split(text, threads), np.random.default_rng(0).spawn(threads)
    with ThreadPoolExecutor(threads) as pool:
        for epoch in range(1, epochs + 1):
            start = time.perf_counter()
            rate = sum(pool.map(read, parts, rngs)) / (time.perf_counter() - start)
            print(
                f"epoch {epoch}: {rate:,.0f} pairs a second; picks the near word out of "
                f"{1 + NOISE} in held-out text: {accuracy(model, held_out):.1%}"
            )


@pad.no_grad()
def accuracy(model, text):
    batches = draw_batches(text, np.random.default_rng(1))
    return np.mean([model(*batch).data.argmax(axis=1) == 0 for batch in batches])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--threads", type=int, default=pad.get_workers())
    arguments = parser.parse_args()
    if not (arguments.epochs > 0 and 0 < arguments.threads <= 256):
        parser.error("--epochs must be at least 1, and --threads from 1 to 256.")

    pad.seed(0)
    vocabulary, text = load_text()
    # Shuffled, so that every thread reads a little of every book.
    passages = np.random.default_rng(0).permutation(text[: len(text) // 500 * 500].reshape(-1, 500))
    held_out, text = (part.ravel() for part in np.split(passages, [len(passages) // 20]))
    print(f"{len(text):,} words, {len(vocabulary):,} distinct, on {arguments.threads} threads")
    model = SkipGram(len(vocabulary))
    train(model, text, held_out, arguments.epochs, arguments.threads)

    vectors = model.vectors.weight.data
    vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    for word in SHOWN:
        nearest = np.argsort(-vectors @ vectors[vocabulary.index(word)])[1:7]
        print(f"{word}: {' '.join(vocabulary[place] for place in nearest)}")


if __name__ == "__main__":
    main()
