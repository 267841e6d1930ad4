"""Rao-Blackwellised samplers: draw the discrete variables, and integrate the real ones exactly."""

from abc import abstractmethod
from functools import cached_property
from typing import TypeVar

import numpy as np

from factorgraphs.arrays import Codes, Floats
from factorgraphs.engines.estimates import Approximator, Drawn, Estimate, Found, Request
from factorgraphs.engines.hybrid.exactly import Exactly
from factorgraphs.engines.sampling import gibbs, tempering
from factorgraphs.engines.sampling.chains import Walker
from factorgraphs.engines.sampling.integrated import IntegratingWalker
from factorgraphs.engines.sampling.mixed import Halves, Means, Mixed
from factorgraphs.engines.sampling.tours import plan_tour
from factorgraphs.engines.sampling.weighted import Importance
from factorgraphs.engines.terms import Flat
from factorgraphs.model.approximations import Gibbs, ImportanceSampling, Sampler
from factorgraphs.model.evidence import Evidence

Options = TypeVar("Options", bound=Sampler)

_LEAST_DRAWS = 2000
"""For `sample`, since fewer could neither find their way nor be checked."""


class Collapsed(Approximator[Options]):
    @cached_property
    def halves(self) -> Halves:
        return self.snapshot.derived.get(Halves, lambda: Halves(self.snapshot))

    def walker(self, request: Request) -> IntegratingWalker:
        discrete, parts, case = self.halves.discrete, self.halves.parts, request.evidence
        flat = discrete.derived.get((Flat, False), lambda: Flat(discrete))
        prior, values = flat.with_evidence(case)[:, 0], np.full(len(parts.column_owners), np.nan)
        values[case.measured.columns] = case.measured.values[:, 0]
        is_hidden, free = np.isnan(values), Walker(flat, prior).free
        tour = self.recent.get(
            (plan_tour, is_hidden.tobytes(), free.tobytes()), lambda: plan_tour(parts, is_hidden, free)
        )
        walker = IntegratingWalker(flat, prior, parts, values, tour)
        request.budget.require(walker.lane_bytes, "One solution for the real variables")
        return walker

    @abstractmethod
    def run(self, count: int, request: Request) -> Estimate:
        """Its source holds the draws."""

    def marginals(self, request: Request) -> Estimate:
        if self.is_settled(request.evidence):
            return Exactly(self.snapshot, self.method).marginals(request)
        return self.run(self.method.samples, request)

    def sample(self, count: int, request: Request) -> Drawn | None:
        if self.is_settled(request.evidence):
            return Exactly(self.snapshot, self.method).sample(count, request)
        estimate = self.run(max(count, _LEAST_DRAWS), request)
        if not (mixed := estimate.source):
            return None
        states, weights = self.choose(mixed, count)
        values = mixed.values(states.T, np.random.default_rng(request.seed.spawn(1)[0]), request.budget)
        return Drawn(states, weights, estimate.account, values)

    @abstractmethod
    def choose(self, mixed: Mixed, count: int) -> tuple[Codes, Floats | None]:
        """So many of the draws, with any weights."""

    def mode(self, request: Request) -> Found:
        self._refuse("mode", "JunctionTree or Anytime")

    def is_settled(self, case: Evidence) -> bool:
        """Whether there is no discrete variable left to draw."""
        return bool(np.isin(np.flatnonzero(self.halves.parts.bank.sizes > 1), case.variables).all())


class CollapsedGibbs(Collapsed[Gibbs]):
    def run(self, count: int, request: Request) -> Estimate:
        chains, budget, variables = self.method.chains, request.budget, self.snapshot.catalog.count
        budget.require(8.0 * count * variables, "The draws", " Take fewer samples, or raise max_memory.")
        walker, sampler = self.walker(request), gibbs.GibbsSampler(self.halves.discrete, self.method)
        if not (runs := sampler.run(walker, count, request, True)):
            return Estimate.impossible()
        states = runs.traces.reshape(chains * gibbs.BATCHES, -1, variables)
        shares = np.full(len(states), 1 / len(states))
        means = Means(Mixed(self.halves, request.evidence, states, shares, budget.max_memory), request)
        coins = means.as_coins.reshape(chains, 2, gibbs.BATCHES // 2, -1)
        runs = runs._replace(
            halves=np.dstack([runs.halves, coins.mean(axis=2)]),
            squares=np.hstack([runs.squares, (coins**2).mean(axis=(1, 2))]),
        )
        return means.complete(runs.summary(), walker)

    def choose(self, mixed: Mixed, count: int) -> tuple[Codes, None]:
        traces = mixed.states.reshape(self.method.chains, -1, mixed.states.shape[2])
        return gibbs.in_turns(traces, count), None


class CollapsedImportance(Collapsed[ImportanceSampling]):
    def run(self, count: int, request: Request) -> Estimate:
        if not (proposal := Importance(self.halves.discrete, self.method).proposal(request, None)):
            return Estimate.impossible()
        walker = self.walker(request)
        population = tempering.Tempering(walker, count, request).run(proposal)
        mixed = Mixed(
            self.halves, request.evidence, population.states, population.shares, request.budget.max_memory
        )
        means = Means(mixed, request)
        return means.complete(population.summary(np.hstack([population.probs, means.as_coins])), walker)

    def choose(self, mixed: Mixed, count: int) -> tuple[Codes, Floats]:
        alive = np.flatnonzero(mixed.shares)
        states, weights = gibbs.in_turns(mixed.states[alive], count), np.resize(mixed.shares[alive], count)
        return states, weights / weights.sum()
