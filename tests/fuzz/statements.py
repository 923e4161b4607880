"""Makers of plain statements. Each takes a Scope, and adds a few lines to it or is rejected."""

import math

import numpy as np
from fuzz.definitions import PATTERNS
from fuzz.namespaces import RECORDS
from fuzz.scope import Rejected, is_inexact, is_real, listed

_SMOOTH = (
    *("np.tanh({0})", "np.sin({0})", "np.cos({0})", "np.exp({0} / 4)", "-{0}", "{0} * {0}"),
    *("{0} ** 2", "{0} ** 3 / 4", "{0} * 0.5 + 1", "1 - {0}", "{0} / 3", "np.expm1({0} / 4)"),
)
_OF_REALS = (
    *("np.log(1 + {0} ** 2)", "np.log1p(abs({0}))", "np.sqrt(1 + {0} * {0})", "abs({0})"),
    *("(1 + {0} ** 2) ** -1.5", "(1 + {0} ** 2) ** 0.3", "np.arctan({0})", "np.floor({0} + 0.4)"),
    *("np.clip({0}, -0.5, 0.7)", "np.maximum({0}, 0.1)", "nn.relu({0})", "nn.sigmoid({0})"),
    *("nn.silu({0})", "nn.gelu({0}, 'tanh')", "nn.gelu({0}, 'none')", "nn.leaky_relu({0}, 0.1)"),
)
_OF_PAIRS = (
    *("{0} + {1}", "{0} + {1}", "{0} - {1}", "{0} * {1}", "{0} * {1}", "{1} - {0}"),
    *("{0} / (2 + abs({1}))", "np.where({0}.real > 0.2, {0}, {1})"),
)
_OF_REAL_PAIRS = (
    *("np.maximum({0}, {1})", "np.minimum({0}, {1})", "np.logaddexp({0}, {1})", "wave({0}, {1})"),
    *("np.hypot({0}, 1 + {1} ** 2)", "np.where({1} < {0}, {1} * 2, 0)", "np.fmax({0}, {1})"),
)
_OF_INTEGERS = (
    *(f"{{0}} {sign} {{1}}" for sign in ("+", "-", "*", "//", "%", "&", "|", "^", "<<", ">>")),
    *("np.maximum({0}, {1})", "np.minimum({0}, {1})", "abs({0})", "~{0}", "-{0}", "{0} * {0}"),
    *("np.sign({0})", "np.logical_and({0}, {1})", "np.logical_xor({0}, {1})", "{0} / 4"),
)
_LARGE_INTS = (-(2**63) - 1, -129, -1, 0, 3, 255, 256, 2**31, 2**63, 2**64)
_UFUNCS = [x for x in RECORDS.values() if isinstance(x.key, np.ufunc) and x.key.signature is None]


def unary(s):
    x = s.pick(is_inexact)
    s.let(s.choice(*_SMOOTH, *_OF_REALS * is_real(x)).format(x))


def binary(s):
    x = s.pick(is_inexact)
    y = s.partner(x.shape, None if s.chance(0.3) else x.dtype)
    s.let(s.choice(*_OF_PAIRS, *_OF_REAL_PAIRS * (is_real(x) and is_real(y))).format(x, y))


def with_counter(s):
    if not s.counters:
        raise Rejected
    x, i, j = s.pick(), s.choice(*s.counters), s.choice(*s.counters)
    number = s.choice(
        *(i, f"({i} + {j})", f"({i} % 3)", f"({i} // 2 - 1)", f"abs(2 - {i})", f"({i} > 1)"),
        *(f"({i} * {j} % 5)", f"({i} / 4)", f"0.5 ** {i}", f"(1 << {i} % 4)", f"({i} & 1)"),
    )
    s.let(s.choice(f"{x} + {number}", f"{x} * {number}", f"{x} > {number}"))


def integers(s):
    x = s.pick(lambda x: not is_inexact(x))
    other = s.partner(x.shape, x.dtype if s.chance(0.7) else s.choice("int8", "uint64", "int64"))
    s.let(s.choice(*_OF_INTEGERS).format(x, s.choice(other, other, s.below(9, -2))))


def comparison(s):
    x, sign = s.pick(lambda x: x.dtype.kind != "c"), s.choice("<", "<=", ">", ">=", "==", "!=")
    if x.dtype.kind in "iu" and s.chance(0.6):
        s.let(s.choice(f"{x} {sign} {s.choice(*_LARGE_INTS)}", f"np.clip({x}, 0, 100)"))
    else:
        mask = s.let(f"{x} {sign} {s.choice(0.3, s.partner(x.shape, x.dtype))}")
        s.let(f"np.where({mask}, {s.partner(x.shape)}, {s.choice(0, 1.5, s.partner(x.shape))})")


def conversion(s):
    s.let(s.cast(s.pick(), s.choice(*s.draft.dtypes)))


def _axes(s, x):
    some = tuple(axis for axis in range(x.ndim) if s.chance(0.5))
    return s.choice(None, some, s.axis(x), s.axis(x), -1)


def reduction(s):
    x = s.pick(lambda x: x.ndim)
    names = ["sum"] * 3 + ["mean"] * 2 + ["max", "min"] * (x.dtype.kind != "c")
    name = s.choice(*names, "var", *["any", "all"] * (not is_inexact(x)))
    s.let(f"{x}.{name}({_axes(s, x)}, keepdims={s.chance(0.5)})")


def centred(s):
    """Rows that meet their own totals again, as in a softmax written by hand."""
    x = s.real(1)
    options = f"{_axes(s, x)}, keepdims=True"
    s.let(
        s.choice(
            f"{x} - {x}.mean({options})",
            f"{x} - {x}.max({options})",
            f"{x} - np.log(np.exp({x}).sum({options}))",
            f"{x} / np.sqrt(1 + ({x} ** 2).sum({options}))",
            f"{x} - pad.special.logsumexp({x}, {options})",
        )
    )


def along_an_axis(s):
    x = s.pick(lambda x: x.ndim and x.dtype.kind != "c")
    name = s.choice("cumsum", "cumsum", "sort", "argmax", "argmin", "diff", "flip")
    s.let(f"np.{name}({x}, axis={s.axis(x)})")


def _slice(s, length):
    start = s.below(min(length, 3) + 1)
    return s.choice(":", ":", f"{start}:", f":{length - start}", "1:-1", "::2", "::-1", "-2::-3")


def _position(s, length):
    traced = [f"{i} % {length}" for i in s.counters] * 3
    return s.choice(s.below(length, -length), s.indices((), length), *traced)


def _window(s, length):
    """A slice that moves with the counter of a loop around it."""
    width = s.below(min(length, 6) + 1, 1)
    start = f"{s.choice(*s.counters)} % {length - width + 1}"
    return f"{start} : {start} + {width}"


def basic_index(s, x):
    items = [_slice(s, n) if s.chance(0.75) else s.below(n, -n) for n in x.shape]
    return ", ".join(map(str, items[: s.below(x.ndim + 1, 1)]))


def any_index(s, x):
    """It may have arrays, masks, and the counters of the loops around it."""
    if not x.size or s.chance(0.4):
        return basic_index(s, x)
    axis, count = s.axis(x), s.choice(1, 2, 3, 4, 5, s.length())
    items, length = [":"] * x.ndim, x.shape[axis]
    items[axis] = s.choice(
        *[_position(s, length)] * 2,
        *[s.indices((count,), length)] * 2,
        *([_window(s, length)] * 2 if s.counters else ()),
        f"np.arange({length}) % 3 == 1",
    )
    if s.chance(0.3) and (other := s.axis(x)) != axis:
        n = x.shape[other]
        windows = [_window(s, n)] if s.counters else []
        items[other] = s.choice(*windows, _position(s, n), s.indices((count,), n), _slice(s, n))
    return ", ".join(map(str, items))


def view(s):
    x = s.pick(lambda x: x.ndim)
    factor = s.choice(*[n for n in (1, 2, 3, 4, 8) if x.size % n == 0])
    order = tuple(s.rng.permutation(x.ndim).tolist())
    s.let(
        s.choice(
            *[f"{x}[{basic_index(s, x)}]"] * 3,
            f"{x}[::-1]",
            f"{x}.T",
            f"{x}.transpose({order})",
            f"{x}.reshape({s.choice(f'{factor}, -1', f'-1, {factor}', -1, x.shape[::-1])})",
            f"np.expand_dims({x}, {s.axis(x)})",
            f"np.diagonal({x})",
            f"np.lib.stride_tricks.sliding_window_view({x}, 2, {s.axis(x)})",
        )
    )


def broadcast(s):
    x = s.pick()
    copies = s.choice(4, 5, 8, 16, s.length(), s.length())  # Some fill one vector.
    if s.chance(0.6):
        x = s.let(f"{x}[..., None]")
    shape = [copies if n == 1 else n for n in x.shape]
    shape = [copies, *shape] if s.chance(0.2) or tuple(shape) == x.shape else shape
    copied = s.let(f"np.broadcast_to({x}, {tuple(shape)})")
    if s.chance(0.7):
        s.let(f"{copied}.{s.choice('sum', 'mean')}({shape.index(copies)})")


def gather(s):
    x = s.pick(lambda x: x.ndim)
    s.let(f"{x}[{any_index(s, x)}]")


def joining(s):
    x = s.pick(lambda x: x.ndim)
    axis, y = s.axis(x), s.fitted(s.pick(), x.shape, x.dtype)
    widths = [(s.below(3), s.below(3)) for _ in x.shape]
    s.let(
        s.choice(
            f"np.concatenate([{x}, {y}], {axis})",
            f"np.stack([{y}, {x}, {x}][:{s.below(4, 2)}], {s.choice(axis, -1)})",
            f"np.concatenate(np.split({x}, [{s.below(4)}], {axis})[::-1], {axis})",
            f"np.pad({x}, {widths}, {s.choice('constant', 'constant', 'edge', 'wrap')!r})",
            f"np.roll({x}, {s.below(4, -3)}, {axis})",
            f"np.repeat({x}, 2, {axis})",
        )
    )


def stencil(s):
    x = s.real(1)
    axis = s.axis(x)
    if s.chance(0.4):
        s.let(f"np.roll({x}, 1, {axis}) + np.roll({x}, -1, {s.axis(x)}) - 2 * {x}")
        return
    edged = s.let(f"np.pad({x}, 1, constant_values={s.choice(0, 0, 0.5)})")
    shifted = [
        ", ".join(window if k == axis else "1:-1" for k in range(x.ndim))
        for window in (":-2", "2:")
    ]
    s.let(f"{edged}[{shifted[0]}] + {edged}[{shifted[1]}] {s.choice('-', '*')} {x}")


def write_to(s, target):
    """Some writes to a Variable that is the scope's own, directly or through a view."""
    if s.chance(0.25):
        target = s.let(s.choice(f"{target}.T", f"{target}[{basic_index(s, target)}, ...]"))
    for _ in range(s.choice(1, 1, 2, 3)):
        index = any_index(s, target)
        shape = np.shape(s.value(f"{target}[{index}]"))
        number = target.dtype.type(s.below(3)).item()
        value = s.choice(number, *[s.fitted(s.pick(), shape, target.dtype)] * 3)
        s.run(
            s.choice(
                *[f"{target}[{index}] = {value}"] * 3,
                f"{target}[{index}] {s.choice('+', '+', '*')}= {value}",
                f"np.add.at({target}, np.s_[{index}], {value})",
            )
        )


def writes(s):
    x = s.pick(lambda x: x.ndim)
    copy = s.let(s.choice(f"{x}.copy()", f"({x} + {x}).copy()", f"np.zeros_like({x})"))
    write_to(s, copy)
    if s.chance(0.3):  # It is read, written again, and read in the same way.
        read = s.choice(f"np.sin({copy})", f"{copy}.sum(0)", f"{copy}[0] * 2")
        before = s.let(read)
        write_to(s, copy)
        s.let(f"{before} + {read}")
    s.let(s.choice(copy.name, copy.name, f"{x} + {copy}"))


def work_array(s):
    x = s.real(1)
    write_to(s, work := s.let(f"zeros({x.shape}, {x.dtype})"))
    s.let(f"{x} + {work}")


def draws(s):
    x = s.real()
    key = f"pad.random.key({s.below(9)})"
    key = s.choice(
        key,
        f"pad.random.split({key})[1]",
        *[f"pad.random.fold_in({key}, {i})" for i in s.counters] * 2,
    )
    name = s.choice("uniform", "normal", "exponential")
    s.let(f"{x} * pad.random.{name}({key}, {x.shape}, {x.dtype})")


def product(s):
    x = s.pick(lambda x: x.ndim and x.dtype.kind != "b")
    depth, width = x.shape[-1], s.choice(s.length(), x.shape[-1], x.shape[-1])
    shared = [y for y in s.variables if y.shape[:1] == (depth,) and y.ndim == 2]
    w = s.choice(*shared) if shared and s.chance(0.3) else s.weights(depth, width, dtype=x.dtype)
    bias = s.input(w.shape[1:], x.dtype)
    s.let(
        s.choice(
            *[f"{x} @ {w}"] * 4,
            f"{x} @ {w} + {s.partner((*x.shape[:-1], w.shape[1]), x.dtype)}",
            f"nn.linear({x}, {w}, {bias})" if is_real(x) else f"{x} @ {w}",
            f"({w}.T @ {x}.T).T",
            f"{x} @ {w} @ {w}.T",
            f"{x} @ {w}[:, 0]",
        )
    )


def product_of_two(s):
    x = s.real(1)
    y, scale = s.fitted(s.pick(), x.shape, x.dtype), x.shape[-1]
    options = [f"np.einsum('...i,...i', {x}, {y}) / {scale}", f"{x}[..., None] * {y}[..., None, :]"]
    if x.ndim > 1:
        options += [f"{x} @ {y}.mT / {scale}", f"{x}.mT @ {y} / {x.shape[-2]}"] * 2
    if x.size * max(x.shape) > 30 * s.draft.most_elements:
        raise Rejected
    s.let(s.choice(*options))


def all_pairs(s):
    x = s.pick(lambda x: is_real(x) and x.ndim in (1, 2) and x.size)
    points = f"{x}[:, :3]" if x.ndim == 2 else f"{x}[:, None]"
    count = s.below(s.draft.most_elements // len(s.value(points)) // 3 + 1, 1)
    gaps = s.let(f"{points}[:, None] - {points}[::-1][:{count}]")
    s.let(
        s.choice(f"np.exp(-({gaps} ** 2).sum(-1)).mean(1)", f"{gaps} / (1 + ({gaps} ** 2).sum())")
    )


def pairs_of_points(s):
    """Enough short vectors that the builder lays their differences out along a long axis."""
    x, width = s.real(), s.choice(2, 3)
    many, few = (s.let(s.fitted(x, (n, width), x.dtype)) for n in (s.below(110, 96), s.below(6, 2)))
    s.let(f"np.sin({few}[:, None] - {many}).sum({s.below(3)})")


def sparse_product(s):
    if not s.draft.finite:  # A dense zero would turn an infinity into NaN.
        raise Rejected
    x, number = s.real(), s.below(len(PATTERNS))
    (rows, _), (_, depth) = PATTERNS[number]
    entries, width = s.input(rows.shape, x.dtype, 0.3), s.choice(1, 3, 20)
    dense = [s.fitted(x, shape, x.dtype) for shape in [(depth,), (depth, width), (width, depth)]]
    s.let(f"sparse_product({number}, {entries}, {s.choice(*dense[:2], f'({dense[2]}).T')})")


def segments(s):
    x, count = s.real(1), s.choice(1, 3, s.length())
    rows = s.choice(*[x] * 5, f"{x}[:0]")
    ids = s.indices(s.value(str(rows)).shape[:1], count, negative=False)
    s.let(f"pad.sparse.segment_sum({rows}, {ids}, {count})")


def ranking(s):
    """Keys are an input of their own, since rounding could change the order of computed ones."""
    x = s.real(1)
    keys, axis = s.indices(x.shape, 5), s.axis(x)
    s.let(f"np.take_along_axis({x}, np.argsort({keys}, {axis}, kind='stable'), {axis})")


def small_matrices(s):
    if not s.draft.finite:  # How far a NaN spreads depends on the algorithm.
        raise Rejected
    x, size = s.real(), s.choice(1, 2, 3, 3, 4, 5, 6, 7, 20)
    batch = s.choice((), (), (3,), (s.length(),))
    a = s.let(f"np.sin({s.fitted(x, (*batch, size, size), x.dtype)})")
    if s.chance(0.25):
        a = s.let(f"np.exp(1j * {a}) * {a}")
    definite = f"({a} @ {a}.conj().mT / {size} + np.eye({size}, dtype={x.dtype}))"
    regular = s.choice(definite, f"{definite}[..., ::-1, :]")
    b = s.input((*batch, size, s.choice(1, 2, 8, 9, s.length())), x.dtype)
    s.let(
        s.choice(
            *[f"np.linalg.solve({regular}, {b})"] * 2,
            f"np.linalg.inv({regular})",
            f"np.linalg.det({regular})",
            f"pad.linalg.expm({a} / {size} * {s.choice(0.1, 3)})",
            f"abs(np.linalg.qr({regular})[1]) ** 2",
            f"np.linalg.slogdet({regular})[1]",
            f"np.linalg.cholesky({definite})",
            f"pad.linalg.solve_triangular({definite}, {b}, lower={s.chance(0.5)})",
        )
    )


def waves(s):
    """Complex arithmetic, which later statements may go on with."""
    x = s.real()
    y = s.partner(x.shape, x.dtype)
    z = s.let(s.choice(f"np.exp(1j * {x}) * {y}", f"{x} + 1j * {y}"))
    options = [f"{z} * {z}.conj() / (2j + abs({z}))", f"abs({z} + 9j)", f"np.sqrt({z} + 9j)"]
    if z.ndim:
        options += [f"{z}.mean({s.axis(z)})", f"np.roll({z}, 1, -1) - {z}.imag"]
    if z.ndim > 1 and z.size * z.shape[-1] <= 30 * s.draft.most_elements:
        options += [f"{z}.conj().mT @ {z} / {z.shape[-2]}"] * 2
    s.let(s.choice(*options))


def _within(x, spec):
    """An expression for `x`, brought into a record's range. Zero, often singular, moves away."""
    return f"(np.sin({x} + 0.3) * {(spec.high - spec.low) / 2} + {(spec.high + spec.low) / 2})"


def any_ufunc(s):
    """An elementwise function with a record, on arrays of the program's own shapes."""
    record, x = s.choice(*_UFUNCS), s.real()
    inputs = record.calls[0].inputs
    if any(spec.then or spec.dtype for spec in inputs) or len(inputs) < record.key.nin:
        raise Rejected
    operands = [x, *(s.partner(x.shape, x.dtype) for _ in inputs[1:])]
    _call_sample(s, record, 0, list(map(_within, operands, inputs)))


def any_function(s, record=None, number=None):
    """One of the samples that every function has. Its inputs move with a Variable in scope."""
    record, x = record or s.choice(*RECORDS.values()), s.real()
    if not record.jit and (s.draft.mode.compiles or s.depth):
        raise Rejected
    number = s.below(len(record.calls)) if number is None else number % len(record.calls)
    dtype = np.result_type(x.dtype, 1j) if record.complex and s.chance(0.15) else x.dtype
    shift, operands = s.let(f"np.sin({x}.mean()) / 64"), []
    for spec in record.calls[number].inputs:
        model = spec.draw(s.rng, dtype)
        given = s.input(spec.shape, model.dtype, draw=lambda spec=spec: spec.draw(s.rng, dtype))
        operands.append(f"{given} + {shift}" if is_inexact(given) and s.draft.finite else given)
    _call_sample(s, record, number, operands)


def _call_sample(s, record, number, operands):
    call = f"sample({record.name!r}, {number}, {', '.join(map(str, operands))})"
    if not (count := len(results := s.value(call))) or math.prod(np.shape(results[0])) > 1e6:
        raise Rejected
    if record.keeps_dtype:
        s.unpack(count, call)
    else:
        s.unpack(count, f"[y.astype({s.real().dtype}) for y in {call}]")


def many_arrays(s):
    x, count = s.real(1), s.choice(6, 12, 40)
    if x.size * count * s.repeats > 4 * s.draft.most_elements:
        raise Rejected
    arrays = listed([s.input(x.shape, x.dtype) for _ in range(count)])
    s.let(f"sum(np.where({x} > 0, y[0], y) for y in {arrays}) / {count}")


MAKERS = {
    **dict.fromkeys([unary, binary, product], 6),
    **dict.fromkeys([reduction, view, writes, any_function], 5),
    **dict.fromkeys([centred, gather, joining, broadcast, with_counter, integers, any_ufunc], 3),
    **dict.fromkeys([comparison, conversion, stencil, product_of_two, along_an_axis], 2),
    **dict.fromkeys([draws, all_pairs, small_matrices, waves], 1.5),
    **dict.fromkeys([pairs_of_points, sparse_product, segments, ranking, work_array], 1),
    many_arrays: 0.3,
}
