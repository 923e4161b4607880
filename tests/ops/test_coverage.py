import json
import operator
from pathlib import Path

import numpy as np
import pytest
import scipy.special
from ops.function_table import PAGE, current_page, names_by_module
from ops.records import all_records

import parallel_ad as pad
from parallel_ad.core.dispatch import IMPLEMENTATIONS

PEERS = Path(__file__).parents[3] / "shared" / "peer_functions.json"
RECORDS = all_records().values()


def test_the_table_of_functions_is_current():
    assert PAGE.read_text("utf-8") == current_page(RECORDS), "Run tests/ops/function_table.py."


def test_at_least_250_distinct_functions_are_differentiable():
    assert sum(map(len, names_by_module(RECORDS, gradient=True).values())) >= 250


@pytest.mark.skipif(not PEERS.exists(), reason="../shared/peer_functions.json is absent")
def test_the_numpy_and_special_functions_of_other_libraries_are_covered():
    # NumPy does not dispatch on the first two, and forwards the third to vstack.
    missing, indirect = [], {"numpy.array", "numpy.full", "numpy.row_stack"}
    for name in set().union(*json.loads(PEERS.read_text("utf-8")).values()) - indirect:
        module, _, short = name.rpartition(".")
        if module.startswith("numpy"):
            covered = operator.attrgetter(name.removeprefix("numpy."))(np) in IMPLEMENTATIONS
        elif module == "scipy.special":
            covered = getattr(scipy.special, short) in IMPLEMENTATIONS or hasattr(
                pad.special, short
            )
        else:
            continue
        missing += [name] * (not covered)
    assert not missing
