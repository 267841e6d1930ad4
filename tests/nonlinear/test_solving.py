"""Modes and Laplace posteriors against dense algebra, and what is said when there is no answer."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import factorgraphs as fg
from benchmarks import walks
from factorgraphs.engines.sparse.system import System
from tests.nonlinear import worlds

OPTIMISERS = [fg.LevenbergMarquardt, fg.GaussNewton, fg.Dogleg]


@pytest.fixture(params=["cholesky", "rows"])
def both_factors(request, monkeypatch):
    if request.param == "rows":
        monkeypatch.setattr(System, "by_cholesky", lambda *_: False)


def check_laplace(graph, x):
    posterior = fg.infer(graph, method=fg.Laplace(fg.LevenbergMarquardt(tolerance=1e-14)))
    residuals, jacobian = worlds.dense(graph, {x: posterior[x].mean})
    covariance, dim = np.linalg.inv(jacobian.T @ jacobian), x.manifold.dim
    assert (posterior.converged, posterior.exact, posterior.method) == (True, False, "laplace")
    assert abs(covariance @ jacobian.T @ residuals).max() < 1e-6
    assert posterior.cost == pytest.approx(residuals @ residuals / 2)
    assert_allclose(posterior[x].cov, worlds.blocks(covariance, dim), rtol=1e-5, atol=1e-9)
    ends = np.r_[-dim:0, dim : 2 * dim]
    assert_allclose(posterior.joint(x[-1], x[1]).cov, covariance[np.ix_(ends, ends)], rtol=1e-5, atol=1e-9)
    noises = np.concatenate([f.noise.variances.ravel() for f in graph.factors])
    wanted = np.linalg.slogdet(2 * math.pi * covariance)[1] / 2 - np.log(2 * math.pi * noises).sum() / 2
    assert posterior.log_evidence == pytest.approx(wanted - posterior.cost, abs=1e-5)


@pytest.mark.parametrize("kind", [fg.SO2, fg.SE2, fg.SO3, fg.SE3])
def test_a_small_posterior_is_the_dense_one(kind, both_factors, both_modes):
    check_laplace(*worlds.pose_graph(kind, 6, 4, guess=False)[:2])


@pytest.mark.parametrize(
    ("kind", "count", "loops"), [(fg.SO2, 300, 300), (fg.SE2, 150, 150), (fg.SE3, 70, 120)]
)
def test_a_posterior_with_wide_cliques(kind, count, loops, both_factors):
    check_laplace(*worlds.pose_graph(kind, count, loops)[:2])


@pytest.mark.parametrize("seed", range(30))
def test_laplace_is_exact_on_any_linear_graph(seed, both_factors):
    rng, graph = np.random.default_rng(seed), fg.FactorGraph()
    xs = [graph.real(f"x{i}", int(rng.integers(1, 8))) for i in range(rng.integers(2, 40))]
    for i, x in enumerate(xs):
        mean = sum(
            rng.normal(0, 0.3, (x.dim, xs[j].dim)) @ xs[j] for j in rng.permutation(i)[: rng.integers(4)]
        )
        graph.add(fg.Normal(x, mean + rng.normal(size=x.dim), cov=np.eye(x.dim) + 0.5))
    evidence = {x: np.where(rng.random(x.dim) < 0.6, 1.0, np.nan) for x in xs if rng.random() < 0.3}
    ours, exact = fg.infer(graph, evidence, method="laplace"), fg.infer(graph, evidence)
    assert ours.log_evidence == pytest.approx(exact.log_evidence, abs=1e-9)
    for x in xs:
        assert_allclose(ours[x].mean, exact[x].mean, atol=1e-9)
        assert_allclose(ours[x].cov, exact[x].cov, atol=1e-9)


@pytest.mark.parametrize("optimiser", OPTIMISERS)
def test_a_curved_valley_and_a_bad_guess(optimiser):
    graph = fg.FactorGraph()
    p = graph.real("p", 2, initial=[-1.2, 1])
    graph.add(fg.residual(lambda p: [10 * (p[1] - p[0] ** 2), 1 - p[0]])(p, sigma=1))
    shown, solution = [], fg.most_probable(graph, method=optimiser())
    assert_allclose(solution[p], 1)
    assert (solution.converged, solution.optimal, solution.initial_cost) == (True, False, pytest.approx(12.1))
    early = fg.most_probable(graph, method=optimiser(max_iterations=2), progress=shown.append)
    assert (early.converged, early.iterations, shown[-1]) == (False, 2, 1)
    assert early.cost < early.initial_cost
    assert "NOT converged in 2 iterations, because it reached max_iterations" in repr(early)
    graph, x, _ = worlds.pose_graph(fg.SE3, 100, 100)
    wanted = fg.most_probable(graph).cost
    graph.set_initial({x: fg.SE3.exp(np.random.default_rng(5).normal(0, 3, (100, 6)))})
    assert fg.most_probable(graph, method=optimiser()).cost == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("optimiser", OPTIMISERS)
def test_a_stall_is_not_convergence(optimiser):
    graph = fg.FactorGraph()
    x = graph.real("x", initial=1)
    graph.add(fg.residual(lambda x: np.where(x < 1, 5.0, x + 1))(x, sigma=1))
    solution = fg.most_probable(graph, method=optimiser())
    assert (solution.converged, solution.reason, solution[x]) == (False, "no step lowers the cost", 1)


def test_a_guess_at_the_mode_gives_the_same_posterior(both_factors):
    graph, x, _ = worlds.pose_graph(fg.SE2, 400, 100)
    first = fg.infer(graph, method=fg.LevenbergMarquardt(tolerance=1e-15))
    graph.set_initial({x: first[x].mean})
    second = fg.infer(graph)
    assert second.iterations == 0
    assert_allclose(second[x].cov, first[x].cov, rtol=1e-8, atol=1e-12)


def test_threads_single_adds_and_pickling_change_nothing():
    graph, x, truth = worlds.pose_graph(fg.SE2, 3000, 300)
    one, two = (fg.infer(graph, threads=threads) for threads in (1, 2))
    assert_array_equal(one[x].cov, two[x].cov)
    twin = pickle.loads(pickle.dumps(fg.plan(graph)))
    assert_array_equal(twin.infer()[x].mean, one[x].mean)
    assert_allclose(pickle.loads(pickle.dumps(one)).joint(x[7]).cov, one[x[7]].cov)
    assert "continuous width" in repr(twin)
    odometry = fg.residual(lambda a, b, z: z.local(a.inverse() @ b))
    graphs = [fg.FactorGraph(), fg.FactorGraph()]
    x, _ = (each.variable("x", fg.SE2, 20, initial=truth[:20]) for each in graphs)
    graphs[0].add(fg.Between(x[:-1], x[1:], truth[1:20], sigma=np.arange(1, 20)[:, None]))
    for i in range(1, 20):
        graphs[1].add(odometry(x[i - 1], x[i], fg.SE2(truth[i]), sigma=i))
    grouped, single = (fg.infer(each, {x[0]: [0, 0, 0]})[x] for each in graphs)
    assert_allclose(single.cov, grouped.cov, rtol=1e-8, atol=1e-8)
    assert_array_equal(grouped.cov[0], 0)


def test_badly_scaled_noise_keeps_its_digits():
    graph = fg.FactorGraph()
    x = graph.real("x", shape=50)
    graph.add(fg.Prior(x[0], 1, sigma=1e3))
    graph.add(fg.Between(x[:-1], x[1:], 1, sigma=1e-6))
    graph.add(fg.Prior(x[-1], 52, sigma=1e3))
    posterior = fg.infer(graph)
    assert_allclose(posterior[x].mean, 2 + np.arange(50), rtol=1e-9)
    assert_allclose(posterior[x].variance, 5e5, rtol=1e-6)


@pytest.mark.parametrize("verb", [fg.infer, fg.most_probable])
@pytest.mark.parametrize("kind", [fg.SE2, fg.SE3])
def test_loose_variables_are_named(verb, kind):
    graph, x, _ = worlds.pose_graph(kind, 200, 30)
    graph.real("unused")
    graph.add(fg.Range(x[5], graph.real("beacon", kind.space, initial=7), 3, sigma=1))
    with pytest.raises(fg.Underdetermined) as caught:
        verb(graph)
    assert caught.value.variables == ("unused", "beacon")
    graph, x, _ = worlds.pose_graph(kind, 200, 30)
    graph.remove(graph.factors[1])
    with pytest.raises(fg.Underdetermined, match=r"'x\[0\]', 'x\[1\]'"):
        verb(graph)


@pytest.mark.parametrize("optimiser", OPTIMISERS)
def test_zero_noise_is_a_constraint(optimiser):
    graph = fg.FactorGraph()
    p = graph.real("p", 2, initial=[0.1, -3])
    graph.add(fg.Prior(p, [3, 4], sigma=0.5))
    graph.add(fg.residual(lambda p: p @ p - 1)(p, sigma=0))
    posterior = fg.infer(graph, method=fg.Laplace(optimiser()))
    assert posterior.converged
    assert posterior.cost == pytest.approx(32)
    assert_allclose(posterior[p].mean, [0.6, 0.8], atol=1e-6)
    assert np.linalg.norm(posterior[p].mean) == pytest.approx(1, abs=1e-10)
    assert_allclose(posterior[p].cov, 0.25 * np.outer([0.8, -0.6], [0.8, -0.6]), atol=1e-6)
    with pytest.raises(fg.ImpossibleEvidence, match=r"<lambda>\(p\)"):
        fg.most_probable(graph, {p: [1, 1]})
    graph.add(fg.residual(lambda p: p[0] - 2)(p, sigma=0))
    assert fg.most_probable(graph).reason == "the constraints were not met"


def test_linear_constraints_give_the_exact_posterior():
    graph = fg.FactorGraph()
    x, total = graph.real("x", shape=3), graph.real("total")
    graph.add(fg.Normal(x, [1, 2, 3], sigma=[1, 2, 0.1]))
    graph.add(fg.Normal(total, x.sum(), sigma=0))
    ours, exact = (fg.infer(graph, {total: 9.0}, method=method) for method in ("laplace", None))
    assert ours.log_evidence == pytest.approx(exact.log_evidence)
    assert_allclose(ours.joint(x[0], x[1]).cov, exact.joint(x[0], x[1]).cov)
    assert_allclose(ours[x].mean, exact[x].mean)


@pytest.mark.parametrize("loss", [fg.Huber(1.5), fg.Cauchy(1.5), fg.GemanMcClure(1.5)])
def test_robust_losses(loss):
    def cost(mean):
        r = abs(readings - mean) / 0.5
        huber = np.where(r < 1.5, r * r / 2, 1.5 * (r - 0.75))
        cauchy, bounded = 2.25 * np.log(1 + r * r / 2.25) / 2, 2.25 * r * r / (2.25 + r * r) / 2
        return {fg.Huber: huber, fg.Cauchy: cauchy, fg.GemanMcClure: bounded}[type(loss)].sum()

    graph, readings = fg.FactorGraph(), np.array([0.9, 1.0, 1.3, 1.1, 0.4, 30])
    x = graph.real("x", initial=2)
    factor = graph.add(fg.residual(lambda x, z: x - z)(x, readings, sigma=0.5, loss=loss))
    solution, wanted = fg.most_probable(graph), optimize.minimize_scalar(cost, (0, 1, 2))
    assert (solution[x], solution.cost) == pytest.approx((wanted.x, wanted.fun), rel=1e-6)
    assert_allclose(solution.errors(factor), abs(readings - solution[x]) / 0.5)


def test_frames_and_samples():
    graph = fg.FactorGraph()
    angle, height = graph.variable("angle", fg.SO2, initial=0.1), graph.real("height")
    graph.add(fg.Prior(angle, 0.2, sigma=0.3))
    factor = graph.add(fg.residual(lambda a, h: np.sin(a.theta) - h)(angle, height, sigma=0.1))
    frame = pd.DataFrame({"height": [0.5, None]})
    batch, single = fg.infer(graph, frame), fg.infer(graph, {height: 0.5})
    assert_allclose(batch[angle].mean, [single[angle].mean, 0.2])
    assert list(batch.to_frame()) == ["angle.mean", "angle.variance", "height.mean", "height.variance"]
    assert fg.most_probable(graph, frame).errors(factor).shape == (2,)
    draws = fg.sample(graph, 4000, rng=0)
    assert_allclose(np.cov(draws[angle], draws[height]), fg.infer(graph).joint(angle, height).cov, rtol=0.1)


def test_a_manifold_of_ones_own():
    class Positive(fg.Manifold):
        size = dim = 1

        def retract(self, step):
            return Positive(self.values * np.exp(step[0]))

    graph = fg.FactorGraph()
    rate = graph.variable("rate", Positive, initial=1000)
    graph.add(fg.residual(lambda rate: np.log(rate.values) + 9)(rate, sigma=2))
    posterior = fg.infer(graph)[rate]
    assert (posterior.mean, posterior.sigma) == pytest.approx((math.exp(-9), 2))


def test_a_residual_sees_the_values_that_its_globals_have_when_it_is_called():
    graph, near = fg.FactorGraph(), fg.residual(lambda x: x - target)
    x = graph.real("x", shape=3)
    for target in range(3):
        graph.add(near(x[target], sigma=1))
    assert_allclose(fg.most_probable(graph)[x], [0, 1, 2], atol=1e-12)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x, v: fg.residual(lambda v: v if v > 0 else -v)(v, sigma=1), r"np.where\(x > 0, a, b\)"),
        (lambda x, v: fg.residual(lambda v: math.sin(v))(v, sigma=1), "np.sin"),
        (
            lambda x, v: fg.residual(lambda v, z: np.log(z - v))(v, [1.0, -1, 1], sigma=1),
            r"\(v\[1\]\) at \[1\].*NaN",
        ),
        (lambda x, v: fg.residual(lambda v: np.sqrt(v) - 1)(v, sigma=1), "derivative"),
        (lambda x, v: fg.residual(lambda v, z: v - z[1])(v, np.ones(3), sigma=1), "shapes"),
        (lambda x, v: fg.residual(lambda x: x)(x, sigma=1), "log()"),
        (lambda x, v: fg.Prior(x, [0, 0], sigma=1), "last axis of 3"),
        (lambda x, v: fg.Prior(x, [0, 0, np.nan], sigma=1), "not finite"),
        (lambda x, v: fg.Prior(x, [0, 0, 0]), "exactly one of"),
        (lambda x, v: fg.Prior(x, [0, 0, 0], sigma=[1, 1]), r"sigma of shape \(3,\)"),
        (lambda x, v: fg.Prior(x, [0, 0, 0], sigma=0, loss=fg.Huber()), "takes no loss"),
        (lambda x, v: fg.Prior(x, [0, 0, 0], information=-np.eye(3)), "semidefinite"),
        (lambda x, v: fg.Between(x, v, 0, sigma=1), "one group"),
        (lambda x, v: fg.Range(x, v, 0, sigma=1), "a vector"),
        (lambda x, v: fg.Normal(x, sigma=1), "lies in SE2"),
    ],
)
def test_mistakes(make, message):
    graph = fg.FactorGraph()
    x, v = graph.variable("x", fg.SE2, 3), graph.real("v", shape=3)
    with pytest.raises(fg.ModelError, match=message):
        fg.most_probable(graph.add(make(x, v)) and graph)


def test_graduation_leaves_a_false_mode():
    graph = fg.FactorGraph()
    x = graph.real("x", initial=100)
    graph.add(fg.Prior(x, [0, 0.1, -0.1, 0.2, -0.2, 100], sigma=0.2, loss=fg.GemanMcClure(2)))
    assert fg.most_probable(graph)[x] == pytest.approx(100)
    assert abs(fg.most_probable(graph, method=fg.LevenbergMarquardt(graduated=True))[x]) < 1e-4


@pytest.mark.parametrize("graduated", [False, True])
def test_false_loop_closures_are_found(graduated):
    (i, j, measured, truth), rng = walks.city_walk(1000), np.random.default_rng(1)
    graph = fg.FactorGraph()
    x = graph.variable("x", fg.SE2, 1000)
    graph.add(fg.Between(x[i[:999]], x[j[:999]], measured[:999], sigma=walks.SIGMA))
    loops = graph.add(
        fg.Between(x[i[999:]], x[j[999:]], measured[999:], sigma=walks.SIGMA, loss=fg.GemanMcClure(3))
    )
    method = fg.LevenbergMarquardt(graduated=graduated)
    clean = fg.most_probable(graph, {x[0]: truth[0]}, method=method)
    ends = rng.permutation(1000)[:60].reshape(2, -1)
    false = graph.add(
        fg.Between(*x[ends], rng.normal(0, 300, (30, 3)), sigma=walks.SIGMA, loss=fg.GemanMcClure(3))
    )
    solution = fg.most_probable(graph, {x[0]: truth[0]}, method=method)
    assert clean.errors(loops).max() < 10 < solution.errors(false).min()
    if graduated:  # Without it, a true closure after a long drift looks false.
        assert abs(fg.SE2(clean[x]).local(fg.SE2(solution[x]))).max() < 0.1


@pytest.mark.parametrize("offset", [0, 1e12])
def test_a_large_linear_graph_is_exact_by_either_engine(offset):
    graph = fg.FactorGraph()
    x = graph.real("x", shape=(50, 50))
    for difference in (x[1:] - x[:-1], x[:, 1:] - x[:, :-1]):
        graph.add(fg.Normal(difference, sigma=1))
    graph.add(fg.Normal(x + 0, offset + np.random.default_rng(0).normal(size=(50, 50)), sigma=3))
    evidence, general = {x[3, 3]: offset + 2.0}, fg.JunctionTree(order="min-degree")
    ours, wanted = (fg.infer(graph, evidence, method=method) for method in (None, general))
    assert (ours.exact, ours.method) == (True, "junction-tree")
    assert (type(ours._source) is type(wanted._source)) == bool(offset)
    assert ours.log_evidence == pytest.approx(wanted.log_evidence, rel=1e-5 if offset else 1e-12)
    assert_allclose(ours[x].mean, wanted[x].mean, rtol=1e-14, atol=1e-12)
    assert_allclose(ours[x].variance, wanted[x].variance, atol=1e-12)
    assert_allclose(ours.joint(x[0, :9], x[1, :9]).cov, wanted.joint(x[0, :9], x[1, :9]).cov, atol=1e-12)
    assert_allclose(ours.joint(x[0, :9], x[30, :9]).cov, wanted.joint(x[0, :9], x[30, :9]).cov, atol=1e-12)
    assert ours[x[0, 0]].density(offset) == pytest.approx(wanted[x[0, 0]].density(offset), rel=1e-2)


@pytest.mark.parametrize("kind", [fg.SO2, fg.SE2, fg.SE3])
def test_a_users_odometry_needs_no_guess_either(kind):
    graph, x, _ = worlds.pose_graph(kind, 200, 50, guess=False)
    between, wanted = graph.factors[0], fg.most_probable(graph)
    root = between.noise.scales[..., None] * between.noise.mixing
    odometry = fg.residual(lambda a, b, z: (kind(z).inverse() @ a.inverse() @ b).log())
    graph.remove(between)
    graph.add(odometry(*between.scope, between.measured, information=root.swapaxes(1, 2) @ root))
    solution = fg.most_probable(graph)
    assert (solution.initial_cost, solution.cost) == pytest.approx((wanted.initial_cost, wanted.cost))
    assert_allclose(kind(solution[x]).local(kind(wanted[x])), 0, atol=1e-4)
