"""Makers of the statements that call the layers' own kernels."""

from fuzz.scope import Rejected

_ACTIVATIONS = "nn.relu({})", "nn.leaky_relu({}, 0.2)", "nn.silu({})", "nn.gelu({}, 'tanh')", "{}"


def _reshaped(s, x, *tail):
    """`x`, or as much of it as fills whole blocks with these last lengths."""
    block = 1
    for length in tail:
        block *= length
    return s.let(s.fitted(x, (max(x.size // block, 1), *tail), x.dtype))


def row_wise(s):
    x = s.real(1)
    weight, bias = (s.input(x.shape[-1:], x.dtype) for _ in range(2))
    s.let(
        s.choice(
            f"nn.softmax({x}, axis={s.axis(x)})",
            f"nn.log_softmax({x}, axis={s.axis(x)})",
            f"nn.layer_norm({x}, {weight}, {bias}, 0.1)",
        )
    )


def _image(s):
    return _reshaped(s, s.real(), s.choice(1, 2, 4, 6, 16, 18), s.below(11, 3), s.below(11, 3))


def convolution(s):
    x, size, stride = _image(s), s.choice(1, 3, 3), s.choice(1, 1, 2)
    channels = x.shape[1]
    if s.chance(0.2):
        weight = s.input((channels, s.choice(1, 3, 8), size, size), x.dtype, channels**-0.5)
        s.let(f"nn.conv_transpose2d({x}, {weight}, stride={stride})")
        return
    groups = s.choice(1, 1, 1, channels)
    filters = channels if groups > 1 else s.choice(1, 4, 5, 16)
    weight = s.input((filters, channels // groups, size, size), x.dtype, channels**-0.5 / size)
    bias = s.input((filters,), x.dtype)
    s.let(f"nn.conv2d({x}, {weight}, {bias}, {stride}, {s.below(2)}, groups={groups})")


def pooling(s):
    name = s.choice("max_pool2d", "avg_pool2d")
    s.let(f"nn.{name}({_image(s)}, {s.choice(2, 3)}, {s.choice(1, 2)}, {s.below(2)})")


def normalization(s):
    x = _image(s)
    weight, bias = (s.input(x.shape[1:2], x.dtype) for _ in range(2))
    groups = s.choice(1, 2 - x.shape[1] % 2, x.shape[1])
    normal = s.choice(f"nn.group_norm({x}, {groups}, {weight}, {bias}, 0.1)", f"batch_norm({x})")
    s.let(s.choice(*_ACTIVATIONS).format(normal))


def attention(s):
    q = _reshaped(s, s.real(), s.choice(1, 5, 17, 65), s.choice(2, 8, 16))
    k, v = (s.fitted(s.real(), q.shape, q.dtype) for _ in range(2))
    s.let(f"nn.attention({q}, {k}, {v}, causal={s.chance(0.5)})")


def losses(s):
    x = s.real(1)
    if s.chance(0.3):
        target = f"nn.sigmoid({s.fitted(s.real(), x.shape, x.dtype)})"
        s.let(f"nn.binary_cross_entropy(nn.sigmoid(np.sin({x})), {target}, reduction='none')")
        return
    x = _reshaped(s, x, s.choice(x.shape[-1], x.shape[-1], 1100))
    labels, reduction = s.indices(x.shape[:1], x.shape[1], False), s.choice("none", "sum", "mean")
    s.let(f"nn.cross_entropy({x}, {labels}, reduction={reduction!r})")


def dropout(s):
    """Whatever the mask, what is kept is doubled. A loop of unknown length refuses to draw."""
    if s.depth:
        raise Rejected
    x = s.real()
    s.let(f"(lambda kept: np.where(kept == 0, {x}, kept / 2))(nn.dropout({x}, 0.5))")


def embedding(s):
    table = s.pick(lambda x: x.ndim == 2 and x.size and x.dtype.kind == "f")
    s.let(f"nn.embedding({s.indices(s.choice((), (5,), (2, 9)), table.shape[0], False)}, {table})")


def recurrent(s):
    x, kind = _reshaped(s, s.real(), s.choice(1, 3, 9), s.choice(2, 17)), s.choice("LSTM", "GRU")
    if x.shape[0] * s.repeats > 30:
        raise Rejected
    width = s.choice(1, 4, 19)
    gates = width * {"LSTM": 4, "GRU": 3}[kind]
    weights = [s.weights(rows, gates, dtype=x.dtype) for rows in (x.shape[-1], width)]
    weights += [s.input((gates,), x.dtype) for _ in range(2)]
    s.let(f"recurrent({kind!r}, {x}, {', '.join(map(str, weights))})")


MAKERS = {
    row_wise: 2,
    **dict.fromkeys([convolution, normalization, losses], 1),
    **dict.fromkeys([pooling, attention, dropout, embedding, recurrent], 0.5),
}
