"""One call on a nonlinear model: read its data, run a filter, and label the result."""

from collections.abc import Callable
from dataclasses import replace
from itertools import filterfalse, islice
from numbers import Integral
from typing import Any, Literal, NamedTuple

import numpy as np

from factorgraphs.apps.kalman.approximations import Approximate, Extended, Particles, Unscented, read_method
from factorgraphs.apps.kalman.parameters import read_parameter, read_series
from factorgraphs.apps.kalman.results import Moments, Reached
from factorgraphs.arrays import Flags, Floats
from factorgraphs.engines.chains.gaussian.layout import Belief
from factorgraphs.engines.chains.gaussian.passes import belief_of, root_of, sweep, system_of
from factorgraphs.engines.chains.nonlinear.functions import Function, Series
from factorgraphs.engines.chains.nonlinear.linearised import linearise
from factorgraphs.engines.chains.nonlinear.swarm import Swarm, Swarmed
from factorgraphs.errors import ImpossibleEvidence, ModelError
from factorgraphs.model.motions import wrap
from factorgraphs.model.numeric import Seed, as_generator
from factorgraphs.model.states import is_missing
from factorgraphs.runtime import kernels
from factorgraphs.runtime.threads import Progress, reporter

Wanted = Literal["filtered", "smoothed", "forecast"]
Report = Callable[[float], object]


class Parts(NamedTuple):
    """A `Nonlinear`, once checked. The number of sensors may have to come from the data."""

    functions: dict[str, Callable[..., Any]]
    steered: list[str]
    """The functions that take a control."""
    is_scalar: bool
    mean: Floats
    root: Floats
    process_roots: Floats
    observation_cov: Floats
    state_angles: Flags
    observation_angles: list[int]


def flag_angles(listed: list[int], size: int, name: str) -> Flags:
    if not all(isinstance(i, Integral) and not isinstance(i, bool) and -size <= i < size for i in listed):
        raise ModelError(f"{name} must list positions from 0 to {size - 1}, not {listed!r}.")
    return np.isin(np.arange(size), np.array(listed, np.int64) % size)


class Query:
    """After earlier steps, the series begins with the last of those, which observes nothing again."""

    def __init__(
        self, parts: Parts, observations: Any, controls: Any, method: Any, after: Approximate | None
    ) -> None:
        kernels.count_query()
        if after is not None and not (
            isinstance(after, Approximate) and after.reached.belief.mean.shape[1:] == parts.mean.shape
        ):
            raise ModelError(f"To go on, this needs a nonlinear model's result for {len(parts.mean)} states.")
        default = (
            after.method if after else "particles" if "log_likelihood" in parts.functions else "unscented"
        )
        self.method = read_method(default if method is None else method)
        self._parts, self._after = parts, after if after and after.reached.steps[0] else None
        self._lead = lead = int(self._after is not None)
        self._offset = offset = int(self._after.reached.steps[0]) - 1 if self._after else 0

        observed, self._is_number = _read_rows(
            observations, "observations", (None, *parts.observation_cov.shape)[-1]
        )
        (steps, m), self._control_is_number = observed.shape, False
        self._controls = self._read_controls(controls, steps)
        self._angles = flag_angles(parts.observation_angles, m, "observation_angles")
        self.observation_cov = read_parameter(parts.observation_cov, "observation_cov", (m, m), 1)
        noise_roots = root_of(self.observation_cov, "observation_cov").reshape(-1, m, m)
        total = offset + lead + steps
        for name, roots, needed in (
            ("process", parts.process_roots, total - 1),
            ("observation", noise_roots, total),
        ):
            if 1 != len(roots) < needed:
                raise ModelError(
                    f"{name}_cov has entries for {len(roots):,} steps, but {needed:,} are needed."
                )
        rows = np.arange(offset, offset + max(lead + steps, 1))
        belief = self._after.reached.belief if self._after else belief_of(parts.mean, parts.root)
        mean, root = belief.mean[0], belief.sources[0, :, 1:]
        self._probes = mean + np.outer([0, 0.7, -1.3], np.cos(np.arange(len(mean))) @ root)
        observed = np.concatenate([np.full((lead, m), np.nan), observed])

        self._has_likelihood = isinstance(self.method, Particles) and "log_likelihood" in parts.functions
        if not (self._has_likelihood or "observation" in parts.functions):
            raise ModelError(
                "The extended and unscented methods need observation=. Particles can do without."
            )
        self.series = Series(
            self._function("transition", np.roll(self._controls, 1, axis=0), parts.state_angles),
            self._function("log_likelihood", np.hstack([observed, self._controls]), np.zeros(1, bool))
            if self._has_likelihood
            else self._function("observation", self._controls, self._angles),
            observed,
            parts.process_roots.take(
                rows[: 1 if len(parts.process_roots) == 1 else None] - 1, axis=0, mode="clip"
            ),
            noise_roots.take(rows[: 1 if len(noise_roots) == 1 else None], axis=0, mode="clip"),
            mean,
            root,
            offset,
        )

    def _read_controls(self, controls: Any, steps: int) -> Floats:
        steered = self._parts.steered
        if controls is None:
            if steered:
                raise ModelError(f"{steered[0]} takes a control, so give controls= with a row for each step.")
            return np.zeros((self._lead + steps, 1))
        if not steered:
            raise ModelError("No function takes the controls. Write transition(x, u), with no default for u.")
        push = self._after.reached.push if self._after else None
        values, self._control_is_number = _read_rows(
            controls, "controls", None if push is None else push.shape[1]
        )
        if np.isnan(values).any() or len(values) != steps:
            raise ModelError(f"controls needs a row for each of {steps:,} steps, with nothing missing.")
        return np.concatenate([np.zeros((self._lead, values.shape[1])) if push is None else push, values])

    def _function(self, name: str, data: Floats, angles: Flags) -> Function:
        """What the user gave without an axis for components reaches the function as a number."""
        function, split = self._parts.functions[name], data.shape[1] - self._controls.shape[1]
        is_steered = name in self._parts.steered

        def call(state: Any, row: Any) -> Any:
            arguments = [state[0] if self._parts.is_scalar else state]
            if split:
                arguments.insert(0, row[0] if self._is_number else row[:split])
            if is_steered:
                arguments.append(row[split] if self._control_is_number else row[split:])
            return function(*arguments)

        return Function(name, call, data, angles, self._probes, self._offset)

    def run(self, wanted: Wanted, rng: Seed, progress: Progress) -> tuple[Approximate, Moments | None]:
        """The states, and for a forecast the observations."""
        with reporter(progress) as report:
            if not isinstance(self.method, Particles):
                return self._by_lines(self.method, wanted, report)
            if wanted == "smoothed":
                raise ModelError("Particles only filter. Smooth with method='unscented' or 'extended'.")
            return self._by_particles(self.method, wanted == "forecast", as_generator(rng), report)

    def _by_lines(
        self, method: Extended | Unscented, wanted: Wanted, report: Report
    ) -> tuple[Approximate, Moments | None]:
        series, lead, readings = self.series, self._lead, None
        for function in series.transition, series.observation:
            if len(series.observed) > 1 and function.is_random():
                raise ModelError(
                    f"{function.name} gives different results for the same arguments. Leave the noise out of "
                    "it, and give its covariance."
                )
        found = linearise(
            series, method.rule(len(series.mean)), wanted != "filtered", wanted == "forecast", report
        )
        if found.conflict >= 0:
            step = found.conflict + self._offset
            raise ImpossibleEvidence(
                f"The series is impossible: at step {step}, an exact sensor differs from what is known.",
                {"step": step},
            )
        means, covs = found.means, found.covs
        if wanted == "smoothed" and len(means) > 1:
            moves, (*reads, observed) = (part[1:] for part in found.lines[:3]), found.lines[3:]
            smoothed = sweep(system_of(*moves, *reads), observed, belief_of(series.mean, series.root), wanted)  # type: ignore[arg-type]
            means, covs = smoothed.mean, smoothed.cov
        if wanted == "forecast":
            slopes, offsets, roots = (part[lead:] for part in found.lines[3:6])
            spread = slopes @ covs[lead:] @ slopes.mT + roots.mT @ roots
            readings = Moments(_wrapped(np.matvec(slopes, means[lead:]) + offsets, self._angles), spread)
        return self._result(means[lead:], covs[lead:], found.log_likelihood, found.last), readings

    def _by_particles(
        self, method: Particles, is_forecast: bool, rng: np.random.Generator, report: Report
    ) -> tuple[Approximate, Moments | None]:
        series, after, (stop, m) = self.series, self._after, self.series.observed.shape
        if after:  # One seed for every call must not repeat the noise.
            rng = np.random.default_rng([int(rng.integers(2**63)), self._offset])
        swarm, readings = Swarm(series, self._has_likelihood, method.count, method.resample_below, rng), None
        if after and after.particles is not None:
            if len(after.particles) != method.count:
                raise ModelError(f"To go on, the filter needs the same {len(after.particles):,} particles.")
            swarm.cloud.particles[:], swarm.cloud.logs[:] = after.particles, after.log_weights
        elif after:
            swarm.run(0, 1, lambda _: None)
        if is_forecast and "observation" in self._parts.functions:
            observation = self._function("observation", self._controls, self._angles)
            parts, readings = (
                [swarm.run(1, 1, report)],
                Moments(np.empty((stop - 1, m)), np.empty((stop - 1, m, m))),
            )
            for step in range(1, stop):
                parts.append(swarm.run(step, step + 1, lambda _: None))
                mean, cov = swarm.moments_of(observation, step)
                root = series.noise_roots[min(step, len(series.noise_roots) - 1)]
                readings.mean[step - 1], readings.cov[step - 1] = (
                    _wrapped(mean, self._angles),
                    cov + root.T @ root,
                )
                report(step / (stop - 1))
            found = Swarmed(*map(np.concatenate, zip(*parts, strict=True)))
        else:
            found = swarm.run(self._lead, stop, report)
        last = belief_of(series.mean, series.root)
        if len(found.means):
            last = belief_of(found.means[-1].copy(), root_of(found.covs[-1], "The particles' covariance"))
        result = self._result(found.means, found.covs, float(found.log_likelihoods.sum()), last)
        particles, logs = _wrapped(swarm.cloud.particles, self._parts.state_angles), swarm.cloud.logs
        return replace(
            result, effective_sample_size=found.effective, particles=particles, log_weights=logs
        ), readings

    def _result(self, means: Floats, covs: Floats, log_likelihood: float, last: Belief) -> Approximate:
        after, (rows, m) = self._after, self.series.observed.shape
        total = log_likelihood + (after.log_likelihood if after else 0.0)
        push = self._controls[-1:].copy() if self._parts.steered and rows else None
        reached = Reached(np.array([self._offset + rows]), np.array([total]), last, push)
        result = Approximate(_wrapped(means, self._parts.state_angles), covs, total, reached, self.method, m)
        return replace(result, earlier_degenerate_steps=after.degenerate_steps) if after else result


def _wrapped(values: Floats, angles: Flags) -> Floats:
    return np.where(angles, wrap(values), values) if angles.any() else values


def _read_rows(given: Any, name: str, width: int | None) -> tuple[Floats, bool]:
    """One series, and whether it came without an axis for components."""
    if isinstance(given, list | tuple):
        shape = (len(given), *max(map(np.shape, islice(filterfalse(is_missing, given), 100)), default=()))
    else:
        shape = np.shape(given)
    if len(shape) in (1, 2):
        data = read_series(given, width or (shape[1] if shape[1:] else 1), name)
        if data.form == "one":
            return data.values, len(shape) == 1 and data.values.shape[1] == 1
    raise ModelError(f"{name} must be one series, with a row for each step, not of shape {shape}.")
