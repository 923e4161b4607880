import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from scipy import stats

import parallel_ad as pad


def example(name):
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / name)))


def test_gaussian_process():
    gp = example("gaussian_process.py")
    logs, errors = gp.fit(*gp.observations())
    for name, truth in gp.TRUTH.items():
        assert abs(logs[name] - np.log(truth)) < 3 * errors[name] < 0.6


def test_ode_fit():
    ode = example("ode_fit.py")
    found = ode.fit(ode.observations())
    np.testing.assert_allclose(list(found.values()), list(ode.TRUTH.values()), rtol=1e-3)


def test_stiff_kinetics():
    kinetics = example("stiff_kinetics.py")
    logs, errors, misfit = kinetics.fit(kinetics.measurements())
    assert 0.5 < misfit < 1.5
    for name, truth in kinetics.TRUTH.items():
        assert abs(logs[name] - np.log(truth)) < 3 * errors[name] < 0.15


def test_hamiltonian_monte_carlo():
    hmc = example("hamiltonian_monte_carlo.py")
    paths, acceptance = hmc.sample(chains=2, threads=2)
    assert np.array_equal(
        paths[0], hmc.chain(pad.random.split(pad.random.key(0))[0], 5000, 1000)[0]
    )
    assert hmc.r_hat(paths).max() < 1.01
    assert 0.75 < acceptance < 0.95

    # The schools integrate out, which leaves two dimensions for a grid.
    mean, spread = np.meshgrid(np.arange(-20, 30, 0.2), np.arange(0.05, 60, 0.1), indexing="ij")
    effects = stats.norm.pdf(hmc.EFFECTS, mean[..., None], np.hypot(spread[..., None], hmc.ERRORS))
    weights = effects.prod(-1) * stats.norm.pdf(mean, 0, 5) * stats.halfcauchy.pdf(spread, 0, 5)
    for name, grid in ("mean", mean), ("spread", spread):
        assert abs(hmc.quantities(paths)[name].mean() - np.average(grid, weights=weights)) < 0.2


def test_graph_network():
    assert example("graph_network.py").train() > 0.9


def test_phase_retrieval():
    phase = example("phase_retrieval.py")
    image, masks = phase.experiment()
    found = phase.recover(masks, phase.intensities(image, masks))
    assert phase.relative_error(found, image) < 1e-8
