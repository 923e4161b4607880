"""Assignment and views: each program must do on Tensors just what it does on ndarrays."""

import gc
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ops.records import all_records

import parallel_ad as pad
from parallel_ad import trees
from parallel_ad.testing.gradients import check_grads

X = np.random.default_rng(0).uniform(0.5, 2, (3, 4))


def saved_values_survive(x):
    y = np.exp(x)
    z = y * y
    y[0] = 0
    y += x
    return y, z


def second_name_sees_it(x):
    y = other = x * 2
    y *= x
    y[1:] += y[:-1]
    return other


def view_follows_base(x):
    y = x * 1
    views = y[0], y.T, y.reshape(-1)[::5], np.diagonal(y), np.broadcast_to(y[0], (2, 4))
    y[0, 0] = x[2, 2] ** 2
    return views


def base_follows_view(x):
    y = x * 1
    y[1][2] = x[0, 0] ** 2
    y.T[0] *= x[:, 1]
    y.ravel()[-1] = 7
    y.flat[::5] = x[0, :2]
    for row in y:
        row /= row.sum()
    return y


def siblings_outlive_their_base(x):
    y = x * 1
    top, left = y[:2], y[:, :2]
    del y
    top **= 2
    return left


def copies_are_independent(x):
    y = x * 1
    copies = [y[[0]], y.T.reshape(-1), y.flatten(), y.take(0, 0), y.copy(), y[0, ::2].ravel()]
    element = y[0, 0]
    for copied in copies:
        copied *= 3
    y[0] = 0
    return y, copies, element


def scalars_never_change(x):
    first = total = x[0, 0] * 2
    total += x[1, 1]
    return first, total


def zero_dimensional_view(x):
    y = x * 1
    cell = y[0, 0, ...]
    cell += x[1, 1]
    return y


def swapping_rows(x):
    y = x * 1
    y[0], y[1] = y[1], y[0]  # The classic trap: both rows end up equal.
    y[[1, 2]] = y[[2, 1]]
    return y


def repeated_indices(x):
    y = x * 1
    y[[0, 0, 2]] += x**2
    y[[1, 1], [0, 0]] = x[0, :2]
    np.add.at(y, [0, 0], x[:2])
    return y


def filling_a_buffer(x):
    states = np.zeros_like(x)
    states[0] = x[0]
    for step in range(1, 3):
        states[step] = np.tanh(states[step - 1] * x[step])
    states[states > 0.9] = 0.25
    return states


def parts_of_a_complex_array(x):
    z = x + 1j * x**2
    real = z.real
    z.imag[0] = x[1]
    z.real *= 2
    return z, real


def out_arguments(x):
    y = np.ones_like(x)
    np.multiply(x, x, out=y, where=x > 1)
    np.sum(x, 0, None, y[0])
    x.max(axis=1, out=y[:, 1])
    y[2].sort()
    y[1, 2:].fill(x[0, 0])
    return y


def pivoting(x):
    y = x * 1
    pivot = y[:, 0].argmax()
    row = y[pivot]
    row /= row[0]
    y[pivot][1] = x[0, 0]
    return y, row


PROGRAMS = [
    pivoting,
    saved_values_survive,
    second_name_sees_it,
    view_follows_base,
    base_follows_view,
    siblings_outlive_their_base,
    copies_are_independent,
    scalars_never_change,
    zero_dimensional_view,
    swapping_rows,
    repeated_indices,
    filling_a_buffer,
    parts_of_a_complex_array,
    out_arguments,
]


def assert_same(found, expected):
    for ours, theirs in zip(trees.flatten(found)[0], trees.flatten(expected)[0], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-12)


@pytest.mark.parametrize("program", PROGRAMS)
def test_values_and_gradients_follow_numpy(program):
    assert_same(pad.vjp(program, X)[0], program(X))
    check_grads(program, (X,), order=2)


@pytest.mark.parametrize("program", PROGRAMS)
def test_jit_replays_assignments(program):
    def value_and_gradient(x):
        value, pullback = pad.vjp(program, x)
        return program(x), pullback(value)

    compiled = pad.jit(value_and_gradient)
    for x in (X, X[::-1] * 0.9):
        assert_same(compiled(x), value_and_gradient(x))


STEPS = {
    "slice": lambda a, b: a[1:],
    "reverse": lambda a, b: a[..., ::-1],
    "transpose": lambda a, b: a.T,
    "flatten": lambda a, b: a.reshape(-1),
    "fortran": lambda a, b: a.reshape(-1, order="F"),
    "ravel": lambda a, b: a.ravel(),
    "expand": lambda a, b: a[:, None],
    "copy": lambda a, b: a.copy(),
    "double": lambda a, b: a * 2,
    "add": lambda a, b: a.__iadd__(b.sum() / 16),
    "set": lambda a, b: a.__setitem__(slice(1), b.sum() / 16) or a,
}


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(1, 4)), min_size=4, max_size=12)
)
def test_any_mix_of_views_and_writes_follows_numpy(steps):
    def program(x):
        values = [x * 1]
        for name, back in steps:
            values.append(STEPS[name](values[-back % len(values)], values[-1]))
        return values

    assert_same(pad.vjp(program, X)[0], program(X))


@pytest.mark.parametrize("record", all_records().values(), ids=lambda record: record.name)
def test_a_result_follows_its_input_only_where_numpy_returns_a_view(record):
    for sample in record.calls:
        seen = []
        for function, kind in ((record.reference, np.array), (record.run, pad.array)):
            inputs = [kind(x) for x in sample.draw(np.float64)]
            results = trees.flatten(sample.bind(function)(*inputs))[0]
            before = [np.array(y) for y in results]
            for x in inputs:
                if x.ndim and x.dtype.kind == "f":
                    x += 1
            pairs = zip(results, before, strict=True)
            seen.append([np.array_equal(np.array(y), old, equal_nan=True) for y, old in pairs])
        assert seen[0] == seen[1], sample


def test_no_array_is_written_to():
    def zeroed(x):
        x[0] = 0
        x *= 2
        return x.sum()

    x = X.copy()
    np.testing.assert_array_equal(pad.grad(zeroed)(x), [[0] * 4, [2] * 4, [2] * 4])
    zeroed(pad.Tensor(x))
    np.testing.assert_array_equal(x, X)


def test_a_parameter_steps_in_place_under_no_grad():
    p = same = pad.Parameter(np.float32([[1, 2], [3, 4]]))
    row, in_flight = p[0], (p * p).sum()
    p.sum().backward()
    with pad.no_grad():
        p -= np.float64(0.5) * p.grad
        p[1, 1] += 10
        p[1][0] = 0
    assert p is same and p.dtype == np.float32
    assert p.tolist() == [[0.5, 1.5], [0, 13.5]] and row.tolist() == [0.5, 1.5]
    p.grad = None
    (in_flight + row.sum()).backward()
    np.testing.assert_array_equal(p.grad, [[3, 5], [6, 8]])


def test_a_view_from_before_a_step_does_not_undo_it():
    p = pad.Parameter([1.0, 2.0, 3.0])
    head = p[:2]
    p.data = p.data * 10
    with pad.no_grad():
        head[0] = 0
    assert p.tolist() == [0, 20, 30]


@pytest.mark.parametrize(
    ("write", "error", "message"),
    [
        (lambda p, y: p.__iadd__(1), pad.GraphError, "no_grad"),
        (lambda p, y: p[1:].fill(0), pad.GraphError, "no_grad"),
        (pad.no_grad()(lambda p, y: y.fill(0)), pad.GraphError, "drop"),
        (lambda p, y: np.broadcast_to(y, (2, 3)).fill(0), ValueError, "read-only"),
        (lambda p, y: y.__iadd__(np.ones((2, 3))), ValueError, "does not fit"),
        (lambda p, y: y.__iadd__(1j), TypeError, "cast"),
        (lambda p, y: y.__setitem__(5, 0), IndexError, "out of bounds"),
        (lambda p, y: y.__setitem__(slice(2), y), ValueError, "broadcast"),
    ],
)
def test_a_refused_write_changes_nothing(write, error, message):
    p = pad.Parameter([1.0, 2.0, 3.0])
    y = p * 2
    with pytest.raises(error, match=message):
        write(p, y)
    y.backward()
    assert (p.tolist(), y.tolist(), p.grad.tolist()) == ([1, 2, 3], [2, 4, 6], [2, 2, 2])


def at_a_computed_index(x, *_):
    row = x[np.argmax(x[:, 0])]
    x[np.argmin(x[:, 0])][1] = 9
    x *= 2
    row += 1
    later = x[np.argmax(x[:, 1])]
    x -= 1
    return row * later


@pytest.mark.parametrize("kind", [np.array, pad.Tensor])
@pytest.mark.parametrize(
    "write",
    [
        lambda x, outside, p: x.fill(0),
        lambda x, outside, p: x[1:].__iadd__(1),
        lambda x, outside, p: outside.__iadd__(x),
        lambda x, outside, p: outside[1:].fill(x[0, 1]),
        pad.no_grad()(lambda x, outside, p: p.__isub__(x)),
        at_a_computed_index,
    ],
)
def test_writes_under_jit_outlast_the_call(write, kind):
    def states(wrap):
        outside, p = pad.Tensor(np.ones((3, 2))), pad.Parameter(np.ones((3, 2)))
        function = wrap(lambda x: write(x, outside, p))
        for k in range(4):
            result = function(x := kind(np.sin(np.arange(6.0) + k).reshape(3, 2)))
            yield [y is not None and y.tolist() for y in (result, x, outside, p)]

    assert list(states(pad.jit)) == list(states(lambda function: function))


def test_jit_starts_each_call_from_a_fresh_buffer():
    @pad.jit
    def accumulate(x):
        total = pad.Tensor(np.zeros(2))
        total += x
        return total, np.zeros_like(x)

    for _ in range(3):
        total, zeros = accumulate(np.array([1.0, 2.0]))
        assert total.tolist() == [1, 2] and not zeros.any()
        total += 5
        zeros += 5


def test_views_need_no_garbage_collector():
    gc.disable()
    try:
        base = pad.Parameter(X) * 1
        view = base.T[0]
        view += 1
        references = weakref.ref(base), weakref.ref(view)
        del base, view
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_a_long_chain_of_views_takes_no_recursion():
    base = view = pad.Tensor(np.zeros(2))
    for _ in range(5000):
        view = view[::-1]
    view[0] = 1
    assert base.tolist() == [1, 0]


@pytest.mark.parametrize("reduce", [lambda a: a @ a, np.std, np.linalg.norm, np.sum])
def test_adding_to_a_scalar_result_leaves_its_other_names_alone(reduce):
    first = total = reduce(pad.Parameter(np.arange(3.0)) * 1)
    total += 1
    assert (first.item(), total.item()) == (reduce(np.arange(3.0)), reduce(np.arange(3.0)) + 1)
