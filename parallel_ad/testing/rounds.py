"""One round of a stress run. Its seed decides the scenario, the graph, and how it is driven."""

import random
import sys
from functools import partial

from parallel_ad.runtime.engine import Engine
from parallel_ad.testing.cases import Case
from parallel_ad.testing.explorer import explore
from parallel_ad.testing.scenarios import SCENARIOS, Scenario
from parallel_ad.testing.threads import concurrently

SCHEDULES_PER_ROUND = 100
# NumPy releases the GIL from 500 elements, and the engine tiles a product from a side of 230.
_SIDES = {4: 20, 24: 10, 96: 3, 232: 1}  # Each with how often it is drawn.


def tiny_case(scenario: Scenario, generator: random.Random, callers: int = 2) -> Case:
    return Case(
        generator,
        nodes=generator.randint(1, 3),
        side=3,
        whole=scenario.whole,
        callers=callers,
        repeats=1,
        compiled=scenario.compiled,
    )


def run_explored(scenario: Scenario, generator: random.Random, schedules: int) -> int:
    """Returns the number of schedules that passed."""
    case = tiny_case(scenario, generator, callers=generator.choice([1, 1, 2, 2, 2, 3]))
    return explore(
        partial(scenario.run, case),
        schedules,
        seed=generator.getrandbits(32),
        depth=generator.randint(2, 6),
        workers=generator.choice([1, 2, 2, 2, 3, 4]),
    ).schedules


def run_on_threads(scenario: Scenario, generator: random.Random, callers: int | None = None) -> int:
    """Returns the number of passes that were checked."""
    (side,) = generator.choices(list(_SIDES), list(_SIDES.values()))
    callers = callers or generator.choice([2, 3, 4, 8, 16, 32, 64][: 7 if side < 96 else 3])
    case = Case(
        generator,
        nodes=generator.randint(3, 12 if side < 232 else 6),
        side=side,
        whole=scenario.whole,
        callers=callers,
        repeats=max(2, 1024 // side // callers),
        compiled=scenario.compiled,
    )
    interval = sys.getswitchinterval()
    sys.setswitchinterval(generator.choice([1e-5, 1e-4, 1e-3]))
    try:
        with Engine(generator.choice([1, 2, 2, 3, 4, 8])):
            # On a thread of its own, so that a hang anywhere in it meets the timeout.
            return concurrently(partial(scenario.run, case))[0]
    finally:
        sys.setswitchinterval(interval)


class Round:
    """Consecutive seeds go through every scenario, explored and on real threads."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.explored = seed % 2 == 0
        self.scenario = SCENARIOS[seed // 2 % len(SCENARIOS)]

    def run(self) -> int:
        generator = random.Random(self.seed)
        if self.explored:
            return run_explored(self.scenario, generator, SCHEDULES_PER_ROUND)
        return run_on_threads(self.scenario, generator)
