import numpy as np

import parallel_ad as pad


def test_axes_in_a_dict_are_matched_by_key():
    a, b = np.arange(9.0).reshape(3, 3), np.arange(3.0)
    shifted = pad.vmap(lambda p: p["a"] + p["b"], in_axes=({"b": None, "a": 1},))
    np.testing.assert_array_equal(shifted({"a": a, "b": b}), a.T + b)
