"""Inference in hidden Markov models, against enumeration, a plain recursion in logs, and hmmlearn."""

import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import factorgraphs as fg
from factorgraphs.apps import hmm
from factorgraphs.engines.chains.discrete import queries

total = np.logaddexp.reduce


def log(values):
    with np.errstate(divide="ignore"):
        return np.log(values)


def rows(rng, count, size, harsh=False):
    """Distributions. Harsh ones have zeros, and entries down to 1e-300."""
    weights = rng.dirichlet(np.ones(size), count)
    if harsh:
        weights *= rng.choice([0, 0, 1, 1, 1e-60, 1e-120, 1e-300], weights.shape)
        weights[np.arange(count), rng.integers(size, size=count)] = 1
    return weights / weights.sum(axis=1, keepdims=True)


def recursion(model, logs):
    """Filtered and smoothed marginals, the log-likelihood, the best score and the expected moves."""
    moves, logs = log(model.transition).astype(np.longdouble), logs.astype(np.longdouble)
    alpha, beta = logs.copy(), np.zeros_like(logs)
    alpha[0] += log(model.initial)
    best = alpha[0]
    for t in range(1, len(logs)):
        alpha[t] += total(alpha[t - 1, :, None] + moves)
        best = logs[t] + (best[:, None] + moves).max(axis=0)
        beta[-t - 1] = total(moves + logs[-t] + beta[-t], axis=1)
    log_z = total(alpha[-1])
    pairs = np.exp(alpha[:-1, :, None] + moves + (logs + beta)[1:, None] - log_z).sum(axis=0)
    found = (
        np.exp(alpha - total(alpha, axis=1)[:, None]),
        np.exp(alpha + beta - log_z),
        log_z,
        best.max(),
        pairs,
    )
    return [np.asarray(each, float)[()] for each in found]


def path_score(model, logs, states):
    moves = log(model.transition)[states[:-1], states[1:]].sum()
    return log(model.initial)[states[0]] + moves + logs[np.arange(len(states)), states].sum()


def check(model, observations, logs):
    filtered, smoothed, log_z, best, moves = recursion(model, logs)
    for found, wanted in (model.filter(observations), filtered), (model.smooth(observations), smoothed):
        assert_allclose(found.probs, wanted, rtol=1e-8, atol=1e-20)
        assert found.log_likelihood == pytest.approx(log_z, rel=1e-12, abs=1e-10)
    states, score = model.viterbi(observations)
    assert [score, path_score(model, logs, states)] == pytest.approx([best, best], rel=1e-12, abs=1e-10)
    fitted = model.fit(observations, max_iterations=1, fixed="emission").transition
    visited = moves.sum(axis=1) > 1e-6
    assert_allclose(fitted[visited], moves[visited] / moves[visited].sum(axis=1)[:, None], atol=1e-9)


@pytest.fixture
def short_slices(monkeypatch):
    monkeypatch.setattr(queries, "_SLICE_NANOSECONDS", 0)


@pytest.fixture
def weather():
    return hmm.HMM([0.6, 0.4], [[0.7, 0.3], [0.4, 0.6]], [[0.1, 0.4, 0.5], [0.6, 0.3, 0.1]])


def test_every_verb_matches_enumeration(both_modes):
    rng = np.random.default_rng(0)
    model, symbols = (
        hmm.HMM(rows(rng, 1, 3)[0], rows(rng, 3, 3), rows(rng, 3, 4)),
        [2, None, 0, 3, None, None],
    )
    logs = np.array([np.zeros(3) if s is None else log(model.emission[:, s]) for s in symbols])
    paths = np.array(list(itertools.product(range(3), repeat=6)))
    weights = np.exp([path_score(model, logs, path) for path in paths])
    marginals = np.einsum("p,ptk->tk", weights / weights.sum(), np.eye(3)[paths])
    assert_allclose(model.smooth(symbols).probs, marginals)
    assert model.log_likelihood(symbols) == pytest.approx(log(weights.sum()))
    assert_array_equal(model.viterbi(symbols).states, paths[weights.argmax()])
    ahead = model.predict(symbols[:4], 2)
    assert_allclose(ahead.probs, marginals[4:])
    assert_allclose(ahead.observations, marginals[4:] @ model.emission)
    drawn = model.sample_paths(symbols, 3000, rng=1)
    pairs = np.bincount(3 * paths[:, 2] + paths[:, 3], weights / weights.sum())
    assert_allclose(np.bincount(3 * drawn[:, 2] + drawn[:, 3], minlength=9) / 3000, pairs, atol=0.03)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 13, 18, 29, 50])
def test_zeros_and_extreme_ranges(both_modes, short_slices, size):
    rng = np.random.default_rng(size)
    for spread in (1, 60, 700, 2000):
        model = hmm.HMM(rows(rng, 1, size, True)[0], rows(rng, size, size, spread > 1), hmm.LogLikelihood())
        logs = rng.normal(0, 1, (40, size)) * rng.choice([1, spread], (40, 1))
        states = hmm.HMM(model.initial, model.transition, np.ones((size, 1))).sample(40, rng).states
        logs[(rng.random(logs.shape) < 0.1) & (np.arange(size) != states[:, None])] = -np.inf
        check(model, logs, logs)
        assert all(path_score(model, logs, path) > -np.inf for path in model.sample_paths(logs, 2, rng))


def test_a_state_comes_back_from_far_below_the_smallest_double():
    model = hmm.HMM([0.5, 0.5], np.eye(2), [[0.9, 0.1], [0.1, 0.9]])
    symbols = np.repeat([0, 1], [3000, 3001])
    smoothed = model.smooth(symbols)
    assert_allclose(smoothed.probs, np.tile([0.1, 0.9], (6001, 1)), rtol=1e-8)
    assert smoothed.log_likelihood == pytest.approx(3000 * np.log(0.09) + np.log(0.5), rel=1e-12)
    assert model.viterbi(symbols).states.all()
    assert_allclose(model.filter(symbols[3000:], after=model.filter(symbols[:3000])).probs[-1], [0.1, 0.9])
    drawn = model.sample_paths(symbols, 200, rng=0)
    assert (drawn == drawn[:, :1]).all()
    assert 0.8 < drawn.mean() < 0.97


def test_a_huge_common_term_changes_only_the_likelihood():
    model = hmm.HMM([0.2, 0.8], [[0.9, 0.1], [0.3, 0.7]], hmm.LogLikelihood())
    logs = np.array([[0, 0], [-3, 0], [0, 0], [-3, 0], [0, 0]])
    shifted = logs - 1e100 * np.array([[1], [0], [1], [0], [1]])
    assert_allclose(model.smooth(shifted).probs, model.smooth(logs).probs)
    assert_array_equal(model.viterbi(shifted).states, [1] * 5)
    assert model.log_likelihood(shifted) == pytest.approx(-3e100)


def test_parameters_cannot_be_changed(weather):
    with pytest.raises(AttributeError, match="Make a new HMM"):
        weather.transition = np.eye(2)
    with pytest.raises(ValueError, match="read-only"):
        weather.emission[0, 0] = 1


def test_left_to_right():
    transition = 0.995 * np.eye(6) + 0.005 * np.eye(6, k=1)
    transition[-1, -1] = 1
    model = hmm.HMM(np.eye(6)[0], transition, hmm.Gaussian(np.arange(6), sigma=0.2))
    values = np.concatenate([model.sample(n, rng=n).observations for n in (900, 1100)])
    check(model, values, stats.norm.logpdf(values[:, None], np.arange(6), 0.2))


@pytest.mark.parametrize("size", [4, 16, 64])
def test_hmmlearn_agrees_on_long_sequences(size):
    peer = pytest.importorskip("hmmlearn.hmm").CategoricalHMM(size, implementation="scaling")
    rng = np.random.default_rng(size)
    model = hmm.HMM(rows(rng, 1, size)[0], rows(rng, size, size), rows(rng, size, 40))
    peer.startprob_, peer.transmat_, peer.emissionprob_ = model.initial, model.transition, model.emission
    symbols = model.sample(400_000 // size, rng).observations
    (log_z, probs), (score, states) = peer.score_samples(symbols[:, None]), peer.decode(symbols[:, None])
    smoothed, path = model.smooth(symbols), model.viterbi(symbols)
    assert_allclose(smoothed.probs, probs, atol=1e-12)
    assert [smoothed.log_likelihood, path.log_score] == pytest.approx([log_z, score], rel=1e-10)
    assert path_score(model, log(model.emission.T)[symbols], path.states) == pytest.approx(score, rel=1e-10)
    assert (path.states == states).mean() > 0.99  # The rest are ties.


@pytest.mark.parametrize("kind", ["diagonal", "full"])
def test_partly_missing_vectors_count(both_modes, kind):
    rng = np.random.default_rng(3)
    mean, roots = rng.normal(size=(2, 3)) + 1e6, rng.normal(size=(2, 3, 3))
    cov = roots @ roots.swapaxes(1, 2) * (np.eye(3) if kind == "diagonal" else 1)
    noise = {"cov": cov} if kind == "full" else {"variance": cov.diagonal(axis1=1, axis2=2)}
    model = hmm.HMM([0.3, 0.7], rows(rng, 2, 2), hmm.Gaussian(mean, **noise))
    values = model.sample(40, rng).observations
    values[rng.random(values.shape) < 0.4] = values[5] = np.nan
    logs = np.zeros((40, 2))
    for (t, seen), k in itertools.product(enumerate(~np.isnan(values)), range(2)):
        if seen.any():
            logs[t, k] = stats.multivariate_normal(mean[k, seen], cov[k][seen][:, seen]).logpdf(
                values[t, seen]
            )
    check(model, values, logs)
    listed = [
        None if t == 5 else [None if v != v else v for v in row] for t, row in enumerate(values.tolist())
    ]
    for form in listed, np.ma.masked_invalid(values), pd.DataFrame(values), pl.DataFrame(values):
        assert model.log_likelihood(form) == model.log_likelihood(values)


def test_samples_and_predictions_have_the_stationary_moments():
    emission = hmm.Gaussian([[0, 1], [3, -1]], cov=[[[1, 0.8], [0.8, 1]], [[2, -1], [-1, 1]]])
    model = hmm.HMM([1, 0], [[0.9, 0.1], [0.3, 0.7]], emission)
    states, values = model.sample(100_000, rng=0)
    ahead = model.predict([], 60)
    assert_allclose(ahead.probs[[0, -1]], [[1, 0], [0.75, 0.25]])
    assert states[1:][states[:-1] == 1].mean() == pytest.approx(0.7, abs=0.01)
    assert_allclose(values.mean(axis=0), ahead.observations.mean[-1], atol=0.03)
    assert_allclose(np.cov(values.T), ahead.observations.cov[-1], atol=0.06)


def test_an_emission_function_never_sees_what_is_missing():
    model = hmm.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], lambda y: stats.poisson.logpmf(y[:, None], [2, 9]))
    counts = np.array([1, 3, np.nan, 12, 8])
    check(model, counts, np.nan_to_num(stats.poisson.logpmf(counts[:, None], [2, 9])))


def test_many_sequences_are_each_on_their_own(weather, short_slices):
    sequences = [weather.sample(n, rng=n).observations for n in (0, 1, 70, 2, 0, 0, 17, 16, 5, 0)]
    for verb in weather.filter, weather.smooth, weather.viterbi:
        for threads in (1, 3):
            found, wanted = (
                [(r.probs, r.log_likelihood) if hasattr(r, "probs") else r for r in results]
                for results in ([verb(sequences, threads=threads)], map(verb, sequences))
            )
            for (array, number), own, own_number in zip(wanted, *found[0], strict=True):
                assert_allclose(own, array, rtol=1e-13)
                assert own_number == pytest.approx(number, rel=1e-13)
    stacked = np.array([sequences[2][:10], sequences[6][:10]])
    assert_array_equal(weather.smooth(stacked).probs, weather.smooth(stacked.tolist()).probs)
    assert weather.sample_paths(stacked, 3).shape == (2, 3, 10)
    assert weather.predict(sequences, 4).probs.shape == (10, 4, 2)


def test_a_filter_goes_on_from_where_it_stopped(weather):
    sequences = [weather.sample(30, rng=seed).observations for seed in range(3)]
    whole, cuts = weather.filter(sequences), (0, 12, 30)
    first = weather.filter([each[:cut] for each, cut in zip(sequences, cuts, strict=True)])
    rests = [each[cut:] for each, cut in zip(sequences, cuts, strict=True)]
    second = weather.filter(rests, after=pickle.loads(pickle.dumps(first)))
    assert_allclose([np.vstack(parts) for parts in zip(first.probs, second.probs, strict=True)], whole.probs)
    assert_allclose(second.log_likelihood, whole.log_likelihood)
    assert_allclose(weather.predict(second, 2).probs, weather.predict(sequences, 2).probs)
    assert_allclose(weather.smooth(rests, after=first).probs[1], weather.smooth(sequences[1]).probs[12:])


def test_impossible_sequences_are_named():
    model = hmm.HMM([1, 0], [[0.5, 0.5], [0, 1]], np.eye(2))
    sequences = [[0, 1], [0, 0, 1, None, 0, 1], [1]]
    for verb in model.filter, model.smooth, model.viterbi, model.fit, lambda y: model.sample_paths(y, 1):
        with pytest.raises(fg.ImpossibleEvidence, match=r"Sequence 1 .* step 4 ") as caught:
            verb(sequences)
        assert caught.value.rows == (1, 2)
    with pytest.raises(fg.ImpossibleEvidence, match=r"The sequence .* step 3 "):
        model.filter([1, 0], after=model.filter([0, 1]))
    assert_allclose(model.log_likelihood(sequences), [np.log(0.5), -np.inf, -np.inf])


def test_any_container_of_symbols(weather):
    wanted, gappy = weather.smooth([2, None, 0, 1]).probs, np.array([2, np.nan, 0, 1])
    forms = [gappy.astype(np.float32), gappy.repeat(2)[::2], np.broadcast_to(gappy, 4), tuple(gappy)]
    forms += [np.ma.array([2, 99, 0, 1], np.uint8, mask=[0, 1, 0, 0]), pl.Series([2, None, 0, 1])]
    for form in [*forms, pd.Series([2, None, 0, 1], dtype="Int64")]:
        assert_array_equal(weather.smooth(form).probs, wanted)
        assert_array_equal(weather.smooth([form, [0]]).probs[0], wanted)
    named = hmm.HMM(weather.initial, weather.transition, hmm.Categorical(weather.emission, ["w", "NA", "c"]))
    for form in list, pd.Series, pl.Series:
        assert_array_equal(named.smooth(form(["c", None, "w", "NA"])).probs, wanted)
    assert set(named.sample(50, rng=0).observations) == {"w", "NA", "c"}


def test_pickles_threads_progress_and_interrupts(weather):
    symbols, seen = weather.sample(100_000, rng=0).observations, []
    wanted = weather.smooth(symbols, threads=1, progress=seen.append)
    assert len(seen) > 3
    assert seen == sorted(seen)
    assert seen[-1] == 1
    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(pickle.loads(pickle.dumps(weather)).smooth, [symbols] * 3):
            assert_array_equal(found.probs, wanted.probs)
            assert found.log_likelihood == wanted.log_likelihood

    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        weather.smooth(symbols, threads=2, progress=interrupt)


def test_too_large_a_job_is_refused(weather):
    for job in (
        lambda: weather.sample(10**13),
        lambda: weather.predict([0], 10**13),
        lambda: weather.sample_paths([0, 1], 10**13),
    ):
        with pytest.raises(fg.TooLarge):
            job()


EVEN = [0.5, 0.5], np.full((2, 2), 0.5)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda m: m.smooth([0, 3]), "no state 3"),
        (lambda m: m.smooth(np.array([0, -1])), "no state -1"),
        (lambda m: m.smooth(np.array([0.5])), "no state 0.5"),
        (lambda m: m.smooth(np.zeros((5, 1), int)), "ravel"),
        (lambda m: m.smooth(1), r"needs shape \(steps,\)"),
        (lambda m: m.smooth([[0, 1], 1]), r"needs shape \(steps,\)"),
        (lambda m: m.filter([0], after=m.filter([[0], [1]])), "as many sequences"),
        (lambda m: m.fit([0], fixed=["means"]), "'means'"),
        (lambda m: m.fit([0], tolerance=-1), "tolerance"),
        (lambda m: m.predict([0], 1.5), "steps"),
        (lambda _: hmm.HMM([0.5, 0.5], [[0.5, 0.4], [0, 1]], np.eye(2)), "transition.*state=0 sums to 0.9"),
        (lambda _: hmm.HMM(*EVEN, np.eye(3)), "emission 3"),
        (lambda _: hmm.Categorical(np.eye(2), "abc"), "3 symbols"),
        (lambda _: hmm.Gaussian([0, 1]), "exactly one"),
        (lambda _: hmm.Gaussian([0, 1], sigma=[1, -1]), "positive"),
        (lambda _: hmm.Gaussian(np.eye(2), cov=np.ones((2, 2))), "positive definite"),
        (lambda _: hmm.Gaussian(np.ones((2, 3)), variance=[1, 1]), r"shape \(2, 3\)"),
        (lambda _: hmm.HMM(*EVEN, hmm.Gaussian(np.eye(2), sigma=1)).smooth(np.ones((4, 3))), "2 components"),
        (lambda _: hmm.HMM(*EVEN, hmm.Gaussian([0, 1], sigma=1)).smooth([np.inf]), "cannot be inf"),
        (lambda _: hmm.HMM(*EVEN, hmm.LogLikelihood()).smooth([[0, np.nan]]), "nan in state 1"),
        (lambda _: hmm.HMM(*EVEN, hmm.LogLikelihood()).sample(3), "cannot sample"),
        (lambda _: hmm.HMM(*EVEN, np.exp).smooth([1, 2]), r"return shape \(2, 2\)"),
        (lambda _: hmm.HMM.from_data([0.5, 1.2], 2), "gaussian"),
        (lambda _: hmm.HMM.from_data([None], 2, "gaussian"), "without any observation"),
    ],
)
def test_mistakes_are_named(weather, mistake, message):
    with pytest.raises(fg.ModelError, match=message):
        mistake(weather)
