"""NumPy, except that `zeros`, `array` and their kin make arrays that can hold a graph.

Write `import parallel_ad.numpy as np`. Every name that creation.py does not define is NumPy's own.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from numpy import *  # noqa: F403
else:
    import numpy as _numpy

    from parallel_ad.numpy.creation import REPLACEMENTS as _REPLACEMENTS
    from parallel_ad.numpy.submodules import install as _serve_submodules

    __all__ = list(_numpy.__all__)
    globals().update({name: x for name, x in vars(_numpy).items() if name in __all__})
    globals().update(_REPLACEMENTS)
    _serve_submodules()

    def __getattr__(name):
        """What NumPy imports on first use, and its advice on names that it has dropped."""
        return getattr(_numpy, name)

    def __dir__():
        return dir(_numpy)
