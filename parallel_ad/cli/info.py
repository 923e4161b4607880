"""`parallel-ad info`."""

import argparse
import platform

import numpy as np

from parallel_ad.kernels.lu import load_lapack
from parallel_ad.native import extension
from parallel_ad.runtime import blas
from parallel_ad.runtime.cores import available_cores
from parallel_ad.runtime.engine import get_workers
from parallel_ad.runtime.tasks import gil_enabled
from parallel_ad.version import __version__


def configure(parser: argparse.ArgumentParser) -> None:
    """The command has no options."""


def run(arguments: argparse.Namespace) -> int:
    load_lapack()
    print(f"parallel_ad {__version__}, Python {platform.python_version()}, NumPy {np.__version__}")
    print(f"workers: {get_workers()} ({available_cores()} cores available)")
    for library in (libraries := blas.single_threaded(blas.describe)):
        state = "controlled" if library["num_threads"] == 1 else "not controlled"
        print(f"BLAS: {library['internal_api']} {library['version']}, {state}")
    if not libraries:
        print("BLAS: not controlled (threadpoolctl knows no way to limit it)")
    print(f"GIL: {'enabled' if gil_enabled() else 'disabled'}")
    if extension.instruction_set:
        print(f"native runner: in use, with {extension.instruction_set} kernels")
    else:
        print("native runner: not in use, so compiled functions replay in Python")
    return 0
