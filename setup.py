"""Builds the C extension. It is optional: without a compiler, plans replay in Python."""

import os
import sys
import sysconfig
import tomllib
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path

import numpy as np
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class ParallelBuild(build_ext):
    """Compiles the files of one extension side by side, which setuptools does one at a time."""

    def build_extension(self, extension):
        compile_files = self.compiler.compile

        def compile_in_parallel(sources, **options):
            # The three instruction sets take nearly all the time, so they start first and together.
            sources = sorted(sources, key=lambda source: Path(source).parent.name != "simd")
            with ThreadPoolExecutor(max(os.cpu_count() or 1, 3)) as pool:
                compiled = pool.map(lambda source: compile_files([source], **options), sources)
                return [file for files in compiled for file in files]

        self.compiler.compile = compile_in_parallel
        super().build_extension(extension)


project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))
requirements = project["dependency-groups"]["runtime"]
# No release of safetensors has a wheel for free-threaded Python, and no marker can select that.
if sysconfig.get_config_var("Py_GIL_DISABLED"):
    requirements = [
        f"{line},>=0.9.0rc1" if line.startswith("safetensors") else line for line in requirements
    ]

setup(
    cmdclass={"build_ext": ParallelBuild},
    install_requires=requirements,
    ext_modules=[
        Extension(
            "parallel_ad.native._extension",
            sources=sorted(glob("parallel_ad/native/**/*.c", recursive=True)),
            depends=sorted(glob("parallel_ad/native/**/*.h", recursive=True)),
            include_dirs=[np.get_include()],
            extra_compile_args=["-O3", "-g0", "-std=gnu11", "-fno-math-errno", "-Wno-psabi"],
            libraries=["synchronization"] if sys.platform == "win32" else [],
            optional=True,
        )
    ],
)
