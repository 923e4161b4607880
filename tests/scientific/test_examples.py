import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np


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


def test_graph_network():
    assert example("graph_network.py").train() > 0.9


def test_phase_retrieval():
    phase = example("phase_retrieval.py")
    image, masks = phase.experiment()
    found = phase.recover(masks, phase.intensities(image, masks))
    assert phase.relative_error(found, image) < 1e-8
