"""custom_vjp, custom_jvp and stop_gradient."""

import functools
import inspect
import operator
import types
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar, cast

from parallel_ad import trees
from parallel_ad.core.mode import current_mode
from parallel_ad.observation import unobserved
from parallel_ad.ops.logic import detached
from parallel_ad.public_names import global_name
from parallel_ad.state.effects import eagerly
from parallel_ad.transforms.containers import objects_among, own
from parallel_ad.transforms.custom.calls import CustomCall, JvpCall, VjpCall
from parallel_ad.transforms.custom.eager import apply_eagerly
from parallel_ad.transforms.custom.traced import record_call
from parallel_ad.transforms.custom.transposition import has_tangents
from parallel_ad.transforms.fallback import traced_or_looped
from parallel_ad.transforms.reverse import positions_of
from parallel_ad.transforms.signatures import Function, P, R
from parallel_ad.trees import Tree

T = TypeVar("T")
F = TypeVar("F", bound=Function)
# A function in C may have no signature, or options that are no business of a rule.
_WITH_SIGNATURES = (types.FunctionType, types.MethodType, partial)


def stop_gradient(x: T) -> T:
    """The same values, in the same containers, as constants for every derivative."""
    return cast(T, trees.map_leaves(lambda leaf: own(detached(leaf)), x))


class _CustomFunction(Generic[P, R]):
    def __init__(
        self,
        fun: Callable[P, R],
        nondiff_argnums: Sequence[int] = (),
        nondiff_argnames: Sequence[str] = (),
    ) -> None:
        if not callable(fun):
            raise TypeError(f"{type(self).__name__} needs a function, not {type(fun).__name__}.")
        functools.update_wrapper(self, fun, updated=())
        del vars(self)["__wrapped__"]  # It would make `jit` watch the function, and not its rules.
        self.fun: Function = fun
        self._name = f"{type(self).__name__} {getattr(fun, '__name__', type(fun).__name__)}"
        self._rules: tuple[Function, ...] = ()
        # As plain values, so that `jit` need not watch the code of `inspect`.
        self._names, self._defaults = names, _ = unobserved(partial(_parameters, fun))
        if unknown := set(nondiff_argnames).difference(names):
            raise ValueError(f"{self._name} has no argument named {min(unknown)!r}.")
        self.nondiff_argnums = (*nondiff_argnums, *map(names.index, nondiff_argnames))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A decorated function goes by its name, as any other."""
        return global_name(self) or (
            type(self),
            (self.fun, self.nondiff_argnums),
            {"_rules": self._rules},
        )

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if not self._rules:
            raise TypeError(
                f"{self._name} has no rule yet. Give it one with `.def{type(self).__name__[-3:]}`."
            )
        given = self._positional(args, kwargs)
        static = sorted(
            {*positions_of(self.nondiff_argnums, len(given), f"{self._name}: nondiff_argnums")}
        )
        call = self._call_type(self._name, self.fun, self._rules, given, static)
        mode = current_mode()
        is_constant = not mode.recording or not any(x._node is not None for x in call.values)
        if is_constant or (isinstance(call, JvpCall) and has_tangents(call.values)):
            return cast(R, trees.map_leaves(own, call.result(call.values)))
        if mode.tracer is None:
            return cast(R, apply_eagerly(call))

        def in_python() -> Tree:
            with eagerly(f"runs {self._name} in Python"):
                return apply_eagerly(call)

        roots = [self.fun, *self._rules, *objects_among(given)]
        return cast(R, traced_or_looped(self._name, roots, partial(record_call, call), in_python))

    _call_type: ClassVar[type[CustomCall]]

    def _positional(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """Rules take every argument by position, including those that have defaults."""
        args, kwargs = list(args), dict(kwargs)
        for name in self._names[len(args) :]:
            if name not in kwargs and name not in self._defaults:
                raise TypeError(f"{self._name} is missing its argument `{name}`.")
            args.append(kwargs.pop(name) if name in kwargs else self._defaults[name])
        if kwargs:
            raise TypeError(f"{self._name} has no other position for the argument `{min(kwargs)}`.")
        return args


def _parameters(function: Function) -> tuple[list[str], dict[str, object]]:
    """The names of those that have a position, and the defaults."""
    if not isinstance(inspect.unwrap(function), _WITH_SIGNATURES):
        return [], {}
    found = inspect.signature(function).parameters.values()
    names = [x.name for x in found if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return names, {x.name: x.default for x in found if x.default is not x.empty}


class custom_vjp(_CustomFunction[P, R]):
    """A function whose gradient comes from the rule that `defvjp` gives it.

    The arguments at `nondiff_argnums`, or with the `nondiff_argnames`, may be any objects.
    """

    _call_type = VjpCall

    def defvjp(self, fwd: Callable[..., tuple[R, Any]], bwd: Callable[..., Sequence[Tree]]) -> None:
        """`fwd(*args)` gives the function's result and *residuals*, which may be anything.

        `bwd(*nondiff_args, residuals, gradient)` gives a tuple with a gradient, or None for zero,
        for each of the other arguments.
        """
        self._rules = fwd, bwd


class custom_jvp(_CustomFunction[P, R]):
    """A function whose derivatives, in both modes, come from the rule that `defjvp` gives it.

    The arguments at `nondiff_argnums`, or with the `nondiff_argnames`, may be any objects.
    """

    _call_type = JvpCall

    def defjvp(self, jvp: F) -> F:
        """`jvp(*nondiff_args, primals, tangents)` gives the function's result and its tangent.

        It must be linear in the tangents. This method may be used as a decorator.
        """
        self._rules = (jvp,)
        return jvp

    def defjvps(self, *jvps: Callable[..., Tree] | None) -> None:
        """For each argument, `jvp(tangent, result, *primals)` or None. Their results are added."""
        if self.nondiff_argnums:
            raise TypeError(f"{self._name}: with nondiff_argnums, use `defjvp`.")
        self.defjvp(partial(_sum_of_rules, self, jvps))


def _sum_of_rules(
    function: custom_jvp[..., Tree],
    rules: Sequence[Function | None],
    primals: Sequence[Tree],
    tangents: Sequence[Tree],
) -> tuple[Tree, Tree]:
    if len(rules) != len(primals):
        raise TypeError(
            f"{function._name} has {len(primals)} arguments, but `defjvps` got {len(rules)} rules."
        )
    leaves, structure = trees.flatten(y := function(*primals))
    terms = [
        trees.flatten_like(structure, rule(tangent, y, *primals), f"{function._name}: a tangent")
        for rule, tangent in zip(rules, tangents, strict=True)
        if rule is not None
    ]
    sums = [functools.reduce(operator.add, parts) for parts in zip(*terms, strict=True)]
    return y, trees.unflatten(structure, sums or [None] * len(leaves))
