"""Stands in for the C extension. Each fast path declines, so its caller goes on in Python."""

import operator


def _nothing(*_: object) -> None:
    pass


def _declined(*_: object) -> object:
    return NotImplemented


def with_log(work: object, *_: object) -> int:
    work()  # type: ignore[operator]
    return 0


instruction_set = kernel_dtypes = ""
panel_bytes = 0
elementwise = operator.call
run = take_shortcut = _declined
# None is the answer for "this cannot be done in C".
Guards = commit = in_place = sum_of_squares = swap_and_queue = _nothing
DenseStep = None
# There is no custom allocator, no queue of row accesses, and no C state to set up.
recycling_allocator = None
set_allocator = finish_accesses = report_to = before_fork = after_fork = _nothing
use_following = use_graph = use_keys = use_lapack = use_runtime = _nothing
use_tables = use_tensors = _nothing
