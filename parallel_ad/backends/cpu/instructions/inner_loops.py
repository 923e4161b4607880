"""Which instructions the C runner can perform, by calling a ufunc's inner loop."""

import functools

import numpy as np

from parallel_ad.arrays import DType
from parallel_ad.backends.cpu.instructions.program import Generated, Instruction, Routine
from parallel_ad.kernels.factors import CALLING_LAPACK
from parallel_ad.kernels.kernel import Kernel
from parallel_ad.kernels.lu import is_limited_per_thread
from parallel_ad.kernels.products import MADE_OF_PRODUCTS
from parallel_ad.native import IS_BUILT
from parallel_ad.runtime import blas


@functools.cache
def native_loop(routine: Routine, dtypes: tuple[DType, ...]) -> tuple[np.ufunc, int] | None:
    """The ufunc and the index of its inner loop for these operands, if the runner can call one."""
    ufunc = routine.ufunc if isinstance(routine, Kernel) else routine
    if not IS_BUILT or not isinstance(ufunc, np.ufunc):
        return None
    if calls_blas(ufunc, dtypes[0]) and any(map(is_limited_per_thread, blas.describe())):
        return None
    for index, types in enumerate(ufunc.types):
        if tuple(map(np.dtype, types.replace("->", ""))) == dtypes:
            return ufunc, index
    return None


def calls_blas(ufunc: np.ufunc, dtype: DType) -> bool:
    name = ufunc.__name__
    return name in CALLING_LAPACK or (name in MADE_OF_PRODUCTS and dtype.kind == "c")


def loop_of(step: Instruction) -> tuple[np.ufunc, int] | None:
    if step.stands_alone or type(step.routine) is Generated:
        return None
    return native_loop(step.routine, tuple([view.dtype for view in step.operands]))
