"""Reading a model's matrices and a user's series."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from factorgraphs.apps.hmm.sequences import Sequences, read_sequences, with_width
from factorgraphs.arrays import Floats, Ints
from factorgraphs.engines.chains.gaussian.passes import root_of
from factorgraphs.errors import ModelError, listing
from factorgraphs.model.frames import layout_of
from factorgraphs.model.numeric import numbers
from factorgraphs.model.reals import LARGEST, read_values

MOVING = ("transition", "control", "process_offset", "process_cov")
READING = ("observation", "observation_offset", "observation_cov")
INITIAL = ("initial_mean", "initial_cov")
AXES = {name: 1 if name.endswith(("offset", "mean")) else 2 for name in MOVING + READING + INITIAL}
"""How many axes each parameter has of its own."""


class Frozen:
    """A model keeps what it derives from its parameters, so a later assignment would have no effect."""

    _is_built = False

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_built:
            raise ModelError(f"A model never changes, so {name} cannot be set. replace(...) gives a new one.")
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Copies of arrays come back writable."""
        vars(self).update(state)
        for name in AXES.keys() & state.keys():
            if state[name] is not None:
                state[name].flags.writeable = False


class Parameters(Frozen):
    """Those of a `StateSpace` as read-only arrays, with the roots of the covariances."""

    def __init__(
        self,
        *,
        transition: ArrayLike,
        observation: ArrayLike,
        process_cov: ArrayLike,
        observation_cov: ArrayLike,
        initial_mean: ArrayLike = 0.0,
        initial_cov: ArrayLike | None = None,
        control: ArrayLike | None = None,
        process_offset: ArrayLike | None = None,
        observation_offset: ArrayLike | None = None,
    ) -> None:
        n = (1, *numbers(transition, "transition").shape)[-1]
        m = (1, 1, *numbers(observation, "observation").shape)[-2]
        if not n * m:
            raise ModelError("A model needs at least one state and one sensor.")
        self.transition = read_parameter(transition, "transition", (n, n))
        self.observation = read_parameter(observation, "observation", (m, n))
        self.process_cov = read_parameter(process_cov, "process_cov", (n, n))
        self.observation_cov = read_parameter(observation_cov, "observation_cov", (m, m))
        self.initial_mean = read_parameter(initial_mean, "initial_mean", (n,), 1)
        if initial_cov is None and self.initial_mean.any():
            raise ModelError("initial_mean needs an initial_cov. The default is no prior, which has no mean.")
        self.initial_cov = read_parameter(
            np.inf if initial_cov is None else initial_cov, "initial_cov", (n, n), 1
        )
        self.offset = read_parameter(0 if process_offset is None else process_offset, "process_offset", (n,))
        self.bias = read_parameter(
            0 if observation_offset is None else observation_offset, "observation_offset", (m,)
        )
        self.process_offset = None if process_offset is None else self.offset
        self.observation_offset = None if observation_offset is None else self.bias
        self.control = None
        if control is not None:
            shape = numbers(control, "control").shape
            self.control = read_parameter(control, "control", (n, max(shape[-1], 1) if shape[1:] else 1))

        self.is_diffuse = (self.initial_cov.diagonal(0, -2, -1) == np.inf).reshape(-1, n).all(axis=0)
        is_flat = self.is_diffuse | self.is_diffuse[:, None]
        finite = np.where(is_flat, 0, self.initial_cov)
        if np.isinf(finite).any() or self.initial_cov[..., is_flat & ~np.eye(n, dtype=bool)].any():
            raise ModelError(
                "initial_cov may have inf only on its diagonal, with zeros in the rest of that row and "
                "column, and alike for all series."
            )
        self.initial_root = root_of(finite, "initial_cov")
        self.process_root = root_of(self.process_cov, "process_cov")
        self.noise_root = root_of(self.observation_cov, "observation_cov")
        self._entries: dict[str, tuple[int, ...]] = {}
        """The series and steps of each parameter that varies."""
        for name, axes in AXES.items():
            values: Any = getattr(self, name)
            lead = np.shape(values)[:-axes] + (1,) * (name in INITIAL)
            if (entries := (1, 1, *lead)[-2:]) != (1, 1):
                self._entries[name] = entries
        self.varies_in_time = any(steps != 1 for _, steps in self._entries.values())
        self._is_built = True

    def replace(self, **changes: Any) -> Self:
        """A new model, with these parameters in place of its own."""
        return type(self)(**{name: getattr(self, name) for name in AXES} | changes)

    def require_entries(self, series: int, steps: int) -> None:
        """The move out of the last step is not made yet."""
        for name, (own_series, own_steps) in self._entries.items():
            if own_series not in (1, series):
                raise ModelError(f"{name} has entries for {own_series:,} series, but there are {series:,}.")
            if own_steps != 1 and own_steps < (needed := steps - (name in MOVING and name != "control")):
                raise ModelError(f"{name} has entries for {own_steps:,} steps, but {needed:,} are needed.")

    def free_names(self, fixed: set[str]) -> set[str]:
        """The parameters that a fit may change."""
        if unknown := fixed.difference(AXES):
            raise ModelError(f"fixed takes {listing(map(repr, AXES), 9)}, not {listing(map(repr, unknown))}.")
        free = {name for name in AXES if getattr(self, name) is not None} - fixed - set(self._entries)
        for *weights, cov in (MOVING, READING, INITIAL):
            if cov in self._entries and (names := sorted(free.intersection(weights))):
                raise ModelError(f"{cov} varies, so fit needs {listing(map(repr, names))} in fixed=.")
        return free


def read_parameter(given: Any, name: str, own: tuple[int, ...], leading: int = 2) -> Floats:
    """A read-only array of shape `own`, after any axes for series and steps.

    For a covariance, a number or a vector gives the diagonal. A vector may stand for a single row or column.
    """
    values = numbers(given, name)
    if name.endswith("_cov") and values.shape in ((), own[:1]):
        values = np.diag(np.broadcast_to(values, own[:1]))
    elif len(own) == 1 and not values.ndim:
        values = np.full(own, values)
    elif values.ndim < len(own) and values.size == own[0] * own[1] and 1 in own:
        values = values.reshape(own)
    if values.shape[-len(own) :] != own or values.ndim > len(own) + leading:
        more = "steps, or for series and steps" if leading == 2 else "series"
        raise ModelError(f"{name} needs shape {own}, perhaps after an axis for {more}, not {values.shape}.")
    checked = values[values != np.inf] if name == "initial_cov" else values
    limit = LARGEST**2 if name.endswith("_cov") else LARGEST
    if not abs(checked).max(initial=0) <= limit:
        raise ModelError(f"{name} must have finite numbers, within ±{limit:g}.")
    values.flags.writeable = False
    return values


def read_series(data: Any, width: int, name: str) -> Sequences:
    """Rows of so many components, with NaN for those missing. A single component needs no axis."""
    if isinstance(data, list | tuple) and data and layout_of(data[0]):
        columns = {tuple(getattr(each, "columns", data[0].columns)) for each in data}
        if len(columns) > len(set(map(frozenset, columns))):
            raise ModelError(f"The frames of {name} are read by position, but their columns differ in order.")
    has_axis = width > 1 or _ends_in_one(data)
    found = read_sequences(data, int(has_axis), lambda values: read_values(values, name))
    values = with_width(found.values, width, "components") if has_axis else found.values[:, None]
    return found._replace(values=values)


def _ends_in_one(data: Any) -> bool:
    """Whether series of single numbers come with an axis for those. A frame's columns are components."""
    if not isinstance(data, list | tuple):
        shape = np.shape(data)
        return len(shape) > 2 or shape[1:] == (1,) or layout_of(data) is not None
    if {float, int, type(None)}.issuperset(map(type, data)):
        return False
    parts = [each for each in data if isinstance(each, list | tuple) or np.ndim(each) > 0]
    if all(len(each) == 1 for each in parts):
        return bool(parts)
    return any(np.ndim(cell) for each in parts[:100] for cell in np.asarray(each[:2], object))


def places_of(data: Sequences) -> tuple[Ints, Ints]:
    """The series and the step of each row."""
    series = np.arange(len(data.start) - 1).repeat(data.lengths)
    return series, np.arange(len(series)) - data.start[series]


def picked(values: Floats, axes: int, series: Ints, steps: Ints) -> Floats:
    """A parameter at these places. One that is the same for all gets no axis for them."""
    values = values.reshape((1, 1, *values.shape)[-2 - axes :])
    if values.shape[:2] == (1, 1):
        return values[0, 0]  # type: ignore[no-any-return]
    return values[series * (len(values) > 1), np.minimum(steps, values.shape[1] - 1)]
