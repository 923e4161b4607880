"""A matrix that many short products share is packed once, and the results stay the same."""

import sys

import numpy as np
import pytest
from compiler.sketches import Sketch, steps

import parallel_ad as pad
from parallel_ad.backends.cpu.passes import pack_matrices
from parallel_ad.kernels import panels
from parallel_ad.kernels.products import chain_matmul
from parallel_ad.native import IS_BUILT

pytestmark = pytest.mark.skipif(not IS_BUILT, reason="only the product in C has panels")
rng = np.random.default_rng(0)


def random(*shape, dtype=np.float64):
    return (rng.standard_normal(shape) / np.sqrt(shape[-1])).astype(dtype)


def chain(sketch, matrix, rows, uses):
    hidden = sketch.input(rows, len(matrix.array))
    for _ in range(uses):
        hidden = sketch.apply(np.tanh, sketch.matmul(hidden, matrix))
    return sketch.plan(hidden)


def packings(function, *arguments):
    """How many there are, once the results are known to be eager mode's at any worker count."""
    compiled, bits = pad.jit(function), set()
    expected = pad.trees.flatten(function(*arguments))[0]
    for workers in 1, 3:
        with pad.Engine(workers):
            found = pad.trees.flatten(compiled(*arguments))[0]
        for ours, theirs in zip(found, expected, strict=True):
            tolerance = 500 * np.finfo(theirs.dtype).eps * np.abs(theirs).max()
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)
        bits.add(b"".join(np.asarray(x).tobytes() for x in found))
    assert len(bits) == 1
    return str(compiled.plan(*arguments)).count("relay(")


@pytest.mark.parametrize("side", [96, 131])
@pytest.mark.parametrize("transposed", [False, True])
def test_products_one_after_another_share_one_packing(side, transposed, no_generated_code):
    matrix = (sketch := Sketch()).input(side, side)
    plan = chain(sketch, matrix.T if transposed else matrix, rows=7, uses=4)
    assert len(steps(plan, "relay")) == 1


@pytest.mark.parametrize(
    ("side", "rows", "uses"), [(96, 1, 4), (96, 97, 4), (96, 7, 3), (60, 7, 4)]
)
def test_a_matrix_that_would_not_repay_packing_is_left(side, rows, uses, no_generated_code):
    sketch = Sketch()
    assert not steps(chain(sketch, sketch.input(side, side), rows, uses), "relay")


def recurrence(w, bias, start, xs):
    def step(hidden, x):
        hidden = np.tanh(pad.nn.linear(hidden, w, bias) + x)
        return hidden, hidden

    return (pad.scan(step, start, xs)[1] ** 2).sum()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("rows", "side"), [(2, 128), (8, 150), (33, 300)])
def test_a_scan_and_its_reverse_each_pack_before_they_begin(rows, side, dtype):
    shapes = (side, side), (side,), (rows, side), (6, rows, side)
    arguments = [random(*shape, dtype=dtype) for shape in shapes]
    assert packings(pad.value_and_grad(recurrence, (0, 1, 2, 3)), *arguments) == 2


def test_a_while_loop_packs_parts_of_its_arguments_and_changes_a_carry_in_place():
    def run(both, start):
        def step(carry):
            count, hidden, history = carry
            hidden = np.tanh(np.tanh(hidden @ both[1]) @ both[0].T)
            history = history.copy()
            history[count] = hidden
            return count + 1, hidden, history

        first = np.array(0), start, np.zeros((5, *start.shape))
        return pad.while_loop(lambda carry: carry[0] < 5, step, first)[1:]

    assert packings(run, random(2, 96, 96), random(4, 96)) == 2


def test_a_loop_whose_steps_are_shared_out_packs_for_all_its_parts():
    def run(w, xs):
        def step(total, x):
            inner = pad.fori_loop(0, 2, lambda _, y: np.tanh(y @ w), x)
            return total + pad.fori_loop(0, 4, lambda _, y: np.sin(y @ w.T), inner).sum(), None

        return pad.scan(step, np.zeros(()), xs)[0]

    assert packings(run, random(96, 96), random(8, 16, 96)) >= 1


def test_a_matrix_that_changes_from_step_to_step_is_not_packed_before():
    def run(ws, start):
        def step(carry, w):
            hidden, own = carry
            return (np.tanh(np.tanh(hidden @ w) @ own), 0.9 * own), None

        return pad.scan(step, (start, ws[0]), ws)[0]

    assert packings(run, random(5, 96, 96), random(4, 96)) == 0


def test_the_packed_copies_have_a_limit(monkeypatch):
    def run(u, w, start):
        return pad.fori_loop(0, 5, lambda _, y: np.tanh(np.tanh(y @ u) @ w), start)

    monkeypatch.setattr(sys.modules[pack_matrices.__module__], "_MOST_PACKED_BYTES", 96 * 96 * 8)
    assert packings(run, random(96, 96), random(96, 96), random(4, 96)) == 1


@pytest.mark.parametrize("columns", [128, 141])
@pytest.mark.parametrize("addend", [None, "row", "matrix"])
def test_eager_products_with_a_packed_matrix_read_only_its_copy(columns, addend):
    a, matrix = random(9, 70), random(columns, 70).T
    addend = {None: None, "row": random(columns), "matrix": random(9, columns)}[addend]
    expected = a @ matrix + (0 if addend is None else addend)
    times = panels.times_matrix(matrix, len(a), uses=4)
    matrix[:, :128] = np.nan
    np.testing.assert_allclose(times(a, addend), expected, atol=1e-13)


def test_zeros_win_in_a_packed_gradient_and_overflow_is_reported():
    a, matrix = random(4, 70), random(70, 128)
    a[:, 3], matrix[3] = 0, np.inf
    found = panels.times_matrix(matrix, 4, 4, chain_matmul)(a)
    np.testing.assert_allclose(found, np.delete(a, 3, 1) @ np.delete(matrix, 3, 0), atol=1e-13)
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        panels.times_matrix(np.full((70, 128), 1e200), 4, 4)(np.full((4, 70), 1e200))


@pytest.mark.parametrize("layer", [pad.nn.LSTM, pad.nn.GRU])
def test_an_eager_recurrent_layer_packs_its_weight_once_each_way(layer, monkeypatch):
    module, x = layer(5, 130), random(6, 3, 5, dtype=np.float32)

    def gradient(x):
        (module(x := pad.Parameter(x))[0] ** 2).sum().backward()
        return x.grad

    calls, relay = [], panels.relay
    monkeypatch.setattr(panels, "relay", lambda x, out: calls.append(relay(x, out=out)))
    packed = gradient(x)
    assert len(calls) == 2
    monkeypatch.setattr(panels, "FEWEST_USES", 100)
    np.testing.assert_allclose(packed, gradient(x), atol=1e-6)
    assert len(calls) == 2
