import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import factorgraphs as fg
from factorgraphs.apps import kalman
from factorgraphs.apps.kalman.parameters import AXES
from tests.apps.dense import changed, condition, random_model, readings

MATRICES = ("transition", "observation")


def assert_rises(model):
    assert (np.diff(model.history) > -1e-7).all()
    assert model.history[-1] > model.history[0]


def test_nile_reaches_the_published_variances(data):
    flow = np.loadtxt(data / "series/nile.csv", delimiter=",", skiprows=1)[:, -1]
    start = kalman.StateSpace(transition=1, observation=1, process_cov=1000, observation_cov=1000)
    fitted = start.fit(flow, fixed=MATRICES, max_iterations=2000, tolerance=1e-11)
    assert fitted.converged
    assert_allclose([fitted.process_cov[0, 0], fitted.observation_cov[0, 0]], [1469.1, 15099], rtol=2e-4)
    assert fitted.initial_cov == np.inf


@pytest.mark.parametrize("cells", [1, 1000])
def test_one_iteration_is_the_regression_on_dense_moments(cells, monkeypatch):
    monkeypatch.setattr(kalman.learning, "_CELLS_AT_ONCE", cells)
    rng, steps = np.random.default_rng(0), 9
    model = random_model(rng, 2, 3, control=[1, -1])
    u = rng.normal(size=(steps, 1))
    y = readings(rng, model, steps, 0.3, u)
    y[:, 0] = rng.normal(size=steps)
    mean, cov, _ = condition(model, y, u)
    moments = np.pad(cov.reshape(5 * steps, -1), (0, steps + 1)) + np.outer(
        *[np.r_[mean.ravel(), u[:, 0], 1]] * 2
    )

    def regress(places):
        total = sum(moments[np.ix_(*[np.r_[target, source]] * 2)] for target, source in places) / len(places)
        size = len(places[0][0])
        weights = np.linalg.solve(total[size:, size:], total[size:, :size]).T
        return weights, total[:size, :size] - weights @ total[size:, :size]

    x, fitted = [[5 * t, 5 * t + 1] for t in range(steps)], model.fit(y, controls=u, max_iterations=1)
    weights, noise = regress([(x[t + 1], [*x[t], 5 * steps + t, -1]) for t in range(steps - 1)])
    assert_allclose(np.c_[fitted.transition, fitted.control, fitted.process_offset], weights)
    assert_allclose(fitted.process_cov, noise)
    weights, noise = regress([(5 * t + np.arange(2, 5), [*x[t], -1]) for t in range(steps)])
    assert_allclose(np.c_[fitted.observation, fitted.observation_offset], weights)
    assert_allclose(fitted.observation_cov, noise)
    assert_allclose(np.c_[fitted.initial_mean, fitted.initial_cov], np.c_[mean[0, :2], cov[0, :2, 0, :2]])


@pytest.mark.parametrize("seed", range(10))
def test_the_likelihood_rises(seed):
    rng = np.random.default_rng(seed)
    model = random_model(
        rng, 2, 3, 40 if seed % 2 else None, diffuse=seed > 6, transition=[[0.5, 0.3], [0, 0.7]]
    )
    y = [readings(rng, model, steps) for steps in (40, 25, 40)]
    fixed = [name for name in AXES if rng.random() < 0.3]
    start = changed(model, process_cov=[2, seed % 3], observation_cov=3)
    fitted = start.fit(y, fixed=fixed, max_iterations=15, tolerance=0)
    assert_rises(fitted)
    assert (len(fitted.history), fitted.converged) == (15, False)
    assert (fitted.process_cov[1, 1] == 0) == (seed % 3 == 0)
    for name in fixed:
        assert_array_equal(getattr(fitted, name), getattr(start, name))


@pytest.mark.parametrize("fixed", [(), "transition"])
def test_a_flat_prior_does_not_run_away_with_the_matrices(fixed):
    """Its integral would gain log 2 each time that the observation halved and the state doubled."""
    start = kalman.StateSpace(transition=0.8, observation=1, process_cov=1, observation_cov=1)
    y = readings(np.random.default_rng(0), start, 60, 0)
    fitted = start.fit(y, fixed=fixed, max_iterations=2000)
    assert_rises(fitted)
    assert fitted.converged
    assert 0.5 < fitted.observation[0, 0] < 2
    assert fitted.initial_cov == np.inf


def test_constant_and_unread_columns():
    y = np.c_[np.random.default_rng(0).normal(size=50), np.full(50, 3), np.zeros(50), np.full(50, np.nan)]
    start = random_model(np.random.default_rng(1), 2, 4, observation_cov=1)
    fitted = start.fit(y, max_iterations=60)
    assert np.isfinite(fitted.log_likelihood(y))
    assert (fitted.observation_cov.diagonal() > 0).all()


def test_refusals():
    model = kalman.StateSpace(transition=np.eye(2), observation=[1, 0], process_cov=1, observation_cov=1)
    with pytest.raises(fg.Underdetermined, match=r"state\[1\]"):
        model.fit([1, 2, 3])
    with pytest.raises(fg.ModelError, match="fixed takes"):
        model.fit([1, 2, 3], fixed="Q")
    with pytest.raises(fg.ModelError, match="observation_cov varies"):
        changed(model, observation_cov=np.ones((3, 1, 1))).fit([1, 2, 3])
