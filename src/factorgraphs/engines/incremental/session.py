"""An update, in ids: find starts, iterate until nothing moves, and marginalise what has grown old."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from factorgraphs.arrays import Floats, Ints
from factorgraphs.engines.incremental import entries
from factorgraphs.engines.incremental.bayes_tree import NONE, BayesTree, NotFinite, Singular
from factorgraphs.engines.incremental.entries import Entry
from factorgraphs.engines.nonlinear.programs import Kind, linearisation, parameter_count, retraction
from factorgraphs.engines.nonlinear.solver import Solver
from factorgraphs.engines.sparse.system import teamwork
from factorgraphs.errors import ImpossibleEvidence, ModelError, Underdetermined
from factorgraphs.model.catalog import Catalog
from factorgraphs.model.evidence import NOT_MEASURED
from factorgraphs.model.optimisers import LevenbergMarquardt
from factorgraphs.model.reals import Reals
from factorgraphs.model.wiring import Group
from factorgraphs.runtime.budget import Budget
from factorgraphs.runtime.recent import Recent
from factorgraphs.runtime.threads import thread_count, uninterrupted

_MOST_ROUNDS = 30
_FEW = 40
"""The most variables that are kept at the root because they were just measured, and rows that are followed."""


@dataclass(slots=True)
class Change:
    """What an update asks for, and then what it has done."""

    added: list[Entry]
    removed: list[Entry]
    touched: list[int]
    """The ids of the variables in the added factors."""
    leaving: list[int]
    threshold: float
    is_thorough: bool = False
    """Whether every variable is to be linearised anew."""
    starts: dict[int, Floats] = field(default_factory=dict)
    is_guessed: bool = False
    """Whether some start is no better than a default."""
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
        self._exact: dict[Entry, None] = {}
        self._has_left_exact, self._updates, self._retry = False, 0, 0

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
        self._find_starts(change)
        try:
            self._settle(change, self._enter(change), _MOST_ROUNDS, change.is_guessed)
            if not change.converged:
                self.undo(change)
                self._restart(change)
        except NotFinite as error:
            raise ModelError(
                f"{self._title(change, error.args[0])} has a residual or a derivative that is NaN or infinite."
            ) from None
        except Singular as error:
            raise Underdetermined.of(list(self.catalog.names(error.args[0][:10_000]))) from None
        if self.tree.may_conflict:
            self._check_constraints(change)
        self._let_go(change)

    def _find_starts(self, change: Change) -> None:
        starts = change.starts = self.points(i for i in change.touched if i not in self.variables)
        unknown = {i for i, point in starts.items() if math.isnan(sum(point.tolist()))}
        for entry in change.added if unknown else ():
            if entries.is_relative(entry) and not entry.kind.loss and len(entry.ids) <= _FEW:
                for row, ends in enumerate(entry.ids.tolist()):
                    if (ends[0] in unknown) != (end := int(ends[1] in unknown)):
                        known = starts[other] if (other := ends[1 - end]) in starts else self.point(other)
                        starts[ends[end]] = entries.follow(entry, row, end, known)
                        unknown.remove(ends[end])
        if unknown:
            groups = [Group(e.residual, e.ids) for e in change.added if not unknown.isdisjoint(e.ids.flat)]
            points = entries.reckoned(self.catalog, groups, self.points(change.touched) | starts)
            starts |= {i: points[i] for i in unknown}
            change.is_guessed = True

    def _enter(self, change: Change) -> Ints:
        """Returns the variables that are stale."""
        tree, variables, by_domain = self.tree, self.variables, dict[Reals, list[int]]()
        for variable_id in change.starts:
            by_domain.setdefault(self.reals(variable_id), []).append(variable_id)
        for reals, ids in by_domain.items():
            points = np.array([change.starts[i] for i in ids])
            variables |= zip(
                ids,
                tree.enter_variables(self._tapes[reals], reals.freedom, np.array(ids), points),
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
        if tree.by_rows != (by_rows := self._needs_rows(change)):
            tree.use_rows(by_rows, variables.values())
        for entry in change.removed:
            tree.remove(entry.handles)
        if change.is_thorough:
            return self.handles(variables)
        return self.handles(_ids_of(change.removed)) if change.removed else NONE

    def _needs_rows(self, change: Change) -> bool:
        """Normal equations can fix a variable, but take no other exact row. They get another try at times."""
        new = [entry for entry in change.added if entry.kind.has_constraints]
        if self.tree.by_rows and (self._has_left_exact or self._updates < self._retry):
            return True
        if not new and not self.tree.by_rows:
            return False
        exact = [entry for entry in chain(self._exact, new) if entry not in change.removed]
        held = Counter(chain.from_iterable(entry.ids.flat for entry in exact))
        return not all(entry.holds for entry in exact) or max(held.values(), default=0) > 1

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
        removed, added = (set(change.removed), change.added) if change else ((), [])
        for entry in chain(self.entries, added):
            if entry not in removed:
                yield entry.remaining(), 0
        for handle in self.marginals:
            if len((rows := self.tree.rows(handle)).residuals):
                ids = self.tree.heap.variables["id"][rows.variables]
                scope = list(map(self.catalog.element, ids.tolist()))
                factor = entries.as_factor(rows, scope, map(self.tree.point, rows.variables))
                yield Group(factor, np.tile(ids, (len(rows.residuals), 1))), handle

    def _restart(self, change: Change) -> None:
        """The batch optimiser damps its steps, and knows better starts."""
        groups, points = list(self.groups(change)), self.points(self.variables) | change.starts
        model, ids = entries.batch_model(self.catalog, [group for group, _ in groups], points)
        with teamwork(Budget(None, thread_count(None))) as team:
            outcome = Solver(model, Recent(), NOT_MEASURED, LevenbergMarquardt(), team, 1e-9).solve()
        points |= entries.by_id(model, ids, outcome.point.state)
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
        change.iterations += outcome.iterations
        change.converged |= outcome.converged

    def _title(self, change: Change, factor: int) -> str:
        for entry, handles in chain(
            zip(change.added, change.handles, strict=True), ((e, e.handles) for e in self.entries)
        ):
            if len(rows := np.flatnonzero(handles == factor)):
                return entry.residual.element_title(int(rows[0]))
        return "The marginal of the variables that have left"

    def _check_constraints(self, change: Change) -> None:
        new = (
            handles for e, handles in zip(change.added, change.handles, strict=True) if e.kind.has_constraints
        )
        old = (entry.handles for entry in self._exact if entry not in change.removed)
        for factor in chain(*(handles.tolist() for handles in chain(new, old)), self.marginals):
            if factor and self.tree.is_broken(factor):
                raise ImpossibleEvidence(
                    f"Factors with zero noise contradict each other. {self._title(change, factor)} is among them."
                )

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
        for entry in change.removed:
            self._forget(entry)
            for handle in entry.handles.tolist() if is_windowed else ():
                del self._owners[handle]
        for entry, handles in zip(change.added, change.handles, strict=True):
            entry.handles, self.entries[entry] = handles, None
            if entry.kind.has_constraints:
                self._exact[entry] = None
            if is_windowed:
                self._owners |= {handle: (entry, row) for row, handle in enumerate(handles.tolist())}
        worn: dict[Entry, Any] = {}
        for marginal, *used in map(np.ndarray.tolist, change.replacements):
            for handle in used:
                if handle in self.marginals:
                    del self.marginals[handle]
                else:
                    entry, row = self._owners.pop(handle)
                    entry.handles[row] = worn[entry] = 0
                    self._has_left_exact |= entry.kind.has_constraints and not entry.holds
            if marginal:
                self.marginals[marginal] = None
        gone = [entry for entry in worn if not entry.handles.any()]
        for entry in gone:
            self._forget(entry)
        if len(self._tapes) > 100 + 2 * len(self.entries):
            used_kinds = {entry.kind for entry in self.entries}
            for kind in [key for key in self._tapes if isinstance(key, Kind) and key not in used_kinds]:
                self.tree.release(self._tapes.pop(kind))
        self._updates += 1
        if not self.tree.by_rows or self._updates > self._retry:
            self._retry = 2 * self._updates
        self.tree.commit()
        return gone

    def _forget(self, entry: Entry) -> None:
        del self.entries[entry]
        self._exact.pop(entry, None)


def _ids_of(group: Iterable[Entry]) -> list[int]:
    return sorted({i for entry in group for i in entry.ids.ravel().tolist()})
