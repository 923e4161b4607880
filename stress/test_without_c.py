"""The promises hold for the Python scheduler and its semaphore too."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from parallel_ad.native import IS_BUILT

SELECTIONS = {
    "permits": ["tests/runtime/test_permits.py", "tests/runtime/test_scheduler.py"],
    "promises": ["stress/test_scenarios.py", "-k", "test_explored or test_on_real_threads"],
    "faults": ["stress/test_faults.py", "tests/engine/test_locks.py"],
}


@pytest.mark.skipif(not IS_BUILT, reason="these tests already run without the extension")
@pytest.mark.timeout(600)
@pytest.mark.parametrize("selection", SELECTIONS)
def test_without_the_extension(selection):
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", *SELECTIONS[selection]],
        cwd=Path(__file__).parents[1],
        env={**os.environ, "PARALLEL_AD_NATIVE": "0"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
