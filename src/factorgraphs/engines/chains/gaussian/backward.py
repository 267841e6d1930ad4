"""The smoother, which undoes the filter's rotations.

The sources z that a step holds are a rotation of those that the next one holds, reveals and spends:

    z = held' B + revealed' G + spent' C

The revealed are known, and the spent never met a later reading. So the mean and the root W of z follow from
those of the next step. B never magnifies an error. A regression on the next *state* would, for a moving
average.
"""

import math

import numpy as np

from factorgraphs.arrays import Floats
from factorgraphs.engines.chains.gaussian.forward import filter_lanes
from factorgraphs.engines.chains.gaussian.layout import (
    FINISHED,
    OUT_OF_RANGE,
    STOPPED,
    Answers,
    Map,
    Space,
    System,
    Task,
    map_of,
    record_size,
    write_moments,
)
from factorgraphs.engines.chains.gaussian.sources import (
    CALM,
    CANCELLED,
    PARALLEL,
    Block,
    clear_column,
    cross,
    has_loose,
    mark_loose,
    stays,
)
from factorgraphs.engines.chains.gaussian.strips import combine, combine_cleanly, copy, get, put
from factorgraphs.runtime.kernels import inline, leaf
from factorgraphs.runtime.threads import DONE, STOP


@leaf
def sweep_series(
    system: System, task: Task, out: Answers, space: Space, first: int, stop: int, pulse: Floats
) -> int:
    """Filter, and perhaps smooth, this part of the task's order."""
    n, m = system.states, system.sensors
    at = map_of(n, m, system.is_correlated, space.lanes, np.int64(space.work.ctypes.data))  # type: ignore[arg-type]
    while first < stop:
        lanes = min(space.lanes, 1)  # A literal would have each callee compiled twice.
        while lanes < min(space.lanes, stop - first) and _are_alike(task, n, m, first, first + lanes):
            lanes += 1
        status = filter_lanes(system, task, out, space, at, first, lanes, pulse)
        if status == FINISHED and task.is_smoothing:
            status = _smooth_lanes(n, m, task, out, space, at, first, lanes, pulse)
        if status != FINISHED:
            return status
        first += lanes
    return FINISHED


@inline
def _are_alike(task: Task, n: int, m: int, first: int, second: int) -> bool:
    one, other, sources = task.order[first], task.order[second], task.prior.sources
    length = task.start[one + 1] - task.start[one]
    if task.start[other + 1] - task.start[other] != length:
        return False
    for i in range(n if len(sources) > 1 else 0):
        for j in range(n + 1):
            if sources[one, i, j] != sources[other, i, j]:
                return False
    left, right = task.start[one] * m, task.start[other] * m
    for k in range(length * m):
        if math.isnan(get(task.readings, left + k)) != math.isnan(get(task.readings, right + k)):
            return False
    return True


@leaf
def _smooth_lanes(
    n: int, m: int, task: Task, out: Answers, space: Space, at: Map, first: int, lanes: int, pulse: Floats
) -> int:
    work, trail, records, head = space.work, space.trail, space.records, task.order[first]
    length, root = task.start[head + 1] - task.start[head], Block(at.held, n, at.pitch, n)
    for i in range(n):  # The marks of the last step's sources stay.
        copy(n, work, at.held + i * at.pitch, work, at.zeros)
        work[at.held + i * at.pitch + i] = 1.0
        copy(2 * n, work, at.roots + i * at.pitch, work, at.zeros)
    for lane in range(lanes):
        copy(n, work, at.lanes + 2 * n * lane, work, at.zeros)
    loose, calm, previous = False, 0, -1
    for t in range(length - 1, -1, -1):
        if pulse[STOP]:
            return STOPPED
        pulse[DONE] += lanes
        record = space.chosen[np.uint64(t)] * record_size(n, m)
        calm = calm if record == previous else 0
        if calm < CALM and len(out.covs):
            loose = has_loose(work, root)
            _find_moments(work, at, n, records, record, loose, len(out.lagged) > 0)
            care = CANCELLED if t < space.chosen[-1] else 0.0
            if t and not _step_back(work, at, n, m, records, record, loose, care) < 1e150:
                return OUT_OF_RANGE
            calm = calm + 1 if record == previous and stays(work, root, at.anchor) else 0
        previous = record
        for lane in range(lanes):
            x, z = ((t + 1) * lanes + lane) * (n + m), at.lanes + 2 * n * lane
            row = task.start[np.uint64(task.order[np.uint64(first + lane)])] + t
            combine(n, trail, x, trail, x, work, z, 1, records, record, 2 * n, n)
            write_moments(out, row, n, trail, x, work, at.cov, loose)
            if len(out.lagged):
                copy(n * n, out.lagged, row * n * n, work, at.lagged)
            combine(n, work, z + n, work, at.zeros, trail, x + n, 1, records, record + 2 * n * n, n, m)
            combine(n, work, z + n, work, z + n, work, z, 1, records, record + n, 2 * n, n)
            copy(n, work, z, work, z + n)
    return FINISHED


@leaf
def _find_moments(
    work: Floats, at: Map, n: int, records: Floats, record: int, loose: bool, lags: bool
) -> None:
    """Each row of `roots` becomes a source's part in the state and in the sources of the step before."""
    if lags:
        carried = at.roots + n * at.pitch
        for i in range(n):
            row, to = at.roots + i * at.pitch + n, carried + i * at.pitch
            combine(n, work, to, work, at.zeros, work, row, 1, records, record, 2 * n, n)
        cross(work, at.lagged, at.zeros, at.roots, carried, at.pitch, n)
    for i in range(n):
        row, to, held = at.held + i * at.pitch, at.roots + i * at.pitch, record + 2 * n * i
        tolerance = PARALLEL if loose else CANCELLED
        combine_cleanly(
            2 * n, work, to, work, at.zeros, work, row + i, 1, records, held, 2 * n, n - i, tolerance
        )
        put(work, to - 1, get(work, row - 1))
    cross(work, at.cov, at.zeros, at.roots, at.roots, at.pitch, n)
    if loose:
        mark_loose(work, at.cov, Block(at.roots, n, at.pitch, n))


@inline
def _step_back(
    work: Floats, at: Map, n: int, m: int, records: Floats, record: int, loose: bool, care: float
) -> float:
    """W becomes the triangle of [W B; C]. Returns the sum of its pivots, to show an overflow."""
    for i in range(n):
        spent, mark = at.spent + i * at.pitch, get(records, record + n * (3 * n + m) + i)
        copy(n, work, at.held + i * at.pitch, work, at.roots + i * at.pitch + n)
        copy(n, work, spent, records, record + n * (2 * n + m + i))
        put(work, spent - 1, mark)
        loose |= mark != 0
    total = 0.0
    for j in range(n):
        pivot = at.held + j * at.pitch
        rows = Block(pivot + at.pitch, 2 * n - j - 1, at.pitch, (n + 3) & -4)
        total += abs(clear_column(work, pivot, rows, j, j & -4, loose, care))
    return total
