"""Runs a call as a machine with many cores would, on real threads."""

from unittest import mock

import numpy as np

import parallel_ad as pad
from parallel_ad import trees
from parallel_ad.profiling.recorder import Recorder
from parallel_ad.runtime import engine

WORKER_COUNTS = 1, 2, 5, 16, 64


def engine_with_cores(count):
    with mock.patch.object(engine, "available_cores", lambda: count):
        return pad.Engine(count)


def bits_of(result):
    """Any NaN stands for all, since its sign depends on which operand came first."""
    arrays = [np.asarray(leaf) for leaf in trees.flatten(result)[0]]
    return [(x.shape, np.where(x != x, x.dtype.type(-7), x).tobytes()) for x in arrays]


def check_same_bits(call, counts=WORKER_COUNTS):
    """Returns the result on one worker."""
    results = []
    for count in counts:
        with engine_with_cores(count):
            results.append(call())
        assert bits_of(results[-1]) == bits_of(results[0]), f"other bits on {count} workers"
    return results[0]


def jobs_of(call, workers=64):
    """What the call hands to the scheduler when it has so many workers."""
    return [job for job in Recorder().record(call, workers).timeline().jobs if job.overlaps]


def piece_counts(call, workers=64):
    """For each call of a kernel that made pieces, how many."""
    jobs = [job for job in jobs_of(call, workers) if job.is_inner]
    return [len(job.tasks) for job in jobs if not job.tasks[0].planned]
