"""The base class of layers and models."""

import inspect
import textwrap
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import wraps
from itertools import repeat
from types import FunctionType, MappingProxyType
from typing import Any, ClassVar, Never, ParamSpec, Protocol, Self, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from parallel_ad.arrays import Array
from parallel_ad.core.node import with_leaves_locked
from parallel_ad.core.tensor import Parameter, Tensor, Value, not_replayed, with_shared_dtype
from parallel_ad.nn.attributes import (
    SCALARS,
    Fingerprint,
    attributes_of,
    contents_of,
    fingerprint,
    is_of_pytorch,
    kind_of,
    named_by_methods,
    package_of,
    slots_of,
    storing,
)
from parallel_ad.nn.hooks import Hook, HookHandle, call_with_hooks
from parallel_ad.nn.state import (
    Buffer,
    SkippedKeys,
    State,
    as_buffer,
    checked_state,
    guards_of,
    read_state,
    swap_state,
)
from parallel_ad.nn.strays import Searched, Stray, beside_attributes, reached_from, strays_in
from parallel_ad.runtime import sync
from parallel_ad.state.torch_layouts import (
    Layout,
    TorchState,
    as_foreign,
    is_torch_layout,
    is_transposed_in_torch,
)
from parallel_ad.trees import MAX_DEPTH

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
_BOOKKEEPING = {
    "_as_built",
    "_empty_buffers",
    "_helpers",
    "_hooks",
    "_training",
    "excluded_attributes",
}


class _HasForward(Protocol[P, T_co]):
    def forward(self, *args: P.args, **options: P.kwargs) -> T_co: ...


class Module(Searched):
    """A model or a part of one: subclass it, set attributes in `__init__`, and write `forward`.

    Its Parameters, Buffers and Modules are found among its attributes, and inside the lists,
    tuples and dicts there.
    """

    forward: Callable[..., Any]
    #: Attributes that are no part of the model: they are not searched, trained or saved.
    excluded_attributes: Collection[str] = ()
    _training = True
    #: The attributes as `__init__` left them, by which a checkpoint tells state from settings.
    _as_built: Mapping[str, Fingerprint] = MappingProxyType({})
    #: The attributes through which `__init__` made an object that refers back to this Module.
    _helpers: frozenset[str] = frozenset()
    _hooks: tuple[Hook, ...] = ()
    _empty_buffers: frozenset[str] = frozenset()
    #: The prefixes of the attributes that PyTorch's layer stores transposed.
    _matrices: ClassVar[tuple[str, ...]] = ()
    #: The Buffers that keep their values if a loaded state lacks them.
    _optional: ClassVar[tuple[str, ...]] = ()

    def __new__(cls, *args: Any, **options: Any) -> Self:
        # `__init__` is wrapped here, since a dataclass gets its own after `__init_subclass__` has
        # run, and a metaclass would clash with those of the user's other bases.
        init = cls.__init__
        if isinstance(init, FunctionType) and vars(init).get("notes_attributes") is not init:
            _note_attributes_after(next(base for base in cls.__mro__ if "__init__" in vars(base)))
        elif init is object.__init__ and (args or options):
            raise TypeError(f"{cls.__name__}() takes no arguments.")
        return super().__new__(cls)

    # A call has the signature of `forward`. A result that may be a Tensor is typed as one.
    # Only an untyped `forward`, such as this class's, fits the first form.
    @overload
    def __call__(self: _HasForward[P, Never], *args: P.args, **options: P.kwargs) -> Any: ...
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self: _HasForward[P, Array], *args: P.args, **options: P.kwargs
    ) -> Array: ...
    @overload
    def __call__(self: _HasForward[P, Value], *args: P.args, **options: P.kwargs) -> Tensor: ...
    @overload
    def __call__(self: _HasForward[P, T], *args: P.args, **options: P.kwargs) -> T: ...
    def __call__(self: Any, *args: Any, **options: Any) -> Any:
        try:
            forward = self.forward
        except AttributeError:
            raise NotImplementedError(f"{type(self).__name__} needs a `forward` method.") from None
        if hooks := self._hooks:
            return call_with_hooks(self, hooks, args, options)
        # CPython inlines a call without `*`, which is faster.
        return forward(args[0]) if len(args) == 1 and not options else forward(*args, **options)

    @property
    def training(self) -> bool:
        """False after `eval()`."""
        return self._training

    @training.setter
    def training(self, mode: bool) -> None:
        _set_training([self], mode)

    def train(self, mode: bool = True) -> Self:
        """Put this Module and all within it in training mode, for every thread."""
        members, strays = self._search()
        followers = [stray.member for stray in strays if stray.follows_mode()]
        modules: list[Module] = [self, *(x for _, x in members if isinstance(x, Module))]
        modules += [x for layer in followers if isinstance(layer, Module) for x in layer.modules()]
        _set_training(modules, mode)
        for layer in filter(is_of_pytorch, followers):
            layer.train(bool(mode))
        return self

    def eval(self) -> Self:
        """Turn dropout off, and have batch normalisation use its running statistics."""
        return self.train(False)

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """Each Parameter once, under its first dotted name, in the order of assignment."""
        return self._distinct(Parameter, whole=True)

    def parameters(self) -> list[Parameter]:
        return [parameter for _, parameter in self.named_parameters()]

    def named_buffers(self) -> list[tuple[str, Buffer]]:
        return self._distinct(Buffer, whole=True)

    def buffers(self) -> list[Buffer]:
        return [buffer for _, buffer in self.named_buffers()]

    def named_modules(self) -> list[tuple[str, "Module"]]:
        """This Module, named "", and each one within it."""
        return [("", self), *self._distinct(Module, whole=False)]

    def modules(self) -> list["Module"]:
        return [module for _, module in self.named_modules()]

    def register_buffer(self, name: str, value: ArrayLike | None) -> None:
        """PyTorch's spelling of `self.name = Buffer(value)`. With None, an array may come later."""
        if value is None:
            self._empty_buffers |= {name}
        setattr(self, name, None if value is None else Buffer(value))

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> HookHandle:
        """Call `hook(module, args)` before `forward`. It may return new `args`."""
        return HookHandle(self, Hook(hook, True, with_kwargs), prepend)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> HookHandle:
        """Call `hook(module, args, output)` after `forward`. It may return a new output."""
        return HookHandle(self, Hook(hook, False, with_kwargs), prepend)

    def apply(self, function: Callable[["Module"], object]) -> Self:
        """Call `function` on every Module within this one, and last on this one."""
        for module in self._innermost_first({}).values():
            function(module)
        return self

    def zero_grad(self) -> None:
        """Discard the gradients, those that other threads have added too."""
        for parameter in self.parameters():
            parameter.grad = None

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze all the Parameters, or unfreeze them."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def astype(self, dtype: DTypeLike) -> Self:
        """Convert the floating-point Parameters and Buffers in place, dropping any gradients."""
        not_replayed("calls a Module's `astype`")
        if (dtype := np.dtype(dtype)).kind != "f":
            raise TypeError(f"astype: a Module needs a floating-point dtype, not {dtype}.")
        tensors = [t for t in self._named_state(whole=True).values() if t.dtype.kind == "f"]
        guards = guards_of(tensors)

        def convert() -> None:
            arrays = [(tensor, "_data", tensor._data.astype(dtype)) for tensor in tensors]
            dtypes = [(leaf, "dtype", dtype) for leaf in guards]
            sync.assign_all([*arrays, *dtypes, *((leaf, "grad", None) for leaf in guards)])

        with_leaves_locked(guards, convert)
        return self

    def state_dict(self, *, layout: Layout = "native") -> dict[str, Array]:
        """Copies of all Parameters and Buffers at one instant, even while other threads train.

        With `layout="torch"`, the matrices of layers are transposed to suit PyTorch's.
        """
        not_replayed("calls `state_dict`")
        tensors = self._named_state(whole=True)
        arrays = read_state(list(tensors.values()))
        for_torch = is_torch_layout(layout)
        state = {
            name: (array.T if for_torch and is_transposed_in_torch(tensor) else array).copy()
            for (name, tensor), array in zip(tensors.items(), arrays, strict=True)
        }
        return TorchState({k: as_foreign(x) for k, x in state.items()}) if for_torch else state

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, *, layout: Layout | None = None
    ) -> SkippedKeys:
        """Copy in all the values at one instant, or raise ValueError and change nothing.

        With `strict=False`, names that only one side has are skipped. The result lists them.
        `layout` says whether the matrices of layers are given as PyTorch stores them, "torch", or
        as we do, "native". By default their origin decides.
        """
        not_replayed("calls `load_state_dict`")
        if not isinstance(state_dict, Mapping):
            raise TypeError(
                f"load_state_dict needs a dict of arrays, not {type(state_dict).__name__}. "
                "Get one from `model.state_dict()` or `pad.load(path)`."
            )
        is_torch_layout(layout)  # Raises for an unknown layout.
        optional = {id(vars(m).get(name)) for m in self.modules() for name in m._optional}
        replacements, skipped = checked_state(
            self._named_state(whole=False), state_dict, strict, layout, optional
        )
        swap_state(replacements)
        return skipped

    def extra_repr(self) -> str:
        """The settings that `repr` shows: by default, the public attributes of plain types."""
        settings = vars(self).items()
        return ", ".join(f"{k}={v!r}" for k, v in settings if k[0] != "_" and _is_setting(v))

    def __repr__(self) -> str:
        return self._describe(())

    def __getstate__(self) -> tuple[dict[str, Any], list[tuple[State, Array]]]:
        not_replayed("copies a Module")
        # Pickle and deepcopy reach the Tensors one by one, so a step could land between two.
        tensors = list(self._named_state(whole=False).values())
        return attributes_of(self), list(zip(tensors, read_state(tensors), strict=True))

    def __setstate__(self, state: tuple[dict[str, Any], list[tuple[State, Array]]]) -> None:
        attributes, instant = state
        for name, value in attributes.items():
            storing(self, name, value)()
            self._note_layout(name, value)
        swap_state([(tensor, with_shared_dtype(array).copy()) for tensor, array in instant])

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        for name, value in attributes_of(self).items():
            storing(twin, name, value)()
        return twin

    def __setattr__(self, name: str, value: object) -> None:
        """What is assigned in a Buffer's place is a Buffer too, and so stays in the state."""
        if isinstance(vars(self).get(name), Buffer) or name in self._empty_buffers:
            if value is None:
                vars(self)["_empty_buffers"] = self._empty_buffers | {name}
            value = as_buffer(value)
        self._note_layout(name, value)
        super().__setattr__(name, value)

    def _note_layout(self, name: str, value: object) -> None:
        """Mark a matrix that PyTorch transposes. An optimizer sees the Parameter, not its layer."""
        if isinstance(value, Parameter) and value.ndim == 2 and name.startswith(self._matrices):
            value._node.transposed_in_torch = True

    def _members(self) -> Iterable[tuple[str, object]]:
        return [member for member in list(vars(self).items()) if member[0] not in _BOOKKEEPING]

    def _own_members(self) -> Iterable[tuple[str, object]]:
        if not (excluded := self.excluded_attributes):
            return self._members()
        if isinstance(excluded, str):
            raise TypeError(f"excluded_attributes needs a tuple of names, as in ({excluded!r},).")
        return [member for member in self._members() if member[0] not in excluded]

    def _attributes(self) -> dict[str, Any]:
        """What may be state, apart from Parameters, Buffers and Modules."""
        members = *self._own_members(), *slots_of(self).items()
        return {
            name: value
            for name, value in members
            if not isinstance(value, (Module, Parameter, Buffer))
            and name not in self.excluded_attributes
            and not self._is_owner(name, value)
        }

    def _note_attributes(self) -> None:
        if helpers := [
            name
            for name, value in self._own_members()
            if type(value) not in SCALARS and any(map(self._is_held_by, reached_from(value)))
        ]:
            vars(self)["_helpers"] = frozenset(helpers)
        vars(self)["_as_built"] = {k: fingerprint(x) for k, x in self._attributes().items()}

    def _is_owner(self, name: str, value: object) -> bool:
        """Whether `value`, reached by the attribute `name`, holds this Module, as a trainer does.

        One that the Module made for itself, such as an average of its weights, is a part of it.
        """
        return (
            name not in self._helpers
            and self._is_held_by(value)
            and type(value).__name__ not in named_by_methods([type(self)])
        )

    def _is_held_by(self, value: object) -> bool:
        return kind_of(value) == "helper" and any(
            isinstance(item, Module) and self._is_within(item)
            for part in attributes_of(value).values()
            for item in contents_of(part)
        )

    def _search(self) -> tuple[list[tuple[str, "Module | State"]], list[Stray]]:
        """The members by dotted name, and the strays, which are held where names cannot reach."""
        walk = _MemberSearch(self, (id(self),), deep=True)
        members, others = walk.members, walk.others
        for name, module in ("", self), *members:
            if isinstance(module, Module) and package_of(type(module)) != "parallel_ad":
                beside = beside_attributes(module)
                others += [(f"{name}.{key}".lstrip("."), value) for key, value in beside]
        if not others:
            return members, []
        known = {id(self), *(id(member) for _, member in members)}
        if not any(strays_in(others, known)):
            return members, []
        known |= {
            id(reached)
            for _, module in [("", self), *members]
            if isinstance(module, Module)
            for name, value in module._own_members()
            for reached in reached_from(value)
            if module._is_owner(name, reached)
        }
        return members, [
            stray
            for stray in strays_in(others, known)
            # A Module that contains this one is its owner, and no part of it.
            if not (isinstance(stray.member, Module) and self._is_within(stray.member))
        ]

    def _is_within(self, other: "Module") -> bool:
        return any(module is self for module in other.modules())

    def _found(self, whole: bool) -> Iterable[tuple[str, "Module | State"]]:
        """The members. With `whole`, a stray that has weights raises TypeError."""
        if not whole:
            return _MemberSearch(self, (id(self),), deep=True).members
        members, strays = self._search()
        if strays:
            known = {id(member) for _, member in members}
            for stray in strays:
                stray.refuse(self, known)
        return members

    def _named_state(self, whole: bool) -> dict[str, State]:
        """The Tensors of `state_dict`. A tied one appears under each of its names."""
        named: dict[str, State] = {}
        for name, member in self._found(whole):
            if isinstance(member, State) and named.setdefault(name, member) is not member:
                raise ValueError(f"Two Tensors of this Module are named {name!r}; rename one.")
        return named

    def _distinct(self, kind: type[T], whole: bool) -> list[tuple[str, T]]:
        found: dict[int, tuple[str, T]] = {}
        for name, member in self._found(whole):
            if isinstance(member, kind):
                found.setdefault(id(member), (name, member))
        return list(found.values())

    def _children(self, ancestors: tuple[int, ...]) -> list[tuple[str, "Module"]]:
        members = _MemberSearch(self, ancestors, deep=False).members
        return [(name, member) for name, member in members if isinstance(member, Module)]

    def _innermost_first(
        self, found: dict[int, "Module"], ancestors: tuple[int, ...] = ()
    ) -> dict[int, "Module"]:
        ancestors = (*ancestors, id(self))
        for _, child in self._children(ancestors):
            child._innermost_first(found, ancestors)
        found.setdefault(id(self), self)
        return found

    def _describe(self, ancestors: tuple[int, ...]) -> str:
        ancestors, settings = (*ancestors, id(self)), self.extra_repr()
        lines = [f"({name}): {m._describe(ancestors)}" for name, m in self._children(ancestors)]
        if not lines:
            return f"{type(self).__name__}({settings})"
        body = textwrap.indent("\n".join([settings, *lines] if settings else lines), "  ")
        return f"{type(self).__name__}(\n{body}\n)"


def _note_attributes_after(owner: Any) -> None:
    """Wrap the `__init__` that this class defines, so that it ends by setting `_as_built`."""
    init = owner.__init__

    @wraps(init)
    def noting(self: object, /, *args: Any, **options: Any) -> None:
        init(self, *args, **options)
        # A subclass's `__init__` may still be under way, and a mixin serves other classes too.
        if type(self).__init__ is noting and isinstance(self, Module):
            self._note_attributes()

    vars(noting)["notes_attributes"] = noting
    with suppress(NameError):  # An annotation may name what only a type checker imports.
        vars(noting)["__signature__"] = inspect.signature(init)  # For `getfullargspec`.
    owner.__init__ = noting


class _MemberSearch:
    """What a Module holds, by dotted name. A reference back to an ancestor is skipped."""

    def __init__(self, module: Module, ancestors: tuple[int, ...], deep: bool) -> None:
        self.members: list[tuple[str, Module | State]] = []
        self.others: list[tuple[str, object]] = []  # The objects that it does not look into.
        self._deep = deep
        self._visit(module._own_members(), "", ancestors)

    def _visit(
        self, items: Iterable[tuple[object, object]], prefix: str, ancestors: tuple[int, ...]
    ) -> None:
        if len(ancestors) > MAX_DEPTH:
            raise ValueError(f"Modules and their containers nest more than {MAX_DEPTH} deep.")
        for key, item in items:
            if type(item) in SCALARS or id(item) in ancestors:
                continue
            name = f"{prefix}{key}"
            if isinstance(item, (Parameter, Buffer)):
                self.members.append((name, item))
            elif isinstance(item, Module):
                self.members.append((name, item))
                if self._deep:
                    self._visit(item._own_members(), f"{name}.", (*ancestors, id(item)))
            elif isinstance(item, (list, tuple, dict)):
                parts = list(item.items() if isinstance(item, dict) else enumerate(item))
                self._visit(parts, f"{name}.", (*ancestors, id(item)))
            else:
                self.others.append((name, item))


def _set_training(modules: Iterable[Module], mode: bool) -> None:
    not_replayed("calls `train` or `eval`")
    if not isinstance(mode, bool | np.bool):
        raise TypeError(f"train: mode must be True or False, not {type(mode).__name__}.")
    # One C call, so that an interrupt finds all of them set or none.
    list(map(object.__setattr__, modules, repeat("_training"), repeat(bool(mode))))


def _is_setting(value: object) -> bool:
    parts = value if isinstance(value, tuple) else (value,)
    return all(isinstance(part, int | float | str) for part in parts)
