"""Runs a function under a follower, from its arguments to its results."""

from collections.abc import Callable
from functools import partial
from typing import Any

from parallel_ad.compiler.following.arguments import Arguments
from parallel_ad.compiler.following.follower import Following
from parallel_ad.compiler.following.results import CallResults
from parallel_ad.core.mode import Mode, changed_mode, current_mode, restoring_mode
from parallel_ad.observation import Observation
from parallel_ad.runtime import sync


def follow(
    call: Following,
    function: Callable[..., Any],
    given: tuple[tuple[Any, ...], dict[str, Any]],
    leaves: list[Any],
    observation: Observation | None = None,
) -> Any:
    """`given` is the positional and the keyword arguments, and `leaves` the same, flat."""
    arguments, results = Arguments(call, given, leaves), None
    modes: list[Mode] = []

    def run() -> Any:
        return function(*arguments.args, **arguments.kwargs)

    def work() -> Any:
        nonlocal results
        changed_mode(tracer=call, watcher=None).__enter__()
        modes.append(current_mode())
        call.open()
        try:
            try:
                results = CallResults(call, [observation.run(run) if observation else run()])
            finally:
                arguments.release()
            return results.compute()
        except KeyboardInterrupt:
            raise
        except BaseException:
            call.abort()
            raise

    def close() -> None:
        for mode in modes:  # A copy of the context may outlive the call, as a task's does.
            mode.tracer = None
        call.close(results is None or results.has_live_graph)

    result = sync.with_cleanup(partial(restoring_mode, work), close)
    assert results is not None
    results.settle_fields()
    return result
