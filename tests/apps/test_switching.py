"""Switching systems against Kalman filters, filterpy, plain GPB2 and exact inference."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import factorgraphs as fg
from factorgraphs.apps.kalman import StateSpace
from factorgraphs.apps.switching import SwitchingModel
from tests.weak.models import changed, filterpy_imm, gpb2, random_model, tracker

each_filter = pytest.mark.parametrize("method", ["imm", "gpb2"])


def assert_same(found, wanted, tolerance=1e-9, rows=slice(None)):
    for name in ("mean", "cov", "probs"):
        if hasattr(wanted, name):
            assert_allclose(getattr(found, name), getattr(wanted, name)[rows], rtol=tolerance, atol=tolerance)
    assert found.log_likelihood == pytest.approx(wanted.log_likelihood, rel=tolerance)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"observation_cov": [[1, 0.9], [0.9, 2]], "observation_offset": [3, 4], "process_offset": 0.1},
        {"observation_cov": [[1, 1], [1, 1]], "initial_cov": 0},
        {"observation_cov": 0, "process_cov": 0},
        {"observation_cov": 1e-10, "initial_cov": 1e8},
    ],
)
def test_one_mode_is_a_kalman_model(changes):
    plain = tracker(**changes).modes[1]
    model, readings = SwitchingModel([1], [[1]], [plain]), plain.sample(30, 0).observations
    readings[3], readings[[5, 6, 20], [0, 1, 0]] = np.nan, np.nan
    for method in ("imm", "gpb2"):
        assert_same(model.filter(readings, method=method), plain.filter(readings), 1e-6)
    assert_same(model.smooth(readings), plain.smooth(readings), 1e-6)


@pytest.mark.usefixtures("both_modes")
def test_the_filters_against_others():
    pytest.importorskip("filterpy")
    model = changed(random_model(np.random.default_rng(0), 3, 3, 2), lambda _: {"process_offset": 0})
    readings = model.sample(15, 0).observations
    found = model.filter(readings)
    for ours, theirs in zip((found.probs, found.mean, found.cov), filterpy_imm(model, readings), strict=True):
        assert_allclose(ours, theirs, atol=1e-10)
    probs, log = gpb2(model, readings)
    assert_allclose(model.filter(readings, method="gpb2").probs, probs, atol=1e-10)
    assert model.log_likelihood(readings, method="gpb2") == pytest.approx(log)


@each_filter
def test_modes_that_never_switch_are_filtered_exactly(method):
    model = SwitchingModel([0.3, 0.7, 0], np.eye(3), random_model(np.random.default_rng(1), 3).modes)
    readings = model.sample(5, 0).observations
    found, exact = model.filter(readings, method=method), fg.infer(*model.to_graph(readings))
    assert_allclose(found.probs[-1], exact["mode"].probs[-1])
    assert_allclose(found.cov[-1], exact["state"].cov[-1])
    assert found.log_likelihood == pytest.approx(exact.log_evidence)


@each_filter
def test_a_mode_comes_back_from_far_below_the_range_of_a_double(method):
    def level(mean):
        return StateSpace(
            transition=1, observation=1, process_cov=0, observation_cov=1, initial_mean=mean, initial_cov=0
        )

    model = SwitchingModel([0.5, 0.5], np.eye(2), [level(1e9), level(1e9 + 100)])
    found = model.filter(1e9 + np.array([0, 0, 100, 100.0]), method=method)
    assert_allclose(found.probs, [[1, 0], [1, 0], [1, 0], [0.5, 0.5]])


@each_filter
def test_point_masses_outweigh_densities_and_can_be_contradicted(method):
    def sensor(variance):
        return StateSpace(transition=1, observation=0, process_cov=1, observation_cov=variance, initial_cov=1)

    model = SwitchingModel([0.5, 0.5], [[1, 0], [0.5, 0.5]], [sensor(0), sensor(1)])
    assert_array_equal(model.filter([2, 0], method=method).probs, [[0, 1], [1, 0]])
    assert model.log_likelihood([2, 0, 1], method=method) == -np.inf
    with pytest.raises(fg.ImpossibleEvidence, match="Series 1 is impossible: at step 2"):
        model.filter([[1, 1], [2, 0, 1]], method=method)


@each_filter
def test_going_on_after_earlier_observations(method):
    model = tracker()
    readings, found = model.sample(40, 0).observations, None
    for part in np.split(readings, [0, 1, 25, 25]):
        found = pickle.loads(pickle.dumps(model.filter(part, method=method, after=found)))
    assert_same(found, model.filter(readings, method=method), rows=slice(25, None))


def test_smoothing_after_a_first_step_loses_nothing():
    model = random_model(np.random.default_rng(2))
    readings = model.sample(9, 0).observations
    found = model.smooth(readings[1:], after=model.smooth(readings[:1]), method="junction-tree")
    assert_same(found, model.smooth(readings, method="junction-tree"), rows=slice(1, None))


@pytest.mark.parametrize("verb", ["filter", "smooth"])
def test_many_series_and_other_containers(verb):
    model = random_model(np.random.default_rng(3), sensors=2)
    run, shown = getattr(pickle.loads(pickle.dumps(model)), verb), []
    series = np.float32([model.sample(10, seed).observations for seed in range(3)])
    one, batch = run(series[1]), run(series, threads=2, progress=shown.append)
    listed = run([series[0, :4], series[1], series[2, :0]])
    assert shown == sorted(shown)
    assert shown[-1] == 1
    assert [len(each) for each in listed.probs] == [4, 10, 0]
    for found in (batch, listed):
        assert_array_equal(found.probs[1], one.probs)
        assert found.log_likelihood[1] == one.log_likelihood
    assert_same(run(pd.DataFrame(series[1])), one)
    graph, evidence = model.to_graph(series[:, :3])
    assert fg.infer(graph, evidence)["mode"].probs.shape == (3, 3, 2)


def test_the_smoother_takes_singular_noise_and_a_known_start():
    model = tracker((0.3, 1), initial_cov=[0, 0, 1, 1])
    readings = model.sample(10, 0).observations
    found, exact = model.smooth(readings), model.smooth(readings, method="junction-tree")
    assert found.converged
    assert_same(found, exact, 0.03)


def test_samples_follow_their_modes():
    model = random_model(np.random.default_rng(4))
    modes, states, readings = model.sample(20_000, 0)
    for j, mode in enumerate(model.modes):
        at = np.flatnonzero(modes[1:] == j) + 1
        pushes = states[at] - states[at - 1] @ mode.transition.T
        assert_allclose(pushes.mean(axis=0), mode.offset, atol=0.05)
        assert_allclose(np.cov(pushes.T), mode.process_cov, atol=0.08)
        assert np.var(readings[at] - states[at] @ mode.observation.T) == pytest.approx(
            mode.observation_cov.item(), rel=0.1
        )
        assert np.mean(modes[1:][modes[:-1] == j] == j) == pytest.approx(model.transition[j, j], abs=0.05)
    assert model.sample(0).observations.shape == (0, 1)


def test_bad_input():
    model, other = tracker(), random_model(np.random.default_rng(0))
    for match, call in {
        "There are 1 modes": lambda: SwitchingModel(model.initial, model.transition, model.modes[:1]),
        "a kalman.StateSpace for each": lambda: SwitchingModel([1], [[1]], model.modes[0]),
        "same sensors": lambda: SwitchingModel(model.initial, np.eye(2), [model.modes[0], other.modes[0]]),
        "finite initial_cov": lambda: tracker(initial_cov=np.inf),
        "has controls": lambda: tracker(control=np.ones(4)),
        "vary with the step": lambda: tracker(process_offset=np.ones((7, 4))),
        "'imm' or 'gpb2'": lambda: model.filter([[0, 0]], method="kim"),
        "needs 2 components": lambda: model.filter(np.zeros((5, 3))),
        "2 modes and 4 states": lambda: model.filter([[0, 0]], after=other.filter([0])),
        "range of double": lambda: tracker(transition=1e90 * np.eye(4)).filter(np.full((9, 2), np.nan)),
    }.items():
        with pytest.raises(fg.ModelError, match=match):
            call()
