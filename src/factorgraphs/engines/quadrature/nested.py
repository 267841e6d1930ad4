"""For steep links: along each direction in turn, panels that are halved until they are smooth."""

import math
from functools import cache

import numpy as np
from numpy.polynomial import legendre

from factorgraphs.arrays import Flags, Floats, Ints, blocks
from factorgraphs.engines.quadrature.integrands import Integrals, Integrand, Peak, moments
from factorgraphs.runtime.budget import Budget

NODES_PER_LINE = 130
"""As a rule."""
_REACH = 9.0
"""The tails are no heavier than the normal's, so nothing lies farther from the peak."""
_KNEES = 6
_BISECTIONS = 45


@cache
def _panel_rule(count: int = 16) -> tuple[Floats, Floats, Floats]:
    """Gauss-Lobatto on [0, 1], whose ends let no step go unseen, and the last two Legendre coefficients."""
    last = legendre.Legendre.basis(count - 1)
    nodes = np.concatenate([[-1], np.sort(last.deriv().roots().real), [1]])
    coefficients = np.linalg.inv(legendre.legvander(nodes, count - 1))
    return (nodes + 1) / 2, coefficients[0], coefficients[-2:].T / count**0.5


class Nested:
    def __init__(self, integrand: Integrand, peak: Peak, tolerance: float, budget: Budget) -> None:
        self._integrand, self._peak, self._budget = integrand, peak, budget
        self._tolerance = max(tolerance, 1e-12) / (20 * integrand.rank)
        self._widths = np.diagonal(peak.root, axis1=1, axis2=2)
        count, rank = peak.point.shape
        slopes = integrand.slopes.reshape(count, -1, rank)
        leads = integrand.leads(peak.point[..., None]).reshape(count, -1)
        lengths = np.linalg.norm(slopes, axis=-1)
        nearness = lengths / (1 + abs(leads) / (1 + lengths)) * (abs(leads) < 40 + _REACH * lengths)
        rows = np.arange(count)[:, None], np.argsort(-nearness, axis=1)[:, :_KNEES]
        self._slopes, self._leads = slopes[rows], leads[rows]

    def integrals(self) -> Integrals:
        count, rank = self._peak.point.shape
        sums, errors = self._lines(np.arange(count), np.empty((count, 0)))
        mass, mean, cov = moments(sums)
        logs = self._peak.log + np.log(mass) - rank * math.log(2 * math.pi) / 2
        return Integrals(logs, self._peak.point + mean[:, ::-1], cov[:, ::-1, ::-1], errors / mass)

    def _edges(self, owners: Ints, fixed: Floats) -> Floats:
        """Of the first panels: about the likely peak of each line, and about the knees of steep links."""
        axis, slopes = fixed.shape[1], self._slopes[owners]
        root = self._peak.root[owners]
        centre = root[:, axis, None, :axis] @ np.linalg.solve(root[:, :axis, :axis], fixed[..., None])
        width = self._widths[owners, axis, None]
        near = np.where(width < 0.2, centre[:, 0] + width * [-8, -2.5, 2.5, 8], _REACH)
        steepness = np.where(abs(slopes[..., axis]) > 1, slopes[..., axis], 1)
        blur = (np.sqrt(1 + (slopes[..., axis + 1 :] ** 2).sum(axis=-1)) / abs(steepness))[..., None]
        middles = -(self._leads[owners] + (slopes[..., :axis] @ fixed[..., None])[..., 0]) / steepness
        knees = np.where(blur < 0.25, middles[..., None] + blur * [-24, -4, 0, 4, 24], _REACH)
        plain = np.broadcast_to([-_REACH, -3.5, 0, 3.5, _REACH], (len(owners), 5))
        edges = np.hstack([plain, near, knees.reshape(len(owners), -1)])
        return np.sort(np.clip(edges, -_REACH, _REACH), axis=1)

    def _may_count(self, owners: Ints, fixed: Floats) -> Flags:
        """False where each link at its best, and the normal too, leave nothing."""
        axis, part = fixed.shape[1], self._integrand.take(owners)
        point = self._peak.point[owners]
        point[:, :axis] += fixed
        leads = part.leads(point[..., None])[..., 0] - _REACH * abs(part.slopes[..., axis:]).sum(axis=-1)
        best = Integrand(part.slopes[..., :0], leads, part.is_probit).logs(point[:, :0, None])[:, 0]
        return best - (point[:, :axis] ** 2).sum(axis=1) / 2 > self._peak.log[owners] - 40  # type: ignore[no-any-return]

    def _lines(self, owners: Ints, fixed: Floats) -> tuple[Floats, Floats]:
        """With the first offsets from the peak fixed, the integrals over the rest, and their errors.

        They are of the products of 1 and those other offsets, the last first.
        """
        axis, edges = fixed.shape[1], self._edges(owners, fixed)
        lines, at = np.nonzero(np.diff(edges) * self._may_count(owners, fixed)[:, None])
        left, width = edges[lines, at], np.diff(edges)[lines, at]
        size = self._integrand.rank - axis + 1
        totals, errors = np.zeros((len(owners), size, size)), np.zeros(len(owners))
        negligible = 1e-3 * self._widths[owners, axis:].prod(axis=1) * (axis > 0)
        noise = 1e-15 * (1 + abs(self._peak.log[owners]))
        cells = len(_panel_rule()[0]) * (self._integrand.cells + NODES_PER_LINE // 4 * (size > 2))
        for depth in range(_BISECTIONS + 1 if len(lines) else 0):
            parts = [
                self._panels(owners[lines[some]], fixed[lines[some]], left[some], width[some])
                for some in blocks(len(lines), cells)
            ]
            sums, rough, inner = map(np.concatenate, zip(*parts, strict=True))
            scale = np.maximum(totals[:, 0, 0] + np.bincount(lines, sums[:, 0, 0], len(owners)), negligible)
            is_done = rough <= (np.maximum(self._tolerance, noise) * scale)[lines]
            is_done |= depth == _BISECTIONS or len(lines) > 200 * len(owners)
            np.add.at(totals, lines[is_done], sums[is_done])
            errors += np.bincount(lines, is_done * (rough + inner), len(owners))
            if is_done.all():
                break
            lines, left, width = lines[~is_done].repeat(2), left[~is_done], width[~is_done] / 2
            left, width = np.column_stack([left, left + width]).ravel(), width.repeat(2)
        return totals, errors

    def _panels(self, owners: Ints, fixed: Floats, left: Floats, width: Floats) -> tuple[Floats, ...]:
        """Their integrals, their own errors, and those of the lines within them."""
        self._budget.tick()
        nodes, weights, tails = _panel_rule()
        along, weights = left[:, None] + width[:, None] * nodes, width[:, None] * weights
        points = np.concatenate([fixed[..., None].repeat(len(nodes), axis=2), along[:, None]], axis=1)
        if points.shape[1] == self._integrand.rank:
            logs = self._integrand.take(owners).logs(points + self._peak.point[owners, :, None])
            inner = np.exp(np.minimum(logs - self._peak.log[owners, None], 600))[..., None, None]
            errors = np.zeros(len(owners))
        else:
            inner, errors = self._lines(owners.repeat(len(nodes)), points.mT.reshape(along.size, -1))
            inner = inner.reshape(*along.shape, *inner.shape[1:])
            errors = (errors.reshape(along.shape) * weights).sum(axis=1)
        sums = np.empty((len(owners), inner.shape[-1] + 1, inner.shape[-1] + 1))
        sums[:, :-1, :-1] = np.einsum("pn,pnij->pij", weights, inner)
        sums[:, -1, :-1] = sums[:, :-1, -1] = np.einsum("pn,pni->pi", weights * along, inner[:, :, 0])
        sums[:, -1, -1] = np.einsum("pn,pn->p", weights * along * along, inner[:, :, 0, 0])
        return sums, width * abs(inner[:, :, 0, 0] @ tails).sum(axis=1), errors
