import copy

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad import nn

X = np.array([-1.0, 2.0])


def test_hooks_change_inputs_and_outputs_in_order_until_removed():
    layer = nn.ReLU()
    negated = layer.register_forward_pre_hook(lambda module, args: -args[0])
    layer.register_forward_hook(lambda module, args, y: y * 10)
    with layer.register_forward_hook(lambda module, args, y: y + 1, prepend=True):
        assert layer(X).tolist() == [20, 10]
    negated.remove(), negated.remove()
    assert layer(X).tolist() == [0, 20]
    assert nn.ReLU()(X).tolist() == [0, 2]


def test_hooks_with_keywords():
    layer, seen = nn.Identity(), []
    layer.register_forward_pre_hook(lambda m, args, k: ((), {"x": 2 * k["x"]}), with_kwargs=True)
    layer.register_forward_hook(lambda m, args, k, y: seen.append((m, list(k))), with_kwargs=True)
    assert layer(x=3) == 6
    assert seen == [(layer, ["x"])]


def test_a_kept_output_has_its_graph_and_a_hook_is_no_part_of_the_state():
    model, kept = nn.Sequential(nn.Linear(2, 3), nn.ReLU()), []
    model[0].register_forward_hook(lambda module, args, y: kept.append(y))
    model(X)
    kept[0].sum().backward()
    assert model[0].bias.grad.tolist() == [1, 1, 1]
    model.register_forward_hook(nn.Linear(1, 1))
    assert list(copy.deepcopy(model).state_dict()) == ["0.weight", "0.bias"]


def test_a_compiled_function_follows_hooks_and_what_they_read_and_keep():
    model, kept, gain = nn.Sequential(nn.ReLU(), nn.Identity()), {}, [2]
    compiled = pad.jit(lambda x: model(x))
    assert compiled(X).tolist() == [0, 2]

    def hook(module, args, y):
        kept["y"] = y
        return y * gain[0]

    with model[0].register_forward_hook(hook):
        for k in (1, 2, 3):
            assert compiled(k * X).tolist() == [0, 4 * k]
            assert kept["y"].tolist() == [0, 2 * k]
        gain[0] = 5
        assert compiled(X).tolist() == [0, 10]
    assert compiled(X).tolist() == [0, 2]


def test_a_hook_must_be_a_function():
    with pytest.raises(TypeError, match="must be a function"):
        nn.ReLU().register_forward_hook(None)
