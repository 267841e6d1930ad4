"""A graph's factors gathered by kind, however they were added."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from factorgraphs.arrays import Flags, Floats, Ints, starts
from factorgraphs.engines.nonlinear.lookalikes import as_between
from factorgraphs.engines.nonlinear.programs import Kind, linearisation
from factorgraphs.engines.nonlinear.tape import Inputs
from factorgraphs.errors import ModelError
from factorgraphs.model.densities import Density
from factorgraphs.model.equations import GaussianFactor
from factorgraphs.model.factors import Factor
from factorgraphs.model.formulas import Formula
from factorgraphs.model.noise import Noise
from factorgraphs.model.reals import Reals
from factorgraphs.model.residuals import Datum, Form, Residual, for_each, trace
from factorgraphs.model.snapshot import Snapshot


class Source(NamedTuple):
    factor: Residual
    ids: Ints


class Batch:
    """`inputs` and `ids` have a row for each factor."""

    def __init__(self, kind: Kind, sources: Sequence[Source], column_start: Ints) -> None:
        self.kind, self.sources = kind, sources
        self.ids: Ints = np.concatenate([source.ids for source in sources])
        self.height = len(kind.formula.outputs)
        self.block_start = 1 + self.height * (
            1 + starts(np.array([d.freedom for d in kind.domains], np.int64))
        )
        """Where each variable's columns lie among a factor's values, and then their count."""
        parts = [parameters_of(kind, factor) for factor, _ in sources]
        shared = [len(sources) == 1 and math.prod(part.shape[:-1]) == 1 for part in parts[0]]
        for i in range(len(sources[0].factor.data), len(shared)):  # Constraints change these, row by row.
            shared[i] &= not kind.has_constraints and not (kind.loss and i == len(shared) - 1)
        own = [
            side_by_side([part for part, flag in zip(each, shared, strict=True) if not flag], factor.shape)
            for each, (factor, _) in zip(parts, sources, strict=True)
        ]
        common = np.concatenate(
            [[], *(part.ravel() for part, flag in zip(parts[0], shared, strict=True) if flag)]
        )
        self.inputs = Inputs(column_start[self.ids], own[0] if len(own) == 1 else np.concatenate(own), common)
        self.tape = linearisation(
            kind, tuple(np.repeat(shared, [part.shape[-1] for part in parts[0]]).tolist())
        )

    @cached_property
    def is_exact(self) -> Flags:
        """For each row of each factor."""
        return np.concatenate([for_each(factor, factor.noise.is_exact) for factor, _ in self.sources])

    def title(self, number: int) -> str:
        start = starts(np.array([len(source.ids) for source in self.sources]))
        which = bisect_right(start.tolist(), number) - 1
        return self.sources[which].factor.element_title(number - start[which])


def side_by_side(parts: list[Floats], shape: tuple[int, ...]) -> Floats:
    if not shape:
        return np.concatenate(parts)[None] if parts else np.empty((1, 0))
    out, at = np.empty((*shape, sum(part.shape[-1] for part in parts))), 0
    for part in parts:
        out[..., at : (at := at + part.shape[-1])] = part
    return out.reshape(math.prod(shape), at)


def parameters_of(kind: Kind, factor: Residual) -> list[Floats]:
    parts = [*[datum.flat for datum in factor.data], factor.noise.whitening[1]]
    if kind.has_constraints:
        parts.append(np.zeros(len(kind.formula.outputs)))
    return [*parts, np.array([float(factor.loss.scale) ** 2])] if factor.loss else parts


def kind_of(factor: Residual) -> Kind:
    entries, _, has_constraints = factor.noise.whitening
    return Kind(
        factor.formula,
        tuple([variable.declaration.reals for variable in factor.scope]),
        sum([math.prod(datum.form.axes) for datum in factor.data]),
        entries,
        has_constraints,
        type(factor.loss) if factor.loss else None,
    )


@lru_cache(256)
def _linear_formula(domains: tuple[Reals, ...], height: int) -> tuple[Formula, tuple[int, ...]]:
    def rows(*arguments: Any) -> Any:
        *values, coefficients, constants = arguments
        return (
            coefficients @ np.concatenate([np.array(value, object, ndmin=1) for value in values]) - constants
        )

    return trace(
        rows, (*map(Form.of, domains), Form((height, sum(d.size for d in domains))), Form((height,)))
    )


def as_residual(factor: Factor) -> tuple[Residual, float]:
    """With the log of any further scale."""
    if isinstance(factor, Residual):
        return factor, 0.0
    if isinstance(factor, Density):
        raise ModelError(f"{factor.title} is a log density, so it has no residual to minimise. Use infer.")
    if not isinstance(factor, GaussianFactor) or factor.given or not factor.reals:
        raise ModelError(f"Nonlinear methods take only real variables, which rules out {factor.title}.")
    coefficients, constants, variances, log_scale = factor.rows()
    data = [Datum(coefficients, Form(coefficients.shape[-2:])), Datum(constants, Form(constants.shape[-1:]))]
    traced = _linear_formula(
        tuple(variable.declaration.reals for variable in factor.scope), constants.shape[-1]
    )
    linear = Residual(type(factor).__name__, factor.scope, data, traced, sigma=1)
    linear.noise = Noise(None, variances)
    return linear, float(np.broadcast_to(log_scale, factor.shape).sum())


class Model:
    """A state is a vector with a column for each number of each variable."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.catalog = catalog = snapshot.catalog
        if discrete := next((variable for variable in catalog.variables() if not variable.is_real), None):
            raise ModelError(
                f"Nonlinear methods take only real variables, and {discrete.name!r} is discrete."
            )
        self.sizes, self.freedoms = catalog.dimensions(), catalog.freedoms()
        self.column_start = starts(self.sizes)
        self.guess = np.full(catalog.column_count, np.nan)
        members: dict[Reals, list[Ints]] = {}
        for variable in catalog.variables():
            members.setdefault(variable.declaration.reals, []).append(ids := catalog.ids(variable).ravel())
            if len(ids) and (guess := catalog.guesses.get(variable.declaration.name)) is not None:
                self.guess[self.column_start[ids[0]] :][: guess.size] = guess.ravel()
        self.domains = {reals: np.concatenate(parts) for reals, parts in members.items()}
        self.sources: list[Source] = []
        self._log_scale, by_kind = 0.0, dict[Any, list[Source]]()
        for factor, ids in snapshot.groups:
            residual, log_scale = as_residual(factor)
            if len(ids):
                self.sources.append(Source(residual, ids))
                by_kind.setdefault(kind_of(residual), []).append(self.sources[-1])
                self._log_scale += log_scale
        self.batches = [Batch(kind, sources, self.column_start) for kind, sources in by_kind.items()]

    @cached_property
    def recognised(self) -> list[Source]:
        """For finding a start: the sources, with built-in factors in place of those that act like them."""
        verdicts: dict[Formula, bool] = {}
        return [Source(as_between(factor, verdicts), ids) for factor, ids in self.sources]

    @cached_property
    def log_scale(self) -> float:
        """The log of the product of the factors where all residuals are zero. Exact rows count as one."""
        total = self._log_scale
        for factor, ids in self.sources:
            variances = factor.noise.variances
            logs = np.log(2 * math.pi * variances[(variances > 0) & (variances < math.inf)])
            total -= logs.sum() / 2 * len(ids) / math.prod(variances.shape[:-1])
        return float(total)

    def columns(self, ids: Ints, reals: Reals) -> Ints:
        """Shaped like the values of those variables."""
        return (
            self.column_start[ids][:, None] + np.arange(reals.size) if reals.dim else self.column_start[ids]
        )

    def points(self, state: Floats, ids: Ints, reals: Reals) -> Any:
        values = state[..., self.columns(ids, reals)]
        return reals.manifold(values) if reals.manifold else values

    def normalised(self, state: Floats) -> Floats:
        state = state.copy()
        for reals, ids in self.domains.items():
            if reals.manifold:
                state[..., self.columns(ids, reals)] = self.points(state, ids, reals).normalised().values
        return state
