"""Learning-rate schedules, with PyTorch's names, arguments and rates."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

from parallel_ad.core.tensor import Value
from parallel_ad.optim.groups import Settings, number
from parallel_ad.optim.optimizer import Optimizer
from parallel_ad.optim.schedule import LRScheduler, Scaling, Schedule, for_group, whole
from parallel_ad.state.effects import effect

__all__ = [
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "ExponentialLR",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "OneCycleLR",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]


def _cosine(start: float, end: float, fraction: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * fraction)) / 2


def _linear(start: float, end: float, fraction: float) -> float:
    return start + (end - start) * fraction


class LambdaLR(LRScheduler):
    """The first rate times `lr_lambda(epoch)`. A list gives each group its own function."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
    ) -> None:
        self._factors = lr_lambda
        super().__init__(optimizer)

    def _rate(self, initial: float, epoch: int, group: int) -> float:
        return initial * float(for_group(self._factors, group, "lr_lambda")(epoch))


class StepLR(Scaling):
    """Multiplies the rate by `gamma` after every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        self._step_size, self._gamma = whole("step_size", step_size), number("gamma", gamma)
        super().__init__(optimizer)

    def _factor(self, epoch: int) -> float:
        return self._gamma ** (epoch // self._step_size)

    def _scaled(self, rate: float, initial: float, epoch: int) -> float:
        # Not a ratio of factors, which underflow in a long run.
        return rate * self._gamma if epoch and epoch % self._step_size == 0 else rate


class ExponentialLR(StepLR):
    """Multiplies the rate by `gamma` at every step."""

    def __init__(self, optimizer: Optimizer, gamma: float) -> None:
        super().__init__(optimizer, 1, gamma)


class MultiStepLR(Scaling):
    """Multiplies the rate by `gamma` at each of the `milestones`."""

    def __init__(self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1) -> None:
        self._milestones = sorted(whole("a milestone", step, 0) for step in milestones)
        self._gamma = number("gamma", gamma)
        super().__init__(optimizer)

    def _factor(self, epoch: int) -> float:
        return self._gamma ** bisect_right(self._milestones, epoch)


class ConstantLR(Scaling):
    """The rate times `factor` for the first `total_iters` steps."""

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5) -> None:
        self._early, self._steps = number("factor", factor), whole("total_iters", total_iters, 0)
        super().__init__(optimizer)

    def _factor(self, epoch: int) -> float:
        return self._early if epoch < self._steps else 1.0


class LinearLR(Scaling):
    """The rate times a factor that goes from `start_factor` to `end_factor`, and then stays."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
    ) -> None:
        self._factors = number("start_factor", start_factor), number("end_factor", end_factor)
        self._steps = whole("total_iters", total_iters)
        super().__init__(optimizer)

    def _factor(self, epoch: int) -> float:
        return _linear(*self._factors, min(epoch / self._steps, 1.0))


class PolynomialLR(Scaling):
    """Falls to zero in `total_iters` steps, as the share of them left raised to `power`."""

    def __init__(self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0) -> None:
        self._steps, self._power = whole("total_iters", total_iters), number("power", power)
        super().__init__(optimizer)

    def _factor(self, epoch: int) -> float:
        return math.pow(max(1 - epoch / self._steps, 0.0), self._power)


class CosineAnnealingLR(Scaling):
    """Half a cosine down to `eta_min` in `T_max` steps. Past that it rises again."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        self._steps, self._floor = whole("T_max", T_max), number("eta_min", eta_min)
        super().__init__(optimizer)

    def _factor(self, epoch: int) -> float:
        return _cosine(1.0, 0.0, epoch / self._steps)


class CosineAnnealingWarmRestarts(LRScheduler):
    """Half cosines down to `eta_min`: one of `T_0` steps, then each `T_mult` times as long."""

    def __init__(
        self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0
    ) -> None:
        self._first, self._growth = whole("T_0", T_0), whole("T_mult", T_mult)
        self._floor = number("eta_min", eta_min)
        super().__init__(optimizer)

    def _rate(self, initial: float, epoch: int, group: int) -> float:
        period = self._first
        while self._growth > 1 and epoch >= period:
            epoch, period = epoch - period, period * self._growth
        return _cosine(initial, self._floor, epoch % period / period)


class OneCycleLR(LRScheduler):
    """Rises to `max_lr` and falls far below its start, while momentum does the opposite.

    After `total_steps` it keeps its last rate.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int,
        *,
        pct_start: float = 0.3,
        anneal_strategy: Literal["cos", "linear"] = "cos",
        cycle_momentum: bool = True,
        base_momentum: float = 0.85,
        max_momentum: float = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
    ) -> None:
        if anneal_strategy not in ("cos", "linear"):
            raise ValueError(f'anneal_strategy must be "cos" or "linear", not {anneal_strategy!r}.')
        if not min(div_factor, final_div_factor) > 0:
            raise ValueError("div_factor and final_div_factor must be above 0.")
        self._strategy = anneal_strategy
        self._max_lr, self._last = max_lr, whole("total_steps", total_steps) - 1
        self._turn = number("pct_start", pct_start, 1.0) * total_steps - 1
        self._factors = 1 / div_factor, 1.0, 1 / div_factor / final_div_factor
        self._momenta = (max_momentum, base_momentum, max_momentum) if cycle_momentum else None
        if cycle_momentum:
            self._governed += ("momentum", "betas")
        super().__init__(optimizer)

    def _curve(self, start: float, end: float, fraction: float) -> float:
        # A pickle of commit a0170d9 has no `_strategy`, but a function that overrides this.
        return (_cosine if self._strategy == "cos" else _linear)(start, end, fraction)

    def _through(self, start: float, middle: float, end: float, epoch: int) -> float:
        if epoch < self._turn:
            return self._curve(start, middle, epoch / self._turn)
        return self._curve(middle, end, min((epoch - self._turn) / (self._last - self._turn), 1.0))

    def _peak(self, group: int) -> float:
        return number("max_lr", for_group(self._max_lr, group, "max_lr"))

    def _rate(self, initial: float, epoch: int, group: int) -> float:
        return self._peak(group) * self._through(*self._factors, epoch)

    def _start(self, settings: Settings, epoch: int, group: int) -> Settings:
        first = self._peak(group) * self._factors[0]
        return {**self._closed_form(settings, epoch, group), "first_cycle_lr": first}

    def _closed_form(self, settings: Settings, epoch: int, group: int) -> Settings:
        change = dict(super()._closed_form(settings, epoch, group))
        if self._momenta is None:
            return change
        momentum = self._through(*self._momenta, epoch)
        if "betas" in settings:
            return change | {"betas": (momentum, settings["betas"][1])}
        return change | {"momentum": momentum}


class SequentialLR(LRScheduler):
    """Follows each of `schedulers` from its own step 0, changing over at the `milestones`."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]
    ) -> None:
        self._parts = list(schedulers)
        self._starts = [0, *(whole("a milestone", step, 0) for step in milestones)]
        if len(self._starts) != len(self._parts) or self._starts != sorted(self._starts):
            raise ValueError(
                f"SequentialLR needs rising milestones, one fewer than its {len(self._parts)} "
                f"schedulers, not {list(milestones)}."
            )
        for part in self._parts:
            if not isinstance(part, LRScheduler) or part.optimizer is not optimizer:
                raise ValueError(
                    "SequentialLR joins schedules of its own optimizer that need no metric, "
                    f"which this {type(part).__name__} is not."
                )
        self._governed = tuple({key: None for part in self._parts for key in part._governed})
        super().__init__(optimizer)

    def _part_at(self, epoch: int) -> tuple[LRScheduler, int]:
        position = bisect_right(self._starts, epoch) - 1
        return self._parts[position], epoch - self._starts[position]

    def _rate(self, initial: float, epoch: int, group: int) -> float:
        part, own_epoch = self._part_at(epoch)
        return part._rate(initial, own_epoch, group)

    def _closed_form(self, settings: Settings, epoch: int, group: int) -> Settings:
        part, own_epoch = self._part_at(epoch)
        return part._closed_form(settings, own_epoch, group)

    def _start(self, settings: Settings, epoch: int, group: int) -> Settings:
        part, _ = self._part_at(epoch)  # Making the parts has changed the rate, which is undone.
        return part._next({**settings, "lr": self._initial(settings)}, 0, group)

    def _next(self, settings: Settings, epoch: int, group: int) -> Settings:
        part, own_epoch = self._part_at(epoch)
        return (part._next if own_epoch else part._closed_form)(settings, own_epoch, group)


class ReduceLROnPlateau(Schedule):
    """Multiplies the rate by `factor` once a metric has not improved for over `patience` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: Literal["min", "max"] = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: Literal["rel", "abs"] = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0.0,
        eps: float = 1e-8,
    ) -> None:
        if mode not in ("min", "max") or threshold_mode not in ("rel", "abs"):
            raise ValueError(
                'ReduceLROnPlateau: mode is "min" or "max" and threshold_mode is "rel" or "abs", '
                f"not {mode!r} and {threshold_mode!r}."
            )
        self._sign, self._relative = 1 if mode == "min" else -1, threshold_mode == "rel"
        self._factor, self._threshold = number("factor", factor, 1), number("threshold", threshold)
        self._patience = whole("patience", patience, 0)
        self._cooldown = whole("cooldown", cooldown, 0)
        self._min_lr, self._eps = min_lr, number("eps", eps)
        super().__init__(
            optimizer, best=self._sign * math.inf, num_bad_epochs=0, cooldown_counter=0
        )

    def step(self, metrics: Value | float) -> None:
        """Report the latest value of the metric, such as a validation loss."""
        effect(lambda metric: self._observe(float(metric)), metrics)

    def _observe(self, metric: float) -> None:
        with self.optimizer._guard.lock:
            progress = dict(self._progress)
            progress["last_epoch"] += 1
            progress["num_bad_epochs"] += 1
            margin, best = self._sign * self._threshold, progress["best"]
            bar = best * (1 - margin) if self._relative else best - margin
            if self._sign * metric < self._sign * bar:
                progress.update(best=metric, num_bad_epochs=0)
            if progress["cooldown_counter"]:
                progress.update(cooldown_counter=progress["cooldown_counter"] - 1, num_bad_epochs=0)
            changes = []
            if progress["num_bad_epochs"] > self._patience:
                progress.update(cooldown_counter=self._cooldown, num_bad_epochs=0)
                changes = [self._reduced(*entry) for entry in enumerate(self.get_last_lr())]
            self._swap(progress, changes, is_step=True)

    def _reduced(self, group: int, rate: float) -> Settings:
        lower = max(rate * self._factor, for_group(self._min_lr, group, "min_lr"))
        return {"lr": lower} if rate - lower > self._eps else {}
