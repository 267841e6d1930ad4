"""Walk down from the roots after the inward pass, choosing one variable at a time.

Given the states of its separator, a bucket's product is proportional to its variable's conditional
distribution (after sums), or says how much each state gives away (after maxima). These kernels need a program
without merged buckets, so that node `i` is bucket `i`.
"""

import math
from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Codes, Floats, Ints
from factorgraphs.engines.discrete.blocks import times
from factorgraphs.engines.discrete.memory import Memory
from factorgraphs.engines.discrete.patterns import entry_offset
from factorgraphs.engines.discrete.program import TABLE, Program
from factorgraphs.engines.discrete.propagation import is_input
from factorgraphs.engines.discrete.reduction import Domains
from factorgraphs.model.wiring import Wiring
from factorgraphs.runtime.kernels import inline, kernel, leaf
from factorgraphs.structure.buckets import BucketTree


class Collected(NamedTuple):
    """Everything that an inward pass leaves behind."""

    program: Program
    tables: Floats
    logs: bool
    memory: Memory
    tree: BucketTree
    domains: Domains


@leaf
def _weigh_states(collected: Collected, bucket: int, entry: int, weights: Floats) -> None:
    """The bucket's product for each kept state of its variable, at one entry of its message."""
    program, tables, logs, memory, _, _ = collected
    node = program.nodes[bucket]
    for state in range(len(weights)):
        block, within = divmod(state * node["size"] + entry, node["block"])
        weight = 0.0 if logs else 1.0
        for k in range(node["first"] + 1, node["stop"]):
            operand = program.operands[k]
            if is_input(operand, memory.ranges, len(program.nodes)):
                values = tables if operand["kind"] == TABLE else memory.work
                value = values[
                    operand["base"] + entry_offset(program.patterns[operand["pattern"] :], block, within)
                ]
                weight = times(weight, value, logs)
        weights[state] = weight


@inline
def _message_entry(collected: Collected, bucket: int, choices: Codes, column: int, lane: int) -> int:
    tree, entry = collected.tree, np.int64(0)
    for k in range(tree.separators.start[bucket], tree.separators.start[bucket + 1]):
        variable = tree.order[tree.separators.items[k]]
        entry = entry * collected.domains.sizes[variable] + choices[variable, column]
    return int(entry * collected.program.lanes + lane)


@kernel
def decode_mode(collected: Collected, below: int, choices: Codes, regrets: Floats) -> None:
    """Choose the best kept state in each maximising bucket before `below`, a column for each lane.

    `regrets` gets what each state would cost in the last lane, indexed like the kept states.
    """
    tree, domains = collected.tree, collected.domains
    for bucket in range(below - 1, -1, -1):
        if not collected.program.nodes[bucket]["maximise"]:
            break
        variable = tree.order[bucket]
        scores = regrets[domains.start[variable] : domains.start[variable] + domains.sizes[variable]]
        for lane in range(choices.shape[1]):
            _weigh_states(collected, bucket, _message_entry(collected, bucket, choices, lane, lane), scores)
            best = 0
            for state in range(len(scores)):
                if scores[state] > scores[best]:
                    best = state
            choices[variable, lane] = best
            peak = scores[best]
            for state in range(len(scores)):
                scores[state] = peak - scores[state] if scores[state] > -np.inf else np.inf


@leaf
def _conditional(collected: Collected, bucket: int, entry: int, probs: Floats) -> None:
    """The distribution of a bucket's variable. Uniform where the separator's states cannot occur."""
    _weigh_states(collected, bucket, entry, probs)
    if collected.logs:
        peak = -np.inf
        for log in probs:
            peak = max(peak, log)
        for state in range(len(probs)):
            probs[state] = math.exp(probs[state] - peak) if peak > -np.inf else 0.0
    total = 0.0
    for weight in probs:
        total += weight
    for state in range(len(probs)):
        probs[state] = probs[state] / total if total > 0 else 1 / len(probs)


@kernel
def list_conditionals(collected: Collected, bucket: int, table: Floats) -> None:
    """A bucket's conditional for every entry of its message."""
    for entry in range(len(table)):
        _conditional(collected, bucket, entry, table[entry])


@inline
def _pick(probs: Floats, uniform: float) -> int:
    """Invert the cumulative distribution. Rounding never lands on a state of probability zero."""
    choice = 0
    for state in range(len(probs)):
        if probs[state] > 0:
            choice = state
            uniform -= probs[state]
            if uniform < 0:
                break
    return choice


@kernel
def draw_samples(
    collected: Collected,
    wiring: Wiring,
    values: Floats,
    offset: Ints,
    barren: Ints,
    lane: int,
    uniforms: Floats,
    states: Codes,
) -> None:
    """Fill `states`, shaped (variables, draws) like `uniforms`. Barren variables are drawn forward, last."""
    tree, domains = collected.tree, collected.domains
    draws = states.shape[1]
    for bucket in range(len(tree.order) - 1, -1, -1):
        variable = tree.order[bucket]
        size = domains.sizes[variable]
        # Draws meet the same separator states again and again, so recent conditionals are remembered.
        slots = 1
        while slots < min(draws, collected.program.nodes[bucket]["size"], (1 << 16) // size):
            slots *= 2
        remembered, probs = np.zeros(slots, np.int64), np.empty((slots, size))
        for draw in range(draws):
            entry = _message_entry(collected, bucket, states, draw, lane)
            slot = entry & (slots - 1)
            if remembered[slot] != entry + 1:
                remembered[slot] = entry + 1
                _conditional(collected, bucket, entry, probs[slot])
            states[variable, draw] = _pick(probs[slot], uniforms[variable, draw])
    for variable in range(len(tree.order)):
        for draw in range(draws):
            states[variable, draw] = domains.kept[domains.start[variable] + states[variable, draw]]
    for i in range(len(barren) - 1, -1, -1):
        factor = barren[i]
        scope = wiring.scopes.items[wiring.scopes.start[factor] : wiring.scopes.start[factor + 1]]
        _draw_forward(values[offset[factor] :], scope, domains.start, uniforms, states)


@leaf
def _draw_forward(table: Floats, scope: Ints, state_start: Ints, uniforms: Floats, states: Codes) -> None:
    child = scope[-1]
    size = state_start[child + 1] - state_start[child]
    total = 0.0  # Every row of a scaled conditional has the same sum.
    for state in range(size):
        total += table[state]
    for draw in range(states.shape[1]):
        row = np.int64(0)
        for parent in scope[:-1]:
            row = row * (state_start[parent + 1] - state_start[parent]) + states[parent, draw]
        states[child, draw] = _pick(table[row * size : (row + 1) * size], uniforms[child, draw] * total)
