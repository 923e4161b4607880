import asyncio
import inspect

import pytest

import parallel_ad as pad

W = pad.Parameter(1.0)
decorators = pytest.mark.parametrize("decorate", [pad.no_grad, pad.no_grad()], ids=["bare", "()"])


def recording():
    return (W * 2).requires_grad


@decorators
def test_a_function_and_a_method(decorate):
    class Model:
        @decorate
        def predict(self, *, extra):
            """Its own words."""
            return recording(), extra

    assert Model().predict(extra=3) == (False, 3) and recording()
    assert Model.predict.__doc__ == "Its own words."


@decorators
def test_a_generator_through_send_throw_and_close(decorate):
    closing = []

    @decorate
    def stream():
        try:
            sent = yield recording()
            yield sent, recording()
        except KeyError:
            return recording()
        finally:
            closing.append(recording())

    assert inspect.isgeneratorfunction(stream)
    items, other = stream(), stream()
    assert next(items) is False and recording()
    assert items.send(5) == (5, False) and recording()
    with pytest.raises(StopIteration) as stop:
        items.throw(KeyError)
    next(other), other.close()
    assert stop.value.value is False and closing == [False, False] and recording()


@decorators
def test_a_function_that_returns_a_generator(decorate):
    assert list(decorate(lambda: (recording() for _ in range(2)))()) == [False, False]


@decorators
def test_coroutines_leave_other_tasks_recording(decorate):
    async def look():
        await asyncio.sleep(0)
        return recording()

    @decorate
    async def stream():
        for _ in range(2):
            yield await look()

    async def main():
        pairs = [(item, recording()) async for item in stream()]
        return pairs, await asyncio.gather(decorate(look)(), look())

    assert inspect.iscoroutinefunction(decorate(look)) and inspect.isasyncgenfunction(stream)
    assert asyncio.run(main()) == ([(False, True)] * 2, [False, True])


def test_a_block_in_a_generator_may_end_inside_another_block():
    def stream():
        with pad.no_grad():
            yield

    def loss(x):
        items.close()
        return x * x

    next(items := stream())
    assert pad.grad(loss)(3.0) == 6 and recording()


def test_only_functions_are_decorated():
    with pytest.raises(TypeError, match="decorates a function, not bool"):
        pad.no_grad(False)
