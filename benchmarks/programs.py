"""The suite of programs with loops, batches of derivatives and long elementwise chains.

A workload is ``(build, args)``. ``build(lib)`` gives a function of ``args`` that returns a dict
of arrays. ``lib`` is parallel_ad or JAX under common names, so both run the same text.
"""

import ctypes
import itertools
import math
import platform
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

CONTENDERS = ["jit:2", "jit:1", "jax:2", "jax:1", "c:1"]
SHARED = [
    "grad",
    "value_and_grad",
    "jacobian",
    "jacfwd",
    "hessian",
    "jvp",
    "vmap",
    "custom_vjp",
    "random",
]
CONTROL = ["scan", "while_loop", "fori_loop", "cond"]


def gradients_of(lib, loss):
    return lambda params, *data: lib.grad(loss)(params, *data)


def long_ode(steps=10_000):
    """Fits a predator-prey model: RK4 on two numbers, for many steps."""
    rng = np.random.default_rng(0)
    args = (
        {"rates": np.array([1.1, 0.4, 0.1, 0.4]), "start": np.array([6.0, 3.0])},
        3 + rng.random((steps, 2)),
    )

    def build(lib):
        xp, h = lib.np, 0.002

        def loss(p, observed):
            a, b, c, d = (p["rates"][k] for k in range(4))

            def slope(y):
                return xp.stack([a * y[0] - b * y[0] * y[1], c * y[0] * y[1] - d * y[1]])

            def step(y, _):
                k1 = slope(y)
                k2 = slope(y + h / 2 * k1)
                k3 = slope(y + h / 2 * k2)
                y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + slope(y + h * k3))
                return y, y

            return xp.mean((lib.scan(step, p["start"], None, length=steps)[1] - observed) ** 2)

        return gradients_of(lib, loss)

    return build, args


def kalman(steps=2000, states=6, sensors=3):
    """The likelihood of a linear state-space model: small products and solves in a loop."""
    rng = np.random.default_rng(1)
    params = {
        "a": 0.8 * np.linalg.qr(rng.standard_normal((states, states)))[0],
        "c": rng.standard_normal((sensors, states)),
        "log_q": np.zeros(states),
        "log_r": np.zeros(sensors),
    }

    def build(lib):
        xp = lib.np

        def loss(p, readings):
            a, c, q, r = p["a"], p["c"], xp.diag(xp.exp(p["log_q"])), xp.diag(xp.exp(p["log_r"]))

            def step(state, y):
                mean, cov = a @ state[0], a @ state[1] @ a.T + q
                s, error = c @ cov @ c.T + r, y - c @ mean
                gain = xp.linalg.solve(s, c @ cov).T
                surprise = error @ xp.linalg.solve(s, error) + xp.linalg.slogdet(s)[1]
                return (mean + gain @ error, cov - gain @ c @ cov), surprise

            return lib.scan(step, (np.zeros(states), np.eye(states)), readings)[1].mean()

        return gradients_of(lib, loss)

    return build, (params, rng.standard_normal((steps, sensors)))


def hmc(chains=8, leaps=32, groups=40, rows=1000, features=10):
    """One Hamiltonian proposal per chain for a multilevel logistic model: vmap of scan of grad."""
    rng = np.random.default_rng(2)
    x, group, y = (
        rng.standard_normal((rows, features)),
        rng.integers(groups, size=rows),
        rng.random(rows) < 0.4,
    )
    size = features + groups + 1

    def build(lib):
        xp = lib.np

        def energy(q):
            beta, offsets, log_scale = q[:features], q[features:-1], q[-1]
            logits = x @ beta + (offsets * xp.exp(log_scale))[group]
            return xp.sum(xp.logaddexp(0.0, logits) - y * logits) + xp.sum(q * q) / 2

        def propose(q, momentum):
            def leap(state, _):
                q = state[0] + 0.005 * state[1]
                momentum = state[1] - 0.01 * lib.grad(energy)(q)
                return (q + 0.005 * momentum, momentum), None

            q, momentum = lib.scan(leap, (q, momentum), None, length=leaps)[0]
            return {"position": q, "momentum": momentum}

        return lib.vmap(propose)

    return build, (0.1 * rng.standard_normal((chains, size)), rng.standard_normal((chains, size)))


def wave(side=192, steps=200):
    """Waveform inversion: the gradient of a seismogram's misfit by the speed at each grid point."""
    rng = np.random.default_rng(3)
    source = np.zeros((side, side), np.float32)
    source[side // 3, side // 2] = 1
    params = {"speed": (0.4 + 0.1 * rng.random((side, side))).astype(np.float32)}
    pulse = np.sin(np.arange(steps, dtype=np.float32) / 4)

    def build(lib):
        xp = lib.np

        def loss(p, pulse):
            def step(state, push):
                before, now = state
                u = xp.pad(now, 1)
                bend = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * now
                after = 2 * now - before + p["speed"] ** 2 * bend + push * source
                return (now, after), after[side // 2]

            # A little noise keeps denormal numbers, whose cost varies by library, off the grid.
            return xp.sum(lib.scan(step, (1e-3 * p["speed"], 1e-3 * p["speed"]), pulse)[1] ** 2)

        return gradients_of(lib, loss)

    return build, (params, pulse)


def per_sample(rows=128, sizes=(196, 128, 64, 10)):
    """Differentially private training: each sample's gradient is clipped before the sum."""
    rng = np.random.default_rng(4)
    params = {
        f"w{k}": (rng.standard_normal(shape) / math.sqrt(shape[0])).astype(np.float32)
        for k, shape in enumerate(itertools.pairwise(sizes))
    }
    labels = np.eye(sizes[-1], dtype=np.float32)[rng.integers(sizes[-1], size=rows)]

    def build(lib):
        xp = lib.np

        def loss(p, x, label):
            for k in range(len(p) - 1):
                x = xp.tanh(x @ p[f"w{k}"])
            logits = x @ p[f"w{len(p) - 1}"]
            return lib.logsumexp(logits) - logits @ label

        def clipped(p, x, label):
            grads = lib.grad(loss)(p, x, label)
            norm = xp.sqrt(sum(xp.sum(g * g) for g in grads.values()))
            return {name: g / xp.maximum(norm, 1) for name, g in grads.items()}

        return lambda *args: {
            name: g.sum(0) for name, g in lib.vmap(clipped, (None, 0, 0))(*args).items()
        }

    return build, (params, rng.standard_normal((rows, sizes[0]), np.float32), labels)


def cameras(views=30_000):
    """Bundle adjustment: one small Jacobian for each observation of a point by a camera."""
    rng = np.random.default_rng(5)
    camera = np.hstack(
        [
            rng.standard_normal((views, 6)) / 3,
            1 + rng.random((views, 1)),
            rng.random((views, 2)) / 50,
        ]
    )

    def build(lib):
        xp = lib.np

        def project(camera, point):
            angle = xp.sqrt(xp.sum(camera[:3] ** 2))
            axis, p = camera[:3] / angle, point - camera[3:6]
            p = (
                p * xp.cos(angle)
                + xp.cross(axis, p) * xp.sin(angle)
                + axis * (axis @ p) * (1 - xp.cos(angle))
            )
            flat = p[:2] / (p[2] + 12)
            radius = xp.sum(flat * flat)
            return camera[6] * flat * (1 + camera[7] * radius + camera[8] * radius * radius)

        return lambda *args: dict(
            zip(("camera", "point"), lib.vmap(lib.jacobian(project, (0, 1)))(*args), strict=True)
        )

    return build, (camera, rng.standard_normal((views, 3)))


def pinn(points=512, width=48):
    """A physics-informed network: the gradient of a loss on its Laplacian."""
    rng = np.random.default_rng(6)
    shapes = {"w0": (2, width), "w1": (width, width), "w2": (width, width), "out": (width,)}
    params = {
        k: (rng.standard_normal(s) / math.sqrt(s[0])).astype(np.float32) for k, s in shapes.items()
    }

    def build(lib):
        xp = lib.np

        def loss(p, places):
            def field(x):
                return xp.tanh(xp.tanh(xp.tanh(x @ p["w0"]) @ p["w1"]) @ p["w2"]) @ p["out"]

            laplacian = lib.vmap(lambda x: xp.trace(lib.hessian(field)(x)))(places)
            return xp.mean((laplacian - xp.sin(places).sum(1)) ** 2)

        return gradients_of(lib, loss)

    return build, (params, rng.random((points, 2), np.float32))


def greeks(paths=1_000_000):
    """The sensitivities of an option's price by Monte Carlo: one long elementwise chain."""
    params = {
        name: np.array(value)
        for name, value in {"spot": 100.0, "rate": 0.03, "vol": 0.2, "years": 1.5}.items()
    }

    def build(lib):
        xp = lib.np

        def price(p, noise):
            drift = (p["rate"] - p["vol"] ** 2 / 2) * p["years"]
            end = p["spot"] * xp.exp(drift + p["vol"] * xp.sqrt(p["years"]) * noise)
            payoff = xp.maximum(end - 105, 0) * (1 + xp.tanh((160 - end) / 4)) / 2
            return xp.exp(-p["rate"] * p["years"]) * xp.mean(payoff)

        return gradients_of(lib, price)

    return build, (params, np.random.default_rng(7).standard_normal(paths))


def mixture(points=10_000, dimensions=16, components=25):
    """The log-likelihood of a Gaussian mixture with full covariances."""
    rng = np.random.default_rng(8)
    params = {
        "weights": rng.standard_normal(components),
        "means": rng.standard_normal((components, dimensions)),
        "log_scales": rng.standard_normal((components, dimensions)) / 5,
        "lower": rng.standard_normal((components, dimensions, dimensions)) / 10,
    }

    def build(lib):
        xp = lib.np

        def loss(p, x):
            roots = xp.tril(p["lower"], -1) + xp.exp(p["log_scales"])[:, :, None] * np.eye(
                dimensions
            )
            white = xp.einsum("kij,nkj->nki", roots, x[:, None] - p["means"])
            scores = p["weights"] + p["log_scales"].sum(1) - xp.sum(white * white, axis=-1) / 2
            return lib.logsumexp(p["weights"]) - xp.mean(lib.logsumexp(scores, axis=1))

        return gradients_of(lib, loss)

    return build, (params, rng.standard_normal((points, dimensions)))


WORKLOADS = {
    f.__name__: f for f in (long_ode, kalman, hmc, wave, per_sample, cameras, pinn, greeks, mixture)
}


def parallel_ad(workload, threads, compiled):
    import parallel_ad as pad

    def put(x, index, value):
        x = pad.array(x).copy()
        x[index] = value
        return x

    names = {name: getattr(pad, name) for name in SHARED + CONTROL}
    names |= {"np": np, "logsumexp": pad.special.logsumexp, "expm": pad.linalg.expm, "put": put}
    build, args = workload
    function = build(SimpleNamespace(**names))
    pad.set_workers(threads)
    function = pad.jit(function) if compiled else function
    return lambda: (None, function(*args))


def jax_jit(workload, threads):
    """XLA takes its threads from CPU affinity."""
    import jax

    jax.config.update("jax_enable_x64", True)
    names = {name: getattr(jax.lax if name in CONTROL else jax, name) for name in SHARED + CONTROL}
    names |= {"np": jax.numpy, "logsumexp": jax.nn.logsumexp, "expm": jax.scipy.linalg.expm}
    names["put"] = lambda x, index, value: jax.numpy.asarray(x).at[index].set(value)
    build, args = workload
    function = jax.jit(build(SimpleNamespace(**names)))
    args = jax.device_put(args)
    return lambda: (None, jax.block_until_ready(function(*args)))


def c_function(name):
    """From limits.c. -ffast-math lets GCC use glibc's vector functions."""
    with tempfile.TemporaryDirectory() as folder:
        source, flags = Path(__file__).with_name("limits.c"), "-O3 -march=native -ffast-math -fPIC"
        flags += " -mprefer-vector-width=512" * (platform.machine() == "x86_64")
        subprocess.run(
            ["cc", *flags.split(), "-shared", source, "-lm", "-o", f"{folder}/c"], check=True
        )
        return ctypes.CDLL(f"{folder}/c")[name]


def plain_c(workload, threads):
    """None unless limits.c has the workload."""
    build, (params, *data) = workload
    if (name := build.__qualname__.partition(".")[0]) not in ("long_ode", "greeks"):
        return None
    function = c_function(name)
    function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long, ctypes.c_void_p]
    flat, ends = np.hstack(list(params.values())), np.cumsum([x.size for x in params.values()])

    def step():
        grad = np.zeros_like(flat)
        function(flat.ctypes.data, data[0].ctypes.data, len(data[0]), grad.ctypes.data)
        return None, dict(zip(params, np.split(grad, ends[:-1]), strict=True))

    return step


LIBRARIES = {
    "jit": partial(parallel_ad, compiled=True),
    "eager": partial(parallel_ad, compiled=False),
    "jax": jax_jit,
    "c": plain_c,
}
