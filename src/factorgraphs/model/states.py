"""The states of a discrete variable, and how a user's value is matched to one."""

import contextlib
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factorgraphs.arrays import Codes
from factorgraphs.errors import ModelError, did_you_mean, listing

UNOBSERVED = -1
MAX_STATES = 10_000_000


def is_missing(value: object) -> bool:
    """None, NaN, and the missing values of NumPy and pandas."""
    if isinstance(value, float | np.floating):
        return bool(value != value)
    if type(value) is np.ndarray and not value.shape:
        return is_missing(value[()])
    return value is None or type(value).__name__ in ("NAType", "NaTType", "MaskedConstant")


class Numerals(Sequence[str]):
    """The labels "0", "1", ... of formats that only count their states, made on demand."""

    def __init__(self, count: int) -> None:
        self._numbers = range(count)

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        found = self._numbers[index]
        return tuple(map(str, found)) if isinstance(found, range) else str(found)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Numerals) and self._numbers == other._numbers

    def __hash__(self) -> int:
        return hash(self._numbers)


class States:
    """Labels in their declared order."""

    def __init__(self, states: int | Iterable[Hashable], owner: str) -> None:
        self.labels: Sequence[Any]
        if type(states) is list and set(map(type, states)) == {str} and len(set(states)) == len(states):
            self.labels = tuple(states)
        elif isinstance(states, Numerals):
            self.labels = states
        elif isinstance(states, Integral):
            if not 1 <= int(states) <= MAX_STATES:
                raise ModelError(f"{owner!r} needs between 1 and {MAX_STATES:,} states, not {states}.")
            self.labels = range(int(states))
        elif isinstance(states, str | set | frozenset) or not isinstance(states, Iterable):
            raise ModelError(f"The states of {owner!r} must be a count or an ordered list, not {states!r}.")
        else:
            self.labels = tuple(s.item() if isinstance(s, np.generic) else s for s in states)
            self._check_labels(owner)
        self.count = len(self.labels)

    def _check_labels(self, owner: str) -> None:
        if not self.labels:
            raise ModelError(f"{owner!r} needs at least one state.")
        for label in self.labels:
            if is_missing(label) or not isinstance(label, Hashable):
                raise ModelError(f"{label!r} cannot be a state of {owner!r}; write it as text.")
        if min(len(set(self.labels)), len(set(map(str, self.labels)))) < len(self.labels):
            raise ModelError(f"{owner!r} lists a state twice: {listing(map(repr, self.labels), 20)}.")

    def __len__(self) -> int:
        return len(self.labels)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, States) and self.labels == other.labels

    def __hash__(self) -> int:
        return len(self.labels)

    @cached_property
    def positions(self) -> dict[Hashable, int]:
        """The position of each label, and of its text."""
        by_text: dict[Hashable, int] = {str(label): i for i, label in enumerate(self.labels)}
        return by_text | {label: i for i, label in enumerate(self.labels)}

    @cached_property
    def array(self) -> NDArray[Any]:
        """The labels, with a native dtype where they are all of one plain type."""
        if len(kinds := set(map(type, self.labels))) == 1 and kinds <= {str, int, bool, float}:
            return np.array(self.labels)
        return np.fromiter(self.labels, object, len(self.labels))

    def position(self, value: object, owner: str) -> int:
        """The state that equals `value` or has the same text. A label is never read as a position."""
        if isinstance(value, np.ndarray) and value.ndim == 0:
            value = value.item()
        positions = self.positions
        with contextlib.suppress(KeyError, TypeError):
            return positions[value]
        spellings = [str(value)]
        # Frames turn integers with gaps into floats, widen float32, and turn TRUE and FALSE into booleans.
        if isinstance(value, float | np.floating) and float(value).is_integer():
            spellings.append(str(int(value)))
        elif isinstance(value, float) and abs(value) < 1e38 and float(np.float32(value)) == value:
            spellings.append(str(np.float32(value)))
        elif isinstance(value, bool | np.bool_):
            spellings += [str(value).upper(), str(value).lower()]
        for text in spellings:
            if text in positions:
                return positions[text]
        raise ModelError(
            f"{owner!r} has no state {value!r}; its states are {listing(map(repr, self.labels))}."
            + did_you_mean(str(value), map(str, self.labels))
        )

    def code(self, value: object, owner: str) -> int:
        return UNOBSERVED if is_missing(value) else self.position(value, owner)

    def codes(self, values: NDArray[Any], owner: str) -> Codes:
        """`code` for a whole array, which may be masked."""
        codes = np.full(values.shape, UNOBSERVED, np.int32)
        seen = ~np.ma.getmaskarray(values)
        shown = np.asarray(values)[seen]
        if shown.dtype == object:
            codes[seen] = [self.code(value, owner) for value in shown]
        else:
            distinct, which = np.unique(shown, return_inverse=True)
            codes[seen] = np.array([self.code(value, owner) for value in distinct.tolist()], np.int32)[which]
        return codes
