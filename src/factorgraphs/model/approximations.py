"""Options that choose and tune an approximate method."""

import math
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, TypeAlias, get_args

from factorgraphs.errors import ModelError, listing

Schedule: TypeAlias = Literal["flooding", "sequential", "residual"]

_WHOLE = {
    "max_iterations": 1,
    "i_bound": 1,
    "max_entries": 1,
    "samples": 1,
    "chains": 2,
    "particles": 16,
    "burn_in": 0,
    "seed": 0,
}
"""The least value of each option that is a whole number."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """Options of one name mean the same in every method, so they are checked here."""

    name: ClassVar[str]

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            is_optional = field.default is None or field.name == "seed"
            if not (value is None and is_optional) and (rule := _broken_rule(field.name, value)):
                raise ModelError(f"The {field.name} of {type(self).__name__} must be {rule}, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class Approximation(Options):
    """A method for graphs that are too wide to solve exactly, or that have no exact method."""


def _broken_rule(name: str, value: Any) -> str | None:
    number = float(value) if isinstance(value, Real) else math.nan
    if name in _WHOLE:
        holds, rule = (
            isinstance(value, Integral) and number >= _WHOLE[name],
            f"a whole number from {_WHOLE[name]} up",
        )
    elif name == "schedule":
        holds, rule = (
            isinstance(value, str) and value in get_args(Schedule),
            f"one of {listing(map(repr, get_args(Schedule)))}",
        )
    elif name == "damping":
        holds, rule = 0 <= number < 1, "at least 0 and below 1"
    elif name == "tolerance":
        holds, rule = 0 <= number < math.inf, "a number from 0 up"
    elif name == "seconds":
        holds, rule = number > 0, "a positive number"
    else:
        holds, rule = isinstance(value, bool), "True or False"
    return None if holds else rule


@dataclass(frozen=True, kw_only=True)
class Iterative(Approximation):
    tolerance: float = 1e-6
    """Stop once the residual is below this. Zero runs every iteration."""
    max_iterations: int = 1000


@dataclass(frozen=True, kw_only=True)
class Propagation(Iterative):
    schedule: Schedule = "flooding"
    damping: float = 0.5
    """The weight that the old log message keeps."""

    def __post_init__(self) -> None:
        if isinstance(self.schedule, str) and self.schedule == "layered":  # type: ignore[comparison-overlap]
            object.__setattr__(self, "schedule", "sequential")
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class BeliefPropagation(Propagation):
    """Loopy sum-product for marginals, and max-product for modes. Exact where there is no loop."""

    name = "belief-propagation"


@dataclass(frozen=True, kw_only=True)
class TreeReweighted(Propagation):
    """Propagation with an upper bound. For modes it is TRW-S, which has its own schedule and no damping."""

    name = "tree-reweighted"
    schedule: Schedule = "sequential"
    damping: float = 0.2


@dataclass(frozen=True, kw_only=True)
class MeanField(Iterative):
    """The nearest product of marginals, and a lower bound on the log evidence."""

    name = "mean-field"


@dataclass(frozen=True, kw_only=True)
class MiniBucket(Iterative):
    """Bounds from tables of at most `i_bound` variables, and marginals from a pass back through them.

    With no `i_bound`, a table has up to 4,096 entries, and fewer in a graph of over 500 variables.
    """

    name = "mini-bucket"
    i_bound: int | None = None
    weighted: bool = True
    """Whether to tighten the bound by Hölder's inequality and iterate. If not, one table sums and the others
    maximise."""
    max_iterations: int = 20
    strong: bool = False
    """Whether to eliminate all real variables before any discrete one."""


@dataclass(frozen=True, kw_only=True)
class JoinGraph(Iterative):
    """Iterative join-graph propagation, among clusters of at most `i_bound` variables."""

    name = "join-graph"
    i_bound: int | None = None
    damping: float = 0.3
    max_iterations: int = 100
    strong: bool = False
    """Whether to eliminate all real variables before any discrete one."""


@dataclass(frozen=True, kw_only=True)
class ExpectationPropagation(Iterative):
    """Messages that keep only the means and covariances of real variables, matched factor by factor."""

    name = "expectation-propagation"
    damping: float = 0.3
    max_iterations: int = 200


@dataclass(frozen=True, kw_only=True)
class Quadrature(Approximation):
    """For discrete children of real parents. All is exact but the integrals over their links' scores."""

    name = "quadrature"
    tolerance: float = 1e-6
    """For the estimated relative error of each integral."""


@dataclass(frozen=True, kw_only=True)
class ParticleBeliefPropagation(Approximation):
    """Messages on weighted points of each real variable, for posteriors that have several modes."""

    name = "particle-belief-propagation"
    particles: int = 400
    """For each variable, in each round."""
    tolerance: float = 0.03
    """For the standard errors of the means and deviations, as shares of the deviations."""
    max_iterations: int = 30
    """Rounds of fresh particles."""
    seed: int | None = 0


@dataclass(frozen=True, kw_only=True)
class Timed(Approximation):
    seconds: float = 10.0
    """For the whole call, not counting the time to compile kernels."""
    max_entries: int | None = None
    """The most entries of any table that the method makes."""
    seed: int | None = 0


@dataclass(frozen=True, kw_only=True)
class BranchAndBound(Timed):
    """Search for the mode under ever tighter mini-bucket bounds, until it is proved or the time is up."""

    name = "branch-and-bound"


@dataclass(frozen=True, kw_only=True)
class Anytime(Timed):
    """The exact answer if time and memory allow, and otherwise the best approximation, with bounds."""

    name = "anytime"


@dataclass(frozen=True, kw_only=True)
class Sampler(Approximation):
    samples: int = 10_000
    """For marginals. `sample` has its own count."""
    seed: int | None = None
    """None takes a fresh one for each query. In `sample`, `rng=` comes first."""


@dataclass(frozen=True, kw_only=True)
class ForwardSampling(Sampler):
    """Draw a Bayesian network's variables from their conditionals. Draws against the evidence weigh zero."""

    name = "forward-sampling"


@dataclass(frozen=True, kw_only=True)
class LikelihoodWeighting(Sampler):
    """Forward sampling with observed variables held, and each draw weighted by their likelihood."""

    name = "likelihood-weighting"


@dataclass(frozen=True, kw_only=True)
class ImportanceSampling(Sampler):
    """Weighted draws from the mini-bucket proposal, under which no weight passes the upper bound."""

    name = "importance-sampling"
    i_bound: int | None = None


@dataclass(frozen=True, kw_only=True)
class Gibbs(Sampler):
    """Redraw one variable at a time. A sample is one sweep, and the chains share the samples."""

    name = "gibbs"
    chains: int = 8
    burn_in: int = 250
    """The sweeps that each chain discards first."""


APPROXIMATIONS = (
    Anytime,
    BeliefPropagation,
    TreeReweighted,
    MeanField,
    MiniBucket,
    JoinGraph,
    ExpectationPropagation,
    BranchAndBound,
    ForwardSampling,
    LikelihoodWeighting,
    ImportanceSampling,
    Gibbs,
)
ONLY_FOR_REALS = (Quadrature, ParticleBeliefPropagation)
