"""Observations as arrays: state positions, likelihoods and real values."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from factorgraphs.arrays import Codes, Floats, Ints, starts
from factorgraphs.errors import ModelError
from factorgraphs.model import frames
from factorgraphs.model.catalog import Catalog
from factorgraphs.model.factors import LOG_RULE, are_sound_logs
from factorgraphs.model.numeric import by_label, numbers
from factorgraphs.model.states import UNOBSERVED
from factorgraphs.model.variables import Variable


def are_all_sound(logs: Floats) -> bool:
    """Two reductions settle it, unless there is a zero weight."""
    return bool(
        logs.max(initial=0) <= 1e200 and (logs.min(initial=0) >= -1e200 or are_sound_logs(logs).all())
    )


class Likelihood:
    """Soft evidence: a weight for each state, multiplied into the model as it stands.

    Give the weights or their logs, as an array with the states last, or as a mapping from every state.
    """

    def __init__(
        self,
        weights: ArrayLike | Mapping[Any, float] | None = None,
        *,
        log: ArrayLike | Mapping[Any, float] | None = None,
    ) -> None:
        if (weights is None) == (log is None):
            raise ModelError("Likelihood takes either weights or log=.")
        given = by_label(log if weights is None else weights)
        self._states = list(given) if isinstance(given, Mapping) else None
        array = numbers(list(given.values()) if isinstance(given, Mapping) else given, "Likelihood")
        with np.errstate(divide="ignore", invalid="ignore"):
            self._logs: Floats = array if weights is None else np.log(array)
        if not are_all_sound(self._logs):
            raise ModelError(f"A Likelihood's weights must be finite and not negative. {LOG_RULE}.")

    def logs_for(self, variable: Variable) -> Floats:
        """The log weights, shaped `(variable.size, states)`."""
        logs, count = self._logs, variable.cardinality
        if self._states is not None:
            places = [variable.declaration.states.position(state, variable.name) for state in self._states]
            if sorted(places) != list(range(count)):
                raise ModelError(f"The Likelihood of {variable.name!r} must weigh each of its states once.")
            logs = logs[np.argsort(places)]
        shape = (*variable.shape, count)
        if logs.shape not in (shape, (count,)):
            raise ModelError(f"The Likelihood of {variable.name!r} needs shape {shape}, not {logs.shape}.")
        return (logs if logs.shape == shape else np.broadcast_to(logs, shape)).reshape(-1, count)

    def __repr__(self) -> str:
        return f"Likelihood(log={np.array2string(self._logs, separator=', ', precision=4)})"


class Soft(NamedTuple):
    """Log likelihoods. Those of `variables[i]` are `logs[start[i]:start[i + 1]]`, a column for each row."""

    variables: Ints
    start: Ints
    logs: Floats

    def followed_by(self, other: "Soft") -> "Soft":
        start = np.append(self.start, self.start[-1] + other.start[1:])
        return Soft(np.append(self.variables, other.variables), start, np.vstack([self.logs, other.logs]))


NO_SOFT = Soft(np.empty(0, np.int64), np.zeros(1, np.int64), np.empty((0, 1)))


class Measured(NamedTuple):
    """Observed components of real variables. `values` is `(columns, rows)`, with NaN for unobserved."""

    columns: Ints
    values: Floats


NOT_MEASURED = Measured(np.empty(0, np.int64), np.empty((0, 1)))


@dataclass(slots=True)
class Evidence:
    """Observations for one or more rows. A variable that appears twice must satisfy both."""

    variables: Ints
    codes: Codes
    """Shaped `(variables, rows)`."""
    soft: Soft | None = None
    layout: frames.Layout | None = None
    """The frame that the rows came from. None for a single case."""
    measured: Measured = NOT_MEASURED

    @property
    def rows(self) -> int:
        return int(self.codes.shape[1])

    def part(self, rows: slice | Ints) -> "Evidence":
        """Some of the rows."""

        def of(array: Any) -> Any:
            return np.ascontiguousarray(array[:, rows]) if len(array) else array

        soft = self.soft and self.soft._replace(logs=of(self.soft.logs))
        measured = self.measured._replace(values=of(self.measured.values))
        return Evidence(
            self.variables, np.ascontiguousarray(self.codes[:, rows]), soft, self.layout, measured
        )

    def case(self, row: int) -> "Evidence":
        """One row, without what it leaves unobserved."""
        one = self.part(slice(row, row + 1))
        seen, known = one.codes[:, 0] != UNOBSERVED, ~np.isnan(one.measured.values[:, 0])
        measured = Measured(one.measured.columns[known], one.measured.values[known])
        return Evidence(self.variables[seen], one.codes[seen], one.soft, None, measured)

    def rows_by_pattern(self) -> list[Ints]:
        """The rows, grouped by which cells they have."""
        seen = [np.ones((1, self.rows), bool), self.codes != UNOBSERVED]
        seen += [~np.isnan(self.measured.values)] * bool(len(self.measured.columns))
        _, which, counts = np.unique(
            np.packbits(np.vstack(seen), axis=0), axis=1, return_inverse=True, return_counts=True
        )
        return np.split(np.argsort(which.ravel(), kind="stable"), counts.cumsum()[:-1])

    @property
    def count(self) -> int:
        """How many observations a single case has."""
        return len(self.touched()) + len(self.measured.columns)

    def only(self, chosen: Sequence[int]) -> "Evidence":
        """Some of the observations of a single case, numbered as `describe` lists them."""
        soft = self.soft or NO_SOFT
        first_soft, first_real = len(self.variables), len(self.variables) + len(soft.variables)
        hard = [i for i in chosen if i < first_soft]
        parts = [
            (soft.variables[i : i + 1], soft.logs[None, soft.start[i] : soft.start[i + 1]])
            for i in (i - first_soft for i in chosen if first_soft <= i < first_real)
        ]
        real = [i - first_real for i in chosen if i >= first_real]
        measured = Measured(self.measured.columns[real], self.measured.values[real])
        return Evidence(self.variables[hard], self.codes[hard], stack_soft(parts), None, measured)

    def describe(self, catalog: Catalog) -> Iterator[tuple[str, Any]]:
        """The names and values of a single case's observations: the hard ones, the soft, then the real."""
        for variable_id, code in zip(self.variables.tolist(), self.codes[:, 0].tolist(), strict=True):
            variable = catalog.element(variable_id)
            yield variable.name, variable.declaration.states.labels[code]
        soft = self.soft or NO_SOFT
        for i, name in enumerate(catalog.names(soft.variables)):
            yield name, Likelihood(log=soft.logs[soft.start[i] : soft.start[i + 1], 0])
        columns, values = self.measured
        yield from zip(catalog.column_names(columns), values[:, 0].tolist(), strict=True)

    def touched(self) -> Ints:
        """The discrete variables with hard or soft evidence."""
        return self.variables if self.soft is None else np.concatenate([self.variables, self.soft.variables])


def stack_soft(parts: Sequence[tuple[Ints, Floats]]) -> Soft | None:
    """Join ids with their logs, shaped `(ids, states, rows)`."""
    if not parts:
        return None
    if len(parts) == 1 and parts[0][1].flags.writeable:
        (ids, logs), (count, states, rows) = parts[0], parts[0][1].shape
        start = np.arange(0, (count + 1) * states, states)
        return Soft(ids, start, np.ascontiguousarray(logs).reshape(count * states, rows))
    lengths = np.concatenate([np.full(len(ids), logs.shape[1]) for ids, logs in parts])
    stacked = np.concatenate([logs.reshape(len(ids) * logs.shape[1], logs.shape[2]) for ids, logs in parts])
    return Soft(np.concatenate([ids for ids, _ in parts]), starts(lengths), np.ascontiguousarray(stacked))
