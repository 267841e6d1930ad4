"""What a kind of emission provides, and two kinds: symbols, and the user's own log-likelihoods."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from factorgraphs.apps.hmm.sequences import with_width
from factorgraphs.arrays import Codes, Floats, Ints, grouped
from factorgraphs.engines.chains.discrete.beliefs import add_rows
from factorgraphs.engines.chains.discrete.layout import Emissions
from factorgraphs.errors import ModelError
from factorgraphs.model import categorical
from factorgraphs.model.evidence import Likelihood, are_all_sound
from factorgraphs.model.factors import LOG_RULE, are_sound_logs
from factorgraphs.model.graph import FactorGraph
from factorgraphs.model.numeric import numbers
from factorgraphs.model.observing import read_codes
from factorgraphs.model.reals import read_values
from factorgraphs.model.states import States
from factorgraphs.model.variables import Variable
from factorgraphs.runtime.kernels import call_fixed

UNSEEN = 1e-100
"""With a smaller expected count, a fit keeps the parameters that it has."""


def distributions(given: ArrayLike, name: str, ndim: int) -> Floats:
    """One row of probabilities, or one for each state. They are checked as a graph would, and read-only."""
    probs = numbers(given, f"The {name} distribution")
    if probs.ndim != ndim or not probs.size:
        wanted = "a row of probabilities for each state" if ndim > 1 else "one probability for each state"
        raise ModelError(f"{name} needs {wanted}, not shape {probs.shape}.")
    graph = FactorGraph()
    state = graph.discrete("state", len(probs)) if ndim > 1 else None
    return categorical.Categorical(graph.discrete(name, probs.shape[-1]), probs, state).values


def normalised(counts: Floats, old: Floats) -> Floats:
    totals = counts.sum(axis=-1, keepdims=True)
    return np.asarray(np.divide(counts, totals, out=old.copy(), where=totals > UNSEEN))


def logs_of(probs: Floats) -> Floats:
    with np.errstate(divide="ignore"):
        return np.log(probs)


class Unchanging:
    """What is worked out from the parameters is kept, so they cannot be set again."""

    def __setattr__(self, name: str, value: object) -> None:
        if name in self.__dict__ and not name.startswith("_"):
            raise AttributeError(f"{name} cannot be changed. Make a new {type(self).__name__}.")
        super().__setattr__(name, value)


class Emission(Unchanging, ABC):
    """The distribution of an observation in each state. `values` are what `read` gave."""

    size: int | None = None
    """The number of states, if it is known."""
    ndim = 0
    """The axes of one observation."""
    parameters: tuple[str, ...] = ()
    """What a fit can keep fixed, besides the whole emission."""

    @abstractmethod
    def read(self, observations: NDArray[Any]) -> NDArray[Any]: ...

    @abstractmethod
    def logs(self, values: NDArray[Any], size: int, threads: int | None) -> Floats:
        """The log-likelihood of each step in each state, and zero where it is missing."""

    def weigh(
        self, values: NDArray[Any], size: int, for_sums: bool, threads: int | None
    ) -> tuple[Emissions, Codes]:
        return Emissions.of(self.logs(values, size, threads), for_sums), np.arange(
            len(values), dtype=np.int32
        )

    def observe(self, graph: FactorGraph, state: Variable, values: NDArray[Any]) -> dict[str, Any]:
        """Add the observations to a graph, and return the evidence."""
        logs = self.logs(values, state.cardinality, None)
        return {"state": Likelihood(log=logs.reshape(*state.shape, state.cardinality))}

    def refitted(self, values: NDArray[Any], probs: Floats, fixed: Collection[str]) -> Self:
        """The maximisation step, with each step's distribution over the states."""
        return self

    def expected(self, probs: Floats) -> Any:
        """The distribution of an observation, for each distribution over the states."""
        return None

    def draw(self, states: Ints, rng: np.random.Generator) -> NDArray[Any]:
        raise ModelError(
            "Log-likelihoods do not say how to draw an observation, so this model cannot sample."
        )


class Categorical(Emission):
    """A row of `probs` for each state, and a column for each of the `symbols` (default: 0, 1, ...)."""

    def __init__(self, probs: ArrayLike, symbols: Iterable[Hashable] | None = None) -> None:
        self.probs = distributions(probs, "emission", 2)
        self.size, count = self.probs.shape
        labels = list(symbols) if isinstance(symbols, str) else symbols
        self._states = States(count if labels is None else labels, "observation")
        self.symbols = None if labels is None else tuple(self._states.labels)
        if self._states.count != count:
            raise ModelError(f"The emission has {count} columns, and there are {self._states.count} symbols.")

    @cached_property
    def _table(self) -> Emissions:
        """A row for each symbol. The last, which a missing one picks, weighs all states alike."""
        return Emissions.of(np.vstack([logs_of(self.probs.T), np.zeros(len(self.probs))]))

    def read(self, observations: NDArray[Any]) -> Codes:
        return read_codes(self._states, observations, "observation")

    def logs(self, values: Codes, size: int, threads: int | None) -> Floats:
        return self._table.logs[values]

    def weigh(self, values: Codes, size: int, for_sums: bool, threads: int | None) -> tuple[Emissions, Codes]:
        return self._table, values

    def observe(self, graph: FactorGraph, state: Variable, values: Codes) -> dict[str, Any]:
        observation = graph.discrete("observation", self.symbols or self._states.count, state.shape)
        graph.add(categorical.Categorical(observation, self.probs, given=state))
        labels = self._states.array[values]
        labels = np.ma.array(labels, mask=values < 0) if values.min(initial=0) < 0 else labels
        return {"observation": labels.reshape(state.shape)}

    def refitted(self, values: Codes, probs: Floats, fixed: Collection[str]) -> Self:
        counts = np.zeros((self._states.count + 1, probs.shape[1]))
        call_fixed(add_rows, 3 * probs.size, probs, values, counts)
        return type(self)(normalised(counts[:-1].T, self.probs), self.symbols)

    def expected(self, probs: Floats) -> Floats:
        return probs @ self.probs

    def draw(self, states: Ints, rng: np.random.Generator) -> NDArray[Any]:
        codes, steps = (
            np.empty(len(states), np.int64),
            grouped(states, np.arange(len(states)), len(self.probs)),
        )
        for state, row in enumerate(self.probs):
            codes[steps.row(state)] = rng.choice(len(row), len(steps.row(state)), p=row)
        return self._states.array[codes]

    def __repr__(self) -> str:
        return f"<Categorical emission of {self._states.count:,} symbols>"


class LogLikelihood(Emission):
    """Any emission. `function` takes an array of observations, each with `ndim` axes (0 or 1), and returns
    their log-likelihoods, shaped `(observations, states)`. It never sees one that is wholly missing.

    Without a function, each observation is itself a row of log-likelihoods.
    """

    def __init__(self, function: Callable[[Floats], ArrayLike] | None = None, *, ndim: int = 0) -> None:
        if not (function is None or callable(function)) or ndim not in (0, 1):
            raise ModelError(
                "LogLikelihood takes a function, and an ndim of 0 or 1. For log-likelihoods that are "
                "already worked out, give it nothing, and pass those as the observations."
            )
        self.function, self.ndim = function, 1 if function is None else ndim

    def read(self, observations: NDArray[Any]) -> Floats:
        if self.function:
            return read_values(observations, "observation")
        if observations.dtype == np.float64 and type(observations) is np.ndarray:
            return observations
        plain = numbers(np.ma.getdata(observations), "A sequence of log-likelihoods")
        return np.where(np.ma.getmaskarray(observations), np.nan, plain)

    def logs(self, values: Floats, size: int, threads: int | None) -> Floats:
        if not self.function:
            values = with_width(values, size, "log-likelihoods")
            if are_all_sound(values):
                return values
        seen = ~np.isnan(values).all(axis=1) if self.ndim else ~np.isnan(values)
        logs, shown = np.zeros((len(values), size)), values[seen]
        if self.function and len(shown):
            wanted, shown = (
                (len(shown), size),
                numbers(self.function(shown), "The emission function's result"),
            )
            if shown.shape != wanted:
                raise ModelError(f"The emission function must return shape {wanted}, not {shown.shape}.")
        if len(shown):
            logs[seen] = shown
        if not (is_sound := are_sound_logs(logs)).all():
            step, state = np.argwhere(~is_sound)[0]
            raise ModelError(
                f"Observation {step} has log-likelihood {logs[step, state]} in state {state}. {LOG_RULE}."
            )
        return logs

    def __repr__(self) -> str:
        return f"LogLikelihood({getattr(self.function, '__name__', '')})"
