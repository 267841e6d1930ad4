"""Normal emissions: scalars, vectors with independent components, and vectors with a full covariance."""

from collections.abc import Callable, Collection
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from factorgraphs.apps.hmm.emissions import UNSEEN, Emission
from factorgraphs.apps.hmm.results import Moments
from factorgraphs.apps.hmm.sequences import with_width
from factorgraphs.arrays import Floats, Ints, grouped
from factorgraphs.engines.chains.discrete.normals import Normals, add_squares, covariances, mixed
from factorgraphs.errors import ModelError
from factorgraphs.model.graph import FactorGraph
from factorgraphs.model.noise import VARIANCES
from factorgraphs.model.normal import Normal
from factorgraphs.model.numeric import numbers
from factorgraphs.model.reals import LARGEST, read_values
from factorgraphs.model.semidefinite import factorise_covariance
from factorgraphs.model.variables import Variable
from factorgraphs.runtime.kernels import call_fixed

LEAST_VARIANCE = 1e-12
"""A fit keeps every variance above this share of a typical squared change in the data."""


class Gaussian(Emission):
    """`mean` is `(states,)` for scalars, or `(states, components)` for vectors. Name the noise by one of
    `sigma` and `variance`, which broadcast to that shape, and `cov`: one matrix, or one for each state.
    """

    parameters = ("mean", "variance", "cov")

    def __init__(
        self,
        mean: ArrayLike,
        *,
        sigma: ArrayLike | None = None,
        variance: ArrayLike | None = None,
        cov: ArrayLike | None = None,
    ) -> None:
        self.mean = numbers(mean, "The mean of a Gaussian")
        if self.mean.ndim not in (1, 2) or not self.mean.size or not abs(self.mean).max() <= LARGEST:
            raise ModelError(
                f"A Gaussian needs means within ±{LARGEST:g}, shaped (states,) or (states, components)."
            )
        noises = {"sigma": sigma, "variance": variance, "cov": cov}
        if len(named := [name for name, noise in noises.items() if noise is not None]) != 1:
            raise ModelError("A Gaussian takes exactly one of sigma=, variance= and cov=.")
        self.size, self.ndim, self.is_full = len(self.mean), self.mean.ndim - 1, cov is not None
        what, means = f"The {named[0]} of a Gaussian", self.mean.reshape(self.size, -1)
        spread = numbers(noises[named[0]], what)
        if self.is_full and not self.ndim:
            raise ModelError("A Gaussian with a scalar mean for each state takes sigma= or variance=.")
        shape = self.mean.shape + means.shape[1:] * self.is_full
        if spread.shape not in (
            (shape, shape[1:]) if self.is_full else (shape, shape[1:], (), (self.size, 1))
        ):
            raise ModelError(
                f"{what} needs shape {shape}, or {shape[1:]} for all states, not {spread.shape}."
            )
        spread = np.broadcast_to(spread if self.ndim else spread.ravel(), shape)
        if self.is_full:
            lower, _, pivots = factorise_covariance(spread, what)
        else:
            with np.errstate(over="ignore"):
                pivots = (spread if sigma is None else spread * abs(spread)).reshape(means.shape)
        if not ((pivots >= VARIANCES[0]) & (pivots <= VARIANCES[1])).all():
            rule = "positive definite" if self.is_full else "positive"
            raise ModelError(
                f"{what} must be {rule}, with variances from {VARIANCES[0]:g} to {VARIANCES[1]:g}."
            )
        self._spread = spread if self.is_full else pivots
        self._normals = Normals(means, lower * np.sqrt(pivots)[:, None] if self.is_full else np.sqrt(pivots))
        self.mean.flags.writeable = self._spread.flags.writeable = False

    @property
    def variance(self) -> Floats:
        """Shaped like the mean."""
        return (
            self._spread.diagonal(axis1=1, axis2=2) if self.is_full else self._spread.reshape(self.mean.shape)
        )

    @property
    def cov(self) -> Floats:
        """A matrix for each state."""
        return self._spread if self.is_full else self._spread[..., None] * np.eye(self._spread.shape[1])

    def read(self, observations: NDArray[Any]) -> Floats:
        values = read_values(observations, "observation")
        return with_width(values, self.mean.shape[1], "components") if self.ndim else values[:, None]

    def logs(self, values: Floats, size: int, threads: int | None) -> Floats:
        return self._normals.log_densities(values, threads)

    def observe(self, graph: FactorGraph, state: Variable, values: Floats) -> dict[str, Any]:
        observation = graph.real("observation", self.mean.shape[1] if self.ndim else None, state.shape)
        noise = {"cov": self.cov} if self.is_full else {"variance": self.variance}
        graph.add(Normal(observation, self.mean, given=state, **noise))
        return {"observation": values.reshape(state.shape + self.mean.shape[1:])}

    def expected(self, probs: Floats) -> Moments:
        mean, cov = mixed(probs.reshape(-1, len(self.mean)), self._normals.means, self._normals.roots)
        shape = probs.shape[:-1] + self.mean.shape[1:]
        variance = cov.diagonal(axis1=1, axis2=2).reshape(shape)
        return Moments(mean.reshape(shape), variance, cov.reshape(probs.shape[:-1] + cov.shape[1:]))

    def draw(self, states: Ints, rng: np.random.Generator) -> Floats:
        means, roots = self._normals.means, self._normals.roots
        noise = rng.standard_normal((len(states), means.shape[1]))
        if self.is_full:
            steps = grouped(states, np.arange(len(states)), len(means))
            for state, root in enumerate(roots):
                noise[steps.row(state)] = noise[steps.row(state)] @ root.T
        else:
            noise *= roots[states]
        return np.asarray(means[states] + noise).reshape(len(states), *self.mean.shape[1:])

    def refitted(self, values: Floats, probs: Floats, fixed: Collection[str]) -> Self:
        scales = column_scales(values, self.variance.reshape(len(self.mean), -1).min(axis=0), _typical_change)
        maximise = self._full_moments if self.is_full else self._diagonal_moments
        mean, spread = maximise(values, probs, "mean" in fixed, scales)
        if "variance" in fixed or "cov" in fixed:
            spread = self._spread
        if self.is_full:
            return type(self)(mean, cov=spread)
        return type(self)(mean.reshape(self.mean.shape), variance=spread.reshape(self.mean.shape))

    def _diagonal_moments(
        self, values: Floats, probs: Floats, keeps_mean: bool, scales: Floats
    ) -> tuple[Floats, Floats]:
        """Each component counts where it is observed."""
        means, variances = self._normals.means.copy(), self._spread.copy()
        for c, column in enumerate(np.ascontiguousarray(values.T)):
            seen = ~np.isnan(column)
            column = np.where(seen, column, 0)
            mass = seen @ probs
            is_visited = mass > UNSEEN
            if not keeps_mean:
                np.divide(column @ probs, mass, out=means[:, c], where=is_visited)
            squares = np.zeros(len(means))
            call_fixed(
                add_squares, 5 * probs.size, probs, np.array(values[:, c]), means[:, c].copy(), squares
            )
            floors = LEAST_VARIANCE * _above_rounding(scales[c], means[is_visited, c])
            variances[is_visited, c] = np.maximum(squares[is_visited] / mass[is_visited], floors)
        return means, variances

    def _full_moments(
        self, values: Floats, probs: Floats, keeps_mean: bool, scales: Floats
    ) -> tuple[Floats, Floats]:
        """A partly missing vector counts by its distribution given the rest."""
        if not (counts := ~np.isnan(values).all(axis=1)).all():
            values, probs = values[counts], probs[counts]
        means, covs = self.mean.copy(), np.array(self.cov)
        gaps, filled = list(self._normals.gaps(values)), np.array(values.T, order="C")
        for state in np.flatnonzero(probs.sum(axis=0) > UNSEEN):
            weights, cov = probs[:, state] / probs[:, state].sum(), np.zeros(covs.shape[1:])
            for rows, missing, expected, roots in gaps:
                filled[np.ix_(missing, rows)] = expected[:, state].T
                cov[np.ix_(missing, missing)] += weights[rows].sum() * covariances(roots[state, None])[0]
            if not keeps_mean:
                means[state] = filled @ weights
            deviations = (filled - means[state, :, None]) * np.sqrt(weights)
            covs[state] = _floored(cov + deviations @ deviations.T, _above_rounding(scales, means[state]))
        return means, covs

    def __repr__(self) -> str:
        kind = "full covariance" if self.is_full else "independent components"
        what = f"{self.mean.shape[1]}-vectors with {kind}" if self.ndim else "scalars"
        return f"<Gaussian emission of {what}>"


def _typical_change(column: Floats) -> float:
    """Squared. Unlike the variance, it ignores a few wild values and the distance between regimes."""
    changes = column[1:] - column[:-1]
    changes = changes[changes != 0]
    return float(np.median(changes[:: 1 + len(changes) // 1000] ** 2))


def _above_rounding(scales: Floats, means: Floats) -> Floats:
    """Or else the rounding of a mean would pass for its state's variance."""
    return np.maximum(scales, (1e-8 * means) ** 2)


def column_scales(values: Floats, default: Floats, measure: Callable[[Floats], Any] = np.var) -> Floats:
    """That of each column. For a constant one it is its square, or 1 at zero; and else the default."""
    scales = default.copy()
    for c, column in enumerate(values.T):
        if len(seen := column[~np.isnan(column)]):
            scales[c] = (measure(seen) if seen.max() > seen.min() else seen[0] ** 2) or 1.0
    return np.asarray(np.clip(scales, VARIANCES[0] / LEAST_VARIANCE**2, VARIANCES[1]))


def _floored(cov: Floats, scales: Floats) -> Floats:
    """The likeliest covariance whose eigenvalues, in the data's units, are not too small."""
    units = np.outer(np.sqrt(scales), np.sqrt(scales))
    values, vectors = np.linalg.eigh(cov / units)
    least = LEAST_VARIANCE * max(values[-1], 1)
    return (
        cov if values[0] >= least else np.asarray((vectors * np.maximum(values, least)) @ vectors.T * units)
    )
