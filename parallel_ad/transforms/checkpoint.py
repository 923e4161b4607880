"""checkpoint: drop a function's intermediate results, and compute them again in backward.

What runs again is the Graph of the Operations that the function applied, not the Python function.
So the second run has the same weights, random draws and branches, and repeats no side effect.
"""

from collections.abc import Callable, Sequence

from parallel_ad import trees
from parallel_ad.core.mode import changed_mode, current_mode
from parallel_ad.core.tensor import Tensor, Value
from parallel_ad.ir.graph import Grads, Graph, Mask, Var, split
from parallel_ad.ir.nested import PassingThrough
from parallel_ad.ir.transcript import Transcript
from parallel_ad.ops.batching import batch_size
from parallel_ad.stand_ins.pieces import in_parts
from parallel_ad.transforms.batching import as_batches, batched_among, batched_graph
from parallel_ad.transforms.call import Call
from parallel_ad.transforms.forward import with_tangents
from parallel_ad.transforms.pullbacks import pull_back
from parallel_ad.transforms.signatures import P, R, wraps
from parallel_ad.trees import Tree


def checkpoint(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function with the same results and gradients that keeps only its inputs for backward.

    Parameters and other Tensors that `function` closes over count as inputs.
    """

    @wraps(function)
    def checkpointed(*args: P.args, **kwargs: P.kwargs) -> Tree:
        mode = current_mode()
        if not mode.recording:
            return function(*args, **kwargs)
        transcript = Transcript(mode.watcher)
        with changed_mode(watcher=transcript):
            result = function(*args, **kwargs)
        leaves, structure = trees.flatten(result)
        leaves, together = in_parts(leaves)
        places = [
            transcript.made(y) if getattr(y, "requires_grad", False) else None for y in leaves
        ]
        pairs = list(zip(places, leaves, strict=True))
        made = {var: y for var, y in pairs if var and isinstance(y, Tensor)}
        if not made:
            return result
        graph, inputs = transcript.graph_for(list(made))
        with changed_mode(partition=None):  # The Graph already works on the shards.
            outputs = Recompute.apply(*inputs, *(y.detach() for y in made.values()), graph=graph)
        replaced = dict(zip(made, outputs, strict=True))
        leaves = together(y if var is None else replaced[var] for var, y in pairs)
        return trees.unflatten(structure, leaves)

    return checkpointed


class Recompute(PassingThrough):
    """Inputs: those of the Graph, and then its results, which it passes through."""

    cost = None  # type: ignore[assignment]
    _uses_blas = True

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def results(self) -> Sequence[Var]:
        return self.graph.outputs

    def backward(self, grads: Grads, *inputs: Value) -> Grads:
        varied = self._varied[: len(inputs)]
        if current_mode().tracer is None:
            _, found = pull_back(self.graph, inputs, varied, grads)
        else:
            found = Call.pull_back(self.graph, inputs, varied, grads)
        return [*found, *[None] * len(grads)]

    def push(self, tangents: Grads, is_curved: bool, *inputs: Value) -> Grads:
        return with_tangents(self.graph, inputs, tangents[: len(inputs)], is_curved)[1]

    def batch(self, batched: Mask, *values: Value) -> Sequence[Value]:
        size = batch_size(batched, values)
        inputs, results = split(values, len(self.graph.inputs))
        forced = batched_among(results, self.graph.outputs)
        graph, found = batched_graph(self.graph, batched[: len(inputs)], size, forced)
        results = as_batches(results, self.graph.outputs, found, size)
        return Recompute.apply(*inputs, *results, graph=graph)
