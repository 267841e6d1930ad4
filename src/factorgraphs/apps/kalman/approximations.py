"""The methods for a nonlinear model, and their result."""

import math
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from factorgraphs.apps.kalman.results import Estimates
from factorgraphs.arrays import Floats, Ints
from factorgraphs.engines.chains.nonlinear.regression import Rule
from factorgraphs.errors import ModelError, listing
from factorgraphs.model.numeric import as_count

_FEW_PARTICLES = 10


@dataclass(frozen=True)
class Extended:
    """Replace each function by its tangent at the mean."""

    def rule(self, states: int) -> Rule:
        return Rule()


@dataclass(frozen=True)
class Unscented:
    """The scaled unscented transform. Its points lie alpha * sqrt(states + kappa) deviations out."""

    alpha: float = 1.0
    beta: float = 2.0
    kappa: float = 0.0

    def __post_init__(self) -> None:
        are_finite = all(
            isinstance(x, Real) and math.isfinite(x) for x in (self.alpha, self.beta, self.kappa)
        )
        if not (are_finite and self.alpha > 0):
            raise ModelError(f"{self} needs finite numbers, and a positive alpha.")

    def rule(self, states: int) -> Rule:
        if states + self.kappa <= 0 or self.alpha**2 * self.kappa + states * self.beta < 0:
            raise ModelError(
                f"With {states} states, {self} can give negative variances. Raise kappa or beta."
            )
        return Rule.unscented(states, self.alpha, self.beta, self.kappa)


@dataclass(frozen=True)
class Particles:
    """A bootstrap filter. It resamples when the effective sample size is below this share of `count`."""

    count: int = 1000
    resample_below: float = 0.5

    def __post_init__(self) -> None:
        as_count(self.count, "count", 1)
        if not (isinstance(self.resample_below, Real) and 0 <= self.resample_below <= 1):
            raise ModelError(f"resample_below must be from 0 to 1, not {self.resample_below!r}.")


Method: TypeAlias = Extended | Unscented | Particles
_METHODS: dict[str, Method] = {"extended": Extended(), "unscented": Unscented(), "particles": Particles()}


def read_method(method: Any) -> Method:
    found = _METHODS.get(method) if isinstance(method, str) else method
    if not isinstance(found, Method):
        raise ModelError(
            f"method must be one of {listing(map(repr, _METHODS))}, or an object such as Particles(5000), "
            f"not {method!r}."
        )
    return found


@dataclass(frozen=True, eq=False, repr=False)
class Approximate(Estimates):
    """A nonlinear model's state at each step. Only a particle filter has the last three."""

    method: Method
    sensors: int
    effective_sample_size: Floats | None = None
    """At each step, before resampling. In a component that gets no noise, copies count as one."""
    particles: Floats | None = None
    """Those of the last step, with the logs of their weights."""
    log_weights: Floats | None = None
    earlier_degenerate_steps: Ints = field(default_factory=lambda: np.empty(0, np.int64))

    @property
    def degenerate_steps(self) -> Ints:
        """Where fewer than ten particles counted, the steps of `after=` included."""
        sizes = np.empty(0) if self.effective_sample_size is None else self.effective_sample_size
        own = np.flatnonzero(sizes < _FEW_PARTICLES) + self.reached.steps[0] - len(sizes)
        return np.append(self.earlier_degenerate_steps, own)

    @property
    def converged(self) -> bool:
        """False if the particles degenerated. The later estimates and the likelihood may be far off."""
        return not len(self.degenerate_steps)

    def __repr__(self) -> str:
        text = f"{len(self.mean):,} steps by {self.method}, log-likelihood {self.log_likelihood:.6g}"
        if len(steps := self.degenerate_steps):
            text += (
                f". DEGENERATE: fewer than {_FEW_PARTICLES} particles counted at "
                f"step{'s' * (len(steps) > 1)} {listing(steps, 5)}. Use more particles or more noise"
            )
        return f"<Estimates of {text}>"
