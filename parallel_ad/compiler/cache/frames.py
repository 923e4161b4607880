"""pandas objects that a function closes over. Their arrays are hidden, so calls compare them."""

import sys
from typing import Any

import numpy as np

from parallel_ad.compiler.cache.guards import contents_of


def is_frame(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return issubclass(type(value), tuple(getattr(pandas, x, ()) for x in ("Series", "DataFrame")))


def numbers_of(frame: Any) -> list[object]:
    """The shape, the labels of the columns, and what the numeric ones hold."""
    found: list[object] = [frame.shape]
    for label, column in frame.items() if frame.ndim == 2 else [(None, frame)]:
        array = np.asarray(column if column.dtype.kind in "biufcmM" else ())
        found.append((label, array.dtype, contents_of(array)))
    return found
