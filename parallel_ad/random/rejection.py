"""Rejection sampling, for a whole array at once."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from parallel_ad.arrays import Shape
from parallel_ad.core.tensor import Value
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.logic import detached
from parallel_ad.random.keys import Key, split
from parallel_ad.transforms.fallback import trusted
from parallel_ad.transforms.while_loop import while_loop


def first_accepted(key: Key, shape: Shape, propose: Callable[[Key], tuple[Value, Value]]) -> Value:
    """Each element's first accepted proposal. `propose` gives float64s and their verdicts."""

    def attempt(state: tuple[Key, Value, Value]) -> tuple[Key, Value, Value]:
        key, samples, done = state
        key, own = split(key)
        proposed, accepted = propose(own)
        return key, np.where(done, samples, proposed), done | accepted

    start = key, np.zeros(shape), np.zeros(shape, bool)
    with trusted(), np.errstate(all="ignore"):
        samples: Value = while_loop(lambda state: ~np.all(state[2]), attempt, start)[1]
    return samples


def constant_double(x: ArrayLike, caller: str) -> Value:
    """A parameter that no gradient reaches through the sampler, as float64."""
    if (value := detached(as_value(x))).dtype.kind == "c":
        raise TypeError(f"random.{caller} needs real parameters, not {value.dtype}.")
    return value.astype(np.float64)
