"""The two passes of the junction tree algorithm.

Inward, a node sends   m(S) = sum or max over its variables of the product of its operands.
Outward, its belief is that product times  r(S) = P(S) / m(S),  with 0 / 0 = 0, and r replaces m.

The fast path uses scaled linear arithmetic. Each operand carries the range of its positive entries as powers
of two, so a node knows beforehand whether a product could leave the range of a double. If one could, the
kernel stops and is called again in logs. Beliefs are probabilities, so the outward pass is safe either way.
"""

import math
from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Codes, Floats, Ints, Records
from factorgraphs.engines.discrete.blocks import ADD, MULTIPLY, apply, fill, gather, spread
from factorgraphs.engines.discrete.patterns import RUN, SHORTEST_RUN, STEP, block_offset
from factorgraphs.engines.discrete.program import LIKELIHOOD, MESSAGE, QUERY, TABLE, Program
from factorgraphs.model.evidence import Soft
from factorgraphs.runtime.kernels import inline, kernel, leaf
from factorgraphs.runtime.threads import DONE, STOP

_LOWEST, _HIGHEST = -860, 100
"""A node's product stays between these powers of two, which leaves room for its sum and its scale."""
_RESCALE_BELOW, _RESCALE_ABOVE = -32, 4
_UNOBSERVED = 1
"""As a likelihood's low exponent: there is none, so skip it."""


class Memory(NamedTuple):
    """One thread's working memory."""

    work: Floats
    block: Floats
    low: Codes
    """Exponents for each node's message, then for each variable's likelihood."""
    high: Codes
    totals: Floats
    """For each lane: the log of the scales so far, a product of scales still to join it, and scratch."""


def allocate(program: Program) -> Memory:
    sources = len(program.nodes) + len(program.state_start)
    return Memory(
        np.empty(program.workspace_size),
        np.empty(program.block_size),
        np.empty(sources, np.int32),
        np.empty(sources, np.int32),
        np.empty((3, program.lanes)),
    )


class Rows(NamedTuple):
    """The evidence, and where the answers go: row `r` is written to column `r + shift`."""

    variables: Ints
    codes: Codes
    soft: Soft
    log_z: Floats
    probs: Floats
    shift: int


@kernel
def propagate(
    program: Program,
    tables: Floats,
    logs: bool,
    memory: Memory,
    rows: Rows,
    first: int,
    stop: int,
    pulse: Floats,
) -> int:
    """Answer the rows from `first` to `stop`. Returns `stop`, or the row from which logs are needed."""
    bits = memory.work.view(np.int64)
    for row in range(first, stop, program.lanes):
        used = min(program.lanes, stop - row)
        _load_evidence(program, logs, memory, rows, row, used)
        if not _collect(program, tables, logs, memory, bits, pulse):
            return row
        _distribute(program, tables, logs, memory, pulse)
        if pulse[STOP]:
            break
        _store_answers(program, memory, rows, row + rows.shift, used)
    return stop


@leaf
def _load_evidence(program: Program, logs: bool, memory: Memory, rows: Rows, row: int, used: int) -> None:
    lanes, low = program.lanes, memory.low[len(program.nodes) :]
    for variable in range(len(low)):
        low[variable] = _UNOBSERVED
    fill(memory.totals[0], 0.0)
    fill(memory.totals[1], 1.0)
    zero = -np.inf if logs else 0.0
    for i in range(len(rows.variables)):
        first, stop = _open_likelihood(program, logs, memory, rows.variables[i])
        weights = memory.work[first:stop]
        codes = rows.codes[i, row:]
        for state in range(len(weights) // lanes):
            part = weights[state * lanes :]
            for lane in range(used):
                part[lane] = part[lane] if (codes[lane] < 0) | (codes[lane] == state) else zero
    soft = rows.soft
    for i in range(len(soft.variables)):
        first, stop = _open_likelihood(program, logs, memory, soft.variables[i])
        weights = memory.work[first:stop]
        given = soft.logs[soft.start[i] : soft.start[i + 1]]
        lowest = 0.0
        for lane in range(used):
            peak = -np.inf
            for state in range(len(given)):
                peak = max(peak, given[state, row + lane])
            memory.totals[0, lane] += peak
            for state in range(len(given)):
                log, k = given[state, row + lane], state * lanes + lane
                if log > -np.inf:
                    log -= peak
                    lowest = min(lowest, log)
                weights[k] = weights[k] + log if logs else weights[k] * math.exp(log)
        low[soft.variables[i]] = max(low[soft.variables[i]] + max(lowest, -1e4) / math.log(2) - 1, -1e4)


@inline
def _open_likelihood(program: Program, logs: bool, memory: Memory, variable: int) -> tuple[int, int]:
    """Where a variable's likelihood lies. It starts at one if this is the variable's first observation."""
    first, stop = (
        program.state_start[variable] * program.lanes,
        program.state_start[variable + 1] * program.lanes,
    )
    if memory.low[len(program.nodes) + variable] == _UNOBSERVED:
        memory.low[len(program.nodes) + variable] = 0
        fill(memory.work[first:stop], 0.0 if logs else 1.0)
    return first, stop


@inline
def is_input(program: Program, memory: Memory, operand: Records) -> bool:
    if operand["kind"] == LIKELIHOOD:
        return bool(memory.low[len(program.nodes) + operand["source"]] != _UNOBSERVED)
    return bool(operand["kind"] != QUERY)


@inline
def _multiply(
    program: Program, tables: Floats, logs: bool, memory: Memory, node: Records, number: int, first: int
) -> bool:
    """Fill the block with the product of the node's operands from `first` on. False if it is all zero."""
    size = node["block"]
    block = memory.block[:size]
    # Operands that are constant over the block become one number, and a zero there skips the rest.
    seed = 0.0 if logs else 1.0
    if size >= SHORTEST_RUN:
        for k in range(first, node["stop"]):
            operand = program.operands[k]
            pattern = program.patterns[np.uint64(operand["pattern"]) :]
            if pattern[RUN] == size and pattern[STEP] == 0 and is_input(program, memory, operand):
                values = tables if operand["kind"] == TABLE else memory.work
                seed = apply(
                    ADD if logs else MULTIPLY, seed, values[operand["base"] + block_offset(pattern, number)]
                )
        if seed == (-np.inf if logs else 0.0):
            return False
    is_first = True
    for k in range(first, node["stop"]):
        operand = program.operands[k]
        pattern = program.patterns[np.uint64(operand["pattern"]) :]
        is_constant = size >= SHORTEST_RUN and pattern[RUN] == size and pattern[STEP] == 0
        if not is_constant and is_input(program, memory, operand):
            values = tables if operand["kind"] == TABLE else memory.work
            spread(
                block,
                values[np.uint64(operand["base"] + block_offset(pattern, number)) :],
                pattern,
                logs,
                is_first,
                seed,
            )
            is_first = False
    if is_first:
        fill(block, seed)
    return True


_TO_MESSAGE, _TO_SCRATCH, _TO_BELIEFS = range(3)


@leaf
def _sweep(
    program: Program, tables: Floats, logs: bool, memory: Memory, node: Records, target: int, pulse: Floats
) -> None:
    """Walk the node's table. Only a sweep to its message leaves that message out, and stays in logs."""
    block = memory.block[: node["block"]]
    first = node["first"] + (1 if target == _TO_MESSAGE else 0)
    stop = node["stop"] if target == _TO_BELIEFS else node["first"] + 1
    for number in range(node["blocks"]):
        if pulse[STOP]:
            return
        pulse[DONE] += len(block)
        if not _multiply(program, tables, logs, memory, node, number, first):
            continue
        if logs and target != _TO_MESSAGE:
            for i in range(len(block)):
                block[i] = math.exp(block[i]) if block[i] > -745.2 else 0.0
        for k in range(node["first"] + (1 if target == _TO_BELIEFS else 0), stop):
            operand = program.operands[k]
            base = operand["base"]
            if target == _TO_SCRATCH:
                base = program.scratch_from
            elif operand["kind"] == MESSAGE:
                child = program.nodes[operand["source"]]
                if not child["outward"]:
                    continue
                base = program.scratch_from + child["belief"]
            elif operand["kind"] == TABLE or operand["kind"] == LIKELIHOOD:
                continue
            pattern = program.patterns[np.uint64(operand["pattern"]) :]
            into = memory.work[np.uint64(base + block_offset(pattern, number)) :]
            gather(block, into, pattern, logs and target == _TO_MESSAGE)


@leaf
def _collect(program: Program, tables: Floats, logs: bool, memory: Memory, bits: Ints, pulse: Floats) -> bool:
    """The inward pass. False if it needs logs."""
    for number in range(len(program.nodes)):
        node = program.nodes[number]
        if not logs and not _stays_in_range(program, memory, node):
            return False
        first, stop = node["message"], node["message"] + node["size"]
        message, scales = memory.work[first:stop], memory.work[stop : stop + program.lanes]
        fill(message, -np.inf if logs else 0.0)
        _sweep(program, tables, logs, memory, node, np.int64(_TO_MESSAGE), pulse)
        if pulse[STOP]:
            break
        if logs:
            if not node["maximise"]:
                _sum_from_maximum(program, tables, logs, memory, node, message, pulse)
            _rescale(message, scales, memory.totals, logs)
            continue
        low, high = _exponents(bits[first:stop])
        if node["is_root"] or low < _RESCALE_BELOW or high > _RESCALE_ABOVE:
            _rescale(message, scales, memory.totals, logs)
            low, high = _exponents(bits[first:stop])
        else:
            fill(scales, 1.0)
        memory.low[number], memory.high[number] = min(low, 0), max(high, 0)
    return True


@inline
def _stays_in_range(program: Program, memory: Memory, node: Records) -> bool:
    low, high = np.int64(node["low"]), 0
    for k in range(node["first"] + 1, node["stop"]):
        operand = program.operands[k]
        if operand["kind"] == MESSAGE:
            low += memory.low[operand["source"]]
            high += memory.high[operand["source"]]
        elif operand["kind"] == LIKELIHOOD:
            low += min(memory.low[len(program.nodes) + operand["source"]], 0)
    return bool(low >= _LOWEST and high <= _HIGHEST)


@inline
def _exponents(bits: Ints) -> tuple[int, int]:
    """Powers of two around the positive entries. Such doubles order as their bits do, and that vectorises."""
    one = 1023 << 52
    lowest = highest = one
    for i in range(len(bits)):
        lowest = min(lowest, bits[i] if bits[i] > 0 else one)
        highest = max(highest, bits[i])
    return (lowest >> 52) - 1023, ((highest - 1) >> 52) - 1022


@inline
def _sum_from_maximum(
    program: Program,
    tables: Floats,
    logs: bool,
    memory: Memory,
    node: Records,
    message: Floats,
    pulse: Floats,
) -> None:
    """log sum exp(x) = max + log sum exp(x - max)"""
    sums = memory.work[program.scratch_from : program.scratch_from + len(message)]
    for i in range(len(message)):
        message[i] = -message[i] if message[i] > -np.inf else 0.0
        sums[i] = 0.0
    _sweep(program, tables, logs, memory, node, np.int64(_TO_SCRATCH), pulse)
    for i in range(len(message)):
        message[i] = math.log(sums[i]) - message[i] if sums[i] > 0 else -np.inf


@leaf
def _rescale(message: Floats, scales: Floats, totals: Floats, logs: bool) -> None:
    """Bring each lane's largest entry to one, and carry the scale into that lane's total."""
    lanes = len(scales)
    for lane in range(lanes):
        peak = zero = -np.inf if logs else 0.0
        for i in range(lane, len(message), lanes):
            peak = max(peak, message[np.uint64(i)])
        if peak == zero:
            totals[0, lane] = -np.inf
            peak = 0.0 if logs else 1.0
        elif logs:
            totals[0, lane] += peak
        else:
            if not 1e-30 < totals[1, lane] < 1e30:
                totals[0, lane] += math.log(totals[1, lane])
                totals[1, lane] = 1.0
            totals[1, lane] *= peak
        scales[lane] = peak
        inverse = -peak if logs else 1 / peak
        for i in range(lane, len(message), lanes):
            message[np.uint64(i)] = apply(ADD if logs else MULTIPLY, message[np.uint64(i)], inverse)


@leaf
def _distribute(program: Program, tables: Floats, logs: bool, memory: Memory, pulse: Floats) -> None:
    """The outward pass, along the paths that lead to a query."""
    lanes, scratch = program.lanes, memory.work[program.scratch_from :]
    answers = memory.work[program.state_start[-1] * lanes :]
    for query in range(len(program.answers)):
        fill(answers[program.answers[query, 0] * lanes : program.answers[query, 1] * lanes], 0.0)
    for number in range(len(program.nodes) - 1, -1, -1):
        node = program.nodes[number]
        if not node["outward"] or pulse[STOP]:
            continue
        if node["is_root"]:
            fill(scratch[:lanes], 1.0)
            _divide(scratch, memory.work, node, lanes, logs)
        children = program.operands[node["first"] + 1 : node["stop"]]
        for k in range(len(children)):
            if children[k]["kind"] == MESSAGE and program.nodes[children[k]["source"]]["outward"]:
                child = program.nodes[children[k]["source"]]
                fill(scratch[child["belief"] : child["belief"] + child["size"]], 0.0)
        _sweep(program, tables, logs, memory, node, np.int64(_TO_BELIEFS), pulse)
        for k in range(len(children)):
            if children[k]["kind"] == MESSAGE and program.nodes[children[k]["source"]]["outward"]:
                child = program.nodes[children[k]["source"]]
                _divide(scratch[child["belief"] :], memory.work, child, lanes, logs)


@leaf
def _divide(marginal: Floats, work: Floats, node: Records, lanes: int, logs: bool) -> None:
    """Replace a node's message by the separator's marginal over the message before it was rescaled."""
    size = node["size"]
    message, scales = work[node["message"] :], work[node["message"] + size :]
    if logs:
        for i in range(size):
            known = marginal[i] > 0 and message[i] > -np.inf
            message[i] = math.log(marginal[i]) - message[i] - scales[i % lanes] if known else -np.inf
    elif lanes == 1:
        scale = scales[0]
        for i in range(size):
            message[i] = _ratio(marginal[i], message[i] * scale)
    else:
        for first in range(0, size, lanes):
            above, below = marginal[np.uint64(first) :], message[np.uint64(first) :]
            for lane in range(lanes):
                below[lane] = _ratio(above[lane], below[lane] * scales[lane])


@inline
def _ratio(above: float, below: float) -> float:
    return above / (below if below > 0 else np.inf)


@leaf
def _store_answers(program: Program, memory: Memory, rows: Rows, column: int, used: int) -> None:
    """Normalising once more removes the drift of rounding, so that a certain state gets exactly 1."""
    lanes, sums = program.lanes, memory.totals[2]
    for lane in range(used):
        rows.log_z[column + lane] = memory.totals[0, lane] + math.log(memory.totals[1, lane])
    answers = memory.work[program.state_start[-1] * lanes :]
    for query in range(len(program.answers)):
        first, stop = program.answers[query, 0], program.answers[query, 1]
        fill(sums, 0.0)
        for entry in range(first, stop):
            part = answers[np.uint64(entry * lanes) :]
            for lane in range(used):
                sums[lane] += part[lane]
        for entry in range(first, stop):
            part, out = answers[np.uint64(entry * lanes) :], rows.probs[entry, column:]
            for lane in range(used):
                out[lane] = _ratio(part[lane], sums[lane])
