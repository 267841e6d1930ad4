"""The steps of an update, on handles. Changes hold once they are committed, and until then can be undone."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from factorgraphs.arrays import Floats, Ints
from factorgraphs.engines.incremental import covariances, departures, fronts, heap, nodes, steps, tree
from factorgraphs.engines.incremental.heap import COLUMN, DRAW, END, EXACT, OWNER, STEP, STIFFNESS, TOP, UNIT
from factorgraphs.engines.nonlinear.programs import Kind
from factorgraphs.engines.nonlinear.tape import Tape
from factorgraphs.engines.sparse.system import SINGULAR
from factorgraphs.model.reals import Reals
from factorgraphs.runtime import blas, limits
from factorgraphs.runtime.kernels import call_fixed

NONE: Ints = np.empty(0, np.int64)
_CHOLESKY_LIMIT = 1e9
"""The inflation up to which normal equations leave about six digits."""
_THREADED_SPAN = 40
"""BLAS may start threads for a front that is larger."""
_STEPS = 1e5


class NotFinite(Exception):
    """Its argument is a factor."""


class Singular(Exception):
    """Its argument is the ids of the loose variables."""


class Threshold(NamedTuple):
    """In standard deviations of a variable's firmest measurement."""

    size: float
    follows_fit: bool = False
    """Whether it shrinks with the residuals, where those are smaller than their noise suggests."""


class Marginal(NamedTuple):
    """The rows  residuals + jacobian . step,  from the points of linearisation."""

    variables: list[int]
    residuals: Floats
    jacobian: Floats
    is_exact: Any


class BayesTree:
    def __init__(self) -> None:
        self.heap = heap.new_heap(1024)
        self.by_rows = False
        """Whether the fronts are kept as rows."""
        self.may_conflict = False
        """Whether exact rows seemed to contradict each other in this change."""
        self.eliminated = 0
        """The cliques that this change has made."""
        self.is_parked = False
        """Whether the estimates are the points of linearisation, since the steps from there lead astray."""
        self._time, self._before = 1, (self.heap.ledger.copy(), False, False)
        self._room = np.zeros(2, np.int64)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"heap": heap.contents(self.heap)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state | {"heap": heap.new_heap(1024 + len(state["heap"][0]) // UNIT, state["heap"])}

    def _call(self, kernel: Any, *arguments: Any) -> Any:
        return call_fixed(kernel, _STEPS, self.heap, *arguments)

    def _tick(self) -> int:
        self._time += 1
        return self._time

    def _reserve(self, units: int) -> None:
        if (needed := self.heap.ledger.item(END) + units) > len(self.heap.cliques):
            limits.require(8.0 * UNIT * needed, "The smoother")
            self.heap = heap.new_heap(2 * needed, heap.contents(self.heap))

    def commit(self) -> None:
        self._call(heap.conclude, True)
        self._before = self.heap.ledger.copy(), self.by_rows, self.is_parked
        self.may_conflict, self.eliminated = False, 0

    def undo(self) -> None:
        self._call(heap.conclude, False)
        self.heap.ledger[:], self.by_rows, self.is_parked = self._before
        self._time, self.may_conflict, self.eliminated = self._time + 1, False, 0

    def enter_tape(self, tape: Tape, slots: int) -> int:
        packed = nodes.packed(tape, slots)
        self._reserve(len(packed) // 8 + 2)
        return int(self._call(nodes.enter_tape, packed))

    def enter_variables(self, tape: int, reals: Reals, ids: Ints, points: Floats) -> list[int]:
        self._reserve(len(ids) * (reals.freedom + reals.size + 3))
        is_point = not reals.manifold and reals.size <= 3
        self._call(
            nodes.enter_variables, tape, reals.freedom, is_point, ids, points, out := np.empty_like(ids)
        )
        return out.tolist()  # type: ignore[no-any-return]

    def enter_factors(self, tape: int, kind: Kind, care: int, scopes: Ints, numbers: Floats) -> Ints:
        height, span = len(kind.formula.outputs), sum([reals.freedom for reals in kind.domains])
        self._reserve(len(scopes) * (((height + 2) * (span + 2) + numbers.shape[1]) // 8 + 3))
        out = np.empty(len(scopes), np.int64)
        self._call(nodes.enter_factors, tape, height, care, scopes, numbers, out)
        return out

    def release(self, block: int) -> None:
        self._call(heap.release, block)

    def remove(self, factors: Ints) -> None:
        """Their variables must be stale in the next round."""
        for factor in factors.tolist():
            self._call(heap.save, factor)
        self.heap.factors["is_removed"][factors] = 1

    def move(self, variable: int, point: Floats) -> None:
        """To another point of linearisation. It must be stale in the next round."""
        self._call(heap.save, variable)
        self.point(variable)[:], self._components(variable)[:, STEP] = point, 0

    def point(self, variable: int) -> Floats:
        return self.heap.cells[nodes.point_of(self.heap, variable) : self.heap.variables[variable]["target"]]

    def _components(self, variable: int) -> Floats:
        return self.heap.cells[heap.body(variable) : nodes.point_of(self.heap, variable)].reshape(-1, COLUMN)

    def rows(self, factor: int) -> Marginal:
        """Views of a factor's numbers."""
        own, cells = self.heap.factors[factor], self.heap.cells
        owners = self.heap.ints[self.heap.ints[own["columns"] :][: own["span"]] + OWNER]
        values = cells[own["target"] + 1 :][: own["height"] * (1 + own["span"])].reshape(1 + own["span"], -1)
        is_exact = cells[own["variances"] :][: own["height"]] < 0
        return Marginal(list(dict.fromkeys(owners.tolist())), values[0], values[1:].T, is_exact)

    def set_residuals(self, marginal: int, residuals: Floats) -> None:
        self._call(heap.save, marginal)
        self.rows(marginal).residuals[:] = residuals

    def is_broken(self, factor: int) -> bool:
        """Whether the estimates miss an exact row by more than rounding."""
        variables, residuals, jacobian, is_exact = self.rows(factor)
        self._call(steps.solve_exactly, np.array(variables), self._time)
        step = np.concatenate([self._components(variable)[:, EXACT] for variable in variables])
        size = 1 + max(abs(self.point(variable)).max() for variable in variables)
        misses, slopes = abs(residuals + jacobian @ step), np.linalg.norm(jacobian, axis=1)
        return bool((misses > 1e-8 * size * np.where(slopes > 0, slopes, 1))[is_exact].any())

    def use_rows(self, by_rows: bool, everything: Iterable[int]) -> None:
        """Take down the whole tree, whose fronts are of the other kind."""
        self.by_rows = by_rows
        self._call(tree.dissolve, np.fromiter(everything, np.int64), NONE)

    def step(
        self, touched: Ints, last: Ints, stale: Ints, threshold: Threshold, everything: Iterable[int]
    ) -> Ints:
        """Move the stale variables, take in the changes, and solve. Returns the variables to move next."""
        self._call(tree.dissolve, touched, stale)
        if factor := self._call(nodes.relinearise, stale):
            raise NotFinite(factor)
        count = self._eliminate(last, everything)
        found = self._call(steps.spread, count, self._time, *threshold, self.heap.work)
        return self.heap.work[:found].copy()

    def _eliminate(self, last: Ints, everything: Iterable[int]) -> int:
        while (count := self._call(tree.regrow, last, self._tick(), self._room)) < 0:
            self._reserve(int(self._room[0]))
        self.eliminated += count
        if self.by_rows:
            self.may_conflict |= not self._call(fronts.by_rows, count, self.heap.work)
            if (inflation := self._call(steps.largest_inflation, count)) > SINGULAR:
                raise Singular(self._loose(count, inflation))
            return int(count)
        with blas.single_threaded() if self._room[1] > _THREADED_SPAN else contextlib.nullcontext():
            is_sound = self._call(fronts.by_cholesky, count, self.heap.work)
        if is_sound and self._call(steps.largest_inflation, count) <= _CHOLESKY_LIMIT:
            return int(count)
        self.use_rows(True, everything)
        return self._eliminate(last, everything)

    def _loose(self, count: int, inflation: float) -> Ints:
        cells, cliques = self.heap.cells, self.heap.cliques[self.heap.queue[:count]]
        columns = np.concatenate([self.heap.ints[own["columns"] :][: own["width"]] for own in cliques])
        errors = cells[columns + DRAW] * np.where(
            cells[columns + STIFFNESS] > 0, cells[columns + STIFFNESS], 1
        )
        is_loose = ~(abs(errors) < math.sqrt(min(inflation, 1e30) * 1e-10))
        return np.unique(self.heap.variables["id"][self.heap.ints[columns[is_loose] + OWNER]])

    def marginalise(self, variables: list[int], last: Ints, everything: Iterable[int]) -> list[Ints]:
        """For each, the marginal that it leaves, or zero, and then the factors that this replaces."""
        changes, count = [], 0
        while count != (count := len(variables)):
            waiting, variables = variables, []
            for variable in waiting:
                if clique := self._call(departures.detach, variable):
                    changes.append(self._marginalise(variable, clique))
                else:
                    variables.append(variable)
        if variables:
            self._call(tree.dissolve, last, np.array(variables))
            changes += [self._marginalise(variable, TOP) for variable in variables]
            self._call(
                steps.spread, self._eliminate(last, everything), self._time, math.inf, False, self.heap.work
            )
        return changes

    def _marginalise(self, variable: int, clique: int) -> Ints:
        while (
            count := self._call(departures.marginalise, variable, clique, self._tick(), self.heap.work)
        ) < 0:
            self._reserve(len(self.heap.cliques))
        return self.heap.work[:count].copy()

    def has_factors(self, variable: int) -> bool:
        return bool(self.heap.variables[variable]["home"])

    def estimates(self, variables: Ints, size: int) -> Floats:
        if self.is_parked:
            return np.reshape([self.point(variable) for variable in variables], (-1, size))
        self._call(steps.estimate, variables, self._time, out := np.empty((len(variables), size)))
        return out

    def cost(self, variables: Ints, factors: Ints) -> float:
        try:
            return float(self._call(steps.cost, NONE if self.is_parked else variables, factors, self._time))
        finally:
            self.undo()

    def covariances(self, variables: Ints, freedom: int) -> Floats:
        self._call(covariances.marginals, variables, out := np.empty((len(variables), freedom, freedom)))
        return out

    def joint(self, variables: Ints) -> Floats:
        size = int(self.heap.variables["freedom"][variables].sum())
        total = self._call(covariances.place_ancestors, variables)
        limits.require(8.0 * size * (size + total), "The joint covariance")
        self._call(covariances.joint, variables, np.zeros((size, total)), out := np.empty((size, size)))
        return out
