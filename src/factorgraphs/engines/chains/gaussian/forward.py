"""The filter: a square-root form that also notes how each rotation moves the sources of the step before.

A row is 2n wide: a source's part in the state, and then in those earlier sources. A step *holds* n sources.
Moving on adds n more for the process noise, and *spends* n that no longer sway the state. Each sensor adds
one for its noise and *reveals* one, whose row is its gain.
"""

import math

import numpy as np

from factorgraphs.arrays import Floats
from factorgraphs.engines.chains.gaussian.layout import (
    CONFLICT,
    DEVIATION,
    ERROR,
    FINISHED,
    FULL,
    INVERSE,
    LOOSE,
    MASSES,
    OUT_OF_RANGE,
    SEEN,
    SIZE,
    SLACK,
    STOPPED,
    Answers,
    Map,
    Space,
    System,
    Task,
    find,
    record_size,
    write_moments,
)
from factorgraphs.engines.chains.gaussian.rounding import blur, follow_rounding, has_repeats
from factorgraphs.engines.chains.gaussian.sources import (
    CALM,
    CANCELLED,
    PARALLEL,
    Block,
    clear_column,
    cross,
    has_loose,
    mark_loose,
    reflect,
    stays,
)
from factorgraphs.engines.chains.gaussian.strips import combine, combine_cleanly, copy, dot, get, put
from factorgraphs.runtime.kernels import inline, leaf
from factorgraphs.runtime.threads import DONE, STOP

_ROOT_TWO_PI = math.sqrt(2 * math.pi)


@leaf
def filter_lanes(
    system: System, task: Task, out: Answers, space: Space, at: Map, first: int, lanes: int, pulse: Floats
) -> int:
    """Filter some series that have the same gaps."""
    n, m, work, head = system.states, system.sensors, space.work, task.order[first]
    width = ((2 * n if task.is_smoothing else n) + 3) & -4
    start, held = task.start[head], Block(at.held, n, at.pitch, width)
    length, slots = task.start[head + 1] - start, -1 if task.is_smoothing else 1
    _begin(task, space, at, n, m, first, lanes)
    loose, tolerance, care = has_loose(work, held), CANCELLED, CANCELLED
    calm = records = modest = 0
    repeats = False
    volume, logs, scale = 1.0, 0.0, 0.0
    for t in range(length):
        if pulse[STOP]:
            return STOPPED
        pulse[DONE] += lanes
        is_same = task.is_constant and t > 0
        for i in range(m):
            seen = 0.0 if math.isnan(get(task.readings, (start + t) * m + i)) else 1.0
            is_same &= seen == get(work, at.numbers + SEEN * m + i)
            put(work, at.numbers + SEEN * m + i, seen)
        if not is_same:
            calm = 0
            if _read_sensors(system, work, at, head, start, t):
                tolerance = PARALLEL
        before, now = (t & slots) * lanes * (n + m), ((t + 1) & slots) * lanes * (n + m)
        if calm < CALM:
            care, root = PARALLEL if loose else tolerance, -1
            if t + task.lead:
                step = t + task.lead - 1
                root = find(system.process_root, head, start, step)
                moves = find(system.transposed, head, start, step), root
                if _spread(system, work, at, moves, care) < system.modest and not loose:
                    care = 0.0
                spent = Block(at.spent, n, at.pitch, width)
                scale = _spend(work, at.held, spent, loose, care)
                calm = calm + 1 if is_same and stays(work, held, at.anchor) else 0
                if loose and has_loose(work, spent):
                    out.notes[3 * head + LOOSE] = 1
            if not scale + _update(system, work, at, held, root, loose, care) < 1e150:
                return OUT_OF_RANGE
            if has_repeats(work, at, m):
                calm = 0  # Their gains go on changing after the covariances have settled.
            if repeats or has_repeats(work, at, m):
                matrix = find(system.transposed, head, start, t + task.lead - 1) if repeats else -1
                follow_rounding(work, at, n, m, system.transposed.cells, matrix, space.trail, before)
                repeats = True
            modest = t + 1 if care else modest
            loose = loose and has_loose(work, held)
            if task.is_smoothing:
                if (records + 1) * record_size(n, m) > len(space.records):
                    return FULL
                _record(work, at, n, m, space.records, records * record_size(n, m))
                records += 1
            elif len(out.means):
                cross(work, at.cov, at.zeros, at.held, at.held, at.pitch, n)
                if loose:
                    mark_loose(work, at.cov, held)
        for i in range(m):
            size = get(work, at.numbers + SIZE * m + i)
            volume *= size * _ROOT_TWO_PI if size > 0 else -size if size < 0 else 1.0
            if not 1e-100 < volume < 1e100:
                volume, logs = 1.0, logs + math.log(volume)
        for lane in range(lanes):
            series, here = task.order[np.uint64(first + lane)], now + lane * (n + m)
            _move_mean(system, task, out, space, at, series, t, before + lane * (n + m), here)
            if len(out.means) and not task.is_smoothing:
                write_moments(out, task.start[series] + t, n, space.trail, here, work, at.cov, loose)
        if task.is_smoothing:
            space.chosen[np.uint64(t)] = records - 1
    if task.is_smoothing:
        space.chosen[-1] = length if care else modest
    for lane in range(lanes):
        series, here = task.order[first + lane], ((length & slots) * lanes + lane) * (n + m)
        out.volumes[series] = logs + math.log(volume)
        out.notes[3 * series + LOOSE] = loose or out.notes[3 * head + LOOSE] > 0
        for i in range(n):
            out.last.mean[series, i] = get(space.trail, here + i)
            for j in range(n + 1):
                out.last.sources[series, i, j] = get(work, at.held + i * at.pitch + j - 1)
            if not math.isfinite(get(space.trail, here + i)):
                return OUT_OF_RANGE
    return FINISHED


@inline
def _begin(task: Task, space: Space, at: Map, n: int, m: int, first: int, lanes: int) -> None:
    means, sources, work = task.prior.mean, task.prior.sources, space.work
    own = min(task.order[first], len(sources) - 1)
    for i in range(n):
        for j in range(n + 1):
            put(work, at.held + i * at.pitch + j - 1, sources[own, i, j])
        for lane in range(lanes):
            put(space.trail, lane * (n + m) + i, means[min(task.order[first + lane], len(means) - 1), i])


@inline
def _spread(system: System, work: Floats, at: Map, moves: tuple[int, int], tolerance: float) -> float:
    """Move the held sources on, to be spent, and hold the noise's. Returns the sum of the new variances."""
    n, matrix, total = system.states, system.transposed.cells, 0.0
    for i in range(n):
        held, spent = at.held + i * at.pitch, at.spent + i * at.pitch
        combine_cleanly(n, work, spent, work, at.zeros, work, held, 1, matrix, moves[0], n, n, tolerance)
        copy(n, work, spent + n, work, at.zeros)
        put(work, spent + n + i, 1.0)
        put(work, spent - 1, get(work, held - 1))
        copy(n, work, held, system.process_root.cells, moves[1] + i * n)
        copy(n, work, held + n, work, at.zeros)
        put(work, held - 1, 0.0)
        total += dot(n, work, spent, work, spent)[0] + dot(n, work, held, work, held)[0]
    return total


@inline
def _spend(work: Floats, held: int, spent: Block, loose: bool, tolerance: float) -> float:
    """Returns the sum of the pivots, to show an overflow."""
    total = 0.0
    for j in range(spent.count):
        total += abs(clear_column(work, held + j * spent.pitch, spent, j, j & -4, loose, tolerance))
    return total


@inline
def _read_sensors(system: System, work: Floats, at: Map, series: int, start: int, t: int) -> bool:
    """Make the sensors that are seen independent. Returns whether one of them is exact."""
    n, m, roots, root = (
        system.states,
        system.sensors,
        system.noise_root.cells,
        find(system.noise_root, series, start, t),
    )
    copy(m * n, work, at.sensors, system.observation.cells, find(system.observation, series, start, t))
    if system.is_correlated:
        _decorrelate(work, at, n, m, roots, root)
    else:
        copy(m, work, at.numbers + DEVIATION * m, roots, root)
    is_exact = False
    for i in range(m):
        is_exact |= get(work, at.numbers + DEVIATION * m + i) == 0
    return is_exact


@inline
def _decorrelate(work: Floats, at: Map, n: int, m: int, roots: Floats, root: int) -> None:
    """Take from each sensor its noise's regression on those before it, which `mixing` keeps, negated."""
    for i in range(m):
        copy(m, work, at.noise + i * (m + 1), roots, root + i * m)
    used = 0
    for i in range(m):
        pivot, sensor, size = at.noise + used * (m + 1), at.sensors + i * n, 1.0
        is_seen = work[at.numbers + SEEN * m + i] != 0
        if is_seen:
            weights = at.mixing + i * m
            combine_cleanly(n, work, sensor, work, sensor, work, weights, 1, work, at.sensors, n, i, PARALLEL)
            size = clear_column(
                work, pivot, Block(pivot + m + 1, m - used - 1, m + 1, m), i, i, False, PARALLEL
            )
        work[at.numbers + DEVIATION * m + i] = size
        for k in range(i + 1, m):
            put(work, at.mixing + k * m + i, -get(work, pivot + k) / size if is_seen and size else 0.0)
        used += is_seen and size != 0


@inline
def _update(
    system: System, work: Floats, at: Map, rows: Block, root: int, loose: bool, tolerance: float
) -> float:
    """A sensor's SIZE is the deviation of its surprise: negative if that is loose, or zero for none."""
    n, m, total = system.states, system.sensors, 0.0
    for i in range(m):
        gain, size = at.gains + i * at.pitch, 0.0
        copy(rows.width, work, gain, work, at.zeros)
        put(work, gain - 1, 0.0)
        if get(work, at.numbers + SEEN * m + i):
            for k in range(n):
                coefficient, terms = dot(n, work, at.held + k * at.pitch, work, at.sensors + i * n)
                put(work, k, 0.0 if abs(coefficient) < tolerance * terms else coefficient)
            deviation = get(work, at.numbers + DEVIATION * m + i)
            if deviation == 0 and root >= 0 and not loose:
                deviation = blur(work, n, at.sensors + i * n, system.process_root.cells, root)
            size = reflect(work, gain, deviation, rows, 0, loose, tolerance)
        put(work, at.numbers + SIZE * m + i, size)
        put(work, at.numbers + INVERSE * m + i, 1 / abs(size) if size else 0.0)
        total += abs(size)
    return total


@inline
def _record(work: Floats, at: Map, n: int, m: int, records: Floats, to: int) -> None:
    for i in range(n):
        copy(2 * n, records, to + 2 * n * i, work, at.held + i * at.pitch)
        copy(n, records, to + n * (2 * n + m + i), work, at.spent + i * at.pitch + n)
        put(records, to + n * (3 * n + m) + i, get(work, at.spent + i * at.pitch - 1))
    for i in range(m):
        copy(n, records, to + n * (2 * n + i), work, at.gains + i * at.pitch + n)


@inline
def _move_mean(
    system: System, task: Task, out: Answers, space: Space, at: Map, series: int, t: int, before: int, x: int
) -> None:
    n, m, work, trail = system.states, system.sensors, space.work, space.trail
    start, step, matrix = task.start[np.uint64(series)], t + task.lead - 1, -1
    if step >= 0:
        matrix, drift = find(system.transposed, series, start, step), find(system.drift, series, start, step)
        combine(
            n, trail, x, system.drift.cells, drift, trail, before, 1, system.transposed.cells, matrix, n, n
        )
    else:
        copy(n, trail, x, trail, before)
    bias, errors, squares = find(system.bias, series, start, t), at.numbers + ERROR * m, 0.0
    for i in range(m):
        if not get(work, at.numbers + SEEN * m + i):
            put(trail, x + n + i, 0.0)
            put(work, errors + i, 0.0)
            continue
        reading, size = get(task.readings, (start + t) * m + i), get(work, at.numbers + SIZE * m + i)
        error, mixed = reading - get(system.bias.cells, bias + i), 0.0
        if system.is_correlated:
            regression, mixed = dot(i, work, at.mixing + i * m, work, errors)
            error += regression
            put(work, errors + i, error)
        expected, terms = dot(n, work, at.sensors + i * n, trail, x)
        source = (error - expected) * get(work, at.numbers + INVERSE * m + i)
        put(trail, x + n + i, source)
        squares += source * source if size > 0 else 0.0
        combine_cleanly(
            n, trail, x, trail, x, trail, x + n + i, 1, work, at.gains + i * at.pitch, 0, 1, 1e-15
        )
        if size:
            continue
        for k in range(n if step >= 0 else 0):  # A prediction near zero has the rounding of its terms.
            terms += (
                abs(get(trail, before + k))
                * dot(n, system.transposed.cells, matrix + k * n, work, at.sensors + i * n)[1]
            )
        out.notes[3 * series + MASSES] += 1
        if (
            abs(error - expected) > get(work, at.numbers + SLACK * m + i) * (abs(reading) + mixed + terms)
            and not out.notes[3 * series + CONFLICT]
        ):
            out.notes[3 * series + CONFLICT] = t + 1
    put(out.misfits, series, get(out.misfits, series) + squares)
