"""Networks from the JSON architecture files of ParallelReverseAutoDiff (PRAD)."""

from parallel_ad.architecture import (  # noqa: F401  (they register)
    deep_operations,
    operations,
    tiled_operations,
    vector_operations,
)
from parallel_ad.architecture.faults import ArchitectureError
from parallel_ad.architecture.loading import Report, check, load
from parallel_ad.architecture.network import Network
from parallel_ad.architecture.registry import register
from parallel_ad.public_names import publish

__all__ = ["ArchitectureError", "Network", "Report", "check", "load", "register"]
publish(__name__)
