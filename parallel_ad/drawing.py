"""Pictures of graphs, as Graphviz source or rendered by its `dot` program."""

import os
import shutil
import subprocess
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from parallel_ad.core.node import Node
from parallel_ad.core.operation import name_of
from parallel_ad.core.tensor import Tensor
from parallel_ad.trees import flatten

#: Past this, `dot` takes many minutes. Source can be written at any size.
MAX_RENDERED_NODES = 5000
_SOURCE_SUFFIXES = (".dot", ".gv")
_PICTURE_SUFFIXES = (".svg", ".png", ".pdf")
_STYLES = {
    "operation": 'shape=box, fillcolor="#f2f2f2"',
    "result": 'shape=box, fillcolor="#ffe9b3"',
    "fault": 'shape=box, fillcolor="#ffc4c4"',
    "weight": 'fillcolor="#cfe3ff"',
    "input": 'fillcolor="#d3f0d3"',
    "other": 'fillcolor="white"',
}
# Graphviz gives a meaning to backslashes and to HTML entities, even between quotes.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def _label(lines: Iterable[str | None]) -> str:
    shown = ("".join(c if c.isprintable() else "\ufffd" for c in line) for line in lines if line)
    return 'label="{}"'.format("\\n".join(line.translate(_ESCAPES) for line in shown))


class DotGraph:
    """Builds Graphviz source. Nodes are numbered, so users' text appears only in labels."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._lines = [
            'graph [fontname="Helvetica", labeljust=l, color=gray]',
            'node [fontname="Helvetica", fontsize=11, style=filled]',
            'edge [fontname="Helvetica", fontsize=10]',
        ]

    def __contains__(self, key: Hashable) -> bool:
        return key in self._numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __str__(self) -> str:
        return "digraph {\n" + "".join(f"  {line}\n" for line in self._lines) + "}\n"

    def node(self, key: Hashable, lines: Iterable[str | None], role: str) -> None:
        if key not in self._numbers:
            self._numbers[key] = number = len(self._numbers)
            self._lines.append(f"n{number} [{_label(lines)}, {_STYLES[role]}]")

    def edge(
        self, tail: Hashable, head: Hashable, label: str = "", backwards: bool = False
    ) -> None:
        style = ", style=dashed, constraint=false" if backwards else ""
        options = f" [{_label([label])}{style}]" if label or style else ""
        self._lines.append(f"n{self._numbers[tail]} -> n{self._numbers[head]}{options}")

    @contextmanager
    def box(self, label: str) -> Iterator[None]:
        self._lines.append(f"subgraph cluster{len(self._lines)} {{ {_label([label])}")
        yield
        self._lines.append("}")


def finish(graph: DotGraph, path: str | os.PathLike[str] | None) -> str:
    """The graph's source, after writing it to `path` in the format that the suffix names."""
    source = str(graph)
    if path is not None:
        suffix = Path(path).suffix.lower()
        if suffix in _SOURCE_SUFFIXES:
            Path(path).write_bytes(source.encode())
        elif suffix in _PICTURE_SUFFIXES:
            Path(path).write_bytes(_render(graph, suffix[1:]))
        else:
            known = ", ".join(_PICTURE_SUFFIXES + _SOURCE_SUFFIXES)
            raise ValueError(f"Cannot draw to {os.fspath(path)}: end the name in one of {known}.")
    return source


def _render(graph: DotGraph, kind: str) -> bytes:
    if len(graph) > MAX_RENDERED_NODES:
        raise ValueError(
            f"The graph has {len(graph):,} nodes, over the limit of {MAX_RENDERED_NODES:,} for a "
            "picture. Draw a smaller part, or write the source to a .dot file."
        )
    if (program := shutil.which("dot")) is None:
        raise FileNotFoundError(
            f"A .{kind} picture needs Graphviz's `dot` program, which is not on the PATH. Install "
            "Graphviz, or write the source to a .dot file."
        )
    done = subprocess.run([program, f"-T{kind}"], input=str(graph).encode(), capture_output=True)
    if done.returncode:
        raise OSError(f"Graphviz's `dot` failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


def draw(
    outputs: object,
    path: str | os.PathLike[str] | None = None,
    names: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] = (),
) -> str:
    """Graphviz source for the graph behind a Tensor, or behind a list or dict of them.

    `path` may end in .dot, or with Graphviz installed in .svg, .png or .pdf. `names` labels
    Tensors: pass `model.named_parameters()` or a dict. Constants are not part of a graph.
    """
    tensors = flatten(outputs)[0]
    if not tensors or not all(isinstance(x, Tensor) and x.requires_grad for x in tensors):
        raise ValueError(
            "draw needs Tensors with a graph: ones that depend on a Parameter, computed outside "
            "no_grad."
        )
    labels = {tensor._node: name for name, tensor in dict(names).items()}
    roots = dict.fromkeys(tensor._node for tensor in tensors)
    graph, waiting, edges = DotGraph(), list(roots), []
    while waiting:
        if (node := waiting.pop()) not in graph:
            role = "result" if node in roots else "operation" if node.edges else "weight"
            graph.node(node, [labels.get(node), *_describe(node)], role)
            inputs = [edge for edge in node.edges if edge is not None]
            edges += [(edge, node) for edge in inputs]
            waiting += inputs
    for tail, head in edges:
        graph.edge(tail, head)
    return finish(graph, path)


def _describe(node: Node) -> list[str]:
    if (operation := node.operation) is not None:
        kind = name_of(operation)
    else:
        kind = f"{node.kind.__name__} (freed)" if hasattr(node, "kind") else ""
    # The node of an operation with several outputs has no shape or dtype of its own.
    return [kind, "" if node.dtype == object else f"{node.shape} {node.dtype}"]
