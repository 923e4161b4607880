"""The generator draws all that it knows, and the oracle tells a faulty jit from a sound one."""

import contextlib
import functools
import itertools

import numpy as np
import pytest
from stateful import statements
from stateful.generator import USUAL_SEEDS, generate
from stateful.oracle import PLAIN, Differs, compare, compiled, run
from stateful.shrink import failure_of, shrunk
from stateful.state import HOLDERS, KINDS

import parallel_ad as pad


@pytest.fixture(scope="module")
def programs():
    return list(map(generate, USUAL_SEEDS))


def wrapping(call):
    """A jit that makes each call as `call(function, memory, *args, **kwargs)`."""
    return PLAIN._replace(jit=lambda function: functools.partial(call, function, {}))


def as_array(value):
    if isinstance(value, tuple):
        return (as_array(value[0]), *value[1:])
    return np.array(value) if isinstance(value, pad.Tensor) and not value.requires_grad else value


def returns_arrays(function, memory, *args, **kwargs):
    return as_array(function(*args, **kwargs))


def caches_results(function, memory, *args, **kwargs):
    key = tuple(x.tobytes() for x in args if isinstance(x, np.ndarray))
    if key not in memory or not key:
        memory[key] = function(*args, **kwargs)
    return memory[key]


def runs_twice_at_first(function, memory, *args, **kwargs):
    if not memory:
        memory["traced"] = function(*args, **kwargs)
    return function(*args, **kwargs)


def copies_arrays(function, memory, *args, **kwargs):
    return function(*(x.copy() if type(x) is np.ndarray else x for x in args), **kwargs)


def freezes_keywords(function, memory, *args, **kwargs):
    return function(*args, **memory.setdefault("keywords", kwargs))


def renames_errors(function, memory, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except np.linalg.LinAlgError as error:
        raise ValueError from error


def ignores_errstate(function, memory, *args, **kwargs):
    with np.errstate(all="ignore"):
        return function(*args, **kwargs)


def changes_first_result(change):
    def call(function, memory, *args, **kwargs):
        result = function(*args, **kwargs)
        if type(result) is not tuple or type(result[0]) is not np.ndarray:
            return result
        return change(result[0], memory), *result[1:]

    return call


def rounds_the_first_call_otherwise(array, memory):
    return (
        np.nextafter(array, 2)
        if next(memory.setdefault("calls", itertools.count())) == 0
        else array
    )


def reuses_its_result(array, memory):
    memory.setdefault("buffer", array.copy())[...] = array
    return memory["buffer"]


def drops_graphs(function, memory, *args, **kwargs):
    result = function(*args, **kwargs)
    with contextlib.suppress(AttributeError, IndexError, TypeError):
        return *result[:2], result[2].detach()
    return result


def vmap_backwards(function):
    return lambda rows: np.stack([function(row) for row in rows[::-1]])[::-1]


FAULTS = {
    **{
        call.__name__: wrapping(call)
        for call in (
            caches_results,
            runs_twice_at_first,
            copies_arrays,
            freezes_keywords,
            renames_errors,
            ignores_errstate,
            drops_graphs,
        )
    },
    **{
        change.__name__: wrapping(changes_first_result(change))
        for change in (rounds_the_first_call_otherwise, reuses_its_result)
    },
    "vmap_backwards": PLAIN._replace(vmap=vmap_backwards),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found_and_shrunk(fault, programs):
    failing = next(program for program in programs if failure_of(program, FAULTS[fault]))
    small = shrunk(failing, 60, FAULTS[fault])
    assert isinstance(failure_of(small, FAULTS[fault]), Differs)
    assert failure_of(failing, PLAIN) is None and failure_of(small, PLAIN) is None
    assert len(small.statements()) <= 4 and len(small.calls) <= 5


def test_no_program_depends_on_rounding_or_on_getting_a_tensor_back(programs):
    calls = failures = 0
    for source in map(str, programs[:300]):
        nudged = source.replace("(x + y) * 0.6,", "(x + y) * 0.600000000000001,")
        assert nudged != source
        expected = run(compiled(source), PLAIN)
        compare(expected, run(compiled(nudged), wrapping(returns_arrays)))
        errors = [outcome.error for outcome in expected if outcome.error]
        # These would be slips in a template, after which the rest of the step is never tried.
        assert not [x for x in errors if type(x) in (NameError, TypeError, AttributeError)]
        calls, failures = calls + len(expected), failures + len(errors)
    assert 0.02 < failures / calls < 0.2


def test_everything_is_drawn(programs):
    drawn = {statement.kind for program in programs for statement in program.statements()}
    tables = {
        name: table
        for name, table in vars(statements).items()
        if name.isupper() and isinstance(table, dict) and name not in ("CALLS", "FRAMES")
    }
    assert {f"{name}: {key}" for name, table in tables.items() for key in table} - drawn == set()
    assert {f"{name}: {x}" for name, kind in KINDS.items() for x in kind.changes} - drawn == set()
    variables = [variable for program in programs for variable in program.variables()]
    assert {variable.kind for variable in variables} == set(KINDS)
    assert {variable.holder for variable in variables} == set(HOLDERS)
    assert {call.way for program in programs for call in program.calls} == set(statements.CALLS)
    assert {program.frame for program in programs} == set(statements.FRAMES)
    assert 0.35 < np.mean([program.pure for program in programs]) < 0.45


def test_a_seed_always_gives_the_same_program():
    assert [str(generate(seed)) for seed in range(20)] == [
        str(generate(seed)) for seed in range(20)
    ]
