"""The total throughput of word2vec and actors from several calling threads, over that of one.

Every count of threads shares out the same work, compiled, on an engine with two workers.
"""

import statistics
import timeit
from functools import partial

import models

COUNTS, TURNS = (1, 2, 4, 32), 21
BUILDS = {
    "word2vec": lambda n: partial(models.word2vec, words=200_000, threads=n, updates=512 // n),
    "actors": lambda n: partial(models.actors, threads=n, episodes=320 // n),
}


def main():
    for name, build in BUILDS.items():
        steps = [models.LIBRARIES["jit"](build(count), 2) for count in COUNTS]
        turns = [[timeit.timeit(step, number=1) for step in steps] for _ in range(1 + TURNS)]
        for k, count in enumerate(COUNTS[1:], 1):
            gain = statistics.median(times[0] / times[k] for times in turns[1:])
            print(f"{name}, {count} threads: {gain:.2f}")


if __name__ == "__main__":
    main()
