"""What a compiled function writes and draws comes out as in eager mode."""

import collections
import dataclasses
import functools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose
from ways import ways

import parallel_ad as pad
from parallel_ad import nn, trees

X = np.linspace(1, 2, 3, dtype=np.float32)


def plain(value):
    return value.data if isinstance(value, pad.Tensor) else value


class Keeper(nn.Module):
    def __init__(self):
        self.w = pad.Parameter(X / 4)
        self.array, self.table = np.zeros(3, "f4"), np.zeros((8, 3), "f4")
        self.tensor, self.buffer = pad.Tensor(X * 0), nn.Buffer(X * 0)
        self.count, self.total, self.first, self.hidden = 0, 0.0, True, None
        self.pair, self.parts, self.named = (X * 0, X * 0), [X * 0, X * 0], {"h": X * 0}
        self.history, self.window = [], collections.deque(maxlen=2)
        self.rng = np.random.default_rng(0)


def assigned(self, x):
    self.array = np.tanh(self.array) + x
    return self.array


def in_place(self, x):
    self.array += x
    self.tensor -= x
    return self.array * self.tensor


def by_another_name(self, x):
    array = self.array
    array *= 0.5
    np.add(array, x, out=array)
    return array


def counters(self, x):
    self.count += 1
    self.total += 0.5
    return x / self.count * 0.9**self.count + self.total


def rows(self, x):
    self.table[self.count] = x
    self.count = self.count + 1
    return self.table.sum(axis=0)


def slices(self, x):
    self.table[1:] = self.table[:-1].copy()
    self.table[0, :] += x
    return x


def none_at_first(self, x):
    self.hidden = x if self.hidden is None else np.tanh(self.hidden * self.w + x)
    return self.hidden


def absent_at_first(self, x):
    self.later = getattr(self, "later", 0) + x
    return self.later


def flag(self, x):
    y = x * 2 if self.first else x
    self.first = False
    return y


def containers(self, x):
    self.pair = self.pair[1], self.pair[0] + x
    self.named["h"] = self.named["h"] * 0.5 + x
    for k in range(2):
        self.parts[k] = self.parts[k] + self.pair[k]
    return self.parts[0] * self.named["h"]


def new_list(self, x):
    self.parts = [part + x for part in self.parts]
    return self.parts[1]


def only_written(self, x):
    self.hidden = x * 2
    self.history.append(x.sum())
    return x


def buffers(self, x):
    before = self.buffer
    self.buffer = 0.9 * self.buffer + 0.1 * x
    self.buffer += 1
    return self.buffer - before


def buffer_in_place(self, x):
    self.buffer[1:] += x[1:]
    return self.buffer * 1


def draws(self, x):
    noise = self.rng.standard_normal(3, np.float32) * 2
    self.rng.random(2)
    return nn.dropout(x, rng=self.rng) + noise + self.table[self.rng.integers(0, 8, 2)].sum()


def draws_around_values(self, x):
    return self.rng.normal(x, 2 * x) + self.rng.uniform(size=3)


def branches_on_a_counter(self, x):
    self.count += 1
    return x * len(str(self.count * 3) + "x" * self.count)


def reads_its_history(self, x):
    self.history.append(x * 2)
    return np.stack(self.history).mean(axis=0)


def keeps_a_window(self, x):
    self.window.append(x * 2)
    return sum(self.window)


@dataclasses.dataclass
class Box:
    value: object


def keeps_an_object(self, x):
    self.hidden = Box(x + (self.hidden.value if self.hidden else 0))
    return self.hidden.value


def branches_on_a_draw(self, x):
    self.array += 1
    return x if self.rng.random() < 0.5 else -x


def shuffles(self, x):
    order = np.arange(3)
    self.rng.shuffle(order)
    return x[order]


def state_of(model):
    state = {k: list(v) if k == "window" else v for k, v in vars(model).items() if k != "rng"}
    leaves, structure = trees.flatten(state)
    values = [plain(getattr(leaf, "value", leaf)) for leaf in leaves]
    return [np.nan if x is None else x for x in values] + [model.rng.random()], structure


def compare(forward, calls=6):
    ours, theirs = Keeper(), Keeper()
    compiled = pad.jit(functools.partial(forward, ours))
    for k in range(calls):
        got, expected = plain(compiled(X + k)), plain(forward(theirs, X + k))
        assert_allclose(got, expected, rtol=1e-5)
        assert got.dtype == expected.dtype
        (got, our_structure), (expected, structure) = state_of(ours), state_of(theirs)
        assert our_structure == structure
        for ours_now, theirs_now in zip(got, expected, strict=True):
            assert_allclose(ours_now, theirs_now, rtol=1e-5)
    assert (type(ours.count), type(ours.total), type(ours.buffer)) == (int, float, nn.Buffer)
    return ways(compiled)


@pytest.mark.parametrize(
    "forward",
    [
        *(assigned, in_place, by_another_name, counters, rows, slices, none_at_first, flag),
        *(absent_at_first, containers, new_list, only_written, buffers, buffer_in_place),
        *(draws, draws_around_values),
    ],
)
def test_changing_state_needs_few_recordings(forward):
    found = compare(forward, calls=8)
    assert found.recorded <= 4 and not found.eager


@pytest.mark.parametrize(
    "forward",
    [
        *(branches_on_a_counter, reads_its_history, keeps_a_window, keeps_an_object),
        *(branches_on_a_draw, shuffles),
    ],
)
def test_state_that_steers_the_function_is_followed(forward):
    assert compare(forward, calls=12).followed == 12


def test_an_update_in_place_keeps_the_array():
    model = Keeper()
    array, compiled = model.array, pad.jit(functools.partial(in_place, model))
    compiled(X), compiled(X)
    assert model.array is array
    model.array = X * 5
    compiled(X)
    assert_allclose([array, model.array], [X * 2, X * 6])


def test_gradients_flow_through_state_into_earlier_calls():
    gradients = []
    for wrap in (pad.jit, lambda f: f):
        model = Keeper()
        step = wrap(functools.partial(none_at_first, model))
        sum(step(X / k).sum() for k in range(1, 5)).backward()
        gradients.append(model.w.grad)
    assert_allclose(*gradients, rtol=1e-5)


def test_state_in_a_cell():
    total, n = 0, 0

    @pad.jit
    def mean(x):
        nonlocal total, n
        total += x
        n += 1
        return total / n

    assert_allclose([mean(X * k) for k in (1, 3, 5)], [X, X * 2, X * 3])


def test_a_failed_call_leaves_the_state_as_eager_mode_would():
    model = Keeper()
    with pytest.raises(ValueError, match="shape"):
        pad.jit(lambda x: only_written(model, x) + assigned(model, x))(np.ones(4))
    assert type(model.array) is np.ndarray and not model.array.any()
    assert_allclose(model.hidden, np.full(4, 2))


def test_threads_may_share_state():
    model = Keeper()
    compiled = pad.jit(lambda x: only_written(model, x) + assigned(model, x) * 0)
    with ThreadPoolExecutor(6) as pool:
        assert_allclose(list(pool.map(compiled, [X] * 24)), [X] * 24)
    assert len(model.history) == 24


GLOBAL_RNG = np.random.default_rng()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, rng: x + rng.standard_normal(3) + nn.dropout(x, rng=rng),
        lambda x, rng: x[rng.permutation(3)] * rng.choice([1.0, 2.0], 3),
        lambda x, _: x * GLOBAL_RNG.uniform(size=3),
        lambda x, _, draw=GLOBAL_RNG.normal: x * draw(size=3),
        lambda x, _: x + np.random.randn(3) * np.random.normal(size=3),
        lambda x, _: x + np.random.default_rng(3).random(3),
    ],
)
@pytest.mark.parametrize("check", [False, True])
def test_draws_come_from_each_calls_generator(function, check):
    results = []
    for run in (function, pad.jit(function, check=check)):
        np.random.seed(1)
        GLOBAL_RNG.bit_generator.state = np.random.PCG64(2).state
        results.append([run(X, np.random.default_rng(seed)) for seed in range(4)])
    assert_allclose(*results, rtol=1e-6)
    assert not ways(run).replayed


def test_draws_from_a_random_state():
    ours, theirs = np.random.RandomState(0), np.random.RandomState(0)
    compiled = pad.jit(lambda x: x + ours.randn(3))
    assert_allclose([compiled(X) for _ in range(3)], X + theirs.randn(3, 3))


def reseeds(x):
    np.random.seed(0)
    return x * np.random.rand(3)


@pytest.mark.parametrize(
    "function",
    [lambda x: x * random.random(), lambda x: x * scipy.stats.norm.rvs(size=3), reseeds],
)
def test_other_draws_are_made_at_every_call(function):
    results = []
    for run in (function, pad.jit(function)):
        random.seed(0), np.random.seed(0)
        results.append([[*run(X), np.random.rand()] for _ in range(4)])
    assert_allclose(*results, rtol=1e-6)


def test_an_iterator_and_an_unseeded_generator_move_on():
    batches = iter(range(9))
    for function in (lambda: X * next(batches), lambda: X * np.random.default_rng().random()):
        compiled = pad.jit(function)
        assert len({compiled()[0] for _ in range(5)}) == 5


def world():
    """A training step, and ways to change everything around it."""
    pad.seed(0)
    keeper, settings, table, rate = Keeper(), {"power": 2, "shift": 0.5}, np.ones(3), 1.0
    model = optimizer = None

    def new_model(r):
        nonlocal model, optimizer
        model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.25), np.tanh).astype(float)
        optimizer = pad.optim.SGD(model.parameters(), lr=0.01)

    def rebind(r):
        nonlocal table, rate
        table, rate = r.random(3), r.random()

    def step(x):
        y = model(x + assigned(keeper, x) / 9 + counters(keeper, x) / 9) * np.exp(-table)
        loss = ((y - settings["shift"] + keeper.rng.random(3)) ** settings["power"]).sum() * rate
        loss.backward()
        optimizer.step()
        return loss

    new_model(None)
    return step, [
        new_model,
        rebind,
        lambda r: table.__setitem__(r.integers(3), r.random()),
        lambda r: settings.update(power=int(r.integers(1, 4))),
        lambda r: settings.update(shift=r.random()),
        lambda r: model.train(bool(r.integers(2))),
        lambda r: setattr(model[1], "p", r.random() / 2),
        lambda r: setattr(model[0], "alpha", r.random()),
        lambda r: model.__setitem__(2, [np.sin, np.tanh][r.integers(2)]),
        lambda r: setattr(keeper, "array", r.random(3)),
        lambda r: keeper.array.fill(0),
        lambda r: setattr(keeper, "count", int(r.integers(9))),
        lambda r: setattr(keeper, "rng", np.random.default_rng(r.integers(9))),
        lambda r: keeper.rng.random(),
        lambda r: optimizer.param_groups[0].update(lr=r.random() / 50),
    ]


@pytest.mark.parametrize("seed", range(6))
def test_random_changes_between_calls(seed):
    def losses(wrap):
        (step, changes), r = world(), np.random.default_rng(seed)
        step = wrap(step)
        for _ in range(30):
            for _ in range(r.poisson(0.7)):
                changes[r.integers(len(changes))](r)
            yield plain(step(r.random(3)))

    assert_allclose(list(losses(pad.jit)), list(losses(lambda step: step)), rtol=1e-5)
