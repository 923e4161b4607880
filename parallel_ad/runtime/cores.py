"""How many workers the default engine gets."""

import math
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def _quota() -> float:
    """The container's CPU allowance in cores, from cgroup version 2 or 1."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = " ".join((_CGROUP / name).read_text() for name in names).split()
        except OSError:
            continue
        if quota not in ("max", "-1"):
            return int(quota) / int(period)
    return math.inf


def available_cores() -> int:
    """The smaller of this process's CPU affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.ceil(min(cores or 1, _quota())))


def default_workers() -> int:
    setting = os.environ.get("PARALLEL_AD_WORKERS", "").strip()
    if not setting:
        return available_cores()
    if not setting.isdecimal() or int(setting) < 1:
        raise ValueError(f"PARALLEL_AD_WORKERS must be a whole number from 1, not {setting!r}.")
    return int(setting)
