"""A model in time, described by its first slice and its step."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from factorgraphs.errors import ModelError, listing
from factorgraphs.model.catalog import Catalog
from factorgraphs.model.factors import Factor
from factorgraphs.model.graph import AnyFactor, FactorGraph
from factorgraphs.model.linear import Linear
from factorgraphs.model.manifolds import Manifold
from factorgraphs.model.reals import Reals
from factorgraphs.model.snapshot import Snapshot
from factorgraphs.model.variables import Declaration, Key, Variable
from factorgraphs.model.wiring import Group
from factorgraphs.runtime import limits


class Template(NamedTuple):
    """`catalog` has the variables of one slice. The snapshots have those, and then their previous selves."""

    catalog: Catalog
    first: Snapshot
    step: Snapshot


class DynamicGraph:
    """The variables of one slice of time, and factors for the first slice, for each step, or for every slice.

    `unroll` makes a `FactorGraph` of it, and a `Filter` follows it through a stream.
    """

    def __init__(self) -> None:
        self._slice = FactorGraph()
        self._known = Catalog()
        """Each variable and its previous self, to check factors against."""
        self._first: list[Factor] = []
        self._step: list[Factor] = []
        self._every: list[Factor] = []

    def discrete(
        self, name: str, states: int | Iterable[Hashable], shape: int | Iterable[int] = ()
    ) -> Variable:
        """Declare a variable that each slice has, or an array of them."""
        return self._declared(self._slice.discrete(name, states, shape))

    def real(
        self, name: str, dim: int | None = None, shape: int | Iterable[int] = (), *, initial: Any = None
    ) -> Variable:
        """Declare a real variable that each slice has. With `dim`, it is a vector of that length."""
        return self._declared(self._slice.real(name, dim, shape, initial=initial))

    def variable(
        self,
        name: str,
        manifold: type[Manifold] | Reals,
        shape: int | Iterable[int] = (),
        *,
        initial: Any = None,
    ) -> Variable:
        """Declare a point of a manifold that each slice has. `initial` serves for all the slices."""
        return self._declared(self._slice.variable(name, manifold, shape, initial=initial))

    def _declared(self, variable: Variable) -> Variable:
        self._known.declare(variable.declaration)
        self._known.declare(_earlier(variable.declaration))
        return variable

    def previous(self, key: Key) -> Variable:
        """The same variable one slice earlier, for the factors of the step."""
        if isinstance(key, Linear):
            raise ModelError("previous takes a whole variable. Write previous(x)[0], or 2 * previous(x).")
        if self._is_previous(self._known.resolve(key) if isinstance(key, Variable) else self[key]):
            raise ModelError(
                "A step reaches back one slice only. To reach further, declare a variable that copies "
                "previous(x), and take the previous of that."
            )
        return Variable(_earlier(self[key].declaration), self[key].positions)

    def _is_previous(self, variable: Variable) -> bool:
        return variable not in self._slice

    def add(self, factor: AnyFactor) -> AnyFactor:
        """Add a factor, or a group of them, to every slice."""
        return self._add(factor, self._every, self._first + self._step)

    def add_first(self, factor: AnyFactor) -> AnyFactor:
        """Add a factor to the first slice only."""
        return self._add(factor, self._first, self._every)

    def add_step(self, factor: AnyFactor) -> AnyFactor:
        """Add a factor to every slice but the first. It may hold `previous` variables."""
        return self._add(factor, self._step, self._every)

    def _add(self, factor: AnyFactor, factors: list[Factor], rivals: list[Factor]) -> AnyFactor:
        if not isinstance(factor, Factor) or not factor.scope:
            raise ModelError(f"add takes a factor on some variables, such as a Table, not {factor!r}.")
        factor.validate()
        ids = self._known.scope_ids(factor)
        earlier = list(map(self._is_previous, factor.scope))
        if any(earlier) and factors is not self._step:
            raise ModelError(f"The first slice has no previous one, so {factor.title} needs add_step.")
        if any(earlier) and (earlier[-1] if factor.is_conditional else all(earlier)):
            raise ModelError(
                f"{factor.title} describes the previous slice. A step describes the present one, given that."
            )
        for rival in (rival for rival in rivals if rival.is_conditional and factor.is_conditional):
            if len(both := np.intersect1d(ids[:, -1], self._known.scope_ids(rival)[:, -1])):
                raise ModelError(
                    f"{next(self._known.names(both))!r} would have two distributions in one slice, "
                    f"{rival.title} and {factor.title}, since add puts its factor in every slice. "
                    "Use add_first for the prior and add_step for the transition."
                )
        factors.append(factor)
        return factor

    def template(self) -> Template:
        """The model as it is now. Later edits cannot reach it."""
        catalog = self._slice.snapshot().catalog
        both = catalog.copy()
        for variable in catalog.variables():
            both.declare(_earlier(variable.declaration))
        first, step = (
            Snapshot(both, [Group(factor, both.scope_ids(factor)) for factor in own + self._every])
            for own in (self._first, self._step)
        )
        stepping = [both.scope_ids(factor).ravel() % catalog.count for factor in self._step]
        primed = [both.scope_ids(factor)[:, -1] for factor in self._first if factor.is_conditional]
        if primed and len(idle := np.setdiff1d(np.concatenate(primed), np.concatenate([[-1], *stepping]))):
            raise ModelError(
                f"The first slice gives a distribution to {listing(map(repr, catalog.names(idle)))}, and the "
                "later ones do not. Give a transition by add_step, or use add for every slice."
            )
        return Template(catalog, first, step)

    def unroll(self, steps: int) -> FactorGraph:
        """A graph of so many slices. Each variable keeps its name, and gains time as its leading axis."""
        if not isinstance(steps, Integral) or steps < 1:
            raise ModelError(f"steps must be a whole number from 1 up, not {steps!r}.")
        template = self.template()
        links = len(template.step.wiring.scopes.items) + template.catalog.count
        limits.require(32.0 * steps * links, f"A graph of {steps:,} slices")
        graph = stacked(self.variables, steps)
        for name, guess in template.catalog.guesses.items():
            shape = graph[name].shape + guess.shape[1:]
            graph.set_initial({name: np.broadcast_to(guess.reshape(shape[1:]), shape)})
        now = {variable.declaration.name: variable for variable in graph.variables}
        start, later = ({name: x[times] for name, x in now.items()} for times in (slice(1), slice(1, None)))
        later |= {_earlier(x.declaration).name: x[:-1] for x in now.values()}
        for factors, arrays in ((self._first, start), (self._step * (steps > 1), later), (self._every, now)):
            for factor in factors:
                graph.add(repeat(factor, arrays))
        return graph

    @property
    def variables(self) -> list[Variable]:
        """Those of one slice, in order."""
        return self._slice.variables

    def __getitem__(self, name: Key) -> Variable:
        return self._slice[name]

    def __contains__(self, name: object) -> bool:
        return name in self._slice

    __iter__ = None

    def __repr__(self) -> str:
        first, step, every = (
            sum(math.prod(factor.shape) for factor in factors)
            for factors in (self._first, self._step, self._every)
        )
        return (
            f"<DynamicGraph of {listing(variable.name for variable in self.variables)}; factors: "
            f"{first:,} in the first slice, {step:,} in the step, {every:,} in every slice>"
        )


def _earlier(declaration: Declaration) -> Declaration:
    return replace(declaration, name=f"previous({declaration.name})")


def stacked(variables: Sequence[Variable], count: int) -> FactorGraph:
    """A graph without factors, in which each variable has a new leading axis of this length."""
    graph = FactorGraph()
    for declaration in (variable.declaration for variable in variables):
        graph._declare(declaration.name, declaration.domain, (count, *declaration.shape))
    return graph


def repeat(factor: Factor, arrays: Mapping[str, Variable]) -> Factor:
    """A factor for each place on the leading axis of the arrays, which stand in for those of their names."""
    scope = []
    for variable in factor.scope:
        array = arrays[variable.declaration.name]
        positions = array.positions.reshape(len(array), math.prod(array.shape[1:]))
        scope.append(
            Variable(array.declaration, positions[:, np.broadcast_to(variable.positions, factor.shape)])
        )
    return factor.repeated(scope, len(scope[0]))
