"""The verbs on nonlinear graphs: solve each row of the evidence, and label what is found."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from factorgraphs.arrays import Floats, Ints, Ragged, singletons
from factorgraphs.engines.discrete.execution import Resources
from factorgraphs.engines.nonlinear.batches import Model
from factorgraphs.engines.nonlinear.descent import Outcome
from factorgraphs.engines.nonlinear.laplace import Normal, check_mode
from factorgraphs.engines.nonlinear.linear import solve_linear
from factorgraphs.engines.nonlinear.problem import Structure
from factorgraphs.engines.nonlinear.solver import Solver
from factorgraphs.engines.sparse.system import teamwork
from factorgraphs.errors import ImpossibleEvidence, ModelError, TooLarge
from factorgraphs.inference.beliefs import refuse_messages
from factorgraphs.model.accounts import Account
from factorgraphs.model.assignments import Assigned, Samples, Solution
from factorgraphs.model.evidence import Evidence
from factorgraphs.model.optimisers import Laplace, Optimiser
from factorgraphs.model.posterior import Posterior
from factorgraphs.model.selection import Selection
from factorgraphs.model.snapshot import Snapshot
from factorgraphs.runtime import limits
from factorgraphs.runtime.budget import Budget
from factorgraphs.runtime.recent import Recent
from factorgraphs.runtime.threads import reporter, thread_count
from factorgraphs.structure.outline import Outline
from factorgraphs.structure.search import follow_order

_FOR_MODES, _FOR_COVARIANCES = 1e-6, 1e-9
"""The default tolerances."""


class _Row(NamedTuple):
    found: Any
    outcome: Outcome
    initial_cost: float


class Nonlinear:
    """One query. It also answers a posterior's later questions."""

    def __init__(
        self,
        snapshot: Snapshot,
        method: Laplace | Optimiser,
        evidence: Evidence,
        resources: Resources,
        flags: bool,
    ) -> None:
        self._snapshot, self._evidence, self._resources, self._flags = snapshot, evidence, resources, flags
        self._optimiser = method.optimiser if isinstance(method, Laplace) else method
        self._modes: list[Outcome | None] = []

    @property
    def _model(self) -> Model:
        return _model_of(self._snapshot)

    def _rows(self, read: Callable[[Solver, Outcome], Any], tolerance: float) -> list[_Row | None]:
        """None for a row that is impossible. The modes are kept for later questions."""
        evidence, resources, recent = (
            self._evidence,
            self._resources,
            self._snapshot.derived.get(Solver, Recent),
        )
        rows: list[_Row | None] = []
        with reporter(resources.progress) as report:
            shown = (lambda part: report((len(rows) + part) / evidence.rows)) if resources.progress else None
            with teamwork(Budget(resources.max_memory, thread_count(resources.threads), shown)) as team:
                for row in range(evidence.rows):
                    observed, team.fraction = evidence.case(row).measured, 0
                    try:
                        solver = Solver(self._model, recent, observed, self._optimiser, team, tolerance)
                        if self._modes and (mode := self._modes[row]):
                            outcome = mode._replace(point=solver.problem.at(mode.point.state))
                        else:
                            outcome = solver.solve()
                    except ImpossibleEvidence as error:
                        if not evidence.layout:
                            raise
                        if not self._flags:
                            raise ImpossibleEvidence(
                                f"{evidence.layout.row_name(row)}: {error}", rows=[row]
                            ) from None
                        rows.append(None)
                        continue
                    rows.append(_Row(read(solver, outcome), _brief(outcome), solver.initial_cost))
            report(1.0)
        self._keep([row and row.outcome for row in rows])
        return rows

    def _keep(self, modes: list[Outcome | None]) -> None:
        self._modes, self._resources = modes, Resources(self._resources.max_memory, self._resources.threads)

    def _stack(self, rows: list[_Row | None], read: Callable[[Any], Any], *shape: int) -> Floats:
        """With the rows as the second axis."""
        out = np.full((shape[0], len(rows), *shape[1:]), np.nan)
        for i, row in enumerate(rows):
            out[:, i] = read(row.found) if row else np.nan
        return out

    def _account(self, name: str, rows: list[_Row | None]) -> Account:
        def column(read: Callable[[_Row], Any], missing: Any) -> Any:
            cells = [read(row) if row else missing for row in rows]
            return (
                np.array(cells, object if isinstance(missing, str) else type(missing))
                if self._evidence.layout
                else cells[0]
            )

        return Account(
            method=name,
            converged=column(lambda row: row.outcome.converged, True),
            iterations=column(lambda row: row.outcome.iterations, 0),
            reason=column(lambda row: row.outcome.reason, "the evidence is impossible"),
            cost=column(lambda row: row.outcome.point.cost, math.inf),
            initial_cost=column(lambda row: row.initial_cost, math.inf),
        )

    def _assigned(self, values: Floats) -> Assigned:
        return Assigned(np.zeros((self._snapshot.catalog.count, *values.shape[1:]), np.int32), values)

    def mode(self, chosen: Selection) -> Solution:
        model = self._model

        def read(solver: Solver, outcome: Outcome) -> Floats:
            check_mode(solver, outcome)
            return model.normalised(outcome.point.state)

        if len(chosen.ids) < model.catalog.count:
            raise ModelError(
                "over= needs an exact method. Under Laplace, the mean of any variables is their mode."
            )
        rows = self._rows(read, _FOR_MODES)
        scores = np.array([model.log_scale - row.outcome.point.cost if row else -np.inf for row in rows])
        best, account = (
            self._assigned(self._stack(rows, np.asarray, len(model.guess))),
            self._account(self._optimiser.name, rows),
        )
        return Solution(
            chosen, best, scores, account, self._evidence.layout, np.where(scores > -np.inf, np.inf, scores)
        )

    def marginals(self, targets: Selection) -> Posterior:
        model = self._model

        def read(solver: Solver, outcome: Outcome) -> tuple[Floats, float]:
            normal = Normal(solver, outcome)
            return normal.moments(singletons(targets.ids)), normal.log_evidence

        length = int((1 + model.sizes + model.freedoms**2)[targets.ids].sum())
        limits.require(32.0 * length * self._evidence.rows, "The answer")
        rows = self._rows(read, _FOR_COVARIANCES)
        numbers, logs = (
            self._stack(rows, lambda found: found[0], length),
            [r.found[1] if r else -np.inf for r in rows],
        )
        return Posterior(
            targets, numbers, np.array(logs), self._account(Laplace.name, rows), self._evidence.layout, self
        )

    def linear_marginals(self, targets: Selection, name: str) -> Posterior | None:
        """Exact, for one case of a linear graph. None where the general engine must do it."""
        resources, recent = self._resources, self._snapshot.derived.get(Solver, Recent)
        with contextlib.suppress(TooLarge), reporter(resources.progress) as report:
            with teamwork(Budget(resources.max_memory, thread_count(resources.threads), report)) as team:
                solver = Solver(self._model, recent, self._evidence.measured, self._optimiser, team, 0)
                if not (outcome := solve_linear(solver)):
                    return None
                team.fraction, normal = 0.5, Normal(solver, outcome, None)
                numbers = normal.moments(singletons(targets.ids))[:, None]
            report(1.0)
            self._keep([_brief(outcome)])
            return Posterior(targets, numbers, np.array([normal.log_evidence]), name, None, self)
        return None

    def sample(self, everything: Selection, count: int, rng: np.random.Generator) -> Samples:
        columns = len(self._model.guess)
        limits.require(40.0 * columns * count * self._evidence.rows, f"{count:,} samples")
        rows = self._rows(lambda *solved: Normal(*solved).sample(count, rng), _FOR_COVARIANCES)
        drawn = self._assigned(self._stack(rows, np.asarray, columns, count))
        return Samples(everything, drawn, self._account(Laplace.name, rows), self._evidence.layout)

    def joints(self, scopes: Ints) -> Floats:
        model, lists = self._model, Ragged(scopes.shape[1] * np.arange(len(scopes) + 1), scopes.ravel())
        length = int((1 + model.sizes[scopes].sum(axis=1) + model.freedoms[scopes].sum(axis=1) ** 2).sum())
        limits.require(32.0 * length * self._evidence.rows, "The joint")
        rows = self._rows(lambda *solved: Normal(*solved).moments(lists), _FOR_COVARIANCES)
        return self._stack(rows, np.asarray, length)

    def switches(self, variable: int) -> Ints:
        return np.empty(0, np.int64)

    def message(self, *_: Any) -> NoReturn:
        refuse_messages()

    belief = message


def _model_of(snapshot: Snapshot) -> Model:
    return snapshot.derived.get(Model, lambda: Model(snapshot))


def _brief(outcome: Outcome) -> Outcome:
    return outcome._replace(point=outcome.point._replace(values=np.empty(0)))


def outline(snapshot: Snapshot, observed: Ints, max_memory: float | None) -> Outline:
    model = _model_of(snapshot)
    is_free = ~np.isin(np.arange(snapshot.catalog.count), observed)
    structure, scopes = Structure(model, is_free), snapshot.wiring.scopes
    order = np.append(structure.free[structure.analysis.tree.order], np.flatnonzero(~is_free))
    tree = follow_order(scopes.where(is_free[scopes.items]), -model.freedoms, order)
    return Outline(
        tree, is_free, -model.freedoms, structure.memory, tree.work, Budget(max_memory).fits(structure.memory)
    )
