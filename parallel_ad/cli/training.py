"""A network being fitted to data, and its checkpoint, which holds all but the data."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np

from parallel_ad import optim
from parallel_ad.architecture.documents import Document
from parallel_ad.architecture.loading import Examination
from parallel_ad.arrays import Array
from parallel_ad.cli.samples import LearningTask, Samples
from parallel_ad.compiler.jit import jit
from parallel_ad.core.mode import no_grad
from parallel_ad.core.tensor import Tensor, Value
from parallel_ad.storage import load_checkpoint, save_checkpoint
from parallel_ad.tables.files import TableReading

# Increase this when a field changes its meaning, and keep reading the earlier versions.
FORMAT_VERSION = 1
_KEY = "trained_architecture"
_PREDICTION_BATCH = 512
_TINY = 1e-12
LOSSES: dict[str, Callable[[Value, Value], Value]] = {
    "mse": lambda y, target: (y - target) * (y - target),
    "mae": lambda y, target: np.abs(y - target),
    "cross-entropy": lambda p, y: -(y * np.log(p + _TINY) + (1 - y) * np.log(1 - p + _TINY)),
}


@dataclass
class Recipe:
    """The settings of training. Checkpoints store these fields by name."""

    loss: str = "mse"
    holdout: float = 0.2
    batch_size: int = 32
    learning_rate: float = 0.003
    clip_norm: float = 1.0
    seed: int = 0


@dataclass
class TrainingRun:
    architecture: Document
    wiring: Document | None
    sizes: Mapping[str, int]
    task: LearningTask
    recipe: Recipe
    #: For each finished epoch, the training loss and the held-out loss, if any is held out.
    history: list[list[float | None]] = field(default_factory=list)
    reading: TableReading = field(default_factory=TableReading)

    def __post_init__(self) -> None:
        self.network = Examination(self.architecture, self.wiring, self.sizes).network()
        if not self.network.parameters():
            raise ValueError(f"{self.architecture.name}: the wiring has no weights to train.")
        self.optimizer = optim.Adam(self.network.parameters(), lr=self.recipe.learning_rate)
        self._compiled_step = jit(self._step)

    def save(self, path: str) -> None:
        metadata = {_KEY: {"version": FORMAT_VERSION, **asdict(self)}}
        save_checkpoint(path, self.network, self.optimizer, metadata=metadata)

    @classmethod
    def load(cls, path: str) -> Self:
        stored: Any = (load_checkpoint(path) or {}).get(_KEY)
        if not isinstance(stored, dict):
            raise ValueError(f"{path} was not written by `parallel-ad train`.")
        if (version := stored.get("version")) != FORMAT_VERSION:
            raise ValueError(f"{path} has format version {version}, and needs a later parallel_ad.")
        try:
            run = cls(
                Document(**stored["architecture"]),
                stored["wiring"] and Document(**stored["wiring"]),
                stored["sizes"],
                LearningTask(**stored["task"]),
                Recipe(**stored["recipe"]),
                stored["history"],
                TableReading(**stored.get("reading", {})),
            )
        except (KeyError, TypeError) as error:
            raise ValueError(f"{path}: its description of the run is damaged: {error}") from None
        load_checkpoint(path, run.network, run.optimizer)
        return run

    def _outputs(self, inputs: Mapping[str, Value], steps: int) -> Tensor:
        """(samples, steps, ...) for the last `steps` steps, from the slot's last layer."""
        slot = str(self.task.output)
        layers = len(self.network._first_plan.result_shape(slot)[0]) - 1
        index = slice(-steps, None), *[-1] * layers
        return self.network(**inputs)[slot][index].swapaxes(0, 1)

    def _step(self, inputs: Mapping[str, Value], targets: Value) -> Value:
        loss = LOSSES[self.recipe.loss](self._outputs(inputs, targets.shape[1]), targets).mean()
        loss.backward()
        self.optimizer.step(clip_norm=self.recipe.clip_norm or None)
        return loss.detach()

    def epoch(self, samples: Samples, fitted: Array, held_out: Array) -> Iterator[float]:
        """Train on each sample once, yielding the mean loss so far, and add to `history`."""
        assert samples.targets is not None
        order = np.random.default_rng([self.recipe.seed, len(self.history)]).permutation(fitted)
        total, seen = 0.0, 0
        self.network.train()
        for chosen in _batches(order, self.recipe.batch_size):
            loss = float(self._compiled_step(samples.batch(chosen), samples.targets[chosen]))
            total, seen = total + self._finite(loss) * len(chosen), seen + len(chosen)
            yield total / seen
        held_out_loss = None
        if len(held_out):
            predictions = self.predict(samples, held_out, samples.targets.shape[1])
            losses = LOSSES[self.recipe.loss](predictions, samples.targets[held_out])
            held_out_loss = self._finite(float(losses.mean()))
        self._finite(sum(float(weight.data.sum()) for weight in self.network.parameters()))
        self.history.append([total / seen, held_out_loss])

    def _finite(self, value: float) -> float:
        if not math.isfinite(value):
            raise ValueError(
                f"training reached {value} in epoch {len(self.history) + 1}, which is not saved. "
                "Try a lower --learning-rate, or scale the data."
            )
        return value

    def predict(self, samples: Samples, chosen: Array, steps: int = 1) -> Array:
        self.network.eval()
        with no_grad():
            batches = map(samples.batch, _batches(chosen, _PREDICTION_BATCH))
            return np.concatenate([self._outputs(batch, steps).data for batch in batches])


def _batches(order: Array, size: int) -> Iterator[Array]:
    return (order[start : start + size] for start in range(0, len(order), size))
