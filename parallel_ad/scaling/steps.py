"""Turns a built-in workload, or the user's function, into a step to time."""

import importlib
import inspect
import operator
import runpy
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from parallel_ad import linalg, nn
from parallel_ad.compiler.jit import jit
from parallel_ad.scaling.workloads import EPSILON, LEAK, WORKLOADS, Workload, unrolled
from parallel_ad.transforms.reverse import value_and_grad

Step: TypeAlias = Callable[[], Any]

OPS = SimpleNamespace(
    tanh=np.tanh,
    sigmoid=nn.sigmoid,
    relu=nn.relu,
    leaky_relu=partial(nn.leaky_relu, negative_slope=LEAK),
    softmax=nn.softmax,
    log_softmax=nn.log_softmax,
    layer_norm=partial(nn.layer_norm, eps=EPSILON),
    linear=nn.linear,
    attention=nn.attention,
    lu_factor=linalg.lu_factor,
    lu_solve=linalg.lu_solve,
    sum_over_steps=unrolled,
)


def built_in_step(workload: Workload, compiled: bool) -> Step:
    """The loss, and its gradient for every parameter."""
    params, batch, loss = workload
    function = value_and_grad(partial(loss, OPS))
    return partial(jit(function) if compiled else function, params, batch)


def find(name: str) -> Callable[[bool], Step]:
    """A function from whether to compile to a step. A wrong name raises here, before any work."""
    if name in WORKLOADS:
        return lambda compiled: built_in_step(WORKLOADS[name](), compiled)
    source, _, attribute = name.rpartition(":")
    if not (source and attribute):
        raise ValueError(
            f"{name!r} is no workload. Choose from {', '.join(WORKLOADS)}, or name your own as "
            "module:function or file.py:function."
        )
    module = _imported(source)
    try:
        function = operator.attrgetter(attribute)(module)
    except AttributeError:
        raise ValueError(f"{source} has no function {attribute!r}.") from None
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        raise ValueError(f"{name} must be a function without arguments: {error}.") from None
    return partial(_users_step, function)


def _imported(source: str) -> object:
    is_file = source.endswith(".py")
    sys.path.insert(0, str(Path(source).resolve().parent if is_file else Path.cwd()))
    return SimpleNamespace(**runpy.run_path(source)) if is_file else importlib.import_module(source)


def _users_step(function: Step, compiled: bool) -> Step:
    """The function is the step, unless it only sets one up and returns it."""
    step: Step = made if callable(made := function()) else function
    return jit(step) if compiled else step
