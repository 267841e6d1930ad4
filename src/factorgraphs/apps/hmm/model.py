"""The model, and its verbs."""

from collections.abc import Callable, Iterable
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from factorgraphs.apps.hmm.emissions import (
    Categorical,
    Emission,
    LogLikelihood,
    Unchanging,
    distributions,
    logs_of,
    normalised,
)
from factorgraphs.apps.hmm.guesses import Kind, guesser
from factorgraphs.apps.hmm.results import Beliefs, Path, Prediction, Reached, Sample
from factorgraphs.apps.hmm.sequences import Sequences, read_sequences
from factorgraphs.arrays import Floats
from factorgraphs.engines.chains.discrete import queries
from factorgraphs.engines.chains.discrete.beliefs import walk
from factorgraphs.engines.chains.discrete.layout import Chains, Emissions, Transitions, shared_links
from factorgraphs.engines.discrete.execution import Resources, begin_query
from factorgraphs.errors import ImpossibleEvidence, ModelError, listing
from factorgraphs.model import categorical
from factorgraphs.model.graph import FactorGraph
from factorgraphs.model.numeric import Seed, as_count, as_generator
from factorgraphs.runtime import kernels, limits
from factorgraphs.runtime.threads import Progress, reporter

_TRIAL_ITERATIONS = 15


class HMM(Unchanging):
    """A hidden Markov model with the states 0, 1, ... It never changes: `fit` returns a new one.

    `initial` is the distribution of the first state, and `transition[i, j]` the chance of a move from i to j.
    `emission` is an array with a row of symbol probabilities for each state, a `Categorical`, a `Gaussian`, a
    `LogLikelihood`, or the function for one.

    Observations are one sequence, a list of sequences, or an array with a leading axis of sequences. NaN,
    None and masked entries are missing.
    """

    history: tuple[float, ...] = ()
    """After `fit`: the log-likelihood at the start of each iteration."""
    converged: bool | None = None

    def __init__(
        self, initial: ArrayLike, transition: ArrayLike, emission: ArrayLike | Emission | Callable[..., Any]
    ) -> None:
        self.initial = distributions(initial, "initial", 1)
        self.transition = distributions(transition, "transition", 2)
        if isinstance(emission, type):
            raise ModelError(f"emission takes an instance of {emission.__name__}, not the class.")
        if callable(emission):
            emission = LogLikelihood(emission)
        self._is_plain = not isinstance(emission, Emission)
        self._emission = emission if isinstance(emission, Emission) else Categorical(emission)
        self._size = size = len(self.initial)
        if self.transition.shape != (size, size) or self._emission.size not in (None, size):
            emitted = f" and emission {self._emission.size}" * (self._emission.size is not None)
            raise ModelError(
                f"initial has {size} states, but transition has shape {self.transition.shape}{emitted}."
            )

    @property
    def emission(self) -> Any:
        """In the form that was given: an array, or an emission object."""
        return self._emission.probs if self._is_plain else self._emission  # type: ignore[attr-defined]

    def filter(
        self,
        observations: Any,
        *,
        after: Beliefs | None = None,
        threads: int | None = None,
        progress: Progress = None,
    ) -> Beliefs:
        """Each step's state given the observations up to it. `after` is the result for the earlier ones."""
        return self._beliefs(
            queries.filtered, self._read(observations), after, begin_query(threads, progress)
        )

    def smooth(
        self,
        observations: Any,
        *,
        after: Beliefs | None = None,
        threads: int | None = None,
        progress: Progress = None,
    ) -> Beliefs:
        """Each step's state given the whole sequence, and the earlier observations that gave `after`."""
        return self._beliefs(
            queries.smoothed, self._read(observations), after, begin_query(threads, progress)
        )

    def log_likelihood(
        self, observations: Any, *, threads: int | None = None, progress: Progress = None
    ) -> Any:
        """Of each sequence. It is -inf for an impossible one, where the other verbs raise."""
        data, resources = self._read(observations), begin_query(threads, progress)
        return data.by_sequence(queries.filtered(self._chains(data, resources), resources).log_z)

    def viterbi(self, observations: Any, *, threads: int | None = None, progress: Progress = None) -> Path:
        """The most probable path of states. Among ties, one whole optimum."""
        data, resources = self._read(observations), begin_query(threads, progress)
        states, scores = queries.best_paths(self._chains(data, resources, for_sums=False), resources)
        self._check(data, scores)
        return Path(data.by_step(states.astype(np.int64)), data.by_sequence(scores))

    def predict(
        self, observations: Any, steps: int = 1, *, threads: int | None = None, progress: Progress = None
    ) -> Prediction:
        """The next `steps` states and observations. It also takes the result of `filter` or `smooth`."""
        steps, resources = as_count(steps, "steps", 0), begin_query(threads, progress)
        past = observations
        if not isinstance(past, Beliefs):
            past = self.filter(observations, threads=threads, progress=progress)
        count = len(past.reached.steps)
        self._require_room(count * steps, 2)
        start, nothing = np.arange(count + 1) * steps, Emissions.of(np.zeros((1, self._size)))
        fresh = Chains(start, *self._logs, shared_links(start), nothing, np.zeros(count * steps, np.int32))
        probs = queries.filtered(self._continued(fresh, past), resources).probs
        probs = probs.reshape(*np.shape(past.log_likelihood), steps, self._size)
        return Prediction(probs, self._emission.expected(probs))

    def sample(self, steps: int, rng: Seed = None) -> Sample:
        """Simulate one sequence. `rng` is a seed or a generator."""
        steps, generator = as_count(steps, "steps", 0), as_generator(rng)
        limits.require(
            8.0 * steps * (4 + 3 * np.size(getattr(self._emission, "mean", 0)) / self._size), "The sample"
        )
        cumulative, states = (
            np.vstack([self.transition, self.initial]).cumsum(axis=1),
            np.empty(steps, np.int64),
        )
        work = 5 * steps * self._size
        kernels.call_fixed(walk, work, cumulative / cumulative[:, -1:], generator.random(steps), states)
        return Sample(states, self._emission.draw(states, generator))

    def sample_paths(
        self,
        observations: Any,
        n: int,
        rng: Seed = None,
        *,
        threads: int | None = None,
        progress: Progress = None,
    ) -> Any:
        """`n` paths of states drawn from the posterior, shaped `(n, steps)` for each sequence."""
        data, resources, n = self._read(observations), begin_query(threads, progress), as_count(n, "n", 0)
        self._require_room(len(data.values), 3 + 1.5 * n / self._size)
        drawn, log_z = queries.drawn_paths(self._chains(data, resources), n, as_generator(rng), resources)
        self._check(data, log_z)
        paths = data.by_step(drawn.astype(np.int64))
        return [each.T for each in paths] if data.form == "list" else paths.swapaxes(-1, -2)

    def fit(
        self,
        data: Any,
        *,
        max_iterations: int = 100,
        tolerance: float = 1e-4,
        fixed: str | Iterable[str] = (),
        threads: int | None = None,
        progress: Progress = None,
    ) -> "HMM":
        """Baum-Welch from this model, until an iteration gains less log-likelihood than `tolerance`.

        `fixed` names what to keep: "initial", "transition", "emission", or a Gaussian's "mean", "variance" or
        "cov". Zeros stay zero, and a state that the data never visit keeps its parameters.
        """
        iterations = as_count(max_iterations, "max_iterations", 1)
        kept = set(fixed) if isinstance(fixed, Iterable) and not isinstance(fixed, str) else {fixed}
        if not (isinstance(tolerance, Real) and tolerance >= 0):
            raise ModelError(f"tolerance must be a number from 0 up, not {tolerance!r}.")
        names = ("initial", "transition", "emission", *self._emission.parameters)
        if unknown := kept.difference(names):
            raise ModelError(f"fixed takes {listing(map(repr, names))}, not {listing(map(repr, unknown))}.")
        return self._fit(self._read(data), iterations, tolerance, kept, begin_query(threads, progress))

    @classmethod
    def from_data(
        cls,
        data: Any,
        states: int,
        emission: Kind = "categorical",
        *,
        tries: int = 8,
        rng: Seed = 0,
        threads: int | None = None,
        progress: Progress = None,
    ) -> "HMM":
        """A start for `fit`: the likeliest of some random models, each after a few iterations.

        `emission` is "categorical", "gaussian" for scalars, or "diagonal" or "full" for vectors.
        """
        size, tries, generator = as_count(states, "states", 1), as_count(tries, "tries", 1), as_generator(rng)
        limits.require(100.0 * size * size, f"A model with {size:,} states")
        guess, resources = guesser(data, size, emission, generator), begin_query(threads, None)
        read, found = None, []
        with reporter(progress) as report:
            for trial in range(tries):
                moves = 0.5 * generator.dirichlet(np.ones(size), size) + 0.5 / size
                moves = moves if trial % 2 else 0.2 * moves + 0.8 * np.eye(size)
                model = cls(np.full(size, 1 / size), moves, guess())
                read = read or model._read(data)
                found.append(model._fit(read, _TRIAL_ITERATIONS, 1e-4, {"initial"}, resources))
                report((trial + 1) / tries)
        return max(found, key=lambda model: model.history[-1])

    def to_graph(self, observations: Any) -> tuple[FactorGraph, dict[str, Any]]:
        """The unrolled graph, with the arrays "state" and "observation", and the evidence on it.

        A list of sequences lies end to end. Log-likelihoods become soft evidence on "state".
        """
        data, graph = self._read(observations), FactorGraph()
        shape = data.by_step(data.values).shape[:2] if data.form == "array" else len(data.values)
        state = graph.discrete("state", self._size, shape)
        steps, is_later = state.reshape(-1), shared_links(data.start) >= 0
        graph.add(categorical.Categorical(steps[~is_later], self.initial))
        if len(later := np.flatnonzero(is_later)):
            graph.add(categorical.Categorical(steps[later], self.transition, given=steps[later - 1]))
        return graph, self._emission.observe(graph, state, data.values)

    def __repr__(self) -> str:
        return f"<HMM with {self._size:,} states: {repr(self._emission).strip('<>')}>"

    @cached_property
    def _logs(self) -> tuple[Floats, Transitions]:
        return logs_of(self.initial)[None].copy(), Transitions.of(logs_of(self.transition)[None])

    def _read(self, observations: Any) -> Sequences:
        return read_sequences(observations, self._emission.ndim, self._emission.read)

    def _require_room(self, steps: int, arrays: float) -> None:
        needed = queries.bytes_needed(steps, self._size, arrays)
        if needed > limits.ALWAYS_FITS:
            limits.require(needed, f"Inference on {steps:,} steps with {self._size:,} states")

    def _chains(self, data: Sequences, resources: Resources, for_sums: bool = True) -> Chains:
        self._require_room(len(data.values), 2 if isinstance(self._emission, Categorical) else 4)
        weights = self._emission.weigh(data.values, self._size, for_sums, resources.threads)
        return Chains(data.start, *self._logs, shared_links(data.start), *weights)

    def _continued(self, fresh: Chains, after: Beliefs | None) -> Chains:
        if after is None:
            return fresh
        wanted = (len(fresh.start) - 1, self._size)
        if not isinstance(after, Beliefs) or after.reached.logs.shape != wanted:
            raise ModelError(
                f"To go on, this needs a result of filter or smooth with {wanted[1]:,} states, "
                f"and as many sequences as now ({wanted[0]:,})."
            )
        has_begun = after.reached.steps > 0
        fresh.links[fresh.start[:-1][has_begun & (fresh.start[1:] > fresh.start[:-1])]] = 0
        return fresh._replace(initial=np.where(has_begun[:, None], after.reached.logs, fresh.initial))

    def _beliefs(
        self,
        query: Callable[[Chains, Resources], queries.Marginals],
        data: Sequences,
        after: Beliefs | None,
        resources: Resources,
    ) -> Beliefs:
        probs, log_z, ends, _ = query(self._continued(self._chains(data, resources), after), resources)
        self._check(data, log_z, after)
        steps, earlier = after.reached[:2] if after else (0, 0.0)
        reached = Reached(steps + data.lengths, earlier + log_z, ends)
        return Beliefs(data.by_step(probs), data.by_sequence(reached.log_likelihood), reached)

    def _check(self, data: Sequences, log_z: Floats, after: Beliefs | None = None) -> None:
        if log_z.min(initial=0) > -np.inf:
            return
        rows = np.flatnonzero(log_z == -np.inf).tolist()
        chains = self._continued(self._chains(data, Resources()), after)
        probs = queries.filtered(chains, Resources()).probs[data.start[rows[0]] :]
        step = int(np.isnan(probs[:, 0]).argmax()) + (int(after.reached.steps[rows[0]]) if after else 0)
        others = f" Also impossible: {listing(rows[1:])}." if len(rows) > 1 else ""
        raise ImpossibleEvidence(
            f"{'The sequence' if data.form == 'one' else f'Sequence {rows[0]}'} is impossible: no state that "
            f"can be reached at step {step} emits its observation.{others}",
            {"step": step},
            () if data.form == "one" else rows,
        )

    def _fit(
        self, data: Sequences, iterations: int, tolerance: float, fixed: set[str], resources: Resources
    ) -> "HMM":
        kernels.expect_more_work()
        if "transition" not in fixed and data.lengths.max(initial=0) == 1 < len(data.values):
            raise ModelError(
                f"These are {len(data.values):,} sequences of one step, which show no transition. "
                "Flatten them if they are one sequence, or else pass fixed='transition'."
            )
        model, history, quiet = self, [], Resources(threads=resources.threads)
        firsts, converged = data.start[:-1][data.lengths > 0], False
        with reporter(resources.progress) as report:
            for iteration in range(iterations):
                found = queries.smoothed(
                    model._chains(data, quiet), quiet, with_moves="transition" not in fixed
                )
                model._check(data, found.log_z)
                history.append(float(found.log_z.sum()))
                if converged := bool(iteration and tolerance and history[-1] - history[-2] < tolerance):
                    break
                initial, transition, emission = model.initial, model.transition, model._emission
                model = HMM(
                    initial if "initial" in fixed else normalised(found.probs[firsts].sum(axis=0), initial),
                    transition if found.moves is None else normalised(found.moves, transition),
                    emission if "emission" in fixed else emission.refitted(data.values, found.probs, fixed),
                )
                del found
                report(min((iteration + 1) / iterations, 0.99))
            report(1.0)
        model.history, model.converged, model._is_plain = tuple(history), converged, self._is_plain
        return model
