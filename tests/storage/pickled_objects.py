"""Objects of the public classes, in the states that users pickle them in.

A case makes its object, and returns it with a function that goes on using it and returns numbers.
Run with commit a0170d9 on the path, this file wrote a0170d9/pickles.zip.
"""

import inspect
import pickle
import sys
import zipfile
from functools import partial
from pathlib import Path

import numpy as np

import parallel_ad as pad
from parallel_ad import nn, optim
from parallel_ad.optim import lr_scheduler

EXAMPLES = Path(__file__).parents[2] / "examples"
#: By name, a function that makes the object and one that uses it.
CASES = {}


def numbers(*shape):
    return np.sin(np.arange(1, np.prod(shape) + 1, dtype=np.float32)).reshape(shape)


def total(output):
    if isinstance(output, tuple | dict):
        return sum(map(total, output.values() if isinstance(output, dict) else output))
    return (output * output).sum()


def gradients(inputs, layer):
    """The loss, and the Parameters after a step."""
    given = [pad.Parameter(x) if x.dtype.kind == "f" else x for x in inputs]
    (loss := total(layer(*given))).backward()
    optim.SGD([*layer.parameters(), pad.Parameter(0.0)], lr=0.01).step()
    return [loss.item(), *layer.state_dict().values()]


ROWS, SERIES, IMAGES = numbers(3, 4), numbers(2, 4, 4), numbers(2, 4, 4, 4)
INDICES = np.array([[1, 2], [2, 0]])
ENCODER = partial(nn.TransformerEncoderLayer, 4, 2, 4, activation="gelu")
DECODER = partial(nn.TransformerDecoderLayer, 4, 2, 4)
LAYERS = [
    ("GELU LeakyReLU ReLU SiLU Sigmoid Softplus Tanh Dropout Flatten Identity", (), [SERIES]),
    ("Softmax LogSoftmax", (1,), [ROWS]),
    ("Linear", (4, 2), [ROWS]),
    ("BatchNorm1d InstanceNorm1d LayerNorm RMSNorm", (4,), [SERIES]),
    ("BatchNorm2d InstanceNorm2d", (4,), [IMAGES]),
    ("GroupNorm", (2, 4), [IMAGES]),
    ("AdaptiveAvgPool1d AvgPool1d MaxPool1d", (2,), [SERIES]),
    ("AdaptiveAvgPool2d AvgPool2d MaxPool2d Upsample", (2,), [IMAGES]),
    ("Conv1d ConvTranspose1d", (4, 2, 3), [SERIES]),
    ("Conv2d ConvTranspose2d", (4, 2, 3), [IMAGES]),
    ("GRU LSTM", (4, 2, 2), [SERIES]),
    ("Embedding EmbeddingBag", (3, 2), [INDICES]),
    ("MultiheadAttention", (4, 2), [SERIES] * 3),
    ("BCELoss BCEWithLogitsLoss MSELoss", (), [ROWS**2, ROWS**4]),
    ("CrossEntropyLoss", (), [ROWS, np.arange(3)]),
]
for names, arguments, inputs in LAYERS:
    for name in names.split():
        CASES[name] = partial(getattr(nn, name), *arguments), partial(gradients, inputs)
CASES["encoder"] = lambda: nn.TransformerEncoder(ENCODER(), 2), partial(gradients, [SERIES])
CASES["decoder"] = lambda: nn.TransformerDecoder(DECODER(), 1), partial(gradients, [SERIES] * 2)


def doubled(module, args, output):
    return 2 * output


def halved(module, args, options):
    return (args[0] / 2,), options


def halving(epoch):
    return 0.5**epoch


class Scale(pad.Parameter):
    pass


class Cube(pad.Operation):
    def forward(self, x):
        self.save(x)
        return x**3

    def backward(self, grad, x):
        return 3 * grad * x**2


class Descent(optim.SGD):
    def __init__(self, params, note):
        super().__init__(params, lr=0.01, momentum=0.5)
        self.note, self.group = note, self.param_groups[0]


class Model(nn.Module):
    """It has a frozen layer, tied views, hooks, plain attributes and compiled functions."""

    def __init__(self):
        self.layers = nn.ModuleList([nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4)])
        self.head = nn.Sequential(nn.BatchNorm1d(4), nn.relu, nn.Dropout(0.25), pad.jit(nn.silu))
        self.scale, self.wave = Scale(np.float32(0.5)), pad.Parameter(ROWS[0] * (1 + 2j))
        self.scale.unit, self.activation = "metres", Cube
        weight = self.layers[1].weight
        self.views = [weight.T, weight[::-1], weight.reshape(1, 4, 4), self.wave.real]
        self.views += [self.wave.imag, self.scale.imag, np.broadcast_to(self.scale, (4,))]
        self.calls, self.noise = nn.Buffer(0), np.random.default_rng(0)
        self.handle = self.layers[0].register_forward_hook(doubled)
        self.head.register_forward_pre_hook(halved, with_kwargs=True)

    def forward(self, x):
        self.calls.data = self.calls.data + 1
        x = self.head(self.layers[1](self.layers[0](x))) + self.noise.random()
        return self.activation.apply(np.tanh(x @ sum(self.views))) * self.scale


def trained(inputs, run, steps=3):
    model, optimizer, *schedules = run
    for _ in range(steps):
        total(model(inputs)).backward()
        optimizer.step()
        for schedule in schedules:
            schedule.step(*[1.0][: isinstance(schedule, lr_scheduler.ReduceLROnPlateau)])
    return [*model.state_dict().values(), *(group["lr"] for group in optimizer.param_groups)]


def training(make_model, inputs, make_optimizer, *make_schedules):
    """It stops after a step that the schedules have yet to follow, and a backward pass."""

    def make():
        optimizer = make_optimizer((model := make_model()).parameters())
        run = model, optimizer, *(make_schedule(optimizer) for make_schedule in make_schedules)
        trained(inputs, run)
        trained(inputs, run[:2], steps=1)
        total(model(inputs)).backward()
        return run

    return make, partial(trained, inputs)


def in_two_groups(parameters):
    groups = [{"params": parameters[:1], "lr": 0.02}, {"params": parameters[1:]}]
    return optim.Adam(groups, lr=0.01, amsgrad=True)


def in_sequence(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.9)]
    return lr_scheduler.SequentialLR(optimizer, parts, [4])


LINEAR, TABLE = partial(nn.Linear, 4, 2), partial(nn.Embedding, 3, 2, sparse=True)
SCHEDULES = {
    "ConstantLR": {},
    "CosineAnnealingLR": {"T_max": 9},
    "CosineAnnealingWarmRestarts": {"T_0": 4},
    "ExponentialLR": {"gamma": 0.9},
    "LambdaLR": {"lr_lambda": halving},
    "LinearLR": {},
    "MultiStepLR": {"milestones": [2, 5]},
    "OneCycleLR": {"max_lr": 0.01, "total_steps": 9},
    "PolynomialLR": {"total_iters": 9},
    "ReduceLROnPlateau": {"patience": 1},
    "StepLR": {"step_size": 2},
}
for name, options in SCHEDULES.items():
    schedule = partial(getattr(lr_scheduler, name), **options)
    CASES[name] = training(LINEAR, ROWS, in_two_groups, schedule)
straight = partial(lr_scheduler.OneCycleLR, max_lr=0.01, total_steps=9, anneal_strategy="linear")
CASES["straight_cycle"] = training(LINEAR, ROWS, optim.AdamW, straight)
CASES["SequentialLR"] = training(LINEAR, ROWS, optim.RMSprop, in_sequence)
CASES["Adagrad"] = training(TABLE, INDICES, optim.Adagrad)
CASES["SparseAdam"] = training(TABLE, INDICES, optim.SparseAdam, in_sequence)
CASES["subclasses"] = training(Model, ROWS, partial(Descent, note="mine"), in_sequence)


def tensors():
    frozen, graded = pad.Parameter(ROWS), pad.Tensor(ROWS.copy(), requires_grad=True)
    frozen.requires_grad, graded.grad = False, ROWS**2
    return [frozen, graded, graded[1:].detach(), pad.Tensor(INDICES), nn.Buffer(ROWS)]


def fields(tensors):
    return [x for t in tensors for x in (t.data, t.requires_grad, 0 if t.grad is None else t.grad)]


def sparse_gradient():
    (table := TABLE())(INDICES).sum().backward()
    return table.weight.grad


def loader():
    made = pad.DataLoader((ROWS, np.arange(3)), 2, True, generator=np.random.default_rng(0))
    next(iter(made))
    return made


def states():
    model = nn.Linear(4, 4)
    trained(ROWS, (model, optimizer := optim.Adam(model.parameters())))
    skipped = model.load_state_dict({"bias": ROWS[0]}, strict=False)
    return [
        *(
            x.state_dict(layout=layout)
            for layout in ("native", "torch")
            for x in (model, optimizer)
        ),
        skipped,
    ]


def from_states(states):
    optimizer = optim.Adam((model := nn.Linear(4, 4)).parameters())
    model.load_state_dict(states[2], layout="torch")
    optimizer.load_state_dict(states[3], layout="torch")
    same = (model.weight.data == states[0]["weight"]).all()
    return [same, states[4].missing_keys == ["weight"], *trained(ROWS, (model, optimizer))]


def network():
    files = (EXAMPLES / f"gru_forecaster{ending}.json" for ending in ("", ".wiring"))
    forecast(made := pad.architecture.load(*files, {"hidden": 2}))
    return made


def forecast(network):
    total(network(series=numbers(3, 1, 1))).backward()
    optim.SGD(network.parameters(), lr=0.1).step()
    return list(network.state_dict().values())


def public_objects(module=pad):
    """By public path, all that the package offers."""
    found = {}
    for name in module.__all__:
        value = getattr(module, name)
        is_module = inspect.ismodule(value)
        found |= public_objects(value) if is_module else {f"{module.__name__}:{name}": value}
    return found


CASES["tensors"] = tensors, fields
CASES["SparseGradient"] = sparse_gradient, lambda gradient: [gradient.rows, gradient.to_dense()]
CASES["DataLoader"] = loader, lambda loader: [x for batch in loader for x in batch]
CASES["states"] = states, from_states
CASES["compiled"] = lambda: pad.jit(LINEAR()), lambda compiled: [compiled(ROWS).data]
CASES["SparseArray"] = (
    lambda: pad.sparse.coo_array((ROWS[0, :2], tuple(INDICES))),
    lambda matrix: [matrix @ ROWS],
)
CASES["distribution"] = lambda: pad.stats.gamma(2.0), lambda frozen: [frozen.logpdf(ROWS**2)]
CASES["Network"] = network, forecast


def made(name):
    pad.seed(0)
    return CASES[name][0]()


def used(name, thing):
    pad.seed(1)
    return [np.array(x) for x in CASES[name][1](thing)]


def write_archive(path):
    import cloudpickle

    from parallel_ad.architecture import plan, registry, wiring

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    with zipfile.ZipFile(path, "x", zipfile.ZIP_DEFLATED) as archive:
        by_path = {path: pickle.dumps(value) for path, value in public_objects().items()}
        archive.writestr("public_objects", pickle.dumps(by_path))
        network_parts = [*registry.TYPES.values(), plan.Tap, wiring.Stack]
        archive.writestr("network_parts", pickle.dumps(network_parts))
        for name in CASES:
            thing = made(name)
            for protocol in (0, 2, 5) if name in ("subclasses", "states", "tensors") else (4,):
                archive.writestr(f"{name}/{protocol}", pickle.dumps(thing, protocol))
            if name == "subclasses":  # This holds bytecode.
                archive.writestr(f"{name}/{sys.implementation.cache_tag}", cloudpickle.dumps(thing))
            results = used(name, pickle.loads(pickle.dumps(thing)))
            archive.writestr(f"{name}/results", pickle.dumps(results))
