"""Array types, and helpers for ragged lists stored flat."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]
Flags: TypeAlias = NDArray[np.bool_]
Codes: TypeAlias = NDArray[np.int32]
"""Positions of states, with -1 for "not observed"."""
Records: TypeAlias = NDArray[Any]
"""A structured array. Kernels write `record["field"]`, which works compiled or not."""


class Ragged(NamedTuple):
    """Lists of integers, end to end: list `i` is `items[start[i]:start[i + 1]]`."""

    start: Ints
    items: Ints

    def row(self, i: int) -> Ints:
        return self.items[self.start[i] : self.start[i + 1]]

    def owners(self) -> Ints:
        """For each item, the list that holds it."""
        return np.repeat(np.arange(len(self.start) - 1), np.diff(self.start))


def starts(lengths: Ints) -> Ints:
    """Where each of these lengths begins when they are laid end to end, and then their total."""
    start = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(out=start[1:])
    return start


def singletons(items: Ints) -> Ragged:
    """Each item as a list of its own."""
    return Ragged(np.arange(len(items) + 1), items)


def chain(*parts: Ragged) -> Ragged:
    """The lists of all the parts, in order."""
    lengths = np.concatenate([part.start[1:] - part.start[:-1] for part in parts])
    return Ragged(starts(lengths), np.concatenate([part.items for part in parts]))
