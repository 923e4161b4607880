from pathlib import Path

import pytest


def test_a_type_checker_sees_the_real_types_of_layers_optimizers_and_storage(tmp_path):
    mypy = pytest.importorskip("mypy.api")
    program = Path(__file__).with_name("typed_program.py")
    report, _, status = mypy.run(
        [str(program), "--follow-imports=silent", f"--cache-dir={tmp_path}"]
    )
    assert status == 0, report
