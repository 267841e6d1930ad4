"""The variables that a result covers, and where each one's numbers lie."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from factorgraphs.arrays import Ints, starts
from factorgraphs.errors import ModelError
from factorgraphs.model.catalog import Catalog
from factorgraphs.model.reals import Reals
from factorgraphs.model.variables import Key, Keys, Variable

Value = TypeVar("Value")


def as_slice(ids: Ints) -> slice | None:
    """The same ids, if there are some and they count up by one."""
    if len(ids) and ids[-1] - ids[0] == len(ids) - 1 and (ids[1:] > ids[:-1]).all():
        return slice(int(ids[0]), int(ids[-1]) + 1)
    return None


class Selection:
    """The chosen variables (default: all), each once, in the order given."""

    def __init__(self, catalog: Catalog, keys: Keys | None, option: str = "") -> None:
        self.catalog = catalog
        self._option = option
        if keys is None:
            self.ids: Ints = np.arange(catalog.count)
        else:
            listed = catalog.flat_ids(keys)
            self.ids = listed[np.sort(np.unique(listed, return_index=True)[1])]
        self._is_everything = keys is None
        self._start = np.full(catalog.count, -1)
        self._start[self.ids] = starts(catalog.lengths()[self.ids])[:-1]
        self.located: dict[object, tuple[Variable, slice | Ints]] = {}
        """What `locate` has found for single variables."""

    def checked_ids(self, variable: Variable) -> Ints:
        ids = self.catalog.ids(variable)
        if not self._is_everything and (self._start[ids] < 0).any():
            raise ModelError(f"{variable.name!r} is not in this result. Add it to {self._option}.")
        return ids

    def locate(self, key: object) -> tuple[Variable, slice | Ints]:
        """A variable, and the index of its numbers among those of all the chosen ones.

        They are its probabilities, or else a weight, a mean and a covariance.
        """
        variable = self.catalog.resolve(key)
        domain = variable.declaration.domain
        length = domain.count + (domain.size + domain.freedom**2 if isinstance(domain, Reals) else 0)
        if not variable.shape:
            first = int(self._start[self.catalog.first_id(variable) + int(variable.positions)])
            if first >= 0:
                located = self.located[key] = variable, slice(first, first + length)
                return located
        elif run := self.whole(variable):
            first = int(self._start[run.start])
            return variable, slice(first, first + variable.size * length)
        return variable, self._start[self.checked_ids(variable)][..., None] + np.arange(length)

    def whole(self, variable: Variable) -> slice | None:
        """The ids of a declared array, if it is given whole and was chosen whole."""
        declared, first = self.catalog.declared[variable.declaration.name]
        if variable is not declared or not variable.size:
            return None
        run = slice(first, first + variable.size)
        if self._is_everything:
            return run
        place = int((self.ids == first).argmax()) if len(self.ids) else 0
        return run if as_slice(self.ids[place : place + variable.size]) == run else None

    def variables(self) -> Iterator[Variable]:
        """Declared arrays whole where they are chosen whole, and otherwise their chosen elements."""
        if self._is_everything:
            yield from self.catalog.variables()
            return
        i = 0
        while i < len(self.ids):
            variable = self.catalog.element(int(self.ids[i]))
            whole = self.catalog.declared[variable.declaration.name][0]
            if variable.positions == 0 and np.array_equal(
                self.ids[i : i + whole.size], self.catalog.ids(whole).flat
            ):
                variable = whole
            yield variable
            i += variable.size


class ByVariable(Mapping[Key, Value]):
    """A result as a mapping. It takes variables or names, and lists names."""

    _selection: Selection

    def __iter__(self) -> Iterator[str]:
        return (variable.name for variable in self._selection.variables())

    def __len__(self) -> int:
        return sum(1 for _ in self._selection.variables())

    def __contains__(self, key: object) -> bool:
        try:
            self._selection.checked_ids(self._selection.catalog.resolve(key))
        except ModelError:
            return False
        return True

    def get(self, key: Key, default: Any = None) -> Any:
        try:
            return self[key]
        except ModelError:
            return default
