"""Small architectures written in a line or two, and the way to PRAD's own files."""

import json
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FORMATS = ROOT.parent / "shared" / "formats"
EXAMPLE = ROOT / "examples" / "gru_forecaster.json"
EXAMPLE_WIRING = ROOT / "examples" / "gru_forecaster.wiring.json"
needs_formats = pytest.mark.skipif(
    not FORMATS.is_dir(), reason="PRAD's files and reference numbers are not beside the repository"
)


def reference(name):
    return json.loads((FORMATS / name).read_bytes()) if FORMATS.is_dir() else {}


def full_name(kind):
    return kind if "Operation" in kind else f"{kind}Operation"


def operations(*lines):
    """From lines like "y = MatrixAdd x b:db > out", where db and out are slots."""
    written = []
    for line in lines:
        call, _, slot = line.partition(" > ")
        name, _, kind, *inputs = call.split()
        written.append(
            {
                "id": name,
                "type": full_name(kind),
                "inputs": [x.partition(":")[0] for x in inputs],
                "gradientResultTo": [x.partition(":")[2] or None for x in inputs],
                "setResultTo": slot or None,
            }
        )
    return written


def block(*lines):
    return [{"operations": operations(*lines)}]


def architecture(*start, **sections):
    return {"timeSteps": [{"startOperations": operations(*start), **sections}]}
