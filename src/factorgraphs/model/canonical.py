"""Canonical forms:  exp(g + h'x - x'Kx / 2)  for each configuration of some discrete variables.

They are for input, display and teaching. Exact inference never computes in them, because they hold no zero
variance and lose digits where variances differ widely.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from factorgraphs.arrays import Floats, Ints, spans, starts
from factorgraphs.errors import ModelError, listing
from factorgraphs.model.equations import Equations, GaussianFactor, Rows
from factorgraphs.model.factors import LOG_RULE, Entries, Factor, Table, are_sound_logs
from factorgraphs.model.numeric import numbers
from factorgraphs.model.reals import read_values
from factorgraphs.model.semidefinite import factorise_information, symmetric
from factorgraphs.model.states import is_missing
from factorgraphs.model.variables import Key, Keys, Variable, as_keys, as_variables
from factorgraphs.runtime import limits

_LOG_TWO_PI = math.log(2 * math.pi)
_OUT_OF_RANGE = 1e-9
_CANCELLED = 1e-14


class MomentForm(NamedTuple):
    """exp(log_weight) times a normal density, for each configuration."""

    log_weight: Floats
    mean: Floats
    cov: Floats


class Canonical(GaussianFactor):
    """A function of single variables. Its scope puts the discrete ones first, and otherwise keeps its order.

    `g` is shaped by the states. `h` and `K` add one and two axes for the real components, end to end. Any of
    them may leave out the states' axes. As a factor, it needs K positive semidefinite and h in K's range.
    """

    def __init__(
        self,
        scope: Variable | Iterable[Variable],
        g: ArrayLike = 0,
        h: ArrayLike | None = None,
        K: ArrayLike | None = None,
    ) -> None:
        super().__init__(sorted(as_variables(scope), key=lambda variable: variable.is_real))
        if self.shape or len(set(self.scope)) < len(self.scope):
            raise ModelError(f"{self.title} takes single variables, each of them once.")
        self._start = starts(np.array([variable.declaration.reals.size for variable in self.reals], np.int64))
        size = int(self._start[-1])
        limits.require(8 * math.prod(map(float, self.table_shape)) * (1 + size) ** 2, self.title)
        self.g, self.h = (
            self._shaped(g, "g", ()),
            self._shaped(np.zeros(size) if h is None else h, "h", (size,)),
        )
        matrices = self._shaped(np.zeros((size, size)) if K is None else K, "K", (size, size))
        self.K = np.broadcast_to(symmetric(matrices, f"The K of {self.title}"), matrices.shape)
        if not (are_sound_logs(self.g).all() and np.isfinite(self.h).all()):
            raise ModelError(f"{self.title} needs a finite h, and a g that is a log. {LOG_RULE}.")

    def _shaped(self, values: ArrayLike, name: str, axes: tuple[int, ...]) -> Floats:
        array, shape = numbers(values, self), self.table_shape + axes
        if math.prod(axes) == 1 and array.shape in ((), self.table_shape):  # One component needs no axes.
            array = array.reshape(array.shape + axes)
        if array.shape not in (axes, shape):
            raise ModelError(f"{self.title} needs its {name} in shape {shape}, not {array.shape}.")
        return np.broadcast_to(array, shape)

    @classmethod
    def from_factor(cls, factor: Factor) -> "Canonical":
        """A single `Normal`, `Categorical`, `Table` or the like."""
        if not isinstance(factor, Factor) or factor.shape:
            raise ModelError(f"A canonical form is made from a single factor, not {factor!r}.")
        if isinstance(factor, Canonical):
            return factor
        if not isinstance(factor, GaussianFactor):
            return cls(factor.scope, factor.log_values)
        coefficients, constants, variances, log_scale = factor.rows()
        if not variances.all():
            raise ModelError(f"{factor.title} has a variance of zero, which no canonical form can hold.")
        weighted = coefficients.swapaxes(-1, -2) / variances[..., None, :]
        costs = np.where(variances < math.inf, constants**2 / variances + _LOG_TWO_PI + np.log(variances), 0)
        return cls(
            factor.scope,
            log_scale - costs.sum(axis=-1) / 2,
            np.matvec(weighted, constants),
            weighted @ coefficients,
        )

    @classmethod
    def from_moments(
        cls, scope: Variable | Iterable[Variable], mean: ArrayLike, cov: ArrayLike, log_weight: ArrayLike = 0
    ) -> "Canonical":
        """exp(log_weight) times a normal density. The arrays are shaped like h, K and g."""
        blank = cls(scope)
        axes = blank.h.shape[-1:]
        mean, cov = blank._shaped(mean, "mean", axes), blank._shaped(cov, "cov", axes * 2)
        log_weight = blank._shaped(log_weight, "log_weight", ())
        K, log_det = _inverse(cov, log_weight, f"The cov of {blank.title}")
        h = np.matvec(K, mean)
        return cls(blank.scope, log_weight - (axes[0] * _LOG_TWO_PI + log_det + np.vecdot(h, mean)) / 2, h, K)

    def to_moments(self) -> MomentForm:
        """Raises `ModelError` where K has no inverse. A configuration of weight zero gets zeros."""
        cov, log_det = _inverse(self.K, self.g, f"The K of {self.title}")
        mean = np.matvec(cov, self.h)
        return MomentForm(
            self.g + (self.h.shape[-1] * _LOG_TWO_PI - log_det + np.vecdot(self.h, mean)) / 2, mean, cov
        )

    def extend(self, *variables: Variable | Iterable[Variable]) -> "Canonical":
        """The same function of more variables."""
        more = (variable for some in variables for variable in as_variables(some))
        return self._over(Canonical(dict.fromkeys([*self.scope, *more])))

    def _over(self, wider: "Canonical") -> "Canonical":
        """The same function, with the scope of `wider`."""
        places = [wider.given.index(variable) for variable in self.given]

        def aligned(array: Floats) -> Floats:
            spare = range(len(places), len(wider.given))
            return np.moveaxis(np.expand_dims(array, tuple(spare)), range(len(places)), places)

        columns, h, K = wider._columns(self.reals), np.zeros(wider.h.shape), np.zeros(wider.K.shape)
        h[..., columns], K[..., columns[:, None], columns] = aligned(self.h), aligned(self.K)
        return Canonical(wider.scope, wider.g + aligned(self.g), h, K)

    def _columns(self, variables: Iterable[Variable]) -> Ints:
        places = np.array([self.reals.index(variable) for variable in variables], np.int64)
        return spans(self._start[places], np.diff(self._start)[places])

    def _with(self, other: Factor) -> tuple["Canonical", "Canonical"]:
        wide = self.extend((form := Canonical.from_factor(other)).scope)
        return wide, form._over(Canonical(wide.scope))

    def __mul__(self, other: Factor) -> "Canonical":
        left, right = self._with(other)
        return Canonical(left.scope, left.g + right.g, left.h + right.h, left.K + right.K)

    def __truediv__(self, other: Factor) -> "Canonical":
        """Zero divided by zero is zero."""
        left, right = self._with(other)
        if ((right.g == -math.inf) & (left.g > -math.inf)).any():
            raise ModelError(f"{other.title} is zero where {self.title} is not, so it cannot divide it.")
        g = left.g - np.where(right.g == -math.inf, 0, right.g)
        return Canonical(left.scope, g, left.h - right.h, left.K - right.K)

    def _find(self, key: Key) -> Variable:
        for variable in self.scope:
            if key in (variable, variable.name):
                return variable
        raise ModelError(f"{self.title} does not hold {getattr(key, 'name', key)!r}.")

    def observe(self, evidence: Mapping[Any, Any]) -> "Canonical":
        """The function of the rest, with these variables at a state or a value. A vector counts whole."""
        seen = {self._find(key): value for key, value in evidence.items() if not is_missing(value)}
        index = tuple(
            v.declaration.states.position(seen[v], v.name) if v in seen else slice(None) for v in self.given
        )
        g, h, K = self.g[index], self.h[index], self.K[index]
        x = np.zeros(h.shape[-1])
        for variable in (variable for variable in self.reals if variable in seen):
            value, axes = read_values(seen[variable], variable.name), variable.declaration.reals.axes
            if value.shape != axes or np.isnan(value).any():
                raise ModelError(f"A canonical form needs the whole of {variable.name!r}, in shape {axes}.")
            x[self._columns([variable])] = value
        kept, pull = self._columns(variable for variable in self.reals if variable not in seen), K @ x
        scope = [variable for variable in self.scope if variable not in seen]
        return Canonical(scope, g + (h - pull / 2) @ x, (h - pull)[..., kept], K[..., kept[:, None], kept])

    def integrate(self, *variables: Keys) -> "Canonical":
        """The strong marginal: these real variables integrated out, exactly."""
        gone = list(dict.fromkeys(self._find(key) for keys in variables for key in as_keys(keys)))
        if not all(variable.is_real for variable in gone):
            raise ModelError("integrate takes real variables. collapse sums out discrete ones.")
        a, b = self._columns(gone), self._columns(variable for variable in self.reals if variable not in gone)
        what = f"The K of {self.title}, in {listing(repr(variable.name) for variable in gone)},"
        cov, log_det = _inverse(self.K[..., a[:, None], a], self.g, what)
        cross, kept, own = self.K[..., b[:, None], a], self.K[..., b[:, None], b], self.h[..., a]
        gain, scales = cross @ cov, np.sqrt(abs(np.diagonal(kept, axis1=-2, axis2=-1)))
        K = kept - gain @ cross.swapaxes(-1, -2)
        return Canonical(
            [variable for variable in self.scope if variable not in gone],
            self.g + (len(a) * _LOG_TWO_PI - log_det + np.vecdot(own, np.matvec(cov, own))) / 2,
            _without_rounding(
                self.h[..., b] - np.matvec(gain, own), np.matvec(abs(cross) @ abs(cov), abs(own))
            ),
            _without_rounding((K + K.swapaxes(-1, -2)) / 2, scales[..., None] * scales[..., None, :]),
        )

    def collapse(self, *variables: Keys) -> "Canonical":
        """The weak marginal: these discrete variables summed out, and each mixture replaced by the one normal
        that has its weight, mean and covariance. That is exact where h and K do not depend on them.
        """
        gone = {self._find(key) for keys in variables for key in as_keys(keys)}
        if any(variable.is_real for variable in gone):
            raise ModelError("collapse takes discrete variables. integrate takes real ones.")
        scope = [variable for variable in self.scope if variable not in gone]
        axes = tuple(i for i, variable in enumerate(self.given) if variable in gone)
        if not (np.ptp(self.h, axes).any() or np.ptp(self.K, axes).any()):
            return Canonical(scope, np.logaddexp.reduce(self.g, axes), self.h.max(axes), self.K.max(axes))
        log_weight, means, covs = self.to_moments()
        total = np.logaddexp.reduce(log_weight, axes, keepdims=True)
        shares = np.exp(log_weight - np.where(total == -math.inf, 0, total))[..., None]
        mean = (shares * means).sum(axes, keepdims=True)
        gaps = (means - mean)[..., None]
        cov = (shares[..., None] * (covs + gaps * gaps.swapaxes(-1, -2))).sum(axes)
        return Canonical.from_moments(scope, mean.squeeze(axes), cov, total.squeeze(axes))

    def marginal(self, *variables: Keys) -> "Canonical":
        """Keep these variables: integrate the other real ones, and then collapse the other discrete ones."""
        kept = {self._find(key) for keys in variables for key in as_keys(keys)}
        strong = self.integrate(variable for variable in self.reals if variable not in kept)
        return strong.collapse(variable for variable in self.given if variable not in kept)

    def entries(self) -> Entries:
        return super().entries() if self.reals else Entries(self.g, True)

    def repeated(self, scope: Sequence[Variable], count: int) -> Factor:
        return Equations(scope, self.rows()) if self.reals else Table(scope, log=self.g)

    def rows(self) -> Rows:
        return self._rows

    @cached_property
    def _rows(self) -> Rows:
        """With K = L D L' and h = L D b, the rows are  L'x = b  with variances 1 / D."""
        possible = (self.g > -math.inf)[..., None]
        lower, inverse, pivots = factorise_information(self.K * possible[..., None], f"The K of {self.title}")
        pulls = np.matvec(inverse, self.h) * possible
        if ((pivots == 0) & (abs(pulls) > _OUT_OF_RANGE * np.matvec(abs(inverse), abs(self.h)))).any():
            raise ModelError(f"The h of {self.title} is outside the range of K, so it grows without bound.")
        variances = np.divide(1, pivots, out=np.full(pivots.shape, math.inf), where=pivots > 0)
        constants = pulls * np.where(pivots > 0, variances, 0)
        gains = np.where(pivots > 0, pulls * constants + _LOG_TWO_PI + np.log(variances), 0)
        return Rows(lower.swapaxes(-1, -2), constants, variances, np.asarray(self.g + gains.sum(axis=-1) / 2))

    def _describe(self, index: tuple[int, ...]) -> list[str]:
        def shown(array: Floats) -> str:
            return f"[{', '.join(map(shown, array))}]" if array.ndim else f"{array + 0:.6g}"

        parts = {"g": self.g, "h": self.h, "K": self.K} if self.reals else {"g": self.g}
        return [", ".join(f"{name} {shown(array[index])}" for name, array in parts.items())]


def _inverse(matrices: Floats, log_weight: Floats, what: str) -> tuple[Floats, Floats]:
    """With the log determinant. Both are zero where the weight is."""
    possible = (log_weight > -math.inf)[..., None, None]
    _, inverse, pivots = factorise_information(np.where(possible, matrices, np.eye(matrices.shape[-1])), what)
    if not pivots.all():
        raise ModelError(f"{what} is singular, so it has no inverse.")
    return (inverse.swapaxes(-1, -2) / pivots[..., None, :]) @ inverse * possible, np.log(pivots).sum(axis=-1)


def _without_rounding(differences: Floats, terms: Floats) -> Floats:
    """Zero for what cancelled. A conditional integrates to a constant, which must look neither invertible nor
    unbounded.
    """
    return np.where(abs(differences) <= _CANCELLED * terms, 0, differences)
