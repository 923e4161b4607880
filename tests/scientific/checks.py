import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad import trees
from parallel_ad.native import IS_BUILT

needs_extension = pytest.mark.skipif(not IS_BUILT, reason="the C extension is not in use")
both_ways = pytest.mark.parametrize("run", [lambda f: f, pad.jit], ids=["eager", "jit"])


def assert_close(found, expected, rtol=1e-9, atol=1e-12):
    pairs = zip(trees.flatten(found)[0], trees.flatten(expected)[0], strict=True)
    for ours, theirs in pairs:
        ours, theirs = (x.data if isinstance(x, pad.Tensor) else x for x in (ours, theirs))
        assert np.shape(ours) == np.shape(theirs)
        np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=atol)


def assert_compiles_natively(function, *args, **tolerances):
    compiled = pad.jit(function)
    assert_close(compiled(*args), function(*args), **tolerances)
    if IS_BUILT:
        assert "in Python" not in str(compiled.plan(*args))


def assert_batches(function, *stacks, **tolerances):
    """With all the arguments batched, and with each alone."""
    count = len(stacks)
    for axes in {
        (0,) * count,
        *(tuple(0 if j == k else None for j in range(count)) for k in range(count)),
    }:
        given = [x if axis == 0 else x[0] for x, axis in zip(stacks, axes, strict=True)]
        members = [
            trees.flatten(
                function(*(x[k if axis == 0 else 0] for x, axis in zip(stacks, axes, strict=True)))
            )[0]
            for k in range(len(stacks[0]))
        ]
        expected = [np.stack(column) for column in zip(*members, strict=True)]
        assert_close(pad.vmap(function, axes)(*given), expected, **tolerances)
