"""The suite of simulations, which write into arrays, draw numbers, or have rules of their own.

Workloads and libraries are as in programs.py. ``lib.put(x, index, value)`` is `x` with one write.
"""

import ctypes
import inspect
from functools import partial

import numpy as np
import programs

CONTENDERS = programs.CONTENDERS


def roughly(statistic):
    """Each library draws other numbers. compare.py lets a float16 result differ by a quarter."""
    return statistic.astype(np.float16)


def gradient_of(lib, loss):
    return lambda *args: {"gradient": lib.grad(loss)(*args)}


def custom_rule(steps=5000):
    """A rule that clips the gradient, in each step of a scan."""

    def build(lib):
        clipped = lib.custom_vjp(lambda x: x)
        clipped.defvjp(lambda x: (x, None), lambda _, grad: (lib.np.clip(grad, -1, 1),))

        def step(x, _):
            return lib.np.sin(clipped(x)), None

        return gradient_of(lib, lambda x: lib.scan(step, x, None, length=steps)[0])

    return build, (np.array(1.0),)


def sweep(n=20_000, gradient=False):
    """A Gauss-Seidel sweep, which writes one element in each step."""

    def build(lib):
        def relaxed(u, f):
            def relax(i, u):
                return lib.put(u, i, (u[i - 1] + u[i + 1] + f[i]) / 2)

            return lib.fori_loop(1, n - 1, relax, u)

        if gradient:
            return gradient_of(lib, lambda u, f: lib.np.sum(relaxed(u, f) ** 2))
        return lambda u, f: {"u": relaxed(u, f)}

    return build, tuple(np.random.default_rng(12).random((2, n)))


def warping(n=100):
    """Soft dynamic time warping: two nested loops fill a table."""
    empty = np.full((n + 1, n + 1), 1e9)
    empty[0, 0] = 0

    def build(lib):
        add = lib.np.logaddexp

        def run(a, b):
            def cell(i, j, table):
                best = -add(add(-table[i, j], -table[i + 1, j]), -table[i, j + 1])
                return lib.put(table, (i + 1, j + 1), best + (a[i] - b[j]) ** 2)

            def row(i, table):
                return lib.fori_loop(0, n, partial(cell, i), table)

            return {"table": lib.fori_loop(0, n, row, empty)}

        return run

    return build, tuple(np.random.default_rng(13).random((2, n)))


def descend(lib, f, slope, x):
    """Gradient descent. Its rate doubles after ten good steps, and halves after a bad one."""
    xp = lib.np

    def is_moving(state):
        _, _, g, rate, _ = state
        return (xp.linalg.norm(g) > 1e-5) & (xp.linalg.norm(rate * g) > 1e-5)

    def step(state):
        x, value, g, rate, good = state
        lower = f(y := x - rate * g)

        def accept():
            return y, lower, slope(y), xp.where(good == 9, 2 * rate, rate), (good + 1) % 10

        return lib.cond(lower < value, accept, lambda: (x, value, g, rate / 2, 0 * good))

    return lib.while_loop(is_moving, step, (x, f(x), slope(x), np.float64(1e-5), np.int64(0)))[0]


def particle():
    """Aims a charged particle, as in GradBench: forward mode over a while_loop with a gradient."""

    def build(lib):
        xp = lib.np

        def miss(w):
            charges = xp.stack([xp.concatenate([np.array([10.0]), 10 - w]), np.array([10.0, 0])])
            force = lib.grad(lambda x: xp.sum(1 / xp.sqrt(xp.sum((x - charges) ** 2, axis=1))))

            def step(state):
                x, v = state
                return x + 0.1 * v, v - 0.1 * force(x)

            start = np.array([0, 8.0]), np.array([0.75, 0])
            x, v = lib.while_loop(lambda s: s[0][1] + 0.1 * s[1][1] > 0, step, start)
            return (x[0] - x[1] / v[1] * v[0]) ** 2

        return lambda w: {"w": descend(lib, miss, lib.jacfwd(miss), w)}

    return build, (np.zeros(1),)


def paths(count=2000, steps=100):
    """The gradient of an option's price under stochastic volatility: draws in vmap of scan."""

    def build(lib):
        xp, random = lib.np, lib.random

        def payoff(p, key):
            def step(state, k):
                (log, variance), z = state, random.normal(random.fold_in(key, k), (2,))
                root = xp.sqrt(xp.abs(variance) / steps)
                drift = p[0] * (p[1] - variance) / steps
                moved = variance + drift + p[2] * root * z[1]
                return (log - variance / 2 / steps + root * z[0], moved), None

            (log, _), _ = lib.scan(step, (np.zeros(()), p[1]), np.arange(steps))
            return xp.maximum(xp.exp(log) - 1, 0)

        def price(p):
            return xp.mean(lib.vmap(partial(payoff, p))(random.split(random.key(0), count)))

        return lambda p: {"gradient": roughly(lib.grad(price)(p))}

    return build, (np.array([2.0, 0.04, 0.1]),)


def langevin(steps=100_000):
    """One chain in a double well, with a small draw in each step."""

    def build(lib):
        random = lib.random

        def step(x, k):
            kick = random.normal(random.fold_in(random.key(0), k), (2,))
            return x - 0.01 * (x**3 - x) + 0.1 * kick, x @ x

        return lambda x: {"spread": roughly(lib.scan(step, x, np.arange(steps))[1].mean())}

    return build, (np.zeros(2),)


def gillespie(end=50.0):
    """About 10,000 births and deaths, with a draw in each step of a while_loop."""

    def build(lib):
        xp, random = lib.np, lib.random

        def event(state):
            k, time, count = state
            u, rate = random.uniform(random.fold_in(random.key(0), k), (2,)), 100 + count
            change = xp.where(u[1] * rate < 100, 1.0, -1.0)
            return k + 1, time - xp.log(u[0]) / rate, count + change

        def run(count):
            events, _, _ = lib.while_loop(lambda state: state[1] < end, event, (0, 0.0, count))
            return {"events": roughly(xp.sum(events / end))}

        return run

    return build, (np.array(100.0),)


def qubit(steps=2000):
    """Shapes a pulse that flips a qubit: complex 2 by 2 products in a scan."""
    sx, sz = np.array([[0, 1], [1, 0j]]), np.array([[1, 0], [0j, -1]])

    def build(lib):
        xp = lib.np

        def step(u, a):
            r = xp.sqrt(1 + a * a)
            turn = xp.cos(0.01 * r) * np.eye(2) - 1j * xp.sin(0.01 * r) / r * (sz + a * sx)
            return turn @ u, None

        def fidelity(pulse):
            return xp.abs(xp.trace(sx @ lib.scan(step, np.eye(2) + 0j, pulse)[0])) ** 2

        return gradient_of(lib, fidelity)

    return build, (np.sin(np.arange(steps) / 50),)


def stiffness(elements=5000):
    """The stiffness matrices of a neo-Hookean solid: vmap of a 12 by 12 Hessian."""
    rng = np.random.default_rng(25)

    def build(lib):
        xp = lib.np

        def energy(x, shape):
            strain = x.reshape(4, 3).T @ shape + np.eye(3)
            swell = xp.log(xp.linalg.det(strain))
            return xp.sum(strain * strain) / 2 - swell + swell * swell

        return lambda *args: {"stiffness": lib.vmap(lib.hessian(energy))(*args)}

    return build, (rng.standard_normal((elements, 12)) / 30, rng.standard_normal((elements, 4, 3)))


def compartments(doses=200):
    """A drug's way through the body: a 4 by 4 matrix exponential in each step of a scan."""
    rng = np.random.default_rng(17)

    def build(lib):
        def loss(rates, gaps):
            def step(y, gap):
                flows = rates - lib.np.diag(rates.sum(0) + 0.1)
                return lib.expm(flows * gap) @ y + np.eye(4)[0], y[1]

            return lib.np.sum(lib.scan(step, np.zeros(4), gaps)[1] ** 2)

        return gradient_of(lib, loss)

    return build, (rng.random((4, 4)), rng.random(doses))


def tangent(n=1000, steps=5000):
    """A tangent of the Lorenz 96 model: jvp of a long scan."""

    def build(lib):
        roll = lib.np.roll

        def step(x, _):
            return x + 0.001 * ((roll(x, -1) - roll(x, 2)) * roll(x, 1) - x + 8), None

        def run(x):
            return lib.scan(step, x, None, length=steps)[0]

        return lambda x, v: {"tangent": lib.jvp(run, (x,), (v,))[1]}

    return build, tuple(np.random.default_rng(15).random((2, n)))


def dynamics(side=12, steps=20):
    """Lennard-Jones atoms with a list of neighbours, and forces from grad."""
    from scipy.spatial import KDTree  # Here, since the other workloads' memory is measured.

    box, jitter = 1.1 * side, np.random.default_rng(11).standard_normal((side**3, 3))
    start = 1.1 * np.indices((side,) * 3).reshape(3, -1).T + 0.03 * jitter
    neighbours = KDTree(start % box, boxsize=box).query_pairs(2.8, output_type="ndarray")

    def build(lib):
        xp = lib.np

        def run(x, pairs):
            def energy(x):
                d = x[pairs[0]] - x[pairs[1]]
                square = xp.sum((d - box * xp.round(d / box)) ** 2, axis=-1)
                return xp.sum(xp.where(square < 6.25, 4 * (square**-6 - square**-3), 0))

            def step(state, _):
                v = state[1] - 0.002 * lib.grad(energy)(state[0])
                return (state[0] + 0.002 * v, v), None

            return {"x": lib.scan(step, (x, 0 * x), None, length=steps)[0][0]}

        return run

    return build, (start, np.ascontiguousarray(neighbours.T))


WORKLOADS = {
    f.__name__: f
    for f in (
        *(custom_rule, sweep, warping, particle, paths, langevin),
        *(gillespie, qubit, stiffness, compartments, tangent, dynamics),
    )
}


def plain_c(workload, threads):
    """None unless limits.c has the workload."""
    build, args = workload
    if (name := build.__qualname__.partition(".")[0]) not in ("sweep", "langevin"):
        return None
    function = programs.c_function(name)
    if name == "langevin":
        function.restype, steps = ctypes.c_double, inspect.getclosurevars(build).nonlocals["steps"]
        return lambda: (None, {"spread": np.float16(function(ctypes.c_long(steps)))})

    def step():
        u = args[0].copy()
        function(u.ctypes, args[1].ctypes, ctypes.c_long(len(u)))
        return None, {"u": u}

    return step


LIBRARIES = programs.LIBRARIES | {"c": plain_c}
