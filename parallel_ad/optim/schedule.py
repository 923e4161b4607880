"""What all learning-rate schedules share: an atomic step, and state that can be saved."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

from parallel_ad.core.tensor import not_replayed
from parallel_ad.optim.groups import Settings, checked
from parallel_ad.optim.optimizer import Optimizer
from parallel_ad.runtime import sync
from parallel_ad.state.effects import effect
from parallel_ad.state.iterations import EVERY_STEP, Assignment

T = TypeVar("T")


class Schedule:
    """Changes an optimizer's settings, together with its own progress, under their one lock."""

    _governed: tuple[str, ...] = ("lr", "initial_lr", "first_cycle_lr")

    def __init__(self, optimizer: Optimizer, **progress: float) -> None:
        not_replayed("makes a schedule")
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"{type(self).__name__} needs an optimizer first, not {type(optimizer).__name__}."
            )
        self.optimizer = optimizer
        # Replaced whole, under the optimizer's guard.
        self._progress: dict[str, Any] = {"last_epoch": 0, **progress}
        self._written: Sequence[Settings] = ()
        self._key = object()  # The optimizer holds this, as holding the schedule makes a cycle.
        with optimizer._guard.lock:
            optimizer._intervals = {**optimizer._intervals, self._key: EVERY_STEP}

    @property
    def last_epoch(self) -> int:
        """How many times `step` has been called."""
        not_replayed("reads `last_epoch`")
        return int(self._progress["last_epoch"])

    def get_last_lr(self) -> list[float]:
        """Each group's rate for the next step."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        """The schedule's progress, and for each setting that it governs a list over the groups."""
        not_replayed("calls `state_dict`")
        with self.optimizer._guard.lock:
            progress, groups = self._progress, self._settings()
        shared = [key for key in self._governed if all(key in group for group in groups)]
        return progress | {key: [group[key] for group in groups] for key in shared}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the progress and the rates, before or after the optimizer's own state."""
        not_replayed("calls `load_state_dict`")
        progress = self._progress_in(state_dict)
        saved = {key: state_dict[key] for key in self._governed if key in state_dict}
        count = len(self.optimizer.param_groups)
        for key, values in saved.items():
            if len(values) != count:
                raise ValueError(
                    f"The state has {key} for {len(values)} groups, but this optimizer has {count}."
                )
        changes: Sequence[Settings] = [{key: saved[key][k] for key in saved} for k in range(count)]
        if not saved:
            changes = self._inferred(progress["last_epoch"])
        with self.optimizer._guard.lock:
            self._swap(progress, changes, is_step=False)

    def _progress_in(self, state_dict: Mapping[str, Any]) -> dict[str, Any]:
        if missing := self._progress.keys() - state_dict.keys():
            raise ValueError(
                f"The state is not that of {type(self).__name__}: it lacks {sorted(missing)}."
            )
        return {key: type(value)(state_dict[key]) for key, value in self._progress.items()}

    def _inferred(self, epoch: int) -> Sequence[Settings]:
        """The settings to load with a state that holds no rates, as PyTorch's does."""
        return []

    def _settings(self) -> list[Settings]:
        return [group._settings for group in self.optimizer.param_groups]

    def _swap(self, progress: dict[str, Any], changes: Sequence[Settings], is_step: bool) -> None:
        """Needs the optimizer's guard."""
        pairs = list(zip(self.optimizer.param_groups, changes, strict=False))
        written = [checked({**group._settings, **change}) for group, change in pairs]
        swaps: list[Assignment] = [(self, "_progress", progress), (self, "_written", written)]
        swaps += [(group, "_settings", new) for (group, _), new in zip(pairs, written, strict=True)]
        if is_step:
            self.optimizer._note_schedule_step(swaps, self._key)
        sync.assign_all(swaps)


class LRScheduler(Schedule, ABC):
    """A schedule that needs no metric. Each step sets the rate anew, from the group's first one.

    Subclasses set their attributes before they call this constructor, which applies step 0.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        # As in PyTorch, the schedules made after a OneCycleLR take its first rate for the group's.
        self._after_cycle = "first_cycle_lr" in optimizer.param_groups[0]._settings
        self._move(0, self._start)

    @abstractmethod
    def _rate(self, initial: float, epoch: int, group: int) -> float:
        """The rate of the group at that position after `epoch` steps, if nothing else sets it."""

    def _closed_form(self, settings: Settings, epoch: int, group: int) -> Settings:
        """All that the schedule has set after `epoch` steps, if nothing else has set anything."""
        rate = self._rate(self._initial(settings), epoch, group)
        return {"initial_lr": settings.get("initial_lr", settings["lr"]), "lr": rate}

    def _initial(self, settings: Settings) -> float:
        initial = settings.get("initial_lr", settings["lr"])
        return float(settings.get("first_cycle_lr", initial) if self._after_cycle else initial)

    def _next(self, settings: Settings, epoch: int, group: int) -> Settings:
        """What step number `epoch` changes."""
        return self._closed_form(settings, epoch, group)

    def _start(self, settings: Settings, epoch: int, group: int) -> Settings:
        """What making the schedule changes."""
        return self._next(settings, epoch, group)

    def step(self) -> None:
        """Move on to the next rate. Every call counts once, from whichever thread."""
        effect(lambda: self._move(1, self._next))

    def _move(self, steps: int, change: Callable[[Settings, int, int], Settings]) -> None:
        while True:  # A rate may come from the user's code, which must run with no lock held.
            progress, settings = self._progress, self._settings()
            epoch = progress["last_epoch"] + steps
            changes = [change(old, epoch, group) for group, old in enumerate(settings)]
            with self.optimizer._guard.lock:
                if self._progress is progress and self._are_current(settings):
                    self._swap({"last_epoch": epoch}, changes, is_step=steps > 0)
                    return

    def _inferred(self, epoch: int) -> Sequence[Settings]:
        # Rates set after this schedule's, as by loading the optimizer, are the ones meant.
        written = self._written if self._are_current(self._written) else []
        return [self._closed_form(old, epoch, group) for group, old in enumerate(written)]

    def _are_current(self, settings: Sequence[Settings]) -> bool:
        return all(map(operator.is_, self._settings(), settings))


class Scaling(LRScheduler):
    """Each step scales the rate that it finds, so other schedules and assigned rates compound."""

    _floor = 0.0  # What is scaled is the rate's height above this.

    @abstractmethod
    def _factor(self, epoch: int) -> float:
        """The product of the scalings up to step number `epoch`."""

    def _rate(self, initial: float, epoch: int, group: int) -> float:
        return self._floor + (initial - self._floor) * self._factor(epoch)

    def _next(self, settings: Settings, epoch: int, group: int) -> Settings:
        initial, rate = self._initial(settings), settings["lr"]
        untouched = rate == (self._rate(initial, epoch - 1, group) if epoch else initial)
        if untouched or "initial_lr" not in settings:  # A group that was added since catches up.
            return self._closed_form(settings, epoch, group)  # No rounding errors add up.
        return {"lr": self._scaled(rate, initial, epoch)}

    def _scaled(self, rate: float, initial: float, epoch: int) -> float:
        before, after = self._factor(epoch - 1) if epoch else 1.0, self._factor(epoch)
        if before == after:
            return rate
        if before == 0:  # A rate of zero cannot be scaled up, so the change is added.
            return rate + (initial - self._floor) * after
        # Below its floor, a rate falls as the factor rises. It must stop at zero.
        return max(self._floor + (rate - self._floor) * (after / before), 0.0)


def whole(name: str, value: Any, least: int = 1) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be a whole number from {least}, not {value!r}.")
    return operator.index(value)


def for_group(values: T | Sequence[T], group: int, name: str) -> T:
    """A setting that is either one value for all groups or a list with one for each."""
    if not isinstance(values, list | tuple):
        return cast(T, values)
    if group >= len(values):
        raise ValueError(f"{name} lists {len(values)} values, but the optimizer has more groups.")
    return cast(T, values[group])
