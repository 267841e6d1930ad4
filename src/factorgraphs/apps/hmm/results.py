"""What a hidden Markov model returns.

For one sequence, arrays lead with its steps. For many, they gain a leading axis if the sequences came as one
array, and are lists if those came as a list.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from factorgraphs.arrays import Floats, Ints


class Reached(NamedTuple):
    """For each sequence: its steps so far, their log-likelihood, and the logs of its last belief."""

    steps: Ints
    log_likelihood: Floats
    logs: Floats


@dataclass(frozen=True, eq=False)
class Beliefs:
    """The distribution of the state at each step. Pass it as `after=` to go on with later observations."""

    probs: Any
    log_likelihood: Any
    """Of all the observations so far, those of `after=` included."""
    reached: Reached = field(repr=False)


class Path(NamedTuple):
    states: Any
    log_score: Any
    """The log of the joint probability, or density, of these states and the observations."""


class Moments(NamedTuple):
    mean: Floats
    variance: Floats
    cov: Floats


class Prediction(NamedTuple):
    probs: Floats
    """Of the states, shaped `(steps, states)` or `(sequences, steps, states)`."""
    observations: Any
    """The probabilities of the symbols, or the `mean`, `variance` and `cov` of Gaussian observations."""


class Sample(NamedTuple):
    states: Ints
    observations: Any
