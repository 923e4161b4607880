"""scan, while_loop, fori_loop and cond, against their definitions in plain Python."""

import collections
import math
import signal
import threading

import numpy as np
import pytest
from transforms import plain
from transforms.plain import Wave, assert_same

import parallel_ad as pad
from parallel_ad.native import IS_BUILT
from parallel_ad.transforms import reversal

State = collections.namedtuple("State", ["position", "steps"])
both_ways = pytest.mark.parametrize("way", [lambda f: f, pad.jit], ids=["eager", "compiled"])
X = np.array([0.3, -0.7, 1.1])


def nested_containers(lib, x):
    def step(carry, inputs):
        state = State(np.sin(carry["s"].position * inputs[0]), carry["s"].steps + 1)
        return {"s": state, "none": None}, [state.position * inputs[1]["b"], None]

    xs = [np.stack([x, 2 * x, -x, x * x]), {"b": np.arange(4, dtype=np.int8)}]
    carry, ys = lib.scan(step, {"s": State(x, 0), "none": None}, xs, reverse=True)
    return carry["s"].position * carry["s"].steps + ys[0][0] - ys[0][3]


def numbers_as_carries(lib, x):
    def step(carry, row):
        total, count, flag = carry
        return (total + row * row * count, count + 1, flag ^ True), total * 0.5 + row * flag

    (total, _, _), ys = lib.scan(step, (0, 1, True), x)
    return total * ys.astype(x.dtype)


def rotating_carries(lib, x):
    init = x, 2 * x, -x
    (a, b, c), ys = lib.scan(lambda s, _: ((s[1], s[2], s[0] * s[1]), s[0]), init, None, 5)
    return a + b * c + ys[2]


def same_value_everywhere(lib, x):
    def step(carry, row):
        y = np.sin(carry[0] + carry[1] * row)
        return (y, y, x), (y, y, row, x, carry[2])

    carry, ys = lib.scan(step, (x, x, 0 * x), x)
    return sum(carry) + ys[0][1] * ys[1][2] + ys[2] + ys[3][1] * ys[4][0] + ys[4][1]


def transposed_carry(lib, x):
    matrix = lib.fori_loop(0, 3, lambda i, m: m.T * x + m[::-1, ::-1], np.outer(x, np.cos(x)))
    return matrix[0] * matrix[:, 1]


def assignment_to_a_large_carry(lib, x):
    def body(i, table):
        table = table.copy()
        table[i] = np.sin(table[i - 1] + table[0] * x)
        table[0] += table[i]
        return table

    return lib.fori_loop(1, 6, body, np.broadcast_to(x, (40, 3)) + 0.0)[:7].sum(0)


def shifting_a_large_carry(lib, x):
    def body(i, line):
        line = line.copy()
        line[1:] = line[:-1].copy()
        line[0] = np.cos(line[2] * x[i % 3])
        return line

    return lib.fori_loop(0, 5, body, np.tile(x, 40))[2:5]


def newton(lib, x):
    target = 2 + x * x
    return lib.while_loop(
        lambda y: (np.abs(y * y - target) > 1e-3).any(), lambda y: (y + target / y) / 2, target
    )


def no_step(lib, x):
    return lib.while_loop(lambda y: y.sum() > 100, lambda y: np.linalg.solve(np.diag(0 * x), y), x)


def loop_in_the_condition(lib, x):
    def keep_going(y):
        return lib.scan(lambda total, z: (total + z * z, None), 0.0, y)[0] < 30

    return lib.while_loop(keep_going, lambda y: 1.5 * y + 0.1 * np.sin(x), x)


def triangle(lib, x):
    def outer(i, y):
        return lib.fori_loop(0, i, lambda j, z: np.sin(z * x[j] + i), y)

    return lib.fori_loop(0, 4, outer, x)


def guarded_singularities(lib, x):
    def step(total, z):
        return total + lib.cond(z > 0, np.sqrt, lambda z: np.log(-z), z), total + z

    return lib.scan(step, 0.0, x)[1]


def guarded_errors(lib, x):
    def factor(z):
        return np.linalg.cholesky(z * np.eye(2, dtype=x.dtype))[1, 1]

    return lib.vmap(lambda z: lib.cond(z > 0, factor, lambda z: z * z, z))(x)


def branches_with_numbers(lib, x):
    return x * lib.cond(x[0] > 0, lambda: 2, lambda: x[1]) + lib.cond(
        x[1] > 0, lambda p: p["a"], lambda p: np.ones(3, x.dtype), {"a": x * x}
    )


def users_operation(lib, x):
    def body(y):
        return y + 1 + lib.cond(y[0] > 1, Wave.apply, lambda y, x: 0.1 * y * x, y, 0.3 * x)

    y = lib.while_loop(lambda y: y.sum() < 7, body, x)
    return lib.scan(lambda y, z: (Wave.apply(y, z), None), y, x)[0]


def complex_carry(lib, x):
    z, ys = lib.scan(lambda z, a: (z * np.exp(1j * a) + a * z.conj(), z), x + 1j * x[::-1], x)
    z = lib.while_loop(lambda z: abs(z).sum() < 20, lambda z: z * (1.5 + 1j * x), z)
    return (z * ys[1]).imag


def empty_arrays(lib, x):
    carry, ys = lib.scan(lambda s, z: ((s[0] * z, s[1] * z), s[1]), (x, x[:0]), x)
    return carry[0] + ys.sum(1) + lib.cond(x[0] > 0, np.sin, np.cos, x[:0]).sum()


def uneven_members(lib, x):
    def steps_to_ten(z):
        return lib.while_loop(lambda y: y < 10, lambda y: y * (1.5 + z * z), 9 * z * z + 0.5)

    return lib.vmap(lambda z: lib.vmap(steps_to_ten)(z * x).sum())(x)


def stopped_gradient(lib, x):
    def step(y, z):
        with pad.no_grad():
            scale = np.cos(y)
        return y * scale + z * pad.array(y).detach(), y

    return lib.scan(step, pad.array(x), x)[0]


def inner_gradient(lib, x):
    def descend(i, y):
        return y - 0.1 * pad.grad(lambda y: np.sum(np.cos(y * x)))(y)

    return lib.fori_loop(0, 3, descend, x)


def checkpointed_steps(lib, x):
    step = lib.checkpoint(lambda y, z: (np.tanh(np.exp(y * z) * x), np.sin(y)))
    y, ys = lib.scan(step, x, x)
    return y * ys[2]


def compiled_parts(lib, x):
    step = lib.jit(lambda y, z: (np.tanh(y * z + 1), y))
    return lib.jit(lambda y, zs: lib.scan(step, y, zs)[0])(x, x) + lib.scan(step, x, x)[1][2]


PROGRAMS = [
    *(nested_containers, numbers_as_carries, rotating_carries, same_value_everywhere),
    *(transposed_carry, assignment_to_a_large_carry, shifting_a_large_carry, newton, no_step),
    *(loop_in_the_condition, triangle, guarded_singularities, guarded_errors),
    *(branches_with_numbers, users_operation, complex_carry, empty_arrays, uneven_members),
    *(stopped_gradient, inner_gradient, checkpointed_steps, compiled_parts),
]


def value_and_slope(program, lib):
    return pad.value_and_grad(lambda x: np.sin(program(lib, x)).sum())


@pytest.mark.usefixtures("only_traced")
@pytest.mark.parametrize("program", PROGRAMS)
@both_ways
def test_values_and_gradients(program, way):
    function = way(value_and_slope(program, pad))
    for x in X, -1.3 * X:
        assert_same(function(x), value_and_slope(program, plain)(x))


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.usefixtures("only_traced")
def test_on_plain_arrays_and_in_single_precision(program):
    for x in X, X.astype(np.float32):
        expected = program(plain, pad.array(x)).data
        assert_same(program(pad, x), expected, 1e-5)
        assert_same(pad.jit(lambda x: program(pad, x))(x), expected, 1e-5)


@pytest.mark.filterwarnings("ignore:invalid value")  # From the branch that a member does not take.
@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.usefixtures("only_traced")
def test_batches(program):
    xs = np.stack([X, -1.3 * X, X[::-1]])
    values, slopes = plain.vmap(value_and_slope(program, plain))(xs)
    assert_same(pad.vmap(value_and_slope(program, pad))(xs), (values, slopes))
    total = pad.grad(lambda xs: np.sin(pad.vmap(lambda x: program(pad, x))(xs)).sum())
    assert_same(total(xs), slopes)


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.usefixtures("only_traced")
def test_second_derivatives(program):
    def curvature(lib):
        return lambda x: pad.hvp(lambda x: np.sin(program(lib, x)).sum())(x, X[::-1])

    assert_same(pad.jit(curvature(pad))(X), curvature(plain)(X))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_pure_program_is_replayed_from_its_third_call(program):
    for function in value_and_slope(program, pad), pad.vmap(lambda x: program(pad, x * X)):
        compiled = pad.jit(function)
        for scale in 1, 1.1, 1.2:
            found = compiled(scale * X)
        assert "replayed: 1" in compiled.explain()
        assert_same(found, function(1.2 * X))


@both_ways
def test_a_number_that_a_loop_gives_acts_as_a_python_number(way):
    def count_of(x):
        return pad.while_loop(lambda s: s[1].sum() < 9, lambda s: (s[0] + 1, s[1] + 1), (0, x))[0]

    def scaled(x):
        count = count_of(x)
        again = pad.fori_loop(0, count, lambda i, y: y + x * (count + i), x)
        return x / count, again, pad.scan(lambda n, z: (n + 1, z * n), count, x)[1]

    def looked_at(x):
        count = count_of(x)
        return float(count**50), isinstance(count, int), np.where(x > 0, x, count), [7] * count

    x, compiled = X.astype(np.float32), pad.jit(scaled)
    for _ in range(3):
        assert_same(compiled(x), (x / 3, 13 * x, x * np.float32([3, 4, 5])), 1e-6)
        assert_same(way(looked_at)(x), (3.0**50, True, np.where(x > 0, x, 3), [7] * 3))
    assert "replayed: 1" in compiled.explain()


def test_a_third_derivative_through_both_loops():
    def power(x):
        y = pad.while_loop(lambda y: y < 10, lambda y: y * x, x)
        return pad.scan(lambda y, _: (y * x, None), y, length=2)[0]

    assert pad.jit(pad.grad(pad.grad(pad.grad(power))))(2.0) == 6 * 5 * 4 * 2**3


@both_ways
@pytest.mark.parametrize("backward_inside", [False, True])
def test_closed_over_parameters_get_gradients_and_are_read_at_each_call(way, backward_inside):
    w, b, unused = (pad.Parameter(x) for x in (np.eye(3) + X, X, X))

    def loss(lib, x):
        y, _ = lib.scan(lambda y, z: (np.tanh(y @ w + z), unused), x, x)
        y = lib.while_loop(lambda y: y @ y < 20, lambda y: 2 * y + b, y)
        total = lib.vmap(lambda z: lib.cond(z > 0, lambda: b @ b * z, lambda: w[0, 0]))(y).sum()
        return total.backward() if backward_inside else total

    function = way(lambda x: loss(pad, x))
    for _ in range(2):
        found = []
        for run in function, lambda x: loss(plain, x):
            if (total := run(X)) is not None:
                total.backward()
            found.append([w.grad, b.grad, unused.grad])
            w.grad = b.grad = None
        assert_same(*found)
        w.data = -0.9 * w.data


@both_ways
def test_no_steps(way):
    def function(x):
        carry, ys = pad.scan(lambda y, z: (y * z, {"y": y}), x, x[:0])
        return carry + pad.fori_loop(3, 1, lambda i, y: 2 * y, x), ys

    assert_same(way(function)(X), (2 * X, {"y": np.zeros((0, 3))}))
    assert_same(way(pad.grad(lambda x: function(x)[0].sum()))(X), np.full(3, 2.0))


@both_ways
def test_a_body_that_assigns_leaves_the_arguments_alone(way):
    def bump(y):
        y[0] += 1
        return y

    def function(x):
        return (
            pad.scan(lambda y, _: (bump(y), y), x, length=2),
            pad.while_loop(lambda y: y[0] < 2, bump, x),
            pad.cond(x[0] == 0, bump, bump, x),
        )

    x = np.zeros(1)
    assert_same(way(function)(x), ((x + 2, np.array([[1.0], [2.0]])), x + 2, x + 1))
    assert x == 0


@both_ways
def test_a_counter_indexes_a_closed_over_array(way):
    table = np.arange(5.0)
    function = way(lambda x: pad.fori_loop(0, 5, lambda i, y: y + pad.array(table)[i], x))
    assert function(1.0) == 11
    table[0] = 100
    assert function(1.0) == 111


def test_a_float_argument_keeps_a_loop_in_single_precision():
    def function(x, rate):
        y = pad.fori_loop(0, 3, lambda i, y: y + (rate * rate + 1) * x + i * rate, x)
        return pad.while_loop(lambda y: y[0] < 9 + rate, lambda y: y + (rate + rate), y)

    x = X.astype(np.float32)
    assert_same(pad.jit(function)(x, 0.5), function(x, 0.5), 1e-6)


def test_a_compiled_loop_has_no_python_and_does_not_grow_with_its_length(
    no_generated_code,
):
    def plan(length):
        def loss(x):
            y, _ = pad.scan(lambda y, _: (np.sin(y * x), None), x, length=length)
            y = pad.fori_loop(0, length, lambda i, y: pad.cond(i % 2, np.sin, np.cos, y), y)
            return newton(pad, y).sum() + assignment_to_a_large_carry(pad, x).sum()

        return pad.jit(pad.grad(loss)).plan(X)

    assert len(plan(100_000).splitlines()) < 1.5 * len(plan(10).splitlines())
    assert not IS_BUILT or "in Python" not in plan(10)


class Counted(pad.Operation):
    calls = collections.Counter()  # noqa: RUF012

    def forward(self, x):
        self.calls["forward"] += 1
        return x + 1

    def backward(self, grad):
        self.calls["backward"] += 1
        return grad


@pytest.mark.parametrize("places", [1, 2, 3, 8])
def test_reverse_mode_stays_within_its_stack_and_near_the_fewest_steps(places, monkeypatch):
    monkeypatch.setattr(reversal, "_FEWEST_PLACES", places)
    monkeypatch.setattr(reversal, "_MOST_PLACES", places)

    def power(x, steps):
        body = lambda s: (Counted.apply(s[0]), s[1] * x)  # noqa: E731
        return pad.while_loop(lambda s: s[0] < steps, body, (0.0, 1.0))[1]

    slope = pad.jit(pad.grad(power))
    slope(1.0, 1.0)
    for steps in (*range(11), 29, 70):
        Counted.calls.clear()
        assert slope(1.01, float(steps)) == pytest.approx(steps * 1.01 ** (steps - 1))
        sweeps = next(r for r in range(99) if math.comb(places + r, r) >= steps)
        fewest = sweeps * steps - math.comb(places + sweeps, places + 1)
        # Apart from those, each step runs once forward, and once in its own pullback.
        assert Counted.calls["forward"] - 2 * steps <= 1.25 * fewest + 1


@both_ways
@pytest.mark.parametrize("construct", ["scan", "while_loop", "cond", "vmap", "checkpoint", "jit"])
def test_gradients_that_lead_only_to_frozen_weights_are_not_computed(way, construct):
    frozen, free = pad.Parameter(X), pad.Parameter(X)

    def body(y):
        return y + free * Counted.apply(frozen) ** 2 + 1

    loss = {
        "scan": lambda: pad.scan(lambda y, _: (body(y), None), X, length=2)[0],
        "while_loop": lambda: pad.while_loop(lambda y: y.sum() < 9, body, X),
        "cond": lambda: pad.cond(free[0] > 0, body, np.sin, X),
        "vmap": lambda: pad.vmap(body)(X),
        "checkpoint": lambda: pad.checkpoint(body)(X),
        "jit": lambda: compiled(X),
    }[construct]
    compiled, inside = pad.jit(body), way(lambda: loss().sum().backward())
    outside = way(loss)
    for step in inside, lambda: outside().sum().backward():
        for wanted in False, True, False:
            frozen.requires_grad, frozen.grad, free.grad = wanted, None, None
            Counted.calls.clear()
            step()
            assert free.grad is not None
            assert (Counted.calls["backward"] > 0) == (frozen.grad is not None) == wanted


@pytest.mark.parametrize("source", ["dropout", "generator"])
def test_draws_come_in_the_order_of_a_python_loop(source):
    rng = np.random.default_rng()

    def noisy(y):
        return pad.nn.dropout(y + 1, rng=rng) if source == "dropout" else y + rng.normal(size=3)

    def function(lib, x):
        y, ys = lib.scan(lambda y, z: (noisy(y), noisy(y * z)), noisy(x), x, reverse=True)
        return noisy(y), ys

    compiled, results = pad.jit(lambda x: function(pad, x)), []
    for run in lambda x: function(plain, x), lambda x: function(pad, x), compiled:
        rng.bit_generator.state = np.random.default_rng(0).bit_generator.state
        results.append([run(X), run(X)])
    assert_same(results[1], results[0])
    assert_same(results[2], results[0])


def looping(body, init):
    return {
        "scan": lambda: pad.scan(lambda s, _: (body(s), None), init, length=2),
        "while_loop": lambda: pad.while_loop(lambda s: True, body, init, max_steps=2),
        "fori_loop": lambda: pad.fori_loop(0, 2, lambda i, s: body(s), init),
    }


@both_ways
@pytest.mark.parametrize("loop", ["scan", "while_loop", "fori_loop"])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda s: {"h": s["h"][:2]}, r"carry\['h'\] changes its shape.*\[3\].*\[2\]"),
        (lambda s: {"h": s["h"] > 0}, r"carry\['h'\] changes its dtype.*float64.*bool"),
        (lambda s: {"g": s["h"]}, r"carry.*nested differently.*\['h'\]"),
        (lambda s: {"h": [s["h"]]}, r"\['h'\] must be an array, not list"),
        (lambda s: None, "carry.*nested differently"),
        (lambda s: {"h": "text"}, "must hold arrays and numbers.*not str"),
    ],
)
def test_a_carry_must_stay_as_it_is(way, loop, body, message):
    with pytest.raises(TypeError, match=f"^{loop}: .*{message}"):
        way(lambda x: looping(body, {"h": x})[loop]())(X)


@both_ways
@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: pad.scan(lambda s, z: s, 0.0, x), TypeError, "must return a pair"),
        (lambda x: pad.scan(max, 0.0, (x, x[:2])), ValueError, r"xs\[0\] has 3, xs\[1\] has 2"),
        (lambda x: pad.scan(max, 0.0, x, length=2), ValueError, "length has 2, xs has 3"),
        (lambda x: pad.scan(max, 0.0), ValueError, "needs `xs`, or else a `length`"),
        (lambda x: pad.scan(max, 0.0, length=-1), ValueError, "not negative"),
        (lambda x: pad.scan(max, 0.0, x[0]), ValueError, "no axis to scan along"),
        (lambda x: pad.while_loop(lambda y: y > 0, abs, x), TypeError, "single truth value"),
        (lambda x: pad.while_loop(lambda y: None, abs, x), TypeError, "not NoneType"),
        (lambda x: pad.while_loop(np.any, abs, x, max_steps=-1), ValueError, "negative"),
        (lambda x: pad.while_loop(np.any, np.abs, x, max_steps=7), RuntimeError, "max_steps=7"),
        (lambda x: pad.fori_loop(0, 2.5, max, x), TypeError, "must be integers"),
        (lambda x: pad.cond(x > 0, np.sin, np.cos, x), TypeError, r"not shape \(3,\)"),
        (
            lambda x: pad.fori_loop(0, 4, lambda i, y: y + pad.array(x)[i], 0.0),
            IndexError,
            "index 3",
        ),
    ],
)
def test_mistakes_are_named(way, function, error, message):
    with pytest.raises(error, match=message):
        way(function)(X)


@pytest.mark.parametrize("way", [lambda f: f, pad.jit, pad.vmap, lambda f: pad.jit(pad.vmap(f))])
def test_a_loop_may_take_exactly_max_steps(way):
    count = way(lambda n: pad.while_loop(lambda k: (k < n).all(), lambda k: k + 1, 0 * n, 5))
    assert count(np.array([5.0, 5.0])).tolist() == [5, 5]
    with pytest.raises(RuntimeError, match="max_steps=5"):
        count(np.array([6.0, 6.0]))
    assert count(np.array([1.0, 1.0])).tolist() == [1, 1]


@pytest.mark.parametrize(
    "other", [lambda x: (x, x[:1]), lambda x: (x, x > 0), lambda x: x, lambda x: (x, None)]
)
def test_branches_that_disagree_give_the_result_of_the_one_taken(other):
    function = pad.jit(lambda x: pad.cond(x.sum() > 0, lambda x: (x, x), other, x))
    assert_same([function(x) for x in (X, -X, -X, X)], [(X, X), other(-X), other(-X), (X, X)])
    assert "the branches disagree" in function.explain()


@pytest.mark.parametrize("body", ["small", "parallel", "python", "nested", "beside"])
def test_ctrl_c_stops_an_endless_loop(body):
    def spin(step, y, stop):
        return pad.while_loop(lambda y: y.reshape(-1)[0] != stop, lambda y: 0 * step(y), y)

    function = pad.jit(
        {
            "small": lambda y, stop: spin(np.sin, y[0], stop),
            "parallel": lambda y, stop: spin(lambda y: np.tanh(y @ y), y, stop),
            "python": lambda y, stop: spin(lambda y: Wave.apply(y, y), y[0], stop),
            "nested": lambda y, stop: pad.fori_loop(0, 9, lambda i, y: spin(np.sin, y, stop), y[0]),
            "beside": lambda y, stop: np.tanh(y @ y) @ y + spin(np.sin, y, stop),
        }[body]
    )
    y, main = np.ones((256, 256)), threading.main_thread().ident
    with pad.Engine(3):
        # Replays, since Python would swallow an interrupt that came during a finalizer.
        expected, *_ = [function(y, np.array(0.0)) for _ in range(3)]
        timer = threading.Timer(0.05, signal.pthread_kill, (main, signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            function(y, np.array(7.0))
        timer.join()
        assert_same(function(y, np.array(0.0)), expected, 0)


def test_threads_share_a_compiled_loop():
    function = pad.jit(value_and_slope(newton, pad))
    found = {}

    def work(k):
        found[k] = [function(k * X) for _ in range(5)][-1]

    threads = [threading.Thread(target=work, args=(k,)) for k in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same([found[k] for k in range(4)], [function(k * X) for k in range(4)], 0)


def assigning(_, carry):
    first, second = carry
    first[0] += 1
    return second, second


@pytest.mark.parametrize("given", [np.array, pad.array, pad.Parameter])
@pytest.mark.parametrize("wrap", [lambda f: f, pad.jit, lambda f: pad.no_grad(pad.jit(f))])
def test_an_assignment_to_a_carry_shows_nowhere_else(given, wrap):
    x = given(np.zeros(2))
    first, second = wrap(lambda x: pad.fori_loop(0, 3, assigning, (x, x)))(x)
    assert first.tolist() == second.tolist() == x.tolist() == [0, 0]


def test_the_gradient_of_a_masked_assignment_in_nested_loops():
    def function(x):
        def inner(y):
            y[np.arange(4) % 2 == 1] = np.sin(y[:2])
            return y + 1

        def outer(y):
            return pad.while_loop(lambda z: z[0] < y[0] + 2, inner, y)

        return pad.while_loop(lambda y: y[0] < 3, outer, x).sum()

    x = np.arange(4.0) / 3
    np.testing.assert_allclose(pad.jit(pad.grad(function))(x), pad.grad(function)(x))


def test_a_closed_over_integer_tensor_is_an_index_under_jit():
    place = pad.Tensor(np.array(1))
    compiled = pad.jit(lambda x: x[place])
    assert compiled(np.arange(3.0)) == 1
    place.data = np.array(2)
    assert compiled(np.arange(3.0)) == 2


def test_a_check_of_values_waits_for_the_real_ones():
    def function(xs):
        return pad.scan(lambda c, x: (c + pad.special.multigammaln(c + x, 5), None), 3.0, xs)[0]

    xs, compiled = np.array([1.0, 2.0]), pad.jit(pad.grad(function))
    np.testing.assert_allclose(compiled(xs), pad.grad(function)(xs))
    with pytest.raises(ValueError, match="must be above"):
        compiled(-xs)
