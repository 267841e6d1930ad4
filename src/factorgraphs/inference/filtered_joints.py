"""Joint distributions within filtered slices, from the general engine.

Given the beliefs before them, the slices are independent, so they are stacked in one graph.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from factorgraphs.arrays import Floats, Ints, starts
from factorgraphs.engines.chains.slices.runner import Runner
from factorgraphs.engines.discrete.execution import Resources
from factorgraphs.engines.discrete.planner import NO_IDS
from factorgraphs.engines.gaussian.exchange import CONSTANT, EXTRA_CELLS, VARIANCE
from factorgraphs.inference.beliefs import refuse_messages
from factorgraphs.inference.exact import Joints, make_engine
from factorgraphs.model.dynamic import repeat, stacked
from factorgraphs.model.equations import Equations, Rows
from factorgraphs.model.evidence import NO_SOFT, Evidence, Measured, Soft
from factorgraphs.model.factors import Factor, Table
from factorgraphs.model.graph import FactorGraph
from factorgraphs.model.lowering import lower
from factorgraphs.model.methods import JunctionTree
from factorgraphs.model.variables import Variable
from factorgraphs.runtime import limits

_OUTWEIGHED = 1e5
"""What each missing point mass costs in logs."""


@dataclass(slots=True)
class FilteredJoints:
    """`before` is the belief at the first row of the evidence."""

    runner: Runner
    is_first: bool
    before: Floats
    evidence: Evidence

    def joints(self, scopes: Ints) -> Floats:
        rows, split = self.evidence.rows, int(self.is_first)
        limits.require(8.0 * rows * len(self.before), f"The beliefs of {rows:,} slices")
        history = np.empty((rows, len(self.before)))
        self.runner.run(self.is_first, self.before.copy(), self.evidence, None, history)
        parts = [(slice(split), True), (slice(split, None), False)]
        return np.hstack(
            [
                self._answer(scopes, self.evidence.part(some), history[some], is_first)
                for some, is_first in parts
                if len(history[some])
            ]
        )

    def _answer(self, scopes: Ints, evidence: Evidence, beliefs: Floats, is_first: bool) -> Floats:
        template, face, rows = self.runner.template, self.runner.interface, len(beliefs)
        catalog = template.step.catalog
        graph = stacked(catalog.variables(), rows)
        arrays = {variable.declaration.name: variable for variable in graph.variables}
        for factor, _ in (template.first if is_first else template.step).groups:
            graph.add(repeat(factor, arrays))
        for factor in () if is_first else self._belief_factors(graph, beliefs):
            graph.add(factor)

        # An element of the template lies at  rows * first + row * size + position,  by ids and by columns.
        sizes = np.array([variable.size for variable in catalog.variables()], np.int64)
        widths = np.diff(starts(catalog.dimensions())[starts(sizes)])
        ids, columns = (
            (np.arange(n.sum()) + (rows - 1) * starts(n)[:-1].repeat(n))[:, None]
            + np.outer(n.repeat(n), range(rows))
            for n in (sizes, widths)
        )
        absent = np.append(np.zeros(face.count, bool), is_first | ~face.is_carried)
        fixed, zeroed = ids[absent & (catalog.dimensions() == 0)], columns[absent[catalog.column_owners()]]
        seen, values = evidence.codes >= 0, evidence.measured.values
        known = np.broadcast_to(~np.isnan(values), (len(values), rows))
        soft = evidence.soft or NO_SOFT
        lengths = np.tile(np.diff(soft.start), rows)
        case = Evidence(
            np.append(ids[evidence.variables][seen], fixed),
            np.append(evidence.codes[seen], np.zeros(fixed.size, np.int32))[:, None].copy(),
            evidence.soft
            and Soft(ids[soft.variables].T.ravel(), starts(lengths), soft.logs.T.reshape(-1, 1).copy()),
            measured=Measured(
                np.append(columns[evidence.measured.columns][known], zeroed),
                np.append(values[~np.isnan(values)], np.zeros(zeroed.size))[:, None].copy(),
            ),
        )
        engine = make_engine(lower(graph.snapshot()).snapshot, JunctionTree(), NO_IDS)
        asked = np.moveaxis(ids[scopes], -1, 0).reshape(-1, scopes.shape[1])
        numbers = Joints(engine, case, Resources(self.runner.budget.max_memory)).joints(asked)
        numbers = numbers.reshape(rows, len(scopes), -1)
        numbers[:, absent[scopes].any(axis=1)] = np.nan
        return numbers.reshape(rows, -1).T

    def _belief_factors(self, graph: FactorGraph, beliefs: Floats) -> Iterator[Factor]:
        face, catalog, rows = self.runner.interface, self.runner.template.step.catalog, len(beliefs)

        def earlier(ids: Ints) -> list[Variable]:
            elements = map(catalog.element, (ids + face.count).tolist())
            return [graph[each.declaration.name].reshape(rows, -1)[:, each.positions] for each in elements]

        pieces = np.split(beliefs, face.start[1:], axis=1)
        for i in range(len(face.entries)):
            logs, masses = np.split(pieces[i], 2, axis=1)
            scope = face.tables.row(i)
            yield Table(earlier(scope), log=(logs + _OUTWEIGHED * masses).reshape(rows, *face.sizes[scope]))
        for i in np.flatnonzero(face.widths).tolist():
            given, reals, width = face.switches.row(i), face.islands.row(i), face.widths[i]
            cells = pieces[len(face.entries) + i].reshape(
                rows, *face.sizes[given], width, width + EXTRA_CELLS
            )
            leads = abs(np.diagonal(cells, axis1=-2, axis2=-1))
            variances = np.where(leads > 0, np.maximum(cells[..., VARIANCE], 0), np.inf)
            log_scale = np.log(np.where(leads > 0, leads, 1)).sum(axis=-1)
            scope = np.append(given, reals[face.is_carried[reals]])
            yield Equations(
                earlier(scope), Rows(cells[..., :width], cells[..., CONSTANT], variances, log_scale)
            )

    def switches(self, variable: int) -> Ints:
        face = self.runner.interface
        island = face.island_of[variable]
        if face.is_carried[variable]:
            return face.switches.row(island)
        kinds = [True] * self.is_first + [False] * (self.evidence.rows > self.is_first)
        return np.array(
            sorted({v for kind in kinds for v in self.runner.layouts[kind].switches[island]}), np.int64
        )

    def message(self, factor: Factor, axis: int, to_factor: bool) -> Floats:
        refuse_messages()

    def belief(self, factor: Factor) -> Floats:
        refuse_messages()
