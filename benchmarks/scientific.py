"""The suite of SciPy's ground: the loss and gradients of the three scientific examples, larger.

A workload is `(params, build)`, where `build(lib)` is the loss of `params`. `lib` holds each
library's own best routines under common names, so all differentiate the same mathematics.
"""

from functools import partial
from types import SimpleNamespace

import numpy as np
import scipy.sparse

CONTENDERS = ["jit:2", "jit:1", "jax:2", "jax:1"]


def graph_network(nodes=10_000, edges=100_000, width=64, classes=8):
    """A graph convolution, and then attention over the edges."""
    rng = np.random.default_rng(0)
    senders, receivers = rng.integers(nodes, size=edges), np.sort(rng.integers(nodes, size=edges))
    weights = (1 / np.bincount(receivers)[receivers]).astype(np.float32)
    adjacency = scipy.sparse.csr_array((weights, (receivers, senders)), (nodes, nodes))
    features = rng.standard_normal((nodes, width), np.float32)
    labels = np.eye(classes, dtype=np.float32)[rng.integers(classes, size=nodes)]
    shapes = {"first": (width, width), "second": (width, classes), "scores": (width, 2)}
    params = {k: rng.standard_normal(shape, np.float32) / width**0.5 for k, shape in shapes.items()}

    def build(lib):
        matrix = lib.sparse(adjacency)
        x, y, source, target = map(lib.constant, (features, labels, senders, receivers))

        def loss(p):
            hidden = lib.relu(matrix @ (x @ p["first"]))
            scores = hidden @ p["scores"]
            shares = lib.segment_softmax(scores[:, 0][source] * scores[:, 1][target], target, nodes)
            messages = shares[:, None] * (hidden @ p["second"])[source]
            return -(lib.log_softmax(lib.segment_sum(messages, target, nodes)) * y).sum() / nodes

        return loss

    return params, build


def gaussian_process(count=600, inputs=4):
    """The marginal likelihood, with a length for each input."""
    rng = np.random.default_rng(1)
    points = rng.uniform(-2, 2, (count, inputs))
    values = np.sin(points).sum(axis=1) + 0.1 * rng.standard_normal(count)
    params = {"lengths": np.zeros(inputs), "amplitude": np.zeros(()), "noise": np.full((), -2.0)}

    def build(lib):
        x, y, identity = map(lib.constant, (points, values, np.eye(count)))

        def loss(p):
            scaled = x / lib.exp(p["lengths"])
            squares = (scaled * scaled).sum(1)
            exponent = scaled @ scaled.T - 0.5 * (squares[:, None] + squares)
            cov = lib.exp(exponent + 2 * p["amplitude"]) + lib.exp(2 * p["noise"]) * identity
            return -lib.normal_logpdf(y, 0 * y, cov)

        return loss

    return params, build


def ode_fit(count=100, tolerance=1e-10):
    """Predators and prey, through an adaptive solver. PyTorch has none."""
    times = np.linspace(0, 10, count)
    observed = np.random.default_rng(2).uniform(1, 4, (count, 2))
    params = {"rates": np.array([1.5, 1.0, 3.0, 1.0]), "start": np.ones(2)}

    def build(lib):
        if lib.odeint is None:
            return None

        def loss(p):
            birth, predation, death, growth = p["rates"]

            def slope(y, _):
                return lib.stack(
                    [y[0] * (birth - predation * y[1]), y[1] * (growth * y[0] - death)]
                )

            found = lib.odeint(slope, p["start"], times, rtol=tolerance, atol=tolerance)
            return ((found - observed) ** 2).mean()

        return loss

    return params, build


WORKLOADS = {f.__name__: f for f in (graph_network, gaussian_process, ode_fit)}


def parallel_ad(workload, threads, compiled):
    import parallel_ad as pad

    lib = SimpleNamespace(
        constant=lambda x: x,
        sparse=lambda matrix: matrix,
        exp=np.exp,
        stack=np.stack,
        relu=pad.nn.relu,
        log_softmax=pad.nn.log_softmax,
        segment_sum=pad.sparse.segment_sum,
        segment_softmax=pad.sparse.segment_softmax,
        normal_logpdf=pad.stats.multivariate_normal.logpdf,
        odeint=pad.integrate.odeint,
    )
    params, build = workload
    pad.set_workers(threads)
    function = pad.value_and_grad(build(lib))
    return partial(pad.jit(function) if compiled else function, params)


def jax_jit(workload, threads):
    """XLA takes its threads from CPU affinity."""
    import jax

    jax.config.update("jax_enable_x64", True)
    import jax.numpy as jnp
    from jax.experimental import ode, sparse

    def segment_softmax(x, ids, count):
        terms = jnp.exp(x - jax.ops.segment_max(jax.lax.stop_gradient(x), ids, count)[ids])
        return terms / jax.ops.segment_sum(terms, ids, count)[ids]

    lib = SimpleNamespace(
        constant=jnp.asarray,
        sparse=sparse.BCSR.from_scipy_sparse,
        exp=jnp.exp,
        stack=jnp.stack,
        relu=jax.nn.relu,
        log_softmax=jax.nn.log_softmax,
        segment_sum=jax.ops.segment_sum,
        segment_softmax=segment_softmax,
        normal_logpdf=jax.scipy.stats.multivariate_normal.logpdf,
        odeint=ode.odeint,
    )
    params, function = jax.device_put(workload[0]), jax.jit(jax.value_and_grad(workload[1](lib)))
    return lambda: jax.block_until_ready(function(params))


def pytorch(workload, threads):
    import torch

    def sparse(matrix):
        parts = map(torch.tensor, (matrix.indptr, matrix.indices, matrix.data))
        return torch.sparse_csr_tensor(*parts, matrix.shape)

    def segment_sum(x, ids, count):
        return x.new_zeros(count, *x.shape[1:]).index_add(0, ids, x)

    def segment_softmax(x, ids, count):
        peaks = x.new_zeros(count).scatter_reduce(0, ids, x.detach(), "amax", include_self=False)
        terms = torch.exp(x - peaks[ids])
        return terms / segment_sum(terms, ids, count)[ids]

    def normal_logpdf(x, mean, cov):
        return torch.distributions.MultivariateNormal(mean, cov, validate_args=False).log_prob(x)

    torch.set_num_threads(threads)
    lib = SimpleNamespace(
        constant=torch.tensor,
        sparse=sparse,
        exp=torch.exp,
        relu=torch.relu,
        log_softmax=partial(torch.log_softmax, dim=-1),
        segment_sum=segment_sum,
        segment_softmax=segment_softmax,
        normal_logpdf=normal_logpdf,
        odeint=None,
    )
    params = {k: torch.tensor(v, requires_grad=True) for k, v in workload[0].items()}
    if (loss := workload[1](lib)) is None:
        return None

    def step():
        value = loss(params)
        grads = torch.autograd.grad(value, list(params.values()))
        return value.detach(), dict(zip(params, grads, strict=True))

    return step


LIBRARIES = {
    "jit": partial(parallel_ad, compiled=True),
    "eager": partial(parallel_ad, compiled=False),
    "jax": jax_jit,
    "torch": pytorch,
}
