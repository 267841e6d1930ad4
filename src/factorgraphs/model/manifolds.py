"""Spaces that are only locally flat. A class is a manifold, and an instance is a point, or an array of them.

The same code serves floats, arrays and traced numbers, so it chooses with `np.where` and never with `if`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np

from factorgraphs.arrays import Floats
from factorgraphs.errors import ModelError
from factorgraphs.model.formulas import Symbol
from factorgraphs.model.numeric import numbers
from factorgraphs.model.tracing import traced_array


def split(values: Any) -> tuple[Any, ...]:
    """The components along the last axis."""
    if isinstance(values, list | tuple) and any(isinstance(value, Symbol) for value in values):
        return tuple(values)
    array = np.asarray(values)
    array = array if array.dtype == object else array.astype(float, copy=False)
    return tuple(array if array.ndim == 1 else np.moveaxis(array, -1, 0))


def join(*parts: Any) -> Any:
    """Components, as a last axis."""
    if all([isinstance(part, float) for part in parts]):  # noqa: C419
        return np.array(parts)
    if any(isinstance(part, Symbol) for part in parts):
        return traced_array(parts, (len(parts),))
    return np.stack(np.broadcast_arrays(*parts), axis=-1)


class Manifold(ABC):
    """A kind of your own gives `size`, `dim` and `retract`; and `local` if it is to take a `Prior`.

    A point is made from an array with a last axis of `size` numbers, or without that axis if `size` is 1.
    """

    size: ClassVar[int]
    """The numbers that store a point."""
    dim: ClassVar[int]
    """The numbers of a step."""
    __array_ufunc__ = None

    def __init__(self, values: Any) -> None:
        if isinstance(values, Manifold):
            if type(values) is not type(self):
                raise ModelError(f"Expected {type(self).__name__}, not {type(values).__name__}.")
            values = values.values
        is_traced = np.asarray(values, object if isinstance(values, Symbol) else None).dtype == object
        values = values if is_traced else numbers(values, type(self).__name__)
        if self.size > 1 and np.shape(values)[-1:] != (self.size,):
            raise ModelError(
                f"{type(self).__name__} needs a last axis of {self.size}, not shape {np.shape(values)}."
            )
        self.parts: Sequence[Any] = split(values) if self.size > 1 else (values,)
        """The stored numbers, one by one."""

    @classmethod
    def of(cls, *parts: Any) -> Self:
        """From the stored numbers, one by one."""
        point = cls.__new__(cls)
        point.parts = parts
        return point

    @classmethod
    def read(cls, given: Any) -> Self:
        """What a user gave as a value, checked and normalised. NaN stays."""
        return cls(given).normalised()

    @property
    def values(self) -> Any:
        return join(*self.parts) if self.size > 1 else self.parts[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats:
        return np.array(self.values, dtype)

    def normalised(self) -> Self:
        """The same point, with any drift off the manifold taken out."""
        return self

    @abstractmethod
    def retract(self, step: Any) -> Self:
        """The point that a small step, with a last axis of `dim`, leads to."""

    def local(self, other: Self) -> Any:
        """The step that leads to `other`."""
        raise ModelError(f"{type(self).__name__} needs a method local(other) for this.")

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({np.array2string(np.asarray(self.values), precision=6, separator=', ')})"
        )


class LieGroup(Manifold):
    """`a @ b` composes, and `a @ point` moves a point. A step d from x leads to x exp(d)."""

    @classmethod
    @abstractmethod
    def exp(cls, step: Any) -> Self: ...

    @abstractmethod
    def log(self) -> Any: ...

    @abstractmethod
    def inverse(self) -> Self: ...

    @abstractmethod
    def compose(self, other: Self) -> Self: ...

    def apply(self, point: Any) -> Any:
        raise ModelError(f"{type(self).__name__} does not act on points.")

    @classmethod
    def identity(cls) -> Self:
        return cls.exp(np.zeros(cls.dim))

    def __matmul__(self, other: Any) -> Any:
        if isinstance(other, Manifold) and type(other) is not type(self):
            raise ModelError(f"{type(self).__name__} cannot be composed with {type(other).__name__}.")
        return self.compose(other) if isinstance(other, type(self)) else self.apply(other)

    def between(self, other: Self) -> Self:
        """`other`, as seen from here."""
        return self.inverse().compose(other)

    def retract(self, step: Any) -> Self:
        return self.compose(self.exp(step))

    def local(self, other: Self) -> Any:
        return self.between(other).log()
