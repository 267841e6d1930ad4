"""The best answer within a time and a memory limit, on a hybrid graph."""

import contextlib
import math
from dataclasses import replace

import numpy as np

from factorgraphs.arrays import singletons, spans, starts
from factorgraphs.engines.composite.conditioning import OutOfTime
from factorgraphs.engines.estimates import Approximator, Drawn, Estimate, Found, Request
from factorgraphs.engines.hybrid.exactly import Exactly, engine_of
from factorgraphs.engines.sampling.annealing import anneal
from factorgraphs.engines.sampling.collapsed import CollapsedGibbs, CollapsedImportance
from factorgraphs.engines.weak.methods import Expectations
from factorgraphs.errors import Inconclusive, ModelError, TooLarge
from factorgraphs.model.approximations import Anytime, ExpectationPropagation, Gibbs, ImportanceSampling
from factorgraphs.model.evidence import Evidence
from factorgraphs.runtime.budget import Budget, now

_RATE = 1e8
"""Entries a second in exact inference, on one thread."""
_FEW_SAMPLES, _FIRST_SAMPLES, _MOST_SAMPLES = 50, 256, 200_000


def is_in_reach(engine: Approximator[Anytime], request: Request) -> bool:
    """Whether exact inference fits the limits."""
    budget, snapshot = request.budget, engine.lowered().snapshot
    owners, sizes = snapshot.catalog.column_owners(), snapshot.catalog.dimensions()
    seen = np.bincount(owners[np.unique(request.evidence.measured.columns)], minlength=len(sizes))
    observed = np.union1d(request.evidence.variables, np.flatnonzero((seen == sizes) & (sizes > 0)))
    marginals = engine_of(snapshot, observed).marginals(singletons(np.flatnonzero(request.needed)))
    outline = marginals.outline(budget.max_memory)
    return (
        outline.fits
        and outline.work <= _RATE * max(budget.left, budget.grace)
        and outline.tree.entries.max(initial=1) <= (engine.method.max_entries or math.inf)
    )


def require_limit(budget: Budget) -> None:
    if budget.left == math.inf:
        raise TooLarge("Exact inference is out of reach, so give Anytime a finite number of seconds.")


class HybridOpportunist(Approximator[Anytime]):
    @property
    def _sampler(self) -> CollapsedImportance:
        return CollapsedImportance(self.snapshot, ImportanceSampling())

    def marginals(self, request: Request) -> Estimate:
        exactly, budget, passed = Exactly(self.snapshot, self.method), request.budget, None
        if is_in_reach(self, request):
            with contextlib.suppress(TooLarge):
                return exactly.marginals(request)
        require_limit(budget)
        with contextlib.suppress(ModelError, TooLarge):  # It refuses some zero variances, and large cliques.
            engine = Expectations(self.snapshot, ExpectationPropagation())
            passed = engine.marginals(request._replace(budget=budget.share(0.7)))
            passed.account.method = engine.method.name
        if self._sampler.is_settled(request.evidence):
            return passed or exactly.marginals(request)
        if passed and (passed.account.exact or not budget.tick()):
            return passed
        sampled = self._by_sampling(request, must=not passed)
        best = passed if passed and not (sampled and self._is_better(sampled, passed, request)) else sampled
        assert best
        return best

    def _by_sampling(self, request: Request, must: bool) -> Estimate | None:
        """A small run shows how large a run there is time for."""
        budget, count, found = request.budget, _FIRST_SAMPLES, None

        def watch(fraction: float) -> None:
            if not budget.tick(fraction) and (found or not must):
                raise OutOfTime

        request = request._replace(budget=Budget(budget.max_memory, budget.threads, watch, budget.pulse))
        while True:
            began = now()
            try:
                found = self._sampler.run(count, request)
            except OutOfTime:
                return found
            except (Inconclusive, TooLarge):
                if must and not found:
                    raise
                return found
            found.account.method = ImportanceSampling.name
            # A small run is slow for its size, so the next is kept short enough to time again.
            larger = int(min(0.7 * count * budget.left / (now() - began), _MOST_SAMPLES))
            if larger < 1.5 * count or found.log_z == -math.inf:
                return found
            count = 8 * count if larger > 50 * count else larger

    def _is_better(self, sampled: Estimate, passed: Estimate, request: Request) -> bool:
        """The squared gap between the two is about the sum of their squared errors."""
        if sampled.errors is None:  # It proved the case impossible.
            return True
        if not passed.account.converged:
            return bool(sampled.account.effective_sample_size > _FEW_SAMPLES)
        if not sampled.account.converged:
            return False
        catalog, targets = self.snapshot.catalog, np.flatnonzero(request.needed)
        start, sizes = starts(catalog.lengths())[targets], catalog.dimensions()[targets]
        states, means = spans(start, catalog.cardinalities()[targets] * (sizes == 0)), spans(start + 1, sizes)
        gaps, errors = (sampled.probs - passed.probs) ** 2, sampled.errors**2
        means = means[errors[means] > 0]
        return bool(
            gaps[states].sum() > 2 * errors[states].sum()
            or (gaps[means] / errors[means]).sum() > 2 * len(means)
        )

    def sample(self, count: int, request: Request) -> Drawn | None:
        if is_in_reach(self, request):
            with contextlib.suppress(TooLarge):
                return Exactly(self.snapshot, self.method).sample(count, request)
        if drawn := self._sampler.sample(count, request._replace(budget=request.budget.untimed())):
            drawn.account.method = drawn.account.method or ImportanceSampling.name
        return drawn

    def mode(self, request: Request) -> Found:
        exactly = Exactly(self.snapshot, self.method)
        if self._sampler.is_settled(request.evidence):
            return exactly.mode(request)
        if is_in_reach(self, request):
            with contextlib.suppress(TooLarge):
                return exactly.mode(request)
        require_limit(request.budget)
        if not (annealed := anneal(CollapsedGibbs(self.snapshot, Gibbs()), request)):
            return Found(np.zeros(self.snapshot.catalog.count, np.int32), -math.inf, -math.inf)
        case, ids = request.evidence, np.flatnonzero(self.snapshot.catalog.dimensions() == 0)
        fixed = Evidence(ids, annealed.states[ids, None], case.soft, None, case.measured)
        return replace(
            exactly.mode(request._replace(evidence=fixed)), bound=math.inf, account=annealed.account
        )
