"""The suite of loops whose steps take tens of microseconds, so that workers must share each step.

Workloads and libraries are as in programs.py.
"""

import numpy as np
import programs
from programs import gradients_of

CONTENDERS = ["jit:2", "jit:1", "jax:2", "jax:1"]
LIBRARIES = {name: programs.LIBRARIES[name] for name in ("jit", "eager", "jax")}


def sinkhorn(points=200, steps=50):
    """Optimal transport, by log-sum-exp along rows and columns in turn."""
    x, y = np.random.default_rng(0).standard_normal((2, points, 2))

    def build(lib):
        def loss(p, y):
            cost = 2 * ((p["x"][:, None] - y) ** 2).sum(-1)

            def step(duals, _):
                f = -lib.logsumexp(duals[1] - cost, axis=1)
                return (f, -lib.logsumexp(f[:, None] - cost, axis=0)), None

            f, g = lib.scan(step, (np.zeros(points), np.zeros(points)), None, length=steps)[0]
            return f.sum() + g.sum()

        return gradients_of(lib, loss)

    return build, ({"x": x}, y)


def power(size=400, steps=200):
    """The gradient of a leading eigenvector, through products of a matrix and a vector."""
    rng = np.random.default_rng(1)

    def build(lib):
        def loss(p, start):
            def step(v, _):
                w = p["matrix"] @ v
                return w / lib.np.sqrt(lib.np.sum(w * w)), None

            return (lib.scan(step, start, None, length=steps)[0] * start).sum()

        return gradients_of(lib, loss)

    return build, ({"matrix": rng.random((size, size))}, rng.random(size))


def _pair_energy(xp, x):
    gaps = x[:, None] - x
    squares = (gaps * gaps).sum(-1) + np.eye(len(x)) + 0.5
    return xp.sum(1 / squares**6 - 1 / squares**3)


def molecules(atoms=96, steps=100):
    """Forces between all pairs, as the gradient of their energy."""
    rng = np.random.default_rng(2)

    def build(lib):
        def step(state, _):
            v = state[1] - 0.001 * lib.grad(lambda x: _pair_energy(lib.np, x))(state[0])
            return (state[0] + 0.001 * v, v), None

        return lambda *start: {"places": lib.scan(step, start, None, length=steps)[0][0]}

    return build, (3 * rng.standard_normal((atoms, 3)), rng.standard_normal((atoms, 3)))


def newton(rows=400, features=40, steps=20):
    """Logistic regression, with a dense Hessian at each step."""
    rng = np.random.default_rng(3)
    x, y = rng.standard_normal((rows, features)), rng.random(rows) < 0.5

    def build(lib):
        def loss(w):
            logits = x @ w
            return lib.np.sum(lib.np.logaddexp(0.0, logits) - y * logits) + w @ w

        def step(w, _):
            return w - lib.np.linalg.solve(lib.hessian(loss)(w), lib.grad(loss)(w)), None

        return lambda start: {"weights": lib.scan(step, start, None, length=steps)[0]}

    return build, (np.zeros(features),)


WORKLOADS = {f.__name__: f for f in (sinkhorn, power, molecules, newton)}
