"""Conditional probability tables."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from factorgraphs.arrays import Flags, Floats
from factorgraphs.errors import ModelError
from factorgraphs.model.factors import Entries, Factor, numbers, state_positions
from factorgraphs.model.variables import Variable, as_variables

_FLOAT32_SLACK = 1e-6
_MOST_SLACK = 0.025


class BadRow(ModelError):
    """A row that does not sum to 1. `index` locates it, so that a reader can name its line."""

    index: tuple[int, ...] = ()


class Categorical(Factor):
    """The distribution of `child` for each configuration of the parents in `given`.

    `probs` is an array with the child's axis last, a mapping from parent states (tuples, for several
    parents) to rows, or a function of the parent states that returns a row. A row is a sequence in the
    order of the child's states, or a mapping from them. Rows that miss 1 only by rounding are normalised.
    """

    is_conditional = True

    def __init__(
        self,
        child: Variable,
        probs: ArrayLike | Mapping[Any, Any] | Callable[..., Any],
        given: Variable | Iterable[Variable] = (),
    ) -> None:
        super().__init__((*as_variables(given), child))
        if callable(probs):
            rows = [self._row(probs(*states)) for states in self._configurations(self.parents)]
            probs = np.reshape(rows, self.table_shape)
        elif isinstance(probs, Mapping):
            probs = self._rows_by_key(probs) if self.parents else self._row(probs)
        self._entries = Entries(self._normalised(self._checked(probs, False)), False)

    @property
    def child(self) -> Variable:
        return self.scope[-1]

    @property
    def parents(self) -> tuple[Variable, ...]:
        return self.scope[:-1]

    @property
    def title(self) -> str:
        given = " | " + ", ".join(parent.name for parent in self.parents) if self.parents else ""
        return f"Categorical({self.child.name}{given})"

    def entries(self) -> Entries:
        return self._entries

    def _row(self, row: Any) -> Floats:
        if isinstance(row, Mapping):
            row = [value for _, value in sorted(self._keyed((self.child,), row).items())]
        array = numbers(row, self.title)
        if array.shape != (self.child.cardinality,):
            raise ModelError(f"{self.title} needs rows of {self.child.cardinality} numbers, not {row!r}.")
        return array

    def _rows_by_key(self, rows: Mapping[Any, Any]) -> Floats:
        in_order = sorted(self._keyed(self.parents, rows).items())
        return np.reshape([self._row(row) for _, row in in_order], self.table_shape)

    def _keyed(self, variables: Sequence[Variable], given: Mapping[Any, Any]) -> dict[tuple[int, ...], Any]:
        """`given`, keyed by table index, once every configuration is known to appear once."""
        keyed = {state_positions(variables, key, self.title): value for key, value in given.items()}
        if len(keyed) < len(given):
            raise ModelError(f"{self.title} lists the same states twice.")
        for index in np.ndindex(*(variable.cardinality for variable in variables)):
            if index not in keyed:
                states = (f"{v.name}={v.states[i]}" for v, i in zip(variables, index, strict=True))
                raise ModelError(f"{self.title} has nothing for {', '.join(states)}.")
        return keyed

    def _normalised(self, table: Floats) -> Floats:
        with np.errstate(over="ignore"):
            sums = table.sum(axis=-1, keepdims=True)
        miss = abs(sums - 1)
        if miss.size and miss.max() > _FLOAT32_SLACK:
            suspect = miss[..., 0] > _FLOAT32_SLACK
            off = np.flatnonzero(~_explained_by_rounding(table[suspect], miss[suspect][:, 0]))
            if off.size:
                index = tuple(map(int, np.argwhere(suspect)[off[0]]))
                place = f" for {self._place(index, table.ndim)}" if index else ""
                error = BadRow(f"In {self.title}, the row{place} sums to {sums[index][0]:.10g}, not 1.")
                error.index = index
                raise error
        normalised: Floats = table / sums
        normalised.flags.writeable = False
        return normalised


def _explained_by_rounding(rows: Floats, miss: Floats) -> Flags:
    """Whether each row is within half a unit in the last place of each entry.

    Zero is exact, and other entries count as having two decimals at least: 0.33 three times passes,
    0.5 and 0.4 do not.
    """
    rows = np.minimum(rows, 2)
    slack = np.zeros_like(rows)
    for decimals in range(7, 1, -1):
        slack[abs(rows.round(decimals) - rows) <= 1e-7 * rows] = 0.5 * 10.0**-decimals
    explained: Flags = miss < np.minimum((slack * (rows > 0)).sum(axis=1), _MOST_SLACK) - 1e-12
    return explained
