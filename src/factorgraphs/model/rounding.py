"""Whether a row of probabilities misses 1 only because its entries were rounded."""

from collections.abc import Sequence

import numpy as np

from factorgraphs.arrays import Flags, Floats, Ints

FLOAT32_SLACK = 1e-6
"""A miss that needs no other excuse."""
_MOST_SLACK = 0.025


def last_places(values: Floats) -> Ints:
    """The decimals that each number needs, but two at least: 0.5 and 0.4 are not a rounded row."""
    places = np.full(len(values), 8)
    for decimals in range(7, 1, -1):
        places[abs(values.round(decimals) - values) <= 1e-7 * values] = decimals
    return places


def printed_places(words: Sequence[str]) -> list[int]:
    """The decimals that a file shows, trailing zeros included."""
    fractions = (word.partition(".")[2] for word in words)
    return [len(fraction) if fraction.isdecimal() else 0 for fraction in fractions]


def explained_by_rounding(values: Floats, places: Ints, start: Ints, sums: Floats) -> Flags:
    """For rows that begin at `start`: whether half a unit in each entry's last place covers the miss."""
    slack = np.add.reduceat(np.where(values > 0, 0.5 * 10.0**-places, 0), start)
    # In a finely printed row, a zero may stand for a little.
    finest = np.maximum.reduceat(places, start)
    zeros = np.add.reduceat(values == 0, start, dtype=np.int64)
    hidden = np.where(finest > 2, zeros * 0.5 * 10.0**-finest, 0)
    # Halves round up, so a sum may be over by all of its slack, but never under by all of it.
    is_near = (sums - 1 < slack + 1e-12) & (1 - sums < slack + hidden - 1e-12)
    explained: Flags = is_near & (abs(sums - 1) < _MOST_SLACK)
    return explained
