"""The factorisation M = L D L' of covariance and information matrices, singular ones included."""

import math
from operator import mul
from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Flags, Floats
from factorgraphs.errors import ModelError

_ASYMMETRY = 1e-8
_ROUNDING = 4 * float(np.finfo(float).eps)
_NEGATIVE = 1e-12
"""Eigenvalues this far below zero, on a unit diagonal, are put down to rounding."""
_FAITHFUL = 1e-9
"""The most that dropping a pivot may change an entry, on a unit diagonal."""


class Factorised(NamedTuple):
    """For a stack of matrices. `pivots` are zero or positive, and L is a lower triangle with ones on its
    diagonal, unless `factorise_information` says otherwise.
    """

    lower: Floats
    inverse: Floats
    """Of `lower`."""
    pivots: Floats


def factorise_covariance(matrices: Floats, what: str) -> Factorised:
    """Each component as a regression on those before it. Raises `ModelError` unless every matrix is symmetric
    and positive semidefinite.

    The eigenvalues of a smooth kernel sink below rounding by degrees, so it has no clear rank, and exact
    regressions on its first components would be far off. It gets a diagonal larger by that rounding instead.
    """
    stack = _Stack(matrices, what)
    found, is_faithful = stack.eliminate(stack.matrices, stack.is_definite)
    if is_faithful.all():
        return found
    nudges = np.where(is_faithful, 0, 2 * stack.floor - stack.least)[..., None, None]
    nudged = stack.matrices * (1 + nudges * np.eye(matrices.shape[-1]))
    return stack.eliminate(nudged, stack.is_definite | ~is_faithful)[0]


def factorise_information(matrices: Floats, what: str) -> Factorised:
    """Like `factorise_covariance`, but a free direction stays free: where a triangle cannot show the rank,
    the singular matrices get eigenvectors as the columns of L.
    """
    stack = _Stack(matrices, what)
    found, is_faithful = stack.eliminate(stack.matrices, stack.is_definite)
    if not is_faithful.all():
        singular = ~stack.is_definite
        values, vectors = np.linalg.eigh(stack.unit[singular])
        scales = np.where(stack.scales > 0, stack.scales, 1)[singular][..., None]
        lengths = np.linalg.norm(vectors * scales, axis=-2, keepdims=True)
        found.lower[singular] = vectors * scales / lengths
        found.inverse[singular] = (vectors / scales * lengths).swapaxes(-1, -2)
        found.pivots[singular] = np.where(values > stack.floor, values, 0) * lengths[..., 0, :] ** 2
    return found


def plainly_definite(matrix: Floats) -> tuple[Floats, Floats] | None:
    """L and the pivots of one small matrix that is far from singular, in a tenth of the time. Else None."""
    if matrix.ndim > 2 or len(matrix) > 16:
        return None
    rows = matrix.tolist()
    lower, pivots, volume = [[0.0] * len(rows) for _ in rows], list[float](), 1.0
    for i, (row, own) in enumerate(zip(rows, lower, strict=True)):
        scaled, own[i] = list[float](), 1.0
        for j in range(i):
            if not abs(row[j] - rows[j][i]) <= _ROUNDING * abs(row[j]):
                return None
            scaled.append(row[j] - sum(map(mul, scaled, lower[j])))
            own[j] = scaled[j] / pivots[j]
        pivots.append(row[i] - sum(map(mul, scaled, own)))
        if not (0 < row[i] < math.inf and (volume := volume * pivots[i] / row[i]) > _NEGATIVE):
            return None
    return np.array(lower), np.array(pivots)


def is_semidefinite(matrices: Floats) -> Flags:
    """For each of a stack of symmetric matrices."""
    try:
        np.linalg.cholesky(matrices)  # Much quicker than eigenvalues, and nearly always enough.
        return np.ones(matrices.shape[:-2], bool)
    except np.linalg.LinAlgError:
        return _examine(matrices)[-1]


def _examine(matrices: Floats) -> tuple[Floats, Floats, Floats, Flags]:
    """The roots of the diagonal, the scaled matrices, their least eigenvalues, and which are sound."""
    scales = np.sqrt(abs(np.diagonal(matrices, axis1=-2, axis2=-1)))
    bounds = scales[..., None] * scales[..., None, :]
    is_bounded = (abs(matrices) <= bounds * (1 + _NEGATIVE)).all(axis=(-2, -1))
    is_scaled = is_bounded[..., None, None] & (bounds > 0)
    unit = np.divide(matrices, bounds, out=np.zeros(bounds.shape), where=is_scaled)
    least = np.linalg.eigvalsh(unit).min(axis=-1, initial=1)
    return scales, unit, least, is_bounded & (least >= -_NEGATIVE * matrices.shape[-1])


class _Stack:
    """Sound matrices. Every test is relative to the diagonal, so the components' units do not matter."""

    def __init__(self, matrices: Floats, what: str) -> None:
        size = matrices.shape[-1]
        self.matrices = symmetric(matrices, what)
        self.scales, self.unit, self.least, is_sound = _examine(self.matrices)
        _require(is_sound, what, "is not positive semidefinite")
        self.floor = _ROUNDING * size
        self.is_definite: Flags = self.least > self.floor

    def eliminate(self, matrices: Floats, keeps_all: Flags) -> tuple[Factorised, Flags]:
        """Drop the pivots that may be only rounding, and say which matrices that leaves as they were."""
        rest, scales, size = matrices.copy(), self.scales, matrices.shape[-1]
        floors = np.where(keeps_all, 0, self.floor)[..., None]
        lower = np.broadcast_to(np.eye(size), rest.shape).copy()
        inverse, pivots, is_lost = lower.copy(), np.zeros(scales.shape), np.zeros(scales.shape, bool)
        for j in range(size):
            # Pivot j is the quadratic form of row j of the inverse, so this bounds its rounding error.
            terms = abs(inverse[..., j, : j + 1]) * scales[..., : j + 1]
            total = terms.sum(axis=-1, keepdims=True)
            kept = rest[..., j, j, None] > floors * total**2
            is_large = abs(rest[..., j:, j]) > _FAITHFUL * scales[..., j, None] * scales[..., j:]
            is_lost[..., j:] |= is_large & ~kept
            inverse[..., j, :j] *= kept | (terms[..., :j] > _NEGATIVE * total)
            pivots[..., j, None] = np.where(kept, rest[..., j, j, None], 0)
            column = np.divide(
                rest[..., j + 1 :, j], pivots[..., j, None], out=lower[..., j + 1 :, j], where=kept
            )
            # Only the lower half is read. Small pivots would magnify its rounding against the upper one.
            rest[..., j + 1 :, j + 1 :] -= column[..., None] * rest[..., None, j + 1 :, j]
            inverse[..., j + 1 :, : j + 1] -= column[..., None] * inverse[..., None, j, : j + 1]
        return Factorised(lower, inverse, pivots), np.asarray(~is_lost.any(axis=-1))


def symmetric(matrices: Floats, what: str) -> Floats:
    """A copy that is exactly symmetric. Raises `ModelError` if more than rounding is amiss."""
    _require(np.isfinite(matrices).all(axis=(-2, -1)), what, "must be finite")
    scales = np.sqrt(abs(np.diagonal(matrices, axis1=-2, axis2=-1)))
    sizes = np.maximum(scales[..., None] * scales[..., None, :], abs(matrices))
    mirrored = matrices.swapaxes(-1, -2)
    _require((abs(matrices - mirrored) <= _ASYMMETRY * sizes).all(axis=(-2, -1)), what, "is not symmetric")
    return matrices / 2 + mirrored / 2


def _require(is_sound: Flags | np.bool_, what: str, fault: str) -> None:
    if not is_sound.all():
        place = f" (the matrix at {np.argwhere(~is_sound)[0].tolist()})" if is_sound.size > 1 else ""
        raise ModelError(f"{what} {fault}{place}.")
