"""A dict or a list that holds arrays is the caller's own under `jit`, for reads and for writes."""

import copy
import heapq
import json
import pickle
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from ways import replayed, ways

import parallel_ad as pad


def test_threads_lose_no_update_under_a_lock():
    lock, barrier = threading.Lock(), threading.Barrier(4)

    @pad.jit
    def step(state, x):
        barrier.wait(10)  # Every call has begun before any writes.
        with lock:
            state["steps"] += 1
            state["total"] = state["total"] + x
            state["log"].append(x.sum())

    state = {"steps": 0, "total": np.zeros(2), "log": [np.zeros(())]}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: step(state, np.ones(2)), range(40)))
    assert (state["steps"], len(state["log"]), state["total"].tolist()) == (40, 41, [40, 40])
    assert {type(state["total"]), type(state["log"][-1])} == {np.ndarray, np.float64}


def test_a_write_by_either_name_shows_by_the_other():
    state = {"w": np.ones(2), "n": 0}

    @pad.jit
    def step(given):
        given["n"] += 1
        state["w"] = state["w"] * 2
        return state["n"], given["w"] + 1

    for k in range(1, 5):
        assert_equal(step(state), (k, np.full(2, 2.0**k + 1)))


LISTS = """x.append(x[0] * 2); x.extend([x[1], 3]); x.insert(0, -x[1]); x.pop(0); x.reverse()
x.remove(x[0]); x.clear(); x.sort(key=lambda a: -a[0]); x.__iadd__(x[:1]); x.__imul__(2)
x.__setitem__(slice(1), [x[1] + 1]); x.__delitem__(-1); x + x; [0] + x; x * 2; x[::-1]; x.copy()
x.index(x[0]); x[0] in x; x == x; list(reversed(x)); np.stack(x); np.array(x); sum(x); type(x)(x)
copy.deepcopy(x); pickle.loads(pickle.dumps(x)); repr(x); np.ones((2, 2)) @ x; x[0] + x
np.block(x); np.block([x, x]); np.block([[x[1], x[0]], x]); np.sum(a=x); np.concatenate([x, x])
list.append(x, 1); list.reverse(x)"""
DICTS = """x.update(c=x["a"] * 2); x.update([("a", 1)]); x.pop("a"); x.popitem(); x.clear()
x.setdefault("c", x["b"] + 1); x.setdefault("a"); x.__ior__({"c": x["a"]}); x.__delitem__("a")
x | {"c": 1}; {"c": 1} | x; {**x}; dict(x); x.copy(); x.get("a"); x.get("c", 5); "a" in x; x == x
list(reversed(x.items())); list(x.values()); x.keys() & {"a"}; type(x)(x); copy.copy(x); repr(x)
pickle.loads(pickle.dumps(x)); json.dumps(x, default=len); repr(x.values()); repr(x.items())"""


@pytest.mark.parametrize(
    ("kind", "code"),
    [
        (kind, code)
        for kind, text in [(list, LISTS), (dict, DICTS), (OrderedDict, DICTS)]
        for code in text.replace("\n", "; ").split("; ")
    ],
)
def test_each_method_does_what_the_real_one_does(kind, code):
    function = eval(f"lambda x: {code}", {"np": np, "copy": copy, "json": json, "pickle": pickle})
    compiled = pad.jit(function)
    for k in range(4):
        items = np.array([1.0, k]), np.array([2.0, -k])
        given = list(items) if kind is list else kind(zip("ab", items, strict=True))
        twin = copy.deepcopy(given)
        got, expected = compiled(given), function(twin)
        assert type(got) is type(expected)
        assert_equal((got, given, list(given)), (expected, twin, list(twin)))
        held = given if kind is list else given.values()
        assert {type(x) for x in held} <= {np.ndarray, int}


def test_a_container_that_is_kept_goes_on_showing_the_original():
    kept, state = [], {"w": np.ones(2)}
    pad.jit(lambda given: kept.append(given))(state)
    state["w"] = np.zeros(3)
    kept[0]["n"] = 1
    assert kept[0]["w"] is state["w"] and state["n"] == 1


def test_a_function_that_only_reads_is_replayed_with_other_containers():
    def loss(weights):
        layers = weights["layers"]
        total, _ = pad.scan(lambda h, x: (np.tanh(h * layers[0] + x), None), layers[1], layers[2])
        return total.sum()

    compiled = pad.jit(pad.grad(loss))
    replayed(compiled, {"layers": [np.ones(2)] * 2 + [np.ones((3, 2))]})
    for k in range(5):
        weights = {"layers": [np.full(2, 0.1 * k), np.ones(2), np.ones((3, 2))]}
        got, expected = compiled(weights), pad.grad(loss)(weights)
        assert (type(got), type(got["layers"])) == (dict, list)
        assert_allclose(got["layers"][0], expected["layers"][0])
    assert ways(compiled).replayed >= 3


def test_a_body_that_writes_to_it_runs_at_every_step():
    @pad.jit
    def count(state):
        def body(h, x):
            state["n"] += 1
            return h + x, None

        return pad.scan(body, 0.0, state["xs"])[0]

    state = {"n": 0, "xs": np.ones(5)}
    assert [count(state) for _ in range(4)] == [5] * 4 and state["n"] == 20


def test_a_long_history_is_passed_as_it_is():
    history = [np.float32(k) for k in range(101)]
    assert pad.jit(lambda given: given is history)(history)


def first_of(tree):
    return tree[0] if type(tree) is list else tree


class Picker:
    def pick(self, tree):
        return self.inner(tree)

    def inner(self, tree):
        return {list: first_of}[type(tree)](tree)


@pytest.mark.parametrize("function", [first_of, lambda x: first_of(x) * 1, Picker().pick])
def test_a_function_that_asks_for_exact_types_gets_the_container_itself(function):
    compiled = pad.jit(function)
    for k in range(4):
        assert compiled([np.full(2, k)]).tolist() == [k, k]
    assert "uses `type`" in compiled.explain()


def test_a_type_that_is_only_called_or_named_keeps_no_call_from_being_replayed():
    def doubled(tree):
        if not isinstance(tree, list):
            raise TypeError(type(tree).__name__)
        return type(tree)(2 * x for x in tree)

    assert_equal(replayed(pad.jit(doubled), [np.ones(2)]), [np.full(2, 2.0)])


def test_a_list_of_rows_of_blocks_is_joined_as_one():
    compiled = pad.jit(lambda rows: np.block(rows))
    rows = [[np.eye(2), np.ones((2, 1))], [np.zeros((1, 2)), np.ones((1, 1))]]
    assert_equal(replayed(compiled, rows), np.block(rows))


@pytest.mark.parametrize("push", [lambda *args: heapq.heappush(*args), heapq.heappush])
def test_a_heap_is_the_callers_own(push):
    compiled = pad.jit(lambda heap, k: push(heap, (-k, heap[0][1] * 2)))
    heap = [(0, np.ones(2))]
    for k in range(1, 5):
        compiled(heap, k)
    assert len(heap) == 5
    assert_equal(heap[0], (-4, np.full(2, 16.0)))


def test_a_write_that_would_be_lost_raises():
    tools = SimpleNamespace(all=[list.append])
    compiled = pad.jit(lambda given, tools: tools.all[0](given, 1))
    with pytest.raises(pad.TraceError, match="C code wrote to a list"):
        compiled([np.ones(2)], tools)


def test_a_dict_of_arrays_serves_as_the_globals_of_a_formula():
    compiled = pad.jit(lambda names: eval("2 * a", names))
    for kind in dict, OrderedDict:
        assert_equal(compiled(kind(a=np.ones(2))), [2, 2])


class Settings(dict):
    def __getattr__(self, name):
        return dict.__getitem__(self, name)


def test_a_subclass_that_calls_its_base_keeps_no_call_from_being_replayed():
    settings = Settings(rate=2.0)
    assert_equal(replayed(pad.jit(lambda x: x[0] * settings.rate), [np.ones(2)]), [2, 2])
