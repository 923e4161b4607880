import copy
import pickle

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad import nn


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("compile_", [lambda step: step, pad.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("sharded", [False, True])
def test_a_frozen_layer_keeps_its_weights_and_passes_gradients_on(workers, compile_, sharded):
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3)))
    optimizer = pad.optim.AdamW(model.parameters())

    def loss(x):
        return np.square(model(x)).mean()

    in_shards = pad.data_parallel(loss, model.parameters(), shards=2)

    @compile_
    def step(x):
        in_shards(x) if sharded else loss(x).backward()
        optimizer.step()

    with pad.Engine(workers):
        for trainable in False, True, False:
            model[1].requires_grad_(trainable)
            before = [layer.weight.data.copy() for layer in model]
            step(np.ones((4, 3), np.float32))
            moved = [(x.weight.data != old).any() for x, old in zip(model, before, strict=True)]
            assert moved == [True, trainable, True]


def test_a_frozen_parameters_gradient_is_not_computed_or_hooked():
    class Product(pad.Operation):
        def forward(self, a, b):
            return a * b

        def backward(self, grad):
            return lambda: grad, lambda: pytest.fail("computed")

    live, frozen = pad.Parameter(1.0), pad.Parameter(1.0)
    frozen.register_hook(lambda grad: pytest.fail("hooked"))
    frozen.requires_grad = False
    Product.apply(live, frozen).backward()
    frozen.backward()
    assert (live.grad, frozen.grad) == (1, None)
    assert pad.grad(lambda x: x * x)(frozen).item() == 2


@pytest.mark.parametrize(
    "twin", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_is_frozen_too(twin):
    w = pad.Parameter([1.0])
    w.requires_grad = False
    other = twin(w)
    assert not other.requires_grad
    other.requires_grad = True
    other.backward()
    assert other.grad == 1 and not w.requires_grad


def test_only_a_leaf_can_be_frozen():
    w = pad.Parameter([1.0])
    with pytest.raises(pad.GraphError, match="detach"):
        (w * 2).requires_grad = False
