"""Chains built as graphs, beside the general engine and the application."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import factorgraphs as fg
from factorgraphs.engines.chains.gaussian import graphs
from tests.apps.dense import changed, random_model, readings

STEPS = 60
MOVES = np.array([[1, 0.5], [-0.2, 0.8]])


@pytest.fixture
def answered(monkeypatch):
    """Whether each query took the chain's path."""
    taken = []
    for verb in ("marginals", "mode"):

        def spy(*arguments, real=getattr(graphs._ChainGraph, verb)):  # noqa: B008
            found = real(*arguments)
            taken.append(found is not None)
            return found

        monkeypatch.setattr(graphs._ChainGraph, verb, spy)
    return taken


def compare(graph, evidence=None, targets=None):
    plan, general = (fg.plan(graph, targets=targets, method=m) for m in (None, fg.BucketElimination()))
    found, expected = plan.infer(evidence), general.infer(evidence)
    assert found.log_evidence == pytest.approx(expected.log_evidence, rel=1e-9)
    for key in targets or expected:
        assert_allclose(found[key].mean, expected[key].mean, rtol=1e-8, atol=1e-8)
        assert_allclose(found[key].cov, expected[key].cov, rtol=1e-8, atol=1e-8)
    best, other = plan.most_probable(evidence), general.most_probable(evidence)
    assert best.log_score == pytest.approx(other.log_score, rel=1e-9)
    for name in other:
        assert_allclose(best[name], other[name], rtol=1e-8, atol=1e-8)
    return found


@pytest.mark.parametrize("seed", range(12))
def test_to_graph(seed, answered):
    rng, shape = np.random.default_rng(seed), [(), (3,), None][seed % 3]
    model = random_model(rng, 3, 2, STEPS if seed % 2 else None, diffuse=seed > 5, control=[1, 0, 2])
    model = changed(model, transition=model.transition / 2 + np.eye(3) / 8, process_cov=[1, 0.5, seed % 4])
    u = rng.normal(size=STEPS)
    y = np.array([readings(rng, model, STEPS, seed % 5 / 10, u) for _ in range(3)])
    y = [y[0], y[1, :30], y[2, :9]] if shape is None else y if shape else y[0]
    found, smoothed = compare(*model.to_graph(y, controls=u)), model.smooth(y, controls=u)
    assert answered == [True, True]
    assert found.log_evidence == pytest.approx(np.sum(smoothed.log_likelihood), rel=1e-11)
    assert_allclose(found["state"].mean.reshape(-1, 3), np.vstack(smoothed.mean), rtol=1e-9, atol=1e-9)


def test_nile_without_a_prior(data, answered):
    flow, graph = np.loadtxt(data / "series/nile.csv", delimiter=",", skiprows=1)[:, -1], fg.FactorGraph()
    x = graph.real("x", shape=100)
    graph.add(fg.Normal(x[1:] - x[:-1], variance=1469.1))
    graph.add(fg.Normal(1 * x, flow, variance=15099))
    assert compare(graph).log_evidence == pytest.approx(-632.5456, abs=5e-5)
    assert answered == [True, True]


def track(shape=(STEPS,), prior=True):
    graph = fg.FactorGraph()
    y, x = graph.real("y", shape=shape), graph.real("x", dim=2, shape=shape)
    graph.add(fg.Normal(y, 2 * x[..., 0] + 1, sigma=0.5))
    if prior:
        graph.add(fg.Normal(x[0], [1, 2], cov=[[2, 1], [1, 3]]))
    values = np.random.default_rng(0).normal(size=shape)
    return graph, x, y, np.ma.masked_greater(values, 1)


@pytest.mark.parametrize("shape", [(2 * STEPS,), (40, 3)])
@pytest.mark.parametrize("form", ["conditional", "undirected", "in two parts", "backwards", "more sensors"])
def test_other_ways_to_write_a_chain(form, shape, answered):
    graph, x, y, values = track(shape, prior=form != "backwards")
    if form == "undirected":
        graph.add(fg.Normal(2 * x[1:] - MOVES @ x[:-1], [0.1, 0.2], information=[[2, 1], [1, 3]]))
    elif form == "in two parts":
        graph.add(fg.Normal(x[9:], MOVES @ x[8:-1], sigma=[0, 1]))
        graph.add(fg.Normal(x[1:9], x[:8], sigma=2))
    elif form == "backwards":
        graph.add(fg.Normal(x[:-1], MOVES @ x[1:], sigma=1))
    else:
        graph.add(fg.Normal(x[1:], MOVES @ x[:-1], sigma=1))
    if form == "more sensors":
        graph.add(fg.Normal(1 * x[::7], [3, 4], information=[[1, 1], [1, 1]]))
        graph.add(fg.Normal(graph.real("unread", dim=2, shape=x[5:8].shape), x[5:8], cov=[[1, 1], [1, 2]]))
    found = compare(graph, {y: values})
    compare(graph, {y[3:]: values[3:], y[0]: 1.0}, targets=[y[10:20], x[4]])
    assert answered == [True] * 4
    assert_allclose(pickle.loads(pickle.dumps(found))[x].mean, found[x].mean)


def test_what_is_left_to_the_general_engine(answered):
    graph, x, y, values = track(prior=False)
    graph.add(fg.Normal(x[1:], x[:-1], sigma=1))
    with pytest.raises(fg.Underdetermined):
        fg.infer(graph, {y: values})
    compare(graph, {y: values, x[7]: [1, 2]})
    graph.add(fg.Normal(x[0], sigma=1))
    with pytest.raises(fg.ImpossibleEvidence):
        fg.infer(graph, {y: 1.0, y[3]: 2.0})
    assert not any(answered)
    graph.add(fg.Normal(x[0] - x[-1], sigma=1))
    assert graphs.recognise(graph.snapshot()) is None


def test_evidence_on_a_long_array_of_vectors():
    rng = np.random.default_rng(0)
    model = random_model(rng, 2, 3, transition=MOVES)
    y = np.array([readings(rng, model, 400) for _ in range(3)])
    assert_allclose(fg.infer(*model.to_graph(y))["state"].mean, model.smooth(y).mean, atol=1e-10)


def test_memory_and_progress():
    graph, x, y, values = track((20_000,))
    graph.add(fg.Normal(x[1:], MOVES @ x[:-1], sigma=1))
    with pytest.raises(fg.TooLarge):
        fg.infer(graph, {y: values}, max_memory="1MB")
    shown = []
    fg.infer(graph, {y: values}, progress=shown.append)
    assert shown[-1] == 1
