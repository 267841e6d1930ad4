"""The loop over slices."""

import math
from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Codes, Floats, Ints
from factorgraphs.engines.chains.slices.buckets import Buckets, Pool, collect, distribute
from factorgraphs.engines.chains.slices.islands import (
    Ground,
    Islands,
    carry_island,
    collect_island,
    island_moments,
    loose_column,
)
from factorgraphs.model.evidence import Measured, Soft
from factorgraphs.runtime.kernels import inline, leaf

DONE, IMPOSSIBLE, LOOSE, GROWING, OUT_OF_RANGE = range(5)
_AGREEMENT = 1e-11


class Slice(NamedTuple):
    buckets: Buckets
    islands: Islands
    tables: Ints
    """For each table of the belief: its place, its size, and in the pool the old, the new and its sum."""
    state_start: Ints
    """The pool begins with the evidence on each variable's states."""
    slots: Ints
    """Where each variable lies in a row of the answer, or -1."""
    needs_support: bool


class Space(NamedTuple):
    pool: Pool
    ground: Ground
    following: Floats


class Observed(NamedTuple):
    variables: Ints
    codes: Codes
    soft: Soft
    measured: Measured


@leaf
def advance(
    plan: Slice,
    space: Space,
    observed: Observed,
    begin: int,
    end: int,
    belief: Floats,
    out: Floats,
    history: Floats,
) -> tuple[int, int, int]:
    """Take in rows. A belief ends with the log evidence so far, as does each row of `out`.

    Returns a status, the row that failed, and the column to blame. The belief is then that before this row.
    """
    pool, ground, islands, following = space.pool, space.ground, plan.islands, space.following
    support = pool.support if plan.needs_support else pool.posterior
    for row in range(begin, end):
        for i in range(len(belief) if len(history) else 0):
            history[row, i] = belief[i]
        if not _load(plan, space, observed, row, belief):
            return IMPOSSIBLE, row, -1
        for number in range(len(islands.records)):
            collect_island(islands, number, belief, ground, pool.logs, pool.masses)
            island = islands.records[number]
            for lane in range(island["lanes"]):
                if not pool.logs[island["table"] + lane] < np.inf:
                    return OUT_OF_RANGE, row, -1
        log_z = collect(plan.buckets, pool)
        if log_z == -np.inf:
            return IMPOSSIBLE, row, -1
        distribute(plan.buckets, pool, pool.posterior, False)
        if plan.needs_support:
            distribute(plan.buckets, pool, pool.support, True)

        numbers, is_improper, has_weights = out[row], False, True
        for i in range(len(numbers)):
            numbers[i] = 0.0
        for variable in range(len(plan.slots)):
            first, slot = plan.state_start[variable], plan.slots[variable]
            for state in range(plan.state_start[variable + 1] - first if slot >= 0 else 0):
                numbers[slot + state] = min(pool.posterior[first + state], 1.0)
        for number in range(len(islands.records)):
            island = islands.records[number]
            column = loose_column(islands, number, ground, support, False)
            if column >= 0:
                return LOOSE, row, column
            if island["carried"] and not carry_island(islands, number, ground, support, following):
                return GROWING, row, islands.lists[island["column"] + island["width"] - 1]
            is_loose, possible = loose_column(islands, number, ground, support, True) >= 0, 0
            island_moments(islands, number, ground, pool.posterior, plan.slots, is_loose, numbers)
            for lane in range(island["lanes"] if is_loose else 0):
                possible += 1 if support[island["table"] + lane] > 0 else 0
            is_improper, has_weights = is_improper | is_loose, has_weights & (possible < 2)
        for i in range(0 if has_weights else len(numbers)):  # They would be ratios of infinite integrals.
            numbers[i] = np.nan
        _carry_tables(plan, pool, following)
        following[-1] = belief[-1] + log_z
        numbers[-1] = np.inf if is_improper else following[-1]
        for i in range(len(belief)):
            belief[i] = following[i]
    return DONE, end, -1


@inline
def _load(plan: Slice, space: Space, observed: Observed, row: int, belief: Floats) -> bool:
    """False if a real number is observed twice, with two values."""
    logs, masses, values, start = space.pool.logs, space.pool.masses, space.ground.values, plan.state_start
    for i in range(start[-1]):
        logs[i] = 0.0
    for i in range(len(observed.variables)):
        variable, code = observed.variables[i], observed.codes[i, row]
        own = logs[start[variable] : start[variable + 1]]
        for state in range(len(own) if code >= 0 else 0):
            own[state] = own[state] if state == code else -np.inf
    soft = observed.soft
    for i in range(len(soft.variables)):
        for state in range(soft.start[i + 1] - soft.start[i]):
            logs[start[soft.variables[i]] + state] += soft.logs[soft.start[i] + state, row]
    for table in range(len(plan.tables)):
        place, size, old = plan.tables[table, 0], plan.tables[table, 1], plan.tables[table, 2]
        for i in range(size):
            logs[old + i] = belief[place + i]
        for i in range(size if len(masses) else 0):
            masses[old + i] = belief[place + size + i]
    for i in range(len(values)):
        values[i] = np.nan
    for i in range(len(observed.measured.columns)):
        column, value = observed.measured.columns[i], observed.measured.values[i, row]
        if abs(values[column] - value) > _AGREEMENT * abs(value):
            return False
        values[column] = value if math.isnan(values[column]) else values[column]
    return True


@inline
def _carry_tables(plan: Slice, pool: Pool, belief: Floats) -> None:
    for table in range(len(plan.tables)):
        place, size, _, new, total = plan.tables[table]
        for i in range(size):
            belief[place + i] = pool.logs[new + i] - pool.logs[total]
            belief[place + size + i] = pool.masses[new + i] - pool.masses[total] if len(pool.masses) else 0.0
