"""What the library's functions mean, in plain Python and NumPy. Nothing here calls the library."""

import dataclasses
import itertools
from types import SimpleNamespace

import numpy as np
from scipy import linalg, special


class Unsettled(ArithmeticError):
    """Rounding or a kink decides the result, so there is no right one to compare with."""


def _own(tree):
    """Loops and branches take and give values, so that no write to one reaches another."""
    if isinstance(tree, tuple | list):
        return tuple(map(_own, tree))
    if isinstance(tree, State):
        return State(tree.count, _own(tree.values))
    return tree.copy() if isinstance(tree, np.ndarray) else tree


def scan(step, init, xs, reverse=False):
    carry, ys = init, [None] * len(xs[0])
    for index in range(len(ys))[:: -1 if reverse else 1]:
        carry, ys[index] = _own(step(_own(carry), _own([x[index] for x in xs])))
    return carry, tuple(map(np.stack, zip(*ys, strict=True)))


def while_loop(keep_going, body, carry):
    for _ in range(1000):
        if not keep_going(carry):
            return _own(carry)
        carry = body(_own(carry))
    raise Unsettled("The loop does not end.")


def fori_loop(lower, upper, body, carry):
    for index in range(lower, upper):
        carry = body(index, _own(carry))
    return _own(carry)


def cond(predicate, if_true, if_false, *operands):
    return _own((if_true if predicate else if_false)(*_own(operands)))


def switch(index, branches, *operands):
    return _own(branches[np.clip(index, 0, len(branches) - 1)](*_own(operands)))


def associative_scan(combine, elements, reverse):
    rows = list(zip(*elements, strict=True))[:: -1 if reverse else 1]
    totals = list(itertools.accumulate(rows, combine))[:: -1 if reverse else 1]
    return tuple(map(np.stack, zip(*totals, strict=True)))


@dataclasses.dataclass
class State:
    count: int
    values: tuple
    label: str = "static"


def vmap(function, in_axes, out_axes):
    def batched(*args):
        members = zip(*map(np.moveaxis, args, in_axes, itertools.repeat(0)), strict=True)
        results = [function(*_own(member)) for member in members]
        return tuple(np.stack(column, out_axes) for column in zip(*results, strict=True))

    return batched


def _as_it_is(function):
    return lambda *args: _own(function(*_own(args)))


def slope(how, function, x, direction):
    """Of the scalar `function`, by differences of the fourth order with two lengths of step."""
    if x.dtype != np.float64:
        raise Unsettled("Differences need float64.")
    steps, middle = np.array([2e-4, 4e-4, 8e-4]), function(x)
    after, before = (np.array([function(x + h * direction) for h in hs]) for hs in (steps, -steps))
    slopes, bends = (after - before) / (2 * steps), (after + before - 2 * middle) / steps
    fine, coarse = (4 * slopes[:2] - slopes[1:]) / 3
    # A kink right at x moves no central difference, but its bend does not shrink with the step.
    if not max(abs(fine - coarse), abs(2 * bends[0] - bends[1]) / 10) <= 1e-8 * (1 + abs(fine)):
        raise Unsettled("The function has a kink here.")
    return fine


def _standardized(x, axes, eps):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def _by_channel(x, weight, bias):
    shape = (-1, *[1] * (x.ndim - 2))
    return x * weight.reshape(shape) + bias.reshape(shape)


def group_norm(x, groups, weight, bias, eps):
    normal = _standardized(x.reshape(len(x), groups, -1), -1, eps)
    return _by_channel(normal.reshape(x.shape), weight, bias)


def batch_norm(x):
    return _standardized(x, (0, 2, 3), 0.1)


def _windows(x, size, stride, padding, fill=0):
    padded = np.pad(x, [(0, 0), (0, 0), *[(padding, padding)] * 2], constant_values=fill)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (2, 3))
    return windows[:, :, ::stride, ::stride]


def conv2d(x, weight, bias, stride, padding, groups):
    parts = np.split(_windows(x, weight.shape[-1], stride, padding), groups, 1)
    pairs = zip(parts, np.split(weight, groups), strict=True)
    sums = [np.tensordot(part, own, ([1, 4, 5], [1, 2, 3])) for part, own in pairs]
    return np.moveaxis(np.concatenate(sums, -1) + bias, -1, 1)


def conv_transpose2d(x, weight, stride):
    (height, width), size = (n * stride for n in x.shape[2:]), weight.shape[-1]
    y = np.zeros((len(x), weight.shape[1], height - stride + size, width - stride + size), x.dtype)
    for i, j in np.ndindex(size, size):
        part = np.einsum("nchw,cf->nfhw", x, weight[:, :, i, j])
        y[:, :, i : i + height : stride, j : j + width : stride] += part
    return y


def attention(q, k, v, causal):
    scores = q @ k.mT / q.shape[-1] ** 0.5
    seen = np.tri(*scores.shape[-2:], dtype=bool) | (not causal)
    return special.softmax(np.where(seen, scores, -np.inf), -1) @ v


def cross_entropy(x, labels, reduction):
    losses = -special.log_softmax(x, -1)[np.arange(len(x)), labels]
    return {"none": losses, "sum": losses.sum(), "mean": losses.mean()}[reduction]


def binary_cross_entropy(x, target, reduction):
    assert reduction == "none"
    return -target * np.log(x) - (1 - target) * np.log1p(-x)


def recurrent(kind, x, weight_ih, weight_hh, bias_ih, bias_hh):
    hidden = cell = np.zeros((x.shape[1], len(weight_hh)), x.dtype)
    states = []
    for row in x:
        driven, own = row @ weight_ih + bias_ih, hidden @ weight_hh + bias_hh
        if kind == "LSTM":
            admit, forget, candidate, emit = np.split(driven + own, 4, -1)
            cell = special.expit(forget) * cell + special.expit(admit) * np.tanh(candidate)
            hidden = special.expit(emit) * np.tanh(cell)
        else:
            reset, update, _ = np.split(special.expit(driven + own), 3, -1)
            new = np.tanh(np.split(driven, 3, -1)[2] + reset * np.split(own, 3, -1)[2])
            hidden = (1 - update) * new + update * hidden
        states.append(hidden)
    return np.stack(states)


def expm(a):
    return linalg.expm(a) if a.size else a


def solve_triangular(a, b, lower):
    return np.linalg.solve(np.tril(a) if lower else np.triu(a), b)


def segment_sum(x, ids, count):
    np.add.at(totals := np.zeros((count, *x.shape[1:]), x.dtype), ids, x)
    return totals


def _pattern(count, rows, columns):
    places = np.arange(count)
    return (places * places % rows, places * 3 % columns), (rows, columns)


#: Each sparse matrix's places and shape. Some places repeat, and some rows have none.
PATTERNS = [_pattern(*sizes) for sizes in [(0, 3, 4), (1, 1, 1), (12, 5, 7), (400, 130, 17)]]


def sparse_product(number, entries, dense):
    places, shape = PATTERNS[number]
    np.add.at(matrix := np.zeros(shape, entries.dtype), places, entries)
    return matrix @ dense


def _gated(x, gate):
    return np.where(x == -np.inf, 0, x * gate)


def gelu(x, approximate):
    assert approximate in ("none", "tanh")
    if approximate == "none":
        return _gated(x, special.ndtr(x))
    return _gated(x, (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2)


nn = SimpleNamespace(
    sigmoid=special.expit,
    relu=lambda x: np.maximum(x, 0),
    leaky_relu=lambda x, slope: np.where(x > 0, x, slope * x),
    silu=lambda x: _gated(x, special.expit(x)),
    gelu=gelu,
    softmax=special.softmax,
    log_softmax=special.log_softmax,
    layer_norm=lambda x, weight, bias, eps: _standardized(x, -1, eps) * weight + bias,
    group_norm=group_norm,
    linear=lambda x, weight, bias: x @ weight + bias,
    dropout=lambda x, p: x / (1 - p),
    embedding=lambda indices, weight: weight[indices],
    conv2d=conv2d,
    conv_transpose2d=conv_transpose2d,
    max_pool2d=lambda x, *sizes: _windows(x, *sizes, fill=-np.inf).max((4, 5)),
    avg_pool2d=lambda x, *sizes: _windows(x, *sizes).mean((4, 5)),
    attention=attention,
    cross_entropy=cross_entropy,
    binary_cross_entropy=binary_cross_entropy,
)


def _threefry(key, counters):
    """On Python's ints and arrays of uint64, in which a word has room to spare."""
    words, low = [key >> 32, key & 0xFFFFFFFF], np.uint64(0xFFFFFFFF)
    words.append(words[0] ^ words[1] ^ 0x1BD11BDA)
    a, b = (counters >> 32) + words[0], (counters & low) + words[1]
    for k, turn in enumerate([13, 15, 26, 6, 17, 29, 16, 24] * 2 + [13, 15, 26, 6]):
        a, b = a + b & low, b & low
        b = (b << turn | b >> 32 - turn) & low ^ a
        if k % 4 == 3:
            a, b = a + words[(n := k // 4 + 1) % 3], b + words[(n + 1) % 3] + n
    return (a & low) << 32 | b & low


def _keys(key, *counters):
    return _threefry(key, np.array(counters, np.uint64)).tolist()


def _fractions(key, count):
    return (_threefry(key, np.arange(count, dtype=np.uint64)) >> 12) / 2**52


def _uniform(key, shape, dtype):
    steps = 2.0 ** np.finfo(dtype).nmant
    return (
        (np.floor(_fractions(key, np.prod(shape, dtype=int)) * steps) / steps)
        .astype(dtype)
        .reshape(shape)
    )


def _normal(key, shape, dtype):
    u, v = _fractions(key, 2 * (size := np.prod(shape, dtype=int))).reshape(-1, 2).T
    points = np.sqrt(-2 * np.log((1 - u).astype(dtype))) * np.exp(2j * np.pi * v)
    return points.view(float)[:size].astype(dtype).reshape(shape)


def _exponential(key, shape, dtype):
    return -np.log1p(-_fractions(key, np.prod(shape, dtype=int))).astype(dtype).reshape(shape)


random = SimpleNamespace(
    key=lambda seed: _keys(0x243F6A8885A308D3, seed)[0],
    split=lambda key: _keys(key ^ 0x13198A2E03707344, 0, 1),
    fold_in=lambda key, data: _keys(key ^ 0x24093822299F31D0, data)[0],
    uniform=_uniform,
    normal=_normal,
    exponential=_exponential,
)
pad = SimpleNamespace(
    random=random,
    array=np.array,
    scan=scan,
    while_loop=while_loop,
    fori_loop=fori_loop,
    cond=cond,
    switch=switch,
    associative_scan=associative_scan,
    vmap=vmap,
    checkpoint=_as_it_is,
    jit=_as_it_is,
    special=special,
    sparse=SimpleNamespace(segment_sum=segment_sum),
    linalg=SimpleNamespace(solve_triangular=solve_triangular, expm=expm),
)
