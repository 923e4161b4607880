"""Tools that test gradients, and look for races in Operations and training loops."""

from parallel_ad.public_names import publish
from parallel_ad.runtime.imports import import_module as _import_module
from parallel_ad.testing.explorer import Exploration, ScheduleFailure, explore, explore_all, replay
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

# The root imports these on first use. An import within a scenario would add switch points to one
# schedule only, so that its seed would not replay.
for _name in (
    *("compiler.jit", "drawing", "profiling.profile", "sharding.data_parallel", "storage"),
    *(f"transforms.{x}" for x in ("checkpoint", "cond", "jacobians", "per_sample", "scan", "vmap")),
    *(f"transforms.{x}" for x in ("associative_scan", "custom.functions", "forward", "switch")),
    *("transforms.while_loop", "integrate", "linalg", "nn", "optim", "optimize", "sparse"),
    *("random", "special", "stats"),
):
    _import_module(f"parallel_ad.{_name}")
publish(__name__)
