"""Plants one bug at a time in a copy of the package, and checks that the explorer catches it.

    python stress/plant_bugs.py

Each failure must also come again from its seed. Needs GCC. The build goes to a scratch folder.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from building import build, compile_one, copy_package, link

FLAGS = ["-O0"]
SCHEDULES = 1000


class Bug(NamedTuple):
    file: str
    right: str
    wrong: str
    scenario: str
    symptom: str


BUGS = {
    "a lost wake-up of a job's leader": Bug(
        "native/scheduler/scheduler.c",
        "if (job->unfinished && !(entry = steal(worker, job)))\n",
        "if (true)\n",
        "shared_plan",
        "Deadlock",
    ),
    "a lost wake-up in the queue for permits": Bug(
        "native/scheduler/semaphore.c",
        "own.permit = first ? take_free(",
        "own.permit = first && waiter->alerted ? take_free(",
        "queued_callers",
        "Deadlock",
    ),
    "an early release of a task": Bug(
        "native/scheduler/scheduler.c",
        "if (successor->waiting != 1 && --successor->waiting) continue;",
        "if (--successor->waiting != (job->edges->predecessors[number_of(successor)] > 1))"
        " continue;",
        "shared_plan",
        "A plan differs",
    ),
    "a plan's buffer reused too soon": Bug(
        "backends/cpu/tasks/arena.py",
        "return gap.users & finished >> first - gap.last == gap.users",
        "return gap.last < first",
        "shared_plan",
        "A plan differs",
    ),
    "a gradient reused too soon": Bug(
        "native/python/updates.c",
        "is_donatable(grad, grad_references)",
        "true",
        "held_gradient",
        "A held gradient was overwritten",
    ),
    "a torn read of Parameters": Bug(
        "native/python/replay.c",
        "return end_reading(token);",
        "return true;",
        "reads_during_a_step",
        "A call saw half of a step",
    ),
}


def catch(bug: Bug) -> None:
    """Runs on the package that has the bug."""
    import native_scenarios

    from parallel_ad.testing import ScheduleFailure, explore, replay

    make = getattr(native_scenarios, bug.scenario)
    scenario, failures = make(), []
    for search in (
        lambda: explore(scenario, SCHEDULES, depth=5, workers=native_scenarios.SCENARIOS[make]),
        lambda: replay(scenario, failures[0].seed),
    ):
        try:
            search()
        except ScheduleFailure as failure:
            failures.append(failure)
        else:
            sys.exit("NOT REPLAYED" if failures else "NOT CAUGHT")
    if not all(re.search(bug.symptom, str(failure)) for failure in failures):
        sys.exit(f"ANOTHER FAILURE: {failures[0]}")
    print(f"caught and replayed, with the seed {failures[0].seed}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--catch", choices=BUGS, help=argparse.SUPPRESS)
    if name := parser.parse_args().catch:
        catch(BUGS[name])
        return 0
    missed = 0
    with tempfile.TemporaryDirectory() as scratch:
        package = copy_package(Path(scratch))
        build(package, FLAGS)
        settings = {"PYTHONPATH": scratch, "PARALLEL_AD_NATIVE": "1"}
        for name, bug in BUGS.items():
            path = package / bug.file
            if (source := path.read_text()).count(bug.right) != 1:
                sys.exit(f"{bug.file} no longer has one place for {name}.")
            print(f"{name}: ", end="", flush=True)
            rewrite(package, path, source.replace(bug.right, bug.wrong))
            command = [sys.executable, __file__, "--catch", name]
            missed += bool(subprocess.run(command, env={**os.environ, **settings}).returncode)
            rewrite(package, path, source)
    return int(missed > 0)


def rewrite(package: Path, path: Path, source: str) -> None:
    path.write_text(source)
    if path.suffix == ".c":
        compile_one(path, FLAGS)
        link(package, FLAGS)


if __name__ == "__main__":
    sys.exit(main())
