"""Run the particle filter over a series, a stretch of steps at a time."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Floats
from factorgraphs.engines.chains.discrete.normals import inverse
from factorgraphs.engines.chains.nonlinear import particles as kernel
from factorgraphs.engines.chains.nonlinear.functions import Function, Series
from factorgraphs.engines.chains.nonlinear.particles import Cloud, Rules, Stretch
from factorgraphs.errors import Inconclusive, ModelError
from factorgraphs.runtime import limits
from factorgraphs.runtime.kernels import call_fixed

_DRAWS_AT_ONCE = 1 << 16


class Swarmed(NamedTuple):
    log_likelihoods: Floats
    means: Floats
    covs: Floats
    effective: Floats


class Swarm:
    """With `has_likelihood`, the series' observation is a log-likelihood, in place of a normal's mean."""

    def __init__(
        self,
        series: Series,
        has_likelihood: bool,
        count: int,
        resample_below: float,
        rng: np.random.Generator,
    ) -> None:
        self._series, self._has_likelihood, self._rng = series, has_likelihood, rng
        (steps, width), size = series.observed.shape, len(series.mean)
        needed = count * (5 * size + 2 * width + 8) + steps * (size + 1) ** 2
        limits.require(8.0 * needed, f"{count:,} particles over {steps:,} steps")
        if not (has_likelihood or series.noise_roots.diagonal(axis1=1, axis2=2).all()):
            raise ModelError(
                "No particle meets a reading without noise, so a particle filter needs a positive definite "
                "observation_cov. The extended and unscented filters take a singular one."
            )
        self._tapes = series.transition.taped(count), series.observation.taped(count)
        self._tapes[0].values[:] = series.mean
        logs = np.full(count, -math.log(count))
        self.cloud = Cloud(np.zeros((count, size)), logs, np.exp(logs), np.empty((max(size, width), count)))
        noiseless = np.flatnonzero(series.root.any(axis=0) & ~series.process_roots.any(axis=(0, 1)))
        self._rules = Rules(noiseless, float(resample_below))
        self._roots = series.process_roots[:, series.process_roots.any(axis=(0, 2))]

    def run(self, first: int, stop: int, report: Callable[[float], object]) -> Swarmed:
        """Go through these steps. The cloud must be that of the one before."""
        series, (count, size), steps = self._series, self.cloud.particles.shape, stop - first
        out = Swarmed(
            np.empty(steps), np.empty((steps, size)), np.empty((steps, size, size)), np.empty(steps)
        )
        functions, width = (series.transition, series.observation), series.observed.shape[1]
        step, work = first, 100 * count * size * len(series.observed)
        while step < stop:
            end = min(step + _DRAWS_AT_ONCE // (count * size + width**2) + 1, stop) if step else 1
            stretch = self._stretch(step, end, Swarmed(*(part[step - first : end - first] for part in out)))
            at_once = 2 * (end - step) if all(function.formula for function in functions) else 1
            for half in range(2 * step, 2 * end, at_once):
                row, is_reading = divmod(half, 2)
                is_due = not math.isnan(stretch.log_likelihoods[row - step]) if is_reading else row
                if is_due and not functions[is_reading].formula:
                    self._tapes[is_reading].values[:] = functions[is_reading].at(row, self.cloud.particles)
                arguments = self._tapes, self.cloud, self._rules, stretch, half, half + at_once
                status, row = call_fixed(kernel.sweep_particles, work, *arguments)
                if status == kernel.EXTINCT:
                    raise Inconclusive(
                        f"At step {row + series.offset}, the observation is impossible for every one of the "
                        f"{count:,} particles. Use more particles, or more noise."
                    )
                if status:
                    raise functions[status == kernel.BAD_READING].not_finite(row, "at some particle")
            step = end
            report((step - first) / steps)
        return out

    def moments_of(self, function: Function, step: int) -> tuple[Floats, Floats]:
        """Of its values on the cloud as it is."""
        values, size = function.at(step, self.cloud.particles), len(function.angles)
        if not np.isfinite(values).all():
            raise function.not_finite(step, "at some particle")
        mean, cov, spare = np.empty(size), np.empty((size, size)), np.empty(values.shape[::-1])
        call_fixed(
            kernel.moments,
            10 * size * values.size,
            values,
            self.cloud.weights,
            function.angles,
            spare,
            mean,
            cov,
        )
        return mean, cov

    def _stretch(self, first: int, stop: int, out: Swarmed) -> Stretch:
        series, steps = self._series, np.arange(first, stop)
        roots = self._roots.take(steps, axis=0, mode="clip") if first else series.root[None].copy()
        seen, whiteners = ~np.isnan(series.observed[first:stop]), np.empty((0, 0, 0))
        out.log_likelihoods[:] = 0
        if not self._has_likelihood:
            is_alike = len(series.noise_roots) == 1 and seen.all()
            noise = series.noise_roots.take(steps[: 1 if is_alike else None], axis=0, mode="clip")
            both = (seen[:, None] & seen[..., None])[: len(noise)]
            whiteners = inverse(np.linalg.cholesky(np.where(both, noise.mT @ noise, np.eye(seen.shape[1]))))
            peaks = np.log(whiteners.diagonal(axis1=1, axis2=2)) - math.log(2 * math.pi) / 2
            out.log_likelihoods[:] = (peaks * seen).sum(axis=1)
        out.log_likelihoods[~seen.any(axis=1)] = np.nan
        normals = self._rng.standard_normal((len(steps), roots.shape[1] * len(self.cloud.logs) + 1))
        return Stretch(first, roots, normals, series.observed[first:stop], whiteners, *out)
