"""A user's function of a state and a row of data: on a tape if it can be traced, or else called."""

import contextlib
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from factorgraphs.arrays import Flags, Floats, Ints
from factorgraphs.engines.nonlinear.tape import COMMON, LANES, STATE, Inputs, Tape, compile_tape, run_tape
from factorgraphs.errors import ModelError
from factorgraphs.model.derivatives import Dual, push_forward
from factorgraphs.model.formulas import Formula, Recording
from factorgraphs.model.residuals import Form, trace
from factorgraphs.model.tracing import Traced
from factorgraphs.runtime.kernels import inline, leaf


class Taped(NamedTuple):
    """A tape, and room for its values at some points. Step t reads row t of `data`."""

    tape: Tape
    data: Floats
    places: Ints
    targets: Ints
    registers: Floats
    values: Floats
    """A row for each point. With slopes, one row: the value, and then the slopes along each component."""
    angles: Flags


@leaf
def evaluate(taped: Taped, step: int, points: Floats) -> None:
    """A function without a tape has no steps, and its values are there already."""
    inputs = Inputs(taped.places, points, taped.data[step])
    flat, out = points.reshape(points.size), taped.values.reshape(taped.values.size)
    run_tape(taped.tape, flat, inputs, out, taped.targets, np.int64(0), len(taped.targets), taped.registers)  # type: ignore[arg-type]


@inline
def wrapped(angle: float) -> float:
    return angle - 2 * np.pi * np.floor(angle / (2 * np.pi) + 0.5)  # type: ignore[no-any-return]


class Function:
    """`call(state, row)` gives a number for each of `angles`, which flags those that wrap.

    `probes` are states to check a trace at. Row 0 of `data` is step `offset` to the user.
    """

    def __init__(
        self,
        name: str,
        call: Callable[[Any, Any], Any],
        data: Floats,
        angles: Flags,
        probes: Floats,
        offset: int,
    ) -> None:
        self.name, self.call, self.data, self.angles, self._offset = name, call, data, angles, offset
        self._size, self._probes = probes.shape[1], probes
        self.formula: Formula | None = None
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            formula = trace(call, (Form((self._size,)), Form(data.shape[1:])))[0]
            # A function may catch the error that a traced value raises, or take another way for one.
            row = data[np.isnan(data).any(axis=1).argmin()]
            traced, called = _play(formula, probes, row), np.array([self._numbers(x, row) for x in probes])
            gaps, scale = abs(traced - called), np.fmax.reduce(abs(called), axis=None)
            agree = (gaps <= 1e-9 * abs(called) + 1e-13 * scale) | (np.isnan(gaps) & ~np.isfinite(called))
            if traced.shape == called.shape and agree.all():
                self.formula = formula

    def _numbers(self, point: Floats, row: Floats) -> Floats:
        result = self.call(point.copy(), row.copy())
        try:
            values = np.array([] if result is None else result, float).ravel()
        except (TypeError, ValueError):
            values = np.empty(0)
        if len(values) != (length := len(self.angles)):
            why = ", one for each column of the observations" * (self.name == "observation")
            raise ModelError(
                f"{self.name} must return {length} number{'s' * (length > 1)}{why}, not {result!r}."
            )
        return values

    def is_random(self) -> bool:
        """One that was traced has passed a like check. One that fails here will say so where it is needed."""
        with contextlib.suppress(Exception):
            if not self.formula:
                first, second = (self.at(-1, self._probes[:1]) for _ in range(2))
                return not np.allclose(first, second, rtol=1e-9, atol=0, equal_nan=True)
        return False

    def taped(self, count: int, with_slopes: bool = False) -> Taped:
        tape = _tape(self.formula or Formula((), ()), self._size, self.data.shape[1], with_slopes)
        width, points = len(self.angles) * (1 + self._size * with_slopes), np.arange(count)
        registers, values = np.empty((tape.registers, min(count, LANES))), np.zeros((count, width))
        return Taped(
            tape, self.data, points[:, None] * self._size, points * width, registers, values, self.angles
        )

    def at(self, step: int, points: Floats) -> Floats:
        row = self.data[step]
        if self.formula:
            return _play(self.formula, points, row)
        try:
            with np.errstate(all="ignore"):
                return np.array([self._numbers(point, row) for point in points])
        except Exception as error:
            error.add_note(f"In {self.name}, at step {step + self._offset}.")
            raise

    def not_finite(self, step: int, where: str) -> ModelError:
        return ModelError(f"At step {step + self._offset}, {self.name} is not finite {where}.")


class Series(NamedTuple):
    """A model and its data. Row t of the transition's data and roots leads into step t.

    A root U has U'U equal to its covariance, and is an upper triangle for noise. A lone one serves all steps.
    """

    transition: Function
    observation: Function
    observed: Floats
    process_roots: Floats
    noise_roots: Floats
    mean: Floats
    root: Floats
    offset: int


def _play(formula: Formula, points: Floats, row: Floats) -> Floats:
    values = np.empty((len(points), len(formula.outputs)))
    for i, column in enumerate(formula([*points.T, *row])):
        values[:, i] = column
    return values


@lru_cache(64)
def _tape(formula: Formula, size: int, data_size: int, with_slopes: bool) -> Tape:
    inputs = [(STATE, 0, i) for i in range(size)] + [(COMMON, 0, i) for i in range(data_size)]
    if with_slopes:
        recording = Recording(Traced)
        cells = recording.inputs(len(inputs))
        duals = push_forward(
            formula, [Dual(cell, {i: 1.0} if i < size else {}) for i, cell in enumerate(cells)]
        )
        slopes = [dual.slopes.get(i, 0.0) for i in range(size) for dual in duals]
        formula = recording.formula([*(dual.value for dual in duals), *slopes])
    return compile_tape(formula, inputs)
