"""Gradients that are cheaper to add up together than one at a time."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Self

from parallel_ad.arrays import Array
from parallel_ad.core.node import Node
from parallel_ad.core.tensor import Value


class Deferred:
    """A rule's entry that describes a gradient, of exactly the input's shape, without making it."""

    __slots__ = ()

    #: How many elements this keeps alive until it is added up.
    size: int

    @classmethod
    @abstractmethod
    def total(cls, parts: Sequence[Self], node: Node) -> Value:
        """The sum of the parts, in order, as a new array or Tensor."""

    @classmethod
    def add_into(cls, total: Array, parts: Sequence[Self]) -> bool:
        """Add the parts to an array in place, if this kind can. Says whether it has."""
        return False
