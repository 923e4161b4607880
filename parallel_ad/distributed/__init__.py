"""Data-parallel training over MPI. Without `mpiexec`, the same calls make a job of one rank."""

from parallel_ad.distributed.collectives import average_gradients, barrier, broadcast, mean
from parallel_ad.distributed.training import data_parallel
from parallel_ad.distributed.world import init, rank, size
from parallel_ad.public_names import publish

__all__ = [
    "average_gradients",
    "barrier",
    "broadcast",
    "data_parallel",
    "init",
    "mean",
    "rank",
    "size",
]
publish(__name__)
