"""`np.pad`, in all its modes. Like NumPy it pads one axis after another."""

from typing import Any

import numpy as np

from parallel_ad.arrays import Array, DType
from parallel_ad.core.dispatch import implements
from parallel_ad.core.tensor import Value, alias
from parallel_ad.ops.indexing import Scatter, along
from parallel_ad.ops.joining import as_value

_STATISTICS = {"maximum": np.max, "minimum": np.min, "mean": np.mean, "median": np.median}
# Each mode's one option, and its default.
_OPTIONS: dict[str, tuple[str | None, Any]] = {
    "constant": ("constant_values", 0),
    "linear_ramp": ("end_values", 0),
    **dict.fromkeys(_STATISTICS, ("stat_length", None)),
    **dict.fromkeys(("reflect", "symmetric"), ("reflect_type", "even")),
    **dict.fromkeys(("edge", "wrap", "empty"), (None, 0)),
}


@implements(np.pad)
def pad(array: Value, pad_width: Any, mode: str = "constant", **options: Any) -> Value:
    if mode not in _OPTIONS:
        raise ValueError(f"pad: on Tensors the mode is one of {list(_OPTIONS)}, not {mode!r}.")
    name, default = _OPTIONS[mode]
    if unknown := options.keys() - {name}:
        raise ValueError(f"pad: mode {mode!r} does not take {sorted(unknown)}.")
    option = options.get(name or "", default)
    widths = _widths(pad_width, array.ndim)
    if mode in ("constant", "empty") and type(option) in (int, float) and option == 0:
        sides = list(zip(widths, array.shape, strict=True))
        inside = tuple(slice(before, before + n) for (before, _), n in sides)
        shape = tuple(before + n + after for (before, after), n in sides)
        return Scatter.apply(array, templates=[inside], shape=shape, dtype=array.dtype)

    for axis, pair in enumerate(widths):
        if any(pair):
            if not array.shape[axis] and mode != "constant":
                raise ValueError(f"pad: only the mode 'constant' can extend the empty axis {axis}.")
            before, after = (_border(array, axis, pair, side, mode, option) for side in (0, 1))
            array = np.concatenate([before, array, after], axis)
    return alias(array)


def _widths(pad_width: Any, ndim: int) -> list[list[int]]:
    if isinstance(pad_width, dict):
        by_axis = [np.zeros(2, int)] * ndim
        for axis, width in pad_width.items():
            by_axis[axis] = np.broadcast_to(width, 2)
        pad_width = by_axis
    widths = np.broadcast_to(np.asarray(pad_width), (ndim, 2))
    if widths.dtype.kind not in "iu":
        raise TypeError("pad: `pad_width` must hold integers.")
    if (widths < 0).any():
        raise ValueError("pad: `pad_width` cannot be negative.")
    return widths.tolist()  # type: ignore[no-any-return]


def _border(array: Value, axis: int, pair: list[int], side: int, mode: Any, option: Any) -> Value:
    """What goes before the array on this axis if `side` is 0, and after it if 1."""
    n, width = array.shape[axis], pair[side]
    shape = (*array.shape[:axis], width, *array.shape[axis + 1 :])
    real = np.finfo(np.result_type(array.dtype, 1.0)).dtype

    def setting() -> Value:
        settings: Value = np.broadcast_to(as_value(option), (array.ndim, 2))
        return settings[axis, side]

    def nearest(count: int) -> Value:
        return array[along(axis, slice(max(n - count, 0), None) if side else slice(count))]

    def on_axis(weights: Array, dtype: DType = real) -> Array:
        return weights.astype(dtype).reshape(width, *[1] * (array.ndim - axis - 1))

    def pattern(row: Array, **options: Any) -> Array:
        padded: Array = np.pad(row, pair, mode, **options)
        return padded[pair[0] + n :] if side else padded[:width]

    if mode == "constant":
        border = setting()
    elif mode == "linear_ramp":
        positions = np.arange(width)[::-1] if side else np.arange(width)
        share = on_axis(positions / max(width, 1))
        border = share * nearest(1) + (1 - share) * setting()
        if array.dtype.kind in "iu":  # It is rounded down, so use NumPy's exact formula.
            end = setting() * 1.0
            border = np.floor(on_axis(positions) * ((nearest(1) - end) / max(width, 1)) + end)
    elif mode in _STATISTICS:
        statistic: Any = _STATISTICS[mode]
        border = statistic(nearest(n if option is None else int(setting())), axis, keepdims=True)
        if array.dtype.kind in "iu":
            border = np.round(border)
    else:
        border = np.take(array, pattern(np.arange(n)), axis)
        if option == "odd" and n > 1:
            # Each element is the mirrored one, with a sign, plus multiples of the two ends.
            exact = array.dtype if array.dtype.kind in "iu" else np.result_type(real, np.float32)
            is_first, is_last = np.arange(n) == 0, np.arange(n) == n - 1
            mirrored, first, last = (
                on_axis(pattern(row.astype(int), reflect_type="odd"), exact)
                for row in (~(is_first | is_last), is_first, is_last)
            )
            ends = first * array[along(axis, slice(1))] + last * array[along(axis, slice(-1, None))]
            border = mirrored * border + ends
    return np.broadcast_to(border.astype(array.dtype), shape)
