"""Factors as a smoother keeps them, and the batch engine's view of some of them."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from factorgraphs.arrays import Floats, Ints
from factorgraphs.engines.incremental.bayes_tree import NONE, Marginal
from factorgraphs.engines.incremental.nodes import CURVED, LINEAR, RIGID, ROBUST
from factorgraphs.engines.nonlinear.batches import Model, as_residual, kind_of, parameters_of, side_by_side
from factorgraphs.engines.nonlinear.programs import composition
from factorgraphs.engines.nonlinear.reckoning import reckon
from factorgraphs.engines.nonlinear.tape import Inputs, play
from factorgraphs.model.catalog import Catalog
from factorgraphs.model.factors import Factor
from factorgraphs.model.formulas import Formula
from factorgraphs.model.manifolds import Manifold
from factorgraphs.model.measurements import Between, Prior
from factorgraphs.model.reals import Reals
from factorgraphs.model.residuals import Datum, Form, Residual, trace
from factorgraphs.model.snapshot import Snapshot
from factorgraphs.model.variables import Declaration, Variable
from factorgraphs.model.wiring import Group

_AT_ZERO, _ONE_PLACE = np.zeros(1, np.int64), np.zeros((1, 1), np.int64)


class Entry:
    """A group of factors. Once it is in the tree, `handles` has one for each, or zero after it has left."""

    __slots__ = ("factor", "handles", "ids", "kind", "residual", "tape")

    def __init__(self, factor: Factor, ids: Ints) -> None:
        self.factor, self.ids, self.handles, self.tape = factor, ids, NONE, 0
        self.residual = as_residual(factor)[0]
        self.kind = kind_of(self.residual)

    def numbers(self) -> Floats:
        """For each factor its parameters, and then -1 for each exact row and 1 for each other."""
        noise = self.residual.noise
        signs = (
            np.where(noise.is_exact, -1.0, 1.0)
            if self.kind.has_constraints
            else _ones(noise.variances.shape[-1])
        )
        return side_by_side([*parameters_of(self.kind, self.residual), signs], self.residual.shape)

    @property
    def care(self) -> int:
        if self.kind.has_constraints or self.kind.loss:
            return ROBUST if self.kind.loss else RIGID
        is_flat = isinstance(self.factor, Between | Prior) and not self.kind.domains[0].manifold
        return LINEAR if is_flat or self.residual is not self.factor else CURVED

    @property
    def holds(self) -> bool:
        """Whether it fixes whole variables."""
        return isinstance(self.residual, Prior) and bool(self.residual.noise.is_exact.all())

    def remaining(self) -> Group:
        """The part that has not left."""
        if self.handles.all():
            return Group(self.factor, self.ids)
        return Group(
            self.residual[(self.handles > 0).reshape(self.residual.shape)], self.ids[self.handles > 0]
        )


@lru_cache(64)
def _ones(count: int) -> Floats:
    return np.ones(count)


def follow(entry: Entry, row: int, end: int, start: Floats) -> Floats:
    """The point at one end of a relative measurement, from that at the other."""
    reals, motion = entry.kind.domains[0], entry.residual.data[0].flat
    motion = (motion if motion.shape[:-1] == entry.residual.shape else entry.residual.measured).reshape(
        -1, reals.size
    )[row]  # type: ignore[attr-defined]
    if end == 0:
        motion = np.reshape(reals.manifold.of(*motion).inverse().values, -1) if reals.manifold else -motion  # type: ignore[attr-defined]
    out = np.empty(reals.size)
    play(composition(reals), start, Inputs(_ONE_PLACE, np.array([motion]), out), out, _AT_ZERO, range(1))
    return out


def is_relative(entry: Entry) -> bool:
    return isinstance(entry.residual, Between)


def batch_model(catalog: Catalog, groups: list[Group], points: Mapping[int, Floats]) -> tuple[Model, Ints]:
    """Of these factors and only their variables, with the ids of those. A point may have NaN."""
    ids, own = np.unique(np.concatenate([group.ids.ravel() for group in groups])), Catalog()
    for variable_id in ids.tolist():
        variable = catalog.element(variable_id)
        own.declare(Declaration(variable.name, variable.declaration.domain, ()))
        own.guesses[variable.name] = points[variable_id]
    return Model(Snapshot(own, [Group(factor, ids.searchsorted(rows)) for factor, rows in groups])), ids


def by_id(model: Model, ids: Ints, state: Floats) -> dict[int, Floats]:
    return dict(zip(ids.tolist(), np.split(state, model.column_start[1:-1]), strict=True))


def reckoned(catalog: Catalog, groups: list[Group], points: Mapping[int, Floats]) -> dict[int, Floats]:
    model, ids = batch_model(catalog, groups, points)
    is_known = ~np.logical_or.reduceat(np.isnan(model.guess), model.column_start[:-1])
    return by_id(model, ids, reckon(model, model.guess, is_known))


@lru_cache(64)
def _marginal_formula(domains: tuple[Reals, ...]) -> tuple[Formula, tuple[int, ...]]:
    def row(*arguments: Any) -> Any:
        *points, slopes, residual = arguments
        pairs = zip(points[len(domains) :], points, strict=False)
        parts = [
            at.local(x) if isinstance(at, Manifold) else np.array(x - at, object, ndmin=1) for at, x in pairs
        ]
        return slopes @ np.concatenate(parts) + residual

    forms = tuple(map(Form.of, domains))
    return trace(row, (*forms, *forms, Form((sum(reals.freedom for reals in domains),)), Form(())))


def as_factor(marginal: Marginal, scope: list[Variable], points: Iterable[Floats]) -> Residual:
    """A group with a factor for each row."""
    domains = tuple(variable.declaration.reals for variable in scope)
    data = [
        Datum(np.array(at).reshape(reals.axes), Form.of(reals))
        for at, reals in zip(points, domains, strict=True)
    ]
    data += [
        Datum(marginal.jacobian.copy(), Form(marginal.jacobian.shape[1:])),
        Datum(marginal.residuals.copy(), Form(())),
    ]
    return Residual("Marginal", scope, data, _marginal_formula(domains), sigma=1.0 - marginal.is_exact)
