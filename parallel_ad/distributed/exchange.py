"""Adds up one set of gradients over the ranks, sending each bucket as soon as it is full."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from parallel_ad.arrays import Array, DType
from parallel_ad.core.node import Leaf
from parallel_ad.core.sparse_gradient import Gradient, SparseGradient, added, of_parts
from parallel_ad.distributed.world import MPIWorld
from parallel_ad.runtime import sync

BUCKET_BYTES = 4 << 20


def wire_dtype(dtype: DType) -> DType:
    """MPI cannot add float16."""
    return np.promote_types(dtype, np.float32)


class _Bucket:
    """One message, with a place for the gradient of each of some leaves of one dtype."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        ends = np.cumsum([math.prod(leaf.shape) for leaf in leaves])
        self.message = np.empty(ends[-1], wire_dtype(leaves[0].dtype))
        pieces = zip(leaves, np.split(self.message, ends[:-1]), strict=True)
        self.places = {leaf: piece.reshape(leaf.shape) for leaf, piece in pieces}

    def pack(self, leaf: Leaf, gradient: Array | None, share: float) -> None:
        if gradient is None:
            self.places[leaf].fill(0)
        else:
            np.multiply(gradient, share, out=self.places[leaf], dtype=self.message.dtype)


def _grouped(leaves: Iterable[Leaf]) -> list[list[Leaf]]:
    """Groups of one dtype, each closed at `BUCKET_BYTES`, in the order of their last leaves."""
    groups: list[list[Leaf]] = []
    filling: dict[DType, tuple[list[Leaf], int]] = {}
    for leaf in leaves:
        group, held = filling.pop(leaf.dtype, ([], 0))
        group.append(leaf)
        if (held := held + math.prod(leaf.shape) * leaf.dtype.itemsize) < BUCKET_BYTES:
            filling[leaf.dtype] = group, held
        else:
            groups.append(group)
    return groups + [group for group, _ in filling.values()]


def planned_groups(leaves: Sequence[Leaf]) -> list[list[Leaf]]:
    """The likely buckets, from this rank's leaves. A backward pass tends to go last to first."""
    return _grouped(leaf for leaf in reversed(leaves) if not _travels_apart(leaf))


def _travels_apart(leaf: Leaf) -> bool:
    """Whether its gradient is likely to be sparse or missing, and so gets no place in a bucket."""
    return leaf.frozen or hasattr(leaf, "store") or isinstance(leaf.grad, SparseGradient)


class Exchange:
    """Each rank makes one within a collective, offers gradients from any thread, and finishes it.

    Buckets leave in one order on every rank, whatever order they fill in. What has no place in
    them is sent at the end.
    """

    def __init__(self, world: MPIWorld, leaves: Sequence[Leaf], share: float) -> None:
        self._world, self._leaves, self._share = world, leaves, share
        world.require_no_sums()
        apart = world.total(np.array([_travels_apart(leaf) for leaf in leaves], np.int64))
        together = [leaf for leaf, count in zip(leaves, apart, strict=True) if not count]
        self._buckets = [_Bucket(group) for group in _grouped(reversed(together))]
        # Guards the fields below.
        self._lock = sync.make_lock()
        self._unclaimed = {leaf: bucket for bucket in self._buckets for leaf in bucket.places}
        self._missing = {bucket: len(bucket.places) for bucket in self._buckets}
        self._waits: list[Callable[[], None]] = []
        self._packed: set[Leaf] = set()
        self._late: dict[Leaf, list[Gradient]] = {leaf: [] for leaf in leaves}

    def offer(self, gradients: Mapping[Leaf, Gradient | None]) -> None:
        """None says that a leaf will have no gradient. The arrays are only read."""
        for leaf, given in gradients.items():
            # A rank without samples may hold NaNs, the mean of nothing, and 0 * NaN is not 0.
            gradient = given if self._share else None
            with self._lock:
                bucket = self._unclaimed.pop(leaf, None)
                dense = None if bucket is None or isinstance(gradient, SparseGradient) else gradient
                if dense is not None:
                    self._packed.add(leaf)
                elif gradient is not None:
                    self._late[leaf].append(gradient)
            if bucket is not None:
                bucket.pack(leaf, dense, self._share)
                self._send_full_buckets(bucket)

    def _send_full_buckets(self, added_to: _Bucket) -> None:
        with self._lock:
            self._missing[added_to] -= 1
            for bucket in self._buckets[len(self._waits) :]:
                if self._missing[bucket]:
                    break
                is_last = bucket is self._buckets[-1]
                self._waits.append(self._world.start_sum(bucket.message, attended=is_last))

    def finish(self) -> dict[Leaf, Gradient]:
        """Within a collective: the sum of `share * grad` for each leaf where any rank had one."""
        self.offer(dict.fromkeys(self._unclaimed))
        for wait in self._waits:
            wait()
        late = {leaf: sum(parts[1:], parts[0]) for leaf, parts in self._late.items() if parts}
        # For each leaf: whether a rank packed it, or has a late array, or rows, and how many.
        world, roll = self._world, np.zeros((len(self._leaves), 3 + self._world.size), np.int64)
        for leaf, entry in zip(self._leaves, roll, strict=True):
            entry[:2] = leaf in self._packed, isinstance(late.get(leaf), np.ndarray | np.generic)
            if isinstance(gradient := late.get(leaf), SparseGradient):
                entry[2], entry[3 + world.rank] = 1, len(gradient.rows)
        places = {leaf: place for bucket in self._buckets for leaf, place in bucket.places.items()}
        sums: dict[Leaf, Gradient] = {}
        for leaf, entry in zip(self._leaves, world.total(roll).tolist(), strict=True):
            found: list[Gradient] = []
            if entry[0]:
                found.append(places[leaf].astype(leaf.dtype, copy=False))
            if entry[1]:
                found.append(self._sum_of_arrays(leaf, late.get(leaf)))
            if entry[2]:
                found.append(self._sum_of_rows(leaf, late.get(leaf), entry[3:]))
            for gradient in found:
                sums[leaf] = added(sums[leaf], gradient) if leaf in sums else gradient
        return sums

    def _sum_of_arrays(self, leaf: Leaf, mine: Gradient | None) -> Array:
        bucket = _Bucket([leaf])
        bucket.pack(leaf, None if isinstance(mine, SparseGradient) else mine, self._share)
        self._world.total(bucket.message)
        return bucket.places[leaf].astype(leaf.dtype, copy=False)

    def _sum_of_rows(self, leaf: Leaf, mine: Gradient | None, counts: list[int]) -> SparseGradient:
        rows = np.empty(sum(counts), np.int64)
        values = np.empty((len(rows), leaf.shape[1]), leaf.dtype)
        if isinstance(mine, SparseGradient):
            start = sum(counts[: self._world.rank])
            own = slice(start, start + len(mine.rows))
            rows[own], values[own] = mine.rows, mine.values * self._share
        self._world.share_runs(rows, counts)
        self._world.share_runs(values, counts)
        return of_parts([(rows, values)], leaf.shape)
