"""Run the slices of a dynamic graph over rows of evidence."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from factorgraphs.arrays import Floats, starts
from factorgraphs.engines.chains.slices.layout import Interface, Layout
from factorgraphs.engines.chains.slices.linear import LinearStep
from factorgraphs.engines.chains.slices.markov import MarkovStep
from factorgraphs.engines.chains.slices.steps import Observed, Space, advance
from factorgraphs.model.dynamic import Template
from factorgraphs.model.evidence import NO_SOFT, Evidence
from factorgraphs.model.selection import Selection
from factorgraphs.runtime import limits
from factorgraphs.runtime.budget import Budget
from factorgraphs.runtime.kernels import call_fixed
from factorgraphs.runtime.threads import Progress, reporter

_WORK_AT_ONCE = 3e7
_LONG = 256
"""So many rows pay for the way to a chain kernel."""
_NO_HISTORY = np.empty((0, 0))


class Failure(NamedTuple):
    status: int
    row: int
    column: int


class Runner:
    """It holds no belief, so copies of a filter and their threads share one."""

    def __init__(self, template: Template, targets: Selection, budget: Budget) -> None:
        self.template, self.budget, self.interface = template, budget, Interface(template, budget)
        self.targets, catalog = targets, template.catalog
        start = starts(
            (catalog.cardinalities() + catalog.dimensions() * (1 + catalog.dimensions()))[targets.ids]
        )
        self.slots, self.length = np.full(catalog.count, -1), int(start[-1]) + 1
        self.slots[targets.ids] = start[:-1]
        self.layouts = [
            Layout(self.interface, snapshot, snapshot is template.first, self.slots, budget)
            for snapshot in (template.step, template.first)
        ]
        """Indexed by whether the slice is the first."""
        self._idle: tuple[list[Space], ...] = ([], [])

    def run(
        self,
        is_first: bool,
        belief: Floats,
        evidence: Evidence,
        progress: Progress = None,
        history: Floats = _NO_HISTORY,
    ) -> tuple[Floats, Failure | None]:
        """Move `belief` on, and return each row's marginals and log evidence. `history` takes old beliefs."""
        rows = evidence.rows
        observed = Observed(evidence.variables, evidence.codes, evidence.soft or NO_SOFT, evidence.measured)
        if rows == 1 and not progress:
            out = np.empty((1, self.length))
            return out, self._advance(is_first, observed, 0, 1, belief, out, history)
        limits.require(8.0 * rows * self.length, f"The answer for {rows:,} slices")
        out, done = np.empty((rows, self.length)), 0
        with reporter(progress) as report:
            while done < rows:
                chain = self._chain if rows - done >= _LONG and not (is_first or len(history)) else None
                stretch = chain.stretch if chain else 1 + int(_WORK_AT_ONCE / self.layouts[0].work)
                end = min(done + (1 if is_first else stretch), rows)
                is_done = chain and chain.advance(evidence.part(slice(done, end)), belief, out[done:end])
                if not is_done and (
                    failure := self._advance(is_first, observed, done, end, belief, out, history)
                ):
                    return out, failure
                is_first, done = False, end
                report(done / rows)
        return out, None

    @cached_property
    def _chain(self) -> LinearStep | MarkovStep | None:
        if self.interface.widths.any():
            return LinearStep.of(self.interface, self.template.step, self.slots)
        return MarkovStep.of(self.interface, self.template.step, self.slots, self.layouts[0].work)

    def _advance(
        self, is_first: bool, observed: Observed, begin: int, end: int, *arrays: Floats
    ) -> Failure | None:
        layout, idle = self.layouts[is_first], self._idle[is_first]
        try:
            space = idle.pop()
        except IndexError:
            space = layout.allocate(any(each.has_point_masses for each in self.layouts))
        found = call_fixed(
            advance, 10 * layout.work * (end - begin), layout.plan, space, observed, begin, end, *arrays
        )
        idle.append(space)
        return Failure(*found) if found[0] else None

    def __reduce__(self) -> tuple[Any, ...]:
        """Laying out again is quick, and gives arrays of the types that the kernel was compiled for."""
        return Runner, (self.template, self.targets, self.budget)
