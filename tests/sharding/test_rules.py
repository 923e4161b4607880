"""Every function, on the samples of its record, with each axis of each input cut in turn."""

import numpy as np
from ops.test_records import RECORDS, as_tensors, assert_close, each, is_inexact, naming

from parallel_ad import trees
from parallel_ad.core.mode import changed_mode
from parallel_ad.sharding.data_parallel import runs_of
from parallel_ad.sharding.partition import Partition
from parallel_ad.sharding.shards import Shards
from parallel_ad.stand_ins.pieces import Cut


def outcome(function, arrays, position=None, cut=None):
    """The results, and the gradients of a weighted sum of them."""
    leaves, partition = as_tensors(arrays), None
    inputs = [x.copy() for x in leaves]
    if cut:
        samples = arrays[position].shape[cut.axis] // cut.outer // cut.inner
        shards = Shards(samples, runs_of(range(samples), 2))
        inputs[position] = shards.sharded(shards.parts(inputs[position], cut), cut)
        partition = Partition(shards, [])
    with changed_mode(partition=partition):
        results = trees.flatten(function(*inputs))[0]
    shapes = [np.array(np.shape(y)) for y in results]  # Before anything joins them.
    varied = [y for y in results if is_inexact(y) and getattr(y, "requires_grad", False)]
    if terms := [(np.real(y) * np.cos(np.arange(y.size)).reshape(y.shape)).sum() for y in varied]:
        sum(terms).backward()
    return shapes, results, [np.zeros(x.shape) if x.grad is None else x.grad for x in leaves]


@each(record for record in RECORDS if record.alias_of is None)
def test_values_and_gradients_are_those_of_the_whole(record):
    for sample in record.calls:
        function, arrays = sample.bind(record.run), sample.draw(np.float64)
        expected = outcome(function, arrays)
        for position, x in enumerate(arrays):
            for axis, length in enumerate(x.shape):
                cuts = [Cut(axis)] * (length > 1)
                cuts += [Cut(axis, 2, 1), Cut(axis, 1, 2)] * (length > 2 and length % 2 == 0)
                for cut in cuts:
                    with naming((sample, position, cut), np.float64):
                        assert_close(outcome(function, arrays, position, cut), expected, float)
