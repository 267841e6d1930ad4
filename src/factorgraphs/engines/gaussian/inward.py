"""The inward pass: strong marginals, from the leaves to a table at each root.

An observed value is substituted as each row is read, lane by lane, so one layout serves any evidence.
"""

import math
from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Codes, Flags, Floats, Ints
from factorgraphs.engines.gaussian.bank import Bank
from factorgraphs.engines.gaussian.exchange import (
    CONSTANT,
    EXTRA_CELLS,
    MAGNITUDE,
    VARIANCE,
    any_lane,
    clear_row,
    fold,
)
from factorgraphs.engines.gaussian.fronts import Layout
from factorgraphs.engines.gaussian.lanes import (
    FIRST_DIGIT,
    INDEX,
    NEXT,
    ROW,
    TOTALS,
    Workspace,
    block_lanes,
    enter,
    find_configurations,
    find_lanes,
    gather,
    open_block,
    pivots_of,
    shaped,
    slot_of,
    store,
)
from factorgraphs.model.evidence import Measured
from factorgraphs.runtime.elementary import log
from factorgraphs.runtime.kernels import inline, leaf
from factorgraphs.runtime.threads import STOP

LOG_WEIGHT, MASSES = CONSTANT, MAGNITUDE
"""The cells of a row of totals. MASSES counts the exact rows that were met with no variable left,
and is infinite where some variable is not determined."""

TRUSTED, SHAKEN, COMPARED = range(3)
"""Rounding can leave a tiny pivot where there should be none. Such a pivot changes altogether when the
coefficients are SHAKEN in their last digits, which a second pass finds when it is COMPARED with that one."""

AGREEMENT = 1e-11
_SHAKE = 1.5e-14
_STEADY = 0.05
_ROOT_TWO_PI = math.sqrt(2 * math.pi)


class Collection(NamedTuple):
    maximised: Flags
    """The columns to maximise over. The others are integrated."""
    pinned: Flags
    """Set for each maximised column that an exact row fixes."""
    tables: Floats
    """LOG_WEIGHT and MASSES for the roots' entries and rows, end to end. Zero at the start."""
    check: int


@leaf
def collect(
    bank: Bank,
    layout: Layout,
    space: Workspace,
    variables: Ints,
    codes: Codes,
    measured: Measured,
    collection: Collection,
    pulse: Floats,
) -> bool:
    """Returns whether the tables are plain weights, with no NaN and no MASSES."""
    _load_evidence(space, variables, codes, measured, collection.tables[0])
    for number in range(len(layout.fronts)):
        front = layout.fronts[number]
        total, step, width = (
            front["configurations"] * space.codes.shape[1],
            block_lanes(front),
            front["width"],
        )
        enter(layout, space, number, True)
        for first in range(0, total, step):
            if pulse[STOP]:
                return False
            block = shaped(space.block, 0, width + 2, width, min(step, total - first)).rows
            open_block(bank, layout, space, number, first, block)
            for k in range(layout.children.start[number], layout.children.start[number + 1]):
                _fold_message(bank, layout, space, layout.children.items[k], block)
            for k in range(layout.factors.start[number], layout.factors.start[number + 1]):
                _fold_factor(bank, space, layout.factors.items[k], collection.check == SHAKEN, block)
            _keep_pivots(layout, space, collection, number, first, block)
            if front["parent"] >= 0:
                store(block[front["own"] :], first, slot_of(front, space, width - front["own"]).rows)
            else:
                _add_to_table(layout, space, collection.tables, number, first, block)
        enter(layout, space, number, False)
    logs, masses, is_plain = collection.tables[0], collection.tables[1], True
    for i in range(len(logs)):
        is_plain &= (logs[i] == logs[i]) & (masses[i] == 0)
    return is_plain


@inline
def _load_evidence(space: Workspace, variables: Ints, codes: Codes, measured: Measured, logs: Floats) -> None:
    """A column that is observed twice must agree with itself. The discrete engine sees to that for states."""
    space.places[:] = -1
    space.codes[:] = -1
    space.values[:] = np.nan
    for i in range(len(variables)):
        out, given = space.codes[variables[i]], codes[i]
        for row in range(len(out)):
            out[row] = max(out[row], given[row])
    for i in range(len(measured.columns)):
        held, values = space.values[measured.columns[i]], measured.values[i]
        for row in range(len(held)):
            if abs(held[row] - values[row]) > AGREEMENT * abs(values[row]):
                logs[row] = -np.inf
            held[row] = held[row] if held[row] == held[row] else values[row]


@inline
def _fold_message(bank: Bank, layout: Layout, space: Workspace, child: int, block: Floats) -> None:
    front, row, index = layout.fronts[child], block[NEXT], space.digits[INDEX]
    columns = layout.columns.items[
        layout.columns.start[child] + front["own"] : layout.columns.start[child + 1]
    ]
    message, count = slot_of(front, space, len(columns)).rows, len(columns)
    find_lanes(bank, layout, space, child, row.shape[1])
    for cell in (LOG_WEIGHT, MASSES):
        source, totals = message[count, cell], block[TOTALS, cell]
        for lane in range(len(totals)):
            totals[lane] += source[np.uint64(index[lane])]
    for i in range(count):
        lead = space.places[columns[i]]
        clear_row(row)
        gather(message[i, i], index, row[lead])
        if any_lane(row[lead]):
            for k in range(i + 1, count + EXTRA_CELLS):
                gather(
                    message[i, k],
                    index,
                    row[space.places[columns[k]] if k < count else k - count - EXTRA_CELLS],
                )
            fold_next(block, lead, space.steps)


@inline
def _fold_factor(bank: Bank, space: Workspace, number: int, shaken: bool, block: Floats) -> None:
    factor, row, lanes = bank.factors[number], block[NEXT], block.shape[2]
    scope = bank.scopes.items[bank.scopes.start[number] : bank.scopes.start[number + 1]]
    find_configurations(bank.sizes, space, scope, lanes, True)
    index, rows = space.digits[INDEX], space.digits[ROW]
    logs, log_scales = block[TOTALS, LOG_WEIGHT], bank.log_scales[factor["table"] :]
    for lane in range(lanes):
        logs[lane] += log_scales[np.uint64(index[lane])]
    constants, magnitudes, variances = row[CONSTANT], row[MAGNITUDE], row[VARIANCE]
    errors, count, pitch = space.spare[1], factor["rows"], factor["rows"] * factor["width"]
    for i in range(count):
        clear_row(row)
        given, noise = bank.constants[factor["row"] + i :], bank.variances[factor["row"] + i :]
        exact = -float(factor["rank"] + i)
        for lane in range(lanes):
            entry = np.uint64(index[lane] * count)
            constants[lane], magnitudes[lane] = given[entry], abs(given[entry])
            variances[lane] = noise[entry] if noise[entry] > 0 else exact
            errors[lane] = 0.0
        cell = factor["coefficient"] + i * factor["width"]
        for variable in scope:
            for column in range(bank.column_start[variable], bank.column_start[variable + 1]):
                place, values, source = space.places[column], space.values[column], bank.coefficients[cell:]
                out = row[place] if place >= 0 else space.spare[0]
                shake = (
                    1 + _SHAKE * math.sin(12.9898 * number + 4.81 * i + 78.233 * column) if shaken else 1.0
                )
                for lane in range(lanes):
                    a, value = source[np.uint64(index[lane] * pitch)], values[np.uint64(rows[lane])]
                    term = a * value if value == value else 0.0
                    out[lane] = 0.0 if value == value else a * shake
                    constants[lane], error = subtract_product(
                        constants[lane], a, value if value == value else 0.0
                    )
                    errors[lane] += error
                    magnitudes[lane] = max(magnitudes[lane], abs(term))
                cell += 1
        for lane in range(lanes):
            constants[lane] += errors[lane]
        fold_next(block, 0, space.steps)


@inline
def subtract_product(total: float, a: float, x: float) -> tuple[float, float]:
    """total - a x, and its rounding error (Dekker, 1971). A precise reading is a small difference."""
    (a_high, a_low), (x_high, x_low), product = _halves(a), _halves(x), a * x
    lost = ((a_high * x_high - product) + a_high * x_low + a_low * x_high) + a_low * x_low
    difference = total - product
    taken = total - difference
    return difference, (total - (difference + taken)) + (taken - product) - lost


@inline
def _halves(value: float) -> tuple[float, float]:
    scaled = 134217729.0 * value
    high = scaled - (scaled - value)
    return high, value - high


@leaf
def fold_next(block: Floats, first: int, steps: Floats) -> None:
    """What is left of the row is a misfit, or else an exact statement that either holds or does not."""
    row, logs, masses = block[NEXT], block[TOTALS, LOG_WEIGHT], block[TOTALS, MASSES]
    fold(block, row, first, len(block) - 2, steps)
    constants, magnitudes, variances = row[CONSTANT], row[MAGNITUDE], row[VARIANCE]
    for lane in range(len(logs)):
        b, v = constants[lane], variances[lane]
        conflict = np.inf if abs(b) > AGREEMENT * magnitudes[lane] else 0.0
        logs[lane] -= 0.5 * b * b / v if v > 0 else conflict
        masses[lane] += 0.0 if v > 0 else 1.0


@inline
def _keep_pivots(
    layout: Layout, space: Workspace, collection: Collection, number: int, first: int, block: Floats
) -> None:
    """Integrating a pivot's variable leaves  sqrt(2 pi v) / |a|,  or  1 / |a|  if it is exact."""
    kept, rows = pivots_of(layout.fronts[number], space.pivots, space.codes.shape[1]).rows, space.digits[ROW]
    logs, masses = block[TOTALS, LOG_WEIGHT], block[TOTALS, MASSES]
    for j in range(len(kept)):
        column = layout.columns.items[layout.columns.start[number] + j]
        leads, variances, values = block[j, j], block[j, VARIANCE], space.values[column]
        for lane in range(len(leads) if collection.check == COMPARED else 0):
            before = abs(kept[j, j, first + lane]) / noise_volume(kept[j, VARIANCE, first + lane])
            if abs(before * noise_volume(variances[lane]) - abs(leads[lane])) > _STEADY * abs(leads[lane]):
                leads[lane] = 0.0
        is_maximised, lacks_pivot = collection.maximised[column], False
        for lane in range(len(leads)):
            volume = log(noise_volume(variances[lane]) / abs(leads[lane]))
            logs[lane] += 0.0 if is_maximised | (leads[lane] == 0) else volume
            lacks_pivot |= leads[lane] == 0
        for lane in range(len(leads) if lacks_pivot else 0):
            is_loose = (leads[lane] == 0) & math.isnan(values[np.uint64(rows[lane])])
            masses[lane] = np.inf if is_loose else masses[lane]
        for lane in range(len(leads) if is_maximised else 0):
            collection.pinned[column] |= (leads[lane] != 0) & (variances[lane] < 0)
    store(block, first, kept)


@inline
def noise_volume(variance: float) -> float:
    return _ROOT_TWO_PI * math.sqrt(variance) if variance > 0 else 1.0


@inline
def _add_to_table(
    layout: Layout, space: Workspace, tables: Floats, number: int, first: int, block: Floats
) -> None:
    logs, rows = block[TOTALS, LOG_WEIGHT], space.digits[ROW]
    axes = layout.axes.items[layout.axes.start[number] : layout.axes.start[number + 1]]
    for axis in range(len(axes)):
        codes, digits = space.codes[axes[axis]], space.digits[FIRST_DIGIT + axis]
        for lane in range(len(logs)):
            code = codes[np.uint64(rows[lane])]
            logs[lane] = logs[lane] if (code < 0) | (code == digits[lane]) else -np.inf
    first += layout.fronts[number]["table"] * space.codes.shape[1]
    for table in range(2):
        source, out = block[TOTALS, MASSES if table else LOG_WEIGHT], tables[table, first:]
        for lane in range(len(source)):
            out[lane] += source[lane]
