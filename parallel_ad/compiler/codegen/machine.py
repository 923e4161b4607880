"""LLVM, through llvmlite: text in, the address of machine code out."""

import functools
import hashlib
import importlib.util
import os
from typing import Any

from parallel_ad.native import extension
from parallel_ad.threads import sync

#: What a kernel's function is called in its text.
ENTRY = "@kernel"
_CAPPED_CPUS = {"avx2": "x86-64-v3", "baseline": "x86-64"}

_lock = sync.make_lock()  # Guards LLVM, whose state a fork must not catch half changed.
sync.hold_across_fork(_lock)
_addresses: dict[bytes, int] = {}


@functools.cache
def is_available() -> bool:
    wanted = os.environ.get("PARALLEL_AD_CODEGEN") != "0"
    return wanted and bool(extension) and importlib.util.find_spec("llvmlite") is not None


def vector_bytes() -> int:
    return {"avx512": 64, "avx2": 32}.get(extension.instruction_set, 16)


def address_of(text: str) -> int:
    """Each text is compiled once, and its code is kept for the life of the process."""
    digest = hashlib.blake2b(text.encode(), digest_size=16).digest()

    def compile_once() -> int:
        if digest not in _addresses:
            _addresses[digest] = _compiler().compile(text, f"parallel_ad_{digest.hex()}")
        return _addresses[digest]

    return _addresses.get(digest) or sync.holding([_lock], compile_once)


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
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._machine)
        self._builder = llvm.create_pass_builder(
            self._machine, llvm.create_pipeline_tuning_options(speed_level=0)
        )
        # The text is already free of repeated, invariant and dead work, and is vectorised.
        self._passes = llvm.create_new_module_pass_manager()
        self._passes.add_sroa_pass()

    def compile(self, text: str, name: str) -> int:
        with self._llvm.parse_assembly(text.replace(ENTRY, f"@{name}")) as module:
            module.triple = self._machine.triple
            module.data_layout = str(self._machine.target_data)
            module.verify()
            self._passes.run(module, self._builder)
            code = self._machine.emit_object(module)
        self._engine.add_object_file(self._llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        return int(self._engine.get_function_address(name))


_compiler = functools.cache(_Compiler)
