"""How instructions are grouped into tasks, and where their buffers are placed."""

import itertools

import numpy as np
import pytest
from compiler.sketches import Sketch, names, steps

from parallel_ad.backends.cpu.tasks.arena import Arena
from parallel_ad.backends.cpu.tasks.memory import ARENA, SCRATCH, plan_memory
from parallel_ad.backends.cpu.tasks.schedule import Task

pytestmark = pytest.mark.usefixtures("no_generated_code")

CHAIN = [np.sin, np.tanh, np.cos, np.exp, np.arctan, np.negative]
KIB = 1024


@pytest.fixture
def s():
    return Sketch()


def chain(s, x, ufuncs=CHAIN):
    for ufunc in ufuncs:
        x = s.apply(ufunc, x)
    return x


def test_small_work_is_one_task_on_one_thread(s):
    plan = s.plan(*[chain(s, s.input(8)) for _ in range(4)])
    assert len(plan.tasks) == 1 and not plan.parallel


def test_a_block_goes_through_a_chain_in_one_task(s):
    ufuncs = [np.negative, np.square, np.negative]
    plan = s.plan(chain(s, s.input(4096, 128), ufuncs))
    assert plan.parallel and len(plan.tasks) >= 8
    for task in plan.tasks:
        assert names(task.instructions) == [ufunc.__name__ for ufunc in ufuncs] and not task.needs


def test_independent_chains_are_a_task_each(s):
    plan = s.plan(*[chain(s, s.input(1024), CHAIN[:4]) for _ in range(16)])
    assert plan.parallel
    assert [names(task.instructions) for task in plan.tasks] == [["sin", "tanh", "cos", "exp"]] * 16


def test_one_long_chain_gets_no_helpers(s):
    assert not s.plan(chain(s, s.input(1024), CHAIN * 20)).parallel


def test_a_long_chain_is_still_cut_so_that_signals_are_noticed(s):
    assert len(s.plan(chain(s, s.input(2000), [np.sin] * 1000)).tasks) > 1


def test_blocks_go_through_a_chain_one_at_a_time_on_one_thread_too(s):
    plan = s.plan(s.in_python(chain(s, s.input(4096, 128), [np.negative, np.square]), cost=5e5))
    assert not plan.parallel
    assert names(steps(plan))[:4] == ["negative", "square"] * 2


def test_tiny_steps_get_no_task_of_their_own(s):
    scale = s.apply(np.sin, s.input(1))
    aside = s.apply(np.cos, scale)
    plan = s.plan(aside, *[chain(s, s.apply(np.multiply, s.input(1024), scale)) for _ in range(16)])
    assert plan.parallel and names(plan.tasks[0].instructions)[:2] == ["sin", "cos"]


def test_a_tiny_operand_is_computed_by_the_task_that_uses_it(s):
    costly = [s.in_python(s.input(1024), cost=1e4) for _ in range(16)]
    plan = s.plan(*[s.apply(np.add, x, s.apply(np.sin, s.input(1))) for x in costly])
    assert [names(task.instructions) for task in plan.tasks[16:]] == [["sin", "add"]] * 16


def test_the_longest_chain_starts_first(s):
    short = [chain(s, s.input(1024), [np.cos, np.cos]) for _ in range(30)]
    plan = s.plan(*short, chain(s, s.input(1024), [np.sin] * 12))
    assert set(names(plan.tasks[0].instructions)) == {"sin"}


def test_a_task_waits_for_nothing_that_its_other_waits_imply(s):
    results = []
    for _ in range(16):
        first = s.in_python(s.input(1024))
        results.append(chain(s, s.apply(np.add, first, s.in_python(first))))
    plan = s.plan(*results)
    assert plan.parallel and max(len(task.needs) for task in plan.tasks) == 1


def test_a_call_into_python_is_a_task_of_its_own(s):
    plan = s.plan(chain(s, s.in_python(chain(s, s.input(8)))))
    assert [(len(task.instructions), task.in_python) for task in plan.tasks] == [
        (6, False),
        (1, True),
        (6, False),
    ]


def test_a_tasks_own_buffers_take_turns_in_scratch_memory(s):
    memory = plan_memory(s.plan(chain(s, s.input(128))).tasks, use_scratch=True)
    assert (memory.scratch_bytes, memory.arena_bytes) == (2 * KIB, 0)


def test_a_blocked_chain_never_holds_a_whole_intermediate(s):
    x = s.input(4096, 128)
    memory = plan_memory(s.plan(chain(s, x, [np.negative] * 3)).tasks, use_scratch=True)
    assert memory.arena_bytes == 0 and 0 < memory.scratch_bytes <= x.view.nbytes / 8


def test_a_buffer_that_crosses_tasks_lies_in_the_arena_and_gives_way_to_later_ones(s):
    x = s.input(128)
    for _ in range(6):
        x = s.in_python(s.apply(np.sin, x))
    memory = plan_memory(s.plan(s.apply(np.cos, x)).tasks, use_scratch=True)
    assert (memory.scratch_bytes, memory.arena_bytes) == (0, 2 * KIB)


def test_tasks_that_may_overlap_share_no_memory_in_the_arena(s):
    branches = [chain(s, s.in_python(chain(s, s.input(1024)))) for _ in range(8)]
    plan = s.plan(*branches)
    places, before = plan_memory(plan.tasks, use_scratch=True).places, {}
    assert plan.parallel and {base for base, _ in places.values()} == {ARENA, SCRATCH}
    for task in plan.tasks:
        before[task] = task.needs.union(*(before[needed] for needed in task.needs))

    def in_arena(task):
        used = {places.get(view.buffer) for step in task.instructions for view in step.operands}
        return {place for place in used if place and place[0] == ARENA}

    for earlier, later in itertools.combinations(plan.tasks, 2):
        assert earlier in before[later] or not in_arena(earlier) & in_arena(later)


@pytest.mark.parametrize("rows", [[512, 256, 128, 64], [64, 128, 256, 512]])
def test_large_buffers_of_different_sizes_take_turns_in_the_arena(rows):
    task, arena = Task(0, alone=False), Arena()
    for size in (count * KIB for count in rows):
        arena.release(arena.place(size, [task]), size, [task])
    assert arena.nbytes == 512 * KIB


def test_buffers_overlap_in_the_arena_only_if_all_their_tasks_are_in_order():
    rng, tasks, arena, placed = np.random.default_rng(0), [], Arena(), []
    for number in range(120):
        tasks.append(task := Task(number, alone=False))
        for back in rng.integers(1, 5, 2):
            if back <= number:
                task.wait_for(tasks[number - back])
    for task in tasks[:-8]:
        users = [tasks[task.number + k] for k in sorted({0, *rng.integers(8, size=2).tolist()})]
        size = int(rng.integers(1, 9)) * 16 * KIB
        placed.append((arena.place(size, users), size, users))
        for buffer in placed:
            if buffer[2][-1] is task:
                arena.release(*buffer)
    assert arena.nbytes < sum(size for _, size, _ in placed) / 2
    for (a, a_size, earlier), (b, b_size, later) in itertools.combinations(placed, 2):
        if a < b + b_size and b < a + a_size:
            assert all(x is y or x.follows(y) for x in later for y in earlier)
