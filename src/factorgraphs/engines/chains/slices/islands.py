"""The real part of a slice. An island is a set of real variables that factors join, now or through time.

Its rows are folded into one triangle, with a lane for each configuration of its discrete variables. The
carried columns come last, so the end of the triangle is the next belief, and it may lack pivots.
"""

import math
from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Floats, Ints, Record, Records
from factorgraphs.engines.gaussian.bank import Bank
from factorgraphs.engines.gaussian.exchange import CONSTANT, EXTRA_CELLS, MAGNITUDE, VARIANCE, clear_row
from factorgraphs.engines.gaussian.inward import LOG_WEIGHT, MASSES, fold_next, noise_volume, subtract_product
from factorgraphs.engines.gaussian.lanes import NEXT, TOTALS, shaped
from factorgraphs.runtime.kernels import inline, leaf

ISLAND = np.dtype(
    [
        (field, np.int64)
        for field in (
            *("lanes", "table", "block"),
            *("column", "width", "carried"),  # Its columns in `lists`, and how many of the last are carried.
            *("variable", "variables", "factor", "factors"),  # More lists. A factor is a number and an index.
            *("belief", "configurations"),  # Where its triangles lie in a belief, and how many there are.
            *("before", "after"),  # Each lane's triangle in the old belief (-1 for none), and in the new.
        )
    ]
)
_SHAKE, _STEADY = 1.5e-14, 0.05
_CANCELLED = 1e-10
_SAME = 1e-12
_SHARPEST = 1e100
"""A row that says more than this is exact. Otherwise a state that decays without noise would overflow."""
_CARRIED_RANK = -0.5
"""The belief's exact rows come before all others."""
u = np.uint64


class Islands(NamedTuple):
    records: Records
    lists: Ints
    bank: Bank


class Ground(NamedTuple):
    """Work space. `values` and `places` have an entry for each column, the previous slice's included."""

    values: Floats
    places: Ints
    """Where each hidden column lies in its triangle."""
    widths: Ints
    """How many hidden columns each island has."""
    blocks: Floats
    spare: Floats
    steps: Floats


@leaf
def collect_island(
    islands: Islands, number: int, belief: Floats, ground: Ground, logs: Floats, masses: Floats
) -> None:
    """Fold the island's rows, and fill in its table."""
    island, width = islands.records[number], 0
    lanes, is_proper = island["lanes"], island["before"] >= 0
    for column in islands.lists[island["column"] : island["column"] + island["width"]]:
        ground.places[column] = width if math.isnan(ground.values[column]) else -1
        width += 1 if ground.places[column] >= 0 else 0
    ground.widths[number] = width
    held = _triangles(island, belief).rows
    for configuration in range(len(held)):
        for j in range(island["carried"]):
            is_proper &= held[configuration, j, j] != 0
    block = shaped(ground.blocks, island["block"], width + 2, width, lanes).rows
    _fold_rows(islands, island, held, ground, 0.0, block)
    if island["carried"] and not is_proper:
        shaken = shaped(ground.spare, 0, width + 2, width, lanes).rows
        _fold_rows(islands, island, held, ground, _SHAKE, shaken)
        _drop_rounding(block, shaken, ground.steps)
    for lane in range(lanes):
        total = block[TOTALS, LOG_WEIGHT, lane]
        for j in range(width):
            total += _volume(block[j, j, lane], block[j, VARIANCE, lane])
        logs[island["table"] + lane] = total
        if len(masses):
            masses[island["table"] + lane] = block[TOTALS, MASSES, lane]


class _Triangles(NamedTuple):
    rows: Floats


@inline
def _triangles(island: Record, belief: Floats) -> _Triangles:
    count, width = island["configurations"], island["carried"]
    cells = belief[island["belief"] : island["belief"] + count * width * (width + EXTRA_CELLS)]
    return _Triangles(cells.reshape((count, width, width + EXTRA_CELLS)))


@inline
def _volume(lead: float, variance: float) -> float:
    return math.log(noise_volume(variance) / abs(lead)) if lead != 0 else 0.0


@leaf
def _fold_rows(
    islands: Islands, island: Record, held: Floats, ground: Ground, shake: float, block: Floats
) -> None:
    lists, bank, row, lanes = islands.lists, islands.bank, block[NEXT], block.shape[2]
    for j in range(len(block) - 1):
        clear_row(block[j])
    logs, count = block[TOTALS, LOG_WEIGHT], island["carried"] if island["before"] >= 0 else 0
    carried = lists[island["column"] + island["width"] - count :]
    for j in range(count):
        clear_row(row)
        first = ground.places[carried[0] + len(ground.places) // 2]
        for lane in range(lanes):
            source = held[lists[island["before"] + lane], j]
            for k in range(j, count):
                row[u(first + k), lane] = _shaken(source[k], shake, 0.37 * j, k)
            for cell in range(-EXTRA_CELLS, 0):
                row[cell, lane] = source[cell]
            logs[lane] -= _volume(source[j], source[VARIANCE])
        fold_next(block, first + j, ground.steps)
    for at in range(island["factor"], island["factor"] + 2 * island["factors"], 2):
        number, index = lists[at], lists[lists[at + 1] :]
        factor = bank.factors[number]
        for lane in range(lanes):
            logs[lane] += bank.log_scales[u(factor["table"] + index[lane])]
        for i in range(factor["rows"]):
            clear_row(row)
            for lane in range(lanes):
                entry = index[lane] * factor["rows"] + i
                constant, variance = (
                    bank.constants[u(factor["row"] + entry)],
                    bank.variances[u(factor["row"] + entry)],
                )
                cell, magnitude, errors = factor["coefficient"] + entry * factor["width"], abs(constant), 0.0
                for k in range(bank.scopes.start[number], bank.scopes.start[number + 1]):
                    variable = bank.scopes.items[u(k)]
                    for column in range(bank.column_start[u(variable)], bank.column_start[u(variable + 1)]):
                        a, place = bank.coefficients[u(cell)], ground.places[u(column)]
                        cell += 1
                        if place >= 0:
                            row[u(place), lane] = _shaken(a, shake, factor["rank"] + i + 0.5, column)
                        elif a != 0:
                            constant, error = subtract_product(constant, a, ground.values[u(column)])
                            magnitude = max(magnitude, abs(a * ground.values[u(column)]))
                            errors += error
                row[CONSTANT, lane], row[MAGNITUDE, lane] = constant + errors, magnitude
                row[VARIANCE, lane] = variance if variance > 0 else -float(factor["rank"] + i)
            fold_next(block, 0, ground.steps)


@inline
def _shaken(coefficient: float, shake: float, row: float, column: int) -> float:
    return coefficient * (1 + shake * math.sin(12.9898 * row + 78.233 * column)) if shake else coefficient


@leaf
def _drop_rounding(block: Floats, shaken: Floats, steps: Floats) -> None:
    """A pivot that changes with the coefficients' last digits is only rounding. Its row is folded further."""
    for j in range(len(block) - 2):
        clear_row(block[NEXT])
        clear_row(shaken[NEXT])
        for lane in range(block.shape[2]):
            lead = abs(block[j, j, lane]) / noise_volume(block[j, VARIANCE, lane])
            other = abs(shaken[j, j, lane]) / noise_volume(shaken[j, VARIANCE, lane])
            for each in (block, shaken):
                for k in range(j, block.shape[1] if abs(lead - other) > _STEADY * lead else j):
                    each[NEXT, k, lane] = each[j, k, lane] if k > j else 0.0
                    each[j, k, lane] = 1.0 if k == block.shape[1] - 1 else 0.0
        for each in (block, shaken):
            fold_next(each, j + 1, steps)


@leaf
def loose_column(islands: Islands, number: int, ground: Ground, support: Floats, are_carried: bool) -> int:
    """A column without a pivot in some possible lane, among the carried ones or among the rest. Or -1."""
    island, width = islands.records[number], ground.widths[number]
    block = shaped(ground.blocks, island["block"], width + 2, width, island["lanes"]).rows
    split = island["width"] - island["carried"]
    for k in range(split if are_carried else 0, island["width"] if are_carried else split):
        column = islands.lists[island["column"] + k]
        place = ground.places[column]
        for lane in range(island["lanes"] if place >= 0 else 0):
            if block[place, place, lane] == 0 and support[island["table"] + lane] > 0:
                return int(column)
    return -1


@leaf
def carry_island(islands: Islands, number: int, ground: Ground, support: Floats, belief: Floats) -> bool:
    """Write the island's next belief. False if two possible lanes want different triangles in one place."""
    island, width = islands.records[number], ground.widths[number]
    block = shaped(ground.blocks, island["block"], width + 2, width, island["lanes"]).rows
    held, count = _triangles(island, belief).rows, island["carried"]
    columns, row = islands.lists[island["column"] + island["width"] - count :], ground.spare
    is_set = ground.steps[0]
    for configuration in range(len(held)):  # One that is impossible keeps these harmless rows.
        is_set[configuration] = 0.0
        for j in range(count):
            for k in range(count + EXTRA_CELLS):
                held[configuration, j, k] = 1.0 if (k == j) | (k == count + EXTRA_CELLS - 1) else 0.0
    for lane in range(island["lanes"]):
        if support[island["table"] + lane] == 0:
            continue
        configuration = islands.lists[island["after"] + lane]
        for j in range(count):
            place, largest = ground.places[columns[j]], 0.0
            for k in range(count):
                other = ground.places[columns[k]]
                row[k] = block[place, other, lane] if (place >= 0) & (other >= 0) else 1.0 * (k == j)
                largest = max(largest, abs(row[k]))
            constant = block[place, CONSTANT, lane] if place >= 0 else ground.values[columns[j]]
            variance = block[place, VARIANCE, lane] if place >= 0 else -1.0
            is_exact = (variance <= 0) | (largest > _SHARPEST * math.sqrt(abs(variance)))
            scale = math.copysign(1 / (largest if is_exact else math.sqrt(variance)), row[j])
            magnitude = max(abs(constant), block[place, MAGNITUDE, lane] if place >= 0 else 0.0)
            row[count] = constant
            for k in range(count + 1):
                value, old = row[k] * scale, held[configuration, j, k]
                if is_set[configuration] and abs(value - old) > _SAME * abs(old):
                    return False
                held[configuration, j, k] = value
            if is_set[configuration] and is_exact != (held[configuration, j, VARIANCE] < 0):
                return False
            held[configuration, j, MAGNITUDE] = magnitude * abs(scale) if is_exact else 0.0
            held[configuration, j, VARIANCE] = _CARRIED_RANK if is_exact else 1.0
        is_set[configuration] = 1.0
    return True


@leaf
def island_moments(
    islands: Islands, number: int, ground: Ground, posterior: Floats, slots: Ints, is_loose: bool, out: Floats
) -> None:
    """Mix the lanes' moments into `out`, which starts at zero. A slot has a weight, a mean and a cov."""
    island, width, start = islands.records[number], ground.widths[number], islands.bank.column_start
    block = shaped(ground.blocks, island["block"], width + 2, width, island["lanes"]).rows
    roots, seen = ground.spare[: width * (width + 1)].reshape((width, width + 1)), 0.0
    for lane in range(island["lanes"]):
        weight = posterior[island["table"] + lane]
        if weight == 0:
            continue
        _substitute(block, lane, is_loose, roots)
        share = weight / (seen + weight)
        seen += weight
        for variable in islands.lists[island["variable"] : island["variable"] + island["variables"]]:
            if slots[variable] < 0:
                continue
            size, first, own = start[variable + 1] - start[variable], start[variable], out[slots[variable] :]
            gaps, own[0] = ground.spare[roots.size :], 1.0
            for i in range(size):
                place = ground.places[first + i]
                gaps[i] = (roots[place, width] if place >= 0 else ground.values[first + i]) - own[1 + i]
                own[1 + i] += share * gaps[i]
                for k in range(i + 1):
                    other, total = ground.places[first + k], 0.0
                    for column in range(max(place, other), width if min(place, other) >= 0 else -1):
                        total += roots[u(place), u(column)] * roots[u(other), u(column)]
                    at = 1 + size + i * size + k
                    total = share * total + (1 - share) * (own[at] + share * gaps[i] * gaps[k])
                    own[at] = own[1 + size + k * size + i] = np.inf if (i == k) & math.isnan(total) else total


@leaf
def _substitute(block: Floats, lane: int, is_loose: bool, roots: Floats) -> None:
    """Each column as weights on independent unit noises, and then its mean, which is NaN if it has none."""
    width = len(roots)
    for j in range(width - 1, -1, -1):
        row, lead = roots[j], block[j, j, lane]
        for k in range(j, width):
            row[k] = 0.0
        row[j] = math.sqrt(max(block[j, VARIANCE, lane], 0.0))
        row[width], inverse = block[j, CONSTANT, lane], 1 / lead if lead != 0 else 1.0
        for i in range(j + 1, width):
            a, source = block[j, i, lane], roots[i]
            for k in range(i, width + 1 if a != 0 else i):
                term = a * source[u(k)]
                rest = row[u(k)] - term
                is_free = is_loose and k < width and block[k, k, lane] == 0
                row[u(k)] = 0.0 if is_free and abs(rest) < _CANCELLED * abs(term) else rest
        for k in range(j, width + 1):
            row[k] *= inverse
    for k in range(width if is_loose else 0):
        for j in range(k + 1 if block[k, k, lane] == 0 else 0):
            roots[j, width] = np.nan if roots[j, k] != 0 else roots[j, width]
