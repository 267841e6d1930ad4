"""Chains as flat arrays. The weight of a path is

    exp(initial[x0]) * emission(0, x0) * transition(1, x0, x1) * emission(1, x1) * ...

and no table need be normalised. Each is kept as logs, and as plain numbers with a peak of one.
"""

from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Codes, Floats, Ints
from factorgraphs.engines.chains.discrete.products import OVERRUN
from factorgraphs.runtime.elementary import exp
from factorgraphs.runtime.kernels import call_fixed, inline, leaf

FORWARD, BACKWARD = 0, 1

LOW = 2.0**-270
"""A plain message has no smaller entry, but for true zeros."""
FLOOR = 2.0**-360
"""Plain passes raise positive weights to this. That changes no digit of a result above `LOW`, and no product
of a message, an emission and a transition can then underflow."""
TINY = 1e-300
"""Stands in for any smaller positive emission."""


class Transitions(NamedTuple):
    """Square tables, end to end. Each link has one for each way, with a row for each state to come from."""

    logs: Floats
    plain: Floats
    peaks: Floats
    """The log that has been taken out of each link's table, in both forms."""
    bands: Ints
    """For each way and state, the range of the states that can lead to it."""

    @classmethod
    def of(cls, logs: Floats) -> "Transitions":
        """From logs shaped `(links, from, to)`."""
        peaks = logs.max(axis=(1, 2))
        peaks[peaks == -np.inf] = 0
        both = _aligned(2 * logs.size)
        tables = both[:-OVERRUN].reshape(2, *logs.shape)
        np.subtract(logs, peaks[:, None, None], out=tables[FORWARD])
        tables[BACKWARD] = tables[FORWARD].swapaxes(1, 2)
        plain = _aligned(2 * logs.size)
        np.exp(np.maximum(both, np.log(FLOOR)), out=plain, where=both > -np.inf)
        leads = np.asarray((tables > -np.inf).any(axis=1))
        bands = np.stack([leads.argmax(axis=1), logs.shape[1] - leads[:, ::-1].argmax(axis=1)], axis=-1)
        return cls(both, plain, peaks, bands)


@inline
def table_start(transitions: Transitions, link: int, way: int, size: int) -> int:
    return (way * len(transitions.peaks) + link) * size * size


def _aligned(count: int) -> Floats:
    """Zeros that begin on a cache line."""
    room = np.zeros(count + OVERRUN + 7)
    return room[-room.ctypes.data % 64 // 8 :][: count + OVERRUN]


class Emissions(NamedTuple):
    """Rows with a weight for each state."""

    logs: Floats
    plain: Floats
    peaks: Floats
    """The log that has been taken out of each plain row."""

    @classmethod
    def of(cls, logs: Floats, for_sums: bool = True) -> "Emissions":
        """From logs shaped `(rows, states)`. Maxima need nothing more."""
        logs = np.require(logs, np.float64, ["C", "W"])
        count = len(logs) * for_sums
        made = cls(logs, np.empty((count, logs.shape[1])), np.empty(count))
        if count:
            call_fixed(scale_emissions, 30 * made.plain.size, made, made.plain.reshape(-1))
        return made


@leaf
def scale_emissions(emissions: Emissions, flat: Floats) -> None:
    logs, plain, peaks = emissions
    size = logs.shape[1]
    for first in range(0, len(peaks), 64):
        last = min(first + 64, len(peaks))
        for row in range(first, last):
            peak = -np.inf
            for j in range(size):
                peak = max(peak, logs[row, j])
            peaks[row] = peak = peak if peak > -np.inf else 0.0
            for j in range(size):
                plain[row, j] = logs[row, j] - peak
        block = flat[first * size : last * size]
        for i in range(len(block)):
            block[i] = max(exp(max(block[i], -700.0)), TINY) if block[i] > -np.inf else 0.0


class Chains(NamedTuple):
    """Sequences, with their steps end to end. Every array is writable and in C order."""

    start: Ints
    """Sequence `i` has the steps from `start[i]` up to `start[i + 1]`."""
    initial: Floats
    """Logs, with one row for all sequences or a row for each."""
    transitions: Transitions
    links: Codes
    """For each step, the table that leads to it. At the first of a sequence that is -1, or else `initial`
    belongs to a step before, as when a filter goes on from where it stopped."""
    emissions: Emissions
    rows: Codes
    """For each step, its row of `emissions`. The last is -1."""


def shared_links(start: Ints) -> Codes:
    """The links of fresh sequences that have one table for all their steps."""
    links = np.zeros(start[-1] + 1, np.int32)
    links[start] = -1
    return links[:-1]
