"""Builds the C extension. It is optional: without a compiler, plans replay in Python."""

import sys
import sysconfig
import tomllib
from glob import glob
from pathlib import Path

import numpy as np
from setuptools import Extension, setup

project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))
requirements = project["dependency-groups"]["runtime"]
# No release of safetensors has a wheel for free-threaded Python, and no marker can select that.
if sysconfig.get_config_var("Py_GIL_DISABLED"):
    requirements = [
        f"{line},>=0.9.0rc1" if line.startswith("safetensors") else line for line in requirements
    ]

setup(
    install_requires=requirements,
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
    ],
)
