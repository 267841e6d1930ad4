"""The extended and unscented filters: at each half of a step, fit a line and give it to the linear filter.

The lines, kept for every step, make a linear model whose smoother is the extended or the unscented one.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Floats, starts
from factorgraphs.engines.chains.gaussian.forward import filter_lanes
from factorgraphs.engines.chains.gaussian.layout import (
    CONFLICT,
    Answers,
    Belief,
    Map,
    Space,
    Stack,
    System,
    Task,
    map_of,
)
from factorgraphs.engines.chains.gaussian.passes import belief_of
from factorgraphs.engines.chains.nonlinear.functions import Series, Taped, evaluate, wrapped
from factorgraphs.engines.chains.nonlinear.regression import Line, Points, Rule, fit, place
from factorgraphs.errors import ModelError
from factorgraphs.runtime import limits
from factorgraphs.runtime.kernels import call_fixed, leaf
from factorgraphs.runtime.threads import new_pulse

_FINE, _NOT_FINITE, _OVERFLOW, _IMPOSSIBLE = range(4)
_WORK_AT_ONCE = 3e7


class _Half(NamedTuple):
    """A move is a linear step without sensors, and a reading is a first step, which has no move."""

    function: Taped
    noise_roots: Floats
    line: Line
    system: System
    task: Task
    out: Answers


class _Run(NamedTuple):
    rule: Rule
    points: Points
    space: Space
    at: Map
    pulse: Floats
    observed: Floats
    reads_all: bool
    """Whether to fit the observation where nothing is observed."""
    means: Floats
    covs: Floats
    log_likelihood: Floats
    cells: Floats
    """This step's lines and reading, end to end."""
    history: Floats


class Linearised(NamedTuple):
    means: Floats
    covs: Floats
    log_likelihood: float
    conflict: int
    """The step at which an exact reading is impossible, or -1."""
    last: Belief
    lines: list[Floats]
    """For each step, if they were kept: the slopes, offset and root of its move, those of its reading, and
    the reading with its angles near their forecasts."""


def linearise(
    series: Series, rule: Rule, keeps_lines: bool, reads_all: bool, report: Callable[[float], object]
) -> Linearised:
    (steps, m), n = series.observed.shape, len(series.mean)
    shapes = [(n, n), (n,), (n, n), (m, n), (m,), (m, m), (m,)]
    start = starts(np.array(list(map(math.prod, shapes))))
    limits.require(8.0 * steps * (n + n * n + 3 * start[-1] * keeps_lines), f"A chain of {steps:,} steps")
    cells, history = np.zeros(start[-1]), np.empty((steps * keeps_lines, start[-1]))
    own = [
        cells[first:stop].reshape(shape) for first, stop, shape in zip(start, start[1:], shapes, strict=False)
    ]
    belief = belief_of(series.mean.copy(), series.root)
    is_correlated = bool(rule.reach or np.triu(series.noise_roots, 1).any())

    flat = [np.zeros(n * n), *(part.reshape(-1) for part in own[1:5]), own[5].reshape(-1)]
    flat[5] = flat[5] if is_correlated else np.zeros(m)
    system = System(n, m, *(Stack(part, 0, 0, 0) for part in flat), is_correlated)  # type: ignore[call-arg, arg-type]
    task = Task(own[6], np.arange(2), np.zeros(1, np.int64), belief, 0, False, False)
    none, notes = np.empty(0), np.zeros(3, np.int64)
    out = Answers(np.zeros(n), np.zeros(n * n), none, notes[:0], np.zeros(1), np.zeros(1), notes, belief)
    functions = series.transition, series.observation
    tapes = [
        f.taped(1, with_slopes=True) if f.formula and not rule.reach else f.taped(1 + 2 * n)
        for f in functions
    ]
    count = max(len(taped.values) for taped in tapes)
    move = _Half(
        tapes[0],
        series.process_roots,
        Line(own[0], own[1], np.zeros(n), own[2]),
        system._replace(sensors=0, is_correlated=False),
        task._replace(lead=1),
        out._replace(means=none, covs=none),
    )
    read = _Half(tapes[1], series.noise_roots, Line(own[3], own[4], np.zeros(m), own[5]), system, task, out)
    work, widest = np.zeros(map_of(n, m, is_correlated, 1, 8).end), max(n, m)
    run = _Run(
        rule,
        Points(
            np.zeros((count, n)),
            np.zeros((n, n)),
            functions[0].angles,
            np.ones(n),
            np.zeros((2 + n + widest, 3 * widest + 2)),
        ),
        Space(1, work, np.zeros(2 * (n + m)), none, notes[:0]),
        map_of(n, m, is_correlated, 1, work.ctypes.data),
        new_pulse(),
        series.observed,
        reads_all,
        np.empty((steps, n)),
        np.empty((steps, n, n)),
        np.zeros(1),
        cells,
        history,
    )

    cost = 300 + (n + m) ** 3 + count * sum(len(taped.tape.steps) for taped in tapes)
    is_read = np.asarray(reads_all | ~np.isnan(series.observed).all(axis=1))
    at_once = 1 + int(_WORK_AT_ONCE / cost) * all(function.formula for function in functions)
    status = 0
    for first in range(0, 2 * steps, at_once):
        step, is_reading = divmod(first, 2)
        function, points = functions[is_reading], run.points.points
        if not function.formula and (is_read[step] if is_reading else step):
            tapes[is_reading].values[:] = function.at(step, points)
        stop = min(first + at_once, 2 * steps)
        status, half = call_fixed(sweep_halves, 20 * cost * steps, (move, read), run, first, stop)
        if status == _NOT_FINITE:
            where = "at a sigma point" if rule.reach else "at the mean, or has no slope there"
            raise functions[half % 2].not_finite(half // 2, where)
        if status == _OVERFLOW:
            raise ModelError(f"At step {half // 2 + series.offset}, the state passes the range of a double.")
        if status:
            break
        report(stop / (2 * steps))
    lines = [
        history[:, first:stop].reshape(len(history), *shape)
        for first, stop, shape in zip(start, start[1:], shapes, strict=False)
    ]
    return Linearised(
        run.means, run.covs, float(run.log_likelihood[0]), half // 2 if status else -1, belief, lines
    )


@leaf
def sweep_halves(halves: tuple[_Half, _Half], run: _Run, first: int, stop: int) -> tuple[int, int]:
    """Returns a status, and the half that has it."""
    belief, out = halves[1].task.prior, halves[1].out
    mean = belief.mean[0]
    for number in range(first, stop):
        step, is_reading = number >> 1, number & 1
        half = halves[is_reading]
        line, system, is_due = half.line, half.system, run.reads_all if is_reading else step > 0
        for i in range(system.sensors):
            is_due |= not math.isnan(run.observed[step, i])
        if is_due:
            evaluate(half.function, step, run.points.points)
            noise_root = half.noise_roots[min(step, len(half.noise_roots) - 1)]
            if not fit(run.rule, half.function, noise_root, run.points, line):
                return _NOT_FINITE, number
        for i in range(system.sensors):
            value, centre = run.observed[step, i], line.centre[i]
            half.task.readings[i] = centre + wrapped(value - centre) if half.function.angles[i] else value
            if not system.is_correlated:
                system.noise_root.cells[i] = line.root[i, i]
        for i in range(0 if is_reading else len(mean)):
            for j in range(len(mean)):
                system.transposed.cells[j * len(mean) + i] = line.slopes[i, j]
        zero, one = np.int64(0), np.int64(1)  # Literals would have the filter compiled once more.
        if number and filter_lanes(system, half.task, half.out, run.space, run.at, zero, one, run.pulse):  # type: ignore[arg-type]
            return _OVERFLOW, number
        if out.notes[CONFLICT]:
            return _IMPOSSIBLE, number
        run.log_likelihood[0] -= out.volumes[0] + out.misfits[0] / 2
        out.volumes[0] = out.misfits[0] = 0.0
        place(run.rule, mean, belief.sources[0], run.points)
        for i in range(len(mean) if is_reading else 0):
            run.means[step, i] = mean[i]
            for j in range(len(mean)):
                run.covs[step, i, j] = out.covs[i * len(mean) + j]
        for i in range(len(run.cells) if is_reading and len(run.history) else 0):
            run.history[step, i] = run.cells[i]
    return _FINE, stop
