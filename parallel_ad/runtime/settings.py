"""Per-thread settings that change results, yet are not context variables.

They are the processor's rounding and flush-to-zero modes, and `scipy.special.errstate`. A helper
takes them from its caller, or a result would depend on the thread that happened to compute it.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

from parallel_ad.runtime import blas, sync

# PyDLL keeps the GIL, which these short calls would otherwise have to win back.
_c_library = ctypes.PyDLL("ucrtbase" if sys.platform == "win32" else None)
_FloatEnvironment = ctypes.c_uint64 * 16  # Room for any platform's fenv_t.


def _special_actions() -> dict[str, str]:
    geterr: Any = getattr(sys.modules.get("scipy.special"), "geterr", dict)
    actions: dict[str, str] = geterr()
    return actions


def is_special(ufunc: object) -> bool:
    """Whether `scipy.special.errstate` may apply to it."""
    return ufunc in _special_ufuncs(sys.modules.get("scipy.special._ufuncs"))


@functools.cache
def _special_ufuncs(module: object) -> set[object]:
    return set(filter(callable, getattr(module, "__dict__", {}).values()))


def special_errors_are_reported() -> bool:
    """Whether this thread asks `scipy.special` to warn or raise where by default it does not."""
    actions = _special_actions()
    actions.pop("memory", None)
    return not {"ignore"}.issuperset(actions.values())


class ThreadSettings:
    """A snapshot of the calling thread's settings."""

    def __init__(self) -> None:
        self._float_environment = _FloatEnvironment()
        _c_library.fegetenv(self._float_environment)
        self._special_actions = _special_actions()

    def run(self, work: Callable[[], object]) -> None:
        """Run `work` under these settings, with BLAS at one thread, then restore the thread's."""
        own = ThreadSettings()

        def adopted() -> None:
            self._adopt()
            blas.single_threaded(work)

        sync.with_cleanup(adopted, own._adopt)

    def _adopt(self) -> None:
        _c_library.fesetenv(self._float_environment)
        if self._special_actions and self._special_actions != _special_actions():
            sys.modules["scipy.special"].seterr(**self._special_actions)
