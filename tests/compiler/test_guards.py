"""A replay depends on the Python values that its function reads, and on no others."""

import argparse
import array
import collections
import contextvars
import copy
import dataclasses
import functools
import gc
import pickle
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose
from ways import replayed, ways

import parallel_ad as pad
from parallel_ad import nn
from parallel_ad.compiler.replaying.replays import MOST_VARIANTS

X = np.linspace(1, 2, 3)
SCALE = 2


def plain(value):
    return value.data if isinstance(value, pad.Tensor) else value


class Gain(nn.Module):
    def __init__(self, gain=2):
        self.gain, self.steps, self.history = gain, 0, []

    def forward(self, x):
        return x * self.gain


@dataclasses.dataclass
class Config:
    scale: int = 2

    @property
    def doubled(self):
        return 2 * self.scale

    def apply(self, x):
        return x * self.scale


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: int = 2


class Dotted(dict):
    __getattr__ = dict.__getitem__


def scaled_by_global(x):
    return x * SCALE


def set_global(value):
    globals()["SCALE"] = value


def setter(owner, name="scale"):
    return functools.partial(setattr, owner, name)


def item_setter(container, key):
    return functools.partial(container.__setitem__, key)


def cases():
    """Each is a function of X, and a way to change a number that it reads."""
    yield "global", scaled_by_global, set_global
    yield "helper's global", lambda x: scaled_by_global(x) + 1, set_global
    yield "global in a comprehension", lambda x: sum(x * SCALE for _ in range(2)), set_global
    yield "grad", pad.grad(lambda x: scaled_by_global(x).sum()), set_global
    yield "checkpoint", pad.checkpoint(scaled_by_global), set_global
    yield "nested jit", pad.jit(scaled_by_global), set_global
    yield "no_grad", pad.no_grad()(scaled_by_global), set_global
    yield "errstate", np.errstate(all="ignore")(scaled_by_global), set_global
    yield "default", lambda x, f=scaled_by_global: f(x), set_global
    yield "Sequential's function", nn.Sequential(nn.ReLU(), scaled_by_global), set_global

    cell = 2

    def set_cell(value):
        nonlocal cell
        cell = value

    yield "cell", lambda x: x * cell, set_cell
    yield "branch on a cell", lambda x: x if cell == 2 else x * cell, set_cell

    module = types.ModuleType("settings")
    module.scale = 2
    namespaces = [types.SimpleNamespace(scale=2), argparse.Namespace(scale=2)]
    for owner in [Config(), Slotted(), module, *namespaces, type("Class", (), {"scale": 2})]:
        kind = type(owner).__name__
        yield kind, (lambda o: lambda x: x * o.scale)(owner), setter(owner)
        yield (
            f"partial of {kind}",
            functools.partial(lambda o, x: x * o.scale, owner),
            setter(owner),
        )

    config = Config()
    yield "method", config.apply, setter(config)
    yield "property", lambda x: x * config.doubled, setter(config)
    yield "getattr", lambda x: x * getattr(config, "extra", 7), setter(config, "extra")
    yield "computed getattr", lambda x: x * getattr(config, "sca" + "LE".lower()), setter(config)
    yield "asdict", lambda x: x * dataclasses.asdict(config)["scale"], setter(config)
    yield "either of two", lambda x: x * (config if x.ndim else module).scale, setter(config)

    settings, key = {"scale": 2, "inner": [{"scale": 2}]}, "scale"
    yield "item", lambda x: x * settings["scale"], item_setter(settings, "scale")
    yield "item by a name", lambda x: x * settings[key], item_setter(settings, "scale")
    yield "get", lambda x: x * settings.get("extra", 7), item_setter(settings, "extra")
    inner = settings["inner"][0]
    yield "nested", lambda x: x * settings["inner"][-1]["scale"], item_setter(inner, "scale")
    yield "keywords", lambda x: (lambda scale: x * scale)(**inner), item_setter(inner, "scale")
    for mapping in [
        Dotted(scale=2),
        collections.UserDict(scale=2),
        collections.OrderedDict(scale=2),
    ]:
        yield (
            type(mapping).__name__,
            (lambda m: lambda x: x * m["scale"])(mapping),
            item_setter(mapping, "scale"),
        )
    dotted = Dotted(scale=2)
    yield "dotted item", lambda x: x * dotted.scale, item_setter(dotted, "scale")
    numbers, members, queue = [2], {2}, collections.deque([2], 2)
    yield "growing list", lambda x: x * sum(numbers), numbers.append
    yield "set", lambda x: x * sum(members), members.add
    yield "deque", lambda x: x * queue[-1], queue.append

    gain = Gain()
    yield "Module", gain, setter(gain, "gain")
    yield "Module in a container", nn.Sequential(nn.Identity(), gain), setter(gain, "gain")
    yield (
        "loop over modules()",
        lambda x: x * sum(m.gain for m in gain.modules()),
        setter(gain, "gain"),
    )
    stack = nn.Sequential(Gain())
    yield "replaced child", stack, lambda value: stack.__setitem__(0, Gain(value))
    yield "appended child", stack, lambda value: stack.append(Gain(value))
    models = [Gain(), Gain()]
    yield (
        "list of Modules",
        lambda x: [models[k](x) for k in (0, 1)][1],
        lambda value: models.__setitem__(1, Gain(value)),
    )
    linear = nn.Linear(3, 3, dtype=float)
    yield "library's attribute", linear, setter(linear, "alpha")
    yield "replaced Parameter", linear, lambda v: setattr(linear, "bias", pad.Parameter(X * v))

    def penalty(x):
        return x * sum(p.sum() for p in linear.parameters())

    yield "new Parameter", penalty, lambda v: setattr(linear, f"p{v}", pad.Parameter(X * v))

    class Base(nn.Module):
        factor = 2

        def forward(self, x):
            return x * self.factor

    class Derived(Base):
        def forward(self, x):
            return super().forward(x) + 1

    derived = Derived()
    yield "class attribute", derived, setter(Base, "factor")
    yield "shadowed class attribute", derived, setter(derived, "factor")
    yield "patched method", derived, lambda v: setattr(Base, "forward", lambda _, x: x + v)


@pytest.mark.parametrize("name", [name for name, *_ in cases()])
def test_a_change_is_noticed_and_then_replayed_in_turn(name):
    function, change = next(case[1:] for case in cases() if case[0] == name)
    compiled = pad.jit(function)
    for value in (2, 1000, 1001):
        change(value)
        assert_allclose(plain(compiled(X)), plain(function(X)))
        assert_allclose(plain(replayed(compiled, X + 1)), plain(function(X + 1)))


def test_fresh_but_equal_values_are_no_change():
    model = Gain()
    compiled = pad.jit(lambda x: model(x) * len(model.label) * model.pair[0])
    for _ in range(5):
        model.gain, model.label, model.pair = int("1000"), "ab".upper(), (float("1.5"), np.nan)
        assert_allclose(compiled(X), X * 3000)
    assert ways(compiled).replayed == 3


def test_objects_passed_as_arguments_are_guarded():
    compiled = pad.jit(lambda x, config, model: model(x) * config.scale)
    for config in (Config(), types.SimpleNamespace(scale=2)):
        model = Gain()
        assert_allclose(replayed(compiled, X, config, model), X * 4)
        config.scale, model.gain = 3, 5
        assert_allclose(compiled(X, config, model), X * 15)


def test_what_is_never_read_does_not_end_a_replay():
    model, config = nn.Sequential(Gain(), nn.Linear(3, 1)), Config()
    optimizer, config.epoch = pad.optim.SGD(model.parameters(), lr=0.01), 0

    @pad.jit
    def step(x):
        (model(x).sum() * config.scale).backward()
        optimizer.step()

    for k in range(1, 6):
        step(X)
        config.epoch = model[0].steps = k
        model[0].history.append(k)
    assert ways(step).replayed == 3


def test_counting_calls_counts_calls():
    calls, counts, n, state, notes = [], {"f": 0}, 0, Config(0), []

    def note(log):
        log.append(1)

    @pad.jit
    def function(x):
        nonlocal n
        n += 1
        counts["f"] += 1
        state.scale += 1
        calls.append(1)
        note(notes)
        return x

    for _ in range(5):
        function(X)
    assert (len(calls), counts["f"], n, state.scale, len(notes)) == (5, 5, 5, 5, 5)


def test_floats_and_arrays_that_are_always_new_become_inputs():
    model, batch = Gain(), X
    compiled = pad.jit(lambda x: model(x) + np.exp(batch))
    for k in range(20):
        model.gain, batch = k / 7, (X + k / 9).astype("f4")
        result = compiled(X.astype("f4"))
        assert_allclose(result, X * model.gain + np.exp(batch), rtol=1e-5)
        assert result.dtype == np.float32
    assert ways(compiled).recorded == 2


@pytest.mark.parametrize("size", [3, 300_000])
@pytest.mark.parametrize("pack", [lambda a: a, lambda a: a[::-1]])
def test_numpy_calls_on_an_array_that_changes_in_place(size, pack):
    tables = (pack(np.zeros(size)),)
    compiled = pad.jit(lambda x: x * np.exp(tables[0]).sum())
    for k in range(12):
        tables[0][1] = k // 3
        assert_allclose(compiled(X), X * np.exp(tables[0]).sum())
    assert ways(compiled).recorded == 2


def test_a_branch_on_an_array_that_changes_in_place():
    flags = np.zeros(2)
    compiled = pad.jit(lambda x: x * 2 if flags.tolist()[0] else x)
    for flag in (0, 0, 0, 1, 1, 1, 0, 1):
        flags[0] = flag
        assert_allclose(compiled(X), X * (1 + flag))


def test_another_thread_never_sees_a_stand_in():
    model, seen = Gain(), []
    with ThreadPoolExecutor(1) as other:

        def function(x):
            seen.append(other.submit(vars(model).get, "gain").result())
            return model(x)

        compiled = pad.jit(function)
        for gain in (1.5, 2.5, 3.5):
            model.gain = gain
            assert_allclose(compiled(X), X * gain)
    assert list(map(type, seen)) == [float] * 3


def test_a_new_model_for_each_long_fold_is_replayed():
    compiled = pad.jit(lambda x: model(x))
    for fold in range(16):
        model = Gain(fold)
        assert_allclose([compiled(X) for _ in range(30)], [X * fold] * 30)
    assert ways(compiled).replayed >= 16 * 27


@pytest.mark.parametrize("as_argument", [False, True])
def test_a_dead_models_replay_goes_with_it(as_argument):
    compiled = pad.jit((lambda m: m(X)) if as_argument else lambda _: model(X))
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout())
    weight = weakref.ref(model[0].weight)
    replayed(compiled, model if as_argument else None)
    model = None
    gc.collect()
    assert weight() is None


def test_stale_replays_are_bounded():
    compiled, weights = pad.jit(lambda w: (w * 2).sum().backward()), []
    for _ in range(MOST_VARIANTS + 10):
        weights.append(weakref.ref(w := pad.Parameter(X)))
        for _ in range(4):
            compiled(w)
    gc.collect()
    assert ways(compiled).replayed > MOST_VARIANTS
    assert weights[0]() is None


class Protocol:
    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values


@pytest.mark.parametrize(
    "foreign",
    [
        Protocol,
        lambda x: array.array("d", x),
        memoryview,
        lambda x: pytest.importorskip("torch").from_numpy(x),
        lambda x: pytest.importorskip("pandas").Series(x),
    ],
)
def test_foreign_arrays_become_inputs_where_they_meet_a_tensor(foreign):
    w = pad.Parameter(X)
    compiled = pad.jit(lambda batch: np.sin(w * batch["x"]).detach())
    for k in range(4):
        assert_allclose(compiled({"x": foreign(X + k)}), np.sin(X * (X + k)))
    assert ways(compiled).recorded == 1


def test_any_object_may_be_an_argument():
    compiled, members = pad.jit(lambda x, members: x * len(members)), {1}
    assert_allclose(replayed(compiled, X, members), X)
    members.add(2)
    assert_allclose(compiled(X, members), 2 * X)


@pad.jit
def decorated(x):
    return x + 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_module_that_holds_compiled_functions_can_be_copied(duplicate):
    model = Gain()
    model.fast, model.other = pad.jit(model.forward), decorated
    replayed(model.fast, X)
    twin = duplicate(model)
    twin.gain = 5
    assert_allclose([twin.fast(X), model.fast(X), copy.copy(model).fast(X)], [X * 5, X * 2, X * 2])
    assert twin.other is decorated


def test_guards_hold_while_other_threads_change_the_rest():
    model, stop = Gain(), threading.Event()
    compiled = pad.jit(model)

    def churn():
        while not stop.wait(0):
            vars(model).update({f"extra{k}": k for k in range(20)})
            for k in range(20):
                delattr(model, f"extra{k}")

    with ThreadPoolExecutor(3) as pool:
        pool.submit(churn)
        try:
            results = list(pool.map(compiled, [X] * 50))
        finally:
            stop.set()
    assert_allclose(results, [X * 2] * 50)


def test_thread_locals_and_context_variables_are_read_at_every_call():
    local, variable = threading.local(), contextvars.ContextVar("variable")
    by_thread, by_context = (
        pad.jit(lambda x: x * local.scale),
        pad.jit(lambda x: x * variable.get()),
    )
    for local.scale in 2, 2, 2, 3:
        variable.set(local.scale)
        assert_allclose([by_thread(X), by_context(X)], [X * local.scale] * 2)


def test_a_float_argument_has_a_floats_text():
    scaled = pad.jit(lambda x, rate: x * {"0.5": 2, "0.25": 3}[f"{rate}"] * len(str(rate)))
    assert [scaled(1.0, rate) for rate in (0.5, 0.25)] == [6, 12]


def test_a_layer_that_is_read_by_name_may_be_replaced():
    model = nn.Sequential({"body": nn.ReLU(), "head": nn.Identity()})
    compiled = pad.jit(lambda x: model.head(x))
    assert replayed(compiled, -np.ones(1)) == -1
    model.head = nn.ReLU()
    assert compiled(-np.ones(1)) == 0


@pytest.mark.parametrize("kind", [np.array, pad.Tensor])
def test_arguments_that_were_two_objects_may_become_one(kind):
    compiled, a, b = pad.jit(lambda x, y: x + y + (x is y)), kind(np.ones(2)), kind(np.ones(2))
    for _ in range(3):
        np.testing.assert_array_equal(compiled(a, b), 2)
    assert "replayed: 1" in compiled.explain()
    np.testing.assert_array_equal(compiled(a, a), 3)
