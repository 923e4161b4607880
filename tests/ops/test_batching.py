"""`vmap` of every function, on the samples of its record, against a loop."""

import inspect

import numpy as np
import pytest
from ops.test_records import (
    RECORDS,
    assert_close,
    differentiable,
    dtypes_of,
    each,
    naming,
    with_gradients,
)
from transforms import plain

import parallel_ad as pad
from parallel_ad import nn
from parallel_ad.core.operation import Builtin
from parallel_ad.state import randomness
from parallel_ad.transforms import batching

MAY_LOOP = {
    # Shapes depend on values, as with a boolean index.
    *("__getitem__", "place", "piecewise", "compress", "extract", "bincount", "unique"),
    *("nonzero", "flatnonzero", "argwhere"),
    *("unique_all", "unique_counts", "unique_inverse", "unique_values"),
    # NumPy takes one table, or one list of quantiles, at a time.
    *("histogram", "histogram2d", "histogramdd"),
    *("searchsorted", "interp", "quantile", "percentile", "nanquantile"),
    # Each matrix needs factors of its own.
    "parallel_ad.sparse.spsolve",
}
# These run users' code or stand in a backward pass only, and `vmap` itself sees to a Detach.
WITHOUT_RULES = {"UserForward", "UserCall", "Looped", "Detach"}
WITHOUT_RULES |= {"RecordedRule", "Argument", "_UnknownDependence"}
WITHOUT_RULES |= {"LstmSweep", "GruSweep"}  # What records them gets a scan instead.
WITHOUT_RULES |= {"LayerNorm"}  # What records it gets its steps instead.
WITHOUT_RULES |= {"SparseLookup"}  # `vmap` records a dense lookup.
WITHOUT_RULES |= {"_EagerRule"}  # What records it gets a CustomVjp instead.
WITHOUT_RULES |= {"ScatterAdd"}  # Only the last pass makes it.
WITHOUT_RULES |= {"SumOverRanks"}  # It is never in a body that `vmap` records.


@pytest.fixture
def looped(monkeypatch):
    """The names of the Operations that `vmap` has looped over."""
    names, run = [], batching.Looped.run
    monkeypatch.setattr(
        batching.Looped, "run", lambda self, *inputs: names.append(self._name) or run(self, *inputs)
    )
    return names


def test_every_built_in_operation_has_a_rule():
    def kinds_under(base):
        children = [x for x in base.__subclasses__() if x.__module__.startswith("parallel_ad")]
        return [kind for child in children for kind in kinds_under(child)] or [base]

    assert inspect.ismodule(pad.architecture) and inspect.ismodule(pad.distributed)
    assert inspect.isclass(pad.custom_vjp)  # Like those, it is imported on first use.
    missing = {kind.__name__ for kind in kinds_under(Builtin) if not hasattr(kind, "batch")}
    assert missing == WITHOUT_RULES


def stacks_of(sample, dtype, batched, size):
    columns = zip(*(sample.draw(dtype, seed) for seed in range(size)), strict=True)
    return [np.stack(x) if flag else x[0] for x, flag in zip(columns, batched, strict=True)]


def check(function, stacks, batched, varied, gradient_outside, dtype):
    if varied and not gradient_outside:
        function = with_gradients(function, varied)

    def in_a_loop(*stacks):
        size, tensors = len(stacks[batched.index(True)]), list(map(pad.array, stacks))
        pairs = list(zip(tensors, batched, strict=True))
        members = ([x[k, ...] if flag else x for x, flag in pairs] for k in range(size))
        return plain.stacked([function(*member) for member in members])

    both = [pad.vmap(function, [0 if flag else None for flag in batched]), in_a_loop]
    if varied and gradient_outside:
        both = [with_gradients(way, varied) for way in both]
    assert_close(*(way(*stacks) for way in both), dtype)


@each(record for record in RECORDS if record.alias_of is None)
def test_values_and_gradients_match_a_loop(record, looped):
    dtypes = dtypes_of(record)
    for turn, sample in enumerate(record.calls):
        dtype, count = dtypes[turn % len(dtypes)], len(sample.inputs)
        varied = record.gradient and differentiable(sample.draw(dtype))
        alone = [[k == position for k in range(count)] for position in range(count * (count > 1))]
        for number, batched in enumerate([[True] * count] * (count > 0) + alone, turn):
            # Sizes that the samples' axes have too, so that confusing them raises no error.
            stacks = stacks_of(sample, dtype, batched, size=2 + turn % 2)
            with naming((sample, batched), dtype):
                try:
                    check(sample.bind(record.run), stacks, batched, varied, number % 2, dtype)
                except ValueError as error:
                    if record.jit or "cannot be stacked" not in str(error):
                        raise
    assert not looped or record.name.removeprefix("numpy.") in MAY_LOOP


@pytest.mark.parametrize(
    "function",
    [
        lambda x, labels: nn.cross_entropy(x, labels),
        lambda x, labels: nn.cross_entropy(x[0], labels[0], np.arange(4.0), label_smoothing=0.1),
        lambda x, labels: nn.cross_entropy(x, labels, np.arange(4.0), ignore_index=1),
        lambda x, labels: nn.cross_entropy(x, labels, reduction="none"),
        lambda x, labels: nn.binary_cross_entropy(nn.sigmoid(x), np.full(x.shape, 0.3)),
        lambda x, labels: nn.embedding(labels, x.T) * nn.embedding(labels, np.eye(4, 3)),
        lambda x, labels: nn.conv1d(x[None], np.arange(12.0).reshape(2, 3, 2), padding=1),
        lambda x, labels: nn.max_pool1d(x[None], 2) + nn.avg_pool1d(x[None], 2),
    ],
)
@pytest.mark.parametrize("gradient_outside", [False, True])
def test_layers_and_losses_take_one_pass(function, gradient_outside, looped):
    rng = np.random.default_rng(0)
    stacks = [rng.standard_normal((5, 3, 4)), rng.integers(4, size=(5, 3))]
    check(function, stacks, [True, True], [0], gradient_outside, np.float64)
    assert not looped


def test_each_member_derives_its_own_keys(looped):
    def second_key(key):
        with randomness.key_stream(key):
            return [randomness.next_key() for _ in range(2)][1]

    keys = np.arange(12, dtype=np.uint32).reshape(3, 4)
    plain.assert_same(pad.vmap(second_key)(keys), plain.vmap(second_key)(keys), 0)
    assert not looped
