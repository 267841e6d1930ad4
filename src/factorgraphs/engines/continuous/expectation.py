"""Expectation propagation: the Gaussian factors and all sites are solved together, by a sparse factor."""

import math
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from factorgraphs.arrays import Flags, Floats, Ints, Ragged, chain, singletons, spans, starts
from factorgraphs.engines.continuous.case import Case
from factorgraphs.engines.continuous.ridges import Ridge, split
from factorgraphs.engines.continuous.sites import Match, Sites
from factorgraphs.engines.estimates import Approximator, Estimate, Request
from factorgraphs.engines.sparse.system import SINGULAR, Analysis, System, Team, teamwork
from factorgraphs.errors import ModelError, Underdetermined
from factorgraphs.model.accounts import Account
from factorgraphs.model.approximations import ExpectationPropagation
from factorgraphs.runtime import limits
from factorgraphs.runtime.budget import Budget

_BY_CHOLESKY, _WITH_NEGATIVES = 1e9, 1e13
"""Inflations. Past the first the factor is made from rows, which cannot be done with negative sites."""
_VAGUE, _SLOWEST, _HALVINGS = 1e-6, 0.05, 12


class SiteMatcher(Approximator[ExpectationPropagation]):
    def marginals(self, request: Request) -> Estimate:
        for variable in self.snapshot.catalog.variables():
            if not variable.is_real or variable.manifold:
                raise ModelError(
                    "Beside densities and residuals, ExpectationPropagation takes only plain real variables, "
                    f"which rules out {variable.name!r}. For manifolds, use Laplace or BeliefPropagation."
                )
        gaussian, ridges = self.snapshot.derived.get(split, lambda: split(self.snapshot))
        request.budget.require(sum(8.0 * ridge.slopes.nbytes for ridge in ridges), "The sites")
        case = Case(gaussian, request.evidence.measured, request.budget)
        if not case.is_possible:
            return Estimate.impossible()
        with np.errstate(all="ignore"), teamwork(request.budget) as team:
            return Run(case, ridges, team).estimate(self.method)

    def _refuse(self, what: str, others: str) -> NoReturn:
        raise ModelError(
            f"ExpectationPropagation gives no {what} of this graph, only its marginals and joints."
        )


@dataclass
class Normal:
    """The approximation, as rows and a diagonal. It answers a posterior's later questions."""

    analysis: Analysis
    values: Floats
    diagonal: Floats
    is_held: Flags
    mean: Floats

    @property
    def order(self) -> Ints:
        """Where each component lies in the system's vectors."""
        return spans(self.analysis.first, self.analysis.dimensions)

    def factorise(self, system: System) -> bool:
        """False unless it is proper."""
        scales = system.gradient(self.values)[1] + abs(self.diagonal)
        if self.diagonal.min() >= 0:
            return system.factorise(self.values, self.diagonal, scales, _BY_CHOLESKY) < SINGULAR
        return (
            system.by_cholesky(self.values, self.diagonal)
            and system.inflations(scales).max() < _WITH_NEGATIVES
        )

    def covariances(self, system: System, lists: Ragged) -> Floats:
        """Of each list of components, end to end. NaN where no clique holds a pair."""
        start = starts(np.diff(lists.start) ** 2)
        places = np.where(self.is_held, -1, self.order)[lists.items]
        system.covariances(Ragged(lists.start, places), start[:-1], out := np.zeros(start[-1]))
        return out

    def joints(self, scopes: Ints) -> Floats:
        sizes, count, order = self.analysis.dimensions, len(scopes), self.order
        components = spans(starts(sizes)[scopes.ravel()], sizes[scopes.ravel()]).reshape(count, -1)
        limits.require(24.0 * components.size * components.shape[1], "The joint")
        with teamwork(Budget()) as team:
            self.factorise(system := System(self.analysis, team))
            found = self.covariances(system, _lists(components)).reshape(*components.shape, -1)
            is_missing = np.isnan(found).any(axis=2)
            for component in np.unique(components[is_missing]):
                column = system.solve(1.0 * (np.arange(len(order)) == order[component]))[order]
                rows, axes = np.nonzero(is_missing & (components == component))
                found[rows, axes] = column[components[rows]]
        return np.column_stack([np.ones(count), self.mean[components], found.reshape(count, -1)]).reshape(
            -1, 1
        )


def _lists(table: Ints) -> Ragged:
    return Ragged(table.shape[1] * np.arange(len(table) + 1), table.ravel())


class Run:
    def __init__(self, case: Case, ridges: list[Ridge], team: Team) -> None:
        self.case, self.team, self.sites = case, team, [Sites(ridge, case) for ridge in ridges]
        state = case.start(case.model.guess)
        values, self.cost = case.at(state)
        self._values = values
        heights = np.concatenate(
            [np.empty(0, np.int64), *(np.full(len(s.scopes), s.width) for s in self.sites)]
        )
        jacobian, _ = case.rows_of(
            chain(case.snapshot.wiring.scopes, *(_lists(each.scopes) for each in self.sites)),
            np.append(case.jacobian.residuals, len(values) + starts(heights * (heights + 1))[:-1]),
            np.append(case.jacobian.heights, heights),
        )
        self.system = System(analysis := Analysis(jacobian, case.model.freedoms), team)
        self.normal = Normal(analysis, values, np.empty(0), case.is_held, state)
        # Sites start flat, unless the Gaussian factors alone are improper.
        beginnings = ([s.forms + K * np.eye(s.rank, s.rank + 1) for s in self.sites] for K in (0, _VAGUE))
        if not any(map(self._adopt, beginnings)):
            self._refuse_loose()

    def _refuse_loose(self) -> None:
        scales = self.system.gradient(self.normal.values)[1]
        inflations = self.system.inflations(np.where(scales > 0, scales, 1))[self.normal.order]
        catalog = self.case.model.catalog
        loose = np.unique(catalog.column_owners()[inflations >= min(inflations.max(), 1e30) * 1e-10])
        raise Underdetermined.of(list(catalog.names(loose[:10_000])))

    def _adopt(self, forms: list[Floats]) -> bool:
        """Solve with these sites and move to the mean, unless they make an improper normal."""
        case, normal, order = self.case, self.normal, self.normal.order
        rows, (diagonal, slopes) = [self._values], np.zeros((2, len(order)))
        diagonal[order[case.is_held]] = 1
        for each, form in zip(self.sites, forms, strict=True):
            own, lowered, pulls = each.blocks(form)
            rows.append(own)
            np.subtract.at(diagonal, order[each.components.ravel()], lowered)
            np.add.at(slopes, order[each.components.ravel()], pulls)
        normal.values, normal.diagonal = np.concatenate(rows), diagonal
        if not normal.factorise(self.system):
            return False
        steps = -self.system.solve(slopes + self.system.gradient(normal.values)[0])[order] * ~case.is_held
        normal.mean = normal.mean + steps
        self._values, self.cost = case.at(normal.mean)
        lists = [_lists(each.components) for each in self.sites]
        found = normal.covariances(self.system, chain(singletons(order[:0]), *lists))
        self.change = 0.0
        for each, form in zip(self.sites, forms, strict=True):
            own, found = np.split(found, [each.components.size * each.width])
            moved, before = each.project(steps), getattr(each, "sigmas", 0)
            each.forms = form.copy()
            each.forms[..., -1] += np.matvec(form[..., :-1], moved)
            each.see(normal.mean, own.reshape(-1, each.width, each.width))
            changes = np.maximum(abs(moved), abs(each.sigmas - before)) / each.sigmas
            self.change = max(self.change, (changes - each.noise[:, None]).max())
        return True

    def _advance(self, matches: list[Match], rate: float) -> float:
        """Returns the share of the update that could be taken."""
        for _ in range(_HALVINGS):
            if self._adopt(
                [s.forms + rate * (m.forms - s.forms) for s, m in zip(self.sites, matches, strict=True)]
            ):
                return rate
            rate /= 2
        self._adopt([each.forms for each in self.sites])
        return 0.0

    def estimate(self, method: ExpectationPropagation) -> Estimate:
        account, rate = Account(skipped=0, residual=math.inf, exact=not self.sites), 1 - method.damping
        matches = [each.match() for each in self.sites]
        if any(map(Sites.is_refuted, self.sites, matches)):
            return Estimate.impossible()
        for account.iterations in range(1, method.max_iterations + 1):
            self.team.fraction = account.iterations / method.max_iterations
            taken = self._advance(matches, rate)
            account.skipped += sum(int(m.is_skipped.sum()) if taken else len(m.is_skipped) for m in matches)
            matches = [each.match() for each in self.sites]
            # Among many sites, each may nearly match while their sum is still far off.
            residual = float(max([self.change / (taken or 1), *(match.mismatch.max() for match in matches)]))
            rate = min(1.2 * rate, 1 - method.damping) if residual < account.residual else 0.7 * rate
            account.residual, rate = residual, max(rate, min(_SLOWEST, 1 - method.damping))
            if residual < method.tolerance or not taken:
                break
        account.reason = self._fault(matches) or (
            None
            if account.residual < max(method.tolerance, 1e-12)
            else "it reached max_iterations"
            if taken
            else "every update makes the posterior improper"
        )
        account.converged, case = account.reason is None, self.case
        spread = np.log(math.sqrt(2 * math.pi) / self.system.pivots())[self.normal.order][~case.is_held].sum()
        log_z = case.model.log_scale - self.cost + spread + sum(match.log_scales.sum() for match in matches)
        covariances = self.normal.covariances(self.system, Ragged(case.first, np.arange(case.first[-1])))
        numbers = case.numbers(self.normal.mean, covariances)
        return Estimate(numbers, log_z if math.isfinite(log_z) else None, account, source=self.normal)

    def _fault(self, matches: list[Match]) -> str | None:
        for each, match in zip(self.sites, matches, strict=True):
            if match.is_skipped.any():
                return f"the update of {each.ridge.title} cannot be normalised"
            if not match.is_trusted.all():
                return f"quadrature cannot resolve {each.ridge.title}"
        return None
