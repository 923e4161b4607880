import json
import re
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from architecture.support import EXAMPLE, EXAMPLE_WIRING, ROOT, architecture, block
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import parallel_ad as pad
from parallel_ad.architecture import ArchitectureError, check, load

WIRING = {"sizes": {"n": 2, "layers": 2}, "inputs": {"input": ["n", 1]}, "weights": {"W": [3, "n"]}}


def write(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return name


def bound(source):
    return {"bindings": {"b": source}}


@pytest.mark.parametrize(
    ("lines", "wiring", "message"),
    [
        (
            ["h = Tanh inptu"],
            {},
            "'h' at step 0, layer 0: unknown name 'inptu'. The nearest is 'input'",
        ),
        (
            ["h = Tahn input"],
            {},
            "'h' in layers: unknown operation type 'TahnOperation'. The nearest is 'TanhOperation'",
        ),
        (["h = Tanh input", "h = ReLU input"], {}, "'h' in layers.operations: duplicate id"),
        (
            ["g = Tanh h", "h = ReLU input"],
            {},
            "'g' at step 0, layer 0: 'h' is used before it is defined",
        ),
        (["h = MatrixAdd input"], {}, "'h' in layers: MatrixAddOperation takes 2 inputs, not 1"),
        (
            ["h = MatrixAdd input W"],
            {},
            "'h' at step 0, layer 0: shape mismatch: 'input' is 2x1, 'W' is 3x2",
        ),
        (
            ["h = MatrixMultiply W b"],
            bound({"from": "h", "layer": "previous", "otherwise": "input"}),
            "'h' at step 0, layer 1: shape mismatch",
        ),
        (
            ["h = MatrixMultiply W b"],
            bound({"from": "h", "step": "previous", "otherwise": "input"}),
            "'h' at step 1, layer 0: shape mismatch",
        ),
        (["h = Tanh b"], bound({"from": "h", "step": "previous"}), "Give it an `otherwise`"),
        (
            ["h = Tanh b"],
            bound({"from": "h", "layer": "last"}),
            "'h' at step 0, layer 1 is used before",
        ),
        (["h = Tanh b"], bound({"from": "hh"}), "'hh' is none. The nearest is 'h'"),
        (["h = Tanh b"], bound({"from": "h", "layer": 2}), "no layer 2; the last is 1"),
        (["h = Tanh b"], bound({"from": "W", "layer": "last"}), "'W' has no layer index"),
        (["h = Tanh b"], bound("b"), "leads back to itself"),
        (["h = Tanh b"], bound(2.0), "a scalar is not a matrix"),
        (["h = Tanh b"], bound({"stack": ["W", "W"]}), "2x3x2 is not a matrix"),
        (["h = Flatten b"], bound({"stack": ["W", "input"]}), "one shape, not 3x2 and 2x1"),
        (["h = TakeRight input"], {}, "1 is not a multiple of 2"),
        (["h = MatrixBroadcast W b b"], bound(1.5), "must be a constant whole number"),
        (["h = MatrixBroadcast W b b"], bound(10**6), "1000000x1000000 is over the limit"),
        (["h = MatrixMultiply W:d input:d"], {}, "'d' cannot add up 3x2 and 2x2x1"),
    ],
)
def test_a_fault_names_its_place_once(lines, wiring, message):
    path = write("net.json", architecture(layers=block(*lines)))
    with pytest.raises(ArchitectureError, match=rf"^net\.json: operation .*{message}") as raised:
        load(path, WIRING | wiring)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("change", "sizes", "message"),
    [
        ({"version": 2}, {}, "needs a later parallel_ad"),
        ({"wieghts": {}}, {}, "unknown key 'wieghts'. The nearest is 'weights'"),
        ({"weights": {"W": ["m", 1]}}, {}, "weights.W: unknown size 'm'"),
        ({"weights": {"W": ["__import__('os')", 1]}}, {}, "unknown size"),
        ({"weights": {"W": [0, 1]}}, {}, r"weights.W\[0\]: expected a whole number from 1"),
        ({"weights": {"W": {"shape": [1, 1], "init": "glorot"}}}, {}, "expected xavier, he"),
        ({"constants": {"W": 1}}, {}, "'W' is defined twice"),
        ({"constants": {"c": {"values": [[1], [1, 2]]}}}, {}, "differ in length"),
        ({"nestedWeights": {"Q": [1, 1]}}, {}, "has no such loop"),
        ({"sizes": {"n": 2}}, {}, "add 'layers'"),
        ({"sizes": {"n": {"sum": ["n", 1]}, "layers": 1}}, {}, "depends on itself"),
        ({"weights": {"W": [{"byLayer": [1, 2]}, 1]}}, {}, "W: only shapes in layerWeights"),
        ({"sizes": {"layers": {"byLayer": [1, 2]}}}, {}, "only shapes in layerWeights"),
        ({"sizes": {"layers": 1, "steps": {"byLayer": [1, 2]}}}, {}, "steps: only shapes in"),
        ({"layerWeights": {"U": [{"byLayer": [1, 2]}, 1]}}, {"layers": 3}, "2 layers, but 3 run"),
        ({}, {"layer": 1}, "no such size. The nearest is 'layers'"),
        ({}, {"n": 2.5}, "expected a whole number"),
        ({}, {"n": 10**9}, r"need 24,000,000,000 bytes, over the limit"),
        ({}, {"n": 10**30}, "over the limit"),
        ({}, {"layers": 10**9}, "2,000,000,000 operations, over the limit"),
    ],
)
def test_faults_of_wiring(change, sizes, message):
    path = write("wires.json", WIRING | change)
    with pytest.raises(ArchitectureError, match=message):
        load(architecture(layers=block("h = Tanh input")), path, sizes)


def test_the_limit_on_operations_covers_steps_and_stacks():
    wiring = {"inputs": {"x": [1, 1]}, "bindings": {"all": {"from": "x", "step": "all"}}}
    network = load(architecture("y = DeepMatrixElementwiseAdd all"), wiring, max_operations=100)
    for steps in (20, 101):
        with pytest.raises(ArchitectureError, match="over the limit"):
            network(x=np.ones((steps, 1, 1)))
    assert network(x=np.ones((3, 1, 1)))["y"].data[-1] == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b'{"timeSteps": [\n{} {}]}', "not valid JSON at line 2"),
        (b"[1]", "expected an object with a timeSteps list"),
        (b"{}", "'timeSteps' is a required"),
        (b'{"timeSteps": [{}]}', "no operations"),
        (b'{"timeSteps": [{"nestedLayers": [{}]}]}', "unknown key 'nestedLayers'"),
        (b'{"timeSteps": [], "timeSteps": []}', "Duplicate key"),
        (b'{"timeSteps": [], "TimeSteps": []}', "given twice"),
        (b'{"id": NaN}', "NaN"),
        (b'{"id": "\xe9"}', "not UTF-8"),
        (b"[" * 33 + b"]" * 33, "more than 32 deep"),
        (b"[" * 100_000, "more than 32 deep"),
        (b" " * (2**20 + 1), "larger than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_are_no_architecture(content, message):
    with pytest.raises(ArchitectureError, match=rf"net\.json: .*{message}"):
        load(write("net.json", content))


def test_files_as_people_save_them_load_alike():
    def untidy(path, keys):
        text = re.sub(rf'"({keys})":', lambda key: key[0].upper(), path.read_text())
        text = re.sub(r'(["\]}])(\s*\])', r"\1,\2", text).replace("\n", "\r\n")
        return write(path.name, text.encode("utf-8-sig"))

    files = (
        untidy(EXAMPLE, r"\w+"),
        untidy(EXAMPLE_WIRING, "sizes|layerWeights|shape|init|from|otherwise|zeros|normal"),
    )
    results = []
    for paths in (files, (EXAMPLE, EXAMPLE_WIRING)):
        pad.seed(0)
        results.append(load(*paths)(series=np.ones((2, 1, 1)))["forecast"].tolist())
    assert results[0] == results[1]


def test_check_lists_what_wiring_must_supply(command):
    assert check(EXAMPLE).required_names[:4] == ("We", "series", "be", "Wz")
    assert "previousState" in command("check", EXAMPLE)
    text = command("check", EXAMPLE, "--wiring", EXAMPLE_WIRING, "--size", "hidden=5")
    assert "Result state: steps x 1x5x1" in text
    with pytest.raises(ArchitectureError, match="Give wiring that supplies We, series"):
        load(EXAMPLE)


def test_check_names_every_fault_and_notes_what_is_doubtful(command):
    file = architecture("a = Tanh b", "b = Nothing x", "b = ReLU x", "c = ReLU a[t-1] x")
    file["author"] = "someone"
    text = command("check", write("net.json", file), status=1)
    for part in ("before it is", "NothingOp", "duplicate", "not 2", "4 faults", "[t-1]", "author"):
        assert part in text


def test_check_notes_a_softmax_of_a_column():
    [note] = check(architecture("y = Softmax x"), {"inputs": {"x": [3, 1]}}).notes
    assert "'y': Softmax works on each row" in note
    assert not check(architecture("y = Softmax x"), {"inputs": {"x": [1, 3]}}).notes


def test_commands_import_the_users_types(command, monkeypatch):
    monkeypatch.syspath_prepend(".")
    source = "import parallel_ad as pad\npad.architecture.register('Twice')(lambda x: x + x)\n"
    Path("my_own_types.py").write_text(source)
    path = write("net.json", architecture("y = Twice x"))
    command("check", path, status=1)
    command("check", path, "--types", "my_own_types")


def test_the_published_schema_stands_alone():
    schema = json.loads((ROOT / "parallel_ad/architecture/wiring.schema.json").read_text())
    jsonschema.validate(json.loads(EXAMPLE_WIRING.read_text()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"bindings": {"b": {"from": "h", "zeros": [1, 1]}}}, schema)


def places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@settings(max_examples=80, derandomize=True, deadline=None, suppress_health_check=[*HealthCheck])
@given(
    st.booleans(),
    st.randoms(use_true_random=True),
    st.sampled_from([None, 0, 2.0, -1, True, "", "[", "state", "all", [], [None], [[1]], {}]),
)
def test_any_damage_gives_a_fault_or_a_network_that_runs(in_wiring, random, value):
    files = [json.loads(path.read_text()) for path in (EXAMPLE, EXAMPLE_WIRING)]
    holder, key = random.choice(list(places(files[in_wiring])))
    holder[key] = value
    try:
        results = load(*files)(series=np.ones((2, 1, 1)))
    except ArchitectureError as error:
        assert str(error).startswith(("architecture", "wiring"))
    else:
        assert all(len(result) == 2 for result in results.values())
