"""A normal vector as a sum of independent sources: x = mean + the sum of z[i] times row i.

Each z[i] is standard normal, or else *loose*: flat over the whole line, which is what an absent prior means.
The cell before a row is 1 if its source is loose. Rotating the sources changes no distribution, and is all
that filtering and smoothing need. Nothing is inverted or subtracted from a variance, so any may be zero.
"""

import math
from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Floats
from factorgraphs.engines.chains.gaussian.strips import (
    combine,
    combine_cleanly,
    copy,
    get,
    put,
    turn,
    turn_cleanly,
)
from factorgraphs.runtime.kernels import inline, leaf

CANCELLED, PARALLEL = 1e-14, 1e-11
"""What is left of a difference counts as zero below this share. The second serves where rank matters."""
CALM = 24
"""A factor that stays within `_DRIFT` for so many steps moves less in each than its own rounding."""

_DRIFT = 1e-14
_LEEWAY, _CLEARLY = 997.0, 1.37
"""A pivot gives way only to a clearly larger one, so that rounding cannot make a tie swing to and fro."""
_VANISHED = 1e-280


class Block(NamedTuple):
    """Some rows of the workspace. Its first cells are scratch for their `column` of coefficients."""

    first: int
    count: int  # type: ignore[assignment]
    pitch: int
    width: int


@leaf
def reflect(
    work: Floats, pivot: int, lead: float, rows: Block, skip: int, loose: bool, tolerance: float
) -> float:
    """Rotate sources until only the pivot's sways some quantity, and return its coefficient s.

    The quantity has coefficient `lead` on the pivot p, and a[i] = work[i] on the other rows. By Householder,

        p' = (lead p + sum of a[i] row[i]) / s,    row[i]' = row[i] - a[i] (p' + sign(lead) p) / (s + |lead|)

    The result is -s if that source is loose. The rows are all zero in their first `skip` columns.
    """
    if loose:
        size = _absorb(work, pivot, lead, rows)
        if size != 0:
            return -size
    total = lead * lead
    for i in range(rows.count):
        total += get(work, i) * get(work, i)
    if total < _VANISHED:
        return 0.0
    if lead * lead * _LEEWAY < total:  # Then the smaller sources would drown in the rounding of the larger.
        lead = _promote(work, pivot, lead, rows, False)
    size = math.sqrt(total)
    _turn(work, pivot, lead, size, rows, skip, tolerance)
    return size


@inline
def _turn(
    work: Floats, pivot: int, lead: float, size: float, rows: Block, skip: int, tolerance: float
) -> None:
    share, (first, count, pitch, width) = 1 / (size + abs(lead)), rows
    signed, width, pivot, first = math.copysign(share, lead), width - skip, pivot + skip, first + skip
    if tolerance:
        turn_cleanly(
            width, work, pivot, work, 0, work, first, pitch, count, lead, 1 / size, share, signed, tolerance
        )
    else:
        turn(width, work, pivot, work, 0, work, first, pitch, count, lead, 1 / size, share, signed)


@inline
def _promote(work: Floats, pivot: int, lead: float, rows: Block, loose: bool) -> float:
    """Swap the pivot with the row of that kind that has about the largest coefficient, and return that."""
    best, largest = -1, 0.0 if loose and get(work, pivot - 1) == 0 else abs(lead)
    for i in range(rows.count):
        if abs(get(work, i)) > _CLEARLY * largest and (
            not loose or get(work, rows.first + i * rows.pitch - 1)
        ):
            best, largest = i, abs(get(work, i))
    if best < 0:
        return lead
    row, spare, found = rows.first + best * rows.pitch, 2 * rows.count, get(work, best)
    put(work, best, lead)
    for to, source in ((spare + 1, row), (row, pivot), (pivot, spare + 1)):
        copy(rows.width, work, to, work, source)
        put(work, to - 1, get(work, source - 1))
    return found


@leaf
def _absorb(work: Floats, pivot: int, lead: float, rows: Block) -> float:
    """Reflect the loose sources alone. The one that is left takes in the others' part, and stays as flat."""
    lead, count = _promote(work, pivot, lead, rows, True), rows.count
    if lead == 0 or get(work, pivot - 1) == 0:
        return 0.0
    total = lead * lead
    for i in range(count):
        is_loose = get(work, rows.first + i * rows.pitch - 1) != 0
        put(work, count + i, 0.0 if is_loose else get(work, i))
        put(work, i, get(work, i) if is_loose else 0.0)
        total += get(work, i) * get(work, i)
    size = math.sqrt(total)
    _turn(work, pivot, lead, size, rows, 0, PARALLEL)
    for i in range(count):
        row = rows.first + i * rows.pitch
        put(work, i, -get(work, count + i) / size)
        combine_cleanly(rows.width, work, row, work, row, work, i, 1, work, pivot, 0, 1, PARALLEL)
    return size if size > 1e-130 else np.nan


@inline
def clear_column(
    work: Floats, pivot: int, rows: Block, column: int, skip: int, loose: bool, tolerance: float
) -> float:
    """One step of a QR factorisation."""
    for i in range(rows.count):
        put(work, i, get(work, rows.first + i * rows.pitch + column))
    return reflect(work, pivot, get(work, pivot + column), rows, skip, loose, tolerance)


@inline
def has_loose(work: Floats, rows: Block) -> bool:
    found = False
    for i in range(rows.count):
        found |= get(work, rows.first + i * rows.pitch - 1) != 0
    return found


@inline
def stays(work: Floats, triangle: Block, anchor: int) -> bool:
    """Whether a triangular factor is still at its anchor. If not, the anchor moves there."""
    first, n, pitch, _ = triangle
    for j in range(n):
        largest = 0.0
        for i in range(j + 1):
            largest = max(largest, abs(get(work, first + i * pitch + j)))
        own = 1000 * abs(get(work, first + j * pitch + j))  # A small variance may hide beside large ones.
        for i in range(j + 1):
            cell = get(work, first + i * pitch + j)
            if not abs(cell - get(work, anchor + i * n + j)) <= _DRIFT * min(largest, abs(cell) + own):
                for k in range(n):
                    copy(n, work, anchor + k * n, work, first + k * pitch)
                return False
    return True


@inline
def cross(work: Floats, out: int, zeros: int, left: int, right: int, pitch: int, n: int) -> None:
    """The covariance of two vectors that have the same sources."""
    for j in range(n):
        combine(n, work, out + j * n, work, zeros, work, left + j, pitch, work, right, pitch, n)


@leaf
def mark_loose(work: Floats, cov: int, rows: Block) -> None:
    """A component that a loose source sways has an infinite variance, and no covariances."""
    n = rows.count
    for i in range(n):
        row = rows.first + i * rows.pitch
        for j in range(n if work[row - 1] else 0):
            for k in range(n if work[row + j] else 0):
                work[cov + j * n + k] = work[cov + k * n + j] = np.inf if j == k else np.nan
