import numpy as np
import pytest
from numpy.testing import assert_allclose

import parallel_ad as pad
from parallel_ad.nn import sweeps
from parallel_ad.ops import cells
from parallel_ad.trees import flatten

rng = np.random.default_rng(0)
KINDS = pytest.mark.parametrize("kind", ["LSTM", "GRU"])


@KINDS
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "jit"])
def test_lengths_match_pytorchs_packed_sequences(kind, compiled):
    torch = pytest.importorskip("torch")
    settings = {"num_layers": 2, "batch_first": True, "bidirectional": True}
    theirs = getattr(torch.nn, kind)(2, 3, **settings).double()
    ours = getattr(pad.nn, kind)(2, 3, **settings, dtype=np.float64)
    ours.load_state_dict(theirs.state_dict(), layout="torch")

    def step(x, initial, lengths):
        outputs = flatten(ours(x, initial, lengths=lengths))[0]
        sum(np.sin(y + 1).sum() for y in outputs).backward()
        return [y.detach() for y in outputs]

    step = pad.jit(step) if compiled else step
    for lengths in np.array([[2, 4, 1], [3, 1, 3]]):
        x, state = rng.normal(size=(3, 4, 2)), rng.normal(size=(4, 3, 3))
        x[np.arange(4) >= lengths[:, None]] = np.nan
        our_x, our_state = map(pad.Parameter, (x, state))
        their_x, their_state = (torch.tensor(a, requires_grad=True) for a in (x, state))
        both = [(s, s) if kind == "LSTM" else s for s in (our_state, their_state)]
        packed = torch.nn.utils.rnn.pack_padded_sequence(their_x, lengths, True, False)
        y, final = theirs(packed, both[1])
        y = torch.nn.utils.rnn.pad_packed_sequence(y, True, total_length=4)[0]
        expected = [y, *(final if kind == "LSTM" else [final])]
        sum((y + 1).sin().sum() for y in expected).backward()
        for got, y in zip(step(our_x, both[0], lengths), expected, strict=True):
            assert_allclose(np.asarray(got), y.detach(), atol=1e-12)
        assert_allclose(our_x.grad, their_x.grad, atol=1e-12)
        assert_allclose(our_state.grad, their_state.grad, atol=1e-12)
    for weight, their_weight in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_allclose(weight.grad.T, their_weight.grad, atol=1e-12)


@KINDS
def test_every_order_and_mode_of_derivative(kind):
    layer, x = getattr(pad.nn, kind)(2, 2, dtype=np.float64), rng.normal(size=(3, 2, 2))

    def output(x):
        return layer(x, lengths=[3, 2])[0]

    pad.testing.check_grads(output, (x,))
    with pad.no_grad():
        assert_allclose(pad.jacrev(output)(x), pad.jacfwd(output)(x), atol=1e-12)


@KINDS
def test_eager_mode_runs_no_scan_and_may_go_back_twice(kind, monkeypatch):
    monkeypatch.setattr(sweeps, "scan", None)
    x = pad.Parameter(np.ones((4, 2), "f"))
    y = getattr(pad.nn, kind)(2, 3)(x, lengths=3)[0]
    y.backward(retain_graph=True)
    once = x.grad.copy()
    y.backward()
    assert (x.grad == 2 * once).all() and once[:3].all() and not once[3].any()


@pytest.mark.parametrize(
    ("lengths", "message"),
    [([1, 5], "from 0 to the 4 steps, not 5"), ([1], r"shape \(2,\)"), ([1.0, 2.0], "integers")],
)
def test_bad_lengths_are_named(lengths, message):
    layer = pad.nn.GRU(2, 3)
    for function in layer, pad.jit(layer):
        with pytest.raises(ValueError, match=message):
            function(np.ones((4, 2, 2), "f"), lengths=np.array(lengths))


@pytest.mark.parametrize("dtype", ["f", "d"])
@pytest.mark.parametrize(
    ("kernel", "gates"),
    [
        (cells.lstm_cell, [4, 0]),
        (cells.lstm_cell_grad, [4, 0, 0, 0, 0]),
        (cells.gru_cell, [3, 3, 0]),
        (cells.gru_cell_grad, [3, 3, 0, 0]),
    ],
)
def test_kernels_follow_their_definitions(kernel, gates, dtype):
    for scale in 1e-6, 0.4, 3.0:
        inputs = [scale * rng.standard_normal((5, n, 37) if n else (5, 37), dtype) for n in gates]
        results = (flatten(f(*inputs))[0] for f in (kernel, kernel.definition))
        for got, expected in zip(*results, strict=True):
            assert_allclose(got, expected, atol=16 * np.finfo(dtype).eps * abs(expected).max())
