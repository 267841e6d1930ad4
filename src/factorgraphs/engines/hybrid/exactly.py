"""The exact engine in the guise of an approximate method, for those that use it when they can."""

from dataclasses import dataclass

import numpy as np

from factorgraphs.arrays import Floats, Ints, Ragged, singletons, spans, starts
from factorgraphs.engines.discrete.execution import Resources
from factorgraphs.engines.discrete.planner import NO_IDS
from factorgraphs.engines.estimates import Approximator, Drawn, Estimate, Found, Options, Request
from factorgraphs.engines.hybrid import planner
from factorgraphs.engines.hybrid.exact import HybridEngine
from factorgraphs.engines.hybrid.parts import Parts
from factorgraphs.model.accounts import Account
from factorgraphs.model.evidence import Evidence
from factorgraphs.model.methods import JunctionTree
from factorgraphs.model.snapshot import Snapshot
from factorgraphs.runtime.budget import Budget
from factorgraphs.structure.search import free_search


def engine_of(snapshot: Snapshot, observed: Ints = NO_IDS) -> HybridEngine:
    def make() -> HybridEngine:
        options = planner.Options(free_search(snapshot.catalog.count), True, observed)
        return HybridEngine(snapshot.derived.get(Parts, lambda: Parts(snapshot)), options)

    return snapshot.derived.get((HybridEngine, observed.tobytes()), make)


@dataclass
class _Source:
    engine: HybridEngine
    case: Evidence
    max_memory: float | None

    def joints(self, scopes: Ints) -> Floats:
        queries = Ragged(np.arange(len(scopes) + 1) * scopes.shape[1], scopes.ravel())
        return self.engine.marginals(queries).run(self.case, Resources(self.max_memory))[1]

    def switches(self, variable: int) -> Ints:
        return self.engine.switches(variable, self.case)


def _resources(budget: Budget) -> Resources:
    return Resources(budget.max_memory, budget.threads, budget.report and budget.tick)


def _account(**more: object) -> Account:
    return Account(method=JunctionTree.name, exact=True, **more)


class Exactly(Approximator[Options]):
    def engine(self, for_maxima: bool = False) -> HybridEngine:
        return engine_of(self.lowered(for_maxima).snapshot)

    def marginals(self, request: Request) -> Estimate:
        engine, targets, lengths = (
            self.engine(),
            np.flatnonzero(request.needed),
            self.snapshot.catalog.lengths(),
        )
        (log_z,), found = engine.marginals(singletons(targets)).run(
            request.evidence, _resources(request.budget)
        )
        if log_z == -np.inf:
            return Estimate.impossible()
        numbers, source = (
            np.zeros(lengths.sum()),
            _Source(engine, request.evidence, request.budget.max_memory),
        )
        numbers[spans(starts(lengths)[targets], lengths[targets])] = found[:, 0]
        account = _account(log_evidence_bounds=(log_z, log_z), log_evidence_error=0.0)
        return Estimate(numbers, log_z, account, np.zeros(len(numbers)), source=source)

    def mode(self, request: Request) -> Found:
        maximised = self.lowered(True).widen(request.needed)
        (score,), best = self.engine(True).mode(maximised, request.evidence, _resources(request.budget))
        return Found(best.states[:, 0], score, score, _account(), best.values[:, 0])

    def sample(self, count: int, request: Request) -> Drawn | None:
        rng = np.random.default_rng(request.seed)
        (log_z,), drawn = self.engine().sample(count, rng, request.evidence, _resources(request.budget))
        return Drawn(drawn.states[:, 0], None, _account(), drawn.values[:, 0]) if log_z > -np.inf else None
