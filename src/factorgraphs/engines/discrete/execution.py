"""Run a planner's programs over the rows of some evidence, in lanes and on threads."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from factorgraphs.arrays import Floats
from factorgraphs.engines.discrete.analysis import Analysis
from factorgraphs.engines.discrete.memory import Memory, Rows, allocate
from factorgraphs.engines.discrete.planner import Planner, Schedule
from factorgraphs.engines.discrete.propagation import propagate
from factorgraphs.engines.discrete.traceback import Collected
from factorgraphs.errors import TooLarge
from factorgraphs.model.evidence import NO_SOFT, Evidence
from factorgraphs.runtime import limits
from factorgraphs.runtime.kernels import count_query, ready
from factorgraphs.runtime.threads import DONE, STOP, Progress, new_pulse, run_workers, thread_count

Visitor: TypeAlias = Callable[[Collected, Analysis, int, int], None]
"""Called after each inward pass, with the first row that its lanes hold and the number of rows."""

_LONG_WORK = 2e7
"""Enough entries to take a noticeable time, during which Ctrl-C should work."""
_TASK_WORK = 2e6
_CACHE_BYTES = 4e6
_LANE_SPEEDUP = 3


@dataclass(frozen=True, slots=True)
class Resources:
    max_memory: float | None = None
    threads: int | None = None
    progress: Progress = None


def begin_query(threads: int | None, progress: Progress, max_memory: float | None = None) -> Resources:
    count_query()
    return Resources(max_memory, None if threads is None else thread_count(threads), progress)


class Run:
    """One query. Afterwards `log_z` has an entry for each row, and `probs` a column."""

    def __init__(
        self, planner: Planner, evidence: Evidence, resources: Resources, visit: Visitor | None = None
    ) -> None:
        self._planner, self._evidence, self._resources, self._visit = planner, evidence, resources, visit
        rows, entries = evidence.rows, int(planner.answer_start[-1])
        if rows > 1:
            limits.require(8 * rows * entries, f"The answer for {rows:,} rows")
        self.log_z: Floats = np.zeros(rows)
        self.probs: Floats = np.empty((entries, rows))
        try:
            if evidence.layout is None:
                self._run_single()
            elif rows:
                self._run_batch()
        except MemoryError:
            raise TooLarge(
                "The process ran out of memory. A lower max_memory may find a leaner way."
            ) from None

    def _run_single(self) -> None:
        schedules = self._planner.schedule_case(self._evidence, self._resources.max_memory)
        work = sum([schedule.analysis.work for schedule in schedules])
        if work < _LONG_WORK and not callable(self._resources.progress):
            self._run_case(schedules, self._evidence, 0, new_pulse())
        else:
            passes = 2 if len(self.probs) else 1
            run_workers(
                lambda pulse: self._run_case(schedules, self._evidence, 0, pulse),
                1,
                passes * work + 1,
                self._resources.progress,
            )

    def _run_case(self, schedules: list[Schedule], case: Evidence, row: int, pulse: Floats) -> None:
        self.log_z[row] = -np.inf
        for schedule in schedules:
            self._run_rows(schedule, allocate(schedule.program), case, 0, 1, row, pulse)

    def _run_batch(self) -> None:
        planner, evidence, max_memory = self._planner, self._evidence, self._resources.max_memory
        shared = planner.for_columns(evidence.touched())
        lanes = self._lanes(shared)
        cost = shared.work / (_LANE_SPEEDUP if lanes > 1 else 1)
        if not lanes or cost > planner.planning_cost:
            parts = planner.analyse_case(evidence.case(evidence.rows // 2), max_memory)
            if not lanes or cost > planner.planning_cost + sum(part.work for part in parts):
                self._run_row_by_row(max((part.memory for part in parts), default=1))
                return
        schedule = planner.schedule_lanes(shared, lanes)
        span = lanes * max(1, int(_TASK_WORK / (lanes * shared.work + 1)))
        firsts = itertools.count(0, span)

        def worker(pulse: Floats) -> None:
            memory = allocate(schedule.program)
            while (first := next(firsts)) < evidence.rows and not pulse[STOP]:
                self._run_rows(schedule, memory, evidence, first, min(first + span, evidence.rows), 0, pulse)

        if (
            evidence.rows <= span
            and lanes * shared.work < _LONG_WORK
            and not callable(self._resources.progress)
        ):
            worker(new_pulse())
            return
        workers = min(self._workers(shared.memory * lanes), -(-evidence.rows // span))
        total = evidence.rows * (shared.work + 1) * (2 if len(self.probs) else 1)
        run_workers(worker, workers, total, self._resources.progress)

    def _lanes(self, analysis: Analysis) -> int:
        """How many rows to compute together; 0 if not even one fits. The thread count has no say in it."""
        for lanes in (64, 32, 16, 8, 1):
            wasteful = lanes > 2 * self._evidence.rows or (
                lanes > 8 and analysis.memory * lanes > _CACHE_BYTES
            )
            if not wasteful and analysis.fits(self._resources.max_memory, lanes):
                return lanes
        return 0

    def _workers(self, memory_each: float) -> int:
        threads = thread_count(self._resources.threads)
        room = limits.allowance(self._resources.max_memory, threads * memory_each) / memory_each
        return max(1, int(min(threads, room)))

    def _run_row_by_row(self, memory_each: float) -> None:
        """Plan each row for its own evidence. A row too large for one worker's share waits to run alone."""
        evidence, max_memory = self._evidence, self._resources.max_memory
        workers = self._workers(memory_each)
        rows, large = itertools.count(), []

        def run_row(row: int, allowed: float | None, pulse: Floats) -> None:
            case, done = evidence.case(row), pulse[DONE]
            schedules = self._planner.schedule_case(case, max_memory)
            if all(schedule.analysis.fits(allowed) for schedule in schedules):
                self._run_case(schedules, case, row, pulse)
            else:
                large.append(row)
            pulse[DONE] = done + 1e18

        def worker(pulse: Floats) -> None:
            while (row := next(rows)) < evidence.rows and not pulse[STOP]:
                run_row(row, limits.allowance(max_memory) / workers, pulse)

        def straggler(pulse: Floats) -> None:
            for row in itertools.takewhile(lambda _: not pulse[STOP], sorted(large)):
                run_row(row, max_memory, pulse)

        # A row counts for far more than the entries that its kernels report, so progress is in rows.
        run_workers(worker, workers, evidence.rows * 1e18, self._resources.progress)
        if large:
            run_workers(straggler, 1, len(large) * 1e18, None)

    def _run_rows(
        self,
        schedule: Schedule,
        memory: Memory,
        evidence: Evidence,
        first: int,
        stop: int,
        shift: int,
        pulse: Floats,
    ) -> None:
        analysis, program = schedule.analysis, schedule.program
        tables, lanes = self._planner.tables, program.lanes
        rows = Rows(
            evidence.variables, evidence.codes, evidence.soft or NO_SOFT, self.log_z, self.probs, shift
        )
        run = ready(propagate, (stop - first + lanes) * (15 * analysis.work + 50 * len(program.operands)))
        always_logs = self._planner.question.maximised is not None
        row, logs, failures = first, always_logs, 0
        while row < stop and not pulse[STOP]:
            end = min(row + lanes, stop) if self._visit or logs != always_logs else stop
            values = tables.logs if logs else tables.values
            reached = run(program, values, logs, memory, rows, row, end, pulse)
            self.log_z[row + shift : reached + shift] += schedule.log_scale(logs)
            if reached == end and self._visit and not pulse[STOP]:
                collected = Collected(program, values, logs, memory, analysis.tree, analysis.reduced.domains)
                self._visit(collected, analysis, row + shift, end - row)
            if not logs:  # Where block after block needs logs, so will the rest.
                failures = (reached < end) + (failures if reached == row else 0)
            always_logs |= failures > 1
            row, logs = reached, always_logs or reached < end
