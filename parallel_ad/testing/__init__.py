"""Tools that test gradients, and look for races in Operations and training loops."""

from parallel_ad.testing.explorer import (
    Exploration,
    ScheduleFailure,
    explore,
    explore_all,
    replay,
)
from parallel_ad.testing.gradients import check_grads
from parallel_ad.testing.threads import concurrently, make_lock

__all__ = [
    "Exploration",
    "ScheduleFailure",
    "check_grads",
    "concurrently",
    "explore",
    "explore_all",
    "make_lock",
    "replay",
]
