"""Finds values that a user's `forward` leaves for its rule outside the graph.

They may be on `self`, in a closure or a global, or inside an object given to `save`. That does not
affect a first derivative, but a second would treat them as constants, and so be wrong.
"""

import collections
import functools
import itertools
import types
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from parallel_ad.core.exposure import checksum, owner_of
from parallel_ad.core.mode import changed_mode
from parallel_ad.core.rule_code import reads_of
from parallel_ad.core.tensor import Tensor
from parallel_ad.runtime.signals import raise_if_signalled

if TYPE_CHECKING:
    from parallel_ad.core.operation import Operation

# These keep the search short where a rule can reach a whole model or data set.
_MOST_OBJECTS, _MOST_MEMBERS = 400, 32
# A workspace is about as large as the inputs. Larger arrays would take too long to read.
_WORKSPACE_BYTES, _WORKSPACE_FACTOR = 16 * 1024, 4
_NUDGE = 2.0**-10
_ARRAYS = (np.ndarray, np.generic)
_INERT = (
    *(type(None), int, str, bytes, slice, range, type, np.dtype, np.ufunc, np.random.Generator),
    *(types.ModuleType, types.BuiltinFunctionType, types.EllipsisType),
)
# Operations seen to write shared state. A later call may write the same again, unseen.
_WRITERS: weakref.WeakSet[type] = weakref.WeakSet()


class SideChannels:
    """Made before `forward`, and asked after. `varied` says which inputs may need a gradient."""

    def __init__(
        self, operation: "Operation", inputs: Sequence[object], varied: Sequence[bool]
    ) -> None:
        self._kind: type = type(operation)
        self._settings, self._inputs, self._varied = operation._settings, inputs, varied
        self._attributes = dict(vars(operation))
        self._reads = reads_of(self._kind)  # type: ignore[arg-type]
        # The values stay alive, so that no new one can take an old one's id.
        self._before = {id(x): (x, self._content(x)) for x in self._shared()}
        #: The positions of inputs that the rule can reach, and what else was left on the instance.
        self._held: set[int] = set()
        self._computed: list[object] = []

    def found_after(self, operation: "Operation") -> bool:
        """Whether `forward` left anything that may depend on a varied input."""
        shared = self._shared()
        for x in shared:
            known = self._before.get(id(x))
            if known is None or known[1] != self._content(x):
                _WRITERS.add(self._kind)
        own = self._left_on(operation, self._attributes)
        if not shared and not own:
            return self._kind in _WRITERS
        places = {k for x in (*shared, *own) for k in _places(x, self._inputs)}
        self._held = places & self._all()
        self._computed = [x for x in own if not _places(x, self._inputs)]
        return bool(self._held or self._computed or self._kind in _WRITERS)

    @functools.cached_property
    def sources(self) -> Collection[int]:
        """The positions of the inputs on which it depends, near the values that they had."""
        return self._all() if self._kind in _WRITERS or self._varies() else self._held

    def sources_anywhere(self) -> Collection[int]:
        """`sources` at any values. An array may be constant only locally, as a ReLU's result is."""
        has_array = any(isinstance(x, np.ndarray) and x.ndim for x in self._computed)
        return self._all() if has_array else self.sources

    def _all(self) -> set[int]:
        return {k for k, varied in enumerate(self._varied) if varied}

    def _varies(self) -> bool:
        """Whether the values left behind change with the inputs. A scale or a mask does not."""
        if not self._computed:
            return False
        pairs = zip(self._inputs, self._varied, strict=True)
        inputs = [_nudged(x) if varied else x for x, varied in pairs]
        try:
            fresh = self._kind(**self._settings)
            attributes = dict(vars(fresh))
            with changed_mode(tracer=None, watcher=None), np.errstate(all="ignore"):
                fresh.forward(*inputs)
        except Exception as error:
            raise_if_signalled(error)
            return True
        again = [x for x in self._left_on(fresh, attributes) if not _places(x, inputs)]
        return len(again) != len(self._computed) or not all(map(_same, again, self._computed))

    def _left_on(self, operation: "Operation", before: Mapping[str, object]) -> list[object]:
        """A saved array is left out, since core/saved.py knows where that came from."""
        attributes = vars(operation)
        saved = [x for x in operation._saved if not isinstance(x, _ARRAYS)]
        new = [k for k, x in attributes.items() if x is not before.get(k) and k != "_saved"]
        if new and not self._reads.passes_self:
            read = [attributes.get(name) for name in self._reads.names]
            if all(map(_is_plain, (*read, *saved))):  # Anything else might lead back to `self`.
                new = [name for name in new if name in self._reads.names]
        left = _leaves([*map(attributes.get, new), *saved], self._kind)
        return [x for x in left if id(x) not in self._before]

    def _shared(self) -> list[object]:
        """What the rule can reach that was there before `forward`."""
        spaces = (*self._reads.namespaces, self._attributes)
        found = [space[name] for space in spaces for name in self._reads.names if name in space]
        return _leaves([*self._reads.cells, *found], self._kind)

    def _content(self, x: object) -> bytes | None:
        if not isinstance(x, np.ndarray) or not x.flags.writeable:
            return None
        size = sum(given.nbytes for given in self._inputs if isinstance(given, np.ndarray))
        return checksum(x) if x.nbytes <= _WORKSPACE_BYTES + _WORKSPACE_FACTOR * size else None


def _is_plain(x: object) -> bool:
    return all(map(_is_plain, x)) if type(x) is tuple else isinstance(x, (*_INERT, *_ARRAYS, float))


def _places(x: object, inputs: Sequence[object]) -> list[int]:
    """The positions of the inputs that it is, or is a view of."""
    if not isinstance(x, np.ndarray):
        return [k for k, given in enumerate(inputs) if given is x]
    owners = [owner_of(given) if isinstance(given, np.ndarray) else None for given in inputs]
    return [k for k, owner in enumerate(owners) if owner is owner_of(x)]


def _leaves(roots: Sequence[object], kind: type) -> list[object]:
    """The floating-point values and opaque objects within reach, outside instances of `kind`."""
    if not (roots := [x for x in roots if not isinstance(x, _INERT)]):
        return []
    found: list[object] = []
    seen: set[int] = set()
    queue = collections.deque(roots)
    while queue and len(seen) < _MOST_OBJECTS:
        if isinstance(x := queue.popleft(), (*_INERT, kind)) or id(x) in seen:
            continue
        seen.add(id(x))
        x = x._data if isinstance(x, Tensor) else x
        if isinstance(x, np.ndarray | np.generic):
            found += [x] * (x.dtype.kind in "fc")
        elif (members := _members(x)) is None:
            found.append(x)
        else:
            queue.extend(members)
    return found


def _members(x: object) -> Iterable[object] | None:
    if isinstance(x, dict | collections.deque):
        x = list(x.copy().values() if isinstance(x, dict) else x.copy())  # Threads may share it.
    if isinstance(x, list | tuple):
        return itertools.islice(reversed(x), _MOST_MEMBERS)
    if isinstance(x, types.CellType):
        return [x.cell_contents] if x != types.CellType() else []
    if isinstance(x, types.FunctionType):
        return [x.__closure__, x.__defaults__]
    if isinstance(x, types.MethodType):
        return [x.__self__]
    if isinstance(x, functools.partial):
        return [x.func, x.args, x.keywords]
    return _members(vars(x)) if hasattr(x, "__dict__") else None


def _nudged(x: object) -> object:
    if not isinstance(x, np.ndarray) or x.dtype.kind not in "fc":
        return x
    # The steps differ, since a function may be invariant to a common factor or shift.
    steps = _NUDGE * (2 + np.sin(np.arange(np.size(x)) ** 2.0 + 1)).reshape(np.shape(x))
    if np.iscomplexobj(x):
        steps = steps * (1 + 1j)
    return np.asarray(x + np.where(x == 0, 1, x) * steps, x.dtype)


def _same(a: object, b: object) -> bool:
    numbers = np.ndarray | np.generic | float | complex
    return isinstance(a, numbers) and isinstance(b, numbers) and np.array_equal(a, b)
