"""Against the linear model, the textbook's equations in covariance form, and a fine grid."""

import math
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import factorgraphs as fg
from factorgraphs.apps import kalman
from factorgraphs.model.motions import wrap

GAUSSIAN = ["extended", "unscented"]


def opaque(function):
    """The same function, which can no longer be traced."""
    if function.__code__.co_argcount == 1:
        return lambda x: function(np.array(x, float))
    return lambda x, u: function(np.array(x, float), u)


def assert_same(ours, theirs, tolerance):
    assert_allclose(ours.mean, theirs.mean, tolerance, tolerance)
    assert_allclose(ours.cov, theirs.cov, tolerance, tolerance)
    assert getattr(ours, "log_likelihood", 0) == pytest.approx(
        getattr(theirs, "log_likelihood", 0), tolerance
    )


def linear_pair(rng, rank=3, noise_rank=2, disguise=lambda function: function, steps=()):
    moves, reads, push = rng.normal(size=(3, 3)) / 2, rng.normal(size=(2, 3)), rng.normal(size=(3, 2))
    root, noise, start = (
        rng.normal(size=shape) for shape in ((*steps, 3, rank), (*steps, 2, noise_rank), (3, 2))
    )
    shared = {
        "process_cov": root @ root.mT,
        "observation_cov": noise @ noise.mT,
        "initial_mean": rng.normal(size=3),
        "initial_cov": start @ start.T,
    }
    transition, observation = disguise(lambda x, u: moves @ x + push @ u), disguise(lambda x: reads @ x + 1)
    return (
        kalman.Nonlinear(transition=transition, observation=observation, **shared),
        kalman.StateSpace(transition=moves, observation=reads, control=push, observation_offset=1, **shared),
    )


def data_for(linear, rng, steps):
    controls = rng.normal(size=(steps, 2))
    y = linear.sample(steps, rng, controls=controls).observations
    y[rng.random(y.shape) < 0.3] = np.nan
    return y, controls


@pytest.mark.parametrize("method", GAUSSIAN)
@pytest.mark.parametrize("disguise", [lambda function: function, opaque])
@pytest.mark.parametrize(
    ("rank", "noise_rank", "steps"), [(3, 2, ()), (1, 1, ()), (2, 0, ()), (0, 2, ()), (3, 2, (20,))]
)
def test_a_linear_model_gives_the_kalman_filter(method, disguise, rank, noise_rank, steps):
    rng = np.random.default_rng(rank)
    model, linear = linear_pair(rng, rank, noise_rank, disguise, steps)
    y, u = data_for(linear, rng, 15)
    tolerance = 1e-6 if disguise is opaque and method == "extended" else 1e-8
    for verb in ("filter", "smooth"):
        ours, theirs = (
            getattr(model, verb)(y, controls=u, method=method),
            getattr(linear, verb)(y, controls=u),
        )
        assert_same(ours, theirs, tolerance)
    ours, theirs = model.forecast(ours, 3, controls=u[:3]), linear.forecast(theirs, 3, controls=u[:3])
    assert_same(ours, theirs, tolerance)
    assert_same(ours.observations, theirs.observations, tolerance)


@pytest.mark.parametrize("method", [*GAUSSIAN, kalman.Particles(50)])
def test_the_kernels_stay_within_their_arrays(method, both_modes):
    rng = np.random.default_rng(0)
    model, linear = linear_pair(rng)
    y, u = data_for(linear, rng, 4)
    ours, theirs = model.filter(y, controls=u, method=method, rng=0), linear.filter(y, controls=u)
    assert abs((ours.mean - theirs.mean) / theirs.sigma).max() < (1e-9 if method in GAUSSIAN else 2)


@pytest.mark.parametrize("method", GAUSSIAN)
def test_an_exact_reading_of_what_is_known_changes_nothing_or_is_impossible(method):
    tied, reads = np.outer([1, 0.3], [1, 0.3]), np.array([[0.3, -1], [1, 0]])
    shared = {"process_cov": tied, "observation_cov": [0, 1], "initial_mean": [10, 3], "initial_cov": tied}
    model = kalman.Nonlinear(transition=lambda x: 0.9 * x, observation=lambda x: reads @ x, **shared)
    linear = kalman.StateSpace(transition=0.9 * np.eye(2), observation=reads, **shared)
    y = np.c_[np.zeros(30), np.random.default_rng(0).normal(size=30)]
    assert_same(model.smooth(y, method=method), linear.smooth(y), 1e-9)
    y[7, 0] = 0.1
    with pytest.raises(fg.ImpossibleEvidence, match="step 7"):
        model.filter(y, method=method)
    assert model.log_likelihood(y, method=method) == -np.inf


def swing(x):
    return np.array([x[0] + 0.1 * x[1], x[1] - np.sin(x[0])])


def shadow(x):
    return np.array([np.sin(x[0]), x[0] * x[1] / 4])


PENDULUM = {
    "process_cov": np.array([[0.01, 0.005], [0.005, 0.04]]),
    "observation_cov": np.array([[0.1, 0.03], [0.03, 0.2]]),
    "initial_mean": np.array([1.2, 0]),
    "initial_cov": np.array([[0.2, 0.05], [0.05, 0.3]]),
}


def swings(steps=25):
    rng, x, y = np.random.default_rng(1), np.array([1.0, 0.3]), []
    for _ in range(steps):
        y.append(shadow(x) + 0.3 * rng.normal(size=2))
        x = swing(x) + 0.1 * rng.normal(size=2)
    return np.where(rng.random((steps, 2)) < 0.2, np.nan, y)


def textbook(method, y):
    """The filter and the Rauch-Tung-Striebel smoother, for any way of passing a normal through a function."""

    def transform(function, mean, cov):
        if isinstance(method, kalman.Extended):
            slopes = np.array([function(mean + 1e-30j * unit).imag * 1e30 for unit in np.eye(2)]).T
            return function(mean), slopes @ cov @ slopes.T, cov @ slopes.T
        scale = method.alpha**2 * (2 + method.kappa)
        moves = np.linalg.cholesky(scale * cov).T
        moves, weights = np.vstack([[0, 0], moves, -moves]), np.array([1 - 2 / scale] + [0.5 / scale] * 4)
        values = np.array([function(mean + move) for move in moves])
        centre = weights @ values
        weights[0] += 1 - method.alpha**2 + method.beta
        return (
            centre,
            (values - centre).T * weights @ (values - centre),
            moves.T * weights @ (values - centre),
        )

    mean, cov, total, filtered, ahead = PENDULUM["initial_mean"], PENDULUM["initial_cov"], 0, [], []
    for reading in y:
        if (seen := ~np.isnan(reading)).any():
            centre, spread, cross = transform(shadow, mean, cov)
            spread = (spread + PENDULUM["observation_cov"])[seen][:, seen]
            gain = cross[:, seen] @ np.linalg.inv(spread)
            total += stats.multivariate_normal(centre[seen], spread).logpdf(reading[seen])
            mean, cov = mean + gain @ (reading - centre)[seen], cov - gain @ spread @ gain.T
        filtered.append((mean, cov))
        mean, cov, cross = transform(swing, mean, cov)
        cov = cov + PENDULUM["process_cov"]
        ahead.append((mean, cov, cross @ np.linalg.inv(cov)))
    smoothed = [filtered[-1]]
    for (mean, cov), (next_mean, next_cov, gain) in zip(filtered[-2::-1], ahead[-2::-1], strict=True):
        later = smoothed[0]
        smoothed.insert(
            0, (mean + gain @ (later[0] - next_mean), cov + gain @ (later[1] - next_cov) @ gain.T)
        )
    return [
        kalman.Estimates(*map(np.array, zip(*each, strict=True)), total, None)
        for each in (filtered, smoothed)
    ]


@pytest.mark.parametrize("disguise", [lambda function: function, opaque])
@pytest.mark.parametrize(
    "method",
    [kalman.Extended(), kalman.Unscented(), kalman.Unscented(1, 0, 1), kalman.Unscented(0.01, 2, 0)],
    ids=repr,
)
def test_a_pendulum_follows_the_textbook(method, disguise):
    model, y = (
        kalman.Nonlinear(transition=swing, observation=disguise(shadow), **PENDULUM),
        swings(),
    )
    filtered, smoothed = textbook(method, y)
    assert_same(model.filter(y, method=method), filtered, 1e-8)
    assert_same(model.smooth(y, method=method), smoothed, 1e-8)


@pytest.mark.parametrize("method", [*GAUSSIAN, "particles"])
def test_plain_python_gives_what_numpy_gives(method):
    def branching(x):
        return math.sin(x) if x > 0 else special.gamma(2) * x / 2

    def catching(x):
        try:
            return math.hypot(x, 1)
        except ValueError:  # A traced number raises one.
            return 0.0

    shared = {"process_cov": 0.3, "observation_cov": 0.5, "initial_mean": 0.4, "initial_cov": 1}
    plain = kalman.Nonlinear(transition=branching, observation=catching, **shared)
    traced = kalman.Nonlinear(
        transition=lambda x: np.where(x > 0, np.sin(x), x / 2), observation=lambda x: np.hypot(x, 1), **shared
    )
    y = [1.5, None, 0.8, 2.0]
    assert_same(plain.filter(y, method=method, rng=0), traced.filter(y, method=method, rng=0), 1e-8)
    with pytest.raises(fg.ModelError, match="transition cannot"):
        plain.to_graph(y)


@pytest.mark.parametrize("method", [*GAUSSIAN, kalman.Particles(300)])
@pytest.mark.parametrize("disguise", [lambda function: function, opaque])
def test_angles_that_wrap_equal_a_straight_line(method, disguise):
    shared = {"process_cov": 0.01, "observation_cov": 0.02, "initial_mean": np.pi}
    shared["initial_cov"] = 20 if method in GAUSSIAN else 0.05
    truth = np.pi + np.pi / 2 * np.arange(12) + 0.1 * np.random.default_rng(0).normal(size=12)
    truth[0] = np.nan
    turning = kalman.Nonlinear(
        transition=disguise(lambda x: wrap(x + np.pi / 2)),
        observation=disguise(lambda x: np.arctan2(np.sin(x), np.cos(x))),
        state_angles=0,
        observation_angles=[0],
        **shared,
    )
    straight = kalman.Nonlinear(transition=lambda x: x + np.pi / 2, observation=lambda x: x, **shared)
    verb, options = ("smooth", {}) if method in GAUSSIAN else ("filter", {"rng": 0})
    ours = getattr(turning, verb)(truth % (2 * np.pi), method=method, **options)
    theirs = getattr(straight, verb)(truth, method=method, **options)
    assert_same(ours, replace(theirs, mean=wrap(theirs.mean)), 1e-7)
    assert abs(turning.forecast(ours, 9).observations.mean).max() <= np.pi


@pytest.mark.parametrize("method", GAUSSIAN)
def test_going_on_step_by_step_equals_one_call(method):
    rng = np.random.default_rng(5)
    model, linear = linear_pair(rng, steps=(8,))
    (y, u), after = data_for(linear, rng, 8), None
    whole = model.filter(y, controls=u, method=method)
    for rows in (slice(0), slice(1), slice(1, 1), slice(1, 2), slice(2, 5)):
        after = model.filter(
            y[rows], controls=u[rows], method=method, after=pickle.loads(pickle.dumps(after))
        )
        assert_allclose(after.mean, whole.mean[rows])
    ours, theirs = (
        model.smooth(y[5:], controls=u[5:], after=after),
        model.smooth(y, controls=u, method=method),
    )
    assert_same(ours, replace(theirs, mean=theirs.mean[5:], cov=theirs.cov[5:]), 1e-9)
    assert ours.method == theirs.method


def test_particles_approach_the_kalman_filter():
    rng = np.random.default_rng(3)
    model, linear = linear_pair(rng, rank=2)
    y, u = data_for(linear, rng, 12)
    method, theirs = kalman.Particles(100_000), linear.filter(y, controls=u)
    after = model.filter(y[:2], controls=u[:2], method="extended")
    for t in range(2, 12):
        after = model.filter(y[t : t + 1], controls=u[t : t + 1], method=method, after=after, rng=0)
    whole = model.filter(y, controls=u, method=method, rng=0)
    for ours in (whole, after):
        assert ours.converged
        assert (
            abs((ours.mean - theirs.mean[-len(ours.mean) :]) / theirs.sigma[-len(ours.mean) :]).max() < 0.06
        )
        assert_allclose(ours.sigma, theirs.sigma[-len(ours.mean) :], 0.05)
        assert ours.log_likelihood == pytest.approx(theirs.log_likelihood, abs=0.1)
    ours, theirs = (
        m.forecast(r, 2, controls=u[:2]).observations for m, r in ((model, whole), (linear, theirs))
    )
    assert abs((ours.mean - theirs.mean) / theirs.sigma).max() < 0.06
    assert_allclose(ours.sigma, theirs.sigma, 0.05)
    assert_array_equal(model.filter(y[:5], controls=u[:5], method=method, rng=0).mean, whole.mean[:5])


@pytest.mark.parametrize(
    ("log_likelihood", "count"),
    [(lambda y, x: y * x - np.exp(x), 50_000), (lambda y, x: y * x - math.exp(x), 4000)],
    ids=["traced", "plain"],
)
def test_counts_with_their_own_likelihood_match_a_fine_grid(log_likelihood, count):
    y, grid = [2, 0, np.nan, 5, 3], np.linspace(-8, 8, 801)
    model = kalman.Nonlinear(
        transition=np.tanh, log_likelihood=log_likelihood, process_cov=0.5, initial_mean=0, initial_cov=1
    )
    ours, belief, total = model.filter(y, method=kalman.Particles(count), rng=1), stats.norm.pdf(grid) / 50, 0
    for t, value in enumerate(y):
        belief = belief * (1 if np.isnan(value) else np.exp(value * grid - np.exp(grid)))
        total, belief = total + np.log(belief.sum()), belief / belief.sum()
        assert ours.mean[t, 0] == pytest.approx(belief @ grid, abs=4 / count**0.5)
        belief = stats.norm.pdf(grid[:, None], np.tanh(grid), 0.5**0.5) @ belief / 50
    assert ours.log_likelihood == pytest.approx(total, abs=10 / count**0.5)
    assert model.forecast(ours).observations is None
    with pytest.raises(fg.ModelError, match="need observation="):
        model.filter(y, method="extended")


def walk(**changes):
    given = {"transition": lambda x: x, "observation": lambda x: x, "process_cov": 1, "observation_cov": 1}
    return kalman.Nonlinear(**given | {"initial_mean": 0, "initial_cov": 1} | changes)


def test_the_likelihood_of_few_particles_is_unbiased():
    y, model = [0.5, 2.0, 1.0, -1.0], walk()
    method = kalman.Particles(4, resample_below=1)
    rng = np.random.default_rng(0)
    ratios = np.exp([model.log_likelihood(y, method=method, rng=rng) for _ in range(1000)])
    ratios /= np.exp(model.log_likelihood(y))
    assert abs(ratios.mean() - 1) < 3 * stats.sem(ratios) < 0.15


def test_degenerate_particles_are_reported():
    outlier = walk().filter([0, 0, 300, 0], method="particles", rng=0)
    assert not outlier.converged
    assert 2 in outlier.degenerate_steps
    assert "DEGENERATE" in repr(outlier)
    assert not walk().filter([0], after=outlier).converged
    constant = walk(process_cov=0, observation_cov=0.01).filter(np.zeros(3000), method="particles", rng=0)
    assert constant.effective_sample_size[0] > 50
    assert not constant.converged
    bounded = walk(log_likelihood=lambda y, x: np.where(abs(y - x) < 1, 0.0, -np.inf))
    with pytest.raises(fg.Inconclusive, match=r"step 1.*every one of the 1,000"):
        bounded.filter([0, 100], rng=0)


def test_the_graph_has_the_smoothers_answer_on_a_line_and_a_better_mode_on_a_curve():
    rng = np.random.default_rng(0)
    model, linear = linear_pair(rng, steps=(9,))
    y, u = data_for(linear, rng, 8)
    posterior, theirs = fg.infer(*model.to_graph(y, controls=u)), linear.smooth(y, controls=u)
    assert_allclose(posterior["state"].mean, theirs.mean, atol=1e-6)
    assert_allclose(posterior["state"].cov, theirs.cov, atol=1e-6)
    assert posterior.log_evidence == pytest.approx(theirs.log_likelihood)
    model = kalman.Nonlinear(transition=swing, observation=shadow, observation_angles=0, **PENDULUM)
    solution = fg.most_probable(*model.to_graph(swings() + np.array([2 * np.pi, 0])))
    assert solution.converged
    assert solution.cost < solution.initial_cost
    assert_allclose(solution["state"], model.smooth(swings()).mean, atol=0.4)


def test_any_kind_of_array_and_a_pickled_model():
    model, y = kalman.Nonlinear(transition=swing, observation=shadow, **PENDULUM), swings().astype(np.float32)
    expected, frozen = model.filter(y.astype(float)), np.asfortranarray(y, float)
    frozen.flags.writeable = False
    for given in (y, frozen, y.tolist(), np.ma.masked_invalid(y), pd.DataFrame(y), pl.DataFrame(y)):
        assert_same(pickle.loads(pickle.dumps(model)).filter(given), expected, 1e-14)
    shown = []
    model.smooth(y, progress=shown.append)
    assert shown[-1] == 1


def test_the_usual_mistakes():
    for message, mistake in {
        "must be a function": lambda: walk(transition=np.eye(1)),
        r"must take \(x\) or \(x, u\)": lambda: walk(transition=lambda x, u, dt: x),
        "with observation_cov": lambda: walk(observation_cov=None),
        "must be finite": lambda: walk(initial_cov=np.inf),
        "not positive semidefinite": lambda: walk(process_cov=-1),
        "state_angles must list": lambda: walk(state_angles=[1]),
        "Leave the noise out": lambda: walk(transition=lambda x: x + np.random.default_rng().normal()).filter(
            [1.0, 2.0]
        ),
        "never changes": lambda: setattr(walk(), "process_cov", 2),
        "observation must return 1 number": lambda: walk(observation=lambda x: [x, x]).filter([1.0]),
        "not None": lambda: walk(transition=lambda x: None).filter([1.0, 2.0]),
        "takes a control": lambda: walk(transition=lambda x, u: x).filter([1.0]),
        "No function takes": lambda: walk(transition=lambda x, dt=1: x).filter([1.0], controls=[1.0]),
        "a row for each of 2": lambda: walk(transition=lambda x, u: x).filter([1, 2], controls=[1]),
        "entries for 2 steps": lambda: walk(process_cov=np.ones((2, 1, 1))).filter(np.ones(4)),
        "one series": lambda: walk().filter(np.ones((2, 3, 1))),
        "method must be": lambda: walk().filter([1.0], method="ekf"),
        "Particles only filter": lambda: walk().smooth([1.0], method="particles"),
        "positive definite observation_cov": lambda: walk(observation_cov=0).filter(
            [1.0], method="particles"
        ),
        "negative variances": lambda: walk().filter([1.0], method=kalman.Unscented(1, 0, -0.5)),
        "count must be": lambda: kalman.Particles(0),
        "step 0, observation is not finite at a sigma": lambda: walk(observation=np.sqrt).filter([1.0]),
        "step 1, transition is not finite at some": lambda: walk(transition=np.log).filter(
            [1, 1], method="particles"
        ),
        "range of a double": lambda: walk(transition=lambda x: 10 * x).forecast(
            [1.0], 400, method="extended"
        ),
    }.items():
        with pytest.raises(fg.ModelError, match=message):
            mistake()
    with pytest.raises(ValueError, match=r"math domain error\nIn transition, at step 1"):
        walk(transition=math.log).filter([0, 0])
    with pytest.raises(fg.TooLarge):
        walk().filter([1.0], method=kalman.Particles(10**13))


def test_replace_and_a_late_first_reading():
    model = walk().replace(observation=lambda x: [x, x], process_cov=3)
    y = [None] * 101 + [[1, 2]]
    noises = {"observation_cov": model._parts.observation_cov, "initial_cov": model.initial_cov}
    linear = kalman.StateSpace(transition=1, observation=[[1], [1]], process_cov=3, **noises)
    assert model.log_likelihood(y) == pytest.approx(linear.log_likelihood(y))


def test_a_graph_whose_first_heading_lies_beyond_pi():
    model = walk(initial_mean=4, initial_cov=0.01, state_angles=0, observation_angles=0)
    graph, evidence = model.to_graph(y := [4.1, 3.9, 4.0])
    assert_allclose(fg.most_probable(graph, evidence)["state"], model.smooth(y).mean + 2 * np.pi, rtol=1e-6)
