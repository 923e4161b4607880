"""Modules that hold other modules in order."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

from parallel_ad.core.tensor import Value
from parallel_ad.nn.module import Module

Layer = Callable[..., Any]


class ModuleList(Module):
    """A list of layers. A plain list does as well; this one keeps PyTorch code unchanged."""

    def __init__(self, modules: Iterable[Layer] = ()) -> None:
        self._layers: dict[str, Layer] = {}
        self.extend(modules)

    def append(self, module: Layer) -> Self:
        position = len(self)
        while str(position) in self._layers:  # A slice keeps the names that its layers had.
            position += 1
        self._put(str(position), module)
        return self

    def extend(self, modules: Iterable[Layer]) -> Self:
        for module in list(modules):
            self.append(module)
        return self

    def __len__(self) -> int:
        return len(self._layers)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self._layers.values())

    def __getitem__(self, index: int | str | slice) -> Any:
        if not isinstance(index, slice):
            return self._layers[self._name_at(index)]
        part = Sequential() if isinstance(self, Sequential) else ModuleList()
        part._layers, part._training = dict(list(self._layers.items())[index]), self._training
        return part

    def __setitem__(self, index: int | str, module: Layer) -> None:
        self._put(self._name_at(index), module)

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["_layers"][name]
        except KeyError:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.") from None

    def __setattr__(self, name: str, value: object) -> None:
        # `model.head = layer` replaces the layer of that name.
        if name in vars(self).get("_layers", ()) and callable(value):
            self._put(name, value)
        else:
            super().__setattr__(name, value)

    def _name_at(self, index: int | str) -> str:
        return index if isinstance(index, str) else list(self._layers)[index]

    def _put(self, name: str, module: Layer) -> None:
        if isinstance(module, type) or not callable(module):
            raise TypeError(
                f"{type(self).__name__} holds Modules or functions, not {module!r}. "
                "Write `ReLU()` for `ReLU`, and `Sequential(*layers)` for a list."
            )
        self._layers = {**self._layers, name: module}  # A new dict, as a call may be under way.

    def _members(self) -> Iterable[tuple[str, object]]:
        others = [(name, member) for name, member in super()._members() if name != "_layers"]
        return [*self._layers.items(), *others]


class Sequential(ModuleList):
    """Calls its layers, which are Modules or plain functions, one after another.

    Pass them as arguments, or as one dict that names them.
    """

    def __init__(self, *layers: Layer | Mapping[str, Layer]) -> None:
        super().__init__()
        for layer in layers:
            if isinstance(layer, Mapping):
                for name, named in layer.items():
                    if name in self._layers:
                        raise ValueError(f"Sequential has two layers named {name!r}; rename one.")
                    self._put(name, named)
            else:
                self.append(layer)

    def forward(self, x: Value) -> Value:
        for layer in self:
            x = layer(x)
        return x
