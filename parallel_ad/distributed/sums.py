"""The one operation by which ranks share values in the middle of a loss."""

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.mode import current_mode
from parallel_ad.core.operation import Builtin, Gradients
from parallel_ad.core.tensor import Value
from parallel_ad.distributed.exchange import wire_dtype
from parallel_ad.distributed.world import current_world
from parallel_ad.errors import GraphError
from parallel_ad.ir.graph import Grads


class SumOverRanks(Builtin):
    """Inputs: an array, then tokens of the sums that must come first. Outputs: the sum, a token.

    The job's loss is the sum of a share of each rank's, so the rule is the same sum of gradients.
    """

    # Like a user's Operation, `jit` must run it immediately and exactly once on every rank.
    calls_users = True

    def forward(self, own: Array, *_: Array) -> tuple[Array, Array]:
        wire = {"b": np.uint8, "i": np.int64, "u": np.uint64}.get(own.dtype.kind)
        total, world = np.array(own, wire or wire_dtype(own.dtype), order="C"), current_world()
        with world.collective("a sum over the batch", (own.shape, own.dtype.char)):
            world.total(total)
        return self._with_token(total.astype(own.dtype, copy=False))

    def sketch(self, own: Array, *_: Array) -> tuple[Array, Array]:
        """Recording exchanges nothing, since ranks need not record at the same time."""
        return self._with_token(own.copy())

    def _with_token(self, total: Array) -> tuple[Array, Array]:
        self.save(token := np.zeros(()))
        return total, token

    def backward(self, grads: Grads, token: Value) -> Gradients:
        if current_mode().partition is not None:
            # This rank's gradients would be read or committed as if they were the whole batch's.
            raise GraphError(
                "The loss of distributed.data_parallel cannot call backward() on a value of the "
                "batch. Add that value to the loss, or take its gradient with pad.grad."
            )
        grad, later = grads
        later = token if later is None else later
        if grad is None or not self._varied[0]:
            return None, later
        return SumOverRanks.apply(grad, later, token)
