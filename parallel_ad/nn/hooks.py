"""Functions that run before and after a Module's `forward`."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

from parallel_ad.core.tensor import Value, not_replayed
from parallel_ad.runtime import sync

# Guards the replacement of any Module's `_hooks`. A call reads that tuple without it.
_lock = sync.make_lock()


class Hook(NamedTuple):
    function: Callable[..., Any]
    before: bool
    with_kwargs: bool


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
) -> Value:
    for hook in hooks:
        if hook.before and hook.with_kwargs:
            if (changed := hook.function(module, args, options)) is not None:
                args, options = changed
        elif hook.before and (changed := hook.function(module, args)) is not None:
            args = changed if isinstance(changed, tuple) else (changed,)
    output = module.forward(*args, **options)
    for hook in hooks:
        if not hook.before:
            given = (args, options) if hook.with_kwargs else (args,)
            if (changed := hook.function(module, *given, output)) is not None:
                output = changed
    return output
