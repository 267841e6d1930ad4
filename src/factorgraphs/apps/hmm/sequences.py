"""From a user's observations, as one sequence or many, to steps laid end to end."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from factorgraphs.arrays import Floats, Ints, starts
from factorgraphs.errors import ModelError
from factorgraphs.model.frames import layout_of
from factorgraphs.model.observing import as_array
from factorgraphs.model.states import is_missing


class Sequences(NamedTuple):
    values: NDArray[Any]
    start: Ints
    form: Literal["one", "array", "list"]

    @property
    def lengths(self) -> Ints:
        return self.start[1:] - self.start[:-1]

    def by_step(self, array: NDArray[Any]) -> Any:
        """Something for each step, in the form that the observations had."""
        if self.form == "list":
            return [array[first:last] for first, last in pairwise(self.start.tolist())]
        if self.form == "array":
            return array.reshape(len(self.start) - 1, self.start[:2].max(), *array.shape[1:])
        return array

    def by_sequence(self, numbers: Floats) -> Any:
        return float(numbers[0]) if self.form == "one" else numbers.copy()


def read_sequences(data: Any, ndim: int, read: Callable[[NDArray[Any]], NDArray[Any]]) -> Sequences:
    """One observation has `ndim` axes. `read` checks and converts an array of them."""
    if isinstance(data, list | tuple) and _depth(data) == ndim + 2:
        are_plain = all(type(each) is np.ndarray and each.dtype.kind in "fiu" for each in data)
        if are_plain and len({(each.ndim, each.shape[1:]) for each in data}) == 1:
            values = read(np.concatenate(data))
        else:
            parts = [read(_one(each, ndim)) for each in data]
            if len({part.shape[1:] for part in parts if len(part)}) > 1:
                raise ModelError("The observations of all the sequences must have the same shape.")
            values = np.concatenate([part for part in parts if len(part)] or parts[:1])
        return Sequences(values, starts(np.array([len(each) for each in data], np.int64)), "list")
    if isinstance(data, list | tuple) or np.ndim(data) != ndim + 2:
        values = read(_one(data, ndim))
        return Sequences(values, np.array([0, len(values)]), "one")
    if layout_of(data):
        raise ModelError(
            "A frame holds one sequence of vectors, and these observations are scalars. Pass a column of it."
        )
    array = as_array(data)
    count, length = array.shape[:2]
    if not ndim and length == 1 < count:
        raise ModelError(
            f"Observations of shape {array.shape} could be one sequence or {count:,} of them. "
            "Use .ravel() for the one, or a list of sequences for the other."
        )
    values = read(array.reshape(count * length, *array.shape[2:]))
    return Sequences(values, np.arange(count + 1) * length, "array")


def _depth(data: Any) -> int:
    if not isinstance(data, list | tuple):
        return int(np.ndim(data))
    shown = (each for each in data if not is_missing(each) and not (type(each) is list and not each))
    return 1 + _depth(next(shown, data[0] if data else None))


def _one(sequence: Any, ndim: int) -> NDArray[Any]:
    if ndim and isinstance(sequence, list | tuple):  # A whole vector may be given as missing.
        width = next((len(each) for each in sequence if hasattr(each, "__len__") and np.ndim(each)), 0)
        sequence = [[None] * width if is_missing(each) else each for each in sequence]
    try:
        array = as_array(sequence)
    except ValueError as error:
        raise ModelError(f"The observations are not rectangular: {error}") from None
    if ndim and array.shape == (0,):
        return array.reshape(0, 0)
    if array.ndim != ndim + 1:
        wanted = "(steps, components)" if ndim else "(steps,)"
        raise ModelError(
            f"A sequence of observations needs shape {wanted}, not {array.shape}. "
            "Give many as a list, or as an array with one more axis."
        )
    return array


def with_width(values: NDArray[Any], width: int, what: str) -> NDArray[Any]:
    """Vectors, once they are known to have so many components. None at all may stand for missing ones."""
    if not values.shape[1]:
        return np.full((len(values), width), np.nan)
    if values.shape[1] != width:
        raise ModelError(f"Each observation needs {width} {what}, not {values.shape[1]}.")
    return values
