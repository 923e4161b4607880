"""Adds a finished pass's gradients to its Parameters: to all of them, or to none."""

from collections.abc import Sequence
from contextvars import copy_context
from functools import partial

import numpy as np

from parallel_ad.arrays import read_only
from parallel_ad.core.mode import no_grad
from parallel_ad.core.node import Leaf, with_leaves_locked
from parallel_ad.core.sparse_gradient import Gradient, SparseGradient, added, converted
from parallel_ad.native import extension
from parallel_ad.runtime import sync


def commit(gradients: dict[Leaf, Gradient]) -> None:
    """Takes over the gradients' arrays, to which nothing else may refer."""
    leaves = list(gradients)
    if not with_leaves_locked(leaves, partial(extension.commit, gradients)):
        _commit_any(leaves, list(gradients.values()))


def _commit_any(leaves: Sequence[Leaf], gradients: Sequence[Gradient]) -> None:
    if any(frozen := [leaf.frozen for leaf in leaves]):  # A compiled pass computes theirs too.
        kept = [position for position, skipped in enumerate(frozen) if not skipped]
        leaves, gradients = [leaves[k] for k in kept], [gradients[k] for k in kept]
    gradients = [
        copy_context().run(_through_hooks, leaf, gradient) if leaf.hooks else gradient
        for leaf, gradient in zip(leaves, gradients, strict=True)
    ]

    def add_and_swap() -> None:
        for leaf, gradient in zip(leaves, gradients, strict=True):
            if gradient.shape != leaf.shape or gradient.dtype != leaf.dtype:
                raise ValueError(
                    f"A Parameter changed from {gradient.dtype} of shape {gradient.shape} to "
                    f"{leaf.dtype} of shape {leaf.shape} during backward."
                )
        # Adds into the pass's own arrays: a reader may hold the old ones, and we may yet fail.
        sync.assign_all(
            (leaf, "grad", gradient if leaf.grad is None else added(leaf.grad, gradient))
            for leaf, gradient in zip(leaves, gradients, strict=True)
        )

    with_leaves_locked(leaves, add_and_swap)


def _through_hooks(leaf: Leaf, gradient: Gradient) -> Gradient:
    dtype = gradient.dtype
    with no_grad():
        for hook in leaf.hooks:
            shown = gradient if isinstance(gradient, SparseGradient) else read_only(gradient)
            if (returned := hook(shown)) is None:
                continue
            new = returned if isinstance(returned, SparseGradient) else np.asarray(returned)
            if new.shape != gradient.shape or not np.can_cast(new.dtype, dtype, "same_kind"):
                raise ValueError(
                    f"A gradient hook returned {new.dtype} of shape {new.shape} for a Parameter "
                    f"that is {dtype} of shape {gradient.shape}. Return an array like the "
                    "gradient, or None to keep it."
                )
            gradient = converted(new, dtype)
    # A hook may have kept what it saw or returned.
    return gradient if isinstance(gradient, SparseGradient) else gradient.copy()
