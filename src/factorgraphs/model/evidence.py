"""From what a user observed to arrays of state positions and likelihoods."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from factorgraphs.arrays import Codes, Floats, Ints, starts
from factorgraphs.errors import ModelError
from factorgraphs.model import frames
from factorgraphs.model.factors import LOG_RULE, are_sound_logs, by_label, numbers
from factorgraphs.model.states import UNOBSERVED
from factorgraphs.model.variables import Catalog, Variable
from factorgraphs.runtime.threads import parallel_map

_MANY_ROWS = 20_000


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
        if not are_sound_logs(self._logs).all():
            raise ModelError(f"A Likelihood's weights must be finite and not negative. {LOG_RULE}.")

    def logs_for(self, variable: Variable) -> Floats:
        """The log weights, shaped `(variable.size, states)`."""
        logs, count = self._logs, variable.cardinality
        if self._states is not None:
            places = [variable.declaration.domain.position(state, variable.name) for state in self._states]
            if sorted(places) != list(range(count)):
                raise ModelError(f"The Likelihood of {variable.name!r} must weigh each of its states once.")
            logs = logs[np.argsort(places)]
        shape = (*variable.shape, count)
        if logs.shape not in (shape, (count,)):
            raise ModelError(f"The Likelihood of {variable.name!r} needs shape {shape}, not {logs.shape}.")
        return np.broadcast_to(logs, shape).reshape(-1, count)

    def __repr__(self) -> str:
        return f"Likelihood(log={np.array2string(self._logs, separator=', ', precision=4)})"


class Soft(NamedTuple):
    """Log likelihoods. Those of `variables[i]` are `logs[start[i]:start[i + 1]]`, a column for each row."""

    variables: Ints
    start: Ints
    logs: Floats


NO_SOFT = Soft(np.empty(0, np.int64), np.zeros(1, np.int64), np.empty((0, 1)))


@dataclass(slots=True)
class Evidence:
    """Observations for one or more rows. A variable that appears twice must satisfy both."""

    variables: Ints
    codes: Codes
    """Shaped `(variables, rows)`."""
    soft: Soft | None = None
    layout: frames.Layout | None = None
    """The frame that the rows came from. None for a single case."""

    @property
    def rows(self) -> int:
        return int(self.codes.shape[1])

    def case(self, row: int) -> "Evidence":
        """One row, without the variables that it leaves unobserved."""
        seen = self.codes[:, row] != UNOBSERVED
        soft = self.soft and self.soft._replace(logs=self.soft.logs[:, row : row + 1].copy())
        return Evidence(self.variables[seen], self.codes[seen, row].reshape(-1, 1), soft)

    def only(self, chosen: Sequence[int]) -> "Evidence":
        """Some of the observations of a single case, numbered as `describe` lists them."""
        count = len(self.variables)
        hard = [i for i in chosen if i < count]
        soft = self.soft or NO_SOFT
        parts = [
            (soft.variables[i : i + 1], soft.logs[None, soft.start[i] : soft.start[i + 1]])
            for i in (i - count for i in chosen if i >= count)
        ]
        return Evidence(self.variables[hard], self.codes[hard], _stack_soft(parts))

    def describe(self, catalog: Catalog) -> Iterator[tuple[str, Any]]:
        """The names and values of a single case's observations: the hard ones, then the soft."""
        for variable_id, code in zip(self.variables.tolist(), self.codes[:, 0].tolist(), strict=True):
            variable = catalog.element(variable_id)
            yield variable.name, variable.declaration.domain.labels[code]
        soft = self.soft or NO_SOFT
        for i, name in enumerate(catalog.names(soft.variables)):
            yield name, Likelihood(log=soft.logs[soft.start[i] : soft.start[i + 1], 0])

    def touched(self) -> Ints:
        """The variables with hard or soft evidence."""
        return self.variables if self.soft is None else np.concatenate([self.variables, self.soft.variables])


def read_evidence(catalog: Catalog, evidence: Any, threads: int | None = None) -> Evidence:
    """A mapping is one case, and a pandas or polars frame is a batch."""
    if evidence is None or type(evidence) is dict:
        return read_case(catalog, evidence or {})
    if layout := frames.layout_of(evidence):
        return _read_frame(catalog, evidence, layout, threads)
    return read_case(catalog, evidence)


def read_case(catalog: Catalog, case: Mapping[Any, Any]) -> Evidence:
    if not hasattr(case, "items"):
        raise ModelError(
            f"Evidence must be a dict (or a pandas or polars DataFrame of cases), not {type(case).__name__}."
        )
    ids: list[int] = []
    codes: list[int] = []
    arrays: list[tuple[Ints, Codes]] = []
    soft: list[tuple[Ints, Floats]] = []
    few_labels = catalog.few_labels
    for key, value in case.items():
        if type(value) is str and (known := few_labels.get(key)) and value in known[1]:
            ids.append(known[0])
            codes.append(known[1].index(value))
            continue
        variable = catalog.resolve(key)
        if isinstance(value, Likelihood):
            soft.append((catalog.ids(variable).ravel(), value.logs_for(variable)[..., None]))
        elif variable.shape:
            arrays.append(_read_array(catalog, variable, value))
        elif (code := variable.declaration.domain.code(value, variable.name)) != UNOBSERVED:
            ids.append(catalog.first_id(variable) + int(variable.positions))
            codes.append(code)
    all_ids, all_codes = np.array(ids, np.int64), np.array(codes, np.int32)
    if arrays:
        all_ids = np.concatenate([all_ids, *(part for part, _ in arrays)])
        all_codes = np.concatenate([all_codes, *(part for _, part in arrays)])
    return Evidence(all_ids, all_codes.reshape(-1, 1), _stack_soft(soft))


def _read_array(catalog: Catalog, variable: Variable, values: Any) -> tuple[Ints, Codes]:
    if not isinstance(values, np.ndarray):
        # As objects, or NumPy would turn a NaN among labels into the text "nan".
        has_masks = isinstance(values, list | tuple) and any(map(np.ma.isMaskedArray, values))
        values = np.ma.array(values, dtype=object) if has_masks else np.array(values, object)
    if values.shape not in ((), variable.shape):
        raise ModelError(
            f"The evidence on {variable.name!r} needs shape {variable.shape}, not {values.shape}."
        )
    codes = np.broadcast_to(variable.declaration.domain.codes(values, variable.name), variable.shape)
    seen = codes != UNOBSERVED
    return catalog.ids(variable)[seen], codes[seen]


def _stack_soft(parts: Sequence[tuple[Ints, Floats]]) -> Soft | None:
    """Join ids with their logs, shaped `(ids, states, rows)`."""
    if not parts:
        return None
    lengths = np.concatenate([np.full(len(ids), logs.shape[1]) for ids, logs in parts])
    stacked = np.concatenate([logs.reshape(len(ids) * logs.shape[1], logs.shape[2]) for ids, logs in parts])
    return Soft(np.concatenate([ids for ids, _ in parts]), starts(lengths), np.ascontiguousarray(stacked))


def _read_frame(catalog: Catalog, frame: Any, layout: frames.Layout, threads: int | None) -> Evidence:
    variables = [catalog.resolve(name) for name in frame.columns]
    codes = np.empty((len(variables), len(frame)), np.int32)

    def read_column(i: int) -> Floats | None:
        return _read_column(variables[i], *frames.factorize(frame, i), layout, codes[i])

    logs = parallel_map(read_column, range(len(variables)), threads if len(frame) > _MANY_ROWS else 1)
    soft = [
        (catalog.ids(v).ravel(), each) for v, each in zip(variables, logs, strict=True) if each is not None
    ]
    return Evidence(catalog.flat_ids(variables), codes, _stack_soft(soft), layout)


def _read_column(
    variable: Variable, which: Any, distinct: list[Any], layout: frames.Layout, codes: Codes
) -> Floats | None:
    """Fill in `codes`, and return the column's log likelihoods if it has any."""
    if variable.shape:
        example = variable.declaration.element_name(0)
        raise ModelError(
            f"{variable.name!r} is an array. Give each element a column, named like {example!r}."
        )
    # One more entry at the end serves the missing cells, whose number is -1.
    distinct_codes = np.full(len(distinct) + 1, UNOBSERVED, np.int32)
    distinct_logs = None
    for j, value in enumerate(distinct):
        if isinstance(value, Likelihood):
            if distinct_logs is None:
                distinct_logs = np.zeros((variable.cardinality, len(distinct) + 1))
            distinct_logs[:, j] = value.logs_for(variable)[0]
            continue
        try:
            distinct_codes[j] = variable.declaration.domain.code(value, variable.name)
        except ModelError as error:
            raise ModelError(f"{layout.row_name(int((which == j).argmax()))}: {error}") from None
    codes[:] = distinct_codes[which]
    return None if distinct_logs is None else distinct_logs[None, :, which]
