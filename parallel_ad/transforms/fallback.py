"""Chooses between tracing a body once and running its loop in Python.

The outermost body is traced speculatively. If it is impure, or cannot be traced, nothing has
happened yet, and the Python loop runs instead. That also raises the true error, if there is one.
A body inside another is simply recorded, so its errors reach the outermost one.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from parallel_ad.core.mode import Tracer, current_mode
from parallel_ad.errors import TraceError
from parallel_ad.ir.bodies import Draws
from parallel_ad.ir.eager_recorder import EagerRecorder
from parallel_ad.ir.graph import Graph
from parallel_ad.observation import Impure, speculate
from parallel_ad.ops.checks import UnlessUnlikePython
from parallel_ad.runtime.context import context_variable
from parallel_ad.runtime.signals import raise_if_signalled
from parallel_ad.state.effects import eagerly

T = TypeVar("T")
_trusted_under: ContextVar[Tracer | None] = context_variable("trusted_under", default=None)


@contextmanager
def trusted() -> Iterator[None]:
    """Under `jit`, the block's bodies are known to be pure, as the library's own are."""
    token = _trusted_under.set(current_mode().tracer)
    try:
        yield
    finally:
        _trusted_under.reset(token)


def refuse_draws(draws: Draws, caller: str) -> None:
    """Random numbers are drawn before a loop runs, which needs a known number of runs."""
    if draws.sources:
        raise TraceError(f"{caller} cannot trace a function that draws random numbers.")


def check_draws(body: Graph, draws: Draws, caller: str) -> None:
    """If a traced int overflows, the Python loop takes over, so nothing may be drawn before."""
    if draws.sources and any(step.kind is UnlessUnlikePython for step in body.all_steps()):
        raise TraceError(f"{caller} cannot trace a function that draws and may overflow an int.")


def may_commit_gradients() -> bool:
    """Whether this is a user's outermost body under `jit`, which a `backward()` may go through."""
    mode = current_mode()
    is_followed = mode.tracer is not None and mode.tracer.is_real
    is_users = mode.tracer is not _trusted_under.get()
    return is_followed and is_users and mode.recording and not mode.in_transform


def traced_or_looped(
    caller: str,
    roots: Sequence[object] | None,
    trace: Callable[[], Callable[[], T]],
    loop: Callable[[], T],
    runs_once: bool = False,
) -> T:
    """`trace()()` if that gives what `loop()` would, and otherwise `loop()`.

    `trace` records the body, and returns a function that applies the recording. `roots` are the
    user's functions and their arguments other than arrays, or None for a body of the library, whose
    purity is not checked. If tracing fails, `jit` still follows a body that `runs_once`, but a loop
    runs eagerly, since following would unroll it.
    """
    tracer = current_mode().tracer
    is_outermost = tracer is None or tracer.is_real or isinstance(tracer, EagerRecorder)
    if not is_outermost or (tracer is not None and tracer is _trusted_under.get()):
        return trace()()
    # After tracing, most errors are the loop's own, and the Python loop would only repeat them.
    excusable: tuple[type[Exception], ...] = (Exception,)
    try:
        apply, catches = (trace(), False) if roots is None else speculate(trace, roots)
        if not catches:
            excusable = TraceError, FloatingPointError, Warning
            return apply()
        # A handler may depend on values, or may have caught a TraceError.
        cause = "its body can catch an exception"
    except Impure as impure:
        reason, place = impure.obstacle
        cause = f"its body {reason}" + f" at {place}" * bool(place)
    except excusable as error:
        raise_if_signalled(error)
        cause = str(error).partition(". ")[0].removesuffix(".")
        if not isinstance(error, TraceError):
            cause = f"tracing it raised {type(error).__name__}: {cause}"
    return _in_python(f"runs {caller} in Python, since {cause}", loop, runs_once)


def _in_python(why: str, loop: Callable[[], T], runs_once: bool) -> T:
    tracer = current_mode().tracer
    if tracer is not None and (runs_once or isinstance(tracer, EagerRecorder)):
        tracer.not_replayed(why)
        return loop()
    with eagerly(why):
        return loop()
