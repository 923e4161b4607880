"""Dataclasses are containers in the transforms, and keep their meaning as objects under jit."""

import copy
import enum
import functools
import threading
from dataclasses import FrozenInstanceError, InitVar, asdict, dataclass, field, replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from ways import replayed, ways

import parallel_ad as pad
from parallel_ad import nn, trees
from parallel_ad.native import IS_BUILT

X = np.array([0.5, 1.0, 2.0])


class Mode(enum.IntEnum):
    FAST = 1


def model_class(**options):
    @dataclass(**options)
    class Base:
        w: np.ndarray
        b: float = 0.5

    @dataclass(**options)
    class Model(Base):
        name: str = "model"
        act: object = np.tanh
        missing: object = None
        depth: int = 2
        mode: Mode = Mode.FAST
        gain: float = field(default=3.0, metadata={"static": True})

        def __post_init__(self):
            if self.depth < 1:  # This would raise for a gradient, whose depth is None.
                raise ValueError

        def __call__(self, x):
            for _ in range(self.depth if self.mode is Mode.FAST else 0):
                x = self.act(x * self.w + self.b)
            return self.gain * x.sum()

    return Model


def by_hand(w, b, x):
    return 3 * np.tanh(np.tanh(x * w + b) * w + b).sum()


OPTIONS = [{}, {"frozen": True}, {"slots": True, "kw_only": True}, {"eq": False}]
MODELS = pytest.mark.parametrize("kind", [model_class(**x) for x in OPTIONS], ids=map(str, OPTIONS))


@MODELS
def test_gradients_have_the_class_and_its_static_fields(kind):
    model, expected = kind(w=X), pad.grad(by_hand, (0, 1))(X, 0.5, X)
    gradient = pad.grad(lambda m: m(X))
    for found in gradient(model), replayed(pad.jit(gradient), model):
        assert type(found) is kind
        assert_allclose(np.r_[found.w, found.b], np.r_[expected])
        assert (found.name, found.act, found.gain, found.mode) == ("model", np.tanh, 3, Mode.FAST)
        assert found.depth is found.missing is None
    size = expected[0] @ expected[0] + expected[1] ** 2
    assert_allclose(pad.jvp(lambda m: m(X), (model,), (found,))[1], size)
    assert_allclose(pad.jacfwd(lambda m: m(X))(model).w, expected[0])
    assert_allclose(pad.hessian(lambda m: m(X))(model).w.w, pad.hessian(by_hand)(X, 0.5, X))
    assert pad.hvp(lambda m: m(X))(model, found).w.shape == (3,)


@MODELS
def test_new_instances_are_replayed_in_c(kind, monkeypatch):
    @pad.jit
    def step(model, x):
        return replace(model, w=model.w - 0.1 * pad.grad(lambda m: m(x))(model).w)

    model, w = kind(w=X.copy()), X
    for k in range(6):
        if k == 4 and IS_BUILT:
            monkeypatch.setattr(step, "_call", None)
        model, w = step(model, X), w - 0.1 * pad.grad(by_hand)(w, 0.5, X)
    monkeypatch.undo()
    assert type(model) is kind and type(model.w) is np.ndarray and ways(step).replayed >= 3
    assert_allclose(model.w, w)
    for change in {"act": np.sin}, {"depth": 1}, {"gain": 1.0}, {"b": 0.0}, {"w": X[:1]}:
        other = replace(model, **change)
        assert_allclose(step(other, X).w, step.__wrapped__(other, X).w)


@dataclass
class State:
    x: np.ndarray
    scale: InitVar[float] = 1.0
    label: str = "state"
    steps: int = field(default=np.int64(0), init=False)

    def __post_init__(self, scale):
        self.x = self.x * scale
        self.start = self.x + 1

    @functools.cached_property
    def energy(self):
        return (self.x**2).sum()

    def advance(self, by):
        self.x = self.x * by + self.start
        self.steps += 1
        return self


def test_loops_carry_every_attribute_and_stay_traced():
    def run(state):
        state = pad.while_loop(lambda s: s.steps < 2, lambda s: s.advance(0.5), state)
        state, history = pad.scan(lambda s, by: (s.advance(by), s), state, X)
        state = pad.fori_loop(0, 2, lambda i, s: s.advance(i), state)
        return pad.cond(state.x[0] > 0, lambda s: s.advance(2), lambda s: s, state), history

    start, expected = State(X, 2.0), State(X, 2.0)
    assert start.energy == 21
    for by in 0.5, 0.5, *X, 0, 1, 2:
        expected.advance(by)
    for state, history in run(start), replayed(pad.jit(run), start):
        assert_allclose(state.x, expected.x)
        assert state.steps == 8 and state.energy == expected.energy
        assert history.steps.tolist() == [3, 4, 5] and history.label == "state"
    assert start.steps == 0
    assert_allclose(pad.grad(lambda s: s.energy)(start).x, 4 * X)


def test_a_static_field_must_not_change():
    def step(state, _):
        state.label = "other"
        return state, None

    with pytest.raises(TypeError, match=r"static field `State.label`, which must stay 'state'"):
        pad.scan(step, State(X), X)
    with pytest.raises(TypeError, match=r"the carry.x changes its shape"):
        pad.fori_loop(0, 1, lambda _, s: State(s.x[1:]), State(X))
    with pytest.raises(TypeError, match="must be a State, not a dict"):
        pad.fori_loop(0, 1, lambda _, s: vars(s), State(X))
    labelled = pad.jit(lambda x: pad.cond(x[0] > 0, State, lambda x: State(x, label="-"), x))
    assert [labelled(x).label for x in (X, -X, X, -X)] == ["state", "-"] * 2


@dataclass(frozen=True)
class Pair:
    a: object
    b: object
    name: str = "pair"


def test_axes_of_vmap_and_data_parallel():
    nested = Pair(X, [Pair(np.eye(3), 2.0)], "outer")
    f = pad.vmap(
        lambda p: Pair(p.a * p.b[0].a, p.b[0].b), (Pair(0, [Pair(1, None)]),), Pair(1, None)
    )
    for found in f(nested), replayed(pad.jit(f), nested):
        assert_allclose(found.a, np.diag(X))
        assert (found.b, found.name) == (2, "pair")
    with pytest.raises(ValueError, match=r"args\[0\].b\[0\].b has shape \(\)"):
        pad.vmap(lambda p: p)(nested)
    found = pad.per_sample_grad(lambda w, p: w * p.a * p.b)(1.0, Pair(X, X))
    assert_allclose(found, X**2)

    w = pad.Parameter(np.ones(3))

    def loss(batch):
        return (batch.a @ w).sum() * batch.b

    for each in loss, pad.jit(loss):
        step = pad.data_parallel(each, Pair(w, 3), shards=2, in_axes=(Pair(0, None),))
        for k in range(4):
            w.grad = None
            assert step(Pair(np.full((8, 3), k + 0.0), 2.0)) == 48 * k
            assert_allclose(w.grad, 16 * k)


def test_solvers_and_checkpoint():
    def field(p, t):
        return Pair(p.b, -p.a)

    assert_allclose(pad.integrate.odeint(field, Pair(0.0, 1.0), X - 0.5).a, np.sin(X - 0.5), 1e-5)
    f = pad.checkpoint(lambda x: Pair(np.sin(x), x))
    assert_allclose(pad.grad(lambda x: f(x).a.sum())(X), np.cos(X))


@dataclass
class Tally:
    total: object
    count: int = 0
    log: list = field(default_factory=list)


@pytest.mark.parametrize("make", [np.copy, pad.Tensor, lambda x: 0.0])
def test_jit_changes_and_returns_the_callers_own_object(make):
    @pad.jit
    def add(tally, x):
        tally.total = tally.total + x
        assert alias[0].count == tally.count
        alias[0].count += 1
        tally.log.append(tally.count)
        return {"tally": tally}

    alias = [tally := Tally(make(0 * X))]
    assert all(add(tally, X)["tally"] is tally for _ in range(5))
    assert (tally.count, tally.log) == (5, [1, 2, 3, 4, 5])
    assert_allclose(pad.array(tally.total).data, 5 * X)


def test_writes_that_leave_the_signature_as_it_was():
    @pad.jit
    def swap(tally):
        tally.total, tally.count = tally.count, tally.total
        return tally.total * 1

    tally = Tally(pad.Tensor(X), pad.Tensor(-X))
    assert [swap(tally)[1] for _ in range(6)] == [-1, 1] * 3

    @pad.jit
    def reset(tally, x):
        y, tally.total = x * tally.total, HALF
        return y

    for total in 1.0, 2.0, HALF, HALF, HALF, HALF, 3.0:
        assert_allclose(reset(tally := Tally(total), X), X * total)
        assert tally.total == HALF


HALF, KEPT = 0.5, Tally(X)


def test_an_object_that_outlives_the_call_is_not_copied():
    compiled = pad.jit(lambda x: (KEPT, Tally(x * 2)))
    assert all(compiled(X)[0] is KEPT for _ in range(4))
    compiled = pad.jit(lambda p: Pair(p.a * 2, p.b))
    for _ in range(5):
        assert compiled(Pair(X, tally := Tally(X))).b is tally
    assert ways(compiled).replayed == 3


@pytest.mark.parametrize("total", [X, 1.0])
def test_identity_still_counts(total):
    @dataclass(eq=False)
    class Key:
        total: object

    known, other = Key(total), Key(total)
    table = {known: 2}
    for f in lambda k, x: x * (1 + (k is known)), lambda k, x: x * table.get(k, 1):
        compiled = pad.jit(f)
        assert [compiled(k, X)[1] for k in [known] * 4 + [other] * 4] == [2] * 4 + [1] * 4


def test_what_a_function_sees_of_an_argument_with_arrays():
    @pad.jit
    def look(pair):
        assert isinstance(pair, Pair) and repr(pair).startswith("Pair(a=array(")
        assert not callable(pair) and not hasattr(pair, "c") and list(asdict(pair)) == [*vars(pair)]
        with pytest.raises(FrozenInstanceError):
            pair.a = 0
        object.__setattr__(pair, "b", pair.b + 1)
        match copy.copy(pair):
            case Pair(a, b):
                return a * b

    pair = Pair(X, 0)
    assert [look(pair)[1] for _ in range(4)] == [1, 2, 3, 4]


def test_modules_trainers_and_cycles_stay_objects():
    @dataclass(eq=False)
    class Net(nn.Module):
        width: int

        def __post_init__(self):
            super().__init__()
            self.w = pad.Parameter(np.ones(self.width))

    @dataclass
    class Trainer:
        net: Net
        lock: object
        epoch: int = 0

        @pad.jit
        def predict(self, x):
            return (x @ self.net.w).detach()

    trainer = Trainer(net := Net(3), threading.Lock())
    assert trees.flatten(net) == ([net], None)
    for trainer.epoch in range(5):
        assert trainer.predict(X) == 3.5
    assert ways(Trainer.predict).replayed == 3

    node = Tally(X)
    node.log += [Tally(X, log=[node]) for _ in range(3)]
    assert_allclose(pad.vmap(lambda x, n: x * n.log[0].total[0], (0, None))(X, node), X / 2)
    assert_allclose(pad.jit(lambda n: n.log[1].log[0].total * 2)(node), 2 * X)

    def count(x, tally):
        tally.count += 1
        return x * tally.count

    assert_allclose(pad.vmap(count, (0, None))(X, tally := Tally(X)), X * [1, 2, 3])
    assert tally.count == 3


@pytest.mark.parametrize("kind", [Pair, Tally])
def test_floats_that_vary_are_replayed(kind):
    @pad.jit
    def scaled(holder):
        match holder:
            case Pair(x, by) | Tally(x, by):
                return x * by

    for by in np.linspace(1, 2, 7).tolist():
        assert_allclose(scaled(kind(X, by)), X * by)
    assert ways(scaled).replayed >= 3, scaled.explain()


def test_a_replay_from_when_fewer_floats_varied_may_still_start_again():
    compiled = pad.jit(lambda x, p: x[x > 0.7] * 2)
    for a, b in (1.0, 2.0), (3.0, 2.0), (3.0, 2.0), (2.0, 3.0):
        compiled(X, Pair(a, b))
    assert_allclose(compiled(X + 1, Pair(3.0, 2.0)), 2 * X + 2)


def test_solvers_refuse_integer_attributes_among_their_unknowns():
    @dataclass
    class Fit:
        w: np.ndarray
        power: int = field(default=2, metadata={"static": True})

    assert pad.optimize.Objective(lambda p: (p.w**p.power).sum(), Fit(X)).x0.shape == (3,)
    for solve in (
        lambda x0: pad.optimize.Objective(lambda p: p.total.sum() * p.count, x0),
        lambda x0: pad.integrate.odeint(lambda y, t: y, x0, [0, 1]),
        pad.sparse.jacobian(lambda p: p.total),
    ):
        with pytest.raises(TypeError, match=r"\.count holds integers"):
            solve(Tally(X, 2))
