"""Makes `import parallel_ad.numpy.linalg`, and the like at any depth, give NumPy's own module."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType


def _numpys_name(name: str) -> str:
    return name.removeprefix("parallel_ad.")


class _Submodules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        is_numpys = name.startswith("parallel_ad.numpy.") and find_spec(_numpys_name(name))
        return ModuleSpec(name, self) if is_numpys else None

    def exec_module(self, module: ModuleType) -> None:
        # An import gives whatever `sys.modules` holds after this.
        sys.modules[module.__name__] = importlib.import_module(_numpys_name(module.__name__))


def install() -> None:
    # First, or Python would run the files in NumPy's folders again under the new names.
    sys.meta_path.insert(0, _Submodules())
