"""Switching linear dynamical systems: the IMM and GPB2 filters, and a smoother by expectation propagation."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np
from numpy.typing import ArrayLike

from factorgraphs.apps.hmm import HMM
from factorgraphs.apps.hmm.emissions import Unchanging, distributions, logs_of
from factorgraphs.apps.hmm.sequences import Sequences
from factorgraphs.apps.kalman import StateSpace
from factorgraphs.apps.kalman.parameters import AXES, places_of, read_series
from factorgraphs.apps.kalman.results import Moments
from factorgraphs.arrays import Floats, Ints
from factorgraphs.engines.chains.switching import Filtered, Mixture, Modes, run_filter, scratch_for
from factorgraphs.engines.hybrid.refusals import out_of_range
from factorgraphs.errors import ImpossibleEvidence, ModelError
from factorgraphs.inference.verbs import infer
from factorgraphs.model.approximations import ExpectationPropagation
from factorgraphs.model.categorical import Categorical
from factorgraphs.model.graph import FactorGraph
from factorgraphs.model.methods import Method
from factorgraphs.model.normal import Normal
from factorgraphs.model.numeric import Seed, as_count, as_generator
from factorgraphs.runtime import kernels, limits
from factorgraphs.runtime.budget import Budget
from factorgraphs.runtime.threads import Progress, crew, reporter, thread_count

__all__ = ["Estimates", "Sample", "Smoothed", "SwitchingModel"]

Filter: TypeAlias = Literal["imm", "gpb2"]

_LONG, _BRIEF = 1000, ExpectationPropagation(max_iterations=50)
"""A long series often has stretches that oscillate for ever, and more iterations would all go to those."""
_SLICE = 5e7
"""Loop steps between two looks at the progress."""


class Reached(NamedTuple):
    """For each series: its steps so far, their log-likelihood, and its last filtered mixture."""

    steps: Ints
    log_likelihood: Floats
    belief: Mixture


@dataclass(frozen=True, eq=False)
class Estimates(Moments):
    """The state and the mode at each step, shaped as in `kalman`. Pass it as `after=` to go on."""

    probs: Any
    """Of the modes. `mean` and `cov` are those of the whole mixture."""
    log_likelihood: Any
    """An estimate, for all the observations so far, those of `after=` included."""
    reached: Reached = field(repr=False)


@dataclass(frozen=True, eq=False)
class Smoothed(Estimates):
    """With the account of the method, for each series."""

    converged: Any
    iterations: Any
    skipped: Any


class Sample(NamedTuple):
    modes: Ints
    states: Floats
    observations: Floats


class SwitchingModel(Unchanging):
    """A Markov chain chooses which of several `kalman.StateSpace` models holds at each step.

    `initial` is the distribution of the first mode, and `transition[i, j]` the chance of a move from i to j.
    The mode of step t governs the move into x[t], or for the first step its prior, and the reading y[t].

    Observations are one series, a list of series, or an array with a leading axis of series. NaN, None and
    masked entries are missing.
    """

    def __init__(self, initial: ArrayLike, transition: ArrayLike, modes: Iterable[StateSpace]) -> None:
        self.initial = distributions(initial, "initial", 1)
        self.transition = distributions(transition, "transition", 2)
        self.modes = _checked(modes)
        if not self.transition.shape == (len(self.initial),) * 2 == (len(self.modes),) * 2:
            raise ModelError(
                f"There are {len(self.modes)} modes, but initial has shape {self.initial.shape} and "
                f"transition {self.transition.shape}."
            )
        self._arrays = Modes(
            logs_of(self.transition),
            *map(
                self._stacked, ("transition", "offset", "process_root", "observation", "bias", "noise_root")
            ),
        )
        self._prior = Mixture(logs_of(self.initial), *map(self._stacked, ("initial_mean", "initial_root")))

    def filter(
        self,
        observations: Any,
        *,
        method: Filter = "imm",
        after: Estimates | None = None,
        threads: int | None = None,
        progress: Progress = None,
    ) -> Estimates:
        """Each step given the observations up to it. `after` is the result for the earlier ones.

        With k modes, "imm" runs k Kalman filters and "gpb2" k * k, which is a little more accurate.
        """
        data = self._read(observations)
        found, reached = self._filter(data, method, after, threads, progress)
        probs, mean, cov = map(data.by_step, found)
        return Estimates(mean, cov, probs, data.by_sequence(reached.log_likelihood), reached)

    def log_likelihood(
        self,
        observations: Any,
        *,
        method: Filter = "imm",
        threads: int | None = None,
        progress: Progress = None,
    ) -> Any:
        """A filter's estimate for each series: -inf for an impossible one, where the other verbs raise."""
        data = self._read(observations)
        return data.by_sequence(self._filter(data, method, None, threads, progress, False)[1].log_likelihood)

    def smooth(
        self,
        observations: Any,
        *,
        method: Method | str | None = None,
        after: Estimates | None = None,
        threads: int | None = None,
        progress: Progress = None,
    ) -> Smoothed:
        """Each step given the whole series, and the earlier observations that gave `after`.

        `method` is any that takes the graph, and by default `ExpectationPropagation()`. That stops after 50
        iterations on a series of over 1,000 steps.
        """
        data = self._read(observations)
        (probs, mean, cov), reached = self._filter(data, "gpb2", after, threads, None)
        began, count = self._start(after, len(data.lengths)), len(data.lengths)
        logs, accounts = began.log_likelihood, np.tile([1, 0, 0], (count, 1))

        def solve(series: int, budget: Budget) -> None:
            rows, earlier = slice(*data.start[series : series + 2]), int(began.steps[series] > 0)
            if rows.start < rows.stop:
                values = np.pad(data.values[rows], [(earlier, 0), (0, 0)], constant_values=np.nan)
                prior = Mixture(*(part[series] for part in began.belief))
                graph = self._graph(Sequences(values, np.array([0, len(values)]), "one"), prior)
                found = infer(
                    graph,
                    {"observation": values},
                    targets=["mode", "state"],
                    method=method or (_BRIEF if len(values) > _LONG else ExpectationPropagation()),
                    threads=budget.threads,
                    progress=lambda done: budget.tick((series + done) / count),
                )
                probs[rows], state = found["mode"].probs[earlier:], found["state"]
                mean[rows], cov[rows] = state.mean[earlier:], state.cov[earlier:]
                logs[series] += np.nan if found.log_evidence is None else found.log_evidence
                accounts[series] = found.converged, found.iterations or 0, found.skipped or 0

        _each_series(solve, count, threads, progress)
        measures = accounts[:, 0] > 0, accounts[:, 1], accounts[:, 2]
        account = [each.item() if data.form == "one" else each for each in measures]
        probs, mean, cov = map(data.by_step, (probs, mean, cov))
        return Smoothed(
            mean, cov, probs, data.by_sequence(logs), reached._replace(log_likelihood=logs), *account
        )

    def sample(self, steps: int, rng: Seed = None) -> Sample:
        """Simulate one series. `rng` is a seed or a generator."""
        steps, generator, (k, m, n) = (
            as_count(steps, "steps", 0),
            as_generator(rng),
            self._arrays.observation.shape,
        )
        limits.require(64.0 * steps * (n + m) ** 2, f"A sample of {steps:,} steps")
        modes = HMM(self.initial, self.transition, np.ones((k, 1))).sample(steps, generator).states
        path = np.append(modes, [0, 0])  # One more step than needed, since a move belongs to the next.
        states, observations = StateSpace(
            transition=self._arrays.transition[path[1:]],
            process_offset=self._arrays.drift[path[1:]],
            process_cov=self._stacked("process_cov")[path[1:]],
            observation=self._arrays.observation[path],
            observation_offset=self._arrays.bias[path],
            observation_cov=self._stacked("observation_cov")[path],
            initial_mean=self._prior.means[path[0]],
            initial_cov=self._stacked("initial_cov")[path[0]],
        ).sample(steps, generator)
        return Sample(modes, states, observations)

    def to_graph(self, observations: Any) -> tuple[FactorGraph, dict[str, Any]]:
        """The unrolled graph, with the arrays "mode", "state" and "observation", and the evidence on it.

        A list of series lies end to end.
        """
        data = self._read(observations)
        values = data.by_step(data.values) if data.form == "array" else data.values
        return self._graph(data, self._prior), {"observation": values}

    def __repr__(self) -> str:
        return "<SwitchingModel with {0:,} modes, {2:,} states and {1:,} sensors>".format(
            *self._arrays.observation.shape
        )

    def _stacked(self, name: str) -> Floats:
        """A parameter of all the modes. `kalman` has its sources of noise in the rows of a root."""
        stack = np.array([getattr(mode, name) for mode in self.modes])
        return stack.swapaxes(1, 2).copy() if name.endswith("_root") else stack

    def _read(self, observations: Any) -> Sequences:
        return read_series(observations, self._arrays.observation.shape[1], "observations")

    def _graph(self, data: Sequences, prior: Mixture) -> FactorGraph:
        graph, arrays, (k, m, n) = FactorGraph(), self._arrays, self._arrays.observation.shape
        shape = data.by_step(data.values).shape[:2] if data.form == "array" else len(data.values)
        mode = graph.discrete("mode", k, shape).reshape(-1)
        x = graph.real("state", dim=n, shape=shape).reshape(-1)
        y = graph.real("observation", dim=m, shape=shape).reshape(-1)
        is_first = places_of(data)[1] == 0
        graph.add(Categorical(mode[is_first], np.exp(prior.logs)))
        cov = (
            self._stacked("initial_cov") if prior is self._prior else prior.roots @ prior.roots.swapaxes(1, 2)
        )
        graph.add(Normal(x[is_first], prior.means, cov=cov, given=mode[is_first]))
        if len(later := np.flatnonzero(~is_first)):
            moved = {j: arrays.transition[j] @ x[later - 1] + arrays.drift[j] for j in range(k)}
            graph.add(Categorical(mode[later], self.transition, given=mode[later - 1]))
            graph.add(Normal(x[later], moved, cov=self._stacked("process_cov"), given=mode[later]))
        read = {j: arrays.observation[j] @ x + arrays.bias[j] for j in range(k)}
        graph.add(Normal(y, read, cov=self._stacked("observation_cov"), given=mode))
        return graph

    def _start(self, after: Estimates | None, count: int) -> Reached:
        """Where each series stands, in arrays that may be written."""
        if after is None:
            belief = Mixture(*(np.repeat(part[None], count, axis=0) for part in self._prior))
            return Reached(np.zeros(count, np.int64), np.zeros(count), belief)
        k, n = self._prior.means.shape
        if not isinstance(after, Estimates) or after.reached.belief.means.shape != (count, k, n):
            raise ModelError(
                f"To go on, this needs the estimates for {count:,} series of {k} modes and {n} states."
            )
        steps, logs, belief = after.reached
        return Reached(steps.copy(), logs.copy(), Mixture(*map(np.copy, belief)))

    def _filter(
        self,
        data: Sequences,
        method: Filter,
        after: Estimates | None,
        threads: int | None,
        progress: Progress,
        must_be_possible: bool = True,
    ) -> tuple[Filtered, Reached]:
        if not isinstance(method, str) or method not in get_args(Filter):
            raise ModelError(f"A filter's method is 'imm' or 'gpb2', not {method!r}.")
        (k, m, n), rows = self._arrays.observation.shape, len(data.values)
        limits.require(8.0 * (rows * (k + n + n * n) + k * k * n * n), f"Filtering {rows:,} steps")
        found = Filtered(np.empty((rows, k)), np.empty((rows, n)), np.empty((rows, n, n)))
        steps, logs, beliefs = reached = self._start(after, len(data.lengths))
        values, cost = np.require(data.values, float, ["C", "W"]), 4 * k * k * (n + m + 2) ** 3
        length = max(int(_SLICE / cost), 1)
        kernels.count_query()

        def run(series: int, budget: Budget) -> None:
            belief, work = Mixture(*(part[series] for part in beliefs)), scratch_for(self._arrays)
            for first in range(data.start[series], data.start[series + 1], length):
                part = slice(first, min(first + length, data.start[series + 1]))
                options = bool(steps[series] == 0), method == "gpb2"
                arguments = values[part], belief, *options, work, Filtered(*(each[part] for each in found))
                done, log = kernels.call_fixed(run_filter, cost * len(values[part]), self._arrays, *arguments)
                steps[series] += done
                logs[series] += log if done == len(values[part]) else -np.inf
                if not all(np.isfinite(each).all() for each in belief[1:]):
                    raise out_of_range()
                if logs[series] == -np.inf:
                    return
                budget.tick(part.stop / rows)

        threads = thread_count(threads)
        _each_series(run, len(steps), threads if rows * cost > _SLICE else 1, progress)
        if must_be_possible and (impossible := np.flatnonzero(logs == -np.inf).tolist()):
            step = int(steps[impossible[0]])
            raise ImpossibleEvidence(
                f"{'The series' if data.form == 'one' else f'Series {impossible[0]}'} is impossible: at step "
                f"{step}, no mode that the filter holds can give the reading.",
                {"step": step},
                () if data.form == "one" else impossible,
            )
        return found, reached


def _each_series(
    work: Callable[[int, Budget], None], count: int, threads: int | None, progress: Progress
) -> None:
    """Threads take the series, or work within the only one."""
    with reporter(progress) as report:
        workers = max(min(thread_count(threads), count), 1)
        budget = Budget(threads=thread_count(threads) if count == 1 else 1, report=report)
        with crew(workers, budget.pulse) as run:
            run(lambda series, worker: work(series, budget.silent() if worker else budget), count)
        report(1.0)


def _checked(modes: Iterable[StateSpace]) -> tuple[StateSpace, ...]:
    found = tuple(modes) if isinstance(modes, Iterable) else ()
    if not found or not all(isinstance(mode, StateSpace) for mode in found):
        raise ModelError("modes takes a list with a kalman.StateSpace for each mode.")
    for number, mode in enumerate(found):
        if mode.control is not None or any(
            np.ndim(getattr(mode, name)) > axes for name, axes in AXES.items()
        ):
            raise ModelError(
                f"Mode {number} has controls, or parameters that vary with the step or the series. "
                "For such a model, build the graph."
            )
        if mode.is_diffuse.any():
            raise ModelError(f"Mode {number} needs a finite initial_cov: a flat prior has no weight.")
        if mode.observation.shape != found[0].observation.shape:
            raise ModelError(
                f"All modes need the same sensors and states, but mode {number} has {mode.observation.shape} "
                f"and mode 0 has {found[0].observation.shape}."
            )
    return found
