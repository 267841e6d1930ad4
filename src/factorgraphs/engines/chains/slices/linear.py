"""A step that is a state-space model in its carried variables, on the chain kernels.

Each variable must have a conditional, or else be a control, which has none. The carried ones follow from
their previous selves and the controls, and the others are readings of them.
"""

import math

import numpy as np

from factorgraphs.arrays import Floats, Ints, spans, starts
from factorgraphs.engines.chains.discrete.normals import inverse
from factorgraphs.engines.chains.gaussian import terms
from factorgraphs.engines.chains.gaussian.gaps import times
from factorgraphs.engines.chains.gaussian.passes import belief_of, sweep, system_of
from factorgraphs.engines.chains.gaussian.terms import Term
from factorgraphs.engines.chains.slices.layout import Interface
from factorgraphs.engines.gaussian.exchange import CONSTANT, EXTRA_CELLS, VARIANCE
from factorgraphs.model.equations import GaussianFactor, Rows
from factorgraphs.model.evidence import Evidence
from factorgraphs.model.snapshot import Snapshot

_MOST_COLUMNS = 500
_CELLS_AT_ONCE = 1 << 18
_CLEAR = 1e-3
"""Covariances lose no digits that matter while each pivot keeps this share of its component's deviation."""


class LinearStep:
    """`columns` are those of the state, the readings and the controls. Both terms end with the controls."""

    def __init__(self, face: Interface, slots: Ints, columns: list[Ints], move: Term, read: Term) -> None:
        self._face, self._slots, self._columns, self._move, self._read = face, slots, columns, move, read
        self.stretch = max(_CELLS_AT_ONCE // (len(columns[0]) + len(columns[1])) ** 2, 1024)

    @classmethod
    def of(cls, face: Interface, step: Snapshot, slots: Ints) -> "LinearStep | None":
        width, children = face.catalog.column_count, step.wiring.child
        if not face.is_real.all() or len(face.widths) != 1 or width > _MOST_COLUMNS:
            return None
        if children.min(initial=0) < 0 or len(set(children.tolist())) < len(children):
            return None
        start, cells = starts(step.catalog.dimensions()), np.zeros((width, 2 * width + 2))
        for factor, ids in step.groups:
            assert isinstance(factor, GaussianFactor)
            block = np.concatenate([factor.rows()[0], np.stack(factor.rows()[1:3], axis=-1)], axis=-1)
            for number, scope in zip(factor.table_numbers().ravel().tolist(), ids, strict=True):
                own = np.append(spans(start[scope], np.diff(start)[scope]), [-2, -1])
                cells[start[scope[-1]] : start[scope[-1] + 1], own] = block.reshape(-1, *block.shape[-2:])[
                    number
                ]
        is_state, is_child = face.is_carried.repeat(face.dimensions), cells.diagonal() != 0
        columns = state, read, given = list(map(np.flatnonzero, (is_state, is_child & ~is_state, ~is_child)))
        if not (len(state) and len(read) and is_child[state].all()):
            return None
        found = []
        for own, parents in (state, state + width), (read, state):
            coefficients = cells[own][:, np.r_[own, parents, given]]
            rows = Rows(coefficients, cells[own, -2], cells[own, -1], np.zeros(()))
            has_others = np.count_nonzero(cells[own, :-2]) > np.count_nonzero(coefficients)
            if has_others or not terms.can_solve(rows, slice(len(own))):
                return None
            found.append(terms.solved(rows, (), own[:0], slice(len(own)), slice(len(own), None)))
        return cls(face, slots, columns, *found)

    def advance(self, evidence: Evidence, belief: Floats, out: Floats) -> bool:
        """As the kernel does. False, with the belief untouched, for what is left to that: a state that is
        observed, loose or nearly singular, and a missing control.
        """
        state, read, given = self._columns
        n, rows, (columns, measured) = len(state), evidence.rows, evidence.measured
        values = np.full((rows, self._face.catalog.column_count), np.nan)
        values[:, columns] = measured.T
        held, readings, controls = belief[:-1].reshape(n, n + EXTRA_CELLS), values[:, read], values[:, given]
        if len(set(columns.tolist())) < len(columns) or not np.isnan(values[:, state]).all():
            return False
        if np.isnan(controls).any() or not held.diagonal().all() or held[:, VARIANCE].min() < 0:
            return False
        root = inverse(held[None, :, :n].mT)[0]
        mean = held[:, CONSTANT] @ root
        (moves, drift, shake), (reads, bias, noise) = (
            (matrix[:, :n], offset + controls @ matrix[:, n:].T if len(given) else offset, spread)
            for (matrix,), (offset,), (spread,) in (self._move[1:4], self._read[1:4])
        )
        system = system_of(moves, drift, shake, reads, bias, noise)
        found = sweep(system, readings, belief_of(mean, root), "filtered", continues=True)
        last = np.flip(np.asarray(np.linalg.qr(found.last.sources[0, :, :0:-1], "r")))
        if found.masses[0] or not _is_clear(last.T):
            return False

        # The kernel gives only the total likelihood. A step's takes a factor, which a steady stretch shares.
        seen, covs = ~np.isnan(readings), found.cov.reshape(rows, -1)
        is_new = np.ones(rows, bool)
        is_new[2:] = (covs[1:-1] != covs[:-2]).any(axis=1) | (seen[2:] != seen[1:-1]).any(axis=1)
        news, which = np.flatnonzero(is_new), is_new.cumsum() - 1
        before, through = found.cov[news - 1], reads @ moves
        before[0] = root.T @ root
        spread = through @ before @ through.T + (reads @ shake.T @ shake @ reads.T + noise.T @ noise)
        try:
            lower = np.linalg.cholesky(
                np.where(seen[news, None] & seen[news, :, None], spread, np.eye(len(read)))
            )
        except np.linalg.LinAlgError:
            return False
        expected = (np.vstack([mean, found.mean[:-1]]) @ moves.T + drift) @ reads.T + bias
        surprises = times(inverse(lower)[which], np.where(seen, readings - expected, 0))
        volumes = (np.log(math.sqrt(2 * math.pi) * lower.diagonal(0, 1, 2)) * seen[news]).sum(axis=1)
        logs = volumes[which] + np.einsum("ij,ij->i", surprises, surprises) / 2
        if not abs(logs.sum() + found.log_likelihood[0]) <= 1e-11 * abs(logs).sum():
            return False

        values[:, state], gaps = found.mean, np.flatnonzero(~seen.all(axis=1))
        unread = np.zeros((0, len(read), len(read)))
        if len(gaps):
            term = self._read._replace(matrix=reads[None], offset=np.atleast_2d(bias))
            values[gaps[:, None], read], weights, rest = terms.unread(
                term, gaps, readings[gaps], found.mean[gaps]
            )
            unread = rest + weights @ found.cov[gaps] @ weights.mT
            sizes = times(abs(weights), np.sqrt(found.cov[gaps].diagonal(0, 1, 2)))
            if (unread.diagonal(0, 1, 2) < (_CLEAR * sizes) ** 2).any():
                return False
        self._write(values, [(state, slice(None), found.cov), (read, gaps, (unread + unread.mT) / 2)], out)
        out[:, -1] = belief[-1] - logs.cumsum()
        triangle = inverse(last[None])[0].T
        held[:] = np.c_[triangle, triangle @ found.mean[-1], np.zeros(n), np.ones(n)]
        belief[-1] = out[-1, -1]
        return True

    def _write(self, means: Floats, covs: list[tuple[Ints, slice | Ints, Floats]], out: Floats) -> None:
        """Each of `covs` is for some columns, at some rows."""
        start, out[:] = starts(self._face.dimensions), 0
        for variable in np.flatnonzero(self._slots >= 0).tolist():
            first, size, numbers = (
                start[variable],
                self._face.dimensions[variable],
                out[:, self._slots[variable] :],
            )
            numbers[:, 0], numbers[:, 1 : 1 + size] = 1, means[:, first : first + size]
            for columns, rows, cov in (each for each in covs if first in each[0]):
                own = slice(at := int(columns.searchsorted(first)), at + size)
                numbers[rows, 1 + size : 1 + size + size**2] = cov[:, own, own].reshape(-1, size**2)


def _is_clear(upper: Floats) -> bool:
    return bool((abs(upper.diagonal()) > _CLEAR * np.linalg.norm(upper, axis=1) + 1e-50).all())
