import pytest
from transforms import programs


@pytest.mark.parametrize("seed", range(36))
def test_compiled_equals_eager_with_the_same_bits_for_any_workers(seed):
    programs.check(seed, depth=2 + seed % 2)
