"""Exact readings that repeat what is known would be ignored, while rounding in the mean grew without end.

So that rounding gets a small Kalman filter of its own, which gives those readings a gain. Only the
proportions of its covariance E matter. In exact arithmetic their surprises are zero, and it changes nothing.
"""

import math

from factorgraphs.arrays import Floats
from factorgraphs.engines.chains.gaussian.layout import INVERSE, SEEN, SIZE, SLACK, Map
from factorgraphs.engines.chains.gaussian.strips import combine, dot, get, put
from factorgraphs.runtime.kernels import inline, leaf

_AGREEMENT, _ROUNDING = 1e-9, 1e-12
"""Such a reading may be off by the first share of its terms, or by the second as the steps magnified it."""
_DROWNED, _BLUR, _FAINT = 1e-12, 1e-11, 1e-10
"""Shares of a step's noise, for `blur`."""
_PADDING = 1e-14
"""Without this share of its terms, the rounding of a large E would turn it negative."""


@leaf
def blur(work: Floats, n: int, sensor: int, roots: Floats, root: int) -> float:
    """The deviation to give an exact sensor, whose coefficients begin `work`. Nearly always zero.

    A variance can fade step by step until the surprise is mostly the rounding of the step's own noise, which
    the smoother would magnify. Such a reading gets a little noise, and a still fainter one is a repeat.
    """
    terms, surprise = 0.0, math.sqrt(dot(n, work, 0, work, 0)[0])
    for k in range(n):
        terms += dot(n, roots, root + k * n, work, sensor)[1]
    if surprise >= _DROWNED * terms:
        return _BLUR * terms if surprise < _FAINT * terms else 0.0
    for k in range(n):
        put(work, k, 0.0)
    return 0.0


@inline
def has_repeats(work: Floats, at: Map, m: int) -> bool:
    found = False
    for i in range(m):
        found |= (get(work, at.numbers + SEEN * m + i) != 0) & (get(work, at.numbers + SIZE * m + i) == 0)
    return found


@leaf
def follow_rounding(
    work: Floats, at: Map, n: int, m: int, matrices: Floats, moves: int, means: Floats, mean: int
) -> None:
    """`moves` is where the transition's transpose begins, or -1 to start afresh."""
    cov, moved = at.roots, at.roots + n * n
    noise, swayed, gain = moved + n * n, moved + n * (n + 1), moved + n * (n + 2)
    for j in range(n):  # E becomes F E F' plus the largest squares so far.
        put(work, noise + j, max(get(means, mean + j) ** 2, 1e-200 if moves < 0 else get(work, noise + j)))
        combine(
            n, work, moved + j * n, work, at.zeros, work, cov + j * n, 1, matrices, moves, n, n * (moves >= 0)
        )
    for j in range(n):
        combine(
            n, work, cov + j * n, work, at.zeros, matrices, moves + j, n, work, moved, n, n * (moves >= 0)
        )
        put(work, cov + j * n + j, get(work, cov + j * n + j) + get(work, noise + j))
    for i in range(m):
        sensor, row, inverse = at.sensors + i * n, at.gains + i * at.pitch, at.numbers + INVERSE * m + i
        combine(n, work, swayed, work, at.zeros, work, sensor, 1, work, cov, n, n)
        own = 0.0
        for j in range(n):
            own += get(work, sensor + j) ** 2 * get(work, noise + j)
        total, slack = own + dot(n, work, swayed, work, sensor)[0], at.numbers + SLACK * m + i
        put(work, slack, _AGREEMENT)
        if get(work, at.numbers + SEEN * m + i) == 0 or not 0 < total < 1e300:
            continue
        put(work, slack, max(_AGREEMENT, _ROUNDING * math.sqrt(total / own)))
        if get(work, inverse) == 0:
            for j in range(n):
                put(work, row + j, get(work, swayed + j) / total)
            put(work, inverse, 1.0)
        # With gain k and u = E h, E loses k v' + v k', where v = u - k total / 2. The lower half is mirrored.
        for j in range(n):
            put(work, gain + j, get(work, row + j) * get(work, inverse))
            put(work, swayed + j, get(work, swayed + j) - get(work, gain + j) * total / 2)
            before = get(work, cov + j * n + j)
            put(work, cov + j * n + j, before + _PADDING * (before + get(work, gain + j) ** 2 * total))
            for k in range(j + 1):
                loss = get(work, gain + j) * get(work, swayed + k) + get(work, swayed + j) * get(
                    work, gain + k
                )
                put(work, cov + j * n + k, get(work, cov + j * n + k) - loss)
                put(work, cov + k * n + j, get(work, cov + j * n + k))
