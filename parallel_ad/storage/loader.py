"""Batches of a data set, made ahead on threads and handed over in order."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.graph import trees
from parallel_ad.graph.effects import refuse_replay
from parallel_ad.graph.randomness import key_stream, next_key
from parallel_ad.nn.settings import whole

_NAME = "DataLoader"


class DataLoader:
    """`for batch in loader:` is one epoch. The batches are the same for any `num_workers`.

    `dataset` is an array, or a tuple or dict of arrays with a row for each sample, or anything
    else with a length and an item for each index. `collate_fn` makes a batch of a list of samples;
    by default their arrays are stacked. `transform(batch, rng)` then gives what is handed over.
    Each epoch takes one draw from `generator`, or from the one that `pad.seed` restarts.
    """

    def __init__(
        self,
        dataset: Any,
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
        self._samples()  # Refuses a bad data set now.

    def __len__(self) -> int:
        whole_batches, rest = divmod(len(self._samples()), self.batch_size)
        return whole_batches + bool(rest and not self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        refuse_replay("an epoch of a DataLoader")
        samples, size, draws = self._samples(), self.batch_size, _draws(self.generator)
        key = draws.integers(1 << 32, size=4, dtype=np.uint32)
        order = draws.permutation(len(samples)) if self.shuffle else np.arange(len(samples))
        jobs = (
            partial(self._batch, samples, order[number * size : (number + 1) * size], key, number)
            for number in range(len(self))
        )
        if not self.num_workers:
            return (job() for job in jobs)
        return _prefetched(jobs, self.num_workers, self.num_workers * self.prefetch_factor)

    def _samples(self) -> Any:
        if isinstance(self.dataset, np.ndarray | tuple | Mapping) or hasattr(self.dataset, "iloc"):
            return _Columns(self.dataset)
        if not (hasattr(self.dataset, "__len__") and hasattr(self.dataset, "__getitem__")):
            raise TypeError(
                f"{_NAME} needs arrays, or a data set with a length and an item for each index, "
                f"not {type(self.dataset).__name__}. Put an iterator's samples in a list."
            )
        return self.dataset

    def _batch(self, samples: Any, indices: Array, key: Array, number: int) -> Any:
        with key_stream(key, number):
            if isinstance(samples, _Columns) and self.collate_fn is None:
                batch = samples[indices]
            else:
                batch = (self.collate_fn or _stacked)([_item(samples, k) for k in indices.tolist()])
            return batch if self.transform is None else self.transform(batch, _draws(None))


def _draws(generator: np.random.Generator | None) -> np.random.Generator:
    return np.random.default_rng(next_key(generator))


class _Columns:
    """Arrays in a container, indexed together along their first axis."""

    def __init__(self, columns: Any) -> None:
        self._structure: trees.Structure = None
        parts = [columns]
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

    def __getitem__(self, index: int | Array) -> Any:
        return trees.unflatten(self._structure, [array[index] for array in self._arrays])


def _item(samples: Any, index: int) -> Any:
    try:
        return samples[index]
    except Exception as error:
        error.add_note(f"Raised for sample {index} of a {_NAME}'s data set.")
        raise


def _stacked(samples: Sequence[Any]) -> Any:
    """Tuples and dicts keep their form. Text is listed, and anything else is stacked."""
    first = samples[0]
    if isinstance(first, str | bytes):
        return list(samples)
    if isinstance(first, Mapping):
        if any(not isinstance(s, Mapping) or s.keys() != first.keys() for s in samples):
            raise ValueError(f"{_NAME}: every sample must have the keys {list(first)}.")
        return {key: _stacked([sample[key] for sample in samples]) for key in first}
    if isinstance(first, tuple):
        if any(not isinstance(s, tuple) or len(s) != len(first) for s in samples):
            raise ValueError(f"{_NAME}: every sample must be a tuple of {len(first)} items.")
        parts = map(_stacked, zip(*samples, strict=True))
        return trees.unflatten((type(first), None, (None,) * len(first)), parts)
    if len(shapes := {np.shape(sample) for sample in samples}) > 1:
        raise ValueError(
            f"{_NAME} cannot stack samples of the shapes {sorted(shapes)[:4]}. "
            "Pass a collate_fn that pads them."
        )
    return np.stack(samples)


def _prefetched(jobs: Iterator[Callable[[], Any]], threads: int, ahead: int) -> Iterator[Any]:
    # Not the engine's pool: these threads mostly wait for files, and must not hold its permits.
    pool = ThreadPoolExecutor(threads, "parallel_ad-loader")
    pending: deque[Future[Any]] = deque()
    try:
        for job in jobs:
            pending.append(pool.submit(job))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
