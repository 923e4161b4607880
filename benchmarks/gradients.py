"""The suite of gradients: how each library computes a built-in workload's loss and gradients.

`LIBRARIES[name](workload, threads)` returns `step()`, which gives
`(loss, {parameter name: gradient})`, finished and convertible with `np.asarray`.
"""

import math
import os
import runpy
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

# Read as a file, so that parallel_ad's import adds nothing to the peers' memory.
_SHARED = runpy.run_path(str(Path(find_spec("parallel_ad").origin).parent / "scaling/workloads.py"))
WORKLOADS, EPSILON, LEAK, unrolled = (
    _SHARED[name] for name in ("WORKLOADS", "EPSILON", "LEAK", "unrolled")
)
CONTENDERS = [
    f"{name}:{n}" for name in ("eager", "jit", "torch", "jax", "autograd") for n in (2, 1)
]


def _attention(softmax, q, k, v):
    return softmax(q @ k.swapaxes(-1, -2) * (1 / math.sqrt(q.shape[-1]))) @ v


def _layer_norm(xp, x):
    centred = x - xp.mean(x, axis=-1, keepdims=True)
    return centred / xp.sqrt(xp.mean(centred * centred, axis=-1, keepdims=True) + EPSILON)


def parallel_ad(workload, threads, compiled):
    import parallel_ad as pad
    from parallel_ad.scaling.steps import built_in_step

    function = built_in_step(workload, compiled)
    pad.set_workers(threads)
    return function


def pytorch(workload, threads, compiled=False):
    # Its first call should compile from nothing, as the others' do, and on this process's cores.
    os.environ.update(TORCHINDUCTOR_FORCE_DISABLE_CACHES="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    import torch
    import torch.nn.functional as F

    torch.set_num_threads(threads)
    ops = SimpleNamespace(
        tanh=torch.tanh,
        sigmoid=torch.sigmoid,
        relu=F.relu,
        leaky_relu=partial(F.leaky_relu, negative_slope=LEAK),
        softmax=partial(F.softmax, dim=-1),
        log_softmax=partial(F.log_softmax, dim=-1),
        layer_norm=lambda x: F.layer_norm(x, x.shape[-1:], eps=EPSILON),
        linear=lambda x, w, b: F.linear(x, w.T, b),
        attention=F.scaled_dot_product_attention,
        lu_factor=torch.linalg.lu_factor,
        lu_solve=lambda factors, b: torch.linalg.lu_solve(*factors, b),
        sum_over_steps=unrolled,
    )
    params, batch, loss = workload
    params = {k: torch.tensor(v, requires_grad=True) for k, v in params.items()}
    batch = {k: torch.tensor(v) for k, v in batch.items()}
    forward = torch.compile(loss) if compiled else loss

    def step():
        value = forward(ops, params, batch)
        grads = torch.autograd.grad(value, list(params.values()))
        return value.detach(), dict(zip(params, grads, strict=True))

    return step


def jax_jit(workload, threads):
    """Compiled, with `lax.scan` for loops. XLA takes its threads from CPU affinity."""
    import jax

    jax.config.update("jax_enable_x64", True)
    import jax.numpy as jnp
    import jax.scipy.linalg

    ops = SimpleNamespace(
        tanh=jnp.tanh,
        sigmoid=jax.nn.sigmoid,
        relu=jax.nn.relu,
        leaky_relu=partial(jax.nn.leaky_relu, negative_slope=LEAK),
        softmax=jax.nn.softmax,
        log_softmax=jax.nn.log_softmax,
        layer_norm=partial(_layer_norm, jnp),
        linear=lambda x, w, b: x @ w + b,
        attention=partial(_attention, jax.nn.softmax),
        lu_factor=jax.scipy.linalg.lu_factor,
        lu_solve=jax.scipy.linalg.lu_solve,
        sum_over_steps=lambda *args: jax.lax.scan(*args)[1].sum(),
    )
    params, batch, loss = workload
    params, batch = jax.device_put((params, batch))
    function = jax.jit(jax.value_and_grad(partial(loss, ops)))
    return lambda: jax.block_until_ready(function(params, batch))


def hips_autograd(workload, threads):
    """It has no LU gradient, so that workload uses `solve`."""
    import autograd
    import autograd.numpy as anp
    from autograd.scipy.special import expit
    from autograd.tracer import getval
    from threadpoolctl import threadpool_limits

    threadpool_limits(threads)

    def shifted(x):
        return x - getval(x).max(axis=-1, keepdims=True)

    def softmax(x):
        e = anp.exp(shifted(x))
        return e / anp.sum(e, axis=-1, keepdims=True)

    def log_softmax(x):
        x = shifted(x)
        return x - anp.log(anp.sum(anp.exp(x), axis=-1, keepdims=True))

    ops = SimpleNamespace(
        tanh=anp.tanh,
        sigmoid=expit,
        relu=lambda x: x * (x > 0),
        leaky_relu=lambda x: anp.where(x > 0, x, x * LEAK),
        softmax=softmax,
        log_softmax=log_softmax,
        layer_norm=partial(_layer_norm, anp),
        linear=lambda x, w, b: x @ w + b,
        attention=partial(_attention, softmax),
        lu_factor=lambda a: a,
        lu_solve=anp.linalg.solve,
        sum_over_steps=unrolled,
    )
    params, batch, loss = workload
    return partial(autograd.value_and_grad(partial(loss, ops)), params, batch)


LIBRARIES = {
    "eager": partial(parallel_ad, compiled=False),
    "jit": partial(parallel_ad, compiled=True),
    "torch": pytorch,
    "torch-compile": partial(pytorch, compiled=True),
    "jax": jax_jit,
    "autograd": hips_autograd,
}
