"""How long generated code lives, and what happens where there can be none."""

import ctypes
import gc
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.backends.cpu.codegen import launches, machine


def adding(number):
    return machine.machine_code(
        f"define i64 {machine.ENTRY}(i64 %x) {{\n%y = add i64 %x, {number}\nret i64 %y\n}}"
    )


def call(code, x):
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(code.address)(x)


def executable_bytes():
    lines = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    spans = [line[0].split("-") for line in lines if "x" in line[1] and len(line) == 5]
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_code_is_unloaded_once_nothing_holds_it_and_no_sooner():
    gc.collect()
    first = adding(-1)
    before = executable_bytes()
    codes = [adding(k) for k in range(70)]
    assert executable_bytes() > before
    assert adding(5) is codes[5]
    kept = codes[40]
    del codes
    adding(-1)
    assert executable_bytes() <= before + 2**16
    assert (call(first, 2), call(kept, 2), call(adding(5), 2)) == (1, 42, 7)


def test_a_runner_holds_its_code_and_nothing_else_does(always, monkeypatch):
    made, runners = [], []
    monkeypatch.setattr(launches, "_compiled", launches._compiled.__wrapped__)

    class Noted(machine.MachineCode):
        def __init__(self, address):
            super().__init__(address)
            made.append(weakref.ref(self))

    monkeypatch.setattr(machine, "MachineCode", Noted)
    make = machine.extension.Plan
    monkeypatch.setattr(
        machine.extension, "Plan", lambda *args: runners.append(make(*args)) or runners[-1]
    )
    pad.jit(lambda x: np.exp(x * 0.8125) + x)(np.ones(777))
    gc.collect()
    assert made and all(code() for code in made)
    runners.clear()
    gc.collect()
    assert not any(code() for code in made)


PRELUDE = """
import ctypes, sys
import numpy as np
import parallel_ad as pad

def function(u):
    return np.log1p((np.pad(np.tanh(u), 1)[2:, 1:-1] * u + u) ** 2).sum()

compiled = pad.jit(function)

def is_generated(columns):
    u = np.random.default_rng(0).normal(size=(300, columns))
    assert np.isclose(compiled(u), function(u))
    return "fused" in compiled.plan(u)
"""
NO_LIBRARY = """
def refusing(self, name, *args, load=ctypes.CDLL.__init__, **options):
    if "llvmlite" in str(name):
        raise OSError("cannot open shared object file")
    load(self, name, *args, **options)

ctypes.CDLL.__init__ = refusing
assert not is_generated(300)
"""
# PR_SET_MDWE, which systemd's MemoryDenyWriteExecute sets. Linux has it from 6.3.
DENY = "if ctypes.CDLL(None).prctl(65, *map(ctypes.c_ulong, [1, 0, 0, 0])): sys.exit(77)\n"
CASES = {
    "LLVM does not load": NO_LIBRARY,
    "denied from the start": f"{DENY}assert not is_generated(300)",
    "denied later": f"assert is_generated(300)\n{DENY}"
    "assert not is_generated(301) and not is_generated(302) and is_generated(300)",
}


@pytest.mark.skipif(sys.platform != "linux", reason="prctl")
@pytest.mark.parametrize("case", CASES)
def test_plans_run_without_generated_code_where_there_can_be_none(case):
    command = [sys.executable, "-c", PRELUDE + CASES[case]]
    done = subprocess.run(command, cwd=Path(pad.__path__[0]).parent, capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip("this system cannot deny executable memory")
    assert (done.returncode, done.stderr) == (0, "")
