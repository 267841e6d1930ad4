"""The smoother against the batch engines and dense algebra, under every kind of change."""

import copy
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import factorgraphs as fg
from factorgraphs.apps import slam
from factorgraphs.engines.incremental import session
from tests import shared
from tests.nonlinear import worlds


@fg.residual
def beacon_range(pose, beacon, measured):
    return np.hypot(pose.x - beacon[0], pose.y - beacon[1]) - measured


def fed(graph, poses="x", **options):
    smoother = fg.Smoother(**options)
    for _, update in slam.replay(graph, smoother, poses):
        assert update.converged
    return smoother


def drive(smoother, steps, first=0, sigma=0.1):
    """Round a circle, with a fix now and then."""
    for k in range(first, first + steps):
        noise, pose = np.random.default_rng(k).normal(0, sigma, 5), smoother.variable(f"x{k}", fg.SE2)
        if k:
            smoother.add(
                fg.Between(smoother[f"x{k - 1}"], pose, [1, 0, 0.1] + noise[:3] / 5, sigma=sigma / 5)
            )
        else:
            smoother.add(fg.Prior(pose, [0, 0, 0], sigma=sigma))
        if k % 3 == 1:
            truth = fg.SE2.exp(k * fg.SE2([1, 0, 0.1]).log())
            smoother.add(fg.PositionFix(pose, truth.translation + noise[3:], sigma=sigma, loss=fg.Huber(2)))
        update = smoother.update()
    return pose, update


def linear_story(seed, lag, is_stiff):
    """Random vectors, links, constraints and removals, with a graph of all the same that never forgets."""
    rng, smoother, graph = np.random.default_rng(seed), fg.Smoother(lag), fg.FactorGraph()
    made, links = [], []
    for k in range(14):
        dim = int(rng.integers(1, 4))
        new, present = graph.real(f"v{k}", dim), [v for v in made if v in smoother]
        made.append(smoother.real(f"v{k}", dim))
        parents = [present[i] for i in rng.permutation(len(present))[: rng.integers(3)]]
        mean = sum((rng.normal(size=(dim, p.dim)) / 2 @ p for p in parents), rng.normal(size=dim))
        sigma = rng.choice([0, 1e-6, 1]) if is_stiff else rng.uniform(0.5, 2)
        graph.add(smoother.add(fg.Normal(new, mean, sigma=sigma)))
        ties = [fg.Normal(new[0] - other[0], rng.normal(), sigma=1) for other in present[-3:]]
        links += [graph.add(smoother.add(tie)) for tie in ties if rng.random() < 0.5]
        if links and rng.random() < 0.3 and lag is None:
            smoother.remove(link := links.pop(rng.integers(len(links))))
            graph.remove(link)
        smoother.update()
        yield smoother, graph, [v for v in made if v in smoother]


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.sampled_from([None, 0, 1, 3]), st.booleans())
def test_linear_models_are_exact_at_every_step(seed, lag, is_stiff):
    for smoother, graph, present in linear_story(seed, lag, is_stiff):
        exact = fg.infer(graph)
        for v in present:
            np.testing.assert_allclose(smoother.estimate(v), exact[v].mean, atol=1e-7)
            np.testing.assert_allclose(smoother.covariance(v), exact[v].cov, 1e-5, 1e-8)
    np.testing.assert_allclose(smoother.joint_covariance(*present), exact.joint(*present).cov, 1e-5, 1e-8)


@pytest.mark.parametrize(("lag", "is_stiff"), [(None, False), (2, False), (2, True)])
def test_kernels_stay_within_their_arrays(both_modes, lag, is_stiff):
    *_, (smoother, graph, present) = linear_story(3, lag, is_stiff)
    exact = fg.infer(graph).joint(*present)
    np.testing.assert_allclose(smoother.joint_covariance(*present), exact.cov, atol=1e-8)
    np.testing.assert_allclose(np.concatenate([smoother.estimate(v) for v in present]), exact.mean, atol=1e-7)


def test_wide_fronts(both_modes):
    smoother, rng = fg.Smoother(), np.random.default_rng(0)
    x, gain = smoother.real("x", 15, shape=4), rng.normal(size=(15, 15)) / 4
    smoother.add(fg.Normal(x[0], np.ones(15), sigma=1))
    for k in range(3):
        smoother.add(fg.Normal(x[k + 1], gain @ x[k], sigma=1))
        smoother.update()
    np.testing.assert_allclose(smoother.estimate(x[3]), gain @ gain @ gain @ np.ones(15))


@pytest.mark.parametrize("kind", [fg.SE2, fg.SE3, fg.SO2, fg.SO3])
def test_pose_graphs_reach_the_optimum(kind):
    graph, x, _ = worlds.pose_graph(kind, 40, 30, guess=False)
    smoother, best = fed(graph), fg.infer(graph)
    assert smoother.cost == pytest.approx(best.cost, rel=1e-6)
    assert abs(kind(best[x].mean).local(kind(smoother.estimate(x)))).max() < 1e-3
    smoother.update(threshold=1e-8)
    jacobian = worlds.dense(graph, {x: smoother.estimate(x)})[1]
    dense = np.linalg.inv(jacobian.T @ jacobian)
    found = smoother.covariance(x).reshape(-1, kind.dim, kind.dim)
    np.testing.assert_allclose(found, worlds.blocks(dense, kind.dim), atol=1e-7)
    ends = np.r_[3 * kind.dim : 4 * kind.dim, 30 * kind.dim : 31 * kind.dim]
    np.testing.assert_allclose(smoother.joint_covariance(x[3], "x[30]"), dense[np.ix_(ends, ends)], atol=1e-7)


def test_odometry_redoes_only_the_top_of_the_tree():
    smoother = fg.Smoother()
    x = smoother.variable("x", fg.SE2, 501)
    smoother.add(fg.Prior(x[0], [0, 0, 0], sigma=0))
    for k in range(500):
        smoother.add(fg.Between(x[k], x[k + 1], [1, 0, 0.01], sigma=0.01))
        update = smoother.update()
        assert update.cliques <= 3
        assert update.relinearised == 0
    assert not smoother.covariance(x[0]).any()


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_units_do_not_matter(unit):
    @fg.residual
    def decay(rate, at, measured):
        return np.exp(-rate * at) - measured

    smoother = fg.Smoother()
    rate = smoother.real("rate", initial=0.2 * unit)
    for at in (1.0, 2.0, 3.0):
        smoother.add(decay(rate, at / unit, np.exp(-0.7 * at), sigma=0.01))
        smoother.update()
    assert smoother.estimate(rate) == pytest.approx(0.7 * unit, rel=1e-8)
    assert type(smoother.covariance(rate)) is float


def test_steps_that_diverge_fall_back_on_damped_ones():
    smoother = fg.Smoother(lag=0)
    drive(smoother, 3)
    v = smoother.real("v", initial=3.0)
    smoother.add(fg.residual(lambda v, pose: np.arctan(v - pose.x))(v, smoother["x2"], sigma=0.1))
    before = smoother.estimate("x2")
    assert smoother.update().converged
    assert smoother.estimate(v) == pytest.approx(before[0])
    np.testing.assert_allclose(smoother.estimate("x2"), before, atol=1e-5)


def test_a_false_closure_is_discounted_and_can_be_removed():
    graph, x, _ = worlds.pose_graph(fg.SE2, 30, 20)
    smoother, clean = fed(graph), fg.most_probable(graph)[x][:, :2]
    robust = smoother.add(fg.Between(x[3], x[25], [9, 9, 2], sigma=0.05, loss=fg.GemanMcClure(2)))
    smoother.update()
    assert smoother.errors(robust) > 50
    np.testing.assert_allclose(smoother.estimate(x)[:, :2], clean, atol=2e-3)
    plain = smoother.add(fg.Between(x[3], x[25], [1, 1, 1], sigma=0.05))
    smoother.update()
    assert abs(smoother.estimate(x)[:, :2] - clean).max() > 0.1
    smoother.remove(plain)
    smoother.remove(robust)
    smoother.update()
    np.testing.assert_allclose(smoother.estimate(x)[:, :2], clean, atol=1e-3)


def test_a_variable_that_loses_its_factors_has_no_estimate():
    smoother = fg.Smoother()
    pose, _ = drive(smoother, 3)
    tree = smoother.real("tree", 2)
    sighting = smoother.add(fg.BearingRange(pose, tree, 0.5, 3.0, sigma=0.1))
    smoother.update()
    place = smoother.estimate(tree)
    smoother.remove(sighting)
    smoother.update()
    with pytest.raises(fg.ModelError, match="'tree' has no estimate"):
        smoother.estimate(tree)
    smoother.add(sighting)
    smoother.update()
    np.testing.assert_allclose(smoother.estimate(tree), place, atol=1e-4)


def test_constraints_hold():
    smoother = fg.Smoother()
    pose, _ = drive(smoother, 8)
    smoother.add(beacon_range(pose, [0.0, 5.0], 7.0, sigma=0))
    smoother.update()
    assert np.hypot(*smoother.estimate(pose)[:2] - [0, 5]) == pytest.approx(7, abs=1e-9)
    best = fg.most_probable(smoother.to_graph())
    np.testing.assert_allclose(smoother.estimate("x3"), best["x3"], atol=1e-3)


FAULTS = {
    "loose": (fg.Underdetermined, "'new'", lambda pose, new: [fg.Range(pose, new, 2.0, sigma=1)]),
    "NaN": (
        fg.ModelError,
        r"lambda>\(new\)",
        lambda pose, new: [fg.residual(lambda v: np.sqrt(-v))(new, sigma=1)],
    ),
    "clash": (
        fg.ImpossibleEvidence,
        r"Prior\(new\)",
        lambda pose, new: [fg.Prior(new, [1, at], sigma=0) for at in (1, 2)],
    ),
}


@pytest.mark.parametrize("lag", [None, 2])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_update_changes_nothing(fault, lag):
    smoother = fg.Smoother(lag)
    pose, _ = drive(smoother, 12)
    twin, (error, message, make) = copy.copy(smoother), FAULTS[fault]
    for factor in make(pose, smoother.real("new", 2, initial=[1, 1])):
        smoother.add(factor)
    smoother.add(fg.PositionFix(pose, [3, 3], sigma=1))
    for _ in range(2):
        with pytest.raises(error, match=message):
            smoother.update()
        assert np.array_equal(smoother.estimate("x10"), twin.estimate("x10"))
    smoother.discard()
    assert np.array_equal(smoother.estimate(drive(smoother, 9, 12)[0]), twin.estimate(drive(twin, 9, 12)[0]))
    assert np.array_equal(smoother.covariance("x19"), twin.covariance("x19"))


def test_the_changes_of_a_failed_update_still_wait():
    smoother = fg.Smoother()
    a, b = smoother.real("a"), smoother.real("b")
    smoother.add(fg.Between(a, b, 2.0, sigma=1))
    with pytest.raises(fg.Underdetermined, match="'a', 'b'"):
        smoother.update()
    smoother.add(fg.Prior(a, 1.0, sigma=1))
    smoother.update()
    assert smoother.estimate([a, b]) == pytest.approx([1, 3])


@pytest.mark.parametrize("place", ["_let_go", "commit"])
def test_an_interrupt_leaves_the_update_undone_or_whole(monkeypatch, request, place):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    smoother, twin, original = fg.Smoother(3), fg.Smoother(3), getattr(session.Session, place)
    drive(smoother, 8)

    def interrupted(*arguments):
        result = original(*arguments)
        signal.raise_signal(signal.SIGINT)
        return result

    with monkeypatch.context() as patch:
        patch.setattr(session.Session, place, interrupted)
        with pytest.raises(KeyboardInterrupt):
            drive(smoother, 1, 8)
    if place == "_let_go":
        smoother.update()
    assert np.array_equal(smoother.estimate(drive(smoother, 5, 9)[0]), twin.estimate(drive(twin, 14)[0]))


@pytest.mark.parametrize("lag", [None, 4])
def test_pickling_mid_run(lag):
    smoother = fg.Smoother(lag)
    pose, _ = drive(smoother, 20)
    smoother.add(beacon_range(pose, [0.0, 10.0], 10.0, sigma=0.2, loss=fg.Cauchy(1)))
    twin = pickle.loads(pickle.dumps(smoother))
    assert np.array_equal(smoother.estimate(drive(smoother, 9, 20)[0]), twin.estimate(drive(twin, 9, 20)[0]))


def test_reading_from_other_threads():
    smoother = fg.Smoother()
    drive(smoother, 2)
    with ThreadPoolExecutor(1) as pool:
        reads = pool.map(lambda _: smoother.covariance("x0")[0, 0], range(300))
        drive(smoother, 300, 2)
    assert all(0 < variance < 0.01 for variance in reads)


def test_a_window_follows_the_whole_smoother():
    whole, window = fg.Smoother(), fg.Smoother(10)
    drive(whole, 60)
    pose, update = drive(window, 60)
    np.testing.assert_allclose(window.estimate(pose), whole.estimate(pose), atol=2e-3)
    np.testing.assert_allclose(window.covariance(pose), whole.covariance(pose), rtol=0.02, atol=1e-5)
    assert list(update.departed) == ["x47"]
    np.testing.assert_allclose(update.departed["x47"], whole.estimate("x47"), atol=2e-3)
    batch = fg.infer(window.to_graph())
    np.testing.assert_allclose(batch[pose].mean, window.estimate(pose), atol=1e-4)
    np.testing.assert_allclose(batch[pose].cov, window.covariance(pose), rtol=2e-3, atol=1e-6)
    with pytest.raises(fg.ModelError, match="'x47' has left the window"):
        window.add(fg.Between(whole["x47"], pose, [0, 0, 0], sigma=1))


def test_a_windows_memory_stays_flat():
    """With a variable that stays, landmarks that come and go, and a new formula at each step."""
    smoother, sizes = fg.Smoother(3), []
    bias, offset = smoother.real("bias", 2), fg.residual(lambda mark, bias, k: mark - bias - k)
    smoother.keep(bias)
    for k in range(400):
        pose, _ = drive(smoother, 1, k)
        mark = smoother.real(f"mark{k}", 2, initial=[0, 0])
        smoother.add(offset(mark, bias, k, sigma=1))
        smoother.add(fg.LandmarkPosition(pose, mark, [1, 1], sigma=1e3))
        if k in (199, 399):
            sizes.append(len(pickle.dumps(smoother)))
    assert sizes[1] < 1.1 * sizes[0]


def test_precise_sensors_keep_their_digits():
    """Dead reckoning with steps far surer than the start, where normal equations lose everything."""
    smoother = fg.Smoother(2)
    x = smoother.real("x", shape=300)
    smoother.add(fg.Prior(x[0], 5.0, sigma=1e3))
    for k in range(299):
        smoother.add(fg.Between(x[k], x[k + 1], 1.0, sigma=1e-6))
        smoother.update()
    assert smoother.covariance(x[299]) == pytest.approx(1e6, rel=1e-9)
    assert smoother.estimate(x[299]) == pytest.approx(304, abs=1e-9)
    assert np.isnan(smoother.estimate(x)).sum() == 296


def test_a_lag_in_seconds():
    smoother = fg.Smoother(1.0)
    x, left = smoother.real("x", shape=5), []
    for k, time in enumerate([0, 0.4, 0.5, 1.45, 3]):
        smoother.add(fg.Prior(x[k], float(k), sigma=1))
        left.append(smoother.update(time=time).departed)
    assert left == [{}, {}, {}, {"x[0]": 0, "x[1]": 1}, {"x[2]": 2, "x[3]": 3}]
    with pytest.raises(fg.ModelError, match="never falls"):
        smoother.update(time=2)


def test_mistakes_are_named():
    smoother, other = fg.Smoother(), fg.FactorGraph()
    assert smoother.update().converged
    assert smoother.cost == 0
    with pytest.raises(fg.ModelError, match="lag"):
        fg.Smoother(-1)
    with pytest.raises(fg.ModelError, match="threshold"):
        smoother.update(threshold=0)
    with pytest.raises(fg.ModelError, match="another graph"):
        smoother.add(prior := fg.Prior(other.real("a"), 0.0, sigma=1))
    with pytest.raises(fg.ModelError, match="not in this smoother"):
        smoother.remove(prior)
    with pytest.raises(fg.ModelError, match="no variable named 'b'"):
        smoother.estimate("b")


@pytest.mark.parametrize("name", ["M3500.g2o", "MIT.g2o", "input_INTEL.g2o"])
def test_public_graphs(data, name):
    graph = fg.read(shared.find(f"slam/{name}"))
    assert fed(graph, "poses").cost < 1.005 * fg.most_probable(graph).cost


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_noise_that_is_stated_wrongly_by_a_factor_gives_the_same_estimates(scale):
    graph, x, _ = worlds.pose_graph(fg.SE2, 1500, 0, noise=0.02)
    truth, (odometry, prior) = fg.SE2(graph.initial(x)), graph.factors
    i, other = np.arange(0, 1490, 7), fg.FactorGraph()
    other.variable("x", fg.SE2, 1500)
    other.add(fg.Between(*odometry.scope, odometry.measured, variance=4e-4 * scale))
    other.add(
        fg.Between(
            x[i],
            x[i + 9],
            fg.SE2(truth.values[i]).between(fg.SE2(truth.values[i + 9])),
            variance=4e-4 * scale,
        )
    )
    other.add(fg.Prior(x[0], prior.measured, sigma=0))
    assert fed(other).cost < 1.005 * fg.most_probable(other).cost


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.sampled_from([None, 12]))
def test_undoing_any_update_leaves_no_trace(seed, lag):
    """Each step is first tried on one smoother, and undone after all its work."""
    graph, x, _ = worlds.pose_graph(fg.SE2, 25, 0, seed)
    rng, smoother, twin, let_go = (
        np.random.default_rng(seed),
        fg.Smoother(lag),
        fg.Smoother(lag),
        session.Session._let_go,
    )
    truth, (odometry, prior), loops = graph.initial(x), graph.factors, []

    def failing(change):
        let_go(smoother._session, change)
        raise MemoryError

    for each in (smoother, twin):
        each.variable("x", fg.SE2, 25)
        each.add(prior)
    for k in range(24):
        i = rng.integers(max(k - 9, 0), k + 1)
        loops.append(fg.Between(x[i], x[k + 1], fg.SE2(truth[i]).between(fg.SE2(truth[k + 1])), sigma=0.05))
        for each in (smoother, twin):
            each.add(odometry[k])
            each.add(loops[k])
            if k % 5 == 4:
                each.remove(loops[k - 1])
        smoother._session._let_go = failing
        with pytest.raises(MemoryError):
            smoother.update()
        del smoother._session._let_go
        assert smoother.update()[:4] == twin.update()[:4]
        assert np.array_equal(smoother.estimate(x), twin.estimate(x), equal_nan=True)


@pytest.mark.parametrize("lag", [None, 8])
def test_range_circles_that_do_not_meet(lag):
    """Between them the Jacobian is singular, and a Gauss-Newton step goes anywhere."""
    smoother = fg.Smoother(lag)
    x, beacon = smoother.real("x", 2, shape=4), smoother.real("beacon", 2, initial=[1.5, 1])
    smoother.add(fg.Prior(x[:2], [[0, 0], [3, 0]], sigma=0))
    smoother.add(fg.Range(x[:2], beacon, [1.3, 1.2], sigma=0.1))
    smoother.add(fg.Prior(beacon, [1.5, 1], sigma=1e4))
    for change in (fg.Prior(x[2], [1.55, 5], sigma=0), fg.Prior(x[3], [7, 7], sigma=1)):
        smoother.add(change)
        smoother.update()
        np.testing.assert_allclose(smoother.estimate(beacon), [1.55, 0], atol=0.02)
        assert smoother.cost == pytest.approx(6.25, rel=1e-2)
    np.testing.assert_allclose(smoother.estimate(x[3]), [7, 7])
    smoother.add(fg.Range(x[2], beacon, 4.8, sigma=0.01))
    assert smoother.update().converged
    best = fg.most_probable(smoother.to_graph())
    np.testing.assert_allclose(smoother.estimate(beacon), best[beacon], atol=1e-3)
    assert smoother.update().relinearised == 0


def test_a_step_along_an_axis_that_ranges_barely_see_counts():
    smoother = fg.Smoother(threshold=2)
    x, beacon = smoother.real("x", 2, shape=2), smoother.real("beacon", 2, initial=[1.5, 1e-4])
    smoother.add(fg.Prior(x, [[0, 0], [3, 0]], sigma=0))
    smoother.add(fg.Range(x, beacon, 1.6, sigma=0.1))
    smoother.update()
    np.testing.assert_allclose(smoother.estimate(beacon), [1.5, np.sqrt(1.6**2 - 1.5**2)], atol=0.05)


def test_the_batch_optimiser_takes_whatever_the_tree_does():
    smoother = fg.Smoother()
    a, b, v = smoother.real("a"), smoother.real("b"), smoother.real("v", initial=3.0)
    smoother.add(fg.Normal(a, b / 2, sigma=1))
    smoother.add(fg.Normal(b, a / 2, sigma=1))
    smoother.add(fg.residual(np.arctan)(v, sigma=0.1))
    assert smoother.update().converged
    assert smoother.estimate([a, b, v]) == pytest.approx([0, 0, 0], abs=1e-6)


def test_empty_groups_do_not_pile_up_in_a_window():
    smoother = fg.Smoother(1)
    marks = smoother.real("marks", 2, shape=3)
    for k in range(9):
        pose, _ = drive(smoother, 1, k)
        smoother.add(fg.LandmarkPosition(pose, marks[:0], np.empty((0, 2)), sigma=1))
    smoother.update()
    assert all(factor.shape != (0,) for factor in smoother.factors)
    assert "marks" not in smoother.to_graph()


def test_constraints_that_agree_to_rounding_need_no_search_for_a_clash(monkeypatch):
    monkeypatch.delattr(session.Session, "_check_constraints")
    smoother = fg.Smoother()
    x = smoother.real("x", shape=30)
    for k in range(29):
        smoother.add(fg.Prior(x[k + 1], 0.1 * (k + 1), sigma=0))
        smoother.add(fg.Between(x[k], x[k + 1], 0.1, sigma=0))
        smoother.update()
    np.testing.assert_allclose(smoother.estimate(x), 0.1 * np.arange(30), atol=1e-12)


def test_keys_of_every_kind():
    smoother = fg.Smoother(0)
    old, v, x = smoother.real("old"), smoother.real("v", 2), smoother.real("x", shape=2)
    for variable in (old, x[0], v):
        smoother.add(fg.Prior(variable, np.zeros(variable.dim or ()), sigma=1))
        smoother.update()
    assert smoother.estimate([]).shape == smoother.covariance([]).shape == (0,)
    assert smoother.joint_covariance([v, v]).shape == (4, 4)
    for key in (3, None, v[0]):
        with pytest.raises(fg.ModelError, match="variable"):
            smoother.estimate(key)
    for call in (smoother.keep, smoother.joint_covariance):
        for key in (old, x[0]):
            with pytest.raises(fg.ModelError, match="has left the window"):
                call(key)


def test_a_window_needs_a_manifolds_local():
    class Line(fg.Manifold):
        size = dim = 1

        def retract(self, step):
            return Line.of(self.parts[0] + step[..., 0])

    with pytest.raises(fg.ModelError, match=r"Line needs a method local.*lag"):
        fg.Smoother(3).variable("a", Line)
