"""Shapes and sizes of graph, and plans as Python objects."""

import copy
import math
import multiprocessing
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import factorgraphs as fg
from tests.oracle import chain


def linked(count, first, second):
    graph = fg.FactorGraph()
    x = graph.discrete("x", 2, shape=count)
    graph.add(fg.Table([x[first], x[second]], [[2, 1], [1, 2]]))
    return graph, x


def dense(count):
    return linked(count, *np.triu_indices(count, 1))


def grid(rows, columns):
    ids = np.arange(rows * columns).reshape(rows, columns)
    return linked(ids.size, np.append(ids[:, 1:], ids[1:]), np.append(ids[:, :-1], ids[:-1]))


@pytest.mark.usefixtures("both_modes")
def test_odd_but_legal_shapes():
    graph = fg.FactorGraph()
    lone, a = graph.discrete("lone", 3), graph.discrete("a", 2)
    ones = [graph.discrete(f"one{i}", 1) for i in range(39)]
    graph.add(fg.Table([*ones[:20], a, *ones[20:]], np.reshape([1, 3], [1] * 20 + [2] + [1] * 19)))
    twice = graph.add(fg.Table([a], [1, 2]))
    graph.add(twice)
    graph.add(fg.Table([], 5))
    nothing = graph.discrete("nothing", 2, shape=0)
    graph.add(fg.Table([nothing], [1, 2]))
    posterior = fg.infer(graph)
    assert_allclose(posterior[lone].probs, 1 / 3)
    assert_allclose(posterior[a].probs, [1 / 13, 12 / 13])
    assert posterior["one7"].probs.tolist() == [1]
    assert posterior[nothing].probs.shape == (0, 2)
    assert posterior.log_evidence == pytest.approx(math.log(3 * 13 * 5))


@pytest.mark.usefixtures("both_modes")
def test_the_empty_graph():
    graph = fg.FactorGraph()
    assert fg.infer(graph).log_evidence == fg.most_probable(graph).log_score == 0
    assert len(fg.sample(graph, 2)) == fg.plan(graph).width == 0


def test_the_joint_mode_is_not_each_variables_own():
    graph = fg.FactorGraph()
    a, b = graph.discrete("a", 2), graph.discrete("b", 2)
    graph.add(fg.Table([a, b], [[0.4, 0], [0.3, 0.3]]))
    assert dict(fg.most_probable(graph)) == {"a": 0, "b": 0}
    assert dict(fg.most_probable(graph, over=a)) == {"a": 1}


def test_ties_give_one_whole_optimum():
    graph, x = chain(51, [[-np.inf, 0], [0, -np.inf]])
    assert (np.diff(fg.most_probable(graph)[x]) != 0).all()
    assert sorted(best[x[0]] for best in fg.k_best(graph, 5)) == [0, 1]


@pytest.mark.parametrize("verb", [fg.infer, fg.most_probable, lambda graph: fg.sample(graph, 1)])
def test_too_large_comes_before_allocating(verb):
    graph, _ = dense(250)
    verb(fg.examples.asia())
    tracemalloc.start()
    with pytest.raises(fg.TooLarge, match="width 249") as caught:
        verb(graph)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert caught.value.needed > 2**250 > caught.value.allowed
    assert peak < 50e6


def test_a_plan_that_is_too_large_still_prints_and_serves_enough_evidence():
    graph, x = dense(250)
    plan = fg.plan(graph)
    assert "width 249" in repr(plan)
    assert not plan.fits
    assert fg.plan(graph, observed=x[3:]).width == 2
    assert plan.infer({x[1:]: np.arange(249) % 2})[x[0]][0] == pytest.approx(2 / 3)


def test_max_memory_is_kept():
    graph, _ = grid(14, 14)
    needed = fg.plan(graph).memory
    with pytest.raises(fg.TooLarge):
        fg.infer(graph, max_memory=needed / 10)
    tracemalloc.start()
    fg.infer(graph, max_memory=needed * 1.01)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert needed / 4 < peak < needed + 1e6


@pytest.mark.parametrize("shape", ["star", "tree", "shuffled chain", "wide ladder", "million chain"])
def test_large_narrow_graphs_whatever_the_declared_order(shape):
    n = 1_000_000 if shape == "million chain" else 100_000
    later, shuffled = np.arange(1, n), np.random.default_rng(0).permutation(n)
    graph, x = {
        "star": lambda: linked(n, 0 * later, later),
        "tree": lambda: linked(n, (later - 1) // 2, later),
        "shuffled chain": lambda: linked(n, shuffled[1:], shuffled[:-1]),
        "wide ladder": lambda: grid(2, n // 2),
        "million chain": lambda: linked(n, later - 1, later),
    }[shape]()
    plan = fg.plan(graph)
    posterior = plan.infer()
    assert_allclose(posterior[x].probs, 0.5)
    assert plan.width == (2 if shape == "wide ladder" else 1)
    if plan.width == 1:
        assert posterior.log_evidence == pytest.approx(math.log(2) + (n - 1) * math.log(3))


@pytest.mark.parametrize("evidence", [None, pd.DataFrame({"x[0]": [0, 1, None]})])
def test_a_large_grid_is_refused(evidence):
    with pytest.raises(fg.TooLarge, match="at least"):
        fg.infer(grid(400, 400)[0], evidence)


def finding_for_each_pair(count, prior, probs):
    graph = fg.FactorGraph()
    causes = graph.discrete("cause", 2, shape=count)
    first, second = np.triu_indices(count, 1)
    findings = graph.discrete("finding", 2, shape=len(first))
    graph.add(fg.Categorical(causes, prior))
    graph.add(fg.Categorical(findings, probs, given=[causes[first], causes[second]]))
    return graph, causes, findings


def test_unobserved_findings_need_not_tie_their_causes_together():
    graph, _, findings = finding_for_each_pair(60, [0.5, 0.5], lambda a, b: [0, 1] if a or b else [1, 0])
    first, second = np.triu_indices(60, 1)
    assert not fg.plan(graph).fits
    posterior = fg.infer(graph, {findings[0]: 0})
    assert_allclose(posterior[findings][1], 1 - np.where(first < 2, 1, 0.5) * np.where(second < 2, 1, 0.5))
    assert fg.sample(graph, 5, rng=0)[findings].shape == (5, len(first))


def test_a_mode_is_never_answered_in_parts():
    """Marginals of these findings can be found group by group, but their joint mode cannot."""
    graph, causes, findings = finding_for_each_pair(
        22, [0.4, 0.6], [[[0.6, 0.4]] * 2, [[0.6, 0.4], [0.1, 0.9]]]
    )
    best = fg.most_probable(graph)
    assert best[causes].all()
    assert best[findings].all()
    assert best.log_score == pytest.approx(22 * math.log(0.6) + len(findings) * math.log(0.9))


def test_targets():
    graph, x = chain(5, np.log([[3, 1], [1, 3]]))
    posterior = fg.infer(graph, {x[0]: 1}, targets=[x[3], "x[1]", x[3]])
    assert list(posterior) == ["x[3]", "x[1]"]
    assert x[1] in posterior
    assert posterior.get(x[2]) is None
    with pytest.raises(fg.ModelError, match="Add it to targets"):
        posterior[x]
    pairs = posterior.joint(x[:-1], x[1:])
    assert pairs.probs.shape == (4, 2, 2)
    assert pairs[1, 0][0] == pytest.approx(0.25)
    assert fg.infer(graph, {x[0]: 1}, targets=[]).log_evidence == pytest.approx(posterior.log_evidence)


def test_editing_a_graph_never_changes_an_earlier_plan_or_result():
    graph, x = chain(3, np.zeros((2, 2)))
    plan, posterior = fg.plan(graph), fg.infer(graph)
    graph.add(fg.Table([x], [1, 0]))
    graph.discrete("later", 2)
    assert_allclose(plan.infer()[x].probs, 0.5)
    assert_allclose(posterior.joint(x[0], x[2]).probs, 0.25)
    assert_allclose(fg.infer(graph)[x][0], 1)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))])
def test_everything_copies_and_pickles(clone):
    graph = fg.examples.asia()
    lung, case = graph["lung"], {graph["xray"]: "yes"}
    plan = fg.plan(graph)
    posterior = plan.infer(case)
    for other in (fg.infer(clone(graph), case), clone(plan).infer(clone(case)), clone(posterior)):
        assert_array_equal(other[lung].probs, posterior[lung].probs)
        assert_array_equal(other.joint(lung, "asia").probs, posterior.joint(lung, "asia").probs)
    assert clone(plan.most_probable(case))[lung] == "yes"
    assert_array_equal(clone(plan.sample(9, rng=1))[lung], fg.sample(graph, 9, rng=1)[lung])
    error = clone(fg.ImpossibleEvidence("why", {"a": 1}, [2]))
    assert (str(error), error.observations, error.rows) == ("why", {"a": 1}, (2,))


def test_one_plan_serves_many_threads():
    graph, x = grid(12, 12)
    cases = [{x[i : i + 30 : 3]: i % 2} for i in range(64)]
    expected = [fg.infer(graph.copy(), case)[x].probs for case in cases]
    plan = fg.plan(graph)
    with ThreadPoolExecutor(8) as pool:
        assert_array_equal(list(pool.map(lambda case: plan.infer(case)[x].probs, cases)), expected)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork here")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_fork_after_threaded_work():
    graph = fg.examples.asia()
    frame = fg.sample(graph, 100_000, rng=0).to_frame("pandas")[["xray"]].astype("category")
    expected = fg.infer(graph, frame).log_evidence
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(fg.infer(graph, frame).log_evidence.sum()))
    child.start()
    assert results.get(timeout=60) == expected.sum()
    child.join()


@pytest.mark.parametrize(
    "call",
    [
        lambda graph: fg.infer(graph, method="guess"),
        lambda graph: fg.infer(graph, max_memory="lots"),
        lambda graph: fg.infer(graph, max_memory=-1),
        lambda graph: fg.infer(graph, threads=0),
        lambda graph: fg.infer(graph, on_impossible="ignore"),
        lambda graph: fg.infer(graph, targets="nobody"),
        lambda graph: fg.infer(graph).joint("tub", "tub"),
        lambda graph: fg.sample(graph, -1),
        lambda graph: fg.k_best(graph, 0),
        lambda graph: fg.sample(graph, 1, rng=-1),
        lambda graph: fg.infer(graph)[["tub", "lung"]],
        lambda graph: graph.do(["tub"]),
        lambda graph: graph.merge(graph.factors),
        lambda graph: fg.infer("asia.bif"),
    ],
)
def test_bad_options(call):
    with pytest.raises(fg.ModelError):
        call(fg.examples.asia())
