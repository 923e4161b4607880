"""The digests by which ranks compare their arrays."""

import numpy as np
import pytest

from parallel_ad.distributed import agreement
from parallel_ad.distributed.agreement import digest


@pytest.mark.parametrize("dtype", ["?", "u1", "i8", "f2", "f4", "c16"])
def test_every_element_counts(dtype):
    x = np.ones((7, 41), dtype)
    for place in np.ndindex(x.shape):
        (other := x.copy())[place] = 0
        assert np.abs(digest(other) - digest(x)).max() > 0.4


def test_the_order_of_rows_counts_but_not_that_in_memory():
    x = np.random.default_rng(0).random((6, 128))
    assert not np.allclose(digest(x[::-1]), digest(x))
    np.testing.assert_array_equal(digest(np.asfortranarray(x)), digest(x))


def test_missing_values_hide_nothing():
    x = np.ones((3, 128))
    x[0], x[1] = np.nan, np.inf
    assert np.isfinite(digest(x)).all()
    assert not np.allclose(digest(x * [[1], [1], [2]]), digest(x))


@pytest.mark.parametrize("models", [1, 2, 5])
def test_all_rows_of_a_large_weight_have_their_turn(models, monkeypatch):
    monkeypatch.setattr(agreement, "_WINDOW", 10)
    x = np.arange(95)
    windows = [agreement._window(x, turn * models) for turn in range(40)]
    assert max(map(len, windows)) == 10
    assert set(np.concatenate(windows)) == set(x)
