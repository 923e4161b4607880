"""Pickles of Tensors keep their state, and name nothing of ours but public classes."""

import copy
import io
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import parallel_ad as pad

W = np.arange(6.0).reshape(2, 3) * (1 + 2j)
VIEWS = {
    "slice": lambda w: w[::-1, None],
    "row by a Tensor": lambda w: w[pad.Tensor(1)],
    "reshape": lambda w: w.reshape(3, 2),
    "chain": lambda w: w.T[1:].real,
    "broadcast": lambda w: np.broadcast_to(w, (2, 2, 3)),
    "imag": lambda w: w.imag,
    "imag of a real": lambda w: w.real.imag,
}


class Scale(pad.Parameter):
    def __init__(self, unit):
        super().__init__(np.ones(2))
        self.unit, self.itself = unit, self


class Versioned(pad.Parameter):
    def __getstate__(self):
        return dict(vars(self))

    def __setstate__(self, state):
        vars(self).update(state, unit=state["unit"].lower())


class Slotted(pad.Tensor):
    __slots__ = ("cache",)


class OnlyPublicClasses(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith("parallel_ad"):
            assert name in ("Tensor", "Parameter", "SparseGradient")
        return super().find_class(module, name)


def reloaded(thing, protocol=None):
    stored = pickle.dumps(thing, protocol)
    assert b"parallel_ad.ops" not in stored
    return OnlyPublicClasses(io.BytesIO(stored)).load()


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_kind_gradient_and_freezing_survive(protocol):
    frozen, graded, sparse = pad.Parameter(W), pad.Tensor(W, requires_grad=True), pad.Parameter(W)
    frozen.requires_grad, graded.grad = False, W * 2
    sparse.grad = pad.SparseGradient([1], W[:1], W.shape)
    tensors = [frozen, graded, sparse, pad.Tensor([1, 2])]
    for old, new in zip(tensors, reloaded(tensors, protocol), strict=True):
        assert type(new) is type(old) and type(new.grad) is type(old.grad)
        assert new.requires_grad == old.requires_grad
        assert_array_equal(new.data, old.data)
        assert_array_equal(new.grad, old.grad)


def test_a_subclass_keeps_its_attributes_without_its_constructor():
    scale = reloaded(Scale("metres"))
    assert type(scale) is Scale and scale.unit == "metres" and scale.itself is scale


def test_a_subclass_may_have_its_own_state_methods_or_slots():
    versioned = Versioned(W)
    versioned.unit = "METRES"
    versioned, slotted = reloaded((versioned, Slotted(W)))
    assert versioned.unit == "metres" and type(slotted) is Slotted
    assert_array_equal([versioned.data, slotted.data], [W, W])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("first", range(3))
def test_attributes_may_lead_back_to_the_module_and_to_a_view(duplicate, first):
    module = pad.nn.Module()
    scale = module.scale = Scale("metres")
    scale.owner, scale.backwards = module, scale[::-1]
    parts = [module, scale, scale.backwards]
    _, module, scale, view = duplicate([parts[first], *parts])
    assert module.scale is scale and scale.owner is module and scale.backwards is view
    scale.data = np.array([1.0, 2.0])
    assert view.tolist() == [2, 1]


def test_unpickled_values_get_the_dtype_object_that_fast_paths_look_for():
    (weight := pad.Parameter(W)).grad = W
    weight, tensor, array = reloaded((weight, pad.Tensor(W), W))
    assert all(x.dtype is W.dtype for x in (weight, weight.grad, tensor, pad.Parameter(array)))


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_stays_tied_even_if_loaded_under_no_grad(name):
    view = VIEWS[name](w := pad.Parameter(W))
    with pad.no_grad():
        loaded_view, loaded = reloaded((view, w))
    for each_view, each in (view, w), (loaded_view, loaded):
        each.data = W + 1j + 1
        each_view.real.sum().backward()
    assert_array_equal(loaded_view.data, view.data)
    assert_array_equal(loaded.grad, w.grad)
