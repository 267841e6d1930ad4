"""Rows with zero noise, by the method of multipliers: each is a stiff residual, shifted until it is met."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from factorgraphs.arrays import Flags, Floats
from factorgraphs.engines.nonlinear.descent import Outcome
from factorgraphs.engines.nonlinear.problem import Part, Point, Problem
from factorgraphs.errors import ImpossibleEvidence, listing
from factorgraphs.model.wiring import connected

_FIRST, _RIGID = 10.0, 1e8
"""The weight of a constraint against the firmest other factor: at first, and in a covariance."""
_MET, _PLAIN, _ROUNDS = 1e-11, 1e-9, 40
_FINE = 1e-8
"""The miss that is aimed at, in standard deviations of the firmest other factor."""
UNMET = "the constraints were not met"


def _rows(part: Part, values: Floats) -> Floats:
    """For each factor, its residuals and then the columns of its Jacobian."""
    return part.table(values)[:, 1:].reshape(len(part.numbers), -1, part.batch.height)


class Constraints:
    """Constraints among held variables alone are only checked."""

    def __init__(self, problem: Problem) -> None:
        self._problem, is_free = problem, problem.structure.is_free
        self._parts = {i: part for i, part in enumerate(problem.parts) if part.batch.kind.has_constraints}
        self._is_live: dict[int, Any] = {
            i: is_free[part.batch.ids[part.numbers]].any(axis=1) for i, part in self._parts.items()
        }
        self._is_exact = {i: part.batch.is_exact[part.numbers] for i, part in self._parts.items()}
        self.are_live = any(live.any() for live in self._is_live.values())
        self._units: dict[int, Floats] = {}
        self.weigh(0)

    def weigh(self, weight: float, shifts: dict[int, Floats] | None = None) -> None:
        """Each row is scaled by the weight, in its unit."""
        for i, (batch, _, inputs, _) in self._parts.items():
            scales = np.where(
                self._is_exact[i], weight * self._units.get(i, 1) * self._is_live[i][:, None], 1
            )
            own, rows = inputs.own.copy(), [row for row, _ in batch.kind.entries]
            own[:, -batch.height - len(rows) : -batch.height] *= scales[:, rows]
            own[:, -batch.height :] = scales * shifts[i] if shifts else 0
            self._problem.parts[i] = self._parts[i]._replace(inputs=inputs._replace(own=own))

    def _misses(self, state: Floats) -> tuple[dict[int, Floats], dict[int, Floats]]:
        """How far each exact row is from zero, and how long its gradient is."""
        values, misses, slopes = self._problem.values_at(state, self._parts.values()), {}, {}
        for i, part in self._parts.items():
            table = _rows(part, values)
            misses[i], slopes[i] = table[:, 0] * self._is_exact[i], np.linalg.norm(table[:, 1:], axis=1)
            slopes[i][~(slopes[i] > 0)] = 1
        self._problem.spare.append(values)
        return misses, slopes

    def _sizes(self, state: Floats) -> dict[int, Floats]:
        """What each factor's rounding grows with: the largest number among its own variables."""
        sizes = 1 + np.maximum.reduceat(abs(state), self._problem.structure.model.column_start[:-1])
        return {i: sizes[p.batch.ids[p.numbers]].max(axis=1, keepdims=True) for i, p in self._parts.items()}

    def broken(self, state: Floats) -> str | None:
        """The title of a constraint that the held variables break."""
        if not self._parts:
            return None
        (misses, slopes), sizes = self._misses(state), self._sizes(state)
        for i, part in self._parts.items():
            is_broken = (abs(misses[i]) > slopes[i] * (_PLAIN + _MET * sizes[i])).any(
                axis=1
            ) & ~self._is_live[i]
            if is_broken.any():
                return part.batch.title(int(part.numbers[is_broken.argmax()]))
        return None

    def _gathered(self, i: int, vector: Floats) -> Floats:
        """From a vector like a step, a row like each factor's gradient. Held variables give zeros."""
        part, structure, blocks = self._parts[i], self._problem.structure, []
        for ids, reals in zip(part.batch.ids[part.numbers].T, part.batch.kind.domains, strict=True):
            blocks.append(block := np.zeros((len(ids), reals.freedom)))
            is_free = structure.is_free[ids]
            block[is_free] = vector[structure.components(ids[is_free])].reshape(-1, reals.freedom)
        return np.concatenate(blocks, axis=1)

    def _spread(self, diagonal: Floats) -> dict[int, Floats]:
        """For each factor, the largest diagonal among the variables that constraints tie it to."""
        scopes = {i: part.batch.ids[part.numbers] for i, part in self._parts.items()}
        ends = np.concatenate([ids.ravel() for ids in scopes.values()])
        firsts = np.concatenate([ids[:, 0].repeat(ids.shape[1]) for ids in scopes.values()])
        count = len(self._problem.structure.is_free)
        labels = connected(firsts, ends, count)
        largest = np.zeros(count)
        for i, ids in scopes.items():
            np.maximum.at(largest, labels[ids[:, 0]], self._gathered(i, diagonal).max(axis=1))
        return {i: largest[labels[ids[:, 0]]] for i, ids in scopes.items()}

    def _measure(self, state: Floats, is_local: bool) -> Floats:
        """Choose units in which a weight of one matches the firmest other factor. Returns their diagonal.

        A descent takes the firmest that constraints tie it to, since it would crawl along a stiffer curve.
        """
        self.weigh(0)
        diagonal = self._problem.system.gradient(self._problem.at(state).values)[1]
        firmest = math.sqrt(diagonal.max(initial=0)) or 1
        near = self._spread(diagonal) if is_local else dict.fromkeys(self._parts, np.zeros(1))
        for i, slopes in self._misses(state)[1].items():
            self._units[i] = np.where(near[i] > 0, np.sqrt(near[i]), firmest)[:, None] / slopes
        return np.where(diagonal > 0, diagonal, firmest**2)

    def soften(self, state: Floats) -> Point:
        """As firm as the firmest other factor, for the search for a start."""
        self._measure(state, is_local=True)
        self.weigh(1)
        return self._problem.at(state)

    def meet(self, state: Floats, descend: Callable[[Point], Outcome]) -> Outcome:
        self._measure(state, is_local=True)
        shifts = {i: np.zeros(flags.shape) for i, flags in self._is_exact.items()}
        weight, before, iterations = _FIRST, math.inf, 0
        for _ in range(_ROUNDS):
            self.weigh(weight, shifts)
            outcome = descend(self._problem.at(state))
            state, iterations = outcome.point.state, iterations + outcome.iterations
            (misses, slopes), sizes = self._misses(state), self._sizes(state)
            relative = {i: abs(misses[i] / slopes[i] / sizes[i]) * self._is_live[i][:, None] for i in misses}
            worst = max(each.max() for each in relative.values())
            is_fine = all(
                abs(misses[i] * self._units[i])[self._is_live[i]].max(initial=0) <= _FINE for i in misses
            )
            if ((is_met := worst <= _MET) and (is_fine or worst > before / 2)) or weight > _RIGID:
                break
            rise, before = 10 if worst > before / 20 else 2, worst
            weight, shifts = weight * rise, {i: (shifts[i] + misses[i]) / rise**2 for i in shifts}
        if outcome.converged and worst > max(_PLAIN, 0.99 * before):
            self._refuse_if_linear(state, {i: each > 1e-6 * worst for i, each in relative.items()})
        self.weigh(0)
        outcome = outcome._replace(point=self._problem.at(state), iterations=iterations)
        return outcome if is_met else outcome._replace(converged=False, reason=UNMET)

    def _refuse_if_linear(self, state: Floats, are_missed: dict[int, Flags]) -> None:
        """Linear rows have no other minimum, so if they are missed at this one they cannot be met."""
        problem, titles = self._problem, []
        far = problem.moved(
            state, (1 + abs(state).max()) * problem.structure.analysis.noise * (problem.frozen == 0)
        )
        ends = [problem.values_at(each, self._parts.values()) for each in (state, far, 2 * state - far)]
        for i, part in self._parts.items():
            first, *others = (_rows(part, values)[:, 1:].swapaxes(1, 2)[are_missed[i]] for values in ends)
            if any((first != other).any() for other in others):
                return
            titles += [part.batch.title(int(n)) for n in part.numbers[are_missed[i].any(axis=1)][:20]]
        raise ImpossibleEvidence(
            f"Impossible evidence: no values satisfy {listing(titles)}, whose noise is zero."
        )

    def stiffen(self, state: Floats) -> tuple[Floats, float]:
        """Make them rigid. Returns the diagonal without them, and the log of their normaliser.

        That is NaN if some follow from the others, which leaves their product with no density.
        """
        diagonal = self._measure(state, is_local=False)
        problem, volumes, units = self._problem, [], []
        for weight in (_RIGID / 10, _RIGID):  # Each independent row makes the posterior ten times narrower.
            self.weigh(weight)
            values = problem.at(state).values
            problem.system.factorise(values, problem.frozen, diagonal, 0)
            volumes.append(np.log10(problem.system.pivots()).sum())
        for i, part in self._parts.items():  # A row on held components alone is only checked.
            slopes = _rows(part, values)[:, 1:]
            is_loose = self._gathered(i, 1.0 * (problem.frozen == 0))[..., None]
            units.append(self._units[i][self._is_exact[i] & (slopes * is_loose).any(axis=1)])
        logs = np.log(_RIGID * np.concatenate(units) / math.sqrt(2 * math.pi))
        return diagonal, float(logs.sum()) if volumes[1] - volumes[0] > len(logs) - 0.5 else math.nan
