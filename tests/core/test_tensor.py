import copy
import math
import pickle
import tracemalloc

import numpy as np
import pytest

import parallel_ad as pad

A = np.array([[1.5, -2.0, 3.0], [4.0, 0.5, -6.0]])


def test_grad_starts_as_none_accumulates_and_is_assignable():
    w = pad.Parameter(A)
    assert w.grad is None and not np.shares_memory(w.data, A)
    (w * 2).backward()
    (w * 3).backward(A)
    np.testing.assert_array_equal(w.grad, 2 + 3 * A)
    w.data -= w.grad
    np.testing.assert_array_equal(w.data, A - (2 + 3 * A))
    w.grad = None
    assert w.grad is None
    with pytest.raises(ValueError, match="shape"):
        w.grad = np.ones(2)


def test_a_graph_runs_again_only_if_retained():
    w = pad.Parameter(2.0)
    y = w * w
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(pad.GraphFreedError, match="retain_graph"):
        y.backward()
    assert w.grad == 8


def test_detach_and_no_grad_leave_the_graph():
    w = pad.Parameter(3.0)
    (w * w.detach()).backward()
    assert w.grad == 3
    with pad.no_grad():
        y = w * 2
    with pytest.raises(pad.GraphError, match="no graph"):
        y.backward()


EXPRESSIONS = """
    x % 2; 7 % x; x // 2; 7 // x; divmod(x, 2); -x; +x; abs(x); x ** 2; 2 ** x; x @ x.T
    x < 1; x >= A; x == A; x != 3; ~(x > 0) | (x > 3); x.astype(int) << 1; A * x; A @ x.mT
    x.sum(0, None, None, True); x.mean(axis=(0, 1)); x.prod(1); x.var(ddof=1)
    x.std(1, None, None, 1)
    x.max(1, None, True); x.min(); x.cumsum(1); x.cumprod(); x.argmax(1); x.argsort(); x.any(0)
    x.clip(0, 2); x.clip(max=1); x.round(); x.trace(); x.dot(A.T); x.take([0, 2], 1); x.repeat(2, 0)
    x.diagonal(1); x.compress([True, False], 0); x.nonzero(); x.flatten("F"); x.T.ravel("K")
    x.T.ravel("A"); x.reshape(3, 2); x.transpose(1, 0); x.swapaxes(0, 1); x[:1].squeeze(); x.conj()
    x.real; x.imag; x.astype("f4", copy=False); x.flat[4]; list(x.flat); list(x); list(reversed(x))
    len(x); 3.0 in x; 9 in x; x.size; x.nbytes; x.item(4); sum(x); max(x[0]); round(x[0, 0])
    np.add.reduce(x); np.maximum.reduce(x, 1); np.multiply.accumulate(x, 1); np.multiply.outer(x, x)
    np.add(x, 1, dtype="f4"); np.sum(x, out=None); np.sum(a=x, dtype="f4"); np.mean(x > 0)
    np.median(x.astype(int)); np.var(x.astype(int)); np.mean((x * 0 + 6e4).astype("f2"))
    np.pad(x.astype(int), 1, "mean"); np.diff(x > 0); x[x.argmax(0), [0, 1, 2]]; x[x > 0]
"""


@pytest.mark.parametrize(
    "text", [e.strip() for e in ";".join(EXPRESSIONS.strip().split("\n")).split(";")]
)
def test_operators_and_methods_match_ndarray(text):
    found, expected = (eval(text, {"np": np, "A": A, "x": x}) for x in (pad.Parameter(A), A))
    with pad.no_grad():
        found, expected = np.asarray(found), np.asarray(expected)
    np.testing.assert_allclose(found, expected, rtol=1e-6, strict=True)


def assign_into_an_array(t):
    np.zeros(3)[:2] = t[:2]


def add_into_an_array(t):
    total = np.zeros(3)
    total += t


@pytest.mark.parametrize(
    "drop",
    [
        np.asarray,
        pad.Tensor,
        assign_into_an_array,
        add_into_an_array,
        lambda t: np.array([t[0], t[1]]),
        lambda t: np.full(3, t[0]),
        lambda t: np.full(3, t[0], float),
        lambda t: np.sum(t, out=np.zeros(())),
        lambda t: math.sin(t[0]),
        lambda t: complex(t[0]),
        lambda t: t * [t[0], 1, 2],
        lambda t: pickle.dumps(t * 2),
    ],
)
def test_what_would_drop_the_graph_names_the_fix(drop):
    with pytest.raises(TypeError, match=r"pad\.array"):
        drop(pad.Parameter([1.0, 2.0, 3.0]))


def test_one_element_cannot_be_assigned_into_an_array():
    with pytest.raises((TypeError, ValueError)) as raised:
        np.zeros(3)[0] = pad.Parameter(1.0)
    assert "np.zeros_like" in str(raised.value.__cause__ or raised.value)


def test_an_arrays_dot_never_gives_zeros():
    w = np.array([1.0, 2.0])
    with pytest.raises(TypeError, match="drop"):
        pad.grad(lambda x: w.dot(x))(np.ones(2))


def test_conversion_is_allowed_once_nothing_can_be_lost():
    loss = (pad.Parameter([1.0, 2.0]) ** 2).sum()
    assert (loss.item(), f"{loss:.1f}", float(loss.detach())) == (5, "5.0", 5)
    loss.backward()
    assert float(loss) == 5


def test_an_unsupported_function_is_named():
    with pytest.raises(TypeError, match=r"numpy\.packbits is not supported.*pad\.Operation"):
        np.packbits(pad.Tensor([1, 0]))


def test_array_builds_from_nested_lists():
    def rotation(angle):
        return pad.array([[np.cos(angle), -np.sin(angle), 0], (np.sin(angle), np.cos(angle), 1.0)])

    value, tangent = pad.jvp(rotation, (0.0,), (1.0,))
    assert (value.tolist(), tangent.tolist()) == ([[1, 0, 0], [0, 1, 1]], [[0, -1, 0], [1, 0, 0]])
    assert pad.array([1, 2], np.float32).dtype == np.float32
    with pytest.raises(ValueError, match="same shape"):
        pad.array([pad.Tensor([1.0]), pad.Tensor([1.0, 2.0])])
    endless = []
    endless.append(endless)
    with pytest.raises(ValueError, match="64 deep"):
        pad.array(endless)


def test_repr():
    assert repr(pad.Parameter(np.float32([1, 2]))) == "Parameter([1., 2.], dtype=float32)"
    assert repr(pad.Parameter(np.eye(2)) * 2) == (
        "Tensor([[2., 0.],\n        [0., 2.]], requires_grad=True)"
    )


class Tagged(pad.Parameter):
    pass


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_cloned_parameter_is_independent(clone):
    w = Tagged([1.0, 2.0])
    w.tag = "bias"
    w.sum().backward()
    twin = clone(w)
    (twin * 2).sum().backward()
    twin.data[0] = 9
    assert (type(twin), twin.tag, twin.grad.tolist()) == (Tagged, "bias", [3, 3])
    assert (w.tolist(), w.grad.tolist()) == ([1, 2], [1, 1])
    assert not clone(w.detach()).requires_grad


def test_deepcopy_keeps_ties_and_graphs():
    w = pad.Parameter([1.0])
    first, second = copy.deepcopy([w, w])
    assert first is second is not w
    gradient = pad.grad(lambda p: copy.deepcopy(p)["a"] ** 2)({"a": 3.0})
    assert gradient == {"a": 6}


@pytest.mark.parametrize("index", [lambda k: k, lambda k: np.array([k, k])])
def test_lookups_share_one_array_of_zeros(index, monkeypatch):
    table, zeros, made = pad.Parameter(np.ones((20_000, 8))), np.zeros, []
    monkeypatch.setattr(np, "zeros", lambda shape, *args: made.append(shape) or zeros(shape, *args))
    tracemalloc.start()
    loss = sum(table[index(k)].sum() for k in range(200))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    loss.backward()
    assert peak < table.nbytes and made.count(table.shape) == 1
    assert table.grad.sum() == loss.item()


def test_an_index_array_may_be_refilled_before_backward():
    w, rows = pad.Parameter([1.0, 2.0, 3.0]), np.array([0, 0])
    y = w[rows]
    rows[:] = 2
    y.backward()
    assert w.grad.tolist() == [2, 0, 0]


def test_a_gradient_outlasts_a_change_of_dtype():
    w = pad.Parameter(A)
    (w * 2).backward()
    w.data = w.data.astype(np.float32)
    np.testing.assert_array_equal(w.grad, np.full(A.shape, 2, np.float32), strict=True)


def test_a_sparse_gradient_compares_by_element():
    gradient = pad.SparseGradient([1], [[2.0]], (3, 1))
    assert (gradient == 0).ravel().tolist() == [True, False, True]
    assert (gradient != 0).ravel().tolist() == [False, True, False]
