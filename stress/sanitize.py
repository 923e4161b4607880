"""Builds the C extension with a sanitizer, and runs compiled workloads on it.

    python stress/sanitize.py thread     # ThreadSanitizer: the runner's synchronisation
    python stress/sanitize.py address    # AddressSanitizer and UBSan: its memory

Needs Linux and GCC with its sanitizer libraries. The build goes to a scratch folder.
"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
SANITIZERS = {"thread": ("thread", "libtsan.so"), "address": ("address,undefined", "libasan.so")}
OPTIONS = {
    # Python and NumPy are not instrumented, so what they do inside libc says nothing of races.
    "TSAN_OPTIONS": "halt_on_error=1 ignore_noninstrumented_modules=1",
    "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little at exit.
    "UBSAN_OPTIONS": "halt_on_error=1 print_stacktrace=1",
}


def build(native: Path, sanitizer: str) -> None:
    gcc = ["gcc", f"-fsanitize={sanitizer}", "-O1", "-g", "-fPIC", "-std=gnu11", "-Wno-psabi"]
    gcc += [f"-I{sysconfig.get_path('include')}", f"-I{np.get_include()}"]

    def compile_one(source: Path) -> Path:
        subprocess.run([*gcc, "-c", source, "-o", source.with_suffix(".o")], check=True)
        return source.with_suffix(".o")

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, native.glob("*.c")))
    library = native / f"_extension{sysconfig.get_config_var('EXT_SUFFIX')}"
    subprocess.run([*gcc, "-shared", *objects, "-o", library], check=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sanitizer", choices=SANITIZERS)
    sanitizer, runtime = SANITIZERS[parser.parse_args().sanitizer]
    located = subprocess.check_output(["gcc", f"-print-file-name={runtime}"], text=True).strip()
    if not Path(located).is_absolute():
        parser.error(f"GCC has no {runtime}. Install its sanitizer libraries.")
    with tempfile.TemporaryDirectory() as scratch:
        package = Path(scratch, "parallel_ad")
        shutil.copytree(HERE.parent / package.name, package, ignore=shutil.ignore_patterns("*.so"))
        print(f"Building with -fsanitize={sanitizer}", flush=True)
        build(package / "native", sanitizer)
        settings = {"LD_PRELOAD": located, "PYTHONPATH": scratch, "PARALLEL_AD_NATIVE": "1"}
        settings |= {**OPTIONS, "OPENBLAS_NUM_THREADS": "1"}
        command = ["env", *(f"{name}={value}" for name, value in settings.items())]
        command += [sys.executable, HERE / "compiled_workloads.py"]
        if sanitizer == "thread":  # It needs addresses that newer kernels hand out at random.
            command = ["setarch", platform.machine(), "-R", *command]
        status = subprocess.run(command, cwd=scratch).returncode
    print("FAILED" if status else "The sanitizer found nothing.")
    return int(status != 0)


if __name__ == "__main__":
    sys.exit(main())
