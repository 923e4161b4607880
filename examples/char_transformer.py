"""Train a character-level transformer on English text, then let it write.

The text is the part of the Python Software Foundation's language reference that ships with Python
for `help()`. Run the command again to resume from the last checkpoint, with a larger --steps to
train further: the result has the same bits as an unbroken run.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tqdm import tqdm

import parallel_ad as pad
from parallel_ad import nn

BATCH, CONTEXT, WIDTH, HEADS, DEPTH = 16, 64, 128, 4, 2
WARM_UP_STEPS, CHECKPOINT_STEPS = 100, 100


class Block(nn.Module):
    def __init__(self):
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        y = self.attention_norm(x)
        x = x + self.attention(y, y, y, need_weights=False, is_causal=True)[0]
        return x + self.mlp(x)


class Transformer(nn.Module):
    """From characters (batch, CONTEXT) to the logits of the character that follows each."""

    def __init__(self, alphabet_size):
        self.characters = nn.Embedding(alphabet_size, WIDTH)
        self.positions = nn.Parameter(np.zeros((CONTEXT, WIDTH), np.float32))
        self.blocks = nn.Sequential(*[Block() for _ in range(DEPTH)])
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, alphabet_size))
        for table in self.characters.weight, self.positions:
            nn.init.normal_(table, std=0.1)

    def forward(self, tokens):
        return self.head(self.blocks(self.characters(tokens) + self.positions))


def load_text():
    """The alphabet, and the training and held-out texts as positions in it."""
    # Topics repeat each other's paragraphs, which would leak into the held-out text.
    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    distinct = dict.fromkeys(" ".join(paragraph.split()) for paragraph in paragraphs)
    alphabet, tokens = np.unique(list("\n".join(distinct)), return_inverse=True)
    return "".join(alphabet), *np.split(tokens, [len(tokens) * 19 // 20])


def draw_batch(text, rng, size=BATCH):
    passages = text[rng.integers(len(text) - CONTEXT, size=(size, 1)) + np.arange(CONTEXT + 1)]
    return passages[:, :-1].copy(), passages[:, 1:].copy()


def loss_of(model, tokens, following):
    return nn.cross_entropy(model(tokens).reshape(following.size, -1), following.reshape(-1))


def train(model, text, held_out, steps, checkpoint):
    """Returns the loss of each step, and (step, held-out loss) at each checkpoint."""
    optimizer = pad.optim.AdamW(model.parameters(), lr=4e-3, weight_decay=0.1)
    schedule = pad.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: min((n + 1) / WARM_UP_STEPS, (WARM_UP_STEPS / (n + 1)) ** 0.5)
    )
    rng = np.random.default_rng(0)
    held_batch = draw_batch(held_out, rng, 4 * BATCH)
    run, generators = (checkpoint, model, optimizer, schedule), {"batches": rng}
    history = {"training": [], "held_out": []}
    if checkpoint.exists():
        history = pad.load_checkpoint(*run, generators=generators)
        print(f"Resuming from step {len(history['training'])} of {checkpoint}.")

    @pad.jit
    def step(tokens, following):
        loss = loss_of(model, tokens, following)
        loss.backward()
        optimizer.step(clip_norm=1.0)
        schedule.step()
        return loss.detach()

    done = len(history["training"])
    with tqdm(range(done + 1, steps + 1), "training", max(steps, done), initial=done) as progress:
        for count in progress:
            history["training"].append(float(step(*draw_batch(text, rng))))
            progress.set_postfix(loss=f"{np.mean(history['training'][-20:]):.3f}", refresh=False)
            if count % CHECKPOINT_STEPS == 0 or count == steps:
                with pad.no_grad():
                    history["held_out"].append((count, loss_of(model, *held_batch).item()))
                pad.save_checkpoint(*run, generators=generators, metadata=history)
    return history["training"], history["held_out"]


def plot(training, held_out, path):
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print("The loss plot needs matplotlib: pip install '.[examples]'")
        return
    figure = Figure(layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss (nats a character)")
    axes.plot(range(1, len(training) + 1), training, linewidth=0.7, label="training batch")
    axes.plot(*zip(*held_out, strict=True), "o-", label="held-out text")
    axes.legend()
    figure.savefig(path)
    print(f"Plotted the loss in {path}.")


def sample(model, alphabet, prompt, length, temperature=0.7):
    predict, rng = pad.jit(pad.no_grad()(model.forward)), np.random.default_rng(0)
    tokens = [alphabet.index(character) for character in prompt]
    for _ in range(length):
        # Always one shape, so one trace. Attention is causal, so what follows does not matter.
        recent = tokens[-CONTEXT:]
        logits = predict(np.resize(recent, (1, CONTEXT)))[0, len(recent) - 1]
        tokens.append(np.argmax(logits / temperature + rng.gumbel(size=len(alphabet))))
    return "".join(alphabet[token] for token in tokens)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000, help="in all, counting earlier runs")
    parser.add_argument("--out", type=Path, default=Path("runs/char_transformer"), help="a folder")
    parser.add_argument("--prompt", default="The ")
    parser.add_argument("--length", type=int, default=400, help="characters to write")
    options = parser.parse_args()
    alphabet, text, held_out = load_text()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if not options.prompt or not set(options.prompt) <= set(alphabet):
        parser.error(f"--prompt needs one or more of the text's characters: {alphabet!r}")

    pad.seed(0)
    model, checkpoint = Transformer(len(alphabet)), options.out / "checkpoint.safetensors"
    print(f"{len(text):,} characters, {sum(p.size for p in model.parameters()):,} weights.")
    options.out.mkdir(parents=True, exist_ok=True)
    try:
        training, held = train(model, text, held_out, options.steps, checkpoint)
    except KeyboardInterrupt:
        raise SystemExit("Stopped. The same command resumes from the last checkpoint.") from None
    print(f"Held-out loss after {held[-1][0]} steps: {held[-1][1]:.3f} nats a character.")
    plot(training, held, options.out / "loss.png")
    print(f"\n{sample(model, alphabet, options.prompt, options.length)}")


if __name__ == "__main__":
    main()
