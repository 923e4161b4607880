"""Makers of the statements that hold functions: loops, branches, batches and derivatives."""

import numpy as np
from fuzz.scope import Rejected, Scope, is_inexact, is_real, listed
from fuzz.statements import binary, gather, product, stencil, unary, view, write_to

_DEEPEST = 3
# Eager mode and the oracle take every step in Python.
_MOST_REPEATS = 64


def _inner(s, repeats=1):
    if s.depth >= _DEEPEST or s.repeats * repeats > _MOST_REPEATS or s.draft.room <= 0:
        raise Rejected
    s.draft.room -= 2
    return Scope(s.draft, s, repeats)


def _fill(inner):
    inner.grow(inner.choice(1, 1, 2, 2, 3, 4) if inner.depth == 1 else inner.choice(1, 1, 2))


def _steps(s):
    return s.choice(1, 2, 2, 3, 3, 4, 5, 9, 26)


def _some(s, most=2):
    return [s.pick() for _ in range(s.below(most + 1, 1))]


def _carried(s, inner, firsts):
    return [inner.parameter(s.value(x.name)) for x in firsts]


def _written_first(inner, olds):
    """Later, whether a reshape of a carry shows the write would depend on the carry's layout."""
    if (old := inner.choice(*olds)).ndim and old.size and inner.chance(0.25):
        write_to(inner, old)


def _following(inner, olds):
    """The carries after a step, from what the body has computed and not used."""
    unused, news = inner.unused(), []
    for old in olds:
        source = unused.pop(0) if unused else inner.pick()
        new = inner.fitted(source, old.shape, old.dtype)
        options = [new, new, f"{old} + {new}", f"{new} + {old}"]
        if is_inexact(old):
            options += [f"np.tanh({old} + {new})", f"{old} + {new} / 8"]
        if inner.chance(0.25):
            alike = [x for x in inner.variables if (x.shape, x.dtype) == (old.shape, old.dtype)]
            options = [old.name, inner.choice(*alike).name, *[f"np.flip({old})"] * 2]
        news.append(inner.choice(*options))
    return news, unused


def _sequence(s, length):
    """Something to scan or map along, and the axis that has this length."""
    found = [(x, k) for x in s.variables[-6:] for k, n in enumerate(x.shape) if n == length]
    if found and s.chance(0.7):
        return s.choice(*found)
    x = s.pick()
    if x.size * length > s.draft.most_elements:
        x = s.let(f"{x}[0]")
    if is_real(x) and s.chance(0.5):
        return s.let(f"{x} * {s.input((length, *[1] * x.ndim), x.dtype)}"), 0
    return s.input((length, *x.shape), x.dtype), 0


def _sequence_length(s, most):
    x = s.pick()
    fitting = [n for n in x.shape if 0 < n <= most]
    return s.choice(*fitting) if fitting and s.chance(0.6) else _steps(s)


def scan(s):
    length, firsts = _sequence_length(s, 30), _some(s)
    pairs = [_sequence(s, length) for _ in range(s.choice(1, 1, 2))]
    xs = [f"np.moveaxis({x}, {axis}, 0)" if axis else x.name for x, axis in pairs]
    _scan(s, length, firsts, xs, _fill)


def _scan(s, length, firsts, xs, fill):
    inner = _inner(s, length)
    olds = _carried(s, inner, firsts)
    rows = [inner.parameter(s.value(x)[0]) for x in xs]
    inner.lines.append(f"{listed(olds)}, {listed(rows)} = carry, rows")
    _written_first(inner, olds)
    fill(inner)
    news, unused = _following(inner, olds)
    ys = unused[:1] + [inner.pick() for _ in range(s.choice(0, 0, 1))]
    step = s.define("carry, rows", inner, f"{listed(news)}, {listed(ys)}")
    call = f"pad.scan({step}, {listed(firsts)}, {listed(xs)}, reverse={s.chance(0.3)})"
    s.unpack([len(olds), len(ys)], call)


def recurrence(s):
    """A scan with products in a row, some of which no step has to wait for."""

    def fill(inner):
        for _ in range(inner.choice(2, 3, 4)):
            product(inner)
            if inner.chance(0.3):
                inner.grow(1)

    x, length, shape = (
        s.real(),
        s.choice(2, 3, 5),
        (*s.choice((), (1,), (4,)), s.choice(15, 16, 20)),
    )
    first = s.let(s.fitted(x, shape, x.dtype))
    _scan(s, length, [first], [s.input((length, *shape), x.dtype).name], fill)


def time_steps(s):
    """A state that is added to, with its ends or other parts written apart."""
    first, steps = s.real(1), s.choice(2, 3, 4)
    inner = _inner(s, steps)
    counter, (old,) = inner.counter(0), _carried(s, inner, [first])
    for _ in range(s.choice(1, 2)):
        s.choice(stencil, unary, view, gather)(inner)
    change = inner.let(f"({inner.fitted(inner.variables[-1], old.shape, old.dtype)} / 8).copy()")
    if s.chance(0.7):
        write_to(inner, change)
    step = s.define(f"{counter}, {old}", inner, s.choice(f"{old} + {change}", f"{change} + {old}"))
    s.let(f"pad.fori_loop(0, {steps}, {step}, {first})")


def _small_integer(s, stop):
    """An expression for a traced integer from 0 to `stop`."""
    x = s.pick(lambda x: x.dtype.kind != "c" and x.size)
    counters = [f"{i} % {stop + 1}" for i in s.counters]
    return s.choice(f"({x}.reshape(-1)[:{stop}] > 0.1).sum()", *counters)


def fori_loop(s):
    steps, lower, firsts = s.choice(0, _steps(s), _steps(s), _steps(s)), s.choice(0, 0, 1), _some(s)
    upper = _small_integer(s, steps) if s.chance(0.3) else lower + steps
    inner = _inner(s, max(steps, 1))
    counter, olds = inner.counter(lower), _carried(s, inner, firsts)
    inner.lines.append(f"{listed(olds)} = carry")
    _written_first(inner, olds)
    if s.chance(0.85):
        _fill(inner)
    body = s.define(f"{counter}, carry", inner, listed(_following(inner, olds)[0]))
    s.unpack(len(olds), f"pad.fori_loop({lower}, {upper}, {body}, {listed(firsts)})")


def while_loop(s):
    steps, firsts = _steps(s), _some(s)
    inner = _inner(s, steps)
    counter, olds = inner.counter(0), _carried(s, inner, firsts)
    parts = ("carry.count", "carry.values") if s.chance(0.2) else ("carry[0]", "carry[1]")
    holder = "State" * ("." in parts[0])
    inner.lines.append(f"{counter}, {listed(olds)} = {', '.join(parts)}")
    _written_first(inner, olds)
    _fill(inner)
    # The second may pass 64 bits for all that the compiler knows, and so is checked.
    count = s.choice(f"{counter} + 1", f"{counter} + 1", f"({counter} * 3 + 3) // 3")
    body = s.define("carry", inner, f"{holder}({count}, {listed(_following(inner, olds)[0])})")
    going = s.choice(
        f"{parts[0]} < {steps}",
        f"{parts[0]} < {_small_integer(s, steps)}",
        f"({parts[0]} < {steps}) & (abs({parts[1]}[0]).sum() % 1 < 0.8)",
    )
    loop = f"pad.while_loop(lambda carry: {going}, {body}, {holder}(0, {listed(firsts)}))"
    s.unpack(len(olds), parts[1].replace("carry", loop))


def _predicate(s):
    x = s.pick(lambda x: x.size)
    options = [f"{x}.reshape(-1)[{s.below(x.size)}].real > 0.1", f"{x}.real.mean() < 0.05"]
    return s.choice(*options, *[f"{i} % 2 == 0" for i in s.counters])


def cond(s):
    operands, branches, models = _some(s), [], None
    for _ in range(s.choice(2, 2, 2, 3)):
        inner = _inner(s)
        given = _carried(s, inner, operands)
        _written_first(inner, given)
        if s.chance(0.85):
            _fill(inner)
        models = models or [*inner.unused()[:1], *[inner.pick()] * s.chance(0.3)] or given
        results = [inner.fitted(inner.pick(), y.shape, y.dtype) for y in models]
        branches.append(s.define(", ".join(map(str, given)), inner, listed(results)))
    branches = branches[:: s.choice(1, -1)]
    if len(branches) == 2:
        call = f"pad.cond{listed([_predicate(s), *branches, *operands])}"
    else:
        call = f"pad.switch{listed([f'{_small_integer(s, 4)} - 1', listed(branches), *operands])}"
    s.unpack(len(models), call)


def linear_recurrence(s):
    x = s.real(1)
    if x.shape[0] > _MOST_REPEATS:
        raise Rejected
    combine = s.define("p, q", Scope(s.draft, s), "p[0] * q[0], p[1] * q[0] + q[1]")
    elements = listed([f"np.tanh({x})", s.fitted(s.pick(), x.shape, x.dtype)])
    s.unpack(2, f"pad.associative_scan({combine}, {elements}, {s.chance(0.3)})")


def _results(inner):
    return inner.unused()[:2] or [inner.pick()]


def vmap(s):
    size = _sequence_length(s, _MOST_REPEATS)
    arrays, axes = zip(*[_sequence(s, size) for _ in range(s.choice(1, 1, 2))], strict=True)
    # Only the oracle takes the members in turn.
    inner = _inner(s, min(size, 4 + size // 8))
    pairs = zip(arrays, axes, strict=True)
    members = [inner.parameter(np.take(s.value(x.name), 0, axis)) for x, axis in pairs]
    _fill(inner)
    function = s.define(", ".join(map(str, members)), inner, listed(results := _results(inner)))
    mapped = f"pad.vmap({function}, {listed(axes)}, {s.choice(0, 0, -1)})"
    s.unpack(len(results), f"{mapped}({', '.join(map(str, arrays))})")


def wrapped(s):
    x, inner = s.pick(), _inner(s)
    (given,) = _carried(s, inner, [x])
    _fill(inner)
    function = s.define(given, inner, listed(results := _results(inner)))
    s.unpack(len(results), f"pad.{s.choice('checkpoint', 'checkpoint', 'jit')}({function})({x})")


def derivative(s):
    x, inner = s.pick(lambda x: x.dtype == np.float64 and x.size), _inner(s, 10)
    (given,) = _carried(s, inner, [x])
    _fill(inner)
    total = f"np.sin({inner.cast(_results(inner)[0], x.dtype)}).mean() + {given}.mean()"
    how, direction = (
        s.choice(
            "grad", "grad", "jvp", "linearize", "jacfwd", "jacrev", *["sparse"] * (x.size < 99)
        ),
        s.input(x.shape, x.dtype),
    )
    s.let(f"slope({how!r}, {s.define(given, inner, total)}, {x}, {direction})")
    s.draft.tolerance = max(s.draft.tolerance, 1e-6)


def custom_rule(s):
    x, inner = s.real(), _inner(s, 4)
    (given,) = _carried(s, inner, [x])
    inner.depth = _DEEPEST  # Each order traces the function again.
    inner.grow(s.choice(1, 2))
    y = inner.cast(_results(inner)[0], x.dtype)
    s.let(f"with_rule({s.choice('vjp', 'jvp')!r}, {s.define(given, inner, y)}, {x})")


def sweep(s):
    """Steps that each change a little of a table: always, in a branch, in a loop, or on trial."""
    x, steps = s.real(), s.choice(2, 3, 5)
    first = s.let(s.fitted(x, s.choice((150,), (40, 3), (17, 18), (600,)), x.dtype))
    inner = _inner(s, 3 * steps)
    i, (old,) = inner.counter(1), _carried(s, inner, [first])
    deeper = Scope(s.draft, inner)
    j, (table,) = deeper.counter(0), _carried(inner, deeper, [old])
    for _ in range(s.choice(1, 2)):
        places = [s.choice(f"({i} + {j}) % 9", f"{i} - 1", f"2 * {i}", -1) for _ in range(3)]
        value = s.choice(
            f"np.tanh({table}[{places[0]}] * {table}[{places[1]}])", f"{first}[{places[0]}] / 2"
        )
        view = s.choice(
            "", "", "[::-1]", "[...]", "[:, 1]" * (first.ndim - 1), ".T[2]" * (first.ndim - 1)
        )
        value = f"({value}).sum()" if "1" in view or "2" in view else value
        deeper.run(f"{table}{view}[{places[2]}] {s.choice('=', '=', '+=')} {value}")
    change = inner.define(f"{j}, {table}", deeper, table)
    once, test = f"{change}(0, {old}.copy())", f"{old}[{i}].sum() > 0.05"
    new = s.choice(
        once,
        f"np.where({test}, {once}, {old})",
        f"pad.cond({test}, lambda t: {change}(0, t), lambda t: t, {old})",
        f"pad.fori_loop(0, {s.choice(3, i)}, {change}, {old})",
    )
    step = s.define(f"{i}, {old}", inner, new)
    end = s.choice(steps + 1, steps + 1, f"1 + {_small_integer(s, steps)}")
    s.let(f"pad.fori_loop(1, {end}, {step}, {first})")


def long_chain(s):
    """Enough small steps that their costly work leaves the loop."""
    if s.depth:
        raise Rejected
    x = s.real()
    first, xs = s.let(s.fitted(x, (2,), x.dtype)), s.input((s.choice(255, 256, 257),), x.dtype)
    draw = f"pad.random.uniform(pad.random.fold_in(pad.random.key(0), carry[0]), (), {x.dtype})"
    force = s.choice("np.sin(rows[0])", f"np.exp(rows[0] * {first} / 9)", draw)
    step = s.define("carry, rows", Scope(s.draft, s), f"(carry[0] + 1, carry[1] / 2 + {force}), ()")
    s.let(f"pad.scan({step}, (0, {first}), ({xs},), reverse={s.chance(0.3)})[0][1]")


def _python_loop(s, steps, step, first):
    name = s.name("v")
    s.run(f"{name} = {first}", f"for k in range({steps}):", f"    {name} = {step}(k, {name})")
    s.let(f"{name}[...]")


def unrolled(s):
    """A Python loop, whose repeated work the compiler has to find again."""
    steps, first = s.choice(3, 4, 11, 13, 14, 16), s.pick()
    if s.chance(0.5):
        first = s.let(s.fitted(first, (s.below(9, 1),), first.dtype))
    inner = _inner(s, steps)
    counter, (old,) = inner.counter(0), _carried(s, inner, [first])
    inner.depth = _DEEPEST
    inner.grow(s.choice(1, 2))
    for _ in range(s.choice(0, 4, 6)):
        s.choice(unary, binary)(inner)
    (new,), _ = _following(inner, [old])
    _python_loop(s, steps, s.define(f"{counter}, {old}", inner, f"({new})[...]"), first)


def small_steps(s):
    """A Python loop that is long and light enough for its steps to share one kernel."""
    if s.depth:
        raise Rejected
    x, steps = s.real(), s.choice(13, 14, 17)
    first = s.let(s.fitted(x, (s.below(6, 1),), x.dtype))
    w, xs = s.input(first.shape, x.dtype), s.input((steps, *first.shape), x.dtype)
    force = s.choice(f"{xs}[k]", f"{xs}[k, ::-1]", "h.sum() / 8", "(1 + h * h) ** 0.5")
    change = f"(np.tanh(h * {w} + {force}) - h * 0.5) / (2 + h * h)"
    _python_loop(s, steps, s.define("k, h", Scope(s.draft, s), f"h + {change}"), first)


def wide_recurrence(s):
    """Few rows that meet the same large matrices again and again, which are batched or packed."""
    x, steps = s.real(), s.choice(2, 3, 4, 5)
    rows, width = s.choice(1, 2, 3, 16, 17), s.choice(22, 23, 47, 64, 97, 129, 130, 257)
    if s.repeats > 4:
        raise Rejected
    first = s.let(s.fitted(x, (rows, width), x.dtype))
    xs = s.input((steps, rows, width), x.dtype)
    u, w = (s.weights(width, width, dtype=x.dtype) for _ in range(2))
    driven = s.choice(f"{xs}[k] @ {u}", f"nn.linear({xs}[k], {u}, {xs}[0, 0])", f"{u} @ {xs}[k, 0]")
    step = s.define("k, h", Scope(s.draft, s), f"np.tanh(h @ {w} + {driven})")
    if s.chance(0.5):
        _python_loop(s, steps, step, first)
    else:
        s.let(f"pad.fori_loop(0, {steps}, {step}, {first})")


MAKERS = {
    **dict.fromkeys([scan, fori_loop, vmap], 3),
    **dict.fromkeys([while_loop, cond, recurrence, time_steps, sweep], 2),
    **dict.fromkeys([custom_rule, wrapped, derivative, unrolled, small_steps, wide_recurrence], 1),
    **dict.fromkeys([long_chain, linear_recurrence], 0.3),
}
