"""What a state-space model returns.

For one series, arrays lead with its steps. For many, they gain a leading axis if the series came as one
array, and are lists if those came as a list.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from factorgraphs.arrays import Floats, Ints
from factorgraphs.engines.chains.gaussian.layout import Belief


class Reached(NamedTuple):
    """For each series: its steps so far, their log-likelihood, and its last filtered state."""

    steps: Ints
    log_likelihood: Floats
    belief: Belief
    push: Floats | None = None
    """What the last row of controls adds to the next state."""


@dataclass(frozen=True, eq=False, repr=False)
class Moments:
    """A normal vector for each step. A component that is not determined has mean NaN and variance inf."""

    mean: Any
    cov: Any

    @property
    def variance(self) -> Any:
        return self._diagonals(np.array)

    @property
    def sigma(self) -> Any:
        return self._diagonals(np.sqrt)

    def _diagonals(self, function: Any) -> Any:
        if isinstance(self.cov, list):
            return [function(each.diagonal(0, -2, -1)) for each in self.cov]
        return function(self.cov.diagonal(0, -2, -1))

    def __repr__(self) -> str:
        is_list = isinstance(self.mean, list)
        size = f"{len(self.mean):,} series" if is_list else f"means of shape {self.mean.shape}"
        return f"<{type(self).__name__} with {size}>"


@dataclass(frozen=True, eq=False, repr=False)
class Estimates(Moments):
    """The state at each step. Pass it as `after=` to go on with later observations."""

    log_likelihood: Any
    """Of all the observations so far, those of `after=` included."""
    reached: Reached


@dataclass(frozen=True, eq=False, repr=False)
class Forecast(Moments):
    """The coming states, and what the sensors will read."""

    observations: Moments


class Sample(NamedTuple):
    states: Floats
    observations: Floats
