"""Which functions are pure, what their guards notice, and what a speculative run leaves behind."""

import bisect
import collections
import collections.abc
import contextlib
import contextvars
import copy
import dataclasses
import enum
import functools
import heapq
import io
import itertools
import logging
import math
import operator
import os
import queue
import random
import sys
import threading
import time
import types
import typing
import warnings
import weakref

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.special

import parallel_ad as pad
from parallel_ad import nn
from parallel_ad.observation import Impure, Observation, speculate

X = np.arange(1.0, 4.0)
LOG = logging.getLogger("observed")
RATE = 2.0
COUNT = 0


def observe(function, *arguments):
    observation = Observation([function, *arguments])
    observation.run(lambda: function(*arguments))
    return observation


@dataclasses.dataclass
class Config:
    rate: float = 2.0
    other: float = 1.0


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    rate: float


class Pair(typing.NamedTuple):
    first: float
    second: float


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


class Base:
    rate = 2.0

    def scale(self):
        return self.rate


class Derived(Base):
    def __call__(self):
        return super().scale()

    @property
    def twice(self):
        return 2 * self.rate

    @classmethod
    def make(cls):
        return cls()


class Slotted:
    __slots__ = ("rate", "unset")


class Square(pad.Operation):
    def forward(self, x):
        self.save(x)
        self.factor = 2
        return np.square(x)

    def backward(self, grad, x):
        return self.factor * grad * x


class Net(nn.Module):
    def __init__(self):
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3), nn.LeakyReLU())
        self.gain, self.unrelated = 1.0, threading.Lock()

    def forward(self, x):
        return self.layers(x) * (self.gain if self.training else 1)


def decorated(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return function(*arguments)

    return wrapper


def fills_its_own():
    items, table, array, config = [], {}, np.zeros(3), Config()
    for k in range(3):
        items.append(k)
        table[k] = X[k]
        array[k] += X[k]
    config.rate = 3.0
    items.sort(key=lambda k: -k)
    return items, table, array, config


def counts_in_its_own_cell():
    count = 0

    def bump():
        nonlocal count
        count += 1

    bump()
    return count


def has_its_own_generator():
    def squares():
        yield from (x * x for x in X)

    return sum(squares()) + next(itertools.count())


def uses_our_managers():
    with pad.no_grad(), np.errstate(all="ignore"):
        return np.log(X - 1)


def imports_inside():
    import math as m
    from operator import mul

    return mul(m.pi, 2)


def talks():
    print("step", RATE)
    LOG.debug("step %s", RATE)
    logging.getLogger("observed").info("step")
    warnings.warn("step", PendingDeprecationWarning, stacklevel=1)


def pure_functions():
    net, linear, w = Net(), nn.Linear(3, 2), pad.Parameter(X)
    sparse, space = scipy.sparse.eye_array(3).tocsr(), types.SimpleNamespace(np=np, rate=2.0)
    derived, frozen, pair, gradient = Derived(), Frozen(1.0), Pair(1.0, 2.0), pad.grad(np.sum)
    drop, x = nn.Dropout(0.0), X.astype(np.float32)
    quiet = pad.no_grad()(lambda: w * RATE)
    wrapped, bound = decorated(lambda: RATE), functools.partial(np.multiply, X, 2)
    return {
        "numpy": lambda: np.linalg.solve(np.eye(3), np.tanh(X)).sum() + np.r_[1, 2].mean(),
        "more numpy": lambda: (np.fft.rfft(X), np.finfo(float).eps, np.einsum("i,i", X, X)),
        "math": lambda: math.sqrt(abs(max(X))) + operator.add(1, 2) + len(str(RATE)),
        "scipy": lambda: scipy.special.logsumexp(scipy.special.erf(X)) + scipy.linalg.norm(X),
        "sparse": lambda: sparse @ X,
        "namespace": lambda: space.np.sin(X) * space.rate,
        "classes": lambda: derived() + derived.twice + Derived.make().scale(),
        "dataclasses": lambda: (Frozen(2.0), dataclasses.replace(frozen, rate=3.0), Config()),
        "named tuples": lambda: pair._replace(first=Pair(3, 4).second),
        "enum": lambda: [c.value for c in Colour] + [Colour.RED is Colour(1), Colour.BLUE.name],
        "collections": lambda: (collections.Counter("aab"), collections.deque([1]).pop()),
        "functools": lambda: (wrapped(), bound(), functools.reduce(operator.mul, X)),
        "fills its own": fills_its_own,
        "own cell": counts_in_its_own_cell,
        "own generator": has_its_own_generator,
        "managers": uses_our_managers,
        "imports": imports_inside,
        "talks": talks,
        "module": lambda: drop(net(x)),
        "parameters": lambda: sum((p * p).sum() for p in linear.parameters()),
        "transforms": lambda: (gradient(X), pad.grad(lambda x: (x * RATE).sum())(X), quiet()),
        "operation": lambda: pad.grad(lambda x: Square.apply(x).sum())(X),
        "literal getattr": lambda: getattr(net, "gain", None) + hasattr(net, "absent"),
    }


@pytest.mark.filterwarnings("ignore:step")
@pytest.mark.parametrize("name", pure_functions())
def test_ordinary_code_is_pure(name):
    function = pure_functions()[name]
    function()
    observation = observe(function)
    assert observation.obstacle is None and not observation.catches
    guards = observation.guards(list)
    function()
    assert guards.first_change() is None and guards.hold()
    assert speculate(function, [function])[1] is False


def test_a_name_that_numpy_has_too_is_harmless_on_another_object():
    lib, key = types.SimpleNamespace(np=np, random=pad.random), pad.random.key(0)

    def draw():
        return lib.np.exp(lib.random.uniform(key))

    assert observe(draw).obstacle is None


def hidden_state(folder):
    lock, event, numbers = threading.Lock(), threading.Event(), iter(range(9))
    rng, own, box = np.random.default_rng(0), random.Random(0), queue.Queue()
    variable, local = contextvars.ContextVar("v", default=1), threading.local()
    cached, stream, loader = functools.cache(lambda: 1), io.StringIO(), pad.DataLoader(X, 1)
    generator, reference, draw = (k for k in range(9)), weakref.ref(Base), rng.random
    nested, clock = {"a": [(rng,)]}, np.frompyfunc(lambda x: time.time(), 1, 1)
    path, xp, lib = os.path.join(folder, "x.npy"), np, types.SimpleNamespace(np=np)
    return {
        "lock": lambda: lock.locked(),
        "event": lambda: event.wait(0),
        "iterator": lambda: next(numbers),
        "generator": lambda: next(generator),
        "numpy generator": lambda: rng.normal(),
        "bound draw": lambda: draw(),
        "nested generator": lambda: nested["a"][0][0].integers(3),
        "legacy numpy": lambda: np.random.rand(),
        "numpy in a closure": lambda: xp.random.rand(),
        "numpy in a new closure": lambda: (lambda own: lambda: own.random.rand())(np)(),
        "numpy in a namespace": lambda: lib.np.random.rand(),
        "fresh generator": lambda: np.random.default_rng().random(),
        "random": lambda: random.random(),
        "gauss": lambda: random.gauss(0, 1),
        "own random": lambda: own.random(),
        "queue": lambda: box.put(1),
        "context variable": lambda: variable.get(),
        "thread local": lambda: getattr(local, "x", 1),
        "clock in a generator": lambda: sum(time.time() for _ in "ab"),
        "log level": lambda: LOG.isEnabledFor(logging.DEBUG),
        "process": lambda: os.getpid(),
        "cache": lambda: cached(),
        "clock": lambda: time.monotonic(),
        "mapped clock": lambda: list(map(operator.call, [time.time])),
        "clock in a ufunc": lambda: clock(X),
        "imported clock": lambda: __import__("time").time(),
        "stream": lambda: print(1, file=stream),
        "weak reference": lambda: reference(),
        "loader": lambda: next(iter(loader)),
        "save": lambda: np.save(path, X),
        "tofile": lambda: X.tofile(path),
        "dump": lambda: (X + 1).dump(path),
        "our save": lambda: pad.save(path + ".safetensors", {"x": X}),
        "seed": lambda: pad.seed(0),
        "new layer": lambda: nn.Linear(2, 2),
        "geterr": lambda: np.geterr(),
        "globals": lambda: globals()["RATE"],
        "eval": lambda: eval("RATE"),
        "modules": lambda: sys.modules[__name__].RATE,
        "thread": lambda: threading.Thread(target=list).start(),
        "any of numpy": lambda: getattr(np, "ran" + str.lower("DOM")).rand(),
    }


@pytest.mark.parametrize("name", hidden_state(""))
def test_hidden_state_is_an_obstacle(name, tmp_path):
    function = hidden_state(tmp_path)[name]
    with pytest.raises(Impure):
        speculate(function, [function])
    assert not list(tmp_path.iterdir())
    assert observe(function).obstacle is not None


class World:
    def __init__(self):
        self.steps, self.items, self.table, self.array = 0, [3, 1], {"a": 1}, np.zeros(3)
        self.members, self.counts, self.slotted = {1}, collections.defaultdict(int), Slotted()
        self.large, self.slotted.rate = np.zeros(10_000), 1.0
        self.objects, self.recent = np.array([1, None]), collections.deque([1], 2)

    def state(self):
        rest = {k: copy.deepcopy(x) for k, x in vars(self).items() if k != "slotted"}
        return repr(rest), self.large.sum(), self.slotted.rate, COUNT, hasattr(World, "tally")


WRITES = """
w.steps += 1
w.fresh = 1
del w.steps
alias = w; alias.steps = 5
alias = [w][0]; alias.fresh = 5
setattr(w, "ste" + "ps".lower(), 4)
vars(w)["steps"] = 4
w.__dict__.update(fresh=4)
object.__setattr__(w, "steps", 4)
type(w).tally = 1
w.slotted.rate *= 2
global COUNT; COUNT += 1
w.items.append(1)
w.items.sort()
w.items[0] += 1
items = w.items; items += [1]
list(map(w.items.append, [1]))
list.append(w.items, 1)
heapq.heappush(w.items, 0)
bisect.insort(w.items, 0)
operator.setitem(w.table, "b", 1)
w.table["a"] += 1
del w.table["a"]
w.members.add(2)
list(map(w.members.add, [2]))
w.recent.append(2)
w.counts["new"]
w.array[1] = 1
np.ravel(w.array)[1] = 1
operator.itemgetter(0)([w.array])[1] = 1
row = np.ravel(w.array)[1:]; row += 1
np.ravel(w.array).fill(1)
xp = np; xp.ravel(w.array)[1] = 1
view = w.array[1:]; view += 1
view = w.array[1:]; view += 1; del view
w.array.fill(1)
w.array[1:].fill(1)
w.array.flat[0] = 1
np.add(w.array, 1, out=w.array)
np.add(w.array, 1, w.array)
np.exp(w.array, w.array)
X.clip(0, 2, w.array)
np.dot(np.eye(3), X, w.array)
f = np.exp; f(X, w.array)
functools.partial(np.exp, out=w.array)(X)
a, b = 0.0, w.array; b += 1
a, b = w.array, 0.0; a += 1
a, b, c, d = w.array, 0.0, 1, 2 * RATE; a += 1
a = b = w.array; a += 1
a = w.array if RATE else 0.0; a += 1
a = w.array or 0.0 if 0 else w.array; a += 1; a = 0
a = [w.array]; a[0] += 1
a = {"k": w.items}; a["k"][0] = 9
a = w.array.reshape(3, 1); a[1:, 0] -= 1
[a.fill(2) for a in (w.array, np.zeros(2))]
(lambda a: a.__iadd__(1))(w.array[:2])
(lambda *a: operator.iadd(*a))(w.array, 1)
w.array[1:] = 1
list(w.items.append(k) for k in "ab")
next(setattr(w, "steps", k) for k in "ab")
w.array.flat = 1
xp = np; xp.add.at(w.array, [0], 1)
xp = np; xp.put(w.array, 0, 1)
add = w.items.append; list(map(add, [1]))
w.array[0 if RATE else 1] = 1
np.add.at(w.array, [0], 1)
np.copyto(w.array, X)
w.large[5000] = 1
w.objects[1] = 2
w.array[0] = 1; time.time()
w.array[0] = 1; (lambda: time.time())()
""".strip().splitlines()


def function_of(line, **variables):
    """`line` as the body of a closure over the variables, with this module's globals."""
    scope = {}
    text = f"def make({', '.join(variables)}):\n def function():\n  {line}\n return function"
    exec(text, globals(), scope)
    return scope["make"](**variables)


@pytest.mark.parametrize("line", WRITES)
def test_a_write_is_an_obstacle_and_a_speculative_one_leaves_nothing(line):
    assert bisect and heapq  # The lines use them.
    world = World()
    function, before = function_of(line, w=world), world.state()
    with pytest.raises(Impure):
        speculate(function, [function])
    assert world.state() == before
    try:
        assert observe(function).obstacle is not None
        assert world.state() != before
    finally:
        with contextlib.suppress(AttributeError):
            del World.tally


def things():
    slotted, base = Slotted(), type("Base", (), {"rate": 2.0, "get": lambda self: 1})
    slotted.rate = 1.0
    module = types.ModuleType("physics")
    exec("GRAVITY = 9.8\ndef weight(m=1, *, k=2): return abs(m) * GRAVITY * k", vars(module))
    net = Net()
    del net.unrelated
    compiled, gradient = pad.jit(np.sum), pad.grad(np.sum)
    compiled.rate = gradient.rate = 2.0
    return {
        "compiled": compiled,
        "gradient": gradient,
        "w": World(),
        "config": Config(),
        "space": types.SimpleNamespace(a=1),
        "slotted": slotted,
        "base": base,
        "thing": type("Thing", (base,), {})(),
        "module": module,
        "net": net,
        "optimizer": pad.optim.SGD(net.parameters(), lr=0.1, momentum=0.5),
        "ordered": collections.OrderedDict(a=1, b=2),
        "x": X.astype(np.float32),
    }


READS = """
config.rate | config.rate = 3.0
config.rate | del config.rate
(lambda: config.rate)() | config.rate = 3.0
[module.GRAVITY for _ in "a"] | module.GRAVITY = 1.6
config.rate | config.__dict__ = {"rate": 3.0}
config.rate | config.__class__ = Base
getattr(config, "absent", 0) | config.absent = 1
getattr(config, "RATE".lower()) | config.rate = 3.0
operator.attrgetter("rate")(config) | config.rate = 3.0
dataclasses.asdict(config) | config.other = 3.0
dataclasses.replace(config) | config.other = 3.0
copy.deepcopy([config]) | config.other = 3.0
config == Config() | config.other = 3.0
"{0.other}".format(config) | config.other = 3.0
len(vars(config)) | config.more = 3.0
space == types.SimpleNamespace(a=1) | space.a = 2
len(f"{space}") | space.a = 10
"{}".format(space) | space.a = 2
"%s" % space | space.a = 2
np.real(config) | config.real = 2
isinstance(thing, collections.abc.Sized) | collections.abc.Sized.register(base)
w.array.flags.writeable | w.array.flags.writeable = False
operator.eq(space, 1) | space.a = 2
thing.rate | type(thing).__bases__ = (Base,)
module.weight.__name__ | module.weight.__name__ = "mass"
compiled.rate | compiled.rate = 3.0
gradient.rate | gradient.rate = 3.0
slotted.rate | slotted.rate = -1.0
hasattr(slotted, "unset") | slotted.unset = 1
thing.rate | base.rate = 3.0
thing.rate | type(thing).rate = 3.0
thing.rate | thing.rate = 3.0
thing.get() | base.get = lambda self: 2
thing.get() | thing.get = lambda: 2
bool(thing) | base.__bool__ = lambda self: False
module.weight() | module.GRAVITY = 1.6
module.weight() | module.abs = round
module.weight() | module.weight = list
module.weight() | module.weight.__defaults__ = (3,)
module.weight() | module.weight.__kwdefaults__["k"] = 3
module.weight() | module.weight.__code__ = (lambda m, *, k: 0).__code__
[module][0].GRAVITY | module.GRAVITY = 1.6
sum(w.items) | w.items[1] = 2
sum(w.items) | w.items.append(2)
w.table.get("b") | w.table["b"] = 1
w.table["a"] | w.table["a"] = True
2 in w.members | w.members.add(2)
w.recent[-1] | w.recent.append(2)
list(ordered) | ordered.move_to_end("a")
w.array.sum() | w.array[1] = -0.0
w.array.sum() | w.array.resize((3, 1), refcheck=False)
w.large.max() | w.large[4321] = 1e-300
w.objects[0] | w.objects[0] = 2
net(x) | net.eval()
net(x) | net.gain = 2.0
net(x) | net.layers[1].eps = 0.1
net(x) | net.layers.append(nn.ReLU())
net(x) | net.layers[0].weight = pad.Parameter(np.ones((3, 3), np.float32))
net(x) | net.layers[0].register_forward_hook(print)
net(x) | net.register_forward_hook(print)
net(x) | net.forward = abs
net.parameters() | net.extra = pad.Parameter(X)
optimizer.param_groups[0]["nesterov"] | optimizer.param_groups[0]["nesterov"] = True
len(optimizer.param_groups) | optimizer.add_param_group({"params": [pad.Parameter(X)]})
""".strip().splitlines()


@pytest.mark.parametrize("line", READS)
def test_guards_notice_a_change_to_what_was_read(line):
    (read, change), variables = line.split(" | "), things()
    function = function_of(f"return {read}", **variables)
    observation = observe(function)
    assert observation.obstacle is None
    guards = observation.guards(list)
    assert guards.hold() and guards.hold()
    function_of(change, **variables)()
    assert not guards.hold() and guards.first_change()
    assert guards.native is None or guards.native.suspects()


HARMLESS = """
config.rate | config.other = 3.0; config.more = 1
config.rate | config.rate = float("2")
w.steps | w.items.append(1); w.large[0] = 1
module.weight() | module.other = 1
thing.rate | base.other = 1
net(x) | net.history = [1]; net.layers[0].weight.data = np.ones((3, 3), np.float32)
net(x).sum().backward(), optimizer.step() | optimizer.step()
optimizer.param_groups[0]["lr"] | optimizer.param_groups[0]["lr"] = 0.5
""".strip().splitlines()


@pytest.mark.parametrize("line", HARMLESS)
def test_guards_hold_through_other_changes(line):
    (read, change), variables = line.split(" | "), things()
    observation = observe(function := function_of(f"return {read}", **variables))
    assert observation.obstacle is None
    guards = observation.guards(list)
    function_of(change, **variables)()
    assert guards.hold() and function
