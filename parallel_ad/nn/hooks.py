"""Functions that run before and after a Module's `forward`."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

from parallel_ad.core.tensor import not_replayed
from parallel_ad.runtime import sync

# Guards the replacement of any Module's `_hooks`. A call reads that tuple without it.
_lock = sync.make_lock()


class Hook(NamedTuple):
    function: Callable[..., Any]
    before: bool
    with_kwargs: bool

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a plain tuple, so that a pickle names no private class."""
        return tuple, ([*self],)


class HookHandle:
    """Removes its hook on `remove()`, on a call, or at the end of a `with` block."""

    def __init__(self, module: object, hook: Hook, prepend: bool) -> None:
        if not callable(hook.function):
            raise TypeError(f"A hook must be a function, not {type(hook.function).__name__}.")
        self._module, self._hook = module, hook
        self._change(lambda hooks: (hook, *hooks) if prepend else (*hooks, hook))

    def remove(self) -> None:
        self._change(lambda hooks: tuple(hook for hook in hooks if hook is not self._hook))

    __call__ = remove

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _change(self, change: Callable[[tuple[Hook, ...]], tuple[Hook, ...]]) -> None:
        not_replayed("adds or removes a forward hook")
        attributes = vars(self._module)
        with _lock:
            attributes["_hooks"] = change(attributes.get("_hooks", ()))


def call_with_hooks(
    module: Any, hooks: tuple[Hook, ...], args: tuple[Any, ...], options: dict[str, Any]
) -> object:
    for hook, before, with_kwargs in hooks:
        if before and with_kwargs:
            if (changed := hook(module, args, options)) is not None:
                args, options = changed
        elif before and (changed := hook(module, args)) is not None:
            args = changed if isinstance(changed, tuple) else (changed,)
    output = module.forward(*args, **options)
    for hook, before, with_kwargs in hooks:
        given = (args, options) if with_kwargs else (args,)
        if not before and (changed := hook(module, *given, output)) is not None:
            output = changed
    return output
