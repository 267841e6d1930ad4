"""The normal about a mode, in the steps of each variable, with the curvature J'J."""

import math

import numpy as np

from factorgraphs.arrays import Floats, Ints, Ragged, grouped, spans, starts
from factorgraphs.engines.nonlinear.descent import FEW_UNKNOWNS, STEP_LIMIT, Outcome
from factorgraphs.engines.nonlinear.solver import Solver

_COVARIANCE_LIMIT = 1e9
"""The inflation up to which a Cholesky factor gives covariances to about six digits."""
_FEW_SOLVES = 12


def check_mode(solver: Solver, outcome: Outcome) -> None:
    """Raise if it is not the only one nearby.

    A large graph trusts a full rank seen on the way: a few of a scene's points may recede without bound.
    """
    is_small = solver.problem.structure.analysis.size <= FEW_UNKNOWNS
    if not solver.problem.is_determined or (is_small and outcome.converged):
        Normal(solver, outcome, STEP_LIMIT)


class Normal:
    def __init__(self, solver: Solver, outcome: Outcome, limit: float | None = _COVARIANCE_LIMIT) -> None:
        """With no limit, the factor is already there."""
        self._model, self._problem, self._structure = solver.model, solver.problem, solver.problem.structure
        problem, point, diagonal, log_scale = solver.problem, outcome.point, None, 0.0
        if solver.constraints.are_live:
            diagonal, log_scale = solver.constraints.stiffen(point.state)
            point, limit = problem.at(point.state), 0
        if limit is not None:
            problem.require_determined(point, limit, diagonal)
        self._state, self._is_loose = point.state, problem.frozen == 0
        self.mean = self._model.normalised(point.state)
        spread = np.log(math.sqrt(2 * math.pi) / problem.system.pivots()[self._is_loose]).sum()
        self.log_evidence = float(self._model.log_scale + log_scale - outcome.point.cost + spread)

    def moments(self, scopes: Ragged) -> Floats:
        """For each list of variables, end to end: a weight of one, their mean and their covariance."""
        model, structure, ids = self._model, self._structure, scopes.items
        sizes, freedoms = scopes.sums(model.sizes[ids]), scopes.sums(model.freedoms[ids])
        start = starts(1 + sizes + freedoms**2)
        numbers, components = np.zeros(start[-1]), np.full(freedoms.sum(), -1)
        numbers[start[:-1]] = 1
        numbers[spans(start[:-1] + 1, sizes)] = self.mean[spans(model.column_start[ids], model.sizes[ids])]
        is_free = structure.is_free[ids]
        components[is_free.repeat(model.freedoms[ids])] = structure.components(ids[is_free])
        components[~np.append(self._is_loose, False)[components]] = -1
        self._write_covariances(Ragged(starts(freedoms), components), start[1:] - freedoms**2, numbers)
        return numbers

    def _write_covariances(self, lists: Ragged, places: Ints, out: Floats) -> None:
        """A column that the selected inverse lacks takes a solve, and so do a few alone."""
        system, lengths = self._problem.system, np.diff(lists.start)
        if len(lists.items) > _FEW_SOLVES:
            system.covariances(lists, places, out)
            cells = np.flatnonzero(np.isnan(out))
        else:
            cells = spans(places, lengths**2)
        owners = places.searchsorted(cells, "right") - 1
        pairs = lists.items[lists.start[owners] + np.divmod(cells - places[owners], lengths[owners])]
        is_open = pairs.min(axis=0) >= 0
        cells, (lows, highs) = cells[is_open], np.sort(pairs[:, is_open], axis=0)
        distinct, which = np.unique(highs, return_inverse=True)
        wanted = grouped(which, np.arange(len(cells)), len(distinct))
        for i, column in enumerate(distinct):
            solved = system.solve(1.0 * (np.arange(len(self._is_loose)) == column))
            out[cells[wanted.row(i)]] = solved[lows[wanted.row(i)]]
            self._problem.team.tick()

    def sample(self, count: int, rng: np.random.Generator) -> Floats:
        """Shaped `(columns, draws)`."""
        problem, drawn = self._problem, np.empty((count, len(self._state)))
        for i in range(count):
            step = problem.system.draw(rng.standard_normal(len(self._is_loose))) * self._is_loose
            drawn[i] = problem.moved(self._state, step)
            problem.team.tick()
        return self._model.normalised(drawn).T
