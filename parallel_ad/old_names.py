"""Lets `pickle.load` find what commit a0170d9 stored under paths that have since moved.

A pickle imports a module and takes one name from it. For a module that is gone, a finder makes an
empty one that knows only the names in this table.
"""

import pkgutil
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType

from parallel_ad.core.tensor import Tensor
from parallel_ad.state.tables import as_table

#: For each old module: its stored names, and the module that has them now, followed by a colon
#: and the new name if that differs. All are in the package.
OLD_NAMES = {
    "architecture.plan": {
        **dict.fromkeys(["Earlier", "Read", "Repeat", "Site"], "architecture.network_plan"),
        "Instruction": "architecture.network_plan:NetworkInstruction",
        "Plan": "architecture.network_plan:NetworkPlan",
        "Tap": "architecture.network_plan:GradientTap",
    },
    "architecture.template": {
        **dict.fromkeys(["Entry", "Template"], "architecture.architecture_file"),
        "Loop": "architecture.architecture_file:LayerLoop",
    },
    "architecture.wiring": {
        **dict.fromkeys(["Constant", "Input", "Reference"], "architecture.wiring_file"),
        **dict.fromkeys(["Weight", "Wiring"], "architecture.wiring_file"),
        "Stack": "architecture.wiring_file:StackOf",
    },
    "compiler.cache.jit": {"jit": "", "Compiled": "compiler.jit"},
    "graph.effects": {"snapshot": ""},
    "graph.layouts": {"TorchState": "state.torch_layouts"},
    "graph.mode": {"no_grad": ""},
    "graph.operation": {"Operation": ""},
    "graph.randomness": {"seed": ""},
    "graph.sparse_gradient": {"SparseGradient": ""},
    "graph.tables": {"_restore_table": "old_names"},
    "graph.tensor": {"Parameter": "", "Tensor": "", "_restore": ":Tensor._restore"},
    "graph.views": {"_view_of": "core.views"},
    "optim.iterations": {"Moment": "old_names", "Pace": "old_names"},
    "runtime.pool": {"Engine": "", "get_workers": "", "set_workers": ""},
    "solvers.equations": {"bisect": "optimize", "fixed_point": "optimize", "root": "optimize"},
    "threads.blas": {"threaded_blas": ""},
    "transforms.data_parallel": {"data_parallel": ""},
}
_OLD_PACKAGES = ("compiler.cache", "graph", "threads")
_SERVED = {f"parallel_ad.{old}": OLD_NAMES.get(old, {}) for old in (*OLD_NAMES, *_OLD_PACKAGES)}


def _restore_table(restore: Callable[..., Tensor], *arguments: object) -> Tensor:
    return as_table(restore(*arguments))


class _OldTuple(tuple[object, ...]):
    """Stands for a named tuple that no longer exists."""

    def __new__(cls, *fields: object) -> "_OldTuple":
        return super().__new__(cls, fields)


Moment = Pace = _OldTuple


def _look_up(module: str, name: str) -> object:
    if name not in _SERVED[module]:
        raise AttributeError(f"The module {module!r} has moved, and {name!r} is not served there.")
    home, _, new_name = _SERVED[module][name].partition(":")
    home = f"parallel_ad.{home}".rstrip(".")
    while module in _SERVED:  # Importing a module has made it an attribute of its parent.
        module, _, child = module.rpartition(".")
        vars(sys.modules[module]).pop(child, None)
    return pkgutil.resolve_name(f"{home}:{new_name or name}")


class _Finder:
    """A finder and a loader, as `importlib.abc` describes them. That module is slow to import."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in _SERVED:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_look_up, module.__name__)


def install() -> None:
    sys.meta_path.insert(0, _Finder())
