"""The best answer within a time and a memory limit, on a Gaussian graph."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np

from factorgraphs.arrays import singletons
from factorgraphs.engines.composite.hybrids import is_in_reach, require_limit
from factorgraphs.engines.continuous.gaussian import GaussianLoopy
from factorgraphs.engines.estimates import Drawn, Estimate, Found, Request
from factorgraphs.engines.hybrid.exactly import Exactly, exact_account
from factorgraphs.engines.nonlinear.batches import Model
from factorgraphs.engines.nonlinear.laplace import Normal
from factorgraphs.engines.nonlinear.linear import LARGE, is_plainly_linear, solve_linear
from factorgraphs.engines.nonlinear.solver import Solver
from factorgraphs.engines.sparse.system import teamwork
from factorgraphs.errors import ImpossibleEvidence, ModelError, TooLarge
from factorgraphs.model.approximations import Anytime, BeliefPropagation
from factorgraphs.model.optimisers import GaussNewton
from factorgraphs.runtime.recent import Recent

Result = TypeVar("Result", Estimate, Found, Drawn | None)

_SECONDS = 4e-9
"""For each unit of a sparse factor's work, with its covariances."""


class GaussianOpportunist(Exactly[Anytime]):
    """Exact, by a sparse factor where the graph is large, and else by belief propagation."""

    def _best(
        self,
        request: Request,
        read: Callable[[Normal, float], Result],
        exactly: Callable[[Request], Result],
        roughly: Callable[[GaussianLoopy, Request], Result] | None,
    ) -> Result:
        """`read` takes the posterior and the log score at its mean."""
        snapshot, budget, is_hopeless = self.snapshot, request.budget, False
        if snapshot.catalog.column_count > LARGE and is_plainly_linear(snapshot):
            model, recent = (
                snapshot.derived.get(Model, lambda: Model(snapshot)),
                snapshot.derived.get(Solver, Recent),
            )
            is_hopeless = True
            with contextlib.suppress(TooLarge, ImpossibleEvidence), teamwork(budget) as team:
                solver = Solver(model, recent, request.evidence.measured, GaussNewton(), team, 0)
                if not roughly or _SECONDS * solver.problem.structure.analysis.work < max(
                    budget.left, budget.grace
                ):
                    if outcome := solve_linear(solver):
                        return read(Normal(solver, outcome, None), model.log_scale - outcome.point.cost)
                    is_hopeless = False
        if roughly and (is_hopeless or not is_in_reach(self, request)):
            require_limit(budget)
            with contextlib.suppress(ModelError):  # It refuses zero variances, and then only waiting helps.
                found = roughly(
                    GaussianLoopy(snapshot, BeliefPropagation(max_iterations=10**6)),
                    request._replace(budget=budget.share(0.8)),
                )
                assert found
                found.account.method = BeliefPropagation.name
                return found
        return exactly(request)

    def marginals(self, request: Request) -> Estimate:
        def read(normal: Normal, _: float) -> Estimate:
            return self.estimate(
                request, normal.moments(singletons(np.flatnonzero(request.needed))), normal.log_evidence
            )

        return self._best(request, read, super().marginals, GaussianLoopy.marginals)

    def mode(self, request: Request) -> Found:
        def read(normal: Normal, score: float) -> Found:
            return Found(np.zeros(len(request.needed), np.int32), score, score, exact_account(), normal.mean)

        return self._best(request, read, super().mode, GaussianLoopy.mode)

    def sample(self, count: int, request: Request) -> Drawn | None:
        def read(normal: Normal, _: float) -> Drawn | None:
            values = normal.sample(count, np.random.default_rng(request.seed))
            return Drawn(np.zeros((len(request.needed), count), np.int32), None, exact_account(), values)

        return self._best(request, read, partial(super().sample, count), None)
