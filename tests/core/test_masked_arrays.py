"""A mask is never dropped, nor the graph of a Tensor that meets one."""

import numpy as np
import pytest

import parallel_ad as pad

USES = [
    "w * m",
    "np.multiply(m, w)",
    "np.concatenate([w, m])[3:]",
    "np.where(True, m, w)",
    "pad.array([w, m])[1]",
    "pad.array(m)",
    "pad.array([m, m])",
    "pad.nn.mse_loss(w, m)",
    "pad.Tensor(m)",
    "pad.Parameter(m)",
    "pad.nn.Buffer(m)",
    "setattr(w, 'data', m)",
    "setattr(w, 'grad', m)",
    "(w * 2).backward(m)",
    "(w * 2).__setitem__(..., m)",
    "pad.grad(lambda x: (x * x).sum())(m)",
    "pad.jvp(np.sin, (w.data,), (m,))[1]",
    "pad.jit(lambda x: x * m)(w)",
    "pad.vmap(lambda x: x * 2)(m)",
    "pad.scan(lambda c, x: (c + x, None), 0.0, m)[0]",
    "pad.data_parallel(lambda x: (w[0] * x).mean(), [w])(m)",
]


def run(source, m):
    return eval(source, {"np": np, "pad": pad, "w": pad.Parameter([4.0, 5.0, 6.0]), "m": m})


@pytest.mark.parametrize("source", USES)
def test_hidden_elements_are_refused(source):
    with pytest.raises(TypeError, match="masked array"):
        run(source, np.ma.array([1.0, 2.0, 3.0], mask=[False, True, False]))


@pytest.mark.parametrize("source", USES)
def test_a_masked_array_that_hides_nothing_is_an_array(source):
    values = np.array([1.0, 2.0, 3.0])
    assert repr(run(source, np.ma.array(values, mask=False))) == repr(run(source, values))


@pytest.mark.parametrize(
    "source",
    ["m * w", "m - w", "m / w", "m ** w", "m.__iadd__(w)", "np.ma.log(w)", "np.ma.dot(m, w)"],
)
def test_numpy_ma_cannot_drop_a_graph(source):
    m = np.ma.array([1.0, 2.0, 3.0], mask=[False, True, False])
    with pytest.raises(TypeError, match="masked array would drop this Tensor's graph"):
        run(source, m)
    with pad.no_grad():
        assert isinstance(run(source, m), np.ma.MaskedArray)


def test_a_compiled_function_gets_a_masked_array_as_it_is():
    m, total = np.ma.array([1.0, 2.0, 3.0], mask=[False, True, False]), pad.jit(lambda x: x.sum())
    assert [total(m) for _ in range(3)] == [4] * 3
    m.mask[0] = True
    assert total(m) == 3
