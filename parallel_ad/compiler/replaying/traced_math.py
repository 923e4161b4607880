"""Lets a rehearsal see which of `math`'s functions a float is given to.

Those would only ask a stand-in for its value. So a copy of the function runs, whose globals and
closure have wrappers for them. The user's own functions and modules stay as they are.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

from parallel_ad.compiler.replaying.formulas import FloatStandIn
from parallel_ad.core.introspection import with_inner
from parallel_ad.observation.trust import is_trusted_code

FUNCTIONS = [x for x in vars(math).values() if type(x) is BuiltinFunctionType]


def _traced(function: Callable[..., Any]) -> Callable[..., Any]:
    def traced(*args: Any, **options: Any) -> Any:
        for x in () if options else args:
            if type(x) is FloatStandIn:
                return x._formulas.apply(function, *args)
        return function(*args, **options)

    return traced


_MATH = ModuleType("math")
vars(_MATH).update(vars(math), **{x.__name__: _traced(x) for x in FUNCTIONS})


def with_traced_math(thing: Any, copies: dict[int, FunctionType]) -> Any:
    """A copy that calls the wrappers, as do the functions it names. `copies` is a memo, by id."""
    if thing is math:
        return _MATH
    if type(thing) is BuiltinFunctionType and thing.__self__ is math:
        return getattr(_MATH, thing.__name__)
    if type(thing) is MethodType:
        return MethodType(with_traced_math(thing.__func__, copies), thing.__self__)
    if type(thing) is not FunctionType or id(thing) in copies:
        return copies.get(id(thing), thing)
    code, scope, closure = thing.__code__, thing.__globals__, thing.__closure__ or ()
    if (is_trusted := is_trusted_code(code, scope)) and not closure:
        return thing
    scope, cells = scope if is_trusted else scope.copy(), tuple([CellType() for _ in closure])
    copy = copies[id(thing)] = FunctionType(code, scope, thing.__name__, thing.__defaults__, cells)
    copy.__kwdefaults__, copy.__dict__ = thing.__kwdefaults__, vars(thing)
    for new, old in zip(cells, closure, strict=True):
        with suppress(ValueError):  # It is empty.
            new.cell_contents = with_traced_math(old.cell_contents, copies)
    names = () if is_trusted else {name for inner in with_inner(code) for name in inner.co_names}
    for name in scope.keys() & names:
        scope[name] = with_traced_math(scope[name], copies)
    return copy
