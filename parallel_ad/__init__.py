"""Thread-parallel reverse-mode automatic differentiation for NumPy."""

import importlib
from typing import Any

from parallel_ad import linalg, nn
from parallel_ad.engine.anomaly import detect_anomaly
from parallel_ad.engine.backward import backward
from parallel_ad.errors import AnomalyError, GraphError, GraphFreedError, TraceError
from parallel_ad.graph.effects import snapshot
from parallel_ad.graph.mode import no_grad
from parallel_ad.graph.operation import Operation
from parallel_ad.graph.randomness import seed
from parallel_ad.graph.tensor import Parameter, Tensor
from parallel_ad.threads.blas import threaded_blas
from parallel_ad.threads.pool import Engine, get_workers, set_workers
from parallel_ad.transforms.reverse import grad, value_and_grad, vjp

__version__ = "0.1.0"

__all__ = [
    "AnomalyError",
    "Engine",
    "GraphError",
    "GraphFreedError",
    "Operation",
    "Parameter",
    "Tensor",
    "TraceError",
    "backward",
    "detect_anomaly",
    "get_workers",
    "grad",
    "linalg",
    "nn",
    "no_grad",
    "seed",
    "set_workers",
    "snapshot",
    "threaded_blas",
    "value_and_grad",
    "vjp",
]

# Imported on first use, so that `import parallel_ad` stays quick.
_MODULES = ("architecture", "distributed", "optim", "special", "testing")
_FUNCTIONS = {
    "array": "ops.creation",
    "checkpoint": "transforms.checkpoint",
    "data_parallel": "transforms.data_parallel",
    "draw": "drawing",
    "hessian": "transforms.jacobians",
    "hvp": "transforms.jacobians",
    "jacobian": "transforms.jacobians",
    "jit": "compiler.jit",
    "jvp": "transforms.forward",
    "load": "storage",
    "load_checkpoint": "storage",
    "per_sample_grad": "transforms.per_sample",
    "profile": "profiling.profile",
    "save": "storage",
    "save_checkpoint": "storage",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _FUNCTIONS:
        return getattr(importlib.import_module(f"{__name__}.{_FUNCTIONS[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
