"""State-space models by dense algebra in 150 digits, and random ones to try."""

import math
from decimal import Decimal, localcontext

import numpy as np

from factorgraphs.apps import kalman

FLAT = Decimal(10) ** 50
exact = np.frompyfunc(lambda x: FLAT if x == math.inf else Decimal(float(x)), 1, 1)


def at(values, axes, t):
    return exact(values if values.ndim == axes else values[t])


def condition(model, y, controls=None):
    """The mean and covariance of all the states and readings, each step's side by side, and log p(y)."""
    (m, n), steps = model.observation.shape[-2:], len(y)
    with localcontext(prec=150):
        size = n + m
        mean, cov = exact(np.zeros(steps * size)), exact(np.zeros((steps * size,) * 2))

        def extend(new, old, matrix, offset, noise):
            mean[new] = matrix @ mean[old] + offset
            cov[new] = matrix @ cov[old]
            cov[:, new] = cov[new].T
            cov[new, new] = matrix @ cov[old, old] @ matrix.T + noise

        mean[:n], cov[:n, :n] = exact(model.initial_mean), exact(model.initial_cov)
        for t in range(steps):
            x = slice(t * size, t * size + n)
            if t:
                drift = at(model.offset, 1, t - 1)
                if controls is not None:
                    drift = drift + at(model.control, 2, t - 1) @ exact(controls[t - 1])
                before = slice(x.start - size, x.stop - size)
                extend(x, before, at(model.transition, 2, t - 1), drift, at(model.process_cov, 2, t - 1))
            sensors = at(model.observation, 2, t), at(model.bias, 1, t), at(model.observation_cov, 2, t)
            extend(slice(x.stop, x.stop + m), x, *sensors)
        total = 0.0
        for t, i in np.argwhere(~np.isnan(y)):
            k = t * size + n + i
            variance, error, column = cov[k, k], exact(y[t, i]) - mean[k], cov[k].copy()
            if variance > 1e-70:
                is_flat = variance > 1e30
                total -= float(error**2 / variance + (variance / FLAT if is_flat else variance).ln()) / 2
                total -= 0 if is_flat else math.log(2 * math.pi) / 2
                mean, cov = mean + column * (error / variance), cov - np.outer(column, column / variance)
    return mean.astype(float).reshape(steps, size), cov.astype(float).reshape(steps, size, steps, size), total


def assert_moments(found_mean, found_cov, mean, cov, tolerance=1e-9):
    """Each component on its own scale. One with a variance near FLAT must be marked as not determined."""
    variances = cov.diagonal(0, -2, -1)
    is_loose, sigma = variances > 1e30, np.sqrt(abs(variances)) + 1e-14
    assert np.array_equal(np.isnan(found_mean), is_loose)
    assert np.array_equal(found_cov.diagonal(0, -2, -1) == np.inf, is_loose)
    assert (abs(found_mean - mean) <= tolerance * (sigma + 1e-3 + 1e-3 * abs(mean)))[~is_loose].all()
    both = ~is_loose[..., None] & ~is_loose[..., None, :]
    assert (abs(found_cov - cov) <= tolerance * (sigma[..., None] + 1e-9) * (sigma[..., None, :] + 1e-9))[
        both
    ].all()


def assert_smoothed(found, model, y, controls=None, tolerance=1e-9):
    (mean, cov, total), n, steps = condition(model, y, controls), found.mean.shape[1], np.arange(len(y))
    assert_moments(found.mean, found.cov, mean[:, :n], cov[steps, :n, steps, :n], tolerance)
    assert abs(found.log_likelihood - total) <= tolerance * (1 + abs(total))


def random_model(rng, n, m, steps=None, singular=False, diffuse=False, **changes):
    """Its covariances are exact in binary, so that a singular one is exactly so."""
    lead = () if steps is None else (steps,)

    def cov(size, lead):
        root = rng.integers(-4, 5, (*lead, size, rng.integers(size + 1) if singular else size)) / 4
        return root @ root.mT + (0 if singular else np.eye(size) / 8)

    is_flat = diffuse & (rng.random(n) < 0.7)
    given = {
        "transition": rng.integers(-4, 5, (*lead, n, n)) / 4 / 2 ** (n // 3),
        "observation": rng.integers(-2, 3, (*lead, m, n)) / 2,
        "process_cov": cov(n, lead),
        "observation_cov": cov(m, lead),
        "initial_mean": rng.normal(size=n),
        "initial_cov": cov(n, ()) * np.outer(~is_flat, ~is_flat) + np.diag(np.where(is_flat, np.inf, 0)),
        "process_offset": rng.normal(size=(*lead, n)),
        "observation_offset": rng.normal(size=(*lead, m)),
    }
    return kalman.StateSpace(**given | changes)


changed = kalman.StateSpace.replace


def readings(rng, model, steps, gaps=0.25, controls=None):
    proper = changed(model, initial_cov=np.nan_to_num(model.initial_cov, posinf=1))
    y = proper.sample(steps, rng, controls=controls).observations
    return np.where(rng.random(y.shape) < gaps, np.nan, y)
