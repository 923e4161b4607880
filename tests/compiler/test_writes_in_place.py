"""A write costs what it touches, and still means what it does in NumPy."""

import tracemalloc
from functools import partial

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.backends.cpu import plan
from parallel_ad.backends.cpu.instructions.program import Control
from parallel_ad.transforms import fallback

SIDE = 24
U, F = np.random.default_rng(0).random((2, SIDE * SIDE))


@pytest.fixture(autouse=True)
def only_traced(monkeypatch):
    monkeypatch.setattr(fallback, "_in_python", lambda why, *_: pytest.fail(why))


def put(x, index, value):
    x = pad.array(x).copy()
    x[index] = value
    return x


def sweep(u, f):
    return pad.fori_loop(1, 30, lambda i, u: put(u, i, np.tanh(u[i - 1] * u[i + 1] + f[i])), u)


def reads_after_writes(u, f):
    def step(i, u):
        u[i] = u[i - 1] * f[i]
        u[i + 1] += np.sin(u[i])
        np.add.at(u, np.stack([i, i, 7]), u[:3])
        return u

    return pad.fori_loop(1, 30, step, u)


def swap(u, f):
    return pad.fori_loop(1, 30, lambda i, u: put(put(u, i, u[2 * i] * f[i]), 2 * i, u[i]), u)


def cell(f, i, j, t):
    t[i, j] = np.tanh(t[i - 1, j] * t[i, j - 1] + f.reshape(t.shape)[i, j])
    return t


def nested(u, f):
    table = u.reshape(SIDE, SIDE)
    return pad.fori_loop(1, 5, lambda i, t: pad.fori_loop(1, 6, partial(cell, f, i), t), table)


def triangular(u, f):
    table = u.reshape(SIDE, SIDE)
    return pad.fori_loop(1, 7, lambda i, t: pad.fori_loop(1, i, partial(cell, f, i), t), table)


def branching(u, f):
    def change(i, u):
        u[i] = u[i - 1] * f[i]
        u[i - 1] = np.sin(u[i])
        return u

    return pad.fori_loop(
        1, 30, lambda i, u: pad.cond(u[i] > 0.5, partial(change, i), lambda u: u, u), u
    )


def rejected_moves(u, f):
    def step(i, u):
        proposal = put(u, i, u[i - 1] * f[i])
        return np.where(proposal[i] > 0.2, proposal, u)

    return pad.fori_loop(1, 30, step, u)


def windows(u, f):
    def step(i, t):
        t[i : i + 3, 2 * i + 1 : 2 * i + 3] *= t[i + 1 : i + 4, :2] + f[i : i + 2]
        return t

    return pad.fori_loop(0, 9, step, u.reshape(SIDE, SIDE))


def three_axes(u, f):
    def step(i, t):
        t[i, :, i % 3] = t[i - 1, :, 2] * t[i, 1, i % 2] * f[i]
        return t

    return pad.fori_loop(1, 9, step, u.reshape(-1, 4, 3))


def unknown_length(u, f):
    def step(state):
        i, u = state
        u[i] = np.tanh(u[i - 1] + f[i])
        return i + 1, u

    return pad.while_loop(lambda s: s[0] < 50 + 100 * s[1][0], step, (1, u))[1]


def rows(u, f):
    a = u.reshape(SIDE, SIDE).copy()
    for i in range(1, SIDE):
        a[i] = np.tanh(a[i - 1] * f[i : i + SIDE])
    return a


def through_views(u, f):
    def step(i, t):
        row = t[i]
        row[i + 1] = np.sin(t[i - 1][::-1][2] * t.T[i, 3])
        t[:, 2][i] += t[i][i : i + 2].sum() * f[i]
        np.put(t, 2 * i, t[1:][3, 4])
        return t

    return pad.fori_loop(1, 22, step, u.reshape(SIDE // 2, -1).repeat(2, 0))


def complex_sweep(u, f):
    return sweep(u * (1 + 0.1j), f).real


def three_ways(u, f):
    def step(i, u):
        reads = pad.cond(u[i] > 0.4, lambda: u[i + 1], lambda: f[i] * u[i - 1])
        branches = [lambda: u, lambda: put(u, i, reads), lambda: put(u, i + 1, reads * u[i])]
        return pad.switch((3 * u[i]).astype(int), branches)

    return pad.fori_loop(1, 30, step, u)


def batch_of(program):
    return lambda u, f: pad.vmap(program, (0, None))(np.stack([u, 1 - u]), f)


PROGRAMS = {
    f.__name__: f
    for f in (
        sweep,
        reads_after_writes,
        swap,
        nested,
        triangular,
        branching,
        rejected_moves,
        windows,
        three_axes,
        rows,
        through_views,
        complex_sweep,
    )
} | {"batch of branches": batch_of(branching), "batch of switches": batch_of(three_ways)}


def whole_passes(program, nbytes):
    """How often a program goes over all of a large array, if each loop takes all its steps."""
    count = 0
    for step in program:
        if isinstance(control := step.routine, Control):
            inner = sum(whole_passes(body.program, nbytes) for body in control.bodies)
            count += inner * (1 if control.branches else control.expected_steps)
        elif not step.routine.__name__.endswith("_rows"):
            count += step.outputs[0].nbytes >= nbytes
    return count


def checked_passes(function, monkeypatch):
    programs = []
    with monkeypatch.context() as patch:
        patch.setattr(plan, "generate_kernels", lambda x, *_: programs.append(x) or x)
        np.testing.assert_allclose(pad.jit(function)(U, F), function(U, F), atol=1e-12)
    return max(whole_passes(program, U.nbytes) for program in programs)


def loss_of(program):
    return lambda u, f: np.sin(program(pad.array(u), pad.array(f))).sum()


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_step_goes_over_the_whole_array(name, monkeypatch):
    loss = loss_of(PROGRAMS[name])
    for function in pad.grad(loss, (0, 1)), lambda u, f: pad.jvp(loss, (u, f), (f, u)):
        assert checked_passes(function, monkeypatch) < 23


def test_a_loop_of_unknown_length_is_reversed_in_blocks():
    gradient, (u, f) = pad.grad(loss_of(unknown_length), (0, 1)), np.tile([U, F], 4)
    np.testing.assert_allclose((compiled := pad.jit(gradient))(u, f), gradient(u, f), atol=1e-12)
    assert "Scan(" in compiled.graph(u, f)


def test_members_of_a_batch_stop_writing_when_they_end(monkeypatch):
    loss = loss_of(batch_of(unknown_length))
    assert checked_passes(lambda u, f: pad.jvp(loss, (u, f), (f, u)), monkeypatch) < 23


def shifted(i, u):
    u[1:] = u[:-1]
    u[0] = u[2] * i
    return u


def old_version_is_needed(i, u):
    return u + put(u, i, 0.0)


def two_versions(i, u):
    return put(u, i, 2.0) * put(u, i + 1, 3.0)


def view_of_the_old_version(i, u):
    old = u[:4]
    u = put(u, slice(2, 5), i)
    return put(u, slice(9, 13), old)


def product_before_and_after(i, u):
    square, total = u.reshape(SIDE, SIDE), 0
    for k in range(4):
        total = total + square @ F[k : k + SIDE]
        square[k] = total / 50
    return u


def elementwise_before_and_after(i, u):
    before = np.sin(u[:37])
    u[:37] = before * u[:37] + 1
    u[37:74] = before + np.sin(u[:37])
    return u


@pytest.mark.parametrize(
    "body",
    [
        shifted,
        old_version_is_needed,
        two_versions,
        view_of_the_old_version,
        product_before_and_after,
        elementwise_before_and_after,
    ],
)
def test_old_versions_stay_what_they_were(body, monkeypatch):
    monkeypatch.setattr("parallel_ad.backends.cpu.codegen.fusion.REPAYING_CALLS", 1e30)

    def twice(u):
        start = pad.array(u) * 2
        return pad.fori_loop(0, 3, body, start) + pad.fori_loop(1, 3, body, start) + body(1, start)

    np.testing.assert_allclose(pad.jit(twice)(U), twice(U).data, 1e-12)


def filled(f):
    a = np.zeros_like(f)
    a[0] = f[0]
    for i in range(1, len(f)):
        before = a[i - 1]
        a[i] = np.sin(before * f[i])
        a[i] *= before
    return a


def test_an_eager_write_and_its_gradient_reuse_the_array(monkeypatch):
    f = np.random.default_rng(1).random((40, 2500))
    gradient = pad.grad(lambda f: (filled(f) ** 2).sum())
    tracemalloc.start()
    found, (_, peak) = gradient(f), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 15 * f.nbytes
    a = pad.Tensor(np.zeros(f.shape))
    place, row = a._data.ctypes.data, a[3]
    a[3] = 1
    assert (a._data.ctypes.data, row[0].item()) == (place, 1)
    for module in "core.views", "ops.indexing":
        monkeypatch.setattr(f"parallel_ad.{module}.REUSED_BYTES", np.inf)
    np.testing.assert_allclose(found, gradient(f), 1e-12)


@pytest.mark.parametrize(
    "hold", [lambda a: a.data, pad.Tensor.detach, lambda a: a[:9].detach(), lambda a: a[:9].data]
)
def test_an_eager_write_leaves_what_others_hold(hold):
    a = pad.Tensor(np.zeros(5000))
    held = hold(a)
    a[0] = 1
    assert (float(held[0]), a[0].item()) == (0, 1)


X = np.arange(7 * 8 * 6.0).reshape(7, 8, 6)
SLICES = [
    "i : i + 3",
    "i - 6 : i - 4",
    "i + 4 : i : -2, None, 1",
    "2 * i : 2 * (i + 1), 1:, i % 2 : i % 2 + 2",
    "..., i : i + 2",
    "i, i : i + 2, [0, 3, 1]",
    ":, [[1], [2]], i : i + 2",
    "i : i + 2, [1, 2, 5], ::2",
    "i : i + 2, None, i + 1 : i + 3, 0",
    "i : i, 2",
]


@pytest.mark.parametrize("index", SLICES)
def test_slices_with_traced_ends(index):
    pick = eval(f"lambda i: np.s_[{index}]")

    def use(i, x):
        x = pad.array(x)
        part = x[pick(i)].copy()
        x[pick(i)] = -2 * part
        return part, x

    expected = [np.stack(ys).data for ys in zip(*[use(i, X) for i in range(3)], strict=True)]
    compiled = pad.jit(use)
    followed = [
        np.stack(ys) for ys in zip(*[compiled(np.array(i), X) for i in range(3)], strict=True)
    ]
    for found in pad.vmap(use, (0, None))(np.arange(3), X), followed:
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_array_equal(ours, theirs)
    assert "replayed: 1" in compiled.explain()


def test_a_traced_slice_is_a_view():
    def step(i, x):
        window = x[i : i + 2]
        window[1] += window[0]
        return x

    assert pad.jit(lambda x: pad.fori_loop(0, 3, step, x))(np.ones(4)).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "pick", [lambda i: slice(i, i + 3), lambda i: slice(i - 2, i), lambda i: slice(i, 2 * i)]
)
def test_a_slice_that_changes_its_length_runs_as_in_numpy(pick, monkeypatch):
    monkeypatch.undo()

    def total(x):
        return pad.fori_loop(0, 5, lambda i, total: total + x[pick(i)].sum(), 0.0)

    assert pad.jit(total)(U[:5]) == pytest.approx(total(U[:5]))
    one = pad.jit(lambda x, i: x[pick(i)].sum())
    for i in 2, 2, 2, 1, 4:
        assert one(pad.Parameter(U[:5]), np.array(i)).item() == pytest.approx(U[:5][pick(i)].sum())


def test_a_traced_shift_and_a_count_into_fixed_bins_stay_in_the_loop():
    def loss(u):
        def step(i, t):
            bins = (4 * abs(np.sin(t[0]))).astype(int)
            counts = np.bincount(bins, t[1], minlength=4) + np.bincount(bins, minlength=4)
            return np.roll(t, (i - 2, 1), (1, 0)) * np.cos(counts).sum()

        return pad.fori_loop(0, 9, step, u[:10].reshape(2, 5))[0].prod()

    np.testing.assert_allclose(pad.jit(pad.grad(loss))(U), pad.grad(loss)(U))


def test_a_count_that_needs_more_bins_runs_as_in_numpy(monkeypatch):
    def total(x):
        return pad.fori_loop(0, 4, lambda i, y: y + np.bincount(x + i, minlength=3).mean(), 0.0)

    monkeypatch.undo()
    assert pad.jit(total)(np.arange(2)) == total(np.arange(2))
