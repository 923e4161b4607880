"""Chooses the order of `einsum`'s products, to make the multiplications fewest.

The search is exact for up to `_EXACT` operands, and for any chain of matrices. For more, it takes
the best tree over a few orders of the operands, and then redoes each part of that tree exactly.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

_EXACT, _PART = 9, 7

#: The operands of each product. Its result takes the first one's place.
Order = list[tuple[int, int]]


class _Contraction(NamedTuple):
    """A binary tree of products. Sets of operands and of labels are bit masks."""

    operands: int
    labels: int
    cost: int = 0
    halves: tuple["_Contraction", ...] = ()

    def leaves(self) -> list["_Contraction"]:
        return [leaf for half in self.halves for leaf in half.leaves()] or [self]

    def order(self) -> Order:
        if not self.halves:
            return []
        first, second = sorted(next(_members(half.operands)) for half in self.halves)
        return [*self.halves[0].order(), *self.halves[1].order(), (first, second)]


def _members(mask: int) -> Iterator[int]:
    while mask:
        yield (mask & -mask).bit_length() - 1
        mask &= mask - 1


@functools.lru_cache(maxsize=256)
def cheapest_order(operands: tuple[int, ...], output: int, sizes: tuple[int, ...]) -> Order:
    """The operands and the output are masks of labels, and label k has the length `sizes[k]`."""
    search = _OrderSearch(operands, output, sizes)
    leaves = [_Contraction(1 << k, labels) for k, labels in enumerate(operands)]
    if len(leaves) <= _EXACT:
        return search.exact(leaves).order()
    size = search.size
    guesses = [
        search.greedy(leaves, lambda a, b, both: size(both) - size(a) - size(b)),
        search.greedy(leaves, lambda a, b, _: size(a | b)),
    ]
    trees = [search.in_order(x) for x in (leaves, *(guess.leaves() for guess in guesses))]
    return min(map(search.refined, trees), key=lambda tree: tree.cost).order()


class _OrderSearch:
    def __init__(self, operands: Sequence[int], output: int, sizes: Sequence[int]) -> None:
        def kept(group: int) -> int:
            inside, outside = 0, output
            for k, labels in enumerate(operands):
                if group >> k & 1:
                    inside |= labels
                else:
                    outside |= labels
            return inside & outside

        self.kept = functools.cache(kept)
        self.size = functools.cache(lambda labels: math.prod(sizes[k] for k in _members(labels)))

    def cost(self, pair: tuple[_Contraction, _Contraction]) -> int:
        a, b = pair
        return a.cost + b.cost + self.size(a.labels | b.labels)

    def product(self, pair: tuple[_Contraction, _Contraction]) -> _Contraction:
        group = pair[0].operands | pair[1].operands
        return _Contraction(group, self.kept(group), self.cost(pair), pair)

    def exact(self, parts: Sequence[_Contraction]) -> _Contraction:
        """The best tree, by dynamic programming over the subsets of `parts`."""
        best = {1 << k: part for k, part in enumerate(parts)}

        def splits(group: int) -> Iterator[tuple[_Contraction, _Contraction]]:
            half = others = group & group - 1
            while half:
                yield best[group ^ half], best[half]
                half = half - 1 & others

        for group in range(1, 1 << len(parts)):
            if group not in best:
                best[group] = self.product(min(splits(group), key=self.cost))
        return best[(1 << len(parts)) - 1]

    def in_order(self, parts: Sequence[_Contraction]) -> _Contraction:
        """The best tree that multiplies only neighbours, by the matrix-chain recurrence."""
        best = {(k, k + 1): part for k, part in enumerate(parts)}
        for stop in range(2, len(parts) + 1):
            for start in reversed(range(stop - 1)):
                splits = ((best[start, k], best[k, stop]) for k in range(start + 1, stop))
                best[start, stop] = self.product(min(splits, key=self.cost))
        return best[0, len(parts)]

    def greedy(
        self, parts: Sequence[_Contraction], score: Callable[[int, int, int], int]
    ) -> _Contraction:
        def rank(pair: tuple[_Contraction, _Contraction]) -> int:
            a, b = pair
            return score(a.labels, b.labels, self.kept(a.operands | b.operands))

        while len(parts) > 1:
            pairs = list(itertools.combinations(parts, 2))
            linked = [(a, b) for a, b in pairs if a.labels & b.labels]
            both = self.product(min(linked or pairs, key=rank))
            parts = [both, *(part for part in parts if not part.operands & both.operands)]
        return parts[0]

    def refined(self, tree: _Contraction) -> _Contraction:
        while (better := self._redone(tree)).cost < 0.9 * tree.cost:
            tree = better
        return better

    def _redone(self, tree: _Contraction) -> _Contraction:
        """From the leaves up, reorder exactly the few most expensive products under each node."""
        if not tree.halves:
            return tree
        parts = [self._redone(half) for half in tree.halves]
        while len(parts) < _PART and (inner := [part for part in parts if part.halves]):
            costliest = max(inner, key=lambda part: part.cost)
            parts = [*costliest.halves, *(part for part in parts if part is not costliest)]
        return self.exact(parts)
