import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from scipy import optimize, stats


def example(name):
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / name)))


def test_gaussian_process():
    gp = example("gaussian_process.py")
    x, y = gp.observations()
    found, errors = gp.fit(x, y)
    truth = np.log(list(gp.TRUTH.values()))
    assert (abs(found - truth) < 3 * errors).all() and (errors < 0.2).all()

    def by_scipy(log_settings):
        cov = stats.Covariance.from_cholesky(np.linalg.cholesky(gp.covariance(log_settings, x)))
        return -stats.multivariate_normal.logpdf(y, cov=cov)

    np.testing.assert_allclose(found, optimize.minimize(by_scipy, truth).x, atol=1e-4)


def test_ode_fit():
    ode = example("ode_fit.py")
    np.testing.assert_allclose(ode.fit(ode.observations()), list(ode.TRUTH.values()), rtol=1e-3)


def test_phase_retrieval():
    phase = example("phase_retrieval.py")
    image, masks = phase.experiment()
    found = phase.recover(masks, phase.intensities(image, masks))
    assert phase.relative_error(found, image) < 1e-8
