"""What `import parallel_ad` leaves for later, each in a new process."""

import os
import subprocess
import sys

import pytest


def run(code):
    subprocess.run([sys.executable, "-W", "error", "-c", code], check=True)


def test_the_compiler_and_the_layers_wait_for_their_first_use():
    run("""
import sys, parallel_ad as pad
assert not {"parallel_ad.compiler", "parallel_ad.nn", "llvmlite", "scipy"} & set(sys.modules)
assert set(pad.__all__) <= set(dir(pad))
""")


def test_threads_may_make_first_uses_at_once():
    run("""
import parallel_ad as pad
from concurrent.futures import ThreadPoolExecutor
names = ["nn", "optim", "jit", "load", "stats", "scan", "vmap", "integrate", "optimize", "profile"]
found = list(ThreadPoolExecutor(len(names)).map(lambda name: getattr(pad, name), names))
assert found == [getattr(pad, name) for name in names]
""")


def test_a_first_use_inside_a_compiled_function_does_not_delay_its_replay():
    run("""
import numpy as np, parallel_ad as pad
function = pad.jit(lambda x: pad.stats.norm.logpdf(x))
assert len({function(np.ones(2))[0] for _ in range(3)}) == 1
assert "replayed: 1" in function.explain()
""")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_finds_whole_what_another_thread_was_importing_at_the_fork():
    run("""
import os, signal, sys, threading, time, warnings, parallel_ad as pad
warnings.filterwarnings("ignore", "This process")
begun = threading.Event()
def audit(event, arguments):
    if event == "import" and arguments[0] == "parallel_ad.nn.layers":
        begun.set()
        time.sleep(0.3)
sys.addaudithook(audit)
threading.Thread(target=lambda: pad.nn).start()
assert begun.wait(60)
if (child := os.fork()) == 0:
    signal.alarm(10)
    os._exit(int(pad.nn.relu(-1.0)))
assert os.waitpid(child, 0)[1] == 0
""")
