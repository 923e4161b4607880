"""Random functions with state, threads, branches and exceptions mean the same under jit."""

import pytest
from stateful.generator import USUAL_SEEDS, generate
from stateful.shrink import failure_of, shrunk

pytestmark = pytest.mark.timeout(600)
_SHARE = 100


@pytest.mark.parametrize("first", USUAL_SEEDS[::_SHARE])
def test_programs_agree_with_plain_python(first):
    for program in map(generate, range(first, first + _SHARE)):
        if (error := failure_of(program)) is not None:
            small = shrunk(program, seconds=30)
            pytest.fail(f"{small}\n{failure_of(small) or error}", pytrace=False)
