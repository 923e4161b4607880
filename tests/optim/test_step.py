"""A step is one atomic act: under errors, Ctrl-C and threads."""

import copy
import itertools
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.optim import SGD, Adam, AdamW, RMSprop, lr_scheduler, tiles


def with_gradients(*shapes, dtype=float):
    rng = np.random.default_rng(0)
    weights = [pad.Parameter(rng.standard_normal(shape).astype(dtype)) for shape in shapes]
    for w in weights:
        w.grad = rng.standard_normal(w.shape)
    return weights


def in_threads(count, work):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(work, range(count)))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("kind", [SGD, Adam, AdamW, RMSprop])
def test_no_array_that_others_may_hold_is_written(kind):
    [w] = with_gradients((3, 2))
    optimizer = kind([w], weight_decay=0.1, maximize=True)
    optimizer.step()
    w.grad = np.full((3, 2), 5.0)
    held = [w.data, w.grad, *optimizer.state_dict()["state"][0].values()]
    copies = copy.deepcopy(held)
    optimizer.step(clip_norm=0.1, clip_value=1)
    np.testing.assert_equal(held, copies)
    assert not np.array_equal(w.data, held[0])


def test_a_graph_in_flight_keeps_its_weights():
    w = pad.Parameter(3.0)
    loss, w.grad = w * w, 1.0
    SGD([w], lr=1.0).step()
    loss.backward()
    assert (w.item(), w.grad) == (2.0, 6.0)


def test_an_error_at_the_last_parameter_changes_nothing():
    first, last = with_gradients(2, 2)
    last.grad = np.array([1e308, 0])
    before, optimizer = first.data, SGD([first, last], lr=10.0, momentum=0.9)
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        optimizer.step()
    assert first.data is before and first.grad is not None
    assert optimizer.state_dict()["state"] == {}


def test_ctrl_c_at_any_line_finds_all_done_or_nothing():
    outcomes = set()
    for fatal in itertools.count():
        weights = with_gradients(2, 3)
        optimizer, before = Adam(weights), [w.data for w in weights]
        lines = itertools.count()

        def interrupt(frame, event, _, lines=lines, fatal=fatal):
            # A trace function can also raise just before a `with` exits, which a signal cannot.
            if frame.f_code.co_name == "_step" and event == "line":
                return None
            if event == "line" and next(lines) == fatal:
                raise KeyboardInterrupt
            return interrupt

        previous = sys.gettrace()
        sys.settrace(interrupt)
        try:
            optimizer.step()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(previous)
        with ThreadPoolExecutor(1) as other_thread:  # It would wait on a lock left taken.
            state = other_thread.submit(optimizer.state_dict).result()["state"]
        done = {w.data is not old for w, old in zip(weights, before, strict=True)}
        done |= {w.grad is None for w in weights} | {index in state for index in (0, 1)}
        assert len(done) == 1
        outcomes |= done
    assert outcomes == {False, True}


def test_threads_and_two_optimizers_apply_every_gradient_once():
    a, b, c = (pad.Parameter(np.zeros(1000)) for _ in range(3))
    optimizers = SGD([a, b, c], lr=1.0), SGD([c, b, a], lr=1.0)

    def train(thread):
        for _ in range(60):
            (a.sum() + b.sum() + c.sum()).backward()
            optimizers[thread % 2].step()
            with pad.snapshot([a, b, c]):
                assert a.data[0] == b.data[0] == c.data[-1]

    in_threads(4, train)
    assert {*a.data, *b.data, *c.data} == {-240.0}


def test_every_threads_schedule_step_counts_once():
    schedule = lr_scheduler.LambdaLR(SGD(with_gradients(1), lr=1.0), lambda epoch: epoch)
    in_threads(4, lambda _: [schedule.step() for _ in range(200)])
    assert (schedule.last_epoch, schedule.get_last_lr()) == (800, [800.0])


def test_same_bits_at_any_worker_count():
    results = set()
    for workers in (1, 2, 5):
        weights = with_gradients((tiles.WORTH_THREADS // 64 + 1, 64), 7, dtype=np.float32)
        with pad.Engine(workers):
            AdamW(weights).step(clip_norm=1.0)
        results.add(b"".join(w.data.tobytes() for w in weights))
    assert len(results) == 1


@pytest.mark.parametrize(("dtype", "size"), [("f2", 1e3), ("f4", 1e30), ("f8", 1e200)])
def test_gradients_whose_squares_overflow_are_still_clipped(dtype, size):
    w = pad.Parameter(np.zeros(2, dtype))
    w.grad = np.array([3, 4]) * size
    SGD([w], lr=1.0).step(clip_norm=5)
    np.testing.assert_allclose(w.data, [-3, -4], rtol=2e-3)


def test_zero_grad():
    w, untouched = *with_gradients(2), pad.Parameter(1.0)
    optimizer = SGD([w, untouched])
    optimizer.zero_grad(set_to_none=False)
    assert (w.grad.tolist(), untouched.grad) == ([0, 0], None)
    optimizer.zero_grad()
    assert w.grad is None


def test_groups_can_be_added_and_changed():
    a, b = pad.Parameter(np.float32(0)), pad.Parameter(0.0)
    optimizer = SGD([a], lr=1)
    optimizer.add_param_group({"params": b, "lr": 3, "name": "late"})
    optimizer.param_groups[0]["lr"] *= np.float64(2)
    optimizer.param_groups[1].update(momentum=0.5)
    for _ in range(2):
        (a + b).backward()
        optimizer.step()
    assert (a.item(), a.dtype, b.item()) == (-4, np.float32, -7.5)
    assert optimizer.param_groups[1]["name"] == "late"


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_trains_on_by_itself(clone):
    weights = with_gradients(2)
    schedule = lr_scheduler.ExponentialLR(Adam(weights), 0.5)
    schedule.optimizer.step()
    runs = [(weights, schedule), clone((weights, schedule))]
    for [w], schedule in runs:
        w.grad = np.ones(2)
        schedule.step()
        schedule.optimizer.step()
    np.testing.assert_array_equal(runs[0][0][0].data, runs[1][0][0].data)
    assert schedule.last_epoch == 1


def test_a_parameter_may_change_dtype_but_not_shape():
    [w] = with_gradients(2)
    optimizer = Adam([w])
    optimizer.step()
    w.data, w.grad = w.data.astype("f4"), np.ones(2)
    optimizer.step()
    assert w.dtype == optimizer.state_dict()["state"][0]["exp_avg"].dtype == np.float32
    w.data, w.grad = np.ones((3, 2)), np.ones((3, 2))
    with pytest.raises(ValueError, match="changed shape"):
        optimizer.step()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: SGD(iter([])), ValueError, "no Parameters"),
        (lambda w: SGD([w.data]), TypeError, "not this ndarray"),
        (lambda w: SGD([w * 2]), TypeError, "not this Tensor"),
        (lambda w: SGD([w, w]), ValueError, "twice"),
        (lambda w: SGD([{"params": [w]}, {"params": [w]}]), ValueError, "twice"),
        (lambda w: SGD([{"parameters": [w]}]), ValueError, 'needs "params"'),
        (lambda w: SGD(pad.nn.Linear(1, 1)), TypeError, r"model.parameters\(\)"),
        (lambda w: SGD([w], lr=-1), ValueError, "lr must be at least 0"),
        (lambda w: SGD([w], lr=np.nan), ValueError, "lr must be"),
        (lambda w: SGD([w], lr="0.1"), TypeError, "lr must be a real number"),
        (lambda w: SGD([w], nesterov=True), ValueError, "nesterov"),
        (lambda w: Adam([w], betas=(0.9, 1)), ValueError, "below 1"),
        (lambda w: Adam([w], betas=0.9), ValueError, "two numbers"),
        (lambda w: SGD([w]).param_groups[0].update(lr=-1), ValueError, "lr must be"),
        (lambda w: SGD([w]).step(clip_norm=0), ValueError, "above 0"),
        (lambda w: SGD([w]).load_state_dict({}), ValueError, "no optimizer's state"),
        (lambda w: SGD([w]).load_state_dict(Adam([w]).state_dict()), ValueError, "not that of SGD"),
        (lambda w: lr_scheduler.StepLR([w], 3), TypeError, "needs an optimizer"),
        (lambda w: lr_scheduler.StepLR(SGD([w]), 0), ValueError, "step_size"),
        (lambda w: lr_scheduler.LambdaLR(SGD([w]), []), ValueError, "more groups"),
        (lambda w: lr_scheduler.SequentialLR(SGD([w]), [], [1]), ValueError, "one fewer"),
        (lambda w: lr_scheduler.ReduceLROnPlateau(SGD([w]), "low"), ValueError, "mode is"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(pad.Parameter([1.0]))


def stepped(gradient, **limits):
    w = pad.Parameter(np.zeros_like(gradient))
    w.grad, optimizer = gradient, pad.optim.SGD([w], lr=1)
    optimizer.step(**limits)
    return w.data, optimizer.grad_norm


@pytest.mark.parametrize(("size", "value"), [(6_000_000, 0.1), (4, 1e-25)])
def test_the_norm_of_a_long_or_a_tiny_float32_gradient(size, value):
    _, norm = stepped(np.full(size, value, np.float32), clip_norm=1)
    assert norm == pytest.approx(value * size**0.5, rel=5e-5, abs=0)


def test_clipping_a_large_float16_gradient_leaves_a_step():
    weight, _ = stepped(np.full(4, 6e4, np.float16), clip_norm=1e-3)
    np.testing.assert_allclose(weight, -5e-4, rtol=1e-3)


def test_measuring_an_infinite_norm_changes_no_gradient():
    weight, norm = stepped(np.array([np.inf, 1]), clip_norm=np.inf)
    assert (weight.tolist(), norm) == ([-np.inf, -1], np.inf)


def test_adam_follows_pytorchs_setting_for_decoupled_decay():
    w = pad.Parameter([1.0])
    group = {"params": [w], "decoupled_weight_decay": True}
    w.grad = np.ones(1)
    pad.optim.Adam([group], lr=0.1, weight_decay=0.5).step()
    np.testing.assert_allclose(w.data, 1 - 0.1 * 0.5 - 0.1)
