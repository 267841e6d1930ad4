"""Viterbi's algorithm, in logs. It keeps scores and no pointers: tracing back needs one column a step."""

import numpy as np

from factorgraphs.arrays import Codes, Floats
from factorgraphs.engines.chains.discrete.layout import BACKWARD, Chains, table_start
from factorgraphs.engines.chains.discrete.products import product
from factorgraphs.engines.chains.discrete.sums import take_peak
from factorgraphs.runtime.kernels import inline, leaf

_DRIFT = 1000.0
"""Scores are brought back to zero from this far, so that they keep their digits."""


@leaf
def ascend(
    chains: Chains, first: int, last: int, own: int, scores: Floats, log_z: Floats, scratch: Floats
) -> None:
    """The score of the best path to each state of these steps, less what is added to `log_z`."""
    t = first
    while t < last:
        while t >= chains.start[own + 1]:
            own += 1
        stop = min(last, chains.start[own + 1])
        if scores.shape[1] == 4:  # With a constant size the loops unroll.
            log_z[own] += _ascend(chains, 4, t, stop, own, scores, scratch[0])
        else:
            log_z[own] += _ascend(chains, scores.shape[1], t, stop, own, scores, scratch[0])
        t = stop


@inline
def _ascend(
    chains: Chains, size: int, first: int, last: int, own: int, scores: Floats, message: Floats
) -> float:
    transitions, shift, end = chains.transitions, 0.0, chains.start[own + 1] - 1
    for t in range(first, last):
        link = chains.links[t]
        if link < 0:
            for j in range(size):
                message[j] = chains.initial[min(own, len(chains.initial) - 1), j]
        else:
            product(scores[t - 1], size, transitions.logs, link * size * size, size, message, True)
            shift += transitions.peaks[link]
        out, emission, is_near, is_high = scores[t], chains.emissions.logs[chains.rows[t]], False, False
        for j in range(size):
            out[j] = score = message[j] + emission[j]
            is_near |= score > -_DRIFT
            is_high |= score > _DRIFT
        if is_high or not is_near or t == end:
            shift += _recentre(message[:size], emission, out)
    return shift


@leaf
def _recentre(message: Floats, emission: Floats, out: Floats) -> float:
    """Their sum with a peak of zero. Each loses its own peak first, or a huge one would swamp the other."""
    for j in range(len(out)):
        out[j] = emission[j]
    shift = take_peak(message) + take_peak(out)
    for j in range(len(out)):
        out[j] += message[j]
    return shift + take_peak(out)


@leaf
def descend(chains: Chains, first: int, last: int, scores: Floats, states: Codes) -> None:
    """Choose the states of these steps, last first. Among equals the lowest wins."""
    if scores.shape[1] == 4:
        _descend(chains, 4, first, last, scores, states)
    else:
        _descend(chains, scores.shape[1], first, last, scores, states)


@inline
def _descend(chains: Chains, size: int, first: int, last: int, scores: Floats, states: Codes) -> None:
    logs = chains.transitions.logs
    state = states[last] if last < len(states) and chains.links[last] >= 0 else 0
    for t in range(last - 1, first - 1, -1):
        link = chains.links[t + 1] if t + 1 < len(states) else -1
        best, at, state = -np.inf, table_start(chains.transitions, link, BACKWARD, size) + state * size, 0
        for i in range(size):
            score = scores[t, i] + (logs[np.uint64(at + i)] if link >= 0 else 0.0)
            state = i if score > best else state
            best = score if score > best else best
        states[t] = state
