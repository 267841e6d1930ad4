"""Graphs and residuals that are easily misread: each gets the right answer or a clear refusal."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import factorgraphs as fg


@pytest.mark.parametrize("initial", [None, [0, 0]])
def test_evidence_on_part_of_a_landmark_survives_the_start(initial):
    graph = fg.FactorGraph()
    x, mark = graph.variable("x", fg.SE2, shape=25), graph.real("mark", dim=2, initial=initial)
    graph.add(fg.Prior(x[0], [0, 0, 0], sigma=0.01))
    graph.add(fg.Between(x[:-1], x[1:], [1, 0, 0], sigma=0.01))
    graph.add(fg.LandmarkPosition(x[-1], mark, [1, 2], sigma=1))
    assert fg.most_probable(graph, {mark[0]: 26.0})[mark][0] == 26


def test_a_guess_does_not_change_a_large_linear_posterior():
    graph = fg.FactorGraph()
    x = graph.real("x", shape=3000, initial=1e25 * np.random.default_rng(0).normal(size=3000))
    graph.add(fg.Normal(x, 1, sigma=3))
    graph.add(fg.Normal(x[1:], x[:-1], sigma=0.1))
    assert_allclose(fg.infer(graph)[x].mean, 1, rtol=1e-10)


def on_a_circle(other_mean=0, other_sigma=1):
    graph = fg.FactorGraph()
    v = graph.real("v", dim=2, initial=[1, 1])
    graph.add(fg.Prior(v, [3, 4], sigma=1))
    graph.add(fg.residual(lambda v: np.hypot(*v) - 1)(v, sigma=0))
    graph.add(fg.Prior(graph.real("other"), other_mean, sigma=other_sigma))
    return graph, v


def test_a_large_value_elsewhere_excuses_no_constraint():
    graph, v = on_a_circle(other_mean=1e12)
    assert_allclose(fg.most_probable(graph)[v], [0.6, 0.8], atol=1e-6)
    with pytest.raises(fg.ImpossibleEvidence):
        fg.most_probable(graph, {v: [1, 1]})


@pytest.mark.parametrize("sigma", [1e-6, 1e-9, 1e-14])
def test_a_tight_prior_elsewhere_does_not_stall_a_constraint(sigma):
    graph, v = on_a_circle(other_sigma=sigma)
    solution = fg.most_probable(graph)
    assert solution.converged
    assert_allclose(solution[v], [0.6, 0.8], atol=1e-6)


def test_constraints_reach_a_tight_prior_through_weak_ones():
    graph = fg.FactorGraph()
    v = graph.real("v", shape=12)
    graph.add(fg.Between(v[:-1], v[1:], 1, sigma=0))
    graph.add(fg.Prior(v, [0] * 11 + [20], sigma=[1e-3] + [1e9] * 10 + [1e-3]))
    solution = fg.most_probable(graph)
    assert solution.converged
    assert_allclose(solution[v], 4.5 + np.arange(12), atol=1e-5)


def test_log_evidence_with_constraints_that_restrain_nothing():
    graph = fg.FactorGraph()
    v = graph.real("v", dim=2)
    graph.add(fg.Prior(v, [1, 2], sigma=[0, 1]))
    assert fg.infer(graph, {v[0]: 1.0}).log_evidence == pytest.approx(0, abs=1e-9)
    graph, v = on_a_circle()
    graph.add(fg.residual(lambda v: v @ v - 1)(v, sigma=0))
    posterior = fg.infer(graph)
    assert posterior.log_evidence is None
    assert_allclose(posterior[v].mean, [0.6, 0.8], atol=1e-6)


def test_a_large_variable_does_not_end_the_descent_of_a_small_one():
    graph = fg.FactorGraph()
    v = graph.real("v", dim=2, initial=[1e12, 3])
    graph.add(fg.residual(lambda v: [v[0] - 1e12, np.arctan(v[1])])(v, sigma=1))
    assert fg.most_probable(graph).cost < 1e-12


@pytest.mark.parametrize("verb", [fg.most_probable, fg.infer])
def test_the_roll_of_a_straight_track_is_loose(verb):
    graph = fg.FactorGraph()
    x = graph.variable("x", fg.SE3, shape=3)
    graph.add(fg.Between(x[:-1], x[1:], [1, 0, 0, 0, 0, 0, 1], sigma=0.1))
    graph.add(fg.PositionFix(x, [[0, 0, 0], [0, 1, 0], [0, 2, 0]], sigma=0.1))
    with pytest.raises(fg.Underdetermined):
        verb(graph)


def test_a_symmetric_start_does_not_end_on_a_saddle():
    graph = fg.FactorGraph()
    x = graph.variable("x", fg.SE2, shape=3)
    graph.add(fg.Between(x[:-1], x[1:], [1, 0, 0], sigma=0.1))
    graph.add(fg.PositionFix(x, [[0, 0], [-1, 0], [-2, 0]], sigma=0.1))
    assert fg.most_probable(graph).cost < 1e-12
    graph = fg.FactorGraph()
    v = graph.real("v")
    graph.add(fg.Prior(v, 0, sigma=10))
    graph.add(fg.residual(lambda v: v * v - 4)(v, sigma=1))
    assert abs(fg.most_probable(graph)[v]) == pytest.approx(2, abs=0.01)


@pytest.mark.parametrize(
    "curve", [lambda b, t: 1 - np.exp(-((t / b[0]) ** b[1])), lambda b, t: np.sqrt(b[0] * t) + b[1]]
)
def test_a_curve_with_a_root_may_start_at_time_zero(curve):
    graph, times = fg.FactorGraph(), np.arange(5.0)
    b = graph.real("b", dim=2, initial=[1, 0.5])
    graph.add(fg.residual(lambda b, t, y: curve(b, t) - y)(b, times, curve([2, 0.7], times), sigma=1))
    assert_allclose(fg.most_probable(graph)[b], [2, 0.7])


def test_rows_are_told_by_the_arithmetic_and_not_by_chance():
    graph, times = fg.FactorGraph(), np.arange(300.0, 305)
    b = graph.real("b")

    def summed(b, t):
        return np.sum(np.exp(-((t - b) ** 2))) - t

    found = fg.residual(summed)(b, times, sigma=1).evaluate({b: 301.0})
    assert_allclose(found.ravel(), summed(301, times))
    assert fg.residual(lambda b, t: np.log(b - 5) - t)(b, times, sigma=1).shape == (5,)


def test_an_array_of_points_makes_a_group():
    mark, poses = fg.FactorGraph().real("mark", dim=2), np.arange(15.0).reshape(5, 3)
    distance = fg.residual(lambda mark, pose, far: np.linalg.norm(pose.translation - mark) - far)
    found = distance(mark, fg.SE2(poses), np.arange(5.0), sigma=1).evaluate({mark: [0, 0]})
    assert_allclose(found, (np.hypot(*poses.T[:2]) - np.arange(5))[:, None])


def test_a_fit_has_rows_however_its_noise_is_named():
    b, offset = fg.FactorGraph().real("b", dim=2), fg.residual(lambda b, y: b - y)
    assert offset(b, np.ones((5, 2)), information=4).shape == (5,)
    assert offset(b, np.ones((5, 2)), cov=np.eye(2)).shape == (5,)
    assert offset(b, np.ones((5, 2)), cov=np.eye(10)).shape == ()


def test_a_norm_over_all_rows_is_refused():
    point, anchors = fg.FactorGraph().real("point", dim=3), np.arange(9.0).reshape(3, 3) ** 2

    def make(function):
        return fg.residual(function)(point, anchors, [1.0, 2, 3], sigma=1)

    with pytest.raises(fg.ModelError, match="axis=-1"):
        make(lambda p, anchor, far: np.linalg.norm(p - anchor) - far)
    assert make(lambda p, anchor, far: np.linalg.norm(p - anchor, axis=-1) - far).shape == (3,)
    assert make(lambda p, matrix, y: p @ matrix - y).shape == ()


@pytest.mark.parametrize(("shape", "data"), [(4, 3), ((3, 2), 2), ((3, 1), (3, 5))])
def test_data_of_the_wrong_length_are_refused(shape, data):
    x = fg.FactorGraph().variable("x", fg.SE2, shape=shape)
    with pytest.raises(fg.ModelError, match="and data for"):
        fg.residual(lambda pose, far: np.hypot(pose.x, pose.y) - far)(x, np.ones(data), sigma=1)


def test_arrays_that_are_plainly_shared_are_taken():
    b = fg.FactorGraph().real("b", dim=2, shape=4)
    line = fg.residual(lambda b, t, y: b[0] + b[1] * t - y)
    assert line(b, np.arange(5.0), np.ones((4, 5)), sigma=1).shape == (4,)
    assert line(b, np.ones((1, 5)), 1.0, sigma=1).shape == (4,)
    assert fg.residual(lambda b, mean: b - mean)(b, [1.0, 2], sigma=1).shape == (4,)
    assert fg.residual(lambda b, m: m @ b)(b, np.ones((1, 3, 2)), sigma=1).shape == (4,)
    assert fg.residual(lambda b, m: m @ b)(b, np.eye(2), sigma=1).shape == (4,)


def test_a_write_into_floats_is_followed_or_refused():
    def kept(v):
        total = np.zeros(2)
        total += v
        return total

    def lost(v):
        total = np.zeros(2)
        np.add(v, 1, out=total)
        return total + v

    graph = fg.FactorGraph()
    v = graph.real("v", dim=2)
    assert_allclose(fg.residual(kept)(v, sigma=1).evaluate({v: [1, 2]}), [1, 2])
    with pytest.raises(fg.ModelError, match="where="):
        fg.residual(lambda v: np.add(v, 1, where=[True, False], out=v))(v, sigma=1)
    graph.add(fg.residual(lost)(v, sigma=1))
    with pytest.raises(fg.ModelError, match=r"lost.*NaN"):
        fg.most_probable(graph)


@pytest.mark.parametrize(
    "function",
    [
        np.arcsinh,
        np.amax,
        lambda v: np.arccosh(2 + v * v),
        lambda v: np.clip(v, a_min=0, a_max=1),
        lambda v: np.maximum(np.exp(np.stack([v[0], 1.0])), 2),
    ],
)
def test_more_spellings_agree_with_numpy(function):
    v, at = fg.FactorGraph().real("v", dim=3), np.array([-1e9, 1e-9, 2])
    assert_allclose(fg.residual(function)(v, sigma=1).evaluate({v: at}), function(at))


@pytest.mark.parametrize("function", [np.exp, lambda a: a > 0, lambda a: np.arctan2(a, a)])
def test_a_plain_array_of_symbols_points_to_stack(function):
    with pytest.raises(fg.ModelError, match=r"np\.stack"):
        fg.residual(lambda s: function(np.array([s, 1.0])))(fg.FactorGraph().real("s"), sigma=1)


def test_rotations_and_lists_of_points_serve_as_data():
    r, turns = fg.FactorGraph().variable("r", fg.SO3, shape=2), np.array([[0, 0, 1.0], [0.5, 0, 0]])
    offset = fg.residual(lambda r, seen, is_forward: r.local(seen) if is_forward else seen.local(r))
    for seen in Rotation.from_rotvec(turns), [fg.SO3.exp(turn) for turn in turns]:
        assert_allclose(offset(r, seen, np.True_, sigma=1).evaluate({r: [[0, 0, 0, 1]] * 2}), turns)
    with pytest.raises(fg.ModelError, match="not in a list"):
        offset([r[0], r[1]], seen, True, sigma=1)
    with pytest.raises(fg.ModelError, match="takes numbers"):
        fg.Prior(r[0], r[1], sigma=1)


def test_a_frame_gives_a_pose_number_by_number():
    graph = fg.FactorGraph()
    x = graph.variable("x", fg.SE3, shape=2)
    graph.add(fg.Prior(x, fg.SE3.identity(), sigma=1))
    drawn = fg.sample(graph, 3)
    frame = drawn.to_frame()
    assert_allclose(fg.most_probable(graph, frame.iloc[:, :7])[x[0]], drawn[x[0]])
    with pytest.raises(fg.ModelError, match="whole point"):
        fg.most_probable(graph, frame.iloc[:, :3])


@pytest.mark.parametrize(
    ("function", "shared"),
    [
        (lambda p, anchor, y: np.linalg.norm(p - anchor) - y[0], np.array([1.0, 2, 3])),
        (lambda p, matrix, y: matrix @ p - y, np.diag([1.0, 2, 3])),
    ],
)
def test_an_array_that_fits_the_group_by_chance_is_refused(function, shared):
    p, values = fg.FactorGraph().real("p", dim=3, shape=3), np.arange(9.0).reshape(3, 3)
    with pytest.raises(fg.ModelError, match=r"a\[None\]"):
        fg.residual(function)(p, shared, values**2, sigma=1)
    found = fg.residual(function)(p, shared[None], values**2, sigma=1).evaluate({p: values})
    assert_allclose(found, [np.ravel(function(row, shared, row**2)) for row in values])


def test_arrays_that_are_plainly_split_are_taken():
    p, values = fg.FactorGraph().real("p", dim=3, shape=3), np.arange(9.0).reshape(3, 3)
    for function, data, expected in (
        (lambda p, anchor: np.linalg.norm(p - anchor), 2 * values, np.linalg.norm(values, axis=1)[:, None]),
        (lambda p, weight: weight * p, values[:, :1], values[:, :1] * values),
        (lambda p, weight: weight * p, np.full(3, 2.0), 2 * values),
    ):
        assert_allclose(fg.residual(function)(p, data, sigma=1).evaluate({p: values}), expected)


@pytest.mark.parametrize(
    "line",
    [
        lambda b, t, ones: np.column_stack([np.ones_like(t), t]) @ b,
        lambda b, t, ones: (b * t[:, None] ** [0, 1]).sum(axis=1),
        lambda b, t, ones: b[0] * ones.mean() + b[1] * t,
    ],
)
def test_a_loss_finds_the_outlier_however_a_fit_is_written(line):
    graph, t = fg.FactorGraph(), np.arange(8.0)
    b, y, options = graph.real("b", dim=2), 1 + 2 * t + 30 * (t == 2), {"sigma": 0.01, "loss": fg.Cauchy(1)}
    graph.add(fg.residual(lambda b, t, ones, y: line(b, t, ones) - y)(b, t, np.ones(11), y, **options))
    assert_allclose(fg.most_probable(graph)[b], [1, 2], atol=1e-4)
    with pytest.raises(fg.ModelError, match="one loss would cover"):
        fg.residual(lambda b, t, y: b[0] + b[1] * (t - t.mean()) - y)(b, t, y, **options)


@pytest.mark.parametrize("scale", [1e-12, 1e6])
def test_a_constraint_is_met_in_any_unit(scale):
    graph = fg.FactorGraph()
    v = graph.real("v", dim=2, initial=[scale, scale])
    graph.add(fg.Prior(v, [3 * scale, 4 * scale], sigma=scale))
    graph.add(fg.residual(lambda v: v @ v - scale**2)(v, sigma=0))
    assert_allclose(fg.most_probable(graph)[v] / scale, [0.6, 0.8], atol=1e-6)


def test_map_coordinates_excuse_no_millimetres():
    graph, origin = fg.FactorGraph(), np.array([5e5, 5e6])
    v = graph.real("v", dim=2, shape=2)
    graph.add(fg.Range(v[0], v[1], 1, sigma=0))
    assert fg.most_probable(graph, {v: origin + np.outer([0, 1], [0.6, 0.8])}).converged
    with pytest.raises(fg.ImpossibleEvidence):
        fg.most_probable(graph, {v: origin + np.outer([0, 1.002], [0.6, 0.8])})


@pytest.mark.parametrize("initial", [None, [0, 1]])
def test_a_constrained_descent_leaves_a_point_of_symmetry(initial):
    graph = fg.FactorGraph()
    v = graph.real("v", dim=2, initial=initial)
    graph.add(fg.Prior(v, [0, 0], sigma=[1, 0.5]))
    graph.add(fg.residual(lambda v: v @ v - 1)(v, sigma=0))
    assert_allclose(abs(fg.most_probable(graph)[v]), [1, 0], atol=1e-6)


def test_a_large_graph_leaves_a_maximum():
    graph = fg.FactorGraph()
    v = graph.real("v", shape=1200)
    graph.add(fg.Prior(v, 0, sigma=10))
    graph.add(fg.residual(lambda v: v * v - 4)(v, sigma=1))
    assert_allclose(abs(fg.most_probable(graph)[v]), 2, atol=0.01)


def test_linear_constraints_that_contradict_the_evidence_are_impossible():
    graph = fg.FactorGraph()
    v, w = graph.real("v", shape=3), graph.real("w", dim=2)
    graph.add(fg.Between(v[:-1], v[1:], 1, sigma=0))
    graph.add(fg.Prior(w, [1, 2], sigma=[0, 1]))
    for evidence, name in (({v[0]: 0.0, v[2]: 5.0}, "Between"), ({v[0]: 0.0, w[0]: 3.0}, "Prior")):
        with pytest.raises(fg.ImpossibleEvidence, match=name):
            fg.infer(graph, evidence)
    frame = pd.DataFrame({"v[0]": [0.0, 0], "v[2]": [5.0, 2]})
    assert_allclose(fg.infer(graph, frame, on_impossible="flag")[v[1]].mean, [np.nan, 1])
    graph.add(fg.residual(lambda w: w @ w + 1)(w, sigma=0))
    assert not fg.most_probable(graph, {v[0]: 0.0}).converged
