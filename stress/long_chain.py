"""Builds, differentiates and frees chains on a 256 KiB stack: `long_chain.py [NODES ...]`."""

import gc
import sys
import threading
import time
from functools import partial

import numpy as np

import parallel_ad as pad
from parallel_ad.testing import concurrently


def chain(nodes):
    start, blocks = time.process_time(), sys.getallocatedblocks()
    y = w = pad.Parameter(np.ones(1))
    for _ in range(nodes):
        y = -y
    y.backward()
    del y
    assert w.grad.item() == (-1) ** nodes
    assert sys.getallocatedblocks() - blocks < 10_000  # First uses fill some caches.
    seconds = time.process_time() - start
    print(
        f"{nodes:,} nodes: {seconds:.2f} s of CPU, {seconds / nodes * 1e6:.1f} microseconds a node"
    )


if __name__ == "__main__":
    gc.disable()  # So that the chain is seen to be freed without it.
    threading.stack_size(256 * 1024)
    for length in map(int, sys.argv[1:] or (10_000, 100_000, 1_000_000)):
        concurrently(partial(chain, length))
