"""The batch engine's view of some of a smoother's factors."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from factorgraphs.arrays import Floats, Ints
from factorgraphs.engines.incremental.bayes_tree import Marginal
from factorgraphs.engines.nonlinear.batches import Model, as_residual
from factorgraphs.engines.nonlinear.descent import Outcome
from factorgraphs.engines.nonlinear.problem import Problem, Structure
from factorgraphs.engines.nonlinear.reckoning import reckon
from factorgraphs.engines.nonlinear.solver import Solver
from factorgraphs.engines.sparse.system import teamwork
from factorgraphs.model.catalog import Catalog
from factorgraphs.model.evidence import NOT_MEASURED
from factorgraphs.model.formulas import Formula
from factorgraphs.model.manifolds import Manifold
from factorgraphs.model.optimisers import LevenbergMarquardt
from factorgraphs.model.reals import Reals
from factorgraphs.model.residuals import Datum, Form, Residual, trace
from factorgraphs.model.snapshot import Snapshot
from factorgraphs.model.variables import Declaration, Variable
from factorgraphs.model.wiring import Group
from factorgraphs.runtime.budget import Budget
from factorgraphs.runtime.recent import Recent
from factorgraphs.runtime.threads import thread_count


def _model(catalog: Catalog, groups: list[Group], points: Mapping[int, Floats]) -> tuple[Model, Ints]:
    """Of these factors and only their variables, with the ids of those. A point may have NaN."""
    ids, own = np.unique(np.concatenate([group.ids.ravel() for group in groups])), Catalog()
    for variable_id in ids.tolist():
        variable = catalog.element(variable_id)
        own.declare(Declaration(variable.name, variable.declaration.domain, ()))
        own.guesses[variable.name] = points[variable_id]
    # As residuals, conditionals may form cycles, as they may in the tree.
    renumbered = [Group(as_residual(factor)[0], ids.searchsorted(rows)) for factor, rows in groups]
    return Model(Snapshot(own, renumbered)), ids


def _by_id(model: Model, ids: Ints, state: Floats) -> dict[int, Floats]:
    return dict(zip(ids.tolist(), np.split(state, model.column_start[1:-1]), strict=True))


def reckoned(catalog: Catalog, groups: list[Group], points: Mapping[int, Floats]) -> dict[int, Floats]:
    model, ids = _model(catalog, groups, points)
    is_known = ~np.logical_or.reduceat(np.isnan(model.guess), model.column_start[:-1])
    return _by_id(model, ids, reckon(model, model.guess, is_known))


def optimised(
    catalog: Catalog, groups: list[Group], points: Mapping[int, Floats], method: LevenbergMarquardt
) -> tuple[dict[int, Floats], Outcome]:
    model, ids = _model(catalog, groups, points)
    with teamwork(Budget(None, thread_count(None))) as team:
        outcome = Solver(model, Recent(), NOT_MEASURED, method, team, 1e-9).solve()
    return _by_id(model, ids, outcome.point.state), outcome


def is_worse(
    catalog: Catalog, groups: list[Group], points: Mapping[int, Floats], than: Mapping[int, Floats]
) -> bool:
    model, ids = _model(catalog, groups, than)
    with teamwork(Budget(None, 1)) as team:
        problem = Problem(Structure(model, np.ones(len(ids), bool)), team)
        cost = problem.at(np.concatenate([points[i] for i in ids.tolist()])).cost
        return not cost <= 1.001 * problem.at(model.guess).cost + 1e-9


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
