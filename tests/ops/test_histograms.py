import numpy as np
import pytest

import parallel_ad as pad


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int64])
@pytest.mark.parametrize("bins", [1, 6, 11, "auto", [0, 1, 5]])
@pytest.mark.parametrize("ends", [None, (0, 2)])
def test_values_on_an_edge_fall_in_numpys_bins(dtype, bins, ends):
    for data in (np.arange(-3, 31) / 3).astype(dtype), np.ones(2, dtype):
        found, expected = (np.histogram(x, bins, ends) for x in (pad.Tensor(data), data))
        for ours, numpys in zip(found, expected, strict=True):
            np.testing.assert_array_equal(ours.data, numpys, strict=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bins": 0}, "at least one bin"),
        ({"bins": [1, 0]}, "monotonically"),
        ({"range": (0, np.inf)}, "must be finite"),
        ({"weights": [1.0]}, "one weight for each"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        np.histogram(pad.Tensor([0.0, 1.0]), **options)
