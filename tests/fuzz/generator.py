"""From a seed to a program.

Each program draws on only some kinds of statement, a few lengths and a few dtypes. So its lines fit
each other, and the same kind comes several times in a row, which is where passes have work.
"""

import numpy as np
from fuzz import blocks, layers, statements
from fuzz.checks import MODES
from fuzz.namespaces import DTYPES, RECORDS
from fuzz.program import Program
from fuzz.scope import NAME, Draft, Scope, is_inexact
from fuzz.thresholds import ALWAYS_GENERATE, drawn_settings, length_near_a_threshold

FUNCTIONS = list(RECORDS.values())
#: Those that the tests check.
USUAL_SEEDS = range(max(1500, 3 * len(FUNCTIONS)))


def generate(seed):
    rng = np.random.default_rng(seed)
    weights = np.array([mode.weight for mode in MODES.values()])
    name = str(rng.choice(list(MODES), p=weights / weights.sum()))
    # Every third program takes the next function, so that a short run meets them all. Each round
    # takes their next samples.
    featured = None if seed % 3 else FUNCTIONS[seed // 3 % len(FUNCTIONS)]
    if featured and not featured.jit:
        name = "eager gradients"
    elif featured and name.startswith(("eager", "values")) and featured.gradient:
        name = "gradients"
    elif featured and name.startswith("eager"):
        name = "values"
    mode = MODES[name]
    finite = mode.differentiates or rng.random() < 0.85
    # Which infinities a layer turns into NaN depends on its formula.
    makers = statements.MAKERS | blocks.MAKERS | (layers.MAKERS if finite else {})
    makers = {maker: weight for maker, weight in makers.items() if rng.random() < 0.3}
    draft = Draft(
        rng,
        _lengths(rng),
        _dtypes(rng, mode.differentiates),
        {statements.unary: 1, statements.binary: 1} | makers,
        mode=mode,
        finite=finite,
    )
    s = Scope(draft)
    rows, columns, other = draft.lengths
    shapes = [(rows, columns)] * 4 + [(rows * columns,), (columns,), (other, rows, columns)]
    shape = s.choice(*[x for x in shapes if np.prod(x) <= draft.most_elements])
    first, *others = [s.input(shape, dtype) for dtype in draft.dtypes]
    s.variables += [*others, first]
    count = s.choice(1, 2, 3, 3, 4, 5, 7)
    if (settings := drawn_settings(rng)).get(ALWAYS_GENERATE):  # Each kernel takes 30 ms.
        count, draft.room = min(count, 3), draft.room // 2
    s.grow(before := s.below(count + 1))
    known = len(s.variables)
    if featured:
        s.grow(1, {lambda s: statements.any_function(s, featured, seed // 3 // len(FUNCTIONS)): 1})
    kept = s.variables[known + 1 :]
    s.grow(count - before)

    results = list(dict.fromkeys([*kept, *s.unused()[:4]])) or s.variables[-1:]
    shown = [y for y in results if not mode.differentiates or y in kept or s.chance(0.3)]
    loss = _loss(s, results, first) if mode.differentiates else first
    body = "\n".join([*s.lines, f"return [{', '.join(map(str, [loss, *shown]))}]"])
    used = set(NAME.findall(body))
    inputs = {name: x for name, x in draft.inputs.items() if name in used}
    return Program(seed, body, inputs, name, draft.tolerance, settings)


def _lengths(rng):
    """Rows, columns, and a third length."""
    most = rng.choice([0, 600, 10_000, 140_000], p=[0.25, 0.4, 0.25, 0.1])
    other = int(rng.integers(1, 6))
    if not most:
        return *rng.integers(1, 10, 2).tolist(), other
    columns = length_near_a_threshold(rng, min(most // 8, 320))
    if rng.random() < 0.5:
        rows = length_near_a_threshold(rng, most // columns)
    else:
        rows = length_near_a_threshold(rng, most // columns, other=max(columns, 2))
    return (rows, columns, other) if rng.random() < 0.8 else (columns, rows, other)


def _dtypes(rng, differentiated):
    """The first is that of most of the program's floats."""
    main = DTYPES["float32" if rng.random() < 0.3 else "float64"]
    others = [x for x in DTYPES.values() if not differentiated or x != np.float16]
    return [main, *(others[k] for k in rng.integers(len(others), size=rng.choice([0, 0, 1, 2])))]


def _loss(s, results, first):
    terms, results = [], [y for y in results if is_inexact(y) and y.size]
    # The first input is an argument, so something has a gradient.
    is_used = any(first.name in NAME.findall(line) for line in s.lines)
    for y in results + [first] * (not results or not is_used):
        real = f"{y}.real" if y.dtype.kind == "c" else y.name
        options = [f"{real}.sum()", f"{real}.mean()", f"np.sin({real}).sum()"]
        options += [f"({y} * {s.input(y.shape, y.dtype)}).real.sum()"] * 2
        terms.append(s.choice(*options))
    return " + ".join(terms)
