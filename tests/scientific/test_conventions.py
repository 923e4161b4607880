import operator
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.integrate
import scipy.linalg
import scipy.sparse.linalg
import scipy.stats
from scientific.checks import assert_close, both_ways

import parallel_ad as pad
from parallel_ad.core import conversions

X = np.array([1.0, 2.0, 3.0])


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="no read-only DLPack")
def test_dlpack_shares_memory_both_ways_but_drops_no_graph():
    assert np.shares_memory(np.from_dlpack(pad.from_dlpack(X[::2])), X)
    with pytest.raises(TypeError, match="DLPack would drop"):
        np.from_dlpack(pad.Parameter(X))


def test_dlpack_shares_memory_with_pytorch():
    torch = pytest.importorskip("torch")
    theirs = torch.ones(2, 3).T
    back = torch.from_dlpack(pad.from_dlpack(theirs))
    assert (back.data_ptr(), back.stride()) == (theirs.data_ptr(), theirs.stride())


@both_ways
def test_pandas_objects_are_operands_on_either_side(run):
    series, frame = pd.Series(X, index=[7, 5, 6]), pd.DataFrame({"a": X, "b": [1, 0, 2]})

    def loss(w, s, f):
        return (s * w - s / w + w @ s + np.dot(f, w[:2]) + (f * w[1:]).sum() + (w @ f)[0]).sum()

    found = run(pad.grad(lambda w: loss(w, series, frame)))(X)
    assert_close(found, pad.grad(loss)(X, X, frame.to_numpy()))


def test_a_compiled_function_follows_a_frame():
    frame = pd.DataFrame({"a": X, "name": list("xyz")})
    scaled = pad.jit(lambda w: frame["a"] * w)
    scaled(X)
    frame.loc[0, "a"] = 9
    assert list(scaled(X)) == [9, 4, 9]
    frame["a"] = [0, 1, 0]
    assert list(scaled(X)) == [0, 2, 0]
    assert list(pad.jit(lambda f: f["a"])(frame)) == [0, 1, 0]


@pytest.mark.parametrize(
    ("attempt", "name"),
    [
        (lambda w: scipy.linalg.expm(np.diag(w)), "pad.linalg.expm"),
        (lambda w: scipy.linalg.cholesky(np.diag(w)), "np.linalg.cholesky"),
        (scipy.stats.norm.logpdf, "pad.stats.norm"),
        (
            lambda w: scipy.integrate.solve_ivp(lambda t, y: -y, (0, 1), w),
            "pad.integrate.solve_ivp",
        ),
        (lambda w: scipy.sparse.linalg.cg(np.eye(3), w), "pad.linalg.cg"),
        (lambda w: pd.Series(X) @ w, "np.dot"),
    ],
)
def test_an_error_names_the_counterpart(attempt, name):
    with pytest.raises(TypeError, match=f"use `{name}"):
        pad.grad(attempt)(X)


def test_every_counterpart_exists():
    homes = [pair for part in conversions._SAME_NAME.values() for pair in part.items()]
    paths = [f"{home}.{name}" for home, names in homes for name in names.split()]
    for path in [*paths, *conversions._OTHER_NAME.values()]:
        library, _, rest = path.partition(".")
        assert operator.attrgetter(rest)({"np": np, "pad": pad}[library])


@both_ways
def test_code_written_to_the_standard_differentiates(run):
    def standard(x):
        xp = x.__array_namespace__()
        y = xp.zeros(4, dtype=x.dtype, device=x.device)
        y[1:] = xp.sort(xp.asarray(x, copy=True), descending=True)
        return xp.vecdot(y, xp.arange(4)) + xp.clip(x, max=1.5)[0] + xp.full((2,), x[1])[0]

    assert list(run(pad.grad(standard))(X)) == [4, 3, 1]


def test_scipys_own_functions_differentiate_through_the_standard():
    script = """
import numpy as np, parallel_ad as pad
from scipy import special
for f in special.softmax, special.logsumexp, special.gammaln, pad.stats.norm.logcdf:
    pad.testing.check_grads(f, (np.array([0.5, 2.0]),), order=1)
"""
    if tuple(map(int, scipy.__version__.split(".")[:2])) < (1, 16):
        pytest.skip("these follow the standard from SciPy 1.16")
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"SCIPY_ARRAY_API": "1"}, check=True
    )
