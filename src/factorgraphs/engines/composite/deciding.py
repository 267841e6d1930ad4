"""The most probable states of the switches, with the values that go with them.

Alternating between the two stops at once: a map bends to a false closure until that looks true, and a true
one looks false while the map is bent. So the search has several starts, and it judges an alternative by what
it would cost after the variables have given way.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Codes, Floats, Ints, starts
from factorgraphs.engines.composite.alternatives import HOPELESS, Alternatives
from factorgraphs.engines.composite.anytime import Opportunist
from factorgraphs.engines.discrete.execution import Resources
from factorgraphs.engines.estimates import Request
from factorgraphs.engines.minibuckets.problem import live_states, tables_of
from factorgraphs.engines.nonlinear.batches import Model
from factorgraphs.engines.nonlinear.descent import STEP_LIMIT, Outcome
from factorgraphs.engines.nonlinear.laplace import Normal
from factorgraphs.engines.nonlinear.solver import Solver
from factorgraphs.engines.sparse.system import Team
from factorgraphs.errors import ImpossibleEvidence, Inconclusive, TooLarge, Underdetermined
from factorgraphs.model.approximations import Anytime
from factorgraphs.model.evidence import Evidence, Soft
from factorgraphs.model.frames import Layout
from factorgraphs.model.losses import GemanMcClure
from factorgraphs.model.lowering import lower
from factorgraphs.model.optimisers import Optimiser
from factorgraphs.runtime import limits
from factorgraphs.runtime.recent import Recent

_WORK, _OVERHEAD = 1e5, 150
"""In factors: what may go into solutions that are only tried, and what any solution costs."""
_MOST_LISTED = 1 << 22
"""States, of all the variables in all the configurations."""
_MOST_MISSES, _MOST_KICKS, _TRIAL_ITERATIONS = 12, 150, 100
_TABLE_BYTES, _SEARCH_SECONDS = 64e6, 0.3
"""For the best states of the discrete variables alone."""
_NEGLIGIBLE = 1e-6
_DOUBT = GemanMcClure(2)


class Fit(NamedTuple):
    states: Codes
    solver: Solver
    outcome: Outcome
    score: float

    @property
    def values(self) -> Floats:
        return self.outcome.point.state


class Decision:
    """One case. Making one raises `ImpossibleEvidence` if the hard zeros plainly rule it out."""

    def __init__(self, graph: Alternatives, request: Request, optimiser: Optimiser, team: Team) -> None:
        self.graph, self._request, self._optimiser, self.team = graph, request, optimiser, team
        self._case = case = request.evidence
        self._prior = graph.flat.with_evidence(case)[:, 0]
        if not (domains := live_states(tables_of(lower(graph.discrete).snapshot), case)):
            raise ImpossibleEvidence("")
        self.choices = [domains.kept[domains.start[v] :][: domains.sizes[v]] for v in graph.switches]
        """The states that are open to each switch."""
        self.affordable = int(_WORK / (_OVERHEAD + graph.factor_count))
        """How many solutions."""
        self._is_wide = False

    def as_rows(self, configurations: Codes) -> Evidence:
        """The case, with each column of states for the switches."""
        case, count = self._case, configurations.shape[1]
        codes = np.vstack([case.codes.repeat(count, axis=1), configurations], dtype=np.int32)
        soft = case.soft and case.soft._replace(logs=case.soft.logs.repeat(count, axis=1))
        return Evidence(np.append(case.variables, self.graph.switches), codes, soft, Layout("pandas", None))

    def configurations(self) -> Codes | None:
        """A column for each that is possible. None if there are too many to list."""
        count = math.prod(map(len, self.choices))
        if count > 1 and count * (len(self.graph.sizes) - self.graph.reals.count + 20) > _MOST_LISTED:
            return None
        listed, rest = np.empty((len(self.choices), count), np.int32), np.arange(count)
        for row, states in zip(listed, self.choices, strict=True):
            rest, places = np.divmod(rest, len(states))
            row[:] = states[places]
        logs = self.graph.engine(False).log_partition(self.as_rows(listed), self.resources)
        if logs.max() == -np.inf:
            raise ImpossibleEvidence("")
        return listed[:, logs > -np.inf]

    @property
    def resources(self) -> Resources:
        return Resources(self._request.budget.max_memory, 1)

    def solve(
        self, model: Model, start: Floats | None, tolerance: float = 1e-6, **options: object
    ) -> tuple[Solver, Outcome]:
        if start is not None:
            model.guess, options = start, {**options, "initialise": False, "graduated": False}
        optimiser = replace(self._optimiser, **options)  # type: ignore[arg-type]
        fraction = self.team.fraction
        solver = Solver(model, Recent(), self._case.measured, optimiser, self.team, tolerance)
        outcome, self.team.fraction = solver.solve(), fraction
        return solver, outcome

    def fit(self, states: Codes, start: Floats | None = None, is_trial: bool = True) -> Fit:
        model, most = self.graph.model(self.graph.slots(states)), self._optimiser.max_iterations
        solver, outcome = self.solve(
            model, start, max_iterations=min(most, _TRIAL_ITERATIONS) if is_trial else most
        )
        score = self.graph.flat.score(self._prior, states) + model.log_scale - outcome.point.cost
        return Fit(states, solver, outcome, score)

    def decide(self) -> tuple[Fit, bool]:
        """With whether it is proved best."""
        configurations, is_proved = None, False
        with contextlib.suppress(TooLarge):
            configurations = self.configurations()
        most = self.affordable // (1 if self.graph.is_linear else 4)  # A proof is worth more.
        if configurations is not None and configurations.shape[1] <= max(most, 4):
            best, have_converged = self._enumerate(configurations)
            is_proved = have_converged and self.graph.is_linear
            if not is_proved and configurations.shape[1] > 1:  # From there, another may find a better mode.
                best = self._climb(best)
        else:
            best = self._search()
        return (best if best.outcome.converged else self.fit(best.states, best.values, False)), is_proved

    def _enumerate(self, configurations: Codes) -> tuple[Fit, bool]:
        """With whether all converged. No cost is negative, so the normalisers bound a score."""
        scores, states = self._modes(self.as_rows(configurations), self.resources)
        bounds = scores + self.graph.log_scales[self.graph.slots(states)].sum(axis=1)
        first, *others = np.argsort(-bounds, kind="stable")
        best = self.fit(states[first])
        bounds += best.score + best.outcome.point.cost - bounds[first]
        have_converged = best.outcome.converged
        for i, row in enumerate(others):
            self.team.fraction = i / len(bounds)
            if bounds[row] > best.score:
                found = self.fit(states[row])
                have_converged &= found.outcome.converged
                best = found if found.score > best.score else best
        return best, have_converged

    def _modes(self, evidence: Evidence, resources: Resources) -> tuple[Floats, Codes]:
        count = len(self.graph.sizes)
        maximised = lower(self.graph.discrete, True).widen(np.ones(count, bool))
        scores, best = self.graph.engine(True).mode(maximised, evidence, resources)
        return scores, np.ascontiguousarray(best.states[:count].T)

    def _best_states(self, logs: Floats) -> Codes:
        """Under the discrete factors, and a log for each slot."""
        graph, case, request = self.graph, self._case, self._request
        soft = Soft(graph.switches, starts(graph.sizes[graph.switches]), logs[graph.all_slots, None])
        case = Evidence(case.variables, case.codes, case.soft.followed_by(soft) if case.soft else soft)
        if not self._is_wide:
            try:
                room = Resources(min(_TABLE_BYTES, limits.allowance(request.budget.max_memory)), 1)
                (score,), (states,) = self._modes(case, room)
            except TooLarge:
                self._is_wide = True
        if self._is_wide:
            budget = request.budget.silent().timed(_SEARCH_SECONDS)
            found = Opportunist(graph.discrete, Anytime()).mode(
                request._replace(evidence=case, budget=budget)
            )
            score, states = found.bound, found.states[: len(graph.sizes)]
            if found.score == -np.inf < score:
                raise Inconclusive("The search found no states of the switches that their factors allow.")
        if score == -np.inf:
            raise ImpossibleEvidence("")
        return states  # type: ignore[no-any-return]

    def _starts(self) -> Iterator[Fit]:
        """From all alternatives at once under a robust loss, from the guess, and from the extremes."""
        graph, is_small = self.graph, self.affordable > 50
        is_open = np.array([len(states) > 1 for states in self.choices]).repeat(list(map(len, self.choices)))
        slots = self._open_slots()
        for graduated in {self._optimiser.graduated, self._optimiser.graduated or is_small}:
            model = graph.model(slots[~is_open], slots[is_open], _DOUBT)
            solver, outcome = self.solve(model, None, graduated=graduated, max_iterations=_TRIAL_ITERATIONS)
            yield self._fit_near(outcome.point.state)
        yield self._fit_near(solver.start.state)
        for sign in (-1, 1)[: 1 + is_small]:
            yield self.fit(self._best_states(sign * 1e3 * graph.log_scales))

    def _open_slots(self) -> Ints:
        firsts = self.graph.first_slots[self.graph.switches]
        return np.concatenate([first + states for first, states in zip(firsts, self.choices, strict=True)])

    def _fit_near(self, values: Floats, forced: int | None = None) -> Fit:
        logs = self.graph.logs(values, self.team)
        if forced is not None:
            logs[forced] = HOPELESS
        return self.fit(self._best_states(logs), values)

    def _search(self) -> Fit:
        fits = []
        for start in self._starts():
            fits.append(self._alternate(start))
            self.team.fraction = len(fits) / 10
        fits.sort(key=lambda fit: -fit.score)
        best = max(map(self._climb, fits[: 1 + self.affordable // 50]), key=lambda fit: fit.score)
        kicks, slots = min(self.affordable // 3, _MOST_KICKS), self._open_slots()
        waiting = untried = np.random.default_rng(0).permutation(slots).tolist()
        for kick in range(kicks):
            taken = set(self.graph.slots(best.states).tolist())
            if not (waiting := [slot for slot in waiting if slot not in taken]):
                break
            self.team.fraction = 0.5 + 0.5 * kick / kicks
            if _better(best, found := self._alternate(self._fit_near(best.values, waiting.pop()))) is found:
                best, waiting = self._climb(found), untried
        return best

    def _alternate(self, fit: Fit) -> Fit:
        while True:
            states = self._best_states(self.graph.logs(fit.values, self.team))
            if (
                np.array_equal(states, fit.states)
                or _better(fit, found := self.fit(states, fit.values)) is fit
            ):
                return fit
            fit = found

    def _climb(self, fit: Fit) -> Fit:
        """Make the changes that promise a gain: all at once, or else the best alone."""
        graph, missed, hopes = self.graph, list[int](), None
        while len(missed) < _MOST_MISSES:
            held = graph.slots(fit.states)
            try:
                if hopes is None:
                    hopes = graph.logs(
                        fit.values, self.team, (Normal(fit.solver, fit.outcome, STEP_LIMIT), held)
                    )
            except Underdetermined:
                break
            hopes[np.setdiff1d(missed, held).astype(np.int64)] = -HOPELESS
            wanted = graph.slots(states := self._best_states(hopes))
            if not len(changes := np.flatnonzero(wanted != held)):
                break
            totals = hopes + self._prior
            slot = int(wanted[changes][(totals[wanted[changes]] - totals[held[changes]]).argmax()])
            found = _better(fit, self._alternate(self.fit(states, fit.values)))
            if found is fit and len(changes) > 1:
                found = _better(fit, self._alternate(self._fit_near(fit.values, slot)))
            if found is fit:
                missed.append(slot)
            else:
                fit, hopes = found, None
        return fit


def _better(held: Fit, other: Fit) -> Fit:
    return other if other.score > held.score + _NEGLIGIBLE * (1 + held.outcome.point.cost) else held
