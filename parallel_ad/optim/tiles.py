"""Shares a step's elementwise updates over the pool, in pieces that follow from shapes alone."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

from parallel_ad.arrays import Array
from parallel_ad.runtime.tasks import spread

#: Called as `rule(grad, weight, *buffers, new_weight, *new_buffers)`.
Rule: TypeAlias = Callable[..., None]
#: A rule and its arrays, which have one shape. Those that it writes are C-contiguous.
Update: TypeAlias = tuple[Rule, Sequence[Array]]

TILE = 1 << 16  # Elements. A rule's temporaries of this size stay in a core's cache.
WORTH_THREADS = 4 * TILE


def run_updates(updates: Sequence[Update]) -> None:
    if sum(arrays[0].size for _, arrays in updates) < WORTH_THREADS:
        _run(updates)
    else:
        spread([partial(_run, bundle) for bundle in _bundles(updates)])


def _run(updates: Sequence[Update]) -> None:
    for rule, arrays in updates:
        rule(*arrays)


def _bundles(updates: Sequence[Update]) -> Iterator[list[Update]]:
    """Large updates cut up and small ones gathered, to about a tile each."""
    bundle: list[Update] = []
    gathered = 0
    for rule, arrays in updates:
        if (size := arrays[0].size) > TILE:
            flat = [array.reshape(-1) for array in arrays]
            for start in range(0, size, TILE):
                yield [(rule, [array[start : start + TILE] for array in flat])]
            continue
        bundle.append((rule, arrays))
        gathered += size
        if gathered >= TILE:
            yield bundle
            bundle, gathered = [], 0
    if bundle:
        yield bundle
