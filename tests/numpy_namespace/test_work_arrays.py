"""Programs that differ from NumPy's only in their import, differentiated in every way."""

import copy

import numpy
import pytest
import scipy.interpolate

import parallel_ad as pad
import parallel_ad.numpy as pnp

X = numpy.array([0.3, -0.7, 1.1])
PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


@program
def recurrence(np, x):
    y = np.empty(4)
    y[0] = 1
    for k in range(3):
        y[k + 1] = y[k] * x[k] + 1
    return y


@program
def from_lists(np, x):
    turn = np.array([[np.cos(x[0]), -np.sin(x[0])], (np.sin(x[0]), 1)])
    turn[1, 1] = x[2]
    return turn @ np.diag([x[1], 2.0]) @ np.asarray([x[2], 1]) + np.array(x[:2], ndmin=2)


@program
def from_values(np, x):
    filled = np.full(3, x[0]) * np.full_like(X, x[1]) + np.fromiter((y * y for y in x), float)
    table = np.fromfunction(lambda i, j: i * x[0] + j, (3, 3))
    return np.r_[0, filled, x[2], 1:3] @ np.tile([x[0], 1.0], 4)[:7] + np.c_[table, x]


@program
def makers(np, x):
    shape = (3, 3)
    made = [np.ones(shape), np.eye(3), np.identity(3), np.full(shape, 2.0), np.tri(3)]
    made += [np.zeros_like(X, shape=shape), np.copy(numpy.eye(3)), np.array(numpy.eye(3))]
    made += [np.fromfunction(np.add, shape), np.mgrid[0:1:3j, 0:1:3j][1], np.meshgrid(X, X)[0]]
    made += [np.asarray([[1.0] * 3] * 3), np.diag(X), np.ndarray(shape)]
    made[-1].fill(3)
    for k, array in enumerate(made):
        array[k % 3] += x * k
    return np.array(made)


@program
def computed_from_work_arrays(np, x):
    u = np.sin(np.linspace(0, 1, 5)) + np.arange(5) / 2
    old = copy.deepcopy(u.copy())
    u[1:-1] *= x
    old[[0, 4]] = [x[0], x[1]]
    return u * old


@program
def views_taken_before(np, x):
    a = np.zeros((3, 4))
    row, column, flat, (left, right) = a[1], a.T[2], a.reshape(-1), np.hsplit(a, 2)
    inner = row[1:]
    a[0] = 5
    inner += x
    column *= x
    right[2, 1] = x[0] ** 2
    for line in a:
        line[0] = line[0] + x[1]
    a.flat[::5] = x
    return flat + row.sum() + left.sum() * right.sum()


@program
def views_taken_together_with_other_arrays(np, x):
    a, b = np.zeros(3), np.ones(3)
    views = [*np.meshgrid(a, x, copy=False), *np.broadcast_arrays(x[:, None], b)]
    views += np.atleast_2d(a, b)
    a[0] = x[1]
    np.copyto(dst=b, src=x * x)
    return np.concatenate(views)


@program
def complex_parts(np, x):
    z = np.ones(3, complex)
    real = z.real
    z.imag = x
    z *= z
    return real + abs(z)


@program
def outs(np, x):
    a, b, c, d, e, f, g = (np.ones(3) for _ in range(7))
    same = np.multiply(x, x, out=a)
    same += 1
    np.add(b, x, b)
    np.cumsum(x, 0, None, c)
    x.clip(0, 1, out=d)
    np.add.at(e, [0, 0, 2], x)
    np.copyto(f, x, where=X > 0)
    np.outer(x, x).sum(axis=0, out=g)
    square = np.zeros((3, 3))
    np.fill_diagonal(square, x)
    return np.array([a, b, c, d, e, f, g]) @ square + np.eye(3).dot(x)


@program
def an_accumulator_without_axes(np, x):
    total = same = np.zeros(())
    product = also = np.array(x[0])
    for y in x:
        total += y * y
        product *= y
    return same + also


@program
def in_fortran_order(np, x):
    a = np.zeros((2, 3), order="F")
    flat = a.T.reshape(-1)
    a[0] = x + np.ones(3)
    return flat


@program
def integers(np, x):
    whole, order = np.zeros(3, int), np.arange(3)
    for k in range(3):
        whole[k] = x[k] * 10
    order[0] = np.argmax(x)
    return whole * x[order] + np.array([1.0, 2.0, 3.0])[np.argmin(x)] * x


@program
def constants_that_only_numpy_and_scipy_take(np, x):
    grid = np.linspace(0, 1, 6)
    curve = scipy.interpolate.CubicSpline(grid, grid**2)
    return np.polyfit(grid, np.exp(grid), 2) * x + curve(np.full(3, 0.5)) * x


@program
def a_value_is_used_and_then_overwritten(np, x):
    a = np.ones(3)
    first = a * x * x
    a[1] = 7
    second = x * a
    a[2] = x[0]
    return first + second * a


def a_large_array_is_filled_again_after_use(np, x):
    force = np.ones(3000)
    backwards, total = force[::-1], 0
    for k in range(3):
        total = total + (x[k] * force).mean() + np.dot(backwards, np.full(3000, x[k])) / 3000
        force[k] = 900.0
        total = total + np.multiply(force, x[k]).mean()
        backwards += k
    return total * x


@program
def a_branch_writes_to_its_operand(np, x):
    def fill(a):
        a[0] = x[0] * x[1]
        return a

    pad.cond(x[0] > 0, lambda: None, lambda: None)
    return pad.cond(x[0] > 0, fill, lambda a: a, np.ones(2))


@program
def loops(np, x):
    def step(state, y):
        change = np.zeros(2)
        change[0] = state[1] * y
        change[1:] -= np.sin(state[:1])
        return state + change, np.array([y, state[0]])

    def fill(k, out):
        out[k] = x[0] * k
        return out

    last, history = pad.scan(step, np.array([x[0], 1.0]), x)
    return last * history + pad.fori_loop(0, 2, fill, np.zeros(2))


def loss_of(function, np):
    def loss(x):
        y = function(np, x)
        return np.sum(y * numpy.cos(numpy.arange(y.size)).reshape(y.shape))

    return loss


def slopes(function, x):
    loss = loss_of(function, numpy)
    return numpy.array([(loss(x + h) - loss(x - h)) / 2e-6 for h in 1e-6 * numpy.eye(3)])


def by_backward(loss):
    def gradient(x):
        w = pad.Parameter(x)
        loss(w).backward()
        return w.grad

    return gradient


def by_compiled_backward(loss):
    w = pad.Parameter(X)
    step = pad.jit(lambda: loss(w).backward())

    def gradient(x):
        w.data, w.grad = x, None
        step()
        return w.grad

    return gradient


WAYS = {
    "grad": pad.grad,
    "jvp": lambda f: lambda x: [pad.jvp(f, (x,), (v,))[1] for v in numpy.eye(3)],
    "jit": lambda f: pad.jit(pad.grad(f)),
    "vmap": lambda f: lambda x: pad.vmap(pad.grad(f))(numpy.stack([-x, x]))[1],
    "grad of vmap": lambda f: pad.grad(lambda x: pad.vmap(f)(x[None]).sum()),
    "backward": by_backward,
    "compiled backward": by_compiled_backward,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("function", PROGRAMS, ids=lambda f: f.__name__)
def test_gradients_agree_with_differences_of_plain_numpy(function, way):
    gradient = WAYS[way](loss_of(function, pnp))
    for scale in (1.03, 0.93, 1.13, 0.87) if way in ("jit", "compiled backward") else (1.03,):
        expected = slopes(function, X * scale)
        numpy.testing.assert_allclose(gradient(X * scale), expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda f: f.__name__)
def test_values_are_numpys(function):
    expected = function(numpy, X)
    compiled = pad.jit(lambda x: function(pnp, x))
    for found in (function(pnp, X), compiled(X), compiled(X), compiled(X)):
        numpy.testing.assert_allclose(found, expected, atol=1e-14)


@pytest.mark.parametrize("way", ["grad", "jvp"])
def test_a_transform_may_fill_a_large_array_again(way):
    function = a_large_array_is_filled_again_after_use
    found = WAYS[way](loss_of(function, pnp))(X)
    numpy.testing.assert_allclose(found, slopes(function, X), rtol=1e-6)


def test_second_derivatives():
    expected = pad.hessian(lambda x: ((x[0] + 1) * x[1] + 1) * x[2])(X)
    numpy.testing.assert_allclose(pad.hessian(lambda x: recurrence(pnp, x)[3])(X), expected)


@pytest.mark.parametrize("function", [recurrence, from_lists, in_fortran_order, outs, loops])
@pytest.mark.parametrize("transform", [pad.grad, lambda f: f])
def test_such_programs_are_replayed_with_their_loops_traced(function, transform):
    compiled = pad.jit(transform(loss_of(function, pnp)))
    for _ in range(4):
        compiled(X)
    assert "replayed: 2" in compiled.explain() and "in Python" not in compiled.explain()


def test_a_float_that_varies_is_replayed_beside_a_work_array():
    compiled = pad.jit(lambda x, k: x * (k * pnp.ones(3)))
    for k in range(1, 8):
        numpy.testing.assert_allclose(compiled(X, k + 0.5), X * (k + 0.5))
    assert "replayed: 0" not in compiled.explain()


@pytest.fixture
def w():
    return pad.Parameter(X)


def test_a_replay_notices_writes_to_an_array_from_outside(w):
    table = pnp.ones(3)
    compiled = pad.jit(lambda x: (table * x).sum())
    assert [compiled(X) for _ in range(3)] == pytest.approx([X.sum()] * 3)
    assert "replayed: 1" in compiled.explain()
    table[0] = 2
    assert [compiled(X) for _ in range(3)] == pytest.approx([X.sum() + X[0]] * 3)
    table[1] = w[1]
    compiled(X).backward()
    assert w.grad.tolist() == [0, X[1], 0]


def test_a_replay_inside_a_transform_notices_writes_to_a_large_array():
    def loss(k):
        table = pnp.zeros(3000)
        compiled = pad.jit(lambda k: (k * table).mean())
        for _ in range(4):
            compiled(k)
        table * k
        table += 1
        return compiled(k)

    assert pad.grad(loss)(1.0) == pytest.approx(1)


@pytest.mark.parametrize("compile_", [pad.jit, lambda f: f])
def test_a_body_that_writes_to_an_array_from_outside_runs_in_python(compile_):
    def loss(x):
        seen, count = pnp.zeros(3), pnp.zeros(1)

        def body(k, total):
            seen[k] = x[k] * total
            count[0] += 1
            return total + x[k]

        return pad.fori_loop(0, 3, body, 1.0) * count[0] + seen.sum()

    expected = pad.grad(lambda x: 3 * x.sum() + x @ (1 + numpy.cumsum(x) - x))(X)
    numpy.testing.assert_allclose(compile_(pad.grad(loss))(X), expected)


@pytest.mark.parametrize("transform", [pad.grad, lambda f: pad.jit(pad.grad(f))])
def test_an_array_from_before_the_transform_refuses_its_graph(w, transform):
    def loss(x, buffer):
        buffer[:] = x
        return buffer.sum()

    work, plain = pnp.zeros(3), numpy.zeros(3)
    with pytest.raises(TypeError, match="made before the transform"):
        transform(lambda x: loss(x, work))(X)
    with pytest.raises(TypeError, match="make the array where it is filled"):
        transform(lambda x: loss(x, plain))(X)
    assert transform(lambda x: loss(x, pnp.array(work)))(X).tolist() == [1, 1, 1]
    assert not work.any()


@pytest.mark.parametrize(
    "share",
    [
        numpy.asarray,
        lambda a: a.view(),
        lambda a: numpy.asarray(a)[1:],
        pad.Tensor,
        pad.from_dlpack,
        pad.Tensor(X).__array_namespace__().asarray,
    ],
)
def test_an_array_refuses_a_graph_while_a_plain_one_shares_its_memory(w, share):
    a = pnp.zeros(3)
    plain = share(a)
    a[2] = 4
    assert plain[-1] == 4
    with pytest.raises(TypeError, match="shares its memory"):
        a[0] = w[0]
    del plain
    a[0] = w[0]
    assert a.requires_grad


def test_what_would_drop_the_graph_raises(w):
    a = pnp.zeros(3)
    view = a[1:]
    a += w
    for convert in (numpy.asarray, numpy.zeros(2).dot, lambda x: numpy.array([x, x])):
        with pytest.raises(TypeError, match="would drop"):
            convert(view)


def test_numpys_errors_stay(w):
    frozen, whole = pnp.zeros(3), pnp.zeros(3, int)
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        frozen[0] = w[0]
    with pytest.raises(TypeError):
        whole += w
    with pytest.raises(TypeError, match="annot cast"):
        pad.grad(lambda x: pnp.zeros(3, int).__iadd__(x).sum())(X)
    with pytest.raises(ValueError, match="copy=False"):
        pnp.asarray([w[0]], copy=False)


def test_values_without_a_graph_leave_it_an_array(w):
    log = pnp.zeros(3)
    (loss := w @ w).backward()
    log[0] = loss
    with pad.no_grad():
        log[1] = w[0]
        assert type(pnp.array([w[0], w[1]])) is numpy.ndarray
    numpy.add(w.detach()[2:], 1, out=log[2:])
    assert not isinstance(log, pad.Tensor)
    assert log.tolist() == pytest.approx([X @ X, X[0], X[2] + 1])


def test_asarray_is_an_alias_and_array_a_copy(w):
    y = w * 2
    assert pnp.asarray(y) is y and pnp.asarray(X) is X
    pnp.array(y)[0] = 0
    assert y.tolist() == (2 * X).tolist()
    assert pnp.array([w[0], 1], numpy.float32).dtype == numpy.float32


def test_arange_has_gradients_in_its_start_and_step():
    found = pad.grad(lambda a, h: pnp.arange(a, 2.0, h).sum(), (0, 1))(0.25, 0.5)
    assert found == (4, 6)


@pytest.mark.parametrize("compile_", [pad.jit, lambda f: f])
def test_a_users_operation_may_use_work_arrays(w, compile_):
    scratch = pnp.zeros(3)

    class Cube(pad.Operation):
        def forward(self, x):
            scratch[:] = 3 * x**2
            self.save(scratch)
            return x**3 if x[0] < 0.5 else pnp.ones(3) * x**3

        def backward(self, grad, slope):
            return pnp.ones(3) * grad * slope

    step = compile_(lambda: (Cube.apply(w) + Cube.apply(2 * w)).sum().backward())
    for count in range(1, 5):
        step()
        numpy.testing.assert_allclose(w.grad, count * 27 * X**2)


def test_a_setting_of_an_operation_goes_by_its_values(w):
    class Scale(pad.Operation):
        def __init__(self, by):
            self.by = by

        def forward(self, x):
            return x * self.by

    by = pnp.ones(3)
    compiled = pad.jit(lambda x: pad.vmap(lambda y: Scale.apply(y, by=by.copy()))(x[None]))
    for value in (1, 1, 1, 2, 2, 3):
        by[:] = value
        numpy.testing.assert_allclose(compiled(X)[0], value * X)


def test_transforms_return_real_arrays():
    compiled = pad.jit(lambda x: pnp.ones(2))
    results = [pad.grad(lambda x: (x.sum(), pnp.ones(2)), has_aux=True)(X)[1]]
    results += [compiled(X), pad.vmap(lambda x: pnp.ones(2))(X), pad.vjp(compiled, X)[0]]
    assert {type(y) for y in results} == {numpy.ndarray}


def test_data_parallel(w):
    def loss(x):
        out = pnp.zeros((4, 2))
        out[:, 0] = x @ w
        return out.sum()

    pad.data_parallel(loss, [w], shards=2)(pnp.ones((4, 3)))
    assert w.grad.tolist() == [4, 4, 4]
