"""Frames and bytecode are read in one module, apart from the packages whose job that is."""

import re
from pathlib import Path

import numpy as np
import pytest

import parallel_ad as pad

PACKAGE = Path(pad.__file__).parent
READS = re.compile(
    r"\b(_getframe|currentframe|f_back|co_code|(walk|extract)_stack|inspect\.stack"
    r"|(import|from) (dis|opcode))\b"
)


def test_no_other_module_walks_the_stack_or_decodes_bytecode():
    readers = {x.relative_to(PACKAGE) for x in PACKAGE.rglob("*.py") if READS.search(x.read_text())}
    others = {x.as_posix() for x in readers if x.parts[0] not in ("observation", "testing")}
    assert others == {"core/introspection.py"}


@pytest.mark.parametrize("module", ["model", "numpy_model", "parallel_ad_demo"])
def test_a_body_keeps_an_unused_check_whatever_its_module_is_called(module):
    scope = {"__name__": module, "np": np}
    exec("def step(total, m):\n    np.linalg.cholesky(m)\n    return total + m.sum(), None", scope)
    compiled = pad.jit(lambda matrices: pad.scan(scope["step"], 0.0, matrices)[0])
    matrices = np.stack([np.eye(2)] * 30)
    assert compiled(matrices) == 60
    matrices[20] *= -1
    with pytest.raises(np.linalg.LinAlgError):
        compiled(matrices)
