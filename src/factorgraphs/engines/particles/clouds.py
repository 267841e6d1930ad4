"""Mixtures that are fitted to weighted points: to propose the next particles, and to show the result."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from factorgraphs.arrays import Floats, Ints

_WIDER, _BEND = 1.1, 2.0
"""A proposal takes a standard normal x to _WIDER _BEND sinh(x / _BEND), for heavier tails."""
_DEEPEST = 7
_EM_WORK = 3_000_000


class Cloud(NamedTuple):
    weights: Floats
    means: Floats
    covs: Floats

    def _whitened(self, points: Floats) -> tuple[Floats, Floats]:
        """Shaped `(components, coordinates, points)`, and the log of each weighted peak."""
        roots = np.linalg.cholesky(self.covs)
        logs = np.log(np.diagonal(roots, axis1=1, axis2=2) * math.sqrt(2 * math.pi)).sum(axis=1)
        return np.linalg.inv(roots) @ (points - self.means[..., None]), (np.log(self.weights) - logs)[:, None]

    def normal_logs(self, points: Floats) -> Floats:
        """Of each component at each point."""
        gaps, peaks = self._whitened(points)
        return peaks - (gaps * gaps).sum(axis=1) / 2  # type: ignore[no-any-return]

    def propose(self, count: int, rng: np.random.Generator) -> tuple[Floats, Floats, Ints]:
        """Evenly spread points, the log of the volume that each stands for, and its likeliest component."""
        size, ratio = self.means.shape[1], 2.0
        for _ in range(40):
            ratio = (1 + ratio) ** (1 / (size + 1))
        counts = np.diff(np.rint(np.append(0, self.weights.cumsum()) * count).astype(np.int64))
        owners = np.arange(len(counts)).repeat(counts)
        even = rng.random((len(counts), size))[owners] + np.arange(count)[:, None] / ratio ** np.arange(
            1, size + 1
        )
        steps = _WIDER * _BEND * np.sinh(ndtri(np.clip(even % 1, 1e-12, None)) / _BEND)
        points = (self.means[owners] + (np.linalg.cholesky(self.covs)[owners] @ steps[..., None])[..., 0]).T
        gaps, peaks = self._replace(weights=np.maximum(counts, 1e-300))._whitened(points)
        gaps /= _WIDER * _BEND
        logs = peaks - ((_BEND * np.arcsinh(gaps)) ** 2 + np.log1p(gaps * gaps)).sum(axis=1) / 2
        order = rng.permutation(count)
        volumes = size * math.log(_WIDER) - log_sum(logs)
        return points[:, order], volumes[order], logs.argmax(axis=0)[order]


def log_sum(logs: Floats) -> Floats:
    """Along the first axis."""
    top = np.maximum(logs.max(axis=0), -1e300)
    return top + np.log(np.maximum(np.exp(logs - top).sum(axis=0), 1e-300))  # type: ignore[no-any-return]


def effective_count(weights: Floats) -> Floats:
    return weights.sum(axis=-1) ** 2 / np.maximum((weights * weights).sum(axis=-1), 1e-300)  # type: ignore[no-any-return]


def moments(points: Floats, weights: Floats) -> Cloud:
    """A component for each row of weights. No covariance is quite singular."""
    totals = np.maximum(weights.sum(axis=1), 1e-300)
    shares = weights / totals[:, None]
    gaps = points - (means := shares @ points.T)[..., None]
    covs, diagonal = (gaps * shares[:, None]) @ gaps.mT, np.arange(len(points))
    covs[:, diagonal, diagonal] += 1e-12 * covs[:, diagonal, diagonal] + (1e-15 * means) ** 2 + 1e-280
    return Cloud(totals, means, covs)


def _halves(points: Floats, weights: Floats, cov: Floats) -> tuple[Floats, Floats]:
    """Weights for both sides of the best cut across each of several axes, and what that cut gains in nats."""
    size, deviations = len(points), np.sqrt(np.diag(cov))
    axes = np.vstack([np.eye(size), np.linalg.eigh(cov / np.outer(deviations, deviations))[1].T]) / deviations
    shares = weights / weights.sum()
    along = axes @ (points - (points @ shares)[:, None])
    order = along.argsort(axis=1)
    ordered = np.take_along_axis(along, order, axis=1)
    below, sums = shares[order].cumsum(axis=1), (shares[order] * ordered).cumsum(axis=1)
    cuts = ordered[np.arange(len(axes)), (sums**2 / (below * (1 - below) + 1e-9)).argmax(axis=1), None]
    sides = np.vstack([along <= cuts, along > cuts]) * shares
    totals, _, covs = moments(points, sides)
    gains = totals * (np.log(totals) + (np.linalg.slogdet(cov)[1] - np.linalg.slogdet(covs)[1]) / 2)
    gains[effective_count(sides) < 2 * size + 2] = -np.inf
    return (sides * weights.sum()).reshape(2, len(axes), -1).swapaxes(0, 1), gains.reshape(2, -1).sum(axis=0)


def _cost(points: Floats, weights: Floats) -> float:
    """What one more component would gain by chance."""
    return (len(points) + 1) * (len(points) + 2) / float(effective_count(weights))


def _has_gaps(points: Floats) -> bool:
    """A row of narrow modes can pass for one normal, but for the empty stretches between them."""
    middle = np.sort(points, axis=1)[:, (quarter := points.shape[1] // 4) : -quarter]
    return bool((np.diff(middle).max(axis=1) > (0.01 + 8 / quarter) * np.ptp(middle, axis=1)).any())


def _pieces(points: Floats, weights: Floats, depth: int = 0) -> tuple[list[Cloud], float]:
    """Cut again and again, and undo what gains nothing. A normal loses 0.19 by a cut, and a flat shape 0."""
    whole = moments(points, weights[None])
    if depth < _DEEPEST:
        sides, gains = _halves(points, weights, whole.covs[0])
        gain = gains.max() - (cost := _cost(points, weights))
        if gain > -0.13 - cost / 2 or (gain > -np.inf and _has_gaps(points)):
            parts = [
                _pieces(points[:, side > 0], side[side > 0], depth + 1) for side in sides[gains.argmax()]
            ]
            if (gain := (gain - 0.05) * whole.weights[0] + parts[0][1] + parts[1][1]) > 0:
                return parts[0][0] + parts[1][0], gain
    return [whole], 0.0


def fit(points: Floats, weights: Floats) -> Cloud:
    """With no more components than the separate modes and the bends of the shape call for."""
    is_kept = weights > 1e-9 * weights.max()
    pieces = _pieces(points[:, is_kept], weights[is_kept] / weights[is_kept].sum())[0]
    return Cloud(*map(np.concatenate, zip(*pieces, strict=True)))


def refit(points: Floats, weights: Floats, labels: Ints) -> Cloud:
    """The next proposal. It favours light modes, and does not shrink onto a few lucky points."""
    shares = np.zeros(len(weights))
    for label in np.unique(labels[weights > 1e-20]):
        own, is_own = weights[labels == label], labels == label
        mass, own = own.sum(), np.maximum(own / own.max(), 1e-300)
        for _ in range(12):
            if effective_count(own) >= min(6 * len(points) + 6, len(own) / 3):
                break
            own = own**0.6
        shares[is_own] = own / own.sum() * mass**0.3
    return fit(points, shares)


def fit_closely(points: Floats, weights: Floats) -> Cloud:
    """For densities: also cut what is merely skewed, and let the components overlap."""
    points, weights = points[:, weights > 1e-14], weights[weights > 1e-14]

    def refined(shares: Floats) -> tuple[Cloud, Floats, float]:
        for _ in range(np.clip(_EM_WORK // shares.size, 3, 25)):
            is_kept = effective_count(shares) >= min(len(points) + 2, effective_count(shares).max())
            logs = (cloud := moments(points, shares[is_kept])).normal_logs(points)
            shares = np.exp(logs - (totals := log_sum(logs))) * weights
        return cloud, shares, float(totals @ weights)

    logs = fit(points, weights).normal_logs(points)
    cloud, shares, score = refined(np.exp(logs - log_sum(logs)) * weights)
    while len(shares) <= 16:
        cuts = [_halves(points, own, cov) for own, cov in zip(shares, cloud.covs, strict=True)]
        finer = refined(np.vstack([sides[gains.argmax()] for sides, gains in cuts]))
        if finer[2] - score < 0.004 + len(shares) * _cost(points, weights) / 2:
            break
        cloud, shares, score = finer
    order = np.argsort(-cloud.weights)
    return Cloud(*(part[order] for part in cloud))
