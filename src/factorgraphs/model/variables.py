"""Variables, arrays of them, and the catalog that numbers them."""

import math
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from factorgraphs.arrays import Ints
from factorgraphs.errors import ModelError, did_you_mean, listing
from factorgraphs.model.states import States

MAX_ARITY = 60
"""NumPy allows 64 axes, and a few are left for the batch."""

_ONLY_POSITION = np.broadcast_to(np.int64(0), ())
_ELEMENT = re.compile(r"(.+)\[(\d{1,18}(?:, ?\d{1,18})*)\]", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Declaration:
    """What a name stands for. Equal declarations are the same variable, in a copy of the graph too."""

    name: str
    domain: States
    shape: tuple[int, ...]

    def element_name(self, position: int) -> str:
        if not self.shape:
            return self.name
        return f"{self.name}[{','.join(map(str, np.unravel_index(position, self.shape)))}]"


class Variable:
    """A variable, or an array of variables that indexes like a NumPy array."""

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
        return tuple(self.declaration.domain.labels)

    @property
    def cardinality(self) -> int:
        return self.declaration.domain.count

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

    def __getitem__(self, index: Any) -> "Variable":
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
        return f"Variable({self.name!r}, [{listing(map(repr, self.declaration.domain.labels))}]{shape})"


Key: TypeAlias = Variable | str
"""A variable or its name."""
Keys: TypeAlias = Key | Iterable[Key]


def as_keys(keys: Keys) -> list[Key]:
    is_one = isinstance(keys, (str, Variable)) or not hasattr(keys, "__iter__")
    return [keys] if is_one else list(keys)  # type: ignore[list-item]


def as_variables(scope: Variable | Iterable[Variable]) -> tuple[Variable, ...]:
    variables = tuple(as_keys(scope))
    for variable in variables:
        if not isinstance(variable, Variable):
            raise ModelError(f"A factor takes variables, not {variable!r}. graph[name] gives a variable.")
    return variables  # type: ignore[return-value]


class Scoped:
    """Something over several variables. Arrays among them broadcast to `shape`, with one instance each."""

    def __init__(self, scope: Variable | Iterable[Variable]) -> None:
        self.scope = as_variables(scope)
        if len(self.scope) > MAX_ARITY:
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
        return tuple([variable.declaration.domain.count for variable in self.scope])


class Catalog:
    """The variables of a graph. Each single variable has an id, counted in order of declaration."""

    def __init__(self) -> None:
        self.count = 0
        self.declared: dict[str, tuple[Variable, int]] = {}
        """For each name, the whole variable and its first id."""
        self.few_labels: dict[object, tuple[int, tuple[Any, ...]]] = {}
        """The id and labels of each single variable with few states: the short way to read evidence."""
        self._in_order: list[tuple[Variable, int]] = []
        self._indexed_names: set[str] = set()

    def copy(self) -> "Catalog":
        twin = Catalog()
        twin.count = self.count
        twin.declared = self.declared.copy()
        twin.few_labels = self.few_labels.copy()
        twin._in_order = self._in_order.copy()
        twin._indexed_names = self._indexed_names.copy()
        return twin

    def declare(self, declaration: Declaration) -> Variable:
        name, shape = declaration.name, declaration.shape
        element = _ELEMENT.fullmatch(name) if name[-1] == "]" else None
        if name in self.declared or (element and self.find(name)) or (shape and name in self._indexed_names):
            raise ModelError(f"The name {name!r} is already in use.")
        if element:
            self._indexed_names.add(element[1])
        variable = Variable(
            declaration, np.arange(math.prod(shape)).reshape(shape) if shape else _ONLY_POSITION
        )
        self.declared[name] = entry = (variable, self.count)
        self._in_order.append(entry)
        if not shape and declaration.domain.count <= 128:
            self.few_labels[name] = self.count, tuple(declaration.domain.labels)
        self.count += variable.size
        return variable

    def find(self, name: str) -> Variable | None:
        """The variable with this name, which may be an element's, such as `x[3]`."""
        if name in self.declared:
            return self.declared[name][0]
        if (element := _ELEMENT.fullmatch(name)) and element[1] in self.declared:
            array = self.declared[element[1]][0]
            index = tuple(map(int, element[2].split(",")))
            if len(index) == len(array.shape) and all(map(int.__lt__, index, array.shape)):
                return array[index]
        return None

    def resolve(self, key: object) -> Variable:
        if isinstance(key, Variable):
            self.first_id(key)
            return key
        if isinstance(key, list | tuple | set):
            raise ModelError(f"Expected one variable or name, not {key!r}.")
        variable = self.find(str(key))
        if variable is None:
            raise ModelError(self._unknown(str(key)))
        return variable

    def _unknown(self, name: str) -> str:
        if (element := _ELEMENT.fullmatch(name)) and element[1] in self.declared:
            return f"There is no {name!r}: {element[1]!r} has shape {self.declared[element[1]][0].shape}."
        hint = did_you_mean(name, self.declared) or f" The graph has {listing(map(repr, self.declared))}."
        return f"There is no variable named {name!r}.{hint if self.declared else ''}"

    def first_id(self, variable: Variable) -> int:
        """The id of the first element of the declared array that `variable` is taken from."""
        declaration = variable.declaration
        own, first = self.declared.get(declaration.name, (None, 0))
        if own is None or (own.declaration is not declaration and own.declaration != declaration):
            raise ModelError(f"{variable.name!r} belongs to another graph.")
        return first

    def ids(self, variable: Variable) -> Ints:
        return np.asarray(variable.positions + self.first_id(variable))

    def flat_ids(self, keys: Keys) -> Ints:
        """The ids of all the single variables that `keys` name, in order."""
        parts = [self.ids(self.resolve(key)).ravel() for key in as_keys(keys)]
        return np.concatenate(parts) if parts else np.empty(0, np.int64)

    def scope_ids(self, scoped: Scoped) -> Ints:
        """A row of distinct ids for each instance."""
        if not scoped.shape:
            row = [self.first_id(variable) + int(variable.positions) for variable in scoped.scope]
            ids = np.array([row], np.int64)
            if len(set(row)) == len(row):
                return ids
        else:
            ids = np.stack([np.broadcast_to(self.ids(v), scoped.shape).ravel() for v in scoped.scope], axis=1)
        for later in range(1, ids.shape[1]):
            if (repeats := (ids[:, :later] == ids[:, later, None]).any(axis=1)).any():
                twice = self.element(int(ids[repeats.argmax(), later])).name
                raise ModelError(f"{scoped.title} holds {twice!r} twice.")
        return ids

    def variables(self) -> list[Variable]:
        return [variable for variable, _ in self._in_order]

    def element(self, variable_id: int) -> Variable:
        whole, first = self._in_order[bisect_right(self._in_order, variable_id, key=lambda e: e[1]) - 1]
        return Variable(whole.declaration, np.asarray(variable_id - first))

    def names(self, ids: Ints | Sequence[int]) -> Iterator[str]:
        return (self.element(int(variable_id)).name for variable_id in ids)

    def cardinalities(self) -> Ints:
        variables = self.variables()
        each = np.array([variable.cardinality for variable in variables], np.int64)
        return each.repeat([variable.size for variable in variables]) if variables else each
