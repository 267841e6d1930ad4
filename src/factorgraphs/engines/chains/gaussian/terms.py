"""From the rows of a graph's factors to the matrices of a state-space model."""

import math
from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Floats, Ints
from factorgraphs.engines.chains.gaussian.gaps import complete_noise, times
from factorgraphs.engines.chains.gaussian.sources import CANCELLED
from factorgraphs.model.equations import Rows
from factorgraphs.model.linear import compacted


class Term(NamedTuple):
    """A group of factors as  value = matrix x + offset + noise,  each with the state x of one step.

    The parameters have an axis for the factors, of length one if those share them.
    """

    steps: Ints
    matrix: Floats
    offset: Floats
    root: Floats
    readings: Floats | None
    """The values, if the factors hold them."""
    log_scale: float
    """What the factors have over the densities of their values."""


def compact(rows: Rows) -> Rows:
    return Rows(*map(compacted, rows, (2, 1, 1, 0)))


def can_solve(rows: Rows, columns: slice) -> bool:
    """Whether these columns are a lower triangle that the rows determine."""
    own = rows.coefficients[..., columns]
    is_triangle = own.shape[-1] == own.shape[-2] and not np.triu(own, 1).any()
    return bool(is_triangle and own.diagonal(0, -2, -1).all() and (rows.variances < np.inf).all())


def solved(rows: Rows, shape: tuple[int, ...], steps: Ints, columns: slice, others: slice) -> Term:
    """The variable in those `columns` as a function of the other."""
    own = rows.coefficients[..., columns]
    size = own.shape[-1]
    matrix, offset = (
        _substituted(own, -rows.coefficients[..., others]),
        _substituted(own, rows.constants[..., None]),
    )
    root = np.sqrt(rows.variances)[..., None] * _substituted(own, np.eye(size)).mT
    log_scale = _total(rows.log_scale - np.log(abs(own.diagonal(0, -2, -1))).sum(axis=-1), shape)
    return Term(
        steps,
        _flat(matrix, shape, 2),
        _flat(offset[..., 0], shape, 1),
        _flat(root, shape, 2),
        None,
        log_scale,
    )


def measured(rows: Rows, shape: tuple[int, ...], steps: Ints) -> Term:
    """Factors on single states. A row of infinite variance is a missing reading."""
    size, is_void = rows.variances.shape[-1], rows.variances == np.inf
    root = np.sqrt(np.where(is_void, 1, rows.variances))[..., None] * np.eye(size)
    readings = _flat(np.where(is_void, np.nan, rows.constants), shape, 1)
    parameters = _flat(rows.coefficients, shape, 2), np.zeros((1, size)), _flat(root, shape, 2)
    return Term(steps, *parameters, readings, _total(rows.log_scale, shape))


def log_peak(rows: Rows, shape: tuple[int, ...]) -> float:
    """The log of the factors' product, where every row is met."""
    is_noisy = (rows.variances > 0) & (rows.variances < np.inf)
    logs = np.log(np.where(is_noisy, 2 * math.pi * rows.variances, 1)).sum(axis=-1)
    return _total(rows.log_scale - logs / 2, shape)


def _total(values: Floats, shape: tuple[int, ...]) -> float:
    return float(values.sum()) * (math.prod(shape) // values.size)


def _substituted(lower: Floats, right: Floats) -> Floats:
    """The inverse of a triangle times a matrix, with the zeros that it had before the triangle mixed it."""
    found = np.empty(np.broadcast_shapes(lower.shape[:-2], right.shape[:-2]) + right.shape[-2:])
    for i in range(lower.shape[-1]):
        rest = right[..., i, :]
        if lower[..., i, :i].any():
            weights, earlier = lower[..., i, :i, None], found[..., :i, :]
            rest = rest - np.einsum("...ij,...ij->...j", weights, earlier)
            sizes = np.einsum("...ij,...ij->...j", abs(weights), abs(earlier))
            rest = np.where(abs(rest) < CANCELLED / 4 * sizes, 0, rest)
        found[..., i, :] = rest / lower[..., i, i, None]
    return found


def _flat(values: Floats, shape: tuple[int, ...], axes: int) -> Floats:
    own = values.shape[-axes:]
    if values.size > math.prod(own):
        values = np.broadcast_to(values, shape + own)
    return values.reshape(-1, *own)


def by_step(pieces: list[tuple[Ints, Floats]], start: Ints) -> Floats:
    """One parameter of some terms, which lie at different steps. Steps that none has take any value."""
    first = pieces[0][1][:1]
    if all((values == first).all() for _, values in pieces):
        return first[0]  # type: ignore[no-any-return]
    every = first.repeat(start[-1], axis=0)
    for steps, values in pieces:
        every[steps] = values
    if not is_rectangular(start):
        return every
    every = every.reshape(len(start) - 1, -1, *first.shape[1:])
    return every[:1].copy() if (every == every[0]).all() else every


def is_rectangular(start: Ints) -> bool:
    return bool((np.diff(start) == start[1]).all())


def side_by_side(terms: list[Term], start: Ints, n: int) -> tuple[Floats, Floats, Floats, Floats]:
    """The observation, bias, noise root and readings of all these sensors, or of one that is never read."""
    if not terms:
        return np.zeros((1, n)), np.zeros(1), np.ones((1, 1)), np.full((start[-1], 1), np.nan)
    m, first = sum(term.offset.shape[-1] for term in terms), 0
    readings, parts = np.full((start[-1], m), np.nan), []
    for term in terms:
        size = term.offset.shape[-1]
        if term.readings is not None:
            readings[term.steps, first : first + size] = term.readings
        matrix, offset, root = (by_step([(term.steps, values)], start) for values in term[1:4])
        parts.append((matrix, offset[..., None], root if size == m else root @ np.eye(size, m, first)))
        first += size
    matrix, offset, root = map(_stacked, zip(*parts, strict=True))
    return matrix, offset[..., 0], root, readings


def _stacked(matrices: tuple[Floats, ...]) -> Floats:
    lead = np.broadcast_shapes(*(each.shape[:-2] for each in matrices))
    return np.concatenate([np.broadcast_to(each, lead + each.shape[-2:]) for each in matrices], axis=-2)


def unread(term: Term, factors: Ints, values: Floats, states: Floats) -> tuple[Floats, Floats, Floats]:
    """Readings with gaps: their means, their weights on the states' errors, and the noise that is left."""
    matrix, offset, root = (part[factors] if len(part) > 1 else part[0] for part in term[1:4])
    seen, expected = ~np.isnan(values), times(matrix, states) + offset
    gains, noise = complete_noise(root.mT @ root, seen)
    mean = expected + times(gains, np.where(seen, values - expected, 0))
    return np.where(seen, values, mean), matrix - gains @ matrix, noise
