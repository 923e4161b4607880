"""The state that programs draw on: kinds of values, and ways to hold one.

statements.py explains the `$` names in the templates.
"""

from typing import NamedTuple


class Kind(NamedTuple):
    """A kind of value. Each field that is a tuple offers a choice."""

    initial: tuple[str, ...]
    # What the caller may do to it between calls. `$it` is the value.
    changes: tuple[str, ...] = ()
    # What is compared after a call.
    watched: str = "$it"
    # Whether a program has only one, so that an optimizer steps the weights that the loss uses.
    single: bool = False
    # What ends its use.
    closing: str = ""


class Holder(NamedTuple):
    """A way to hold a value. `{0}` is the holder, and `{1}` the value."""

    make: str
    get: str
    put: str
    # Whether its state is out of Python's sight, so that a function that reads it is not replayed.
    hidden: bool = False
    # The kinds that it can hold, if not all.
    kinds: tuple[str, ...] = ()


_ARRAY_CHANGES = ("$it <- $vector", "$it[$i] = $c", "$it[...] = $vector", "$it[::-1][:2] *= $c")
_MODES = ("$it.eval()", "$it.train(not $it.training)")
KINDS = {
    "float": Kind(("$c",), ("$it <- $c", "$it <- $it * $c", "$it <- np.float64($c)", "$it <- 1")),
    "int": Kind(("$i",), ("$it <- ($it + 1) % 3", "$it <- ($it + 2) % 3")),
    "zero": Kind(("0.0", "0"), ("$it <- -0.0", "$it <- 0.0", "$it <- False", "$it <- 0")),
    "flag": Kind(("True", "False"), ("$it <- not $it",)),
    "word": Kind(("'sin'", "'cos'"), ("$it <- 'tanh'", "$it <- 'cos' if $it == 'sin' else 'sin'")),
    "optional": Kind(("None",), ("$it <- None", "$it <- $vector", "$it <- $c")),
    "array": Kind(("$vector", "np.repeat($vector, 2)[::2]"), _ARRAY_CHANGES),
    # The step never replaces it, so it is a real ndarray, which the caller may pass as well.
    "table": Kind(
        ("$vector",), ("x = $it", "y = $it", "x = $it[::-1]", "$it[$i] = $c"), single=True
    ),
    "indices": Kind(("np.array([2, 0, 1])",), ("$it[$i] = $i", "$it[$i] = $i + 1", "$it.sort()")),
    # Just over 1 MiB.
    "large": Kind(("np.zeros(132_000)",), ("$it[$far] += $c",), "$it.sum()"),
    "list": Kind(("[$c, $c]",), ("$it.append($c)", "$it[0] = $c", "$it.reverse()", "$it <- [$c]")),
    "dict": Kind(
        ("{'a': $c, 'z': $c}", "collections.OrderedDict(a=$c, z=$c)"),
        ("$it['a'] = $c", "$it['b'] = $c", "$it.pop('b', None)", "$it['a'] = $it.pop('a')"),
    ),
    "set": Kind(("{0, 1}",), ("$it.add(2)", "$it.symmetric_difference_update({$i})")),
    "deque": Kind(("collections.deque([$c, $c], 3)",), ("$it.append($c)", "$it.rotate()")),
    "bytes": Kind(("bytearray(3)", "array.array('B', [0, 1, 2])"), ("$it[$i] += 1",)),
    "object": Kind(
        ("Scale($c)",),
        ("$it.by = $c", "$it.extra = $c", "$it.__class__ = Shift", "vars($it)['by'] = $c"),
    ),
    "callable": Kind(("np.sin", "Scale($c)"), ("$it <- np.cos", "$it <- Shift($c)")),
    # Functions are in lists, since a class attribute would make methods of them.
    "function": Kind(
        ("[lambda v, by=$c: v * by]",),
        (
            "$it[0].__defaults__ = ($c,)",
            "$it[0].__code__ = (lambda v, by: v + by).__code__",
            "$it[0] = lambda v, by=$c: v - by",
        ),
        "len($it)",
    ),
    "dispatcher": Kind(
        ("[functools.singledispatch(lambda key, v: v * $c)]",),
        ("$it[0].register(int, lambda key, v: v + $c)",),
        "len($it[0].registry)",
    ),
    "cached": Kind(
        ("[functools.lru_cache(2)(Scale($c))]",),
        ("$it[0].cache_clear()", "$it[0].__wrapped__.by = $c"),
        "$it[0].cache_info()",
    ),
    "compiled": Kind(("[jit(lambda v: np.sin(v) * $float)]",), ("$it[0](np.ones(3))",), "len($it)"),
    "log": Kind(("[]", "collections.deque(maxlen=2)"), ("$it.clear()",)),
    "bag": Kind(("[]",), (), "sorted(item.tolist() for item in $it)"),
    "tally": Kind(("collections.Counter()", "collections.defaultdict(int)")),
    "total": Kind(("np.zeros(3)",)),
    "queue": Kind(("queue.Queue()",), ("$it.put($vector)",), "list($it.queue)"),
    "event": Kind(("threading.Event()",), ("$it.set()", "$it.clear()"), "$it.is_set()"),
    "lock": Kind(("threading.Lock()",), (), "$it.locked()", single=True),
    "stream": Kind(("io.StringIO()",), (), "$it.getvalue()"),
    "iterator": Kind(
        ("iter(range(7))", "iter([0, 2, 1] * 99)"), ("next($it, 0)",), "operator.length_hint($it)"
    ),
    "count": Kind(("itertools.count()",), ("next($it)",), "repr($it)"),
    "generator": Kind(("averages()",), ("next($it)",), "dict($it.gi_frame.f_locals)"),
    "clock": Kind(
        ("iter(range(9999)).__next__",), ("$it()",), "operator.length_hint($it.__self__)"
    ),
    "random": Kind(("random.Random($i)",), ("$it.seed($i)",), "hash($it.getstate()[1])"),
    "rng": Kind(("np.random.default_rng($i)",), ("$it.random()",), "$it.bit_generator.state"),
    "tensor": Kind(
        ("pad.Tensor($vector)",), ("$it[$i] = $c", "$it.data = $vector", "$it.data[$i] = $c")
    ),
    "buffer": Kind(("nn.Buffer($vector)",), ("$it[$i] = $c", "$it.data = $vector")),
    "sums": Kind(("nn.Buffer(np.zeros(3))",)),
    "weights": Kind(("pad.Parameter(np.zeros(3))",), single=True),
    # A step may take two threads' gradients at once, so the count of steps is not compared.
    "descent": Kind(("pad.optim.SGD([$weights], lr=0.5)",), (), "None", single=True),
    "param": Kind(
        ("pad.Parameter($vector)",),
        (
            "$it.data = $vector",
            "$it.data[$i] = $c",
            "with pad.no_grad():\n    $it[...] *= $c",
            "$it.requires_grad = not $it.requires_grad",
            "$it.grad = None",
            "$it.grad = $vector",
            "$it.register_hook(lambda grad: grad * $c)",
        ),
        single=True,
    ),
    "linear": Kind(
        ("nn.Linear(3, 3, dtype=np.float64)",),
        (
            "$it.requires_grad_(not $it.weight.requires_grad)",
            "$it.bias = pad.Parameter($vector)",
            "$it.weight.data = np.outer($vector, $vector)",
            "$it.register_forward_hook(lambda module, args, output: output * $c)",
            "$it.zero_grad()",
        ),
        single=True,
    ),
    "norm": Kind(
        ("nn.BatchNorm1d(3, eps=0.1, dtype=np.float64)",), (*_MODES, "$it.momentum = 0.5")
    ),
    "dropout": Kind(("nn.Dropout(0.3)",), (*_MODES, "$it.p = 0.6", "pad.seed($i)")),
    "optimizer": Kind(
        (
            "pad.optim.SGD([$param, *$linear.parameters()], lr=0.1)",
            "pad.optim.SGD([$param], lr=0.1, momentum=0.5)",
            "pad.optim.Adam([$param, *$linear.parameters()], lr=0.1, eps=0.01)",
            "pad.optim.RMSprop([$param], eps=0.1)",
        ),
        ("$it.param_groups[0]['lr'] = 0.1 * $c", "$it.step()", "$it.zero_grad()"),
        single=True,
    ),
    "schedule": Kind(
        ("pad.optim.lr_scheduler.StepLR($optimizer, 2, 0.5)",),
        ("$it.step()",),
        "$it.last_epoch",
        single=True,
    ),
    # A loss whose graph lives on from one call to the next.
    "pending": Kind(("[]",), ("$it and $it[-1].requires_grad and $it.pop().backward()",)),
    "pool": Kind(("ThreadPoolExecutor(1)",), (), "None", closing="$it.shutdown()"),
}

_ATTRIBUTE = "{0}.v", "{0}.v = {1}"
HOLDERS = {
    "name": Holder("{1}", "{0}", "{0} = {1}"),
    "attribute": Holder("Plain({1})", *_ATTRIBUTE),
    "slots": Holder("Slotted({1})", *_ATTRIBUTE),
    "class attribute": Holder("type('C', (), dict(v={1}))()", "{0}.v", "type({0}).v = {1}"),
    "shadowed class attribute": Holder("type('C', (), dict(v={1}))()", *_ATTRIBUTE),
    "base class": Holder(
        "type('C', (type('B', (), dict(v={1})),), dict())", "{0}.v", "{0}.__base__.v = {1}"
    ),
    "property": Holder("Managed({1})", *_ATTRIBUTE),
    "__getattr__": Holder("Forwarding({1})", "{0}.v", "{0}.table['v'] = {1}"),
    "getattr": Holder("Plain({1})", "getattr({0}, chr(118))", "setattr({0}, 'v', {1})"),
    "vars": Holder("Plain({1})", "vars({0})['v']", "{0}.v = {1}"),
    "attrgetter": Holder("Plain({1})", "operator.attrgetter('v')({0})", "{0}.__dict__['v'] = {1}"),
    "weak reference": Holder("Plain({1})", "weakref.ref({0})().v", "{0}.v = {1}"),
    "closure": Holder("enclosed({1})", "{0}[0]()", "{0}[1]({1})"),
    "default argument": Holder("[lambda v={1}: v]", "{0}[0]()", "{0}[0].__defaults__ = ({1},)"),
    "keyword default": Holder(
        "[lambda *, v={1}: v]", "{0}[0]()", "{0}[0].__kwdefaults__['v'] = {1}"
    ),
    "dict": Holder("dict(v={1})", "{0}['v']", "{0}['v'] = {1}"),
    "nested": Holder("dict(v=([{1}],))", "{0}['v'][0][-1]", "{0}['v'][0].append({1})"),
    "list": Holder("[0, {1}]", "{0}[1]", "{0}[1] = {1}"),
    "tuple": Holder("({1},)", "{0}[0]", "{0} = ({1},)"),
    "named tuple": Holder("Named({1})", "{0}.v", "{0} = {0}._replace(v={1})"),
    "set": Holder(
        "set([{1}])", "max({0})", "{0} = set([{1}])", kinds=("float", "int", "flag", "word")
    ),
    "deque": Holder("collections.deque([{1}], 2)", "{0}[-1]", "{0}.append({1})"),
    "chain map": Holder("collections.ChainMap(dict(), dict(v={1}))", "{0}['v']", "{0}['v'] = {1}"),
    "object array": Holder(
        "np.array([{1}], object)", "{0}[0]", "{0}[0] = {1}", kinds=("float", "object", "dict")
    ),
    "dataclass": Holder("Data({1})", *_ATTRIBUTE),
    "frozen dataclass": Holder("Frozen({1})", "{0}.v", "{0} = dataclasses.replace({0}, v={1})"),
    # As an argument, its array makes jit show the function a view.
    "dataclass with an array": Holder("Slots({1}, np.ones(2))", "{0}.get()", "{0}.v = {1}"),
    "namespace": Holder("types.SimpleNamespace(v={1})", *_ATTRIBUTE),
    "partial": Holder("functools.partial(dict, v={1})", "{0}()['v']", "{0}.keywords['v'] = {1}"),
    "module attribute": Holder("module_with({1})", *_ATTRIBUTE),
    "Module attribute": Holder("Layer({1})", *_ATTRIBUTE),
    "context variable": Holder(
        "contextvars.ContextVar('v', default={1})", "{0}.get()", "{0}.set({1})", hidden=True
    ),
    "thread-local": Holder("type('L', (threading.local,), dict(v={1}))()", *_ATTRIBUTE, True),
    "lru_cache": Holder("Remembering({1})", "{0}.get()", "{0}.put({1})", hidden=True),
    "environment": Holder(
        "exported({1})", "float(os.environ[{0}])", "os.environ[{0}] = str({1})", True, ("float",)
    ),
}

# A program has those that it names. Each comes after any that it needs.
DEFINITIONS = """
class Plain:
    def __init__(self, v):
        self.v = v

class Slotted:
    __slots__ = ("v",)
    def __init__(self, v):
        self.v = v

class Managed:
    def __init__(self, v):
        self._v = v
    v = property(lambda self: self._v, lambda self, v: setattr(self, "_v", v))

class Forwarding:
    def __init__(self, v):
        self.table = {"v": v}
    def __getattr__(self, name):
        if name != "v":
            raise AttributeError(name)
        return self.table[name]

class Layer(nn.Module):
    def __init__(self, v):
        self.v = v

class Remembering:
    def __init__(self, v):
        self.v, self.get = v, functools.lru_cache(lambda: self.v)
    def put(self, v):
        self.v = v
        self.get.cache_clear()

class Named(typing.NamedTuple):
    v: object

@dataclasses.dataclass
class Data:
    v: object

@dataclasses.dataclass(frozen=True)
class Frozen:
    v: object

@dataclasses.dataclass(slots=True)
class Slots:
    v: object
    array: np.ndarray
    def get(self):
        return self.v

def enclosed(v):
    def put(new):
        nonlocal v
        v = new
    return lambda: v, put

def module_with(v):
    module = types.ModuleType("settings")
    module.v = v
    return module

def exported(v):
    name = next(n for k in range(99) if (n := f"STATEFUL_{k}") not in os.environ)
    os.environ[name] = str(v)
    return name

class Scale:
    def __init__(self, by):
        self.by = by
    def __call__(self, v):
        return v * self.by

class Shift:
    def __init__(self, by):
        self.by = by
    def __call__(self, v):
        return v + self.by

def averages():
    mean = 0.0
    while True:
        mean = mean * 0.5 + 0.25
        yield mean

class Counted(pad.Operation):
    def __init__(self, tally):
        self.tally = tally
    def forward(self, v):
        self.tally["forward"] += 1
        return v * 0.5
    def backward(self, grad):
        self.tally["backward"] += 1
        return grad * 0.5

class Weighted(pad.Operation):
    def __init__(self, table):
        self.table = table
    def forward(self, v):
        return v * self.table["a"]
    def backward(self, grad):
        return grad * self.table["a"]

class Checked(pad.Operation):
    def __init__(self, limit):
        self.limit = limit
    def forward(self, v):
        if v[0] > self.limit:
            raise OverflowError
        return v * 0.5
    def backward(self, grad):
        return grad * 0.5

@contextlib.contextmanager
def noting(log):
    log.append("enter")
    try:
        yield
    except Exception as error:
        log.append(type(error).__name__)
        raise
    log.append("exit")

def at_once(*works):
    barrier = threading.Barrier(len(works))
    with ThreadPoolExecutor(len(works)) as pool:
        futures = [pool.submit(lambda work: (barrier.wait(), work())[1], work) for work in works]
    return [future.result() for future in futures]

def inside(manager, work):
    with manager:
        return work()

def decorated(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)
    return wrapper
"""
