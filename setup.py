"""Builds the C extension. It is optional: without a compiler, plans replay in Python."""

import sys
from glob import glob

import numpy as np
from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "parallel_ad.native._extension",
            sources=sorted(glob("parallel_ad/native/*.c")),
            depends=sorted(glob("parallel_ad/native/*.h")),
            include_dirs=[np.get_include()],
            extra_compile_args=["-O3", "-g0", "-std=gnu11", "-fno-math-errno", "-Wno-psabi"],
            libraries=["synchronization"] if sys.platform == "win32" else [],
            optional=True,
        )
    ]
)
