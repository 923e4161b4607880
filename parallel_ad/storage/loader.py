"""Batches of a data set, made ahead on threads and handed over in order."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from parallel_ad import trees
from parallel_ad.arrays import Array
from parallel_ad.core.tensor import not_replayed
from parallel_ad.nn.arguments import whole
from parallel_ad.stand_ins.instances import instance_with, is_instance, layout_of
from parallel_ad.state.randomness import key_stream, next_key, state_of
from parallel_ad.storage.attributes import Store, rewinding

_NAME = "DataLoader"


class Dataset(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: Any, /) -> object: ...


@dataclass(eq=False)
class _Epoch:
    seed: list[int]  # The one draw that all its batches follow from.
    batches: int = 0  # How many have been handed over. Those made ahead do not count.
    thread: threading.Thread | None = None  # The one that took the latest batch, during a loop.


class DataLoader:
    """`for batch in loader:` is one epoch. The batches are the same for any `num_workers`.

    `dataset` is an array, or a tuple, dict or dataclass of arrays with a row for each sample, or
    anything else with a length and an item for each index. `collate_fn` makes a batch of a list of
    samples; by default their arrays are stacked. `transform(batch, rng)` gives what is handed over.
    Each epoch takes one draw from `generator`, or from the one that `pad.seed` restarts.
    """

    _latest: _Epoch | None = None  # The epoch that last began or gave a batch, until it ends.
    _under_way: tuple[_Epoch, ...] = ()  # Several, if one loop is inside another.
    _resumed: tuple[list[int], int] | None = None  # The seed and count that the next loop resumes.

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        transform: Callable[[Any, np.random.Generator], Any] | None = None,
        num_workers: int = 1,
        prefetch_factor: int = 2,
        generator: np.random.Generator | None = None,
    ) -> None:
        if generator is not None and not isinstance(generator, np.random.Generator):
            raise TypeError(f"{_NAME}: generator must be one like np.random.default_rng(0).")
        self.dataset, self.shuffle, self.drop_last = dataset, shuffle, drop_last
        self.batch_size = whole(_NAME, "batch_size", batch_size)
        self.collate_fn, self.transform, self.generator = collate_fn, transform, generator
        self.num_workers = whole(_NAME, "num_workers", num_workers, least=0)
        self.prefetch_factor = whole(_NAME, "prefetch_factor", prefetch_factor)
        self._samples()  # Raises now for a bad data set.

    def __len__(self) -> int:
        whole_batches, rest = divmod(len(self._samples()), self.batch_size)
        return whole_batches + bool(rest and not self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        not_replayed("starts an epoch of a DataLoader")
        samples, size = self._samples(), self.batch_size
        epoch = _Epoch(*(self._resumed or (next_key(self.generator).tolist(), 0)))
        self._latest, self._resumed = epoch, None
        draws = np.random.default_rng(np.array(epoch.seed, np.uint32))
        key = draws.integers(1 << 32, size=4, dtype=np.uint32)
        order = draws.permutation(len(samples)) if self.shuffle else np.arange(len(samples))
        jobs = (
            partial(self._batch, samples, order[number * size : (number + 1) * size], key, number)
            for number in range(epoch.batches, len(self))
        )
        if self.num_workers:
            batches = _prefetched(jobs, self.num_workers, self.num_workers * self.prefetch_factor)
        else:
            batches = (job() for job in jobs)
        return self._counted(batches, epoch, len(self))

    def state_dict(self) -> dict[str, Any]:
        """Where the loader stands in its epoch, and the state of its own generator."""
        epoch = _Epoch(*self._resumed) if self._resumed else self._latest
        if self._under_way and epoch not in self._under_way:
            raise RuntimeError(
                f"One loop over this {_NAME} is still open and another has come since, so it has "
                f"two positions. Delete an iterator that you no longer use, or give each loop its "
                f"own {_NAME}."
            )
        if epoch is not None and epoch.thread not in (None, threading.current_thread()):
            raise RuntimeError(
                f"Another thread is looping over this {_NAME}, and may not yet have trained on the "
                "batch that it took last. Save from that thread."
            )
        return {
            "plan": self._plan(),
            "seed": None if epoch is None else list(epoch.seed),
            "batches": 0 if epoch is None else epoch.batches,
            "generator": None if self.generator is None else state_of(self.generator),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Have the next loop give the rest of the saved epoch, or raise and change nothing."""
        for store in self._restoring(state_dict):
            store()

    def __getstate__(self) -> dict[str, Any]:
        # A copy is in no loop, and begins an epoch of its own unless one has been loaded.
        return {k: v for k, v in vars(self).items() if k not in ("_latest", "_under_way")}

    def _plan(self) -> dict[str, int]:
        """What decides which samples a batch holds, beside the epoch's draw."""
        sizes = {"samples": len(self._samples()), "batch_size": self.batch_size}
        return sizes | {"shuffle": bool(self.shuffle), "drop_last": bool(self.drop_last)}

    def _restoring(self, state: Mapping[str, Any]) -> list[Store]:
        if missing := {"plan", "seed", "batches", "generator"} - state.keys():
            raise ValueError(f"This is no {_NAME}'s state: it lacks {sorted(missing)}.")
        if (state["generator"] is None) != (self.generator is None):
            raise ValueError(f"Of this {_NAME} and the saved one, only one has its own generator.")
        resumed = None
        if state["seed"] is not None:
            for name, ours in self._plan().items():
                if (saved := state["plan"][name]) != ours:
                    raise ValueError(
                        f"The {_NAME} was saved within an epoch, with {name}={saved}, and this one "
                        f"has {name}={ours}. Make it as it was, or do not load its state."
                    )
            seed = np.array(state["seed"], np.uint32).tolist()
            resumed = seed, whole(_NAME, "batches", state["batches"], least=0)
        position = {"_resumed": resumed, "_latest": None, "_under_way": ()}
        stores: list[Store] = [partial(vars(self).update, position)]
        if self.generator is not None:
            stores.append(rewinding(self.generator, state["generator"], _NAME))
        return stores

    def _counted(
        self, batches: Generator[object, None, None], epoch: _Epoch, length: int
    ) -> Iterator[object]:
        self._under_way += (epoch,)
        try:
            with closing(batches):
                for batch in batches:
                    epoch.batches, epoch.thread = epoch.batches + 1, threading.current_thread()
                    if epoch in self._under_way:  # Else a state has been loaded since.
                        self._latest = epoch
                    yield batch
        finally:
            epoch.thread = None
            self._under_way = tuple(x for x in self._under_way if x is not epoch)
            if self._latest is epoch and epoch.batches >= length:
                self._latest = None

    def _samples(self) -> Dataset:
        if isinstance(self.dataset, np.ndarray | tuple | Mapping) or hasattr(self.dataset, "iloc"):
            return _Columns(self.dataset)
        if not (hasattr(self.dataset, "__len__") and hasattr(self.dataset, "__getitem__")):
            if is_instance(self.dataset):
                return _Fields(self.dataset)
            raise TypeError(
                f"{_NAME} needs arrays, or a data set with a length and an item for each index, "
                f"not {type(self.dataset).__name__}. Put an iterator's samples in a list."
            )
        return self.dataset

    def _batch(self, samples: Dataset, indices: Array, key: Array, number: int) -> object:
        with key_stream(key, number):
            if isinstance(samples, _Columns) and self.collate_fn is None:
                batch = samples[indices]
            else:
                batch = (self.collate_fn or _stacked)([_item(samples, k) for k in indices.tolist()])
            if self.transform is None:
                return batch
            return self.transform(batch, np.random.default_rng(next_key()))


class _Columns:
    """Arrays in a container, indexed together along their first axis."""

    def __init__(self, columns: object) -> None:
        self._structure: trees.Structure = None
        parts: list[object] = [columns]
        if isinstance(columns, Mapping):
            self._structure = dict, tuple(columns), (None,) * len(columns)
            parts = list(columns.values())
        elif isinstance(columns, tuple):
            self._structure, parts = (type(columns), None, (None,) * len(columns)), list(columns)
        self._arrays = [np.asanyarray(part) for part in parts]
        lengths = {array.shape[:1] for array in self._arrays}
        if len(lengths) != 1 or () in lengths:
            raise ValueError(
                f"{_NAME}: the arrays must have one row for each sample, but their shapes are "
                f"{[array.shape for array in self._arrays]}. Pass separate samples in a list."
            )

    def __len__(self) -> int:
        return len(self._arrays[0])

    def __getitem__(self, index: int | Array) -> object:
        return trees.unflatten(self._structure, [array[index] for array in self._arrays])


class _Fields(_Columns):
    """A dataclass of columns. Static fields and single values go into every batch as they are."""

    def __init__(self, instance: object) -> None:
        self._kind, self._fields = type(instance), trees.fields_of(instance)
        varying = {k: x for k, x in self._fields.items() if k not in layout_of(self._kind).static}
        super().__init__({k: x for k, x in varying.items() if self._is_column(k, x)})

    def _is_column(self, name: str, value: object) -> bool:
        if isinstance(value, Mapping | tuple) or is_instance(value):
            raise TypeError(
                f"{_NAME}: `{self._kind.__name__}.{name}` must be one array with a row for each "
                f"sample, or a static field, not a {type(value).__name__}."
            )
        return isinstance(value, list) or np.ndim(value) > 0  # type: ignore[arg-type]

    def __getitem__(self, index: int | Array) -> object:
        rows: Any = super().__getitem__(index)
        return instance_with(self._kind, (self._fields | rows).items())


def _item(samples: Dataset, index: int) -> object:
    try:
        return samples[index]
    except Exception as error:
        error.add_note(f"Raised for sample {index} of a {_NAME}'s data set.")
        raise


def _stacked(samples: Sequence[Any]) -> object:
    """Containers of fields keep their form, text is listed, and the rest stacked."""
    first = samples[0]
    if isinstance(first, str | bytes):
        return list(samples)
    if is_instance(first) and not hasattr(first, "__array__"):
        return _stacked_instances(samples)
    if isinstance(first, Mapping):
        if any(not isinstance(s, Mapping) or s.keys() != first.keys() for s in samples):
            raise ValueError(f"{_NAME}: every sample must have the keys {list(first)}.")
        return {key: _stacked([sample[key] for sample in samples]) for key in first}
    if isinstance(first, tuple):
        if any(not isinstance(s, tuple) or len(s) != len(first) for s in samples):
            raise ValueError(f"{_NAME}: every sample must be a tuple of {len(first)} items.")
        parts = map(_stacked, zip(*samples, strict=True))
        return trees.unflatten((type(first), None, (None,) * len(first)), parts)
    if isinstance(first, list) and any(map(_is_record, samples)):
        if any(not isinstance(s, list | tuple) or len(s) != len(first) for s in samples):
            raise ValueError(
                f"{_NAME}: every sample must be a list of {len(first)} items. "
                "Pass a collate_fn that pads them."
            )
        return list(map(_stacked, zip(*samples, strict=True)))
    if len(shapes := {np.shape(sample) for sample in samples}) > 1:
        raise ValueError(
            f"{_NAME} cannot stack samples of the shapes {sorted(shapes)[:4]}. "
            "Pass a collate_fn that pads them."
        )
    return np.stack(samples)


def _stacked_instances(samples: Sequence[Any]) -> object:
    kind, rows = type(samples[0]), [trees.fields_of(x) if is_instance(x) else {} for x in samples]
    pairs = zip(samples, rows, strict=True)
    if any(type(sample) is not kind or row.keys() != rows[0].keys() for sample, row in pairs):
        raise ValueError(f"{_NAME}: every sample must be a {kind.__name__} with {list(rows[0])}.")

    def column(name: str) -> object:
        values = [row[name] for row in rows]
        if name in layout_of(kind).static:
            if not all(trees.are_equal(values[0], x) for x in values):
                raise ValueError(
                    f"{_NAME}: the samples differ in the static field `{kind.__name__}.{name}`."
                )
            return values[0]
        return None if all(x is None for x in values) else _stacked(values)

    return instance_with(kind, [(name, column(name)) for name in rows[0]])


def _is_record(sample: object) -> bool:
    """Whether it is a list of fields, as [image, label] is, and not the rows of one array."""
    if not isinstance(sample, list) or {type(x) for x in sample} <= {bool, int, float}:
        return False
    if any(isinstance(x, Mapping) or is_instance(x) for x in sample):
        return True
    try:
        arrays = [np.asarray(x) for x in sample]
    except ValueError:  # An item is ragged itself.
        return True
    forms = {(array.shape, array.dtype.kind in "SU") for array in arrays}
    kinds = {
        a.dtype.kind for a, x in zip(arrays, sample, strict=True) if a.ndim and type(x) is not list
    }
    return len(forms) > 1 or len(kinds) > 1


def _prefetched(
    jobs: Iterator[Callable[[], object]], threads: int, ahead: int
) -> Generator[object, None, None]:
    # Not the engine's pool: these threads mostly wait for files, and must not hold its permits.
    pool = ThreadPoolExecutor(threads, "parallel_ad-loader")
    pending: deque[Future[object]] = deque()
    try:
        for job in jobs:
            pending.append(pool.submit(job))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
