"""What loops, branches and `vmap` mean, in plain Python."""

import numpy as np

import parallel_ad as pad
from parallel_ad import trees


def leaves_of(tree):
    found = trees.flatten(tree)[0]
    return [x.data if isinstance(x, pad.Tensor) else x for x in found]


def assert_same(found, expected, tolerance=1e-9):
    """The same containers, shapes and dtypes, and close values."""
    assert trees.flatten(found)[1] == trees.flatten(expected)[1]
    for ours, theirs in zip(leaves_of(found), leaves_of(expected), strict=True):
        if theirs is None:
            assert ours is None
            continue
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert np.isfinite(theirs).all()
        np.testing.assert_allclose(ours, theirs, 0, tolerance * (1 + np.abs(theirs).max(initial=0)))


def row(tree, index):
    return trees.map_leaves(lambda x: None if x is None else x[index], tree)


def stacked(rows):
    columns = zip(*(trees.flatten(each)[0] for each in rows), strict=True)
    stacks = (None if column[0] is None else np.stack(column) for column in columns)
    return trees.unflatten(trees.flatten(rows[0])[1], stacks)


def scan(step, init, xs=None, length=None, reverse=False):
    order = range(length or len(trees.flatten(xs)[0][0]))[:: -1 if reverse else 1]
    carry, ys = init, {}
    for index in order:
        carry, ys[index] = step(carry, row(xs, index))
    return carry, stacked([ys[index] for index in sorted(ys)])


def while_loop(keep_going, body, init, max_steps=None):
    while keep_going(init):
        init = body(init)
    return init


def fori_loop(lower, upper, body, init):
    for index in range(lower, upper):
        init = body(index, init)
    return init


def cond(predicate, if_true, if_false, *operands):
    return if_true(*operands) if predicate else if_false(*operands)


def vmap(function):
    def batched(*args):
        size = len(trees.flatten(args)[0][0])
        return stacked([function(*row(args, index)) for index in range(size)])

    return batched


def jacrev(function):
    def jacobian(x):
        y, pullback = pad.vjp(function, x)
        units = np.eye(y.size, dtype=y.dtype).reshape(-1, *y.shape)
        return np.stack([pullback(unit)[0] for unit in units]).reshape(*y.shape, *x.shape)

    return jacobian


def checkpoint(function):
    return function


jacfwd, jit = jacrev, checkpoint


class Wave(pad.Operation):
    """A user's Operation: `a * sin(x)`."""

    def forward(self, x, a):
        assert type(x) is np.ndarray or np.isscalar(x)
        self.save(x, a)
        return a * np.sin(x)

    def backward(self, grad, x, a):
        return grad * a * np.cos(x), lambda: grad * np.sin(x)
