"""A graph that is solved again after each change, by redoing only what the change reaches."""

import copy
import math
import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from factorgraphs.arrays import Flags, Floats, Ints, plain
from factorgraphs.engines.incremental.bayes_tree import Threshold
from factorgraphs.engines.incremental.entries import Entry
from factorgraphs.engines.incremental.session import Change, Session
from factorgraphs.errors import FactorGraphError, ModelError
from factorgraphs.model.declaring import Declaring
from factorgraphs.model.factors import Factor
from factorgraphs.model.graph import AnyFactor, FactorGraph
from factorgraphs.model.linear import Linear
from factorgraphs.model.manifolds import Manifold
from factorgraphs.model.reals import Reals
from factorgraphs.model.residuals import Residual
from factorgraphs.model.states import States
from factorgraphs.model.variables import Key, Keys, Variable, as_keys
from factorgraphs.runtime import kernels
from factorgraphs.runtime.threads import uninterrupted

_TIGHTEST, _LOOSEST, _LARGE = 1e-3, 2.5, 1500
"""The default threshold grows as the square of the number of variables, up to that of a large graph."""
_HELD = 1e-140


class Update(NamedTuple):
    """What an update did. `departed` has the last estimate of each variable that it marginalised, by name."""

    converged: bool
    iterations: int
    relinearised: int
    cliques: int
    departed: dict[str, Any]


class Smoother(Declaring):
    """Takes real variables and factors as a graph does. They count from the next `update`.

    With a `lag`, a variable is marginalised once no new factor has touched it for longer than that: in
    updates, or in the times that `update` is given. A variable is linearised anew when it has moved by
    `threshold` standard deviations of its firmest measurement.
    """

    def __init__(self, lag: float | None = None, *, threshold: float | None = None) -> None:
        super().__init__()
        if lag is not None and not (isinstance(lag, Real) and lag >= 0):
            raise ModelError(f"lag must be None or a number from 0 up, not {lag!r}.")
        self._lag, self._threshold = lag, _checked_threshold(threshold)
        self._session, self._lock = Session(self._catalog), threading.RLock()
        self._entries: dict[Factor, list[Entry]] = {}
        self._added: dict[Entry, None] = {}
        self._removed: dict[Entry, None] = {}
        self._time, self._is_timed = -math.inf, False
        self._seen: OrderedDict[int, float] = OrderedDict()
        """When each variable that may leave was last touched, the earliest first."""
        self._kept: set[int] = set()
        self._gone: dict[str, tuple[Flags, int]] = {}
        """For arrays, which elements have left and how many."""

    def _declare(self, name: str, domain: States | Reals, shape: int | Iterable[int]) -> Variable:
        kind = domain.manifold if isinstance(domain, Reals) and self._lag is not None else None
        if kind and kind.local is Manifold.local:
            raise ModelError(f"{kind.__name__} needs a method local(other) for a smoother with a lag.")
        with self._lock:
            return super()._declare(name, domain, shape)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state | {"_lock": threading.RLock()}

    def copy(self) -> "Smoother":
        """An independent smoother. The variables and factors of this one serve for it too."""
        with self._lock:
            entries = [*self._session.entries, *self._added]
            return copy.deepcopy(
                self, {id(part): part for e in entries for part in (e.factor, e.residual, e.kind)}
            )

    __copy__ = copy

    @property
    def factors(self) -> list[Factor]:
        """Those that were added and have not been removed or wholly marginalised."""
        with self._lock:
            return [factor for factor, entries in self._entries.items() for _ in entries]

    def add(self, factor: AnyFactor) -> AnyFactor:
        """Add a factor, or a group of them. Returns it, for `remove`."""
        if not isinstance(factor, Factor):
            raise ModelError(f"add takes a factor, such as a Between or Normal, not {factor!r}.")
        with self._lock:
            if self._lag is not None:
                for variable in factor.scope:
                    self._require_present(variable)
            entry = Entry(factor, self._catalog.scope_ids(factor))
            self._session.prepare(entry)
            self._entries.setdefault(factor, []).append(entry)
            self._added[entry] = None
        return factor

    def remove(self, factor: Factor) -> None:
        """Take out a factor that `add` returned."""
        with self._lock:
            entries = self._entries.get(factor) if isinstance(factor, Factor) else None
            if not entries or not entries[-1].handles.all():
                cause = ", or it has been marginalised" * (self._lag is not None)
                raise ModelError(f"{factor!r} is not in this smoother{cause}.")
            self._unlist(entry := entries[-1])
            if entry in self._added:
                del self._added[entry]
            else:
                self._removed[entry] = None

    def _unlist(self, entry: Entry) -> None:
        self._entries[entry.factor].remove(entry)
        if not self._entries[entry.factor]:
            del self._entries[entry.factor]

    def discard(self) -> None:
        """Forget what `add` and `remove` were told since the last update."""
        with self._lock, uninterrupted():
            for entry in self._added:
                self._unlist(entry)
            for entry in self._removed:
                self._entries.setdefault(entry.factor, []).append(entry)
            self._added, self._removed = {}, {}

    def keep(self, keys: Keys, kept: bool = True) -> None:
        """Exempt variables from the lag, or with `kept=False` let it run for them again, from now."""
        with self._lock:
            for variable_id in self._catalog.flat_ids(map(self._resolve, as_keys(keys))).tolist():
                if kept:
                    self._kept.add(variable_id)
                    self._seen.pop(variable_id, None)
                elif variable_id in self._kept:
                    self._kept.remove(variable_id)
                    if self._lag is not None and variable_id in self._session.variables:
                        self._seen[variable_id] = self._time

    def update(self, *, time: float | None = None, threshold: float | None = None) -> Update:
        """Take in the changes. If this raises, the smoother is as it was, and the changes still wait.

        A `threshold` serves for this update alone, and is held against every variable.
        """
        kernels.expect_more_work()
        with self._lock:
            session, now = self._session, self._now(time)
            touched = sorted({i for entry in self._added for i in entry.ids.ravel().tolist()})
            share = min((len(session.variables) + len(touched)) / _LARGE, 1)
            given = _checked_threshold(threshold) or self._threshold
            limit = Threshold(given or max(_LOOSEST * share**2, _TIGHTEST), not given)
            change = Change(list(self._added), self._removed, touched, self._expired(now, touched), limit)
            change.is_thorough, is_done = threshold is not None, False
            try:
                session.attempt(change)
                with uninterrupted():
                    is_done = True
                    return self._commit(change, now, time is not None)
            except BaseException as error:
                if not is_done:
                    with uninterrupted():
                        session.undo(change)
                if isinstance(error, FactorGraphError):
                    error.add_note(
                        "The changes still wait. Amend them with add and remove, or call discard()."
                    )
                raise

    def _now(self, time: float | None) -> float:
        if self._time > -math.inf and self._is_timed and time is None:
            return self._time
        if time is None:
            return max(self._time, -1) + 1
        if not (isinstance(time, Real) and self._time <= time < math.inf and time > -math.inf):
            raise ModelError(
                f"time must be a finite number that never falls, not {time!r} after {self._time}."
            )
        if self._time > -math.inf and not self._is_timed:
            raise ModelError(
                "Earlier updates had no time, so the lag counts updates. Give a time from the first."
            )
        return float(time)

    def _expired(self, now: float, touched: list[int]) -> list[int]:
        expired, renewed = [], set(touched)
        for variable_id, time in self._seen.items():
            if now - time <= self._lag:  # type: ignore[operator]
                break
            if variable_id not in renewed:
                expired.append(variable_id)
        return expired

    def _commit(self, change: Change, now: float, is_timed: bool) -> Update:
        cliques, departed = self._session.tree.eliminated, {}
        for entry in self._session.commit(change, self._lag is not None):
            self._unlist(entry)
        self._added, self._removed, self._time = {}, {}, now
        self._is_timed |= is_timed
        for variable_id in change.touched:
            if self._lag is not None and variable_id not in self._kept:
                self._seen[variable_id] = now
                self._seen.move_to_end(variable_id)
        for variable_id in change.leaving:
            del self._seen[variable_id]
            variable = self._catalog.element(variable_id)
            if variable_id in change.last_points:
                departed[variable.name] = _shaped(
                    change.last_points[variable_id], variable.declaration.reals, ()
                )
            self._forget(variable)
        return Update(change.converged, change.iterations, change.moved, cliques, departed)

    def _forget(self, variable: Variable) -> None:
        name, size = variable.declaration.name, math.prod(variable.declaration.shape)
        is_gone, count = self._gone.pop(name, None) or (np.zeros(size, bool), 0)
        if count + 1 == size:
            self._catalog.forget(name)
        else:
            is_gone[variable.positions], self._gone[name] = True, (is_gone, count + 1)

    def _require_present(self, variable: Variable) -> None:
        name = variable.declaration.name
        if name not in self._catalog.declared:
            raise ModelError(f"{variable.name!r} has left the window, or belongs to another graph.")
        if name in self._gone and (is_gone := self._gone[name][0][variable.positions]).any():
            first = variable.declaration.element_name(int(variable.positions[is_gone][0]))
            raise ModelError(f"{first!r} has left the window. Use a longer lag, or keep() it.")

    def _resolve(self, key: Key) -> Variable:
        """Only an array may have elements that have left."""
        variable = key if self._lag is not None and isinstance(key, Variable) else self._catalog.resolve(key)
        if not variable.shape or variable.declaration.name not in self._catalog.declared:
            self._require_present(variable)
        return variable

    def _locate(self, keys: Key | Sequence[Key]) -> tuple[Ints, Reals, tuple[int, ...]]:
        """The handles, with zero for the elements of an array that are not in the tree."""
        kernels.expect_more_work()
        if not isinstance(keys, Variable | str | Linear) and isinstance(keys, Iterable):
            if not (parts := list(map(self._locate, keys))):
                return np.empty(0, np.int64), Reals(None), (0,)
            if len({part[1:] for part in parts}) > 1:
                raise ModelError("The variables in a list must be of one kind and shape.")
            return np.concatenate([part[0] for part in parts]), parts[0][1], (len(parts), *parts[0][2])
        variable, known = self._resolve(keys), self._session.variables
        first = self._catalog.first_id(variable)
        handles = [known.get(first + position, 0) for position in variable.positions.ravel().tolist()]
        if not variable.shape and not handles[0]:
            raise ModelError(
                f"{variable.name!r} has no estimate until it is in a factor and update() has run."
            )
        return np.array(handles, np.int64), variable.declaration.reals, variable.shape

    def estimate(self, keys: Key | Sequence[Key]) -> Any:
        """Of a variable, an array, or a list of like ones. An array has NaN for elements that have none."""
        with self._lock:
            handles, reals, shape = self._locate(keys)
            if not shape:
                return _shaped(self._session.tree.estimates(handles, reals.size), reals, ())
            points = np.full((len(handles), reals.size), np.nan)
            points[handles > 0] = self._session.tree.estimates(handles[handles > 0], reals.size)
            return _shaped(points, reals, shape)

    def covariance(self, keys: Key | Sequence[Key]) -> Any:
        """Of each variable, shaped like `estimate` with two last axes for a step. A scalar has a variance."""
        with self._lock:
            handles, reals, shape = self._locate(keys)
            found = np.full((len(handles), reals.freedom, reals.freedom), np.nan)
            found[handles > 0] = self._session.tree.covariances(handles[handles > 0], reals.freedom)
        found[abs(found) < _HELD] = 0
        return plain(found.reshape(shape + (found.shape[1:] if reals.dim else ())))

    def joint_covariance(self, *keys: Keys) -> Floats:
        """Of the steps of all these variables, end to end."""
        with self._lock:
            singles = [one for key in keys for each in as_keys(key) for one in self._resolve(each).elements()]
            handles = np.array([self._locate(variable)[0][0] for variable in singles], np.int64)
            found = self._session.tree.joint(handles)
        return np.where(abs(found) < _HELD, 0, found)

    def errors(self, factor: Residual) -> Any:
        """By how many standard deviations each measurement is off. The factor need not have been added."""
        if not isinstance(factor, Residual):
            raise ModelError(f"Only a nonlinear factor has residuals, and {factor!r} is none.")
        return factor.errors(
            factor.evaluate({variable: self.estimate(variable) for variable in factor.scope})
        )

    @property
    def cost(self) -> float:
        """At the estimates, of the factors that are in the window."""
        with self._lock, uninterrupted():
            session = self._session
            factors = np.concatenate([np.empty(0, np.int64), *(entry.handles for entry in session.entries)])
            return session.tree.cost(session.handles(session.variables), factors[factors > 0])

    def to_graph(self) -> FactorGraph:
        """As of the last update, with the estimates as guesses, and factors for what was marginalised."""
        with self._lock:
            graph, groups = FactorGraph(), [group for group, _ in self._session.groups()]
            names = {variable.declaration.name for group in groups for variable in group.factor.scope}
            for variable in self.variables:
                if variable.name in names:
                    reals = variable.declaration.reals
                    graph.variable(variable.name, reals, variable.shape, initial=self.estimate(variable))
            for group in groups:
                graph.add(group.factor)
        return graph

    def __repr__(self) -> str:
        session, lag = self._session, "" if self._lag is None else f" with lag {self._lag:g}"
        factors = sum(np.count_nonzero(entry.handles) for entry in session.entries)
        waiting = (
            f", and {count:,} changes waiting" if (count := len(self._added) + len(self._removed)) else ""
        )
        return f"<Smoother{lag} of {len(session.variables):,} variables and {factors:,} factors{waiting}>"


def _checked_threshold(threshold: float | None) -> float | None:
    if threshold is not None and not (isinstance(threshold, Real) and threshold > 0):
        raise ModelError(f"threshold must be a positive number, not {threshold!r}.")
    return threshold and float(threshold)


def _shaped(points: Floats, reals: Reals, shape: tuple[int, ...]) -> Any:
    if reals.manifold and not shape:
        points = np.array(reals.manifold.of(*points.ravel().tolist()).normalised().parts)
    elif reals.manifold:
        points = reals.manifold(points.reshape(shape + reals.axes)).normalised().values
    return plain(points.reshape(shape + reals.axes))
