"""Divides a host's cores among the ranks that run on it."""

import os
from collections import Counter
from collections.abc import Sequence

from parallel_ad.runtime.cores import available_cores

Allowance = tuple[set[int], int]  # The cores that a rank may run on, and how many at once.


def allowance() -> Allowance:
    count = available_cores()
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(count)), count


def deal(allowances: Sequence[Allowance]) -> list[int]:
    """Each rank's workers: at least one, and otherwise no more in all than there are cores."""
    claims = Counter(core for cores, _ in allowances for core in cores)
    quotas = [count for cores, count in allowances if count < len(cores)]
    shares = [0] * len(allowances)
    # A core that few ranks may use goes first, so that the common ones can even things out.
    for core in sorted(claims, key=lambda core: (claims[core], core)):
        eligible = [rank for rank, (cores, _) in enumerate(allowances) if core in cores]
        shares[min(eligible, key=shares.__getitem__)] += 1
    while quotas and sum(shares) > max(quotas):  # A container's quota covers all of its ranks.
        shares[max(reversed(range(len(shares))), key=shares.__getitem__)] -= 1
    return [max(share, 1) for share in shares]
