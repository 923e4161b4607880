"""The Tensors that make up a model's state, read and replaced as one atomic act."""

from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from parallel_ad.arrays import Array, unmasked
from parallel_ad.core.node import Leaf, with_leaves_locked
from parallel_ad.core.tensor import (
    Parameter,
    Tensor,
    not_replayed,
    visible_data,
    with_shared_dtype,
    wrap,
)
from parallel_ad.runtime import sync
from parallel_ad.state.iterations import Assignment, BufferUpdates
from parallel_ad.state.torch_layouts import (
    ForeignState,
    Layout,
    as_array,
    converted,
    is_transposed_in_torch,
    needs_transposing,
)

_NAMES_SHOWN = 8
_Numeric = Tensor | np.ndarray | np.number | int | float


class Buffer(Tensor):
    """State that a Module saves and loads but does not train, such as a running mean."""

    __slots__ = ("_guard", "_updates")

    def __init__(self, data: ArrayLike) -> None:
        not_replayed("makes a Buffer")
        array = data._read("Buffer") if isinstance(data, Tensor) else unmasked(data, "Buffer")
        super().__init__(with_shared_dtype(np.asarray(array)).copy())
        # This Leaf is in no graph. It is only a lock with a place in the Parameters' lock order.
        self._guard = Leaf(self.shape, self.dtype)
        self._updates = BufferUpdates()

    def _updating(self, array: Array) -> list[Assignment]:
        """The assignments by which `forward` replaces the data. Make them under `_guard`."""
        updates = self._updates.extended(self._data, array)
        return [(self, "_data", array), (self, "_updates", updates)]

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer, (self._read("Pickling"),)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Buffer":
        return Buffer(self)


State = Parameter | Buffer


class SkippedKeys(NamedTuple):
    """The names that only the model has, and those that only the loaded state has."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def as_buffer(value: object) -> object:
    """Numbers as a new Buffer, with their memory and their graph. Anything else as it is."""
    if isinstance(value, State) or not isinstance(value, _Numeric):
        return value
    tensor = value if isinstance(value, Tensor) else wrap(np.asarray(value), None)
    if tensor.dtype.kind not in "biufc":
        return value
    not_replayed("makes a Buffer")
    buffer = object.__new__(Buffer)
    buffer._data, buffer._node, buffer._slot = tensor._data, tensor._node, None
    buffer._guard, buffer._updates = Leaf(tensor.shape, tensor.dtype), BufferUpdates()
    return buffer


def guards_of(tensors: Iterable[State]) -> list[Leaf]:
    """What to pass to `with_leaves_locked`, to keep these Tensors from changing."""
    return [tensor._guard if isinstance(tensor, Buffer) else tensor._node for tensor in tensors]


def read_state(tensors: Sequence[State]) -> list[Array]:
    """The arrays of one instant, not copied."""
    return with_leaves_locked(guards_of(tensors), lambda: list(map(visible_data, tensors)))


def swap_state(replacements: Sequence[tuple[State, Array]]) -> None:
    """Give each Tensor its new array, which has the old one's shape and dtype."""
    assignments = [(tensor, "_data", array) for tensor, array in replacements]
    guards = guards_of(tensor for tensor, _ in replacements)
    with_leaves_locked(guards, lambda: sync.assign_all(assignments))


def checked_state(
    tensors: Mapping[str, State],
    state: Mapping[str, Any],
    strict: bool = True,
    layout: Layout | None = None,
    optional: Container[int] = (),
) -> tuple[list[tuple[State, Array]], SkippedKeys]:
    """Each Tensor with a private copy of its new value, or an error that lists what is wrong.

    `optional` holds the ids of Tensors that the state may leave out.
    """
    aliases = state.aliases.items() if isinstance(state, ForeignState) else ()
    values = {name: state[kept] for name, kept in aliases if name in tensors and kept in state}
    values.update(state)
    problems = []
    # A tied Tensor needs only one of its names, which is all that most files hold.
    given = {id(x) for name, x in tensors.items() if name in values or id(x) in optional}
    missing = [name for name, tensor in tensors.items() if id(tensor) not in given]
    unexpected = [name for name in values if name not in tensors]
    # An empty state is an error too: the user may have filtered it by names that all differ.
    has_weights = any(isinstance(tensor, Parameter) for tensor in tensors.values())
    if (values or has_weights) and values.keys().isdisjoint(tensors):
        strict = True
        problems.append(f"no name matches{_prefix_hint(missing, unexpected)}")
    if strict and missing:
        problems.append(f"missing {_some(missing)}")
    if strict and unexpected:
        problems.append(f"unexpected {_some(unexpected)}")
    accepted: dict[int, tuple[str, Array]] = {}
    for name, tensor in tensors.items():
        if name not in values:
            continue
        transposed = needs_transposing(repr(name), values[name], state, tensor, layout)
        array = as_array(values[name])
        if array.shape != (shape := tensor.shape[::-1] if transposed else tensor.shape):
            hint = _layout_hint(tensor, transposed) if array.shape[::-1] == shape else ""
            problems.append(f"{name!r} has shape {array.shape}, not {shape}{hint}")
            continue
        try:
            array = converted(array.T if transposed else array, tensor.dtype)
        except ValueError as error:
            problems.append(f"{name!r} {error}")
            continue
        first, tied = accepted.setdefault(id(tensor), (name, array))
        if first != name and not np.array_equal(tied, array, equal_nan=True):
            problems.append(f"{first!r} and {name!r} differ, but are one tied Tensor here")
    if problems:
        listed = _some(problems, "; ", quoted=False)
        raise ValueError(f"The state does not fit this model, so nothing was loaded: {listed}.")
    replacements = [(tensors[name], array) for name, array in accepted.values()]
    return replacements, SkippedKeys(missing, unexpected)


def _prefix_hint(missing: Sequence[str], unexpected: Sequence[str]) -> str:
    for ours, theirs in product(missing[:_NAMES_SHOWN], map(str, unexpected)):
        if theirs.endswith(f".{ours}"):
            return f" (remove {theirs.removesuffix(ours)!r} from the start of the state's names)"
        if ours.endswith(f".{theirs}"):
            return f" (load it into the part {ours.removesuffix(f'.{theirs}')!r} of this model)"
    return ""


def _layout_hint(tensor: State, from_torch: bool) -> str:
    if not is_transposed_in_torch(tensor):
        return " (a layout transposes only the matrices of the library's layers)"
    if from_torch:
        return ' (it is (inputs, outputs) already: pass layout="native")'
    return """ (matrices are (inputs, outputs), PyTorch's transposed: pass layout="torch")"""


def _some(items: Sequence[str], separator: str = ", ", quoted: bool = True) -> str:
    shown = separator.join(map(repr if quoted else str, items[:_NAMES_SHOWN]))
    hidden = len(items) - _NAMES_SHOWN
    return f"{shown} and {hidden} more" if hidden > 0 else shown
