"""Tensor and Parameter: an array, and the node that its gradient goes to."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ParamSpec, TypeAlias, TypeVar, cast, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from parallel_ad.arrays import Array, DType, Shape, unmasked
from parallel_ad.core.conversions import counterpart
from parallel_ad.core.data_writes import DataWriter
from parallel_ad.core.dispatch import IMPLEMENTATIONS
from parallel_ad.core.exposure import expose
from parallel_ad.core.introspection import is_sparse_product
from parallel_ad.core.mode import current_mode
from parallel_ad.core.node import Hook, Leaf, Node
from parallel_ad.core.numpy_methods import NumPyMethods
from parallel_ad.core.sparse_gradient import converted
from parallel_ad.core.statements import StatementPart, callers_part
from parallel_ad.errors import GraphError, TraceError

if TYPE_CHECKING:
    from parallel_ad.core.sparse_gradient import AnyGradient

T = TypeVar("T")
#: By id, the live Tensors that were made with `requires_grad`, each with the weak reference that
#: removes its entry. While there is none, only a transform can start a graph.
LEAVES: dict[int, object] = {}


class Tensor(NumPyMethods):
    """An array whose NumPy calls are recorded, so that `backward` can differentiate them."""

    # `_slot` is None, except in a recording: then it stands for the value in the program.
    # `_link` is unset, except in a view or a Tensor that refuses assignment (core/views.py).
    __slots__ = ("_data", "_link", "_node", "_slot")
    _data: Array
    _link: Any
    _node: Node | None
    _slot: Any
    _in_pieces = False  # See stand_ins/pieces.py.
    _is_plain = False  # See stand_ins/traced_arrays.py.
    _is_number = False  # See ir/numbers.py.
    _is_pending = False  # See core/pending.py.

    def __init__(self, data: ArrayLike, requires_grad: bool = False) -> None:
        self._slot = None
        tracer = current_mode().tracer
        if tracer is not None and not requires_grad and type(self) is Tensor:
            value = data if isinstance(data, Tensor) else tracer.adopt(_numeric(data, "Tensor"))
            if (same := resolved(value))._node is not None and current_mode().recording:
                raise _drops_graph("Tensor(tensor)")
            self._node = None
            tracer.share(self, value if value._is_pending else same)
            return
        if tracer is not None and tracer.is_real:
            tracer.not_replayed("makes a Tensor with `requires_grad`")
        if isinstance(data, Tensor) and data._slot is not None and not data._is_pending:
            self._data, self._slot = data._data, data.detach()._slot
        else:
            self._data = _numeric(data, type(self).__name__, requires_grad)
            if requires_grad and not isinstance(self, Parameter):
                expose(self._data, may_be_saved=False)
        self._node = Leaf(self.shape, self.dtype) if requires_grad else None
        if requires_grad:
            LEAVES[id(self)] = weakref.ref(self, partial(LEAVES.pop, id(self)))

    # Layers ask for these many times a call, and `attrgetter` runs no Python.
    shape: Shape = property(attrgetter("_data.shape"))  # type: ignore[assignment]
    dtype: DType = property(attrgetter("_data.dtype"))  # type: ignore[assignment]
    ndim: int = property(attrgetter("_data.ndim"))  # type: ignore[assignment]

    @property
    def size(self) -> int:
        return self._data.size

    @property
    def requires_grad(self) -> bool:
        """Set it to False to freeze a Parameter: passes that commit later leave `.grad` alone."""
        if type(node := self._node) is Leaf and (tracer := current_mode().tracer) is not None:
            tracer.note_leaf(node)
        return node is not None and not node.frozen

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if not isinstance(leaf := self._node, Leaf):
            if wanted != self.requires_grad:
                raise GraphError(
                    "Only a Parameter, or a Tensor made with requires_grad, can change it. Use "
                    "`Tensor(data, requires_grad=True)` or `.detach()` to make another Tensor."
                )
        else:
            not_replayed("sets `requires_grad`")
            leaf.frozen = not wanted

    @property
    def data(self) -> Array:
        """The array itself, outside the graph. Assigning leaves graphs in flight as they were."""
        array, guard = self._read("`.data`"), guard_of(self)
        if guard is not None and callers_part() is StatementPart.WRITTEN_DATA:
            return cast(Array, DataWriter(self, guard))
        return self._lend(array)

    @data.setter
    def data(self, value: ArrayLike | DataWriter) -> None:
        if not isinstance(value, DataWriter):  # `p.data -= v` has already written.
            self._replace_data(value, is_users=True)

    def _replace_data(self, value: ArrayLike, is_users: bool = False) -> None:
        not_replayed("assigns to `.data`")
        leaf = self._node
        array = _numeric(value, "Tensor.data", leaf is not None)
        if is_users:
            expose(array, may_be_saved=False)
        if leaf is None:
            self._data = array
        elif isinstance(leaf, Leaf):
            with leaf.lock:
                if (array.shape, array.dtype) != (leaf.shape, leaf.dtype):
                    grad = leaf.grad if array.shape == leaf.shape else None
                    if grad is not None:
                        fits = np.can_cast(grad.dtype, array.dtype, "same_kind")
                        grad = converted(grad, array.dtype) if fits else None
                    leaf.shape, leaf.dtype, leaf.grad = array.shape, array.dtype, grad
                self._data = array
        else:
            raise GraphError("Cannot assign `.data` of an operation's result; `detach()` it first.")

    @property
    def grad(self) -> AnyGradient | Any:  # `Any` spares users a test for None at every use.
        """The sum of the gradients of all passes since the last step, or None.

        It is an ndarray, or a `SparseGradient` if only sparse lookups have added to it.
        """
        not_replayed("reads `.grad`")
        if not isinstance(leaf := self._node, Leaf):
            return None
        with leaf.lock:
            return leaf.grad

    @grad.setter
    def grad(self, value: ArrayLike | None) -> None:
        if not isinstance(leaf := self._node, Leaf):
            raise GraphError("Only a Parameter, or a Tensor made with requires_grad, has `.grad`.")
        if (tracer := current_mode().tracer) is not None:
            tracer.effect(partial(_assign_gradient, self), [value])
            return
        grad = None if value is None else converted(unmasked(value, "`.grad`"), leaf.dtype)
        if grad is not None and grad.shape != leaf.shape:
            raise ValueError(f"`.grad` must have shape {leaf.shape}, not {grad.shape}.")
        with leaf.lock:
            leaf.grad = grad

    def backward(self, grad: ArrayLike | None = None, retain_graph: bool = False) -> None:
        """Add this Tensor's gradient, seeded with `grad` or ones, to its Parameters' `.grad`."""
        IMPLEMENTATIONS["backward"]([self], [grad], retain_graph)

    def register_hook(self, hook: Hook) -> Callable[[], None]:
        """Call `hook(gradient)` once a pass, and return a function that removes the hook.

        It runs on the thread that called `backward`, before the pass commits and with no lock
        held. An array that it returns replaces the gradient.
        """
        if not isinstance(leaf := self._node, Leaf):
            raise GraphError(
                "Hooks go on Parameters, and on Tensors made with requires_grad. To see the "
                "gradient of an intermediate result, pass it through a pad.Operation."
            )
        not_replayed("adds a gradient hook")
        registered = partial(hook)  # A new object, so that one function can be added twice.

        def remove() -> None:
            not_replayed("removes a gradient hook")
            with leaf.lock:
                leaf.hooks = tuple(other for other in leaf.hooks if other is not registered)

        with leaf.lock:
            leaf.hooks += (registered,)
        return remove

    def detach(self) -> Tensor:
        """The same values, with no graph."""
        tensor, tracer = resolved(self), current_mode().tracer
        return tensor._with_node(None) if tracer is None else tracer.detach(tensor)

    def _outline(self) -> Array:
        """An array of this shape and dtype, with arbitrary values."""
        return self._data

    def _memory(self) -> Array:
        """An array with the same order of axes in memory, and arbitrary lengths and values."""
        return self._data

    def _shares_memory_with(self, operand: Tensor) -> bool:
        """Whether this result of an operation is a view of its `operand`."""
        return np.may_share_memory(self._memory(), operand._memory())

    def _with_node(self, node: Node | None) -> Tensor:
        """The same value, at this place in the graph."""
        return wrap(self._data, node, self._slot)

    def _lend(self, array: Array) -> Array:
        """Hand this Tensor's `array` to the user, who may keep it and write to it."""
        return expose(array)

    def item(self, *index: int) -> Any:
        return self._read("`.item()`").item(*index)

    def tolist(self) -> Any:
        return self._read("`.tolist()`").tolist()

    def _read(self, how: str) -> Array:
        mode = current_mode()
        if mode.tracer is None and self._slot is not None:
            raise escaped_trace()
        array = self._data if mode.tracer is None else mode.tracer.value_of(self, how)
        return visible_data(self) if mode.pinned and id(self) in mode.pinned else array

    def _convert(self, how: str) -> Array:
        """Like `_read`, for conversions that other code may trigger without the user knowing."""
        try:
            array = self._read(how)
            if has_graph(self):
                raise _drops_graph(how)
        except (TypeError, TraceError) as error:
            error.args = (counterpart() + error.args[0],)
            raise
        return array

    @property
    def _mask(self) -> Any:
        """`np.ma` takes any operand's `_data` for its values, and then asks for this."""
        self._convert("Computing with a masked array")
        return np.ma.nomask

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if is_sparse_product():
            return np.empty((), object)  # SciPy then leaves the product to `__rmatmul__`.
        array = self._convert("Conversion to an ndarray")
        converted = np.array(array, dtype=dtype, copy=copy)
        return self._lend(array) if converted is array else converted

    def __dlpack__(self, **given: Any) -> Any:
        # NumPy 2.0 knows only `stream`.
        options = {name: value for name, value in given.items() if value is not None}
        return self._lend(self._convert("Export through DLPack")).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._data.__dlpack_device__()

    def __float__(self) -> float:
        return float(self._convert("float()"))

    def __complex__(self) -> complex:
        return complex(self._convert("complex()"))

    def __int__(self) -> int:
        return int(self._read("int()"))

    def __index__(self) -> int:
        return self._read("Using a Tensor as a Python index").__index__()

    def __bool__(self) -> bool:
        return bool(self._read("Branching on a Tensor"))

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self._read("round()").item()) if ndigits is None else self.round(ndigits)

    def __copy__(self) -> Tensor:
        """A leaf becomes a new leaf with its own `.grad`; a result stays in the graph."""
        if not isinstance(self._node, Leaf):
            return self.copy()
        restore, arguments, attributes = self.__reduce__()
        twin: Tensor = restore(*(x.copy() if type(x) is np.ndarray else x for x in arguments))
        getattr(twin, "__dict__", {}).update(attributes or {})
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = memo[id(self)] = self.__copy__()
        if attributes := getattr(self, "__dict__", None):
            twin.__dict__.update(copy.deepcopy(attributes, memo))
        return twin

    def __reduce__(self) -> tuple[Any, tuple[Any, ...], Any]:
        leaf = isinstance(self._node, Leaf)
        data = self._read("Pickling or copying") if leaf else self._convert("Pickling")
        arguments = type(self), data, leaf, self.grad, leaf and not self.requires_grad
        # The Tensor is whole before its attributes load, since they may lead back to it.
        return Tensor._restore, arguments, getattr(self, "__dict__", None)

    # Pickles call these two, so their names and arguments must stay. Unlike a function, a class
    # method is stored under the public path of its class.
    @classmethod
    def _restore(
        cls, kind: type[Tensor], data: Array, leaf: bool, grad: Any, frozen: bool = False
    ) -> Tensor:
        tensor = object.__new__(kind)
        Tensor.__init__(tensor, with_shared_dtype(data), requires_grad=leaf)
        if grad is not None:
            tensor.grad = with_shared_dtype(grad) if type(grad) is np.ndarray else grad
        if frozen:
            tensor.requires_grad = False
        return tensor

    @classmethod
    def _restore_view(cls, base: Tensor, kind: str, argument: object, has_graph: bool) -> Any:
        return IMPLEMENTATIONS["restore view"](base, kind, argument, has_graph)

    def __format__(self, specification: str) -> str:
        return format(self._read("Formatting"), specification) if specification else repr(self)

    def __repr__(self) -> str:
        name = type(self).__name__
        if self._slot is not None and current_mode().tracer is not None:
            return repr(wrap(self._read("Printing a Tensor"), self._node))
        if self._slot is not None:
            return f"{name}(traced, shape={self.shape}, dtype={self.dtype})"
        if (tracer := current_mode().tracer) is not None and tracer.is_real:
            tracer.not_replayed("prints a Tensor")
        text = np.array2string(self._data, separator=", ", prefix=f"{name}(")
        dtype = "" if self.dtype == np.float64 else f", dtype={self.dtype}"
        flag = ", requires_grad=True" if self.requires_grad and name == "Tensor" else ""
        return f"{name}({text}{dtype}{flag})"


#: What rules and layers compute with: an ndarray, or a Tensor when the work is itself recorded.
Value: TypeAlias = Tensor | Array
#: What an operation takes, which may also be a number.
Operand: TypeAlias = Value | np.generic | complex
P = ParamSpec("P")


def typed_as_tensor(function: Callable[P, Value]) -> Callable[P, Tensor]:
    """A result that may be a Tensor is typed as one, so that `loss.backward()` needs no cast."""
    return function  # type: ignore[return-value]


class Parameter(Tensor):
    """A trainable Tensor with its own copy of `data`. Threads may share it."""

    __slots__ = ()
    _node: Leaf

    def __init__(self, data: ArrayLike) -> None:
        not_replayed("makes a Parameter")
        array = data._read("Parameter") if isinstance(data, Tensor) else unmasked(data, "Parameter")
        super().__init__(with_shared_dtype(np.asarray(array)).copy(), requires_grad=True)


def with_shared_dtype(array: Array) -> Array:
    """The same memory, with the one dtype object that NumPy's new arrays of its type share.

    An unpickled array has an equal dtype of its own, and passes it on to all that is computed from
    it. Fast paths compare dtypes by identity, so they would miss it for the rest of a run.
    """
    dtype = array.dtype
    is_own = not dtype.isbuiltin and dtype.isnative and dtype.kind in "biufc"
    return array.view(dtype.type) if is_own else array


def escaped_trace() -> TraceError:
    return TraceError(
        "This Tensor was made while vmap or a loop traced a function, and is used outside "
        "that trace or on another thread. Return it from the function instead of storing it."
    )


def has_graph(tensor: Tensor) -> bool:
    """Whether a gradient could reach it from what is computed now."""
    node = tensor._node
    is_live = node is not None and (node.operation is not None or not node.edges)
    return is_live and current_mode().recording


def _drops_graph(how: str) -> TypeError:
    return TypeError(
        f"{how} would drop this Tensor's graph. To keep it, use NumPy's functions on the Tensor, "
        "`np.stack` or `pad.array` to join Tensors, and `np.zeros_like(tensor)` or "
        "`np.full_like(tensor, value)` for an array to assign into. Or `import parallel_ad.numpy "
        "as np`, and make the array where it is filled. To leave the graph, use `.item()`, `.data` "
        "or `.detach()`."
    )


def _numeric(data: ArrayLike, owner: str, differentiable: bool = False) -> Array:
    array = np.asarray(unmasked(data, owner))
    if array.dtype.kind not in "biufc":
        raise TypeError(f"{owner} needs numbers, not values of dtype {array.dtype}.")
    if differentiable and array.dtype.kind not in "fc":
        raise TypeError(
            f"{owner} needs floating-point or complex values to have a gradient, not integer or "
            f"boolean ones ({array.dtype}). Convert them with `.astype(float)`."
        )
    return array if array.dtype.isnative else array.astype(array.dtype.type)


def wrap(data: Array, node: Node | None, slot: Any = None) -> Tensor:
    """Make a Tensor without the constructor's checks."""
    tensor = object.__new__(Tensor)
    tensor._data = data
    tensor._node = node
    tensor._slot = slot
    return tensor


def guard_of(tensor: Tensor) -> Leaf | None:
    """The Leaf whose lock guards a Parameter or a Buffer. Other Tensors have none."""
    if tensor._in_pieces:  # It is a result, and asking for its node would join it.
        return None
    return tensor._node if isinstance(tensor._node, Leaf) else getattr(tensor, "_guard", None)


@overload
def alias(value: Tensor) -> Tensor: ...
@overload
def alias(value: T) -> T: ...
def alias(value: object) -> object:
    """The same value in the same place of the graph, which no assignment to `value` changes."""
    if not isinstance(value, Tensor):
        return value
    if value._in_pieces and (same := value._in_the_same_pieces()) is not None:  # type: ignore[attr-defined]
        return same
    value = resolved(value)
    return value._with_node(value._node)


def constant(array: Array, like: object = None) -> Tensor:
    """A new Tensor with no graph, which is a value of the program if `jit` is tracing.

    It stands for a plain array if `like` does.
    """
    if (tracer := current_mode().tracer) is None:
        return wrap(array, None)
    is_plain = hasattr(like, "_settled") or (isinstance(like, Tensor) and like._is_plain)
    return tracer.adopt(array).detach() if is_plain else Tensor(array)


def _assign_gradient(tensor: Tensor, value: Value) -> None:
    """Assigns a copy, since every replay may give the same array."""
    tensor.grad = value.copy() if type(value) is np.ndarray else value


def settled(value: T) -> T:
    """The real ndarray or NumPy scalar for a stand-in or a WorkArray, or else the value itself."""
    return value._settled() if hasattr(type(value), "_settled") else value  # type: ignore[attr-defined]


def not_replayed(why: str) -> None:
    """Tell `jit` that the function does something that a replay could not repeat."""
    if (tracer := current_mode().tracer) is not None:
        tracer.not_replayed(why)


def operand(array: Array) -> Value:
    """An array to compute with. In a recording it is a Tensor, so that NumPy calls are traced."""
    array = settled(array)
    if (tracer := current_mode().tracer) is None:
        return array
    # `own` copies the array only if an operation needs all of it.
    return tracer.own(array) if tracer.is_real else tracer.adopt(array)  # type: ignore[attr-defined]


def known(value: object) -> Array | None:
    """The values, for Python to branch on, or None if a trace must also serve other values."""
    if isinstance(value, Tensor):
        # `jit` reads a closed-over Tensor again at every call.
        tracer = current_mode().tracer
        if value._slot is not None or (tracer is not None and tracer.compiling):
            return None
    return np.asarray(unwrap(value))


def visible_data(tensor: Tensor) -> Array:
    """The Tensor's array, or the one that it has in the calling thread's snapshot."""
    pinned = current_mode().pinned
    return np.asarray(pinned[id(tensor)]) if pinned and id(tensor) in pinned else tensor._data


def resolved(tensor: Tensor) -> Tensor:
    """The Tensor that operations would use now: its traced stand-in, or its pinned data."""
    mode = current_mode()
    if mode.stand_ins and (stand_in := stand_in_for(tensor, mode.stand_ins)) is not None:
        tensor = stand_in
    elif mode.pinned and id(tensor) in mode.pinned and not (mode.tracer and mode.tracer.compiling):
        tensor = wrap(visible_data(tensor), tensor._node)
    return tensor if mode.tracer is None else mode.tracer.adopt(tensor)


def stand_in_for(tensor: Tensor, stand_ins: Mapping[int, Tensor]) -> Tensor | None:
    """A Parameter's stand-in, or for a stored view such as `w.T`, that view of the stand-in."""
    if id(tensor) in stand_ins or type(tensor) is Tensor or tensor._is_pending:
        return stand_ins.get(id(tensor))
    link: Any = getattr(tensor, "_link", None)
    if not hasattr(link, "taken") or tensor._node is None:
        return None
    base = stand_in_for(link.base, stand_ins)
    return None if base is None else link.kind.take(base, link.argument)


@overload
def outline(value: Value) -> Array: ...
@overload
def outline(value: T) -> T | Array: ...
def outline(value: Any) -> object:
    """`unwrap`, for a caller that needs only the shape and dtype. It computes nothing."""
    return value._outline() if hasattr(type(value), "_outline") else value


@overload
def unwrap(value: Value) -> Array: ...
@overload
def unwrap(value: T) -> T | Array: ...
def unwrap(value: object) -> object:
    """A Tensor's array, even a traced one's example, or else the value itself."""
    return value._data if isinstance(value, Tensor) else value


def conjugated(gradient: Value) -> Value:
    """Rules use the formulas for real numbers, which hold for the conjugates of gradients."""
    return gradient.conjugate() if gradient.dtype.kind == "c" else gradient
