"""The names that a program may use: once as the library has them, and once in plain NumPy."""

import functools
from types import SimpleNamespace

import numpy as np
from fuzz import definitions
from ops.records import all_records
from transforms.plain import Wave

import parallel_ad as pad
import parallel_ad.numpy
from parallel_ad import trees

DTYPES = {
    name: np.dtype(name)
    for kind, widths in {
        "bool": [""],
        "int": [8, 16, 32, 64],
        "uint": [8, 16, 32, 64],
        "float": [16, 32, 64],
        "complex": [64, 128],
    }.items()
    for name in (f"{kind}{width}" for width in widths)
}
RECORDS = {x.name: x for x in all_records().values() if x.alias_of is None}
# With `getattr` in a program, `jit` would take it to read anything, and would not replay it.
_JACOBIANS = {name: getattr(pad, name) for name in ("jacfwd", "jacrev")}
# They are made outside the programs, since `jit` cannot replay a function that makes a pattern.
_SPARSE = [pad.sparse.coo_array((np.ones(len(x[0])), x), n) for x, n in definitions.PATTERNS]
_SWEEPS = {"LSTM": pad.nn.LSTM._sweep, "GRU": pad.nn.GRU._sweep}


def widened(dtype):
    return np.result_type(dtype, np.float64) if dtype.kind in "fc" else dtype


def _sample(functions, as_array, name, number, *arrays):
    """The results of one of a function's recorded samples, on these arrays."""
    results = functions[name][number](*arrays)
    return [as_array(y) for y in trees.flatten(results)[0]]


def _samples(version):
    return {
        name: [call.bind(getattr(record, version)) for call in record.calls]
        for name, record in RECORDS.items()
    }


def _as_tensor(value):
    return value if isinstance(value, pad.Tensor) else pad.array(value)


def _giving_tensors(transform):
    """A result without a graph is a plain array, to which no Tensor could be assigned."""

    def transformed(*settings):
        function = transform(*settings)
        return lambda *args: trees.map_leaves(_as_tensor, function(*args))

    return transformed


def _slope(how, function, x, direction):
    x = +x  # A Parameter itself would be varied wherever the function reads it.
    if how == "jvp":
        return pad.jvp(function, (x,), (direction,))[1]
    if how == "linearize":
        return pad.linearize(function, x)[1](direction)
    if how == "grad":
        return (pad.grad(function)(x) * direction).sum()
    if how == "sparse":
        return (pad.sparse.jacobian(function)(x) @ direction.ravel()).sum()
    along = _JACOBIANS[how](lambda t: function(x + t.sum() * direction))
    return along(np.zeros_like(x, shape=2)).mean()


def _with_rule(how, function, x):
    """The rule is the function's own derivative, so the oracle needs to know nothing of it."""

    def of_tensor(x):
        return function(_as_tensor(x))

    if how == "vjp":
        ruled = pad.custom_vjp(of_tensor)
        ruled.defvjp(lambda x: (of_tensor(x), x), lambda x, g: pad.vjp(of_tensor, x)[1](g))
    else:
        ruled = pad.custom_jvp(of_tensor)
        ruled.defjvp(lambda xs, ts: pad.jvp(of_tensor, xs, ts))
    return _as_tensor(ruled(+x))


def _batch_norm(x):
    return pad.nn.BatchNorm2d(x.shape[1], 0.1, affine=False, track_running_stats=False)(x)


def _recurrent(kind, x, *weights):
    sweep = _SWEEPS[kind]
    weights = [*weights[:2], weights[2] + weights[3]] if kind == "LSTM" else weights
    carry = [np.zeros_like(x, shape=(x.shape[1], len(weights[1])))] * sweep.carries
    return sweep.call(np.False_, x, *carry, *weights, reverse=False, padded=False)[0]


def _sparse_product(number, entries, dense):
    return _SPARSE[number].with_data(entries) @ dense


_LIBRARY = {
    **DTYPES,
    "np": np,
    "pad": SimpleNamespace(
        **{name: getattr(pad, name) for name in vars(definitions.pad)}
        | {"vmap": _giving_tensors(pad.vmap), "jit": _giving_tensors(pad.jit)}
    ),
    "nn": pad.nn,
    "State": definitions.State,
    "zeros": parallel_ad.numpy.zeros,
    "slope": lambda *args: _as_tensor(_slope(*args)),
    "with_rule": _with_rule,
    "wave": Wave.apply,
    "batch_norm": _batch_norm,
    "recurrent": _recurrent,
    "sparse_product": _sparse_product,
}
PLAIN = {
    **DTYPES,
    "np": np,
    "pad": definitions.pad,
    "nn": definitions.nn,
    "State": definitions.State,
    "zeros": np.zeros,
    "sample": functools.partial(_sample, _samples("reference"), np.array),
    "slope": definitions.slope,
    "with_rule": lambda how, function, x: np.copy(function(np.copy(x)))[()],
    "wave": lambda x, a: a * np.sin(x),
    "batch_norm": definitions.batch_norm,
    "recurrent": definitions.recurrent,
    "sparse_product": definitions.sparse_product,
}
#: For finite differences, which need all the precision that there is.
WIDE = PLAIN | {name: widened(dtype) for name, dtype in DTYPES.items()}
_OUR_SAMPLES = _samples("run")


def library_for(source):
    """It has only the samples that `source` names, since `jit` looks at all that it can reach."""
    named = {name: calls for name, calls in _OUR_SAMPLES.items() if repr(name) in source}
    return _LIBRARY | {"sample": functools.partial(_sample, named, _as_tensor)}
