"""Adds a finished pass's gradients to its Parameters: to all of them, or to none."""

from collections.abc import Sequence

import numpy as np

from parallel_ad.arrays import Array, read_only
from parallel_ad.graph.mode import no_grad
from parallel_ad.graph.node import Leaf, with_leaves_locked
from parallel_ad.threads import sync


def commit(leaves: Sequence[Leaf], gradients: Sequence[Array]) -> None:
    """The leaves are distinct, and each gradient is an array that nothing else refers to."""
    gradients = [
        _through_hooks(leaf, gradient) if leaf.hooks else gradient
        for leaf, gradient in zip(leaves, gradients, strict=True)
    ]

    def add_and_swap() -> None:
        for leaf, gradient in zip(leaves, gradients, strict=True):
            if gradient.shape != leaf.shape:
                raise ValueError(
                    f"A Parameter changed shape from {gradient.shape} to {leaf.shape} between "
                    "forward and backward."
                )
            if leaf.grad is not None:
                # Into the pass's own array: a reader may hold the old one, and we may yet fail.
                np.add(leaf.grad, gradient, out=gradient)
        sync.assign_all((leaf, "grad", new) for leaf, new in zip(leaves, gradients, strict=True))

    with_leaves_locked(leaves, add_and_swap)


def _through_hooks(leaf: Leaf, gradient: Array) -> Array:
    with no_grad():
        for hook in leaf.hooks:
            replacement = hook(read_only(gradient))
            if replacement is not None:
                if np.shape(replacement) != gradient.shape:
                    raise ValueError(
                        f"A gradient hook returned shape {np.shape(replacement)} for a Parameter "
                        f"of shape {gradient.shape}."
                    )
                gradient = np.asarray(replacement)
    # A copy, since a hook may have kept what it saw or returned.
    return gradient.astype(leaf.dtype, casting="same_kind")
