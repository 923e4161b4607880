"""An update in place is one atomic act on a Parameter, whatever another thread does meanwhile."""

from itertools import cycle

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.testing import concurrently, explore, explore_all

START = [[1.0, 2.0], [3.0, 4.0]]
UPDATES = [
    "p -= 3",
    "p[0] += 3",
    "p[:, 1:] += 3",
    "p[0, 1] += 3",
    "p[0][1] += 3",
    "p[[0, 0]] += 3",
    "p[np.eye(2, dtype=bool)] += 3",
    "p.T += 3",
    "p.T[0] += 3",
    "p.flat[1] += 3",
    "row = p[0]; row += 3",
    "p[0] = 7",
    "p[0][np.array([True, False])] = 7",
    "np.copyto(p, 7.0, where=np.eye(2, dtype=bool))",
    "np.fill_diagonal(p, 7)",
    "p.data -= 3",
    "p.data[:, 1:] += 3",
    "p.data[[0, 0], 1 if p.ndim else 0] += 3",
    "p.data[0] = 7",
]
RIVALS = ["p[...] *= 2", "optimizer.step()", "model.load_state_dict({'p': np.full((2, 2), 9.0)})"]


def shared_state():
    model = pad.nn.Module()
    model.p = p = pad.Parameter(START)
    p.grad = np.full((2, 2), 10.0)
    return {"np": np, "p": p, "model": model, "optimizer": pad.optim.SGD([p], lr=1.0)}


def statement(source):
    code = compile(source, __file__, "exec")
    return pad.no_grad()(lambda state: exec(code, dict(state)))


def after(*statements):
    state = shared_state()
    for run in statements:
        run(state)
    return state["p"].tolist()


@pytest.mark.parametrize("source", UPDATES)
def test_an_update_alone_does_what_numpy_does(source):
    expected = np.array(START)
    statement(source.replace(".T +=", ".T[...] +=").replace(".data", ""))({"np": np, "p": expected})
    assert after(statement(source)) == expected.tolist()


@pytest.mark.parametrize(("source", "rival"), list(zip(UPDATES, cycle(RIVALS))))
def test_an_update_comes_wholly_before_or_after_another(source, rival):
    first, second = statement(source), statement(rival)
    serial = [after(first, second), after(second, first)]

    def scenario():
        state = shared_state()
        concurrently(lambda: first(state), lambda: second(state))
        assert state["p"].tolist() in serial

    explore(scenario, 40, depth=4, workers=1)


def test_a_buffer_is_updated_atomically_too():
    def scenario():
        counts = pad.nn.Buffer(np.zeros(2))

        def count():
            counts[0] += 1

        concurrently(count, count)
        assert counts.tolist() == [2, 0]

    explore_all(scenario, workers=1)


def test_an_update_inside_a_snapshot_keeps_the_steps_since():
    state = shared_state()
    with pad.snapshot([state["p"]]):
        state["optimizer"].step()
        statement("p -= 1; p[0] += 100")(state)
        assert state["p"].tolist() == START
    assert state["p"].tolist() == [[90, 91], [-8, -7]]


@pytest.mark.parametrize("index", [[0], [True, False]])
def test_separate_statements_store_the_value_that_they_computed(index):
    p = pad.Parameter(START)
    with pad.no_grad():
        kept = [p[index]]
        kept[0] += 10
        p.data = np.zeros((2, 2))
        p[index] = kept[0]
    assert p.tolist() == [[11, 12], [0, 0]]


def test_a_write_through_data_shows_in_the_array_and_other_uses_get_the_array():
    p, seen = pad.Parameter(START), {}
    seen[0] = array = p.data
    p.data *= 2
    p.data[0][1] = 0
    p.data.T[0] += 1
    seen[1], seen[2] = p.data, (p or None).data if p.size == 1 else p.data
    seen[type(p.data)] = p.data
    assert all(each is array for each in seen.values()) and np.ndarray in seen
    assert array.tolist() == [[3, 0], [7, 8]]
