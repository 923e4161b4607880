"""Fine-tune the sentence encoder all-MiniLM-L6-v2 to route a sentence to the package it describes.

A sentence goes to the package whose name has the nearest vector. The sentences are first lines of
docstrings in the Python Software Foundation's standard library, read from this Python's own copy.
"""

import ast
import itertools
import re
import sysconfig
from pathlib import Path

import hub
import numpy as np
from tqdm import tqdm

import parallel_ad as pad
from parallel_ad import nn

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = ["asyncio", "email", "http", "importlib", "logging", "multiprocessing", "urllib", "xml"]
BATCH, LONGEST, HELD_OUT, SHARPNESS = 32, 20, 300, 20.0

# BERT's layer is `TransformerEncoderLayer` under other names.
LAYER_NAMES = {
    "self_attn.in_proj_": [f"attention.self.{part}." for part in ("query", "key", "value")],
    "self_attn.out_proj.": ["attention.output.dense."],
    "norm1.": ["attention.output.LayerNorm."],
    "linear1.": ["intermediate.dense."],
    "linear2.": ["output.dense."],
    "norm2.": ["output.LayerNorm."],
}


class Encoder(nn.Module):
    """From tokens, and True where they are padding, to a unit vector for each sentence."""

    def __init__(self, config):
        width, eps = config["hidden_size"], config["layer_norm_eps"]
        self.word_embeddings = nn.Embedding(config["vocab_size"], width)
        self.position_embeddings = nn.Embedding(config["max_position_embeddings"], width)
        self.token_type_embeddings = nn.Embedding(config["type_vocab_size"], width)
        self.LayerNorm = nn.LayerNorm(width, eps)
        sizes = width, config["num_attention_heads"], config["intermediate_size"]
        self.layers = [
            nn.TransformerEncoderLayer(*sizes, 0.0, config["hidden_act"], eps, batch_first=True)
            for _ in range(config["num_hidden_layers"])
        ]

    def forward(self, tokens, padding):
        places = self.position_embeddings.weight[: tokens.shape[1]]
        x = self.word_embeddings(tokens) + (places + self.token_type_embeddings.weight[0])
        x = self.LayerNorm(x)
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=padding)
        total = np.where(padding[..., None], 0, x).sum(axis=1)
        return total / np.linalg.norm(total, axis=1, keepdims=True)


def renamed(bert, depth):
    """BERT's arrays under the names of `Encoder`, still in PyTorch's layout."""
    state = {
        name.removeprefix("embeddings."): array
        for name, array in bert.items()
        if re.fullmatch(r"embeddings\..*\.(weight|bias)", name)
    }
    for k, ours, kind in itertools.product(range(depth), LAYER_NAMES, ("weight", "bias")):
        parts = [bert[f"encoder.layer.{k}.{theirs}{kind}"] for theirs in LAYER_NAMES[ours]]
        state[f"layers.{k}.{ours}{kind}"] = np.concatenate(parts)
    return state


def load(name):
    model = Encoder(hub.config_of(name))
    model.load_state_dict(renamed(hub.weights_of(name), len(model.layers)), layout="torch")
    return model


def first_lines(package):
    for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
                yield ast.get_docstring(node).splitlines()[0]


def load_samples(rng):
    """Lists of distinct (sentence, label) for training, and held out."""
    labels = {line: k for k, package in enumerate(PACKAGES) for line in first_lines(package)}
    samples = list(labels.items())
    rng.shuffle(samples)
    return samples[HELD_OUT:], samples[:HELD_OUT]


def encoded(tokenizer, texts):
    """Padded to the longest text, rounded up so that lengths recur."""
    tokenizer.enable_truncation(LONGEST)
    tokenizer.enable_padding(pad_to_multiple_of=4)
    rows = tokenizer.encode_batch(list(texts))
    return np.array([x.ids for x in rows]), np.array([x.attention_mask for x in rows]) == 0


def make_step(model, optimizer):
    @pad.jit
    def step(names, sentences, labels):
        loss = nn.cross_entropy(SHARPNESS * model(*sentences) @ model(*names).T, labels)
        loss.backward()
        optimizer.step(clip_norm=1.0)
        return loss.detach()

    return step


@pad.no_grad()
def accuracy(model, names, batches):
    targets = model(*names).data
    hits = [(model(*x).data @ targets.T).argmax(axis=1) == labels for x, labels in batches]
    return np.concatenate(hits).mean()


def main():
    parser = hub.parser_for(__doc__, MODEL)
    parser.add_argument("--epochs", type=hub.positive, default=1)
    options = parser.parse_args()
    pad.seed(options.seed)
    model, tokenizer = load(options.model), hub.tokenizer_of(options.model)

    def collate(samples):
        sentences, labels = zip(*samples, strict=True)
        return encoded(tokenizer, sentences), np.array(labels)

    names = encoded(tokenizer, PACKAGES)
    training, held_out = load_samples(np.random.default_rng(options.seed))
    batches = pad.DataLoader(training, BATCH, shuffle=True, collate_fn=collate)
    tests = pad.DataLoader(held_out, BATCH, collate_fn=collate)

    print(f"Before: {accuracy(model, names, tests):.1%} of {HELD_OUT} held-out sentences right")
    step = make_step(model, pad.optim.AdamW(model.parameters(), lr=1e-4))
    for epoch in range(options.epochs):
        for batch in (progress := tqdm(batches, f"epoch {epoch + 1}", unit="step")):
            progress.set_postfix(loss=f"{step(names, *batch):.3f}", refresh=False)
    print(f"After: {accuracy(model, names, tests):.1%} of {HELD_OUT} held-out sentences right")
    if options.out:
        pad.save(options.out, model.state_dict())


if __name__ == "__main__":
    hub.run(main)
