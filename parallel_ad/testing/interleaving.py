"""One run of a scenario on real threads that take turns, so that a strategy decides every switch.

Exactly one thread runs, and is said to hold the baton. It passes that on at a switch point, when it
would block, or when it ends. So the state here needs no lock.
"""

import queue
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from contextvars import Context
from typing import Any, Protocol

from parallel_ad.native import extension

# A thread that passes this many switch points in a row may be polling, and must let others run.
LONGEST_TURN = 10_000
MAX_SWITCH_POINTS = 2_000_000
_MOST_TIMEOUTS = 1000
_EXPLORER_MODULES = {
    f"{__package__}.{name}" for name in ("interleaving", "switch_points", "threads")
}


class Strategy(Protocol):
    def choose(self, step: int, ready: Sequence[int], running: int | None) -> int:
        """Which of `ready` runs next. `running` is None if that thread cannot go on."""

    def next_stop(self, step: int) -> int:
        """The next step at which to ask again, even if no thread has become ready."""

    def demote(self, thread: int, step: int) -> None:
        """Prefer the others to a thread that has had a long turn."""


class ThreadSwitch:
    # Not a NamedTuple, whose generated code would get switch points, as a `python -c` script does.
    def __init__(self, step: int, thread: int, chosen: bool, description: str) -> None:
        self.step, self.thread, self.description = step, thread, description
        #: False if the thread is the default, the first of `ready`. A seed lists only the others.
        self.chosen = chosen


class Stuck(AssertionError):
    """The scenario cannot finish under this schedule."""


class _Unwind(BaseException):
    """Ends the threads of a run that is stuck."""


class _Current(threading.local):
    actor: "Actor | None" = None


current = _Current()


class Actor:
    """A thread of the scenario."""

    def __init__(self, run: "ScenarioRun", work: Callable[[], object], name: str) -> None:
        self.run, self.number, self._work = run, len(run.actors), work
        self.name = f"thread {self.number} ({name})"
        self.done = False
        self.waits_for: object = None
        self.waits_at = ""
        #: What it is doing in native code, and whether it sleeps there for want of work.
        self.doing, self.is_idle = "", False
        self._baton: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._live, name=self.name, daemon=True)

    def resume(self) -> None:
        if self.thread.ident is None:
            self.thread.start()
        else:
            self._baton.put(None)

    def pause(self) -> None:
        self._baton.get()

    def wait_for(self, resource: object) -> None:
        """Let others run until one calls `wake(resource)`."""
        if not self.run.stuck:
            self.waits_for, self.waits_at = resource, self.position()
            self.run.switch(self, "waits")
        if self.run.stuck:
            raise _Unwind

    # native/scheduler/explorer.c calls these three. They cannot raise, so when the run is
    # stuck they act as if a sleep had timed out, and the native code goes on to its end.

    def reach(self, doing: str) -> None:
        self.doing = doing
        with suppress(_Unwind):
            self.run.point(self)
        self.doing = ""

    def doze(self, doing: str, bell: int, is_idle: bool) -> None:
        self.doing, self.is_idle = doing, is_idle
        if not self.run.stuck:
            self.waits_for, self.waits_at = (
                self.run.bells.setdefault(bell, object()),
                self.position(),
            )
        elif self.run.abandon_if_hopeless():
            self.pause()  # Never resumed.
        self.run.switch(self, "waits", yields=True)
        self.doing, self.is_idle = "", False

    def ring(self, bell: int) -> None:
        if bell in self.run.bells:
            self.run.wake(self.run.bells[bell])

    def position(self) -> str:
        """Where this thread is, outside the explorer. Only the thread itself may call it."""
        frame: Any = sys._getframe(1)
        while frame.f_globals.get("__name__") in _EXPLORER_MODULES and frame.f_back:
            frame = frame.f_back
        line = f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"
        return f"the native point where it {self.doing}" if self.doing else line

    def join(self, others: Sequence["Actor"]) -> None:
        for other in others:
            while not other.done:
                self.wait_for(other)

    def _live(self) -> None:
        current.actor = self
        extension.report_to(self)
        try:
            Context().run(self.run.traced, self._work)
        except BaseException as error:
            self.run.error = self.run.error or error
        extension.report_to(None)
        current.actor, self.done = None, True
        del self._work
        self.run.wake(self)
        self.run.switch(self, "ends")


class ScenarioRun:
    def __init__(
        self,
        strategy: Strategy,
        traced: Callable[[Callable[[], object]], object],
        holds_real_lock: Callable[[], bool],
    ) -> None:
        self.actors: list[Actor] = []
        self.switches: list[ThreadSwitch] = []
        #: What a native sleeper waits for, by the address of its bell.
        self.bells: dict[int, object] = {}
        self.step = 0
        self.stuck = False
        self._timeouts_left = _MOST_TIMEOUTS
        self.error: BaseException | None = None
        self.traced = traced
        self._strategy, self._holds_real_lock = strategy, holds_real_lock
        self._next_stop = self._turn_began = 0
        self._finished = threading.Event()

    def play(self, scenario: Callable[[], object], timeout: float) -> None:
        """Run until every thread has ended. What went wrong, if anything, is then in `error`."""
        self.spawn(scenario, "scenario").resume()
        seen = -1
        try:
            while not self._finished.wait(timeout):
                if seen == self.step:
                    self._give_up_on_blocked_thread(timeout)
                    return
                seen = self.step
        except KeyboardInterrupt:
            self._finished.wait(1)  # So that no thread outlives the explorer's replacements.
            raise
        # From Python 3.13, a thread that is not joined keeps its stack until it is collected.
        for actor in self.actors if self._timeouts_left else ():
            actor.thread.join(timeout)

    def abandon_if_hopeless(self) -> bool:
        """Count a native sleep of a stuck run. After too many, abandon its threads."""
        self._timeouts_left -= 1
        if not self._timeouts_left:
            self._finished.set()
        return not self._timeouts_left

    def spawn(self, work: Callable[[], object], name: str) -> Actor:
        self.actors.append(actor := Actor(self, work, name))
        self._next_stop = 0
        return actor

    def wake(self, resource: object) -> None:
        for actor in self.actors:
            if actor.waits_for is resource:
                actor.waits_for, self._next_stop = None, 0

    def point(self, actor: Actor) -> None:
        self.step += 1
        if self.step < self._next_stop:
            return
        if self.step > MAX_SWITCH_POINTS:
            self._declare_stuck(f"No end after {MAX_SWITCH_POINTS:,} switch points.")
            self.step = 0
            raise _Unwind
        if not self.stuck:
            self.switch(actor, "is preempted")

    def switch(self, actor: Actor, verb: str, yields: bool = False) -> None:
        """Pass the baton if the strategy says so, and return when `actor` has it again."""
        can_go_on = not actor.done and actor.waits_for is None
        self.step += not can_go_on
        ready = self._ready_after(actor)
        if not ready:
            self._finished.set()
            return
        keeps_turn = not yields and self.step - self._turn_began < LONGEST_TURN
        if can_go_on and (len(ready) == 1 or keeps_turn):
            running = actor.number
        else:
            running, ready = None, ready[can_go_on:]
            if can_go_on:
                self._strategy.demote(actor.number, self.step)
        number = ready[0] if self.stuck else self._strategy.choose(self.step, ready, running)
        if number == actor.number:
            self._plan_next_stop()
            return
        if can_go_on and self._holds_real_lock():
            self._next_stop = 0  # Another thread could block on it without the explorer knowing.
            return
        if not self.stuck:
            place = "" if actor.done else f" at {actor.position() if can_go_on else actor.waits_at}"
            description = f"{actor.name} {verb}{place}"
            self.switches.append(ThreadSwitch(self.step, number, number != ready[0], description))
        self._turn_began = self.step
        self._plan_next_stop()
        self.actors[number].resume()
        if not actor.done:
            actor.pause()

    def _plan_next_stop(self) -> None:
        turn_ends = self.step + LONGEST_TURN - (self.step - self._turn_began) % LONGEST_TURN
        self._next_stop = min(self._strategy.next_stop(self.step), turn_ends)

    def _ready_after(self, actor: Actor) -> list[int]:
        """The threads that can run, in a circle that starts at `actor`."""
        circle = self.actors[actor.number :] + self.actors[: actor.number]
        alive = [other for other in circle if not other.done]
        if all(other.is_idle for other in alive):
            for other in alive:
                other.waits_for = None
        elif all(other.waits_for is not None for other in alive):
            waits = "".join(f"\n  {other.name} waits at {other.waits_at}" for other in alive)
            self._declare_stuck(f"Deadlock:{waits}")
        return [other.number for other in alive if other.waits_for is None]

    def _declare_stuck(self, why: str) -> None:
        if not self.stuck:
            self.stuck, cause, self.error = True, self.error, Stuck(why)
            self.error.__cause__ = cause
        for actor in self.actors:
            actor.waits_for = None

    def _give_up_on_blocked_thread(self, timeout: float) -> None:
        actor = self.actors[self.switches[-1].thread if self.switches else 0]
        frame = sys._current_frames().get(actor.thread.ident or 0)
        stack = "".join(traceback.format_stack(frame, limit=4)) if frame else ""
        self.stuck = True
        self.error = TimeoutError(
            f"{actor.name} reached no switch point for {timeout:g} seconds. It may wait for "
            "something that the explorer cannot see. Make Parameters inside the scenario, locks "
            f"with testing.make_lock, and threads with testing.concurrently.\n{stack}"
        )


class ExploredLock:
    """Makes a scenario's thread pass the baton instead of blocking. To others it is a real lock."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if (actor := current.actor) is None or not blocking:
            return bool(self._real.acquire(blocking, timeout))
        actor.run.point(actor)  # One line may take several locks.
        while not self._real.acquire(False):
            actor.wait_for(self)
        return True

    __enter__ = acquire

    def release(self) -> None:
        self._real.release()
        if (actor := current.actor) is not None:
            actor.run.wake(self)

    def __exit__(self, *_: object) -> None:
        self.release()

    def _is_owned(self) -> bool:
        return bool(self._real._is_owned())


class ExploredMailbox:
    """Never times out, so a lost wake-up shows as a deadlock."""

    def __init__(self, run: ScenarioRun) -> None:
        self._run, self._messages = run, 0

    def put(self, _: None) -> None:
        self._messages += 1
        self._run.wake(self)

    def get(self, timeout: float | None = None) -> None:
        assert current.actor is not None
        while not self._messages:
            current.actor.wait_for(self)
        self._messages -= 1


class ExploredPool(Executor):
    def __init__(self, run: ScenarioRun) -> None:
        self._run = run
        self._helpers: list[Actor] = []

    def submit(self, work: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._helpers.append(self._run.spawn(work, "helper"))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if wait and current.actor is not None:
            current.actor.join(self._helpers)
