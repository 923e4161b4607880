"""Runs a hard case both eagerly and compiled."""

import numpy as np
import pytest

import parallel_ad as pad

both_ways = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "jit"])


def evaluate(function, args, compiled):
    """With `compiled`, the function is traced on ordinary values and replayed on the hard ones."""
    if not compiled:
        return function(*args)
    rng, function = np.random.default_rng(0), pad.jit(function)
    ordinary = [
        np.asarray(
            rng.uniform(0.5, 0.9, x.shape) + (3 * np.eye(*x.shape[-2:]) if x.ndim > 1 else 0)
        )
        for x in args
    ]
    function(*(easy.astype(x.dtype) for easy, x in zip(ordinary, args, strict=True)))
    return function(*args)


def check_gradient(function, args, expected, compiled):
    """The gradients of the sum of `function(*args)`, with one argument or a tuple of them."""
    if not isinstance(args, tuple):
        args, expected = (args,), (expected,)
    args = [np.asarray(x, np.result_type(np.asarray(x), 1.0)) for x in args]
    gradient = pad.grad(lambda *xs: np.sum(function(*xs)), tuple(range(len(args))))
    with np.errstate(all="ignore"):
        gradients = evaluate(gradient, args, compiled)
    for x, found, right in zip(args, gradients, expected, strict=True):
        assert (found.shape, found.dtype) == (x.shape, x.dtype)
        right = np.broadcast_to(right, x.shape)
        tolerance = 1000 * np.finfo(x.dtype).eps
        scale = np.abs(right[np.isfinite(right)]).max(initial=0) or 1
        np.testing.assert_allclose(found, right, rtol=tolerance, atol=tolerance * float(scale))


def curvature(function):
    """The product of the Hessian of the sum with an array of ones, as a function to sum."""
    return pad.grad(lambda x: np.sum(function(x)))
