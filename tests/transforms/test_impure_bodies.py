"""A body gives what the Python loop would, whatever it touches."""

import itertools
import math
import queue
import random
import types

import numpy as np
import pytest
from transforms import plain
from transforms.plain import assert_same

import parallel_ad as pad

X = np.array([0.3, -0.7, 1.1])
both_ways = pytest.mark.parametrize("way", [lambda f: f, pad.jit], ids=["eager", "compiled"])

# Each calls `body` on vectors like `x`, and gives such a vector.
CONSTRUCTS = {
    "scan": lambda lib, body, x: lib.scan(lambda y, z: (body(y + z), y), x, x, reverse=True)[0],
    "fori_loop": lambda lib, body, x: lib.fori_loop(0, 3, lambda i, y: body(y - i), x),
    "while_loop": lambda lib, body, x: lib.while_loop(
        lambda s: s[0] < 2 + x[0], lambda s: (s[0] + 1, body(s[1])), (0, x)
    )[1],
    "cond": lambda lib, body, x: lib.cond(x[0] > 0, body, lambda y: body(body(-y)), x),
    "vmap": lambda lib, body, x: lib.vmap(body)(np.stack([x, -x, 2 * x])).sum(0),
}


def counter(log):
    count = 0

    def body(y):
        nonlocal count
        log.append(count := count + 1)
        return y + count

    return body


def logger(log):
    return lambda y: log.append(y.sum()) or np.sin(y)


def generator(log):
    rng = np.random.default_rng(0)
    return lambda y: y * rng.random(3)


def random_module(log):
    source = random.Random(0)
    return lambda y: y + source.random()


def iterator(log):
    numbers = itertools.count()
    return lambda y: y * 0.1 * next(numbers)


def producer(log):
    items = queue.Queue()
    return lambda y: items.put(1) or y + items.qsize()


def refilled_array(log):
    table = np.zeros(3)

    def body(y):
        table[len(log) % 3] += 1
        return y * table.copy()

    return body


def counted_at(log):
    table = np.zeros(3)
    return lambda y: np.add.at(table, [0, 0], 1) or y * table[0]


def assigned_tensor(log):
    total = pad.Tensor(np.zeros(3))

    def body(y):
        total[0] += 1
        return y * total[0].item()

    return body


def dropout(log):
    rng = np.random.default_rng(0)
    return lambda y: pad.nn.dropout(y, 0.3, rng=rng)


def branch(log):
    return lambda y: 2 * y if y.sum() > 0 else np.cos(y)


def count_of_a_mask(log):
    return lambda y: y / (1 + len(y[y > 0]))


def masked_update(log):
    def body(y):
        y = y.copy()
        y[y > 0] = np.sqrt(y[y > 0])
        return y

    return body


def count_of_values(log):
    return lambda y: y * np.unique(y > 0).size / np.nonzero(y > -0.5)[0].shape[0] ** 0


def plain_table(log):
    table = np.array([1.0, 2.0, 3.0])
    return lambda y: y * table[np.argmax(y)]


def key_of_a_dict(log):
    factors = {0: 2.0, 2: 3.0}
    return lambda y: y * factors.get(np.argmax(y), 5.0)


def attribute_of_an_ndarray(log):
    return lambda y: y * (2 if hasattr(y, "flags") else 3)


def caught_failure(log):
    def body(y):
        try:
            return y * np.linalg.cholesky(y[None, :1])[0]
        except np.linalg.LinAlgError:
            return -y

    return body


def caught_refusal(log):
    def body(y):
        try:
            return y * math.floor(y[0].item())
        except Exception:
            return y

    return body


BODIES = [
    *(counter, logger, generator, random_module, iterator, producer, refilled_array),
    *(
        counted_at,
        assigned_tensor,
        dropout,
        branch,
        count_of_a_mask,
        masked_update,
        count_of_values,
    ),
    *(plain_table, caught_failure, caught_refusal),
]
OF_PLAIN_ARRAYS = [key_of_a_dict, attribute_of_an_ndarray]


def agree(program, make_body, way):
    """Four calls, since the third may be a replay."""
    found = []
    for lib, wrap in (pad, way), (plain, lambda f: f):
        body = make_body(log := [])
        function = wrap(lambda x, lib=lib, body=body: program(lib, body, x))
        found.append([[function(k * X) for k in (1, 1, -1, 2)], log])
    assert_same(*found)


@both_ways
@pytest.mark.parametrize("construct", CONSTRUCTS)
@pytest.mark.parametrize("make_body", [*BODIES, *OF_PLAIN_ARRAYS])
def test_results_and_side_effects(make_body, construct, way):
    agree(CONSTRUCTS[construct], make_body, way)


@both_ways
@pytest.mark.parametrize("construct", CONSTRUCTS)
@pytest.mark.parametrize("make_body", [counter, generator, branch, masked_update, caught_failure])
def test_gradients(make_body, construct, way):
    def slope(lib, body, x):
        return pad.grad(lambda x: np.sin(CONSTRUCTS[construct](lib, body, x)).sum())(x)

    agree(slope, make_body, way)


@both_ways
@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(CONSTRUCTS, repeat=2)))
@pytest.mark.parametrize("make_body", [counter, dropout, count_of_a_mask])
def test_nested_bodies(make_body, outer, inner, way):
    def nested(lib, body, x):
        return CONSTRUCTS[outer](lib, lambda y: np.sin(CONSTRUCTS[inner](lib, body, y)), x)

    agree(nested, make_body, way)


@both_ways
@pytest.mark.parametrize("make_body", BODIES)
def test_per_sample_gradients(make_body, way):
    def slopes(lib, body, x):
        def loss(w, sample):
            return body(w * sample).sum()

        samples = np.stack([x, -x, x * x])
        if lib is pad:
            return pad.per_sample_grad(loss)(x, samples)
        return np.stack([pad.grad(loss)(x, sample) for sample in samples])

    agree(slopes, (lambda log: make_body([])) if make_body is logger else make_body, way)


@both_ways
@pytest.mark.parametrize("construct", CONSTRUCTS)
@pytest.mark.parametrize("effect", ["backward", "step", "statistics"])
def test_effects_of_the_library(construct, effect, way):
    found = []
    for lib, wrap in (pad, way), (plain, lambda f: f):
        norm, w = pad.nn.BatchNorm1d(1), pad.Parameter(X)
        optimizer = pad.optim.SGD([w], lr=0.1)

        def body(y, norm=norm, w=w, optimizer=optimizer):
            if effect == "statistics":
                norm(y[:, None].astype(norm.weight.dtype))
            else:
                (w * w * y).sum().backward()
            if effect == "step":
                optimizer.step()
            return np.cos(y)

        function = wrap(lambda x, lib=lib, body=body: CONSTRUCTS[construct](lib, body, x))
        found.append([[function(X) for _ in range(3)], w.data, w.grad, norm.state_dict()])
    assert_same(*found, 1e-6)


@both_ways
@pytest.mark.parametrize("construct", CONSTRUCTS)
def test_an_exception_comes_after_the_effects_before_it(construct, way):
    log = []

    def body(y):
        log.append(len(log))
        if len(log) == 2:
            raise KeyError("second")
        return y

    with pytest.raises(KeyError, match="second") as caught:
        way(lambda x: CONSTRUCTS[construct](pad, body, x))(-X)
    assert log == [0, 1] and caught.value.__context__ is None


@both_ways
@pytest.mark.parametrize("trouble", ["append", "raise"])
def test_a_body_that_never_runs_does_nothing(trouble, way):
    log = []

    def body(y):
        log.append(1) if trouble == "append" else log[0]
        return y

    def function(x):
        y, _ = pad.scan(lambda y, z: (body(y), None), x, x[:0])
        y = pad.while_loop(lambda y: y[0] > 9, body, pad.fori_loop(2, 2, lambda i, y: body(y), y))
        return pad.cond(y[0] > 0, np.negative, body, y)

    assert_same([way(function)(X), log], [-X, []])
    with pytest.raises(ValueError, match="vmap has no member"):
        way(pad.vmap(body))(X[:0])
    assert log == []


@both_ways
def test_a_condition_with_a_side_effect(way):
    log = []
    halve = way(lambda x: pad.while_loop(lambda y: log.append(1) or y > 1, lambda y: y / 2, x))
    assert [halve(np.float64(8)) for _ in range(3)] == [1] * 3 and len(log) == 12


@both_ways
def test_a_counter_picks_from_a_list(way):
    layers = [np.sin, np.exp, np.negative]
    function = way(lambda x: pad.fori_loop(0, 3, lambda i, y: layers[i](y), x))
    assert_same(function(X), -np.exp(np.sin(X)))


@both_ways
def test_an_object_among_the_operands_may_be_changed(way):
    state = types.SimpleNamespace(taken=0)

    def count(x, state):
        state.taken += 1
        return x

    function = way(lambda x: pad.cond(x[0] > 0, count, lambda x, _: x, x, state))
    for x in X, -X, -X, X:
        function(x)
    assert state.taken == 2


@both_ways
@pytest.mark.parametrize("given", [np.array, pad.array])
def test_members_see_what_earlier_ones_did_to_a_shared_argument(given, way):
    def add(x, total):
        total += x
        return total[0]

    def note(x, notes):
        notes["seen"].append(x)
        return x * len(notes["seen"])

    total, notes = given(np.zeros(1)), {"seen": [X[:1]]}
    assert_same(way(lambda x: pad.vmap(add, (0, None))(x, total))(X), np.cumsum(X))
    assert_same(way(lambda x: pad.vmap(note, (0, None))(x, notes))(X), X * [2, 3, 4])
    assert_same([total, notes], [X.sum(keepdims=True), {"seen": [X[:1], *X]}])


@both_ways
def test_members_in_turn_are_plain_arrays_of_their_own(way):
    kinds = []

    def function(row):
        kinds.append(type(row))
        row[0] = 0
        return {"row": row, "same": 2.0, "text": "kept"}

    rows = np.ones((2, 3))
    found = way(pad.vmap(function, 1, {"row": -1, "same": None, "text": None}))(rows)
    assert found.pop("text") == "kept" and kinds == [np.ndarray] * 3 and rows.all()
    assert_same(found, {"row": rows * [[0], [1]], "same": 2.0})
    with pytest.raises(ValueError, match="out_axes is None"):
        way(pad.vmap(lambda x: x.item(), 0, None))(X)
    with pytest.raises(ValueError, match="result of member 1 must have 2 items"):
        way(pad.vmap(lambda x: (x, x) if x > 0 else x))(X)


@both_ways
@pytest.mark.parametrize("construct", CONSTRUCTS)
@pytest.mark.usefixtures("only_traced")
def test_plain_arrays_are_ndarrays_to_a_body(construct, way):
    def make_body(log):
        return lambda y: y * (2 if isinstance(2 * y, np.ndarray) else 3) + np.isscalar(y[0])

    agree(CONSTRUCTS[construct], make_body, way)


@both_ways
@pytest.mark.parametrize("construct", CONSTRUCTS)
def test_a_body_may_have_numpy_raise(construct, way):
    def body(y):
        with np.errstate(invalid="raise"):
            return np.sqrt(y - 9)

    with pytest.raises(FloatingPointError):
        way(lambda x: CONSTRUCTS[construct](pad, body, x))(X)


@both_ways
def test_a_body_prints_values(way, capsys):
    way(pad.vmap(lambda x: print(f"{x}") or x))(X)
    assert capsys.readouterr().out.split() == ["0.3", "-0.7", "1.1"]


@both_ways
def test_an_optimizer_leaves_alone_what_only_the_other_branch_uses(way):
    first, second = pad.Parameter(1.0), pad.Parameter(1.0)
    optimizer = pad.optim.SGD([first, second], lr=0.1, weight_decay=1.0)

    @way
    def step(x):
        pad.cond(x > 0, lambda: first * x, lambda: second * x).backward()
        optimizer.step()

    for _ in range(3):
        step(np.float64(1))
    assert_same([first, second], [0.458, 1.0])


@both_ways
def test_a_branch_that_lets_no_gradient_through_gives_no_graph(way):
    w = pad.Parameter(X)

    def function(x):
        live, plain = pad.cond(x[0] > 0, lambda: (w * x, x), lambda: (w + x, -x))
        return live.requires_grad, isinstance(plain, np.ndarray), plain

    assert_same(way(function)(X), (True, True, X))
    assert type(way(function)(X)[2]) is np.ndarray


@both_ways
@pytest.mark.usefixtures("only_traced")
@pytest.mark.parametrize("construct", CONSTRUCTS)
def test_unused_work_raises_its_errors(construct, way):
    def body(y):
        np.linalg.cholesky(np.eye(2) * (50 - y @ y)).sum()
        return np.sin(y)

    function = way(lambda x: CONSTRUCTS[construct](pad, body, x))
    for _ in range(3):
        assert_same(function(X), CONSTRUCTS[construct](plain, body, X))
    with pytest.raises(np.linalg.LinAlgError):
        function(X * [1, 30, 1])


@both_ways
@pytest.mark.usefixtures("only_traced")
def test_unused_work_under_a_gradient_raises_its_errors(way):
    def loss(w, y):
        np.linalg.cholesky(np.eye(2) * (50 - (w * y).sum()))
        return np.sin(w * y).sum()

    function = way(pad.per_sample_grad(loss))
    assert_same(function(X, X[None]), (X * np.cos(X * X))[None])
    with pytest.raises(np.linalg.LinAlgError):
        function(X, 300 * X[None])


@both_ways
@pytest.mark.parametrize("construct", CONSTRUCTS)
def test_a_parameter_that_is_met_under_no_grad_gets_nothing_from_there(construct, way):
    found = []
    for lib, wrap in (pad, way), (plain, lambda f: f):
        stopped, both = pad.Parameter(X), pad.Parameter(X)

        def body(y, stopped=stopped, both=both):
            with pad.no_grad():
                scale = np.cos(y * stopped * both)
            return y * scale + both

        wrap(lambda x, lib=lib, body=body: CONSTRUCTS[construct](lib, body, x).sum().backward())(X)
        found.append([stopped.grad, both.grad])
    assert_same(*found)


def test_a_refusal_counts_even_if_trusted_code_swallows_it():
    def function(x):
        return x * np.array_equal(Wrapped(x), X)

    class Wrapped:
        def __init__(self, x):
            self.x = x

        def __array__(self, dtype=None, copy=None):
            return np.asarray(self.x)

    assert_same(pad.vmap(function)(np.stack([X, -X])), np.stack([X, 0 * X]))


@both_ways
def test_the_draws_of_a_loop_whose_int_overflows(way):
    def function(lib, x):
        step = lambda s, _: ((s[0] * 2**30, pad.nn.dropout(s[1] + 1)), None)  # noqa: E731
        return lib.vmap(lambda y: lib.scan(step, (1, y), None, 4)[0][1])(x)

    found = []
    for run in way(lambda x: function(pad, x)), lambda x: function(plain, x):
        pad.seed(0)
        found.append(run(np.ones((2, 20))))
    assert_same(*found)


@both_ways
@pytest.mark.parametrize("construct", CONSTRUCTS)
@pytest.mark.usefixtures("only_traced")
def test_a_mask_from_outside_may_pick_another_number_at_each_call(construct, way):
    def program(lib, _, x):
        mask = x > 0
        return CONSTRUCTS[construct](lib, lambda y: y * y[mask].mean() / len(y[x < 0]), x)

    agree(program, lambda log: None, way)


@pytest.mark.parametrize("construct", CONSTRUCTS)
def test_explain_names_the_line_and_the_cause(construct):
    body = generator([])
    compiled = pad.jit(lambda x: CONSTRUCTS[construct](pad, body, x))
    for _ in range(3):
        compiled(X)
    text = compiled.explain()
    assert f"runs {construct} in Python, since its body draws from `rng` at test_imp" in text


@pytest.mark.parametrize("construct", CONSTRUCTS)
def test_a_body_that_meets_parameters_only_under_no_grad_gives_an_array(construct):
    w, frozen = pad.Parameter(X), pad.Parameter(X)
    frozen.requires_grad = False

    def body(y):
        with pad.no_grad():
            return np.sin(y * w) + w.detach() * frozen

    found = pad.jit(lambda x: CONSTRUCTS[construct](pad, body, x))(X)
    assert type(found) is np.ndarray
    assert_same(found, CONSTRUCTS[construct](plain, body, X))


@pytest.mark.parametrize("wrap", [lambda f: f, pad.jit])
def test_what_a_slope_computes_with_but_does_not_depend_on_gets_no_gradient(wrap):
    w, v = pad.Parameter(np.ones(())), pad.Parameter(np.ones(()))

    def slope(y, t):
        return {"unused": 2 * w, "rate": 2 * v}["rate"]

    wrap(lambda: pad.integrate.odeint(slope, 0.0, [0, 1]).sum().backward())()
    assert w.grad is None and v.grad > 0
