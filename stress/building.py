"""Builds a copy of the package's C extension with GCC, with flags of one's choice."""

import os
import shutil
import subprocess
import sysconfig
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

PACKAGE = Path(__file__).resolve().parents[1] / "parallel_ad"
# With the kernels inlined and unrolled, it would take many times as long to compile.
_GCC = ["gcc", "-fPIC", "-std=gnu11", "-Dalways_inline=unused", "-Wno-psabi"]
_GCC += [f"-I{sysconfig.get_path('include')}", f"-I{np.get_include()}"]


def copy_package(folder: Path) -> Path:
    return shutil.copytree(PACKAGE, folder / PACKAGE.name, ignore=shutil.ignore_patterns("*.so"))


def compile_one(source: Path, flags: Sequence[str]) -> None:
    subprocess.run([*_GCC, *flags, "-c", source, "-o", source.with_suffix(".o")], check=True)


def link(package: Path, flags: Sequence[str]) -> None:
    library = package / "native" / f"_extension{sysconfig.get_config_var('EXT_SUFFIX')}"
    objects = package.glob("native/*.o")
    subprocess.run([*_GCC, *flags, "-shared", *objects, "-o", library], check=True)


def _is_unused(source: Path) -> bool:
    """Whether it holds the kernels of an instruction set that this CPU would not choose."""
    features = Path("/proc/cpuinfo").read_text("utf-8").split()
    chosen = "avx512" if "avx512vl" in features else "avx2" if "avx2" in features else "baseline"
    return source.stem.startswith("simd_") and source.stem != f"simd_{chosen}"


def build(package: Path, flags: Sequence[str]) -> None:
    sources = list(package.glob("native/*.c"))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_one, sources, [[] if _is_unused(x) else flags for x in sources]))
    link(package, flags)
