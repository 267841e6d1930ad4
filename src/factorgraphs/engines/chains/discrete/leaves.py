"""What hangs on a chain's steps: unary weights, and arrays of children that have no other factor."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Codes, Flags, Floats, Ints
from factorgraphs.engines.chains.discrete.normals import Normals, inverse, log_peaks, mixed
from factorgraphs.model.assignments import Assigned
from factorgraphs.model.equations import GaussianFactor
from factorgraphs.model.factors import Factor


class Term(NamedTuple):
    """Step `steps[i]` gains the log weights `logs[rows[i]]`. None stands for all steps, or rows, in order."""

    steps: Ints | None
    logs: Floats
    rows: Codes | None = None

    def each(self) -> Floats:
        return self.logs if self.rows is None else self.logs.take(self.rows, axis=0)


def merge(terms: list[Term], count: int, size: int) -> tuple[Floats, Codes]:
    """Logs, and a row of them for each of `count` steps. Steps share rows as far as one term lets them."""
    logs, rows, rest = np.zeros((1, size)), None, []
    for term in terms:
        if rows is None and (term.steps is None or (len(term.steps) == count and are_distinct(term.steps))):
            term = term if len(term.logs) <= count else Term(term.steps, term.each())
            logs, rows = term.logs, np.arange(count, dtype=np.int32) if term.rows is None else term.rows
            if term.steps is not None:
                rows, listed = np.empty(count, np.int32), rows
                rows[term.steps] = listed
        else:
            rest.append(term)
    rows = np.zeros(count, np.int32) if rows is None else rows
    if not rest:
        return logs, rows
    is_touched = np.zeros(count, bool)
    for term in rest:
        is_touched[slice(None) if term.steps is None else term.steps] = True
    touched, rows = np.flatnonzero(is_touched), rows.copy()
    own = logs.take(rows[touched], axis=0)
    logs = logs[: 0 if len(touched) == count else None]
    rows[touched] = len(logs) + np.arange(len(touched))
    for term in rest:
        if term.steps is None:
            own += term.each()
        else:
            cells = (rows[term.steps].astype(np.int64) - len(logs))[:, None] * size + np.arange(size)
            np.add.at(own.reshape(-1), cells.ravel(), term.each().ravel())
    return np.concatenate([logs, own]) if len(logs) else own, rows


def are_distinct(steps: Ints) -> bool:
    return bool(np.bincount(steps).max(initial=0) <= 1)


def unless_in_order(steps: Ints, count: int) -> Ints | None:
    """None if these are all the steps in order."""
    return None if len(steps) == count and (steps[1:] > steps[:-1]).all() else steps


class _Children:
    """A whole declared array. Arrays here follow its ids; `seen` is the evidence, with one row."""

    def __init__(self, ids: slice, parents: Ints, step_count: int) -> None:
        self.ids, self.parents = ids, parents
        self.steps = unless_in_order(parents, step_count)


class Symbols(_Children):
    """Discrete children. `side` is their place in the scope, and `numbers` picks each one's table."""

    def __init__(
        self, ids: slice, parents: Ints, step_count: int, factor: Factor, side: int, numbers: Ints
    ) -> None:
        super().__init__(ids, parents, step_count)
        self._factor, self._side, self._numbers = factor, side, numbers

    @cached_property
    def _logs(self) -> Floats:
        """Shaped `(tables, 2 + symbols, states)`, with the maximum and the sum over the symbols first."""
        logs = self._factor.log_values.reshape(-1, *self._factor.table_shape)
        logs = logs.swapaxes(1, 2) if self._side else logs
        is_normalised = self._side and self._factor.is_conditional
        sums = np.zeros_like(logs[:, 0]) if is_normalised else np.logaddexp.reduce(logs, axis=1)
        return np.ascontiguousarray(np.hstack([logs.max(axis=1)[:, None], sums[:, None], logs]))

    def term(self, seen: Assigned, maximised: Flags | None, threads: int | None) -> Term:
        tables, width, size = self._logs.shape
        rows = seen.states[self.ids, 0] + np.int32(2)
        if maximised is not None:
            rows -= (rows == 1) & maximised[self.ids]
        if tables > 1:
            rows += width * self._numbers
        return Term(self.steps, self._logs.reshape(-1, size), rows)

    def marginals(self, seen: Assigned, probs: Floats, out: Floats) -> None:
        codes, logs = seen.states[self.ids, 0], self._logs
        np.equal(codes[:, None], np.arange(out.shape[1], dtype=np.int32), out=out, casting="unsafe")
        if len(unseen := np.flatnonzero(codes < 0)):
            logs = logs[self._numbers[unseen]] if len(logs) > 1 else logs
            given = np.exp(logs[:, 2:] - np.where(logs[:, 1:2] > -np.inf, logs[:, 1:2], 0))
            weights = probs[self.parents[unseen]]
            out[unseen] = (given @ weights[..., None])[..., 0] if len(logs) > 1 else weights @ given[0].T

    def complete(self, best: Assigned, states: Codes) -> None:
        codes = best.states[self.ids, 0]
        if len(unseen := np.flatnonzero(codes < 0)):
            codes[unseen] = self._logs[:, 2:].argmax(axis=1)[
                self._numbers[unseen], states[self.parents[unseen]]
            ]


class Readings(_Children):
    """Real children, with the same normals at every step."""

    def __init__(self, ids: slice, parents: Ints, step_count: int, normals: Normals, column: int) -> None:
        super().__init__(ids, parents, step_count)
        self._normals = normals
        self._columns = slice(column, column + len(parents) * normals.means.shape[1])

    @staticmethod
    def normals_of(factor: GaussianFactor) -> Normals | None:
        """None unless the factor is one set of proper conditionals, without a zero variance."""
        if not factor.is_conditional or np.prod(factor.batch_shape()) != 1:
            return None
        mixing, constants, variances, log_scale = (
            part[(0,) * len(factor.batch_shape())] for part in factor.rows()
        )
        if log_scale.any() or not ((variances > 0) & (variances < np.inf)).all():
            return None
        if not np.tril(mixing, -1).any():
            return Normals(constants, np.sqrt(variances))
        lower = inverse(mixing)
        return Normals((lower @ constants[..., None])[..., 0], lower * np.sqrt(variances)[:, None])

    def _values(self, assigned: Assigned) -> Floats:
        return assigned.values[self._columns, 0].reshape(len(self.parents), -1)

    def term(self, seen: Assigned, maximised: Flags | None, threads: int | None) -> Term:
        logs = self._normals.log_densities(self._values(seen), threads)
        if maximised is not None:
            for gap in self._normals.gaps(self._values(seen)):
                logs[gap.rows[maximised[self.ids][gap.rows]]] += log_peaks(gap.roots).sum(axis=1)
        return Term(self.steps, logs)

    def marginals(self, seen: Assigned, probs: Floats, out: Floats) -> None:
        dim = (values := self._values(seen)).shape[1]
        out[:, 0], out[:, 1 : 1 + dim], out[:, 1 + dim :] = 1, values, 0
        for gap in self._normals.gaps(values):
            mean, cov = mixed(probs[self.parents[gap.rows]], gap.means, gap.roots)
            free = np.flatnonzero(gap.missing)
            out[gap.rows[:, None], 1 + free] = mean
            out[gap.rows[:, None, None], 1 + dim + dim * free[:, None] + free] = cov

    def complete(self, best: Assigned, states: Codes) -> None:
        values = self._values(best)
        best.states[self.ids] = 0
        for gap in self._normals.gaps(values):
            chosen = gap.means[np.arange(len(gap.rows)), states[self.parents[gap.rows]]]
            values[np.ix_(gap.rows, gap.missing)] = chosen
