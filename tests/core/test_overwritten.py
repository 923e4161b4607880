"""An array that changes between forward and backward gives the forward's gradient, or an error."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ways import replayed

import parallel_ad as pad
from parallel_ad.core import exposure, saved
from parallel_ad.native import DEFINITIONS

LARGE, SMALL = (96, 64), (6, 4)
FORWARDS = {
    "product": lambda x, w: x @ w.T,
    "elementwise": lambda x, w: x * w,
    "view": lambda x, w: x.T[::-1] * w.T,
    "einsum": lambda x, w: np.einsum("ij,ij->i", x, w),
    "linear": lambda x, w: pad.nn.linear(x, w.T),
    "Tensor": lambda x, w: pad.Tensor(x).reshape(-1) * w.ravel(),
    "leaf": lambda x, w: pad.Tensor(x, requires_grad=True).T * w.T,
    "checkpoint": lambda x, w: pad.checkpoint(lambda w: np.sin(x * w))(w),
    "jit": lambda x, w: replayed(pad.jit(lambda x, w: np.sin(x * w)), np.asarray(x), w),
}
CHANGES = {
    "one element": lambda x: x.__setitem__((3, 1), 9),
    "two swapped": lambda x: x.__setitem__(([1, 2], 2), x[[2, 1], 2]),
    "a sign": lambda x: np.negative(x[-1, -2:], out=x[-1, -2:]),
}


def random(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def overwritten():
    return pytest.raises(pad.GraphError, match="overwritten before backward")


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("forward", FORWARDS)
def test_a_large_input_that_changes_is_an_error(forward, change):
    x, w = random(LARGE), pad.Parameter(random(LARGE, 1))
    y = FORWARDS[forward](x, w)
    CHANGES[change](x)
    with overwritten():
        y.backward()
    assert w.grad is None


@pytest.mark.parametrize("forward", FORWARDS)
def test_a_small_input_may_change(forward):
    x, w = random(SMALL), pad.Parameter(random(SMALL, 1))
    FORWARDS[forward](x, w).backward()
    expected, w.grad = w.grad, None
    y = FORWARDS[forward](x, w)
    x[...] = 7
    y.backward()
    np.testing.assert_array_equal(w.grad, expected)


def test_a_followed_call_copies_even_a_large_input():
    x, w = random(LARGE), pad.Parameter(random(LARGE, 1))
    y, expected = pad.jit(np.multiply)(x, w), x.copy()
    x[...] = 7
    y.backward()
    np.testing.assert_array_equal(w.grad, expected)


@pytest.mark.parametrize("taken_before", [False, True])
@pytest.mark.parametrize("which", [0, 1, 2], ids=["Parameter", "input", "output"])
def test_a_write_through_data_is_found(which, taken_before):
    w = pad.Parameter(random(LARGE))
    tensors = w, (h := w * w), np.exp(np.sin(h))
    array = tensors[which].data if taken_before else None
    y = (tensors[2] * w * h).sum()
    (array if taken_before else tensors[which].data)[5, 7] += 1
    with overwritten():
        y.backward()


def test_an_array_given_to_a_parameter_is_watched():
    w, array = pad.Parameter(random(LARGE)), random(LARGE, 1)
    w.data = array
    y = w * w
    array[5, 7] = 0
    with overwritten():
        y.backward()


def test_the_argument_of_a_pullback_is_watched():
    x = random(LARGE)
    _, pullback = pad.vjp(lambda x: np.sin(x.T), x)
    np.testing.assert_allclose(pullback(np.ones(x.T.shape))[0], np.cos(x))
    x[5, 7] = 0
    with overwritten():
        pullback(np.ones(x.T.shape))


def test_a_workspace_that_an_operation_fills_again():
    workspace = np.empty(SMALL)

    class Exp(pad.Operation):
        def forward(self, x):
            self.save(np.exp(x, out=workspace))
            return workspace.copy()

        def backward(self, grad, y):
            return grad * y

    a, b = pad.Parameter(np.zeros(SMALL)), pad.Parameter(np.ones(SMALL))
    (Exp.apply(a) + Exp.apply(b)).backward()
    assert (a.grad == 1).all()


def test_rows_that_were_not_saved_may_change():
    rows, w = random((3, 4096)), pad.Parameter(np.ones(4096))
    y = rows[0] * w
    rows[1:] = 0
    y.backward()
    np.testing.assert_array_equal(w.grad, rows[0])


def test_only_what_the_user_can_write_to_is_read(monkeypatch):
    read, checksum = [], saved.checksum
    monkeypatch.setattr(saved, "checksum", lambda x, known: read.append(x) or checksum(x, known))
    x, layer = random(LARGE), pad.nn.Linear(64, 128)
    pad.nn.init.normal_(layer.weight)
    with pad.no_grad():
        layer.weight -= 1
    np.tanh(np.tanh(layer(x)) @ layer.weight.T).backward()
    assert len(read) == 2 and all(np.shares_memory(array, x) for array in read)


def read_only_file(path):
    writer = np.memmap(path / "x", float, "w+", shape=LARGE)
    return np.memmap(path / "x", float, "r", shape=LARGE), writer


def read_only_buffer(path):
    writer = np.zeros(LARGE)
    return np.frombuffer(memoryview(writer).toreadonly()).reshape(LARGE), writer


def locked_after_a_view_was_made(path):
    writer = (x := np.zeros(LARGE))[:]
    x.flags.writeable = False
    return x, writer


def locked_dlpack(path):
    x = np.from_dlpack(writer := np.zeros(LARGE))
    x.flags.writeable = False
    return x, writer


@pytest.mark.parametrize("forward", ["product", "view", "Tensor", "checkpoint", "jit"])
@pytest.mark.parametrize(
    "make", [read_only_file, read_only_buffer, locked_after_a_view_was_made, locked_dlpack]
)
def test_read_only_memory_that_another_holder_refills(make, forward, tmp_path):
    (x, writer), w = make(tmp_path), pad.Parameter(random(LARGE))
    y = FORWARDS[forward](x, w)
    writer[3, 1] = 9
    with overwritten():
        y.backward()


@pytest.mark.parametrize(
    "checksum", [exposure.checksum, DEFINITIONS["checksum"]], ids=["chosen", "plain"]
)
@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.data(), st.sampled_from("efdD"), st.integers(1, 37), st.sampled_from([1, -1, 2]))
def test_a_checksum_sees_every_element(checksum, data, dtype, columns, step):
    array = random((9, columns)).astype(dtype)[::step].T
    before = checksum(array)
    assert checksum(array) == before
    array[tuple(data.draw(st.integers(0, size - 1)) for size in array.shape)] += 1
    assert checksum(array) != before
