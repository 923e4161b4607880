"""Adapt DistilGPT2 to Python's language reference with low-rank adapters, then let it write.

The adapters are Hu et al.'s LoRA (2021). The text is the part of the Python Software Foundation's
language reference that ships with Python for `help()`.
"""

import math
from pydoc_data.topics import topics

import hub
import numpy as np
from tqdm import tqdm

import parallel_ad as pad
from parallel_ad import nn

MODEL = "distilbert/distilgpt2"
BATCH, CONTEXT, RANK, HELD_OUT, CANDIDATES = 4, 64, 8, 24, 20


class Block(nn.Module):
    def __init__(self, width, heads, eps):
        self.heads = heads
        self.ln_1, self.ln_2 = nn.LayerNorm(width, eps), nn.LayerNorm(width, eps)
        self.attn = {"c_attn": nn.Linear(width, 3 * width), "c_proj": nn.Linear(width, width)}
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential({"c_fc": up, "gelu": nn.GELU("tanh"), "c_proj": down})

    def forward(self, x, past):
        mixed = self.attn["c_attn"](self.ln_1(x))
        q, k, v = mixed.reshape(*x.shape[:2], 3, self.heads, -1).transpose(2, 0, 3, 1, 4)
        if past is not None:
            k, v = np.concatenate([past[0], k], axis=2), np.concatenate([past[1], v], axis=2)
        seen = nn.attention(q, k, v, causal=past is None)
        x = x + self.attn["c_proj"](seen.swapaxes(1, 2).reshape(x.shape))
        return x + self.mlp(self.ln_2(x)), (k, v)


class GPT2(nn.Module):
    """Gives logits, and the keys and values so far. With those as `cache`, pass one token a row."""

    def __init__(self, config):
        width, eps = config["n_embd"], config["layer_norm_epsilon"]
        self.wte = nn.Embedding(config["vocab_size"], width)
        self.wpe = nn.Embedding(config["n_positions"], width)
        self.h = [Block(width, config["n_head"], eps) for _ in range(config["n_layer"])]
        self.ln_f = nn.LayerNorm(width, eps)

    def forward(self, tokens, cache=None):
        start = 0 if cache is None else cache[0][0].shape[2]
        x, kept = self.wte(tokens) + self.wpe.weight[start : start + tokens.shape[1]], []
        for block, past in zip(self.h, cache or [None] * len(self.h), strict=True):
            x, present = block(x, past)
            kept.append(present)
        return self.ln_f(x) @ self.wte.weight.T, kept


class Adapted(nn.Module):
    """A layer plus a product of two thin matrices, which begins as zero."""

    def __init__(self, base):
        self.base = base
        self.down = nn.Linear(base.in_features, RANK, bias=False)
        self.up = nn.Linear(RANK, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def load(name):
    model, arrays = GPT2(hub.config_of(name)), hub.weights_of(name)
    state = {key.removeprefix("transformer."): array for key, array in arrays.items()}
    # GPT-2 alone among PyTorch's models stores its matrices as we do. It also stores its masks.
    wanted = {key: state[key] for key, _ in model.named_parameters()}
    model.load_state_dict(wanted, layout="native")
    return model


def adapt(model):
    """Freeze the model and give its attention adapters. Returns their Parameters by name."""
    for block in model.requires_grad_(False).h:
        block.attn = {name: Adapted(layer) for name, layer in block.attn.items()}
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def load_passages(tokenizer):
    """Rows of tokens for training, and held out."""
    # Topics repeat each other's paragraphs, which would leak into the held-out text.
    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    distinct = dict.fromkeys(" ".join(paragraph.split()) for paragraph in paragraphs)
    tokens = np.array(tokenizer.encode("\n".join(distinct)).ids)
    rows = tokens[: len(tokens) - len(tokens) % (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
    return rows[:-HELD_OUT], rows[-HELD_OUT:]


def loss_of(model, rows):
    logits, _ = model(rows[:, :-1])
    return nn.cross_entropy(logits.reshape(-1, logits.shape[-1]), rows[:, 1:].ravel())


def make_step(model, optimizer):
    @pad.jit
    def step(rows):
        loss = loss_of(model, rows)
        loss.backward()
        optimizer.step(clip_norm=1.0)
        return loss.detach()

    return step


@pad.no_grad()
def perplexity(model, rows):
    return math.exp(np.mean([loss_of(model, x).item() for x in pad.DataLoader(rows, BATCH)]))


@pad.no_grad()
def generate(model, prompt, length, rng):
    """The prompt's tokens and `length` more, each drawn from the likeliest few."""
    tokens, latest, cache = list(prompt), np.array([prompt]), None
    for _ in range(length):
        logits, cache = model(latest, cache)
        scores = logits.data[0, -1].astype(np.float64)
        best = np.argpartition(scores, -CANDIDATES)[-CANDIDATES:]
        tokens.append(int(rng.choice(best, p=nn.softmax(scores[best]))))
        latest = np.array([tokens[-1:]])
    return tokens


def main():
    parser = hub.parser_for(__doc__, MODEL)
    parser.add_argument("--steps", type=hub.positive, default=20)
    parser.add_argument("--prompt", default="The try statement")
    parser.add_argument("--length", type=hub.positive, default=40, help="in tokens")
    options = parser.parse_args()
    pad.seed(options.seed)
    model, tokenizer = load(options.model), hub.tokenizer_of(options.model)
    prompt, room = tokenizer.encode(options.prompt).ids, len(model.wpe.weight)
    if not 0 < len(prompt) <= room - options.length:
        parser.error(f"--prompt needs some text, and with --length at most {room} tokens")
    training, held_out = load_passages(tokenizer)

    def report(when):
        text = generate(model, prompt, options.length, np.random.default_rng(options.seed))
        print(f"{when}: perplexity {perplexity(model, held_out):.1f}\n{tokenizer.decode(text)}\n")

    report("Before")
    adapters, rng = adapt(model), np.random.default_rng(options.seed)
    step = make_step(model, pad.optim.AdamW(adapters.values(), lr=2e-3))
    for _ in (progress := tqdm(range(options.steps), "training", unit="step")):
        progress.set_postfix(loss=f"{step(rng.choice(training, BATCH)):.3f}", refresh=False)
    report("After")
    if options.out:
        pad.save(options.out, adapters)


if __name__ == "__main__":
    hub.run(main)
