"""A standard normal times some links. It is log-concave, so it has one peak and light tails."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.special import erfcx, log_ndtr

from factorgraphs.arrays import Flags, Floats, Ints
from factorgraphs.runtime.budget import Budget

_NEWTON_STEPS = 60
_METROPOLIS_STEPS = 60
_DEGREES = 5


def triangle(rows: Any) -> Floats:
    """An upper one with the same Gram matrix."""
    return np.asarray(np.linalg.qr(rows, mode="r"))


class Integrand(NamedTuple):
    """A stack of them. Each rival of a link's state leads it by u = slopes . z + offset.

    The state has probability 1 / (1 + sum of exp(u)), or for a probit that of u + noise being negative.
    """

    slopes: Floats
    """Shaped `(integrands, links, rivals, directions)`."""
    offsets: Floats
    is_probit: Flags

    def take(self, which: Any) -> "Integrand":
        return Integrand(*(part[which] for part in self))

    @property
    def rank(self) -> int:
        return int(self.slopes.shape[-1])

    @property
    def cells(self) -> int:
        """The work at one point."""
        return math.prod(self.offsets.shape[1:]) + self.rank

    def leads(self, points: Floats) -> Floats:
        """Shaped `(integrands, links, rivals, points)`, from points `(integrands, directions, points)`."""
        rows = self.slopes.reshape(len(points), self.cells - self.rank, self.rank)
        products = rows * points if self.rank == 1 else rows @ points
        return products.reshape(*self.offsets.shape, points.shape[-1]) + self.offsets[..., None]

    def link_logs(self, points: Floats) -> Floats:
        leads = self.leads(points)
        top = np.maximum(leads[:, :, 0] if leads.shape[2] == 1 else leads.max(axis=2), 0)
        if leads.shape[2] == 1:
            logs = -np.log1p(np.exp(-abs(leads[:, :, 0]))) - top
        else:
            logs = -np.log(np.exp(-top) + np.exp(leads - top[:, :, None]).sum(axis=2)) - top
        if self.is_probit.any():
            logs[self.is_probit] = log_ndtr(-leads[:, :, 0][self.is_probit])
        return np.asarray(logs)

    def logs(self, points: Floats) -> Floats:
        """Without the normal's constant."""
        return self.link_logs(points).sum(axis=1) - (points * points).sum(axis=1) / 2  # type: ignore[no-any-return]

    def derivatives(self, point: Floats) -> tuple[Floats, Floats]:
        """The gradient of the log, and a triangle R such that R'R is minus its Hessian."""
        leads = self.leads(point[..., None])[..., 0]
        own = -np.logaddexp(0, np.logaddexp.reduce(leads, axis=2, keepdims=True))
        shares = np.exp(leads + own)
        pulls = np.einsum("bjk,bjkr->bjr", shares, self.slopes)
        gaps = np.concatenate([self.slopes - pulls[:, :, None], pulls[:, :, None]], axis=2)
        rows = gaps * np.sqrt(np.concatenate([shares, np.exp(own)], axis=2))[..., None]
        lead, slope = leads[self.is_probit][:, :1], self.slopes[self.is_probit][:, 0]
        hazard = math.sqrt(2 / math.pi) / erfcx(lead / math.sqrt(2))
        rows[self.is_probit] = 0
        rows[self.is_probit, 0] = (
            np.sqrt(np.where(lead > 1e4, 1, np.clip(hazard * (hazard - lead), 0, 1))) * slope
        )
        pulls[self.is_probit] = hazard * slope
        prior = np.broadcast_to(np.eye(self.rank), (len(point), self.rank, self.rank))
        stacked = np.concatenate([rows.reshape(len(point), -1, self.rank), prior], axis=1)
        return -point - pulls.sum(axis=1), triangle(stacked)


class Integrals(NamedTuple):
    logs: Floats
    mean: Floats
    cov: Floats
    error: Floats
    """Estimated, relative to the mass and the standard deviations."""

    def put(self, which: Ints | slice, other: "Integrals") -> None:
        for own, new in zip(self, other, strict=True):
            own[which] = new


def moments(sums: Floats) -> tuple[Floats, Floats, Floats]:
    """From the integrals of the products of 1 and the coordinates."""
    mass = np.maximum(sums[:, 0, 0], 1e-300)
    mean = sums[:, 0, 1:] / mass[:, None]
    return mass, mean, sums[:, 1:, 1:] / mass[:, None, None] - mean[:, :, None] * mean[:, None]


class Peak(NamedTuple):
    point: Floats
    log: Floats
    root: Floats
    """A lower triangle L, such that LL' is the covariance of the normal that has the same curvature."""
    shortfall: Floats
    """By about how much the log could still rise."""


def find_peak(integrand: Integrand, budget: Budget) -> Peak:
    """Newton's method would zigzag along a steep link, so those are softened and then sharpened in stages."""
    point = np.zeros((len(integrand.slopes), integrand.rank))
    steepness = np.linalg.norm(integrand.slopes, axis=-1).max(axis=-1)
    for cap in 10.0 ** np.arange(1, math.log10(steepness.max(initial=1))):
        scale = (cap / np.maximum(steepness, cap))[..., None]
        softened = integrand._replace(
            slopes=integrand.slopes * scale[..., None], offsets=integrand.offsets * scale
        )
        _climb(softened, point, 1e-2, budget)
    shortfall = _climb(integrand, point, 1e-18, budget)
    upper = triangle(np.linalg.inv(integrand.derivatives(point)[1]).mT)
    root = upper.mT * np.sign(np.diagonal(upper, axis1=1, axis2=2))[:, None]
    return Peak(point, integrand.logs(point[..., None])[:, 0], root, shortfall)


def _climb(integrand: Integrand, point: Floats, enough: float, budget: Budget) -> Floats:
    going, rise = np.arange(len(point)), np.zeros(len(point))
    for _ in range(_NEWTON_STEPS):
        budget.tick()
        part, here = integrand.take(going), point[going]
        gradient, upper = part.derivatives(here)
        whitened = np.linalg.solve(upper.mT, gradient[..., None])
        step, rise[going] = np.linalg.solve(upper, whitened), (whitened**2).sum(axis=(1, 2)) / 2
        lengths = 0.25 ** np.arange(12 if rise[going].max() > 1e-3 else 1)
        trials = here[..., None] + step * np.append(lengths, 0)
        logs = part.logs(trials)
        best = (logs >= (top := logs.max(axis=1, keepdims=True)) - 1e-15 * abs(top)).argmax(axis=1)
        point[going] = trials[np.arange(len(going)), :, best]
        if not len(going := going[(rise[going] > enough) & (best < len(lengths))]):
            break
    return rise


def draw(integrand: Integrand, mean: Floats, cov: Floats, rng: np.random.Generator, budget: Budget) -> Floats:
    """A point from each. Its own chain takes proposals from a Student's t with these moments."""
    values, vectors = np.linalg.eigh(cov)
    root = vectors * np.sqrt(np.maximum(values, 0))[:, None]
    shape = (len(mean), integrand.rank, _METROPOLIS_STEPS)
    steps = rng.standard_normal(shape) / np.sqrt(rng.chisquare(_DEGREES, (len(mean), 1, shape[2])) / _DEGREES)
    points = mean[..., None] + root @ steps
    ratios = integrand.logs(points)
    ratios += (_DEGREES + integrand.rank) / 2 * np.log1p((steps * steps).sum(axis=1) / _DEGREES)
    rows, held = np.arange(len(mean)), np.zeros(len(mean), np.int64)
    for step, slack in enumerate(rng.exponential(size=ratios.shape).T):
        held[ratios[:, step] + slack >= ratios[rows, held]] = step
    budget.tick()
    return points[rows, :, held]  # type: ignore[no-any-return]
