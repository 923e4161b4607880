"""Each rewrite of Graphs does its work, and changes no result."""

import numpy as np
import pytest
from fuzz.verifying import InvalidGraph, verify
from transforms.plain import Wave, assert_same

import parallel_ad as pad
from parallel_ad.compiler import passes as graph_passes
from parallel_ad.ir.bodies import record
from parallel_ad.ir.graph import Graph, Step, Var
from parallel_ad.ir.printing import show
from parallel_ad.ir.replay import replay
from parallel_ad.transforms import residuals

rng = np.random.default_rng(0)
W, XS, H = rng.standard_normal((16, 16)) / 4, rng.standard_normal((5, 2, 16)), np.ones((2, 16))


def optimised(function, *arguments):
    """The Graph, once it is known to give what eager mode does, replayed and compiled."""
    recorded, captured, *_ = record(function, arguments, "test")
    verify(graph := graph_passes.optimized(recorded))
    expected = function(*arguments)
    assert_same(pad.jit(function)(*arguments), expected)
    found = replay(graph, [*captured, *arguments])
    assert_same(found, pad.trees.flatten(expected)[0])
    return graph


def names(graph):
    return [step.kind.__name__ for step in graph.steps]


def bodies(graph):
    return [names(inner) for step in graph.steps for inner in step.graphs()]


def products_in(body):
    return sum("Mat" in name or name == "Linear" for name in body)


def recurrence(w, xs, h):
    return pad.scan(lambda h, x: (np.tanh(h @ w + x), None), h, xs)[0].sum()


def test_common_and_dead_work_goes():
    graph = optimised(lambda x: [np.log(x * x), np.exp(x) + np.exp(x)][1], H)
    assert names(graph) == ["Exp", "Add"]


def test_work_that_only_looks_alike_stays():
    graph = optimised(lambda x: [1 / (1 + np.copysign(x, 0.0)), np.copysign(x, -0.0), x * 1], H)
    assert names(graph).count("CopySign") == 2


def halving(x, limit=0.01, factor=0.5):
    return pad.while_loop(lambda y: y.sum() > limit, lambda y: np.sin(y) * factor, x)


def test_loops_that_are_written_alike_run_once():
    assert names(optimised(lambda x: halving(x) + halving(x), H)).count("While") == 1


@pytest.mark.parametrize(
    "other",
    [
        lambda x: halving(x, factor=0.25),
        lambda x: pad.while_loop(lambda y: y.sum() > 0.01, lambda y: np.tanh(y) * 0.5, x),
        lambda x: pad.while_loop(lambda y: y.sum() > 0.01, lambda y: np.sin(y) * 0.5, x, 99),
    ],
)
def test_loops_that_differ_in_a_number_an_operation_or_a_setting_both_run(other):
    assert names(optimised(lambda x: halving(x) + other(x), H)).count("While") == 2


def test_loops_with_a_users_operation_both_run():
    def waves(x):
        return pad.fori_loop(0, 3, lambda _, y: Wave.apply(y, y), x)

    assert names(optimised(lambda x: waves(x) + waves(x), H)).count("Scan") == 2


def test_a_scan_around_a_while_loop_runs_forward_once_for_its_value_and_gradient():
    def loss(xs, h):
        return pad.scan(lambda h, x: (halving(h + abs(x)), None), h, xs)[0].sum()

    graph = optimised(pad.value_and_grad(loss), XS, H)
    assert [x.settings["reverse"] for x in graph.steps if x.graphs()] == [False, True]


def test_unused_carries_outputs_and_inputs_leave_loops_and_branches():
    def function(xs, h):
        def step(carry, x):
            return (np.sin(carry[1]), np.cos(carry[0]), np.tanh(carry[2] * x)), np.tanh(x)

        (h, _, _), _ = pad.scan(step, (h, h, h), xs)
        return pad.cond(h[0, 0] > 0, lambda: (np.sin(h), np.exp(xs)), lambda: (-h, xs))[0]

    graph = optimised(function, XS, H)
    assert bodies(graph) == [["Sin", "Cos"], ["Sin"], ["Negative"]]
    assert graph.inputs[0] not in graph.read()


def test_markers_for_gradients_go():
    def function(x):
        return pad.grad(lambda x: (pad.checkpoint(np.sin)(x) * x.detach()).sum())(x)

    assert {"Detach", "Recompute"}.isdisjoint(names(optimised(function, H)))


def test_a_scan_and_the_one_that_saves_for_its_gradient_become_one():
    graph = optimised(pad.value_and_grad(recurrence), W, XS, H)
    assert [body.count("Tanh") for body in bodies(graph)] == [1, 0]


def test_scans_that_only_start_alike_keep_their_own_carries():
    def function(xs, h):
        first = pad.scan(lambda s, x: ((s[0] + x, s[1] * s[0]), None), (h, h), xs)[0]
        second = pad.scan(lambda s, x: ((s[0] + x, s[1] - s[0]), s[1]), (h, h), xs)
        backwards = pad.scan(lambda s, x: (s + x, s), h, xs, reverse=True)
        dependent = pad.scan(lambda s, x: ((s[0] + x, s[1] + x), None), (h, first[1]), xs)[0]
        return first, second, backwards, dependent

    assert names(optimised(function, XS, H)).count("Scan") == 3


def test_invariant_work_leaves_every_loop_around_it():
    def function(w, h):
        def inner(i, h):
            return pad.while_loop(lambda h: h.sum() < 99 + i, lambda h: h + np.exp(w[:2]), h)

        return pad.fori_loop(0, 3, inner, h)

    graph = optimised(function, W, H)
    assert "Exp" in names(graph)
    assert [step.kind.__name__ for step in graph.all_steps()].count("Exp") == 1


def test_invariant_work_leaves_the_loop_of_a_gradient():
    def function(w, xs, h):
        return pad.scan(lambda h, x: (np.sin(h @ w + x), None), h, xs)[0].sum()

    graph = optimised(pad.grad(function, 2), W, XS, H)
    (_, backward) = (step.settings["body"] for step in graph.steps if step.graphs())
    assert all(step.outputs[0].shape != W.shape for step in backward.steps)


def test_what_may_raise_or_is_a_users_stays_in_its_loop():
    def function(w, h):
        h = pad.while_loop(lambda h: h.sum() < 0, lambda h: h @ np.linalg.inv(0 * w), h)
        return pad.fori_loop(0, 2, lambda i, h: h + Wave.apply(w, w)[0], h)

    assert "UserForward" in bodies(optimised(function, W, H))[1]


def test_products_of_the_inputs_come_before_the_loop():
    def function(w, xs, h):
        return pad.scan(lambda h, x: (np.tanh(h @ w + np.sin(x) @ w.T), None), h, xs)[0]

    assert list(map(products_in, bodies(optimised(function, W, XS, H)))) == [1]


def test_products_for_the_outputs_come_after_the_loop():
    def function(w, xs, h):
        def step(h, x):
            y = np.sin(h @ w.T)
            return np.tanh(h @ w + x), (y, y, y * x, h)

        return pad.scan(step, h, xs, reverse=True)

    assert list(map(products_in, bodies(optimised(function, W, XS, H)))) == [1]


@pytest.mark.parametrize("weight", [lambda w: w, np.transpose, lambda w: np.triu(np.sin(w))])
def test_the_gradient_of_a_shared_weight_is_one_product(weight):
    def function(w, xs, h):
        return pad.scan(lambda h, x: (np.tanh(h @ weight(w) + x), None), h, xs)[0].sum()

    graph = optimised(pad.grad(function), W, XS, H)
    assert list(map(products_in, bodies(graph))) == [1, 1]
    assert products_in(names(graph)) == 1


def test_a_sum_that_steps_read_stays_in_the_loop():
    def function(w, xs):
        return pad.scan(lambda w, x: (w + x.T @ x, w[0]), w, xs)

    assert list(map(products_in, bodies(optimised(function, W, XS)))) == [1]


def saved_bytes(graph):
    (first, _) = [step for step in graph.steps if step.graphs()]
    return sum(var.nbytes for var in first.outputs[first.settings["carries"] :])


def test_a_long_scan_keeps_only_its_carries_if_asked_or_if_it_must(monkeypatch):
    def gradient(wrapped):
        step = wrapped(lambda h, x: (np.tanh(np.exp(np.sin(np.tanh(h * x)))), None))
        return pad.grad(lambda xs, h: pad.scan(step, h, xs)[0].sum())

    assert saved_bytes(optimised(gradient(lambda f: f), XS, H)) == 3 * XS.nbytes
    assert saved_bytes(optimised(gradient(pad.checkpoint), XS, H)) == XS.nbytes
    monkeypatch.setattr(residuals, "_MOST_SAVED_BYTES", XS.nbytes)
    assert saved_bytes(optimised(gradient(lambda f: f), XS, H)) == XS.nbytes


def test_a_graph_as_text():
    graph = record(lambda x: pad.cond(x[0] > 0, np.sin, lambda x: x, x), [H[0]], "test").graph
    assert show(graph_passes.optimized(graph)).splitlines() == [
        "graph(v0: float64[16]):",
        "  v1: float64[] = Index(v0, template=[0])",
        "  v2: bool[] = greater(v1, 0)",
        "  v3: float64[16] = Cond(v2, v0)",
        "    if_true(v4: float64[16]):",
        "      v5: float64[16] = Sin(v4)",
        "      return v5",
        "    if_false(v6: float64[16]):",
        "      return v6",
        "  return v3",
    ]


def test_verify_finds_each_kind_of_fault():
    graph = record(lambda x: pad.scan(lambda s, z: (s * z, None), x, x), [H[0]], "test").graph
    (step,), stranger = graph.steps, Var((3,), H.dtype)
    for faulty, message in [
        (Graph([], [step], step.outputs), "reads a value that nothing has defined"),
        (Graph(graph.inputs, [], step.outputs), "An output reads"),
        (Graph(graph.inputs, [step, step], []), "defined already"),
        (Graph(graph.inputs, [Step(*step[:3], (stranger,))], []), "do not fit its Graph"),
        (Graph(graph.inputs, [step.with_graphs(lambda g: g.giving([stranger]))], []), "An output"),
    ]:
        with pytest.raises(InvalidGraph, match=message):
            verify(faulty)


def test_products_that_leave_a_loop_one_behind_the_other():
    def loss(weights, xs):
        def step(h, x):
            return np.tanh(x @ weights[0] @ weights[1] + h @ weights[2]), None

        return pad.scan(step, H, xs)[0].sum()

    def gradients(a, b, c, xs):
        return pad.grad(loss, (0, 1))([a, b, c], xs)

    assert max(map(products_in, bodies(optimised(gradients, W, W.T.copy(), -W, XS)))) == 1
