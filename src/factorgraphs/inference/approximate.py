"""The verbs for approximate methods: run an engine over the rows of evidence, and label what it finds."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np

from factorgraphs.arrays import Flags, Floats, spans, starts
from factorgraphs.engines.composite.polish import find_mode
from factorgraphs.engines.estimates import Approximator, Drawn, Estimate, Found, Request, Sources
from factorgraphs.engines.propagation.loopy import Loopy
from factorgraphs.inference.routing import engine_for
from factorgraphs.model import approximations as methods
from factorgraphs.model.accounts import MEASURES, Account
from factorgraphs.model.assignments import Assigned
from factorgraphs.model.evidence import Evidence
from factorgraphs.model.methods import Method
from factorgraphs.model.selection import Selection
from factorgraphs.model.snapshot import Snapshot
from factorgraphs.runtime import limits
from factorgraphs.runtime.budget import Budget
from factorgraphs.runtime.threads import Progress, crew, reporter, thread_count

Result = TypeVar("Result")

_LEAST_GRACE = 2e-3
"""About what any row costs, so a small graph is still solved exactly."""
_REFUTER = methods.BeliefPropagation(schedule="sequential", damping=0, max_iterations=20)


class Approximate:
    """One query. Each method returns arrays with the rows last, and -inf marks a row as impossible."""

    def __init__(
        self,
        snapshot: Snapshot,
        method: Method,
        max_memory: float | None,
        threads: int | None = None,
        progress: Progress = None,
        rng: np.random.Generator | None = None,
    ) -> None:
        self.snapshot, self.method, self._progress = snapshot, method, progress
        self._limits = max_memory, thread_count(threads)
        self._entropy = getattr(method, "seed", 0) if rng is None else int(rng.integers(1 << 63))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_progress": None}

    @property
    def engine(self) -> Approximator[Any]:
        return engine_for(self.snapshot, self.method)(self.snapshot, self.method)

    @property
    def is_real(self) -> bool:
        return self.snapshot.catalog.column_count > 0

    def _over_rows(
        self, evidence: Evidence, needed: Flags, solve: Callable[[Request], Result], in_chunks: bool = False
    ) -> list[tuple[slice, Result]]:
        """Threads take chunks of rows if there are several, and otherwise work within the one."""
        with reporter(self._progress) as report:
            whole = Budget(*self._limits, report if self._progress else None).timed(
                getattr(self.method, "seconds", math.inf)
            )
            length = self.engine.rows_at_once(evidence.rows, whole) if in_chunks and evidence.rows > 1 else 1
            chunks = [slice(first, first + length) for first in range(0, evidence.rows, length)]
            seeds, results, done = (
                np.random.SeedSequence(self._entropy).spawn(len(chunks)),
                {},
                itertools.count(1),
            )
            workers = max(min(whole.threads, len(chunks)), 1)

            def work(i: int, worker: int) -> None:
                budget = whole
                if len(chunks) > 1:
                    budget = whole.silent().share(min(workers / (len(chunks) - i), 1))
                    budget = replace(
                        budget,
                        threads=1,
                        max_memory=limits.allowance(whole.max_memory) / workers,
                        grace=max(whole.grace / len(chunks), _LEAST_GRACE),
                    )
                part = evidence.part(chunks[i]) if evidence.layout else evidence
                part = part.case(0) if part.layout and part.rows == 1 else part
                results[i] = solve(Request(part, needed, budget, seeds[i]))
                (whole.silent() if worker else whole).tick(next(done) / len(chunks))

            with crew(workers, whole.pulse) as run:
                run(work, len(chunks))
            report(1.0)
        self._progress = None
        return [(chunk, results[i]) for i, chunk in enumerate(chunks)]

    def marginals(self, evidence: Evidence, targets: Selection, start: Any = None) -> Estimate:
        """Those of the targets alone."""
        engine, rows = self.engine, evidence.rows
        lengths, needed = self.snapshot.catalog.lengths(), np.zeros(self.snapshot.catalog.count, bool)
        needed[targets.ids] = True
        states = spans(starts(lengths)[targets.ids], lengths[targets.ids])
        limits.require(24.0 * rows * len(states), f"The answer for {rows:,} rows")

        def chosen(array: Floats | None) -> Floats | None:
            return (
                array[states].reshape(len(states), -1)
                if isinstance(array, np.ndarray) and len(states)
                else None
            )

        def solve(request: Request) -> Estimate:
            estimate = engine.marginals(request._replace(start=start))
            messages = None if evidence.layout else estimate.messages
            return replace(
                estimate, probs=chosen(estimate.probs), errors=chosen(estimate.errors), messages=messages
            )

        parts = self._over_rows(evidence, needed, solve, in_chunks=True)
        probs, errors = (
            _column(parts, attrgetter(name), (len(states), rows)) for name in ("probs", "errors")
        )
        return Estimate(
            np.full((len(states), rows), np.nan) if probs is None else probs,
            _column(parts, lambda estimate: estimate.log_z, (rows,)) if rows else np.empty(0),
            self._account(evidence, [(chunk, estimate.account) for chunk, estimate in parts]),
            errors,
            parts[0][1].messages if parts else None,
            Sources([estimate.source for _, estimate in parts], self.method.name) if self.is_real else None,
        )

    def mode(self, evidence: Evidence) -> tuple[Assigned, Floats, Floats, Account]:
        """With the scores, and the bounds on any score. A bound that proves its score best equals it."""
        count = self.snapshot.catalog.count
        find = self.engine.mode if self.is_real else partial(find_mode, self.engine)
        parts = self._over_rows(evidence, np.ones(count, bool), find)
        found: list[Found] = [each for _, each in parts]
        for each in found:
            each.account.exact = each.is_proved
        states = np.array([each.states[:count] for each in found], np.int32).reshape(len(found), count).T
        scores, proved = (
            np.array([each.score for each in found]),
            np.array([each.is_proved for each in found], bool),
        )
        bounds = np.where(proved, scores, [each.bound for each in found])
        values = np.full((self.snapshot.catalog.column_count, len(found)), np.nan)
        for row, each in enumerate(found):
            values[:, row] = np.nan if each.values is None else each.values
        return (
            Assigned(states, values),
            scores,
            bounds,
            self._account(evidence, [(chunk, each.account) for chunk, each in parts]),
        )

    def sample(self, draws: int, evidence: Evidence) -> tuple[Assigned, Floats | None, Floats, Account]:
        """With the weights if there are any, and a log that is -inf for the impossible rows."""
        count, engine = self.snapshot.catalog.count, self.engine
        columns = self.snapshot.catalog.column_count
        limits.require((12.0 * count + 16 * columns) * evidence.rows * draws, f"{draws:,} samples")
        parts = self._over_rows(evidence, np.ones(count, bool), lambda request: engine.sample(draws, request))
        states, logs = np.zeros((count, evidence.rows, draws), np.int32), np.full(evidence.rows, -np.inf)
        weights = np.full((evidence.rows, draws), 1 / max(draws, 1))
        possible: list[tuple[slice, Drawn]] = [(chunk, drawn) for chunk, drawn in parts if drawn]
        values = np.full((columns, evidence.rows, draws), np.nan)
        for chunk, drawn in possible:
            values[:, chunk.start] = np.nan if drawn.values is None else drawn.values
            states[:, chunk.start], logs[chunk] = drawn.states[:count], 0
            weights[chunk] = weights[chunk] if drawn.weights is None else drawn.weights
        account = self._account(evidence, [(chunk, drawn.account) for chunk, drawn in possible])
        is_weighted = any(drawn.weights is not None for _, drawn in possible)
        return Assigned(states, values), weights if is_weighted else None, logs, account

    def refute(self, case: Evidence) -> Floats:
        """-inf if propagating the hard zeros shows a case to be impossible."""
        if self.is_real:
            return np.zeros(1)
        request = Request(case, np.empty(0, bool), Budget(), np.random.SeedSequence(0))
        return np.asarray(Loopy(self.snapshot, _REFUTER).marginals(request).log_z)

    def _account(self, evidence: Evidence, parts: list[tuple[slice, Account]]) -> Account:
        """One for the whole query: plain numbers for a case, and for a batch arrays."""

        def measure(read: Callable[[Account], Any], kind: type = float) -> Any:
            column = _column(parts, read, (evidence.rows,))
            if column is not None and (kind is bool or not np.isnan(column).any()):
                column = column.astype(kind)
            return column if column is None or evidence.layout else column.item()

        kinds = {"exact": bool, "converged": bool, "iterations": int, "skipped": int}
        found = {
            name: measure(attrgetter(name), kinds.get(name, float))
            for name in MEASURES
            if name not in ("log_evidence_bounds", "reason", "caveat")
        }
        lower = measure(lambda account: account.log_evidence_bounds and account.log_evidence_bounds[0])
        upper = measure(lambda account: account.log_evidence_bounds and account.log_evidence_bounds[1])
        found["exact"] = bool(parts and np.all(found["exact"]))
        found["converged"] = found["converged"] if parts else np.ones(evidence.rows, bool)
        found["caveat"] = next((account.caveat for _, account in parts if account.caveat), None)
        if reasons := [(chunk, account.reason) for chunk, account in parts if account.reason]:
            found["reason"] = np.full(evidence.rows, None) if evidence.layout else reasons[0][1]
            for chunk, reason in reasons if evidence.layout else ():
                found["reason"][chunk] = reason
        names = dict.fromkeys(account.method for _, account in parts if account.method)
        bounds = None if lower is None else (lower, upper)
        return Account(method=", ".join(names) or self.method.name, log_evidence_bounds=bounds, **found)


def _column(
    parts: list[tuple[slice, Result]], read: Callable[[Result], Any], shape: tuple[int, ...]
) -> Floats | None:
    """The chunks' values side by side, with NaN for those that have none. None if all have none."""
    values = [(chunk, value) for chunk, part in parts if (value := read(part)) is not None]
    column = np.full(shape, np.nan) if values else None
    for chunk, value in values:
        column[..., chunk] = value  # type: ignore[index]
    return column
