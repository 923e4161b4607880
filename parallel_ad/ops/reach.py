"""Lets a rule tell a result that the loss leaves out from one whose gradient happens to be zero.

It matters where a slope is infinite. Zero times that is zero for a result that indexing or a mask
discards, and unknown for any other. engine/reach.py works out which is which.
"""

from typing import Any

from parallel_ad.core.operation import Builtin
from parallel_ad.core.tensor import Value


class Singular(Builtin):
    """An operation with singular points, at which its rule needs `reach` besides the gradient."""

    #: Which elements of the result can reach the loss: a mask, or a bool for all. With several
    #: results, a tuple. None unless `may_be_singular`.
    reach: Any = None

    def may_be_singular(self, *saved: Value) -> bool:
        raise NotImplementedError
