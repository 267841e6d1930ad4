"""An update, in ids: find starts, iterate until nothing moves, and marginalise what has grown old."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from factorgraphs.arrays import Floats, Ints
from factorgraphs.engines.incremental import batch, starts
from factorgraphs.engines.incremental.bayes_tree import NONE, BayesTree, NotFinite, Singular, Threshold
from factorgraphs.engines.incremental.entries import Entry
from factorgraphs.engines.incremental.nodes import LINEAR
from factorgraphs.engines.nonlinear.programs import Kind, linearisation, parameter_count, retraction
from factorgraphs.errors import ImpossibleEvidence, ModelError, Underdetermined
from factorgraphs.model.catalog import Catalog
from factorgraphs.model.optimisers import LevenbergMarquardt
from factorgraphs.model.reals import Reals
from factorgraphs.model.wiring import Group
from factorgraphs.runtime.threads import uninterrupted

_MOST_ROUNDS = 30
_RESUMED = LevenbergMarquardt(initialise=False, max_iterations=200)
_FEW = 40
"""Up to so many variables are kept at the root because they were just measured."""


@dataclass(slots=True)
class Change:
    """What an update asks for, and then what it has done."""

    added: list[Entry]
    removed: Collection[Entry]
    touched: list[int]
    """The ids of the variables in the added factors."""
    leaving: list[int]
    threshold: Threshold
    is_thorough: bool = False
    """Whether every variable is to be linearised anew."""
    starts: dict[int, Floats] = field(default_factory=dict)
    needs_rows: bool = False
    iterations: int = 0
    moved: int = 0
    converged: bool = True
    handles: list[Ints] = field(default_factory=list)
    last_points: dict[int, Floats] = field(default_factory=dict)
    """Of the variables that have left, or have lost their last factor."""
    replacements: list[Ints] = field(default_factory=list)


class Session:
    """`attempt` leaves a change open, for `commit` or `undo`."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog, self.tree = catalog, BayesTree()
        self.variables: dict[int, int] = {}
        """The handle for each id."""
        self.entries: dict[Entry, None] = {}
        self.marginals: dict[int, None] = {}
        self._owners: dict[int, tuple[Entry, int]] = {}
        self._tapes: dict[Kind | Reals, int] = {}
        self._held: set[int] = set()
        self._updates, self._retry = 0, 0.0

    def prepare(self, entry: Entry) -> None:
        """Find its tape, or compile it."""
        kind = entry.kind
        entry.tape = self._tapes.get(kind, 0)
        if not entry.tape:
            made: dict[Kind | Reals, Any] = {
                r: (retraction(r), 2) for r in kind.domains if r not in self._tapes
            }
            made[kind] = linearisation(kind, (False,) * parameter_count(kind)), len(kind.domains) + 1
            with uninterrupted():
                self._tapes |= {key: self.tree.enter_tape(*tape) for key, tape in made.items()}
                self.tree.commit()
            entry.tape = self._tapes[kind]

    def reals(self, variable_id: int) -> Reals:
        return self.catalog.declaration_of(variable_id)[0].reals

    def point(self, variable_id: int) -> Floats:
        """The estimate, or else the user's guess, with NaN where there is none."""
        declaration, position = self.catalog.declaration_of(variable_id)
        size, guess = declaration.reals.size, self.catalog.guesses.get(declaration.name)
        if handle := self.variables.get(variable_id):
            return self.tree.estimates(np.array([handle]), size)[0]  # type: ignore[no-any-return]
        return np.array([math.nan] * size) if guess is None else guess[position].reshape(size)

    def points(self, ids: Iterable[int]) -> dict[int, Floats]:
        return {variable_id: self.point(variable_id) for variable_id in ids}

    def attempt(self, change: Change) -> None:
        change.starts = self.points([i for i in change.touched if i not in self.variables])
        change.needs_rows = self._ties_variables(change)
        is_bulk = len(change.starts) > max(_FEW, len(self.variables))
        try:
            if (is_bulk and any(entry.care != LINEAR for entry in change.added)) or (
                self.tree.is_parked and any(self.groups(change))
            ):
                change.converged = False
            else:
                is_near = starts.complete(self.catalog, change.added, change.starts, self.point)
                self._settle(change, self._enter(change), _MOST_ROUNDS, not is_near)
            if not change.converged:
                self.undo(change)
                self._restart(change, self.tree.is_parked and not is_bulk)
        except NotFinite as error:
            title = self._title(change, error.args[0])
            raise ModelError(f"{title} has a residual or a derivative that is NaN or infinite.") from None
        except Singular as error:
            raise Underdetermined.of(list(self.catalog.names(error.args[0][:10_000]))) from None
        if self.tree.may_conflict:
            self._check_constraints(change)
        self._let_go(change)

    def _enter(self, change: Change) -> Ints:
        """Returns the variables that are stale."""
        tree, variables, by_domain = self.tree, self.variables, dict[Reals, list[int]]()
        tree.is_parked = False
        for variable_id in change.starts:
            by_domain.setdefault(self.reals(variable_id), []).append(variable_id)
        for reals, ids in by_domain.items():
            points = np.array([change.starts[i] for i in ids])
            variables |= zip(
                ids,
                tree.enter_variables(self._tapes[reals], reals, np.array(ids), points),
                strict=True,
            )
        change.handles = [
            tree.enter_factors(
                entry.tape,
                entry.kind,
                entry.care,
                self.handles(entry.ids.ravel().tolist()).reshape(entry.ids.shape),
                entry.numbers(),
            )
            for entry in change.added
        ]
        # Rows are slower, so normal equations get another try each time the count of updates has doubled.
        if tree.by_rows != (by_rows := change.needs_rows or (tree.by_rows and self._updates < self._retry)):
            tree.use_rows(by_rows, variables.values())
        for entry in change.removed:
            tree.remove(entry.handles)
        if change.is_thorough:
            return self.handles(variables)
        return self.handles(_ids_of(change.removed)) if change.removed else NONE

    def _ties_variables(self, change: Change) -> bool:
        """Normal equations can hold a variable fixed, once, but they take no other exact row."""
        if not (exact := [entry for entry in change.added if entry.kind.has_constraints]):
            return False
        ids, freed = (
            [i for entry in exact for i in entry.ids.flat],
            _ids_of(e for e in change.removed if e.holds),
        )
        is_twice = len(set(ids)) < len(ids) or bool(self._held.intersection(ids).difference(freed))
        return is_twice or not all(entry.holds for entry in exact)

    def handles(self, ids: Iterable[int]) -> Ints:
        return np.array([self.variables[i] for i in ids], np.int64)

    def _settle(self, change: Change, stale: Ints, most: int, may_restart: bool) -> None:
        """Gauss-Newton steps. Trouble that may be due to a poor point leaves the change not converged."""
        touched = self.handles(change.touched)
        last, change.converged = touched if len(touched) <= _FEW else NONE, False
        for turn in range(most):
            change.iterations, change.moved = change.iterations + 1, change.moved + len(stale)
            try:
                stale = self.tree.step(touched, last, stale, change.threshold, self.variables.values())
            except (NotFinite, Singular):
                if turn or may_restart:
                    return
                raise
            if not len(stale):
                change.converged = True
                return

    def groups(self, change: Change | None = None) -> Iterator[tuple[Group, int]]:
        """All the factors, each with its handle if it is a marginal."""
        removed, added = (change.removed, change.added) if change else ((), [])
        for entry in chain(self.entries, added):
            if entry not in removed and len(entry.ids):
                yield entry.remaining(), 0
        for handle in self.marginals:
            if len((rows := self.tree.rows(handle)).residuals):
                ids = self.tree.heap.variables["id"][rows.variables]
                scope = list(map(self.catalog.element, ids.tolist()))
                factor = batch.as_factor(rows, scope, map(self.tree.point, rows.variables))
                yield Group(factor, np.tile(ids, (len(rows.residuals), 1))), handle

    def _restart(self, change: Change, resumes: bool) -> None:
        """The batch optimiser damps its steps, and knows better starts.

        Its optimum can repel Gauss-Newton steps, as between two range circles that do not meet. The estimates
        then stay there, and the next update comes here again.
        """
        groups, points = list(self.groups(change)), self.points(self.variables) | change.starts
        plain = [group for group, _ in groups]
        found, outcome = batch.optimised(
            self.catalog, plain, points, _RESUMED if resumes else LevenbergMarquardt()
        )
        points |= found
        self._enter(change)
        for variable_id, point in points.items():
            self.tree.move(self.variables[variable_id], point)
        for (factor, rows), handle in groups:
            if handle:
                values = {
                    variable: points[i] for variable, i in zip(factor.scope, rows[0].tolist(), strict=True)
                }
                self.tree.set_residuals(handle, factor.evaluate(values)[:, 0])  # type: ignore[attr-defined]
        self._settle(change, self.handles(self.variables), 1, False)
        self.tree.is_parked = not change.converged and (
            not outcome.converged or batch.is_worse(self.catalog, plain, self.points(found), found)
        )
        change.iterations += outcome.iterations
        change.converged |= outcome.converged

    def _placed(self, change: Change) -> Iterator[tuple[Entry, Ints]]:
        yield from zip(change.added, change.handles, strict=True)
        yield from ((entry, entry.handles) for entry in self.entries if entry not in change.removed)

    def _title(self, change: Change, factor: int) -> str:
        for entry, handles in self._placed(change):
            if len(rows := np.flatnonzero(handles == factor)):
                return entry.residual.element_title(int(rows[0]))
        return "What was marginalised"

    def _check_constraints(self, change: Change) -> None:
        exact = (handles.tolist() for entry, handles in self._placed(change) if entry.kind.has_constraints)
        for factor in chain(*exact, self.marginals):
            if factor and self.tree.is_broken(factor):
                title = self._title(change, factor)
                raise ImpossibleEvidence(f"{title} contradicts other factors with zero noise.")

    def _let_go(self, change: Change) -> None:
        for variable_id in _ids_of(change.removed):
            if not self.tree.has_factors(handle := self.variables[variable_id]):
                change.last_points[variable_id] = self.tree.point(handle).copy()
                self.tree.release(handle)
        if leaving := [i for i in change.leaving if i in self.variables and i not in change.last_points]:
            change.last_points |= self.points(leaving)
            last = self.handles(change.touched) if len(change.touched) <= _FEW else NONE
            staying = (handle for i, handle in self.variables.items() if i not in change.last_points)
            change.replacements = self.tree.marginalise(self.handles(leaving).tolist(), last, staying)

    def undo(self, change: Change) -> None:
        self.tree.undo()
        for variable_id in change.starts:
            self.variables.pop(variable_id, None)

    def commit(self, change: Change, is_windowed: bool) -> list[Entry]:
        """Returns the entries that have left for good."""
        for variable_id in change.last_points:
            del self.variables[variable_id]
            self._held.discard(variable_id)
        for entry in change.removed:
            del self.entries[entry]
            self._held.difference_update(entry.ids.flat if entry.holds else ())
            for handle in entry.handles.tolist() if is_windowed else ():
                del self._owners[handle]
        for entry, handles in zip(change.added, change.handles, strict=True):
            entry.handles, self.entries[entry] = handles, None
            if entry.kind.has_constraints and entry.holds:
                self._held.update(entry.ids.ravel().tolist())
            if is_windowed:
                self._owners |= {handle: (entry, row) for row, handle in enumerate(handles.tolist())}
        worn: dict[Entry, Any] = {entry: 0 for entry in change.added if is_windowed and not len(entry.ids)}
        for marginal, *used in map(np.ndarray.tolist, change.replacements):
            for handle in used:
                if handle in self.marginals:
                    del self.marginals[handle]
                else:
                    entry, row = self._owners.pop(handle)
                    entry.handles[row] = worn[entry] = 0
            if marginal:
                self.marginals[marginal] = None
        gone = [entry for entry in worn if not entry.handles.any()]
        for entry in gone:
            del self.entries[entry]
        if len(self._tapes) > 100 + 2 * len(self.entries):
            used_kinds = {entry.kind for entry in self.entries}
            for kind in [key for key in self._tapes if isinstance(key, Kind) and key not in used_kinds]:
                self.tree.release(self._tapes.pop(kind))
        self._updates += 1
        if change.needs_rows or not self.tree.by_rows or self._updates > self._retry:
            self._retry = math.inf if change.needs_rows else 2 * self._updates
        self.tree.commit()
        return gone


def _ids_of(group: Iterable[Entry]) -> list[int]:
    return sorted({i for entry in group for i in entry.ids.ravel().tolist()})
