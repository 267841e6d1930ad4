"""The forward and backward passes, which are one recursion on a table or its transpose:

    message(next) = (message(t) * emission(t)) . transition

Rescaling is not enough, since a state that is driven below 1e-308 may be brought back. So a message is plain
only while all its positive entries are above `LOW`. A step that breaks this is redone in logs, and the pass
goes back to plain numbers as soon as it can.
"""

import math
from collections.abc import Sized
from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Flags, Floats
from factorgraphs.engines.chains.discrete.layout import FLOOR, FORWARD, LOW, Chains, Transitions, table_start
from factorgraphs.engines.chains.discrete.products import product, registers, small_product
from factorgraphs.runtime.elementary import exp, log
from factorgraphs.runtime.kernels import inline, leaf, reassociating

_LOG_LOW = math.log(LOW)
_NEGLIGIBLE = -45.0
"""The log of a share that changes no sum."""


class Messages(NamedTuple):
    """What reaches each step from one side, without its own emission, and up to a scale."""

    values: Floats
    are_logs: Flags


@leaf
def sweep(
    chains: Chains, first: int, last: int, way: int, own: int, sent: Messages, log_z: Floats, scratch: Floats
) -> None:
    """Send messages to the steps from `first` up to `last`, or down them, beginning in sequence `own`.

    The message before those must be there. The logs of all scales are added to `log_z`.
    """
    start, size = chains.start, sent.values.shape[1]
    stride = 1 - 2 * way
    t, end = (first, last) if way == FORWARD else (last - 1, first - 1)
    logs = scratch[0]
    while t != end:
        while not start[own] <= t < start[own + 1]:
            own += stride
        message, before, shift = sent.values[t], t - stride, 0.0
        link = chains.links[t + way] if way == FORWARD or before < start[own + 1] else -1
        if start[own] <= before < start[own + 1]:
            if not sent.are_logs[before]:
                stop = min(end, start[own + 1]) if way == FORWARD else max(end, start[own] - 1)
                reached, shift = _plain_run(chains, way, t, stop, sent, scratch)
                if reached != t:
                    t = reached
                    log_z[own] += shift
                    continue
            shift = weighed_logs(chains, sent, before, logs)
        else:
            initial = chains.initial[min(own, len(chains.initial) - 1)]
            for j in range(size):
                logs[j] = message[j] = initial[j] if way == FORWARD else 0.0
        if link >= 0:
            shift += log_product(chains.transitions, link, way, logs, message, scratch)
        shift += take_peak(message)
        sent.are_logs[t] = _settle(message)
        log_z[own] += shift
        t += stride


@leaf
def _plain_run(
    chains: Chains, way: int, t: int, stop: int, sent: Messages, scratch: Floats
) -> tuple[int, float]:
    """The length of a tuple is known when compiling, so the loops over a few states unroll."""
    size = sent.values.shape[1]
    if size == 2:
        return _plain_steps(chains, (0, 0), way, t, stop, sent, registers(), registers())
    if size == 3:
        return _plain_steps(chains, (0, 0, 0), way, t, stop, sent, registers(), registers())
    if size == 4:
        return _plain_steps(chains, (0, 0, 0, 0), way, t, stop, sent, registers(), registers())
    return _plain_steps(chains, sent.values[t], way, t, stop, sent, scratch[1], scratch[2])


@inline
def _plain_steps(
    chains: Chains,
    states: Sized,
    way: int,
    t: int,
    stop: int,
    sent: Messages,
    message: Floats,
    weighed: Floats,
) -> tuple[int, float]:
    """Go on until a message leaves the range. Returns that step, and the log of the scales taken out."""
    transitions, emissions, size = chains.transitions, chains.emissions, len(states)
    stride, shift = 1 - 2 * way, 0.0
    row = chains.rows[t - stride]
    for j in range(size):
        weighed[j] = sent.values[t - stride, j] * _floored(emissions.plain[row, j])
    while t != stop:
        at, link = np.uint64(t), chains.links[np.uint64(t + way)]
        table = table_start(transitions, link, way, size)
        if size <= 4:
            small_product(states, weighed, transitions.plain, table, message)
        else:
            product(weighed, size, transitions.plain, table, size, message, False)
        peaks, row = emissions.peaks[row] + transitions.peaks[np.uint32(link)], chains.rows[at]
        kept = sent.values[at]
        total = _keep(states, message, emissions.plain[row], kept, weighed)
        if not 2.0**-70 < total < 2.0**8:
            if not 0 < total < 2.0**100:
                break
            for j in range(size):
                kept[j] *= 1 / total
                weighed[j] *= 1 / total
            shift += math.log(total)
        shift += peaks
        sent.are_logs[at] = False
        t += stride
    return t, shift


@reassociating
def _keep(states: Sized, message: Floats, emission: Floats, kept: Floats, weighed: Floats) -> float:
    """Copy a message, and weigh it for the next step. Returns its sum, which is huge if it is too faint."""
    total = 0.0
    for j in range(len(states)):
        kept[j] = value = message[j]
        weighed[j] = value * _floored(emission[j])
        total += 2.0**100 if (value > 0) & (value < LOW) else value
    return total


@inline
def _floored(weight: float) -> float:
    least = FLOOR if weight > 0 else 0.0
    return weight if weight > least else least


@leaf
def weighed_logs(chains: Chains, sent: Messages, t: int, out: Floats) -> float:
    """The logs of a step's message times its emission. Returns the emission's peak, which is left out."""
    message, row = sent.values[t], chains.rows[t]
    emission, peak = chains.emissions.logs[row], chains.emissions.peaks[row]
    for j in range(len(message)):
        out[j] = emission[j] - peak
    add_logs(message, sent.are_logs[t], out)
    return peak  # type: ignore[no-any-return]


@leaf
def add_logs(values: Floats, are_logs: bool, out: Floats) -> None:
    if are_logs:
        for j in range(len(values)):
            out[j] += values[j]
    else:
        for j in range(len(values)):
            out[j] += log(values[j])


@leaf
def take_peak(logs: Floats) -> float:
    """Subtract the largest, and return it."""
    peak = -np.inf
    for j in range(len(logs)):
        peak = max(peak, logs[j])
    if peak > -np.inf:
        for j in range(len(logs)):
            logs[j] -= peak
    return peak


@leaf
def exponentiate(logs: Floats, least: float, out: Floats) -> None:
    """Logs below `least` give zero."""
    for j in range(len(logs)):
        out[j] = exp(logs[j] if logs[j] > least else -np.inf)


@leaf
def _settle(logs: Floats) -> bool:
    """Make a message plain if it is within the range. Returns whether it stays in logs."""
    for j in range(len(logs)):
        if -np.inf < logs[j] < _LOG_LOW:
            return True
    exponentiate(logs, -np.inf, logs)
    return False


@leaf
def log_product(
    transitions: Transitions, link: int, way: int, logs: Floats, out: Floats, scratch: Floats
) -> float:
    """One step in logs. Returns the log of the scale that is left out, and takes the peak out of `logs`.

    A plain product serves every state that gets enough. Only the others need a sum of exponentials.
    """
    size = len(out)
    plain, sums = scratch[1], scratch[2]
    peak = take_peak(logs[:size])
    exponentiate(logs[:size], -400.0, plain)
    product(plain, size, transitions.plain, table_start(transitions, link, way, size), size, sums, False)
    for j in range(size):
        out[j] = 0.0
        if sums[j] < LOW:
            low, high = transitions.bands[way, j, 0], transitions.bands[way, j, 1]
            at = table_start(transitions, link, 1 - way, size) + j * size
            largest, total = -np.inf, 0.0
            for i in range(low, high):
                largest = max(largest, logs[i] + transitions.logs[at + i])
            for i in range(low, high):
                share = logs[i] + transitions.logs[at + i] - largest
                if share > _NEGLIGIBLE:
                    total += math.exp(share) if share else 1.0
            out[j], sums[j] = largest, total
    add_logs(sums[:size], False, out)
    return peak + transitions.peaks[link]  # type: ignore[no-any-return]
