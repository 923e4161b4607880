"""Keeps BLAS at one thread while the library is at work, and restores the user's setting after.

Overlapping calls into a threaded OpenBLAS can be silently wrong, and its thread count changes
the bits of a result.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from threadpoolctl import OpenBLASController, ThreadpoolController

from parallel_ad.runtime import sync
from parallel_ad.runtime.context import context_variable

T = TypeVar("T")

#: BLAS starts no threads for so few elements, and limiting it costs more than the work.
TINY = 1024
_threading_allowed = context_variable("blas_threading_allowed", default=False)


class _Limit:
    def __init__(self) -> None:
        # Guards every field below.
        self.lock = sync.make_lock()
        self.threads: set[int] = set()
        self.user_settings: dict[str, tuple[Any, int]] = {}
        self.libraries: list[Any] = []
        self.scipy_seen: tuple[bool, bool] | None = None

    def find_libraries(self) -> list[Any]:
        # SciPy brings a BLAS of its own, and a controller sees only what was loaded before it.
        scipy_loaded = (
            "scipy.linalg._fblas" in sys.modules,
            "scipy.linalg.cython_lapack" in sys.modules,
        )
        if scipy_loaded != self.scipy_seen:
            sync.uninterrupted(self._search)  # Its callbacks from C would drop an interrupt.
            self.scipy_seen = scipy_loaded
        return self.libraries

    def _search(self) -> None:
        self.libraries = ThreadpoolController().select(user_api="blas").lib_controllers

    def enter(self, restore_here: list[tuple[Any, int]]) -> None:
        with self.lock:
            self.threads.add(threading.get_ident())
            self._limit_libraries(restore_here)

    def _limit_libraries(self, restore_here: list[tuple[Any, int]]) -> None:
        for library in self.find_libraries():
            if (count := library.get_num_threads()) not in (1, None):
                if _is_per_thread(library):
                    restore_here.append((library, count))
                else:
                    self.user_settings[library.filepath] = library, count
                _set_threads(library, 1)

    def leave(self, restore_here: list[tuple[Any, int]]) -> None:
        with self.lock:
            self.threads.discard(threading.get_ident())
            for library, count in restore_here:
                _set_threads(library, count)
            if not self.threads:
                for library, count in self.user_settings.values():
                    _set_threads(library, count)
                self.user_settings.clear()

    def forget_other_threads(self) -> None:
        self.threads &= {threading.get_ident()}
        if not self.threads:
            self.leave([])


def _is_per_thread(library: Any) -> bool:
    return library.internal_api == "mkl" or getattr(library, "threading_layer", "") == "openmp"


def _set_threads(library: Any, count: int) -> None:
    if sync.WITH_CAN_LEAK_A_LOCK:  # threadpoolctl takes one.
        sync.uninterrupted(partial(_set_and_disown, library, count))
    else:
        _set_and_disown(library, count)


def _set_and_disown(library: Any, count: int) -> None:
    # The first thread to set OpenBLAS's limit owns it, and threadpoolctl ignores the others.
    library.set_num_threads(count)
    if library.get_num_threads() != count:
        OpenBLASController.clear_controlling_thread(force=True)
        library.set_num_threads(count)
    OpenBLASController.clear_controlling_thread()


_limit = _Limit()
sync.hold_across_fork(_limit.lock)  # threadpoolctl and OpenBLAS take locks of their own under it.
sync.after_fork(_limit.forget_other_threads)


def single_threaded(work: Callable[[], T]) -> T:
    """Run `work` with every controllable BLAS at one thread."""
    if _threading_allowed.get() or threading.get_ident() in _limit.threads:
        return work()
    restore_here: list[tuple[Any, int]] = []

    def limited() -> T:
        _limit.enter(restore_here)
        return work()

    return sync.with_cleanup(limited, lambda: _limit.leave(restore_here))


def cover_new_libraries() -> None:
    """Extend a limit that is in force to a BLAS that has just been loaded."""
    with _limit.lock:
        if threading.get_ident() in _limit.threads:
            _limit.enter([])


def describe() -> list[dict[str, Any]]:
    """What threadpoolctl knows of each BLAS that it can control."""
    with _limit.lock:
        return [library.info() for library in _limit.find_libraries()]


@contextmanager
def threaded_blas() -> Iterator[None]:
    """Let BLAS use its own threads in this block, for one huge factorisation.

    Results then depend on BLAS's thread count, and no other thread should compute meanwhile.
    """
    token = _threading_allowed.set(True)
    try:
        yield
    finally:
        _threading_allowed.reset(token)
