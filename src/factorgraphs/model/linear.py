"""Linear expressions of real variables, such as `10 - crop` or `A @ x + b`.

An expression is shaped like its value and broadcasts as NumPy would. A vector's components are its last axis.
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from factorgraphs.arrays import Floats, Ints
from factorgraphs.errors import ModelError, listing
from factorgraphs.model.numeric import numbers

if TYPE_CHECKING:
    from factorgraphs.model.variables import Declaration

Array = TypeVar("Array", bound=NDArray[Any])

_ZERO, _ONE = np.broadcast_to(0.0, ()), np.broadcast_to(1.0, (1, 1))


class Term(NamedTuple):
    """The sum over k and c of `weights[..., k, c]` times component c of element `positions[..., k]`."""

    declaration: "Declaration"
    positions: Ints
    weights: Floats


class Arithmetic(ABC):
    """The operators that real variables and their expressions share."""

    __slots__ = ()
    __array_ufunc__ = None  # Makes NumPy leave `array * variable` to us.
    __pandas_priority__ = 5000

    @abstractmethod
    def linear(self) -> "Linear": ...

    def __add__(self, other: Any) -> "Linear":
        left, right = self.linear(), as_linear(other)
        shape = _common_shape(left.shape, right.shape)
        is_vector = left.is_vector or right.is_vector
        return Linear(left.terms + right.terms, left.constant + right.constant, shape, is_vector)

    def __mul__(self, other: Any) -> "Linear":
        this, scale = self.linear(), _constant(other)
        terms = tuple(Term(name, at, weights * scale[..., None, None]) for name, at, weights in this.terms)
        return Linear(terms, this.constant * scale, _common_shape(this.shape, scale.shape), this.is_vector)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Linear":
        this = self.linear()
        terms = tuple(Term(name, at, -weights) for name, at, weights in this.terms)
        return Linear(terms, -this.constant, this.shape, this.is_vector)

    def __pos__(self) -> "Linear":
        return self.linear()

    def __sub__(self, other: Any) -> "Linear":
        return self + -as_linear(other)

    def __rsub__(self, other: Any) -> "Linear":
        return as_linear(other) - self

    def __truediv__(self, other: Any) -> "Linear":
        if not (divisor := _constant(other)).all():
            raise ModelError("An expression cannot be divided by zero.")
        return self * (1 / divisor)

    def __rtruediv__(self, other: Any) -> "Linear":
        raise ModelError("An expression must be linear, so it cannot divide by a variable.")

    def __pow__(self, other: Any) -> "Linear":
        raise ModelError("An expression must be linear, so it cannot hold a power of a variable.")

    def __rmatmul__(self, other: Any) -> "Linear":
        """The matrix, or each of a stack of them, times the last axis."""
        this, matrix = self.linear(), _constant(other)
        if matrix.ndim == 1:
            return (matrix[None] @ this)[..., 0]
        if not matrix.ndim or matrix.shape[-1:] != this.shape[-1:]:
            raise ModelError(
                f"A matrix of shape {matrix.shape} cannot multiply values of shape {this.shape}."
            )
        shape = (*_common_shape(matrix.shape[:-2], this.shape[:-1]), matrix.shape[-2])
        constant = (matrix @ _stretched(this.constant, this.shape[-1], 0)[..., None])[..., 0]
        return Linear(tuple(_mixed(matrix, term) for term in this.terms), constant, shape, True)

    def __matmul__(self, other: Any) -> "Linear":
        matrix = _constant(other)
        return self.__rmatmul__(matrix if matrix.ndim < 2 else matrix.swapaxes(-1, -2))

    def sum(self) -> "Linear":
        """The sum along the last axis."""
        this = self.linear()
        return np.ones(this.shape[-1]) @ this if this.shape else this


class Linear(Arithmetic):
    """A constant plus weighted real variables. Its arrays broadcast to `shape`."""

    __slots__ = ("constant", "is_vector", "shape", "terms")

    def __init__(
        self, terms: tuple[Term, ...], constant: Floats, shape: tuple[int, ...], is_vector: bool
    ) -> None:
        self.terms, self.constant, self.shape, self.is_vector = terms, np.asarray(constant), shape, is_vector

    @classmethod
    def of(cls, declaration: "Declaration", positions: Ints) -> "Linear":
        dim = declaration.reals.dim
        if dim is None:
            term = Term(declaration, positions[..., None], _ONE)
            return cls((term,), _ZERO, positions.shape, False)
        term = Term(declaration, positions[..., None, None], np.eye(dim)[:, None])
        return cls((term,), _ZERO, (*positions.shape, dim), True)

    def linear(self) -> "Linear":
        return self

    def __getitem__(self, index: Any) -> "Linear":
        parts = index if isinstance(index, tuple) else (index,)
        constant = np.asarray(np.broadcast_to(self.constant, self.shape)[parts])

        def part(array: Array, inner: int) -> Array:
            whole = np.broadcast_to(array, self.shape + array.shape[-inner:])
            return compacted(whole[parts + (slice(None),) * inner], inner)  # type: ignore[no-any-return]

        terms = tuple(Term(name, part(at, 1), part(weights, 2)) for name, at, weights in self.terms)
        drops_components = indexes_axis(parts, len(self.shape) - 1) and np.ndim(parts[-1]) == 0
        is_vector = self.is_vector and (isinstance(parts[-1], slice) or not drops_components)
        return Linear(terms, compacted(constant, 0), constant.shape, is_vector)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("This expression is a single number, not an array.")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        names = dict.fromkeys(term.declaration.name for term in self.terms)
        return f"<Linear expression of {listing(names)}{f', of shape {self.shape}' if self.shape else ''}>"


def as_linear(value: Any) -> Linear:
    """An expression from a variable, numbers, or a list with an expression for each component."""
    if isinstance(value, Arithmetic):
        return value.linear()
    if lists_expressions(value):
        parts, units = list(map(as_linear, value)), np.eye(len(value))
        if any(part.is_vector for part in parts):
            raise ModelError("A list of expressions is a vector, so it cannot hold vectors.")
        stacked = sum((part[..., None] * units[i] for i, part in enumerate(parts)), as_linear(0))
        return Linear(stacked.terms, stacked.constant, stacked.shape, True)
    constant = numbers(value, "A linear expression")
    return Linear((), constant, constant.shape, False)


def lists_expressions(value: Any) -> bool:
    """Whether this is a list with a variable in it, at any depth."""
    return isinstance(value, list | tuple) and any(
        isinstance(part, Arithmetic) or lists_expressions(part) for part in value
    )


def indexes_axis(parts: tuple[Any, ...], axis: int) -> bool:
    """Whether an index reaches `axis`, the last one of its array."""
    if any(part is Ellipsis for part in parts):
        return parts[-1] is not Ellipsis and parts[-1] is not None
    arrays = [np.asarray(part) for part in parts if part is not None]
    return sum(array.ndim if array.dtype == bool else 1 for array in arrays) > axis


def _constant(value: Any) -> Floats:
    if (expression := as_linear(value)).terms:
        raise ModelError(
            "An expression must be linear, so it cannot multiply or divide one variable by another."
        )
    constant, shape = expression.constant, expression.shape
    return constant if constant.shape == shape else np.broadcast_to(constant, shape)


def _common_shape(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return first if first == second or not second else np.broadcast_shapes(first, second)
    except ValueError:
        raise ModelError(
            f"An expression joins shapes {first} and {second}, which do not broadcast."
        ) from None


def _stretched(array: Array, length: int, inner: int) -> Array:
    """With its last outer axis at full length."""
    split = array.ndim - inner
    shape = (*array.shape[: max(split - 1, 0)], length, *array.shape[split:])
    return np.broadcast_to(array, shape)  # type: ignore[return-value]


def compacted(array: Any, inner: int) -> Any:
    """With length one along the outer axes that only repeat."""
    outer = array.strides[: array.ndim - inner]
    return np.asarray(array[tuple(slice(None) if stride else slice(1) for stride in outer)])


def _mixed(matrix: Floats, term: Term) -> Term:
    """`matrix` times the term's last outer axis."""
    length = matrix.shape[-1]
    weights = _stretched(term.weights, length, 2)
    *outer, _, count, dim = weights.shape
    if term.positions.shape[-2:-1] in ((), (1,)):  # The same elements all along that axis.
        mixed = matrix @ weights.reshape(*outer, length, count * dim)
        return term._replace(weights=mixed.reshape(*mixed.shape[:-1], count, dim))
    mixed = matrix[..., None, None] * weights[..., None, :, :, :]
    return Term(
        term.declaration,
        term.positions.reshape(*term.positions.shape[:-2], 1, length * count),
        mixed.reshape(*mixed.shape[:-3], length * count, dim),
    )
