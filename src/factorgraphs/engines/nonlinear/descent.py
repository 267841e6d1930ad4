"""The loop that all optimisers share, and the three ways to propose a step."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Floats
from factorgraphs.engines.nonlinear.problem import Point, Problem
from factorgraphs.engines.sparse.system import SINGULAR
from factorgraphs.model.optimisers import Dogleg, GaussNewton, LevenbergMarquardt, Optimiser

STEP_LIMIT = 1e13
"""The inflation up to which a Cholesky step keeps about three digits. Later steps make up for the rest."""
_SLIGHT_DAMPING = 1e-16
_CONTRACTION = 0.05
"""An old factor serves for as long as each step promises at most this share of what the last one gained."""
_MOST_TRIES = 40
FEW_UNKNOWNS = 1000
"""Scaling by the largest diagonal so far keeps a fit off plateaus, but holds back a map's far points."""
_USUAL_DAMPING, _CAUTIOUS_DAMPING = 1e-4, 1e3
_VANISHED, _ON_A_PLATEAU = 1e-20, "a variable has lost all effect on the cost"
_NEGLIGIBLE, _NOT_WORTH_IT = 1e-10, "a step would lower the cost by less than the tolerance"
"""A step that promises this is about 1e-5 standard deviations long. Without it, the factor still serves."""


class Outcome(NamedTuple):
    point: Point
    iterations: int
    converged: bool
    reason: str


class _Stepper(ABC):
    """A proposal is a step and the fall in cost that the linear model promises for it."""

    is_full = True
    """Whether the latest proposal was the whole Gauss-Newton step."""

    def __init__(self, problem: Problem, damping: float) -> None:
        self.problem, self.system, self._damping = problem, problem.system, damping
        self.peak = np.zeros(problem.structure.analysis.size)
        """The largest diagonal so far."""
        self._newton: Floats | None = None

    def arrive(self, point: Point) -> bool:
        """False if a derivative is not finite."""
        self._point, self.values, self._newton = point, point.values, None
        self.slopes, self.diagonal = self.system.gradient(point.values)
        np.maximum(self.peak, self.diagonal, out=self.peak)
        scale = self.peak if len(self.peak) <= FEW_UNKNOWNS else self.diagonal
        self.scale = np.where(scale > 0, scale, 1)
        return bool(self.diagonal.max(initial=0) < math.inf)

    def damped(self, damping: float) -> tuple[Floats, float]:
        """A singular system is damped a little in any case."""
        weights = damping * self.scale
        inflation = self.system.factorise(
            self.values, weights + self.problem.frozen, self.diagonal, STEP_LIMIT
        )
        if not damping:
            self.problem.is_determined, self.system.label = inflation <= STEP_LIMIT, (self._point, inflation)
        if not inflation < SINGULAR and damping < 1e-12:
            return self.damped(1e-12)
        step = -self.system.solve(self.slopes)
        return step, float(step @ (weights * step - self.slopes)) / 2

    def newton(self) -> Floats:
        if self._newton is None:
            self._newton = self.damped(0)[0]
        return self._newton

    @abstractmethod
    def propose(self) -> tuple[Floats, float]: ...

    @abstractmethod
    def learn(self, ratio: float) -> None:
        """From the share of its promise that the latest step kept."""


class _Shortening(_Stepper):
    _length = 1.0

    def propose(self) -> tuple[Floats, float]:
        step, length, self.is_full = self.newton(), self._length, self._length == 1
        return length * step, -float(self.slopes @ step) * length * (1 - length / 2)

    def learn(self, ratio: float) -> None:
        self._length = min(4 * self._length, 1) if ratio > 0 else self._length / 3


class _Damping(_Stepper):
    """Marquardt's scaling, with Nielsen's rule."""

    _rise = 2.0

    def propose(self) -> tuple[Floats, float]:
        self.is_full = self._damping == 0
        self._step, promise = self.damped(self._damping)
        self._promise = promise
        return self._step, promise

    def learn(self, ratio: float) -> None:
        if ratio > 0:
            self._damping *= max(0.1 if abs(ratio - 1) < 0.02 else 1 / 3, 1 - (2 * min(ratio, 1) - 1) ** 3)
            self._damping, self._rise = self._damping * (self._damping > _SLIGHT_DAMPING), 2.0
        elif self._damping:
            self._damping, self._rise = self._damping * self._rise, 2 * self._rise
        else:  # About the damping that halves this step.
            self._damping = 2 * self._promise / max(float(self._step @ (self.scale * self._step)), 1e-300)


class _Bending(_Stepper):
    _radius = math.inf

    def propose(self) -> tuple[Floats, float]:
        roots = np.sqrt(self.scale + self.problem.frozen)
        step = self.newton()
        self.is_full = bool(np.linalg.norm(roots * step) <= self._radius)
        if not self.is_full:
            steepest = -self.slopes / roots**2
            corner = (
                roots * steepest * -(self.slopes @ steepest) / self.system.curvature(self.values, steepest)
            )
            leg, room = roots * step - corner, self._radius**2 - corner @ corner
            if room > 0:
                along = room / (corner @ leg + math.sqrt((corner @ leg) ** 2 + room * (leg @ leg)))
                step = (corner + along * leg) / roots
            else:
                step = corner * self._radius / np.linalg.norm(corner) / roots
        self._length = float(np.linalg.norm(roots * step))
        return step, -float(self.slopes @ step) - self.system.curvature(self.values, step) / 2

    def learn(self, ratio: float) -> None:
        if ratio > 0.75:
            self._radius = max(self._radius, 3 * self._length)
        elif not ratio > 0.25:
            self._radius = self._length / (2 if ratio > 0 else 4)


_STEPPERS: dict[type, type[_Stepper]] = {
    GaussNewton: _Shortening,
    LevenbergMarquardt: _Damping,
    Dogleg: _Bending,
}


def descend(
    problem: Problem, here: Point, method: Optimiser, is_near: bool, tolerance: float, most: int
) -> Outcome:
    """No step raises the cost. `is_near` says that undamped steps are worth trying at once."""
    kind = next(_STEPPERS[each] for each in type(method).__mro__ if each in _STEPPERS)
    outcome = _attempt(kind(problem, 0.0 if is_near else _USUAL_DAMPING), here, tolerance, most)
    if outcome.reason == _ON_A_PLATEAU and outcome.iterations < most:  # A bold step went too far.
        again = _attempt(
            _Damping(problem, _CAUTIOUS_DAMPING), problem.at(here.state), tolerance, most - outcome.iterations
        )
        iterations = outcome.iterations + again.iterations
        return min(outcome, again, key=lambda each: each.point.cost)._replace(iterations=iterations)
    return outcome


def _attempt(stepper: _Stepper, start: Point, tolerance: float, most: int) -> Outcome:
    problem = stepper.problem
    if start.cost == math.inf or not stepper.arrive(start):
        problem.refuse_values(start, "at the initial values")
    outcome = _iterate(stepper, start, tolerance, most)
    here = outcome.point
    if not outcome.converged or here.cost <= _VANISHED * start.cost:
        return outcome
    if (stepper.diagonal < _VANISHED * stepper.peak).any():
        return outcome._replace(converged=False, reason=_ON_A_PLATEAU)
    if tolerance < 1e-12 and stepper.arrive(here):  # The cost shows half the digits that its slope does.
        there = problem.at(problem.moved(here.state, stepper.newton()))
        return (
            outcome._replace(point=there)
            if there.cost <= min(here.cost * (1 + 1e-14), start.cost)
            else outcome
        )
    return outcome


def _iterate(stepper: _Stepper, here: Point, tolerance: float, most: int) -> Outcome:
    problem = stepper.problem
    first_cost, fall, may_reuse = here.cost, math.inf, False
    # One large value or residual can make a useful step look like rounding, so try on where that is cheap.
    patience = _MOST_TRIES if len(stepper.peak) <= FEW_UNKNOWNS else 2
    with np.errstate(all="ignore"):
        for iteration in range(most):
            if here.cost <= 1e-40 * min(first_cost, 1) or not stepper.slopes.any():
                return Outcome(here, iteration, True, "the cost has no slope")
            for attempt in range(_MOST_TRIES):
                if is_reused := may_reuse and not attempt:
                    step = -problem.system.solve(stepper.slopes)
                    promise = -float(stepper.slopes @ step) / 2
                    is_reused = promise <= max(_CONTRACTION * fall, tolerance * here.cost)
                if not is_reused:
                    step, promise = stepper.propose()
                    if stepper.is_full and promise <= min(tolerance * here.cost, _NEGLIGIBLE):
                        return Outcome(here, iteration, True, _NOT_WORTH_IT)
                if not attempt:
                    is_settled = (
                        promise <= 1e-8 * here.cost or abs(step).max() <= 1e-10 * abs(here.state).max()
                    )
                there = problem.at(problem.moved(here.state, step))
                ratio = (here.cost - there.cost) / promise if promise > 0 else -1
                if not is_reused:
                    stepper.learn(ratio)
                if there.cost < here.cost:
                    break
                problem.spare.append(there.values)
                if stepper.is_full and promise <= tolerance * here.cost:
                    return Outcome(here, iteration, True, _NOT_WORTH_IT)
                if not promise > 1e-15 * here.cost or (is_settled and attempt > patience):
                    break
            if not there.cost < here.cost:
                reason = "rounding hides any lower cost" if is_settled else "no step lowers the cost"
                return Outcome(here, iteration, bool(is_settled), reason)
            fall, here = here.cost - there.cost, problem.lower_of(here, there)
            # While a damped step keeps its promise, a small fall may be due to the damping alone.
            if max(fall, promise if stepper.is_full else 0) <= tolerance * here.cost and (
                stepper.is_full or ratio < 0.95
            ):
                return Outcome(
                    here, iteration + 1, True, "a step lowered the cost by less than the tolerance"
                )
            if not stepper.arrive(here):
                problem.refuse_values(here, f"after {iteration + 1:,} iterations")
            may_reuse = stepper.is_full and abs(ratio - 1) < 0.1
            done = math.log(min(fall / max(here.cost, 1e-300), 1)) / math.log(min(max(tolerance, 1e-16), 0.5))
            problem.team.fraction = max(problem.team.fraction, (iteration + 1) / most, 0.9 * min(done, 1))
    return Outcome(here, most, False, "it reached max_iterations")
