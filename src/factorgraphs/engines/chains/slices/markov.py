"""A step that is a hidden Markov model in the joint state of its carried variables, on the chain kernels.

Every other variable must be a leaf: it has one factor, which otherwise holds only carried variables.
"""

import math

import numpy as np

from factorgraphs.arrays import Floats, Ints, starts
from factorgraphs.engines.chains.discrete import queries
from factorgraphs.engines.chains.discrete.layout import Chains, Emissions, Transitions
from factorgraphs.engines.chains.discrete.leaves import Readings, Symbols, Term, merge
from factorgraphs.engines.chains.discrete.normals import Normals
from factorgraphs.engines.chains.slices.layout import Interface
from factorgraphs.engines.discrete.execution import Resources
from factorgraphs.model.assignments import Assigned
from factorgraphs.model.equations import Equations, GaussianFactor, Rows
from factorgraphs.model.evidence import NO_SOFT, Evidence
from factorgraphs.model.factors import Factor, Table
from factorgraphs.model.graph import FactorGraph
from factorgraphs.model.snapshot import Snapshot

_MOST_STATES, _MOST_ENTRIES = 1024, 1 << 20
_CELLS_AT_ONCE = 1 << 16
_FAINT = 1e-60
"""Above this, a step's likelihood can be taken from plain numbers."""


class MarkovStep:
    def __init__(self, face: Interface, slots: Ints) -> None:
        self._face, self._slots, self._size = face, slots, int(face.entries[0])
        self.stretch = max(_CELLS_AT_ONCE // self._size, 256)
        """How many rows to take at once."""
        carried = face.tables.items
        digits = np.indices(face.sizes[carried].tolist()).reshape(-1, self._size)
        self._digits = dict(zip(carried.tolist(), digits, strict=True))
        """Each carried variable's state in each joint state."""
        self._leaves: dict[int, Table | Normals] = {}

    @classmethod
    def of(cls, face: Interface, step: Snapshot, slots: Ints, work: float) -> "MarkovStep | None":
        """None unless the step has this form, and is quicker so than by its buckets' `work`."""
        if len(face.entries) != 1 or face.widths.any() or len(face.tables.items) > 20:
            return None
        if face.entries[0] > _MOST_STATES or (len(face.tables.items) > 1 and face.entries[0] ** 2 > 2 * work):
            return None
        found = cls(face, slots)
        return found if found._read(step) else None

    def _read(self, step: Snapshot) -> bool:
        count, logs = self._face.count, np.zeros((self._size, self._size))
        for factor, ids in step.groups:
            for number, scope in zip(factor.table_numbers().ravel().tolist(), ids.tolist(), strict=True):
                others = [variable for variable in scope if variable % count not in self._digits]
                if len(others) > 1 or math.prod(map(float, factor.table_shape)) > _MOST_ENTRIES:
                    return False
                if not others:
                    logs += self._spread(factor, factor.log_values, number, scope)
                elif max(scope) >= count or others[0] in self._leaves:
                    return False
                elif leaf := self._leaf(factor, number, scope, others[0]):
                    self._leaves[others[0]] = leaf
                else:
                    return False
        self._transitions = Transitions.of(logs[None])
        return len(self._leaves) + len(self._digits) == count

    def _spread(self, factor: Factor, stored: Floats, number: int, scope: list[int]) -> Floats:
        """One factor's numbers by previous joint state, or else a leaf's state, and then by joint state."""
        count, digits, index = self._face.count, self._digits, []
        for variable in scope:
            states = digits.get(variable % count, np.arange(self._face.sizes[variable]))
            index.append(states[None] if variable in digits else states[:, None])
        own = stored.reshape(-1, *stored.shape[len(factor.batch_shape()) :])[number]
        spread = own[tuple(index)] if index else own[None, None]
        return np.broadcast_to(spread, (len(spread), self._size, *spread.shape[2:]))

    def _leaf(self, factor: Factor, number: int, scope: list[int], leaf: int) -> Table | Normals | None:
        graph = FactorGraph()
        joint, states = graph.discrete("joint", self._size), int(self._face.sizes[leaf])
        if isinstance(factor, GaussianFactor) and factor.reals:
            rows = Rows(*(self._spread(factor, part, number, scope[:-1])[0] for part in factor.rows()))
            return Readings.normals_of(Equations([joint, graph.real("leaf")], rows, factor.is_conditional))
        if states * self._size > _MOST_ENTRIES:
            return None
        logs = self._spread(factor, factor.log_values, number, scope)
        return Table([graph.discrete("leaf", states), joint], log=logs)

    def advance(self, evidence: Evidence, belief: Floats, out: Floats) -> bool:
        """As the kernel does. False, with the belief untouched, for evidence that is left to that."""
        face, size, rows, soft = self._face, self._size, evidence.rows, evidence.soft or NO_SOFT
        codes = dict(zip(evidence.variables.tolist(), evidence.codes, strict=True))
        values = dict(zip(evidence.measured.columns.tolist(), evidence.measured.values, strict=True))
        is_repeated = len(codes) + len(values) < len(evidence.variables) + len(evidence.measured.columns)
        if is_repeated or belief[size : 2 * size].any() or self._leaves.keys() & set(soft.variables.tolist()):
            return False
        steps, unseen, columns = np.arange(rows), np.full(rows, -1, np.int32), starts(face.dimensions)
        children: dict[int, tuple[Symbols | Readings, Assigned]] = {}
        for variable, leaf in self._leaves.items():
            own = [values.get(column, unseen * np.nan) for column in range(*columns[variable : variable + 2])]
            seen = Assigned(codes.get(variable, unseen)[:, None], np.array(own).T.reshape(-1, 1))
            if isinstance(leaf, Normals):
                children[variable] = Readings(slice(rows), steps, rows, leaf, 0), seen
            else:
                children[variable] = Symbols(slice(rows), steps, rows, leaf, 0, 0 * steps), seen
        terms = [child.term(seen, None, 1) for child, seen in children.values()]
        for variable in codes.keys() & self._digits.keys():
            states = np.arange(-1, int(face.sizes[variable]))[:, None]
            allowed = np.where((states < 0) | (states == self._digits[variable]), 0, -np.inf)
            terms.append(Term(None, allowed, codes[variable] + np.int32(1)))
        for variable, first in zip(soft.variables.tolist(), soft.start, strict=False):
            terms.append(Term(None, soft.logs[first + self._digits[variable]].T))
        logs, which = merge(terms, rows, size)
        emissions, transitions = Emissions.of(logs), self._transitions
        chains = Chains(np.array([0, rows]), belief[None, :size], transitions, 0 * unseen, emissions, which)
        probs, log_z, ends, _ = queries.filtered(chains, Resources(None, 1))

        ahead = np.vstack([np.exp(belief[:size]), probs[:-1]]) @ transitions.plain[: size * size].reshape(
            size, size
        )
        likelihoods = np.einsum("ij,ij->i", ahead, emissions.plain.take(which, axis=0))
        if not (log_z[0] > -np.inf and likelihoods.min() > _FAINT):
            return False
        out[:, -1] = (
            belief[-1] + (np.log(likelihoods) + emissions.peaks[which] + transitions.peaks[0]).cumsum()
        )
        belief[:size], belief[-1] = ends[0], out[-1, -1]
        for variable in np.flatnonzero(self._slots >= 0).tolist():
            dim, states, first = face.dimensions[variable], face.sizes[variable], self._slots[variable]
            numbers = out[:, first : first + states + dim + dim * dim]
            if variable in children:
                children[variable][0].marginals(children[variable][1], probs, numbers)
            else:
                numbers[:] = (
                    probs if states == size else probs @ (self._digits[variable][:, None] == range(states))
                )
        return True
