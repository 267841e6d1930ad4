"""The mode of one case: hold what is known, find a start, and descend."""

import math

import numpy as np

from factorgraphs.arrays import Flags, Floats, spans
from factorgraphs.engines.nonlinear.batches import Model
from factorgraphs.engines.nonlinear.chordal import chordal_start, pose_graph
from factorgraphs.engines.nonlinear.constraints import UNMET, Constraints
from factorgraphs.engines.nonlinear.descent import STEP_LIMIT, Outcome, descend
from factorgraphs.engines.nonlinear.graduation import graduate
from factorgraphs.engines.nonlinear.problem import FROZEN, NO_LOSS, Point, Problem, Structure
from factorgraphs.engines.nonlinear.reckoning import measurements, reckon
from factorgraphs.engines.sparse.system import Team
from factorgraphs.errors import ImpossibleEvidence, ModelError
from factorgraphs.model.evidence import Measured
from factorgraphs.model.measurements import BearingRange, Between, LandmarkPosition, PositionFix, Prior
from factorgraphs.model.optimisers import Optimiser
from factorgraphs.model.residuals import for_each
from factorgraphs.runtime.recent import Recent

_TOLERANCES = {100: 1e-15, 1000: 1e-9}
"""For up to so many unknowns, where iterations are cheap."""
_ROUGH, _NUDGE = 0.05, 0.01
_WINDOWS, _LEAST_WINDOW = 40, 10


class Solver:
    """`observed` is of one case. `tolerance` is the default for a large graph."""

    def __init__(
        self,
        model: Model,
        recent: Recent,
        observed: Measured,
        method: Optimiser,
        team: Team,
        tolerance: float,
    ) -> None:
        self.model, self._method, self._team = model, method, team
        state, self.is_held = self._hold(observed)
        is_free = self._by_variable(~self.is_held)
        structure = recent.get(is_free.tobytes(), lambda: Structure(model, is_free))
        self.problem = problem = self._problem(structure)
        self._tolerance = min(
            [tolerance, *(t for size, t in _TOLERANCES.items() if structure.analysis.size <= size)]
        )
        self._tolerance = self._tolerance if method.tolerance is None else method.tolerance
        is_known = ~self._by_variable(np.isnan(state))
        self.constraints = Constraints(problem)
        self.start = problem.at(state if is_known.all() else self._reckon(state, is_known))
        self.initial_cost = self.start.cost
        if title := self.constraints.broken(self.start.state):
            raise ImpossibleEvidence(
                f"Impossible evidence: the variables that are held break the constraint {title}."
            )

    def _by_variable(self, flags: Flags) -> Flags:
        return np.logical_or.reduceat(flags, self.model.column_start[:-1])

    def _reckon(self, state: Floats, is_known: Flags) -> Floats:
        """A vector that is held in part may be reckoned, and must keep that part."""
        return np.where(self.is_held, state, reckon(self.model, state, is_known))

    def _hold(self, observed: Measured) -> tuple[Floats, Flags]:
        model, state = self.model, self.model.guess.copy()
        is_held = np.zeros(len(state), bool)
        for priors in measurements(model, Prior):
            exact = np.concatenate([for_each(f, f.noise.is_exact) for f in priors.factors]).all(axis=1)
            columns = model.columns(priors.ids[exact, 0], priors.domains[0])
            state[columns], is_held[columns] = priors.data()[exact], True
        if not len(columns := observed.columns):
            return state, is_held
        state[columns], is_held[columns] = observed.values[:, 0], True
        if len(clashes := columns[state[columns] != observed.values[:, 0]]):
            raise ImpossibleEvidence(
                f"Impossible evidence: {next(model.catalog.column_names(clashes))} has two values."
            )
        is_partial = self._by_variable(is_held) & self._by_variable(~is_held)
        for reals, ids in model.domains.items():
            if reals.manifold and len(partial := ids[is_partial[ids]]):
                raise ModelError(
                    f"Evidence on {next(model.catalog.names(partial))!r} must give the whole point. "
                    "To hold a part of it, add a residual with zero noise."
                )
        return model.normalised(state), is_held

    def _problem(self, structure: Structure) -> Problem:
        problem, model = Problem(structure, self._team), self.model
        partial = np.flatnonzero(structure.is_free & self._by_variable(self.is_held))
        is_held = self.is_held[spans(model.column_start[partial], model.sizes[partial])]
        problem.frozen[structure.components(partial)[is_held]] = FROZEN
        return problem

    def solve(self) -> Outcome:
        problem, method, here, edges = self.problem, self._method, self.start, pose_graph(self.problem)
        is_near, is_robust = bool(edges), any(part.batch.kind.loss for part in problem.parts)
        here = self.constraints.soften(here.state) if self.constraints.are_live else here
        # A guess that already fits the noise needs no better one. Under a loss, a low cost may mislead.
        if (
            method.initialise
            and (is_robust or problem.structure.rows / 2 < here.cost)
            and here.cost < math.inf
        ):
            problem.widen(NO_LOSS)
            state = chordal_start(problem, here.state, edges) if edges else None
            problem.widen(1)
            if state is not None and (there := problem.at(state)).cost < math.inf:
                there = descend(problem, there, method, True, _ROUGH, 3).point if is_robust else there
                here = problem.lower_of(here, there)
            if self._grows(is_robust):
                here, is_near = problem.lower_of(here, problem.at(self._by_windows(self.start.state))), True
        if not is_near and not self.constraints.are_live:
            self._try_to_determine(here)
        if method.graduated and is_robust:
            here = graduate(problem, here, method, is_near)

        def run(start: Point) -> Outcome:
            return descend(problem, start, method, is_near, self._tolerance, method.max_iterations)

        def settle(start: Point) -> Outcome:
            return self.constraints.meet(start.state, run) if self.constraints.are_live else run(start)

        outcome = settle(here)
        # Zeros and identities are often a point of symmetry, whose slopes lead to a saddle or a maximum.
        is_suspect = self.constraints.are_live or not outcome.iterations or np.isnan(self.model.guess).any()
        is_poor = (
            outcome.point.cost > problem.structure.rows / 2 if outcome.converged else outcome.reason == UNMET
        )
        if method.initialise and is_suspect and is_poor and len(problem.frozen):
            nudged = self._nudged(outcome.point)
            if nudged.cost < math.inf and (other := settle(nudged)).converged:
                return (
                    other
                    if not outcome.converged or other.point.cost < 0.999 * outcome.point.cost
                    else outcome
                )
        return outcome

    def _nudged(self, here: Point) -> Point:
        """A small part of a standard deviation away."""
        problem = self.problem
        diagonal = problem.system.gradient(here.values)[1]
        step = _NUDGE * problem.structure.analysis.noise / np.sqrt(np.where(diagonal > 0, diagonal, 1))
        return problem.at(problem.moved(here.state, step * (problem.frozen == 0)))

    def _try_to_determine(self, here: Point) -> None:
        """A full rank anywhere shows that no variable is always loose, and a damped step cannot tell."""
        problem, system = self.problem, self.problem.system
        if here.cost < math.inf and system.by_cholesky(here.values, problem.frozen):
            problem.is_determined = (
                system.inflations(system.gradient(here.values)[1]).max(initial=0) < STEP_LIMIT
            )

    def _grows(self, is_robust: bool) -> bool:
        """Whether this is a trajectory with landmarks, or with loop closures that may be false."""
        kinds = {type(source.factor) for source in self.model.recognised}
        is_map = is_robust or bool(kinds & {LandmarkPosition, BearingRange})
        return Between in kinds and is_map and not self.constraints.are_live

    def _by_windows(self, state: Floats) -> Floats:
        """Take in the poses as declared, a few at a time, so that each loop closes before much drift."""
        model, is_free = self.model, self.problem.structure.is_free
        poses = np.unique(np.concatenate([edges.ids.ravel() for edges in measurements(model, Between)]))
        times = np.full(len(is_free), len(poses))
        times[poses] = np.arange(len(poses))
        for kind in (LandmarkPosition, BearingRange):
            for seen in measurements(model, kind):
                np.minimum.at(times, seen.ids[:, 1], times[seen.ids[:, 0]])
        is_solved, length = ~is_free | (times == len(poses)), max(len(poses) // _WINDOWS, _LEAST_WINDOW)
        is_solved[poses[0]] |= not (is_solved[poses].any() or any(measurements(model, PositionFix)))
        is_held = is_solved.copy()
        for end in range(length, len(poses), length):
            state, is_solved = self._reckon(state, is_solved), is_solved | (times < end)
            problem = self._problem(Structure(model, is_solved & ~is_held, is_solved))
            Constraints(problem)
            state = descend(problem, problem.at(state), self._method, True, _ROUGH, 20).point.state
            self._team.fraction = 0.5 * (end / len(poses)) ** 2
        return self._reckon(state, is_solved)
