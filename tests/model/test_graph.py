import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import factorgraphs as fg
from tests.oracle import chain, log_sum, marginal, random_model

seeds = st.integers(0, 2**32)


def assert_same_model(graph, model):
    posterior = fg.infer(graph)
    assert posterior.log_evidence == pytest.approx(log_sum(model.logs), abs=1e-7)
    assert_allclose(posterior.joint(*model.names).probs, np.exp(model.logs - log_sum(model.logs)), atol=1e-7)


@settings(max_examples=60)
@given(seeds)
def test_merging_and_splitting_keep_the_distribution(seed):
    model = random_model(np.random.default_rng(seed), most_variables=5)
    factors = model.graph.factors[:3]
    if not factors or log_sum(model.logs) == -np.inf:
        return
    merged = model.graph.merge(*factors)
    assert_same_model(model.graph, model)
    parts = model.graph.split(merged, *(factor.scope for factor in factors))
    assert [set(part.scope) for part in parts] == [set(factor.scope) for factor in factors]
    assert_same_model(model.graph, model)


def test_groups_merge_and_split():
    graph, x = chain(4, np.zeros((2, 2)))
    left = graph.add(fg.Table([x[:-1]], [[1, 2], [3, 4], [5, 6]]))
    expected = fg.infer(graph)[x].probs
    graph.split(graph.merge(graph.factors[0], left))
    assert [factor.table_shape for factor in graph.factors] == [(2,), (2,)]
    assert_allclose(fg.infer(graph)[x].probs, expected)


@pytest.mark.parametrize("table", [[[2, 1], [1, 2]], [[1, 0], [1, 1]]])
def test_a_failed_edit_changes_nothing(table):
    graph = fg.FactorGraph()
    a, b = graph.discrete("a", 2), graph.discrete("b", 2)
    factor = graph.add(fg.Table([a, b], table))
    with pytest.raises(fg.ModelError, match="not a product"):
        graph.split(factor)
    with pytest.raises(fg.ModelError, match="not in this graph"):
        graph.merge(factor, fg.Table([a], [1, 2]))
    assert graph.factors == [factor]
    graph.remove(factor)
    assert fg.infer(graph).log_evidence == pytest.approx(np.log(4))


def test_trees_and_loops():
    graph, x = chain(4, np.zeros((2, 2)))
    graph.discrete("apart", 2)
    assert graph.is_tree()
    parallel = graph.add(fg.Table([x[0], x[1]], np.ones((2, 2))))
    assert not graph.is_tree()
    graph.remove(parallel)
    assert graph.is_tree()
    assert not fg.examples.asia().is_tree()


def test_a_directed_cycle_is_named():
    graph = fg.FactorGraph()
    x = graph.discrete("x", 2, shape=3)
    graph.add(fg.Categorical(x, np.eye(2), given=x[[2, 0, 1]]))
    with pytest.raises(fg.ModelError, match=r"cycle: .*x\[0\] -> x\[1\]"):
        fg.infer(graph)


def test_two_conditionals_of_one_variable_are_just_factors():
    graph = fg.FactorGraph()
    a, b = graph.discrete("a", 2), graph.discrete("b", 2)
    graph.add(fg.Categorical(b, [0.2, 0.8]))
    graph.add(fg.Categorical(b, np.eye(2), given=a))
    assert not graph.is_directed()
    assert_allclose(fg.infer(graph, targets=a)[a].probs, [0.2, 0.8])


@settings(max_examples=25)
@given(seeds)
def test_independence_is_what_the_numbers_show(seed):
    rng = np.random.default_rng(seed)
    model = random_model(rng, most_variables=5, zeros=0, spread=1)
    if 1 in model.logs.shape:
        return
    for i, j in itertools.combinations(range(len(model.names)), 2):
        known = [k for k in range(len(model.names)) if k not in (i, j) and rng.random() < 0.4]
        joint = marginal(model.logs, [i, j, *known])
        product = joint.sum(0, keepdims=True) * joint.sum(1, keepdims=True) / joint.sum((0, 1))
        found = model.graph.independent(model.names[i], model.names[j], [model.names[k] for k in known])
        assert found == np.allclose(joint, product, rtol=1e-11, atol=0)


@settings(max_examples=30)
@given(seeds)
def test_do_is_the_truncated_product(seed):
    model = random_model(np.random.default_rng(seed), "directed", most_variables=5, zeros=0, spread=1)
    own = next(factor for factor in model.graph.factors if factor.child.name == "v0")
    forced = model.graph.do({"v0": "s0"})
    assert_same_model(model.graph, model)
    model.logs = model.given({"v0": "s0"}) - model.spread(
        [model.names.index(v.name) for v in own.scope], own.log_values
    )
    assert forced.is_directed()
    assert_same_model(forced, model)


def test_do_on_one_element_of_a_group():
    graph = fg.FactorGraph()
    x = graph.discrete("x", 2, shape=4)
    graph.add(fg.Categorical(x[0], [1, 0]))
    graph.add(fg.Categorical(x[1:], [[[1 - p, p], [p, 1 - p]] for p in (0.1, 0.2, 0.3)], given=x[:-1]))
    assert_allclose(fg.infer(graph.do({"x[2]": 1}))[x][1], [0, 0.1, 1, 0.7])
    with pytest.raises(fg.ModelError, match="directed graph"):
        chain(2, np.zeros((2, 2)))[0].do({"x[0]": 1})


@settings(max_examples=30)
@given(seeds)
def test_markov_random_fields_round_trip(seed):
    model = random_model(np.random.default_rng(seed), most_variables=5, zeros=0)
    assert_same_model(fg.MarkovRandomField.from_graph(model.graph).to_graph(), model)


def test_moralising_marries_parents():
    network = fg.BayesianNetwork.from_graph(fg.examples.asia())
    edges = set(map(frozenset, network.moralize().edges))
    assert edges - set(map(frozenset, network.arcs)) == {
        frozenset(["tub", "lung"]),
        frozenset(["bronc", "either"]),
    }
    assert len(network.arcs) == 8
