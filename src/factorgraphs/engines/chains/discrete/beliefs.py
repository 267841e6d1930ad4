"""What the messages give: marginals, expected moves and draws.

Each is tried in plain numbers, and redone in logs if a message is in logs or the total is below `LOW`.
"""

import math
from collections.abc import Sized

from factorgraphs.arrays import Codes, Floats, Ints
from factorgraphs.engines.chains.discrete.layout import BACKWARD, FORWARD, LOW, TINY, Chains, table_start
from factorgraphs.engines.chains.discrete.products import product, registers
from factorgraphs.engines.chains.discrete.sums import (
    Messages,
    add_logs,
    exponentiate,
    log_product,
    take_peak,
    weighed_logs,
)
from factorgraphs.runtime.kernels import inline, leaf, reassociating

MOVES_AT_ONCE = 64
ONES = 5
"""The last row of the scratch space, which holds ones."""


@leaf
def combine(
    chains: Chains,
    first: int,
    last: int,
    own: int,
    forward: Messages,
    backward: Messages,
    log_z: Floats,
    ends: Floats,
    scratch: Floats,
) -> None:
    """Replace forward messages by marginals, which are filtered if `backward` is empty, and NaN if there are
    none. The last step of a sequence completes `log_z`, and leaves its logs in `ends`.
    """
    size, t = forward.values.shape[1], first
    logs, weights = scratch[0, :size], scratch[1]
    while t < last:
        while t >= chains.start[own + 1]:
            own += 1
        end = chains.start[own + 1] - 1
        stop, ones = min(last, end), scratch[ONES]
        if size == 4:  # The loops unroll, as in a sweep.
            t = _plain_marginals(chains, (0, 0, 0, 0), t, stop, forward, backward, ones, registers())
        else:
            t = _plain_marginals(chains, logs, t, stop, forward, backward, ones, weights)
        if t == last:
            break
        shift = weighed_logs(chains, forward, t, logs)
        if len(backward.values) and t < end:
            add_logs(backward.values[t], backward.are_logs[t], logs)
        peak, total = _from_logs(logs, weights)
        for j in range(size):
            forward.values[t, j] = weights[j] / total
        if t == end:
            scale = math.log(total) if total > 0 else 0.0
            log_z[own] += shift + peak + scale
            for j in range(size):
                ends[own, j] = logs[j] - scale
        t += 1


@inline
def _plain_marginals(
    chains: Chains,
    states: Sized,
    first: int,
    last: int,
    forward: Messages,
    backward: Messages,
    ones: Floats,
    weights: Floats,
) -> int:
    """Returns the first step that needs logs."""
    is_smoothing = len(backward.values) > 0
    for t in range(max(first, 0), last):  # This shows the compiler that no index wraps around.
        if forward.are_logs[t] or (is_smoothing and backward.are_logs[t]):
            return t
        out, other = forward.values[t], backward.values[t] if is_smoothing else ones
        total = _weigh(states, out, chains.emissions.plain[chains.rows[t]], other, weights)
        if total < LOW:
            return t
        for j in range(len(states)):
            out[j] = weights[j] * (1 / total)
    return last


@reassociating
def _weigh(states: Sized, message: Floats, emission: Floats, other: Floats, out: Floats) -> float:
    total = 0.0
    for j in range(len(states)):
        out[j] = weight = message[j] * other[j] * (emission[j] if emission[j] > TINY else 0.0)
        total += weight
    return total


@leaf
def _from_logs(logs: Floats, out: Floats) -> tuple[float, float]:
    """Plain weights without their peak. Returns that and their sum."""
    peak, total = take_peak(logs), 0.0
    exponentiate(logs, -708.0, out)
    for j in range(len(logs)):
        total += out[j]
    return peak, total


@leaf
def count_moves(
    chains: Chains,
    first: int,
    last: int,
    forward: Messages,
    backward: Messages,
    counts: Floats,
    leaving: Floats,
    arriving: Floats,
    scratch: Floats,
) -> None:
    """Add up the expected moves out of these steps, for fresh sequences that share one table.

    A move from i to j has probability u[i] transition[i, j] v[j] / total. Plain steps add u v' / total to
    `counts[0]`, a block at a time, and the table is left to the caller. Steps in logs add to `counts[1]`.
    """
    size, plain, held = forward.values.shape[1], chains.emissions.plain, 0
    states, u, ahead, ones = counts[0, 0], scratch[0], scratch[3], scratch[ONES]
    for t in range(first, last):
        if t + 1 < len(chains.links) and chains.links[t + 1] >= 0:
            total = 0.0
            if not (forward.are_logs[t] or backward.are_logs[t + 1]):
                _weigh(states, forward.values[t], plain[chains.rows[t]], ones, u)
                product(u, size, chains.transitions.plain, 0, size, ahead, False)
                emission, v = plain[chains.rows[t + 1]], arriving[held * size :]
                _weigh(states, backward.values[t + 1], emission, ones, v)
                total = _weigh(states, backward.values[t + 1], emission, ahead, scratch[1])
            if total < LOW:
                _count_in_logs(chains, t, forward, backward, counts[1], scratch)
            else:
                for i in range(size):
                    leaving[i, held] = u[i] * (1 / total)
                held += 1
        if held == MOVES_AT_ONCE or (held and t + 1 == last):
            for i in range(size):
                product(leaving[i], held, arriving, 0, size, ahead, False)
                for j in range(size):
                    counts[0, i, j] += ahead[j]
            held = 0


@leaf
def _count_in_logs(
    chains: Chains, t: int, forward: Messages, backward: Messages, counts: Floats, scratch: Floats
) -> None:
    size, transitions = len(counts), chains.transitions
    u, ahead, v = scratch[0], scratch[3, :size], scratch[4, :size]
    weighed_logs(chains, forward, t, u)
    log_product(transitions, 0, FORWARD, u, ahead, scratch)
    weighed_logs(chains, backward, t + 1, v)
    add_logs(ahead, True, v)
    _, total = _from_logs(v, scratch[1])
    for j in range(size):
        if scratch[1, j] > 0:
            for i in range(transitions.bands[FORWARD, j, 0], transitions.bands[FORWARD, j, 1]):
                share = u[i] + transitions.logs[i * size + j] - ahead[j]
                if share > -700:
                    counts[i, j] += math.exp(share) * (scratch[1, j] / total)


@leaf
def draw_back(
    chains: Chains, first: int, last: int, forward: Messages, uniforms: Floats, drawn: Codes, scratch: Floats
) -> None:
    """Draw these steps of fresh sequences, last first, each given the next. `drawn` is `(steps, draws)`."""
    size, transitions = forward.values.shape[1], chains.transitions
    logs, weights, ones = scratch[0, :size], scratch[1], scratch[ONES]
    for t in range(last - 1, first - 1, -1):
        link = chains.links[t + 1] if t + 1 < len(chains.links) else -1
        emission = chains.emissions.plain[chains.rows[t]]
        for draw in range(drawn.shape[1]):
            at, total = 0, 0.0
            if link >= 0:
                at = table_start(transitions, link, BACKWARD, size) + drawn[t + 1, draw] * size
            if not forward.are_logs[t]:
                column = transitions.plain[at:] if link >= 0 else ones
                total = _weigh(logs, forward.values[t], emission, column, weights)
            if total < LOW:
                weighed_logs(chains, forward, t, logs)
                if link >= 0:
                    add_logs(transitions.logs[at : at + size], True, logs)
                _, total = _from_logs(logs, weights)
            left, state = uniforms[t - first, draw] * total, 0
            for j in range(size):
                if left >= 0 and weights[j] > 0:
                    state = j
                left -= weights[j]
            drawn[t, draw] = state


@leaf
def walk(cumulative: Floats, uniforms: Floats, states: Ints) -> None:
    """Draw a chain from rows of cumulative probabilities that end in one. The last row is for step zero."""
    state = len(cumulative) - 1
    for t in range(len(uniforms)):
        row, state = cumulative[state], 0
        for j in range(len(row)):
            state += int(row[j] <= uniforms[t])
        states[t] = state


@leaf
def add_rows(probs: Floats, rows: Codes, totals: Floats) -> None:
    """Add each step's marginal to its row of `totals`."""
    for t in range(len(rows)):
        total = totals[rows[t]]
        for j in range(len(total)):
            total[j] += probs[t, j]
