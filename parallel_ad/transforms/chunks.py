"""Runs a batch in chunks, as a scan. Their sizes depend only on shapes, so results repeat."""

from collections.abc import Iterable, Sequence

import numpy as np

from parallel_ad.core.tensor import Value
from parallel_ad.ir.graph import Graph, Step
from parallel_ad.ops.matmul import Linear, MatMul, MatVec
from parallel_ad.runtime.tiles import power_of_two
from parallel_ad.transforms.batching import batched_among, replay_batched
from parallel_ad.transforms.containers import traced
from parallel_ad.transforms.fallback import trusted
from parallel_ad.transforms.loops import Loop
from parallel_ad.transforms.scan import scan

# How much memory the intermediate results of a chunk may take, were all of them alive at once.
_CHUNK_BYTES = 1 << 28
# The fewest elements that a chunk should compute in one step of its loops, and in all steps.
_STEP_WORK, _CHUNK_WORK = 2048, 1 << 19
_GUESSED_STEPS = 16
# Beyond the usual count, chunks must be so many times as large as that, so as to cost nothing.
_USUAL_CHUNKS, _MOST_CHUNKS, _AMPLE = 16, 64, 4
# By the size of a shared matrix: how many members a chunk needs to make up for reading it.
_MEMBERS_FOR_MATRIX = {1 << 10: 4, 1 << 15: 32}
# One member is enough if it computes so many elements for each of the matrices'.
_WORK_HIDING_A_MATRIX = 0.5


def chunks_for_memory(graph: Graph, shared: int, size: int) -> int:
    varying = graph.depending_on(graph.inputs[shared:]).difference(graph.outputs)
    return min(-(-size * sum(var.nbytes for var in varying) // _CHUNK_BYTES), size)


def chunks_for_workers(graph: Graph, shared: int, size: int) -> int:
    """How many chunks to give workers, so that a batched loop is split once and not every step."""
    varying = graph.depending_on(graph.inputs[shared:])
    loops = [x for x in graph.steps if issubclass(x.kind, Loop) and x.outputs[0] in varying]
    steps = [x for loop in loops for x in loop.settings["body"].all_steps()]
    if not steps or any(x.runs_unused for x in graph.all_steps()):
        return 1
    settings = [loop.settings for loop in loops]
    work = sum(x.get("length", _GUESSED_STEPS) * _elements(x["body"].all_steps()) for x in settings)
    products = [x for x in steps if issubclass(x.kind, MatMul | MatVec | Linear)]
    matrices = [max(var.size for var in x.inputs) for x in products]
    fewest = max(_STEP_WORK / _elements(steps), _CHUNK_WORK / max(work, 1))
    is_hidden = _elements(steps) >= _WORK_HIDING_A_MATRIX * sum(matrices)
    if is_hidden and fewest <= 1 and size <= _USUAL_CHUNKS:
        return size
    largest = max(matrices, default=0)
    fewest = max(fewest, 1, *(n for least, n in _MEMBERS_FOR_MATRIX.items() if largest >= least))
    usual = min(size / fewest, _USUAL_CHUNKS)
    return power_of_two(max(usual, min(size / fewest / _AMPLE, _MOST_CHUNKS)))


def _elements(steps: Iterable[Step]) -> int:
    return max(sum(var.size for step in steps for var in step.outputs), 1)


def replay_in_chunks(
    graph: Graph, shared: Sequence[Value], inputs: Sequence[Value], count: int
) -> list[Value]:
    """`replay_batched`, in about `count` chunks."""
    if count < 2:
        return replay_batched(graph, [*shared, *inputs])
    size = len(inputs[0])
    chunk = -(-size // count)
    count = -(-size // chunk)
    if count * chunk > size:  # The last chunk is padded with copies of the last member.
        members = traced(np.minimum(np.arange(count * chunk), size - 1))
        inputs = [traced(x)[members] for x in inputs]
    batched: list[bool] = []

    def of_chunk(_: None, given: Sequence[Value]) -> tuple[None, list[Value]]:
        outputs = replay_batched(graph, [*shared, *given])
        batched[:] = batched_among(outputs, graph.outputs)
        return None, list(map(traced, outputs))

    with trusted():
        stacks = scan(of_chunk, None, [x.reshape(count, chunk, *x.shape[1:]) for x in inputs])[1]
    return [
        y.reshape(count * chunk, *y.shape[2:])[:size] if flag else y[0]
        for y, flag in zip(stacks, batched, strict=True)
    ]
