"""Joins the MPI job, keeps its ranks in step, and ends it when one of them fails.

Every exchange starts with a roll call of fixed size, in which each rank says what it is about to
do. So does exiting. Ranks that have gone different ways then get an error instead of a hang.
"""

import atexit
import os
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.distributed.cores import allowance, deal
from parallel_ad.runtime.pool import set_workers
from parallel_ad.threads import sync

# What the launchers of MPICH, Intel MPI, Open MPI, Slurm and Cray put in a rank's environment.
_RANK_VARIABLES = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "PALS_RANKID")
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_ACTIVITIES = ("exit", "barrier", "broadcast", "average_gradients", "mean", "data_parallel")
_MESSAGE_BYTES = 1 << 30  # Before MPI 4, a count must fit in 32 bits.
_REPORT_SECONDS = 0.2  # mpiexec drops output that it has not yet forwarded when a job aborts.


class World:
    """A job of one rank, in which every exchange is already complete."""

    rank, size = 0, 1

    @contextmanager
    def meeting(self, activity: str, layout: object = None, weight: float = 1) -> Iterator[Array]:
        """An exchange that all ranks enter with the same `layout`. Gives every rank's weight."""
        yield np.array([weight], float)

    def start_sum(self, values: Array) -> Callable[[], object]:
        """Replace `values` by the sum over ranks. The function returned waits for that."""
        return lambda: None

    def broadcast(self, arrays: Sequence[Array]) -> None:
        """Overwrite these C-contiguous arrays with rank 0's."""


class _MPIWorld(World):
    def __init__(self, mpi: Any) -> None:
        self._mpi, self._process = mpi, os.getpid()
        self._comm = mpi.COMM_WORLD.Dup()  # The program's own messages cannot mix with ours.
        self.rank, self.size = self._comm.rank, self._comm.size
        # Guards the communicator and _in_step.
        self._lock = sync.make_lock()
        self._in_step = True
        sys.excepthook = self._then_abort(sys.excepthook)
        threading.excepthook = self._then_abort(threading.excepthook)
        atexit.register(self._leave)

    def fair_workers(self) -> int:
        host = self._comm.Split_type(self._mpi.COMM_TYPE_SHARED)
        workers: int = deal(host.allgather(allowance()))[host.rank]
        host.Free()
        return workers

    @contextmanager
    def meeting(self, activity: str, layout: object = None, weight: float = 1) -> Iterator[Array]:
        with self._lock:
            if not self._in_step:
                raise RuntimeError(
                    f"Rank {self.rank} fell out of step with the others in an earlier call."
                )
            self._in_step = False
            mine = [_ACTIVITIES.index(activity), zlib.crc32(repr(layout).encode()), weight]
            roll = np.empty((self.size, 3))
            self._comm.Allgather(np.array(mine, float), roll)
            if (strays := np.flatnonzero((roll[:, :2] != mine[:2]).any(axis=1))).size:
                theirs = _ACTIVITIES[int(roll[strays[0], 0])]
                how = "has other shapes or dtypes" if theirs == activity else f"reached {theirs}"
                raise RuntimeError(
                    f"Rank {self.rank} reached {activity}, but rank {strays[0]} {how}. All ranks "
                    "must make the same calls in the same order, and take as many steps."
                )
            yield roll[:, 2]
            self._in_step = True

    def start_sum(self, values: Array) -> Callable[[], object]:
        wait: Callable[[], object] = self._comm.Iallreduce(self._mpi.IN_PLACE, values).Wait
        return wait

    def broadcast(self, arrays: Sequence[Array]) -> None:
        for raw in (array.reshape(-1).view(np.uint8) for array in arrays):
            for start in range(0, raw.size, _MESSAGE_BYTES):
                self._comm.Bcast(raw[start : start + _MESSAGE_BYTES])

    def _then_abort(self, report: Callable[..., object]) -> Callable[..., None]:
        def hook(*details: Any) -> None:
            try:
                report(*details)
            finally:
                if getattr(details[0], "exc_type", None) is not SystemExit:  # A thread's own exit.
                    self._abort(f"Rank {self.rank} failed.")

        return hook

    def _leave(self) -> None:
        if self._connected():
            try:
                with self.meeting("exit"):
                    pass
            except RuntimeError as error:
                self._abort(str(error))

    def _abort(self, reason: str) -> None:
        if self._connected():
            try:
                print(f"parallel_ad: {reason} Ending the job.", file=sys.stderr, flush=True)
                sys.stdout.flush()
                time.sleep(_REPORT_SECONDS)
            finally:
                self._mpi.COMM_WORLD.Abort(1)

    def _connected(self) -> bool:
        return os.getpid() == self._process and not self._mpi.Is_finalized()


# Guards _world.
_joining = sync.make_lock()
_world: World | None = None


def current_world() -> World:
    global _world
    with _joining:
        _world = _world or _join()
        return _world


def _join() -> World:
    if "mpi4py.MPI" not in sys.modules and not any(name in os.environ for name in _RANK_VARIABLES):
        return World()
    announced = max(int(os.environ.get(name, 1)) for name in _SIZE_VARIABLES)
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise ImportError(
            "This process is a rank of an MPI job, which needs mpi4py: "
            'pip install "parallel-ad[mpi]"'
        ) from error
    if MPI.COMM_WORLD.size < announced:
        raise RuntimeError(
            f"mpiexec started {announced} ranks, but mpi4py sees {MPI.COMM_WORLD.size}. Use the "
            "mpiexec of the MPI library that mpi4py loads: `python -m mpi4py --mpi-library`."
        )
    if MPI.COMM_WORLD.size == 1:
        return World()
    world = _MPIWorld(MPI)
    workers = world.fair_workers()
    if not os.environ.get("PARALLEL_AD_WORKERS", "").strip():
        set_workers(workers)
    return world


def init() -> None:
    """Join the job, and size the default engine to this rank's share of its host's cores.

    From here on, an uncaught exception on any rank ends them all. The other functions call this,
    but call it first thing, so that it covers the whole program.
    """
    current_world()


def rank() -> int:
    """This process's number in the job, from 0."""
    return current_world().rank


def size() -> int:
    """How many ranks the job has."""
    return current_world().size
