"""The built-in workloads, written once against a small array interface.

A workload is `(params, batch, loss)`: two dicts of arrays, and `loss(ops, params, batch)`, which
returns a scalar. `ops` is one library's set of functions, so each library uses its own best
softmax, layer norm, attention and LU routines, and all differentiate the same mathematics.

This file imports only NumPy, so that other libraries can be measured without loading this one.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

Arrays: TypeAlias = dict[str, Any]
Workload: TypeAlias = tuple[Arrays, Arrays, Callable[[Any, Arrays, Arrays], Any]]

EPSILON = 1e-6  # Of `ops.layer_norm`.
LEAK = 0.01  # Of `ops.leaky_relu`.


def unrolled(step: Callable[[Any, Any], tuple[Any, Any]], state: Any, sequences: Any) -> Any:
    """`ops.sum_over_steps`, for a library that has no loop of its own."""
    total = 0
    for t in range(sequences[0].shape[0]):
        state, value = step(state, tuple(sequence[t] for sequence in sequences))
        total = total + value
    return total


def _weights(rng: np.random.Generator, dtype: DTypeLike) -> Callable[..., NDArray[Any]]:
    def make(*shape: int, fan_in: int | None = None) -> NDArray[Any]:
        scale = 1 / math.sqrt(fan_in or shape[0])
        return (rng.standard_normal(shape) * scale).astype(dtype)

    return make


def lstm_attention(
    hidden: int, layers: int = 2, steps: int = 20, features: int = 16, seed: int = 0
) -> Workload:
    """An LSTM with attention, on a batch of one."""
    rng = np.random.default_rng(seed)
    make = _weights(rng, np.float64)
    params = {
        "We": make(hidden, features, fan_in=features),
        "be": make(hidden, 1),
        "V": make(1, hidden, fan_in=hidden),
        "b": make(1, 1),
    }
    for k in range(layers):
        for name in ("Wf", "Uf", "Wi", "Ui", "Wc", "Uc", "Wo", "Uo", "Wk", "Wq", "Wv"):
            params[f"{name}{k}"] = make(hidden, hidden)
        for name in ("bf", "bi", "bc", "bo"):
            params[f"{name}{k}"] = make(hidden, 1)
    batch = {
        "x": rng.standard_normal((steps, features, 1)),
        "y": rng.random((steps, 1, 1)),
        "zero": np.zeros((layers, hidden, 1)),
    }
    slope = math.log(math.pi - 2)

    def loss(ops: Any, p: Arrays, batch: Arrays) -> Any:
        def norm(column: Any) -> Any:
            return ops.layer_norm(column.T).T

        def step(state: Any, item: Any) -> tuple[Any, Any]:
            (h, c), (x, y) = state, item
            h, c = list(h), list(c)
            current = embedded = p["We"] @ x + p["be"]
            for k in range(layers):
                f, i, g, o = (
                    p[f"W{n}{k}"] @ current + p[f"U{n}{k}"] @ h[k] + p[f"b{n}{k}"] for n in "fico"
                )
                f, i = ops.sigmoid(norm(f) * slope), ops.sigmoid(norm(i) * slope)
                c[k] = norm(f * c[k] + i * ops.tanh(norm(g)))
                keys, queries = p[f"Wk{k}"] @ embedded, p[f"Wq{k}"] @ h[k]
                scores = (keys @ queries.T) * (1 / math.sqrt(hidden))
                attended = ops.softmax(scores.T) @ (p[f"Wv{k}"] @ embedded)
                current = h[k] = norm(ops.leaky_relu(o) * ops.tanh(c[k]) + attended)
            error = ops.sigmoid((p["V"] @ current + p["b"]) * slope) - y
            return (tuple(h), tuple(c)), (error * error).sum()

        start = tuple(batch["zero"][k] for k in range(layers))
        return ops.sum_over_steps(step, (start, start), (batch["x"], batch["y"]))

    return params, batch, loss


def towers(
    count: int = 8, depth: int = 4, width: int = 128, rows: int = 64, seed: int = 0
) -> Workload:
    """Independent towers between a shared first and a shared last layer."""
    rng = np.random.default_rng(seed)
    make = _weights(rng, np.float32)
    params = {"first": make(width, width), "last": make(width, 10)}
    for t in range(count):
        for d in range(depth):
            params[f"w{t}_{d}"], params[f"b{t}_{d}"] = make(width, width), make(width)
    batch = {"x": make(rows, width, fan_in=1), "y": make(rows, 10, fan_in=1)}

    def loss(ops: Any, p: Arrays, batch: Arrays) -> Any:
        shared, total = ops.tanh(batch["x"] @ p["first"]), 0
        for t in range(count):
            h = shared
            for d in range(depth):
                h = ops.tanh(ops.linear(h, p[f"w{t}_{d}"], p[f"b{t}_{d}"]))
            error = h @ p["last"] - batch["y"]
            total = total + (error * error).mean()
        return total

    return params, batch, loss


def mlp(sizes: Sequence[int] = (784, 1024, 1024, 10), rows: int = 256, seed: int = 0) -> Workload:
    """One chain of large products: no branches to spread over threads."""
    rng = np.random.default_rng(seed)
    make = _weights(rng, np.float32)
    params = {}
    for k in range(len(sizes) - 1):
        params[f"w{k}"], params[f"b{k}"] = make(*sizes[k : k + 2]), make(sizes[k + 1])
    batch = {
        "x": make(rows, sizes[0], fan_in=1),
        "y": np.eye(sizes[-1], dtype=np.float32)[rng.integers(sizes[-1], size=rows)],
    }

    def loss(ops: Any, p: Arrays, batch: Arrays) -> Any:
        h = batch["x"]
        for k in range(len(sizes) - 1):
            h = ops.linear(ops.relu(h) if k else h, p[f"w{k}"], p[f"b{k}"])
        return -(ops.log_softmax(h) * batch["y"]).sum() / rows

    return params, batch, loss


def transformer(
    blocks: int = 2,
    width: int = 128,
    heads: int = 4,
    length: int = 64,
    rows: int = 16,
    seed: int = 0,
) -> Workload:
    """Pre-norm encoder blocks."""
    rng = np.random.default_rng(seed)
    make = _weights(rng, np.float32)
    shapes = dict.fromkeys("qkvo", (width, width))
    shapes |= {"up": (width, 4 * width), "down": (4 * width, width)}
    params = {}
    for k in range(blocks):
        for name, shape in shapes.items():
            params[f"w{name}{k}"], params[f"b{name}{k}"] = make(*shape), make(shape[1])
    batch = {name: make(rows, length, width, fan_in=1) for name in "xy"}

    def loss(ops: Any, p: Arrays, batch: Arrays) -> Any:
        def dense(h: Any, name: str) -> Any:
            return ops.linear(h, p[f"w{name}"], p[f"b{name}"])

        h = batch["x"]
        for k in range(blocks):
            normed = ops.layer_norm(h)
            q, key, v = (
                dense(normed, f"{n}{k}").reshape(rows, length, heads, -1).swapaxes(1, 2)
                for n in "qkv"
            )
            mixed = ops.attention(q, key, v).swapaxes(1, 2).reshape(rows, length, width)
            h = h + dense(mixed, f"o{k}")
            h = h + dense(ops.relu(dense(ops.layer_norm(h), f"up{k}")), f"down{k}")
        error = h - batch["y"]
        return (error * error).mean()

    return params, batch, loss


def lu_systems(count: int = 8, size: int = 256, columns: int = 8, seed: int = 0) -> Workload:
    """Independent linear systems that share one matrix and one right-hand side."""
    rng = np.random.default_rng(seed)
    make = _weights(rng, np.float64)
    params = {"shared": make(size, size), "rhs": make(size, columns)}
    params |= {f"shift{k}": make(size, 1) + 3 for k in range(count)}
    batch = {"eye": np.eye(size), "y": make(size, columns)}

    def loss(ops: Any, p: Arrays, batch: Arrays) -> Any:
        total = 0
        for k in range(count):
            factors = ops.lu_factor(p["shared"] + batch["eye"] * p[f"shift{k}"])
            error = ops.lu_solve(factors, p["rhs"]) - batch["y"]
            total = total + (error * error).sum()
        return total

    return params, batch, loss


def oscillators(size: int = 8, steps: int = 500, seed: int = 0) -> Workload:
    """Fitting a small ODE: thousands of tiny operations, all of it overhead."""
    rng = np.random.default_rng(seed)
    make = _weights(rng, np.float64)
    params = {"coupling": make(size, size), "damping": rng.random(size)}
    batch = {"start": make(2, size), "force": make(steps, size), "y": make(steps, size)}

    def loss(ops: Any, p: Arrays, batch: Arrays) -> Any:
        def step(state: Any, item: Any) -> tuple[Any, Any]:
            (x, v), (force, y) = state, item
            v = v + 0.01 * (p["coupling"] @ ops.tanh(x) - x - p["damping"] * v + force)
            x = x + 0.01 * v
            return (x, v), ((x - y) * (x - y)).sum()

        start = (batch["start"][0], batch["start"][1])
        return ops.sum_over_steps(step, start, (batch["force"], batch["y"]))

    return params, batch, loss


WORKLOADS: dict[str, Callable[..., Workload]] = {
    "lstm64": partial(lstm_attention, hidden=64),
    "lstm256": partial(lstm_attention, hidden=256),
    "towers": towers,
    "mlp": mlp,
    "transformer": transformer,
    "lu": lu_systems,
    "ode": oscillators,
}
