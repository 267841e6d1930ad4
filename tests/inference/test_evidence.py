import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import factorgraphs as fg
from tests.oracle import chain

ASIA = fg.examples.asia()
STICKY = np.log([[3, 1], [1, 3]])


@pytest.mark.parametrize("verb", [fg.infer, fg.most_probable, lambda graph, case: fg.sample(graph, 1, case)])
def test_impossible_evidence_names_the_conflict_and_nothing_else(verb):
    with pytest.raises(fg.ImpossibleEvidence, match="tub=yes, either=no has") as caught:
        verb(ASIA, {"asia": "no", "tub": "yes", "xray": "no", "either": "no", "dysp": "yes"})
    assert caught.value.observations == {"tub": "yes", "either": "no"}


def test_a_model_that_allows_nothing():
    graph = fg.FactorGraph()
    x = graph.discrete("x", 2, shape=3)
    graph.add(fg.Indicator([x, x[[1, 2, 0]]], lambda a, b: a != b))
    with pytest.raises(fg.ImpossibleEvidence, match="every assignment"):
        fg.infer(graph, {"x[0]": 1})


def test_two_keys_for_one_variable_must_agree():
    assert fg.infer(ASIA, {"tub": "yes", ASIA["tub"]: "yes"}).log_evidence == pytest.approx(math.log(0.0104))
    with pytest.raises(fg.ImpossibleEvidence):
        fg.infer(ASIA, {"tub": "yes", ASIA["tub"]: "no"})


@pytest.mark.parametrize(
    ("evidence", "message"),
    [
        ({"smok": "yes"}, "Did you mean 'smoke'"),
        ({"SMOKE": "yes"}, "Did you mean 'smoke'"),
        ({"smoke": "Yes"}, "Did you mean 'yes'"),
        ({"smoke": 0}, "no state 0"),
        ({"smoke": [0.5, 0.5]}, "no state"),
        ({"smoke": fg.Likelihood([1, 2, 3])}, r"needs shape \(2,\)"),
        ({"smoke": fg.Likelihood({"yes": 1})}, "each of its states"),
        ([("smoke", "yes")], "must be a dict"),
    ],
)
def test_bad_evidence(evidence, message):
    with pytest.raises(fg.ModelError, match=message):
        fg.infer(ASIA, evidence)


@pytest.mark.parametrize("weights", [[-1, 1], [np.nan, 1], [np.inf, 1], "ab"])
def test_bad_likelihoods(weights):
    with pytest.raises(fg.ModelError):
        fg.Likelihood(weights)


def test_soft_evidence_multiplies_in_unnormalised():
    posterior = fg.infer(ASIA, {"smoke": fg.Likelihood({"no": 1, "yes": 3})})
    assert posterior["smoke"]["yes"] == pytest.approx(0.75)
    assert posterior.log_evidence == pytest.approx(math.log(2))


def test_labels_are_never_positions():
    graph = fg.FactorGraph()
    graph.discrete("number", [2, 0, 1])
    graph.discrete("text", ["1", "0"])
    graph.discrete("flag", ["TRUE", "FALSE"])
    posterior = fg.infer(graph, {"number": "0", "text": 0, "flag": False})
    assert [marginal.probs.tolist() for marginal in posterior.values()] == [[0, 1, 0], [0, 1], [0, 1]]
    assert fg.infer(graph, {"text": 1.0})["text"][1] == 1


@pytest.mark.parametrize("label", ["None", "NA", "nan", "True", "0", "<5", "a b", ""])
def test_awkward_labels_stay_labels(label):
    graph = fg.FactorGraph()
    graph.discrete("v", ["other", label])
    assert fg.infer(graph, {"v": label})["v"].probs.tolist() == [0, 1]
    assert fg.most_probable(graph, {"v": label})["v"] == label


def test_every_way_to_observe_part_of_an_array():
    graph, x = chain(4, STICKY)
    expected = fg.infer(graph, {x[0]: 1, x[3]: 0})[x].probs
    assert_allclose(expected[1], [10 / 28, 18 / 28])
    for evidence in (
        {"x[0]": 1, "x[3]": "0", "x[1]": None, "x[2]": np.nan},
        {x[::3]: [1, 0]},
        {"x": [1, None, np.nan, 0]},
        {x: np.array([1, np.nan, np.nan, 0], np.float32)},
        {x: np.ma.array([1, 7, 7, 0], mask=[0, 1, 1, 0])},
        {x[[3, 0]]: fg.Likelihood([[1, 0], [0, 1]])},
    ):
        assert_allclose(fg.infer(graph, evidence)[x].probs, expected)
    with pytest.raises(fg.ModelError, match=r"needs shape \(4,\)"):
        fg.infer(graph, {x: [0, 1]})
    with pytest.raises(fg.ModelError, match=r"'x' has shape \(4,\)"):
        fg.infer(graph, {"x[4]": 0})


def test_a_solution_serves_as_evidence():
    best = fg.most_probable(ASIA, {"xray": "yes"})
    assert fg.infer(ASIA, best).log_evidence == pytest.approx(best.log_score)


def test_evidence_is_not_remembered():
    before = fg.infer(ASIA)["lung"].probs
    fg.infer(ASIA, {"smoke": "yes"})
    assert_array_equal(fg.infer(ASIA)["lung"].probs, before)


def test_masks_inside_a_list_hold():
    graph = fg.FactorGraph()
    x = graph.discrete("x", 2, shape=(2, 2))
    rows = [np.ma.array([0, 1], mask=[1, 0]), np.array([0, 0])]
    assert_allclose(fg.infer(graph, {x: rows})[x][1], [[0.5, 1], [0, 0]])
