"""Filters for a switching linear system, which keep one normal for each mode.

GPB2 moves and updates every pair of an old and a new mode, and then collapses. IMM collapses first.

A normal is a mean and a *root*: a row for each component and a column for each independent source of noise.
Making the rows orthogonal, readings first, both conditions on them and leaves a triangle. So nothing is ever
subtracted from a covariance, and any of them may be singular.
"""

import math
from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Floats
from factorgraphs.runtime.kernels import inline, leaf, reassociating

_LOG_TAU = math.log(2 * math.pi)
_ROUNDING = 1e-27
"""A variance that is a smaller share of its terms is zero."""
_AGREEMENT = 1e-11


class Modes(NamedTuple):
    """Each leads with an axis of modes. A root R stands for the covariance R R'."""

    log_switch: Floats
    transition: Floats
    drift: Floats
    process_root: Floats
    observation: Floats
    bias: Floats
    noise_root: Floats


class Mixture(NamedTuple):
    logs: Floats
    means: Floats
    roots: Floats


class Filtered(NamedTuple):
    probs: Floats
    mean: Floats
    cov: Floats


class Scratch(NamedTuple):
    pairs: Mixture
    """The normal for new mode j and old mode i is at j * modes + i. A spare one follows."""
    masses: Floats
    """How many readings each puts on a point mass. Any such outweighs a density."""
    shares: Floats
    rows: Floats
    centre: Floats
    sizes: Floats


def scratch_for(modes: Modes) -> Scratch:
    k, m, n = modes.observation.shape
    count = k * k + 1
    pairs = Mixture(np.zeros(count), np.zeros((count, n)), np.zeros((count, n, n)))
    rows = np.zeros((n + m, max(2 * n + m, k * (n + 1))))
    return Scratch(pairs, np.zeros(count), np.zeros(count), rows, np.zeros(n + m), np.zeros(n + m))


@leaf
def run_filter(
    modes: Modes,
    readings: Floats,
    belief: Mixture,
    is_prior: bool,
    in_pairs: bool,
    work: Scratch,
    out: Filtered,
) -> tuple[int, float]:
    """Carry `belief` through the readings. It is the last step's, or if `is_prior` that of the first.

    Returns the steps done, which are too few if one was impossible, and their log-likelihood.
    """
    k, pairs, total = len(belief.logs), work.pairs, 0.0
    for t in range(len(readings)):
        moves = t > 0 or not is_prior
        each = k if in_pairs and moves else 1
        for j in range(k):
            if moves and not in_pairs:
                for i in range(k):
                    work.shares[i] = belief.logs[i] + modes.log_switch[i, j]
                pairs.logs[k * k] = _collapse(belief, 0, k, work, pairs, k * k)
            source = pairs if moves and not in_pairs else belief
            for i in range(each):
                old = j if not moves else i if in_pairs else k * k
                log = source.logs[old] + (modes.log_switch[i, j] if moves and in_pairs else 0.0)
                pairs.logs[j * k + i], work.masses[j * k + i] = log, 0.0
                if log > -np.inf:
                    _step(modes, j, moves, source.means[old], source.roots[old], readings[t], work, j * k + i)
        most = 0.0
        for j in range(k):
            for at in range(j * k, j * k + each):
                most = max(most, work.masses[at] if pairs.logs[at] > -np.inf else 0.0)
        for j in range(k):
            for i in range(each):
                work.shares[i] = pairs.logs[j * k + i] if work.masses[j * k + i] == most else -np.inf
            belief.logs[j] = _collapse(pairs, j * k, each, work, belief, j)
        for j in range(k):
            work.shares[j] = belief.logs[j]
        log = _normalise(work.shares, k)
        if not log > -np.inf:
            return t, total
        total += log
        for j in range(k):
            belief.logs[j] -= log
            out.probs[t, j] = work.shares[j]
        _report(belief, work.shares, out.mean[t], out.cov[t])
    return len(readings), total


@inline
def _normalise(shares: Floats, count: int) -> float:
    """From logs to shares of one. Returns the log of their sum."""
    peak, total = -np.inf, 0.0
    for i in range(count):
        peak = max(peak, shares[i])
    for i in range(count):
        shares[i] = 1.0 if shares[i] == peak else math.exp(shares[i] - peak)
        total += shares[i]
    for i in range(count):
        shares[i] /= total
    return peak + math.log(total) if count > 1 else peak


@inline
def _mean(means: Floats, first: int, shares: Floats, count: int, mean: Floats) -> None:
    """As a step from the heaviest, so that a component on which all agree keeps every digit."""
    best = 0
    for i in range(count):
        best = i if shares[i] > shares[best] else best
    for a in range(len(mean)):
        step = 0.0
        for i in range(count):
            step += shares[i] * (means[first + i, a] - means[first + best, a])
        mean[a] = means[first + best, a] + step


@inline
def _report(belief: Mixture, shares: Floats, mean: Floats, cov: Floats) -> None:
    k, means, roots = len(belief.logs), belief.means, belief.roots
    _mean(means, 0, shares, k, mean)
    for a in range(len(mean)):
        for b in range(a + 1):
            total = 0.0
            for j in range(k):
                own = (means[j, a] - mean[a]) * (means[j, b] - mean[b])
                for s in range(b + 1):
                    own += roots[j, a, s] * roots[j, b, s]
                total += shares[j] * own
            cov[a, b] = cov[b, a] = total


@inline
def _collapse(source: Mixture, first: int, count: int, work: Scratch, target: Mixture, at: int) -> float:
    """One normal with the moments of some, whose log weights are in `work.shares`. Returns their log sum."""
    n, rows, mean = source.means.shape[1], work.rows, target.means[at]
    log = _normalise(work.shares, count)
    _mean(source.means, first, work.shares, count, mean)
    for i in range(count):
        weight = math.sqrt(work.shares[i])
        for a in range(n):
            for s in range(n):
                rows[a, i * (n + 1) + s] = weight * source.roots[first + i, a, s]
            rows[a, i * (n + 1) + n] = weight * (source.means[first + i, a] - mean[a])
    for a in range(n):
        work.sizes[a] = _dot(rows, a, a, count * (n + 1))
        for s in range(n):
            target.roots[at, a, s] = rows[a, s]
    if count > 1:
        _triangulate(work, 0, count * (n + 1), target.roots[at])
    return log


@inline
def _step(
    modes: Modes, j: int, moves: bool, mean: Floats, root: Floats, reading: Floats, work: Scratch, at: int
) -> None:
    """Move a normal under mode j, condition it on the components that were read, and weigh it by them."""
    n, m, rows, centre, sizes = len(mean), len(reading), work.rows, work.centre, work.sizes
    width = 2 * n + m
    for a in range(n):
        centre[m + a] = modes.drift[j, a] if moves else 0.0
        for s in range(width):
            rows[m + a, s] = modes.process_root[j, a, s - n] if moves and n <= s < 2 * n else 0.0
        for b in range(n):
            weight = modes.transition[j, a, b] if moves else 1.0 * (a == b)
            if weight != 0:
                centre[m + a] += weight * mean[b]
                for s in range(n):
                    rows[m + a, s] += weight * root[b, s]
        sizes[m + a] = _dot(rows, m + a, m + a, 2 * n)
    for c in range(m):
        centre[c], sizes[c] = modes.bias[j, c], 0.0
        for s in range(width):
            rows[c, s] = modes.noise_root[j, c, s - 2 * n] if s >= 2 * n else 0.0
            sizes[c] += rows[c, s] ** 2
        for a in range(n):
            weight = modes.observation[j, c, a]
            if weight != 0:
                centre[c] += weight * centre[m + a]
                sizes[c] += weight * weight * sizes[m + a]
                for s in range(2 * n):
                    rows[c, s] += weight * rows[m + a, s]
    for c in range(m):
        if math.isnan(reading[c]):
            continue
        variance, surprise = _dot(rows, c, c, width), reading[c] - centre[c]
        if variance > _ROUNDING * sizes[c]:
            work.pairs.logs[at] -= 0.5 * (surprise * surprise / variance + math.log(variance) + _LOG_TAU)
            for later in range(c + 1, m + n):
                centre[later] += surprise * _project(rows, later, c, 1 / variance, width)
            continue
        scale = abs(reading[c]) + abs(modes.bias[j, c]) + math.sqrt(sizes[c])
        for a in range(n):
            scale += abs(modes.observation[j, c, a] * centre[m + a])
        work.masses[at] += 1
        work.pairs.logs[at] += 0.0 if abs(surprise) <= _AGREEMENT * scale else -np.inf
    for a in range(n):
        work.pairs.means[at, a] = centre[m + a]
    _triangulate(work, m, width, work.pairs.roots[at])


@inline
def _triangulate(work: Scratch, first: int, width: int, root: Floats) -> None:
    """Gram-Schmidt on the rows from `first`, which leaves a lower triangle with the same covariance."""
    for a in range(len(root)):
        variance = _dot(work.rows, first + a, first + a, width)
        is_noisy = variance > _ROUNDING * work.sizes[first + a]
        root[a, a] = math.sqrt(variance) if is_noisy else 0.0
        inverse = 1 / variance if is_noisy else 0.0
        for b in range(a + 1, len(root)):
            root[a, b] = 0.0
            root[b, a] = root[a, a] * _project(work.rows, first + b, first + a, inverse, width)


@inline
def _project(rows: Floats, a: int, b: int, inverse: float, width: int) -> float:
    """Take row b out of row a, and return the multiple."""
    multiple = _dot(rows, a, b, width) * inverse
    for s in range(width):
        rows[np.uint64(a), s] -= multiple * rows[np.uint64(b), s]
    return multiple


@reassociating
def _dot(rows: Floats, a: int, b: int, width: int) -> float:
    total = 0.0
    for s in range(width):
        total += rows[np.uint64(a), s] * rows[np.uint64(b), s]
    return total
