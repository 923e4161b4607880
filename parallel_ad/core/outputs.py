"""An operation with several outputs is a hub node, with one small node for each output."""

from collections.abc import Sequence
from typing import Self

from parallel_ad.arrays import Array
from parallel_ad.core.deferred import Deferred
from parallel_ad.core.node import Node
from parallel_ad.core.tensor import Value


class OutputGradient(Deferred):
    __slots__ = ("grad", "index")
    size = 0

    def __init__(self, index: int, grad: Value) -> None:
        self.index, self.grad = index, grad

    @classmethod
    def total(cls, parts: Sequence[Self], node: Node) -> dict[int, Value]:  # type: ignore[override]
        by_index: dict[int, Value] = {}
        for part in parts:
            earlier = by_index.get(part.index)
            by_index[part.index] = part.grad if earlier is None else earlier + part.grad
        return by_index


class Output:
    """The operation in the node of one output. It passes its gradient on to the hub."""

    _builtin = True
    _saved = _origins = _fingerprints = _outputs = _cells = _varied = ()
    _origin_line, _constant_inputs = "", ()
    _entry = None

    def __init__(self, index: int) -> None:
        self.index = index

    def backward(self, grad: Value) -> OutputGradient:
        return OutputGradient(self.index, grad)


def output_node(hub: Node, index: int, data: Array) -> Node | None:
    if data.dtype.kind not in "fc":
        return None
    return Node(Output(index), (hub,), data.shape, data.dtype, hub.level, 0.0, hub.borrowed)  # type: ignore[arg-type]
