"""The arrays that `parallel_ad.numpy` makes where a graph could reach them.

An ndarray cannot hold a graph, and C code would read a subclass's memory without asking, and so
drop one. So a WorkArray only wraps an ndarray, on which NumPy does all its work. When a graph or a
traced value is first written to it, it becomes a Tensor, and so do its views.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from parallel_ad.arrays import Array
from parallel_ad.core.dispatch import IMPLEMENTATIONS, _from_out_on
from parallel_ad.core.exposure import owner_of
from parallel_ad.core.introspection import caller, is_shuffling, module_name
from parallel_ad.core.mode import Tracer, current_mode
from parallel_ad.core.numpy_methods import NumPyMethods
from parallel_ad.core.ownership import is_donatable
from parallel_ad.core.pending import set_class
from parallel_ad.core.saved import COPY_LIMIT_BYTES
from parallel_ad.core.tensor import LEAVES, Tensor, constant, has_graph
from parallel_ad.core.views import Link, ViewKind, base_of, links_to
from parallel_ad.stand_ins.pieces import become, first_part
from parallel_ad.stand_ins.traced_arrays import is_plain
from parallel_ad.state.effects import eagerly

# These modules pass on their caller's call.
_PASSING_ON = (__name__, "parallel_ad.numpy.", "parallel_ad.core.numpy_methods")
# What a user calls in these makes a Tensor on an array's own memory, as `pad.Tensor(array)` does.
_SHARING = ("parallel_ad.core.tensor", "parallel_ad.ops.creation", "parallel_ad.array_api")
# These packages hand what they compute to C, which takes only real ndarrays.
_NEEDING_NDARRAYS = {
    *("numpy", "scipy", "pandas", "matplotlib", "mpl_toolkits", "sklearn", "skimage"),
    *("statsmodels", "xarray", "h5py", "torch", "jax"),
}
_WRITING_FUNCTIONS = (np.copyto, np.put, np.place, np.putmask, np.put_along_axis, np.fill_diagonal)
# Each result of these is a view of one argument, and needs only the shapes of the others.
_ONE_VIEW_EACH = (np.atleast_1d, np.atleast_2d, np.atleast_3d, np.broadcast_arrays, np.meshgrid)
_WRITING_METHODS = ("fill", "put", "sort", "partition")
_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_MAX_DEPTH = 64  # NumPy's limit on dimensions.


class _Scope(NamedTuple):
    """Where an array was made. Each call of a transform has a mapping of stand-ins of its own."""

    tracer: Tracer | None
    stand_ins: object
    #: Whether the transform's graph may have saved its memory, and whether it must stay there.
    is_saved: bool = False
    is_pinned: bool = False


def is_differentiating() -> bool:
    """Whether code that runs now could meet a graph, or a traced value."""
    mode = current_mode()
    return mode.tracer is not None or mode.in_transform or (mode.recording and bool(LEAVES))


def as_work_array(array: Array) -> Any:
    """A WorkArray for new memory that nothing else holds, or `array` if it will not need one."""
    mode, dtype = current_mode(), array.dtype
    # Integers hold no graph. But a transform traces them, and floats are computed from them.
    kinds = "biufc" if mode.tracer is not None or mode.in_transform else "fc"
    if dtype.kind in kinds and dtype.isnative and is_differentiating():
        return _wrapped(array, _Scope(mode.tracer, mode.stand_ins))
    return array


def _wrapped(array: Array, link: _Scope | Link | None) -> WorkArray:
    work = object.__new__(WorkArray)
    work._data, work._link, work._node, work._slot = array, link, None, None
    return work


def _linked(view: Any, base: WorkArray, take: Callable[[Any], Any] | None) -> Any:
    """Note that `view` lies in the memory of `base`. Without `take`, no Tensor can follow it."""
    link = view._link = Link(base)  # type: ignore[arg-type]
    link.base, link.argument, link.view = base, None, weakref.ref(view)  # type: ignore[assignment]
    link.kind = take and ViewKind(lambda value, _: take(value), None)  # type: ignore[assignment]
    return view


class _Loan:
    """The base of a real ndarray in a WorkArray's memory. It lives as long as any view of that."""

    def __init__(self, array: Array) -> None:
        self.base, self.__array_interface__ = array, array.__array_interface__


def _lent(array: Array, work: WorkArray, package: str) -> Array:
    """`array`, which lies in the memory of `work`, for a package that may keep it."""
    if package == "parallel_ad" and not _is_users(_calling_package(_SHARING)):
        _note_use(work)
        return array  # The library wants the values of the moment, and guards what it saves.
    return np.asarray(_linked(_Loan(array), work, None))


def _note_use(work: WorkArray) -> None:
    """An operation may save this. A small part would not repay a move of all its owner's memory."""
    if (size := work._data.nbytes) > COPY_LIMIT_BYTES and (mode := current_mode()).in_transform:
        scope = (owner := base_of(work))._link
        is_own = mode.tracer is scope.tracer is None and mode.stand_ins is scope.stand_ins
        if is_own and not scope.is_pinned and 2 * size >= owner._data.nbytes:
            owner._link = scope._replace(is_saved=True)


def _before_write(work: WorkArray) -> None:
    """Move to new memory, with all views, if a graph may need the old values for backward."""
    if not (owner := base_of(work))._link.is_saved or current_mode().tracer is not None:
        return
    links = _links_below(owner)
    views = [(view, link) for link in links if (view := link.view()) is not None]
    if any(link.kind is None for link in links) or not owner._data.flags.writeable:
        return  # Backward notices the write, and raises.
    owner._data, owner._link = owner._data.copy("K"), owner._link._replace(is_saved=False)
    for view, link in views:
        taken: Any = link.kind.take(link.base._data, None)
        if not view._data.flags.writeable:
            taken.flags.writeable = False
        view._data = taken


def pinned_memory(work: WorkArray) -> Array:
    """Its ndarray, for a guard that must see each later write there."""
    owner = base_of(work)
    owner._link = owner._link._replace(is_saved=False, is_pinned=True)
    return work._data


def _calling_package(skipped: tuple[str, ...] = ()) -> str:
    return module_name(caller(_PASSING_ON + skipped)).partition(".")[0]


def _is_users(package: str) -> bool:
    return package != "parallel_ad" and package not in _NEEDING_NDARRAYS


def found_in(values: Iterable[Any], kinds: type | tuple[type, ...]) -> list[Any]:
    """The instances of `kinds` among the values, and in their lists, tuples and slices."""
    found = []
    for _ in range(_MAX_DEPTH):
        types = set(map(type, values))  # A long list of numbers must cost no Python.
        if wanted := {kind for kind in types if issubclass(kind, kinds)}:
            found += [x for x in values if type(x) in wanted]
        if not (nests := {kind for kind in types if issubclass(kind, (list, tuple, slice))}):
            break
        if slice in nests:
            values = [(x.start, x.stop) if type(x) is slice else x for x in values]
            nests.add(tuple)
        values = list(chain.from_iterable([x for x in values if type(x) in nests]))
    return found


def _real(value: Any, reads_tensors: bool) -> Any:
    if (kind := type(value)) is WorkArray:
        return value._data
    if kind is tuple or kind is list:
        return kind([_real(x, reads_tensors) for x in value])
    if reads_tensors and issubclass(kind, Tensor):
        return value._read("Writing to an array")
    return value


def call_on_arrays(
    function: Callable[..., Any],
    args: Sequence[Any],
    options: dict[str, Any],
    written: Sequence[Any] = (),
    takes_tensors: bool = True,
) -> Any:
    """Call `function` with ndarrays for the WorkArrays, and give WorkArrays for its results.

    `written` are the arguments that it writes to. `takes_tensors` says whether a view that it takes
    of its first argument can be taken again of a Tensor.
    """
    given = found_in([*args, *options.values()], (WorkArray, Tensor, np.ndarray))
    tensors = [x for x in given if issubclass(type(x), Tensor)]
    targets = [x for x in written if type(x) is WorkArray]
    reads = bool(tensors and targets) and not _become_tensors(targets, tensors)
    works = [x for x in given if type(x) is WorkArray]
    for x in targets:
        if type(x) is WorkArray:
            _before_write(x)
    for x in works if tensors else ():
        _note_use(x)
    real_args, real_options = args, options
    if works or reads:
        real_args = [_real(x, reads) for x in args]
        real_options = {name: _real(x, reads) for name, x in options.items()}
    result = function(*real_args, **real_options)
    is_several = issubclass(type(result), (tuple, list))
    if type(result) is not np.ndarray and not (is_several and np.ndarray in map(type, result)):
        return result
    package = _calling_package()

    def take(position: int | None, base: Any) -> Any:
        views = function(base, *real_args[1:], **real_options)
        return views if position is None else views[position]

    def handed(array: Any, position: int | None) -> Any:
        if type(array) is not np.ndarray:
            return array
        owner = owner_of(array)
        for x in works if _is_users(package) else targets:
            if array is x._data:
                return x
        for x in given:
            if type(x) is WorkArray and owner_of(x._data) is owner:
                is_first = len(works) == 1 and bool(args) and x is args[0]
                if takes_tensors and is_first and _is_users(package):
                    return _linked(_wrapped(array, None), x, partial(take, position))
                return _lent(array, x, package)
            if issubclass(type(x), np.ndarray) and owner_of(x) is owner:
                return array
        is_new = owner.base is None and array.flags.writeable
        return as_work_array(array) if is_new and _is_users(package) else array

    if not is_several:
        return handed(result, None)
    return getattr(result, "_make", type(result))([handed(x, k) for k, x in enumerate(result)])


def _one_view_each(function: Callable[..., Any], args: Sequence[Any], options: Any) -> Any:
    """Call it for each argument apart, so that each result is known as a view of that one."""
    outlines = [np.broadcast_to(0.0, np.shape(x)) for x in args]

    def view(k: int, x: Any) -> Any:
        return function(*outlines[:k], x, *outlines[k + 1 :], **options)[k]

    return tuple([call_on_arrays(partial(view, k), [x], {}) for k, x in enumerate(args)])


def _become_tensors(targets: Sequence[WorkArray], tensors: Sequence[Tensor]) -> bool:
    """Make Tensors of `targets` if they could not otherwise hold what is computed from these."""
    mode, owners = current_mode(), {id(owner): owner for owner in map(base_of, targets)}
    gets_graph = any(x.dtype.kind in "fc" for x in targets)
    gets_graph = gets_graph and any(has_graph(first_part(x)) for x in tensors)
    scopes = [owner._link for owner in owners.values()]
    is_own = all(scope.tracer is mode.tracer for scope in scopes)
    if not (gets_graph or (is_own and mode.tracer is not None)):
        return False
    links = [link for owner in owners.values() for link in _links_below(owner)]
    if not all(x._data.flags.writeable for x in (*targets, *owners.values())):
        return False  # NumPy raises its own error.
    if any(link.kind is None for link in links):
        if not gets_graph:
            return False
        raise TypeError(
            "This array cannot take a graph, since a plain array shares its memory and would not "
            "show the write. `.view()`, setting `.shape`, or another library may have made one. "
            "Write to a `.copy()`, or hand one to that library."
        )
    if gets_graph and mode.in_transform and any(x.stand_ins is not mode.stand_ins for x in scopes):
        raise TypeError(
            "This array was made before the transform began, so it cannot hold the transform's "
            "graph. Make it inside the function, or write to `np.array(array)`."
        )
    like = next((x for x in tensors if not is_plain(x)), tensors[0])
    if is_own or mode.tracer is None:
        _replace(owners.values(), links, like)
    else:
        with eagerly("assigns to an array from outside"):
            _replace(owners.values(), links, like)
    return True


def _links_below(owner: Any) -> list[Link]:
    """The links of its live views, each after that of its base."""
    links = links_to(owner)
    for link in links:
        if (view := link.view()) is not None:
            links += links_to(view)
    return links


def _replace(owners: Iterable[Any], links: Sequence[Link], like: Tensor) -> None:
    views = [(view, link) for link in links if (view := link.view()) is not None]
    for owner in owners:
        _turn_into(owner, as_array(_tensor_of(owner._data, like)))
    for view, link in views:
        taken: Any = link.kind.take(link.base, None)
        _turn_into(view, taken[...] if taken is link.base else taken)
    if any(base_of(view) is not base_of(link.base) for view, link in views):
        raise TypeError(
            "This array has a view that would be a copy if it were a Tensor, so it cannot take a "
            "graph. Take that view with slices, transposes and reshapes."
        )


def _tensor_of(array: Array, like: Tensor) -> Tensor:
    """A copy with the same order in memory, which decides whether a reshape is a view."""
    if array.flags.c_contiguous:
        return constant(array.copy(), like)
    axes = np.argsort(array.strides)[::-1]  # `jit` puts a constant in C order.
    return constant(array.transpose(axes).copy(), like).transpose(np.argsort(axes).tolist())


def as_array(new: Tensor) -> Tensor:
    """A Tensor that `+=` changes in place, even with no axes, where it would act as a scalar."""
    if new.ndim:
        return new
    view = (base := new[None].copy())[0, ...]
    view._link.taken = base  # Only a view of a base that something else holds counts as one.
    return view


def _turn_into(work: Any, tensor: Tensor) -> None:
    set_class(work, Tensor)
    become(work, tensor)
    set_class(work, type(tensor))
    link = work._link = getattr(tensor, "_link", None)
    if type(link) is Link:
        link.view = weakref.ref(work)


def _call_method(name: str, work: WorkArray, /, *args: Any, **options: Any) -> Any:
    def method(x: Any, *args: Any, **options: Any) -> Any:
        # An ndarray's own `dot` or `clip` would convert its operands.
        tensors = found_in([*args, *options.values()], Tensor)
        if type(x) is np.ndarray and any(y.dtype.kind in "fc" for y in tensors):
            x = constant(x, tensors[0]) if name not in _WRITING_METHODS else x
        return getattr(x, name)(*args, **options)

    written = [work] if name in _WRITING_METHODS else [options.get("out")]
    return call_on_arrays(method, (work, *args), options, written, hasattr(Tensor, name))


def _reinterpreting(name: str) -> Any:
    def assign(work: Any, value: Any) -> None:
        setattr(work._data, name, value)
        for link in [work._link, *links_to(work)]:
            if type(link) is Link:  # Taking that view again would now give another.
                link.kind = None  # type: ignore[assignment]

    return property(operator.attrgetter(f"_data.{name}"), assign)


class WorkArray(NumPyMethods):
    """It has the base and the slots of a Tensor, so that its class can change to that."""

    __slots__ = Tensor.__slots__
    _data: Array
    _link: Any  # A Link for a view, and otherwise a _Scope.
    _node: None
    _slot: None
    _is_work_array = True
    __pandas_priority__ = __array_priority__ = 0  # As an ndarray, it leaves operators to pandas.
    __hash__ = None  # type: ignore[assignment]
    shape, dtype, strides = map(_reinterpreting, ("shape", "dtype", "strides"))
    ndim, size, flags = (
        property(operator.attrgetter(f"_data.{x}")) for x in ("ndim", "size", "flags")
    )

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Makes `isinstance` hold, except for code that would then skip its `np.asarray`."""
        return WorkArray if _calling_package() in _NEEDING_NDARRAYS else np.ndarray

    @property
    def base(self) -> Any:
        return base_of(self) if type(self._link) is Link else None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")
        if callable(getattr(np.ndarray, name)):
            return partial(_call_method, name, self)
        return getattr(_lent(self._data, self, _calling_package()), name)

    def __dir__(self) -> list[str]:
        return dir(self._data)

    def _settled(self) -> Array:
        _note_use(self)
        return self._data

    _key = _settled  # As an Operation's setting, it goes by its values.

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        array = np.array(self._data, dtype, copy=copy)
        return _lent(array, self, _calling_package()) if array is self._data else array

    def __buffer__(self, flags: int) -> memoryview:
        return self.__array__().data

    def __dlpack__(self, **options: Any) -> Any:
        return self.__array__().__dlpack__(**options)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        written = inputs[:1] if method == "at" else options.get("out", ())
        return call_on_arrays(getattr(ufunc, method), inputs, options, written)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if (
            len(args) > 1
            and function in _ONE_VIEW_EACH
            and not options.get("copy", function is np.meshgrid)
        ):
            return _one_view_each(function, args, options)
        position, names = _from_out_on(function)
        written = [options.get("out"), *args[position : position + bool(names)]]
        if function in _WRITING_FUNCTIONS:
            written += args[:1] or [options.get(name) for name in ("dst", "a", "arr")]
        takes_tensors = function in IMPLEMENTATIONS
        if not any(x is self for x in found_in([*args, *options.values()], WorkArray)):
            # It is in some other container, so NumPy would bring the call back here.
            function = getattr(function, "_implementation", function)
        return call_on_arrays(function, args, options, written, takes_tensors)

    def __getitem__(self, index: Any) -> Any:
        tracer = current_mode().tracer
        if tracer and (tensors := found_in([index], Tensor)) and _become_tensors([self], tensors):
            return self[index]
        if type(item := self._data[_real(index, False)]) is not np.ndarray:
            return item
        if type(index) is int and is_shuffling():  # It swaps rows, and views would lose one.
            return item.copy()
        package = _calling_package()
        if owner_of(item) is not owner_of(self._data):
            return as_work_array(item) if _is_users(package) else item
        if _is_users(package):
            return _linked(_wrapped(item, None), self, operator.itemgetter(index))
        return _lent(item, self, package)

    def __setitem__(self, index: Any, value: Any) -> None:
        if type(index) is int and type(value) in (float, np.float64):
            _before_write(self)
            self._data[index] = value
        else:
            call_on_arrays(operator.setitem, (self, index, value), {}, [self])

    def __iter__(self) -> Iterator[Any]:
        if not self._data.ndim:
            raise TypeError("iteration over a 0-d array")
        # Each item is looked up when it is due, since this may have become a Tensor by then.
        return map(partial(operator.getitem, self), range(len(self._data)))

    def __copy__(self, _: object = None) -> Any:
        return as_work_array(self._data.copy("K"))

    __deepcopy__ = __copy__

    def resize(self, *shape: Any, refcheck: bool = True) -> None:
        # Always checked, since a view may be taken again. From Python 3.14 on, NumPy's own check
        # would take this object for a second holder.
        is_shared = not is_donatable(self, "_data")
        self._data.resize(*shape, refcheck=is_shared)


def _operator(function: Callable[..., Any], writes: bool = False) -> Callable[..., Any]:
    return lambda *operands: call_on_arrays(function, operands, {}, operands[:writes])


def _reflected(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda work, other: call_on_arrays(function, (other, work), {})


def _reader(name: str) -> Callable[..., Any]:
    return lambda work, *args, **options: getattr(work._data, name)(*args, **options)


def _part(name: str) -> property:
    read = _operator(operator.attrgetter(name))
    return property(read, lambda work, value: operator.setitem(read(work), ..., value))


def _method(name: str) -> Callable[..., Any]:
    return lambda work, *args, **options: _call_method(name, work, *args, **options)


for _name, _member in vars(NumPyMethods).items():
    if not _name.startswith("_") and callable(_member):
        setattr(WorkArray, _name, _method(_name))
for _name in _BINARY.split():
    setattr(WorkArray, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
    setattr(WorkArray, f"__r{_name}__", _reflected(getattr(operator, f"__{_name}__")))
    setattr(WorkArray, f"__i{_name}__", _operator(getattr(operator, f"__i{_name}__"), writes=True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert", "contains"):
    setattr(WorkArray, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
for _name in ("len", "bool", "int", "float", "complex", "index", "repr", "str", "format"):
    setattr(WorkArray, f"__{_name}__", _reader(f"__{_name}__"))
for _name in ("reduce_ex", "dlpack_device", "array_namespace"):
    setattr(WorkArray, f"__{_name}__", _reader(f"__{_name}__"))
for _name in ("item", "tolist", "setflags"):
    setattr(WorkArray, _name, _reader(_name))
for _name in ("T", "mT", "real", "imag"):
    setattr(WorkArray, _name, _part(_name))
WorkArray.__divmod__, WorkArray.__rdivmod__ = _operator(divmod), _reflected(divmod)
