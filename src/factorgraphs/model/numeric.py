"""From a user's numbers to arrays, counts and generators."""

from numbers import Integral
from typing import Any, Protocol, TypeAlias

import numpy as np

from factorgraphs.arrays import Floats
from factorgraphs.errors import ModelError

Seed: TypeAlias = int | np.random.Generator | np.random.SeedSequence | None


class Titled(Protocol):
    @property
    def title(self) -> str: ...


def by_label(table: Any) -> Any:
    """A pandas Series or DataFrame as the mapping that its labels make it. Anything else as it is."""
    if not hasattr(table, "iloc"):
        return table
    if not all(labels.is_unique for labels in table.axes):
        raise ModelError("A pandas table must not repeat a label.")
    return table.to_dict() if table.ndim == 1 else table.to_dict("index")


def numbers(values: Any, owner: Titled | str) -> Floats:
    """A fresh C-ordered array of doubles."""
    if type(values) in (float, np.float64):
        return np.array(values)
    try:
        if isinstance(values, np.ndarray) and (values.dtype.kind == "c" or np.ma.is_masked(values)):
            raise TypeError("complex and masked entries have no meaning here")
        if any(hasattr(part, "iloc") for part in (values if type(values) in (list, tuple) else [values])):
            raise TypeError("the labels of a pandas table would be ignored; order it and use .to_numpy()")
        return np.array(values, np.float64, order="C")
    except (TypeError, ValueError, OverflowError) as error:
        title = owner if isinstance(owner, str) else owner.title
        raise ModelError(f"{title} needs a rectangular array of real numbers: {error}") from None


def as_generator(rng: Seed) -> np.random.Generator:
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError):
        raise ModelError(f"rng must be a seed from 0 up or a NumPy generator, not {rng!r}.") from None


def as_count(value: int, name: str, least: int) -> int:
    if not isinstance(value, Integral) or value < least:
        raise ModelError(f"{name} must be a whole number from {least} up, not {value!r}.")
    return int(value)
