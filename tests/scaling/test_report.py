"""The arithmetic of benchmarks/report.py."""

import runpy
from pathlib import Path

REPORT = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "report.py"))


def row(step, first=1.0, memory=100.0, agrees=True):
    return {"step_s": step, "first_call_s": first, "peak_mib": memory, "agrees": agrees}


def test_measures_take_each_library_at_its_best_and_leave_out_wrong_ones():
    mlp = {
        "jit:2": row(1.0, first=0.5, memory=50),
        "jit:1": row(1.8),
        "eager:2": row(5.0),
        "torch:2": row(6.0),
        "torch:1": row(4.0, memory=200),
        "jax:2": row(2.0, first=4.0),
        "autograd:2": row(0.1, agrees=False),
    }
    ode = {"jit:2": row(2.0), "jit:1": row(1.0), "jax:2": row(8.0, first=2.0)}
    report = {
        "machine": {"cores": 2, "processor": "a CPU", "python": "3", "numpy": "2"},
        "command": "compare",
        "versions": {},
        "libraries": list(mlp),
        "results": {"mlp": mlp, "ode": ode},
        "failures": {"mlp": {}, "ode": {"torch:2": "a|b"}},
        "tenfold": {},
        "flops": {"mlp": 60e9},
        "peak_flops": {"1": 50e9, "2": 100e9},
    }
    lines = "\n".join(REPORT["sections"](report)).splitlines()
    for expected in [
        "| mlp | 1000.00 (2) | 5000.00 (2) | 4000.00 (1) | 2000.00 (2) | - |",
        "| jit: speed over the fastest peer | 2.00 | 8.00 | **4.00** |",
        "| eager: speed over PyTorch | 0.80 | - | **0.80** |",
        "| jit: speed of 2 workers over 1 | 1.80 | 0.50 | **1.80** |",
        "| first two calls: time over JAX's | 0.12 | 0.50 | **0.25** |",
        "| peak memory over PyTorch's | 0.50 | - | **0.50** |",
        "| mlp | 60% | 12% | 15% | 30% | - |",
        "| mlp | autograd:2 | gradients differ |",
        r"| ode | torch:2 | a\|b |",
    ]:
        assert expected in lines
