"""Graphs that are chains get the chain kernels, and the general engine's answers."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import factorgraphs as fg
from factorgraphs.apps import hmm
from factorgraphs.engines.chains.discrete import queries

GENERAL = fg.BucketElimination()


@pytest.fixture
def calls(monkeypatch):
    """A mark for each use of the chain kernels."""
    made, job = [], queries._job
    monkeypatch.setattr(queries, "_job", lambda *arguments: made.append(1) or job(*arguments))
    return made


def compare(graph, evidence, targets=None, over=None):
    found, wanted = (fg.infer(graph, evidence, targets=targets, method=m) for m in (None, GENERAL))
    assert found.log_evidence == pytest.approx(wanted.log_evidence, rel=1e-11, abs=1e-10)
    for name in wanted:
        for part in ("probs",) if hasattr(wanted[name], "probs") else ("mean", "cov"):
            assert_allclose(getattr(found[name], part), getattr(wanted[name], part), atol=1e-10)
    found, wanted = (fg.most_probable(graph, evidence, over=over, method=m) for m in (None, GENERAL))
    assert found.log_score == pytest.approx(wanted.log_score, rel=1e-11)
    soft = {key: value for key, value in evidence.items() if isinstance(value, fg.Likelihood)}
    rescored = fg.infer(graph, dict(found) | (evidence if over else soft), method=GENERAL)
    assert rescored.log_evidence == pytest.approx(found.log_score)


def tangle(rng):
    """Chains in a random layout, with random tables, children and evidence."""
    graph, size, evidence = fg.FactorGraph(), int(rng.integers(2, 5)), {}
    early = graph.discrete("early", 2, shape=(3, 50))
    whole = graph.discrete("x", size, shape=(3, 50))
    x = [whole, whole[:, ::-1], whole.reshape(-1)[rng.permutation(150).reshape(3, 50)]][rng.integers(3)]

    def batch(*shape):
        return shape[rng.integers(len(shape) + 1) :]

    def gappy(values, share):
        return np.where(rng.random(values.shape) < share, np.nan, values)

    graph.add(
        fg.Categorical(x[:, 1:20], rng.dirichlet(np.ones(size), (*batch(3, 19), size)), given=x[:, :19])
    )
    graph.add(fg.Table([x[:, 20:], x[:, 19:-1]], log=rng.normal(0, 3, (*batch(3, 30), size, size))))
    graph.add(fg.Table([x[:, 0]], rng.random(size)))
    graph.add(fg.Table([early, x], log=rng.normal(size=(*batch(3, 50), 2, size))))
    evidence[early] = gappy(rng.integers(2, size=(3, 50)), 0.2)
    if rng.random() < 0.5:
        graph.add(fg.Table([x[:, 3:30]], log=rng.normal(0, 900, (*batch(3, 27), size))))
    if rng.random() < 0.5:
        y = graph.discrete("y", list("abc"), shape=(3, 10, 2))
        graph.add(fg.Categorical(y, rng.dirichlet(np.ones(3), size), given=x[:, ::5, None]))
        evidence[y[1:]] = rng.choice(list("abc"), (2, 10, 2))
    if rng.random() < 0.5:
        evidence[x] = gappy(rng.integers(size, size=(3, 50)), 0.9)
    if rng.random() < 0.5:
        evidence[x[1]] = fg.Likelihood(rng.random((50, size)))
    return graph, evidence, x


@pytest.mark.parametrize("seed", range(20))
def test_chains_of_any_layout(calls, seed):
    graph, evidence, x = tangle(np.random.default_rng(seed))
    compare(graph, evidence)
    compare(graph, evidence, [["x"], [x[2, 7], graph["early"][1], x[0, 3]], []][seed % 3], "x")
    assert len(calls) == 4


EMISSIONS = [
    [[0.5, 0.3, 0.2], [0.1, 0.2, 0.7]],
    hmm.Categorical([[0.5, 0.3, 0.2], [0.1, 0.2, 0.7]], [2, 0, 1]),
    hmm.Gaussian([0, 2], sigma=[1, 0.5]),
    hmm.Gaussian([[0, 1], [2, 0]], sigma=[[1, 0.5], [2, 1]]),
    hmm.Gaussian([[0, 1, 0], [2, 0, 1]], cov=[np.eye(3) + 0.5, np.eye(3) - 0.2]),
]


@pytest.mark.parametrize("form", ["one", "array", "list"])
@pytest.mark.parametrize("emission", EMISSIONS, ids=["symbols", "labels", "scalar", "diagonal", "full"])
def test_a_models_graph_gives_its_numbers(calls, emission, form):
    model = hmm.HMM([0.3, 0.7], [[0.8, 0.2], [0.35, 0.65]], emission)
    values = model.sample(60, rng=0).observations.astype(float)
    values[np.random.default_rng(0).random(values.shape) < 0.2] = np.nan
    data = {"one": values, "array": np.array(np.split(values, 2)), "list": np.split(values, [1, 1, 40])}[form]
    graph, evidence = model.to_graph(data)
    compare(graph, evidence)
    assert len(calls) == 2
    posterior, smoothed = pickle.loads(pickle.dumps(fg.infer(graph, evidence))), model.smooth(data)
    assert_allclose(posterior["state"].probs, np.vstack(smoothed.probs) if form == "list" else smoothed.probs)
    assert posterior.log_evidence == pytest.approx(np.sum(smoothed.log_likelihood))
    assert_allclose(
        posterior.to_frame("pandas").iloc[:, 2:],
        fg.infer(graph, evidence, method=GENERAL).to_frame("pandas").iloc[:, 2:],
        atol=1e-12,
    )
    path = model.viterbi(data)
    best = fg.most_probable(graph, evidence, over="state")
    assert best.log_score == pytest.approx(np.sum(path.log_score))
    assert_array_equal(best["state"].ravel(), np.hstack(path.states))


def test_log_likelihoods_become_soft_evidence(calls):
    model = hmm.HMM([0.5, 0.5], np.eye(2), hmm.LogLikelihood())
    logs = np.log(np.repeat([[0.9, 0.1], [0.1, 0.9]], [3000, 3001], axis=0))
    assert_allclose(fg.infer(*model.to_graph(logs))["state"].probs[0], [0.1, 0.9])
    assert calls


def plain_chain(steps=100):
    graph = fg.FactorGraph()
    x, y = graph.discrete("x", 2, shape=steps), graph.discrete("y", 3, shape=steps)
    tables = np.array([[[2, 1], [0, 3]], [[1, 2], [0, 1]]])[np.arange(steps - 1) // 7 % 2]
    graph.add(fg.Table([x[:-1], x[1:]], tables))
    graph.add(fg.Categorical(y, [[0.6, 0.4, 0], [0, 0.3, 0.7]], given=x))
    return graph, x, y


@pytest.mark.parametrize(
    "scope", [(0, 99), (5, 50), (4, 5), (1, 2, 3)], ids=["ring", "fork", "twice", "three"]
)
def test_other_graphs_are_left_to_the_general_engine(calls, scope):
    graph, x, y = plain_chain()
    graph.add(fg.Table([x[i] for i in scope], np.random.default_rng(0).random((2,) * len(scope))))
    compare(graph, {y[3]: 0})
    assert not calls


def test_other_queries_are_left_to_the_general_engine(calls):
    graph, x, y = plain_chain()
    compare(graph, {y[3]: fg.Likelihood([1, 2, 3])})
    compare(graph, {y[3]: 0, y[2:4]: [1, 0]})
    fg.most_probable(graph, over=x[:3])
    with pytest.raises(fg.ImpossibleEvidence):
        fg.infer(graph, {y[3]: 0, y[2:4]: [1, 1]})
    with pytest.raises(fg.TooLarge):
        fg.infer(graph, max_memory=1000)
    assert not calls


def test_conflicts_joints_and_progress(calls):
    graph, x, y = plain_chain()
    for verb in fg.infer, fg.most_probable:
        with pytest.raises(fg.ImpossibleEvidence, match=r"y\[3\]=2, y\[8\]=0"):
            verb(graph, {y[:10]: [1, 1, 1, 2, 1, 1, 1, 1, 0, 1]})
    seen = []
    posterior = pickle.loads(pickle.dumps(fg.plan(graph))).infer({y[3]: 0}, progress=seen.append)
    assert_allclose(posterior.joint(x[5], y[7]).probs.sum(axis=0), posterior[y[7]].probs)
    assert (seen[-1], len(calls)) == (1, 3)
    assert posterior[x[:0]].probs.shape == (0, 2)
    with pytest.raises(fg.ModelError, match="Add it to targets"):
        fg.infer(graph, targets=x[:5])[x]
    compare(graph, {y[50]: 1})
