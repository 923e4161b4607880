"""LLVM, through llvmlite: text in, machine code out."""

import functools
import hashlib
import importlib.util
import os
import sys
import weakref
from typing import Any

from parallel_ad.backends.cpu.instructions.program import MachineCode
from parallel_ad.native import extension
from parallel_ad.runtime import sync

#: What a kernel's function is called in its text.
ENTRY = "@kernel"
_CAPPED_CPUS = {"avx2": "x86-64-v3", "baseline": "x86-64"}
# A linker takes 160 KB, and keeps 9 KB for each kernel even after that is unloaded.
_KERNELS_PER_LINKER = 32


class UnavailableError(Exception):
    """LLVM cannot be loaded, or the system does not let memory become executable."""


# Guards LLVM, whose state a fork must not catch half changed, and the three names below.
_lock = sync.make_lock()
sync.hold_across_fork(_lock)
#: By the digest of its text: a kernel's code, and LLVM's handle, whose `close` unloads it.
_loaded: dict[bytes, tuple[weakref.ref[MachineCode], Any]] = {}
# The weak references whose code has been freed. Unloading it in their callback would enter LLVM
# from the garbage collector, in any thread and without the lock.
_freed: list[object] = []
_refused = False


@functools.cache
def _is_installed() -> bool:
    wanted = os.environ.get("PARALLEL_AD_CODEGEN") != "0"
    return (
        wanted
        and bool(extension.instruction_set)
        and importlib.util.find_spec("llvmlite") is not None
    )


def is_available() -> bool:
    """Whether LLVM is installed and has not failed yet. Only `machine_code` really tries it."""
    return _is_installed() and not _refused


def vector_bytes() -> int:
    return {"avx512": 64, "avx2": 32}.get(extension.instruction_set, 16)


def machine_code(text: str) -> MachineCode:
    """Equal texts share their code. Each call unloads the code that nothing holds any more."""
    digest = hashlib.blake2b(text.encode(), digest_size=16).digest()
    found: list[MachineCode] = []
    # An interrupt could part a library from its linker, or be taken for LLVM's failure to load.
    sync.holding([_lock], lambda: sync.uninterrupted(lambda: found.append(_code_of(text, digest))))
    return found[0]


def _code_of(text: str, digest: bytes) -> MachineCode:
    global _refused
    code = _loaded[digest][0]() if digest in _loaded else None
    _unload_unused()
    if code is None:
        try:
            library = _compiler().compile(text)
        except UnavailableError:
            _refused = True
            raise
        code = MachineCode(library[ENTRY[1:]])
        _loaded[digest] = weakref.ref(code, _freed.append), library
    return code


def _unload_unused() -> None:
    if _freed:
        _freed.clear()
        for digest in [digest for digest, (code, _) in _loaded.items() if code() is None]:
            _loaded.pop(digest)[1].close()


@functools.cache
def _compiler() -> "_Compiler":
    try:
        return _Compiler()
    except Exception as error:  # A broken installation can raise nearly anything.
        raise UnavailableError from error


def _is_valid(module: Any) -> bool:
    """LLVM 22's SROA may join vectors before it has loaded them, and emitting that aborts."""
    try:
        module.verify()
    except RuntimeError:
        return False
    return True


class _Compiler:
    def __init__(self) -> None:
        import llvmlite.binding

        llvm: Any = llvmlite.binding
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
        if "sse2" in features:
            if capped := _CAPPED_CPUS.get(extension.instruction_set):
                cpu, features = capped, ""
            # Plain loads are about as fast as these instructions, and on many CPUs much faster.
            features += ",+prefer-no-gather,+prefer-no-scatter"
        target = llvm.Target.from_triple(llvm.get_process_triple())
        self._llvm = llvm
        self._machine = target.create_target_machine(cpu, features.strip(","), opt=2, jit=True)
        self._linker: Any = None
        self._linked = 0
        self._builder = llvm.create_pass_builder(
            self._machine, llvm.create_pipeline_tuning_options(speed_level=0)
        )
        # The text is already free of repeated, invariant and dead work, and is vectorised.
        self._passes = llvm.create_new_module_pass_manager()
        self._passes.add_sroa_pass()

    def compile(self, text: str) -> Any:
        llvm = self._llvm
        # A context keeps every constant that it has seen.
        with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
            module.triple = self._machine.triple
            module.data_layout = str(self._machine.target_data)
            module.verify()
            with module.clone() as promoted:
                self._passes.run(promoted, self._builder)
                code = self._machine.emit_object(promoted if _is_valid(promoted) else module)
        # A process can lose this right at any time, and the linker would then abort it.
        try:
            llvm.check_jit_execution()
        except OSError as error:
            raise UnavailableError from error
        return self._link(code)

    def _link(self, code: bytes) -> Any:
        """Link with ORC, since MCJIT cannot unload code."""
        if self._linked % _KERNELS_PER_LINKER == 0:
            # JITLink keeps code and constants within reach of each other, which ARM needs.
            self._linker = self._llvm.create_lljit_compiler(
                self._machine, use_jit_link=sys.platform != "win32"
            )
        self._linked += 1
        builder = self._llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        library = builder.export_symbol(ENTRY[1:]).link(self._linker, str(self._linked))
        library.linker = self._linker  # It is freed with the last of its libraries.
        return library
