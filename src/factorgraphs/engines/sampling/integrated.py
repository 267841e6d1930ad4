"""Sweeps over the discrete variables of a hybrid graph, with the real ones integrated out.

The integral has a log weight and a *rank*: the point masses that are met, less a heavy fine for each exact
row that is broken. A higher rank outweighs any weight, unless the integral is raised to a tiny power.
"""

import math
from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Codes, Floats, Ints
from factorgraphs.engines.gaussian.bank import Bank
from factorgraphs.engines.gaussian.exchange import (
    CONSTANT,
    EXTRA_CELLS,
    MAGNITUDE,
    STEP_ROWS,
    VARIANCE,
    clear_row,
    fold,
)
from factorgraphs.engines.gaussian.inward import AGREEMENT, LOG_WEIGHT, MASSES, noise_volume
from factorgraphs.engines.gaussian.lanes import MOST_LANES, NEXT, TOTALS, shaped
from factorgraphs.engines.hybrid.parts import Parts
from factorgraphs.engines.sampling.chains import Keep, Walker, conditional, redraw
from factorgraphs.engines.sampling.tours import CLOSING, FIRST_VISIT, OPENING, TOTAL, WEIGHING, Tour
from factorgraphs.engines.terms import Flat, Terms
from factorgraphs.runtime.budget import Budget
from factorgraphs.runtime.elementary import log
from factorgraphs.runtime.kernels import call_fixed, inline, leaf

PER_RANK = 1e100
_BROKEN = 1e6
_SLICE, _MOST_CELLS = 5e7, 1 << 19


class Space(NamedTuple):
    values: Floats
    """Of each column, with NaN for the hidden ones."""
    places: Ints
    slots: Floats
    block: Floats
    steps: Floats
    configurations: Ints
    trials: Floats
    """A log weight and a rank, for each state and lane."""
    logs: Floats
    nodes: Floats
    integrates: bool
    """If not, the real variables are maximised."""


class IntegratingWalker(Walker):
    """`flat` holds the discrete factors. The others are in `parts`, and `values` is their evidence."""

    integrates = True

    def __init__(self, flat: Flat, prior: Floats, parts: Parts, values: Floats, tour: Tour) -> None:
        super().__init__(flat, prior)
        self._bank, self._values, self._tour = parts.bank, values, tour
        widths = np.diff(tour.columns.start)
        self._block_cells = int((widths.max(initial=0) + EXTRA_CELLS) ** 2)
        costs = tour.stages.sums((20 + (widths + 1) ** 3)[tour.stages.items])
        visits = costs[FIRST_VISIT + 1 :: 2] @ flat.sizes[tour.variables]
        self.sweep_cost += 3.0 * float(costs.sum() + visits)
        self.lane_bytes = 8.0 * (tour.slot_start[-1] + self._block_cells + len(tour.variables))
        self.lanes = int(
            np.clip(min(8 * _MOST_CELLS / self.lane_bytes, _SLICE / self.sweep_cost), 1, MOST_LANES)
        )

    @property
    def has_zeros(self) -> bool:
        return self.flat.has_zeros or not self._bank.variances.all()

    def sweep(self, states: Codes, power: float, count: int, keep: Keep, rng: np.random.Generator) -> Floats:
        """Of a few chains, a row each. Returns their log weights and their ranks."""
        tour, lanes, most = self._tour, len(states), int(self.flat.sizes.max())
        space = Space(
            self._values,
            np.empty(len(self._values), np.int64),
            np.empty(tour.slot_start[-1] * lanes),
            np.empty(self._block_cells * lanes),
            np.empty((STEP_ROWS, lanes)),
            np.empty(lanes, np.int64),
            np.empty((most, 2, lanes)),
            np.empty(most),
            self.flat.node_scratch(),
            self.integrates,
        )
        uniforms = rng.random((count, len(tour.variables), lanes))
        arguments = (self.flat.terms, self.prior, self._bank, tour, space, states, uniforms, power, keep)
        call_fixed(sweep_integrated, math.inf, *arguments)
        return space.trials[0]  # type: ignore[no-any-return]

    def wander(self, states: Codes, count: int, keep: Keep, rng: np.random.Generator, budget: Budget) -> None:
        step = max(int(_SLICE / self.sweep_cost / 4), 1)
        for first in range(0, count, step):
            own = keep._replace(trace=keep.trace[first : first + step])
            self.sweep(states[None], 1.0, min(step, count - first), own, rng)
            budget.tick((first + step) / count)


@leaf
def sweep_integrated(
    terms: Terms,
    prior: Floats,
    bank: Bank,
    tour: Tour,
    space: Space,
    states: Codes,
    uniforms: Floats,
    power: float,
    keep: Keep,
) -> None:
    """Leaves the final totals as the first of the trials. The trace is that of the first lane.

    A power below one is that of the real part alone.
    """
    trials = space.trials
    for i in range(max(len(uniforms), 1)):
        _run_stage(bank, tour, space, states, np.int64(OPENING), trials[0], True)
        for j in range(len(tour.variables) if len(uniforms) else 0):
            variable, stage = tour.variables[j], FIRST_VISIT + 2 * j
            first, stop = terms.state_start[variable], terms.state_start[variable + 1]
            logs = space.logs[: stop - first]
            _run_stage(bank, tour, space, states, stage, trials[0], True)
            for state in range(len(logs)):
                for lane in range(len(states)):
                    states[lane, variable] = state
                _run_stage(bank, tour, space, states, stage + 1, trials[state], True)
            for lane in range(len(states)):
                conditional(
                    terms, variable, states[lane], max(power, 1.0), np.inf, prior[first:], logs, space.nodes
                )
                _add_trials(trials, lane, power, logs)
                states[lane, variable] = redraw(logs, uniforms[i, j, lane], keep, first)
            _run_stage(bank, tour, space, states, stage + 1, trials[0], False)
        for variable in range(states.shape[1] if len(keep.trace) else 0):
            keep.trace[i, variable] = states[0, variable]
    _run_stage(bank, tour, space, states, np.int64(CLOSING if len(uniforms) else WEIGHING), trials[0], True)


@inline
def _add_trials(trials: Floats, lane: int, power: float, logs: Floats) -> None:
    best = -np.inf
    for state in range(len(logs)):
        best = max(best, trials[state, 1, lane]) if logs[state] > -np.inf else best
    for state in range(len(logs)):
        lag = best - trials[state, 1, lane]
        logs[state] += power * (trials[state, 0, lane] - PER_RANK * lag) if power < 1 or not lag else -np.inf


@leaf
def _run_stage(
    bank: Bank,
    tour: Tour,
    space: Space,
    states: Codes,
    stage: int | np.int64,
    totals: Floats,
    with_totals: bool,
) -> None:
    lanes = len(states)
    for lane in range(lanes):
        totals[0, lane] = totals[1, lane] = 0.0
    for task in tour.stages.items[tour.stages.start[stage] : tour.stages.start[stage + 1]]:
        is_total, edge = task % 3 == TOTAL, task // 3
        if is_total and not with_totals:
            continue
        columns = tour.columns.items[tour.columns.start[task] : tour.columns.start[task + 1]]
        width = len(columns)
        block = shaped(space.block, 0, width + 2, width, lanes).rows
        for j in range(width):
            space.places[columns[j]] = j
        for j in range(width + 1):
            clear_row(block[j])
        for k in range(tour.inputs.start[task], tour.inputs.start[task + 1]):
            _take_message(tour, space, tour.inputs.items[k], block)
        for k in range(tour.factors.start[task], tour.factors.start[task + 1]):
            _take_factor(bank, space, states, tour.factors.items[k], block)
        kept = 0 if is_total else tour.separators.start[edge + 1] - tour.separators.start[edge]
        logs, ranks = block[TOTALS, LOG_WEIGHT], block[TOTALS, MASSES]
        for j in range(width - kept if space.integrates else 0):
            leads, variances = block[j, j], block[j, VARIANCE]
            for lane in range(lanes):  # A loose variable draws the chain, so that it is reported.
                logs[lane] += log(noise_volume(variances[lane]) / abs(leads[lane])) if leads[lane] else 0.0
                ranks[lane] += leads[lane] == 0
        for lane in range(lanes if is_total else 0):
            totals[0, lane] += logs[lane]
            totals[1, lane] += ranks[lane]
        slot = shaped(
            space.slots, tour.slot_start[edge] * lanes, 0 if is_total else kept + 1, kept, lanes
        ).rows
        for j in range(len(slot)):
            for k in range(kept + EXTRA_CELLS):
                source, out = block[width - kept + j, width - kept + k], slot[j, k]
                for lane in range(lanes):
                    out[lane] = source[lane]


@inline
def _take_message(tour: Tour, space: Space, edge: int, block: Floats) -> None:
    columns = tour.separators.items[tour.separators.start[edge] : tour.separators.start[edge + 1]]
    row, count, lanes = block[NEXT], len(columns), block.shape[2]
    message = shaped(space.slots, tour.slot_start[edge] * lanes, count + 1, count, lanes).rows
    for cell in (LOG_WEIGHT, MASSES):
        source, out = message[count, cell], block[TOTALS, cell]
        for lane in range(lanes):
            out[lane] += source[lane]
    for i in range(count):
        clear_row(row)
        for k in range(i, count + EXTRA_CELLS):
            source, out = (
                message[i, k],
                row[space.places[columns[k]] if k < count else k - count - EXTRA_CELLS],
            )
            for lane in range(lanes):
                out[lane] = source[lane]
        _take_row(block, space.steps)


@inline
def _take_factor(bank: Bank, space: Space, states: Codes, number: int, block: Floats) -> None:
    factor, row, index, lanes = bank.factors[number], block[NEXT], space.configurations, len(states)
    scope = bank.scopes.items[bank.scopes.start[number] : bank.scopes.start[number + 1]]
    for lane in range(lanes):
        index[lane] = 0
    for variable in scope:
        for lane in range(lanes if bank.sizes[variable] > 1 else 0):
            index[lane] = index[lane] * bank.sizes[variable] + states[lane, variable]
    logs, log_scales = block[TOTALS, LOG_WEIGHT], bank.log_scales[factor["table"] :]
    for lane in range(lanes):
        logs[lane] += log_scales[np.uint64(index[lane])]
    constants, magnitudes, variances = row[CONSTANT], row[MAGNITUDE], row[VARIANCE]
    count, pitch = factor["rows"], factor["rows"] * factor["width"]
    for i in range(count):
        clear_row(row)
        given, noise = bank.constants[factor["row"] + i :], bank.variances[factor["row"] + i :]
        exact, cell = -float(factor["rank"] + i), factor["coefficient"] + i * factor["width"]
        for lane in range(lanes):
            entry = np.uint64(index[lane] * count)
            constants[lane], magnitudes[lane] = given[entry], abs(given[entry])
            variances[lane] = noise[entry] if noise[entry] > 0 else exact
        for variable in scope:
            for column in range(bank.column_start[variable], bank.column_start[variable + 1]):
                value, source = space.values[column], bank.coefficients[cell:]
                cell += 1
                if math.isnan(value):
                    out = row[space.places[column]]
                    for lane in range(lanes):
                        out[lane] = source[np.uint64(index[lane] * pitch)]
                    continue
                for lane in range(lanes):
                    term = source[np.uint64(index[lane] * pitch)] * value
                    constants[lane] -= term
                    magnitudes[lane] = max(magnitudes[lane], abs(term))
        _take_row(block, space.steps)


@leaf
def _take_row(block: Floats, steps: Floats) -> None:
    row, logs, ranks = block[NEXT], block[TOTALS, LOG_WEIGHT], block[TOTALS, MASSES]
    fold(block, row, 0, len(block) - 2, steps)
    constants, magnitudes, variances = row[CONSTANT], row[MAGNITUDE], row[VARIANCE]
    for lane in range(len(logs)):
        b, v = constants[lane], variances[lane]
        logs[lane] -= 0.5 * b * b / v if v > 0 else 0.0
        ranks[lane] += 0.0 if v > 0 else -_BROKEN if abs(b) > AGREEMENT * magnitudes[lane] else 1.0
