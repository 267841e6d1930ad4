"""Choices, against the exact hybrid engine and against solving every configuration apart."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import factorgraphs as fg
from tests.collapsed.worlds import doubtful_closures

SIGMA, WIDE = [0.1, 0.1, 0.03], [5, 5, 2]


def ring(rng, poses=24, closures=6):
    """Odometry round a circle, and closures of which about a third are false but plausible."""
    turn = np.linspace(0, 4 * np.pi, poses, endpoint=False)
    truth = fg.SE2(np.c_[4 * np.sin(turn), 4 - 4 * np.cos(turn), turn])
    first = rng.integers(0, poses // 2 - 2, closures)
    ends = np.array([first, first + poses // 2 + rng.integers(0, 2, closures)])

    def measure(i, j):
        exact = fg.SE2(truth.values[i]).between(fg.SE2(truth.values[j]))
        return exact.values + rng.normal(0, SIGMA, (len(i), 3))

    measured = measure(*ends) + (rng.random((closures, 1)) < 0.35) * rng.normal(0, [1, 1, 0.3], (closures, 3))
    graph = fg.FactorGraph()
    x = graph.variable("x", fg.SE2, shape=poses)
    graph.add(fg.Prior(x[0], [0, 0, 0], sigma=1e-3))
    graph.add(fg.Between(x[:-1], x[1:], measure(np.arange(poses - 1), np.arange(1, poses)), sigma=SIGMA))
    return graph, x[ends[0]], x[ends[1]], measured


def doubting(graph, a, b, measured):
    graph = graph.copy()
    valid = graph.discrete("valid", ["no", "yes"], shape=len(measured))
    graph.add(fg.Categorical(valid, [0.3, 0.7]))
    options = {"yes": fg.Between(a, b, measured, sigma=SIGMA), "no": fg.Between(a, b, measured, sigma=WIDE)}
    graph.add(fg.Choice(valid, options))
    return graph


def each_configuration(graph, a, b, measured):
    for flags in map(np.array, itertools.product([False, True], repeat=len(measured))):
        plain = graph.copy()
        plain.add(fg.Between(a, b, measured, sigma=np.where(flags[:, None], SIGMA, WIDE)))
        yield flags, np.log(np.where(flags, 0.7, 0.3)).sum(), plain


@pytest.mark.parametrize("seed", range(4))
def test_enumeration_and_search_find_the_best_closures(seed, monkeypatch):
    world = ring(np.random.default_rng(seed))
    scores = {
        tuple(flags): prior + fg.most_probable(plain).log_score
        for flags, prior, plain in each_configuration(*world)
    }
    for listed in (1 << 22, 0):
        monkeypatch.setattr("factorgraphs.engines.composite.deciding._MOST_LISTED", listed)
        best = fg.most_probable(doubting(*world))
        assert tuple(best["valid"] == "yes") == max(scores, key=scores.get)
        assert best.log_score == pytest.approx(max(scores.values()), abs=1e-3)
        assert best.converged
        assert not best.optimal


def test_laplace_mixes_the_configurations():
    world = ring(np.random.default_rng(5), closures=3)
    parts = [(flags, prior, fg.infer(plain)) for flags, prior, plain in each_configuration(*world)]
    logs = np.array([prior + each.log_evidence for _, prior, each in parts])
    weights = np.exp(logs - np.logaddexp.reduce(logs))
    posterior = pickle.loads(pickle.dumps(fg.infer(doubting(*world))))
    assert posterior.log_evidence == pytest.approx(np.logaddexp.reduce(logs))
    assert_allclose(posterior["valid"]["yes"], weights @ [flags for flags, *_ in parts], atol=1e-6)
    mean = fg.SE2(posterior["x[9]"].mean)
    steps = np.array([mean.local(fg.SE2(each["x[9]"].mean)) for *_, each in parts])
    covs = np.array([each["x[9]"].cov for *_, each in parts]) + steps[:, None] * steps[:, :, None]
    assert_allclose(weights @ steps, 0, atol=1e-5)
    assert_allclose(posterior.joint("x[9]").cov, np.tensordot(weights, covs, 1), atol=1e-5)
    assert (posterior.method, posterior.exact) == ("laplace", False)


def associations(readings, as_choice):
    """Each reading is of a different landmark. Being linear, it is a hybrid graph too."""
    graph, count = fg.FactorGraph(), len(readings)
    marks, bias = graph.real("marks", shape=count), graph.real("bias")
    which, faulty = graph.discrete("which", count, shape=count), graph.discrete("faulty", 2)
    graph.add(fg.Normal(marks, np.arange(count), sigma=0.6))
    graph.add(fg.Normal(bias, sigma=0.5))
    graph.add(fg.Table([which[0], faulty], 1 + np.arange(2.0 * count).reshape(count, 2)))
    for i, j in itertools.combinations(range(count), 2):
        graph.add(fg.Table([which[i], which[j]], 1 - np.eye(count)))
    sigmas = 0.2 + 0.1 * np.arange(count)
    if as_choice:
        graph.add(
            fg.Choice(which, {k: fg.Between(bias, marks[k], readings, sigma=sigmas[k]) for k in range(count)})
        )
    else:
        for switch, reading in zip(which, readings, strict=True):
            means = [marks[k] - bias - reading for k in range(count)]
            graph.add(fg.Normal(graph.real(f"zero{switch.positions}"), means, sigma=sigmas, given=switch))
    return graph, {} if as_choice else {f"zero{i}": 0.0 for i in range(count)}


@pytest.mark.parametrize(
    "evidence", [{}, {"which[1]": 0, "bias": 0.3}, {"which[2]": fg.Likelihood([9, 1, 0]), "faulty": 0}]
)
def test_linear_choices_agree_with_the_hybrid_engine(evidence):
    (graph, _), (twin, zeros) = (associations([1.4, 0.3, 1.1], each) for each in (True, False))
    best, wanted = fg.most_probable(graph, evidence), fg.most_probable(twin, evidence | zeros)
    assert best.optimal
    assert best.log_score == pytest.approx(wanted.log_score)
    for name in ("which", "faulty", "marks", "bias"):
        assert_allclose(best[name], wanted[name], atol=1e-7)
    found, exact = fg.infer(graph, evidence), fg.infer(twin, evidence | zeros)
    assert found.log_evidence == pytest.approx(exact.log_evidence)
    assert_allclose(found["faulty"].probs, exact["faulty"].probs, atol=1e-9)
    assert_allclose(found["marks"].variance, exact["marks"].variance, atol=1e-9)
    assert_allclose(found["marks[0]"].density([0, 1]), exact["marks[0]"].density([0, 1]))
    ours, theirs = (each.joint("bias", "which[0]", "marks[1]") for each in (found, exact))
    assert_allclose(ours.cov, theirs.cov, atol=1e-9)
    drawn = fg.sample(graph, 1500, evidence, rng=0)
    assert_allclose(drawn["marks"].mean(axis=0), exact["marks"].mean, atol=0.06)
    assert drawn["faulty"].mean() == pytest.approx(exact["faulty"][1], abs=0.05)


def test_a_search_respects_mutual_exclusion():
    readings = np.random.default_rng(0).permutation(7) + 0.1
    best = fg.most_probable(associations(readings, True)[0])
    assert_allclose(best["which"], readings.round())
    assert not best.optimal


def test_frames_and_impossible_evidence():
    graph, _ = associations([1.4, 0.3, 1.1], True)
    cases = pd.DataFrame({"which[0]": [0, 1, 2], "which[1]": [1, 1, 0]})
    best = fg.most_probable(graph, cases, on_impossible="flag")
    assert best.possible.tolist() == [True, False, True]
    assert best["which"][2].tolist() == [2, 0, 1]
    assert fg.infer(graph, cases, on_impossible="flag").possible.tolist() == [True, False, True]
    with pytest.raises(fg.ImpossibleEvidence):
        fg.sample(graph, 1, {"which[0]": 1, "which[1]": 1})


def test_outliers_of_a_curve_fit():
    @fg.residual
    def decay(b, time, measured):
        return b[0] * np.exp(-b[1] * time) - measured

    rng, time = np.random.default_rng(0), np.linspace(0, 4, 60)
    is_outlier = rng.random(60) < 0.3
    measured = 5 * np.exp(-0.7 * time) + rng.normal(0, 0.02, 60) + is_outlier * rng.uniform(1, 5, 60)
    graph = fg.FactorGraph()
    b, outlier = graph.real("b", dim=2, initial=[1, 1]), graph.discrete("outlier", 2, shape=60)
    graph.add(fg.Table([outlier], [1, 0.05]))
    graph.add(fg.Choice(outlier, {0: decay(b, time, measured, sigma=0.02), 1: None}))
    best = fg.most_probable(graph)
    assert (best[outlier] == is_outlier).all()
    assert_allclose(best[b], [5, 0.7], rtol=0.01)
    with pytest.raises(fg.TooLarge, match="most_probable"):
        fg.infer(graph)
    assert fg.infer(graph, {outlier[3:]: best[outlier][3:]})[b].sigma.max() < 0.05


def test_mistakes_are_named():
    graph = fg.FactorGraph()
    switch, x, y = graph.discrete("switch", ["a", "b"]), graph.real("x", shape=2), graph.real("y")
    near = fg.Prior(x, 0, sigma=1)
    for message, arguments in {
        "one discrete variable": (y, {"a": near}),
        "nothing for switch=b": (switch, {"a": near}),
        "takes a dict": (switch, [near, near]),
        "at least one": (switch, {"a": None, "b": []}),
        "nonlinear factor or a Normal": (switch, {"a": near, "b": fg.Table([switch], [1, 2])}),
        "zero noise": (switch, {"a": near, "b": fg.Normal(y, sigma=0)}),
        "do not broadcast": (graph.discrete("many", 2, shape=3), {0: near, 1: None}),
    }.items():
        with pytest.raises(fg.ModelError, match=message):
            fg.Choice(*arguments)
    graph.add(fg.Choice(switch, {"a": near, "b": [near, fg.Normal(y, sigma=9)]}))
    with pytest.raises(fg.Underdetermined, match="'y'"):
        fg.infer(graph)
    with pytest.raises(fg.ModelError, match="Laplace"):
        fg.infer(graph, method="gibbs")


@pytest.mark.usefixtures("data")
def test_a_tenth_of_the_loop_closures_false():
    graph, is_false = doubtful_closures("M3500", 195, 10)
    best, truth = fg.most_probable(graph), fg.most_probable(graph, {"valid": np.where(is_false, "no", "yes")})
    assert best.log_score >= truth.log_score - 1e-3
    assert ((best["valid"] == "no") != is_false).sum() <= 1  # The map is slack enough to prefer one.
