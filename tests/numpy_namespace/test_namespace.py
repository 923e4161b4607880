"""`parallel_ad.numpy` where nothing is differentiated."""

import io
import pickle
import subprocess
import sys

import numpy
import pytest
import scipy.linalg
import scipy.ndimage
import scipy.optimize
import scipy.sparse

import parallel_ad as pad
import parallel_ad.numpy as np
from parallel_ad.numpy.creation import REPLACEMENTS
from parallel_ad.stand_ins.work_arrays import WorkArray


def test_without_parameters_arrays_are_numpys_own():
    """In a new process, since other tests leave Parameters alive."""
    code = """
import numpy, parallel_ad as pad, parallel_ad.numpy as np
kinds = lambda: {type(x) for x in (np.zeros(2), np.array([1.0]), np.ndarray(2), np.mgrid[0:1:2j])}
assert kinds() == {numpy.ndarray}
w = pad.Parameter([1.0])
assert numpy.ndarray not in kinds() and type(np.arange(2)) is numpy.ndarray
assert pad.no_grad(kinds)() == {numpy.ndarray}
del w
assert kinds() == {numpy.ndarray}
"""
    subprocess.run([sys.executable, "-W", "error", "-c", code], check=True)


def test_all_other_names_are_numpys():
    assert np.__all__ == numpy.__all__ and np.__version__ == numpy.__version__
    names = set(np.__all__) - REPLACEMENTS.keys() - {"f2py", "core", "test"}
    assert [x for x in names if getattr(np, x) is not getattr(numpy, x)] == []
    assert pickle.loads(pickle.dumps(np.zeros)) is np.zeros
    with pytest.raises(AttributeError, match="float64"):
        np.float_  # noqa: B018


def test_submodules_can_be_imported():
    import parallel_ad.numpy.lib.stride_tricks as tricks

    import parallel_ad.numpy.linalg
    from parallel_ad.numpy.random import default_rng

    assert parallel_ad.numpy.linalg is numpy.linalg and numpy.linalg.__spec__.name == "numpy.linalg"
    assert tricks is numpy.lib.stride_tricks and default_rng is numpy.random.default_rng
    with pytest.raises(ModuleNotFoundError):
        import parallel_ad.numpy.nothing


@pytest.fixture
def a():
    alive = pad.Parameter([1.0])
    array = np.array([[4.0, 1.0], [2.0, 3.0]])
    assert type(array) is WorkArray
    yield array
    del alive


def test_isinstance(a):
    class Mine(np.ndarray):
        pass

    assert isinstance(a, numpy.ndarray) and not isinstance(a, pad.Tensor)
    w = pad.Parameter([1.0])
    assert all(isinstance(x, np.ndarray) for x in (a, numpy.ones(1), w * 2, a.view(Mine)))
    assert not any(isinstance(x, np.ndarray) for x in ([1.0], w[0], numpy.float64(1)))
    assert Mine.__bases__ == (numpy.ndarray,) and type(Mine(2)) is Mine
    assert issubclass(numpy.ma.MaskedArray, np.ndarray)


def shuffled(x):
    x = x.repeat(4, 0) * numpy.arange(8)[:, None]
    with pytest.warns(UserWarning) if type(x) is WorkArray else io.StringIO():
        numpy.random.default_rng(0).shuffle(x)
    return x


def saved(x):
    numpy.save(file := io.BytesIO(), x)
    return file.getvalue()


def test_an_array_with_a_view_cannot_be_resized(a):
    view = (x := a.copy())[0]
    with pytest.raises(ValueError, match="cannot resize"):
        x.resize(6)
    assert (view == a[0]).all()


def reshaped_in_place(x):
    x = x.copy()
    x.resize(6)
    return x


USES = [
    *(repr, str, len, list, saved, reshaped_in_place, shuffled, numpy.linalg.eigh, numpy.unique),
    *(scipy.linalg.expm, scipy.linalg.lu_factor, numpy.ma.masked_invalid, numpy.fft.fft),
    lambda x: pickle.loads(pickle.dumps(x)),
    lambda x: (x.strides, x.flags.c_contiguous, x.nbytes, x.tobytes(), x.T.base is x, x.base),
    lambda x: (x[0, 0], x.sum(), f"{x[1, 1]:.1f}", 3 in x, x.view(numpy.int64), list(x.flat)),
    lambda x: (2**x, x // 2, divmod(x, 2), [1, 2] @ x, x[x > 2], x == "text", numpy.float64(2) * x),
    lambda x: scipy.optimize.minimize(lambda y: (y - 1) @ (y - 1), x[0]).x,
    lambda x: scipy.sparse.csr_array(x) @ x,
    lambda x: scipy.ndimage.gaussian_filter(x, 1),
    lambda x: pad.jit(pad.grad(lambda y: (y * y).sum()))(x),
    lambda x: pad.scan(lambda total, y: (total + y, y), x[0], x),
    lambda x: pad.nn.mse_loss(pad.nn.linear(x, pad.Parameter(x)), x).item(),
    lambda x: list(pad.DataLoader((x, x[:, 0]), batch_size=2)),
]


@pytest.mark.parametrize("use", USES)
def test_a_work_array_acts_as_an_ndarray(a, use):
    assert repr(use(a)) == repr(use(numpy.array(a)))


def test_pandas_takes_work_arrays(a):
    pd = pytest.importorskip("pandas")

    def use(x):
        frame = pd.DataFrame(x)
        frame["more"] = x[0]
        return (
            frame,
            pd.DataFrame({"a": x[1]}),
            pd.Series(x[0]) * x[1],
            x[1] + frame[0],
            frame[[0, 1]] @ x,
        )

    assert repr(use(a)) == repr(use(numpy.array(a)))


def test_matplotlib_takes_work_arrays(a):
    axes = pytest.importorskip("matplotlib.figure").Figure().subplots()
    assert axes.plot(a[0], a[1])[0].get_xydata().tolist() == a.T.tolist()
    assert axes.imshow(a).get_array().tolist() == a.tolist()
    assert axes.hist(a.ravel(), 2)[0].tolist() == [2, 2]
