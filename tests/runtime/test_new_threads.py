"""What a thread takes from the one that starts it. Free-threaded Python would hand on all."""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from pathlib import Path

import numpy as np
import pytest

import parallel_ad as pad


def records():
    return (pad.Parameter(1.0) * 2).requires_grad


def on_a_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_a_thread_started_under_no_grad_records():
    with pad.no_grad():
        assert on_a_new_thread(records)
        assert on_a_new_thread(lambda: copy_context().run(records))
        assert on_a_new_thread(lambda: asyncio.run(asyncio.to_thread(records)))
        assert not records()


def test_a_thread_started_in_a_snapshot_sees_later_steps():
    w = pad.Parameter(3.0)
    optimizer = pad.optim.SGD([w], lr=1.0)
    with pad.snapshot([w]):
        w.backward()
        optimizer.step()
        assert (w.item(), on_a_new_thread(w.item)) == (3, 2)


def test_a_thread_started_in_an_engine_uses_the_default_one():
    usual = pad.get_workers()
    with pad.Engine(usual + 1):
        assert on_a_new_thread(pad.get_workers) == usual


@pytest.mark.parametrize("transform", [pad.jit, pad.vmap, pad.grad])
def test_a_thread_started_in_a_transform_computes_eagerly(transform):
    def gradient():
        w = pad.Parameter(3.0)
        (w * w).backward()
        return float(w.grad)

    def function(x):
        assert on_a_new_thread(gradient) == 6
        return x.sum()

    transform(function)(np.ones(2))


def test_a_context_that_is_handed_over_keeps_its_blocks():
    async def main():
        with pad.no_grad():
            task = asyncio.create_task(asyncio.to_thread(records))
            inside = await task
        # The executor's thread was started inside the block, and now serves a call from outside.
        return inside, await asyncio.get_running_loop().run_in_executor(None, records)

    assert asyncio.run(main()) == (False, True)
    with pad.no_grad():
        context = copy_context()
        assert not on_a_new_thread(lambda: context.run(records))


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Thread takes no context")
def test_a_thread_that_is_given_a_context_keeps_it():
    found = []
    with pad.no_grad():
        thread = threading.Thread(target=lambda: found.append(records()), context=copy_context())
        thread.start()
    thread.join()
    assert found == [False]


def test_other_variables_are_inherited_as_python_says():
    variable = ContextVar("users", default=False)
    variable.set(True)
    with pad.no_grad():
        assert on_a_new_thread(variable.get) == getattr(sys.flags, "thread_inherit_context", False)


def test_every_context_variable_is_made_so_that_threads_do_not_inherit_it():
    files = Path(pad.__file__).parent.rglob("*.py")
    assert [x.name for x in files if "ContextVar(" in x.read_text("utf-8")] == ["context.py"]
