"""What all learning-rate schedules share: an atomic step, and state that can be saved."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from parallel_ad.graph.effects import effect, refuse_replay
from parallel_ad.optim.groups import Assignment, Settings, checked
from parallel_ad.optim.optimizer import Optimizer
from parallel_ad.threads import sync


class Schedule:
    """Changes an optimizer's settings, together with its own progress, under their one lock."""

    def __init__(self, optimizer: Optimizer, **progress: float) -> None:
        refuse_replay("making a schedule")
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"{type(self).__name__} needs an optimizer first, not {type(optimizer).__name__}."
            )
        self.optimizer = optimizer
        # Replaced whole, under the optimizer's guard.
        self._progress: dict[str, Any] = {"last_epoch": 0, **progress}

    @property
    def last_epoch(self) -> int:
        """How many times `step` has been called."""
        refuse_replay("reading last_epoch")
        return int(self._progress["last_epoch"])

    def get_last_lr(self) -> list[float]:
        """Each group's rate for the next step."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        """The schedule's progress. The rates themselves are in the optimizer's state."""
        refuse_replay("state_dict()")
        return dict(self._progress)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        refuse_replay("load_state_dict()")
        with self.optimizer._guard.lock:
            sync.assign_all(self._restoring(state_dict))

    def _restoring(self, state_dict: Mapping[str, Any]) -> list[Assignment]:
        if missing := self._progress.keys() - state_dict.keys():
            raise ValueError(
                f"The state is not that of {type(self).__name__}: it lacks {sorted(missing)}."
            )
        progress = {key: type(value)(state_dict[key]) for key, value in self._progress.items()}
        return [(self, "_progress", progress)]

    def _swap(self, progress: dict[str, Any], changes: list[Settings]) -> None:
        """Needs the optimizer's guard. A group added since `changes` was made keeps its rate."""
        swaps: list[Assignment] = [
            (group, "_settings", checked({**group._settings, **change}))
            for group, change in zip(self.optimizer.param_groups, changes, strict=False)
        ]
        sync.assign_all([*swaps, (self, "_progress", progress)])


class LRScheduler(Schedule, ABC):
    """A schedule whose rates follow from each group's first rate and the count of steps alone.

    Subclasses set their attributes before they call this constructor, which applies step 0.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self._advance(0)

    @abstractmethod
    def _rate(self, initial: float, epoch: int, group: int) -> float:
        """The rate of the group at that position, after `epoch` steps."""

    def _change(self, settings: Settings, epoch: int, group: int) -> dict[str, Any]:
        initial = settings.get("initial_lr", settings["lr"])
        return {"initial_lr": initial, "lr": self._rate(initial, epoch, group)}

    def step(self) -> None:
        """Move on to the next rate. Every call counts once, from whichever thread."""
        effect(self._advance)

    def _advance(self, steps: int = 1) -> None:
        while True:  # A rate may come from the user's code, which must run with no lock held.
            progress = self._progress
            epoch = progress["last_epoch"] + steps
            changes: list[Settings] = [
                self._change(group._settings, epoch, index)
                for index, group in enumerate(self.optimizer.param_groups)
            ]
            with self.optimizer._guard.lock:
                if self._progress is progress:
                    self._swap({"last_epoch": epoch}, changes)
                    return


def whole(name: str, value: Any, least: int = 1) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be a whole number from {least}, not {value!r}.")
    return operator.index(value)


def for_group(values: Any, group: int, name: str) -> Any:
    """A setting that is either one value for all groups or a list with one for each."""
    if not isinstance(values, list | tuple):
        return values
    if group >= len(values):
        raise ValueError(f"{name} lists {len(values)} values, but the optimizer has more groups.")
    return values[group]
