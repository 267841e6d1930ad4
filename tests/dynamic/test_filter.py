"""The filter against the general engine on the graph unrolled so far, which cannot look ahead."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag

import factorgraphs as fg
from factorgraphs.engines.chains.slices.runner import Runner
from tests import shared
from tests.dynamic import models
from tests.dynamic.models import numbers, unrolled


def assert_last_slice(model, posterior, expected, row=...):
    assert np.asarray(posterior.log_evidence)[row] == pytest.approx(expected.log_evidence, abs=1e-9)
    for variable in model.variables:
        for ours, theirs in zip(numbers(posterior[variable]), numbers(expected[variable.name]), strict=True):
            assert_allclose(np.asarray(ours)[row], theirs[-1], 1e-9, 1e-11)


@pytest.mark.parametrize("make", models.MODELS)
def test_each_update_equals_the_unrolled_graph(make, both_modes):
    model, draw = make(np.random.default_rng(1))
    tracker, cases = fg.Filter(model), []
    for _ in range(6):
        cases.append(draw())
        posterior = tracker.update(cases[-1])
        assert_last_slice(model, posterior, unrolled(model, cases))
        assert (tracker.steps, tracker.log_evidence) == (len(cases), posterior.log_evidence)
        assert posterior.exact


@pytest.mark.parametrize("first_seed", range(0, 60, 20))
def test_random_networks_on_their_own_draws(first_seed):
    compared = 0
    for seed in range(first_seed, first_seed + 20):
        rng = np.random.default_rng(seed)
        model, cases, share = models.random_network(rng), [], rng.random()
        tracker, truth = fg.Filter(model), fg.sample(model.unroll(4), 1, rng=rng)
        for time in range(4):
            cases.append({x.name: truth[x.name][0, time] for x in model.variables if rng.random() < share})
            try:
                posterior = tracker.update(cases[-1])
            except fg.ModelError as error:
                if "would grow" not in str(error):
                    raise
                break
            assert_last_slice(model, posterior, unrolled(model, cases))
            compared += 1
    assert compared > 40


def as_frame(model, cases, library=pd):
    """Arrays have a column for each element."""
    flat = [
        {
            element.name: value if not model[name].shape else value[i]
            for name, value in case.items()
            for i, element in enumerate(model[name].elements())
        }
        for case in cases
    ]
    return library.DataFrame(flat)


@pytest.mark.parametrize("make", models.MODELS)
def test_frames_joints_and_predictions(make):
    model, draw = make(np.random.default_rng(2))
    cases = [draw() for _ in range(5)]
    tracker = fg.Filter(model)
    head, tail = tracker.stream([as_frame(model, cases[:3]), as_frame(model, cases[3:])])
    first, last = (next(variable.elements()) for variable in (model.variables[0], model.variables[-1]))
    for time in range(5):
        posterior, row = (head, time) if time < 3 else (tail, time - 3)
        expected = unrolled(model, cases[: time + 1])
        assert_last_slice(model, posterior, expected, row)
        theirs = expected.joint(
            *(expected[v.declaration.name].variable.reshape(time + 1, -1)[-1, 0] for v in (first, last))
        )
        assert_allclose(posterior.joint(first, last)._numbers[row], theirs._numbers, 1e-8, 1e-10)
    if make not in (models.vectors, models.regimes, models.switching):
        ahead = tracker.predict(3)
        for row in range(3):
            assert_last_slice(model, ahead, unrolled(model, cases + [{}] * (row + 1)), row)
    assert tracker.steps == 5


@pytest.mark.parametrize(
    ("make", "is_chain"),
    [(make, True) for make in (models.factorial, models.wide, models.vectors, models.steady)]
    + [(make, False) for make in (models.coupled, models.readings, models.exact, models.field)],
)
def test_long_frames_equal_single_updates_on_the_chain_kernels_or_not(make, is_chain, monkeypatch):
    model, draw = make(np.random.default_rng(3))
    cases, calls = [draw() for _ in range(400)], []
    *singles, last = fg.Filter(model).stream(cases)
    general = Runner._advance
    monkeypatch.setattr(Runner, "_advance", lambda *given: calls.append(given) or general(*given))
    tracker = fg.Filter(model)
    whole = tracker.update(as_frame(model, cases[:-1]))
    assert (len(calls) == 1) == is_chain
    assert_allclose(whole.log_evidence, [single.log_evidence for single in singles], 1e-11)
    assert_allclose(whole._numbers, [single._numbers for single in singles], 1e-8, 1e-10)
    assert_allclose(tracker.update(cases[-1])._numbers, last._numbers, 1e-8, 1e-10)


def test_joints_reach_the_previous_slice_and_mixtures_keep_their_components():
    model, _ = models.readings(np.random.default_rng(0))
    posterior = fg.Filter(model).update(pl.DataFrame({"y": [0.5, -1.0]}))
    expected = unrolled(model, [{"y": 0.5}, {"y": -1.0}])
    pairs = posterior.joint(model.previous("mode"), "mode").probs
    assert np.isnan(pairs[0]).all()
    assert_allclose(pairs[1], expected.joint("mode[0]", "mode[1]").probs)
    assert len(posterior["level"].components) == 6
    assert_allclose(posterior["level"].density([0.1, 0.2])[1], expected["level[1]"].density([0.1, 0.2]))


def test_the_umbrella_world_of_russell_and_norvig():
    tracker = fg.Filter(models.umbrella(), targets="rain")
    days = [posterior["rain"]["yes"] for posterior in tracker.stream({"umbrella": "yes"} for _ in range(2))]
    assert days == pytest.approx([0.818, 0.883], abs=5e-4)
    assert list(tracker.predict(50).to_frame("polars").row(-1)) == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize("count", [5, 3000])
@pytest.mark.parametrize("by_frame", [False, True])
def test_a_state_comes_back_from_far_below_the_smallest_double(count, by_frame):
    model = fg.DynamicGraph()
    coin, toss = model.discrete("coin", 2), model.discrete("toss", 2)
    model.add_first(fg.Categorical(coin, [0.3, 0.7]))
    model.add_step(fg.Equality([model.previous(coin), coin]))
    model.add(fg.Categorical(toss, [[0.9, 0.1], [0.1, 0.9]], given=coin))
    tracker = fg.Filter(model)
    for side in (0, 1):
        items = [pd.DataFrame({"toss": [side] * count})] if by_frame else [{"toss": side}] * count
        *_, posterior = tracker.stream(items)
    assert_allclose(posterior["coin"].probs.reshape(-1, 2)[-1], [0.3, 0.7], 1e-8)
    assert tracker.log_evidence == pytest.approx(count * np.log(0.09), rel=1e-11)


def test_huge_logs_and_far_readings():
    model = fg.DynamicGraph()
    mode, y = model.discrete("mode", 2), model.real("y")
    model.add_step(fg.Table([model.previous(mode), mode], log=[[2000, -2000], [-2000, 2000]]))
    model.add(fg.Normal(y, [0, 1], sigma=[1e-2, 1e4], given=mode))
    cases = [{"y": 1.0}, {"mode": fg.Likelihood(log=[3000, -3000])}, {"y": 0.0}]
    *_, posterior = fg.Filter(model).stream(cases)
    assert_last_slice(model, posterior, unrolled(model, cases))


def seasons(rng):
    """A trend and a rotation with no prior, in skewed coordinates so that nothing cancels exactly."""
    model, turn, skew = fg.DynamicGraph(), 2 * np.pi / 7, rng.normal(size=(4, 4))
    moves = block_diag([[1, 1], [0, 1]], [[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]])
    x, y = model.real("x", 4), model.real("y", 2)
    model.add_step(
        fg.Normal(x, skew @ moves @ np.linalg.inv(skew) @ model.previous(x), cov=models.spread(rng, 4))
    )
    model.add(fg.Normal(y, np.outer([1, 0.3], rng.normal(size=4)) @ x, sigma=0.5))
    return model


@pytest.mark.parametrize("seed", range(8))
def test_without_a_prior_it_waits_until_the_state_is_determined(seed):
    rng = np.random.default_rng(seed)
    model, cases = seasons(rng), [{"y": rng.normal(size=2)} for _ in range(6)]
    cases[1] = {}
    cases[2]["y"][1] = np.nan
    for time, posterior in enumerate(fg.Filter(model).stream(cases)):
        if time < 4:
            assert np.isnan(posterior["x"].mean).all()
            assert np.isinf([*posterior["x"].variance, posterior.log_evidence]).all()
            assert np.isfinite(posterior["y"].mean).all() == (time != 1)
        else:
            expected = unrolled(model, cases[: time + 1])
            assert posterior.log_evidence == pytest.approx(expected.log_evidence)
            assert_allclose(posterior["x"].mean, expected["x"].mean[-1], 1e-6)
            assert_allclose(posterior["x"].cov, expected["x"].cov[-1], 1e-6)


def local_level(level_variance=1469.1, noise=15099.0, decay=1.0):
    model = fg.DynamicGraph()
    level, flow = model.real("level"), model.real("flow")
    model.add_step(fg.Normal(level, decay * model.previous(level), variance=level_variance))
    model.add(fg.Normal(flow, level, variance=noise))
    return model


def test_the_published_likelihood_of_the_nile(data):
    flow = pd.read_csv(io.BytesIO(shared.content("series/nile.csv"))).iloc[:, -1]
    tracker = fg.Filter(local_level())
    tracker.update(pd.DataFrame({"flow": flow}))
    assert tracker.log_evidence == pytest.approx(-632.5456, abs=1e-4)


def test_a_state_that_decays_without_noise_stays_in_range():
    flow = np.random.default_rng(0).normal(size=3000)
    tracker = fg.Filter(local_level(0, 1, decay=0.5))
    level = tracker.update(pd.DataFrame({"flow": flow}))["level"]
    design = 0.5 ** np.arange(1000)
    start, weight = design @ flow[:1000] / (design @ design), design @ design
    misfit = flow @ flow - start**2 * weight
    assert tracker.log_evidence == pytest.approx(-(2999 * np.log(2 * np.pi) + misfit + np.log(weight)) / 2)
    assert_allclose([level.mean[100], level.variance[-1]], [start * design[100], 0])


def test_precise_sensors_keep_covariances_positive_and_memory_flat():
    model = fg.DynamicGraph()
    x, y = model.real("x", 2), model.real("y")
    model.add_first(fg.Normal(x, 0, sigma=1e6))
    model.add_step(fg.Normal(x, np.array([[1, 1], [0, 1]]) @ model.previous(x), sigma=[0, 1e-4]))
    model.add(fg.Normal(y, x[0], sigma=1e-7))
    tracker, sizes = fg.Filter(model, targets=x), []
    for first in range(0, 200_000, 50_000):
        state = tracker.update(pl.DataFrame({"y": 0.5 * np.arange(first, first + 50_000)}))[x]
        assert (np.linalg.det(state.cov) > 0).all()
        sizes.append(len(pickle.dumps(tracker)))
    assert_allclose(state.mean[-1], [99_999.5, 0.5])
    assert max(sizes) - min(sizes) < 10


def test_independent_chains_have_beliefs_of_their_own_and_coupled_ones_are_refused_at_once():
    model = fg.DynamicGraph()
    rain, seen = model.discrete("rain", 2, 100), model.discrete("seen", 2, 100)
    model.add_first(fg.Categorical(rain, [0.5, 0.5]))
    model.add_step(fg.Categorical(rain, [[0.7, 0.3], [0.3, 0.7]], given=model.previous(rain)))
    model.add(fg.Categorical(seen, [[0.8, 0.2], [0.1, 0.9]], given=rain))
    *_, posterior = fg.Filter(model).stream([{seen: 1}] * 2)
    assert_allclose(posterior[rain][1], 0.883, atol=5e-4)
    model.add(fg.Potts([rain[:-1], rain[1:]], 1))
    with pytest.raises(fg.TooLarge, match=r"joint belief over 'rain\[0\]'.*Unroll"):
        fg.Filter(model)
    with pytest.raises(fg.TooLarge):
        fg.Filter(models.umbrella(), max_memory=100)


def test_a_failed_update_changes_nothing():
    tracker = fg.Filter(models.umbrella(stay=1))
    tracker.update({"rain": "yes"})
    before = tracker.steps, tracker.log_evidence, tracker.predict()["rain"].probs.tolist()

    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(fg.ImpossibleEvidence, match="Slice 1 is impossible: rain=no has") as caught:
        tracker.update({"umbrella": "no", "rain": "no"})
    assert caught.value.observations == {"rain": "no"}
    with pytest.raises(fg.ImpossibleEvidence, match="Row 700, slice 701") as caught:
        tracker.update(pd.DataFrame({"rain": ["yes"] * 700 + ["no", None]}))
    assert caught.value.rows == (700,)
    with pytest.raises(fg.ModelError, match="Did you mean 'umbrella'"):
        tracker.update({"umbrela": "no"})
    with pytest.raises(KeyboardInterrupt):
        tracker.update(pd.DataFrame({"umbrella": ["no"] * 3}), progress=interrupt)
    assert len(tracker.update(pd.DataFrame({"umbrella": []}))["rain"].probs) == 0
    assert (tracker.steps, tracker.log_evidence, tracker.predict()["rain"].probs.tolist()) == before


def test_what_cannot_be_filtered_is_refused_with_advice():
    model, _ = models.switching(np.random.default_rng(0))
    tracker = fg.Filter(model)
    tracker.update({"y": 1.0})
    tracker.update({"y": 1.0})
    with pytest.raises(fg.ModelError, match=r"Slice 2: 'x' is a mixture.*unroll"):
        tracker.update({"y": 1.0})
    with pytest.raises(fg.ModelError, match="iterable of dicts"):
        tracker.stream({"y": 1.0})
    with pytest.raises(fg.ModelError, match="steps must be"):
        tracker.predict(0)
    with pytest.raises(fg.ModelError, match="takes a DynamicGraph"):
        fg.Filter(model.unroll(2))
    with pytest.raises(fg.Underdetermined, match=r"Slice 0.*'push'"):
        fg.Filter(models.vectors(np.random.default_rng(0))[0]).update()
    with pytest.raises(fg.ImpossibleEvidence):
        tracker.update({"y": 1.0, model["y"]: 2.0})
    model.add(fg.Prior(model.variable("pose", fg.SE2), [0, 0, 0], sigma=1))
    with pytest.raises(fg.ModelError, match=r"nonlinear.*Smoother\(lag=\)"):
        fg.Filter(model)


@pytest.mark.parametrize("make", [models.coupled, models.bank])
def test_copies_pickles_and_threads_go_on_alike(make):
    model, draw = make(np.random.default_rng(0))
    tracker, frame = fg.Filter(model), as_frame(model, [draw() for _ in range(300)])
    posterior = tracker.update(draw())
    assert repr(pickle.loads(pickle.dumps(posterior))) == repr(posterior)
    model.add(fg.Table(model.variables[0], np.arange(model.variables[0].cardinality)))
    twins = [
        pickle.loads(pickle.dumps(tracker)),
        copy.deepcopy(tracker),
        tracker.copy(),
        tracker.copy(),
        tracker,
    ]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda twin: twin.update(frame).log_evidence.tolist(), twins))
    assert all(result == results[0] for result in results)
