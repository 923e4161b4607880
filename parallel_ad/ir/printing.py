"""A Graph as text for people."""

from collections.abc import Iterable, Iterator

import numpy as np

from parallel_ad.ir.graph import Graph, Literal, Step, Var


def show(graph: Graph, title: str = "graph") -> str:
    return "\n".join(_Printer().lines(graph, title, ""))


class _Printer:
    def __init__(self) -> None:
        self._names: dict[Var, str] = {}
        self._count = 0

    def lines(self, graph: Graph, title: str, indent: str) -> Iterator[str]:
        yield f"{indent}{title}({self._define(graph.inputs)}):"
        for step in graph.steps:
            call = self._call(step)
            yield f"{indent}  {self._define(step.outputs)} = {call}"
            for name, value in step.settings.items():
                if type(value) is Graph:
                    yield from self.lines(value, name, indent + "    ")
        yield f"{indent}  return {', '.join(map(self._name, graph.outputs))}".rstrip()

    def _define(self, variables: Iterable[Var]) -> str:
        texts = []
        for var in variables:
            self._names[var], self._count = f"v{self._count}", self._count + 1
            texts.append(f"{self._names[var]}: {var.dtype}{list(var.shape)}")
        return ", ".join(texts)

    def _name(self, var: Var) -> str:
        return _text(var.value) if isinstance(var, Literal) else self._names[var]

    def _call(self, step: Step) -> str:
        settings = [f"{k}={_text(v)}" for k, v in step.settings.items() if type(v) is not Graph]
        return f"{step.kind.__name__}({', '.join([*map(self._name, step.inputs), *settings])})"


def _text(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, slice):
        bounds = value.start, value.stop, *([] if value.step is None else [value.step])
        return ":".join("" if bound is None else str(bound) for bound in bounds)
    if isinstance(value, np.generic | np.dtype):
        return str(value)
    if value is None or isinstance(value, int | float | complex | str):
        return repr(value)
    if isinstance(value, np.ndarray):
        return f"<{value.dtype}{list(value.shape)}>"
    if value is Ellipsis:
        return "..."
    value = getattr(value, "func", value)
    return str(getattr(value, "__name__", type(value).__name__))
