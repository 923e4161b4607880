import collections

import numpy as np
import pytest

import parallel_ad as pad


def test_axes_in_a_dict_are_matched_by_key():
    a, b = np.arange(9.0).reshape(3, 3), np.arange(3.0)
    shifted = pad.vmap(lambda p: p["a"] + p["b"], in_axes=({"b": None, "a": 1},))
    np.testing.assert_array_equal(shifted({"a": a, "b": b}), a.T + b)


class Scaled(dict):
    scale = 1.0


@pytest.mark.parametrize("wrap", [lambda f: f, pad.jit])
def test_a_container_keeps_what_it_holds_besides_its_items(wrap):
    slope, params = wrap(pad.grad(lambda p: p["a"] * p.scale)), Scaled(a=2.0)
    for params.scale in (5.0, 7.0):
        assert slope(params)["a"] == params.scale
    slope = wrap(pad.grad(lambda p: p["a"] * p["missing"]))
    assert slope(collections.defaultdict(lambda: 3.0, a=2.0))["a"] == 3
