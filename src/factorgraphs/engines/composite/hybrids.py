"""The best answer within a time and a memory limit, on a graph with real variables."""

import contextlib
import math
from dataclasses import replace

import numpy as np

from factorgraphs.arrays import Codes, singletons, spans, starts
from factorgraphs.engines.composite.conditioning import OutOfTime
from factorgraphs.engines.estimates import Approximator, Drawn, Estimate, Found, Request
from factorgraphs.engines.hybrid.exactly import Exactly, engine_of
from factorgraphs.engines.sampling.chains import Keep
from factorgraphs.engines.sampling.collapsed import CollapsedGibbs, CollapsedImportance
from factorgraphs.engines.sampling.gibbs import GibbsSampler
from factorgraphs.engines.weak.methods import Expectations
from factorgraphs.errors import Inconclusive, ModelError, TooLarge
from factorgraphs.model.accounts import Account
from factorgraphs.model.approximations import Anytime, ExpectationPropagation, Gibbs, ImportanceSampling
from factorgraphs.model.equations import GaussianFactor
from factorgraphs.model.evidence import Evidence
from factorgraphs.model.methods import JunctionTree
from factorgraphs.runtime.budget import Budget, now

_RATE = 1e8
"""Entries a second in exact inference, on one thread."""
_FIRST_SAMPLES, _MOST_SAMPLES = 256, 200_000
_CHAINS, _STALLS = 16, 4


class HybridOpportunist(Approximator[Anytime]):
    def _is_exact(self, request: Request) -> bool:
        """Whether exact inference fits the limits. With nothing to sample, there may be no other way."""
        budget, snapshot = request.budget, self.lowered().snapshot
        owners, sizes = snapshot.catalog.column_owners(), snapshot.catalog.dimensions()
        seen = np.bincount(owners[np.unique(request.evidence.measured.columns)], minlength=len(sizes))
        observed = np.union1d(request.evidence.variables, np.flatnonzero((seen == sizes) & (sizes > 0)))
        marginals = engine_of(snapshot, observed).marginals(singletons(np.flatnonzero(request.needed)))
        outline = marginals.outline(budget.max_memory)
        return (
            outline.fits
            and outline.work <= _RATE * max(budget.left, budget.grace)
            and outline.tree.entries.max(initial=1) <= (self.method.max_entries or math.inf)
        )

    def _require_limit(self, budget: Budget) -> None:
        if budget.left == math.inf:
            raise TooLarge("Exact inference is out of reach, so give Anytime a finite number of seconds.")

    @property
    def _sampler(self) -> CollapsedImportance:
        return CollapsedImportance(self.snapshot, ImportanceSampling())

    def marginals(self, request: Request) -> Estimate:
        if self._is_exact(request):
            with contextlib.suppress(TooLarge):
                return Exactly(self.snapshot, self.method).marginals(request)
        self._require_limit(request.budget)
        method, passed = ExpectationPropagation(), None
        is_drawn = not self._sampler.is_settled(request.evidence)
        with contextlib.suppress(ModelError, TooLarge):  # It refuses some zero variances, and large cliques.
            part = request._replace(budget=request.budget.share(0.4 if is_drawn else 0.8))
            passed = Expectations(self.snapshot, method).marginals(part)
            passed.account.method = JunctionTree.name if passed.account.exact else method.name
        if passed and (passed.account.exact or not is_drawn):
            return passed
        if not is_drawn:
            return Exactly(self.snapshot, self.method).marginals(request)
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

        while True:
            began = now()
            try:
                found = self._sampler.run(
                    count,
                    request._replace(budget=Budget(budget.max_memory, budget.threads, watch, budget.pulse)),
                )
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
        if not (sampled.account.converged and passed.account.converged):
            return bool(
                sampled.account.converged
                or (not passed.account.converged and sampled.account.effective_sample_size > 10)
            )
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
        if self._is_exact(request):
            with contextlib.suppress(TooLarge):
                return Exactly(self.snapshot, self.method).sample(count, request)
        if drawn := self._sampler.sample(count, request._replace(budget=request.budget.untimed())):
            drawn.account.method = drawn.account.method or ImportanceSampling.name
        return drawn

    def mode(self, request: Request) -> Found:
        exactly = Exactly(self.snapshot, self.method)
        if self._sampler.is_settled(request.evidence):
            return exactly.mode(request)
        if self._is_exact(request):
            with contextlib.suppress(TooLarge):
                return exactly.mode(request)
        self._require_limit(request.budget)
        self._refuse_switched_constraints()
        if (states := self._anneal(request)) is None:
            return Found(np.zeros(self.snapshot.catalog.count, np.int32), -math.inf, -math.inf)
        case, ids = request.evidence, np.flatnonzero(self.snapshot.catalog.dimensions() == 0)
        fixed = Evidence(ids, states[ids, None], case.soft, None, case.measured)
        return replace(
            exactly.mode(request._replace(evidence=fixed)),
            bound=math.inf,
            account=Account(method="annealing"),
        )

    def _refuse_switched_constraints(self) -> None:
        for factor, _ in self.snapshot.groups:
            if isinstance(factor, GaussianFactor) and factor.given:
                rows, count = factor.rows(), math.prod(factor.table_shape)
                exact = (rows.coefficients * (rows.variances == 0)[..., None]).reshape(
                    -1, count, math.prod(rows.coefficients.shape[-2:])
                )
                if np.ptp(exact, axis=1).any():
                    raise ModelError(
                        f"Exact inference is out of reach, and a search cannot compare the modes of "
                        f"{factor.title}, whose zero variance changes with a state. Use infer or sample."
                    )

    def _anneal(self, request: Request) -> Codes | None:
        """With the real variables at their best throughout. Each round takes twice as long as the last."""
        engine, budget, rng = (
            CollapsedGibbs(self.snapshot, Gibbs()),
            request.budget,
            np.random.default_rng(request.seed),
        )
        walker, discrete = engine.walker(request), GibbsSampler(engine.halves.discrete, Gibbs())
        walker.integrates = False
        if not (first := discrete.starts(request, walker, min(_CHAINS, walker.lanes), rng)):
            return None
        states, best, sweeps, stalls = np.array(first), (-math.inf, -math.inf, first[0]), 2, 0
        while stalls < _STALLS:
            before = best[:2]
            for power in np.append(np.geomspace(0.7, 20, sweeps), [1e4, 1e4]) if budget.tick() else [1e4]:
                logs, ranks = walker.sweep(states, float(power), 1, Keep(), rng)
                if power > 10 or not budget.tick():
                    scores = logs + [walker.score(each) for each in states]
                    i = np.lexsort((scores, ranks))[-1]
                    best = max(best, (ranks[i], scores[i], states[i].copy()), key=lambda each: each[:2])
                if not budget.tick():
                    return best[2]
            stalls = 0 if best[0] > before[0] or best[1] > before[1] + 1e-9 else stalls + 1
            sweeps *= 2
        return best[2]
