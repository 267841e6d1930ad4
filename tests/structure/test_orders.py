"""Orders and trees against elimination on Python sets."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import factorgraphs as fg

pytestmark = pytest.mark.usefixtures("both_modes")

SCORES = {
    "min-degree": lambda around, links, size: len(around),
    "min-fill": lambda around, links, size: sum(
        b not in links[a] for a, b in itertools.combinations(around, 2)
    ),
    "weighted-min-fill": lambda around, links, size: sum(
        size[a] * size[b] for a, b in itertools.combinations(around, 2) if b not in links[a]
    ),
    "min-weight": lambda around, links, size: math.prod(size[a] for a in around),
}


def random_structure(seed):
    rng = np.random.default_rng(seed)
    graph = fg.FactorGraph()
    size = {f"v{i}": int(rng.choice([2, 4, 8])) for i in range(rng.integers(3, 16))}
    for name, count in size.items():
        graph.discrete(name, count)
    scopes = [rng.permutation(list(size))[: rng.integers(2, 4)].tolist() for _ in range(rng.integers(20))]
    for scope in scopes:
        graph.add(fg.Table([graph[name] for name in scope], np.ones([size[name] for name in scope])))
    return rng, graph, size, scopes


def follow(order, scopes):
    """Yield each variable with the links as they are just before it goes."""
    links = {name: {other for scope in scopes if name in scope for other in scope} - {name} for name in order}
    for name in order:
        yield name, links
        around = links.pop(name)
        for other in around:
            links[other] = (links[other] | around) - {name, other}


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.sampled_from(list(SCORES)))
def test_each_greedy_step_takes_a_best_variable_of_its_stage(seed, heuristic):
    rng, graph, size, scopes = random_structure(seed)
    first, last = np.split(rng.permutation(list(size))[: rng.integers(4)], [1])
    stage = dict.fromkeys(size, 1) | dict.fromkeys(first, 0) | dict.fromkeys(last, 2)
    order = fg.Order(heuristic=heuristic, tries=1, first=first.tolist(), last=last.tolist())
    for name, links in follow(fg.plan(graph, method=fg.JunctionTree(order)).order, scopes):
        own = {v: size[v] if heuristic == "min-weight" else 1 for v in links}
        scores = {v: (stage[v], own[v] * SCORES[heuristic](links[v], links, size)) for v in links}
        assert scores[name] == min(scores.values())


@settings(max_examples=40)
@given(st.integers(0, 2**32))
def test_the_tree_of_a_users_order(seed):
    rng, graph, size, scopes = random_structure(seed)
    order = rng.permutation(list(size)).tolist()
    plan = fg.plan(graph, method=fg.JunctionTree(order=order))
    buckets = [frozenset(links[name] | {name}) for name, links in follow(order, scopes)]
    assert plan.order == order
    assert plan.width == max(map(len, buckets)) - 1
    assert plan.entries == sum(math.prod(size[name] for name in bucket) for bucket in buckets)
    cliques = [frozenset(clique.variables) for clique in plan.cliques]
    assert sorted(map(sorted, cliques)) == sorted(
        sorted(b) for b in buckets if not any(b < c for c in buckets)
    )
    for i, clique in enumerate(plan.cliques):
        assert clique.parent is None or clique.parent > i
        assert set(clique.separator) == (
            set() if clique.parent is None else cliques[i] & cliques[clique.parent]
        )
    for name in size:  # Running intersection: the cliques that hold a variable form one subtree.
        assert sum(name in c.variables for c in plan.cliques) == 1 + sum(
            name in c.separator for c in plan.cliques
        )


def test_more_tries_are_never_worse_and_a_seed_repeats():
    _, graph, _, _ = random_structure(5)
    plans = [fg.plan(graph.copy(), method=fg.JunctionTree(fg.Order(tries=n, seed=3))) for n in (1, 12, 12)]
    assert plans[1].entries <= plans[0].entries
    assert plans[1].order == plans[2].order


def test_a_partial_order_goes_first():
    plan = fg.plan(fg.examples.asia(), method=fg.BucketElimination(order=["either", "smoke"]))
    assert plan.order[:2] == ["either", "smoke"]
    assert len(plan.order) == 8


@pytest.mark.parametrize("order", [["tub", "tub"], ["tbu"], "max-fill", 3])
def test_bad_orders(order):
    with pytest.raises(fg.ModelError):
        fg.plan(fg.examples.asia(), method=fg.JunctionTree(order=order))
