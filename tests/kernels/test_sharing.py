import numpy as np
import pytest
from numpy.testing import assert_array_equal

import parallel_ad as pad
from parallel_ad.kernels import sharing
from parallel_ad.native import extension

X = np.random.default_rng(0).standard_normal((6, 300, 160), "f")


@pytest.fixture
def tiles(monkeypatch):
    """The number of tiles of each call that was shared."""
    counts, spread = [], sharing.spread
    monkeypatch.setattr(sharing, "spread", lambda tasks: (counts.append(len(tasks)), spread(tasks)))
    return counts


@pytest.mark.parametrize(
    ("function", "inputs", "is_shared"),
    [
        (np.multiply, (2, X), True),
        (np.subtract, (X[0, 0], X), True),
        (np.add, (X[:, :1], X[::-1]), True),
        (np.add, (np.broadcast_to(X[0], X.shape), X[:1]), True),
        (np.tanh, (X.transpose(2, 0, 1),), True),
        (np.exp, (X.reshape(1, -1),), True),
        (np.add, (X, X.astype("d")), False),
        (np.add, (X[None], X[:2, :1, :1, None]), False),
        (np.less, (X, 0.0), False),
        (np.exp, (X[0],), False),
    ],
)
def test_it_gives_numpys_bits_and_layout(function, inputs, is_shared, tiles):
    with pad.Engine(3):
        result, expected = sharing.shared(function, *inputs), function(*inputs)
    assert_array_equal(result, expected, strict=True)
    assert bool(tiles) == is_shared and (len(inputs) > 1 or result.strides == expected.strides)


@pytest.mark.skipif(not extension, reason="needs the C extension")
def test_both_directions_of_an_operation_are_shared(tiles):
    gradient = pad.grad(lambda x: (np.exp(x) * 3).sum())
    with pad.Engine(2):
        whole = gradient(X)
    assert tiles == [2] * 4
    assert_array_equal(whole, [gradient(x) for x in X])


def test_numpys_errors_are_still_raised():
    with pad.Engine(2), np.errstate(over="raise"), pytest.raises(FloatingPointError):
        np.exp(pad.Tensor(100 * X))
