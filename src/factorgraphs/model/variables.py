"""Variables, and arrays of them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from factorgraphs.arrays import Ints
from factorgraphs.errors import ModelError, listing
from factorgraphs.model.linear import Arithmetic, Linear, indexes_axis
from factorgraphs.model.reals import Reals
from factorgraphs.model.states import States

MAX_ARITY = 60
"""NumPy allows 64 axes, and a few are left for the batch."""


@dataclass(frozen=True, slots=True)
class Declaration:
    """What a name stands for. Equal declarations are the same variable, in a copy of the graph too."""

    name: str
    domain: States | Reals
    shape: tuple[int, ...]

    @property
    def states(self) -> States:
        if isinstance(self.domain, Reals):
            raise ModelError(f"{self.name!r} is real, so it has no states. This needs a discrete variable.")
        return self.domain

    @property
    def reals(self) -> Reals:
        if isinstance(self.domain, States):
            raise ModelError(
                f"{self.name!r} is discrete, and this needs a real variable. Discrete parents go in given=."
            )
        return self.domain

    def element_name(self, position: int) -> str:
        if not self.shape:
            return self.name
        return f"{self.name}[{','.join(map(str, np.unravel_index(position, self.shape)))}]"


class Variable(Arithmetic):
    """A variable, or an array of variables that indexes like a NumPy array.

    Real variables combine into linear expressions. One index more picks components of a vector.
    """

    __slots__ = ("declaration", "positions")

    def __init__(self, declaration: Declaration, positions: Ints) -> None:
        self.declaration = declaration
        self.positions = positions
        """Where each element lies in the flattened declared array."""

    @property
    def name(self) -> str:
        """The declared name, or `x[3]` for one element of an array."""
        return self.declaration.name if self.shape else self.declaration.element_name(int(self.positions))

    @property
    def states(self) -> tuple[Any, ...]:
        return tuple(self.declaration.states.labels)

    @property
    def cardinality(self) -> int:
        return self.declaration.states.count

    @property
    def is_real(self) -> bool:
        return type(self.declaration.domain) is Reals

    @property
    def dim(self) -> int | None:
        """The number of components of a real vector, and None for a real scalar."""
        return self.declaration.reals.dim

    @property
    def manifold(self) -> Any:
        """The class of its points. None for a plain real variable or a discrete one."""
        return getattr(self.declaration.domain, "manifold", None)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.positions.shape

    @property
    def size(self) -> int:
        return self.positions.size

    def elements(self) -> Iterator["Variable"]:
        """The single variables, in C order."""
        return (Variable(self.declaration, np.asarray(position)) for position in self.positions.flat)

    def reshape(self, *shape: Any) -> "Variable":
        return Variable(self.declaration, self.positions.reshape(*shape))

    def component_names(self) -> list[str]:
        """A name for each number of a real variable, such as `y[0]` or `x[3,1]`, in C order."""
        names = [element.name for element in self.elements()]
        if self.dim is None:
            return names
        stems = [name[:-1] + "," if self.declaration.shape else name + "[" for name in names]
        return [f"{stem}{component}]" for stem in stems for component in range(self.dim)]

    def linear(self) -> Linear:
        if manifold := self.declaration.reals.manifold:
            raise ModelError(
                f"{self.name!r} lies in {manifold.__name__}, so it has no components or linear expressions. "
                "Use a factor such as Prior or Between, or write a residual."
            )
        return Linear.of(self.declaration, self.positions)

    def __getitem__(self, index: Any) -> Any:
        if self.is_real and self.dim:
            parts = index if isinstance(index, tuple) else (index,)
            if indexes_axis(parts, len(self.shape)):
                return self.linear()[index]
        return Variable(self.declaration, np.asarray(self.positions[index]))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self.name!r} is a single variable, not an array.")
        return self.shape[0]

    def __iter__(self) -> Iterator["Variable"]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Variable)
            and self.declaration == other.declaration
            and np.array_equal(self.positions, other.positions)
        )

    def __hash__(self) -> int:
        return hash((self.declaration.name, self.positions.tobytes()))

    def __repr__(self) -> str:
        shape = f", shape={self.shape}" if self.shape else ""
        if self.is_real:
            manifold = self.declaration.reals.manifold
            kind = manifold.__name__ if manifold else f"real{f', dim={self.dim}' if self.dim else ''}"
            return f"Variable({self.name!r}, {kind}{shape})"
        return f"Variable({self.name!r}, [{listing(map(repr, self.declaration.states.labels))}]{shape})"


Key: TypeAlias = Variable | str
"""A variable or its name."""
Keys: TypeAlias = Key | Iterable[Key]


def as_keys(keys: Keys) -> list[Key]:
    is_one = isinstance(keys, (str, Arithmetic)) or not hasattr(keys, "__iter__")
    return [keys] if is_one else list(keys)  # type: ignore[list-item]


def as_variables(scope: Variable | Iterable[Variable]) -> tuple[Variable, ...]:
    variables = tuple(as_keys(scope))
    for variable in variables:
        if not isinstance(variable, Variable):
            raise ModelError(f"A factor takes variables, not {variable!r}. graph[name] gives a variable.")
    return variables  # type: ignore[return-value]


class Scoped:
    """Something over several variables. Arrays among them broadcast to `shape`, with one instance each."""

    most_discrete: float = MAX_ARITY
    may_repeat = False
    """Whether an instance may hold a variable twice."""

    def __init__(self, scope: Variable | Iterable[Variable]) -> None:
        self.scope = as_variables(scope)
        if len(self.scope) > MAX_ARITY and sum(not v.is_real for v in self.scope) > self.most_discrete:
            raise ModelError(f"{self.title} has {len(self.scope)} variables; the limit is {MAX_ARITY}.")
        shapes = {variable.positions.shape for variable in self.scope}
        try:
            self.shape: tuple[int, ...] = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
        except ValueError:
            listed = " and ".join(str(variable.shape) for variable in self.scope)
            raise ModelError(
                f"{self.title} joins arrays of shapes {listed}, which do not broadcast."
            ) from None

    @property
    def title(self) -> str:
        return f"{type(self).__name__}({listing(variable.name for variable in self.scope)})"

    @property
    def table_shape(self) -> tuple[int, ...]:
        return tuple([variable.declaration.states.count for variable in self.scope])
