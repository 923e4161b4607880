"""The vertices of the graph. They point from results to inputs, and never back."""

import itertools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar

from parallel_ad.arrays import DType, Shape
from parallel_ad.core.sparse_gradient import Gradient
from parallel_ad.runtime import sync

if TYPE_CHECKING:
    from parallel_ad.core.operation import Operation

T = TypeVar("T")
Hook = Callable[[Any], Gradient | None]
#: Whether a value lies in memory that the user supplied. For a transform's argument and its views
#: it is a cache of checksums instead of True, since a loop may save one matrix at every step.
Borrowed = bool | dict[object, bytes]
#: In its place: the library's own array, which has been assigned to and may well be again.
REWRITTEN: Borrowed = {}


class Node:
    """Where the gradient of one value goes.

    `edges` has one entry for each input of `operation`: its node, or None if it needs no gradient.
    `level` is that of the newest transform whose argument the value depends on, and 0 for none.
    A pass that frees the node sets `operation` to None, and leaves its class in `kind`.
    """

    __slots__ = (
        "borrowed",
        "cost",
        "dtype",
        "edges",
        "kind",
        "level",
        "operation",
        "shape",
        "tangent",
    )
    frozen: bool = False  # Only a Leaf can be.
    kind: type
    #: Set by eager forward mode (transforms/forward_pass.py): its level, and the tangent.
    tangent: tuple[int, Any]

    def __init__(
        self,
        operation: "Operation | None",
        edges: Sequence["Node | None"],
        shape: Shape,
        dtype: DType,
        level: int,
        cost: float = 0.0,
        borrowed: Borrowed | None = None,
    ) -> None:
        self.operation = operation
        self.edges = edges
        self.shape = shape
        self.dtype = dtype
        self.level = level
        self.cost = cost
        self.borrowed: Borrowed = ({} if level else True) if borrowed is None else borrowed


_creation_order = itertools.count()
_lock_of, _rank_of = attrgetter("lock"), attrgetter("rank")


class Leaf(Node):
    """The node of a Tensor that the user made, which collects its `.grad`."""

    __slots__ = (
        *("frozen", "grad", "hooks", "lock", "rank", "store"),
        *("looked_up", "transposed_in_torch"),
    )
    #: The RowStore of a Table (state/tables.py). Other leaves have none.
    store: Any

    def __init__(self, shape: Shape, dtype: DType) -> None:
        super().__init__(None, (), shape, dtype, level=0, borrowed=False)
        self.grad: Gradient | None = None
        #: A frozen leaf stays in graphs, so that traces of `jit` stay valid, but gets no gradient.
        self.frozen = False
        #: Whether this is a matrix of a layer that PyTorch stores as (outputs, inputs).
        self.transposed_in_torch = False
        #: Whether this is an embedding's table, which is not multiplied as (inputs, outputs).
        self.looked_up = False
        self.hooks: tuple[Hook, ...] = ()
        # Guards `grad`, `hooks` and the replacement of the Tensor's data. Taken in order of
        # `rank` across leaves, so two commits cannot deadlock.
        self.lock = sync.make_lock()
        self.rank = next(_creation_order)


def with_leaves_locked(leaves: Sequence[Leaf], work: Callable[[], T]) -> T:
    """Run `work`, which must not call user code, holding the locks of these leaves."""
    return sync.holding(list(map(_lock_of, sorted(leaves, key=_rank_of))), work)
