"""Takes the gradients of a traced pass, at each replay, to the Tensors that they belong to."""

from collections.abc import Sequence

from parallel_ad.arrays import Shape, Value
from parallel_ad.engine.backward import Receiver, leaf_gradients
from parallel_ad.graph.node import Leaf
from parallel_ad.graph.sparse_gradient import added, of_lookup, of_parts


def deliver_replayed(
    receive: Receiver,
    absent: dict[Leaf, None],
    lookups: Sequence[tuple[Shape, int | None]],
    *operands: Value,
) -> None:
    """The operands are Tensors, then the gradient of each, then each lookup's int64 indices.

    The last Tensors are the tables of `lookups`, which holds each one's shape and padding row.
    The leaves in `absent` are passed on too, if they have no gradient.
    """
    count = (len(operands) - len(lookups)) // 2
    dense = count - len(lookups)
    tensors, gradients = operands[:dense], operands[count : count + dense]
    found = dict(zip([tensor._node for tensor in tensors], gradients, strict=True))
    if len(found) < dense or not {Leaf}.issuperset(map(type, found)):
        found = leaf_gradients(tensors, gradients, False, "backward")
    for k, (shape, padding) in enumerate(lookups, dense):
        leaf, part = operands[k]._node, (operands[2 * count + k - dense], operands[count + k])
        gradient = of_parts((part if padding is None else of_lookup(*part, padding),), shape)
        found[leaf] = added(found[leaf], gradient) if leaf in found else gradient
    receive(absent | found if absent else found)
