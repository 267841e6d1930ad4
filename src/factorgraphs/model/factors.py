"""What every kind of factor provides, and the plain tables."""

import copy
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from factorgraphs.arrays import Flags, Floats, Ints
from factorgraphs.errors import ModelError
from factorgraphs.model.numeric import numbers
from factorgraphs.model.variables import Scoped, Variable
from factorgraphs.runtime import limits

LOG_RULE = "Logs must be -inf or between -1e200 and 1e200"


class Entries(NamedTuple):
    """Tables shaped `(*batch, *states)`, whose batch axes broadcast to the factor's shape."""

    array: Floats
    are_logs: bool

    def logs(self) -> Floats:
        with np.errstate(divide="ignore"):
            return self.array if self.are_logs else np.log(self.array)


class Factor(Scoped, ABC):
    """A group of like factors: one for each element of the broadcast scope. Factors never change."""

    is_conditional = False
    """Whether each table is a normalised distribution of the last variable given the others."""

    @abstractmethod
    def entries(self) -> Entries:
        """The factor as tables."""

    def validate(self) -> None:
        """Called by `add`. Raises `ModelError` if this cannot be part of a graph."""

    @property
    def values(self) -> Floats:
        """The tables, with axes in the order of the scope."""
        entries = self.entries()
        return np.exp(entries.array) if entries.are_logs else entries.array

    @property
    def log_values(self) -> Floats:
        return self.entries().logs()

    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes of the stored parameters."""
        array = self.entries().array
        return array.shape[: array.ndim - len(self.scope)]

    def table_numbers(self) -> Ints:
        """For each factor of the group, which of the stored tables it uses."""
        batch = self.batch_shape()
        return np.broadcast_to(np.arange(math.prod(batch)).reshape(batch), self.shape)

    def repeated(self, scope: Sequence[Variable], count: int) -> "Factor":
        """The same group `count` times along a new leading axis, on these variables. No table is copied."""
        twin = copy.copy(self)
        twin.scope, twin.shape = tuple(scope), (count, *self.shape)
        return twin

    def __repr__(self) -> str:
        return f"<{self.title}{f' of shape {self.shape}' if self.shape else ''}>"

    def _checked(self, table: ArrayLike, are_logs: bool) -> Floats:
        """A private, read-only copy of `table`, once its shape and numbers are known to be sound."""
        array = numbers(table, self)
        table_shape = self.table_shape
        if array.shape != table_shape:
            self._check_batch_axes(array.shape, table_shape)
        is_sound = are_sound_logs(array) if are_logs else (array >= 0) & (array < math.inf)
        if not is_sound.all():
            index = tuple(np.argwhere(~is_sound)[0])
            rule = LOG_RULE if are_logs else "Values must be finite and not negative"
            raise ModelError(f"{self.title} has {array[index]} at {self._place(index, array.ndim)}. {rule}.")
        array.flags.writeable = False
        return array

    def _check_batch_axes(self, shape: tuple[int, ...], table_shape: tuple[int, ...]) -> None:
        split = max(len(shape) - len(table_shape), 0)
        batch = shape[:split]
        broadcasts = len(batch) <= len(self.shape) and all(
            length in (1, wanted) for length, wanted in zip(batch[::-1], self.shape[::-1], strict=False)
        )
        if shape[split:] != table_shape or not broadcasts:
            each = f", or {self.shape + table_shape} for a table each" if self.shape else ""
            raise ModelError(f"{self.title} needs a table of shape {table_shape}{each}, not {shape}.")

    def _place(self, index: Sequence[int], ndim: int) -> str:
        """Leading indices into an array of `ndim` axes, in the user's names."""
        split = ndim - len(self.scope)
        parts = [f"table {list(map(int, index[:split]))}"] if split else []
        for variable, state in zip(self.scope, index[split:], strict=False):
            parts.append(f"{variable.name}={variable.declaration.states.labels[state]}")
        return ", ".join(parts)

    def _configurations(self, variables: Sequence[Variable]) -> Iterable[tuple[Any, ...]]:
        """Every combination of labels, the last variable's varying fastest."""
        self._require_room()
        return itertools.product(*(variable.declaration.states.labels for variable in variables))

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

    def _require_room(self) -> None:
        limits.require(8 * math.prod(map(float, self.table_shape)), f"The table of {self.title}")

    def _tabulate(self, function: Callable[..., Any]) -> Floats:
        results = numbers([function(*states) for states in self._configurations(self.scope)], self.title)
        if results.ndim > 1:
            raise ModelError(f"The function of {self.title} must return one number.")
        return results.reshape(self.table_shape)


class Table(Factor):
    """Non-negative weights, given as `values` or as natural logs.

    Either may be an array whose last axes follow `scope`, or a function of the states.
    """

    def __init__(
        self,
        scope: Variable | Iterable[Variable],
        values: ArrayLike | Callable[..., float] | None = None,
        *,
        log: ArrayLike | Callable[..., float] | None = None,
    ) -> None:
        super().__init__(scope)
        given = log if values is None else values
        if given is None or (values is not None and log is not None):
            raise ModelError(f"{self.title} takes either values or log=.")
        table = self._tabulate(given) if callable(given) else given
        self._entries = Entries(self._checked(table, log is not None), log is not None)

    def entries(self) -> Entries:
        return self._entries


class Indicator(Factor):
    """A hard constraint: 1 where the states are allowed and 0 elsewhere.

    `allowed` is a test on the states, a boolean table, or a list of the allowed tuples (of states, for one
    variable).
    """

    def __init__(
        self, scope: Variable | Iterable[Variable], allowed: Callable[..., object] | Iterable[Any]
    ) -> None:
        super().__init__(scope)
        if callable(allowed):
            table = self._tabulate(lambda *states: bool(allowed(*states)))
        elif not isinstance(allowed, Iterable) or isinstance(allowed, str):
            raise ModelError(f"{self.title} takes a function, a boolean table or a list, not {allowed!r}.")
        elif self._is_mask(allowed):
            table = numbers(allowed, self)
        else:
            self._require_room()
            table = np.zeros(self.table_shape)
            for states in allowed:
                table[state_positions(self.scope, states, self.title)] = 1
        self._entries = Entries(self._checked(table, False), False)

    def _is_mask(self, allowed: Any) -> bool:
        if isinstance(allowed, np.ndarray):
            if allowed.dtype != bool and allowed.shape == self.table_shape and np.isin(allowed, (0, 1)).all():
                raise ModelError(
                    f"For {self.title}, an array of 0 and 1 could be a table or a list of states. "
                    "Use .astype(bool) for the one, or .tolist() for the other."
                )
            return bool(allowed.dtype == bool)
        while isinstance(allowed, list | tuple | np.ndarray) and len(allowed):
            allowed = allowed[0]
        states = (state for variable in self.scope for state in variable.states)
        return isinstance(allowed, bool | np.bool_) and not any(
            str(s).lower() in ("true", "false") for s in states
        )

    def entries(self) -> Entries:
        return self._entries


def state_positions(variables: Sequence[Variable], states: Any, owner: str) -> tuple[int, ...]:
    """The table index of one state for each variable. A single variable's needs no tuple."""
    several = isinstance(states, tuple | list | np.ndarray)
    if len(variables) == 1 and (not several or len(states) != 1):
        states = (states,)
    elif not several or len(states) != len(variables):
        raise ModelError(f"{owner} needs one state for each of {len(variables)} variables, not {states!r}.")
    return tuple(v.declaration.states.position(s, v.name) for v, s in zip(variables, states, strict=True))


def require_same_states(factor: Factor) -> None:
    first = factor.scope[0]
    for variable in factor.scope:
        if variable.declaration.states != first.declaration.states and variable.states != first.states:
            raise ModelError(
                f"{factor.title} needs the same states in the same order, "
                f"and those of {variable.name!r} and {first.name!r} differ."
            )


def are_sound_logs(logs: Floats) -> Flags:
    """The bound keeps any sum of them finite."""
    is_sound: Flags = (abs(logs) <= 1e200) | (logs == -math.inf)
    return is_sound
