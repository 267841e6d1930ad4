"""Noise that is named by `sigma`, `variance`, `cov` or `information`, as independent components."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from factorgraphs.arrays import Flags, Floats
from factorgraphs.errors import ModelError
from factorgraphs.model.numeric import numbers
from factorgraphs.model.semidefinite import factorise_covariance, factorise_information, plainly_definite

VARIANCES = (1e-200, 1e200)
_FEW = 256
_recent: dict[object, "Noise"] = {}


def only_noise(title: str, **noises: Any) -> tuple[str, Any]:
    if len(named := [(name, noise) for name, noise in noises.items() if noise is not None]) != 1:
        raise ModelError(f"{title} takes exactly one of sigma=, variance=, cov= and information=.")
    return named[0]


def decorrelate(name: str, spread: Floats, is_matrix: bool, what: str) -> tuple[Floats | None, Floats]:
    """A matrix that makes the components independent, and their variances.

    The matrix is a unit lower triangle, so it changes no density. None stands for the identity.
    """
    mixing = None
    if is_matrix and name == "cov":  # cov = L D L', so the components of inverse(L) x have variances D.
        found = plainly_definite(spread)
        mixing, spread = (_inverse(found[0]), found[1]) if found else factorise_covariance(spread, what)[1:]
    elif is_matrix:  # Factorised from the other end, information = M' D M.
        flipped = spread[..., ::-1, ::-1]
        lower, pivots = plainly_definite(flipped) or factorise_information(flipped, what)[::2]
        mixing, spread = lower.swapaxes(-1, -2)[..., ::-1, ::-1], pivots[..., ::-1]
    low, high = map(math.sqrt, VARIANCES) if name == "sigma" else VARIANCES
    if (
        spread.ndim == 1
        and all(low <= each <= high for each in spread[:_FEW].tolist())
        and len(spread) <= _FEW
    ):
        return mixing, 1 / spread if name == "information" else spread * spread if name == "sigma" else spread
    if not (is_sound := (spread == 0) | ((spread >= low) & (spread <= high))).all():
        raise ModelError(f"{what} must be zero or between {low:g} and {high:g}, not {spread[~is_sound][0]}.")
    if name == "information":
        spread = np.divide(1, spread, out=np.full(spread.shape, math.inf), where=spread > 0)
    return mixing, spread * spread if name == "sigma" else spread


def _inverse(lower: Floats) -> Floats:
    """Its transpose needs no pivoting, so zeros and ones stay exact."""
    return np.asarray(np.linalg.inv(lower.T).T, float)


@dataclass(frozen=True, eq=False)
class Noise:
    """That of a residual. Leading axes broadcast to the shape of its group."""

    mixing: Floats | None
    variances: Floats

    @classmethod
    def read(
        cls, name: str, given: Any, group: tuple[int, ...], axes: tuple[int, ...], title: str
    ) -> "Noise":
        """`axes` is empty for a single number, whose noise then has no axis for components."""
        spread = numbers(given, title)
        if spread.size > _FEW:
            return cls._read(name, spread, group, axes, title)
        key = name, spread.tobytes(), spread.shape, group, axes  # Single factors often repeat their noise.
        if (noise := _recent.get(key)) is None:
            if len(_recent) > 256:
                _recent.clear()
            noise = _recent[key] = cls._read(name, spread, group, axes, title)
        return noise

    @classmethod
    def _read(
        cls, name: str, spread: Floats, group: tuple[int, ...], axes: tuple[int, ...], title: str
    ) -> "Noise":
        length = math.prod(axes)
        is_matrix = name in ("cov", "information") and spread.ndim > 0
        is_matrix &= bool(axes) or spread.shape[-2:] == (1, 1)
        own = (length, length) if is_matrix else (length,)
        shaped = spread if is_matrix or (axes and spread.ndim) else spread[..., None]
        lead, tail = shaped.shape[: -len(own)], shaped.shape[-len(own) :]
        fits = len(lead) <= len(group) and all(
            n in (1, m) for n, m in zip(lead[::-1], group[::-1], strict=False)
        )
        if not fits or not (tail == own or (tail == (1,) and not is_matrix)):
            wanted = own if axes else ()
            each = f", or {group + wanted} for one each" * bool(group)
            raise ModelError(f"{title} needs a {name} of shape {wanted}{each}, not {spread.shape}.")
        shaped = shaped if tail == own else shaped.repeat(length, axis=-1)
        return cls(*decorrelate(name, shaped, is_matrix, f"The {name} of {title}"))

    @property
    def is_exact(self) -> Flags:
        return np.asarray(self.variances == 0)

    @property
    def scales(self) -> Floats:
        """What gives each independent component unit variance. One for those that are exact."""
        return np.asarray(1 / np.sqrt(np.where(self.is_exact, 1, self.variances)))

    @cached_property
    def whitening(self) -> tuple[tuple[tuple[int, int], ...], Floats, bool]:
        """The places where the whitening may be other than zero, its numbers there, and if a row is exact."""
        size, has_exact = self.variances.shape[-1], not self.variances.all()
        scales = self.scales if has_exact else self.variances**-0.5
        if self.mixing is None:
            return tuple([(i, i) for i in range(size)]), scales, has_exact
        is_single = self.mixing.ndim == 2
        rows, columns = np.nonzero(
            self.mixing if is_single else self.mixing.reshape(-1, size, size).any(axis=0)
        )
        entries = tuple(zip(rows.tolist(), columns.tolist(), strict=True))
        return entries, (scales[..., None] * self.mixing)[..., rows, columns], has_exact

    def whiten(self, residuals: Floats) -> Floats:
        mixed = residuals if self.mixing is None else (self.mixing @ residuals[..., None])[..., 0]
        return mixed * self.scales

    def information_diagonal(self) -> Floats:
        weights = self.scales**2
        return (
            weights
            if self.mixing is None
            else np.asarray(np.einsum("...i,...ij->...j", weights, self.mixing**2))
        )
