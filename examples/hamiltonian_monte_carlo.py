"""Sample a hierarchical model's posterior by Hamiltonian Monte Carlo, with a chain on each thread.

The data are the effects of coaching on test scores at eight schools (Rubin, 1981). Each chain tunes
its own step size and scales, and is one compiled call that runs without the GIL. Its draws depend
only on its key. To sample another model, change `SIZE`, `quantities` and `log_density`.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

import parallel_ad as pad

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
SIZE = 2 + len(EFFECTS)
MOST_LEAPS, WANTED_ACCEPTANCE = 16, 0.85


def quantities(x):
    """From unbounded coordinates. Schools are in units of the spread, which avoids a funnel."""
    mean, spread = x[..., :1], np.exp(x[..., 1:2])
    return {"mean": mean, "spread": spread, "school": mean + spread * x[..., 2:]}


def log_density(x):
    named = quantities(x)
    prior = pad.stats.norm.logpdf(named["mean"], 0, 5) + pad.stats.norm.logpdf(x[2:]).sum()
    # The last term is the logarithm of the slope of `exp`.
    prior += pad.stats.halfcauchy.logpdf(named["spread"], 0, 5) + x[1]
    return prior.sum() + pad.stats.norm.logpdf(EFFECTS, named["school"], ERRORS).sum()


@dataclass
class Point:
    x: np.ndarray
    density: float
    slope: np.ndarray


def point_at(x):
    return Point(x, *pad.value_and_grad(log_density)(x))


def transition(point, key, steps):
    """The chain's next point, and the chance that it had to move. Each coordinate has a step."""
    for_momentum, for_length, for_verdict = pad.random.split(key, 3)

    def leap(_, state):
        here, momentum = state
        momentum = momentum + steps / 2 * here.slope
        there = point_at(here.x + steps * momentum)
        return there, momentum + steps / 2 * there.slope

    start = pad.random.normal(for_momentum, (SIZE,))
    # A fixed length could resonate with the posterior, and end where it began.
    leaps = pad.random.randint(for_length, (), 1, MOST_LEAPS + 1)
    proposal, end = pad.fori_loop(0, leaps, leap, (point, start))
    gain = proposal.density - point.density + (start @ start - end @ end) / 2
    chance = np.where(np.isnan(gain), 0.0, np.exp(np.minimum(gain, 0)))
    is_accepted = pad.random.uniform(for_verdict) < chance
    return pad.cond(is_accepted, lambda: proposal, lambda: point), chance


def tuned(point, key, scales, count):
    """Walk on while the step size settles. Gives the last point, the steps and the path."""

    def adapt(state, k):
        point, size = state
        point, chance = transition(point, pad.random.fold_in(key, k), size * scales)
        return (point, size * np.exp((chance - WANTED_ACCEPTANCE) / np.sqrt(k + 1))), point.x

    (point, size), path = pad.scan(adapt, (point, 0.1), np.arange(count))
    return point, size * scales, path


@pad.jit
def chain(key, draws, warm_up):
    for_start, for_scales, for_size, for_draws = pad.random.split(key, 4)
    point = point_at(pad.random.uniform(for_start, (SIZE,), minval=-2, maxval=2))
    point, _, path = tuned(point, for_scales, np.ones(SIZE), warm_up // 2)
    point, steps, _ = tuned(point, for_size, path[len(path) // 4 :].std(0), warm_up // 2)

    def draw(point, key):
        point, chance = transition(point, key, steps)
        return point, (point.x, chance)

    return pad.scan(draw, point, pad.random.split(for_draws, draws))[1]


def sample(seed=0, chains=4, draws=5000, warm_up=1000, threads=4):
    """The draws, of shape (chains, draws, SIZE), and the mean chance of moving."""
    keys = pad.random.split(pad.random.key(seed), chains)
    with ThreadPoolExecutor(threads) as pool:
        paths, chances = zip(*pool.map(lambda key: chain(key, draws, warm_up), keys), strict=True)
    return np.stack(paths), np.mean(chances)


def r_hat(draws):
    """Gelman and Rubin's measure, on the chains' halves. Above 1.01, they have not mixed."""
    halves = draws[:, : draws.shape[1] // 2 * 2].reshape(2 * len(draws), draws.shape[1] // 2, -1)
    within, between = halves.var(1, ddof=1).mean(0), halves.mean(1).var(0, ddof=1)
    return np.sqrt(1 - 1 / halves.shape[1] + between / within)


if __name__ == "__main__":
    paths, acceptance = sample()
    print(f"{'':10}{'mean':>7}{'sd':>7}{'R-hat':>8}")
    for name, draws in quantities(paths).items():
        for k, mixing in enumerate(r_hat(draws)):
            label, values = f"{name} {k + 1}" if draws.shape[2] > 1 else name, draws[..., k]
            print(f"{label:10}{values.mean():7.2f}{values.std():7.2f}{mixing:8.3f}")
    print(f"acceptance: {acceptance:.2f}")
