"""Baum-Welch, against hmmlearn and the gradient of the likelihood."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import factorgraphs as fg
from factorgraphs.apps import hmm

INITIAL, TRANSITION = [0.5, 0.3, 0.2], np.array([[0.9, 0.07, 0.03], [0.1, 0.8, 0.1], [0.05, 0.15, 0.8]])
MEAN = np.array([[0.0, 0.0], [3, 1], [-1, 4]])
EMISSIONS = {
    "categorical": np.array([[0.8, 0.1, 0.05, 0.05], [0.05, 0.8, 0.1, 0.05], [0.05, 0.05, 0.4, 0.5]]),
    "gaussian": hmm.Gaussian([0, 3, 7], sigma=[1, 0.5, 1.5]),
    "diagonal": hmm.Gaussian(MEAN, sigma=[[1, 0.5], [0.7, 1], [1, 1]]),
    "full": hmm.Gaussian(MEAN, cov=[[[1, 0.7], [0.7, 1]], [[1, -0.5], [-0.5, 1]], np.eye(2)]),
}


def simulated(kind, lengths):
    model = hmm.HMM(INITIAL, TRANSITION, EMISSIONS[kind])
    return model, [model.sample(n, rng=seed).observations for seed, n in enumerate(lengths)]


@pytest.mark.parametrize("kind", EMISSIONS)
def test_iterations_are_hmmlearns(kind):
    peers, lengths = pytest.importorskip("hmmlearn.hmm"), [300, 1, 40, 150]
    model, data = simulated(kind, lengths)
    options = {"n_iter": 5, "tol": -np.inf, "init_params": ""}
    if kind == "categorical":
        peer = peers.CategoricalHMM(3, **options)
        peer.emissionprob_ = model.emission
    else:
        peer = peers.GaussianHMM(3, "full" if kind == "full" else "diag", covars_prior=0, **options)
        peer.means_ = model.emission.mean.reshape(3, -1)
        peer.covars_ = model.emission.cov if kind == "full" else model.emission.variance.reshape(3, -1)
    peer.startprob_, peer.transmat_ = model.initial, model.transition
    peer.fit(np.concatenate(data).reshape(sum(lengths), -1), lengths)
    fitted = model.fit(data, max_iterations=5, tolerance=0)
    assert not fitted.converged
    assert model.history == ()
    assert_allclose(fitted.history, peer.monitor_.history)
    assert_allclose(fitted.initial, peer.startprob_, atol=1e-10)
    assert_allclose(fitted.transition, peer.transmat_)
    if kind == "categorical":
        assert_allclose(fitted.emission, peer.emissionprob_)
    else:
        assert_allclose(fitted.emission.mean.reshape(3, -1), peer.means_)
        assert_allclose(fitted.emission.cov, peer.covars_)


@pytest.mark.parametrize("kind", ["diagonal", "full"])
def test_a_fit_with_gaps_ends_at_a_maximum(kind):
    model, (values,) = simulated(kind, [400])
    rng = np.random.default_rng(0)
    values[rng.random(values.shape) < 0.25] = np.nan
    fitted = model.fit(values, tolerance=1e-10, max_iterations=500, fixed="initial")
    assert fitted.converged
    assert np.diff(fitted.history).min() > -1e-9
    assert fitted.log_likelihood(values) == pytest.approx(fitted.history[-1], rel=1e-13)
    for _ in range(4):
        shift, stretch = 1e-4 * rng.normal(size=(3, 2)), 1e-4 * rng.normal(size=(3, 2, 2))
        stretch = (stretch + stretch.swapaxes(1, 2)) * (np.eye(2) if kind == "diagonal" else 1)
        for sign in (1, -1):
            near = hmm.Gaussian(fitted.emission.mean + sign * shift, cov=fitted.emission.cov + sign * stretch)
            assert hmm.HMM(INITIAL, fitted.transition, near).log_likelihood(values) < fitted.history[-1]


def test_fixed_parameters_are_kept(both_modes):
    model, data = simulated("full", [30])
    fitted = model.fit(data, max_iterations=2, fixed=["transition", "mean"])
    assert_array_equal(fitted.transition, model.transition)
    assert_array_equal(fitted.emission.mean, MEAN)
    assert (fitted.emission.cov != model.emission.cov).all()
    model, data = simulated("gaussian", [30])
    fitted = model.fit(data, max_iterations=2, fixed="variance")
    assert_array_equal(fitted.emission.variance, model.emission.variance)
    assert (fitted.emission.mean != model.emission.mean).all()


def test_an_unvisited_state_keeps_its_parameters(both_modes):
    model = hmm.HMM([1, 0], [[1, 0], [0.4, 0.6]], [[0.2, 0.3, 0.5], [0.1, 0.1, 0.8]])
    fitted = model.fit([[0, 0, None, 1, 0], []])
    assert_allclose(fitted.transition, model.transition)
    assert_allclose(fitted.emission, [[0.75, 0.25, 0], [0.1, 0.1, 0.8]])


@pytest.mark.parametrize("noise", [{"sigma": 1}, {"cov": np.eye(4)}], ids=["diagonal", "full"])
def test_constant_empty_and_repeated_columns(noise):
    column = np.random.default_rng(0).normal(size=200)
    values = np.column_stack([column, np.full(200, 0.3), np.full(200, np.nan), 2 * column])
    mean = [[-1, 0, 0, 0], [1, 0, 0, 0], [1e4, 0, 0, 0]]
    fitted = hmm.HMM(INITIAL, TRANSITION, hmm.Gaussian(mean, **noise)).fit(values, max_iterations=20)
    assert_allclose(fitted.emission.mean[:2, 1], 0.3)
    assert_allclose(fitted.emission.variance[:2, 1], 1e-12 * 0.3**2, rtol=3)
    assert_allclose(fitted.emission.variance[:, 2], 1)
    assert_array_equal(fitted.emission.mean[2], mean[2])
    assert np.isfinite(fitted.history).all()


@pytest.mark.parametrize("kind", EMISSIONS)
def test_a_start_from_data_reaches_the_true_models_optimum(kind):
    model, data = simulated(kind, [500, 700])
    fitted = hmm.HMM.from_data(data, 3, kind).fit(data)
    assert fitted.history[-1] > model.fit(data).history[-1] - 0.1


def test_a_start_from_labels_or_from_a_constant():
    model = hmm.HMM.from_data([list("abab"), ["b", None, "b", "a"]], 2, tries=3)
    assert model.emission.symbols == ("a", "b")
    assert model.fit(list("abababab")).history[-1] == pytest.approx(0, abs=1e-3)
    assert_allclose(hmm.HMM.from_data([2.5] * 9, 3, "gaussian", tries=2).emission.mean, 2.5)


@pytest.mark.parametrize("wild", [1e9, 1e30])
@pytest.mark.parametrize("noise", [{"sigma": 1}, {"cov": np.eye(1)}], ids=["diagonal", "full"])
def test_a_few_wild_values_do_not_widen_the_other_states(noise, wild):
    values = np.random.default_rng(0).normal(0, 0.01, (1000, 1))
    values[::143] = wild
    start = hmm.HMM([0.5, 0.5], np.full((2, 2), 0.5), hmm.Gaussian([[0], [wild]], **noise))
    fitted = start.fit(values, max_iterations=5, tolerance=0)
    assert_allclose(fitted.emission.variance[0], values[values < 1].var())
    assert np.diff(fitted.history).min() > -0.01


def test_rows_are_not_mistaken_for_sequences():
    values = np.random.default_rng(0).normal(size=(30, 2))
    with pytest.raises(fg.ModelError, match="one sequence of vectors"):
        hmm.HMM.from_data(values, 2, "gaussian")
    model = hmm.HMM.from_data(list(values.T), 2, "gaussian", tries=1)
    with pytest.raises(fg.ModelError, match="Pass a column"):
        model.smooth(pd.DataFrame(values))
    with pytest.raises(fg.ModelError, match="30 sequences of one step"):
        model.fit(values[:, :1].tolist())
    assert model.fit(values[:, :1].tolist(), fixed="transition").history
