"""Unrolled graphs against the same graphs built slice by slice, and the usual mistakes."""

import pickle
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose

import factorgraphs as fg
from factorgraphs.inference.exact import find_chain
from tests.dynamic import models


@pytest.mark.parametrize("steps", [1, 2, 4])
def test_a_switching_model_equals_the_one_built_by_hand(steps):
    model, graph = fg.DynamicGraph(), fg.FactorGraph()
    shared = {"mode": lambda g, name: g.discrete(name, 2), "x": lambda g, name: g.real(name, 2, 4)}
    mode, x = (declare(model, name) for name, declare in shared.items())
    slices = [[declare(graph, f"{name}{t}") for name, declare in shared.items()] for t in range(steps)]

    def first(mode, x):
        return [fg.Categorical(mode, [0.4, 0.6]), fg.Normal(x, np.arange(8).reshape(4, 2), sigma=2)]

    def step(old_mode, old_x, mode, x):
        means = {0: old_x[::-1], 1: np.array([[0.5, 1], [0, 0.5]]) @ old_x}
        return [fg.Potts([old_mode, mode], 0.8), fg.Normal(x, means, sigma={0: 1, 1: 0.5}, given=mode)]

    def every(mode, x):
        return [fg.Normal(x[0, 0] - x[2, 1], [1, -1], sigma=1, given=mode), fg.Canonical(mode, [0, 0.2])]

    for add, factors in [
        (model.add_first, first(mode, x)),
        (model.add_step, step(model.previous(mode), model.previous("x"), mode, x)),
        (model.add, every(mode, x)),
        (graph.add, first(*slices[0])),
        *((graph.add, step(*old, *new)) for old, new in pairwise(slices)),
        *((graph.add, every(*each)) for each in slices),
    ]:
        for factor in factors:
            add(factor)
    ours, theirs = fg.infer(pickle.loads(pickle.dumps(model)).unroll(steps)), fg.infer(graph)
    assert ours.log_evidence == pytest.approx(theirs.log_evidence)
    assert_allclose(ours["mode"].probs, [theirs[mode].probs for mode, _ in slices])
    assert_allclose(ours["x"].cov, [theirs[x].cov for _, x in slices], atol=1e-12)


def test_each_factor_becomes_one_group_that_shares_its_parameters():
    model = models.umbrella()
    graph = model.unroll(100_000)
    assert [factor.shape for factor in graph.factors] == [(1,), (99_999,), (100_000,)]
    assert [factor.values.size for factor in graph.factors] == [2, 4, 4]
    assert graph.is_directed()
    assert "1 in the step" in repr(model)
    assert "rain" in model
    assert model.previous("rain") not in model
    assert models.exact(None)[0].unroll(3).factors[3].title == "Normal(x | x, lag)"


def test_unrolled_chains_are_recognised():
    model = fg.DynamicGraph()
    x = model.real("x", 2)
    model.add_first(fg.Normal(x, 0, sigma=1))
    model.add_step(fg.Normal(x, np.array([[1, 1], [0, 1]]) @ model.previous(x), cov=[[2, 1], [1, 2]]))
    model.add(fg.Normal(model.real("y"), x[0], sigma=1))
    for each, seen, pair in (model, "y", [0.5, 2]), (models.umbrella(), "umbrella", ["no", "yes"]):
        graph, values = each.unroll(300), pair * 150
        assert find_chain(graph.snapshot())
        *_, last = fg.Filter(each).stream({seen: value} for value in values)
        assert fg.infer(graph, {seen: values}).log_evidence == pytest.approx(last.log_evidence)


def test_nonlinear_models_unroll_with_their_guesses():
    @fg.residual
    def height(pose, reading):
        return pose.y - reading

    model = fg.DynamicGraph()
    pose, reading = model.variable("pose", fg.SE2, initial=[0, 0, 0.1]), model.real("reading")
    model.add_first(fg.Prior(pose, [0, 0, 0], sigma=0.01))
    model.add_step(fg.Between(model.previous(pose), pose, [1, 0, np.pi / 2], sigma=0.1))
    model.add(height(pose, reading, sigma=0.1))
    graph = model.unroll(3)
    assert_allclose(graph.initial("pose"), [[0, 0, 0.1]] * 3)
    solution = fg.most_probable(graph, {"reading": [0, 0, 1]})
    assert_allclose(solution["pose"][:, :2], [[0, 0], [1, 0], [1, 1]], atol=1e-5)


def test_the_usual_mistakes():
    model = fg.DynamicGraph()
    x, y = model.real("x", 2), model.real("y")
    before = model.previous(x)
    model.add(fg.Normal(y, 0, sigma=1))
    for message, mistake in {
        "needs add_step": lambda: model.add(fg.Normal(x, before, sigma=1)),
        "no previous one": lambda: model.add_first(fg.Normal(x, before, sigma=1)),
        "describes the previous slice": lambda: model.add_step(fg.Normal(before, x, sigma=1)),
        "A step describes the present": lambda: model.add_step(fg.Normal(before[0], 0, sigma=1)),
        "'y' would have two distributions": lambda: model.add_step(fg.Normal(y, model.previous(y), sigma=1)),
        "one slice only": lambda: model.previous(before),
        r"previous\(x\)\[0\]": lambda: model.previous(x[0]),
        "no variable named 'z'": lambda: model.previous("z"),
        "another graph": lambda: model.add(fg.Normal(fg.FactorGraph().real("z"), sigma=1)),
        "takes a factor": lambda: model.add(x),
        "steps must be": lambda: model.unroll(0),
        "already in use": lambda: model.real("x"),
    }.items():
        with pytest.raises(fg.ModelError, match=message):
            mistake()
    with pytest.raises(fg.TooLarge):
        model.unroll(10**13)
    model.add_first(fg.Normal(x, 0, sigma=1))
    with pytest.raises(fg.ModelError, match="to 'x', and the later ones do not"):
        model.unroll(2)


def test_coupled_chains_are_eliminated_slice_by_slice():
    model, rng = fg.DynamicGraph(), np.random.default_rng(0)
    chains = [model.discrete(f"x{i}", 2) for i in range(10)]
    for i, x in enumerate(chains):
        model.add_first(fg.Categorical(x, [0.5, 0.5]))
        parents = [model.previous(x), model.previous(chains[i - 1])]
        model.add_step(fg.Categorical(x, rng.dirichlet([1, 1], (2, 2)), given=parents))
    assert fg.plan(model.unroll(200)).width <= 13
