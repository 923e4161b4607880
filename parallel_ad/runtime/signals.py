"""Distinguishes an exception from a signal's handler, such as a timeout, from a real failure."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_tb

_LIBRARIES = ("parallel_ad.", "numpy.")


def raise_if_signalled(error: BaseException) -> None:
    """Raise `error` if a signal's handler raised it. Call this before swallowing an exception."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    codes = [
        x.f_code for x in frames if not str(x.f_globals.get("__name__")).startswith(_LIBRARIES)
    ]
    if codes and any(_code_of(signal.getsignal(x)) in codes for x in signal.valid_signals()):
        raise error


@contextmanager
def ignoring(kind: type[Exception]) -> Iterator[None]:
    """`contextlib.suppress`, except for what a handler raised."""
    try:
        yield
    except kind as error:
        raise_if_signalled(error)


def _code_of(handler: object) -> object:
    """The code object of a function, a method, a `partial` or a callable object."""
    while hasattr(handler, "func"):
        handler = handler.func
    if not hasattr(handler, "__code__") and callable(handler):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)
