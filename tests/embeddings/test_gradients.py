"""A sparse gradient, on every way from a lookup to a step, beside the dense one."""

import copy
import pickle

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.core import sparse_gradient

equal, close = np.testing.assert_array_equal, np.testing.assert_allclose
ROWS = np.array([[4, 1, 4], [7, 0, 1]])
MODES = pytest.mark.parametrize("mode", [lambda f: f, pad.jit], ids=["eager", "jit"])


def twins(dtype=float, padding_idx=None):
    table = pad.nn.Embedding(9, 2, padding_idx, sparse=True, dtype=dtype)
    dense = pad.nn.Embedding(9, 2, padding_idx, dtype=dtype)
    dense.load_state_dict(table.state_dict())
    return table, dense


def test_a_gradient_is_distinct_rows_and_their_values():
    table, _ = twins(padding_idx=7)
    (table(rows := ROWS.copy()) * [1.0, 10.0]).sum().backward()
    rows[:] = 0
    gradient = table.weight.grad
    equal(gradient.rows, [0, 1, 4])
    equal(gradient.values, [[1, 10], [2, 20], [2, 20]])
    assert (gradient.shape, gradient.dtype) == ((9, 2), float)
    equal(gradient.to_dense()[:, 0], [1, 2, 0, 0, 2, 0, 0, 0, 0])
    with pytest.raises(ValueError, match="read-only"):
        gradient.values[0] = 0


def test_arithmetic_on_a_gradient_is_that_of_the_matrix():
    gradient = pad.SparseGradient([3, 0, 3], [[1.0, -2], [3, 4], [5, -6]], (5, 2))
    narrow = pad.SparseGradient([1], np.ones((1, 2), "f"), (5, 2))
    matrix = np.arange(10.0).reshape(5, 2)
    stay = [lambda g: 2 * g, lambda g: g / 4 - g, lambda g: np.clip(g, -1, 2), lambda g: g + narrow]
    fill = [lambda g: matrix - g, lambda g: g + 1, lambda g: g * matrix, lambda g: np.clip(g, 1, 2)]
    for function in [*stay, copy.deepcopy, *fill]:
        assert isinstance(function(gradient), pad.SparseGradient) != (function in fill)
        equal(function(gradient), function(gradient.to_dense()))


@pytest.mark.parametrize(
    ("rows", "shape", "error", "message"),
    [
        ([0.0], (3, 2), TypeError, "integer rows"),
        ([0, 1], (3, 2), ValueError, "do not fit a matrix"),
        ([0], (3, 2, 1), ValueError, "do not fit a matrix"),
        ([3], (3, 2), IndexError, "row 3 is not from 0 to 2"),
        ([-1], (3, 2), IndexError, "row -1"),
    ],
)
def test_a_gradient_that_does_not_fit_is_refused(rows, shape, error, message):
    with pytest.raises(error, match=message):
        pad.SparseGradient(rows, np.ones((1, 2)), shape)


def chained(table, rows):
    """The second lookup's indices depend on the table."""
    return (table(table(rows).sum(axis=-1).argsort() + 2) ** 2).sum() + table(rows).sum()


def assigned(table, rows):
    found = table(rows)
    found[0] *= 3
    return (found**2).sum()


def halves(table, rows):
    return (table(rows[0]) * table(rows[1].astype(np.uint8))).sum()


LOSSES = {
    "computed indices": halves,
    "constant indices": lambda table, rows: (table([1, 1]) * table(5) * table(ROWS[0, :2])).sum(),
    "no indices": lambda table, rows: table(rows[:0]).sum(),
    "chained": chained,
    "assigned": assigned,
    "checkpoint": lambda table, rows: pad.checkpoint(lambda k: (table(k) ** 3).sum())(rows),
    "inner gradient": lambda table, rows: pad.grad(lambda x: (table(rows) * x * x).sum())(2.0),
    "tied": lambda table, rows: np.tanh(table(rows) @ table.weight.T).sum(),
    "vmap": lambda table, rows: pad.vmap(lambda k: (table(k) ** 2).sum())(rows).sum(),
}


@pytest.mark.parametrize("how", ["eager", "whole pass", "loss only", "checked"])
@pytest.mark.parametrize("name", LOSSES)
def test_passes_add_up_to_the_dense_gradient(name, how):
    table, dense = twins(padding_idx=0)
    loss = LOSSES[name]
    run = pad.jit(loss) if how == "loss only" else loss

    def differentiate(rows):
        run(table, rows).backward()

    if how in ("whole pass", "checked"):
        differentiate = pad.jit(differentiate, check=how == "checked")
    for rows in ROWS, 8 - ROWS:
        differentiate(rows), loss(dense, rows).backward()
    assert isinstance(table.weight.grad, pad.SparseGradient) == (name not in ("tied", "vmap"))
    close(table.weight.grad, dense.weight.grad, atol=1e-12)


def test_indices_that_a_compiled_step_draws_are_drawn_once():
    table, rng = twins()[0], np.random.default_rng(0)

    @pad.jit
    def step():
        table(rows := rng.integers(4, size=3) * 2).sum().backward()
        return rows

    for expected in np.random.default_rng(0).integers(4, size=(3, 3)) * 2:
        equal(step(), expected)
        equal(table.weight.grad.rows, np.unique(expected))
        table.zero_grad()


@MODES
def test_a_transform_of_the_table_gives_a_dense_gradient(mode):
    (table, dense), loss = twins(), mode(halves)
    found, expected = (pad.grad(lambda _, t=t: loss(t, ROWS))(t.weight) for t in (table, dense))
    close(found.data, expected.data)
    assert found.data.any() and table.weight.grad is None


def test_sparse_and_dense_passes_mix_in_either_order():
    for order in (0, 1), (1, 0):
        table, _ = twins()
        losses = table(ROWS[0]).sum(), table.weight.sum()
        for k in order:
            losses[k].backward()
        equal(table.weight.grad[:, 0], [1, 2, 1, 1, 3, 1, 1, 1, 1])


def test_a_gradient_shares_no_memory_with_a_seed_or_another_gradient():
    (table, _), other, seed = twins(), pad.Parameter(np.zeros((3, 2))), np.ones((3, 2))
    table(ROWS[0]).backward(seed)
    ((table(ROWS[0]) + other) * 2).sum().backward()
    seed[:] = other.grad[:] = np.nan
    equal(table.weight.grad.values, [[3, 3], [6, 6]])


def test_a_long_accumulation_holds_no_more_than_its_distinct_rows(monkeypatch):
    monkeypatch.setattr(sparse_gradient, "_UNMERGED_ROWS", 20)
    table, _ = twins()
    for _ in range(50):
        table(ROWS).sum().backward()
        assert sum(rows.size for rows, _ in table.weight.grad._parts) <= 32
    equal(table.weight.grad.values[:, 0], [50, 100, 100, 50])


@MODES
def test_hooks_see_and_replace_rows(mode):
    (table, _), seen = twins(), []
    table.weight.register_hook(lambda gradient: seen.append(gradient.rows))
    table.weight.register_hook(lambda gradient: np.clip(gradient, -1.5, 1.5))
    mode(lambda rows: (table(rows[0]) + table(rows[1])).sum().backward())(ROWS)
    equal(seen, [[0, 1, 4, 7]])
    equal(table.weight.grad.values[:, 0], [1, 1.5, 1.5, 1])


@MODES
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "g", "c16"])
@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_a_clipped_step_is_the_dense_one(name, dtype, mode):
    results = []
    pad.seed(0)
    for table in twins(dtype):
        scale = pad.Parameter(np.full((), 1 + 2j if dtype == "c16" else 2, dtype))
        optimizer = getattr(pad.optim, name)([table.weight, scale], lr=0.1)

        def step(rows, table=table, scale=scale, optimizer=optimizer):
            (abs(table(rows) * scale + 0.25j * (dtype == "c16")) ** 2).sum().backward()
            optimizer.step(clip_value=3.0, clip_norm=2.0)

        for rows in ROWS, 8 - ROWS:
            mode(step)(rows)
        results.append([*table.weight.data.flat, scale.item(), optimizer.grad_norm])
    close(*results, atol=20 * max(np.finfo(dtype).eps, 1e-15))


def test_a_row_that_is_named_very_often_keeps_its_digits():
    table = twins("f")[0]
    pad.nn.init.zeros_(table.weight)
    (table(np.ones(200_000, int)) * np.float32(0.1)).sum().backward()
    close(table.weight.grad.values, 20_000, rtol=1e-6)
    pad.optim.SGD(table.parameters(), lr=1.0).step()
    close(table.weight.data[1], -20_000, rtol=1e-6)


def test_sparse_adam_follows_one_rule_in_every_dtype():
    def trained(dtype):
        pad.seed(0)
        table = twins(dtype)[0]
        optimizer = pad.optim.SparseAdam(table.parameters(), 0.1, eps=1e-2)
        for rows in ROWS, ROWS[0], ROWS[1]:
            (table(rows) ** 2).sum().backward()
            optimizer.step()
        return table.weight.data

    for dtype, tolerance in ("f2", 1e-2), ("f4", 1e-6), ("g", 1e-13):
        close(trained(dtype), trained("f8"), atol=tolerance)


@pytest.mark.parametrize("compiled", ["nothing", "loss", "step"])
def test_data_parallel_gives_rows_with_the_same_bits_on_any_workers(compiled):
    (table, dense), rows, found = twins(), np.random.default_rng(0).integers(9, size=(10, 4)), []
    np.sin(dense(rows)).mean().backward()

    def loss(rows):
        return np.sin(table(rows)).mean()

    sharded = pad.data_parallel(pad.jit(loss) if compiled == "loss" else loss, [table.weight], 3)
    for workers in 1, 3:
        with pad.Engine(workers):
            (pad.jit(sharded) if compiled == "step" else sharded)(rows)
        close(table.weight.grad, dense.weight.grad)
        found.append(table.weight.grad.values.tobytes())
        table.zero_grad()
    assert found[0] == found[1]


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("Adam", {}, "Adam cannot take a sparse gradient"),
        ("AdamW", {}, "AdamW cannot take a sparse gradient"),
        ("RMSprop", {}, "RMSprop cannot take a sparse gradient"),
        ("SGD", {"weight_decay": 0.1}, "sparse gradient with weight_decay"),
        ("Adagrad", {"weight_decay": 0.1}, "sparse gradient with weight_decay"),
        ("SparseAdam", {}, "only sparse gradients, but one of shape \\(2,\\) is dense"),
    ],
)
def test_an_optimizer_that_cannot_take_a_gradient_says_so_and_changes_nothing(
    name, settings, message
):
    (table, dense), bias = twins(), pad.Parameter(np.zeros(2))
    optimizer = getattr(pad.optim, name)([table.weight, bias], **settings)
    (table(ROWS) + bias).sum().backward()
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.step()
    equal(table.weight.data, dense.weight.data)
    assert not bias.data.any() and bias.grad is not None and len(table.weight.grad.rows) == 4


@MODES
@pytest.mark.parametrize("index", [9, -1, 2**40])
def test_an_index_outside_the_table_is_an_error(index, mode):
    lookup = mode(twins()[0].forward)
    lookup(np.array([0, 8]))
    with pytest.raises(IndexError, match=f"index {index} is not from 0 to 8"):
        lookup(np.array([0, index]))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([1, 2],), {}, "2-D indices, or 1-D ones and offsets"),
        ((ROWS, [0]), {}, "2-D indices, or 1-D ones and offsets"),
        (([1, 2], [1]), {}, "must start at 0"),
        (([1, 2], [0, 2, 1]), {}, "never fall"),
        (([1, 2], [0, 3]), {}, "within the 2 indices"),
        (([1, 2], [0.0]), {}, "offsets must be integers"),
        (([1, 2], [0], [1.0, 2.0]), {}, 'need mode="sum"'),
        (([1, 2], [0], [1.0]), {"mode": "sum"}, "per_sample_weights have shape"),
        ((ROWS,), {"mode": "min"}, "mode must be one of"),
    ],
)
def test_bags_that_make_no_sense_are_refused(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pad.nn.EmbeddingBag(9, 2, **options)(*arguments)


@MODES
def test_a_table_may_be_frozen_and_replaced(mode):
    (table, _), scale = twins(), pad.Parameter(1.0)
    differentiate = mode(lambda rows: (table(rows) * scale).sum().backward())
    for wanted in False, True:
        table.requires_grad_(wanted)
        differentiate(ROWS)
        assert (table.weight.grad is not None) == wanted
    stale = table(ROWS).sum()
    table.weight.data = np.ones((3, 20), "f").T
    with pytest.raises(ValueError, match="changed from float64 of shape"):
        stale.backward()
    differentiate(ROWS + 10)
    pad.optim.SGD([table.weight], lr=1.0).step()
    equal(table.weight.data[10:15, 2], [0, -1, 1, 1, -1])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_run_goes_its_own_way(clone):
    table = twins()[0]
    run = table, pad.optim.SparseAdam(table.parameters(), 0.1)

    def step(table, optimizer):
        (table(ROWS) ** 2).sum().backward()
        optimizer.step()
        return table.weight.data.copy()

    step(*run)
    table(ROWS[0]).sum().backward()
    twin = clone(run)
    equal([step(*run), step(*run)], [step(*twin), step(*twin)])
    assert isinstance(twin[0].weight, pad.Parameter) and repr(table.weight).startswith("Parameter(")
