"""Large data that are named only with constant indices are guarded only there."""

import types

import numpy as np
import pytest
from ways import ways

import parallel_ad as pad

SOURCE = """
def make(closed):
    def function(x):
        return x + np.sum({})
    return function
"""
PARTIAL = """data[1]; data[:3]; data[-1]; data[1:9:2]; len(data); closed[1]; box.data[1]
len(box.data); data[1] + len(closed); [data[1] for _ in "a"]; data[1] if x.ndim else data[10**9]"""
ONLY_ARRAYS = "data.shape[0]; data[None, :2]; data[..., 1]"
WHOLE = """sum(data); data[1] + sum(closed); data[1] + sum(box.data); data[1] + sum(boxes[0])
data[1] + sum(getattr(box, "data")); data[1] + sum(vars(box)["data"]); data[1] + total()
data[x.ndim * 5000]; (data if x.ndim else [0, 1]); (sum if x.ndim else len)(data); data[1:][4999]
data[1] + (lambda a: sum(a))(data); "{0.data[5000]}".format(box).count("7") + box.data[1]"""


def cases(text):
    return text.replace("\n", "; ").split("; ")


def compared(kind, code, size, extra=""):
    """The ways of its calls, during which each element that it could read is changed."""
    data = kind(np.ones(size).tolist()) if kind is list else np.ones(size)
    scope = {"np": np, "data": data, "box": types.SimpleNamespace(data=data), "boxes": [data]}
    exec(SOURCE.format(code) + "def total(): return sum(data)\n" + extra, scope)
    compiled = pad.jit(function := scope["make"](data))
    for place in 5000, 1, -1, 2, None:
        for _ in range(4):
            assert compiled(np.ones(1)) == function(np.ones(1))
        if place is not None:
            data[place] += 6
    if kind is list:
        data.append(3.0)
        assert compiled(np.ones(1)) == function(np.ones(1))
    return ways(compiled)


@pytest.mark.parametrize(
    ("kind", "code"),
    [(list, x) for x in cases(PARTIAL)]
    + [(np.array, x) for x in cases(f"{PARTIAL}\n{ONLY_ARRAYS}")],
)
def test_a_constant_part_of_data_beyond_the_limits_is_replayed(kind, code):
    assert compared(kind, code, 300_000 if kind is list else 9_000_000).replayed >= 6


@pytest.mark.parametrize("kind", [list, np.array])
@pytest.mark.parametrize("code", cases(WHOLE))
def test_any_other_use_sees_all_changes(kind, code):
    assert compared(kind, code, 6000).followed


def test_the_ways_round_a_part_are_seen():
    assert compared(np.array, "data[:2].base[5000]", 6000).followed
    renamed = "from numpy.lib.stride_tricks import as_strided as spread"
    assert compared(np.array, "spread(data[:2], (6000,), (8,))", 6000, renamed).followed
    assert compared(list, "len(data)", 6000, "def len(x): return x[5000]").followed


def test_a_write_through_a_part_happens_at_every_call():
    data, rows = np.zeros(10_000), [[] for _ in range(2000)]

    @pad.jit
    def step(x):
        view = data[:2]
        view += 1
        return x

    appending = pad.jit(lambda x: (rows[3].append(1), x)[1])
    for _ in range(6):
        step(np.ones(1)), appending(np.ones(1))
    assert (data[0], len(rows[3])) == (6, 6)
