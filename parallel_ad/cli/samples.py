"""From a data file to a network's inputs and targets."""

import math
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from parallel_ad.architecture.network import Network
from parallel_ad.arrays import Array, Shape
from parallel_ad.suggestions import suggestion
from parallel_ad.tables.files import DataFile, Options, TableReading

MAX_ARRAY_BYTES = 4 * 2**30
# The ranges of the operations that cannot reach a standardised target.
_RANGES = {"Sigmoid": (0.0, 1.0), "Softmax": (0.0, 1.0), "Tanh": (-1.0, 1.0)}


@dataclass
class LearningTask:
    """Which columns or arrays are predicted from which. Checkpoints store these fields by name."""

    targets: list[str] = field(default_factory=list)
    #: Empty if the data are arrays named after the network's inputs.
    features: list[str] = field(default_factory=list)
    #: The rows in one sample of a series, or None if each row stands alone.
    window: int | None = None
    horizon: int = 1
    output: str | None = None
    scale: bool = True
    #: An offset and a divisor for each feature, and then for each target.
    scaling: list[list[float]] = field(default_factory=list)

    def unscaled(self, predictions: Array) -> Array:
        """(samples, targets) in the data's own units."""
        flat = predictions.reshape(len(predictions), -1)
        if not self.scaling:
            return flat
        offsets, divisors = np.array(self.scaling[len(self.features) :]).T
        return np.asarray(flat * divisors + offsets)


@dataclass
class Samples:
    """Every array has the samples on axis 0."""

    network: Network
    inputs: dict[str, Array]
    #: (samples, 1 or steps, ...): for the last step, or for each.
    targets: Array | None = None
    #: How the file was understood, if it is a table.
    reading: TableReading | None = None

    def __len__(self) -> int:
        return len(next(iter(self.inputs.values())))

    def batch(self, chosen: Array) -> dict[str, Array]:
        batch = {}
        for name, form in self.network._inputs.items():
            x = self.inputs[name][chosen].astype(float, copy=False)
            x = x.reshape(len(chosen), *[-1] * form.per_step, *form.shape)
            batch[name] = np.ascontiguousarray(x.swapaxes(0, 1)) if form.per_step else x
        return batch


def choose_output(network: Network, task: LearningTask) -> Shape:
    """Choose which slot is trained, by default the one written last, and give its shape."""
    plan, name = network._first_plan, network._template.name
    task.output = task.output or max(plan.results, key=lambda s: max(plan.results[s].values()))
    if task.output not in plan.results:
        hint = suggestion(task.output, plan.results)
        raise ValueError(f"{name} has no result slot {task.output!r}.{hint}")
    if not network._inputs or plan.has_batch:
        raise ValueError(f"{name}: the wiring needs inputs, in the shape of a single sample.")
    return plan.result_shape(task.output)[1]


def output_range(network: Network, task: LearningTask) -> tuple[float, float] | None:
    entries = list(network._template.entries.values())
    entry = next((e for e in entries[::-1] if e.result_slot == task.output), entries[-1])
    return next((v for k, v in _RANGES.items() if entry.type.endswith(f"{k}Operation")), None)


def read_samples(
    network: Network,
    task: LearningTask,
    file: DataFile,
    tell: Callable[[str], None],
    holdout: float | None = None,
    seed: int = 0,
) -> tuple[Samples, Array, Array]:
    """The samples, and which of them are for training and held out.

    A first call fills in what `task` leaves open. Without `holdout`, no targets are read.
    What was understood of a table goes to `tell`, line by line.
    """
    shape = choose_output(network, task)
    arrays = _read_arrays(file) if file.path.lower().endswith(".npz") else None
    if arrays is not None and file.options != Options(file.options.encoding, file.options.decimal):
        raise file.error("its arrays are read as they are, so leave out the flags for tables.")
    if not task.features and arrays is not None and arrays.keys() & network._inputs.keys():
        samples = _from_arrays(network, task, file, arrays, None if holdout is None else shape)
        return samples, *_split(len(samples), holdout or 0, None if task.window else seed, file)
    if holdout is None and not task.features:
        raise file.error(f"the network needs a .npz file with {', '.join(network._inputs)}.")
    if arrays is None:
        values, reading = _table_columns(network, task, file, tell, holdout is not None)
    else:
        values, reading = _array_columns(task, file, arrays, holdout is not None), None
    _check_widths(network, task, math.prod(shape))
    width, window = len(task.features), task.window or 1
    lead = window - 1 + (task.horizon if task.window else 0)
    count = len(values) - (window - 1 if holdout is None else lead)
    if count < 1:
        raise file.error(f"{len(values)} rows are too few for a window of {window}.")
    fitted, held_out = _split(count, holdout or 0, None if task.window else seed, file)
    if task.scale and not task.scaling:
        seen = values[: len(fitted) + lead] if task.window else values[fitted]
        bounds = [None] * width + [output_range(network, task)] * len(task.targets)
        task.scaling = [_scaling(*pair) for pair in zip(seen.T, bounds, strict=True)]
    if task.scaling:
        offsets, divisors = np.array(task.scaling[: values.shape[1]]).T
        values = (values - offsets) / divisors
    windows = sliding_window_view(values[:, :width], window, axis=0).mT[:count]
    targets = None if holdout is None else values[lead:, width:].reshape(count, 1, *shape)
    inputs = dict.fromkeys(network._inputs, windows)
    return Samples(network, inputs, targets, reading), fitted, held_out


def _split(count: int, holdout: float, seed: int | None, file: DataFile) -> tuple[Array, Array]:
    """Without a seed, as for a series, the end is held out."""
    if (kept := count - math.ceil(count * holdout)) < 1:
        raise file.error(f"too few samples ({count}) to both train and hold some out.")
    order = np.arange(count) if seed is None else np.random.default_rng(seed).permutation(count)
    return order[:kept], order[kept:]


def _scaling(column: Array, bounds: tuple[float, float] | None) -> list[float]:
    if bounds is None:
        return [float(column.mean()), float(column.std()) if np.ptp(column) else 1.0]
    divisor = float(np.ptp(column)) / (bounds[1] - bounds[0]) or 1.0
    return [float(column.min()) - bounds[0] * divisor, divisor]


def _table_columns(
    network: Network,
    task: LearningTask,
    file: DataFile,
    tell: Callable[[str], None],
    with_targets: bool,
) -> tuple[Array, TableReading]:
    """The features and then the targets, side by side."""
    if missing := [name for name in ("pandas", "openpyxl", "babel") if not find_spec(name)]:
        raise ImportError(
            f"reading {file.path} needs {', '.join(missing)}. In a clone of parallel_ad, run: "
            'pip install ".[tables]"'
        )
    from parallel_ad.tables.table import DataTable

    targets = task.targets if with_targets else []
    table = DataTable(file, task.features, targets, series=bool(task.window))
    if not task.targets:
        found = table.features(targets=[])
        if len(found) != 1 or not task.window:
            choices = ", ".join(map(repr, found[:20])) or "none"
            raise file.error(f"name the columns to predict with --target. It has {choices}.")
        task.targets = targets = found
    if not task.features:
        width = math.prod(next(iter(network._inputs.values())).shape)
        task.features = list(targets) if task.window else table.features(targets, width)
    values = table.numbers(task.features + targets)
    for line in table.summary():
        tell(line)
    return values, table.reading


def _read_arrays(file: DataFile) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(file.path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_ARRAY_BYTES:
                raise ValueError(f"its arrays are over the limit of {MAX_ARRAY_BYTES:,} bytes.")
        with np.load(file.path, allow_pickle=False) as arrays:
            return {name: np.asarray(array) for name, array in arrays.items()}
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, MemoryError) as error:
        raise file.error(f"cannot be read as a .npz file of numbers: {error}") from None


def _numeric_array(file: DataFile, arrays: dict[str, Array], name: str) -> Array:
    if name not in arrays:
        raise file.error(f"there is no array {name!r}.{suggestion(name, arrays)}")
    if (array := arrays[name]).dtype.kind not in "biuf" or not array.ndim or not array.size:
        raise file.error(f"{name!r} must hold real numbers, not {array.dtype} {array.shape}.")
    if not np.isfinite(array).all():
        index = np.argwhere(~np.isfinite(array))[0].tolist()
        raise file.error(f"{name!r} has {array[tuple(index)]} at {index}; fill or drop it.")
    return array


def _array_columns(
    task: LearningTask, file: DataFile, arrays: dict[str, Array], with_targets: bool
) -> Array:
    if not task.targets:
        raise file.error("name the columns to predict with --target.")
    targets = task.targets if with_targets else []
    if task.window and not task.features:
        task.features = list(targets)
    others = [name for name, x in arrays.items() if name not in targets and x.dtype.kind in "biuf"]
    task.features = task.features or others
    columns = {name: _numeric_array(file, arrays, name) for name in task.features + targets}
    if len({x.shape for x in columns.values()}) > 1 or any(x.ndim > 1 for x in columns.values()):
        found = ", ".join(f"{name} {x.shape}" for name, x in columns.items())
        raise file.error(
            f"its arrays must be columns of one length, or be named after the inputs: {found}."
        )
    return np.stack([columns[name] for name in task.features + targets], axis=1).astype(float)


def _check_widths(network: Network, task: LearningTask, outputs: int) -> None:
    place = network._template.name
    if len(network._inputs) > 1:
        names = ", ".join(network._inputs)
        raise ValueError(f"{place} has several inputs, so it needs a .npz file with {names}.")
    [(name, form)] = network._inputs.items()
    rows = 1 if form.per_step else task.window or 1
    if (needed := math.prod(form.shape)) != rows * len(task.features):
        raise ValueError(
            f"{place}: the input {name!r} takes {needed} numbers, but the features {task.features} "
            f"give {rows * len(task.features)}. Change --features, --window or a --size."
        )
    if outputs != len(task.targets):
        raise ValueError(
            f"{place}: the result {task.output!r} has {outputs} numbers, but the targets are "
            f"{task.targets}. Change --target, --output or a --size."
        )


def _from_arrays(
    network: Network,
    task: LearningTask,
    file: DataFile,
    arrays: dict[str, Array],
    shape: Shape | None,
) -> Samples:
    if task.window:
        raise file.error("its arrays are whole samples already, so leave out --window.")
    inputs, steps = {}, network.sizes.get("steps", 1)
    for name, form in network._inputs.items():
        inputs[name] = x = _numeric_array(file, arrays, name)
        if x.ndim <= form.per_step or not _fits(x.shape[1 + form.per_step :], form.shape):
            expected = ", ".join(map(str, ["samples", *["steps"] * form.per_step, *form.shape]))
            raise file.error(f"{name!r} has shape {x.shape}, but must be ({expected}).")
        steps = x.shape[1] if form.per_step else steps
    samples, lengths = Samples(network, inputs), {name: len(x) for name, x in inputs.items()}
    if shape is not None:
        name, *others = task.targets = task.targets or [str(task.output)]
        if others:
            raise file.error("give one --target, the name of an array.")
        y = _numeric_array(file, arrays, name)
        if not _fits(y.shape[1:], shape) and not _fits(y.shape[1:], (steps, *shape)):
            last = ", ".join(map(str, shape))
            raise file.error(
                f"{name!r} has shape {y.shape}, but must be (samples, {last}) for the last step, "
                f"or (samples, {steps}, {last}) for each."
            )
        samples.targets, lengths[name] = y.reshape(len(y), -1, *shape).astype(float), len(y)
    if len(set(lengths.values())) > 1:
        raise file.error(f"the arrays differ in their number of samples: {lengths}.")
    return samples


def _fits(found: Shape, wanted: Shape) -> bool:
    """Axes of length 1 may be left out."""
    return [n for n in found if n != 1] == [n for n in wanted if n != 1]
