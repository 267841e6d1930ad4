"""Options that choose and tune an inference method."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Literal, TypeAlias, get_args

from factorgraphs.errors import ModelError, listing
from factorgraphs.model.approximations import APPROXIMATIONS, ONLY_FOR_REALS, Approximation
from factorgraphs.model.optimisers import Dogleg, GaussNewton, Laplace, LevenbergMarquardt, Optimiser
from factorgraphs.model.variables import Keys, as_keys

Heuristic: TypeAlias = Literal["auto", "weighted-min-fill", "min-fill", "min-weight", "min-degree"]


@dataclass(frozen=True, kw_only=True)
class Order:
    """How to search for an elimination order."""

    heuristic: Heuristic = "auto"
    """"auto" tries the declared order and then each of the others in turn."""
    tries: int | None = None
    """Greedy runs, randomised after the first. By default, as many as the predicted work justifies."""
    seed: int = 0
    first: Keys = ()
    """Variables to eliminate before all others, in whatever order is best."""
    last: Keys = ()
    """Variables to eliminate after all others."""

    def __post_init__(self) -> None:
        if self.heuristic not in get_args(Heuristic):
            choices = listing(map(repr, get_args(Heuristic)))
            raise ModelError(
                f"An order is a list of variables or one of {choices}; it cannot be {self.heuristic!r}."
            )
        if self.tries is not None and not (isinstance(self.tries, Integral) and self.tries > 0):
            raise ModelError(f"tries must be a positive integer, not {self.tries!r}.")
        if not isinstance(self.seed, Integral):
            raise ModelError(f"seed must be an integer, not {self.seed!r}.")
        object.__setattr__(self, "first", tuple(as_keys(self.first)))
        object.__setattr__(self, "last", tuple(as_keys(self.last)))


@dataclass(frozen=True)
class Elimination:
    """An exact method. `order` is an `Order`, a heuristic's name, or the variables in the order wanted.

    Variables that a list leaves out are eliminated after it.
    """

    order: Order | Keys | None = None

    def __post_init__(self) -> None:
        order = self.order
        if isinstance(order, str):
            order = Order(heuristic=order)  # type: ignore[arg-type]
        elif isinstance(order, Iterable):
            order = tuple(as_keys(order))
        elif order is not None and not isinstance(order, Order):
            raise ModelError(f"order must be a list of variables, a heuristic's name or an Order: {order!r}.")
        object.__setattr__(self, "order", order)


@dataclass(frozen=True)
class JunctionTree(Elimination):
    """Two passes over a tree of cliques, the default. On a graph without loops this is sum-product."""

    name = "junction-tree"


@dataclass(frozen=True)
class BucketElimination(Elimination):
    """Eliminate one variable at a time, then pass back through the buckets that hold a target."""

    name = "bucket-elimination"


Method: TypeAlias = JunctionTree | BucketElimination | Approximation | Optimiser | Laplace

_NONLINEAR = (Laplace, LevenbergMarquardt, GaussNewton, Dogleg)
_KINDS: tuple[type[Method], ...] = (
    JunctionTree,
    BucketElimination,
    *APPROXIMATIONS,
    *ONLY_FOR_REALS,
    *_NONLINEAR,
)
METHODS = {kind.name: kind for kind in _KINDS}


def as_method(method: Method | str | None) -> Method:
    if method is None:
        return JunctionTree()
    if isinstance(method, str) and method in METHODS:
        return METHODS[method]()
    if not isinstance(method, Method):
        raise ModelError(
            f"method must be an object such as JunctionTree(), or one of {listing(map(repr, METHODS), 30)}; "
            f"it cannot be {method!r}."
        )
    return method
