"""Builds the C extension with a sanitizer, and runs compiled workloads on it. Any report fails.

    python stress/sanitize.py thread     # ThreadSanitizer: the runner's synchronisation
    python stress/sanitize.py address    # AddressSanitizer and UBSan: its memory, native tests too

Needs Linux and GCC with its sanitizer libraries. The build goes to a scratch folder.
"""

import argparse
import platform
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from building import build, copy_package, instruction_sets

HERE = Path(__file__).resolve().parent
TESTS = HERE.parent / "tests"
SANITIZERS = {"thread": ("thread", "libtsan.so"), "address": ("address,undefined", "libasan.so")}
OPTIONS = {
    # Python and NumPy are not instrumented, so what they do inside libc says nothing of races.
    "TSAN_OPTIONS": "halt_on_error=1 ignore_noninstrumented_modules=1",
    "ASAN_OPTIONS": "detect_leaks=0 malloc_context_size=2",  # Python frees little at exit.
    "UBSAN_OPTIONS": "print_stacktrace=1",
    "PYTHONMALLOC": "malloc",  # Python's own allocator would hide the use of a freed object.
}
NATIVE_TESTS = [
    "kernels",
    "runtime/test_scheduler.py",
    "compiler/test_lookups.py",
    "compiler/test_runner.py",
    "embeddings/test_in_place.py",
    "engine/test_backward.py",
    "engine/test_thread_settings.py",
    "core/test_overwritten.py",
    "scientific/test_lapack.py",
    "scientific/test_sparse.py",
]
# The first two run pytest again. The others are long, and reach no C that the rest does not.
LEFT_OUT = ["python_replay", "narrower", "any_index", "shape5", "small_arrays_leave"]
LEFT_OUT += ["(test_pieces and f8)"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sanitizer", choices=SANITIZERS)
    sanitizer, runtime = SANITIZERS[parser.parse_args().sanitizer]
    located = subprocess.check_output(["gcc", f"-print-file-name={runtime}"], text=True).strip()
    if not Path(located).is_absolute():
        parser.error(f"GCC has no {runtime}. Install its sanitizer libraries.")
    # A sanitizer reserves terabytes that it never touches.
    resource.setrlimit(resource.RLIMIT_DATA, [resource.getrlimit(resource.RLIMIT_DATA)[1]] * 2)
    with tempfile.TemporaryDirectory() as scratch:
        print(f"Building with -fsanitize={sanitizer}", flush=True)
        flags = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-Og", "-g1"]
        build(copy_package(Path(scratch)), flags, every_instruction_set=sanitizer != "thread")
        settings = {"LD_PRELOAD": located, "PYTHONPATH": scratch, "PARALLEL_AD_NATIVE": "1"}
        settings |= {**OPTIONS, "OPENBLAS_NUM_THREADS": "1"}
        command = ["env", *(f"{name}={value}" for name, value in settings.items())]
        if sanitizer == "thread":  # It needs addresses that newer kernels hand out at random.
            command = ["setarch", platform.machine(), "-R", *command]
        runs: list[list[str | Path]] = [[sys.executable, HERE / "compiled_workloads.py"]]
        if sanitizer != "thread":
            # A report ends the process, and would be lost if pytest had captured its descriptor.
            pytest = [sys.executable, "-m", "pytest", "-q", "--capture=sys"]
            pytest += ["-k", " and ".join(f"not {name}" for name in LEFT_OUT)]
            runs.append([*pytest, *(TESTS / name for name in NATIVE_TESTS)])
            runs += [
                [f"PARALLEL_AD_SIMD={name}", *pytest, TESTS / "kernels"]
                for name in instruction_sets()[1:]
            ]
        status = any(subprocess.run([*command, *run], cwd=scratch).returncode for run in runs)
    print("FAILED" if status else "The sanitizer found nothing.")
    return int(status)


if __name__ == "__main__":
    sys.exit(main())
