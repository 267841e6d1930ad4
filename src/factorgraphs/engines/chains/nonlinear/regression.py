"""A function as a line: its tangent at the mean, or its regression on the unscented points.

Those are m and m ± g U[j], for the rows of a triangular root U. Let d[j] be half the difference of a pair's
values, and e[j] their mean less the value at m. The transform's moments are then

    mean = f(m) + s,   s = sum of e[j] / g²
    cov  = sum of d[j] d[j]' / g²  +  sum of (e[j] - c s)(e[j] - c s)' / g²

for a constant c. The first sum is the line's, and the second acts as more noise. No weight is negative in
this form, so covariances stay positive.
"""

import math
from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Flags, Floats
from factorgraphs.engines.chains.gaussian.sources import Block, clear_column
from factorgraphs.engines.chains.nonlinear.functions import Taped, wrapped
from factorgraphs.runtime.kernels import inline, leaf

_EPSILON, _ROUNDING, _DEPENDENT = 2.0**-52, 1e-15, 1e-13


class Rule(NamedTuple):
    """g and c above. A reach of zero stands for the tangent."""

    reach: float = 0.0
    pull: float = 0.0

    @classmethod
    def unscented(cls, size: int, alpha: float, beta: float, kappa: float) -> "Rule":
        square = alpha**2 * (size + kappa)
        pull = square / size * (1 - math.sqrt((alpha**2 * kappa + size * beta) / square))
        return cls(math.sqrt(square), pull)


class Line(NamedTuple):
    """f(x) = slopes x + offset + noise. `centre` is its value at the mean."""

    slopes: Floats
    offset: Floats
    centre: Floats
    root: Floats
    """Of the noise."""


class Points(NamedTuple):
    points: Floats
    root: Floats
    angles: Flags
    shrinks: Floats
    """A pair comes nearer by this much, if it would turn an angle so far that the way round is in doubt."""
    work: Floats
    """Two rows of scratch, and then rows to make a triangle of, each after a cell that is zero."""


@leaf
def place(rule: Rule, mean: Floats, sources: Floats, at: Points) -> None:
    """A component that follows from the others has no row of its own. Its pair of points only measures a
    slope, which shows a redundant exact reading for what it is. A negative pivot marks that.
    """
    size, points, root = len(mean), at.points, at.root
    for i in range(size):
        points[0, i] = mean[i]
    if not rule.reach:
        _place_neighbours(sources, points)
        return
    for j in range(size):
        for i in range(size):
            at.work[2 + j, 1 + i] = sources[j, 1 + i]
    _triangle(at.work, size, root)
    for j in range(size):
        for i in range(j if root[j, j] == 0 else 0):
            root[j, j] = -math.hypot(root[j, j], root[i, j])
    for j in range(size):
        at.shrinks[j] = 1.0
        for i in range(size):
            turn = rule.reach * abs(root[j, i]) if at.angles[i] else 0.0
            at.shrinks[j] = max(at.shrinks[j], turn / (math.pi / 2))
        for i in range(size):
            root[j, i] /= at.shrinks[j]
            points[1 + j, i] = mean[i] + rule.reach * root[j, i]
            points[1 + size + j, i] = mean[i] - rule.reach * root[j, i]


@inline
def _place_neighbours(sources: Floats, points: Floats) -> None:
    """For central differences. Their span balances rounding against a bend within one deviation."""
    size = len(points) // 2
    for j in range(size):
        variance, value = 0.0, abs(points[0, j])
        for i in range(size):
            variance += sources[i, 1 + j] ** 2
        scale = min(math.sqrt(variance), 1e3 * max(value, 1.0))
        span = max((_EPSILON * max(value, scale) * scale**2) ** (1 / 3), 1e-10 * value) if scale else 0.0
        for i in range(size):
            points[1 + j, i] = points[0, i] + span * (i == j)
            points[1 + size + j, i] = points[0, i] - span * (i == j)


@inline
def _tangent(function: Taped, points: Floats, i: int, j: int) -> float:
    """The slope of value i along component j."""
    values, below = function.values, 1 + len(points) // 2 + j
    if len(values) == 1:
        return float(values[0, (1 + j) * len(function.angles) + i])
    rise, run = values[1 + j, i] - values[below, i], points[1 + j, j] - points[below, j]
    return float((wrapped(rise) if function.angles[i] else rise) / run) if run else 0.0


@leaf
def _triangle(work: Floats, count: int, root: Floats) -> None:
    """The upper triangle with the same covariance as so many rows. A row without a pivot is all zero."""
    flat, pitch, width, used = work.reshape(work.size), work.shape[1], len(root), 0
    for j in range(width):
        pivot = (2 + used) * pitch + 1
        others = Block(pivot + pitch, count - used - 1, pitch, width)
        size = clear_column(flat, pivot, others, j, j, np.bool_(False), _DEPENDENT)  # type: ignore[arg-type]
        for k in range(width):
            root[j, k] = flat[pivot + k] if (k >= j) & (size != 0) else 0.0
        used += size != 0


@leaf
def fit(rule: Rule, function: Taped, noise_root: Floats, at: Points, line: Line) -> bool:
    """From the function's values. False if any is not finite."""
    (length, size), values, mean, check = line.slopes.shape, function.values, at.points[0], 0.0
    for i in range(length):
        centre, slopes = values[0, i], line.slopes[i]
        if rule.reach:
            centre += _regress(rule, function, i, at, slopes)
        offset = line.centre[i] = centre
        for j in range(size):
            slopes[j] = slopes[j] if rule.reach else _tangent(function, at.points, i, j)
            offset -= slopes[j] * mean[j]
        line.offset[i] = offset
        check += offset
        for k in range(length):
            line.root[i, k] = at.work[2 + size + i, 1 + k] = noise_root[i, k]
    if rule.reach:
        _triangle(at.work, size + length, line.root)
    return math.isfinite(check)


@inline
def _regress(rule: Rule, function: Taped, i: int, at: Points, slopes: Floats) -> float:
    """For component i: fill in its slopes and its column of misfits, and return s."""
    size, values, root, work = len(slopes), function.values, at.root, at.work
    terms, shift = abs(values[0, i]), 0.0
    for j in range(size - 1, -1, -1):
        above, below = values[1 + j, i] - values[0, i], values[1 + size + j, i] - values[0, i]
        if function.angles[i]:
            above, below = wrapped(above), wrapped(below)
        rise = (above - below) / (2 * rule.reach)
        for k in range(j + 1, size):
            rise -= slopes[k] * root[j, k]
        is_idle = (root[j, j] == 0) | ((root[j, j] < 0) & (not math.isfinite(rise)))
        slopes[j] = 0.0 if is_idle else rise / root[j, j]
        work[2 + j, 1 + i] = (above + below) / 2 if root[j, j] > 0 else 0.0
        terms += abs(slopes[j] * at.points[0, j]) + (abs(above) if root[j, j] > 0 else 0.0)
    for j in range(size):  # A linear function must not gain noise from rounding.
        work[2 + j, 1 + i] *= abs(work[2 + j, 1 + i]) > _ROUNDING * terms
        work[2 + j, 1 + i] *= at.shrinks[j] ** 2
        shift += work[2 + j, 1 + i] / rule.reach**2
    for j in range(size):
        work[2 + j, 1 + i] = (work[2 + j, 1 + i] - rule.pull * shift) / rule.reach
    return shift
