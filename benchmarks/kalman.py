"""State-space models beside statsmodels and simdkalman, and the same chains as planned graphs."""

import numpy as np

import factorgraphs as fg
from benchmarks.timing import alternate, duration, header, ratio_row
from factorgraphs.apps import kalman

REPEATS = 4
LONG = [
    (4, 2, 100_000, ""),
    (4, 2, 100_000, "gaps"),
    (4, 2, 100_000, "time-varying"),
    (1, 1, 100_000, ""),
    (1, 1, 100_000, "gaps"),
    (12, 4, 10_000, ""),
    (12, 4, 10_000, "gaps"),
    (50, 10, 2_000, ""),
    (50, 10, 2_000, "gaps"),
    (4, 2, 100, ""),
]


def random_model(rng, n, m, steps=None):
    moves, process, noise = rng.normal(size=(n, n)), rng.normal(size=(n, 2 * n)), rng.normal(size=(m, 2 * m))
    moves *= 0.95 / abs(np.linalg.eigvals(moves)).max()
    return kalman.StateSpace(
        transition=moves if steps is None else moves * rng.uniform(0.9, 1, (steps, n, n)),
        observation=rng.normal(size=(m, n) if steps is None else (steps, m, n)),
        process_cov=process @ process.T / n,
        observation_cov=noise @ noise.T / m,
        initial_cov=1,
    )


def cases(rng, shape, kind, count=REPEATS):
    """Fresh readings. With gaps, a tenth of the steps are missing."""
    for _ in range(count):
        y = rng.normal(size=shape)
        y[rng.random(shape[:-1]) < 0.1 * (kind == "gaps")] = np.nan
        yield y


def title(n, m, steps, kind, series=1):
    many = f"{series:,} series of " * (series > 1)
    return f"{many}{steps:,} steps, {n} state{'s' * (n > 1)}, {m} sensor{'s' * (m > 1)}{kind and ', '}{kind}"


def agree(ours, theirs):
    for own, other in zip(ours, theirs, strict=True):
        assert own.shape == other.shape
        assert abs(own - other).max() < 1e-6


def smoothed(model):
    def smooth(y):
        found = model.smooth(y)
        return found.mean, found.cov

    return smooth


def statsmodels_smoother(model, univariate):
    """Asked for nothing but the smoothed moments."""
    from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

    matrices = {
        "transition": model.transition,
        "design": model.observation,
        "state_cov": model.process_cov,
        "obs_cov": model.observation_cov,
        "selection": np.eye(len(model.process_cov)),
    }
    matrices = {
        name: np.asfortranarray(np.moveaxis(a, 0, -1) if a.ndim > 2 else a.copy())
        for name, a in matrices.items()
    }

    def smooth(y):
        peer = KalmanSmoother(*model.observation.shape[-2:])
        peer.bind(y)
        for name, matrix in matrices.items():
            peer[name] = matrix
        peer.initialize_known(model.initial_mean, model.initial_cov)
        peer.filter_univariate = univariate
        peer.set_smoother_output(0, smoother_state=True, smoother_state_cov=True)
        peer._filter()  # The public call would also copy every array that the filter made.
        found = peer._smooth()
        return np.asarray(found.smoothed_state).T, np.asarray(found.smoothed_state_cov).T

    return smooth


def simdkalman_filter(model):
    from simdkalman import KalmanFilter

    return KalmanFilter(model.transition, model.process_cov, model.observation, model.observation_cov)


def simdkalman_smoother(model):
    def smooth(y):
        prior = {"initial_value": model.initial_mean, "initial_covariance": model.initial_cov}
        found = simdkalman_filter(model).smooth(y, observations=False, **prior).states
        return found.mean, found.cov

    return smooth


def long_series(rng, seconds):
    yield header("Smoothing", "factorgraphs", "statsmodels", "Ratio")
    for n, m, steps, kind in LONG:
        model = random_model(rng, n, m, steps if kind == "time-varying" else None)
        peers = [statsmodels_smoother(model, univariate) for univariate in (False, True)]
        data = cases(rng, (steps, m), kind, REPEATS if steps > 100 else 100)
        yield ratio_row(title(n, m, steps, kind), *alternate(smoothed(model), peers, data, agree, seconds))


def many_series(rng, seconds):
    yield header("Many series", "factorgraphs", "simdkalman", "Ratio")
    for n, m, kind in [(4, 2, ""), (4, 2, "gaps"), (2, 1, ""), (2, 1, "gaps")]:
        model, data = random_model(rng, n, m), cases(rng, (10_000, 100, m), kind, 3)
        times = alternate(smoothed(model), [simdkalman_smoother(model)], data, agree, seconds)
        yield ratio_row(title(n, m, 100, kind, 10_000), *times)


def fitting(rng, seconds):
    """Both learn the two noises and the prior. simdkalman takes its lagged covariances a step too late,
    so only the sensors' noise can agree.
    """
    yield header("An iteration of EM", "factorgraphs", "simdkalman", "Ratio")
    model, kept = random_model(rng, 4, 2), ("transition", "observation")

    def ours(y):
        fitted = model.fit(y, max_iterations=1, fixed=kept)
        return [fitted.observation_cov]

    def theirs(y):
        fitted = simdkalman_filter(model).em(y[None], 1, model.initial_mean[None, :, None], model.initial_cov)
        return [fitted.observation_noise[0]]

    for steps in (100, 5_000):
        times = alternate(ours, [theirs], cases(rng, (steps, 2), ""), agree, seconds)
        yield ratio_row(title(4, 2, steps, ""), *times)


def as_graphs(rng, seconds):
    yield header("As a planned graph", "`StateSpace.smooth`", "`infer`", "Share", "`most_probable`", "Share")
    for n, m, steps, kind, series in [
        *((*each, 1) for each in LONG[:4] + LONG[-1:]),
        (4, 2, 100, "", 10_000),
    ]:
        model = random_model(rng, n, m, steps if kind == "time-varying" else None)
        shape = (series, steps, m)[series == 1 :]
        plan, cells = fg.plan(model.to_graph(np.zeros(shape))[0]), []

        def infer(y, plan=plan):
            found = plan.infer({"observation": y})["state"]
            return found.mean, found.cov

        def mode(y, plan=plan):
            return [plan.most_probable({"observation": y})["state"]]

        for query in (infer, mode):
            data = cases(rng, shape, kind, REPEATS + 1 if steps * series > 100 else 100)
            ours, app = alternate(query, [smoothed(model)], data, lambda a, b: agree(a, b[: len(a)]), seconds)
            cells += [duration(ours), f"{ours / app:.2f}"]
        yield f"| {' | '.join([title(n, m, steps, kind, series), duration(app), *cells])} |"


def state_spaces(options):
    """Kalman smoothing"""
    rng = np.random.default_rng(options.seed)
    for table in (long_series, many_series, fitting, as_graphs):
        yield from table(rng, options.seconds)
        yield ""


BENCHMARKS = {"kalman": state_spaces}
