"""A normal distribution for each state, at vectors that may be partly missing."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Flags, Floats, Ints
from factorgraphs.runtime.kernels import call_fixed, fusing, kernel, leaf
from factorgraphs.runtime.threads import parallel_map

_BLOCK = 128
_SLICE_WORK = 4e6
_MOST_ROWS = 4096


class Gap(NamedTuple):
    """Some rows that miss the same components, and the distribution of those, given the rest and a state."""

    rows: Ints
    missing: Flags
    means: Floats
    """Shaped `(rows, states, missing)`."""
    roots: Floats


class Normals:
    """`means` is `(states, components)`. `roots` holds standard deviations of that shape, or for each state
    a lower triangle R, with covariance R R'.
    """

    def __init__(self, means: Floats, roots: Floats) -> None:
        self.means, self.roots = np.array(means, order="C"), roots
        self.is_diagonal = roots.ndim == 2

    @cached_property
    def _whitening(self) -> tuple[Floats, Floats]:
        matrices = 1 / self.roots[..., None] if self.is_diagonal else inverse(self.roots)
        return np.ascontiguousarray(matrices), np.ascontiguousarray(log_peaks(self.roots))

    def log_densities(self, values: Floats, threads: int | None = 1) -> Floats:
        """Of each row's components that are not NaN, shaped `(rows, states)`."""
        values, logs = np.require(values, np.float64, ["C", "W"]), np.empty((len(values), len(self.means)))
        whitening, peaks = self._whitening
        length, work = int(_SLICE_WORK / whitening.size) + _BLOCK, 5 * whitening.size * len(values)

        def evaluate(first: int) -> None:
            part = slice(first, first + length)
            call_fixed(normal_logs, work, values[part], self.means, whitening, peaks, logs[part])

        parallel_map(evaluate, range(0, len(values), length), threads if len(values) > 2 * length else 1)
        for rows, missing in () if self.is_diagonal else _patterns(values):
            if seen := int((~missing).sum()):
                marginal = Normals(self.means[:, ~missing], self._seen_first(missing)[:, :seen, :seen])
                logs[rows] = marginal.log_densities(values[rows][:, ~missing])
        return logs

    def gaps(self, values: Floats) -> Iterator[Gap]:
        """Covers every row that has a NaN."""
        for rows, missing in _patterns(values):
            means = np.broadcast_to(self.means[:, missing], (len(rows), len(self.means), int(missing.sum())))
            if self.is_diagonal:
                yield Gap(rows, missing, means, self.roots[:, missing])
                continue
            lower, seen = self._seen_first(missing), int((~missing).sum())
            gains = lower[:, seen:, :seen] @ inverse(lower[:, :seen, :seen])
            deviations = values[rows][:, ~missing] - self.means[:, None, ~missing]
            means = means + (deviations @ gains.swapaxes(1, 2)).swapaxes(0, 1)
            yield Gap(rows, missing, means, lower[:, seen:, seen:])

    def _seen_first(self, missing: Flags) -> Floats:
        """The triangles, with the missing components moved to the end."""
        reordered = self.roots[:, np.argsort(missing, kind="stable")]
        return np.asarray(np.linalg.qr(reordered.swapaxes(1, 2), "r")).swapaxes(1, 2)


def log_peaks(roots: Floats) -> Floats:
    """For each state and component, its part of the log density at the mean."""
    sigmas = roots if roots.ndim == 2 else abs(roots.diagonal(axis1=1, axis2=2))
    return np.asarray(-np.log(sigmas) - math.log(2 * math.pi) / 2)


def covariances(roots: Floats) -> Floats:
    return roots[..., None] ** 2 * np.eye(roots.shape[1]) if roots.ndim == 2 else roots @ roots.swapaxes(1, 2)


def mixed(probs: Floats, means: Floats, roots: Floats) -> tuple[Floats, Floats]:
    """The mean and covariance of a mixture for each row of `probs`. `means` may lead with the rows too."""
    mean = (probs[:, None] @ means)[:, 0]
    deviations = means - mean[:, None]
    spread = (deviations * probs[..., None]).swapaxes(1, 2) @ deviations
    return mean, spread + np.tensordot(probs, covariances(roots), 1)


def inverse(lower: Floats) -> Floats:
    """Of lower triangles, by substitution, since the row exchanges of a general inverse would mix scales."""
    found = np.zeros(lower.shape)
    for row in range(lower.shape[1]):
        found[:, row] = -(lower[:, row, None, :row] @ found[:, :row])[:, 0]
        found[:, row, row] = 1
        found[:, row] /= lower[:, row, row, None]
    return found


def _patterns(values: Floats) -> Iterator[tuple[Ints, Flags]]:
    """The rows that have NaN, grouped by where."""
    missing = np.isnan(values)
    if not missing.any():
        return
    rows = np.flatnonzero(missing.any(axis=1))
    rows = rows[np.lexsort(np.packbits(missing[rows], axis=1).T)]
    changes = np.flatnonzero((missing[rows[1:]] != missing[rows[:-1]]).any(axis=1)) + 1
    for alike in np.split(rows, changes):
        for first in range(0, len(alike), _MOST_ROWS):
            yield alike[first : first + _MOST_ROWS], missing[alike[0]]


@kernel
def normal_logs(values: Floats, means: Floats, whitening: Floats, peaks: Floats, out: Floats) -> None:
    """Leaves out each whitened component that is NaN. A diagonal whitening is a single column."""
    dim, is_diagonal = values.shape[1], whitening.shape[2] == 1
    columns, whitened, total = np.empty((dim, _BLOCK)), np.empty(_BLOCK), np.empty(_BLOCK)
    for first in range(0, len(values), _BLOCK):
        count = min(_BLOCK, len(values) - first)
        for t in range(count):
            for c in range(dim):
                columns[c, t] = values[first + t, c]
        for state in range(len(means)):
            for t in range(count):
                total[t] = whitened[t] = 0.0
            for r in range(dim):
                for c in range(r if is_diagonal else 0, r + 1):
                    weight = whitening[state, r, 0 if is_diagonal else c]
                    _add_deviations(count, weight, columns[c], means[state, c], whitened)
                peak = peaks[state, r]
                for t in range(count):
                    z, whitened[t] = whitened[t], 0.0
                    total[t] += peak - 0.5 * z * z if z == z else 0.0
            for t in range(count):
                out[first + t, state] = total[t]


@fusing
def _add_deviations(count: int, weight: float, column: Floats, mean: float, out: Floats) -> None:
    for t in range(count):
        out[t] += weight * (column[t] - mean)


@leaf
def add_squares(probs: Floats, values: Floats, means: Floats, totals: Floats) -> None:
    """For each state, the weighted squares of the values' deviations from its mean. NaN is left out."""
    for t in range(len(values)):
        if values[t] == values[t]:
            for j in range(len(means)):
                totals[j] += probs[t, j] * (values[t] - means[j]) ** 2
