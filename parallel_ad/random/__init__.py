"""Random numbers from explicit keys, which `jit`, `vmap` and the loops compile.

A draw is a pure function of its key. Use each key once, and get more from `split` or `fold_in`.
"""

from parallel_ad.public_names import publish as _publish
from parallel_ad.random.continuous import exponential, gamma, normal, uniform
from parallel_ad.random.discrete import bernoulli, categorical, permutation, poisson, randint
from parallel_ad.random.keys import fold_in, key, split

__all__ = [
    "bernoulli",
    "categorical",
    "exponential",
    "fold_in",
    "gamma",
    "key",
    "normal",
    "permutation",
    "poisson",
    "randint",
    "split",
    "uniform",
]
_publish(__name__)
