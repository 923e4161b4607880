"""Joins the MPI job, keeps its ranks in step, and ends it when one of them fails.

Every collective, and the exit, starts with a fixed-size roll call in which each rank says what it
is about to do. Ranks that have diverged then get an error instead of a hang, and no call waits
longer than the timeout.
"""

import atexit
import math
import os
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from numbers import Real
from typing import Any

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.distributed.cores import allowance, deal
from parallel_ad.distributed.launchers import is_from_mpi_launcher, least_size
from parallel_ad.distributed.requests import Requests
from parallel_ad.runtime import sync
from parallel_ad.runtime.engine import set_workers

_ACTIVITIES = (
    "exit",
    "barrier",
    "broadcast",
    "average_gradients",
    "mean",
    "data_parallel",
    "a sum over the batch",
    "the end of backward",
    "what is not among data_parallel's parameters",
    "an error",
)
_MESSAGE_BYTES = 1 << 30  # Before MPI 4, a count must fit in 32 bits.
_REPORT_SECONDS = 0.2  # mpiexec drops output that it has not yet forwarded when a job aborts.
_DEFAULT_TIMEOUT_SECONDS = 1800.0
# A roll call may wait long for a busy rank, but a transfer goes only as fast as it is polled.
_ROLL_CALL_SPIN_SECONDS, _TRANSFER_SPIN_SECONDS = 1e-3, 1.0


class RankError(RuntimeError):
    """Another rank has raised an error in a call that all were making."""


class World:
    """A job of one rank, in which every exchange is already complete."""

    rank, size = 0, 1
    timeout = _DEFAULT_TIMEOUT_SECONDS
    #: How often the ranks have compared their arrays.
    comparisons = 0

    @contextmanager
    def collective(
        self, activity: str, layout: object = None, weight: float = 1
    ) -> Iterator[Array]:
        """A block that all ranks enter with the same `layout`. Gives every rank's weight."""
        yield np.array([weight], float)

    def total(self, values: Array) -> Array:
        """Replace a C-contiguous array by its sum over the ranks, and return it."""
        return values

    def broadcast(self, arrays: Sequence[Array]) -> None:
        """Overwrite these C-contiguous arrays with rank 0's."""


class MPIWorld(World):
    """A job of several ranks."""

    def __init__(self, mpi: Any) -> None:
        self._mpi, self._process = mpi, os.getpid()
        self._comm = mpi.COMM_WORLD.Dup()  # The program's own messages cannot mix with ours.
        self._sums_comm = mpi.COMM_WORLD.Dup()  # Nor can sums, whose timing differs by rank.
        self._requests, self._sums_open = Requests(), 0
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
    def collective(
        self, activity: str, layout: object = None, weight: float = 1
    ) -> Iterator[Array]:
        with self._lock:
            if not self._in_step:
                raise self._out_of_step()
            self._in_step = False
            mine = [_ACTIVITIES.index(activity), zlib.crc32(repr(layout).encode()), weight]
            roll = self._roll_call(np.array(mine, float), activity)
            if (failed := np.flatnonzero(roll[:, 0] == _ACTIVITIES.index("an error"))).size:
                self._in_step = True
                raise RankError(f"Rank {failed[0]} raised an error before it reached {activity}.")
            if (strays := np.flatnonzero((roll[:, :2] != mine[:2]).any(axis=1))).size:
                theirs = _ACTIVITIES[int(roll[strays[0], 0])]
                how = "has other shapes or dtypes" if theirs == activity else f"reached {theirs}"
                raise RuntimeError(
                    f"Rank {self.rank} reached {activity}, but rank {strays[0]} {how}. All ranks "
                    "must make the same calls in the same order, and take as many steps."
                )
            yield roll[:, 2]
            self._in_step = True

    def report(self, error: Exception) -> None:
        """Make the other ranks' next collective raise too, so that all abandon the call."""
        if not isinstance(error, RankError):
            # The caller's own error says more than any that this raises.
            with suppress(RuntimeError, TimeoutError), self.collective("an error"):
                pass

    def _out_of_step(self) -> RuntimeError:
        return RuntimeError(
            f"Rank {self.rank} fell out of step with the others in an earlier call."
        )

    def _roll_call(self, mine: Array, activity: str) -> Array:
        """Each rank tells each other one, so that those who are missing can be named."""
        roll, start = np.tile(mine, (self.size, 1)), self._requests.start
        others = [rank for rank in range(self.size) if rank != self.rank]
        heard = {rank: start(self._comm.Irecv, roll[rank], rank) for rank in others}
        told = [start(self._comm.Isend, mine, rank) for rank in others]
        if self._requests.unfinished([*heard.values()], self.timeout, _ROLL_CALL_SPIN_SECONDS):
            missing = ", ".join(f"rank {rank}" for rank, request in heard.items() if request)
            raise self._timed_out(f"at {activity} for {missing}")
        self._wait(*told)
        return roll

    def _wait(self, *requests: Any) -> None:
        if self._requests.unfinished(requests, self.timeout, _TRANSFER_SPIN_SECONDS):
            raise self._timed_out("in the middle of an exchange for another rank")

    def _timed_out(self, where: str) -> TimeoutError:
        return TimeoutError(
            f"Rank {self.rank} waited {self.timeout:g} s {where}, which has died or hangs. If it "
            "is only slow, allow more with distributed.init(timeout=seconds)."
        )

    def total(self, values: Array) -> Array:
        self._wait(*self._start_sums(self._comm, values))
        return values

    def _start_sums(self, comm: Any, values: Array) -> list[Any]:
        start, in_place = self._requests.start, self._mpi.IN_PLACE
        return [start(comm.Iallreduce, in_place, piece) for piece in _messages(values.reshape(-1))]

    def start_sum(self, values: Array, attended: bool) -> Callable[[], None]:
        """Start a `total` that runs alongside collectives, and return a function that waits for it.

        Unless it is `attended`, meaning that the caller will wait soon, a thread polls it.
        """
        self._sums_open += 1
        requests = self._start_sums(self._sums_comm, values)
        if not attended:
            self._requests.move_in_background()

        def wait() -> None:
            self._wait(*requests)
            self._sums_open -= 1

        return wait

    def require_no_sums(self) -> None:
        """Raise if a sum was started and never waited for."""
        if self._sums_open:
            raise self._out_of_step()

    def share_runs(self, array: Array, counts: Sequence[int]) -> None:
        """Each rank has filled its own run of the array's rows. Fill in the other ranks'."""
        sizes = [count * math.prod(array.shape[1:]) * array.itemsize for count in counts]
        bounds = np.cumsum([0, *sizes])
        for k, piece in enumerate(_messages(array.reshape(-1).view(np.uint8))):
            shares = np.diff((bounds - k * _MESSAGE_BYTES).clip(0, piece.size)).tolist()
            sent = self._requests.start(self._comm.Iallgatherv, self._mpi.IN_PLACE, [piece, shares])
            self._wait(sent)

    def broadcast(self, arrays: Sequence[Array]) -> None:
        for raw in (array.reshape(-1).view(np.uint8) for array in arrays):
            for piece in _messages(raw):
                self._wait(self._requests.start(self._comm.Ibcast, piece))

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
            self._requests.stop_helping()
            try:
                self.require_no_sums()
                with self.collective("exit"):
                    pass
            except (RuntimeError, TimeoutError) as error:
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


def _messages(flat: Array) -> list[Array]:
    step = max(_MESSAGE_BYTES // flat.itemsize, 1)
    return [flat[start : start + step] for start in range(0, flat.size, step)]


# Guards _world.
_joining = sync.make_lock()
_world: World | None = None


def current_world() -> World:
    global _world
    with _joining:
        _world = _world or _join()
        return _world


def _join() -> World:
    announced, variable = least_size()
    if "mpi4py.MPI" not in sys.modules and announced == 1 and not is_from_mpi_launcher():
        return World()
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise ImportError(
            "This process is a rank of a parallel job, which needs mpi4py: "
            'pip install "parallel-ad[mpi]"'
        ) from error
    if MPI.COMM_WORLD.size < announced:
        raise RuntimeError(
            f"The launcher started {announced} ranks, but mpi4py sees {MPI.COMM_WORLD.size}. Use "
            "the mpiexec of the MPI library that mpi4py loads (`python -m mpi4py --mpi-library`), "
            f"or srun with an --mpi that it supports. The count is from {variable}: unset the "
            "launcher's variables if each process is to train alone."
        )
    if MPI.COMM_WORLD.size == 1:
        return World()
    if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
        raise RuntimeError(
            "parallel_ad calls MPI from several threads, one at a time, but MPI was started with a "
            "thread level below MPI_THREAD_SERIALIZED. Leave mpi4py.rc.threads and "
            "mpi4py.rc.thread_level at their defaults, with an MPI library that supports threads."
        )
    world = MPIWorld(MPI)
    workers = world.fair_workers()
    if not os.environ.get("PARALLEL_AD_WORKERS", "").strip():
        set_workers(workers)
    return world


def init(timeout: float | None = None) -> None:
    """Join the job, and size the default engine to this rank's share of its host's cores.

    From here on, an uncaught exception on any rank ends them all. The other functions call this,
    but call it first thing, so that it covers the whole program. A rank that waits `timeout`
    seconds for another, at first 1,800, raises TimeoutError.
    """
    if timeout is not None:
        if isinstance(timeout, bool) or not isinstance(timeout, Real):
            raise TypeError(f"timeout must be a number of seconds, not {timeout!r}.")
        if not float(timeout) > 0:
            raise ValueError(f"timeout must be above 0 seconds, or math.inf, not {timeout}.")
    world = current_world()
    if timeout is not None:
        world.timeout = float(timeout)


def rank() -> int:
    """This process's number in the job, from 0."""
    return current_world().rank


def size() -> int:
    """How many ranks the job has."""
    return current_world().size
