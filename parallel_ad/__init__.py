"""Thread-parallel reverse-mode automatic differentiation for NumPy."""

from typing import TYPE_CHECKING

from parallel_ad.core.dispatch import implements as _implements
from parallel_ad.core.mode import no_grad
from parallel_ad.core.operation import Operation
from parallel_ad.core.sparse_gradient import SparseGradient
from parallel_ad.core.tensor import Parameter, Tensor
from parallel_ad.engine.anomaly import detect_anomaly
from parallel_ad.engine.backward import backward
from parallel_ad.errors import AnomalyError, GraphError, GraphFreedError, TraceError
from parallel_ad.old_names import install as _serve_old_names
from parallel_ad.ops.creation import array, from_dlpack
from parallel_ad.public_names import publish as _publish
from parallel_ad.runtime.blas import threaded_blas
from parallel_ad.runtime.engine import Engine, get_workers, set_workers
from parallel_ad.runtime.imports import import_module as _import_module
from parallel_ad.state.effects import snapshot
from parallel_ad.state.randomness import seed
from parallel_ad.transforms.reverse import grad, value_and_grad, vjp
from parallel_ad.version import __version__ as __version__

# The array API imports the whole library, so Tensor cannot import it, and gets it from here.
_implements("__array_namespace__")(lambda: _import_module(f"{__name__}.array_api"))
_serve_old_names()

__all__ = [
    "AnomalyError",
    "DataLoader",
    "Engine",
    "GraphError",
    "GraphFreedError",
    "Operation",
    "Parameter",
    "SparseGradient",
    "Tensor",
    "TraceError",
    "architecture",
    "array",
    "associative_scan",
    "backward",
    "checkpoint",
    "cond",
    "custom_jvp",
    "custom_vjp",
    "data_parallel",
    "detect_anomaly",
    "distributed",
    "draw",
    "fori_loop",
    "from_dlpack",
    "get_workers",
    "grad",
    "hessian",
    "hvp",
    "integrate",
    "jacfwd",
    "jacobian",
    "jacrev",
    "jit",
    "jvp",
    "linalg",
    "linearize",
    "load",
    "load_checkpoint",
    "nn",
    "no_grad",
    "optim",
    "optimize",
    "per_sample_grad",
    "profile",
    "random",
    "save",
    "save_checkpoint",
    "scan",
    "seed",
    "set_workers",
    "snapshot",
    "sparse",
    "special",
    "stats",
    "stop_gradient",
    "switch",
    "testing",
    "threaded_blas",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
_publish(__name__)

# These are imported on first use, since few programs need them all. So are the submodules.
_HOMES = {
    "compiler.jit": "jit",
    "drawing": "draw",
    "profiling.profile": "profile",
    "sharding.data_parallel": "data_parallel",
    "storage": "DataLoader load load_checkpoint save save_checkpoint",
    "transforms.associative_scan": "associative_scan",
    "transforms.checkpoint": "checkpoint",
    "transforms.cond": "cond",
    "transforms.custom.functions": "custom_jvp custom_vjp stop_gradient",
    "transforms.forward": "jvp linearize",
    "transforms.jacobians": "hessian hvp jacfwd jacobian jacrev",
    "transforms.per_sample": "per_sample_grad",
    "transforms.scan": "scan",
    "transforms.switch": "switch",
    "transforms.vmap": "vmap",
    "transforms.while_loop": "fori_loop while_loop",
}

if TYPE_CHECKING:
    from parallel_ad import (
        architecture,
        distributed,
        integrate,
        linalg,
        nn,
        optim,
        optimize,
        random,
        sparse,
        special,
        stats,
        testing,
    )
    from parallel_ad.compiler.jit import jit
    from parallel_ad.drawing import draw
    from parallel_ad.profiling.profile import profile
    from parallel_ad.sharding.data_parallel import data_parallel
    from parallel_ad.storage import DataLoader, load, load_checkpoint, save, save_checkpoint
    from parallel_ad.transforms.associative_scan import associative_scan
    from parallel_ad.transforms.checkpoint import checkpoint
    from parallel_ad.transforms.cond import cond
    from parallel_ad.transforms.custom.functions import custom_jvp, custom_vjp, stop_gradient
    from parallel_ad.transforms.forward import jvp, linearize
    from parallel_ad.transforms.jacobians import hessian, hvp, jacfwd, jacobian, jacrev
    from parallel_ad.transforms.per_sample import per_sample_grad
    from parallel_ad.transforms.scan import scan
    from parallel_ad.transforms.switch import switch
    from parallel_ad.transforms.vmap import vmap
    from parallel_ad.transforms.while_loop import fori_loop, while_loop
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        for home, names in _HOMES.items():
            if name in names.split():
                globals()[name] = getattr(_import_module(f"{__name__}.{home}"), name)
                _publish(__name__)
                return globals()[name]
        return _import_module(f"{__name__}.{name}")

    def __dir__():
        return sorted({*globals(), *__all__})
