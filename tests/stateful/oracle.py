"""Runs a program plainly and compiled, and compares all that its caller can see."""

import contextvars
import linecache
import os
import random
import traceback
import warnings
from collections import deque
from typing import NamedTuple

import numpy as np

import parallel_ad as pad
from parallel_ad.state.randomness import default_generator, state_of

_TOLERANCE = 1e-8


class Differs(AssertionError):
    """A program means something else when it is compiled."""


class Subject(NamedTuple):
    """What a program is run with."""

    jit: object
    vmap: object
    per_sample_grad: object


def _vmap_as_a_loop(function):
    return lambda rows: np.stack([function(row) for row in rows])


def _per_sample_grad_as_a_loop(function):
    return lambda shared, rows: np.stack([pad.grad(function)(shared, row) for row in rows])


PLAIN = Subject(lambda function: function, _vmap_as_a_loop, _per_sample_grad_as_a_loop)
COMPILED = Subject(pad.jit, pad.vmap, pad.per_sample_grad)


class Outcome(NamedTuple):
    """What a call did. `seen` maps paths such as `result[0]` to copies of the values there."""

    error: Exception | None
    seen: dict
    is_array: bool
    has_rare_shapes: bool


def check(program, subject=COMPILED):
    """Raises Differs if `subject` gives the program another meaning than plain Python does."""
    code = compiled(str(program))
    expected, got = run(code, PLAIN), run(code, subject)
    compare(expected, got)
    for index, (plain, other) in enumerate(zip(expected, got, strict=True)):
        if plain.is_array and not other.is_array:
            raise Differs(f"Call {index} does not return an ndarray.")
    if program.pure:
        for index, call in enumerate(program.calls[1:], 1):
            if not call.before and call.way == program.calls[index - 1].way:
                _compare(
                    got[index - 1], got[index], 0, f"Call {index}, beside the equal one before"
                )
    if any(call.resumes for call in program.calls):
        # As docs/jit.md says, shapes that keep changing may then differ by rounding.
        varies = any(outcome.has_rare_shapes for outcome in got)
        compare(got, run(code, subject, resumed=True), _TOLERANCE * varies, " of the resumed run")


def compiled(source):
    linecache.cache["<program>"] = len(source), None, source.splitlines(True), "<program>"
    return compile(source, "<program>", "exec")


def run(code, subject, resumed=False):
    """The Outcome of each call, and a last one with the final state and all results again."""
    states = random.getstate(), np.random.get_state(), state_of(default_generator())
    random.seed(0), np.random.seed(0), pad.seed(0)
    try:
        with warnings.catch_warnings(action="ignore"):
            return contextvars.copy_context().run(_outcomes, code, subject, resumed)
    finally:
        random.setstate(states[0]), np.random.set_state(states[1])
        default_generator().bit_generator.state = states[2]
        for name in [name for name in os.environ if name.startswith("STATEFUL_")]:
            del os.environ[name]


def _outcomes(code, subject, resumed):
    exec(code, namespace := {"__name__": "program"})
    calls = namespace["program"](*subject, resumed)
    outcomes, results, result = [], [], None
    while True:
        try:
            call, state = calls.send(result)
        except StopIteration:
            break
        try:
            result, error = call(), None
        except Exception as raised:
            result, error = None, raised
        results.append(result)
        seen = {"result": result, "state": state()}
        is_array = bool(result) and type(result[0]) is np.ndarray
        ways = getattr(calls.gi_frame.f_locals.get("compiled"), "explain", str)()
        outcomes.append(Outcome(error, _copied(seen), is_array, "seldom" in ways))
    # A later call must not have changed what an earlier one returned.
    outcomes[-1].seen.update(_copied({"results": results, "draws": _draws()}))
    return outcomes


def _draws():
    ours = state_of(default_generator())["state"]["state"]
    return hash(random.getstate()[1]), np.random.get_state()[2], ours


def _copied(values):
    with pad.no_grad():
        return {path: x for name, value in values.items() for path, x in _leaves(name, value)}


def _leaves(path, value):
    if isinstance(value, pad.Parameter):
        yield from _leaves(f"{path}.grad", value.grad)
        yield f"{path}.requires_grad", value.requires_grad
    if isinstance(value, np.ndarray | np.generic | pad.Tensor):
        yield path, np.array(value)
    elif isinstance(value, pad.nn.Module):
        yield f"{path}.training", value.training
        for name, item in value.named_parameters() + value.named_buffers():
            yield from _leaves(f"{path}.{name}", item)
    elif isinstance(value, pad.optim.Optimizer):
        yield from _leaves(path, value.state_dict())
    elif isinstance(value, dict):
        yield path, (type(value).__name__, *value)
        for key, item in value.items():
            yield from _leaves(f"{path}[{key!r}]", item)
    elif isinstance(value, list | tuple | deque):
        yield path, (type(value).__name__, len(value))
        for index, item in enumerate(value):
            yield from _leaves(f"{path}[{index}]", item)
    elif isinstance(value, set):
        yield path, sorted(value)
    elif hasattr(value, "__dict__") and not isinstance(value, np.ufunc):
        yield from _leaves(f"{path}.{type(value).__name__}", vars(value))
    else:
        yield path, value if type(value) is float else repr(value)


def compare(expected, got, tolerance=_TOLERANCE, which=""):
    for index, pair in enumerate(zip(expected, got, strict=True)):
        _compare(*pair, tolerance, f"Call {index}{which}" if index < len(got) - 1 else "The end")


def _compare(expected, got, tolerance, when):
    # Each run has its own classes, so their names are compared.
    if type(expected.error).__name__ != type(got.error).__name__:
        where = "".join(traceback.format_exception(got.error, limit=-6)) if got.error else ""
        raise Differs(f"{when} raises {got.error!r}, not {expected.error!r}.\n{where}")
    for path in expected.seen | got.seen:
        right, found = expected.seen.get(path, "missing"), got.seen.get(path, "missing")
        if not _agree(right, found, tolerance):
            with np.printoptions(floatmode="unique"):
                raise Differs(f"{when}: {path} is {found!r}, not {right!r}.")


def _agree(a, b, tolerance):
    if type(a) is not type(b):
        return False
    if type(a) is float:
        a, b = np.array(a), np.array(b)
    elif type(a) is not np.ndarray:
        return a == b
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if a.tobytes() == b.tobytes():
        return True
    return tolerance > 0 and np.allclose(a, b, tolerance, tolerance, equal_nan=True)
