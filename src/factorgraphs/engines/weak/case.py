"""The factors that one case leaves, over its hidden variables."""

import numpy as np

from factorgraphs.arrays import Flags, Floats, Ints, Ragged, Records, chain, singletons, spans, starts
from factorgraphs.engines.gaussian.bank import FACTOR
from factorgraphs.engines.hybrid.parts import Parts
from factorgraphs.model.evidence import NO_SOFT, Evidence
from factorgraphs.model.snapshot import Snapshot
from factorgraphs.model.wiring import barren_factors


class Case:
    """A table, or a likelihood, is a Gaussian factor without rows. Barren factors are left out."""

    def __init__(self, snapshot: Snapshot, parts: Parts, evidence: Evidence, needed: Flags) -> None:
        self.bank, self.is_real, self.dimensions = bank, is_real, _ = (
            parts.bank,
            parts.is_real,
            parts.dimensions,
        )
        self.codes: Ints = np.where(bank.sizes == 1, 0, -1)
        self.codes[evidence.variables] = evidence.codes[:, 0]
        self.values: Floats = np.full(len(parts.column_owners), np.nan)
        columns, readings = evidence.measured
        self.values[columns] = readings[:, 0]
        self.is_contradictory = bool(
            (self.codes[evidence.variables] != evidence.codes[:, 0]).any()
            or (self.values[columns] != readings[:, 0]).any()
        )
        self.free: Ints = np.bincount(parts.column_owners[np.isnan(self.values)], minlength=len(is_real))
        """The components of each variable that are not observed."""

        needed = np.append(needed, np.zeros(len(is_real) - len(needed), bool))
        needed[evidence.touched()] = needed[parts.column_owners[columns]] = True
        active, every = np.ones(len(snapshot.wiring.child), bool), snapshot.wiring.scopes
        barren_factors(snapshot.wiring, needed, active)
        is_gaussian = every.sums(is_real[every.items].astype(np.int64)) > 0
        gaussian, plain = np.flatnonzero(active[is_gaussian]), np.flatnonzero(active[~is_gaussian])

        tables, soft = parts.tables, evidence.soft or NO_SOFT
        self.scopes: Ragged = chain(
            bank.scopes.take(gaussian), tables.wiring.scopes.take(plain), singletons(soft.variables)
        )
        self.logs: Floats = np.concatenate([bank.log_scales, tables.logs, soft.logs[:, 0]])
        others = np.zeros(len(plain) + len(soft.variables), FACTOR)
        others["table"] = np.append(tables.offset[plain], len(tables.logs) + soft.start[:-1])
        others["table"] += len(bank.log_scales)
        self.factors: Records = np.concatenate([bank.factors[gaussian], others], dtype=FACTOR)
        self.log_scale = float(tables.log_scales(True)[plain].sum())

        needed[self.scopes.items] = True
        self.hidden: Flags = needed & np.where(is_real, self.free > 0, self.codes < 0)
        self.links = self.scopes.where(self.hidden[self.scopes.items])
        self.sizes: Ints = np.where(self.hidden, np.where(is_real, -self.free, bank.sizes), 1)

    def discrete_counts(self, scopes: Ragged) -> Ints:
        return scopes.sums((self.sizes[scopes.items] > 1).astype(np.int64))

    def columns_of(self, scopes: Ragged) -> tuple[Ragged, Ints]:
        """The columns of each scope, and for each of those its place among the scopes' items."""
        lengths = self.dimensions[scopes.items]
        columns = spans(self.bank.column_start[scopes.items], lengths)
        return Ragged(starts(lengths)[scopes.start], columns), np.arange(len(lengths)).repeat(lengths)
