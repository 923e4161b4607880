"""A call's common path is native, gives what Python's path gives, and notices what that does."""

import sys
from collections import namedtuple
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from ways import replayed

import parallel_ad as pad
from parallel_ad.kernels.labels import label_factors
from parallel_ad.native import IS_BUILT
from parallel_ad.runtime import sync
from parallel_ad.runtime.engine import current_scheduler
from parallel_ad.testing import concurrently, explore

pytestmark = pytest.mark.skipif(not IS_BUILT, reason="the C extension is not built")
X = np.arange(6.0).reshape(2, 3)
Pair = namedtuple("Pair", "first second")


def python_functions_in(call):
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        call()
    finally:
        sys.setprofile(None)
    return names


def test_a_call_of_a_model_runs_no_python_but_its_entry():
    model = pad.nn.Sequential(pad.nn.Linear(3, 8), pad.nn.Dropout(), pad.nn.Tanh()).eval()
    compiled = pad.jit(lambda x, options: {"y": [model(x) * options["scale"], options["name"]]})
    options = {"scale": 2.0, "name": "kept"}
    with pad.no_grad():
        replayed(compiled, X, options=options)
        names = python_functions_in(partial(compiled, X, options=options))
        assert set(names) <= {"__call__", "raises_on_errors"}
        result = compiled(X[::-1], options={**options, "scale": 3.0})
        assert_allclose(result["y"][0], 3 * model(X[::-1]).data)
    assert result["y"][1] == "kept"


def test_a_training_step_runs_the_same_python_for_any_number_of_parameters():
    def functions(layers):
        model = pad.nn.Sequential(*(pad.nn.Linear(3, 3) for _ in range(layers)))
        optimizer = pad.optim.Adam(model.parameters())

        @pad.jit
        def step(x, labels):
            pad.nn.cross_entropy(model(x), labels).backward()
            optimizer.step()

        replayed(step, X, labels := np.array([0, 2]))
        return python_functions_in(partial(step, X, labels))

    assert functions(1) == functions(4)
    assert not {"analyse", "run_on", "_commit_any", "_rule"} & set(functions(1))


def test_each_difference_between_arguments_finds_its_own_replay():
    def function(a, b=1):
        a = a["x"] - a.get("y", 0) if isinstance(a, dict) else a[0] if type(a) is list else a
        return Pair(a * b, type(b) is bool)

    compiled = pad.jit(function, always=True)
    calls = [
        *([x] for x in (X, X.T, X.astype(np.float32), X.astype(">f8"), [X], np.float32(2), 2.0)),
        *([X, b] for b in (1, 2, True, 2.5, np.int8(3))),
        *([a] for a in ({"x": X, "y": 2 * X}, {"y": X, "x": 2 * X}, {"x": X})),
    ]
    for arguments in 4 * calls:
        found, expected = compiled(*arguments), function(*arguments)
        assert_array_equal(found.first, expected[0], strict=True)
        assert found.second is expected[1]


def test_a_brief_call_needs_no_permit_and_a_long_one_does():
    compiled, large = pad.jit(np.tanh), np.ones(200_000)
    with pad.Engine(1):
        replayed(compiled, X), replayed(compiled, large)
        for x, waits in (X, 0), (large, 1):
            current_scheduler().with_permit(partial(concurrently, partial(compiled, x)))
            assert current_scheduler().counts()["waits"] == waits


def test_a_call_that_looks_up_many_rows_needs_a_permit():
    table = pad.nn.Embedding(100, 64, sparse=True)
    compiled = pad.jit(pad.no_grad()(lambda rows: table(rows)[0]))
    with pad.Engine(1):
        for rows, waits in (np.arange(4), 0), (np.arange(2000) % 100, 1):
            replayed(compiled, rows)
            current_scheduler().with_permit(partial(concurrently, partial(compiled, rows)))
            assert current_scheduler().counts()["waits"] == waits


def test_parameters_are_read_without_their_locks_yet_at_one_instant():
    a, b = pad.Parameter(0.0), pad.Parameter(0.0)
    difference = pad.jit(pad.no_grad()(lambda: a - b))
    replayed(difference)
    assert sync.holding([a._node.lock], partial(concurrently, difference, timeout=30)) == [0]

    def scenario():
        a, b = pad.Parameter(0.0), pad.Parameter(0.0)
        optimizer, compiled = pad.optim.SGD([a, b]), pad.jit(pad.no_grad()(lambda: a - b))
        replayed(compiled), (a + b).backward()
        assert concurrently(compiled, optimizer.step)[0] == 0

    explore(scenario, 10, depth=40)


@pytest.mark.parametrize("smoothing", [0.0, 0.3])
@pytest.mark.parametrize("mean", [False, True])
def test_label_factors_match_their_definition(smoothing, mean):
    operands = [[2, -100, 0, 2], [0.5, 1.0, 3.0], smoothing, -100, mean, np.zeros(3, "f")]
    operands = list(map(np.asarray, operands))
    assert_array_equal(
        label_factors.ufunc(*operands), label_factors.definition(*operands), strict=True
    )
