import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from architecture.support import EXAMPLE, EXAMPLE_WIRING, architecture

import parallel_ad as pad

needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
AWKWARD = ['a" -> "b', "<b>bold</b>", "\\N\\", "&amp;&#65;", "{x|y}", "größe"]


def texts(path):
    return [text.text for text in ElementTree.parse(path).iterfind(".//{*}text")]


def test_a_shared_value_is_one_node():
    w = pad.Parameter(np.ones(3))
    y = np.tanh(w)
    loss = (y * y).sum()
    source = pad.draw(loss, "graph.dot", names={"w": w})
    assert (source.count("label="), source.count("->")) == (4, 4)
    assert r"w\n(3,) float64" in source
    assert Path("graph.dot").read_text() == source
    loss.backward()
    assert "Sum (freed)" in pad.draw(loss)


def test_a_long_chain_has_source_but_no_picture():
    y = pad.Parameter(1.0)
    for _ in range(6000):
        y = -y
    assert pad.draw([y]).count("->") == 6000
    with pytest.raises(ValueError, match="over the limit"):
        pad.draw(y, "graph.svg")


def test_what_cannot_be_drawn(monkeypatch):
    w = pad.Parameter(1.0)
    with pytest.raises(ValueError, match="Tensors with a graph"):
        pad.draw(pad.Tensor(1.0))
    with pytest.raises(ValueError, match=r"\.svg"):
        pad.draw(w, "graph.docx")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(OSError, match="Install Graphviz"):
        pad.draw(w, "graph.svg")
    assert not list(Path().iterdir())


@needs_dot
def test_names_stay_text(command):
    weights = {name: pad.Parameter(1.0) for name in [*AWKWARD, "nul\0"]}
    pad.draw(sum(weights.values()), "tensors.svg", names=weights)
    file = architecture(*(f"y{k} = Tanh x" for k in range(len(AWKWARD))))
    for operation, name in zip(file["timeSteps"][0]["startOperations"], AWKWARD, strict=True):
        operation["id"] = name
    Path("net.json").write_text(json.dumps(file))
    command("draw", "net.json", "-o", "network.svg")
    assert set(texts("tensors.svg")) & set(texts("network.svg")) >= set(AWKWARD)


def test_a_network_shows_loops_shapes_and_recurrence(command):
    source = command("draw", EXAMPLE, "--wiring", EXAMPLE_WIRING)
    assert source == pad.architecture.load(EXAMPLE, EXAMPLE_WIRING).draw()
    for part in ("layers x 1", r"reset\nSigmoid\n16x1", '"step: previous", style=dashed'):
        assert part in source


def test_a_faulty_file_is_drawn_with_its_faults_named(command):
    Path("net.json").write_text(json.dumps(architecture("y = Nothing x")))
    assert "NothingOperation" in command("draw", "net.json", "-o", "net.dot", status=1)
    assert r"y\nNothing" in Path("net.dot").read_text()
