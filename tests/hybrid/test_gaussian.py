"""Vectors, groups and undirected factors, against dense algebra."""

import math

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, stats

import factorgraphs as fg


def random_cov(rng, size, rank=None):
    root = rng.normal(size=(size, rank or size + 1))
    return root @ root.T


def condition(mean, cov, seen, values):
    gain = np.linalg.solve(cov[np.ix_(seen, seen)], cov[seen]).T
    log_evidence = stats.multivariate_normal(mean[seen], cov[np.ix_(seen, seen)]).logpdf(values)
    return mean + gain @ (values - mean[seen]), cov - gain @ cov[seen], log_evidence


def state_space(rng, steps=6, rank=None):
    """The graph, and the mean and covariance of all of x followed by all of y."""
    move, look = rng.normal(size=(steps - 1, 3, 3)) / 2, rng.normal(size=(2, 3))
    start, push, blur = random_cov(rng, 3), random_cov(rng, 3, rank), random_cov(rng, 2)
    drift = rng.normal(size=(steps, 3))
    graph = fg.FactorGraph()
    x, y = graph.real("x", 3, shape=steps), graph.real("y", 2, shape=steps)
    graph.add(fg.Normal(x[0], drift[0], information=np.linalg.inv(start)))
    graph.add(fg.Normal(x[1:], move @ x[:-1] + drift[1:], cov=push))
    graph.add(fg.Normal(y, x @ look.T, cov=blur))
    weights = np.zeros((5 * steps, 5 * steps))
    weights[3 : 3 * steps, : 3 * steps - 3] = linalg.block_diag(*move)
    weights[3 * steps :, : 3 * steps] = np.kron(np.eye(steps), look)
    mixing = np.linalg.inv(np.eye(5 * steps) - weights)
    noise = linalg.block_diag(start, *[push] * (steps - 1), *[blur] * steps)
    return graph, mixing @ np.append(drift, np.zeros(2 * steps)), mixing @ noise @ mixing.T


@pytest.mark.parametrize("rank", [None, 1, 2])
def test_a_state_space_model_with_partly_missing_vectors(rank, both_modes):
    rng = np.random.default_rng(rank or 0)
    graph, mean, cov = state_space(rng, rank=rank)
    readings = np.where(rng.random((6, 2)) < 0.6, rng.normal(size=(6, 2)), np.nan)
    seen = [7, *18 + np.flatnonzero(~np.isnan(readings))]
    mean, cov, log_evidence = condition(mean, cov, seen, np.append(0.5, readings[~np.isnan(readings)]))
    x = graph["x"]
    for evidence in ({"y": readings, "x[2,1]": 0.5}, {"y": np.ma.masked_invalid(readings), x[2][1]: 0.5}):
        posterior = fg.infer(graph, evidence)
        assert posterior.log_evidence == pytest.approx(log_evidence)
        assert_allclose(np.append(posterior[x].mean, posterior["y"].mean), mean, atol=1e-10)
        assert_allclose(np.append(posterior[x].variance, posterior["y"].variance), cov.diagonal(), atol=1e-10)
        assert_allclose(posterior[x].cov[4], cov[12:15, 12:15], atol=1e-10)
        assert_allclose(posterior.joint(x[:-1], x[1:]).cov[1], cov[3:9, 3:9], atol=1e-10)
        assert_allclose(fg.most_probable(graph, evidence)[x].ravel(), mean[:18], atol=1e-10)
    whole = fg.MultivariateNormal.from_graph(graph, evidence)
    assert whole.names[:4] == ["x[0,0]", "x[0,1]", "x[0,2]", "x[1,0]"]
    assert_allclose(whole.mean, mean, atol=1e-10)
    assert_allclose(whole.cov, cov, atol=1e-10)


def test_a_joint_normal_becomes_a_network_and_comes_back():
    rng = np.random.default_rng(0)
    for rank in (None, 2):
        normal = fg.MultivariateNormal(list("abcd"), rng.normal(size=4), random_cov(rng, 4, rank))
        again = fg.MultivariateNormal.from_graph(normal.to_graph())
        assert_allclose(again.mean, normal.mean)
        assert_allclose(again.cov, normal.cov, atol=1e-12)
    with pytest.raises(fg.ModelError, match="real variables"):
        fg.MultivariateNormal.from_graph(fg.examples.waste())


def test_vector_samples_forward_and_given_evidence():
    graph, mean, cov = state_space(np.random.default_rng(3), rank=2)
    for evidence, (centre, spread) in (
        ({}, (mean, cov)),
        ({"y[2,0]": 1}, condition(mean, cov, [22], np.ones(1))[:2]),
    ):
        draws = fg.sample(graph, 50_000, evidence, rng=1).to_frame().to_numpy()
        scales = np.sqrt(abs(spread.diagonal())) + 1e-6
        assert abs((draws.mean(0) - centre) / scales).max() < 0.03
        assert abs((np.cov(draws.T) - spread) / np.outer(scales, scales)).max() < 0.03


@pytest.mark.parametrize("library", [pd, pl])
def test_vectors_in_frames(library):
    graph, _, _ = state_space(np.random.default_rng(1), steps=2)
    lists = library.DataFrame({"y[0]": [[1.0, 2.0], None, [None, 3.0]], "y[1,1]": [None, 4, 5]})
    batch = fg.infer(graph, lists)
    for row, case in enumerate([{"y[0]": [1, 2]}, {"y[1,1]": 4}, {graph["y"][:, 1]: [3, 5]}]):
        assert_allclose(batch["x"].cov[row], fg.infer(graph, case)["x"].cov)
        assert batch.to_frame()["x[1,2].mean"][row] == pytest.approx(fg.infer(graph, case)["x"].mean[1, 2])
    assert fg.plan(graph, ["y[0,0]", "y[0,1]", "y[1,1]"]).order.count("y[1]") == 1
    assert "y[0]" not in fg.plan(graph, ["y[0,0]", "y[0,1]", "y[1,1]"]).order


def grid(side, rng):
    graph = fg.FactorGraph()
    x, number = graph.real("x", shape=(side, side)), np.arange(side * side).reshape(side, side)
    rows, targets = [], []
    for a, b in ((np.s_[1:], np.s_[:-1]), (np.s_[:, 1:], np.s_[:, :-1])):
        steps, sigma = rng.normal(size=x[a].shape), rng.uniform(0.1, 3, x[a].shape)
        graph.add(fg.Normal(x[a] - x[b], steps, sigma=sigma))
        unit = np.eye(side * side)
        rows.append((unit[number[a].ravel()] - unit[number[b].ravel()]) / sigma.reshape(-1, 1))
        targets.append((steps / sigma).ravel())
    return graph, np.vstack(rows), np.concatenate(targets)


@pytest.mark.parametrize("side", [2, 5, 24])
def test_an_undirected_grid(side):
    graph, rows, targets = grid(side, np.random.default_rng(side))
    with pytest.raises(fg.Underdetermined) as raised:
        fg.infer(graph)
    assert len(raised.value.variables) == side * side
    posterior = fg.infer(graph, {"x[0,0]": 0})
    cov = np.linalg.inv(rows[:, 1:].T @ rows[:, 1:])
    mean = cov @ rows[:, 1:].T @ targets
    assert_allclose(posterior["x"].mean.ravel()[1:], mean, atol=1e-9)
    assert_allclose(posterior["x"].variance.ravel()[1:], cov.diagonal(), rtol=1e-9)
    peak = (stats.norm.logpdf(rows[:, 1:] @ mean - targets) + np.log(rows.max(axis=1))).sum()
    assert fg.most_probable(graph, {"x[0,0]": 0}).log_score == pytest.approx(peak)
    assert posterior.log_evidence == pytest.approx(peak + np.linalg.slogdet(2 * math.pi * cov)[1] / 2)


def test_rank_is_judged_rightly_whatever_the_scales():
    for seed in range(200):
        rng = np.random.default_rng(seed)
        size, count = rng.integers(2, 9), rng.integers(8, 30)
        rows = rng.normal(size=(count, size - 1)) @ np.linalg.qr(rng.normal(size=(size, size)))[0][1:]
        units = 10 ** rng.uniform(-5, 5, size)
        graph = fg.FactorGraph()
        x = graph.real("x", shape=size)
        graph.add(fg.Normal(rows * units @ x, rng.normal(size=count), sigma=10 ** rng.uniform(-2, 2, count)))
        with pytest.raises(fg.Underdetermined):
            fg.infer(graph)
        graph.add(fg.Normal(x * units, sigma=1e6))
        assert 1e11 < (fg.infer(graph)[x].variance * units**2).sum() < 1.001e12


def test_underdetermined_names_only_the_loose_variables(both_modes):
    graph = fg.FactorGraph()
    a, b, c, v = graph.real("a"), graph.real("b"), graph.real("c"), graph.real("v", 2)
    graph.add(fg.Normal(a - b, sigma=1))
    graph.add(fg.Normal(c, sigma=1))
    graph.add(fg.Normal(v, information=[[1, 1], [1, 1]]))
    for verb in (fg.infer, fg.most_probable, lambda graph: fg.sample(graph, 2)):
        with pytest.raises(fg.Underdetermined, match="'a', 'b', 'v'") as raised:
            verb(graph)
        assert raised.value.variables == ("a", "b", "v")
    assert fg.infer(graph, {a: 1, v[0]: 2})[v].mean.tolist() == [2, -2]
    with pytest.raises(fg.Underdetermined, match=r"Row 1 \(index q\).*'a', 'b', so"):
        fg.infer(graph, pd.DataFrame({"a": [1, None], "v[0]": [1, 1]}, index=["p", "q"]))


def test_an_improper_configuration_counts_only_if_it_is_possible():
    graph = fg.FactorGraph()
    sensor, x = graph.discrete("sensor", ["on", "off"]), graph.real("x")
    graph.add(fg.Table(sensor, log=[0, -5000]))
    graph.add(fg.Normal(x, 3, information=[4, 0], given=sensor))
    with pytest.raises(fg.Underdetermined, match="'x'"):
        fg.infer(graph)
    assert fg.infer(graph, {sensor: fg.Likelihood([1, 0])})[x].variance == 0.25


def test_a_regression_with_many_rows_or_many_parents():
    rng = np.random.default_rng(0)
    inputs, outputs = rng.normal(size=(3000, 80)), rng.normal(size=3000)
    cov = np.linalg.inv(inputs.T @ inputs / 4 + np.eye(80))
    for dim, shape in ((80, ()), (None, 80)):
        graph = fg.FactorGraph()
        w, y = graph.real("w", dim, shape), graph.real("y", shape=3000)
        graph.add(fg.Normal(w, sigma=1))
        graph.add(fg.Normal(y, inputs @ w, sigma=2))
        posterior = fg.infer(graph, {y: outputs}, targets=w)
        assert_allclose(posterior[w].mean, cov @ inputs.T @ outputs / 4, atol=1e-12)
        assert_allclose(posterior[w].variance, cov.diagonal())


@pytest.mark.parametrize(("slope", "noise"), [(0.5, 1.0), (1.0, 1e-18), (1.5, 1e-3)])
def test_a_long_chain_reaches_its_steady_state(slope, noise):
    graph = fg.FactorGraph()
    x, y = graph.real("x", shape=30_000), graph.real("y", shape=30_000)
    graph.add(fg.Normal(x[0], sigma=1))
    graph.add(fg.Normal(x[1:], slope * x[:-1], variance=1))
    graph.add(fg.Normal(y, x, variance=noise))
    diagonal = 1 + slope**2 + 1 / noise
    for order in (None, x, x[::-1]):
        posterior = fg.infer(graph, {y: 0.0}, method=fg.JunctionTree(order=order))
        assert posterior[x].variance[15_000] == pytest.approx((diagonal**2 - 4 * slope**2) ** -0.5, rel=1e-11)


def test_a_star_is_not_eliminated_from_its_hub():
    graph = fg.FactorGraph()
    before, hub, after = (
        graph.real("before", shape=30_000),
        graph.real("hub"),
        graph.real("after", shape=30_000),
    )
    for leaves in (before, after):
        graph.add(fg.Normal(leaves, hub, variance=1))
    assert fg.plan(graph).continuous_width == 1
    assert fg.infer(graph, {before: 2.0})[after].variance[0] == pytest.approx(1 + 1 / 30_000)


def test_overflow_is_an_error():
    graph = fg.FactorGraph()
    x = graph.real("x", shape=2000)
    graph.add(fg.Normal(x[0], 1, sigma=1))
    graph.add(fg.Normal(x[1:], 3 * x[:-1], sigma=1))
    for order in (None, x):
        with pytest.raises(fg.ModelError, match="range of double"):
            fg.infer(graph, method=fg.JunctionTree(order=order))
    with pytest.raises(fg.ModelError, match="range of double"):
        fg.sample(graph, 1)


def test_conflicting_evidence_is_named_though_nothing_has_a_prior():
    graph = fg.FactorGraph()
    x, a, b = graph.real("x"), graph.real("a"), graph.real("b")
    graph.add(fg.Normal(a, x, variance=0))
    graph.add(fg.Normal(b, x, variance=0))
    with pytest.raises(fg.ImpossibleEvidence, match="a=1"):
        fg.infer(graph, {a: 1, b: 2})
