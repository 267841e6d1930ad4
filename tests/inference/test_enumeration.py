"""Every query on random small graphs with zeros and extreme ranges, against the whole joint table."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import factorgraphs as fg
from factorgraphs.engines.discrete import planner
from tests.inference.test_blocks import check_many_blocks
from tests.oracle import log_sum, marginal, random_evidence, random_model

seeds = st.integers(0, 2**32)
pytestmark = pytest.mark.usefixtures("both_modes", "each_strategy")


@pytest.fixture(params=["reused", "specialised"])
def each_strategy(request, monkeypatch):
    """Small graphs would always reuse one program. Free planning sends them down the large graphs' path."""
    if request.param == "specialised":
        monkeypatch.setattr(planner.Planner, "planning_cost", 0)


def setting(seed, **options):
    rng = np.random.default_rng(seed)
    model = random_model(rng, **options)
    evidence = random_evidence(rng, model)
    orders = [
        None,
        None,
        "min-degree",
        list(rng.permutation(model.names)),
        fg.Order(last=model.names[:2], tries=3),
    ]
    method = (fg.JunctionTree, fg.BucketElimination)[rng.integers(2)](order=orders[rng.integers(5)])
    return rng, model, evidence, method, model.given(evidence)


def some_axes(rng, model, most=3):
    return rng.permutation(len(model.names))[: rng.integers(1, most + 1)].tolist()


def close(actual, expected):
    assert_allclose(actual, expected, rtol=1e-9, atol=1e-11)


@settings(max_examples=150)
@given(seeds)
def test_marginals_joints_and_log_evidence(seed):
    rng, model, evidence, method, logs = setting(seed)
    axes = some_axes(rng, model) if rng.random() < 0.4 else range(len(model.names))
    targets = [model.names[i] for i in axes]
    if log_sum(logs) == -np.inf:
        with pytest.raises(fg.ImpossibleEvidence) as caught:
            fg.infer(model.graph, evidence, targets=targets, method=method)
        assert log_sum(model.given({name: evidence[name] for name in caught.value.observations})) == -np.inf
        return
    posterior = fg.infer(model.graph, evidence, targets=targets, method=method)
    close(posterior.log_evidence, log_sum(logs))
    assert list(posterior) == targets
    for i in axes:
        close(posterior[model.names[i]].probs, marginal(logs, [i]))
        assert (posterior[model.names[i]].probs[log_sum(logs, [i]) == -np.inf] == 0).all()
    joint = some_axes(rng, model)
    close(posterior.joint(*(model.names[i] for i in joint)).probs, marginal(logs, joint))


@settings(max_examples=100)
@given(seeds)
def test_most_probable_and_k_best(seed):
    rng, model, evidence, method, logs = setting(seed)
    axes = some_axes(rng, model) if rng.random() < 0.5 else list(range(len(model.names)))
    over = [model.names[i] for i in axes]
    scores = log_sum(logs, axes)
    ranked = np.sort(scores[scores > -np.inf])[::-1]
    if not len(ranked):
        with pytest.raises(fg.ImpossibleEvidence):
            fg.most_probable(model.graph, evidence, over=over, method=method)
        with pytest.raises(fg.ImpossibleEvidence):
            fg.k_best(model.graph, 3, evidence, over=over, method=method)
        return
    best = fg.most_probable(model.graph, evidence, over=over, method=method)
    solutions = fg.k_best(model.graph, 12, evidence, over=over, method=method)
    close([s.log_score for s in (best, *solutions)], [ranked[0], *ranked[:12]])
    indices = [tuple(int(s[name][1:]) for name in over) for s in (best, *solutions)]
    close([scores[index] for index in indices], [ranked[0], *ranked[:12]])
    assert len(set(indices[1:])) == len(solutions)


@settings(max_examples=25)
@given(seeds)
def test_samples_follow_the_joint(seed):
    _, model, evidence, method, logs = setting(seed, most_variables=4, most_states=3)
    if log_sum(logs) == -np.inf:
        return
    n = 1500
    samples = fg.sample(model.graph, n, evidence, method=method, rng=seed)
    counts = np.zeros(logs.shape)
    np.add.at(counts, tuple(samples.indices(name) for name in model.names), 1)
    probs = np.exp(logs - log_sum(logs))
    assert (counts[probs == 0] == 0).all()
    assert (abs(counts - n * probs) <= 5 * np.sqrt(n * probs * abs(1 - probs)) + 2).all()


@settings(max_examples=30)
@given(seeds)
def test_batches_equal_their_rows(seed):
    rng, model, _, method, _ = setting(seed, most_variables=5)
    soft = rng.choice([0, 0.1])
    cases = [random_evidence(rng, model, soft=soft) for _ in range(rng.choice([1, 3, 13, 70]))]
    frame = pd.DataFrame(cases, columns=model.names[rng.integers(2) :], index=range(len(cases)), dtype=object)
    plan = fg.plan(model.graph, method=method, targets=model.names[:2])
    posterior = plan.infer(frame, on_impossible="flag")
    best = plan.most_probable(frame, on_impossible="flag")
    samples = plan.sample(2, frame, on_impossible="flag", rng=0)
    pair = posterior.joint(*model.names[-2:])
    for row, case in enumerate(cases):
        logs = model.given({name: value for name, value in case.items() if name in frame})
        close(posterior.log_evidence[row], log_sum(logs))
        close(best.log_score[row], logs.max())
        if not posterior.possible[row]:
            assert np.isnan(posterior["v0"].probs[row]).all()
            assert best["v0"][row] is None
            continue
        close(posterior["v0"].probs[row], marginal(logs, [0]))
        close(pair.probs[row], marginal(logs, list(range(logs.ndim))[-2:]))
        close(logs[tuple(best.indices(name)[row] for name in model.names)], logs.max())
        assert (logs[tuple(samples.indices(name)[row] for name in model.names)] > -np.inf).all()


@settings(max_examples=30)
@given(seeds)
def test_mutual_information(seed):
    _, model, evidence, method, logs = setting(seed, spread=1)
    if log_sum(logs) == -np.inf:
        return
    found = fg.mutual_information(model.graph, "v0", evidence, method=method)
    assert set(found) == {name for name in model.names[1:] if not isinstance(evidence.get(name), str)}
    assert list(found.values()) == sorted(found.values(), reverse=True)
    for name, value in found.items():
        joint = marginal(logs, [0, model.names.index(name)])
        apart = np.outer(joint.sum(1), joint.sum(0))
        seen = apart * joint > 0
        close(value, (joint[seen] * np.log(joint[seen] / apart[seen])).sum())


@settings(max_examples=30)
@given(seeds)
def test_any_graph_becomes_a_bayesian_network(seed):
    _, model, _, method, _ = setting(seed, spread=2)
    if log_sum(model.logs) == -np.inf:
        return
    network = fg.BayesianNetwork.from_graph(model.graph, method=method)
    product = np.ones(model.logs.shape)
    for name, table in network.tables.items():
        product *= model.spread([model.names.index(n) for n in (*network.parents[name], name)], table)
    close(product, np.exp(model.logs - log_sum(model.logs)))
    assert network.to_graph().is_directed()


@pytest.mark.parametrize("seed", range(3))
def test_tables_of_many_blocks(seed):
    check_many_blocks(seed, [3, 9, 2, 2, 10, 3, 2])
